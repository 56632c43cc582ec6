"""The threads on which a service's plain functions run.

Each call has a thread of its own, so one that blocks takes none from other calls. A call that times
out or is cancelled is *abandoned*: nobody waits for it any more, and its thread runs on. In the server,
a thread that spins would slow all else for ever, as it competes for the GIL. So there an abandoned
function gets a few seconds to end, and then `Interrupted` is raised in it. That takes effect at its
next line of Python: a call into C, such as a read from a socket, must return first.
"""

import asyncio
import math
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from headrace_broker.computing import marked
from headrace_broker.kit.service import Unavailable

RUNNING_MAX = 2048
"""The limit on one operation's running threads, including those that were abandoned."""
ABANDONED_MAX_S = 5.0


class Interrupted(BaseException):
    """Ends a function whose call was abandoned. `except Exception` does not catch it."""


class _Call:
    """One call of a function, which another thread may interrupt once."""

    def __init__(self, job: Callable[[], Any], running: set[_Call]) -> None:
        self._job = job
        self._running = running
        self._lock = threading.Lock()
        """Keeps an interruption from reaching whatever the thread does next."""
        self._thread: int | None = None
        self._was_interrupted = False

    def run(self) -> Any:
        self._running.add(self)
        try:
            return self._run_interruptibly()
        except Interrupted:
            return None
        finally:
            self._running.remove(self)

    def _run_interruptibly(self) -> Any:
        try:
            self._thread = threading.get_ident()
            return self._job()
        finally:
            with self._lock:
                self._thread = None
                if self._was_interrupted:
                    _set_pending_exception(threading.get_ident(), None)

    def interrupt(self) -> None:
        with self._lock:
            if self._thread is not None:
                self._was_interrupted = True
                _set_pending_exception(self._thread, Interrupted)


def _set_pending_exception(thread: int, kind: type[BaseException] | None) -> None:
    """Have a thread raise an exception as soon as it runs Python. None withdraws it."""
    import ctypes

    argument = ctypes.py_object(kind) if kind else None
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), argument)


class FunctionThreads:
    """Runs the plain functions of one service. The broker keeps to its capacity."""

    def __init__(self, interrupts_abandoned: bool) -> None:
        self._interrupts_abandoned = interrupts_abandoned
        self._running: defaultdict[str, set[_Call]] = defaultdict(set)
        """By operation, so that one that hangs leaves the others working."""
        self._limiter: Any = None

    async def run(self, operation: str, job: Callable[[], Any]) -> Any:
        # anyio's threads are daemons: a function that never returns cannot hold up the exit.
        from anyio import CapacityLimiter, to_thread

        running = self._running[operation]
        if len(running) >= RUNNING_MAX:
            raise Unavailable(f"{RUNNING_MAX:,} of its calls are still running, long timed out")
        if self._limiter is None:
            self._limiter = CapacityLimiter(math.inf)
        call = _Call(job, running)
        try:
            return await to_thread.run_sync(
                marked(call.run), abandon_on_cancel=True, limiter=self._limiter
            )
        except asyncio.CancelledError:
            if self._interrupts_abandoned:
                asyncio.get_running_loop().call_later(ABANDONED_MAX_S, call.interrupt)
            raise
