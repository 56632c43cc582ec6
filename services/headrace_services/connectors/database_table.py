"""A lookup table in SQLite or PostgreSQL, which the operator names under `[tables]` in headrace.toml.

The whole table is cached in memory. The first lookup after the cache has expired reads it again.
Records are fetched and converted a few megabytes at a time.
"""

import asyncio
import sqlite3
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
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
from headrace_engine.rows.tables import Table
from headrace_engine.workflow.lookup_tables import TableError
from headrace_services.connectors.database_types import (
    Converter,
    postgres_reading,
    prepare_connection,
    sqlite_converters,
)
from headrace_services.connectors.kinds import Connector
from headrace_services.connectors.table_parts import TableParts, TableTooLargeError
from headrace_services.formats.bare_times import with_zone
from headrace_services.formats.declared import Declared

ROWS_MAX = 5_000_000
_TIMEOUT_S = 60
FIRST_FETCH_ROWS = 1024
_FETCH_ROWS_MAX = 2**14
_FETCH_BYTES = 2**22
_SQLITE_TYPES = "SELECT name, type FROM pragma_table_xinfo(?)"


class _ReadError(Exception):
    """A database could not give the table."""

    def __init__(self, reason: str, kind: Kind = "unavailable", is_absent: bool = False) -> None:
        """`is_absent` means that no usable table is there, as opposed to its being out of reach."""
        super().__init__(reason)
        self.kind = kind
        self.is_absent = is_absent


class _Failure(NamedTuple):
    """The latest read that failed."""

    until: float
    """Those who ask before this monotonic time share the failure."""
    error: Callable[[], TableError]


class _Cached(NamedTuple):
    """The rows, and the monotonic time until which they serve."""

    rows: Table
    fresh_until: float


class _Loader:
    """Converts a driver's records into a table."""

    def __init__(self, parts: TableParts, zone: str) -> None:
        self._parts = parts
        self._declared = Declared(timezone=zone)
        self._names: Sequence[str] = ()
        self._converters: list[list[Converter]] = []
        """For each column: the converter in use, and those to fall back on."""

    def start(self, names: Sequence[str], converters: Iterable[Sequence[Converter]]) -> None:
        self._names = names
        self._converters = [list(each) for each in converters]

    @property
    def fetch_rows(self) -> int:
        """How many records to fetch next."""
        parts = self._parts
        if not parts.row_count:
            return FIRST_FETCH_ROWS
        return min(_FETCH_BYTES * parts.row_count // parts.size_bytes + 1, _FETCH_ROWS_MAX)

    def add(self, records: Sequence[Sequence[Any]]) -> bool:
        """Add records, or return False if a column has changed type, so that the read must begin again."""
        if self._parts.row_count + len(records) > ROWS_MAX:
            raise TableTooLargeError(f"it has over {ROWS_MAX:,} rows, which is the limit")
        columns = {}
        for index, (name, converters) in enumerate(zip(self._names, self._converters, strict=True)):
            values = [record[index] for record in records]
            try:
                while (column := converters[0](values)) is None:
                    del converters[0]
                    if self._parts.row_count:
                        self._parts.clear()
                        return False
            except ValueError as error:
                raise _ReadError(f"the column {name!r}: {error}", "error") from None
            columns[name] = column
        imported = imported_columns(with_zone(pa.table(columns), self._declared))
        self._parts.add(tables.stamped(pa.table(imported), 0))
        return True


class DatabaseTable:
    """A callable that returns a database table's rows. It blocks, and any thread may call it."""

    def __init__(self, name: str, read: Callable[[_Loader], None], fresh_s: float) -> None:
        """`fresh_s` is how long the result of `read` is cached."""
        self._name = name
        self._read = read
        self._fresh_s = fresh_s
        self._lock = threading.Lock()
        self._by_zone: dict[str, _Cached] = {}
        """By the zone that is declared for bare times."""
        self._failure: _Failure | None = None

    def __call__(self, declaration: Stream | None, memory_bytes: int = sys.maxsize) -> Table:
        """Return the rows, or raise `TableError`. Of a declaration, only the time zone counts."""
        asked_at = time.monotonic()
        zone = declaration.timezone if declaration else ""
        with self._lock:
            cached = self._by_zone.get(zone)
            if cached and asked_at < cached.fresh_until:
                return cached.rows
            if not (self._failure and asked_at < self._failure.until):
                parts = TableParts(memory_bytes, cached.rows if cached else None)
                try:
                    self._read(_Loader(parts, zone))
                except (_ReadError, TableTooLargeError) as error:
                    self._failure = self._failure_of(error)
                else:
                    rows = parts.joined(tables.concat_unmarked)
                    self._by_zone[zone] = _Cached(rows, time.monotonic() + self._fresh_s)
                    return rows
            raise self._failure.error()

    def _failure_of(self, error: _ReadError | TableTooLargeError) -> _Failure:
        """A failure is shared by those who have waited for its read. One of size is cached as rows are."""
        message = f"cannot read the table {self._name!r}: {error}"
        if isinstance(error, TableTooLargeError):
            refusal = partial(TableError, self._name, "error", message, error.hint)
            return _Failure(time.monotonic() + self._fresh_s, refusal)
        hint = "see [tables] in headrace.toml"
        may_be_misnamed = error.is_absent and not self._by_zone
        failure = partial(TableError, self._name, error.kind, message, hint, may_be_misnamed)
        return _Failure(time.monotonic(), failure)


def _select(table: str, columns: str = "*") -> str:
    name = ".".join(map(named, table.split(".", 1)))
    return f"SELECT {columns} FROM {name} LIMIT {ROWS_MAX + 1}"


def from_sqlite(path: Path, table: str, loader: _Loader) -> None:
    """Read a table or a view from a SQLite file, which is opened read-only."""
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
            cursor = db.execute(_select(table))
            names = [column[0] for column in cursor.description]
            types = dict(db.execute(_SQLITE_TYPES, [table.split(".", 1)[-1]]))
            loader.start(names, (sqlite_converters(types.get(name, "")) for name in names))
            while True:
                count = loader.fetch_rows
                records = cursor.fetchmany(count)
                if not loader.add(records):
                    cursor.execute(_select(table))
                elif len(records) < count:
                    return
    except sqlite3.Error as error:
        raise _ReadError(str(error), is_absent=not _is_locked(error)) from None


def _is_locked(error: sqlite3.Error) -> bool:
    try:
        primary_code = error.sqlite_errorcode & 0xFF
    except AttributeError:  # An error that Python's module raises by itself has no code.
        return False
    return primary_code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)


def from_postgres(connector: Connector, table: str, loader: _Loader) -> None:
    """Read a table or a view from PostgreSQL. The calling thread must have no event loop."""
    import asyncpg

    async def read() -> None:
        db = await asyncpg.connect(connector.url, timeout=10, command_timeout=_TIMEOUT_S)
        try:
            await prepare_connection(db)
            attributes = (await db.prepare(_select(table))).get_attributes()
            names = [column.name for column in attributes]
            readings = [postgres_reading(column.type.name) for column in attributes]
            selected = [r.sql.format(named(n)) for n, r in zip(names, readings, strict=True)]
            loader.start(names, (reading.converters for reading in readings))
            sql = _select(table, ", ".join(selected))
            await db.transaction().start()  # A cursor needs one.
            cursor = await db.cursor(sql)
            while True:
                count = loader.fetch_rows
                records = await cursor.fetch(count)
                if not loader.add(records):
                    cursor = await db.cursor(sql)
                elif len(records) < count:
                    return
        finally:
            db.terminate()

    try:
        asyncio.run(read())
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
