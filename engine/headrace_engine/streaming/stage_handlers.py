"""Runs some rows of a stage under the exception handlers that apply to them.

Handlers nest. Innermost are the stage's own, then come those of each group around it, and outermost
is the default for all stages. Each level is one use of `attempts.guard`, the loop that activities
use too. When the handlers give up on the rows, the result is a `Verdict` and not an exception.

A group's handler acts on the stage that failed. The results of the stages before that one are
recorded, so running them again could change nothing.
"""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from headrace_broker.faults import FailedError, Fault, Outcome
from headrace_dscl.elements.handlers import CallTerm, DeadLetter, Effect, Migrate, Notify, Skip
from headrace_dscl.elements.stages import Stage
from headrace_engine.rows.tables import Table
from headrace_engine.storage.keys import PipelineKey, StepKey
from headrace_engine.streaming.transaction import BatchTransaction, SkippedRows
from headrace_engine.workflow import effects, subworkflows
from headrace_engine.workflow.attempts import Handled, guard
from headrace_engine.workflow.context import FIRST, Attempt, Context
from headrace_engine.workflow.handlers import (
    ERROR_RETRIES,
    Circumstances,
    RetryAction,
    StageDefault,
    select,
)
from headrace_engine.workflow.interpreter import execute

BROKEN_AFTER = 100
"""When this many consecutive rows fail with no handler for them, the stage itself is at fault."""
_DEFAULT = (StageDefault(),)


class Verdict(Struct, frozen=True):
    """What the handlers have decided about rows that failed."""

    how: str
    """`skip`, `dead-letter`, `split` or `proceed`; or the default's `dead-letter-or-break`, which
    makes dead letters until `BROKEN_AFTER` consecutive rows have failed."""
    fault: Fault
    by: str
    """The id of the stage or group whose handler has decided."""
    outcome: Outcome = ""
    """If it is set, the service may have applied the rows, so they stay together."""
    key: str = ""
    """The idempotency key under which the service may have applied them."""
    parts: int = 2
    """If the rows are split, into how many parts. The parts' keys depend on it."""


class PlainEnding(NamedTuple):
    """Handlers that only retry a single row at once, so many times, and then give this verdict."""

    retries: int
    how: str
    by: str


class StageTask(Struct):
    """Work on some rows that handlers can retry, or send elsewhere."""

    key: str
    """Names the task within its batch."""
    attempt: Callable[[Attempt], Awaitable[Any]]
    alternative: Callable[[str, Attempt], Awaitable[Any]]
    """Makes an attempt with the service or workflow that a handler names."""
    circumstances: Callable[[], Circumstances] = Circumstances


class StageHandlers:
    """The handlers around one stage, and the count of its consecutive failed rows."""

    def __init__(
        self,
        stage: Stage,
        groups: Sequence[Stage] = (),
        reshaped_groups: frozenset[str] = frozenset(),
        streak: int = 0,
    ) -> None:
        """`groups` are outermost first. In `reshaped_groups`, an earlier stage has made new rows."""
        self.stage = stage
        self.streak = streak
        """How many of the latest rows have failed in succession."""
        self._reshaped_groups = reshaped_groups
        nesting = (*groups, stage)
        self.levels = [level for level in nesting if level.handlers]
        """The stage and those of its groups that have handlers, outermost first."""
        self.timeout = next((level.timeout for level in reversed(nesting) if level.timeout), None)
        """The innermost timeout, in seconds."""

    async def run(self, task: StageTask, context: Context) -> Any:
        """Return the task's result, or a `Verdict` if the handlers give up on it."""
        return await _Level(self, task, context, depth=0).run(FIRST)

    @cached_property
    def plain_endings(self) -> dict[str, PlainEnding]:
        """What follows an `error` and a `rejected`. It is empty if the handlers do more for either."""
        endings = {}
        for kind, retries in ("error", ERROR_RETRIES), ("rejected", 0):
            endings[kind] = PlainEnding(retries, "dead-letter-or-break", self.stage.id)
            for level in self.levels:
                match select(level.handlers, kind):
                    case ():
                        pass
                    case (DeadLetter(), *_):
                        endings[kind] = PlainEnding(0, "dead-letter", level.id)
                    case (Skip(), *_):
                        endings[kind] = PlainEnding(0, "skip", level.id)
                    case _:
                        return {}
        return endings

    def progress_keys(self, task_key: str) -> list[str]:
        """Return where each level stores its progress with a task: the default, and then `levels`."""
        return [task_key, *(f"{task_key} {level.id}" for level in self.levels)]

    def record_success(self) -> None:
        self.streak = 0

    def record_failure(self, verdict: Verdict, row_count: int = 1) -> None:
        """Count rows that have failed, and raise if it is the stage that is broken."""
        if verdict.how != "dead-letter-or-break":
            self.streak = 0
            return
        self.streak += row_count
        if self.streak < BROKEN_AFTER:
            return
        fault = verdict.fault.later or verdict.fault
        message = f"{BROKEN_AFTER} rows in a row failed, the last with: {fault.message}"
        hint = "mend the stage or its service and resume, or give the stage a <deadLetter/> handler"
        if fault.hint:
            hint = f"{fault.hint}; {hint}"
        raise FailedError(replace(fault, message=message, waiver="", hint=hint))

    def record_batch(self, failed_indices: Iterable[int], row_count: int, verdict: Verdict) -> None:
        """Count a batch in which the rows at those ascending indices failed, and no others."""
        previous = -1
        for index in failed_indices:
            if index != previous + 1:
                self.record_success()
            self.record_failure(verdict)
            previous = index
        if previous + 1 < row_count:
            self.record_success()

    def skip(self, rows: Table, verdict: Verdict, transaction: BatchTransaction) -> Table:
        """Skip rows, and return those that the stage must pass on unchanged.

        That is none of them if the handler was a group's, as they then skip the rest of the group.
        """
        transaction.counts[self.stage.id].passed += rows.num_rows
        if verdict.by == self.stage.id:
            return rows
        match_input = verdict.by not in self._reshaped_groups
        transaction.skipped[verdict.by].append(SkippedRows(rows, match_input))
        return rows.slice(0, 0)


class _Level:
    """One level of handlers, as the `Subject` of `attempts.guard`.

    Depth 0 is the default, and depth n is `levels[n - 1]`. An attempt at one level runs the next.
    """

    def __init__(
        self, handlers: StageHandlers, task: StageTask, context: Context, depth: int
    ) -> None:
        self.id = handlers.stage.id
        self._handlers = handlers
        self._task = task
        self._context = context
        self._depth = depth

    async def run(self, outer: Attempt) -> Any:
        owner = self._handlers.levels[self._depth - 1] if self._depth else None
        terms = owner.handlers if owner else _DEFAULT
        key = self._handlers.progress_keys(self._task.key)[self._depth]
        result = await guard(self, terms, self._context, key, outer)
        if isinstance(result, Handled):
            return Verdict(result.how, result.fault, owner.id if owner else self.id)
        return result

    async def attempt(self, attempt: Attempt) -> Any:
        if self._depth < len(self._handlers.levels):
            inner = _Level(self._handlers, self._task, self._context, self._depth + 1)
            return await inner.run(attempt)
        if ruled_out := effects.ruled_out(StepKey.AWAY + self._task.key, self._context):
            attempt = replace(attempt, ruled_out=ruled_out)
        return await self._task.attempt(attempt)

    async def alternative(self, target: str, attempt: Attempt) -> Any:
        return await self._task.alternative(target, attempt)

    async def perform(self, term: Effect, fault: Fault) -> None:
        """Perform a handler's effect. It notifies or calls once for a batch, however many tasks fail."""
        context = self._context
        if isinstance(term, Migrate):
            effects.migrate(fault, StepKey.AWAY + self._task.key, context)
            return
        key = f"{StepKey.ACTING}{self.id} {term.order}"
        # This entry names the task that is performing the effect, and is empty once that is done.
        claim = PipelineKey.ACTED_BY + key
        if context.tree.get(claim, str) not in (None, self._task.key):
            return
        context.tree.set(claim, self._task.key)
        if isinstance(term, CallTerm):
            await subworkflows.call(term, key, context, execute, effects.lookup(fault, context))
        else:
            assert isinstance(term, Notify), "checking a document finds the others"
            effects.notify(term, self.id, fault, context)
        context.tree.set(claim, "")

    def prepare_retry(self, action: RetryAction) -> None:
        """Do nothing, as an attempt on rows leaves nothing to clean up."""

    def circumstances(self) -> Circumstances:
        return self._task.circumstances()
