"""The protocol of stages that compute. It imports no Arrow, so that declarations can use it.

A package adds a stage by naming its declaration in the entry-point group `headrace.stages`. The
declaration derives from `SqlStage` or `StatefulStage`. Only the engine commits.
"""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Protocol

from msgspec import Struct, field

from headrace_dscl.elements.stages import Stage
from headrace_dscl.expressions import Expression
from headrace_engine.questions import Question

BUILT_IN = "alerts", "alert_history", "attempts", "dead_letters"
ALERTS, ALERT_HISTORY, ATTEMPTS, DEAD_LETTERS = BUILT_IN
OF_OTHER = " (its other input)"
"""Added to a stage's id where the rows of its other stream are counted or set aside."""


class Fragment(Struct, frozen=True):
    """Row-wise SQL: keep the rows `where` is true, set `columns`, then `keep` only some."""

    where: Expression | None = None
    columns: Mapping[str, Expression] = field(default_factory=dict)
    keep: tuple[str, ...] | None = None
    required: tuple[str, ...] = ()
    """Of `columns`, those that fail a row by being NULL."""

    @property
    def expressions(self) -> list[Expression]:
        return [*([self.where] if self.where else []), *self.columns.values()]


class SqlStage(Stage, kw_only=True):
    """A stage that is a fragment. Neighbours fuse into one query."""

    def fragment(self) -> Fragment:
        raise TypeError(f"{type(self).__name__} must define fragment()")


class State(Protocol):
    """A stage's ordered keys and values, as all earlier batches have left them."""

    def get(self, keys: Iterable[str]) -> dict[str, bytes]: ...

    def scan(self, start: str, stop: str, limit: int = 2**31) -> list[tuple[str, bytes]]:
        """The first cells with `start <= key < stop`. Keys that begin with a time serve as timers."""

    def put(self, key: str, value: bytes) -> None: ...
    def delete(self, key: str) -> None: ...


class Moment(Struct, frozen=True):
    """All that a step may know of the world. It is the same when a batch is run again."""

    run: str
    name: str
    """Names this stage in this run."""
    number: int
    """Of the batch."""
    now_us: int
    """When its last event arrived. It falls only when the system clock has been set back."""
    final: bool
    """No more rows will come."""
    inherited: bool
    """A later run goes on from the state that the final batch leaves."""
    quiet_us: int | None
    """How long the pipeline had waited for it. None if the input is finite, where that means nothing."""
    variables: Mapping[str, Any]
    behind: tuple[bool, bool]
    """Whether more rows were waiting: in the pipeline's stream, and in the stage's other one."""
    revisable_us: int
    """For how long after it has come a row may be revised."""
    up_since_us: int = 0
    """On a live stream: when the process that cut it began, or when the system clock was last set."""
    partition: int = 0
    partitions: int = 1
    """How many machines share the stage's keys, and its memory. This is one of them, from 0."""
    clock_step_us: int = 0
    """On a live stream: how far the system clock has been set forward since the batch before."""

    @property
    def is_last(self) -> bool:
        """Nothing that this step stores will be read, unless it asks for `more`."""
        return self.final and not self.inherited


class Batch(Struct):
    """What a step takes. Each table is a `pyarrow.Table`."""

    rows: Any
    inputs: Any
    """What the machine's `inputs` makes of those."""
    gone: Any = None
    """Rows given earlier that have ceased to exist, if any."""
    other: "Batch | None" = None
    """New rows of the stage's other stream, if any; or all of its table, if that is new."""
    is_table: bool = False
    answer: Any = None
    """To the machine's `question`, if it had one."""
    latest_us: int | None = None
    """For `survey` to set: the latest time among the rows of all partitions."""


class Child(Struct, frozen=True):
    """A run to start, of one of the document's workflows."""

    workflow: str
    values: Mapping[str, Any]
    event: Mapping[str, Any]
    """The row that has caused it."""


class Outcome(Struct):
    """What a step gives. Each table is a `pyarrow.Table`."""

    rows: Any = None
    """New rows, in place of those given, which then count as folded. None passes those on."""
    are_same: bool = False
    """`rows` are those given, with their hidden columns: perhaps fewer, or with other columns."""
    gone: Any = None
    """Rows given earlier that have ceased to exist."""
    refused: dict[int, str] = field(default_factory=dict)
    """Dead letters: the places of rows given, each with its reason."""
    refused_other: dict[int, str] = field(default_factory=dict)
    emitted: dict[str, Any] = field(default_factory=dict)
    """Events for other streams, which the declaration's `streams_written` names."""
    children: list[Child] = field(default_factory=list)
    wake_us: int | None = None
    """Step again, with no rows, once the stream has been quiet for this much longer."""
    more: bool = False
    """On a final step: it has more rows to give than fit a batch, so step again."""
    too_old: int = 0
    from_future: int = 0
    """How many rows it has passed on but left out of account, for their time."""


class Machine:
    """The working part of a stateful stage. It may cache its state, and nothing else."""

    inputs = Fragment(keep=())
    """What the engine computes from each row first, under the stage's handlers."""
    other_inputs = Fragment(keep=())
    """The same for the rows of its other stream."""
    outputs: Fragment | None = None
    """What the engine applies to the step's rows afterwards, likewise."""

    def question(self, batch: Batch, moment: Moment) -> Question | None:
        """What to ask the warehouse before the step, if the declaration `asks`. It changes nothing."""
        return None

    def ignores(self, inputs: Any) -> bool:
        """For a stage that `only_watches`: whether its step would surely do nothing with these.
        It runs on the event loop, and must be quick."""
        return False

    def survey(self, batch: Batch) -> Batch:
        """For a stage that `splits`: a whole batch, with what each part must know of the others."""
        return batch

    def order(self, rows: Any) -> list[str]:
        """For a stage that `splits`: the columns that sort what its partitions have given.
        With none, the rows are as they came."""
        return []

    def step(self, batch: Batch, moment: Moment) -> Outcome:
        """Take one batch, on a worker thread."""
        raise NotImplementedError


class StatefulStage(Stage, kw_only=True):
    """A stage that takes batches in order, and whose state commits with each."""

    keeps_state = True
    looks_up: ClassVar[bool] = False
    """What it names in `streams_read` may be a table, and is read before the pipeline's own stream."""

    only_watches: ClassVar[bool] = False
    """It passes its rows on as they are, so the inputs of such neighbours can be computed at once."""

    @property
    def splits(self) -> bool:
        """Whether its keys, the inputs `k0`, `k1` and so on, can each have a machine to themselves.
        Such a stage asks nothing, emits nothing and starts nothing."""
        return False

    def revises_for_s(self) -> float:
        """For how long after giving a row it may revise that."""
        return 0

    def machine(self, state: State) -> Machine:
        """It is made on a worker thread, each time that the pipeline is taken up."""
        raise TypeError(f"{type(self).__name__} must define machine()")
