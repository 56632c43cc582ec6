"""Neighbouring stages that only watch their rows. One query computes the inputs of them all.

One of them may leave a note on the rows for those after it: a hidden column that goes no further.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from headrace_engine.rows import projection, tables
from headrace_engine.rows.duck import SqlError
from headrace_engine.rows.tables import Table
from headrace_engine.stages import Fragment
from headrace_engine.streaming.stateful_operator import Stateful
from headrace_engine.streaming.transaction import BatchTransaction, Flow

NOTES = tables.HIDDEN + "notes"
"""Rows that have this column take notes, each in a column whose name begins so."""


class Watching:
    def __init__(self) -> None:
        self.stages: list[Stateful] = []
        self._plan: _Plan | None = None

    async def process(self, flow: Flow, work: BatchTransaction) -> Flow:
        shares, count = None, flow.rows.num_rows
        if count and not work.cut.replays:
            if not self._plan:
                self._plan = _Plan([(await stage.machine(work)).inputs for stage in self.stages])
            shares = await work.context.run.engine.work(
                self._plan.compute, flow.rows, work.variables
            )
        if count and len(self.stages) > 1:
            flow = Flow(flow.rows.append_column(NOTES, tables.repeat(True, count)), flow.gone)
        for place, stage in enumerate(self.stages):
            inputs = None
            if shares and flow.rows.num_rows == count:
                inputs = shares[place]
                for name in {*_notes(flow.rows)} - {NOTES}:
                    inputs = inputs.append_column(name, flow.rows[name])
            flow = await stage.process(flow, work, inputs)
        return Flow(_without_notes(flow.rows), flow.gone and _without_notes(flow.gone))


def _notes(rows: Table) -> list[str]:
    return [name for name in rows.column_names if name.startswith(NOTES)]


def _without_notes(rows: Table) -> Table:
    return rows.drop_columns(_notes(rows))


class _Plan:
    def __init__(self, inputs: Sequence[Fragment]) -> None:
        names: dict[str, str] = {}
        self._shares = [
            {own: names.setdefault(repr(e), f"in{len(names)}") for own, e in each.columns.items()}
            for each in inputs
        ]
        pairs = list(zip(inputs, self._shares, strict=True))
        columns = {share[own]: e for each, share in pairs for own, e in each.columns.items()}
        required = {share[own] for each, share in pairs for own in each.required}
        self._whole = Fragment(None, columns, tuple(columns), tuple(required))

    def compute(self, rows: Table, variables: Mapping[str, Any]) -> list[Table] | None:
        """None if any row fails. Each stage then finds out for itself."""
        try:
            whole = tables.columns_of(projection.apply([self._whole], rows, variables).rows)
        except SqlError:
            return None
        hidden = {name: values for name, values in whole.items() if name.startswith(tables.HIDDEN)}
        return [
            pa.table({own: whole[name] for own, name in share.items()} | hidden)
            for share in self._shares
        ]
