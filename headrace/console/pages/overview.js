// What needs attention now, then throughput and lag.
import { html, useRef } from "../vendor/base.js";
import { get, useData, useRates } from "../api.js";
import { Chart } from "../chart.js";
import { Card, Loaded, State, Table, Time, count, headline, to } from "../parts.js";

const PAST_MAX = 150;

async function load() {
  const [overview, { alerts, count, firing }, { streams }] = await Promise.all([
    get(["overview"]),
    get(["alerts"], { state: "unattended", limit: 12 }),
    get(["streams"]),
  ]);
  const counts = Object.fromEntries([
    [
      "events",
      streams.filter((stream) => !stream.own).reduce((sum, stream) => sum + stream.events, 0),
    ],
    ...overview.pipelines.map((pipeline) => [pipeline.run + pipeline.id, pipeline.read]),
  ]);
  return { ...overview, alerts, firing, unattended: count, counts, time: new Date().toISOString() };
}

function attention({ alerts, unattended, dead_letters, runs }) {
  const open = alerts.map((alert) => ({
    state: alert.severity,
    since: alert.time,
    words: headline(alert),
    name: alert.name,
    href: !alert.run && alert.key.run ? to(["runs", alert.key.run]) : to(["alerts", alert.id]),
  }));
  const more = (state, name, n, words, href) =>
    n ? [{ state, name, words: `${count(n)} ${words}`, href }] : [];
  return [
    ...open,
    ...more("firing", "alerts", unattended - alerts.length, "more", to(["alerts"])),
    ...more(
      "stopped",
      "runs",
      runs.stopped,
      "stopped, until someone resumes or cancels",
      to(["runs"], { state: "stopped" }),
    ),
    ...more("warning", "dead letters", dead_letters, "to replay or discard", to(["dead-letters"])),
  ];
}

export function Overview() {
  const loaded = useData(load, [], 2000);
  const rate = useRates(loaded.data?.counts);
  const past = useRef([]).current;
  if (rate("events") != null && past.at(-1)?.[0] !== loaded.data?.time)
    past.push([loaded.data.time, Math.round(rate("events"))]);
  if (past.length > PAST_MAX) past.shift();
  const tile = (title, n, href) =>
    html`<a class="card" href=${href}><b>${count(n) || "–"}</b><span class="faint">${title}</span></a>`;
  return html`<${Loaded} from=${loaded}>${(data) => html`
    <${Card} title="Needs attention">
      <${Table} folds label="Needs attention" rows=${attention(data)} empty="Nothing needs attention." columns=${[
        ["Severity", (row) => html`<${State} is=${row.state} />`],
        ["What", (row) => html`<a href=${row.href}>${row.name}</a>`],
        [" Message", (row) => row.words, "text"],
        ["Since", (row) => html`<${Time} at=${row.since} />`],
      ]} />
    <//>
    <div class="tiles">
      ${tile("events a second", rate("events"), to(["streams"]))}
      ${tile("runs going or waiting", (data.runs.running ?? 0) + (data.runs.waiting ?? 0), to(["runs"]))}
      ${tile("runs failed", data.runs.failed ?? 0, to(["runs"], { state: "failed" }))}
      ${tile("alerts firing", data.firing, to(["alerts"]))}
    </div>
    <div class="pair">
      <${Card} title="Throughput">${past.length > 1
        ? html`<${Chart} label="Events stored each second" columns=${["time", "events a second"]} rows=${past} height=${180} />`
        : html`<p class="empty">Measuring…</p>`}<//>
      <${Card} title="Pipelines">
        <${Table} label="Pipelines" rows=${data.pipelines} columns=${[
          ["Pipeline", (row) => html`<a href=${to(["runs", row.run])}>${row.document}: ${row.id}</a>`],
          ["From", (row) => html`<a href=${to(["streams", row.stream])}>${row.stream}</a>`],
          ["Rows a second", (row) => count(rate(row.run + row.id)), "number"],
          ["Lag", (row) => count(row.lag), "number"],
        ]} empty=${html`None is running. Begin with a <a href=${to(["documents"])}>document</a>.`} />
      <//>
    </div>`}<//>`;
}
