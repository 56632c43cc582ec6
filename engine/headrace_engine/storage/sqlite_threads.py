"""The threads on which the embedded store does its blocking work."""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from headrace_broker.computing import MarkingExecutor
from headrace_engine.storage.sqlite_open import as_store_errors


class StoreThreads:
    """One thread that writes the database, one that reads it, and two for log files.

    So a query waits neither for a sync nor for a large file.
    """

    def __init__(self, directory: Path, reader: sqlite3.Connection) -> None:
        self._directory = directory
        self._reader = reader
        self.write_lock = asyncio.Lock()
        """Held by whoever uses the connection that writes."""
        self.writer_thread = ThreadPoolExecutor(1, "store-writer")
        self._reader_thread = MarkingExecutor(1, "store-reader")
        self._file_threads = MarkingExecutor(2, "store-files")

    async def on_reader[T](self, job: Callable[..., T], *args: Any) -> T:
        """Call `job` with the connection that reads, and `args`. It fails with `StoreError`."""
        loop = asyncio.get_running_loop()
        with as_store_errors(self._directory):
            return await loop.run_in_executor(self._reader_thread, job, self._reader, *args)

    async def on_writer[T](self, job: Callable[..., T], *args: Any) -> T:
        """Call `job` between two commits. It fails with `StoreError`."""
        loop = asyncio.get_running_loop()
        async with self.write_lock:
            with as_store_errors(self._directory):
                return await loop.run_in_executor(self.writer_thread, job, *args)

    async def on_files[T](self, job: Callable[..., T], *args: Any) -> T:
        """Call `job`, which uses no connection. It fails with `OSError`."""
        return await asyncio.get_running_loop().run_in_executor(self._file_threads, job, *args)

    def close(self) -> None:
        """Wait for the work that is under way."""
        for threads in self._file_threads, self._reader_thread, self.writer_thread:
            threads.shutdown()
