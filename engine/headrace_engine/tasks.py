"""Tasks with owners, and halting: calls under way finish, waits end at once, nothing new starts."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from msgspec.structs import replace

from headrace_broker.faults import FailedError, Fault
from headrace_broker.queueing import resolve

T = TypeVar("T")
_FAULTS_MAX = 100


class HaltedError(Exception):
    """Unwinds work whose scope has halted. Its position stays as it is."""


class Scope:
    """The work that halts together."""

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
        if self.halted:
            raise HaltedError

    async def wait(self, future: asyncio.Future[T]) -> T:
        """Wait for a future that nothing else waits for."""
        self.check()
        self._waits.add(future)
        try:
            return await future
        finally:
            self._waits.discard(future)
            del future  # Its exception holds this frame, and the cycle would hold a whole run.

    async def sleep(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        timer = loop.call_later(seconds, resolve, alarm := loop.create_future())
        try:
            await self.wait(alarm)
        finally:
            timer.cancel()


class Condition:
    """Wakes those who wait for something to change."""

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: set[asyncio.Future[None]] = set()

    def notify_all(self) -> None:
        for waiter in self._waiters:
            resolve(waiter)

    async def wait_for(self, ready: Callable[[], object], scope: Scope) -> None:
        while not ready():
            self._waiters.add(waiter := asyncio.get_running_loop().create_future())
            try:
                await scope.wait(waiter)
            finally:
                self._waiters.discard(waiter)


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """A task group that raises its first exception bare."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except BaseExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__


class TaskGroup:
    """Jobs that run at once. The first failure halts the others, and is raised once all have ended."""

    def __init__(self, outer: Scope, on_failure: Callable[[Fault], None] | None = None) -> None:
        self.scope = Scope()
        self._outer, self._on_failure = outer, on_failure
        self._tasks: set[asyncio.Task[None]] = set()
        self._ended: FailedError | HaltedError | None = None

    async def run(self, first: Callable[[], Awaitable[object]]) -> None:
        """Run a job, and all that it and they spawn."""
        self._outer.check()
        self._outer._inner.add(self.scope)
        try:
            async with task_group() as self._group:
                await self._work(first, ())
        finally:
            self._outer._inner.discard(self.scope)
        if self._ended:
            raise self._ended

    def spawn(self, job: Callable[..., Awaitable[object]], *args: object) -> None:
        task = self._group.create_task(self._work(job, args))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def cancel_others(self) -> None:
        for task in self._tasks - {asyncio.current_task()}:
            task.cancel()

    async def _work(self, job: Callable[..., Awaitable[object]], args: tuple[object, ...]) -> None:
        try:
            self.scope.check()
            await job(*args)
        except HaltedError as error:
            self._ended = self._ended or error
        except FailedError as error:
            if isinstance(self._ended, FailedError):
                first, others = (
                    self._ended.fault,
                    (replace(error.fault, also=()), *error.fault.also),
                )
                error = FailedError(replace(first, also=(*first.also, *others)[:_FAULTS_MAX]))
            self._ended = error
            self.scope.halt()
            if self._on_failure:
                self._on_failure(error.fault)
