"""Keeps each background task going, whatever becomes of the others."""

from functools import partial
from typing import NamedTuple

from headrace_broker.restarting import restarting
from headrace_engine.crashes.guard import CrashGuard, IsolatedError, Job
from headrace_engine.crashes.work import NamedWork, Work
from headrace_engine.incidents import Incidents
from headrace_engine.listeners import Listeners

TASK_FAILED = "headrace.task-failed"


class TaskFailure(NamedTuple):
    """An exception of a background task, and the delay before that task starts again."""

    task: str
    error: Exception
    retry_in_s: float


class Background:
    """Supervises background tasks. Each must be safe to start again.

    A failed commit never comes this way. The journal's own task raises it, which cancels the others.
    """

    def __init__(self, incidents: Incidents, guard: CrashGuard) -> None:
        self._incidents = incidents
        self._guard = guard
        self.failures: Listeners[TaskFailure] = Listeners()

    async def supervise(self, name: str, task: Job[object]) -> None:
        """Run a task until it returns, under the crash guard. Whenever it raises, report that."""
        work = NamedWork({"task": name}, f"the background task {name}")
        await self.restart(name, partial(self._guarded, work, task))

    async def restart(self, name: str, task: Job[object]) -> None:
        """Like `supervise`, for a task that the guard must never hold back, or that it sees anyway."""
        await restarting(task, partial(self._report, name))

    async def _guarded(self, work: Work, task: Job[object]) -> None:
        while True:
            try:
                await self._guard.watch(work, task)
                return
            except IsolatedError:
                if not self._guard.is_isolated(work):
                    raise  # It is about work inside the task.
            await self._guard.until_released(work)

    def _report(self, name: str, error: Exception, delay_s: float) -> None:
        self.failures.notify(TaskFailure(name, error, delay_s))
        cause = f"{type(error).__name__}: {error}"
        message = f"The background task {name} has failed, and is tried again: {cause}"
        self._incidents.report(TASK_FAILED, {"task": name}, message, {})
