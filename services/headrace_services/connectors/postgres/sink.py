"""The PostgreSQL sink. Every write is an upsert, so a repeat after a crash changes nothing.

Each batch is one transaction. When a row makes the batch fail, the batch is bisected in savepoints
until the faulty rows are isolated, and those rows become dead letters. An absent field gets
the column's default, and a null field is NULL.

`table.py` reads and changes the table's schema, `column_types.py` chooses types and spells values,
`statements.py` builds the SQL, `errors.py` decides whether a row caused an error, and `restore.py`
protects rows that another copy of the store has written.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack
from functools import reduce
from itertools import pairwise
from typing import Any

import asyncpg
import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import columns, event_json, jsonrows, null_padding, tables
from headrace_engine.rows.tables import ARRIVED, AS_OF, IDENTITY, RETRACTED, Column, Table
from headrace_engine.storage.hosts import Hosts
from headrace_engine.storage.keys import SinkKey
from headrace_services.connectors.context import BATCH_MESSAGES, ConnectorError
from headrace_services.connectors.postgres.column_types import narrowed, sql_type, wider_type
from headrace_services.connectors.postgres.errors import (
    RowError,
    is_row_error,
    is_transient,
    savepoint,
)
from headrace_services.connectors.postgres.restore import ALWAYS, RestoreGuard
from headrace_services.connectors.postgres.statements import (
    ROW_TIME,
    ROW_TIME_SQL,
    START,
    Statements,
)
from headrace_services.connectors.postgres.table import ID, STATEMENT_TIMEOUT, TargetTable
from headrace_services.connectors.sink_context import OFFSET, SinkTaskContext, row_ids

_CONNECT_S = 10
_WAIT_S = 60
_ROW_BY_ROW_MAX = 8
"""Up to this many rows are retried singly: if many are faulty, bisecting nearly doubles the work.
"""
_BEGIN = f"""
SET CONSTRAINTS ALL IMMEDIATE; -- Or no row could be blamed.
SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off';
SELECT set_config('lock_timeout', '10s', true) WHERE current_setting('lock_timeout') = '0';
SELECT set_config('statement_timeout', '{STATEMENT_TIMEOUT}', true) WHERE current_setting('statement_timeout') = '0'"""
_IS_NULL = tables.HIDDEN + "is null: "
"""Starts the name of a hidden column that tells in which rows a column is to be set to NULL."""
_PROTECTED = (
    "it would change a row that was written after this store's backup, or by another copy of it"
)


class _Writer:
    """Writes a stream's batches over one connection."""

    def __init__(
        self, context: SinkTaskContext, db: Any, connect: Callable[[], Awaitable[Any]]
    ) -> None:
        self._context = context
        self._db = db
        self._table = TargetTable(db, context.target)
        self._guard = RestoreGuard(context, db, self._table, connect)
        self._refused: dict[int, str] = {}
        """The reason, by offset, why each refused event of the current batch is a dead letter."""

    async def _begin(self) -> None:
        await self._db.execute(_BEGIN)
        # The transaction of a process that has just crashed may still be committing.
        await self._db.execute("SELECT pg_advisory_xact_lock(hashtext($1))", self._context.name)

    async def open(self) -> None:
        """Create the table if it is missing, and check for writes by another copy of the store."""
        async with self._db.transaction():
            await self._begin()
            await self._table.create_if_missing()
            await self._table.refresh()
            await self._guard.open()

    async def write(self, offset: int, events: Table) -> None:
        """Write a batch that begins at `offset` in one transaction, and then record its dead
        letters.
        """
        context = self._context
        self._refused = {}
        known = context.tree.get(SinkKey.COLUMNS, list[str]) or []
        async with self._db.transaction():
            await self._begin()
            await self._table.refresh()
            rows = await self._with_keys(self._as_rows(offset, events))
            for part, written in _by_columns_so_far(rows, known):
                await self._write_or_bisect(part, written)
            await self._guard.record_batch(offset + events.num_rows - 1)
        await self._guard.record_commit()
        new = (set(_given_columns(rows)) & set(self._table.columns)) - set(known)
        if new:
            context.tree.set(SinkKey.COLUMNS, [*known, *sorted(new)])
        for number, reason in sorted(self._refused.items()):
            context.refuse(number, event_json.json_lines(events.slice(number - offset, 1)), reason)

    def _refuse(self, rows: Table, unwanted: Column, reason: str) -> Table:
        """Make dead letters of the `unwanted` rows, and return the other rows."""
        if not pc.any(unwanted).as_py():
            return rows
        self._refused |= dict.fromkeys(rows[OFFSET].filter(unwanted).to_pylist(), reason)
        return rows.filter(pc.invert(unwanted))

    # From events to rows

    def _as_rows(self, offset: int, events: Table) -> Table:
        """Rename the events' fields to the table's columns, and add `ID` and the hidden columns."""
        events = event_json.without_nested_padding(events)
        count = events.num_rows
        found: dict[str, Column] = {}
        left_out = []
        for field in tables.visible(events):
            name = self._table.column_for(field)
            if name is None:
                left_out.append(events[field])
            elif name not in found:
                found[name] = events[field]
            elif name == field:  # The field that is spelt just like the column wins.
                found[name] = _coalesce(events[field], found[name])
            else:
                found[name] = _coalesce(found[name], events[field])
        is_lost = pc.and_not(_any_valid(left_out, count), _any_valid([*found.values()], count))
        found[ID] = self._context.event_ids(offset, offset + count)
        if IDENTITY in events.column_names:
            found[ID] = pc.coalesce(pa.array(row_ids(events), pa.string()), found[ID])
        for name in ARRIVED, IDENTITY, AS_OF, RETRACTED:
            if name in events.column_names:
                found[name] = events[name]
        found |= self._explicit_nulls(events)
        rows = pa.table(found | {OFFSET: pa.arange(offset, offset + count)})
        return self._refuse(rows, is_lost, f"the table {self._table.name} has none of its fields")

    def _explicit_nulls(self, events: Table) -> dict[str, Column]:
        """Return the `_IS_NULL` columns. A key or an identity that is null is left to the table."""
        table = self._table
        found: dict[str, Column] = {}
        for field in tables.visible(events):
            name = table.column_for(field)
            if name is None or name not in table.columns or not events[field].null_count:
                continue
            if name not in (ID, *table.primary_key) and not table.columns[name].is_identity:
                is_null = null_padding.is_explicit_null(events, field)
                found[_IS_NULL + name] = pc.or_(is_null, found.get(_IS_NULL + name, False))
        return found

    def _has_primary_key(self, rows: Table) -> Column:
        key = self._table.primary_key
        if not key or not {*key} <= {*rows.column_names}:
            return tables.repeat(False, rows.num_rows)
        return reduce(pc.and_, (pc.is_valid(rows[name]) for name in key))

    async def _with_keys(self, rows: Table) -> Table:
        """Return the rows that can be matched by the primary key or by `ID`, and refuse the rest.

        Adds the column `ID` to the table if some row needs it.
        """
        table = self._table
        for name in table.primary_key:
            if not table.can_fill(name):
                lacking = pc.invert(_any_valid(_existing(rows, [name]), rows.num_rows))
                rows = self._refuse(
                    rows, lacking, f"it lacks {name!r}, which is in the primary key"
                )
        keyless = pc.invert(self._has_primary_key(rows))
        if ID in table.columns or not pc.any(keyless).as_py():
            return rows
        failure = await table.add_id()
        if failure is None:
            return rows
        reason = f"{table.name} needs a text column {ID}, which cannot be added: {failure}"
        if not table.primary_key:
            raise ConnectorError(reason)  # No event could be written.
        return self._refuse(rows, keyless, f"it lacks the primary key, so {reason}")

    # Writing

    async def _write_or_bisect(self, rows: Table, written: list[str]) -> None:
        """Write rows, and isolate any that fail. `written` names the columns that an update sets."""
        table = self._table
        columns_before = table.columns
        try:
            async with savepoint(self._db):
                conflicts = await self._write(rows, written)
        except (RowError, asyncpg.QueryCanceledError) as error:
            table.columns = columns_before
            if rows.num_rows > 1:
                size = 1 if rows.num_rows <= _ROW_BY_ROW_MAX else (rows.num_rows + 1) // 2
                for start in range(0, rows.num_rows, size):
                    await self._write_or_bisect(rows[start : start + size], written)
            elif isinstance(error, RowError):
                fixed = [
                    why for name, why in table.fixed_types.items() if name in _filled_columns(rows)
                ]
                self._refused[rows[OFFSET][0].as_py()] = "; ".join([str(error), *fixed])
            else:
                raise  # Fewer rows may beat a statement timeout, but one is not to blame for it.
        else:
            self._refused |= dict.fromkeys(conflicts, _PROTECTED)

    async def _write(self, rows: Table, written: list[str]) -> list[int]:
        """Write the rows, except those that the guard refuses. Return the offsets of the refused
        rows.
        """
        if self._table.is_managed:
            await self._evolve_schema(rows)
        conflicts = []
        retracted = tables.flag(rows, RETRACTED)
        if retracted is not None:
            for key, group in self._by_key(rows.filter(retracted)):
                conflicts += await self._send(group, key, [], is_delete=True)
            rows = rows.filter(pc.invert(retracted))
        for key, group in self._by_key(rows):
            for alike in self._by_absent_defaults(_last_of_each(group, key)):
                conflicts += await self._send(alike, key, written, is_delete=False)
        return conflicts

    async def _evolve_schema(self, rows: Table) -> None:
        """Add and widen columns. This rolls back with the rows, so a dead letter leaves no trace."""
        table = self._table
        filled = {name: narrowed(rows[name]) for name in _filled_columns(rows)}
        await table.add_columns({name: sql_type(values) for name, values in filled.items()})
        for name, values in filled.items():
            wider = wider_type(table.columns[name].type, values)
            if wider and name not in table.fixed_types:
                async with self._guard.across_rewrite():
                    await table.change_type(name, wider)
            if wider and name in table.fixed_types and table.columns[name].type != "text":
                raise RowError(f"the field {name!r} has changed its type")

    def _by_key(self, rows: Table) -> Iterator[tuple[list[str], Table]]:
        """Yield the rows that are matched by the primary key, then those matched by `ID`, each with
        its key.
        """
        has_key = self._has_primary_key(rows)
        keyed = rows.filter(has_key)
        if keyed.num_rows:
            key = self._table.primary_key
            yield key, keyed if ID in key else keyed.drop_columns(ID)
        keyless = rows.filter(pc.invert(has_key))
        if keyless.num_rows:
            yield [ID], keyless

    def _by_absent_defaults(self, rows: Table) -> Iterator[Table]:
        """Yield groups in which each column that has a default is given by all rows or by none."""
        absences = [
            pc.invert(_is_given(rows, name))
            for name in _given_columns(rows)
            if self._table.columns[name].has_default and rows[name].null_count
        ]
        if not absences:
            yield rows
            return
        patterns = columns.key_text(absences, rows.num_rows)
        for pattern in patterns.unique():
            yield rows.filter(pc.equal(patterns, pattern))

    async def _send(
        self, rows: Table, key: list[str], written: list[str], is_delete: bool
    ) -> list[int]:
        """Upsert or delete rows that have the same key columns. Return the offsets of conflicts."""
        keeps_latest_window = _keeps_latest_window(rows, key)
        given = _given_columns(rows)
        if is_delete:
            given = [*key, START] if keeps_latest_window else key
        absent = sorted(({*written} & {*self._table.columns}) - {*given, ID})
        statements = Statements(self._table, key, given, absent, keeps_latest_window)
        conflicts = []
        protected = self._guard.protects("t", ROW_TIME_SQL)
        if protected:
            rows = rows.append_column(ROW_TIME, _row_time_us(rows, key))
            query = statements.conflicts(protected, is_delete)
            found = await self._run(statements, [query], rows)
            conflicts = [offset for offset, is_sure in found if is_sure]
            withheld = pa.array([offset for offset, _ in found], pa.int64())
            rows = rows.filter(pc.invert(pc.is_in(rows[OFFSET], withheld)))
        if rows.num_rows:
            queries = statements.delete() if is_delete else statements.upsert()
            await self._run(statements, queries, rows)
        return conflicts

    async def _run(self, statements: Statements, queries: list[str], rows: Table) -> Any:
        """Run the queries, and return the last result. Raises `RowError` if a row caused an error."""
        parameter = await self._context.engine.work_on(rows.nbytes, statements.parameter, rows)
        try:
            async with savepoint(self._db):
                for query in queries:
                    answer = await self._db.fetch(query, parameter)
        except asyncpg.PostgresError as error:
            if is_row_error(error) or await self._is_unparsable(error, statements, parameter):
                raise RowError(error.message) from None
            raise
        return answer

    async def _is_unparsable(
        self, error: asyncpg.PostgresError, statements: Statements, parameter: str
    ) -> bool:
        """Return whether parsing the values alone reproduces the error.

        Types such as tsquery report a bad value with the error code of a bad statement.
        """
        if is_transient(error) or error.position:
            return False
        try:
            await self._db.execute(statements.parse(), parameter)
        except asyncpg.PostgresError as again:
            return bool(again.sqlstate == error.sqlstate)
        return False


def _filled_columns(rows: Table) -> list[str]:
    """Return the columns in which some row has a value."""
    return [name for name in tables.visible(rows) if rows[name].null_count < rows.num_rows]


def _is_given(rows: Table, name: str) -> Column:
    """Return for each row whether it has a value for a column, or an explicit null."""
    return reduce(pc.or_, _existing(rows, [_IS_NULL + name]), pc.is_valid(rows[name]))


def _given_columns(rows: Table) -> list[str]:
    return [name for name in tables.visible(rows) if pc.any(_is_given(rows, name)).as_py()]


def _existing(rows: Table, names: list[str]) -> list[Column]:
    return [rows[name] for name in names if rows.schema.get_field_index(name) >= 0]


def _any_valid(found: list[Column], count: int) -> Column:
    return reduce(pc.or_, map(pc.is_valid, found), tables.repeat(False, count))


def _coalesce(first: Column, second: Column) -> Column:
    texts = (jsonrows.json_column(values).cast(pa.string()) for values in (first, second))
    return tables.as_json(pc.coalesce(*texts))


def _by_columns_so_far(rows: Table, known: list[str]) -> Iterator[tuple[Table, list[str]]]:
    """Split the rows where a new column is first given. Yield each part with its columns.

    This keeps the effect of an update on a column independent of later events in the same batch.
    """
    starts = dict.fromkeys(known, 0)
    for name in _given_columns(rows):
        if name not in starts:
            starts[name] = pc.index(_is_given(rows, name), True).as_py()
    for start, stop in pairwise(sorted({0, *starts.values(), rows.num_rows})):
        yield rows[start:stop], [name for name, first in starts.items() if first <= start]


def _keeps_latest_window(rows: Table, key: list[str]) -> bool:
    """Return whether the rows are windows, and the table holds only the latest window of each key."""
    is_windowed = IDENTITY in rows.column_names and START in _filled_columns(rows)
    return is_windowed and key != [ID] and START not in key


def _last_of_each(rows: Table, key: list[str]) -> Table:
    """Return the last row of each key, because one statement may not change a row twice."""
    if _keeps_latest_window(rows, key):
        rows = rows.sort_by(START)
    return rows.filter(
        columns.is_last(columns.key_spelling([rows[name] for name in key], rows.num_rows))
    )


def _row_time_us(rows: Table, key: list[str]) -> Column:
    """Return each row's time. A row may replace only what another copy of the store wrote earlier.

    A revision of a window never may, because this store computed it without the events that the
    restore lost.
    """
    if IDENTITY not in rows.column_names:
        return rows[ARRIVED]
    key_names_the_window = key == [ID] or START in _filled_columns(rows)
    revision_us = ALWAYS if key_names_the_window else rows[AS_OF]
    return pc.if_else(pc.is_valid(rows[IDENTITY]), revision_us, rows[ARRIVED])


async def sink(context: SinkTaskContext) -> None:
    """Upsert the stream's events into the table."""
    settings = {"application_name": context.name, "timezone": "UTC"}
    hosts = Hosts(context.url)
    with ExitStack() as connections:

        async def connect() -> Any:
            db = await hosts.connect(_CONNECT_S, command_timeout=_WAIT_S, server_settings=settings)
            connections.callback(db.terminate)
            return db

        writer = _Writer(context, await connect(), connect)
        await writer.open()
        context.connected()
        async for offset, events in context.batches(BATCH_MESSAGES):
            await writer.write(offset, events)
