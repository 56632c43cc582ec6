"""A stage's constraints, which are about each row that goes in or comes out."""

import pyarrow.compute as pc
from msgspec.structs import replace

from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.tree import Node
from headrace_engine.rows import tables
from headrace_engine.rows.tables import Table
from headrace_engine.stages import Fragment
from headrace_engine.streaming.guards import Guards, Verdict
from headrace_engine.streaming.routing import Operator
from headrace_engine.streaming.sql_operator import judge, sift
from headrace_engine.streaming.transaction import BatchTransaction, Flow, Sequencer


class Requiring:
    def __init__(self, inner: Operator, before: Guards, after: Guards) -> None:
        self._inner, self._id = inner, before.stage.id
        self._before, self._after = _Gate(before, "before"), _Gate(after, "after")
        self._order = f"{tables.HIDDEN}order at {self._id}"

    async def process(self, flow: Flow, work: BatchTransaction) -> Flow:
        flow, counts = work.with_replays(self._id, flow), work.counts[self._id]
        given = flow.rows.append_column(self._order, tables.places(flow.rows.num_rows))
        rows, aside, dead = await self._before.sort(given, work)
        work.enter(self._id, given.num_rows - rows.num_rows)
        others = [replay for replay in work.cut.replays if replay[0] != self._id]
        inner = replace(work, cut=replace(work.cut, replays=others)) if work.cut.replays else work
        made = await self._inner.process(
            flow.then(rows) if dead or not aside else Flow(rows, flow.gone), inner
        )
        rows, late, lost = await self._after.sort(made.rows, work)
        counts.passed -= made.rows.num_rows - rows.num_rows
        rows = tables.concat([rows, aside, late])
        if self._order in rows.column_names:
            rows = (rows.sort_by(self._order) if aside or late else rows).drop_columns(self._order)
        return made.then(rows) if lost else Flow(rows, made.gone)


class _Gate:
    def __init__(self, guards: Guards, when: str) -> None:
        self._guards, self._sequencer = guards, Sequencer()
        self._tests = guards.stage.conditions(when, "always")

    async def sort(self, rows: Table, work: BatchTransaction) -> tuple[Table, Table, bool]:
        """The rows that go on, those that skip the stage, and whether any is a dead letter."""
        await self._sequencer.enter(work.number, work.context.scope)
        guards, aside, reasons = self._guards, rows.slice(0, 0), {}
        if self._tests and rows.num_rows:
            reasons = await work.context.run.engine.work(self._breaches, rows, work)
        verdict: Verdict | None = None
        if reasons:
            verdict = await judge(next(iter(reasons.values())), guards, work, "constraint")
            guards.count_streaks(reasons, rows.num_rows, verdict)
        elif rows.num_rows:
            guards.succeeded()
        self._sequencer.leave(work.number)
        if not verdict or verdict.how == "proceed":
            return rows, aside, False
        bad, rows = rows.take(list(reasons)), tables.without(rows, reasons)
        if verdict.how == "skip":
            return rows, guards.skip(bad, verdict, work), False
        work.dead_letter(guards.stage.id, bad, [f"constraint: {why}" for why in reasons.values()])
        return rows, aside, True

    def _breaches(self, rows: Table, work: BatchTransaction) -> dict[int, str]:
        found: dict[int, str] = {}
        for when, test in reversed(self._tests):
            holds = Expression(test.text, Node("and", (test.tree,)))
            _, result, _, errors = sift(
                Fragment(columns={"v": holds}, keep=("v",)), rows, work.variables
            )
            places = tables.places(rows.num_rows).filter(
                pc.invert(tables.among_places(rows, errors))
            )
            if result:
                untrue = pc.invert(pc.fill_null(result["v"].cast("bool"), False)).combine_chunks()
                found |= dict.fromkeys(
                    places.filter(untrue).to_pylist(), f"{when}: {test.text} is not true"
                )
            found |= errors
        return dict(sorted(found.items()))
