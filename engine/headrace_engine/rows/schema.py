"""The types that columns may have, and the rule that tells hidden columns from visible ones.

Streams hold only a few Arrow types. `Shape` is the language's name for such a type, and `normalise`
converts a table from elsewhere. Outside this package, these names are used by way of `tables`.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl import decimals, shapes
from headrace_dscl.shapes import Shape

type Table = Any
"""A `pyarrow.Table`. An empty one is false."""
type Column = Any
"""A `pyarrow.Array` or `pyarrow.ChunkedArray`."""

HIDDEN = "\0"
"""Starts the names of columns that travel with a row, and that no user or service sees."""

JSON = pa.json_()
TIME = pa.timestamp("us", "UTC")
DECIMAL = pa.decimal128(decimals.WHOLE_DIGITS + decimals.PLACES, decimals.PLACES)
_TYPES = {
    "null": pa.null(), "boolean": pa.bool_(), "integer": pa.int64(), "double": pa.float64(),
    "decimal": DECIMAL, "text": pa.string(), "time": TIME, "date": pa.date32(), "json": JSON,
}  # fmt: skip
_SHAPES = {arrow: Shape(kind) for kind, arrow in _TYPES.items()}  # type: ignore[arg-type]


def visible(table: Table) -> list[str]:
    """Return the names of the columns that users and services see."""
    return [name for name in table.column_names if not name.startswith(HIDDEN)]


def arrow_type(shape: Shape) -> Any:
    """Return the Arrow type that holds values of a shape."""
    if shape.item:
        return pa.list_(arrow_type(shape.item))
    if shape.fields:
        return pa.struct([(name, arrow_type(inner)) for name, inner in shape.fields])
    return _TYPES[shape.kind]


def shape_of(arrow: Any) -> Shape:
    """Return the shape that expressions take an Arrow type for."""
    if arrow == JSON:
        return shapes.JSON
    if pa.types.is_list(arrow):
        return Shape("list", shape_of(arrow.value_type))
    if pa.types.is_struct(arrow):
        return Shape("struct", fields=tuple((field.name, shape_of(field.type)) for field in arrow))
    if pa.types.is_timestamp(arrow):
        return shapes.TIME
    if pa.types.is_decimal(arrow):
        return Shape("decimal", wide=arrow.scale > decimals.PLACES)
    if pa.types.is_integer(arrow):
        return shapes.DECIMAL if arrow == pa.uint64() else shapes.INTEGER
    if pa.types.is_interval(arrow) or pa.types.is_duration(arrow):
        return shapes.INTERVAL
    if isinstance(arrow, pa.BaseExtensionType):
        return shapes.OTHER
    return _SHAPES.get(arrow, shapes.OTHER)


def as_json(texts: Column) -> Column:
    """Mark a column of JSON texts as JSON."""
    if isinstance(texts, pa.ChunkedArray) and not len(texts):
        return pa.chunked_array(
            [pa.array([], JSON)]
        )  # Arrow aborts the process if there is no chunk to wrap.
    return JSON.wrap_array(texts)


def storage_type(arrow: Any) -> Any:
    """Return a type with text in the place of JSON, at any depth. Columns cast both ways.

    Some of Arrow's functions, such as `if_else` and `coalesce`, do not take JSON.
    """
    if pa.types.is_list(arrow):
        return pa.list_(storage_type(arrow.value_type))
    if pa.types.is_struct(arrow):
        return pa.struct([(field.name, storage_type(field.type)) for field in arrow])
    return pa.string() if arrow == JSON else arrow


def list_column(lengths: Column, items: Column) -> Column:
    """Make an array of lists from their lengths and all their items. A NULL length is a NULL list."""
    ends = pc.cumulative_sum(pc.fill_null(lengths.cast(pa.int32()), 0))
    offsets = pa.concat_arrays([pa.array([0], pa.int32()), ends])
    return pa.ListArray.from_arrays(offsets, items, mask=lengths.is_null())


def struct_column(members: Mapping[str, Column], is_null: Column) -> Column:
    """Make an array of structs from an array for each member."""
    return pa.StructArray.from_arrays(list(members.values()), list(members), mask=is_null)


def normalise(table: Table) -> Table:
    """Convert a table from elsewhere to the types that streams have, or raise `ValueError`."""
    if len(set(table.column_names)) < table.num_columns:
        raise ValueError("two columns have the same name")
    columns = {}
    for name in table.column_names:
        try:
            columns[name] = _normalise_column(table[name])
        except pa.ArrowException:
            raise ValueError(
                f"the column {name!r} has the type {table[name].type}; make it text or numbers"
            ) from None
    return pa.table(columns)


def _normalise_column(values: Column) -> Column:
    arrow = values.type
    if pa.types.is_dictionary(arrow):
        return _normalise_column(values.cast(arrow.value_type))
    if pa.types.is_floating(arrow) and arrow != pa.float64():
        # By way of text, so that 0.1 stays 0.1.
        return values.cast(pa.string()).cast(pa.float64())
    if (
        pa.types.is_timestamp(arrow)
        or pa.types.is_integer(arrow)
        or (pa.types.is_decimal(arrow) and not arrow.scale)
    ):
        with suppress(pa.ArrowInvalid):
            return values.cast(TIME if pa.types.is_timestamp(arrow) else pa.int64())
    normal = _normal_type(arrow)
    return values if normal == arrow else values.cast(normal)


def _normal_type(arrow: Any) -> Any:
    if pa.types.is_large_string(arrow) or pa.types.is_string_view(arrow):
        return pa.string()
    if pa.types.is_binary_view(arrow):
        return pa.binary()
    if (
        pa.types.is_list(arrow)
        or pa.types.is_large_list(arrow)
        or pa.types.is_fixed_size_list(arrow)
    ):
        return pa.list_(_normal_type(arrow.value_type))
    if pa.types.is_struct(arrow):
        return pa.struct([(field.name, _normal_type(field.type)) for field in arrow])
    if pa.types.is_timestamp(arrow):
        return pa.timestamp(arrow.unit, "UTC")
    return pa.int64() if pa.types.is_signed_integer(arrow) else arrow
