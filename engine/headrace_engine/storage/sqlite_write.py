"""Transactions, and the SQLite statements that apply a `Changes`. This is the hot path of every commit.

Rows are written many to a statement: `{}` in a statement stands for a list of rows.
"""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from headrace_engine.storage import Changes, StoreError, commit_count, pack_attempt
from headrace_engine.storage.commit_count import CommitCount
from headrace_engine.storage.sqlite_open import create_tail_tables, pragma

SPARE_PAGES = 2048
"""This many free pages are no reason to shrink the file."""
_LOG_PAGES = 1000
"""SQLite's default for the size of the write-ahead log at which it makes a checkpoint."""
_SHORT_LOG_PAGES = 64
_ROWS_PER_STATEMENT = 512
_SMALL_ROWS = 1024
_SMALL_BYTES = 2**16
_UPSERT = (
    "INSERT INTO {table} VALUES {{}} ON CONFLICT (owner, key) DO UPDATE SET value = excluded.value"
)
_DELETE = "DELETE FROM {table} WHERE (owner, key) IN (SELECT column1, column2 FROM (VALUES {{}}))"
LAST_CODE_POINT = "\U0010ffff"


class Writer:
    """The connection that writes. Each of its transactions checks the epoch and counts as a commit."""

    def __init__(
        self, db: sqlite3.Connection, directory: Path, epoch: int, commits: CommitCount
    ) -> None:
        self.db = db
        self._directory = directory
        self._epoch = epoch
        self._commits = commits

    @property
    def next_commit(self) -> int:
        """The number of the open transaction, or else of the next one."""
        return self._commits.count + 1

    def check_epoch(self) -> None:
        if self.db.execute("SELECT epoch FROM owner").fetchall() != [(self._epoch,)]:
            raise StoreError(f"another process has taken over the store in {self._directory}")

    def begin(self, changes: Changes) -> None:
        """Begin a transaction, and write all of the changes but those to batches."""
        self.db.execute("BEGIN IMMEDIATE")
        self.check_epoch()
        _apply(self.db, changes, self.next_commit)

    def commit(self) -> None:
        self.db.commit()
        self._commits.add_one()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            self.begin(Changes())
            yield self.db
            self.commit()
        except BaseException:
            self.db.rollback()
            raise

    def economise(self, is_short: bool) -> None:
        """While disk space is short, keep the write-ahead log from growing, by reusing it early."""
        pages = _SHORT_LOG_PAGES if is_short else _LOG_PAGES
        self.db.execute(f"PRAGMA wal_autocheckpoint = {pages}").fetchall()
        if is_short:
            with suppress(sqlite3.OperationalError):  # The database may have no room to grow.
                self.db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def shrink(self, is_thorough: bool = False) -> None:
        """Give free pages back to the file system: all of them, or else only if they are many."""
        free_pages = pragma(self.db, "freelist_count")
        all_pages = pragma(self.db, "page_count")
        if is_thorough:
            self.db.execute("PRAGMA incremental_vacuum").fetchall()
        # Shrinking moves the pages that are in use, so wait until they are the lesser part.
        elif free_pages > max(SPARE_PAGES, all_pages // 2):
            self.db.execute(
                f"PRAGMA incremental_vacuum({free_pages - SPARE_PAGES // 2})"
            ).fetchall()


def is_small(changes: Changes) -> bool:
    """Return whether these changes are quick enough to apply on the event loop's thread."""
    if changes.cleared or changes.dropped or changes.trimmed or changes.format:
        return False
    row_count = len(changes.entries) + len(changes.keyed_state)
    row_count += len(changes.attempts) + len(changes.batches)
    if row_count > _SMALL_ROWS:
        return False
    values = chain(
        changes.entries.values(),
        changes.keyed_state.values(),
        changes.documents.values(),
        (attempt.result for attempt in changes.attempts),
    )
    return sum(len(value or b"") for value in values) <= _SMALL_BYTES


def _apply(db: sqlite3.Connection, changes: Changes, commit_number: int) -> None:
    """Write the changes, and the new count of commits, in the caller's open transaction."""
    execute_rows(db, "INSERT OR IGNORE INTO documents VALUES {}", list(changes.documents.items()))
    execute_rows(db, "REPLACE INTO runs VALUES {}", list(changes.runs.values()))
    attempts = [(one.run, one.slot, _blob(pack_attempt(one))) for one in changes.attempts]
    execute_rows(db, "REPLACE INTO attempts VALUES {}", attempts)

    for prefix in changes.cleared:
        sql = "DELETE FROM cells WHERE owner >= ? AND owner < ?"
        db.execute(sql, (prefix, prefix + LAST_CODE_POINT))
    for owner, prefix in changes.dropped:
        sql = "DELETE FROM entries WHERE owner = ? AND key >= ? AND key < ?"
        db.execute(sql, (owner, prefix, prefix + LAST_CODE_POINT))

    _write_values(db, "entries", changes.entries | {commit_count.ENTRY_KEY: b"%d" % commit_number})
    if changes.keyed_state:
        _write_values(db, "cells", changes.keyed_state)

    if changes.format:
        create_tail_tables(db)
        db.execute(f"PRAGMA user_version = {changes.format}")


def _write_values(
    db: sqlite3.Connection, table: str, values: Mapping[tuple[str, str], bytes | None]
) -> None:
    """Set values by owner and key, in the table of entries or of keyed state. None deletes."""
    deleted = [key for key, value in values.items() if value is None]
    execute_rows(db, _DELETE.format(table=table), deleted)
    written = [(*key, _blob(value)) for key, value in values.items() if value is not None]
    execute_rows(db, _UPSERT.format(table=table), written)


def execute_rows(db: sqlite3.Connection, statement: str, rows: Sequence[tuple[Any, ...]]) -> None:
    """Execute a statement for all of these rows, many rows at a time.

    `executemany` releases the GIL for each row, and beside a busy event loop it takes up to 5 ms to
    get it back. Each chunk's size is a power of two, which keeps the prepared statements few.
    """
    done = 0
    while done < len(rows):
        largest_power_of_two = 1 << ((len(rows) - done).bit_length() - 1)
        count = min(_ROWS_PER_STATEMENT, largest_power_of_two)
        sql = _with_placeholders(statement, len(rows[0]), count)
        db.execute(sql, tuple(chain.from_iterable(rows[done : done + count])))
        done += count


@cache
def _with_placeholders(statement: str, column_count: int, row_count: int) -> str:
    row = f"({','.join('?' * column_count)})"
    return statement.format(",".join([row] * row_count))


def _blob(value: bytes) -> bytes | bytearray:
    """Return the value in the type that binds fastest.

    For `bytes`, sqlite3 looks for an adapter, which takes longer than copying a short value.
    """
    return bytearray(value) if len(value) < 1024 else value
