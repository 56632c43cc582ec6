"""The stages that route rows: groups, branches and the way into a stream."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from headrace_dscl.elements.stages import StageCondition
from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.tree import Node, literal
from headrace_engine.rows import tables
from headrace_engine.rows.tables import (
    ARRIVED,
    AS_OF,
    IDENTITY,
    RETRACTED,
    REVISED,
    TRAVELLING,
    Table,
)
from headrace_engine.stages import Fragment, Moment
from headrace_engine.streaming.guards import Guards
from headrace_engine.streaming.keyed_state import StageState
from headrace_engine.streaming.sql_operator import compute, note_absent
from headrace_engine.streaming.state_backend import columns
from headrace_engine.streaming.state_backend.revisions import Revisions, revisable
from headrace_engine.streaming.transaction import BatchTransaction, Flow, Sequencer
from headrace_engine.tasks import TaskGroup


class Operator(Protocol):
    async def process(self, flow: Flow, work: BatchTransaction) -> Flow:
        """Take one batch. Every batch comes to every operator, even with no rows left."""


async def through(operators: Sequence[Operator], flow: Flow, work: BatchTransaction) -> Flow:
    for operator in operators:
        flow = await operator.process(flow, work)
    return flow


class Emitting:
    """The way into a stream. It knows what it has written, so that a retraction is the row that it
    retracts, and none goes out for a row that never did."""

    def __init__(self, stage: str | None, stream: str, state: StageState) -> None:
        """A pipeline's own `to` is no stage."""
        self._id, self._stream, self._state = stage, stream, state
        self._revisions, self._sequencer = Revisions(state), Sequencer()

    async def process(self, flow: Flow, work: BatchTransaction) -> Flow:
        if self._id:
            work.enter(self._id, flow.rows.num_rows).passed += flow.rows.num_rows
        await self._sequencer.enter(work.number, work.context.scope)
        rows = flow.rows
        rows = rows.select(
            [*tables.visible(rows), *(n for n in TRAVELLING if n in rows.column_names)]
        )
        moment = work.moment("", self._state.owner)
        if flow.gone is not None or revisable(rows) is not None:
            rows = await self._state.work(work, self._with_retractions, rows, flow.gone, moment)
        self._sequencer.leave(work.number)
        if IDENTITY in rows.column_names:
            # Two stages may send the same row to one stream, and neither's replaces the other's.
            names = pc.binary_join_element_wise(rows[IDENTITY], moment.name[:8], "")
            rows = tables.with_column(rows, IDENTITY, names)
        if rows.num_rows:
            work.events.append((self._stream, rows))
        return flow

    def _with_retractions(self, rows: Table, gone: Table | None, moment: Moment) -> Table:
        old = self._revisions.swap(rows, columns.wrap(rows), gone, moment)
        if old is None or gone is None:
            return rows
        old = old.filter(columns.among(old[IDENTITY], gone[IDENTITY]))
        flags = {ARRIVED: moment.now_us, REVISED: True, RETRACTED: True}
        retractions = (
            tables.columns_of(columns.unwrap(old))
            | {name: old[name] for name in (IDENTITY, AS_OF)}
            | {name: tables.repeat(value, old.num_rows) for name, value in flags.items()}
        )
        # They go first, as a reader may know a row and its successor by one key of its own.
        return tables.concat([pa.table(retractions), rows])


class Copying:
    """A parallel stage."""

    def __init__(self, stage: str, branches: Sequence[Sequence[Operator]]) -> None:
        self._id, self._branches = stage, branches

    async def process(self, flow: Flow, work: BatchTransaction) -> Flow:
        work.enter(self._id, flow.rows.num_rows).passed += flow.rows.num_rows
        await _at_once(
            [(branch, flow) for branch in self._branches], replace(work, skipped=defaultdict(list))
        )
        return flow


async def _at_once(
    branches: Sequence[tuple[Sequence[Operator], Flow]], work: BatchTransaction
) -> list[Flow]:
    """Run branches side by side. What they add to the work is in the order of the branches."""
    group = TaskGroup(work.context.scope)
    context = replace(work.context, scope=group.scope)
    shares = [
        replace(work, context=context, events=[], dead=[], unfinished=[*work.unfinished])
        for _ in branches
    ]
    results = [flow for _, flow in branches]

    async def run(place: int) -> None:
        results[place] = await through(*branches[place], shares[place])

    async def start() -> None:
        for place in range(len(branches)):
            group.spawn(run, place)

    await group.run(start)
    for share in shares:
        work.events += share.events
        work.dead += share.dead
        work.unfinished += share.unfinished
    return results


class Grouping:
    """A sequence or a condition: rows part ways inside it, and rejoin in their order."""

    def __init__(self, guards: Guards, branches: Sequence[Sequence[Operator]]) -> None:
        stage = guards.stage
        self._id, self._guards, self._branches = stage.id, guards, branches
        self._order = f"{tables.HIDDEN}order in {stage.id}"
        self._sequencer = Sequencer()
        self._choice = None
        if isinstance(stage, StageCondition):
            arms = [
                part
                for place, when in enumerate(stage.branches)
                for part in (when.test.tree, literal(place))
            ]
            choice = Expression(
                ", ".join(when.test.text for when in stage.branches),
                Node("case", (*arms, literal(len(stage.branches)))),
            )
            self._choice = Fragment(columns={"branch": choice}, keep=("branch",))

    async def process(self, flow: Flow, work: BatchTransaction) -> Flow:
        await self._sequencer.enter(work.number, work.context.scope)
        flow = work.with_replays(self._id, flow)
        counts = work.enter(self._id, flow.rows.num_rows)
        given = Flow(
            flow.rows.append_column(self._order, tables.places(flow.rows.num_rows)), flow.gone
        )
        shares, skipped = [given.rows] * len(self._branches), given.rows.slice(0, 0)
        if self._choice and given.rows.num_rows:
            note_absent(self._id, self._choice, tables.visible(given.rows), work)
            rows, chosen, skipped = await compute(self._choice, given.rows, self._guards, work)
            shares = [
                rows.filter(pc.equal(chosen["branch"], place)) if rows.num_rows else rows
                for place in range(len(self._branches))
            ]
            counts.streak = self._guards.streak
        counts.passed += sum(share.num_rows for share in shares)
        self._sequencer.leave(work.number)

        ends = await _at_once(
            [
                (branch, given.then(share))
                for branch, share in zip(self._branches, shares, strict=True)
            ],
            work,
        )
        returned = [
            given.rows.take(rows[self._order]) if intact else rows
            for rows, intact in work.skipped.pop(self._id, [])
        ]
        rows = self._in_order(tables.concat([*(end.rows for end in ends), skipped, *returned]))
        gone = [end.gone for end in ends if end.gone is not None]
        return Flow(rows, _still_gone(tables.concat(gone), rows) if gone else None)

    def _in_order(self, rows: Table) -> Table:
        if self._order not in rows.column_names:
            return rows
        return rows.sort_by(self._order).drop_columns(self._order)


def _still_gone(gone: Table, rows: Table) -> Table | None:
    """Each branch retracts the revisions that took another. After rejoining, those are back."""
    present = set(rows[IDENTITY].to_pylist()) if IDENTITY in rows.column_names else set()
    places = {
        name: place for place, name in enumerate(gone[IDENTITY].to_pylist()) if name not in present
    }
    return gone.take(pa.array(list(places.values()))) if places else None
