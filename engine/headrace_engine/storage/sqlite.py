"""The embedded store: one SQLite file in a data directory, beside log files and segments.

The database is in WAL mode and syncs every commit. It holds no events, only pointers to them: a
commit first appends its batches to a log file, and syncs that. A lock on the directory keeps other
writers out. In case that lock fails to, each commit also checks that the epoch is still the one that
this process set.

- `sqlite_open.py` has the checks that are made on opening, and `sqlite_threads.py` the threads.
- `sqlite_write.py` has the statements of a commit, and `schema.sql` the tables.
- `sqlite_purge.py` deletes runs, and shrinks the database.
- `full_disk.py` says how a server goes on when a commit finds no room.
- `log_files.py` has the format of the log files, and `sqlite_tail.sql` the tables that refer to them.
- `sqlite_tail.py` reads batches, `sqlite_tail_writer.py` writes them, and `log_cleaner.py` frees
  their space.
"""

import asyncio
import os
import sqlite3
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from headrace_engine.storage import (
    FORMAT_VERSION,
    AttemptRecord,
    BatchRecord,
    Changes,
    DueRun,
    FileMismatch,
    RunFilter,
    RunRecord,
    SegmentStoreError,
    StoreError,
    StoreFullError,
    ValueSize,
    log_files,
    sqlite_open,
    sqlite_tail,
    sqlite_write,
    unpack_attempts,
)
from headrace_engine.storage.checksums import DamagedError
from headrace_engine.storage.commit_count import CommitCount
from headrace_engine.storage.directory import (
    DATABASE,
    SEGMENTS,
    TAIL,
    WRITE_AHEAD_LOG,
    make_private,
    open_private,
)
from headrace_engine.storage.full_disk import SpareFile, Stall
from headrace_engine.storage.log_cleaner import LogCleaner
from headrace_engine.storage.log_files import Frame
from headrace_engine.storage.purging import DELETED
from headrace_engine.storage.segment_store import SegmentStore
from headrace_engine.storage.sqlite_open import as_store_errors
from headrace_engine.storage.sqlite_purge import Purger
from headrace_engine.storage.sqlite_tail_writer import TailWriter
from headrace_engine.storage.sqlite_threads import StoreThreads
from headrace_engine.storage.sqlite_write import LAST_CODE_POINT, Writer


class SqliteStore:
    """The `Store` in a data directory. The methods are described in that protocol."""

    def __init__(self, directory: Path, is_owner: bool = True, stall: Stall | None = None) -> None:
        """Open or create a data directory, and be its only writer until `aclose`.

        With `is_owner=False` the store can only be read, and a server may be using it meanwhile.
        With `stall`, it keeps a spare file, and a commit waits for room on a full disk.
        """
        sqlite_open.refuse_old_sqlite()
        self._directory = directory
        self.segments = SegmentStore(str(directory.resolve()), SEGMENTS)
        self._tail_folder = directory.resolve() / TAIL
        self.epoch = -1
        self._stall = stall
        self._spare = SpareFile(directory)
        self._deletion_lock = asyncio.Lock()
        """While this is held, no log file is deleted."""
        with ExitStack() as stack, as_store_errors(directory):
            sqlite_open.refuse_lost_database(directory, self.segments)
            if is_owner:
                make_private(directory)
                stack.enter_context(sqlite_open.locked(directory))
                if stall:
                    self._spare.release()  # Opening the database takes space too.
                    stack.callback(self._spare.hold)  # Closing it frees space for the next start.
                # SQLite would create the file readable by other users.
                os.close(open_private(str(directory / DATABASE), os.O_CREAT | os.O_RDWR))
            elif not (directory / DATABASE).exists():
                raise StoreError(f"{directory} is no data directory")
            commits = sqlite_open.checked_commit_count(directory)
            if is_owner:
                self._take_over(stack, commits)
            reader = stack.enter_context(closing(sqlite_open.connect(directory)))
            self._threads = stack.enter_context(closing(StoreThreads(directory, reader)))
            if is_owner:
                self._cleaner = LogCleaner(
                    self._tail_folder, self._tail, self._threads, self._deletion_lock
                )
                self._purger = Purger(self._writer, self._threads)
            if stall:
                self._restore_spare()
            self._resources = stack.pop_all()

    def _take_over(self, stack: ExitStack, commit_count: int) -> None:
        directory = self._directory
        db = stack.enter_context(closing(sqlite_open.connect(directory)))
        self.epoch = sqlite_open.take_over(db, directory)
        commits = stack.enter_context(closing(CommitCount(directory, commit_count)))
        self._writer = Writer(db, directory, self.epoch, commits)
        self._tail = stack.enter_context(closing(TailWriter(self._writer, self._tail_folder)))
        if sqlite_open.pragma(db, "user_version") == FORMAT_VERSION:
            self._tail.move_inline_batches()

    async def commit(self, changes: Changes) -> None:
        while True:
            try:
                await self._try_commit(changes)
                break
            except StoreFullError as error:
                if self._stall is None or changes.format:  # A migration is several transactions.
                    raise
                if not await self._threads.on_writer(self._make_room):
                    await self._stall.wait_to_retry(error)
        if self._stall:
            self._stall.end()

    def _make_room(self) -> bool:
        """Give up the spare file and reuse the write-ahead log. Return whether there was a file."""
        was_held = self._spare.is_held
        self._spare.release()
        self._writer.economise(is_short=True)
        return was_held

    def _restore_spare(self) -> None:
        if self._spare.has_room:
            self._spare.hold()
        self._writer.economise(is_short=not self._spare.is_held)

    async def _try_commit(self, changes: Changes) -> None:
        async with self._threads.write_lock:
            with as_store_errors(self._directory):
                # A thread must win the GIL back after each statement, so a small transaction is
                # quicker to write on the event loop. Whatever syncs is left to the thread.
                needs_file = bool(changes.batches) and not self._tail.has_room
                if needs_file or not sqlite_write.is_small(changes):
                    job = partial(self._commit_whole, changes, needs_file)
                else:
                    job = partial(self._finish, self._begin(changes))
                await asyncio.get_running_loop().run_in_executor(self._threads.writer_thread, job)
            if changes.documents:
                self._purger.unused_documents.spare(changes.documents)
        if changes.trimmed:
            self._cleaner.trimmed.set()

    def _commit_whole(self, changes: Changes, needs_file: bool) -> None:
        if needs_file:
            self._tail.start_file()
        self._finish(self._begin(changes))
        if changes.format:
            self._tail.move_inline_batches()

    def _begin(self, changes: Changes) -> Frame | None:
        """Write the changes in a new transaction. Return the frame that its pointers refer to."""
        try:
            self._writer.begin(changes)
            frame = self._tail.add_pointers(changes.batches) if changes.batches else None
            self._tail.trim(changes.trimmed)
        except sqlite3.Error:
            self._writer.db.rollback()
            raise
        return frame

    def _finish(self, frame: Frame | None) -> None:
        try:
            with as_store_errors(self._directory):
                if frame:
                    self._tail.append(frame)
                self._writer.commit()
        except StoreFullError:  # After any other error, the commit may be stored all the same.
            self._writer.db.rollback()
            if frame:
                self._tail.take_back(frame)
            raise

    async def hide_runs(self, run_ids: list[str]) -> None:
        await self._purger.hide_runs(run_ids)

    async def purge_runs(self, run_ids: list[str]) -> None:
        await self._purger.purge_runs(run_ids)

    async def purge_documents(self) -> None:
        await self._purger.unused_documents.search(self._read_whole_table)
        await self._purger.delete_unused_documents()

    async def shrink(self, is_urgent: bool) -> None:
        wal_bytes = (self._directory / WRITE_AHEAD_LOG).stat().st_size
        await self._purger.shrink(is_urgent, wal_bytes)
        if self._stall and not self._stall.is_on and not self._spare.is_held:
            await self._threads.on_writer(self._restore_spare)

    async def _read_whole_table(self, sql: str, *values: object) -> list[Any]:
        """Run a long query on a connection of its own, so that other reads do not wait for it."""

        def read() -> list[Any]:
            with closing(sqlite_open.connect(self._directory)) as db:
                return db.execute(sql, values).fetchall()

        with as_store_errors(self._directory):
            return await self._threads.on_files(read)

    async def reclaim_space(self, on_damage: Callable[[str, str], None]) -> None:
        await self._cleaner.run_loop(on_damage)

    async def compare_log_files(self) -> FileMismatch:
        return await self._threads.on_reader(sqlite_tail.compare_files, self._tail_folder)

    async def set_aside_end(self, file: str) -> None:
        """Give up the unknown events of a file in `FileMismatch.ahead`, and keep a copy of it."""
        await self._threads.on_writer(self._tail.set_aside_end, Path(file).name)

    async def _read[T](
        self, collect: Callable[[sqlite3.Cursor], T], sql: str, *values: object
    ) -> T:
        """Run a query on the reader's thread, and return what `collect` makes of its cursor."""

        def read(db: sqlite3.Connection) -> T:
            with closing(db.execute(sql, values)) as cursor:
                return collect(cursor)

        return await self._threads.on_reader(read)

    async def format(self) -> int:
        rows = await self._read(list, "PRAGMA user_version")
        return int(rows[0][0])

    async def problems(self) -> list[str]:
        """Return the first problems that SQLite's integrity check finds in the file."""
        verdicts = await self._read(list, "PRAGMA integrity_check(10)")
        return [verdict for (verdict,) in verdicts if verdict != "ok"]

    async def runs(self, wanted: RunFilter, limit: int) -> list[RunRecord]:
        candidates = {
            "id = ?": wanted.id,
            "name = ?": wanted.name,
            "parent = ?": wanted.parent,
            "id < ?": wanted.before,
            "ended < ?": wanted.ended_before,
        }
        conditions = []
        values: list[object] = []
        for condition, value in candidates.items():
            if value is not None:
                conditions.append(condition)
                values.append(value)
        is_scan = wanted.ended_before is not None
        if wanted.states:
            # The plus rules out the index on states, by which each page would visit every ended run.
            column = "+state" if is_scan else "state"
            conditions.append(f"{column} IN ({','.join('?' * len(wanted.states))})")
            values.extend(str(state) for state in wanted.states)
        else:
            conditions.append(f"state != '{DELETED}'")
        where = " AND ".join(conditions)
        sql = f"SELECT * FROM runs WHERE {where} ORDER BY id DESC LIMIT ?"
        read = self._read_whole_table if is_scan else partial(self._read, list)
        return [RunRecord(*row) for row in await read(sql, *values, limit)]

    async def next_due_runs(self, limit: int) -> list[DueRun]:
        sql = """SELECT id, wake FROM runs
            WHERE state = 'waiting' AND wake IS NOT NULL ORDER BY wake LIMIT ?"""
        return [DueRun(*row) for row in await self._read(list, sql, limit)]

    async def count_runs_by_state(self) -> dict[str, int]:
        sql = "SELECT state, count(*) FROM runs WHERE state != ? GROUP BY state"
        return dict(await self._read(list, sql, DELETED))

    async def copy_to(self, file: Path) -> None:
        def copy() -> None:
            with as_store_errors(self._directory):
                with closing(sqlite_open.connect(self._directory)) as db:
                    db.execute("VACUUM INTO ?", (str(file),))
                with closing(sqlite3.connect(file, isolation_level=None)) as db:
                    try:
                        sqlite_tail.make_inline(db, self._tail_folder)
                    except DamagedError as error:
                        raise SegmentStoreError(f"cannot copy the store: {error}") from None

        async with self._deletion_lock:
            await asyncio.to_thread(copy)

    async def document(self, digest: str) -> bytes:
        rows = await self._read(list, "SELECT source FROM documents WHERE digest = ?", digest)
        return bytes(rows[0][0])

    async def entries(self, owner: str) -> list[tuple[str, bytes]]:
        return await self._read(list, "SELECT key, value FROM entries WHERE owner = ?", owner)

    async def attempts(self, run: str) -> list[AttemptRecord]:
        sql = "SELECT slot, record FROM attempts WHERE run = ?"
        return await self._read(partial(unpack_attempts, run), sql, run)

    async def keyed_state(self, owner: str, keys: list[str]) -> dict[str, bytes]:
        sql = """SELECT key, value FROM cells
            WHERE owner = ? AND key IN (SELECT value FROM json_each(?))"""
        return dict(await self._read(list, sql, owner, msgspec.json.encode(keys).decode()))

    async def scan(self, owner: str, start: str, stop: str, limit: int) -> list[tuple[str, bytes]]:
        sql = """SELECT key, value FROM cells
            WHERE owner = ? AND key >= ? AND key < ? ORDER BY key LIMIT ?"""
        return await self._read(list, sql, owner, start, stop, limit)

    async def value_sizes(self, prefixes: list[str], limit: int) -> list[ValueSize]:
        sql = f"""SELECT owner, cells.key, length(cells.value) FROM json_each(?) AS prefix
            CROSS JOIN cells ON owner >= prefix.value AND owner < prefix.value || '{LAST_CODE_POINT}'
            LIMIT ?"""
        rows = await self._read(list, sql, msgspec.json.encode(prefixes).decode(), limit)
        return [ValueSize(*row) for row in rows]

    async def batches(
        self, stream: str, start: int, stop: int, bytes_max: int
    ) -> list[BatchRecord]:
        previous = None
        while True:
            pointers, inline = await self._threads.on_reader(
                sqlite_tail.locate, stream, start, stop, bytes_max
            )
            if not pointers:
                return inline
            try:
                batches = await self._threads.on_files(log_files.read, self._tail_folder, pointers)
            except OSError as error:
                raise SegmentStoreError(
                    f"cannot read stored events of {stream!r} in {self._tail_folder}: {error}"
                ) from None
            # A file may have been cleaned away since it was located. If so, its pointers have changed.
            absent = [p for p, batch in zip(pointers, batches, strict=True) if not batch.data]
            if not absent or absent[0] == previous:
                return sorted(inline + batches, key=lambda batch: batch.stop)
            previous = absent[0]

    async def batch_bytes(self, stream: str, start: int, stop: int) -> int:
        sql = """SELECT total(length) FROM batch_pointers
            WHERE stream = ? AND part = 0 AND stop > ? AND stop <= ?"""
        rows = await self._read(list, sql, stream, start, stop)
        return int(rows[0][0])

    async def aclose(self) -> None:
        self._resources.close()
