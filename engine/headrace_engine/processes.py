"""Worker processes, for computation that must be killed if it takes too much time or memory.

DuckDB's own limit on memory and its interrupt do not reach a function that is at work on one value,
so only a process boundary can stop it. The server holds a `WorkerProcess`, and the worker's main
module calls `confine`. The sandbox of expressions and the warehouse's queries are built on these.
"""

import asyncio
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

from headrace_broker.memory import usage

_POLL_S = 0.02
_MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024
_FRUGAL_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
}
"""A library's idle threads and an allocator's reserves count toward a worker's limit on memory."""


class DiedError(Exception):
    """A worker has ended before it replied."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status
        """Its exit status, or the negated number of the signal that has killed it."""


class WorkerProcess:
    """The server's handle on one worker. A thread of its own does the blocking I/O on the pipe."""

    def __init__(self, module: str, *arguments: str | bytes) -> None:
        """Run a module, whose arguments are the pipe's file descriptor and then `arguments`."""
        self._thread = ThreadPoolExecutor(1, "pipe")
        self._pipe, child_end = Pipe()
        with child_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(child_end.fileno()), *arguments],
                stdin=subprocess.PIPE,  # Nothing is written. It closes when the server ends.
                stdout=subprocess.DEVNULL,
                env=os.environ | _FRUGAL_ENVIRONMENT,
                pass_fds=[child_end.fileno()],
                start_new_session=True,  # Ctrl-C is for its parent to act on.
            )
        usage.worker_pids.add(self._process.pid)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    async def exchange[T](self, talk: Callable[[Connection], T]) -> T:
        """Call a function that sends and receives on the pipe. Raises `DiedError` if that breaks."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._exchange, talk)

    def _exchange[T](self, talk: Callable[[Connection], T]) -> T:
        try:
            return talk(self._pipe)
        except EOFError, OSError:
            raise DiedError(self._process.wait()) from None

    def kill(self) -> None:
        usage.worker_pids.discard(self._process.pid)
        self._process.kill()
        self._thread.submit(self._process.communicate)
        self._thread.submit(self._pipe.close)
        self._thread.shutdown(wait=False)


def confine(memory_bytes_max: int) -> None:
    """In a worker: cap its memory, and make it end when the server does."""
    # A service manager signals all processes at once, and the server is the one to end its workers.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):
        # If the machine or the container runs out of memory, Linux kills this before the server.
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes_max, memory_bytes_max))
    except ValueError:
        # macOS refuses the limit, and so does any system on which the hard limit is lower.
        threading.Thread(target=_exit_beyond, args=[memory_bytes_max], daemon=True).start()


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def _exit_beyond(bytes_max: int) -> None:
    while resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_UNIT_BYTES <= bytes_max:
        time.sleep(_POLL_S)
    os._exit(1)
