"""The API for writing a stage, which the built-in stages use too.

A package adds a stage by naming its declaration (its XML element) in the entry-point group
`headrace.stages`. The declaration derives from one of two classes:

- `SqlStage`, for a stateless filter or projection. It gives a `Fragment` of SQL.
- `StatefulStage`, for an operator with keyed state, like a Flink process function that takes a
  batch at a time. It gives a `Machine`, whose `step` takes a `Batch` and a `Moment`, reads and
  writes its `State`, and returns an `Outcome`.

A step commits nothing itself. The engine commits its state and its outcome together with the
pipeline's offset. After a crash a step that had not committed is run again, so it must depend on
nothing but its state and its arguments.

Rows form a changelog: a later row may revise an earlier one, or retract it. Hidden columns, whose
names start with a NUL, say which. A stage keeps those on the rows that it passes on.

This module imports no Arrow, so that checking a document stays quick.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar, Protocol

from msgspec import Struct, field

from headrace_dscl.elements.stages import Stage
from headrace_dscl.expressions import Expression
from headrace_engine.growth_quota import GrowthQuota
from headrace_engine.questions import Question

ALERTS = "alerts"
ALERT_HISTORY = "alert_history"
ATTEMPTS = "attempts"
DEAD_LETTERS = "dead_letters"
BUILT_IN = ALERTS, ALERT_HISTORY, ATTEMPTS, DEAD_LETTERS
"""The streams that Headrace writes itself."""
OF_OTHER = " (its other input)"
"""Added to a stage's id in the counters and dead letters of its side input."""


class Fragment(Struct, frozen=True):
    """A filter and a projection in SQL, which work on each row by itself, in this order."""

    where: Expression | None = None
    """Only the rows for which this is true are kept."""
    columns: Mapping[str, Expression] = field(default_factory=dict)
    """The columns to add or replace."""
    keep: tuple[str, ...] | None = None
    """The columns of the result. None keeps them all."""
    required: tuple[str, ...] = ()
    """Names among `columns`. A row fails if one of these is NULL."""

    @property
    def expressions(self) -> list[Expression]:
        expressions = list(self.columns.values())
        return [self.where, *expressions] if self.where else expressions


class SqlStage(Stage, kw_only=True):
    """The declaration of a stateless stage. Adjacent ones are fused into one query."""

    def fragment(self) -> Fragment:
        """Return what the stage does to each row."""
        raise TypeError(f"{type(self).__name__} must define fragment()")


class State(Protocol):
    """A stage's keyed state: a durable map from text to bytes, sorted by key.

    A read sees all earlier writes, whether or not they have committed yet.
    """

    read_bytes_max: int
    """The most that a step should have in memory at once. It is a share of the memory budget."""

    def get(self, keys: Iterable[str]) -> dict[str, bytes]:
        """Return the values of those of the keys that exist."""

    def scan(self, start: str, stop: str, limit: int = 2**31) -> list[tuple[str, bytes]]:
        """Return the first `limit` entries with `start <= key < stop`, in the order of their keys.

        Keys that begin with a time can thus serve as timers.
        """

    def put(self, key: str, value: bytes) -> None: ...
    def delete(self, key: str) -> None: ...


class Moment(Struct, frozen=True):
    """The context of a step: its processing time, and all else that it may know beyond its rows.

    It is the same when a batch is run again after a crash, which the system clock is not.
    """

    run: str
    """The id of the run."""
    name: str
    """A digest of the name under which this stage's state is stored. No other stage has it."""
    number: int
    """The number of the batch."""
    now_us: int
    """The processing time, in microseconds since 1970: when the batch's last event arrived.
    It goes backwards only when the system clock has been set back."""
    final: bool
    """Whether the input has ended, so that no more rows will come."""
    inherited: bool
    """Whether a later run continues from the state that the final batch leaves."""
    quiet_us: int | None
    """How long the pipeline was idle before this batch. None if the input is bounded."""
    variables: Mapping[str, Any]
    """The run's variables, as they were when the pipeline started."""
    behind: tuple[bool, bool]
    """Whether more rows were waiting: in the pipeline's stream, and in the stage's side input."""
    revisable_us: int
    """For how long after its arrival a row may be revised."""
    up_since_us: int = 0
    """On a live stream: when the process that planned the batch started, or when the system clock
    was last set."""
    partition: int = 0
    """Which of the stage's partitions this is, counted from 0."""
    partitions: int = 1
    """How many partitions share the stage's keys, and so its memory."""
    clock_step_us: int = 0
    """On a live stream: how far the system clock has been set forward since the batch before."""
    may_defer: bool = False
    """Whether events come in bulk, so that output may wait for one of the next few steps. A stage
    that lets it wait must set a timer."""
    part: str = ""
    """If the batch is taken in parts, each with a step of its own: a name for this one."""
    quota: GrowthQuota = field(default_factory=GrowthQuota)
    """A step whose output may be far larger than its input calls `quota.charge(size_bytes)` before
    it builds that. If this raises, the step is undone, and a new machine gets the rows in parts."""

    @property
    def is_last(self) -> bool:
        """Whether nothing that this step stores will be read, unless its outcome sets `more`."""
        return self.final and not self.inherited


class Batch(Struct):
    """The input of a step. Each table is a `pyarrow.Table`."""

    rows: Any
    """The new and revised rows. There may be none."""
    inputs: Any
    """The result of `Machine.inputs`, with one row for each of `rows`."""
    gone: Any = None
    """Retractions: rows of earlier batches that have ceased to exist. None if there are none."""
    other: Batch | None = None
    """The side input: any new rows of the stage's second stream, or its lookup table if that has
    changed."""
    is_table: bool = False
    """Set in `other` if it is a whole lookup table, which replaces the one before."""
    answer: Any = None
    """The result of the query that `Machine.question` has returned, if any."""
    latest_us: int | None = None
    """The latest event time among the rows of all partitions, if `Machine.survey` sets it."""


class Child(Struct, frozen=True):
    """A request to start a child run of one of the document's workflows."""

    workflow: str
    values: Mapping[str, Any]
    """The values of the workflow's variables, which must already have their declared types."""
    event: Mapping[str, Any]
    """The row that has caused the run."""


class Outcome(Struct):
    """The output of a step. Each table is a `pyarrow.Table`."""

    rows: Any = None
    """The rows to pass on. None passes on the input rows, apart from those that are refused."""
    are_same: bool = False
    """Whether `rows` are the input rows with their hidden columns, perhaps filtered or with other
    columns. If not, the input rows count as removed, and these as added."""
    gone: Any = None
    """Retractions: rows that earlier steps have passed on, and that have ceased to exist."""
    refused: dict[int, str] = field(default_factory=dict)
    """The input rows to make dead letters of: a reason for each, by its index in `Batch.rows`."""
    refused_other: dict[int, str] = field(default_factory=dict)
    """The same for the rows of the side input."""
    emitted: dict[str, Any] = field(default_factory=dict)
    """Side outputs: events by stream. The declaration's `streams_written` must name the streams."""
    children: list[Child] = field(default_factory=list)
    wake_us: int | None = None
    """A processing-time timer: step again, with no rows, if the stream stays idle for this long."""
    more: bool = False
    """Set if there are more rows to give than fit a batch. Another step then follows at once, and the
    pipeline reads no further events meanwhile. Batches that it has read already may still come."""
    too_old: int = 0
    """How many rows were passed on but otherwise ignored, as their time was too far back."""
    from_future: int = 0
    """The same for rows whose time was too far ahead."""


class Machine:
    """The logic of a stateful stage: what Flink calls an operator's function.

    It is made anew after each restart. So it may cache what is in its `State`, and must remember
    nothing else.
    """

    inputs = Fragment(keep=())
    """What the engine computes from each row before the step. Rows that fail go to the handlers."""
    other_inputs = Fragment(keep=())
    """The same for the rows of the side input."""
    tagged_inputs: tuple[str, ...] = ()
    """For built-in stages: the inputs whose objects reach the output. See `rows/object_tags.py`."""
    outputs: Fragment | None = None
    """What the engine applies to `Outcome.rows` after the step, likewise under the handlers."""

    def question(self, batch: Batch, moment: Moment) -> Question | None:
        """Return a query for the warehouse to answer before the step. It must change nothing.

        It is called only if the declaration has `asks` set.
        """
        return None

    def ignores(self, inputs: Mapping[str, Any]) -> bool:
        """Whether a step would surely do nothing with these input columns, so that it can be left out.

        It is called only for a stage that `only_watches`, on the event loop, and must be quick.
        """
        return False

    def is_in_memory(self, inputs: Any) -> bool:
        """Whether a step with these inputs would surely not read its `State`.

        A small batch is then stepped on the event loop. This too must be quick.
        """
        return False

    def survey(self, batch: Batch) -> Batch:
        """Return the batch with whatever each partition must know about the whole of it.

        It is called only for a stage that `splits`, before the batch is split.
        """
        return batch

    def order(self, rows: Any) -> list[str]:
        """Return the columns by which to sort the merged output of a stage that `splits`.

        With none, the rows are put in the order of the input.
        """
        return []

    def step(self, batch: Batch, moment: Moment) -> Outcome:
        """Process one batch, on a worker thread. Batches come one at a time, in order."""
        raise NotImplementedError


class StatefulStage(Stage, kw_only=True):
    """The declaration of a stage with keyed state, which commits with each batch."""

    keeps_state = True
    looks_up: ClassVar[bool] = False
    """Whether the side input that `streams_read` names is for lookups. It may then be a table, and
    is read before the pipeline's own stream."""

    marks_absence: ClassVar[bool] = False
    """Whether its machine tells the absent fields of its output from null (see `rows/null_padding.py`)."""

    takes_tags: ClassVar[bool] = False
    """For built-in stages: whether decimals within JSON keep their tags (see `rows/json_decimals.py`)."""

    only_watches: ClassVar[bool] = False
    """Whether it passes its rows on unchanged. One query computes the inputs of adjacent such stages."""

    @property
    def splits(self) -> bool:
        """Whether the stage can be partitioned by its key, which is the inputs `k0`, `k1` and so on.

        Each partition then has a machine of its own. Such a stage must make no query, have no side
        output, and start no child run.
        """
        return False

    def columns_read(self) -> Collection[str] | None:
        """Return the columns that the stage reads, if it passes no input row on and stores none.

        The other fields of a pipeline's events then need not be parsed.
        """
        return None

    def revises_for_s(self) -> float:
        """Return for how many seconds after passing a row on the stage may still revise it."""
        return 0

    def machine(self, state: State) -> Machine:
        """Make the stage's machine. It is called on a worker thread when the pipeline starts or resumes."""
        raise TypeError(f"{type(self).__name__} must define machine()")
