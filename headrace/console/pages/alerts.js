// Alerts, silences and channels.
import { html } from "../vendor/base.js";
import { can, get, post, request, useData } from "../api.js";
import { Chart } from "../chart.js";
import { Diagnosis } from "../diagnosis.js";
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
  headline,
  pairs,
  text,
  to,
} from "../parts.js";

const SHOWN = 200;
const link = (alert) => html`<a href=${to(["alerts", alert.id])}>${alert.name}</a>`;

function Status({ state, muted_by, acknowledged }) {
  if (muted_by) return html`<${State} is="muted" />`;
  return html`<${State} is=${acknowledged ? "acknowledged" : state} />`;
}

const Acknowledge = ({ id, acknowledged }) =>
  !acknowledged &&
  html`<${Action} does=${() => post(["alerts", id, "acknowledge"])}>Acknowledge<//>`;

export function Alerts() {
  const firing = useData(() => get(["alerts"], { limit: SHOWN }), []);
  const past = useData(() => get(["alerts"], { state: "resolved", limit: 50 }), [], 5000);
  const columns = [
    ["Name", link],
    ["Key", (alert) => pairs(alert.key), "text"],
    ["Message", headline, "text"],
  ];
  return html`
    <${Card} title=${firing.data?.count > SHOWN ? `Firing: the newest ${SHOWN} of ${count(firing.data.count)}` : "Firing"}>
      <${Loaded} from=${firing}>${({ alerts }) => html`<${Table} folds label="Firing" rows=${alerts} id=${(alert) => alert.id} empty="None is firing." columns=${[
        ["State", (alert) => html`<${Status} ...${alert} />`], ...columns, ["Severity", (alert) => alert.severity],
        ["Since", (alert) => html`<${Time} at=${alert.time} />`], can("operate") && [" Acknowledge", (alert) => html`<${Acknowledge} ...${alert} />`],
      ]} />`}<//>
    <//>
    <${Card} title="Lately resolved">
      <${Loaded} from=${past}>${({ alerts }) => html`<${Table} folds label="Lately resolved" rows=${alerts} empty="None has resolved." columns=${[
        ...columns, ["Resolved", (alert) => html`<${Time} at=${alert.time} />`],
      ]} />`}<//>
    <//>`;
}

export function Alert({ id }) {
  const loaded = useData(() => get(["alerts", id]), [id], 2000);
  const alert = loaded.data;
  const isFiring = alert?.state === "firing";
  const series = useData(
    () => get(["alerts", id, "series"]),
    [id],
    isFiring ? 10000 : Infinity,
  ).data;
  const why = useData(
    () => (isFiring ? get(["alerts", id, "diagnosis"]) : null),
    [id, isFiring],
    15000,
  ).data;
  const silence = (given) => {
    const exactly = (value) => (value === null ? null : text(value).replaceAll("*", "**"));
    const key = Object.entries(alert.key).map(([name, value]) => [`key.${name}`, exactly(value)]);
    const match = {
      name: exactly(alert.name),
      ...(alert.document && { document: exactly(alert.document) }),
      ...Object.fromEntries(key),
    };
    return post(["silences"], { json: { match, ...given } }).then(
      () => `It is silenced for ${given.for}.`,
    );
  };
  return html`<${Title} is=${alert?.name ?? "Alert"}>
      ${alert && html`<${Status} ...${alert} />`}${isFiring && html`<div class="end"><${Acknowledge} ...${alert} /></div>`}<//>
    <${Loaded} from=${loaded}>${() => html`
      <${Card}>
        <p class="cause">${headline(alert)}</p>
        <${Facts} of=${[
          ["key", pairs(alert.key)], ["severity", alert.severity], ["fired", html`<${Time} at=${alert.time} />`],
          ["resolved", alert.resolved && html`<${Time} at=${alert.resolved} />`], ["muted by", alert.silence ? html`<a href=${to(["silences"])}>${alert.muted_by}</a>` : alert.muted_by], ["channels", alert.to.join(", ")],
          ["rule", alert.run && html`<a href=${to(["runs", alert.run])}>${alert.document}: ${alert.activity}</a>`],
          ["row", alert.run && html`<${Json} value=${alert.row} />`],
        ]} />
        ${isFiring && !alert.muted_by && html`<${Form} submit="Silence" does=${silence}>
          <${Field} label="For" name="for" value="2h" size="6" required /><${Field} label="Note" name="note" grow /><//>`}
      <//>
      ${why?.diagnoses[0]?.causes[0].type !== "condition" && html`<${Diagnosis} answer=${why} />`}
      ${series && alert.run && html`<${Card} title="Around the moment that it fired">${series.rows.length
        ? html`<${Chart} label="The value around the moment that it fired" ...${series} mark=${series.fired} />`
        : html`<p class="empty">No stream holds a number that this rule looks at. Give its pipeline a <code>to</code> to keep them.</p>`}<//>`}`}<//>`;
}

export function Silences() {
  const add = ({ match, ...more }) => {
    const labels = match
      .trim()
      .split(/\s+(?=[^\s=]+=)/)
      .map((word) => (word.includes("=") ? word.split(/=(.*)/s, 2) : ["name", word]));
    const json = {
      match: Object.fromEntries(labels),
      ...more,
      timezone: Intl.DateTimeFormat().resolvedOptions().timeZone,
    };
    return post(["silences"], { json }).then(
      ({ alerts }) => `It matches ${count(alerts)} that are firing.`,
    );
  };
  return html`<${Card}>
    <${Form} submit="Silence" main does=${add}>
      <${Field} label="Name, and labels" name="match" placeholder="hot site=north" required grow />
      <${Field} label="For" name="for" value="2h" size="6" required />
      <${Field} label="Again at, as cron" name="schedule" placeholder="never" size="12" /><${Field} label="Note" name="note" grow />
    <//>
    <${Loaded} from=${useData(() => get(["silences"]), [], 3000)}>${({ silences }) => html`
      <${Table} folds label="Silences" rows=${silences} id=${(one) => one.id} empty="Nothing is silenced." columns=${[
        ["Matches", (one) => pairs(one.match), "text"], ["State", (one) => html`<${State} is=${one.active ? "muted" : "scheduled"} />`],
        ["From", (one) => html`<${Time} at=${one.from} />`], ["Until", (one) => html`<${Time} at=${one.until} />`],
        ["Again", (one) => one.schedule], ["Note", (one) => one.note, "text"],
        can("operate") && [" End", (one) => html`<${Action} does=${() => request("DELETE", ["silences", one.id])}>End<//>`],
      ]} />`}<//>
  <//>`;
}

export function Channels() {
  const test = (name) =>
    post(["channels", name, "test"]).then(() => `A notice is on its way to ${name}.`);
  return html`<${Card}><${Loaded} from=${useData(() => get(["channels"]), [], 2000)}>${({ channels }) => html`
    <${Table} folds label="Channels" rows=${channels} empty="There are none. Name them in headrace.toml." columns=${[
      ["Name", (one) => one.name], ["Kind", (one) => one.kind], ["State", (one) => html`<${State} is=${one.state} />`],
      ["Sent", (one) => count(one.sent), "number"], ["Undelivered", (one) => count(one.undelivered), "number"], ["Why", (one) => one.reason, "text"],
      can("operate") && [" Test", (one) => html`<${Action} does=${() => test(one.name)}>Test<//>`],
    ]} />`}<//><//>`;
}
