"""Deleting runs from the embedded store, and shrinking its files, in the steps of `purging.py`.

Whatever a transaction changes is first appended to the write-ahead log, so deleting takes space
before it frees any. Each step therefore begins with a checkpoint, after which SQLite writes the log
from its start again, in blocks that the file already has. A step that still finds no room is rolled
back, and tried again at half its size.

The database has `auto_vacuum = INCREMENTAL`, as it has had since format 1. So it shrinks by moving
its last pages into free ones, and never needs the second copy that `VACUUM` makes.
"""

import asyncio
import sqlite3
import time
from collections.abc import Callable
from functools import partial

import msgspec

from headrace_engine.storage import StoreFullError, purging
from headrace_engine.storage.purging import DELETED, UnusedDocuments
from headrace_engine.storage.sqlite_open import NO_ROOM, pragma
from headrace_engine.storage.sqlite_threads import StoreThreads
from headrace_engine.storage.sqlite_write import LAST_CODE_POINT, SPARE_PAGES, Writer

WAL_BYTES = 2**23
"""The size to which the write-ahead log is cut back. Ordinary commits fill about that much of it."""
_BACKLOG_PAGES_MAX = 1024
"""Steps wait while a reader, such as a backup, keeps more pages than this from being checkpointed."""
_BACKLOG_WAIT_S = 0.5
_SHRINK_PAGES = 512
_SHRINK_PAGES_PER_CALL = 32
_SHRINK_S = 0.02
"""A page takes longer to move when many are free, so a step of shrinking is bounded in time too."""
_SPARE_SHARE = 0.1
_SHARES = 1, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 32
"""The sizes at which a step is tried."""

_DELETE_SOME = """DELETE FROM {table} WHERE ({key}) IN (
    SELECT {names} FROM (
        SELECT *, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS bytes_before FROM (
            SELECT {columns}, length({table}.{value}) AS size
            FROM json_each(:runs) AS doomed CROSS JOIN {table} ON {condition} LIMIT :rows
        )
    ) WHERE bytes_before < :bytes
)"""
_BY_ROWID = {"key": "rowid", "names": "number", "value": "value"}
_DELETIONS = (
    _DELETE_SOME.format(
        table="attempts",
        key="run, slot",
        names="run, slot",
        columns="run, slot",
        value="record",
        condition="run = doomed.value",
    ),
    _DELETE_SOME.format(
        table="entries",
        columns="entries.rowid AS number",
        condition="owner = doomed.value",
        **_BY_ROWID,
    ),
    _DELETE_SOME.format(
        table="cells",
        columns="cells.rowid AS number",
        condition=f"owner >= doomed.value AND owner < doomed.value || '{LAST_CODE_POINT}'",
        **_BY_ROWID,
    ),
)
_LISTED = "(SELECT value FROM json_each(?))"

Step = Callable[[sqlite3.Connection, float], bool]
"""Does a share of a full step in the open transaction, and returns whether there is more to do."""


class Purger:
    """Runs the steps between other commits, so that a commit waits for one step at most."""

    def __init__(self, writer: Writer, threads: StoreThreads) -> None:
        self._writer = writer
        self._threads = threads
        self.unused_documents = UnusedDocuments()

    async def hide_runs(self, run_ids: list[str]) -> None:
        await self._repeat(partial(_hide, _as_json(run_ids), len(run_ids)))

    async def purge_runs(self, run_ids: list[str]) -> None:
        await self._repeat(partial(_purge, _as_json(run_ids)))

    async def delete_unused_documents(self) -> None:
        """Delete what `unused_documents` has found."""
        while self.unused_documents:
            await self._repeat(self._delete_documents)

    def _delete_documents(self, db: sqlite3.Connection, share: float) -> bool:
        digests = _as_json(self.unused_documents.take_step())
        db.execute(f"DELETE FROM documents WHERE digest IN {_LISTED}", (digests,))
        return False

    async def shrink(self, is_urgent: bool, wal_bytes: int) -> None:
        """Give free pages back to the file system, and cut back a write-ahead log of that size."""
        free_pages, all_pages = await self._threads.on_reader(_page_counts)
        # New rows soon fill a few free pages, and to move pages for those would be wasted work.
        spare_pages = 0 if is_urgent else max(SPARE_PAGES, all_pages * _SPARE_SHARE)
        is_wasteful = free_pages > spare_pages
        if is_wasteful:
            await self._repeat(_shrink)
        if is_wasteful or wal_bytes > 2 * WAL_BYTES:
            await self._threads.on_writer(self._cut_files)

    async def _repeat(self, step: Step) -> None:
        has_more = True
        while has_more:
            outcome = await self._threads.on_writer(self._try, step)
            if outcome is None:
                await asyncio.sleep(_BACKLOG_WAIT_S)
            else:
                has_more = outcome

    def _try(self, step: Step) -> bool | None:
        """Commit a step, and return whether there is more to do. Return None if it has to wait."""
        for share in _SHARES:
            try:
                if self._checkpoint() > _BACKLOG_PAGES_MAX:
                    return None
                with self._writer.transaction() as db:
                    return step(db, share)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorname not in NO_ROOM:
                    raise
        raise StoreFullError("the disk has no room for even a small step of deleting")

    def _checkpoint(self) -> int:
        """Copy the log into the database, and return how many pages readers have kept from that."""
        ((_, logged, copied),) = self._writer.db.execute("PRAGMA wal_checkpoint(PASSIVE)")
        return int(logged - copied)

    def _cut_files(self) -> None:
        """A checkpoint truncates the database, and the commit after it the log.

        The limit is not left on, as large commits would then have to grow the log each time.
        """
        db = self._writer.db
        db.execute(f"PRAGMA journal_size_limit = {WAL_BYTES}").fetchall()
        try:
            self._try(lambda db, share: False)
        finally:
            db.execute("PRAGMA journal_size_limit = -1").fetchall()


def _as_json(names: list[str]) -> str:
    return msgspec.json.encode(names).decode()


def _hide(runs: str, run_count: int, db: sqlite3.Connection, share: float) -> bool:
    limit = max(int(run_count * share), 1)
    sql = f"""UPDATE runs SET state = '{DELETED}', fault = NULL WHERE id IN (
        SELECT id FROM runs WHERE id IN {_LISTED} AND state != '{DELETED}' LIMIT ?)"""
    return db.execute(sql, (runs, limit)).rowcount == limit < run_count


def _purge(runs: str, db: sqlite3.Connection, share: float) -> bool:
    rows = max(int(purging.STEP_ROWS * share), 1)
    values = {"runs": runs, "rows": rows, "bytes": purging.STEP_BYTES * share}
    for deletion in _DELETIONS:
        if db.execute(deletion, values).rowcount:
            return True
    sql = f"DELETE FROM runs WHERE id IN (SELECT id FROM runs WHERE id IN {_LISTED} LIMIT ?)"
    return db.execute(sql, (runs, rows)).rowcount == rows


def _page_counts(db: sqlite3.Connection) -> tuple[int, int]:
    return pragma(db, "freelist_count"), pragma(db, "page_count")


def _shrink(db: sqlite3.Connection, share: float) -> bool:
    pages_before = pragma(db, "page_count")
    pages_per_call = max(int(_SHRINK_PAGES_PER_CALL * share), 1)
    deadline = time.monotonic() + _SHRINK_S
    for _ in range(_SHRINK_PAGES // _SHRINK_PAGES_PER_CALL):
        db.execute(f"PRAGMA incremental_vacuum({pages_per_call})").fetchall()
        if time.monotonic() > deadline:
            break
    free_pages, all_pages = _page_counts(db)
    return free_pages > 0 and all_pages < pages_before
