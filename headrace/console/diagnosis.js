// A diagnosis: the first in full, and the others in brief.
import { html } from "./vendor/base.js";
import { Card, Facts, Json, text, to } from "./parts.js";

function Cause({ cause, run }) {
  const [advice, command] = cause.suggestion.split(/(?<=, then:) (?=headrace )/);
  const evidence = Object.entries(cause.evidence).filter(
    ([name, value]) => name !== "error" || !cause.explanation.includes(value),
  );
  function shown(name, value) {
    if (name === "diff") return html`<pre>${value.join("\n")}</pre>`;
    return typeof value === "object" ? html`<${Json} value=${value} />` : text(value);
  }
  return html`<div class="stack">
    <p class="cause">${cause.explanation}</p>
    <${Facts} of=${[
      ["where", cause.run && cause.run !== run ? html`<a href=${to(["runs", cause.run])}>${cause.activity ?? cause.run}</a>` : cause.activity],
      ...evidence.map(([name, value]) => [name.replaceAll("_", " "), shown(name, value)]),
      ["brought down", cause.brought_down.join("; ")],
    ]} />
    <p class="advice">${advice} ${command && html`<code>${command}</code>`}</p>
  </div>`;
}

export function Diagnosis({ answer, run }) {
  const [first, ...others] = answer?.diagnoses ?? [];
  return (
    first &&
    html`<${Card} title=${others.length ? "Likeliest cause" : "Cause"} tone="bad">
    ${first.causes.map((cause) => html`<${Cause} cause=${cause} run=${run} />`)}
    ${others.length > 0 && html`<details>
      <summary>${others.length}${answer.more ? " and more" : ""} other ${others.length > 1 ? "diagnoses fit" : "diagnosis fits"}</summary>
      <ul>${others.map((other) => html`<li>${other.causes.map((cause) => cause.explanation).join(" And: ")}</li>`)}</ul>
      <p>${answer.look_at && `To tell them apart: ${answer.look_at}`}</p>
    </details>`}
  <//>`
  );
}
