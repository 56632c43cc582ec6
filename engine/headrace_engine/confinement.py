"""What a worker process does to keep within its limits. `processes.py` is the server's side."""

import os
import resource
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

_POLL_S = 0.02


class Confinement:
    """Makes this process a worker, which ends with its server and has a limit on memory."""

    def __init__(self, pipe_fd: str, folder: str) -> None:
        self.pipe = Connection(int(pipe_fd))
        self._folder = folder
        self._process = psutil.Process()
        self._watched_bytes: int | None = None
        """The limit, where the kernel does not enforce it."""
        # A service manager signals all processes at once, and the server is the one to end its workers.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        threading.Thread(target=self._exit_with_parent, daemon=True).start()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):
            # If the machine or the container runs out of memory, Linux kills this before the server.
            Path("/proc/self/oom_score_adj").write_text("1000")

    def report_ready(self) -> None:
        self.pipe.send_bytes(b"")

    def used_bytes(self) -> int:
        """Return the resident memory, less the pages of files."""
        memory = self._process.memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))  # Only Linux tells them apart.

    def limit_memory(self, allowance_bytes: int) -> None:
        """Make an allocation fail if it would take `used_bytes` beyond the allowance.

        The kernel limits what is mapped. That includes the stacks of threads, which are large and
        hardly used, so start any threads before this call.
        """
        mapped_bytes = getattr(self._process.memory_info(), "data", 0)
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        soft = max(mapped_bytes + allowance_bytes - self.used_bytes(), 1)
        try:
            resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
        except ValueError:
            # macOS refuses the limit, and so does any system on which the hard limit is lower.
            was_watched = self._watched_bytes is not None
            self._watched_bytes = allowance_bytes
            if not was_watched:
                threading.Thread(target=self._exit_beyond_limit, daemon=True).start()

    def lift_limit(self) -> None:
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_DATA, (hard, hard))

    def exit(self) -> None:
        """End at once, and leave no files behind."""
        try:
            if self._folder:
                shutil.rmtree(self._folder, ignore_errors=True)
        finally:
            os._exit(1)  # Even if a job has left no memory for the above.

    def _exit_with_parent(self) -> None:
        os.read(sys.stdin.fileno(), 1)
        self.exit()

    def _exit_beyond_limit(self) -> None:
        while self.used_bytes() <= (self._watched_bytes or 0):
            time.sleep(_POLL_S)
        os._exit(1)
