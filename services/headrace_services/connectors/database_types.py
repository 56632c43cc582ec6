"""Converts the columns of a SQLite or PostgreSQL table to the types that streams have.

A database's value must equal the same value from JSON or CSV, or a lookup would not find its row.
"""

import re
from collections.abc import Callable, Sequence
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
type Converter = Callable[[Values], Column | None]
"""Converts some of a column's values, or returns None if they do not fit its type."""


class Reading(NamedTuple):
    """How to read a column of some PostgreSQL type."""

    sql: str
    """The expression to select, in which `{}` stands for the column."""
    converters: Sequence[Converter]
    """The column has the type of the first that all its values fit."""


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
        return Reading("{}", [lambda values: pa.array(values, tables.TIME)])
    if element in _AS_THEY_ARE:
        return Reading("{}", [objects.column_of])
    if element in _CASTS:
        casts = "".join(f"::{name}{brackets}" for name in _CASTS[element])
        is_decimal = _CASTS[element] == ["numeric"] and not brackets
        return Reading("{}" + casts, [_decimals, _doubles] if is_decimal else [objects.column_of])
    if type_name == "time":
        return Reading("{}::text", [_times_of_day, _texts])
    # JSON has a composite as an object, and a UUID, an enum or an address as its usual text.
    return Reading("to_json({})::text", [_json_values])


async def prepare_connection(db: Any) -> None:
    """Have asyncpg keep the months of an interval, of which it would make 30 days each."""

    def interval(parts: tuple[int, int, int]) -> Any:
        months, days, microseconds = parts
        return pa.MonthDayNano([months, days, microseconds * 1000])

    await db.set_type_codec(
        "interval", schema="pg_catalog", encoder=tuple, decoder=interval, format="tuple"
    )


def _without_nan(values: Values) -> Values:
    return [None if value is None or value.is_nan() else value for value in values]


def _decimals(values: Values) -> Column | None:
    numbers = _without_nan(values)
    if any(number and number.is_infinite() for number in numbers):
        return None
    return objects.column_of(numbers)


def _doubles(values: Values) -> Column:
    """Only doubles have infinity, so a column of decimals with that must fit doubles."""
    numbers = _without_nan(values)
    for number in numbers:
        if number is not None and Decimal(repr(float(number))) != number:
            raise ValueError(f"it has infinity beside {number}, which a double would round")
    return pa.array([None if number is None else float(number) for number in numbers])


def _times_of_day(values: Values) -> Column | None:
    if "24:00:00" in values:  # Arrow lacks it, and texts sort the same.
        return None
    return duck.query("SELECT CAST(c AS TIME) AS v FROM t", {"c": _texts(values)})["v"]


def _texts(values: Values) -> Column:
    return pa.array(values, pa.string())


def _json_values(values: Values) -> Column:
    """Read JSON texts as the fields of JSON events are read."""
    return json_parsing.typed(pc.replace_substring_regex(pa.array(values, pa.string()), r"\n", " "))


def sqlite_converters(declared_type: str) -> Sequence[Converter]:
    """Return how to read a column of SQLite, where a boolean or a decimal is a number, and JSON is text.

    Each value has a type of its own there, so the declared type counts only if all values fit it.
    """
    match re.split(r"\W", declared_type.upper())[0]:
        case "BOOL" | "BOOLEAN":
            return _sqlite_booleans, objects.column_of
        case "DECIMAL" | "NUMERIC":
            return _sqlite_decimals, _sqlite_doubles, objects.column_of
        case "JSON":
            return _sqlite_json, objects.column_of
        case _:
            return (objects.column_of,)


def _sqlite_booleans(values: Values) -> Column | None:
    if not {*values} <= {0, 1, None}:
        return None
    return pa.array([None if value is None else bool(value) for value in values])


def _sqlite_decimals(values: Values) -> Column | None:
    return _sqlite_numbers(values, _decimals)


def _sqlite_doubles(values: Values) -> Column | None:
    return _sqlite_numbers(values, _doubles)


def _sqlite_numbers(values: Values, convert: Converter) -> Column | None:
    if any(isinstance(value, str | bytes) for value in values):
        return None
    try:
        return convert([None if value is None else Decimal(repr(value)) for value in values])
    except ValueError:
        return None


def _sqlite_json(values: Values) -> Column | None:
    if any(isinstance(value, bytes) for value in values):
        return None
    texts = _texts([None if value is None else str(value) for value in values])
    try:
        return json_parsing.typed(imported("JSON", tables.as_json(texts)).storage)
    except ValueError:
        return None
