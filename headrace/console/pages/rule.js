// A case that no rule covers, and a form for the rule that would.
import { html } from "../vendor/base.js";
import { get, post, useData } from "../api.js";
import { Card, Field, Form, Json, Table } from "../parts.js";

export function RuleCase({ run }) {
  const mayLack = run.waiting_for?.kind === "rule" || run.state === "failed";
  const hasRules = mayLack && run.has_rules;
  const { data } = useData(
    () => (hasRules ? get(["runs", run.id, "case"]) : null),
    [run.id, hasRules],
    3000,
  );
  if (!data || data.conclusion.length) return null;
  const rows = data.differences.length
    ? data.differences
    : Object.entries(data.case).map(([name, value]) => ({ name, case: value }));
  const add = (json) =>
    post(["runs", run.id, "rules"], { json, query: { activity: data.activity } }).then(
      ({ note }) => (note ? `The rule has been added, but ${note}.` : "The rule has been added."),
    );
  return html`<${Card} title="No rule of ${data.activity} covers this case">
    <${Table} label="The case" rows=${rows} empty="It has no variables." columns=${[
      ["Variable", (row) => row.name],
      ["This case", (row) => html`<${Json} value=${row.case} />`, "text"],
      data.differences.length && [`Cornerstone of ${data.compared_with.join(" / ")}`, (row) => html`<${Json} value=${row.cornerstone} />`, "text"],
    ]} />
    <${Form} submit="Add the rule" main does=${add}>
      <${Field} label="If" name="test" required grow placeholder="amount > 100" />
      <${Field} label="Then, as XML" name="then" required grow placeholder='<call workflow="…"/>' />
    <//>
  <//>`;
}
