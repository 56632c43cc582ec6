"""Structured concurrency with halting, which is gentler than asyncio's cancellation.

Cancelling a task would cut off a call to a service, and leave its outcome unknown. Halting a
`Scope` does not: calls under way finish and store their results, waits end at once with a
`HaltedError`, and nothing new starts. Code cooperates by waiting through its scope, and by calling
`Scope.check` before it starts new work. Stopping, parking and the failure of a sibling all halt.

Everything here that starts or wakes tasks does so through the pacer (`headrace_broker/pacing.py`).
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from msgspec.structs import replace

from headrace_broker.computing import marked_task
from headrace_broker.faults import FailedError, Fault
from headrace_broker.pacing import Flow, Steps, snapshot
from headrace_broker.queueing import resolve

_FAULTS_MAX = 100


class HaltedError(Exception):
    """Unwinds work whose scope has halted. Its position stays as it is."""


class Scope:
    """A group of work that halts together. Halting a scope also halts the scopes inside it."""

    __slots__ = ("_inner", "_waits", "flow", "halted")

    def __init__(self, flow: Flow | None = None) -> None:
        self.flow = flow or Flow()
        """Paces the starting and waking of the scope's tasks."""
        self.halted = False
        self._waits: dict[asyncio.Future[Any], None] = {}
        self._inner: dict[Scope, None] = {}

    def halt(self) -> None:
        """Let nothing new start from now on, and end the waits at the pacer's pace."""
        waits: list[asyncio.Future[Any]] = []
        self._mark_halted(waits)
        if waits:
            self.flow.run(map(_interrupt, snapshot(waits)))

    def _mark_halted(self, waits: list[asyncio.Future[Any]]) -> None:
        """Mark this scope and those inside it, and add their waits to the list."""
        if self.halted:
            return
        self.halted = True
        waits += self._waits
        for scope in self._inner:
            scope._mark_halted(waits)

    def check(self) -> None:
        """Raise `HaltedError` if this scope has halted."""
        if self.halted:
            raise HaltedError

    async def wait[T](self, future: asyncio.Future[T]) -> T:
        """Wait for a future, unless the scope halts first. Nothing else may wait for that future."""
        self.check()
        self._waits[future] = None
        try:
            return await future
        except HaltedError as error:
            # The callers' frames hold the future, and so its exception. With a traceback that would
            # be a cycle, which keeps every halted task in memory.
            error.__traceback__ = None
            raise HaltedError from None
        finally:
            del self._waits[future]

    async def sleep(self, seconds: float) -> None:
        """Sleep, unless the scope halts first."""
        loop = asyncio.get_running_loop()
        alarm = loop.create_future()
        timer = loop.call_later(seconds, self.flow.wake, (alarm,))
        try:
            await self.wait(alarm)
        finally:
            timer.cancel()


def _interrupt(wait: asyncio.Future[Any]) -> None:
    if not wait.done():
        wait.set_exception(HaltedError())


class Condition:
    """A condition variable without a lock, whose waits end when their scope halts."""

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: dict[Flow, dict[asyncio.Future[None], None]] = {}
        """Those who have begun to wait since the last `notify_all`."""

    def notify_all(self) -> None:
        if self._waiters:
            notified = self._waiters
            self._waiters = {}
            for flow, waiters in notified.items():
                flow.wake(waiters)

    async def wait_for(self, ready: Callable[[], object], scope: Scope) -> None:
        """Return once `ready` is true. It is tested now, and after each `notify_all`."""
        while not ready():
            waiter = asyncio.get_running_loop().create_future()
            waiters = self._waiters.setdefault(scope.flow, {})
            waiters[waiter] = None
            try:
                await scope.wait(waiter)
            finally:
                del waiters[waiter]
                if not waiters and self._waiters.get(scope.flow) is waiters:
                    del self._waiters[scope.flow]


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """An `asyncio.TaskGroup` that raises its first exception itself, not in an exception group."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except BaseExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__


class TaskGroup:
    """Concurrent jobs in a scope of their own.

    The first `FailedError` halts the other jobs, and is raised once all have ended. Later faults
    are attached to it, in `Fault.also`. `on_failure` is told of each failure at once.

    Any other exception, or cancelling `run`, cancels the jobs. Unlike `asyncio.TaskGroup`, this does
    so at the pacer's pace. The scope is halted meanwhile, so a job that is left starts nothing new.
    """

    def __init__(self, outer: Scope, on_failure: Callable[[Fault], None] | None = None) -> None:
        self.scope = Scope(outer.flow)
        self._outer = outer
        self._on_failure = on_failure
        self._tasks: dict[asyncio.Task[None], None] = {}
        self._all_ended: asyncio.Future[None] | None = None
        self._error: FailedError | HaltedError | None = None
        self._abort_cause: BaseException | None = None

    async def run(self, first: Callable[[], Awaitable[object]]) -> None:
        """Run the first job, and wait for it and for all jobs that are spawned meanwhile."""
        self._outer.check()
        self._outer._inner[self.scope] = None
        try:
            await self._run_all(first)
            if self._abort_cause:
                raise self._abort_cause
            if self._error:
                raise self._error
        finally:
            del self._outer._inner[self.scope]
            self._abort_cause = self._error = None  # Their tracebacks would make a cycle.

    async def _run_all(self, first: Callable[[], Awaitable[object]]) -> None:
        try:
            await self._work(first, ())
        except (Exception, asyncio.CancelledError) as error:
            self._abort(error)
        while self._tasks:
            self._all_ended = asyncio.get_running_loop().create_future()
            try:
                await self._all_ended
            except asyncio.CancelledError as error:
                self._abort(error)

    def spawn(self, job: Callable[..., Awaitable[object]], *args: object) -> None:
        task = asyncio.create_task(self._work(job, args))
        self._tasks[task] = None
        task.add_done_callback(self._on_task_done)

    async def spawn_many(
        self, count: int, job: Callable[..., Awaitable[object]], *args: object
    ) -> None:
        """Spawn a job many times, at the pacer's pace."""

        def steps() -> Steps:
            for _ in range(count):
                self.scope.check()
                self.spawn(job, *args)
                yield None

        await self.scope.flow.complete(steps())

    def cancel_others(self) -> None:
        """Cancel all spawned jobs except the calling one, at once. This cuts off their calls."""
        for task in self._tasks:
            if task is not asyncio.current_task():
                task.cancel()

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        del self._tasks[task]
        if not task.cancelled() and (error := task.exception()):
            self._abort(error)
        if self._all_ended and not self._tasks:
            resolve(self._all_ended)

    def _abort(self, cause: BaseException) -> None:
        """Cancel the jobs, and keep the exception to raise. An error outranks a cancellation."""
        is_cancellation = isinstance(cause, asyncio.CancelledError)
        if self._abort_cause is None:
            self._abort_cause = cause
            self.scope.flow.run(task.cancel() for task in snapshot(self._tasks))
            if is_cancellation:
                self.scope._mark_halted([])  # The cancellations end the waits.
            else:
                self.scope.halt()  # The first job is no task of this group, and may be waiting.
        elif isinstance(self._abort_cause, asyncio.CancelledError) and not is_cancellation:
            self._abort_cause = cause

    async def _work(self, job: Callable[..., Awaitable[object]], args: tuple[object, ...]) -> None:
        try:
            self.scope.check()
            await marked_task(job(*args))
        except HaltedError as error:
            self._error = self._error or error
        except FailedError as error:
            if isinstance(self._error, FailedError):
                first = self._error.fault
                others = (replace(error.fault, also=()), *error.fault.also)
                error = FailedError(replace(first, also=(*first.also, *others)[:_FAULTS_MAX]))
            self._error = error
            self.scope.halt()
            if self._on_failure and not self._abort_cause:
                self._on_failure(error.fault)
