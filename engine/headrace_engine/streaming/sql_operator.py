"""Row-wise SQL under a stage's handlers, and the stages that are nothing more."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import pyarrow.compute as pc
from msgspec.structs import replace

from headrace_broker.faults import FailedError, Fault, Kind
from headrace_engine.rows import projection, tables
from headrace_engine.rows.duck import SqlError
from headrace_engine.rows.tables import Table
from headrace_engine.stages import Fragment
from headrace_engine.streaming.guards import Guards, Task, Verdict
from headrace_engine.streaming.transaction import BatchTransaction, Flow, Sequencer
from headrace_engine.workflow.context import FIRST, Attempt

_HINT = "mend the data, or guard the expression with try_cast or case"


async def compute(
    fragment: Fragment, rows: Table, guards: Guards, work: BatchTransaction
) -> tuple[Table, Table, Table]:
    """Apply one fragment under a stage's handlers.

    Gives the rows that it could be computed on, the result for those, and the rows that a handler
    passes on unchanged.
    """
    engine, none = work.context.run.engine, rows.slice(0, 0)
    try:
        good, result, bad, reasons = await engine.work(sift, fragment, rows, work.variables)
    except SqlError as error:
        raise FailedError(Fault("error", str(error), activity=guards.stage.id)) from None
    if not reasons:
        if rows.num_rows:
            guards.succeeded()
        return rows, result, none

    verdict = await judge(next(iter(reasons.values())), guards, work)
    guards.count_streaks(reasons, rows.num_rows, verdict)
    if verdict.how == "skip":
        return good, result, guards.skip(bad, verdict, work)
    work.dead_letter(guards.stage.id, bad, [f"rejected: {reason}" for reason in reasons.values()])
    return good, result, none


def sift(
    fragment: Fragment, rows: Table, variables: Mapping[str, Any]
) -> tuple[Table, Table, Table, dict[int, str]]:
    """The rows that it can be computed on, their result, the others, and by place why not."""
    reasons: dict[int, str] = {}
    good, bad = rows, rows.slice(0, 0)
    for quickly in True, False, None:
        try:
            return (
                good,
                projection.apply([fragment], good, variables).rows if good.num_rows else good,
                bad,
                reasons,
            )
        except SqlError:
            if quickly is None:
                raise
        reasons = projection.faults(fragment, rows, variables, quickly)
        failing = tables.among_places(rows, reasons)
        good, bad = rows.filter(pc.invert(failing)), rows.filter(failing)
    raise AssertionError


async def judge(
    reason: str, guards: Guards, work: BatchTransaction, kind: Kind = "rejected"
) -> Verdict:
    """What the handlers make of it. SQL fails the same every time, so it is not run again."""
    fault = work.context.locate(
        Fault(kind, reason, _HINT) if kind == "rejected" else Fault(kind, reason, waiver="rows"),
        guards.stage.id,
        FIRST,
    )

    async def fail(attempt: Attempt) -> NoReturn:
        raise FailedError(replace(fault, attempt=attempt.number))

    verdict: Verdict = await guards.run(
        Task(guards.stage.id, fail, lambda _, attempt: fail(attempt)), work.context
    )
    return verdict


def note_absent(
    stage: str, fragment: Fragment, names: Sequence[str], work: BatchTransaction
) -> list[str]:
    """Note the columns that a stage misses among `names`, and give those that come out of it."""
    work.counts[stage].absent, after = projection.absent(fragment, names)
    return after


class Fused:
    """Neighbouring SQL stages. They run as one query, and apart only to find which one failed."""

    _PLACE = tables.HIDDEN + "place"

    def __init__(self) -> None:
        self.stages: list[tuple[Fragment, Guards]] = []
        self._sequencer = Sequencer()

    async def process(self, flow: Flow, work: BatchTransaction) -> Flow:
        await self._sequencer.enter(work.number, work.context.scope)
        rows = flow.rows
        if work.cut.replays:
            for fragment, guards in self.stages:
                rows = await self._apart(
                    fragment, guards, work.with_replays(guards.stage.id, Flow(rows)).rows, work
                )
        elif rows.num_rows:
            names = tables.visible(rows)
            for fragment, guards in self.stages:
                names = note_absent(guards.stage.id, fragment, names, work)
            try:
                rows = await self._together(rows, work)
            except SqlError:
                for fragment, guards in self.stages:
                    rows = await self._apart(fragment, guards, rows, work)
        self._sequencer.leave(work.number)
        return flow.then(rows)

    async def _together(self, rows: Table, work: BatchTransaction) -> Table:
        fragments = [fragment for fragment, _ in self.stages]
        result = await work.context.run.engine.work(
            projection.apply, fragments, rows, work.variables
        )
        left = rows.num_rows
        for (_, guards), removed in zip(self.stages, result.removed, strict=True):
            counts = work.enter(guards.stage.id, left)
            if left:
                guards.succeeded()
            left -= removed
            counts.removed += removed
            counts.passed += left
        return result.rows

    async def _apart(
        self, fragment: Fragment, guards: Guards, rows: Table, work: BatchTransaction
    ) -> Table:
        counts = work.enter(guards.stage.id, rows.num_rows)
        if not rows.num_rows:
            return rows
        good, result, skipped = await compute(
            fragment, rows.append_column(self._PLACE, tables.places(rows.num_rows)), guards, work
        )
        counts.removed += good.num_rows - result.num_rows
        counts.passed += result.num_rows
        counts.streak = guards.streak
        if skipped.num_rows:
            result = tables.concat([result, skipped]).sort_by(self._PLACE)
        return result.drop_columns(self._PLACE)
