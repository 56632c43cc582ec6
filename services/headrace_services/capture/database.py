"""A table of the operator's in SQLite or PostgreSQL. It is held in memory, and read again now and then."""

import asyncio
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from headrace_broker.faults import failed
from headrace_dscl.expressions.sql import named
from headrace_engine.rows import tables
from headrace_engine.rows.tables import Table
from headrace_services.connectors.kinds import Connector

ROWS_MAX = 5_000_000
_TIMEOUT_S = 60
Read = tuple[list[str], Sequence[Sequence[Any]]]


class DatabaseTable:
    def __init__(self, name: str, read: Callable[[], Read], fresh_s: float) -> None:
        self._name, self._read, self._fresh_s = name, read, fresh_s
        self._lock, self._until = threading.Lock(), 0.0
        self._rows: Table = None

    def __call__(self, declaration: object) -> Table:
        with self._lock:
            if time.monotonic() >= self._until:
                try:
                    names, records = self._read()
                    if len(records) > ROWS_MAX:
                        raise OSError(f"it has over {ROWS_MAX:,} rows")
                except OSError as error:
                    message = f"cannot read the table {self._name!r}: {error}"
                    raise failed("unavailable", message, "see [tables] in headrace.toml") from None
                columns = [_column([record[n] for record in records]) for n in range(len(names))]
                rows = tables.stamped(tables.normalise(pa.table(columns, names)), 0)
                if self._rows is None or not self._rows.equals(rows):
                    self._rows = rows
                self._until = time.monotonic() + self._fresh_s
            return self._rows


def _column(values: list[Any]) -> Any:
    """In SQLite each value has a type of its own, and PostgreSQL has types that Arrow lacks."""
    try:
        found = pa.array(values)
        if not isinstance(found.type, pa.BaseExtensionType):
            return found
    except (pa.ArrowException, OverflowError):
        pass
    return tables.column_of(msgspec.to_builtins(values, enc_hook=str))


def _select(table: str) -> str:
    name = ".".join(map(named, table.split(".", 1)))
    return f"SELECT * FROM {name} LIMIT {ROWS_MAX + 1}"


def from_sqlite(path: Path, table: str) -> Read:
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
            cursor = db.execute(_select(table))
            return [about[0] for about in cursor.description], cursor.fetchall()
    except sqlite3.Error as error:
        raise OSError(error) from None


def from_postgres(connector: Connector, table: str) -> Read:
    import asyncpg

    async def read() -> Read:
        db = await asyncpg.connect(connector.url, timeout=10, command_timeout=_TIMEOUT_S)
        try:
            statement = await db.prepare(_select(table))
            return [column.name for column in statement.get_attributes()], await statement.fetch()
        finally:
            db.terminate()

    try:
        return asyncio.run(read())
    except (asyncpg.PostgresError, asyncpg.InterfaceError, OSError, ValueError) as error:
        raise OSError(connector.secrets.hide_text(str(error) or "it took too long")) from None
