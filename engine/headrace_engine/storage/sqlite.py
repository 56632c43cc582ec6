"""The embedded store: one SQLite file in a data directory, beside a folder of segments.

The database is in WAL mode and syncs every commit. It has two connections, each with a thread of
its own: one writes and one reads, so a read never waits for a sync. A lock on the directory keeps
other writers out. In case that lock fails to, each commit also checks that the epoch is still the
one that this process set.

`sqlite_open.py` has the checks that are made on opening, `sqlite_write.py` the statements of a
commit, and `schema.sql` the tables.
"""

import asyncio
import os
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import msgspec

from headrace_engine.storage import (
    AttemptRecord,
    BatchRecord,
    Changes,
    DueRun,
    RunFilter,
    RunRecord,
    StoreError,
    sqlite_open,
    sqlite_write,
    unpack_attempts,
)
from headrace_engine.storage.commit_count import CommitCount
from headrace_engine.storage.directory import DATABASE, SEGMENTS, make_private, open_private
from headrace_engine.storage.segment_store import SegmentStore
from headrace_engine.storage.sqlite_open import as_store_errors


class SqliteStore:
    """The `Store` in a data directory. The methods are described in that protocol."""

    def __init__(self, directory: Path, is_owner: bool = True) -> None:
        """Open or create a data directory, and be its only writer until `aclose`.

        With `is_owner=False` the store can only be read, and a server may be using it meanwhile.
        """
        sqlite_open.refuse_old_sqlite()
        self._directory = directory
        self.segments = SegmentStore(str(directory.resolve()), SEGMENTS)
        self.epoch = -1
        with ExitStack() as stack, as_store_errors(directory):
            sqlite_open.refuse_lost_database(directory, self.segments)
            if is_owner:
                make_private(directory)
                stack.enter_context(sqlite_open.locked(directory))
                # SQLite would create the file readable by other users.
                os.close(open_private(str(directory / DATABASE), os.O_CREAT | os.O_RDWR))
            elif not (directory / DATABASE).exists():
                raise StoreError(f"{directory} is no data directory")
            commits = sqlite_open.checked_commit_count(directory)
            self._writer = stack.enter_context(closing(sqlite_open.connect(directory)))
            if is_owner:
                self.epoch = sqlite_open.take_over(self._writer, directory)
                self._commits = stack.enter_context(closing(CommitCount(directory, commits)))
            self._reader = stack.enter_context(closing(sqlite_open.connect(directory)))
            self._writer_thread = stack.enter_context(ThreadPoolExecutor(1, "store-writer"))
            self._reader_thread = stack.enter_context(ThreadPoolExecutor(1, "store-reader"))
            self._resources = stack.pop_all()

    async def commit(self, changes: Changes) -> None:
        # A thread must win the GIL back after each statement, so a small transaction is quicker to
        # write on the event loop. The sync is always left to the thread.
        is_small = sqlite_write.is_small(changes)
        if is_small:
            self._write(changes)

        def finish() -> None:
            if not is_small:
                self._write(changes)
            with as_store_errors(self._directory):
                self._writer.commit()
            self._commits.add_one()

        await asyncio.get_running_loop().run_in_executor(self._writer_thread, finish)

    def _write(self, changes: Changes) -> None:
        """Begin a transaction, check the epoch and write the changes, without committing.

        After a failure the store is only ever closed, which rolls the transaction back.
        """
        db = self._writer
        with as_store_errors(self._directory):
            db.execute("BEGIN IMMEDIATE")
            if db.execute("SELECT epoch FROM owner").fetchall() != [(self.epoch,)]:
                raise StoreError(f"another process has taken over the store in {self._directory}")
            sqlite_write.apply(db, changes, self._commits.count + 1)

    async def _read[T](
        self, collect: Callable[[sqlite3.Cursor], T], sql: str, *values: object
    ) -> T:
        """Run a query on the reader's thread, and return what `collect` makes of its cursor."""

        def read() -> T:
            with (
                as_store_errors(self._directory),
                closing(self._reader.execute(sql, values)) as cursor,
            ):
                return collect(cursor)

        return await asyncio.get_running_loop().run_in_executor(self._reader_thread, read)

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
        if wanted.states:
            conditions.append(f"state IN ({','.join('?' * len(wanted.states))})")
            values.extend(str(state) for state in wanted.states)
        where = " AND ".join(conditions) or "true"
        sql = f"SELECT * FROM runs WHERE {where} ORDER BY id DESC LIMIT ?"
        return [RunRecord(*row) for row in await self._read(list, sql, *values, limit)]

    async def next_due_runs(self, limit: int) -> list[DueRun]:
        sql = """SELECT id, wake FROM runs
            WHERE state = 'waiting' AND wake IS NOT NULL ORDER BY wake LIMIT ?"""
        return [DueRun(*row) for row in await self._read(list, sql, limit)]

    async def count_runs_by_state(self) -> dict[str, int]:
        return dict(await self._read(list, "SELECT state, count(*) FROM runs GROUP BY state"))

    async def copy_to(self, file: Path) -> None:
        def copy() -> None:
            with (
                as_store_errors(self._directory),
                closing(sqlite_open.connect(self._directory)) as db,
            ):
                db.execute("VACUUM INTO ?", (str(file),))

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

    async def batches(
        self, stream: str, start: int, stop: int, bytes_max: int
    ) -> list[BatchRecord]:
        def collect(cursor: sqlite3.Cursor) -> list[BatchRecord]:
            batches = []
            size_bytes = 0
            for row in cursor:
                batch = BatchRecord(*row)
                batches.append(batch)
                size_bytes += len(batch.data)
                if batch.stop >= stop or size_bytes >= bytes_max:
                    break
            return batches

        sql = "SELECT * FROM batches WHERE stream = ? AND part = 0 AND stop > ? ORDER BY stop"
        return await self._read(collect, sql, stream, start)

    async def aclose(self) -> None:
        self._resources.close()
