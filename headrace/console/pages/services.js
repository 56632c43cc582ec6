// Services and their endpoints.
import { html } from "../vendor/base.js";
import { can, get, request, useData } from "../api.js";
import { Action, Card, Loaded, State, Table, count, pairs, seconds } from "../parts.js";

function Drain({ service, id, state }) {
  const isDrained = ["draining", "drained"].includes(state);
  const does = () =>
    request(isDrained ? "DELETE" : "PUT", ["services", service, "endpoints", id, "drain"]);
  return html`<${Action} does=${does}>${isDrained ? "Undrain" : "Drain"}<//>`;
}

export function Services() {
  return html`<${Loaded} from=${useData(() => get(["services"]), [])}>${({ services, endpoints }) => services.length
    ? services.map(({ name, in_flight, queued, note }) => html`<${Card} key=${name} title=${name}
        tools=${html`<span class="faint">${count(in_flight)} under way · ${count(queued)} waiting</span>`}>
      <${Table} folds label="Endpoints of ${name}" rows=${endpoints.filter((one) => one.service === name)} id=${(one) => one.id}
        empty=${html`<${State} is="down">It has no endpoint. ${note}<//>`} columns=${[
        ["Endpoint", (one) => html`${one.url} <span class="faint">${pairs(one.labels)}</span>`],
        ["State", (one) => html`<${State} is=${one.state} />`],
        ["Why", (one) => one.reason, "text"],
        ["Under way", (one) => one.in_flight + (one.capacity ? ` of ${one.capacity}` : ""), "number"],
        ["Load", (one) => (one.load == null ? "" : `${Math.round(one.load * 100)}%`), "number"],
        ["Latency", (one) => seconds(one.latency_s), "number"],
        ["Calls", (one) => count(one.calls), "number"],
        ["Failed", (one) => count(one.failures), "number"],
        can("operate") && [" Drain", (one) => html`<${Drain} ...${one} />`],
      ]} /><//>`)
    : html`<${Card}><p class="empty">No service has an endpoint. Add one with <code>headrace register NAME URL</code>.</p><//>`}<//>`;
}
