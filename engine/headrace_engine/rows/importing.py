"""Converts Arrow columns from outside to the types that streams have, at any depth.

Parquet files, Arrow bodies, database tables and the frames that services return all come in here.
A type is kept if it says what a value means, as a decimal or a duration does. An encoding, such as
a dictionary, a view or a narrow integer, is not. So a value is the same as it would be in JSON.
"""

from contextlib import suppress
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from headrace_broker.kit.decimal_tags import untagged
from headrace_dscl import shapes
from headrace_engine.rows import duck, json_nesting
from headrace_engine.rows.columns import contiguous
from headrace_engine.rows.decimals import texts_of
from headrace_engine.rows.jsonrows import json_column
from headrace_engine.rows.schema import (
    DECIMAL,
    TIME,
    Column,
    Table,
    as_json,
    list_column,
    struct_column,
    visible,
)

_DIGITS_MAX = DECIMAL.precision
_SAME_VALUES = {
    pa.large_string(): pa.string(),
    pa.string_view(): pa.string(),
    pa.large_binary(): pa.binary(),
    pa.binary_view(): pa.binary(),
    pa.date64(): pa.date32(),
    pa.bool8(): pa.bool_(),
}
_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)


class ColumnTypeError(ValueError):
    """No value of a column can be converted."""


def imported_columns(table: Table) -> dict[str, Column]:
    """Convert the visible columns of a table, or raise `ValueError`."""
    check_names(table)
    return {name: imported(name, table[name]) for name in visible(table)}


def check_names(table: Table) -> None:
    if len(set(table.column_names)) < table.num_columns:
        raise ColumnTypeError("two columns have the same name")


def imported(name: str, values: Column) -> Column:
    """Convert a column. Raise `ColumnTypeError` for its type, or `ValueError` for some value."""
    try:
        values.validate(full=True)
        return _converted(contiguous(values))
    except pa.ArrowNotImplementedError, pa.ArrowTypeError, duck.SqlError:
        raise ColumnTypeError(
            f"the column {name!r} has the type {values.type}; make it text or numbers"
        ) from None
    except (pa.ArrowException, ValueError, RecursionError) as error:
        raise ValueError(f"the field {name!r} is not a valid {values.type}: {error}") from None


def _converted(values: Column) -> Column:
    arrow = values.type
    if arrow in _SAME_VALUES:
        return values.cast(_SAME_VALUES[arrow])
    if pa.types.is_dictionary(arrow):
        # Arrow cannot take from a dictionary of views.
        if arrow.value_type in _SAME_VALUES:
            return _converted(values.dictionary).take(values.indices)
        return _converted(values.dictionary_decode())
    if pa.types.is_run_end_encoded(arrow):
        return _converted(pc.run_end_decode(values))
    if isinstance(arrow, pa.BaseExtensionType):
        return _from_extension(values)
    if pa.types.is_map(arrow):
        return _from_maps(values)
    if isinstance(arrow, _LISTS):
        items = _converted(values.flatten())
        if _list_nesting(items.type) >= shapes.LIST_NESTING_MAX:
            items = contiguous(json_column(items))
        return list_column(pc.list_value_length(values), items)
    if pa.types.is_struct(arrow):
        return _from_structs(values)
    if pa.types.is_union(arrow):
        raise pa.ArrowTypeError("a union")
    return _from_scalars(values)


def _list_nesting(arrow: Any) -> int:
    inner = (_list_nesting(arrow.field(index).type) for index in range(arrow.num_fields))
    return int(pa.types.is_list(arrow)) + max(inner, default=0)


def _from_scalars(values: Column) -> Column:
    arrow = values.type
    if pa.types.is_integer(arrow):
        return _first_exact(values, pa.int64(), pa.uint64())
    if pa.types.is_floating(arrow):
        return _from_floats(values)
    if pa.types.is_decimal(arrow):
        return _from_decimals(values)
    if pa.types.is_timestamp(arrow):
        return _first_exact(values, TIME, pa.timestamp("ns", "UTC"))
    if pa.types.is_time(arrow):
        return _first_exact(values, pa.time64("us"), pa.time64("ns"))
    if pa.types.is_duration(arrow):
        return _first_exact(values, pa.duration("us"), pa.duration("ns"))
    if pa.types.is_fixed_size_binary(arrow):
        return values.cast(pa.binary())
    return values


def _first_exact(values: Column, usual: Any, other: Any) -> Column:
    """Cast values to the usual type or, if that would change one, to the other."""
    try:
        return values.cast(usual)
    except pa.ArrowInvalid:
        return values.cast(other)


def _from_floats(values: Column) -> Column:
    """Return doubles in which NaN is NULL, as it is in JSON and CSV."""
    if values.type != pa.float64():
        values = values.cast(pa.string()).cast(pa.float64())  # By way of text, 0.1 stays 0.1.
    is_nan = pc.is_nan(values)
    return pc.if_else(is_nan, None, values) if is_nan.true_count else values


def _from_decimals(values: Column) -> Column:
    """Return integers or decimals of 128 bits. Numbers that are too long for those become JSON."""
    precision = values.type.precision
    scale = values.type.scale
    if values.type.bit_width < DECIMAL.bit_width:
        values = values.cast(pa.decimal128(precision, scale))
    candidates = [pa.int64()] if scale <= 0 else []
    if 0 <= scale <= precision <= _DIGITS_MAX:
        candidates.append(pa.decimal128(precision, scale))
    candidates += [DECIMAL, pa.decimal128(_DIGITS_MAX, min(max(scale, 0), _DIGITS_MAX))]
    for arrow in candidates:
        with suppress(pa.ArrowInvalid):
            return values.cast(arrow)
    return as_json(texts_of(values))


def _from_extension(values: Column) -> Column:
    if isinstance(values.type, pa.UuidType):
        return contiguous(duck.query("SELECT CAST(c AS VARCHAR) AS v FROM t", {"c": values})["v"])
    if isinstance(values.type, pa.JsonType):
        return _from_json(values.storage.cast(pa.string()))
    return _converted(values.storage)


def _from_json(texts: Column) -> Column:
    """Check JSON texts and put each on one line, since outputs copy them as they are."""
    coded = texts.dictionary_encode()
    if json_nesting.too_deep(coded.dictionary, depth=1):
        raise ValueError(json_nesting.REASON)
    compact = [msgspec.json.format(text, indent=-1) for text in coded.dictionary.to_pylist()]
    distinct = pa.array([None if text == "null" else text for text in compact], pa.string())
    # A user's 1.5E-00 is no tagged decimal.
    return untagged(as_json(distinct)).take(coded.indices)


def _from_structs(structs: Column) -> Column:
    names = structs.type.names
    members = [_converted(member) for member in structs.flatten()]
    if shapes.can_be_struct(names):
        return struct_column(dict(zip(names, members, strict=True)), structs.is_null())
    pairs = [_pairs(pa.repeat(n, len(structs)), m) for n, m in zip(names, members, strict=True)]
    inside = pc.binary_join_element_wise(*pairs, ",") if pairs else ""
    return as_json(pc.if_else(structs.is_null(), None, _braced(inside)))


def _from_maps(maps: Column) -> Column:
    """Return maps as JSON objects. A key that is not text is written as text."""
    entries = maps.cast(pa.list_(maps.type.field(0)))
    keys, items = map(_converted, entries.flatten().flatten())
    pairs = list_column(pc.list_value_length(entries), _pairs(keys, items))
    return as_json(_braced(pc.binary_join(pairs, ",")))


def _pairs(keys: Column, items: Column) -> Column:
    """Return the JSON text of each member of an object, as in `"a":1`."""
    names = _json_texts(keys)
    names = pc.if_else(pc.starts_with(names, '"'), names, _json_texts(names))
    return pc.binary_join_element_wise(names, _json_texts(items), ":")


def _json_texts(values: Column) -> Column:
    return pc.fill_null(contiguous(json_column(values).cast(pa.string())), "null")


def _braced(texts: Column) -> Column:
    return pc.binary_join_element_wise("{", texts, "}", "")
