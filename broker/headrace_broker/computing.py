"""Marks that say which work is computing at this instant, and that outlast the process.

A mark is one integer in a buffer that the caller has mapped from a file. Setting it needs no system
call, and the kernel keeps it however the process dies. Work is marked only while its code runs, on
the event loop or on a thread, and never while it awaits something.

`headrace_engine/crashes/` decides what the marks mean. They are on this floor because the
transport to in-process functions sets them too.
"""

import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

MARKS_BYTES = 4096
_LOOP = 0
_FIRST_THREAD = 1


class Marks:
    """A slot for the event loop and one for each busy thread. A slot holds a key, or 0."""

    def __init__(self, buffer: memoryview) -> None:
        self._slots = buffer.cast("Q")
        self._free = list(range(_FIRST_THREAD, len(self._slots)))

    def computing(self) -> frozenset[int]:
        """Return the keys of the work whose code is running."""
        return frozenset(self._slots) - {0}

    @types.coroutine
    def run[T](self, key: int, job: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
        """Do what `await job` does, with the mark set whenever the job's code runs.

        The tasks and threads that the job starts can inherit the key.
        """
        slots = self._slots
        outer_work = _CURRENT.get()
        _CURRENT.set((self, key))
        resume: Callable[[Any], Any] = job.send
        value: Any = None
        while True:
            outer_key = slots[_LOOP]
            slots[_LOOP] = key
            try:
                value = resume(value)
            except StopIteration as end:
                _CURRENT.set(outer_work)
                return end.value  # type: ignore[no-any-return]
            except BaseException:
                _CURRENT.set(outer_work)
                del value  # It may be this exception, whose traceback holds this frame.
                raise
            finally:
                slots[_LOOP] = outer_key
            try:
                value = yield value
                resume = job.send
            except GeneratorExit:  # The garbage collector closes a coroutine in any context.
                job.close()
                raise
            except BaseException as error:
                value = error
                resume = job.throw

    def on_thread[**P, T](self, key: int, job: Callable[P, T]) -> Callable[P, T]:
        """Return a function that calls `job`, and is marked meanwhile."""

        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            try:
                slot = self._free.pop()
            except IndexError:  # Hundreds of threads are busy, and this one goes unmarked.
                slot = None
            if slot is None:
                return job(*args, **kwargs)
            self._slots[slot] = key
            try:
                return job(*args, **kwargs)
            finally:
                self._slots[slot] = 0
                self._free.append(slot)

        return call


_CURRENT: ContextVar[tuple[Marks, int] | None] = ContextVar("work", default=None)


def marked[**P, T](job: Callable[P, T]) -> Callable[P, T]:
    """Return a job for another thread, which counts as part of the caller's work, if it has any."""
    work = _CURRENT.get()
    if work is None:
        return job
    marks, key = work
    return marks.on_thread(key, job)


class MarkingExecutor(ThreadPoolExecutor):
    """Threads on which each job counts as part of the work that has submitted it."""

    def submit[**P, T](self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        return super().submit(marked(fn), *args, **kwargs)


def marked_task[T](job: Awaitable[T]) -> Awaitable[T]:
    """Return the body of a task, which counts as part of the work that has started it, if any."""
    work = _CURRENT.get()
    if work is None:
        return job
    marks, key = work
    return marks.run(key, _awaiting(job))


async def as_marked_task[T](job: Awaitable[T]) -> T:
    """Like `marked_task`, for `create_task`, which takes only a coroutine."""
    return await marked_task(job)


async def _awaiting[T](job: Awaitable[T]) -> T:
    return await job
