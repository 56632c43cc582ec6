"""Worker processes, for computation that must be killed if it takes too much time or memory.

DuckDB's own limit on memory and its interrupt do not reach a function that is at work on one value,
so only a process boundary can stop it. This is the server's side. The worker's side is
`confinement.py`, and `process_pool.py` decides when a job gets a worker.
"""

import asyncio
import os
import secrets
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from headrace_broker.memory import usage

_NICER_BY = 5
"""Workers yield the cores to the server, from their imports on."""
_IDLE_MAX = 8
KILLS_FORGIVEN = 2
"""How often a long job starts again after SIGKILL. No limit of its own sends that signal."""
_IN_USE_S = 2.0
"""A worker that had a job this recently is likely to get another."""
_FRUGAL_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "MALLOC_ARENA_MAX": "1",
    "DUCKDB_JE_MALLOC_CONF": "retain:false,narenas:1",
}
"""A library's idle threads and an allocator's reserves count toward a worker's limit on memory."""


class DiedError(Exception):
    """A worker has ended before it replied."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status
        """Its exit status, or the negated number of the signal that has killed it."""


@dataclass(frozen=True, eq=False)
class WorkerKind:
    """How to start a worker. Any worker of a kind can run any job of that kind."""

    module: str
    """Its arguments are the pipe's file descriptor, the worker's folder, and then `arguments`."""
    arguments: tuple[str | bytes, ...] = ()
    scratch: Path | None = None
    """Where each worker may make a folder of its own, which is deleted when the worker ends."""


class WorkerProcess:
    """The server's handle on one worker. A thread of its own does the blocking I/O on the pipe."""

    def __init__(self, kind: WorkerKind) -> None:
        self.kind = kind
        self.folder = kind.scratch and kind.scratch / f"worker-{secrets.token_hex(8)}"
        self._thread = ThreadPoolExecutor(1, "pipe")
        self._pipe, child_end = Pipe()
        with child_end:
            arguments = str(child_end.fileno()), str(self.folder or ""), *kind.arguments
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", kind.module, *arguments],
                stdin=subprocess.PIPE,  # Nothing is written. It closes when the server ends.
                stdout=subprocess.DEVNULL,
                env=os.environ | _FRUGAL_ENVIRONMENT,
                pass_fds=[child_end.fileno()],
                # Ctrl-C is for its parent to act on. It gets no session of its own, because Linux
                # shares the cores equally among sessions, whatever their niceness.
                process_group=0,
                umask=0o077,
            )
        with suppress(ProcessLookupError):
            niceness = os.getpriority(os.PRIO_PROCESS, 0) + _NICER_BY
            os.setpriority(os.PRIO_PROCESS, self._process.pid, niceness)
        usage.worker_pids.add(self._process.pid)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def memory_bytes(self) -> int:
        return usage.private_bytes(self._process.pid)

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
        self._thread.submit(self._clean_up)
        self._thread.shutdown(wait=False)

    def _clean_up(self) -> None:
        self._process.communicate()
        self._pipe.close()
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)


class _Idle(NamedTuple):
    """A worker between two jobs."""

    worker: WorkerProcess
    size_bytes: int
    since: float


class IdleWorkers:
    """Keeps workers for later jobs, as they are slow to start. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[_Idle] = []
        """The one that has been idle longest comes first."""
        usage.reclaimables.add(self)

    def add(self, worker: WorkerProcess, size_bytes: int) -> None:
        with self._lock:
            self._idle.append(_Idle(worker, size_bytes, time.monotonic()))
            self._kill(self._idle[:-_IDLE_MAX])

    def take(self, kind: WorkerKind) -> WorkerProcess | None:
        """Return the worker of a kind that was used last, as its caches are the most recent."""
        with self._lock:
            self._kill([each for each in self._idle if not each.worker.is_alive])
            for each in reversed(self._idle):
                if each.worker.kind is kind:
                    self._idle.remove(each)
                    return each.worker
        return None

    def trim(self, bytes_max: int) -> None:
        """Kill the longest idle, until the rest have no more memory than this."""
        with self._lock:
            while self._idle and sum(each.size_bytes for each in self._idle) > bytes_max:
                self._kill(self._idle[:1])

    def discard(self, kind: WorkerKind) -> None:
        with self._lock:
            self._kill([each for each in self._idle if each.worker.kind is kind])

    def reclaim(self) -> None:
        """Keep only one of each kind that is in use, whose next job would start another at once."""
        recently = time.monotonic() - _IN_USE_S
        with self._lock:
            kept = {each.worker.kind: each for each in self._idle if each.since > recently}
            self._kill([each for each in self._idle if each not in kept.values()])

    def _kill(self, chosen: list[_Idle]) -> None:
        for each in chosen:
            self._idle.remove(each)
            each.worker.kill()


idle_workers = IdleWorkers()
"""All engines of a process share these, as they share its memory."""
