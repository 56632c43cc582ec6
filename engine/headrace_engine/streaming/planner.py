"""Decides what a pipeline's next batch is, and reads its rows.

A `BatchPlan` fixes everything about a batch that could otherwise differ from one execution to the
next: its offset range in each stream, its time, and the dead letters replayed with it. The plan is
stored in the batch's state tree before the batch is processed, like an entry in the offset log of
Spark's Structured Streaming. After a crash the planner finds it there, and reads the same rows.

The planner runs ahead of the pipeline's stored `Position`, which moves only when a batch commits.

A batch may be empty. The final batch tells the stages that the input has ended, and a timer makes
an empty batch for stages that wait for time to pass.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import pyarrow.compute as pc
from msgspec import Struct, field

from headrace_dscl.declare import within
from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.elements.stages import InvokeStage
from headrace_engine.log.shared_scan import SharedScan
from headrace_engine.log.streams import BATCH_ROWS_MAX, Stream
from headrace_engine.rows import tables
from headrace_engine.rows.sharing import shared_if_long
from headrace_engine.rows.tables import ARRIVED, Column, Table
from headrace_engine.storage.keys import PipelineKey, RunKey
from headrace_engine.streaming.batch_reader import BatchReader, ColumnChanges
from headrace_engine.system_clock import AHEAD_MAX_US, StepDetector
from headrace_engine.tasks import Condition
from headrace_engine.workflow.context import Context

_TIMER_MIN_S = 0.05
_BULK_ROWS = 8192
_LOADED_BULK_ROWS = 512
"""The same for a file or a pipe, of which a chunk of wide events has few."""
_LINGER_S = 0.15
_LINGERS_MAX = 16
_DEFERRING_ROWS = 2**15
_DEFERRING_BATCHES = 6


class Position(Struct):
    """How far a pipeline has committed. It is stored with each batch."""

    offset: int = 0
    """The offset of the next event to read."""
    number: int = 0
    """The number of the next batch."""
    now_us: int = 0
    """The time of the last batch."""
    until: int | None = None
    """The offset at which the pipeline ends, if it has `until="caught-up"`."""
    finished: bool = False


class OffsetRange(NamedTuple):
    """The events of a side input that belong to one batch."""

    start: int
    stop: int
    behind: bool
    """Whether more events were waiting, or were sure to come."""


class BatchPlan(Struct):
    """Everything that defines a batch. It is on disk before any of the batch's calls goes out."""

    number: int
    offset: int
    stop: int
    """The batch has the events from `offset` up to, but not including, this offset."""
    now_us: int
    """The batch's processing time: normally when its last event arrived."""
    final: bool
    """Whether the input has ended. A final batch has no events."""
    quiet_us: int
    """How long the pipeline had been waiting for this batch."""
    replays: list[tuple[str, dict[str, Any]]]
    """The records of dead letters to replay, each after the id of the stage that it enters."""
    behind: bool = False
    """Whether more events were waiting, or were sure to come."""
    side_ranges: dict[str, OffsetRange] = field(default_factory=dict, name="others")
    """By stage: the range of its side input."""
    up_since_us: int = 0
    """See `Moment.up_since_us`."""
    clock_us: int | None = None
    """The system clock when the batch was planned. Release 0.1.0 did not store it."""
    clock_step_us: int = 0
    """See `Moment.clock_step_us`."""
    columns: ColumnChanges = ColumnChanges()
    may_defer: bool = False
    """See `Moment.may_defer`."""


class PlannedBatch(NamedTuple):
    """A batch that is ready to be processed."""

    plan: BatchPlan
    rows: Table
    side_rows: dict[str, Table]
    """By stage: the events of its side input."""


class SideInput(Struct):
    """A second stream that one stage reads, as a join or a lookup does."""

    stream: Stream
    offset: int
    """The offset of the next event to read."""
    is_read_first: bool
    """Whether the pipeline's own stream must wait until this one has been read."""
    until: int | None = None
    """The offset at which to stop, if the pipeline has `until="caught-up"`."""

    @property
    def backlog(self) -> int:
        end = self.stream.head.end_offset if self.until is None else self.until
        return end - self.offset

    @property
    def is_exhausted(self) -> bool:
        return not self.backlog and (self.stream.head.ended or self.until is not None)


def batch_key(number: int) -> str:
    """Return the key of a batch's state tree within the tree of its pipeline."""
    return f"{PipelineKey.BATCH}{number}"


def first_position(pipeline: Pipeline, context: Context, inherited: Position | None) -> Position:
    """Return where a pipeline starts, and let it accept replays of dead letters again."""
    run = context.run
    run.tree.child(RunKey.REPLAYS).child(RunKey.REPLAYS_CLOSED).drop(pipeline.id)
    head = run.engine.log[pipeline.source].head
    if inherited:
        position = Position(offset=inherited.offset, now_us=inherited.now_us)
    elif pipeline.start == "latest":
        position = Position(offset=head.end_offset)
    else:
        position = Position(offset=_start_offset(pipeline.source, context))
    position.offset = max(position.offset, head.start_offset)
    if pipeline.until == "caught-up" and run.engine.inputs.is_live:
        position.until = head.end_offset
    return position


def _start_offset(stream: str, context: Context) -> int:
    """Return 0, or for a built-in stream where that stood when the run first named it."""
    return context.run.tree.child(RunKey.STARTS).get(stream, int) or 0


@shared_if_long
def _last_arrival_us(arrivals: Column) -> int:
    return pc.max(arrivals).as_py() or 0


def _clamp_arrivals(rows: Table, clock_us: int, previous_us: int) -> Table:
    """Give each row that was stamped while the system clock ran ahead the time of the row before it.

    `previous_us` is the time of the previous batch, or 0 if there was none.
    """
    limit_us = clock_us + AHEAD_MAX_US
    if not rows.num_rows or _last_arrival_us(rows[ARRIVED]) <= limit_us:
        return rows
    arrivals = pc.if_else(pc.greater(rows[ARRIVED], limit_us), None, rows[ARRIVED])
    arrivals = pc.fill_null_forward(arrivals)
    if not previous_us:
        arrivals = pc.fill_null_backward(arrivals)
    return tables.with_column(rows, ARRIVED, pc.fill_null(arrivals, previous_us or clock_us))


class BatchPlanner:
    """Divides a pipeline's input into batches. Call `wait_for_input`, and then `next_batch`."""

    def __init__(self, pipeline: Pipeline, context: Context, position: Position) -> None:
        self._pipeline_id = pipeline.id
        self._context = context
        self._engine = context.run.engine
        self._stream = self._engine.log[pipeline.source]
        self._replays = context.run.tree.child(RunKey.REPLAYS)
        self._side_inputs: dict[str, SideInput] = {}
        self._calls_services = any(within(pipeline, InvokeStage))
        self._is_single_batch = any(stage.each == "all" for stage in within(pipeline, InvokeStage))
        """Whether some stage needs all events of the stream in one batch."""

        self.next_number = position.number
        self._offset = position.offset
        self._now_us = position.now_us
        self._until = position.until
        self.reader = BatchReader(pipeline, context, can_cut=not self._is_single_batch)

        self._loop = asyncio.get_running_loop()
        self._input_changed = Condition()
        self._quiet_since = self._loop.time()
        self._timer: asyncio.TimerHandle | None = None
        # After a restart only the stages know whether they are waiting for time to pass.
        self._is_timer_due = self._engine.inputs.is_live and position.number > 0
        self._was_bulk = False
        self._has_deferred = False
        self._clock_steps = StepDetector(self._engine.now)
        self._scan = SharedScan()
        """The scan that the pipeline is part of. It is alone in one until it joins the stream's."""

    @contextmanager
    def sharing_scan(self, weight: int) -> Iterator[None]:
        """Read in the same batches as the other pipelines on the stream that do this."""
        self._scan = self._stream.shared_scan
        with self._scan.reading(self, self._offset, weight):
            yield

    @property
    def is_one_of_many(self) -> bool:
        """Whether so many pipelines share the scan that they keep the workers busy."""
        return self._scan.has_many_readers

    @property
    def backlog(self) -> int:
        """How many events of the pipeline's own stream are in no batch yet."""
        return self._stream.head.end_offset - self._offset

    @property
    def has_backlog(self) -> bool:
        """Whether that stream or any side input has such events."""
        return bool(self.backlog) or self._has_side_backlog()

    def add_side_input(
        self, stage: str, name: str, offset: int | None, *, is_read_first: bool
    ) -> None:
        """Read the stream `name` for a stage too. `offset` is None if it has read nothing yet."""
        stream = self._engine.log[name]
        if offset is None:
            offset = _start_offset(name, self._context)
        offset = max(offset, stream.head.start_offset)
        until = None if self._until is None else stream.head.end_offset
        self._side_inputs[stage] = SideInput(stream, offset, is_read_first, until)

    def abandon(self) -> None:
        """Forget the position and the batches in flight. Their replays wait for the next execution."""
        tree = self._context.tree
        for key, batch in list(tree.children.items()):
            plan = batch.get(PipelineKey.PLAN, BatchPlan)
            if plan and plan.replays:
                self._replays.set(self._pipeline_id, [*self._pending_replays(), *plan.replays])
            tree.drop(key)
        tree.drop(PipelineKey.POSITION)

    # Waiting.

    def set_timer(self, quiet_s: float) -> None:
        """Plan an empty batch once there has been no input for that long.

        Bounded input has no use for time, so there it only releases what a stage has deferred.
        """
        self.cancel_timer()
        if self._engine.inputs.is_live or self._has_deferred:
            due = self._quiet_since + max(quiet_s, _TIMER_MIN_S)
            self._timer = self._loop.call_at(due, self._fire_timer)

    def cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _fire_timer(self) -> None:
        self._is_timer_due = True
        self._input_changed.notify_all()

    async def wait_for_input(self) -> float:
        """Wait until there is a reason for a batch. Return for how many seconds there was none."""
        self._quiet_since = self._loop.time()
        streams = [self._stream, *(side.stream for side in self._side_inputs.values())]
        if not self._is_blocked():
            self._stream.note_reader(self._offset)
        self._stream.note_wanted(self.reader.wanted)
        for stream in streams:
            stream.conditions.add(self._input_changed)
        try:
            await self._input_changed.wait_for(self._is_batch_due, self._context.scope)
        finally:
            for stream in streams:
                stream.conditions.discard(self._input_changed)
        quiet_s = self._loop.time() - self._quiet_since
        # Many pipelines may themselves have kept the stream's writer from the workers.
        gap_max_s = self._linger_s * (_LINGERS_MAX if self.is_one_of_many else 1)
        is_sustained = self._was_bulk and quiet_s < gap_max_s
        if is_sustained and self._is_bulk(self.backlog) and not self._calls_services:
            await self._linger()
        while self._engine.disk_is_low():
            await self.reader.wait_for_disk("the disk is down to its reserve")
        return quiet_s

    def _is_bulk(self, count: int) -> bool:
        """Whether so many events at once show that throughput matters more than delay."""
        is_loading = self._is_still_loading(self._stream)
        return count >= (_LOADED_BULK_ROWS if is_loading else _BULK_ROWS)

    @property
    def _linger_s(self) -> float:
        """How long to wait for more events. Many pipelines wait longer for those of a file."""
        return _LINGER_S * (self._scan.scale if self._is_still_loading(self._stream) else 1)

    async def _linger(self) -> None:
        """Wait briefly for a full batch. While events keep coming in bulk, more are likely to follow.

        Wait on while many pipelines keep the workers busy, as a batch would only queue for them.
        """

        def is_full() -> bool:
            self._stream.note_reader(self._stream.head.end_offset)  # The writer must not wait.
            is_last = self._stream.head.ended or self._until is not None
            return is_last or self._stream.fills_batch(self._offset)

        self._stream.conditions.add(self._input_changed)
        try:
            was_contended = self.is_one_of_many  # They are about to run the batch before.
            for _ in range(_LINGERS_MAX):
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._linger_s):
                        await self._input_changed.wait_for(is_full, self._context.scope)
                is_contended = self.is_one_of_many and self._engine.log.workers.is_saturated
                if is_full() or not (was_contended or is_contended):
                    break
                was_contended = is_contended
        finally:
            self._stream.conditions.discard(self._input_changed)

    def _is_batch_due(self) -> bool:
        return bool(
            (self.backlog and not self._is_blocked())
            or batch_key(self.next_number) in self._context.tree.children
            or self._is_timer_due
            or self._is_exhausted()
            or self._pending_replays()
            or self._has_side_backlog()
        )

    def _has_side_backlog(self) -> bool:
        return any(side.backlog for side in self._side_inputs.values())

    def _pending_replays(self) -> list[Any]:
        return self._replays.get(self._pipeline_id, list) or []

    def _is_still_loading(self, stream: Stream) -> bool:
        """Whether a stream is bounded, as one read from a file is, and has not yet ended."""
        if stream.head.ended:
            return False
        inputs = self._engine.inputs
        return stream.name in inputs.bounded or not (inputs.is_live or inputs.is_replaying)

    def _is_blocked(self) -> bool:
        """Whether the pipeline's own events must wait for the end of some stream."""
        if self._is_single_batch and self._until is None and not self._stream.head.ended:
            return True
        return any(
            side.is_read_first and self._is_still_loading(side.stream)
            for side in self._side_inputs.values()
        )

    def _is_exhausted(self) -> bool:
        """Whether every event that the pipeline must read is in some batch."""
        head = self._stream.head
        is_at_end = self._offset == self._until or (head.ended and self._offset == head.end_offset)
        return is_at_end and all(
            side.is_read_first or side.is_exhausted for side in self._side_inputs.values()
        )

    # Planning and reading.

    async def next_batch(self, rows_max: int, quiet_s: float) -> PlannedBatch:
        """Read the next batch: by its stored plan if it has one, or else by a new plan."""
        key = batch_key(self.next_number)
        stored = self._context.tree.children.get(key)
        plan = stored.get(PipelineKey.PLAN, BatchPlan) if stored else None
        # More events may come during the reads, so these are decided first.
        is_final = self._is_exhausted()
        is_blocked = self._is_blocked()
        end = self._stream.head.end_offset if self._until is None else self._until

        side_ranges = {}
        side_rows = {}
        for stage, side in self._side_inputs.items():
            planned = plan.side_ranges.get(stage) if plan else None
            side_rows[stage], side_ranges[stage] = await self._read_side_input(side, planned)
            if side.is_read_first and side_ranges[stage].behind:
                is_blocked = True

        if plan:
            stop = plan.stop
        elif is_blocked:
            stop = self._offset
        elif self._is_single_batch:
            stop = end
        else:
            start = self._stream.skip_lost(self._offset)
            stop = min(start + rows_max * self._scan.scale_at(start), end)
            stop = min(stop, self._scan.boundary_after(start) or stop)
        exactly = plan is not None or self._is_single_batch
        rows, stop, columns = await self.reader.read_own(
            self._offset, stop, plan.columns if plan else None, exactly=exactly
        )

        clock_us = plan.clock_us if plan else round(self._engine.now() * 1e6)
        previous_us = self._now_us
        if clock_us is not None:
            if previous_us > clock_us + AHEAD_MAX_US:
                previous_us = clock_us  # The system clock has been set back.
            rows = _clamp_arrivals(rows, clock_us, previous_us)
            for stage, events in side_rows.items():
                side_rows[stage] = _clamp_arrivals(events, clock_us, previous_us)

        if plan is None:
            assert clock_us is not None
            plan = BatchPlan(
                number=self.next_number,
                offset=self._offset,
                stop=stop,
                now_us=max(previous_us, self._batch_time_us(rows, clock_us)),
                final=is_final,
                quiet_us=round(quiet_s * 1e6),
                replays=self._take_replays(is_final),
                behind=stop < end or self._is_still_loading(self._stream),
                clock_us=clock_us,
                columns=columns,
                may_defer=self._may_defer(stop),
            )
            if self._engine.inputs.is_live:
                self._note_clock_steps(plan, clock_us)
        plan.side_ranges = side_ranges
        self._context.tree.child(key).set(PipelineKey.PLAN, plan)

        # This batch does the job of any timer that the one before it has set.
        self.cancel_timer()
        self._is_timer_due = False
        self.next_number = plan.number + 1
        self._was_bulk = self._is_bulk(plan.stop - plan.offset)
        if plan.stop - plan.offset >= _BULK_ROWS:
            self._scan.add_boundary(plan.stop)
        self._offset = plan.stop
        self._scan.advance(self, self._offset)
        self._now_us = plan.now_us
        self._has_deferred = plan.may_defer
        return PlannedBatch(plan, rows, side_rows)

    def _may_defer(self, stop: int) -> bool:
        is_bulk = stop - self._offset >= _DEFERRING_ROWS and not self._engine.inputs.is_replaying
        return is_bulk and self.next_number % _DEFERRING_BATCHES > 0

    def _batch_time_us(self, rows: Table, clock_us: int) -> int:
        """Return the last arrival among the rows. With no rows, an idle live stream takes the clock."""
        if last_arrival_us := _last_arrival_us(rows[ARRIVED]):
            return last_arrival_us
        if self._engine.inputs.is_live and not self.backlog:
            return clock_us
        return 0

    def _take_replays(self, is_final: bool) -> list[Any]:
        """Remove and return the dead letters that wait. After a final batch no more are accepted."""
        replays = self._pending_replays()
        self._replays.drop(self._pipeline_id)
        if is_final:
            self._replays.child(RunKey.REPLAYS_CLOSED).set(self._pipeline_id, True)
        return replays

    def _note_clock_steps(self, plan: BatchPlan, clock_us: int) -> None:
        plan.clock_step_us = round(self._clock_steps.check() * 1e6)
        up_since = self._clock_steps.steady_since or self._engine.up_since
        plan.up_since_us = min(round(up_since * 1e6), clock_us)

    async def _read_side_input(
        self, side: SideInput, planned: OffsetRange | None
    ) -> tuple[Table, OffsetRange]:
        start = side.offset
        # A stored range is of no use if the stage has been added or reset since.
        if planned and planned.start == start:
            rows, side.offset = await self.reader.read(
                side.stream, start, planned.stop, None, exactly=True
            )
            return rows, planned
        end = start + side.backlog
        stop = min(side.stream.skip_lost(start) + BATCH_ROWS_MAX, end)
        is_loading = self._is_still_loading(side.stream)
        rows, side.offset = await self.reader.read(side.stream, start, stop, None, exactly=False)
        return rows, OffsetRange(start, side.offset, behind=is_loading or side.offset < end)
