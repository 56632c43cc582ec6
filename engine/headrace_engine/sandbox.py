"""The sandbox: worker processes that compute the expressions which may run away.

A job is a pure function and its arguments, which are pickled. It gets a first try
(`process_pool.py`). Only a job that cannot be divided then gets the full time and memory.

Time is processor time, so that the outcome does not depend on how busy the machine is. The kernel
kills a worker whose time is up. A job is awaited on the event loop, and holds no worker thread.
"""

import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

from headrace_engine.process_pool import ProcessPool, unless_halted
from headrace_engine.processes import KILLS_FORGIVEN, DiedError, WorkerKind
from headrace_engine.tasks import Scope

TIME_MAX_S = 10.0
"""The processor time that one row, or one expression of control flow, may take."""
SHORT_TIME_S = 1.0
MEMORY_BYTES_MAX = 2**30
"""The limit on memory, unless the budget sets a lower one."""
_WORKER = WorkerKind("headrace_engine.rows.sandbox_worker")


class OverrunError(Exception):
    """A job has passed the limit on time or on memory. The message names that limit."""


class _KilledError(OverrunError):
    """Something outside has killed a worker, as the kernel does when others have filled the memory."""


class Done[T](NamedTuple):
    """What a job has returned, and which part of its time it has used."""

    value: T
    time_share: float


class Sandbox:
    """Runs jobs on the workers of a pool."""

    def __init__(self, pool: ProcessPool) -> None:
        self._pool = pool

    async def run_briefly[T](self, job: Callable[[], T], scope: Scope) -> Done[T]:
        """Give a job a first try. Once that has begun, it ends even if the scope halts."""
        return await self._run(job, scope, is_long=False)

    async def run[T](self, job: Callable[[], T], scope: Scope) -> Done[T]:
        """Give a job a first try, and if need be run it again with the full time and memory."""
        with suppress(OverrunError):
            return await self.run_briefly(job, scope)
        for _ in range(KILLS_FORGIVEN):
            with suppress(_KilledError):
                return await unless_halted(scope, self._run(job, scope, is_long=True))
        return await unless_halted(scope, self._run(job, scope, is_long=True))

    async def _run[T](self, job: Callable[[], T], scope: Scope, is_long: bool) -> Done[T]:
        time_s = TIME_MAX_S if is_long else SHORT_TIME_S

        def talk(pipe: Connection) -> Done[T] | Exception:
            pipe.send((time_s, lease.allowance_bytes))
            pipe.send(job)
            reply: Done[T] | Exception = pipe.recv()
            return reply

        async with self._pool.lease(_WORKER, MEMORY_BYTES_MAX, is_long, scope=scope) as lease:
            lease.is_reusable = True
            scope.check()
            lease.is_reusable = False
            try:
                reply = await lease.worker.exchange(talk)
            except DiedError as death:
                raise _overrun(death, time_s, lease.allowance_bytes) from None
            lease.is_reusable = True
        if isinstance(reply, Exception):
            raise reply
        return reply


def _overrun(death: DiedError, time_s: float, allowance_bytes: int) -> OverrunError:
    if death.status == -signal.SIGPROF:
        return OverrunError(f"it takes over {time_s:g} s, the limit on time")
    if death.status == -signal.SIGKILL:
        return _KilledError(
            "its process was killed, perhaps because --memory is more than there is"
        )
    message = f"it needs over {allowance_bytes >> 20:,} MiB, the limit on memory"
    if allowance_bytes < MEMORY_BYTES_MAX:
        message += ", which is a share of --memory"
    return OverrunError(message)
