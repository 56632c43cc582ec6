"""One batch on its way through a pipeline, and everything that will commit with it.

Operators hand a `Changelog` from one to the next. All their other effects go into the batch's
`BatchTransaction`, where nobody else sees them until `commit.py` applies them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import pyarrow.compute as pc
from msgspec import Struct, field
from msgspec.structs import replace

from headrace_dscl.network import digest
from headrace_engine.growth_quota import GrowthQuota, SizeLimits
from headrace_engine.rows import null_padding, tables
from headrace_engine.rows.footprint import Scales
from headrace_engine.rows.tables import IDENTITY, RETRACTED, REVISED, Table
from headrace_engine.stages import Child, Moment
from headrace_engine.storage.manifest import StreamHead
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.streaming.keyed_state import KeyedState, StateChanges
from headrace_engine.streaming.planner import BatchPlan
from headrace_engine.tasks import Condition, Scope
from headrace_engine.workflow.context import Context
from headrace_engine.workflow.counters import RowCounts


class Changelog(Struct, frozen=True):
    """What one operator passes to the next for a batch: new or revised rows, and retractions.

    SQL and services never see the retractions. These travel beside the rows, to wherever the rows
    that they retract have gone.
    """

    rows: Table
    retractions: Table | None = None

    @classmethod
    def of(cls, events: Table) -> Self:
        """Split the events of a stream into rows and retractions."""
        is_retracted = tables.flag(events, RETRACTED)
        if is_retracted is None:
            return cls(events)
        events = events.drop_columns(RETRACTED)
        return cls(events.filter(pc.invert(is_retracted)), events.filter(is_retracted))

    def with_rows(self, rows: Table) -> Changelog:
        """Replace the rows with an operator's output.

        A revision that is missing from the output becomes a retraction, because its earlier version
        may have been passed on.
        """
        is_revised = tables.flag(self.rows, REVISED)
        if is_revised is None:
            return Changelog(rows, self.retractions)
        dropped = self.rows.filter(is_revised)
        if IDENTITY in rows.column_names:
            is_kept = pc.is_in(dropped[IDENTITY], rows[IDENTITY].combine_chunks())
            dropped = dropped.filter(pc.invert(is_kept))
        if not dropped.num_rows:
            return Changelog(rows, self.retractions)
        if self.retractions is None:
            return Changelog(rows, dropped)
        return Changelog(rows, tables.concat_unmarked([self.retractions, dropped]))


class PipelineState(Struct, kw_only=True):
    """What all batches of a running pipeline share. None of it is stored."""

    source_head: StreamHead
    first_batch: int
    """The number of the first batch since the pipeline started or resumed."""
    until: int | None
    """The offset at which the pipeline ends, if it has `until="caught-up"`."""
    is_inherited: bool
    """Whether the document's next run continues from this run's position and keyed state."""
    revisable_us: int
    """For how long after its arrival a row may be revised."""
    is_failing: bool = False
    """Whether some batch has failed."""
    progressed: Condition = field(default_factory=Condition)
    """Notified when a batch has made its calls at some stage, is being cut, or has failed."""
    read_until: int = 0
    """The offset up to which events are counted already, as parts of their batch have committed."""
    cuts: int = 0
    """How many transactions are being cut into parts. Meanwhile no batch may wait for a later one."""
    scales: Scales | None = None

    @contextmanager
    def cutting(self) -> Iterator[None]:
        self.cuts += 1
        self.progressed.notify_all()
        try:
            yield
        finally:
            self.cuts -= 1

    @property
    def end_offset(self) -> int:
        """The offset up to which batches are sure to come."""
        return self.source_head.end_offset if self.until is None else self.until


class DeadRows(NamedTuple):
    """Rows that have failed at a stage, and will become dead letters."""

    stage: str
    rows: Table
    reasons: list[str]
    extra_fields: Sequence[Mapping[str, str]]
    """For each row, further fields of its dead letter."""


class SkippedRows(NamedTuple):
    """Rows that a group's handler has skipped. They rejoin the others at the end of the group."""

    rows: Table
    match_input: bool
    """Whether each still corresponds to one row of the group's input."""


class StateUpdate(NamedTuple):
    """The changes that one step has made to one keyed state."""

    state: KeyedState
    changes: StateChanges


class ChildRuns(NamedTuple):
    """The runs that a `<start>` stage has asked for."""

    stage: str
    children: Sequence[Child]


class UnknownOutcome(NamedTuple):
    """A call whose rows are dead letters, although its service may have applied them."""

    stage: str
    idempotency_key: str


class Progress(Struct, frozen=True):
    """How much of an operator's input has committed in parts (see `batch_parts.py`)."""

    parts: int = 0
    rows: int = 0
    replays: int = 0


class Part(NamedTuple):
    """Marks a transaction as one part of a batch."""

    tree: StateTree
    """The branch of all the parts."""
    key: str
    """The name of this part's branch in it."""
    progress: Progress
    """What will have been done once this part has committed."""


class BatchTransaction(Struct):
    """One batch in flight: its inputs, and the effects that operators have asked for so far."""

    plan: BatchPlan
    context: Context
    """Its tree is the batch's own, and is dropped when the batch commits."""
    variables: Mapping[str, Any]
    pipeline: PipelineState
    side_inputs: Mapping[str, Table]
    """By stage: the new events of its second stream."""
    part: Part | None = None
    is_cut: bool = False
    """Whether parts have taken the place of its rows."""
    quota: GrowthQuota = field(default_factory=GrowthQuota)
    """That of the outermost operator that is at work."""

    # What commits with the batch.
    events: list[tuple[str, Table]] = field(default_factory=list)
    """The events to append, each table with the name of its stream."""
    dead_rows: list[DeadRows] = field(default_factory=list)
    state_updates: list[StateUpdate] = field(default_factory=list)
    child_runs: list[ChildRuns] = field(default_factory=list)
    unknown_outcomes: list[UnknownOutcome] = field(default_factory=list)
    counts: dict[str, RowCounts] = field(default_factory=lambda: defaultdict(RowCounts))
    """By stage."""

    # What operators tell each other and the driver.
    unfinished_stages: list[str] = field(default_factory=list)
    """The stages so far that have more rows to give, so that another final batch must follow."""
    skipped: dict[str, list[SkippedRows]] = field(default_factory=lambda: defaultdict(list))
    """By the group whose handler has skipped them."""
    timers_us: list[int] = field(default_factory=list)
    """The lengths of idle time after which stages want an empty batch."""

    @property
    def sequence(self) -> int:
        """The batch's number for a `Sequencer`, which counts from 0 in each execution."""
        return self.plan.number - self.pipeline.first_batch

    @property
    def is_final(self) -> bool:
        """Whether the input has ended, and no stage so far has more rows to give."""
        return self.plan.final and not self.unfinished_stages

    @property
    def size_limits(self) -> SizeLimits:
        return SizeLimits.within(self.context.run.engine.memory.limit_bytes)

    @property
    def scales(self) -> Scales:
        if not self.pipeline.scales:
            self.pipeline.scales = Scales(self.variables)
        return self.pipeline.scales

    def fork(self) -> BatchTransaction:
        """Return a copy whose effects, apart from counts, are lost unless it is given to `join`."""
        return replace(
            self,
            events=[],
            dead_rows=[],
            state_updates=[],
            child_runs=[],
            unfinished_stages=list(self.unfinished_stages),
            skipped=defaultdict(list),
        )

    def join(self, fork: BatchTransaction) -> None:
        self.events += fork.events
        self.dead_rows += fork.dead_rows
        self.state_updates += fork.state_updates
        self.child_runs += fork.child_runs
        self.unfinished_stages = fork.unfinished_stages

    def moment(self, stage: str, state_owner: str) -> Moment:
        """Describe this batch to a stateful stage."""
        plan = self.plan
        run = self.context.run
        if run.engine.inputs.is_replaying:
            quiet_us = 0
        elif run.engine.inputs.is_live:
            quiet_us = plan.quiet_us
        else:
            quiet_us = None
        side_range = plan.side_ranges.get(stage)
        return Moment(
            run=run.id,
            name=digest(state_owner.encode()),
            number=plan.number,
            now_us=plan.now_us,
            final=self.is_final,
            inherited=self.pipeline.is_inherited,
            quiet_us=quiet_us,
            variables=self.variables,
            behind=(plan.behind, side_range is not None and side_range.behind),
            revisable_us=self.pipeline.revisable_us,
            up_since_us=plan.up_since_us,
            clock_step_us=plan.clock_step_us,
            may_defer=plan.may_defer,
            part=self.context.tree.path if self.part else "",
            quota=self.quota,
        )

    def with_replays(self, stage: str, changelog: Changelog) -> Changelog:
        """Add the dead letters that are being replayed into a stage to that stage's input."""
        records = [record for target, record in self.plan.replays if target == stage]
        if not records:
            return changelog
        replayed = null_padding.table_of(records, self.plan.now_us)
        return Changelog(
            null_padding.concat_events([changelog.rows, replayed]), changelog.retractions
        )

    def count_input(self, stage: str, row_count: int) -> RowCounts:
        """Count rows as having entered a stage, and return the stage's counts for this batch."""
        self.context.run.tracker.in_flight[stage] += row_count
        self.counts[stage].entered += row_count
        return self.counts[stage]

    def dead_letter(
        self,
        stage: str,
        rows: Table,
        reasons: list[str],
        extra_fields: Sequence[Mapping[str, str]] = (),
    ) -> None:
        """Make a dead letter of each row, with its reason and any further fields."""
        if reasons:
            extra_fields = extra_fields or [{}] * len(reasons)
            self.dead_rows.append(DeadRows(stage, rows, reasons, extra_fields))
            self.counts[stage].dead += len(reasons)

    async def run_with_state[T](
        self, state: KeyedState, job: Callable[..., T], *args: Any, inline: bool = False
    ) -> T:
        """Run a job on a worker thread. Its changes to `state` will commit with this batch.

        A short job that does not read the state may run `inline`, on the event loop.
        """
        state.begin_step()
        result = job(*args) if inline else await self.context.run.engine.work(job, *args)
        if changes := state.end_step():
            self.state_updates.append(StateUpdate(state, changes))
        return result


class Sequencer:
    """Lets batches through some section of code one at a time, in the order of their `sequence`."""

    def __init__(self) -> None:
        self._next = 0
        self._advanced = Condition()

    async def enter(self, sequence: int, scope: Scope) -> None:
        """Wait until the batch before this one has left."""
        await self._advanced.wait_for(lambda: self._next >= sequence, scope)

    def leave(self, sequence: int) -> None:
        """Let the next batch in. Leaving twice does no harm."""
        self._next = max(self._next, sequence + 1)
        self._advanced.notify_all()
