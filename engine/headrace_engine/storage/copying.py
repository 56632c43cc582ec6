"""Copies a store from PostgreSQL to SQLite and back.

A backup always holds a SQLite database, so it can be restored to either kind of store. A copy reads
the rows of one store, and writes them to the other as ordinary transactions of a bounded size.
"""

import sqlite3
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing
from pathlib import Path
from typing import Any

from headrace_engine.storage import (
    BatchRecord,
    Changes,
    RunRecord,
    StoreError,
    postgres_rows,
    sqlite_tail,
    unpack_attempts,
)
from headrace_engine.storage.directory import DATABASE, SEGMENTS, TAIL
from headrace_engine.storage.lease import Database
from headrace_engine.storage.postgres_rows import ENTRY, ItemName
from headrace_engine.storage.sqlite import SqliteStore

_TRANSACTION_BYTES = 2**23
_ROW_OVERHEAD_BYTES = 200


async def to_sqlite(database: Database, epoch: int, file: Path) -> None:
    """Write one snapshot of a PostgreSQL store to a SQLite file. Segments are not copied."""
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        async with (
            aclosing(SqliteStore(Path(folder))) as copy,
            database.connection() as db,
            db.transaction(isolation="repeatable_read", readonly=True),
        ):
            pending = _PendingRows()
            async for table, row in _postgres_rows(db):
                pending.add(table, row)
                if pending.is_full:
                    await copy.commit(pending.changes)
                    pending = _PendingRows()
            await copy.commit(pending.changes)
            await copy.copy_to(file)
    with closing(sqlite3.connect(file)) as sqlite, sqlite:
        sqlite.execute("UPDATE owner SET epoch = ?", (epoch,))


async def from_sqlite(directory: Path, database: Database) -> None:
    """Create a PostgreSQL store from a data directory, which must be in the present format.

    The copy is one transaction, so the new store appears whole or not at all.
    """
    with closing(sqlite3.connect(directory / DATABASE)) as sqlite:
        async with aclosing(database), database.connection() as db, db.transaction():
            if await database.has_store(db):
                raise StoreError("that database holds a store already; restore into a new one")
            segment_store = await database.create_store(db)
            (epoch,) = sqlite.execute("SELECT epoch FROM owner").fetchone()
            await db.execute("UPDATE headrace.owner SET epoch = $1", epoch)
            for changes in _sqlite_contents(sqlite, directory):
                await postgres_rows.apply(db, epoch, changes)
            for path in (directory / SEGMENTS).glob("*/*"):
                segment_store.write(f"{path.parent.name}/{path.name}", path.read_bytes())


class _PendingRows:
    """Collects copied rows into a `Changes`, and estimates its size."""

    def __init__(self) -> None:
        self.changes = Changes()
        self._size_bytes = 0

    @property
    def is_full(self) -> bool:
        return self._size_bytes > _TRANSACTION_BYTES

    def add(self, table: str, row: Any) -> None:
        """Add a row of one of the tables in schema.sql."""
        match table:
            case "documents":
                digest, source = row
                self.changes.documents[digest] = source
            case "runs":
                record = RunRecord(*row)
                self.changes.runs[record.id] = record
            case "attempts":
                run, slot, packed = row
                self.changes.attempts += unpack_attempts(run, [(slot, packed)])
            case "batches":
                self.changes.batches.append(BatchRecord(*row))
            case "entries":
                owner, key, value = row
                self.changes.entries[owner, key] = value
            case "cells":
                owner, key, value = row
                self.changes.keyed_state[owner, key] = value
        self._size_bytes += _ROW_OVERHEAD_BYTES
        self._size_bytes += sum(len(column) for column in row if isinstance(column, bytes))


async def _postgres_rows(db: Any) -> AsyncIterator[tuple[str, Any]]:
    """Yield every row of a PostgreSQL store, with the table and the columns of schema.sql."""
    for table in "documents", "runs", "attempts", "batches":
        prefetch = 8 if table == "batches" else 256
        async for row in db.cursor(f"SELECT * FROM headrace.{table}", prefetch=prefetch):
            yield table, row
    async for name, value in db.cursor("SELECT * FROM headrace.items", prefetch=64):
        item = ItemName.parse(name)
        table = "entries" if item.kind == ENTRY else "cells"
        yield table, (item.owner, item.key, value)


def _sqlite_rows(sqlite: sqlite3.Connection, directory: Path) -> Iterator[tuple[str, Any]]:
    """Yield every row of a SQLite store with its table, as if all batches were inline."""
    for table in "documents", "runs", "attempts", "entries", "cells", "batches":
        for row in sqlite.execute(f"SELECT * FROM {table}"):
            yield table, row
    for batch in sqlite_tail.batches_in_files(sqlite, directory / TAIL):
        yield "batches", batch


def _sqlite_contents(sqlite: sqlite3.Connection, directory: Path) -> Iterator[Changes]:
    """Yield all the rows of a SQLite store, a bounded amount at a time."""
    pending = _PendingRows()
    for table, row in _sqlite_rows(sqlite, directory):
        pending.add(table, row)
        if pending.is_full:
            yield pending.changes
            pending = _PendingRows()
    yield pending.changes
