"""A lookup table in SQLite or PostgreSQL, which the operator names under `[tables]` in headrace.toml.

The whole table is cached in memory. The first lookup after the cache has expired reads it again.
"""

import asyncio
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from headrace_broker.faults import Kind
from headrace_dscl.elements.document import Stream
from headrace_dscl.expressions.sql import named
from headrace_engine.rows import tables
from headrace_engine.rows.importing import imported_columns
from headrace_engine.rows.tables import Column, Table
from headrace_engine.workflow.lookup_tables import TableError
from headrace_services.connectors.database_types import (
    Values,
    postgres_reading,
    prepare_connection,
    sqlite_column,
)
from headrace_services.connectors.kinds import Connector
from headrace_services.formats.bare_times import with_zone
from headrace_services.formats.declared import Declared

ROWS_MAX = 5_000_000
_TIMEOUT_S = 60
_SQLITE_TYPES = "SELECT name, type FROM pragma_table_xinfo(?)"


class _ReadError(Exception):
    """A database could not give the table."""

    def __init__(self, reason: str, kind: Kind = "unavailable", is_absent: bool = False) -> None:
        """`is_absent` means that no usable table is there, as opposed to its being out of reach."""
        super().__init__(reason)
        self.kind = kind
        self.is_absent = is_absent


class _Failure(NamedTuple):
    """The latest read that failed, and the monotonic time at which it did."""

    at: float
    error: _ReadError


class DatabaseTable:
    """A callable that returns a database table's rows. It blocks, and any thread may call it."""

    def __init__(self, name: str, read: Callable[[], Table], fresh_s: float) -> None:
        """`fresh_s` is how long the result of `read` is cached."""
        self._name = name
        self._read = read
        self._fresh_s = fresh_s
        self._lock = threading.Lock()
        self._fresh_until = 0.0
        self._rows: Table | None = None
        """The rows in the database's own types."""
        self._by_zone: dict[str, Table] = {}
        """The rows in the types of streams, by the zone that is declared for bare times."""
        self._failure: _Failure | None = None

    def __call__(self, declaration: Stream | None) -> Table:
        """Return the rows, or raise `TableError`. Of a declaration, only the time zone counts."""
        asked_at = time.monotonic()
        with self._lock:
            # A caller that has waited for another's read shares that read's failure.
            if self._failure and self._failure.at > asked_at:
                raise self._table_error(self._failure.error)
            if time.monotonic() >= self._fresh_until:
                try:
                    self._refresh()
                except _ReadError as error:
                    self._failure = _Failure(time.monotonic(), error)
                    raise self._table_error(error) from None
            zone = declaration.timezone if declaration else ""
            if zone not in self._by_zone:
                columns = imported_columns(with_zone(self._rows, Declared(timezone=zone)))
                self._by_zone[zone] = tables.stamped(pa.table(columns), 0)
            return self._by_zone[zone]

    def _refresh(self) -> None:
        """Read the table again. If it is unchanged, callers go on getting the same object."""
        rows = self._read()
        if self._rows is None or not self._rows.equals(rows):
            self._rows = rows
            self._by_zone = {}
        self._fresh_until = time.monotonic() + self._fresh_s

    def _table_error(self, error: _ReadError) -> TableError:
        message = f"cannot read the table {self._name!r}: {error}"
        hint = "see [tables] in headrace.toml"
        may_be_misnamed = error.is_absent and self._rows is None
        return TableError(self._name, error.kind, message, hint, may_be_misnamed)


def _table_of(
    names: Sequence[str],
    converters: Sequence[Callable[[Values], Column]],
    records: Sequence[Sequence[Any]],
) -> Table:
    """Make a table of a driver's records, with a name and a converter for each column."""
    if len(records) > ROWS_MAX:
        raise _ReadError(f"it has over {ROWS_MAX:,} rows", is_absent=True)
    columns = {}
    for index, (name, convert) in enumerate(zip(names, converters, strict=True)):
        try:
            columns[name] = convert([record[index] for record in records])
        except ValueError as error:
            raise _ReadError(f"the column {name!r}: {error}", "error") from None
    return pa.table(columns)


def _select(table: str, columns: str = "*") -> str:
    name = ".".join(map(named, table.split(".", 1)))
    return f"SELECT {columns} FROM {name} LIMIT {ROWS_MAX + 1}"


def from_sqlite(path: Path, table: str) -> Table:
    """Read a table or a view from a SQLite file, which is opened read-only."""
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
            cursor = db.execute(_select(table))
            names = [column[0] for column in cursor.description]
            records = cursor.fetchall()
            types = dict(db.execute(_SQLITE_TYPES, [table.split(".", 1)[-1]]))
    except sqlite3.Error as error:
        raise _ReadError(str(error), is_absent=not _is_locked(error)) from None
    converters = [partial(sqlite_column, declared_type=types.get(name, "")) for name in names]
    return _table_of(names, converters, records)


def _is_locked(error: sqlite3.Error) -> bool:
    try:
        primary_code = error.sqlite_errorcode & 0xFF
    except AttributeError:  # An error that Python's module raises by itself has no code.
        return False
    return primary_code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)


def from_postgres(connector: Connector, table: str) -> Table:
    """Read a table or a view from PostgreSQL. The calling thread must have no event loop."""
    import asyncpg

    async def read() -> Table:
        db = await asyncpg.connect(connector.url, timeout=10, command_timeout=_TIMEOUT_S)
        try:
            await prepare_connection(db)
            attributes = (await db.prepare(_select(table))).get_attributes()
            names = [column.name for column in attributes]
            readings = [postgres_reading(column.type.name) for column in attributes]
            selected = [r.sql.format(named(n)) for n, r in zip(names, readings, strict=True)]
            records = await db.fetch(_select(table, ", ".join(selected)))
            return _table_of(names, [reading.convert for reading in readings], records)
        finally:
            db.terminate()

    try:
        return asyncio.run(read())
    except (
        asyncpg.PostgresError,
        asyncpg.InterfaceError,
        asyncpg.InternalClientError,
        OSError,
        OverflowError,
        ValueError,
    ) as error:
        reason = connector.secrets.hide_text(str(error) or "it took too long")
        denied = asyncpg.InvalidAuthorizationSpecificationError, asyncpg.InsufficientPrivilegeError
        if isinstance(error, denied):
            raise _ReadError(reason, "denied") from None
        # A malformed URL and a certificate that does not verify are each a ValueError.
        absent = asyncpg.SyntaxOrAccessError, asyncpg.InvalidCatalogNameError, ValueError
        raise _ReadError(reason, is_absent=isinstance(error, absent)) from None
