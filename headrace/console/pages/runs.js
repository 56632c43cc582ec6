// The list of runs.
import { html } from "../vendor/base.js";
import { get, useData } from "../api.js";
import { Card, Field, Form, Loaded, State, Table, Time, go, to } from "../parts.js";

const STATES = ["running", "waiting", "stopped", "failed", "finished", "cancelled", "initialised"];

export const RunTable = ({ runs, empty }) => html`<${Table} label="Runs" rows=${runs} empty=${empty} id=${(run) => run.id} columns=${[
  ["Document", (run) => html`<a href=${to(["runs", run.id])}>${run.name}</a>`],
  ["State", (run) => html`<${State} is=${run.state} />`],
  ["Started", (run) => html`<${Time} at=${run.started} />`],
  ["Ended", (run) => html`<${Time} at=${run.ended} />`],
  ["Id", (run) => html`<code class="faint">${run.id}</code>`],
]} />`;

export function Runs({ query: { name, state, parent, before } }) {
  const filter = { name, state, parent };
  const loaded = useData(
    () => get(["runs"], { ...filter, before, limit: 50 }),
    [filter, before],
    2000,
  );
  return html`<${Card}>
    <${Form} key=${[name, state].join()} scope="read" submit="Filter" does=${(given) => go(["runs"], { parent, ...given })}>
      <${Field} label="Document" name="name" value=${name} />
      <label>State<select name="state">
        <option value="">any</option>${STATES.map((each) => html`<option defaultSelected=${each === state}>${each}</option>`)}
      </select></label>
    <//>
    <${Loaded} from=${loaded}>${({ runs, next }) => html`
      <${RunTable} runs=${runs} empty=${next ? "None on this page." : "There are none."} />
      ${(before || next) && html`<div class="row">
        ${before && html`<a class="button" href=${to(["runs"], filter)}>Newest</a>`}
        ${next && html`<a class="button" href=${to(["runs"], { ...filter, before: next })}>Older</a>`}
      </div>`}`}<//>
  <//>`;
}
