"""Neighbouring stages that only watch their rows. One query computes the inputs of them all."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from headrace_engine.pipelines.stateful import Stateful
from headrace_engine.pipelines.work import Flow, Work
from headrace_engine.rows import projection, tables
from headrace_engine.rows.duck import SqlError
from headrace_engine.rows.tables import Table
from headrace_engine.stages import Fragment


class Watching:
    def __init__(self) -> None:
        self.stages: list[Stateful] = []
        self._plan: _Plan | None = None

    async def process(self, flow: Flow, work: Work) -> Flow:
        given, shares = flow, None
        if flow.rows.num_rows and not work.cut.replays:
            if not self._plan:
                self._plan = _Plan([(await stage.machine(work)).inputs for stage in self.stages])
            shares = await work.context.run.engine.work(
                self._plan.compute, flow.rows, work.variables
            )
        for place, stage in enumerate(self.stages):
            flow = await stage.process(
                flow, work, shares[place] if shares and flow is given else None
            )
        return flow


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
