"""Between SQLite and PostgreSQL. A backup is always the former, so it restores to either."""

import sqlite3
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing
from pathlib import Path
from typing import Any

from headrace_engine.storage import BatchRecord, Changes, RunRecord, StoreError, attempts_of
from headrace_engine.storage.directory import DATABASE, SEGMENTS
from headrace_engine.storage.lease import Database
from headrace_engine.storage.postgres import apply, row_of
from headrace_engine.storage.sqlite import SqliteStore

_COPY_BYTES = 2**23


async def to_sqlite(database: Database, epoch: int, file: Path) -> None:
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        async with (
            aclosing(SqliteStore(Path(folder))) as copy,
            database.connection() as db,
            db.transaction(isolation="repeatable_read", readonly=True),
        ):
            changes, size = Changes(), 0
            async for table, row in _rows(db):
                size += _add(changes, table, row)
                if size > _COPY_BYTES:
                    await copy.commit(changes)
                    changes, size = Changes(), 0
            await copy.commit(changes)
        with closing(sqlite3.connect(Path(folder, DATABASE))) as lite, lite:
            lite.execute("UPDATE owner SET epoch = ?", (epoch,))
        Path(folder, DATABASE).rename(file)


async def from_sqlite(copy: Path, database: Database) -> None:
    """Make a store of a data directory in the present format. It is there whole or not at all."""
    with closing(sqlite3.connect(copy / DATABASE)) as lite:
        async with aclosing(database), database.connection() as db, db.transaction():
            if await database.is_made(db):
                raise StoreError("that database holds a store already; restore into a new one")
            segment_store = await database.make(db)
            (epoch,) = lite.execute("SELECT epoch FROM owner").fetchone()
            await db.execute("UPDATE headrace.owner SET epoch = $1", epoch)
            for changes in _contents(lite):
                await apply(db, epoch, changes)
            for path in (copy / SEGMENTS).glob("*/*"):
                segment_store.write(f"{path.parent.name}/{path.name}", path.read_bytes())


async def _rows(db: Any) -> AsyncIterator[tuple[str, Any]]:
    for table in "documents", "runs", "attempts", "batches":
        async for row in db.cursor(
            f"SELECT * FROM headrace.{table}", prefetch=8 if table == "batches" else 256
        ):
            yield table, row
    async for name, value in db.cursor("SELECT * FROM headrace.items", prefetch=64):
        yield row_of(name, value)


def _add(changes: Changes, table: str, row: Any) -> int:
    """A row of a table of schema.sql. Gives about its size."""
    match table:
        case "documents":
            changes.documents[row[0]] = row[1]
        case "runs":
            changes.runs[row[0]] = RunRecord(*row)
        case "attempts":
            changes.attempts += attempts_of(row[0], [(row[1], row[2])])
        case "batches":
            changes.batches.append(BatchRecord(*row))
        case "entries":
            changes.entries[row[0], row[1]] = row[2]
        case "cells":
            changes.keyed_state[row[0], row[1]] = row[2]
    return 200 + sum(len(value) for value in row if isinstance(value, bytes))


def _contents(lite: sqlite3.Connection) -> Iterator[Changes]:
    changes, size = Changes(), 0
    for table in "documents", "runs", "attempts", "entries", "cells", "batches":
        for row in lite.execute(f"SELECT * FROM {table}"):
            if (size := size + _add(changes, table, row)) > _COPY_BYTES:
                yield changes
                changes, size = Changes(), 0
    yield changes
