"""One batch on its way through a pipeline, and all that will commit with it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow.compute as pc
from msgspec import Struct, field

from headrace_dscl.network import digest
from headrace_engine.rows import tables
from headrace_engine.rows.tables import IDENTITY, RETRACTED, REVISED, Table
from headrace_engine.stages import Moment
from headrace_engine.storage.manifest import StreamHead
from headrace_engine.streaming.planner import BatchPlan
from headrace_engine.tasks import Condition, Scope
from headrace_engine.workflow.context import Context
from headrace_engine.workflow.counters import RowCounts


class Flow(Struct, frozen=True):
    """What passes from stage to stage. Retracted rows travel beside the others, unseen by SQL
    and services, to wherever the rows that they retract have gone."""

    rows: Table
    gone: Table | None = None

    @classmethod
    def of(cls, events: Table) -> "Flow":
        if (retracted := tables.flag(events, RETRACTED)) is None:
            return cls(events)
        events = events.drop_columns(RETRACTED)
        return cls(events.filter(pc.invert(retracted)), events.filter(retracted))

    def then(self, rows: Table) -> "Flow":
        """These rows in place of the present ones. A revision that is not among them retracts."""
        if (revised := tables.flag(self.rows, REVISED)) is None:
            return Flow(rows, self.gone)
        lost = self.rows.filter(revised)
        if IDENTITY in rows.column_names:
            lost = lost.filter(pc.invert(pc.is_in(lost[IDENTITY], rows[IDENTITY].combine_chunks())))
        if not lost.num_rows:
            return Flow(rows, self.gone)
        return Flow(rows, lost if self.gone is None else tables.concat([self.gone, lost]))


class PipelineState(Struct):
    """What the batches in flight know of each other."""

    head: StreamHead
    first: int
    """The number of the first since the pipeline was taken up."""
    until: int | None
    heritable: bool
    revisable_us: int
    failing: bool = False
    news: Condition = field(default_factory=Condition)
    """Rings when a batch has made its calls at some stage, or has failed."""

    @property
    def end(self) -> int:
        """How far batches are sure to come."""
        return self.head.size if self.until is None else self.until


class DeadRows(NamedTuple):
    stage: str
    rows: Table
    reasons: list[str]
    more: Sequence[Mapping[str, str]]


class BatchTransaction(Struct):
    cut: BatchPlan
    context: Context
    variables: Mapping[str, Any]
    line: PipelineState
    others: Mapping[str, Flow]
    """By stage: the rows of its other stream."""
    unfinished: list[str] = field(default_factory=list)
    """The stages so far that have more to give, so that this batch is not the last after all."""
    counts: dict[str, RowCounts] = field(default_factory=lambda: defaultdict(RowCounts))
    events: list[tuple[str, Table]] = field(default_factory=list)
    """What to append, by stream."""
    dead: list[DeadRows] = field(default_factory=list)
    """By stage: rows, and a reason for each."""
    on_commit: list[Callable[[], None]] = field(default_factory=list)
    on_durable: list[Callable[[], object]] = field(default_factory=list)
    skipped: dict[str, list[tuple[Table, bool]]] = field(default_factory=lambda: defaultdict(list))
    """By group: rows that its handler has skipped, and whether they still match rows of its input."""

    wakes_us: list[int] = field(default_factory=list)

    @property
    def number(self) -> int:
        """Its turn at each turnstile."""
        return self.cut.number - self.line.first

    def moment(self, stage: str, owner: str) -> Moment:
        cut, run = self.cut, self.context.run
        return Moment(
            run.id,
            digest(owner.encode()),
            cut.number,
            cut.now_us,
            cut.final and not self.unfinished,
            self.line.heritable,
            0
            if run.engine.inputs.is_replaying
            else cut.quiet_us
            if run.engine.inputs.is_live
            else None,
            self.variables,
            (cut.behind, stage in cut.others and cut.others[stage][2]),
            self.line.revisable_us,
            cut.up_since_us,
            clock_step_us=cut.clock_step_us,
        )

    def with_replays(self, stage: str, flow: Flow) -> Flow:
        """Add the dead letters that go in again at a stage."""
        if records := [record for name, record in self.cut.replays if name == stage]:
            return Flow(
                tables.concat([flow.rows, tables.table_of(records, self.cut.now_us)]), flow.gone
            )
        return flow

    def enter(self, stage: str, count: int) -> RowCounts:
        self.context.run.tracker.in_flight[stage] += count
        self.counts[stage].entered += count
        return self.counts[stage]

    def dead_letter(
        self, stage: str, rows: Table, reasons: list[str], more: Sequence[Mapping[str, str]] = ()
    ) -> None:
        """`more` has further fields for each letter."""
        if reasons:
            self.dead.append(DeadRows(stage, rows, reasons, more or [{}] * len(reasons)))
            self.counts[stage].dead += len(reasons)


class Sequencer:
    """Lets batches through one at a time, in order."""

    def __init__(self) -> None:
        self._next = 0
        self._moved = Condition()

    async def enter(self, number: int, scope: Scope) -> None:
        await self._moved.wait_for(lambda: self._next >= number, scope)

    def leave(self, number: int) -> None:
        self._next = max(self._next, number + 1)
        self._moved.notify_all()
