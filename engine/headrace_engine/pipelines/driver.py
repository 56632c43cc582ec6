"""Runs a pipeline: cuts its stream into batches, keeps several in flight, and commits them in order."""

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from msgspec.structs import replace

from headrace_broker.faults import FailedError, failed
from headrace_dscl.declare import within
from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.elements.stages import InvokeStage
from headrace_dscl.values import Value
from headrace_engine.context import Context
from headrace_engine.control.position import INSIDE, SNAPSHOT
from headrace_engine.control.workflows import Execute
from headrace_engine.log import BATCH_ROWS_MAX, Sealed, dead_letters
from headrace_engine.pipelines.assembly import Assembly
from headrace_engine.pipelines.calling import HTTP_ROWS
from headrace_engine.pipelines.routing import emit, through
from headrace_engine.pipelines.work import Flow, Line, Turnstile, Work
from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.tables import ARRIVED, RETRACTED, Table
from headrace_engine.stages import DEAD_LETTERS
from headrace_engine.tally import RowCounts
from headrace_engine.tasks import Bell, Crew
from headrace_engine.variables import Variables

BATCHES_IN_FLIGHT = 3
_QUICK_S, _SLOW_S = 0.5, 4.0
_ROWS_PER_LANE = 128


class Position(Struct):
    offset: int = 0
    now_us: int = 0
    finished: bool = False


class Driver:
    def __init__(self, pipeline: Pipeline, context: Context, execute: Execute) -> None:
        self._pipeline, self._run, self._engine = pipeline, context.run, context.run.engine
        self._place = place = context.place.child(INSIDE + pipeline.id)
        if (seen := place.get(SNAPSHOT, dict)) is None:
            place.set(SNAPSHOT, seen := context.variables.written())
        seen = context.variables.initial() | seen
        self._variables = {"run": context.variables.get("run")} | seen
        self._crew = Crew(context.scope)
        variables = Variables(
            self._run, place, {name: Value("json", value) for name, value in seen.items()}
        )
        self._context = replace(context, scope=self._crew.scope, place=place, variables=variables)
        self._assembly = Assembly(self._context, execute)
        self._operators = self._assembly.chain(pipeline.stages)
        self._stream = self._engine.log[pipeline.source]
        self._line = Line(self._stream.head)
        self._commits, self._landed, self._in_flight = Turnstile(), Bell(), 0
        # Nothing of a batch shows until all its calls are answered, so with calls it starts small.
        self._rows_min = self._rows_max = max(
            (
                stage.concurrency
                * (_ROWS_PER_LANE if stage.each == "row" else stage.max_rows or HTTP_ROWS)
                for stage in within(pipeline, InvokeStage)
            ),
            default=BATCH_ROWS_MAX,
        )

    async def run(self) -> None:
        if (position := self._place.get("position", Position)) is None:
            self._place.set("position", position := Position())
            self._clear_state()
        if position.finished:
            return
        for name in self._run.network.feeds.get(self._pipeline.id, ()):
            if self._engine.log[name].head.ended:
                hint = "it ended when nothing was left that could write to it; write to another"
                raise failed("error", f"the stream {name!r} has ended", hint)
        self._run.busy += 1
        try:
            await self._engine.journal.durable()
            await self._crew.run(lambda: self._feed(position))
        finally:
            self._run.busy -= 1

    def _clear_state(self) -> None:
        for state in self._assembly.states:
            self._engine.journal.clear_cells(state.owner)

    async def _feed(self, position: Position) -> None:
        offset, now_us, scope = position.offset, position.now_us, self._crew.scope
        for number in range(2**63):
            more = await self._stream.has(offset, scope)
            await self._landed.until(lambda: self._in_flight < BATCHES_IN_FLIGHT, scope)
            scope.check()
            place = self._place.child(f"batch {offset}")
            rows = (
                await self._read(offset, place.get("rows", int)) if more else tables.table_of([], 0)
            )
            # The bounds are durable before any call goes out, and with them what it sends.
            place.set("rows", rows.num_rows)
            now_us = max(now_us, pc.max(rows[ARRIVED]).as_py() or 0)
            self._in_flight += 1
            stop = offset + rows.num_rows
            work = Work(
                number,
                offset,
                stop,
                now_us,
                not more,
                replace(self._context, place=place),
                self._variables,
                self._line,
            )
            self._crew.spawn(self._process, rows, work)
            if not more:
                return
            offset = stop

    async def _read(self, offset: int, fixed: int | None) -> Table:
        parts = [await self._stream.read(offset, fixed or self._rows_max)]
        while fixed and (count := sum(part.num_rows for part in parts)) < fixed:
            parts.append(await self._stream.read(offset + count, fixed - count))
        return pa.concat_tables(parts)

    async def _process(self, rows: Table, work: Work) -> None:
        started, scope = self._engine.now(), self._crew.scope
        try:
            try:
                flow = await through(self._operators, _split_retractions(rows), work)
            except FailedError:
                self._line.failing = True
                self._line.news.ring()
                await self._commits.enter(work.number, scope)  # What came before it still commits.
                raise
            if self._pipeline.to:
                emit(self._pipeline.to, self._assembly.writer(self._pipeline), flow, work)
            sealed = await self._engine.work(self._seal, work) if work.events or work.dead else []
            await self._commits.enter(work.number, scope)
            self._commit(sealed, work)
        finally:
            for stage, counts in work.counts.items():
                self._run.in_flight[stage] -= counts.entered
        self._commits.leave(work.number)
        await self._engine.journal.durable()
        for action in work.on_durable:
            action()
        self._resize(self._engine.now() - started)
        self._in_flight -= 1
        self._landed.ring()

    def _resize(self, took_s: float) -> None:
        if took_s < _QUICK_S and self._rows_max * 2 <= BATCH_ROWS_MAX:
            self._rows_max *= 2
        elif took_s > _SLOW_S:
            self._rows_max = max(self._rows_max // 2, self._rows_min)

    def _seal(self, work: Work) -> list[tuple[str, Sealed]]:
        letters = [
            {
                "stream": self._pipeline.source,
                "run": self._run.id,
                "activity": stage,
                "reason": reason,
                "record": record,
            }
            for stage, rows, reasons in work.dead
            for record, reason in zip(jsonrows.records(rows), reasons, strict=True)
        ]
        for place, letter in enumerate(letters):
            letter["id"] = work.context.key("dead letter", place)
        events = [
            *work.events,
            *([(DEAD_LETTERS, dead_letters(letters, work.now_us))] if letters else []),
        ]
        return [(stream, Sealed.of(table)) for stream, table in events]

    def _commit(self, sealed: list[tuple[str, Sealed]], work: Work) -> None:
        """With no `await` in here, all of it goes into one transaction."""
        for stream, events in sealed:
            self._engine.log[stream].append(events)
        for action in work.on_commit:
            action()
        for step, counts in [
            *work.counts.items(),
            (self._pipeline.id, RowCounts(work.stop - work.offset)),
        ]:
            tally = self._run.count(step)
            tally.rows = tally.rows or RowCounts()
            tally.rows.add(counts)
        self._place.set("position", Position(work.stop, work.now_us, work.final))
        self._place.drop(f"batch {work.offset}")
        if work.final:
            self._clear_state()


def _split_retractions(rows: Table) -> Flow:
    if (retracted := tables.flag(rows, RETRACTED)) is None:
        return Flow(rows)
    rows = rows.drop_columns(RETRACTED)
    return Flow(rows.filter(pc.invert(retracted)), rows.filter(retracted))
