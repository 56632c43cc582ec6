"""The operator of `<start>`, which starts a child run for each key that it has not seen."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.elements.parameters import Parameter
from headrace_dscl.errors import InvalidError
from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.tree import Node, literal
from headrace_dscl.values import conform
from headrace_engine.rows import columns, event_json, jsonrows, tables
from headrace_engine.rows.columns import keys_of
from headrace_engine.rows.tables import Table
from headrace_engine.stages import Batch, Child, Fragment, Machine, Moment, Outcome, State
from headrace_engine.storage.keys import StateTableName
from headrace_engine.streaming.state_backend.state_table import AT, NAME, StateTable
from headrace_services.alerting.rule import StartRule


class ChildStarter(Machine):
    """Asks the engine for one run for each new key. The runs commit with the keys that it stores.

    Its inputs are the parts of the key, as `k0`, `k1` and so on, and the parameters, as `p0`, `p1`.
    """

    def __init__(self, rule: StartRule, state: State) -> None:
        keys = {f"k{number}": part for number, part in enumerate(rule.key)}
        values = {
            f"p{number}": _expression_of(parameter)
            for number, parameter in enumerate(rule.parameters)
        }
        self.inputs = Fragment(columns=keys | values, keep=(*keys, *values), required=tuple(keys))
        self._rule = rule
        self._started = StateTable(state, StateTableName.STARTED_KEYS)

    def step(self, batch: Batch, moment: Moment) -> Outcome:
        outcome = Outcome()
        if not batch.inputs.num_rows:
            return outcome
        new = self._rows_with_new_keys(batch.inputs)
        indices = new["index"].to_pylist()
        keys = new[NAME].to_pylist() if self._rule.key else indices
        inputs = jsonrows.padded_records(batch.inputs.take(new["index"]))
        rows = event_json.records(batch.rows.take(new["index"]))

        started: dict[object, int] = {}
        for number, (key, row_inputs, row) in enumerate(zip(keys, inputs, rows, strict=True)):
            if key in started:
                continue
            try:
                values = self._variables(row_inputs)
            except InvalidError as error:
                outcome.refused[indices[number]] = f"rejected: {error.message}"
                continue
            started[key] = number
            outcome.children.append(Child(self._rule.workflow, values, row))
        if self._rule.key and started:
            self._started.add(new.select([AT, NAME]).take(list(started.values())))
        return outcome

    def _rows_with_new_keys(self, inputs: Table) -> Table:
        """Return the `index`, and any key, of each row whose key no earlier batch has started."""
        rows = pa.table({"index": tables.indices(inputs.num_rows)})
        if not self._rule.key:
            return rows
        keys = keys_of(inputs)
        rows = rows.append_column(NAME, keys).append_column(AT, columns.hashes(keys))
        if known := self._started.find(rows[AT]):
            rows = rows.filter(pc.invert(columns.among(keys, known[NAME])))
        return rows

    def _variables(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Return a child's variables, in their declared types. Raises `InvalidError`."""
        return {
            parameter.key: conform(inputs[f"p{number}"], self._rule.types[parameter.key])
            for number, parameter in enumerate(self._rule.parameters)
        }


def _expression_of(parameter: Parameter) -> Expression:
    if parameter.expr:
        return parameter.expr
    if parameter.variable:
        return Expression(parameter.key, Node("variable", (), parameter.variable))
    return Expression(parameter.key, literal(parameter.value))
