"""The sandbox: worker processes that compute the expressions which may run away.

A job is a pure function and its arguments, which are pickled. It gets a short time first, which is
enough for nearly all. Only a job that cannot be divided gets the full time, and only half of the
workers take such jobs. So those that run away cannot keep the others waiting for long.

Time is processor time, so that the outcome does not depend on how busy the machine is. The kernel
kills a worker whose time is up. A job is awaited on the event loop, and holds no worker thread.
"""

import asyncio
import signal
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

from headrace_broker.faults import failed
from headrace_broker.queueing import resolve
from headrace_engine.processes import DiedError, WorkerProcess
from headrace_engine.tasks import Scope

TIME_MAX_S = 10.0
"""The processor time that one row, or one expression of control flow, may take."""
SHORT_TIME_S = 1.0
MEMORY_BYTES_MAX = 2**30
_WORKERS_MAX = 4

_idle: deque[WorkerProcess] = deque()
"""Workers keep no state and are slow to start, so all engines of a process share the idle ones."""


class OverrunError(Exception):
    """A job has passed the limit on time or on memory. The message names that limit."""


class Done[T](NamedTuple):
    """What a job has returned, and which part of its time it has used."""

    value: T
    time_share: float


class Sandbox:
    """Runs jobs on idle or new workers, a limited number at a time."""

    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(_WORKERS_MAX)
        self._long_slots = asyncio.Semaphore(_WORKERS_MAX // 2)

    async def run_briefly[T](self, job: Callable[[], T], scope: Scope) -> Done[T]:
        """Run a job with the short time. Once it has begun, it ends even if the scope halts."""
        async with self._slots:
            scope.check()
            return await _run(job, SHORT_TIME_S)

    async def run[T](self, job: Callable[[], T], scope: Scope) -> Done[T]:
        """Run a job with the short time, and if need be again with the full time."""
        with suppress(OverrunError):
            return await self.run_briefly(job, scope)
        task = asyncio.create_task(self._run_long(job))
        ended = asyncio.get_running_loop().create_future()
        task.add_done_callback(lambda _: resolve(ended))
        try:
            await scope.wait(ended)
            return task.result()
        finally:
            task.cancel()

    async def _run_long[T](self, job: Callable[[], T]) -> Done[T]:
        async with self._long_slots, self._slots:
            return await _run(job, TIME_MAX_S)


async def _run[T](job: Callable[[], T], time_s: float) -> Done[T]:
    def talk(pipe: Connection) -> Done[T] | Exception:
        pipe.send((job, time_s))
        reply: Done[T] | Exception = pipe.recv()
        return reply

    worker = _take_idle() or await _start()
    try:
        reply = await worker.exchange(talk)
    except BaseException as error:
        worker.kill()
        if not isinstance(error, DiedError):
            raise
        if error.status == -signal.SIGPROF:
            raise OverrunError(f"it takes over {time_s:g} s, the limit on time") from None
        limit = f"{MEMORY_BYTES_MAX >> 20:,} MiB"
        raise OverrunError(f"it needs over {limit}, the limit on memory") from None
    _idle.append(worker)
    if isinstance(reply, Exception):
        raise reply
    return reply


def _take_idle() -> WorkerProcess | None:
    with suppress(IndexError):
        while not (worker := _idle.pop()).is_alive:
            worker.kill()
        return worker
    return None


async def _start() -> WorkerProcess:
    """Return a worker that is ready. A failure to start is no fault of a job."""
    worker = WorkerProcess("headrace_engine.rows.sandbox_worker", str(MEMORY_BYTES_MAX))
    try:
        await worker.exchange(Connection.recv_bytes)
    except BaseException as error:
        worker.kill()
        if not isinstance(error, DiedError):
            raise
        raise failed("error", "the sandbox of expressions cannot start", "see the log") from None
    return worker
