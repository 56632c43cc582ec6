"""Adjacent stateful stages that pass their rows on unchanged, as alerts do.

They all see the same rows, so one query computes the inputs of them all. One of them may also leave
a note on the rows for those after it: a hidden column that is dropped at the end of the operator.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from headrace_dscl.expressions import Expression
from headrace_engine.rows import projection, tables
from headrace_engine.rows.duck import SqlError
from headrace_engine.rows.tables import Table
from headrace_engine.stages import Fragment
from headrace_engine.streaming.stateful_operator import StatefulOperator
from headrace_engine.streaming.transaction import BatchTransaction, Changelog

NOTES = tables.HIDDEN + "notes"
"""A stage may add notes to rows that have this column. The name of a note begins with this name."""


class ObserverOperator:
    """Runs adjacent stages that have `only_watches` set, with their inputs computed together."""

    def __init__(self) -> None:
        self._observers: list[StatefulOperator] = []
        self._query: _SharedQuery | None = None

    def add(self, observer: StatefulOperator) -> None:
        self._observers.append(observer)

    async def process(self, changelog: Changelog, transaction: BatchTransaction) -> Changelog:
        row_count = changelog.rows.num_rows
        all_inputs = None
        if row_count and not transaction.plan.replays:
            all_inputs = await self._compute_inputs(changelog.rows, transaction)
        if row_count and len(self._observers) > 1:
            marked = changelog.rows.append_column(NOTES, tables.repeat(True, row_count))
            changelog = Changelog(marked, changelog.retractions)

        for index, observer in enumerate(self._observers):
            inputs = None
            # If an earlier stage has made dead letters, the inputs no longer match the rows.
            if all_inputs and changelog.rows.num_rows == row_count:
                inputs = all_inputs[index]
                for name in _note_columns(changelog.rows):
                    if name != NOTES:
                        inputs = inputs.append_column(name, changelog.rows[name])
            changelog = await observer.process(changelog, transaction, inputs)

        retractions = changelog.retractions
        if retractions:
            retractions = _without_notes(retractions)
        return Changelog(_without_notes(changelog.rows), retractions)

    async def _compute_inputs(
        self, rows: Table, transaction: BatchTransaction
    ) -> list[Table] | None:
        if not self._query:
            machines = [await observer.machine(transaction) for observer in self._observers]
            self._query = _SharedQuery([machine.inputs for machine in machines])
        engine = transaction.context.run.engine
        return await engine.work(self._query.compute, rows, transaction.variables)


def _note_columns(rows: Table) -> list[str]:
    return [name for name in rows.column_names if name.startswith(NOTES)]


def _without_notes(rows: Table) -> Table:
    return rows.drop_columns(_note_columns(rows))


class _SharedQuery:
    """One query for the inputs of several stages, in which each distinct expression occurs once."""

    def __init__(self, fragments: Sequence[Fragment]) -> None:
        self._aliases: list[dict[str, str]] = []
        """For each stage: the query's column for each of the stage's inputs."""
        alias_of_expression: dict[str, str] = {}
        columns: dict[str, Expression] = {}
        required: list[str] = []
        for fragment in fragments:
            aliases = {}
            for name, expression in fragment.columns.items():
                unused = f"in{len(alias_of_expression)}"
                aliases[name] = alias_of_expression.setdefault(repr(expression), unused)
                columns[aliases[name]] = expression
            required += [aliases[name] for name in fragment.required]
            self._aliases.append(aliases)
        self._fragment = Fragment(columns=columns, keep=tuple(columns), required=tuple(required))

    def compute(self, rows: Table, variables: Mapping[str, Any]) -> list[Table] | None:
        """Return each stage's inputs, or None if any row fails. Each stage then computes its own."""
        try:
            result = tables.columns_of(projection.apply([self._fragment], rows, variables).rows)
        except SqlError:
            return None
        hidden = {name: values for name, values in result.items() if name.startswith(tables.HIDDEN)}
        return [
            pa.table({name: result[alias] for name, alias in aliases.items()} | hidden)
            for aliases in self._aliases
        ]
