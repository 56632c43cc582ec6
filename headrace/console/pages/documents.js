// The applied documents, and the editor.
import { html, useEffect, useState } from "../vendor/base.js";
import { can, get, post, request, toJson, useData } from "../api.js";
import { Editor } from "../editor.js";
import { Graph } from "../graph.js";
import {
  Action,
  Card,
  Facts,
  Field,
  Form,
  Loaded,
  State,
  Table,
  Time,
  Title,
  count,
  go,
  pairs,
  to,
} from "../parts.js";

const STARTER = `<dscl name="first">
  <composition>
    <pipeline from="readings">
      <alert name="hot" when="temp > 90" by="sensor"/>
    </pipeline>
  </composition>
</dscl>
`;
const PAUSE_MS = 250;

export function Documents() {
  const loaded = useData(
    () =>
      Promise.all([get(["documents"]), get(["alerts"], { name: "headrace.no-rule", limit: 20 })]),
    [],
    3000,
  );
  return html`<${Loaded} from=${loaded}>${([{ documents }, { alerts }]) => html`
    ${alerts.length > 0 && html`<${Card} title="Cases that wait for a rule"><${Table} label="Cases" rows=${alerts} columns=${[
      ["Run", ({ key }) => html`<a href=${to(["runs", key.run])}>${key.document}</a>`], ["Since", (alert) => html`<${Time} at=${alert.time} />`],
    ]} /><//>`}
    <${Card} title="Applied" tools=${html`<a class="button main" href=${to(["editor"])}>New document</a>`}>
      <${Table} label="Documents" rows=${documents} empty="None has been applied." columns=${[
        ["Name", ({ name }) => html`<a href=${to(["documents", name])}>${name}</a>`],
        ["Runs", ({ name, run }) => html`<a href=${run ? to(["runs", run]) : to(["runs"], { name })}>${run ? "latest run" : "all runs"}</a>`],
        ["Next turn", (row) => html`<${Time} at=${row.next_turn} />`],
      ]} />
    <//>`}<//>`;
}

// The source to edit: an applied document's, a run's, or else a first example.
async function loadSource(id, run) {
  if (id) return get(["documents", id]);
  if (!run) return { source: STARTER };
  const [source, { name }] = await Promise.all([
    get(["runs", run, "document"]),
    get(["runs", run]),
  ]);
  return { source, name };
}

export function Document({ id, query: { run } }) {
  const source = useData((known) => known ?? loadSource(id, run), [id, run], Infinity);
  return html`<${Title} is=${id ?? source.data?.name ?? "New document"} />
    <${Loaded} from=${source}>${(data) => html`<${DocumentEditor} key=${run} ...${data} draft="draft ${id ?? run ?? ""}" />`}<//>`;
}

const applied = (name) =>
  get(["documents", name]).catch((error) =>
    error.code === "not_found" ? null : Promise.reject(error),
  );

// A draft is kept with the source that it was made from.
function DocumentEditor({ source, name: defaultName, draft }) {
  const [kept] = useState(
    () => JSON.parse(sessionStorage.getItem(draft)) ?? { base: source, body: source },
  );
  const [body, setBody] = useState(kept.body);
  const [checked, setChecked] = useState({});
  const [answered, setAnswered] = useState();
  useEffect(() => {
    if (body === kept.base) sessionStorage.removeItem(draft);
    else sessionStorage.setItem(draft, JSON.stringify({ base: kept.base, body }));
    let isWanted = true;
    const take = (answer) =>
      isWanted && setChecked((last) => ({ ...answer, graph: answer.graph ?? last.graph, body }));
    function onError({ status, message }) {
      const isRefusal = status && status < 500;
      if (isRefusal) take({ problems: [{ line: 1, message, hint: "it cannot be checked" }] });
      else if (isWanted) timer = setTimeout(check, 1000);
    }
    const check = () => post(["check"], { body, query: { name: defaultName } }).then(take, onError);
    let timer = setTimeout(check, checked.body === undefined ? 0 : PAUSE_MS);
    return () => {
      isWanted = false;
      clearTimeout(timer);
    };
  }, [body]);
  const { name, problems, graph, variables = [] } = checked;
  const isSound = checked.body === body && !problems.length;
  const outcome = answered?.body === body && answered;
  // Sends the draft, with the values that the applied document has for its variables.
  async function send(method, path, query) {
    const values = Object.entries((await applied(name))?.values ?? {}).filter(([key]) =>
      variables.includes(key),
    );
    return request(method, path, {
      body,
      query: { ...query, set_json: values.map(([key, value]) => `${key}=${toJson(value)}`) },
    });
  }
  function leaveFor(run) {
    sessionStorage.removeItem(draft);
    go(run ? ["runs", run] : ["documents"]);
  }
  // `consent` has the options that the user has confirmed so far: reset, shorten and force.
  async function preview(consent = {}) {
    const [change, present] = await Promise.all([
      send("PUT", ["documents", name], { ...consent, dry_run: true }),
      applied(name),
    ]);
    change.isAnother = present && ![kept.base, body].includes(present.source);
    setAnswered({ body, change: { ...change, consent } });
    return change;
  }
  async function apply(consent) {
    const { action, isAnother } = await preview(consent);
    if (action === "unchanged") return "It is applied already. To run it again, use Run once.";
    if (action === "refused") return "It has not been applied, as it needs your consent.";
    if (
      !isAnother ||
      confirm(
        `The ${name} that is applied now is not the one that you began with. Replace it, and any schedule that it has?`,
      )
    ) {
      leaveFor((await send("PUT", ["documents", name], consent)).run);
    }
  }
  const start = async () => leaveFor((await send("POST", ["runs"], { name })).id);
  const tryOut = async ({ since }) =>
    setAnswered({ body, trial: await send("POST", ["trials"], { name, since, limit: 200 }) });
  function discard() {
    sessionStorage.removeItem(draft);
    location.reload();
  }

  return html`<div class="pair">
    <${Card}>
      <${Editor} initial=${body} problems=${problems} onChange=${setBody} />
      <div role="status">${problems?.length
        ? problems.map((one) => html`<p class="problem">Line ${one.line}: ${one.message}; ${one.hint}</p>`)
        : html`<${State} is=${isSound ? "ok" : "pending"}>${isSound ? "No problems" : "Checking…"}<//>`}</div>
      ${body !== source && html`<div class="row"><span class="faint">A draft${kept.base === source ? "" : ", of a version that has been replaced since"}.</span>
        <${Action} scope="read" ask="Discard your changes?" does=${discard}>Discard it<//></div>`}
      ${isSound && can("operate") && html`<div class="row">
        <${Action} main does=${() => apply()}>Apply<//><${Action} does=${() => preview()}>What would change<//><${Action} does=${start}>Run once<//>
      </div>`}
      ${isSound && html`<${Form} scope="read" submit="Try on the past" does=${tryOut}><${Field} label="Since" name="since" value="7d" size="6" /><//>`}
    <//>
    <div class="stack">
      ${outcome?.change && html`<${Change} ...${outcome.change} apply=${apply} />`}
      ${outcome?.trial && html`<${Trial} ...${outcome.trial} />`}
      <${Card} title=${problems?.length && graph ? "Activities, when it last had no problem" : "Activities"}>
        ${graph ? html`<${Graph} graph=${graph} />` : html`<p class="empty">They are drawn once it has no problem.</p>`}
      <//>
    </div>
  </div>`;
}

const WOULD = {
  started: "start a run",
  unchanged: "do nothing",
  changed: "change its run",
  scheduled: "set its schedule",
  refused: "be refused",
};

const Change = ({ action, kept, added, removed, lost, notes, isAnother, ...rest }) => html`<${Card} title="Applying it would ${WOULD[action]}">
  ${isAnother && html`<p class="problem">It would replace another document of this name, and any schedule that that has.</p>`}
  <${Facts} of=${Object.entries({ kept, added, removed, "state lost": lost }).map(([name, ids]) => [name, ids.join(", ")])} />
  ${notes.map((note) => html`<p class=${action === "refused" ? "problem" : "faint"}>${note}</p>`)}
  ${action === "refused" && html`<div class="row"><${Consent} lost=${lost} ...${rest} /></div>`}
<//>`;

// Asks for one consent at a time. What is still refused after a reset and a shortening needs force.
function Consent({ lost, shortened, consent, apply }) {
  const button = (label, ask, more) =>
    html`<${Action} ask=${ask} does=${() => apply({ ...consent, ...more })}>${label}<//>`;
  const streams = shortened.map(({ stream }) => stream);
  if (lost.some((id) => !consent.reset?.includes(id))) {
    const ask = `This discards the state of ${lost.join(", ")}. Their dead letters may no longer be replayed.`;
    return button("Apply, and reset those", ask, { reset: lost });
  }
  if (streams.some((stream) => !consent.shorten?.includes(stream))) {
    const ask = `This deletes the events of ${streams.join(", ")} that are older than the new retention.`;
    return button("Apply, and shorten the retention", ask, { shorten: streams });
  }
  const ask = "This processes events a second time, and repeats their rows, alerts and calls.";
  return button("Apply, and repeat the output", ask, { force: true });
}

const Trial = ({
  alerts,
  rules,
  events,
  starts,
  absent_columns,
  dead_letters,
  first_dead_letter,
  error,
}) => html`<${Card} title="On the past">
  <${Facts} of=${[
    ["events", pairs(events)], ...rules.map((rule) => [rule.name, `${count(rule.fired)} fired, ${count(rule.resolved)} resolved`]),
    ["would start", pairs(starts)], ["no row had", absent_columns.join(", ")],
    ["dead letters", dead_letters && `${count(dead_letters)}, the first: ${first_dead_letter}`], ["error", error],
  ]} />
  <${Table} folds label="Alerts that it would have raised" rows=${alerts} empty="It would have raised no alert." columns=${[
    ["Time", (alert) => html`<${Time} at=${alert.time} />`], ["State", (alert) => html`<${State} is=${alert.state} />`],
    ["Key", (alert) => pairs(alert.key)], ["Message", (alert) => alert.message, "text"],
  ]} />
<//>`;
