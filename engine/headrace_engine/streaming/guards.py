"""The handlers around one stage: its own, those of its groups, and outermost the stage default.

A group's handler acts on the stage that failed. The results of the stages before that one are
recorded, so running them again could change nothing.
"""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from headrace_broker.faults import FailedError, Fault, Outcome
from headrace_dscl.elements.handlers import CallTerm, Effect, Migrate, Notify
from headrace_dscl.elements.stages import Stage
from headrace_engine.rows.tables import Table
from headrace_engine.storage.keys import PipelineKey, StepKey
from headrace_engine.streaming.transaction import BatchTransaction
from headrace_engine.workflow import effects, subworkflows
from headrace_engine.workflow.attempts import Settled, guard
from headrace_engine.workflow.context import FIRST, Attempt, Context
from headrace_engine.workflow.handlers import Again, Circumstances, StageDefault

BROKEN_AFTER = 100
_DEFAULT = (StageDefault(),)


class Verdict(Struct, frozen=True):
    """What is to become of rows that fail, and whose handler says so."""

    how: str
    fault: Fault
    by: str
    outcome: Outcome = ""
    """If it is set, the service may have applied the rows, so they stay together."""
    key: str = ""
    """The idempotency key under which it may have."""


class Task(Struct):
    """Some rows, as the handlers see them."""

    key: str
    attempt: Callable[[Attempt], Awaitable[Any]]
    alternative: Callable[[str, Attempt], Awaitable[Any]]
    circumstances: Callable[[], Circumstances] = Circumstances


class Guards:
    def __init__(
        self,
        stage: Stage,
        groups: Sequence[Stage],
        reshaped: frozenset[str],
        streak: int,
        execute: subworkflows.Execute,
    ) -> None:
        """`groups` are outermost first. In those of `reshaped`, an earlier stage has made new rows."""
        self.stage, self._reshaped, self.streak = stage, reshaped, streak
        self.execute = execute
        self.levels = [level for level in (*groups, stage) if level.handlers]
        self.timeout = next(
            (level.timeout for level in reversed((*groups, stage)) if level.timeout), None
        )

    async def run(self, task: Task, context: Context) -> Any:
        """The task's result, or a `Verdict`."""
        return await _Level(self, task, context, -1).guarded(FIRST)

    def keys(self, task: str) -> list[str]:
        """Where each level keeps its progress with a task: the default's, then those of `levels`."""
        return [task, *(f"{task} {level.id}" for level in self.levels)]

    def succeeded(self) -> None:
        self.streak = 0

    def failed(self, verdict: Verdict, rows: int = 1) -> None:
        """Count rows that have failed, and raise if it is the stage that is broken."""
        self.streak = self.streak + rows if verdict.how == "dead-letter-or-break" else 0
        if self.streak >= BROKEN_AFTER:
            fault = verdict.fault.later or verdict.fault
            message = f"{BROKEN_AFTER} rows in a row failed, the last with: {fault.message}"
            hint = "mend the stage or its service and resume, or give the stage a <deadLetter/> handler"
            raise FailedError(
                replace(
                    fault,
                    message=message,
                    waiver="",
                    hint=f"{fault.hint}; {hint}" if fault.hint else hint,
                )
            )

    def count_streaks(self, failing: Iterable[int], count: int, verdict: Verdict) -> None:
        """The rows at those places have failed, and the others have not."""
        last = -1
        for place in failing:
            if place != last + 1:
                self.succeeded()
            self.failed(verdict)
            last = place
        if last + 1 < count:
            self.succeeded()

    def skip(self, rows: Table, verdict: Verdict, work: BatchTransaction) -> Table:
        """Rows to pass on unchanged: those given, or none where they leave a whole group."""
        work.counts[self.stage.id].passed += rows.num_rows
        if verdict.by == self.stage.id:
            return rows
        work.skipped[verdict.by].append((rows, verdict.by not in self._reshaped))
        return rows.slice(0, 0)


class _Level:
    """One level of handlers. Its attempts run with the levels inside it on."""

    def __init__(self, guards: Guards, task: Task, context: Context, depth: int) -> None:
        self.id, self._guards, self._task, self._context, self._depth = (
            guards.stage.id,
            guards,
            task,
            context,
            depth,
        )

    async def guarded(self, outer: Attempt) -> Any:
        owner = self._guards.levels[self._depth] if self._depth >= 0 else None
        key = self._guards.keys(self._task.key)[self._depth + 1]
        result = await guard(self, owner.handlers if owner else _DEFAULT, self._context, key, outer)
        return (
            Verdict(result.how, result.fault, owner.id if owner else self.id)
            if isinstance(result, Settled)
            else result
        )

    async def attempt(self, attempt: Attempt) -> Any:
        if self._depth + 1 < len(self._guards.levels):
            return await _Level(self._guards, self._task, self._context, self._depth + 1).guarded(
                attempt
            )
        away = effects.ruled_out(StepKey.AWAY + self._task.key, self._context)
        return await self._task.attempt(replace(attempt, ruled_out=away) if away else attempt)

    async def alternative(self, target: str, attempt: Attempt) -> Any:
        return await self._task.alternative(target, attempt)

    async def perform(self, term: Effect, fault: Fault) -> None:
        """It notifies or calls once for a batch, however often its rows are halved and held."""
        context, key = self._context, f"{StepKey.ACTING}{self.id} {term.order}"
        if isinstance(term, Migrate):
            effects.migrate(fault, StepKey.AWAY + self._task.key, context)
        elif context.tree.get(PipelineKey.ACTED_BY + key, str) in (None, self._task.key):
            context.tree.set(PipelineKey.ACTED_BY + key, self._task.key)
            if isinstance(term, CallTerm):
                lookup = effects.lookup(fault, context)
                await subworkflows.call(term, key, context, self._guards.execute, lookup)
            else:
                assert isinstance(term, Notify), "checking a document finds the others"
                effects.notify(term, self.id, fault, context)
            context.tree.set(PipelineKey.ACTED_BY + key, "")

    def prepare_retry(self, action: Again) -> None:
        """An attempt on rows leaves nothing behind."""

    def circumstances(self) -> Circumstances:
        return self._task.circumstances()
