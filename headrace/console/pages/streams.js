// Streams, one stream's tail, and dead letters.
import { html, useState } from "../vendor/base.js";
import { can, get, post, request, useData, useRates } from "../api.js";
import { Diagnosis } from "../diagnosis.js";
import {
  Action,
  Card,
  Json,
  Loaded,
  State,
  Table,
  Time,
  Title,
  columnsOf,
  count,
  to,
} from "../parts.js";

const TAIL = 50;
const LETTERS = 200;

async function load() {
  const answer = await get(["streams"]);
  return {
    ...answer,
    counts: Object.fromEntries(answer.streams.map(({ name, events }) => [name, events])),
  };
}

/** The runs that keep events past their stream's retention. */
function Holds({ holds }) {
  if (!holds.length) return null;
  return html`<${Card} title="Retention is held back" tools=${html`<span class="faint">Cancel the runs that you will not resume</span>`}>
    <${Table} folds label="Retention is held back" rows=${holds} columns=${[
      ["Stream", (hold) => html`<a href=${to(["streams", hold.stream])}>${hold.stream}</a>`],
      ["Run", (hold) => html`<a href=${to(["runs", hold.run])}>${hold.document}</a>`],
      ["State", (hold) => html`<${State} is=${hold.state} />`],
      ["Events", (hold) => count(hold.events), "number"], ["Bytes", (hold) => count(hold.bytes), "number"],
    ]} /><//>`;
}

export function Streams() {
  const loaded = useData(load, []);
  const rate = useRates(loaded.data?.counts);
  const link = (name) => html`<a href=${to(["streams", name])}>${name}</a>`;
  const gaps = (loaded.data?.ties ?? []).flatMap((binding) =>
    binding.gaps.map((gap) => ({ ...gap, stream: binding.stream })),
  );
  return html`<${Loaded} from=${loaded}>${({ streams, ties, holds }) => html`
    <${Card}><${Table} label="Streams" rows=${streams.toSorted((a, b) => a.own - b.own)} columns=${[
      ["Name", (row) => link(row.name)], [" Note", (row) => (row.own ? "Headrace's own" : row.ended && "ended"), "faint"],
      ["Events", (row) => count(row.events), "number"], ["A second", (row) => count(rate(row.name)), "number"],
    ]} empty=${html`No event has come. Send some with <code>headrace publish NAME FILE</code>.`} /><//>
    <${Holds} holds=${holds} />
    ${ties.length > 0 && html`<${Card} title="Sources and sinks"><${Table} folds label="Sources and sinks" rows=${ties} columns=${[
      ["Stream", (binding) => link(binding.stream)], ["Way", (binding) => binding.way], ["Connector", (binding) => binding.connector],
      ["State", (binding) => html`<${State} is=${binding.state} />`], ["Behind", (binding) => count(binding.behind), "number"], ["Why", (binding) => binding.reason, "text"],
    ]} /><//>`}
    ${gaps.length > 0 && html`<${Card} title="Gaps" tools=${html`<a href=${to(["alerts"])}>Resolve them among the alerts</a>`}>
      <${Table} folds label="Gaps" rows=${gaps} columns=${[
        ["Stream", (gap) => link(gap.stream)], ["Found", (gap) => html`<${Time} at=${gap.time} />`], ["What is known", (gap) => gap.message, "text"],
      ]} /><//>`}`}<//>`;
}

export function Stream({ id }) {
  const [isPaused, setPaused] = useState(false);
  const loaded = useData(
    async (last) => {
      if (isPaused && last) return last;
      const stream = await get(["streams", id]);
      const isSame = stream.events === last?.events;
      return {
        ...stream,
        tail: isSame
          ? last.tail
          : await get(["streams", id, "events"], {
              from: Math.max(stream.events - TAIL, 0),
              limit: TAIL,
            }),
      };
    },
    [id],
  );
  const why = useData(() => get(["streams", id, "diagnosis"]), [id], 15000).data;
  const sql = `SELECT * FROM "${id.replaceAll('"', '""')}" LIMIT 100`;
  return html`<${Title} is=${id}><span class="faint">${count(loaded.data?.events)} events</span>
      <a class="button end" href=${to(["query"], { sql })}>Query</a><//>
    <${Diagnosis} answer=${why} />
    <${Loaded} from=${loaded}>${({ fields, tail, holds }) => {
      const names = [...new Set(tail.flatMap(Object.keys))]; const rows = tail.toReversed().map((event) => names.map((name) => event[name]));
      return html`
        <${Holds} holds=${holds} />
        <${Card} title="Latest events" tools=${html`<button onClick=${() => setPaused(!isPaused)}>${isPaused ? "Follow" : "Pause"}</button>`}>
          <${Table} label="Latest events" rows=${rows} columns=${columnsOf(names, rows)} empty="It has none." /><//>
        <${Card} title="Fields"><${Table} label="Fields" rows=${fields} empty="It has none." columns=${[
          ["Name", (field) => field.name], ["Type", (field) => field.type, "text"],
        ]} /><//>`;
    }}<//>`;
}

export function DeadLetters({ query: { run } }) {
  const loaded = useData(() => get(["dead-letters"], { run, limit: LETTERS }), [run], 5000);
  const replay = (id) =>
    post(["dead-letters", "replay"], { query: { run, id } }).then(
      ({ replayed, skipped }) =>
        `${count(replayed)} replayed; one that fails again is listed anew.${skipped ? ` ${count(skipped)} could not be: replay one alone to see why.` : ""}`,
    );
  const discard = (id) =>
    request("DELETE", ["dead-letters"], { query: { run, id } }).then(
      ({ discarded }) => `${count(discarded)} discarded.`,
    );
  const any = loaded.data?.length > 0;
  const title = loaded.data?.length === LETTERS ? `The oldest ${LETTERS}` : "Waiting";
  return html`<${Card} title=${run ? `${title}, of one run` : title} tools=${any && html`
      <${Action} does=${() => replay()}>Replay all<//><${Action} ask="Discard them all for good?" does=${() => discard()}>Discard all<//>`}>
    <${Loaded} from=${loaded}>${(letters) => html`<${Table} folds label="Dead letters" rows=${letters} id=${(one) => one.id} empty="There are none." columns=${[
      ["Where", (one) => (one.run ? html`<a href=${to(["runs", one.run])}>${one.activity}</a>` : one.stream)],
      ["Reason", (one) => one.reason, "text"],
      ["Record", (one) => html`<${Json} value=${one.record} />`, "text"],
      can("operate") && [" Actions", ({ id }) => html`<div class="row">
        <${Action} does=${() => replay(id)}>Replay<//><${Action} ask="Discard it for good?" does=${() => discard(id)}>Discard<//></div>`],
    ]} />`}<//>
  <//>`;
}
