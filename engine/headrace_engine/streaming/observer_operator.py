"""Adjacent stateful stages that pass their rows on unchanged, as alerts do.

They all see the same rows, so their inputs are computed together, and each distinct expression once.
One of them may also leave a note on the rows for those after it: a hidden column that is dropped at
the end of the operator.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from headrace_dscl.expressions import Expression
from headrace_engine.rows import footprint, predicates, projection, tables
from headrace_engine.rows.duck import SqlError
from headrace_engine.rows.predicates import Kernel
from headrace_engine.rows.tables import Column, Table
from headrace_engine.stages import Fragment
from headrace_engine.streaming.stateful_operator import StatefulOperator
from headrace_engine.streaming.transaction import BatchTransaction, Changelog

NOTES = tables.HIDDEN + "notes"
"""A stage may add notes to rows that have this column. The name of a note begins with this name."""

type _Columns = dict[str, Column]


class ObserverOperator:
    """Runs adjacent stages that have `only_watches` set, with their inputs computed together."""

    def __init__(self) -> None:
        self._observers: list[StatefulOperator] = []
        self._inputs: _SharedInputs | None = None

    def add(self, observer: StatefulOperator) -> None:
        self._observers.append(observer)

    async def process(self, changelog: Changelog, transaction: BatchTransaction) -> Changelog:
        rows = changelog.rows
        row_count = rows.num_rows
        has_several = len(self._observers) > 1
        if has_several:
            rows = rows.combine_chunks()  # Each `take` from a column in chunks would copy it all.
        all_inputs = None
        if row_count and not transaction.plan.replays:
            all_inputs = await self._compute_inputs(rows, transaction)
        if row_count and has_several:
            rows = rows.append_column(NOTES, tables.repeat(True, row_count))
        changelog = Changelog(rows, changelog.retractions)

        notes = {}
        for index, observer in enumerate(self._observers):
            if changelog.rows is not rows:
                rows = changelog.rows
                notes = {name: rows[name] for name in _note_columns(rows) if name != NOTES}
            inputs = None
            # If an earlier stage has made dead letters, the inputs no longer match the rows.
            if all_inputs and rows.num_rows == row_count:
                columns = all_inputs[index] | notes
                has_only_rows = changelog.retractions is None
                if has_only_rows and await observer.pass_if_ignored(columns, rows, transaction):
                    continue
                inputs = pa.Table.from_arrays(list(columns.values()), list(columns))
            changelog = await observer.process(changelog, transaction, inputs)

        retractions = changelog.retractions
        if retractions:
            retractions = _without_notes(retractions)
        return Changelog(_without_notes(changelog.rows), retractions)

    async def _compute_inputs(
        self, rows: Table, transaction: BatchTransaction
    ) -> list[_Columns] | None:
        if not self._inputs:
            machines = [await observer.machine(transaction) for observer in self._observers]
            self._inputs = _SharedInputs([machine.inputs for machine in machines])
        if not transaction.scales.is_cheap(self._inputs.cost, rows, transaction.size_limits):
            return None  # Each stage computes its own, in the sandbox if need be.
        plan = self._inputs.plan_for(rows.schema, transaction.variables)
        engine = transaction.context.run.engine
        if plan.rest:
            return await engine.work(plan.compute, rows, transaction.variables)
        size_bytes = rows.get_total_buffer_size()
        return await engine.work_on(size_bytes, plan.compute, rows, transaction.variables)


def _note_columns(rows: Table) -> list[str]:
    return [name for name in rows.column_names if name.startswith(NOTES)]


def _without_notes(rows: Table) -> Table:
    notes = _note_columns(rows)
    return rows.drop_columns(notes) if notes else rows


class _SharedInputs:
    """The distinct expressions among the inputs of several stages, each under an alias."""

    def __init__(self, fragments: Sequence[Fragment]) -> None:
        self.aliases: list[dict[str, str]] = []
        """For each stage: the alias of each of its inputs."""
        self.expressions: dict[str, Expression] = {}
        self.required: set[str] = set()
        self._plan: _Plan | None = None
        alias_of_expression: dict[str, str] = {}
        for fragment in fragments:
            aliases = {}
            for name, expression in fragment.columns.items():
                unused = f"in{len(alias_of_expression)}"
                aliases[name] = alias_of_expression.setdefault(repr(expression), unused)
                self.expressions[aliases[name]] = expression
            self.required.update(aliases[name] for name in fragment.required)
            self.aliases.append(aliases)
        self.cost = footprint.cost_of_one(Fragment(columns=self.expressions))

    def plan_for(self, schema: Any, variables: Mapping[str, Any]) -> _Plan:
        if not (self._plan and self._plan.schema == schema):
            self._plan = _Plan(self, schema, variables)
        return self._plan


class _Plan:
    """How to compute shared inputs from rows of one schema: by kernels, and the rest in one query."""

    def __init__(self, inputs: _SharedInputs, schema: Any, variables: Mapping[str, Any]) -> None:
        self.schema = schema
        self._aliases = inputs.aliases
        self._kernels: dict[str, Kernel] = {}
        rest = {}
        for alias, expression in inputs.expressions.items():
            kernel = predicates.column_for(expression.tree, schema)
            kernel = kernel or predicates.kernel_for(expression.tree, schema, variables)
            if kernel and alias not in inputs.required:
                self._kernels[alias] = kernel
            else:
                rest[alias] = expression
        required = tuple(inputs.required)
        self.rest = Fragment(columns=rest, keep=tuple(rest), required=required) if rest else None

    def compute(self, rows: Table, variables: Mapping[str, Any]) -> list[_Columns] | None:
        """Return each stage's inputs, or None if any row fails. Each stage then computes its own."""
        computed = {alias: kernel(rows) for alias, kernel in self._kernels.items()}
        if self.rest:
            try:
                computed |= tables.columns_of(projection.apply([self.rest], rows, variables).rows)
            except SqlError:
                return None
        hidden = {name: rows[name] for name in rows.column_names if name.startswith(tables.HIDDEN)}
        return [
            {name: computed[alias] for name, alias in aliases.items()} | hidden
            for aliases in self._aliases
        ]
