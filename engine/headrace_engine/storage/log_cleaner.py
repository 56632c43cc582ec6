"""The log cleaner: frees the space of the batches that have left the embedded store's log files.

Streams share files, so a few batches of a quiet stream can be all that is still needed of a file.
The cleaner copies such batches to a new file, redirects their pointers, and deletes the old file.
Commits go on while it copies.

A file that lacks some of its batches cannot be copied. The cleaner reports that once, keeps the file,
and tries again only when fewer of its batches are needed. After an I/O error it keeps trying, and
reports the file once if the error persists, unless the disk is only full.
"""

import asyncio
import errno
import math
import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from headrace_engine.storage import StoreFullError, log_files, sqlite_tail
from headrace_engine.storage.checksums import DamagedError
from headrace_engine.storage.sqlite_open import DISK_FULL
from headrace_engine.storage.sqlite_tail import FileUsage
from headrace_engine.storage.sqlite_tail_writer import TailWriter, write_copies
from headrace_engine.storage.sqlite_threads import StoreThreads

LINGER_S = 300.0
"""The longest that a deleted batch stays in a file. It bounds how often a file is rewritten, too."""
_TICK_S = 1.0
_RETRY_S = 30.0
_FAILURES_TO_REPORT = 3
_WASTE_BYTES = 2**20
_WASTE_RATIO = 3
_ROOM_FOR_COMMITS_BYTES = 2**23
"""A copy waits unless it leaves this much of the disk free, as commits need that."""


class LogCleaner:
    """Decides when to rewrite or delete each log file, and does so."""

    def __init__(
        self, folder: Path, tail: TailWriter, threads: StoreThreads, deletion_lock: asyncio.Lock
    ) -> None:
        self._folder = folder
        self._tail = tail
        self._threads = threads
        self.trimmed = asyncio.Event()
        """Set this when pointers have been deleted."""
        self._deletion_lock = deletion_lock
        self._deadlines: dict[str, float] = {}
        """By file that has deleted batches: when it must be rewritten."""
        self._retry_at: dict[str, float] = {}
        self._failures = Counter[str]()
        """By file: how many tries in a row have met an I/O error other than a full disk."""
        self._damaged: dict[str, FileUsage] = {}
        """By damaged file: its usage when it last failed to be copied."""

    async def run_loop(self, on_damage: Callable[[str, str], None]) -> NoReturn:
        """Clean whenever there is cause. If a transaction fails other than for room, this raises.

        `on_damage` is given a damaged file's path in the data directory, and what is wrong with it.
        """
        now = asyncio.get_running_loop().time
        previous: list[FileUsage] = []
        linger_s = 0.0  # What an earlier process has left may have waited long enough.
        while True:
            self.trimmed.clear()
            files = await self._threads.on_reader(sqlite_tail.usage)
            wasteful = [
                file
                for file in files
                if self._has_waste(file) and file != self._damaged.get(file.name)
            ]
            self._deadlines = {
                file.name: self._deadlines.get(file.name, now() + linger_s) for file in wasteful
            }
            for file in wasteful:
                if self._is_due(file, file in previous, now()):
                    await self._clean(file, now, on_damage)
            linger_s = LINGER_S
            if wasteful == previous or not wasteful:
                await self._wait_for_cause(now())
            previous = wasteful
            await asyncio.sleep(_TICK_S)

    def _has_waste(self, file: FileUsage) -> bool:
        """Return whether a file has deleted batches, or is what a crash has left of a new file."""
        if file.batch_bytes:
            return file.live_bytes < file.batch_bytes
        return file.name != self._tail.active_file

    def _is_due(self, file: FileUsage, is_unchanged: bool, now: float) -> bool:
        if now < self._retry_at.get(file.name, -math.inf):
            return False
        if now >= self._deadlines[file.name]:
            return True
        if not file.live_bytes and file.name != self._tail.active_file:
            return True
        # A file that compaction is still working through will soon need no copying at all.
        waste_bytes = file.size - file.live_bytes
        return is_unchanged and waste_bytes >= max(_WASTE_BYTES, _WASTE_RATIO * file.live_bytes)

    async def _wait_for_cause(self, now: float) -> None:
        """Wait until pointers are deleted, or until the next deadline."""
        deadlines = [self._retry_at.get(name, due) for name, due in self._deadlines.items()]
        with suppress(TimeoutError):
            async with asyncio.timeout(min(deadlines) - now if deadlines else None):
                await self.trimmed.wait()

    async def _clean(
        self, file: FileUsage, now: Callable[[], float], on_damage: Callable[[str, str], None]
    ) -> None:
        path = f"{self._folder.name}/{file.name}"
        try:
            async with self._deletion_lock:
                await self._rewrite(file.name)
        except DamagedError as error:
            if file.name not in self._damaged:
                on_damage(path, str(error))
            self._damaged[file.name] = file
        except (OSError, StoreFullError) as error:  # The file stays as it is.
            if isinstance(error, OSError) and error.errno not in DISK_FULL:
                self._failures[file.name] += 1
                if self._failures[file.name] == _FAILURES_TO_REPORT:
                    on_damage(path, str(error))
            self._retry_at[file.name] = now() + _RETRY_S
            return
        del self._deadlines[file.name]
        self._retry_at.pop(file.name, None)
        self._failures.pop(file.name, None)

    async def _rewrite(self, file: str) -> None:
        """Replace a file by one that has only the batches that a pointer refers to, if any."""
        threads = self._threads
        await threads.on_writer(self._tail.seal, file)
        pointers = await threads.on_reader(sqlite_tail.pointers_into, file)
        if pointers:
            needed_bytes = sum(pointer.length for pointer in pointers) + _ROOM_FOR_COMMITS_BYTES
            if shutil.disk_usage(self._folder).free < needed_bytes:
                raise OSError(errno.ENOSPC, "no room for a copy")
            new_file = await threads.on_writer(self._tail.list_new_file)
            chunks = sqlite_tail.read_in_chunks(self._folder, pointers)
            copies = await threads.on_files(write_copies, self._folder, new_file, chunks)
            await threads.on_writer(self._tail.point_to, copies)
        await threads.on_files(log_files.delete, self._folder, file)
        await threads.on_writer(self._tail.unlist, file)
