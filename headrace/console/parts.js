// The components and formatters that pages share. Text from the server only ever becomes text nodes.
import { html, useState } from "./vendor/base.js";
import { can, refreshAll, toJson, update, withQuery } from "./api.js";

export const to = (parts, query) => `#/${withQuery(parts, query)}`;
export const go = (parts, query) => location.assign(to(parts, query));
export const count = (n) =>
  n == null ? "" : n.toLocaleString("en", { maximumFractionDigits: n < 10 ? 1 : 0 });
export const text = (value) => (typeof value === "string" ? value : toJson(value ?? null));
export const pairs = (object) =>
  Object.entries(object)
    .map(([name, value]) => `${name}=${text(value)}`)
    .join(" ");

export function seconds(s) {
  if (s == null) return "";
  return s < 1 ? `${count(s * 1000)} ms` : `${count(s)} s`;
}

export const cut = (words, most) => (words.length > most ? `${words.slice(0, most - 1)}…` : words);

// An alert's message without the causes that Headrace appends to its own alerts.
export function headline(alert) {
  const hasCauses = !alert.run && alert.row?.causes?.length > 0;
  return hasCauses ? alert.message.split(" | Cause: ")[0] : alert.message;
}

export const Json = ({ value }) => html`<code>${cut(toJson(value ?? null), 2000)}</code>`;

export function Time({ at, exact }) {
  const day =
    new Date(at).toDateString() === new Date().toDateString()
      ? {}
      : { year: "numeric", month: "short", day: "numeric" };
  const clock = {
    hour: "2-digit",
    minute: "2-digit",
    second: "2-digit",
    hour12: false,
    fractionalSecondDigits: exact && 3,
  };
  return (
    at &&
    html`<time datetime=${at} title=${at}>${new Date(at).toLocaleString([], { ...day, ...clock })}</time>`
  );
}

// Each row is a tone, a sign, and the states that are shown so.
const LOOKS = [
  ["good", "✓", "finished ok ready resolved reused"],
  ["busy", "▶", "running full"],
  ["warn", "◔", "waiting resting ejected draining stopping"],
  ["warn", "■", "stopped drained cancelled acknowledged muted"],
  ["warn", "▲", "warning gap"],
  ["bad", "▲", "critical firing"],
  ["bad", "✕", "failed failing down error timeout unavailable rejected denied constraint external"],
];
export const look = (state) =>
  LOOKS.find((row) => row[2].split(" ").includes(state)) ?? ["idle", "○"];

export function State({ is, children }) {
  const [tone, sign] = look(is);
  return html`<span class="state tone-${tone}"><span aria-hidden="true">${sign} </span>${children ?? is}</span>`;
}

export const Title = ({ is, children }) =>
  html`<div class="row"><h1 tabindex="-1">${is}</h1>${children}</div>`;

export const Card = ({ title, tools, tone = "", children }) => html`
  <section class="card ${tone}">
    ${title && html`<div class="row"><h2>${title}</h2>${tools && html`<div class="row end">${tools}</div>`}</div>`}
    ${children}
  </section>`;

export const Tabs = ({ label, tabs, current }) => html`
  <nav aria-label=${label}>
    ${tabs.map(([name, title]) => html`<a href=${to([name])} aria-current=${name === current ? "page" : null}>${title}</a>`)}
  </nav>`;

export const Problem = ({ error }) =>
  error && html`<p class="problem" role="alert">${error.message}</p>`;

// `children` is a function of the data.
export const Loaded = ({ from: { data, error }, children }) =>
  html`<${Problem} error=${error} />${data !== undefined ? children(data) : !error && html`<p class="empty">Loading…</p>`}`;

// Each column is [title, cell, class]. A title that begins with a space is for screen readers alone.
// On a phone, the rows of a table that `folds` run over several lines.
export const Table = ({ label, columns, rows, empty, id, folds }) =>
  rows.length
    ? html`<div class="scroll" role="group" aria-label=${label} tabindex="0"><table class=${folds && "folds"}>
        <thead><tr>${columns.filter(Boolean).map(([title, , kind]) =>
          html`<th scope="col" class=${kind}><span class=${title[0] === " " ? "hidden" : ""}>${title}</span></th>`)}</tr></thead>
        <tbody>${rows.map((row) => html`<tr key=${id?.(row)}>${columns.filter(Boolean).map(([title, cell, kind]) =>
          html`<td class=${kind} data-title=${title.trim() === title ? title : null}>${cell(row)}</td>`)}</tr>`)}</tbody>
      </table></div>`
    : html`<p class="empty">${empty}</p>`;

// Columns for rows that are arrays of any values.
export const columnsOf = (names, rows) =>
  names.map((name, index) => {
    const isNumber = rows.some((row) => ["number", "bigint"].includes(typeof row[index]));
    const cell = (row) =>
      row[index] == null ? html`<span class="faint">null</span>` : cut(text(row[index]), 500);
    if (isNumber) return [name, cell, "number"];
    const isLong = rows.some((row) => text(row[index]).length > 40);
    return [name, cell, isLong ? "text" : ""];
  });

export const Facts = ({ of }) =>
  html`<dl>${of.filter(([, value]) => value).map(([name, value]) => html`<dt>${name}</dt><dd>${value}</dd>`)}</dl>`;

// Runs an action, one call at a time, and shows its error or the text that it returns.
function useAction(does) {
  const [isBusy, setBusy] = useState(false);
  async function act(given) {
    if (isBusy) return;
    setBusy(true);
    const page = location.hash;
    try {
      const words = await does(given);
      update({ message: typeof words === "string" && words ? { words } : null });
    } catch (error) {
      update({ message: { words: error.message, isError: true } });
    }
    setBusy(false);
    if (location.hash === page) refreshAll();
  }
  return [isBusy, act];
}

export function Action({ does, scope = "operate", ask, main, children }) {
  const [isBusy, act] = useAction(does);
  const click = () => (!ask || confirm(ask)) && act();
  return (
    can(scope) &&
    html`<button type="button" class=${main && "main"} aria-disabled=${isBusy} onClick=${click}>${children}</button>`
  );
}

export function Form({ does, scope = "operate", submit, main, children }) {
  const [isBusy, act] = useAction(does);
  const send = (event) => {
    event.preventDefault();
    act(Object.fromEntries(new FormData(event.target)));
  };
  return (
    (!scope || can(scope)) &&
    html`<form class="row" onSubmit=${send}>
    ${children}<button class=${main && "main"} aria-disabled=${isBusy}>${submit}</button></form>`
  );
}

export const Field = ({ label, grow, value, ...more }) =>
  html`<label class=${grow && "grow"}>${label}<input defaultValue=${value} autocomplete="off" spellcheck=${false} ...${more} /></label>`;
