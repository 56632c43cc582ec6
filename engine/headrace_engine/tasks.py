"""Structured concurrency with halting, which is gentler than asyncio's cancellation.

Cancelling a task would cut off a call to a service, and leave its outcome unknown. Halting a
`Scope` does not: calls under way finish and store their results, waits end at once with a
`HaltedError`, and nothing new starts. Code cooperates by waiting through its scope, and by calling
`Scope.check` before it starts new work. Stopping, parking and the failure of a sibling all halt.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from msgspec.structs import replace

from headrace_broker.faults import FailedError, Fault
from headrace_broker.queueing import resolve

_FAULTS_MAX = 100


class HaltedError(Exception):
    """Unwinds work whose scope has halted. Its position stays as it is."""


class Scope:
    """A group of work that halts together. Halting a scope also halts the scopes inside it."""

    __slots__ = ("_inner", "_waits", "halted")

    def __init__(self) -> None:
        self.halted = False
        self._waits: set[asyncio.Future[Any]] = set()
        self._inner: set[Scope] = set()

    def halt(self) -> None:
        self.halted = True
        for wait in self._waits:
            if not wait.done():
                wait.set_exception(HaltedError())
        for scope in self._inner:
            scope.halt()

    def check(self) -> None:
        """Raise `HaltedError` if this scope has halted."""
        if self.halted:
            raise HaltedError

    async def wait[T](self, future: asyncio.Future[T]) -> T:
        """Wait for a future, unless the scope halts first. Nothing else may wait for that future."""
        self.check()
        self._waits.add(future)
        try:
            return await future
        finally:
            self._waits.discard(future)
            del future  # Its exception holds this frame, and the cycle would hold a whole run.

    async def sleep(self, seconds: float) -> None:
        """Sleep, unless the scope halts first."""
        loop = asyncio.get_running_loop()
        alarm = loop.create_future()
        timer = loop.call_later(seconds, resolve, alarm)
        try:
            await self.wait(alarm)
        finally:
            timer.cancel()


class Condition:
    """A condition variable without a lock, whose waits end when their scope halts."""

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: set[asyncio.Future[None]] = set()

    def notify_all(self) -> None:
        for waiter in self._waiters:
            resolve(waiter)

    async def wait_for(self, ready: Callable[[], object], scope: Scope) -> None:
        """Return once `ready` is true. It is tested now, and after each `notify_all`."""
        while not ready():
            waiter = asyncio.get_running_loop().create_future()
            self._waiters.add(waiter)
            try:
                await scope.wait(waiter)
            finally:
                self._waiters.discard(waiter)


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
    """

    def __init__(self, outer: Scope, on_failure: Callable[[Fault], None] | None = None) -> None:
        self.scope = Scope()
        self._outer = outer
        self._on_failure = on_failure
        self._tasks: set[asyncio.Task[None]] = set()
        self._error: FailedError | HaltedError | None = None

    async def run(self, first: Callable[[], Awaitable[object]]) -> None:
        """Run the first job, and wait for it and for all jobs that are spawned meanwhile."""
        self._outer.check()
        self._outer._inner.add(self.scope)
        try:
            async with task_group() as self._group:
                await self._work(first, ())
        finally:
            self._outer._inner.discard(self.scope)
        if self._error:
            raise self._error

    def spawn(self, job: Callable[..., Awaitable[object]], *args: object) -> None:
        task = self._group.create_task(self._work(job, args))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def cancel_others(self) -> None:
        """Cancel all spawned jobs except the calling one. This cuts off their calls."""
        for task in self._tasks - {asyncio.current_task()}:
            task.cancel()

    async def _work(self, job: Callable[..., Awaitable[object]], args: tuple[object, ...]) -> None:
        try:
            self.scope.check()
            await job(*args)
        except HaltedError as error:
            self._error = self._error or error
        except FailedError as error:
            if isinstance(self._error, FailedError):
                first = self._error.fault
                others = (replace(error.fault, also=()), *error.fault.also)
                error = FailedError(replace(first, also=(*first.also, *others)[:_FAULTS_MAX]))
            self._error = error
            self.scope.halt()
            if self._on_failure:
                self._on_failure(error.fault)
