"""Which PostgreSQL type holds a column's values exactly, and how a value is spelt for a type.

A field's Arrow type depends on the batch: 7 may come as an integer, a double or JSON. So all that is
decided here goes by the values.
"""

from contextlib import suppress
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.shapes import EXACT_IN_DOUBLE
from headrace_engine.rows import json_parsing, jsonrows, tables
from headrace_engine.rows.columns import contiguous
from headrace_engine.rows.tables import Column
from headrace_engine.rows.times import TimeReader
from headrace_services.connectors.postgres.errors import RowError

_DOUBLE = "double precision"
_TIME = "timestamp with time zone"
_NUMBERS = {"bigint", _DOUBLE, "numeric"}
_TYPES = {
    "boolean": "boolean",
    "integer": "bigint",
    "double": _DOUBLE,
    "decimal": "numeric",
    "text": "text",
    "time": _TIME,
    "date": "date",
    "interval": "interval",
}
_TEXTS = {"text", _TIME, "date", "time without time zone", "interval", "bytea"}
"""The types whose values are text in JSON."""
_ISO_TYPES = {_TIME: tables.TIME, "date": pa.date32()}


def narrowed(values: Column) -> Column:
    """Return a JSON column as text or booleans if it holds nothing else, and others as they are."""
    if values.type != tables.JSON:
        return values
    texts = values.cast(pa.string())
    if _all(pc.match_substring_regex(texts, '^["tf]')):
        return json_parsing.typed(texts)
    return values


def sql_type(values: Column) -> str:
    """Return the type of a new column for values that have been `narrowed`."""
    arrow = values.type
    if arrow == tables.JSON:
        is_number = pc.match_substring_regex(values.cast(pa.string()), r"^[-\d]")
        return "numeric" if _all(is_number) else "jsonb"
    if pa.types.is_time(arrow):
        return "time without time zone"
    if pa.types.is_binary(arrow):
        return "bytea"
    return _TYPES.get(tables.shape_of(arrow).kind, "jsonb")


def wider_type(column_type: str, values: Column) -> str | None:
    """Return the type that a column needs to hold these values too, or None if it can already."""
    current = column_type.partition("(")[0]
    wanted = sql_type(values)
    if current in (wanted, "jsonb") or (current == "text" and wanted in _TEXTS):
        return None
    if {current, wanted} <= _NUMBERS:
        return None if _holds_numbers(current, values) else "numeric"  # It holds any number.
    if current in _ISO_TYPES and wanted == "text":
        with suppress(pa.ArrowInvalid):
            values.cast(_ISO_TYPES[current])
            return None
    return "jsonb"


def _holds_numbers(column_type: str, numbers: Column) -> bool:
    if column_type == "numeric":
        return True
    if numbers.type == tables.JSON or pa.types.is_decimal(numbers.type):
        texts = jsonrows.json_column(numbers).cast(pa.string())
        pattern = r"^-?\d{1,18}(\.0)?$" if column_type == "bigint" else r"^-?[\d.]{1,15}$"
        return _all(pc.match_substring_regex(texts, pattern))
    doubles = numbers.cast(pa.float64(), safe=False)
    is_small = pc.less(pc.abs(doubles), float(EXACT_IN_DOUBLE))
    return _all(pc.and_(is_small, pc.equal(doubles, pc.trunc(doubles))))


def conversion_sql(column: str, old_type: str, new_type: str) -> str:
    """Return SQL that converts a column's values to a wider type, as if they had been sent so."""
    if new_type == "numeric":
        return f"{column}::text::numeric"  # A direct cast keeps only 15 digits of a double.
    if old_type == _TIME:
        return f"to_jsonb((to_jsonb({column} AT TIME ZONE 'UTC') #>> '{{}}') || 'Z')"
    if old_type == "bytea":
        return f"to_jsonb(replace(encode({column}, 'base64'), E'\\n', ''))"
    return f"to_jsonb({column})"


def spelt_for(column_type: str, is_integer: bool, values: Column) -> Column:
    """Return values whose JSON form PostgreSQL reads rightly as a type. Raises `RowError`."""
    arrow = values.type
    if column_type in ("json", "jsonb"):
        return values
    if pa.types.is_binary(arrow) and column_type == "bytea":
        return pa.array([_hex(value) for value in values.to_pylist()], pa.string())
    if pa.types.is_floating(arrow):
        return _double_texts(contiguous(values))
    if column_type.startswith("timestamp") and arrow in (pa.string(), tables.JSON):
        return _time_texts(values)
    if arrow == tables.JSON and is_integer:
        # PostgreSQL would not take 1.0 for a whole number.
        texts = pc.replace_substring_regex(values.cast(pa.string()), r"^(-?\d+)\.0+$", r"\1")
        return tables.as_json(texts)
    return values


def _time_texts(values: Column) -> Column:
    """Write times in UTC. PostgreSQL would guess what `BST` or `01/03/2026` means."""
    reader = TimeReader()
    texts = contiguous(jsonrows.json_column(values).cast(pa.string()))
    times = contiguous(jsonrows.json_column(reader.read(values)).cast(pa.string()))
    is_infinite = pc.match_substring_regex(texts, '^"-?infinity"$', ignore_case=True)
    spelt = pc.if_else(is_infinite, texts, times)
    refused = texts.filter(spelt.is_null()).drop_null()
    if len(refused):
        text = refused[0].as_py()
        raise RowError(reader.refusal(msgspec.json.decode(text)) or f"{text} is not a time")
    return tables.as_json(spelt)


def _hex(value: Any) -> str | None:
    return None if value is None else f"\\x{value.hex()}"


def _double_texts(doubles: Column) -> Column:
    """Write a whole number without a point, and infinity as itself, which JSON would make null."""
    is_whole = pc.and_(pc.equal(doubles, pc.trunc(doubles)), pc.less(pc.abs(doubles), 9e18))
    integers = pc.if_else(is_whole, doubles, None).cast(pa.int64(), safe=False)
    texts = pc.coalesce(integers.cast(pa.string()), doubles.cast(pa.string()))
    return pc.if_else(pc.is_nan(doubles), None, texts)


def _all(conditions: Column) -> bool:
    return bool(pc.all(conditions, min_count=0).as_py())
