"""Runs SQL on Arrow columns in a locked-down DuckDB.

Each query borrows an in-memory database from a pool, and has it to itself. The database works in
UTC, can read no files and load no extensions, and has settings that no query can change.

It does not spill. What it is given is bounded, as a batch or one read of keyed state is, and the
aggregates that hold all their input could not spill anyway. Its memory limit is only a backstop.
"""

import math
import re
import struct
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.expressions.operands import FAILURE
from headrace_dscl.expressions.sql import SQL_TYPES, Sql
from headrace_engine.rows import time_functions
from headrace_engine.rows.schema import JSON, TIME, Column, Table, as_json, normalise, shape_of

SETTINGS: dict[str, Any] = {
    # Batches are the unit of parallel work, and one thread makes floating-point sums repeatable.
    "threads": 1,
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "error_on_division_by_zero": False,
    "ieee_floating_point_ops": False,
}
MEMORY_SHARE = 0.5
_PREPARED_MAX = 128
_ALL_BUT_SIGN = 2**63 - 1


class SqlError(Exception):
    """DuckDB could not compute something from its input."""


class _Input:
    """The table `t`. It is registered once, and each query finds its own rows in it."""

    table: Table = pa.table({"c": pa.nulls(0)})

    def __arrow_c_schema__(self) -> object:
        return self.table.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.table.__arrow_c_stream__()


class _Session:
    """A database and its bound queries. Reusing a bound query halves the fixed cost of a batch."""

    def __init__(self) -> None:
        self.limits = _limits.copy()
        self.connection = duckdb.connect(config=SETTINGS | self.limits)
        self.connection.execute("SET TimeZone = 'UTC'; SET lock_configuration = true")
        time_functions.register(self.connection)
        self.input = _Input()
        self.connection.register("t", self.input)
        self.prepare = lru_cache(_PREPARED_MAX, typed=True)(self._prepare)

    def _prepare(
        self, sql: str, schema: object, *parameters: Any
    ) -> tuple[duckdb.DuckDBPyRelation, dict[str, Any]]:
        """Return a bound query and the types of its columns that hold JSON. `schema` is a cache key."""
        if parameters:
            # DuckDB refuses a parameter that is not used, as when it was added to a NULL.
            slots = ", ".join(f"${index + 1}" for index in range(len(parameters)))
            sql = f"WITH given AS (SELECT {slots}) {sql}"
        relation = self.connection.sql(sql, params=list(parameters) or None)
        types = dict(zip(relation.columns, relation.types, strict=True))
        if maps := [name for name, kind in types.items() if _must_become_json(str(kind))]:
            conversions = ", ".join(f"to_json({name}) AS {name}" for name in maps)
            relation = relation.project(f"* REPLACE ({conversions})")
            types = dict(zip(relation.columns, relation.types, strict=True))
        return relation, {name: kind for name, kind in types.items() if "JSON" in str(kind)}


def _must_become_json(sql_type: str) -> bool:
    """Whether a type is one that streams have no column for, and that JSON can stand for."""
    return sql_type.startswith("MAP") or ("JSON" in sql_type and "MAP(" in sql_type)


def with_json(arrow: Any, sql_type: Any) -> Any:
    """Return the Arrow type of a result with its JSON leaves marked. DuckDB gives them as text."""
    if str(sql_type) == "JSON":
        return JSON
    if pa.types.is_list(arrow):
        return pa.list_(with_json(arrow.value_type, sql_type.children[0][1]))
    if pa.types.is_struct(arrow):
        members = zip(arrow, sql_type.children, strict=True)
        return pa.struct([(f.name, with_json(f.type, inner)) for f, (_, inner) in members])
    return arrow


_idle: list[_Session] = []
"""Opening a session takes 20 ms, so there are only as many as queries have ever run at once."""


_limits = {"temp_directory": ""}


def keep_within(memory_bytes: int) -> None:
    """Limit each later query of this process to a share of that budget. One over it raises `MemoryError`."""
    _limits["memory_limit"] = f"{int(memory_bytes * MEMORY_SHARE)}B"


def _borrow() -> _Session:
    while True:
        try:
            session = _idle.pop()
        except IndexError:
            return _Session()
        if session.limits == _limits:
            return session


def reference(name: str, arrow: Any) -> Sql:
    """Return the SQL for a column of that Arrow type, which is given to `query` under that name."""
    shape = shape_of(arrow)
    if arrow == JSON or (shape.kind == "time" and arrow != TIME):
        return Sql(f"CAST({name} AS {SQL_TYPES[shape.kind]})", shape)
    return Sql(name, shape)


def measured(sql: Sql, values: Column) -> Sql:
    """Let the SQL for a column of numbers find their greatest magnitude, if that is asked for."""
    if values.type not in (pa.int64(), pa.float64()):
        return sql
    return sql._replace(measure=cache(lambda: magnitude(values)))


def magnitude(numbers: Column) -> float:
    """Return the greatest magnitude of some integers or doubles. That of a NaN is infinite."""
    chunks = numbers.chunks if isinstance(numbers, pa.ChunkedArray) else [numbers]
    return max(map(_magnitude, chunks), default=0)


def _magnitude(numbers: Column) -> float:
    if numbers.type == pa.int64():
        return float(max(abs(end.as_py() or 0) for end in pc.min_max(numbers).values()))
    # Doubles of one sign sort as their bits do, and Arrow compares integers ten times as fast.
    ends = (pc.call_function("max", [numbers.view(bits)]) for bits in (pa.int64(), pa.uint64()))
    unsigned = max((end.as_py() or 0) & _ALL_BUT_SIGN for end in ends)
    size: float = struct.unpack("d", struct.pack("q", unsigned))[0]
    return math.inf if math.isnan(size) else size


def query(
    sql: str,
    columns: Mapping[str, Column],
    parameters: Sequence[Any] = (),
    *,
    keeps_clock_times: bool = False,
) -> Table:
    """Run a SELECT over a table `t` of those columns. Their names are ours, never a user's.

    A TIMESTAMP in the result becomes a time in UTC, unless `keeps_clock_times` is set.
    """
    table = pa.table(
        {name: c.cast(pa.string()) if c.type == JSON else c for name, c in columns.items()}
    )
    session = _borrow()
    session.input.table = table
    try:
        relation, json_types = session.prepare(sql, table.schema, *parameters)
        result = relation.to_arrow_table()
        if not (keeps_clock_times and pa.timestamp("us") in result.schema.types):
            result = normalise(result)
    except duckdb.OutOfMemoryException as error:
        # It is no `SqlError`, which would be blamed on the rows.
        raise MemoryError(_user_message(str(error))) from None
    except (
        duckdb.DataError,
        duckdb.ProgrammingError,
        duckdb.NotSupportedError,
        UnicodeDecodeError,  # DuckDB's message has quoted input that is not UTF-8.
    ) as error:
        raise SqlError(_user_message(str(error))) from None
    finally:
        del session.input.table
        _idle.append(session)
    for name, sql_type in json_types.items():
        marked = with_json(result[name].type, sql_type)
        values = as_json(result[name]) if marked == JSON else result[name].cast(marked)
        result = result.set_column(result.schema.get_field_index(name), name, values)
    return result


def _user_message(message: str) -> str:
    """Reduce DuckDB's error to the part that means something to a document's author."""
    if refusal := time_functions.refusal_in(message):
        return refusal
    if failure := re.search(rf"'{FAILURE}(.*)' to INT32", message):
        return failure[1]
    line = message.splitlines()[0].partition(" Error: ")[2] or message
    return re.sub(
        r" when casting from source column \w+| You might need to add explicit type casts.",
        "",
        line,
    )
