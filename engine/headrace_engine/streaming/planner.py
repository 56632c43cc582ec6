"""Decides what a pipeline's next batch is, and reads its rows.

A `BatchPlan` fixes everything about a batch that could otherwise differ from one execution to the
next: its offset range in each stream, its time, and the dead letters replayed with it. The plan is
stored in the batch's state tree before the batch is processed, like an entry in the offset log of
Spark's Structured Streaming. After a crash the planner finds it there, and reads the same rows.

A batch may be empty. The final batch tells the stages that the input has ended, and a timer makes
an empty batch for stages that wait for time to pass. So does a stage that has more rows to give, which
is how it holds the input back. `input_waiter.py` decides when to plan.
"""

from typing import Any, NamedTuple

import pyarrow.compute as pc
from msgspec import Struct, field

from headrace_dscl.elements.activities import Pipeline
from headrace_engine.log.streams import BATCH_BYTES_MAX, BATCH_ROWS_MAX
from headrace_engine.rows import tables
from headrace_engine.rows.sharing import shared_if_long
from headrace_engine.rows.tables import ARRIVED, Column, Table
from headrace_engine.storage.keys import PipelineKey, RunKey
from headrace_engine.streaming.batch_reader import BatchReader, ColumnChanges
from headrace_engine.streaming.input_cursor import InputCursor, SideInput
from headrace_engine.system_clock import AHEAD_MAX_US, StepDetector
from headrace_engine.workflow.context import Context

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
    partly_until: int | None = None
    """If parts of the next batch have committed: the offset at which that batch stops."""

    @property
    def read_until(self) -> int:
        """The offset before which events may have had effects."""
        return max(self.offset, self.partly_until or 0)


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
    is_taken_over: bool = False
    """Whether an earlier run began the batch. If it is final, it ends only that run's input."""


class PlannedBatch(NamedTuple):
    """A batch that is ready to be processed."""

    plan: BatchPlan
    rows: Table
    side_rows: dict[str, Table]
    """By stage: the events of its side input."""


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
    """Divides a pipeline's input into batches, and moves its cursor past each."""

    def __init__(self, pipeline: Pipeline, context: Context, position: Position) -> None:
        self._pipeline_id = pipeline.id
        self._context = context
        self._engine = context.run.engine
        self._replays = context.run.tree.child(RunKey.REPLAYS)
        self.next_number = position.number
        self.is_draining = False
        """Whether some stage had more rows to give after the batch that committed last."""
        self._now_us = position.now_us
        self._clock_steps = StepDetector(self._engine.now)
        self.cursor = InputCursor(pipeline, self._engine, position.offset, position.until)
        self.reader = BatchReader(pipeline, context, can_cut=not self.cursor.is_single_batch)

    def add_side_input(
        self, stage: str, name: str, offset: int | None, *, is_read_first: bool
    ) -> None:
        """Read the stream `name` for a stage too. `offset` is None if it has read nothing yet."""
        stream = self._engine.log[name]
        if offset is None:
            offset = _start_offset(name, self._context)
        offset = max(offset, stream.head.start_offset)
        until = None if self.cursor.until is None else stream.head.end_offset
        self.cursor.side_inputs[stage] = SideInput(stream, offset, is_read_first, until)

    def abandon(self) -> None:
        """Forget the position and the batches in flight."""
        self.drop_batches()
        self._context.tree.drop(PipelineKey.POSITION)

    def drop_batches(self) -> None:
        """Forget the batches in flight. Their replays wait for a new batch."""
        tree = self._context.tree
        for key, batch in list(tree.children.items()):
            plan = batch.get(PipelineKey.PLAN, BatchPlan)
            if plan and plan.replays:
                self._replays.set(self._pipeline_id, [*self._pending_replays(), *plan.replays])
            tree.drop(key)

    @property
    def has_work(self) -> bool:
        """Whether there is a reason for a batch, other than a timer."""
        cursor = self.cursor
        return bool(
            (cursor.backlog and not cursor.is_blocked)
            or batch_key(self.next_number) in self._context.tree.children
            or cursor.is_exhausted
            or self.is_draining
            or self._pending_replays()
            or cursor.has_side_backlog
        )

    def _pending_replays(self) -> list[Any]:
        return self._replays.get(self._pipeline_id, list) or []

    def expected_bytes(self, rows_max: int) -> int:
        """Guess the size of the next batch's input. Rows that a stage has yet to give count as a full one."""
        if self.is_draining:
            return BATCH_BYTES_MAX
        cursor = self.cursor
        row_count = 0 if cursor.is_blocked else min(cursor.backlog, rows_max)
        row_count += sum(side.backlog for side in cursor.side_inputs.values())
        return min(row_count * self.reader.row_bytes, BATCH_BYTES_MAX)

    async def next_batch(self, rows_max: int, quiet_s: float) -> PlannedBatch:
        """Read the next batch: by its stored plan if it has one, or else by a new plan."""
        cursor = self.cursor
        key = batch_key(self.next_number)
        stored = self._context.tree.children.get(key)
        plan = stored.get(PipelineKey.PLAN, BatchPlan) if stored else None
        # More events may come during the reads, so these are decided first.
        is_final = cursor.is_exhausted
        is_blocked = cursor.is_blocked or self.is_draining
        end = cursor.stream.head.end_offset if cursor.until is None else cursor.until

        side_ranges = {}
        side_rows = {}
        for stage, side in cursor.side_inputs.items():
            planned = plan.side_ranges.get(stage) if plan else None
            side_rows[stage], side_ranges[stage] = await self._read_side_input(side, planned)
            if side.is_read_first and side_ranges[stage].behind:
                is_blocked = True

        if plan:
            stop = plan.stop
        elif is_blocked:
            stop = cursor.offset
        elif cursor.is_single_batch:
            stop = end
        else:
            start = cursor.stream.skip_lost(cursor.offset)
            stop = min(start + rows_max * cursor.scan.scale_at(start), end)
            stop = min(stop, cursor.scan.boundary_after(start) or stop)
        exactly = plan is not None or cursor.is_single_batch
        rows, stop, columns = await self.reader.read_own(
            cursor.offset, stop, plan.columns if plan else None, exactly=exactly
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
                offset=cursor.offset,
                stop=stop,
                now_us=max(previous_us, self._batch_time_us(rows, clock_us)),
                final=is_final,
                quiet_us=round(quiet_s * 1e6),
                replays=self._take_replays(is_final),
                behind=stop < end or cursor.is_still_loading(cursor.stream),
                clock_us=clock_us,
                columns=columns,
                may_defer=self._may_defer(stop),
            )
            if self._engine.inputs.is_live:
                self._note_clock_steps(plan, clock_us)
        plan.side_ranges = side_ranges
        self._context.tree.child(key).set(PipelineKey.PLAN, plan)

        self.next_number = plan.number + 1
        self._now_us = plan.now_us
        cursor.advance(plan.offset, plan.stop)
        return PlannedBatch(plan, rows, side_rows)

    def _may_defer(self, stop: int) -> bool:
        is_bulk = (
            stop - self.cursor.offset >= _DEFERRING_ROWS and not self._engine.inputs.is_replaying
        )
        return is_bulk and self.next_number % _DEFERRING_BATCHES > 0

    def _batch_time_us(self, rows: Table, clock_us: int) -> int:
        """Return the last arrival among the rows. With no rows, an idle live stream takes the clock."""
        if last_arrival_us := _last_arrival_us(rows[ARRIVED]):
            return last_arrival_us
        if self._engine.inputs.is_live and not self.cursor.backlog:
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
        if planned and planned.start <= start <= planned.stop:  # Parts of it may have committed.
            rows, side.offset = await self.reader.read(
                side.stream, start, planned.stop, None, exactly=True
            )
            return rows, planned._replace(start=start)
        end = start + side.backlog
        stop = min(side.stream.skip_lost(start) + BATCH_ROWS_MAX, end)
        is_loading = self.cursor.is_still_loading(side.stream)
        rows, side.offset = await self.reader.read(side.stream, start, stop, None, exactly=False)
        return rows, OffsetRange(start, side.offset, behind=is_loading or side.offset < end)
