// A run's attempts, and what its handlers did between them.
import { html } from "../vendor/base.js";
import { get, useData } from "../api.js";
import { Card, Loaded, State, Table, Time, go, look, seconds } from "../parts.js";

const SHOWN = 100;

export function Timeline({ run, chosen }) {
  const isGoing = ["running", "waiting", "stopping"].includes(run.state);
  const atRestMs = run.state === "finished" ? Infinity : 10000;
  const load = () => get(["runs", run.id, "attempts"], { activity: chosen, limit: SHOWN });
  const loaded = useData(load, [run.id, isGoing, chosen], isGoing ? 2000 : atRestMs);
  const choice = html`<select aria-label="Activity" value=${chosen ?? ""} onChange=${(event) => go(["runs", run.id], { activity: event.target.value })}>
    <option value="">All activities</option>${run.activities.map(({ id }) => html`<option value=${id}>${id}</option>`)}</select>`;
  return html`<${Card} title="Timeline" tools=${choice}><${Loaded} from=${loaded}>${({ attempts, handling }) => {
    const timed = (row) => ({ ...row, at: Date.parse(row.time) / 1000, order: row.time.replace("Z", "") });
    const rows = [...attempts, ...handling].map(timed).sort((a, b) => (a.order < b.order ? 1 : -1)).slice(0, SHOWN);
    const first = rows.at(-1)?.at; const span = Math.max(...rows.map((row) => row.at + (row.duration_s ?? 0) - first)) || 1;
    const bar = (row) => html`<div class="track tone-${look(row.outcome)[0]}">
      <span style=${{ left: `${(98 * (row.at - first)) / span}%`, width: `${(98 * (row.duration_s ?? 0)) / span}%` }} /></div>`;
    return html`<${Table} folds label="Timeline" rows=${rows} empty="No service has been called." columns=${[
      ["Time", (row) => html`<${Time} at=${row.time} exact />`],
      ["Activity", (row) => row.activity + (row.turn ? `, turn ${row.turn}` : "")],
      ["Outcome", (row) => (row.step ? html`<span class="faint">↳ ${row.step}</span>` : html`<${State} is=${row.outcome} />`)],
      ["Attempt", (row) => row.attempt, "number"],
      ["Endpoint", (row) => row.endpoint],
      ["Took", (row) => seconds(row.duration_s), "number"],
      [" Bar", bar],
      rows.some((row) => row.message) && ["Message", (row) => row.message, "text"],
    ]} />`;
  }}<//><//>`;
}
