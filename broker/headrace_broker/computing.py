"""Marks that say which work is computing at this instant, and that outlast the process.

A mark is one integer in a buffer that the caller has mapped from a file. Setting it needs no system
call, and the kernel keeps it however the process dies. Work is marked only while its code runs, on
the event loop or on a thread, and never while it awaits something.

`headrace_engine/workflow/quarantine.py` decides what the marks mean. They are on this floor because
the transport to in-process functions sets them too.
"""

import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextvars import ContextVar
from typing import Any, NamedTuple

MARKS_BYTES = 4096
_LOOP = 0
_IS_IDLE = 1
_FIRST_THREAD = 2


class Snapshot(NamedTuple):
    """What the marks say at one instant."""

    keys: frozenset[int]
    """The keys of the work whose code is running."""
    is_idle: bool
    """Whether all of that was last seen blocked on its threads, as in reading from a socket."""


class Marks:
    """A slot for the event loop and one for each busy thread. A slot holds a key, or 0."""

    def __init__(self, buffer: memoryview) -> None:
        self._slots = buffer.cast("Q")
        self._free = list(range(_FIRST_THREAD, len(self._slots)))

    def snapshot(self) -> Snapshot:
        slots = self._slots
        keys = frozenset([slots[_LOOP], *slots[_FIRST_THREAD:]]) - {0}
        return Snapshot(keys, bool(slots[_IS_IDLE]) and not slots[_LOOP])

    def note_idle(self, is_idle: bool) -> None:
        """Say whether the marked threads are blocked. That holds until another is marked."""
        self._slots[_IS_IDLE] = is_idle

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
            self._slots[_IS_IDLE] = False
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


def marked_task[T](job: Awaitable[T]) -> Awaitable[T]:
    """Return the body of a task, which counts as part of the work that has started it, if any."""
    work = _CURRENT.get()
    if work is None:
        return job
    marks, key = work
    return marks.run(key, _awaiting(job))


async def _awaiting[T](job: Awaitable[T]) -> T:
    return await job
