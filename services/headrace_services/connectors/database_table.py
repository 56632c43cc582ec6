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

from headrace_broker.faults import Kind
from headrace_dscl.expressions.sql import named
from headrace_engine.rows import tables
from headrace_engine.rows.tables import Table
from headrace_engine.workflow.lookup_tables import TableError
from headrace_services.connectors.kinds import Connector

ROWS_MAX = 5_000_000
_TIMEOUT_S = 60
Read = tuple[list[str], Sequence[Sequence[Any]]]


class _ReadError(Exception):
    def __init__(self, reason: str, kind: Kind = "unavailable", is_absent: bool = False) -> None:
        """`is_absent`: no table that can be used is there, as opposed to being out of reach."""
        super().__init__(reason)
        self.kind = kind
        self.is_absent = is_absent


class DatabaseTable:
    def __init__(self, name: str, read: Callable[[], Read], fresh_s: float) -> None:
        self._name = name
        self._read = read
        self._fresh_s = fresh_s
        self._lock = threading.Lock()
        self._until = 0.0
        self._rows: Table = None
        self._failure: tuple[float, _ReadError] | None = None

    def __call__(self, declaration: object) -> Table:
        asked = time.monotonic()
        with self._lock:
            # Those who have waited for a read that failed share its failure.
            if self._failure and self._failure[0] > asked:
                raise self._explained(self._failure[1])
            if time.monotonic() >= self._until:
                try:
                    self._refresh()
                except _ReadError as error:
                    self._failure = time.monotonic(), error
                    raise self._explained(error) from None
            return self._rows

    def _refresh(self) -> None:
        names, records = self._read()
        if len(records) > ROWS_MAX:
            raise _ReadError(f"it has over {ROWS_MAX:,} rows", is_absent=True)
        columns = [_column([record[n] for record in records]) for n in range(len(names))]
        rows = tables.stamped(tables.normalise(pa.table(columns, names)), 0)
        if self._rows is None or not self._rows.equals(rows):
            self._rows = rows
        self._until = time.monotonic() + self._fresh_s

    def _explained(self, error: _ReadError) -> TableError:
        message = f"cannot read the table {self._name!r}: {error}"
        hint = "see [tables] in headrace.toml"
        may_be_misnamed = error.is_absent and self._rows is None
        return TableError(self._name, error.kind, message, hint, may_be_misnamed)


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
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        is_locked = primary_code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)
        raise _ReadError(str(error), is_absent=not is_locked) from None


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
    except (
        asyncpg.PostgresError,
        asyncpg.InterfaceError,
        asyncpg.InternalClientError,
        OSError,
        ValueError,
    ) as error:
        reason = connector.secrets.hide_text(str(error) or "it took too long")
        denied = asyncpg.InvalidAuthorizationSpecificationError, asyncpg.InsufficientPrivilegeError
        if isinstance(error, denied):
            raise _ReadError(reason, "denied") from None
        # A malformed URL and a certificate that does not verify are each a ValueError.
        absent = asyncpg.SyntaxOrAccessError, asyncpg.InvalidCatalogNameError, ValueError
        raise _ReadError(reason, is_absent=isinstance(error, absent)) from None
