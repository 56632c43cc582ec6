"""Where a pipeline stands in its stream, and what its next batch is."""

import asyncio
from typing import Any

import pyarrow.compute as pc
from msgspec import Struct

from headrace_dscl.declare import within
from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.elements.stages import InvokeStage
from headrace_engine.log.streams import BATCH_ROWS_MAX, Stream
from headrace_engine.rows import tables
from headrace_engine.rows.tables import ARRIVED, Table
from headrace_engine.storage import SegmentStoreError
from headrace_engine.storage.keys import PipelineKey, RunKey
from headrace_engine.system_clock import AHEAD_MAX_US, StepDetector
from headrace_engine.tasks import Condition
from headrace_engine.workflow.context import Context

_TICK_MIN_S = 0.05
_DISK_POLL_S = 1.0


class Position(Struct):
    offset: int = 0
    number: int = 0
    """Of the next batch."""
    now_us: int = 0
    until: int | None = None
    """Where it has caught up."""
    finished: bool = False


class BatchPlan(Struct):
    """All that makes a batch. It is durable before any call goes out, and so is what the call sends."""

    number: int
    offset: int
    stop: int
    now_us: int
    final: bool
    quiet_us: int
    """How long the pipeline had been waiting for it."""
    replays: list[tuple[str, dict[str, Any]]]
    """Dead letters, each with the stage where it goes in again."""
    behind: bool = False
    others: dict[str, tuple[int, int, bool]] = {}
    """By stage: the range of its other stream, and whether more was waiting."""
    up_since_us: int = 0
    clock_us: int | None = None
    """The system clock when it was cut."""
    clock_step_us: int = 0


class Other(Struct):
    """A stream that one stage reads beside the pipeline's own."""

    stream: Stream
    offset: int
    goes_first: bool
    until: int | None = None

    @property
    def backlog(self) -> int:
        return (self.stream.head.size if self.until is None else self.until) - self.offset


def first_position(pipeline: Pipeline, context: Context, inherited: Position | None) -> Position:
    context.run.tree.child(RunKey.REPLAYS).child(RunKey.REPLAYS_CLOSED).drop(pipeline.id)
    size = context.run.engine.log[pipeline.source].head.size
    offset = (
        size
        if pipeline.start == "latest"
        else context.run.tree.child(RunKey.STARTS).get(pipeline.source, int) or 0
    )
    position = Position(inherited.offset, 0, inherited.now_us) if inherited else Position(offset)
    position.offset = max(position.offset, context.run.engine.log[pipeline.source].head.first)
    position.until = (
        size if pipeline.until == "caught-up" and context.run.engine.inputs.is_live else None
    )
    return position


def _arrived_by(clock_us: int, rows: Table, before_us: int) -> Table:
    """A row that was stamped while the system clock ran ahead counts as arriving with the row before it."""
    limit_us = clock_us + AHEAD_MAX_US
    if not rows.num_rows or pc.max(rows[ARRIVED]).as_py() <= limit_us:
        return rows
    arrivals = pc.if_else(pc.greater(rows[ARRIVED], limit_us), None, rows[ARRIVED])
    arrivals = pc.fill_null_forward(arrivals)
    if not before_us:
        arrivals = pc.fill_null_backward(arrivals)
    return tables.with_column(rows, ARRIVED, pc.fill_null(arrivals, before_us or clock_us))


class BatchPlanner:
    def __init__(self, pipeline: Pipeline, context: Context, position: Position) -> None:
        self._id, self._context, self._engine = pipeline.id, context, context.run.engine
        self._stream = self._engine.log[pipeline.source]
        self._replays = context.run.tree.child(RunKey.REPLAYS)
        self._offset, self.number, self._now_us, self._until = (
            position.offset,
            position.number,
            position.now_us,
            position.until,
        )
        self._loop = asyncio.get_running_loop()
        self._quiet_since = self._loop.time()
        # After a restart only the stages know whether they are waiting for time to pass.
        self._tick_due = self._engine.inputs.is_live and position.number > 0
        self._timer: asyncio.TimerHandle | None = None
        self._condition = Condition()
        self._clock_steps = StepDetector(self._engine.now)
        self.others: dict[str, Other] = {}
        self._is_whole = any(stage.each == "all" for stage in within(pipeline, InvokeStage))
        """All its events are one batch."""

    @property
    def backlog(self) -> int:
        return self._stream.head.size - self._offset

    def read_also(self, stage: str, name: str, offset: int | None, goes_first: bool) -> None:
        stream = self._engine.log[name]
        if offset is None:
            offset = self._context.run.tree.child(RunKey.STARTS).get(name, int) or 0
        until = None if self._until is None else stream.head.size
        self.others[stage] = Other(stream, max(offset, stream.head.first), goes_first, until)

    def _is_being_read(self, stream: Stream) -> bool:
        """Whether it is finite, and has yet to end."""
        engine = self._engine
        return not stream.head.ended and (
            not (engine.inputs.is_live or engine.inputs.is_replaying)
            or stream.name in engine.inputs.bounded
        )

    @property
    def has_work(self) -> bool:
        return bool(self.backlog or any(other.backlog for other in self.others.values()))

    def _is_held(self) -> bool:
        if self._is_whole and self._until is None and not self._stream.head.ended:
            return True
        return any(o.goes_first and self._is_being_read(o.stream) for o in self.others.values())

    def _is_over(self) -> bool:
        head = self._stream.head
        return (self._offset == self._until or (head.ended and self._offset == head.size)) and all(
            other.goes_first
            or (not other.backlog and (other.stream.head.ended or other.until is not None))
            for other in self.others.values()
        )

    def abandon(self) -> None:
        """Forget the position and the batches in flight, whose replays wait for the next try."""
        tree = self._context.tree
        for key, batch in list(tree.children.items()):
            if (cut := batch.get(PipelineKey.CUT, BatchPlan)) and cut.replays:
                self._replays.set(
                    self._id, [*(self._replays.get(self._id, list) or ()), *cut.replays]
                )
            tree.drop(key)
        tree.drop(PipelineKey.POSITION)

    def tick_after(self, quiet_s: float | None) -> None:
        """Cut an empty batch if that long passes with no other."""

        def tick() -> None:
            self._tick_due = True
            self._condition.notify_all()

        if self._timer:
            self._timer.cancel()
        if quiet_s is not None and self._engine.inputs.is_live:
            self._timer = self._loop.call_at(self._quiet_since + max(quiet_s, _TICK_MIN_S), tick)

    async def wait(self) -> float:
        """Wait until there is a batch to cut, and say how long the stream was quiet."""
        context, began = self._context, self._loop.time()
        self._quiet_since = began

        def ready() -> object:
            return (
                (self.backlog and not self._is_held())
                or f"{PipelineKey.BATCH}{self.number}" in context.tree.children
                or self._tick_due
                or self._is_over()
                or self._replays.get(self._id, list)
                or any(other.backlog for other in self.others.values())
            )

        streams = [self._stream, *(other.stream for other in self.others.values())]
        if not self._is_held():
            self._stream.note_reader(self._offset)
        for stream in streams:
            stream.conditions.add(self._condition)
        try:
            await self._condition.wait_for(ready, context.scope)
        finally:
            for stream in streams:
                stream.conditions.discard(self._condition)
        quiet_s = self._loop.time() - began
        self.tick_after(None)
        self._tick_due = False
        while self._engine.disk_is_low():
            await self._wait_for_disk("the disk is down to its reserve")
        return quiet_s

    async def cut(self, rows_max: int, quiet_s: float) -> tuple[BatchPlan, Table, dict[str, Table]]:
        """The next batch: its bounds, its rows, and by stage the rows of other streams."""
        key, head = f"{PipelineKey.BATCH}{self.number}", self._stream.head
        recorded = self._context.tree.children.get(key)
        cut = recorded.get(PipelineKey.CUT, BatchPlan) if recorded else None
        final, is_held = self._is_over(), self._is_held()
        end = head.size if self._until is None else self._until
        spans, others = {}, {}
        for stage, other in self.others.items():
            start = other.offset
            stop = min(other.stream.skip_lost(start) + BATCH_ROWS_MAX, start + other.backlog)
            was = cut.others.get(stage) if cut else None
            # The record is of no use if the stage has been added or reset since.
            fixed = was if was and was[0] == start else None
            is_all = stop - start == other.backlog and not self._is_being_read(other.stream)
            others[stage], other.offset = await self._read(
                other.stream, start, fixed[1] if fixed else stop, bool(fixed)
            )
            spans[stage] = fixed or (start, other.offset, not is_all or other.offset < stop)
            is_held = is_held or (other.goes_first and spans[stage][2])
        stop = end if self._is_whole else min(self._stream.skip_lost(self._offset) + rows_max, end)
        stop = cut.stop if cut else self._offset if is_held else stop
        rows, stop = await self._read(self._stream, self._offset, stop, bool(cut) or self._is_whole)
        clock_us = cut.clock_us if cut else round(self._engine.now() * 1e6)
        before_us = self._now_us
        if clock_us is not None:
            if before_us > clock_us + AHEAD_MAX_US:
                before_us = clock_us  # The system clock has been set back.
            rows = _arrived_by(clock_us, rows, before_us)
            others = {
                stage: _arrived_by(clock_us, some, before_us) for stage, some in others.items()
            }
        if cut is None:
            assert clock_us is not None
            now_us = pc.max(rows[ARRIVED]).as_py() or (
                clock_us if self._engine.inputs.is_live and not self.backlog else 0
            )
            replays = self._replays.get(self._id, list) or []
            self._replays.drop(self._id)
            if final:
                self._replays.child(RunKey.REPLAYS_CLOSED).set(self._id, True)
            cut = BatchPlan(
                number=self.number,
                offset=self._offset,
                stop=stop,
                now_us=max(before_us, now_us),
                final=final,
                quiet_us=round(quiet_s * 1e6),
                replays=replays,
                behind=stop < end or self._is_being_read(self._stream),
                clock_us=clock_us,
            )
            if self._engine.inputs.is_live:
                cut.clock_step_us = round(self._clock_steps.check() * 1e6)
                up_since = self._clock_steps.steady_since or self._engine.up_since
                cut.up_since_us = min(round(up_since * 1e6), clock_us)
        cut.others = spans
        self._context.tree.child(key).set(PipelineKey.CUT, cut)
        self._offset, self.number, self._now_us = cut.stop, cut.number + 1, cut.now_us
        return cut, rows, others

    async def _read(
        self, stream: Stream, start: int, stop: int, exactly: bool
    ) -> tuple[Table, int]:
        """Those events, or if not `exactly` as many as make one batch; and the offset after them."""
        parts: list[Table] = []
        while (start := min(stream.skip_lost(start), stop)) < stop and (exactly or not parts):
            try:
                parts.append(await stream.read(start, stop - start))
                start += parts[-1].num_rows
            except SegmentStoreError as error:
                if not self._engine.inputs.is_live:
                    raise
                await self._wait_for_disk(str(error))
        return tables.concat(parts) if parts else tables.table_of([], 0), start

    async def _wait_for_disk(self, reason: str) -> None:
        with self._context.waiting("disk", self._id, reason):
            await self._context.scope.sleep(_DISK_POLL_S)
