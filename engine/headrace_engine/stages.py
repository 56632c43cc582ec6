"""The protocol of stages that compute. It imports no Arrow, so that declarations can use it.

A package adds a stage by naming its declaration in the entry-point group `headrace.stages`. The
declaration derives from `SqlStage` or `StatefulStage`. Only the engine commits.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from msgspec import Struct, field

from headrace_dscl.elements.stages import Stage
from headrace_dscl.expressions import Expression

ALERTS, ATTEMPTS, DEAD_LETTERS = BUILT_IN = "alerts", "attempts", "dead_letters"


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
    """When its last event arrived."""
    final: bool
    """The pipeline ends with it."""
    inherited: bool
    """A later run goes on from the state that the final batch leaves."""
    quiet_us: int | None
    """How long the pipeline had waited for it. None if the input is finite, where that means nothing."""
    variables: Mapping[str, Any]


class Outcome(Struct):
    """What a step gives. Each table is a `pyarrow.Table`."""

    rows: Any = None
    """New rows, in place of those given, which then count as folded. None passes those on."""
    gone: Any = None
    """Rows given earlier that have ceased to exist."""
    refused: dict[int, str] = field(default_factory=dict)
    """Dead letters: the places of rows given, each with its reason."""
    emitted: dict[str, Any] = field(default_factory=dict)
    """Events for other streams, which the declaration's `streams_written` names."""
    wake_us: int | None = None
    """Step again, with no rows, once the stream has been quiet for this much longer."""


class Machine(Protocol):
    """The working part of a stateful stage. It may cache its state, and nothing else."""

    inputs: Fragment
    """What the engine computes from each row first, under the stage's handlers."""
    outputs: Fragment | None
    """What the engine applies to the step's rows afterwards, likewise."""

    def step(self, state: State, rows: Any, inputs: Any, gone: Any, moment: Moment) -> Outcome:
        """Take one batch, on a worker thread. `gone` holds retracted rows, or is None."""


class StatefulStage(Stage, kw_only=True):
    """A stage that takes batches in order, and whose state commits with each."""

    keeps_state = True

    def machine(self) -> Machine:
        raise TypeError(f"{type(self).__name__} must define machine()")
