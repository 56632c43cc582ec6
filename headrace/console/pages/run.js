// One run: its network, its cause of trouble, and what can be done to it.
import { html } from "../vendor/base.js";
import { can, fromJson, get, post, useData, useRates } from "../api.js";
import { Diagnosis } from "../diagnosis.js";
import { Graph } from "../graph.js";
import {
  Action,
  Card,
  Facts,
  Field,
  Form,
  Json,
  Loaded,
  State,
  Table,
  Time,
  Title,
  count,
  go,
  to,
} from "../parts.js";
import { RuleCase } from "./rule.js";
import { RunTable } from "./runs.js";
import { Timeline } from "./timeline.js";

const COMMANDS = {
  initialised: ["start", "cancel"],
  running: ["stop", "cancel"],
  waiting: ["stop", "cancel"],
  stopping: ["cancel"],
  stopped: ["resume", "rerun", "cancel"],
  failed: ["resume", "rerun", "cancel"],
  finished: ["rerun"],
  cancelled: ["rerun"],
};
const STATE_ORDER = ["failed", "running", "pending", "finished"];

async function load(id) {
  const run = await get(["runs", id]);
  const counts = Object.fromEntries(
    run.activities.map((one) => [one.id, one.rows?.in ?? one.read ?? one.calls]),
  );
  return { run, counts, activities: new Map(run.activities.map((one) => [one.id, one])) };
}

export function Run({ id, query }) {
  const loaded = useData(() => load(id), [id]);
  const run = loaded.data?.run;
  const command = async (name) => {
    const made = await post(["runs", run.id, name]);
    if (name === "rerun") go(["runs", made.id]);
  };
  return html`
    <${Title} is=${run?.name ?? "Run"}>${run && html`
      <${State} is=${run.state}>${run.state}${run.waiting_for && ` for the ${run.waiting_for.kind} ${run.waiting_for.name}`}<//>
      <div class="row end">
        ${COMMANDS[run.state].map((name) => html`<${Action} key=${name} main=${name === "resume" || name === "start"} does=${() => command(name)}
          ask=${name === "cancel" && "A run that is cancelled cannot be resumed. Cancel it?"}>${name[0].toUpperCase() + name.slice(1)}<//>`)}
        <a class="button" href=${to(["editor"], { run: run.id })}>Document</a>
      </div>`}<//>
    <${Loaded} from=${loaded}>${(data) => html`<${Details} ...${data} chosen=${query.activity} />`}<//>`;
}

// The lines under an activity's name in the graph.
function notesOf(activity, rate) {
  const { rows, calls, failures } = activity;
  const speed = `${count(rate)}/s`;
  if (rows)
    return [`${speed} · ${count(rows.in_flight)} in flight · ${count(rows.dead_lettered)} dead`];
  if ("read" in activity) return [`${speed} · lag ${count(activity.lag ?? 0)}`];
  if (activity.kind === "invoke")
    return [`${count(calls)} ${calls === 1 ? "call" : "calls"} · ${count(failures)} failed`];
  return [];
}

function Details({ run, counts, activities, chosen }) {
  const { id, state, waiting_for, parent } = run;
  const isOver = ["finished", "cancelled"].includes(state);
  const rate = useRates(counts);
  const graph = useData(() => get(["runs", id, "graph"]), [id, run.document], Infinity);
  const why = useData(
    () => get(["runs", id, "diagnosis"]),
    [id, state, waiting_for],
    isOver ? Infinity : 10000,
  ).data;
  const children =
    useData(() => get(["runs"], { parent: id, limit: 10 }), [id], 5000).data?.runs ?? [];
  const causes = (why?.diagnoses[0]?.causes ?? [])
    .filter((cause) => cause.run === id)
    .map((cause) => cause.activity);
  const link = (activity) => to(["runs", id], { activity: activity === chosen ? null : activity });

  function about(node) {
    const activity = node.is_step && activities.get(node.name);
    if (!activity) return { href: node.kind === "stream" ? to(["streams", node.name]) : undefined };
    const notes = notesOf(activity, rate(activity.id) ?? 0);
    return {
      state: activity.state,
      notes,
      href: link(activity.id),
      isCause: causes.includes(activity.id),
      isChosen: chosen === activity.id,
    };
  }

  return html`
    <p class="faint"><code>${id}</code> · started <${Time} at=${run.started} />
      ${parent && html` by ${parent.activity} of <a href=${to(["runs", parent.run])}>its parent</a>, for <${Json} value=${parent.event} />`}</p>
    ${why?.diagnoses.length ? html`<${Diagnosis} answer=${why} run=${id} />` : run.error && html`<${Card} title="Error" tone="bad">
      <${Facts} of=${["activity", "kind", "message", "hint"].map((name) => [name, run.error[name]])} /><//>`}
    <${RuleCase} run=${run} />
    <div class="pair">
      <${Card} title="Activities"><${Loaded} from=${graph}>${(data) => html`<${Graph} graph=${data} about=${about} />`}<//><//>
      <div class="stack">
        <${Card} title="Variables"><${Table} label="Variables" rows=${Object.entries(run.variables).slice(0, 200)} empty="It has none." columns=${[
          ["Name", ([name]) => name], ["Value", ([, value]) => html`<${Json} value=${value} />`, "text"],
        ]} /><//>
        ${can("signal") && !isOver && run.activities.some((one) => one.kind === "wait") && html`<${Card} title="Send a signal">
          <${Form} key=${waiting_for?.name} scope="signal" submit="Send" does=${({ name, value }) =>
            post(["runs", id, "signals", name], { json: fromJson(value || "null") }).then(() => `The signal ${name} has been sent.`)}>
            <${Field} label="Signal" name="name" required value=${waiting_for?.kind === "signal" ? waiting_for.name : ""} />
            <${Field} label="Value, as JSON" name="value" placeholder="null" grow />
          <//><//>`}
        <${Counts} activities=${run.activities} link=${link} run=${id} />
        ${children.length > 0 && html`<${Card} title="Runs that it has started" tools=${html`<a href=${to(["runs"], { parent: id })}>All</a>`}>
          <${RunTable} runs=${children} /><//>`}
      </div>
    </div>
    <${Timeline} run=${run} chosen=${chosen} />`;
}

function Counts({ activities, link, run }) {
  const busy = activities.filter((one) => one.rows || one.calls || one.state === "failed");
  const rows =
    busy.length > 50
      ? busy
          .toSorted((a, b) => STATE_ORDER.indexOf(a.state) - STATE_ORDER.indexOf(b.state))
          .slice(0, 50)
      : busy;
  const column = (title, value) =>
    busy.some(value) && [title, (one) => count(value(one)), "number"];
  const dead =
    busy.some((one) => one.rows?.dead_lettered) &&
    html`<a href=${to(["dead-letters"], { run })}>Dead letters</a>`;
  return (
    busy.length > 0 &&
    html`<${Card} title=${busy.length > 50 ? "Counts, of the first 50" : "Counts"} tools=${dead}>
    <${Table} label="Counts" rows=${rows} columns=${[
      ["Activity", (one) => html`<a href=${link(one.id)}>${one.id}</a>`],
      column("In", (one) => one.rows?.in), column("Out", (one) => one.rows?.out), column("Dead", (one) => one.rows?.dead_lettered),
      column("Calls", (one) => one.calls), column("Failed", (one) => one.failures), column("Retries", (one) => one.retries),
    ]} /><//>`
  );
}
