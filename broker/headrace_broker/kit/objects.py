"""Converts between Arrow columns and Python objects, and changes no value either way.

Arrow's own conversions would: they give JSON as its text, round a nested integer beside a null, fill
`{}` with its neighbours' members, and make 1.0 of `True` beside a double.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from itertools import accumulate, chain
from numbers import Integral, Real
from types import NoneType
from typing import Any

import pyarrow as pa

from headrace_broker.kit.encoding import decode_exactly, encode_result
from headrace_dscl.shapes import can_be_struct

_JSON = pa.json_()


def has_json(arrow: Any) -> bool:
    """Return whether a type is JSON, or has JSON at any depth."""
    inner = (arrow.field(index).type for index in range(arrow.num_fields))
    return isinstance(arrow, pa.JsonType) or any(map(has_json, inner))


def values_of(column: Any) -> list[Any]:
    """Return a column's values, with JSON parsed at any depth."""
    values: list[Any] = column.to_pylist()
    if not has_json(column.type):
        return values
    return [_parsed(value, column.type) for value in values]


def _parsed(value: Any, arrow: Any) -> Any:
    if value is None:
        return None
    if pa.types.is_struct(arrow):
        return {field.name: _parsed(value[field.name], field.type) for field in arrow}
    if pa.types.is_list(arrow) or pa.types.is_large_list(arrow):
        return [_parsed(item, arrow.value_type) for item in value]
    return decode_exactly(value) if isinstance(arrow, pa.JsonType) else value


def rows_of(table: Any) -> list[dict[str, Any]]:
    names = table.column_names
    rows = zip(*map(values_of, table.columns), strict=True)
    return [dict(zip(names, row, strict=True)) for row in rows]


def table_of(rows: Sequence[Mapping[str, Any]]) -> Any:
    names = dict.fromkeys(chain.from_iterable(rows))
    return pa.table({name: column_of([row.get(name) for row in rows]) for name in names})


def column_of(values: Sequence[Any]) -> Any:
    """Make an array of Python objects. A leaf is JSON if no other type holds its values unchanged."""
    kinds = set(map(type, values)) - {NoneType}
    if not kinds:
        return pa.nulls(len(values))
    if all(issubclass(kind, dict) for kind in kinds):
        return _objects(values)
    if all(kind in (list, tuple) or kind.__name__ == "ndarray" for kind in kinds):
        return _lists(values)
    if all(issubclass(kind, datetime) for kind in kinds):
        unit = "ns" if any(getattr(value, "nanosecond", 0) for value in values) else "us"
        is_zoned = any(value and value.tzinfo for value in values)
        return pa.array(values, pa.timestamp(unit, "UTC" if is_zoned else None), from_pandas=True)
    if len(kinds) == 1 or _are_numbers_of_one_sort(kinds):
        with suppress(pa.ArrowException, OverflowError, TypeError):
            return pa.array(values, from_pandas=True)
    return _json(values)


def _are_numbers_of_one_sort(kinds: set[type]) -> bool:
    sort = (Integral, Decimal) if Decimal in kinds else Real
    return bool not in kinds and all(issubclass(kind, sort) for kind in kinds)


def _objects(values: Sequence[Any]) -> Any:
    present = [value for value in values if value is not None]
    names = dict.fromkeys(chain.from_iterable(present))
    if not (all(present) and all(type(name) is str for name in names) and can_be_struct(names)):
        return _json(values)
    members = [column_of([value and value.get(name) for value in values]) for name in names]
    return pa.StructArray.from_arrays(members, list(names), mask=_null_mask(values))


def _lists(values: Sequence[Any]) -> Any:
    present = [() if value is None else value for value in values]
    offsets = pa.array(accumulate(map(len, present), initial=0), pa.int32())
    items = column_of(list(chain.from_iterable(present)))
    return pa.ListArray.from_arrays(offsets, items, mask=_null_mask(values))


def _null_mask(values: Sequence[Any]) -> Any:
    return pa.array([value is None for value in values], pa.bool_())


def _json(values: Sequence[Any]) -> Any:
    texts = [None if text == b"null" else text for text in map(encode_result, values)]
    return _JSON.wrap_array(pa.array(texts, pa.string()))
