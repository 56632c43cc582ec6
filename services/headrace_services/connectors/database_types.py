"""Converts the columns of a SQLite or PostgreSQL table to the types that streams have.

A database's value must equal the same value from JSON or CSV, or a lookup would not find its row.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from headrace_broker.kit import objects
from headrace_engine.rows import duck, json_parsing, tables
from headrace_engine.rows.importing import imported
from headrace_engine.rows.tables import Column

type Values = Sequence[Any]
"""One column, as a database driver returns it."""


class Reading(NamedTuple):
    """How to read a column of some PostgreSQL type."""

    sql: str
    """The expression to select, in which `{}` stands for the column."""
    convert: Callable[[Values], Column]


_AS_THEY_ARE = {
    "bool", "int2", "int4", "int8", "float8", "text", "varchar", "bytea",
    "date", "timestamp", "timestamptz", "interval",
}  # fmt: skip
_CASTS = {
    "bpchar": ["text"],  # This drops the padding.
    "float4": ["text", "float8"],  # By way of text, 0.1 stays 0.1.
    "money": ["numeric"],
    "numeric": ["numeric"],
}


def postgres_reading(type_name: str) -> Reading:
    """Return how to read a type, which is named as asyncpg does: `int8`, or `int8[]` for an array."""
    element = type_name.removesuffix("[]")
    brackets = type_name.removeprefix(element)
    if type_name == "timestamptz":  # asyncpg gives infinity as the last time, with no zone.
        return Reading("{}", lambda values: pa.array(values, tables.TIME))
    if element in _AS_THEY_ARE:
        return Reading("{}", objects.column_of)
    if element in _CASTS:
        casts = "".join(f"::{name}{brackets}" for name in _CASTS[element])
        is_decimal = _CASTS[element] == ["numeric"] and not brackets
        return Reading("{}" + casts, _numerics if is_decimal else objects.column_of)
    if type_name == "time":
        return Reading("{}::text", _times_of_day)
    # JSON has a composite as an object, and a UUID, an enum or an address as its usual text.
    return Reading("to_json({})::text", _json_values)


async def prepare_connection(db: Any) -> None:
    """Have asyncpg keep the months of an interval, of which it would make 30 days each."""

    def interval(parts: tuple[int, int, int]) -> Any:
        months, days, microseconds = parts
        return pa.MonthDayNano([months, days, microseconds * 1000])

    await db.set_type_codec(
        "interval", schema="pg_catalog", encoder=tuple, decoder=interval, format="tuple"
    )


def _numerics(values: Values) -> Column:
    """Return decimals. Only doubles have infinity, so a column with that must fit doubles."""
    numbers = [None if value is None or value.is_nan() else value for value in values]
    if not any(number and number.is_infinite() for number in numbers):
        return objects.column_of(numbers)
    for number in numbers:
        if number is not None and Decimal(repr(float(number))) != number:
            raise ValueError(f"it has infinity beside {number}, which a double would round")
    return pa.array([None if number is None else float(number) for number in numbers])


def _times_of_day(values: Values) -> Column:
    """Return times of day or, if one is 24:00:00, which Arrow lacks, texts that sort the same."""
    texts = pa.array(values, pa.string())
    if "24:00:00" in values:
        return texts
    return duck.query("SELECT CAST(c AS TIME) AS v FROM t", {"c": texts})["v"]


def _json_values(values: Values) -> Column:
    """Read JSON texts as the fields of JSON events are read."""
    return json_parsing.typed(pc.replace_substring_regex(pa.array(values, pa.string()), r"\n", " "))


def sqlite_column(values: Values, declared_type: str) -> Column:
    """Convert a column of SQLite, which stores a boolean or a decimal as a number, and JSON as text.

    Each value has a type of its own there, so the declared type counts only if all values fit it.
    """
    kinds = {type(value) for value in values if value is not None}
    name = re.split(r"\W", declared_type.upper())[0]
    if name in ("BOOL", "BOOLEAN") and {*values} <= {0, 1, None}:
        return pa.array([None if value is None else bool(value) for value in values])
    if name in ("DECIMAL", "NUMERIC") and kinds <= {int, float}:
        with suppress(ValueError):
            return _numerics([None if value is None else Decimal(repr(value)) for value in values])
    if name == "JSON" and bytes not in kinds:
        texts = pa.array([None if value is None else str(value) for value in values], pa.string())
        with suppress(ValueError):
            return json_parsing.typed(imported(name, tables.as_json(texts)).storage)
    return objects.column_of(values)
