"""A PostgreSQL table as a sink. Every write is an upsert, so a repeat after a crash changes nothing."""

from typing import Any

import asyncpg
import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.expressions.sql import named
from headrace_engine.keyed import columns
from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.tables import IDENTITY, RETRACTED, Table
from headrace_services.connectors.link import BATCH_MESSAGES, ConnectorError
from headrace_services.connectors.sink_link import SinkLink, row_ids

ID = "headrace_id"
_OURS = "Made by Headrace, which adds columns as they come."
_NAME_BYTES_MAX = 63
_WAIT_S = 60
_START = "window_start"
_OFFSET = tables.HIDDEN + "offset"
_TYPES = {
    "boolean": "boolean", "integer": "bigint", "double": "double precision", "text": "text",
    "time": "timestamp with time zone", "date": "date",
}  # fmt: skip
_ROW_AT_FAULT = (
    asyncpg.DataError,
    asyncpg.IntegrityConstraintViolationError,
    asyncpg.RaiseError,
    asyncpg.ProgramLimitExceededError,
)


def _quote(name: str) -> str:
    if not 0 < len(name.encode()) <= _NAME_BYTES_MAX:
        raise ConnectorError(
            f"the name {name!r} must have 1 to {_NAME_BYTES_MAX} bytes in PostgreSQL"
        )
    return named(name)


class _Target:
    def __init__(self, link: SinkLink, connection: Any) -> None:
        self._link, self._db = link, connection
        self._name = ".".join(map(_quote, link.target.split(".", 1)))
        self._types: dict[str, str] = {}
        self._primary: list[str] = []
        self._is_ours = False

    async def open(self) -> None:
        db, name = self._db, self._name
        async with db.transaction():
            if not await db.fetchval("SELECT to_regclass($1)::oid", name):
                await db.execute(
                    f"CREATE TABLE {name} ({ID} text PRIMARY KEY); COMMENT ON TABLE {name} IS '{_OURS}'"
                )
        found = await db.fetch(
            """SELECT attname, format_type(atttypid, NULL), attnum = ANY(indkey[:indnkeyatts - 1]), obj_description(attrelid, 'pg_class')
            FROM pg_attribute LEFT JOIN pg_index ON indrelid = attrelid AND indisprimary
            WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped AND attgenerated = ''""",
            name,
        )
        self._types = {row[0]: row[1] for row in found}
        self._primary, self._is_ours = (
            [row[0] for row in found if row[2]],
            any(row[3] == _OURS for row in found),
        )

    async def _fitted(self, table: Table) -> Table:
        """The columns that the table has, or has now been given, under its names for them."""
        found, folded = {}, {name.lower(): name for name in self._types}
        # One that is spelt just as in the table comes last, and so wins.
        for name in sorted(
            {*tables.visible(table)} - {ID},
            key=lambda n: (not self._is_ours and n in self._types, table.column_names.index(n)),
        ):
            kind = tables.shape_of(table[name].type).kind
            wanted = (
                "numeric" if pa.types.is_decimal(table[name].type) else _TYPES.get(kind, "jsonb")
            )
            if self._is_ours and kind != "null":
                await self._widen(name, wanted)
            if (
                known := name
                if name in self._types
                else None
                if self._is_ours
                else folded.get(name.lower())
            ):
                values = table[name]
                if pa.types.is_floating(values.type) and self._types[known] in (
                    "smallint",
                    "integer",
                    "bigint",
                ):
                    # It would not take 1.0 for a whole number.
                    values = pc.if_else(
                        pc.is_valid(values), columns.key_text([values], len(values)), None
                    )
                found[known] = values
        if not (found or self._is_ours):
            raise ConnectorError(f"the table {self._name} has none of the stream's columns")
        return pa.table(found | {tables.ARRIVED: table[tables.ARRIVED]})

    async def _widen(self, name: str, wanted: str) -> None:
        has, numbers = self._types.get(name), {"bigint", "double precision", "numeric"}
        if has is None:
            await self._db.execute(f"ALTER TABLE {self._name} ADD {_quote(name)} {wanted}")
        elif has == "bigint" != wanted in numbers:
            wanted = "numeric"  # It holds both 0.5 and a 64-bit id.
            await self._db.execute(f"ALTER TABLE {self._name} ALTER {_quote(name)} TYPE numeric")
        elif has not in (wanted, "jsonb", "text") and not {has, wanted} <= numbers:
            wanted, column = "jsonb", _quote(name)
            await self._db.execute(
                f"ALTER TABLE {self._name} ALTER {column} TYPE jsonb USING to_jsonb({column})"
            )
        else:
            return
        self._types[name] = wanted

    async def write(self, offset: int, events: Table) -> None:
        rows, key = await self._fitted(events), self._primary
        places = pa.arange(offset, offset + events.num_rows)
        if not key or not {*key} <= {*rows.column_names}:
            if ID not in self._types:
                await self._db.execute(f"ALTER TABLE {self._name} ADD {ID} text UNIQUE")
                self._types[ID] = "text"
            ids = pc.binary_join_element_wise(self._link.name, places.cast(pa.string()), "-")
            ids = pc.coalesce(pa.array(row_ids(events), pa.string()), ids)
            rows, key = rows.append_column(ID, ids), [ID]
        rows = rows.append_column(_OFFSET, places)
        given = f"json_populate_recordset(NULL::{self._name}, $1)"
        listed, keys = (", ".join(map(_quote, names)) for names in (tables.visible(rows), key))
        updates = ", ".join(
            f"{_quote(name)} = excluded.{_quote(name)}"
            for name in tables.visible(rows)
            if name not in key
        )
        refused: list[tuple[int, str]] = []
        # In a table of each key's latest window, an older one must neither replace nor delete that.
        dated = [_START] * (
            IDENTITY in events.column_names
            and _START in {*rows.column_names} - {*key}
            and key != [ID]
        )
        async with self._db.transaction():
            await self._db.execute("SET CONSTRAINTS ALL IMMEDIATE")  # Or no row could be blamed.
            if (gone := tables.flag(events, RETRACTED)) is not None:
                match = ", ".join(map(_quote, [*key, *dated]))
                delete = (
                    f"DELETE FROM {self._name} WHERE ({match}) IN (SELECT {match} FROM {given})"
                )
                await self._send(delete, rows.select([*key, *dated, _OFFSET]).filter(gone), refused)
                rows = rows.filter(pc.invert(gone))
            upsert = f"""INSERT INTO {self._name} AS t ({listed}) OVERRIDING SYSTEM VALUE SELECT {listed} FROM {given}
                ON CONFLICT ({keys}) DO {f"UPDATE SET {updates}" if updates else "NOTHING"}"""
            if dated:
                rows, upsert = (
                    rows.sort_by(_START),
                    f"{upsert} WHERE (excluded.{_START} < t.{_START}) IS NOT TRUE",
                )
            # One statement may not change a row twice.
            last = columns.is_last(columns.key_text([rows[name] for name in key], rows.num_rows))
            await self._send(upsert, rows.filter(last), refused)
        for number, reason in refused:
            self._link.refuse(number, jsonrows.json_lines(events.slice(number - offset, 1)), reason)

    async def _send(self, statement: str, rows: Table, refused: list[tuple[int, str]]) -> None:
        """Rows that fail are halved until those at fault stand alone."""
        try:
            async with self._db.transaction():
                await self._db.execute(
                    statement, (await self._link.engine.work(jsonrows.json_array, rows)).decode()
                )
        except (*_ROW_AT_FAULT, asyncpg.CardinalityViolationError) as error:
            if rows.num_rows <= 1:
                refused.append((rows[_OFFSET][0].as_py(), error.message))
                return
            for half in rows.slice(0, rows.num_rows // 2), rows.slice(rows.num_rows // 2):
                await self._send(statement, half, refused)


async def sink(link: SinkLink) -> None:
    settings = {"application_name": link.name, "timezone": "UTC"}
    connection = await asyncpg.connect(
        link.url, timeout=10, command_timeout=_WAIT_S, server_settings=settings
    )
    try:
        await (target := _Target(link, connection)).open()
        link.connected()
        async for offset, table in link.batches(BATCH_MESSAGES):
            await target.write(offset, table)
    finally:
        connection.terminate()
