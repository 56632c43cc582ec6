"""The target table of a PostgreSQL sink: its schema, and the schema changes that events need."""

import re
from collections.abc import Mapping
from typing import Any

import asyncpg
from msgspec import Struct
from msgspec.structs import replace

from headrace_dscl.expressions.sql import named
from headrace_dscl.network import digest
from headrace_services.connectors.context import ConnectorError
from headrace_services.connectors.postgres.column_types import conversion_sql
from headrace_services.connectors.postgres.errors import RowError, is_transient, savepoint

ID = "headrace_id"
"""The column by which a row is matched if it has no primary key."""
MANAGED_COMMENT = "Made by Headrace, which adds columns as they come."
"""The comment by which the sink recognises a table that it has created."""
STATEMENT_TIMEOUT = "50s"
"""The timeout to use if the server sets none. A batch that takes longer is bisected."""

_NAME_BYTES_MAX = 63
_RESERVED = re.compile(r"(headrace_)*(tableoid|xmin|cmin|xmax|cmax|ctid|headrace_id)")
_REWRITE_S = 3600
_LIFT_TIMEOUT = f"""SELECT set_config('statement_timeout', '0', true)
WHERE current_setting('statement_timeout') = '{STATEMENT_TIMEOUT}'"""
_RELATION = """
SELECT c.oid, c.relkind::text AS kind, c.relnamespace::regnamespace::text AS schema,
    obj_description(c.oid, 'pg_class') AS comment,
    c.relkind = 'r' AND c.relhassubclass OR c.relkind <> 'v' AND c.relhasrules AS redirects,
    EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND NOT tgisinternal) AS has_triggers,
    coalesce((
        SELECT min(d.refobjid::bigint)::oid FROM pg_rewrite r JOIN pg_depend d ON d.objid = r.oid
        WHERE c.relkind = 'v' AND r.ev_class = c.oid AND d.refobjid <> c.oid
            AND d.classid = 'pg_rewrite'::regclass AND d.refclassid = 'pg_class'::regclass
        HAVING count(DISTINCT d.refobjid) = 1
    ), c.oid) AS base
FROM pg_class c WHERE c.oid = to_regclass($1)"""
_COLUMNS = """
SELECT attname, format_type(atttypid, atttypmod) AS type, attgenerated <> '' AS is_generated,
    attidentity <> '' AS is_identity, atthasdef OR typdefault IS NOT NULL AS has_default,
    typoutput IN ('int2out'::regproc, 'int4out'::regproc, 'int8out'::regproc) AS is_integer,
    pg_column_is_updatable(attrelid, attnum, true) AS is_updatable
FROM pg_attribute JOIN pg_type ON pg_type.oid = atttypid
WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""
_UNIQUE_KEYS = """
SELECT indisprimary, indimmediate, ARRAY(
    SELECT attname::text FROM pg_attribute
    WHERE attrelid = indrelid AND attnum = ANY(indkey[:indnkeyatts - 1]) ORDER BY attnum
) AS names
FROM pg_index
WHERE indrelid = $1 AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL"""


class TableColumn(Struct, frozen=True):
    """A column that can be written."""

    type: str
    """The column's type in SQL."""
    is_integer: bool = False
    is_identity: bool = False
    has_default: bool = False


def column_name(field: str) -> str:
    """Return the column name for a field, which is the field's own name if PostgreSQL allows it."""
    name = f"headrace_{field}" if _RESERVED.fullmatch(field) else field
    if 0 < len(name.encode()) <= _NAME_BYTES_MAX and "\0" not in name:
        return name
    ending = "_" + digest(field.encode())[:8]
    return _clipped(name.replace("\0", ""), _NAME_BYTES_MAX - len(ending)) + ending


def _clipped(name: str, size: int) -> str:
    return name.encode()[:size].decode(errors="ignore")


class TargetTable:
    """The schema of the target table or view, as of the last `refresh`."""

    def __init__(self, db: Any, name: str) -> None:
        parts = name.split(".", 1)
        if not all(0 < len(part.encode()) <= _NAME_BYTES_MAX for part in parts):
            raise ConnectorError(
                f"the name {name!r} must have 1 to {_NAME_BYTES_MAX} bytes in PostgreSQL"
            )
        self._db = db
        self.name = ".".join(map(named, parts))
        """The name, quoted for SQL. So is `schema`."""
        self.schema = ""
        self.columns: Mapping[str, TableColumn] = {}
        """This mapping is replaced, never mutated, so a caller can restore it after a rollback."""
        self.primary_key: list[str] = []
        self.is_managed = False
        """Whether the sink created the table, and so may add and widen its columns."""
        self.has_row_versions = False
        """Whether the rows have `xmin`. Those of views and foreign tables do not."""
        self.fixed_types: dict[str, str] = {}
        """For each column whose type could not be changed, the reason."""
        self._has_triggers = False
        self._conflict_keys: list[set[str]] = []

    async def create_if_missing(self) -> None:
        if not await self._db.fetchval("SELECT to_regclass($1)::oid", self.name):
            await self._db.execute(
                f"CREATE TABLE {self.name} ({ID} text PRIMARY KEY);"
                f"COMMENT ON TABLE {self.name} IS '{MANAGED_COMMENT}'"
            )

    async def refresh(self) -> None:
        """Read the schema from PostgreSQL's catalog."""
        relation = await self._db.fetchrow(_RELATION, self.name)
        if relation is None:
            raise ConnectorError(f"the table {self.name} has been dropped")
        columns = await self._db.fetch(_COLUMNS, relation["oid"])
        keys = await self._db.fetch(_UNIQUE_KEYS, relation["base"])
        is_view = relation["kind"] == "v"
        self.schema = relation["schema"]
        self.is_managed = relation["comment"] == MANAGED_COMMENT
        self.has_row_versions = relation["kind"] in ("r", "p")
        self.fixed_types = {}
        self.columns = {
            column["attname"]: TableColumn(
                column["type"],
                column["is_integer"],
                column["is_identity"],
                has_default=column["has_default"] or column["is_identity"] or is_view,
            )
            for column in columns
            if not column["is_generated"] and (column["is_updatable"] or relation["has_triggers"])
        }
        if not self.columns and relation["kind"] != "r":
            raise ConnectorError(f"{self.name} has no column that can be written")
        self.primary_key = next((key["names"] for key in keys if key["indisprimary"]), [])
        self._has_triggers = relation["has_triggers"]
        self._conflict_keys = [{*key["names"]} for key in keys if key["indimmediate"]]
        if relation["redirects"] or (is_view and self._has_triggers):
            self._conflict_keys = []

    def supports_on_conflict(self, key: list[str]) -> bool:
        return {*key} in self._conflict_keys

    def can_fill(self, name: str) -> bool:
        """Return whether the table may supply a value for the column when an event has none."""
        if name not in self.columns:
            return True
        return self.columns[name].has_default or self._has_triggers

    def column_for(self, field: str) -> str | None:
        """Return the column for a field, or None. In a managed table the column need not exist yet."""
        if self.is_managed:
            return column_name(field)
        if field == ID:
            return None
        # PostgreSQL clips a long name when the table is made, and folds one that is not quoted.
        spellings = [field, column_name(field), _clipped(field, _NAME_BYTES_MAX)]
        for spelling in spellings:
            if spelling in self.columns:
                return spelling
        folded = spellings[-1].lower()
        return next((name for name in self.columns if name.lower() == folded != ID), None)

    async def _try_alter(self, statement: str, timeout_s: float | None = None) -> str | None:
        """Run a schema change. Return None if it succeeds, or the reason why it cannot be made."""
        try:
            async with savepoint(self._db):
                if timeout_s:
                    await self._db.execute(_LIFT_TIMEOUT)
                await self._db.execute(statement, timeout=timeout_s)
        except asyncpg.PostgresError as error:
            if is_transient(error):
                raise
            return str(error.message)
        return None

    async def add_id(self) -> str | None:
        """Add the column `ID`. Return None if that succeeds, or the reason why it cannot be added."""
        if reason := await self._try_alter(f"ALTER TABLE {self.name} ADD {ID} text"):
            return reason
        # A unique index of a partitioned table would have to include the partition key.
        if await self._try_alter(f"ALTER TABLE {self.name} ADD UNIQUE ({ID})", _REWRITE_S):
            await self._try_alter(f"CREATE INDEX ON {self.name} ({ID})", _REWRITE_S)
        await self.refresh()
        return None

    async def add_columns(self, types: Mapping[str, str]) -> None:
        """Add any missing columns, given the SQL type of each. Raises `RowError` on failure."""
        new = {name: kind for name, kind in types.items() if name not in self.columns}
        if not new:
            return
        additions = ", ".join(f"ADD {named(name)} {kind}" for name, kind in new.items())
        if reason := await self._try_alter(f"ALTER TABLE {self.name} {additions}"):
            raise RowError(f"cannot add the column {next(iter(new))!r}: {reason}")
        added = {name: TableColumn(kind, kind == "bigint") for name, kind in new.items()}
        self.columns = {**self.columns, **added}

    async def change_type(self, name: str, kind: str) -> None:
        """Change a column's type. If that fails, as under a view, `fixed_types` gets the reason."""
        column = named(name)
        using = conversion_sql(column, self.columns[name].type, kind)
        statement = f"ALTER TABLE {self.name} ALTER {column} TYPE {kind} USING {using}"
        if reason := await self._try_alter(statement, _REWRITE_S):
            self.fixed_types[name] = f"the column {name!r} cannot become {kind}: {reason}"
        else:
            changed = replace(self.columns[name], type=kind, is_integer=False)
            self.columns = {**self.columns, name: changed}
