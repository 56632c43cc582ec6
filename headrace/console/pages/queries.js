// SQL, and cubes that drill down. What is asked is in the URL.
import { html, useEffect, useRef } from "../vendor/base.js";
import { fromJson, get, post, toJson, useData } from "../api.js";
import { Chart } from "../chart.js";
import { Card, Form, Loaded, Table, columnsOf, count, go, text, to } from "../parts.js";

const ROWS_MAX = 1000;

const Answer = ({ columns, rows, first }) => {
  const shown = rows.slice(0, ROWS_MAX);
  const [usual, ...others] = columnsOf(columns, shown);
  return html`
    ${rows.length > 1 && html`<${Chart} label="The answer as a chart" columns=${columns} rows=${rows} />`}
    <${Table} label="Answer" rows=${shown} columns=${[first ? [columns[0], first] : usual, ...others]} empty="No rows." />
    ${rows.length > ROWS_MAX && html`<p class="faint">Only the first ${count(ROWS_MAX)} rows are shown.</p>`}`;
};

export function Query({ query: { sql } }) {
  const [before, after] = ["FROM (", `\n) LIMIT ${ROWS_MAX + 1}`];
  const field = useRef();
  const ask = () =>
    post(["query"], { json: { sql: before + sql.replace(/;\s*$/, "") + after } }).catch((error) => {
      throw Object.assign(error, {
        message: error.message
          .replace(before, "")
          .replace(after, "")
          .replace(toJson(after).slice(1, -1), ""),
      });
    });
  const loaded = useData(() => (sql ? ask() : null), [sql], Infinity);
  useEffect(() => void (field.current.value = history.state?.typed ?? sql ?? ""), [sql]);
  const keep = (event) => history.replaceState({ typed: event.target.value }, "");
  const send = (event) =>
    event.key === "Enter" && (event.ctrlKey || event.metaKey) && event.target.form.requestSubmit();
  return html`<${Card}>
      <${Form} scope="read" submit="Run" main does=${(given) => go(["query"], given)}>
        <label class="grow">One SELECT over streams, views and tables
          <textarea name="sql" rows="4" required spellcheck=${false} ref=${field} onChange=${keep} onKeyDown=${send} /></label>
      <//>
    <//>
    ${sql && html`<${Card} title="Answer"><${Loaded} from=${loaded}>${(answer) => html`<${Answer} ...${answer} />`}<//><//>`}`;
}

const condition = ([level, value]) =>
  `\`${level}\` ${value === null ? "is null" : `= ${typeof value === "string" ? `'${value.replaceAll("'", "''")}'` : toJson(value)}`}`;

export function Cube({ query }) {
  return html`<${Loaded} from=${useData(() => get(["cubes"]), [], 10000)}>${({ cubes }) => cubes.length
    ? html`<${Drill} cubes=${cubes} cube=${cubes.find(({ name }) => name === query.cube) ?? cubes[0]} path=${fromJson(query.path ?? "[]")} by=${query.by} />`
    : html`<${Card}><p class="empty">No document declares a cube.</p><//>`}<//>`;
}

function Drill({ cubes, cube: { name, levels }, path, by }) {
  const open = levels.filter((level) => !path.some(([taken]) => taken === level));
  const level = open.includes(by)
    ? by
    : (open.find((one) => levels.indexOf(one) > levels.indexOf(path.at(-1)?.[0])) ?? open[0]);
  const json = { by: level ? [level] : [], where: path.map(condition).join(" and ") || null };
  const loaded = useData(() => post(["cubes", name, "query"], { json }), [name, json], 5000);
  const link = (steps, more) =>
    to(["cubes"], { cube: name, path: steps.length ? toJson(steps) : null, ...more });
  const deeper =
    open.length > 1 &&
    ((row) =>
      html`<a href=${link([...path, [level, row[0]]])}>${text(row[0]).trim() || toJson(row[0])}</a>`);
  const choice = (label, options, chosen, href) => html`<label>${label}<select value=${chosen} onChange=${(event) => location.assign(href(event.target.value))}>
    ${options.map((option) => html`<option>${option}</option>`)}</select></label>`;
  return html`<${Card}>
    <div class="row">
      ${choice("Cube", cubes.map((one) => one.name), name, (cube) => to(["cubes"], { cube }))}
      ${choice("By", open, level, (by) => link(path, { by }))}
    </div>
    <p><a href=${link([])}>All</a>${path.map(([step, value], index) => html` › <a href=${link(path.slice(0, index + 1))}>${step} ${text(value)}</a>`)}</p>
    <${Loaded} from=${loaded}>${(answer) => html`<${Answer} ...${answer} first=${deeper} />`}<//>
  <//>`;
}
