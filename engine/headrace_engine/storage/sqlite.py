"""The embedded store: one SQLite file, one thread that writes and one that reads."""

import asyncio
import fcntl
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from headrace_engine.storage import (
    FORMAT_VERSION,
    AttemptRecord,
    BatchRecord,
    Changes,
    RunFilter,
    RunRecord,
    StoreError,
    attempts_of,
    commit_count,
    packed,
)
from headrace_engine.storage.commit_count import CommitCount
from headrace_engine.storage.directory import (
    COMMIT_COUNT,
    DATABASE,
    SEGMENTS,
    WRITE_AHEAD_LOG,
    has_content,
    make_private,
    open_private,
)
from headrace_engine.storage.keys import Owner, ServerKey
from headrace_engine.storage.manifest import FileName
from headrace_engine.storage.migrations import refuse_newer
from headrace_engine.storage.segment_store import SegmentStore

_SQLITE_MIN = (3, 27)
"""The first with VACUUM INTO."""
_SPARE_PAGES = 2048
"""Free pages beyond these go back to the file system when batches have been trimmed."""
_ROWS_PER_STATEMENT = 512
_SMALL_ROWS, _SMALL_BYTES = 1024, 2**16
_UPSERT = (
    "INSERT INTO {table} VALUES {{}} ON CONFLICT (owner, key) DO UPDATE SET value = excluded.value"
)
_DELETE = "DELETE FROM {table} WHERE (owner, key) IN (SELECT column1, column2 FROM (VALUES {{}}))"
_COMMIT_COUNT = Owner.STORE, ServerKey.COMMIT_COUNT
T = TypeVar("T")


class SqliteStore:
    """The `Store` in a data directory."""

    def __init__(self, directory: Path, is_owner: bool = True) -> None:
        """Open or make a data directory, and own it until `aclose`.

        One who is not its owner can only read it, and a server may be using it meanwhile.
        """
        if sqlite3.sqlite_version_info < _SQLITE_MIN:
            raise StoreError(
                f"this Python has SQLite {sqlite3.sqlite_version}, and Headrace needs "
                f"{'.'.join(map(str, _SQLITE_MIN))} or later"
            )
        self._directory = directory
        self.segments = SegmentStore(str(directory.resolve()), SEGMENTS)
        with ExitStack() as stack, self._explained():
            self._refuse_lost_database()
            if is_owner:
                make_private(directory)
                self._lock(stack)
                os.close(open_private(str(directory / DATABASE), os.O_CREAT | os.O_RDWR))
            elif not (directory / DATABASE).exists():
                raise StoreError(f"{directory} is no data directory")
            commits = self._validate()
            self._writer = stack.enter_context(closing(self._connect()))
            self.epoch = self._take_over() if is_owner else -1
            if is_owner:
                self._commits = stack.enter_context(closing(CommitCount(directory, commits)))
            self._reader = stack.enter_context(closing(self._connect()))
            self._writing = stack.enter_context(ThreadPoolExecutor(1, "store-writer"))
            self._reading = stack.enter_context(ThreadPoolExecutor(1, "store-reader"))
            self._open = stack.pop_all()

    def _refuse_lost_database(self) -> None:
        """A new database would look like the loss of everything, and SQLite would delete the old log."""
        if has_content(self._directory / DATABASE):
            return
        remains = [f"{SEGMENTS}/"] if any(map(FileName.parse, self.segments.files())) else []
        if has_content(self._directory / WRITE_AHEAD_LOG):
            remains.append(WRITE_AHEAD_LOG)
        if commit_count.read(self._directory):
            remains.append(COMMIT_COUNT)
        if remains:
            raise StoreError(
                f"{self._directory} has {' and '.join(remains)} of a store, but no {DATABASE}. "
                f"Nothing was deleted. Put {DATABASE} back, or restore a backup to a new directory. "
                "To start empty, use another directory; segments are Parquet files, which any tool reads"
            )

    def _validate(self) -> int:
        """Return how many commits the database has, unless it has had more or is too new.

        It only reads: closing a connection that can write would delete a damaged log.
        """
        made = commit_count.read(self._directory)
        stored = 0
        uri = f"{(self._directory / DATABASE).resolve().as_uri()}?mode=ro"
        with closing(sqlite3.connect(uri, uri=True)) as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            refuse_newer(version, self._directory)
            if version:
                sql = "SELECT value FROM entries WHERE owner = ? AND key = ?"
                stored = sum(int(value) for (value,) in db.execute(sql, _COMMIT_COUNT))
        if stored < made:
            raise StoreError(
                f"{self._directory / DATABASE} lacks its last {made - stored:,} commits: it is an "
                f"older copy or another store's, or {WRITE_AHEAD_LOG} is damaged or missing. Put the "
                f"right files back, or restore a backup to a new directory. To go on without those "
                f"commits, delete {COMMIT_COUNT}"
            )
        return stored

    def _lock(self, stack: ExitStack) -> None:
        handle = os.open(self._directory, os.O_RDONLY)
        stack.callback(os.close, handle)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StoreError(
                f"the data directory {self._directory} is in use by another Headrace process; "
                "wait for that to end, or use another directory"
            ) from None

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(
            self._directory / DATABASE,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=256,
        )
        # Only with `fullfsync` does a sync reach the platter on macOS.
        db.executescript(
            "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA temp_store = MEMORY"
        )
        return db

    def _pragma(self, name: str) -> Any:
        return self._writer.execute(f"PRAGMA {name}").fetchall()[0][0]

    def _take_over(self) -> int:
        db = self._writer
        if self._pragma("user_version") == 0:
            if self._pragma("schema_version"):
                raise StoreError(f"{self._directory / DATABASE} is not Headrace's")
            db.executescript(f"""
                PRAGMA page_size = 8192;
                PRAGMA auto_vacuum = INCREMENTAL;
                PRAGMA journal_mode = WAL;
                BEGIN;
                {Path(__file__).with_name("schema.sql").read_text()}
                PRAGMA user_version = {FORMAT_VERSION};
                COMMIT;
            """)
        db.execute("PRAGMA journal_mode = WAL")  # A copy from a backup is not in this mode.
        db.execute("UPDATE owner SET epoch = epoch + 1")
        return int(db.execute("SELECT epoch FROM owner").fetchall()[0][0])

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"cannot use the data directory {self._directory}: {error.strerror}"
            ) from error
        except sqlite3.Error as error:
            name = getattr(error, "sqlite_errorname", "")
            if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
                raise StoreError(
                    f"{self._directory / DATABASE} is damaged ({error}); "
                    "restore a backup to a new directory"
                ) from error
            hint = (
                "; free some space (or lift the file size limit), and nothing is lost"
                if name.startswith(("SQLITE_FULL", "SQLITE_IOERR"))
                else ""
            )
            what = (
                "the disk is full"
                if name == "SQLITE_FULL"
                else f"{error}, so the disk may be full"
                if hint
                else error
            )
            raise StoreError(f"cannot use the store in {self._directory}: {what}{hint}") from error

    async def commit(self, changes: Changes) -> None:
        # A thread must win the GIL back after each statement, so a small write is quicker made here.
        if is_small := _is_small(changes):
            self._write(changes)

        def finish() -> None:
            if not is_small:
                self._write(changes)
            with self._explained():
                self._writer.commit()
            self._commits.add_one()

        await asyncio.get_running_loop().run_in_executor(self._writing, finish)

    def _write(self, changes: Changes) -> None:
        """All but the commit. After a failure the store is only closed, which rolls back."""
        db = self._writer
        with self._explained():
            db.execute("BEGIN IMMEDIATE")
            if db.execute("SELECT epoch FROM owner").fetchall() != [(self.epoch,)]:
                raise StoreError(f"another process has taken over the store in {self._directory}")
            self._each("INSERT OR IGNORE INTO documents VALUES {}", list(changes.documents.items()))
            self._each("REPLACE INTO runs VALUES {}", list(changes.runs.values()))
            self._each(
                "REPLACE INTO attempts VALUES {}",
                [(a[0], a[1], _bound(packed(a))) for a in changes.attempts],
            )
            for prefix in changes.cleared:
                db.execute(
                    "DELETE FROM cells WHERE owner >= ? AND owner < ?",
                    (prefix, prefix + "\U0010ffff"),
                )
            for table, column in (
                (("runs", "id"), ("entries", "owner"), ("attempts", "run"))
                if changes.dropped
                else ()
            ):
                self._each(
                    f"DELETE FROM {table} WHERE {column} IN (VALUES {{}})",
                    [(run,) for run in changes.dropped],
                )
            if changes.dropped:
                db.execute("DELETE FROM documents WHERE digest NOT IN (SELECT document FROM runs)")
            entries = changes.entries | {_COMMIT_COUNT: b"%d" % (self._commits.count + 1)}
            for table, values in ("entries", entries), ("cells", changes.keyed_state):
                if values:
                    self._each(
                        _DELETE.format(table=table),
                        [key for key, value in values.items() if value is None],
                    )
                    self._each(
                        _UPSERT.format(table=table),
                        [
                            (*key, _bound(value))
                            for key, value in values.items()
                            if value is not None
                        ],
                    )
            self._each("INSERT INTO batches VALUES {}", changes.batches)
            for stream, stop in changes.trimmed.items():
                db.execute(
                    "DELETE FROM batches WHERE stream = ? AND part = 0 AND stop <= ?",
                    (stream, stop),
                )
            if changes.trimmed:
                self._shrink()
            if changes.format:
                db.execute(f"PRAGMA user_version = {changes.format}")

    def _shrink(self) -> None:
        db = self._writer
        free = self._pragma("freelist_count")
        pages = self._pragma("page_count")
        # Pages in use are moved to make room, so it waits until they are the lesser part.
        if free > max(_SPARE_PAGES, pages // 2):
            db.execute(f"PRAGMA incremental_vacuum({free - _SPARE_PAGES // 2})").fetchall()

    def _each(self, statement: str, rows: Sequence[tuple[Any, ...]]) -> None:
        # `executemany` lets go of the GIL for each row, and beside a busy event loop it takes up to
        # 5 ms to get it back. Powers of two keep the prepared statements few.
        done = 0
        while done < len(rows):
            count = min(_ROWS_PER_STATEMENT, 1 << (len(rows) - done).bit_length() - 1)
            sql = _with_rows(statement, len(rows[0]), count)
            self._writer.execute(sql, tuple(chain.from_iterable(rows[done : done + count])))
            done += count

    async def _read(self, take: Callable[[sqlite3.Cursor], T], sql: str, *values: object) -> T:
        def read() -> T:
            with self._explained(), closing(self._reader.execute(sql, values)) as cursor:
                return take(cursor)

        return await asyncio.get_running_loop().run_in_executor(self._reading, read)

    async def format(self) -> int:
        return int((await self._read(list, "PRAGMA user_version"))[0][0])

    async def problems(self) -> list[str]:
        """What SQLite finds wrong with the structure of its file."""
        verdicts = await self._read(list, "PRAGMA integrity_check(10)")
        return [verdict for (verdict,) in verdicts if verdict != "ok"]

    async def runs(self, wanted: RunFilter, limit: int) -> list[RunRecord]:
        tests = {
            "id = ?": wanted.id,
            "name = ?": wanted.name,
            "parent = ?": wanted.parent,
            "id < ?": wanted.before,
            "ended < ?": wanted.ended_before,
        }
        given = {test: value for test, value in tests.items() if value is not None}
        states = [f"state IN ({','.join('?' * len(wanted.states))})"] if wanted.states else []
        sql = f"SELECT * FROM runs WHERE {' AND '.join([*given, *states, 'true'])} ORDER BY id DESC LIMIT ?"
        return [
            RunRecord(*row)
            for row in await self._read(list, sql, *given.values(), *map(str, wanted.states), limit)
        ]

    async def sleepers(self, limit: int) -> list[tuple[str, float]]:
        sql = "SELECT id, wake FROM runs WHERE state = 'waiting' AND wake IS NOT NULL ORDER BY wake LIMIT ?"
        return await self._read(list, sql, limit)

    async def census(self) -> dict[str, int]:
        return dict(await self._read(list, "SELECT state, count(*) FROM runs GROUP BY state"))

    async def copy_to(self, file: Path) -> None:
        def copy() -> None:
            with self._explained(), closing(self._connect()) as db:
                db.execute("VACUUM INTO ?", (str(file),))

        await asyncio.to_thread(copy)

    async def document(self, digest: str) -> bytes:
        return bytes(
            (await self._read(list, "SELECT source FROM documents WHERE digest = ?", digest))[0][0]
        )

    async def entries(self, owner: str) -> list[tuple[str, bytes]]:
        return await self._read(list, "SELECT key, value FROM entries WHERE owner = ?", owner)

    async def attempts(self, run: str) -> list[AttemptRecord]:
        sql = "SELECT slot, record FROM attempts WHERE run = ?"
        return await self._read(partial(attempts_of, run), sql, run)

    async def keyed_state(self, owner: str, keys: list[str]) -> dict[str, bytes]:
        sql = "SELECT key, value FROM cells WHERE owner = ? AND key IN (SELECT value FROM json_each(?))"
        return dict(await self._read(list, sql, owner, msgspec.json.encode(keys).decode()))

    async def scan(self, owner: str, start: str, stop: str, limit: int) -> list[tuple[str, bytes]]:
        sql = "SELECT key, value FROM cells WHERE owner = ? AND key >= ? AND key < ? ORDER BY key LIMIT ?"
        return await self._read(list, sql, owner, start, stop, limit)

    async def batches(
        self, stream: str, start: int, stop: int, bytes_max: int
    ) -> list[BatchRecord]:
        def take(cursor: sqlite3.Cursor) -> list[BatchRecord]:
            found, size = [], 0
            for row in cursor:
                found.append(record := BatchRecord(*row))
                size += len(record.data)
                if record.stop >= stop or size >= bytes_max:
                    break
            return found

        sql = "SELECT * FROM batches WHERE stream = ? AND part = 0 AND stop > ? ORDER BY stop"
        return await self._read(take, sql, stream, start)

    async def aclose(self) -> None:
        self._open.close()


def _bound(value: bytes) -> bytes | bytearray:
    """sqlite3 looks for an adapter for bytes, which takes longer than to copy a few."""
    return bytearray(value) if len(value) < 1024 else value


def _is_small(changes: Changes) -> bool:
    if (
        changes.cleared
        or changes.dropped
        or changes.trimmed
        or len(changes.entries) + len(changes.keyed_state) + len(changes.attempts) > _SMALL_ROWS
    ):
        return False
    values = chain(
        changes.entries.values(),
        changes.keyed_state.values(),
        changes.documents.values(),
        (b.data for b in changes.batches),
        (a.result for a in changes.attempts),
    )
    return sum(len(value or b"") for value in values) <= _SMALL_BYTES


@cache
def _with_rows(statement: str, width: int, count: int) -> str:
    return statement.format(",".join([f"({','.join('?' * width)})"] * count))
