"""DuckDB, fenced: UTC, no files, no extensions, and settings that no query can change."""

import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import duckdb
import pyarrow as pa

from headrace_dscl.expressions.sql import Sql
from headrace_engine.rows import tables
from headrace_engine.rows.tables import Column, Table

_SETTINGS: dict[str, Any] = {
    # Batches are the unit of parallel work, and one thread makes floating-point sums repeatable.
    "threads": 1,
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "error_on_division_by_zero": False,
    "ieee_floating_point_ops": False,
}
_local = threading.local()


class SqlError(Exception):
    """DuckDB could not compute something from its input."""


def _connection() -> duckdb.DuckDBPyConnection:
    if not hasattr(_local, "connection"):
        _local.connection = duckdb.connect(config=_SETTINGS)
        _local.connection.execute("SET TimeZone = 'UTC'; SET lock_configuration = true")
    connection: duckdb.DuckDBPyConnection = _local.connection
    return connection


def reference(name: str, arrow: Any) -> Sql:
    """The SQL for a column that goes to `query` under that name."""
    return Sql(f"CAST({name} AS JSON)" if arrow == tables.JSON else name, tables.shape_of(arrow))


def query(sql: str, columns: Mapping[str, Column], parameters: Sequence[Any] = ()) -> Table:
    """Run a SELECT over a table `t` of those columns. Their names are ours, never a user's."""
    connection = _connection()
    table = pa.table(
        {name: c.cast(pa.string()) if c.type == tables.JSON else c for name, c in columns.items()}
    )
    try:
        connection.register("t", table)
        relation = connection.sql(sql, params=list(parameters) or None)
        types = dict(zip(relation.columns, map(str, relation.types), strict=True))
        nested = [
            name
            for name, kind in types.items()
            if kind != "JSON" and re.search(r"JSON\b|^MAP", kind)
        ]
        if nested:
            relation = relation.project(
                f"* REPLACE ({', '.join(f'to_json({n}) AS {n}' for n in nested)})"
            )
        result = tables.normalise(relation.to_arrow_table())
    except (
        duckdb.DataError,
        duckdb.ProgrammingError,
        duckdb.NotSupportedError,
        duckdb.OutOfMemoryException,
    ) as error:
        raise SqlError(_first_line(str(error))) from None
    finally:
        connection.unregister("t")
    for name, kind in types.items():
        if kind == "JSON" or name in nested:
            result = tables.with_column(result, name, tables.as_json(result[name]))
    return result


def _first_line(message: str) -> str:
    line = message.splitlines()[0].partition(" Error: ")[2] or message
    return re.sub(
        r" when casting from source column \w+| You might need to add explicit type casts.",
        "",
        line,
    )
