"""Arrow tables: their types, how they are made, joined and stored, and their hidden columns."""

import io
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl import shapes
from headrace_dscl.shapes import Shape

Table: TypeAlias = Any
Column: TypeAlias = Any

HIDDEN = "\0"
"""Starts the names of columns that travel with a row, and that no user or service sees."""
ARRIVED = HIDDEN + "arrived"
"""Microseconds since 1970. Every row has it, so a row of no fields is still a row."""
IDENTITY = HIDDEN + "identity"
"""A row that has one can be revised: a later row with the same replaces it."""
AS_OF = HIDDEN + "as of"
"""With an identity: the time that the row is about, in microseconds. A revision keeps it."""
REVISED = HIDDEN + "revised"
"""With an identity: an earlier row may have had the same. NULL: neither has one, nor will a later one."""
RETRACTED = HIDDEN + "retracted"
"""In a stream: the row with this identity has ceased to exist."""

PLACE = HIDDEN + "place among the partitions"
"""While a batch is split: where a row stood in it."""

TRAVELLING = (ARRIVED, IDENTITY, AS_OF, REVISED)
"""The hidden columns that go with a row into a stream."""

JSON = pa.json_()
TIME = pa.timestamp("us", "UTC")
_TYPES = {
    "null": pa.null(), "boolean": pa.bool_(), "integer": pa.int64(), "double": pa.float64(),
    "text": pa.string(), "time": TIME, "date": pa.date32(), "json": JSON,
}  # fmt: skip
_SHAPES = {arrow: Shape(kind) for kind, arrow in _TYPES.items()}  # type: ignore[arg-type]
_COMPRESS_FROM_BYTES = 2**14
_encode = msgspec.json.Encoder().encode


def arrow_type(shape: Shape) -> Any:
    if shape.holds_json:
        return JSON
    if shape.item:
        return pa.list_(arrow_type(shape.item))
    if shape.fields:
        return pa.struct([(name, arrow_type(inner)) for name, inner in shape.fields])
    return _TYPES[shape.kind]


def shape_of(arrow: Any) -> Shape:
    if arrow == JSON:
        return shapes.JSON
    if pa.types.is_list(arrow):
        return Shape("list", shape_of(arrow.value_type))
    if pa.types.is_struct(arrow):
        return Shape("struct", fields=tuple((field.name, shape_of(field.type)) for field in arrow))
    if pa.types.is_timestamp(arrow):
        return shapes.TIME
    if pa.types.is_decimal(arrow) or pa.types.is_integer(arrow):
        return shapes.INTEGER if arrow == pa.int64() else shapes.DOUBLE
    if pa.types.is_interval(arrow) or pa.types.is_duration(arrow):
        return shapes.INTERVAL
    return (
        shapes.OTHER
        if isinstance(arrow, pa.BaseExtensionType)
        else _SHAPES.get(arrow, shapes.OTHER)
    )


def column_of(values: Sequence[Any], shape: Shape | None = None) -> Column:
    """JSON values as a column, with none changed: what no other type holds stays JSON."""
    shape = shape or shapes.shape_of_all(values)
    if not shape.holds_json:
        return pa.array(values, arrow_type(shape))
    return as_json(
        pa.array([None if value is None else _encode(value) for value in values], pa.string())
    )


def as_json(texts: Column) -> Column:
    # Arrow aborts the process if there is no chunk to wrap.
    return JSON.wrap_array(texts if len(texts) else pa.array([], texts.type))


def table_of(records: Sequence[Mapping[str, Any]], arrived: int) -> Table:
    names = dict.fromkeys(
        name for record in records for name in record if not name.startswith(HIDDEN)
    )
    columns = {name: column_of([record.get(name) for record in records]) for name in names}
    return pa.table(columns | {ARRIVED: repeat(arrived, len(records))})


def stamped(table: Table, arrived: int) -> Table:
    return table.append_column(ARRIVED, repeat(arrived, table.num_rows))


def repeat(value: Any, count: int) -> Column:
    return pa.repeat(value, count)


def visible(table: Table) -> list[str]:
    return [name for name in table.column_names if not name.startswith(HIDDEN)]


def columns_of(table: Table) -> dict[str, Column]:
    return dict(zip(table.column_names, table.columns, strict=True))


def with_column(table: Table, name: str, values: Column) -> Table:
    place = table.schema.get_field_index(name)
    return table.append_column(name, values) if place < 0 else table.set_column(place, name, values)


def flag(table: Table, name: str) -> Column | None:
    """A hidden flag, if any row has it set."""
    if name in table.column_names and pc.any(table[name]).as_py():
        return pc.fill_null(table[name], False)
    return None


def among_places(table: Table, wanted: Iterable[int]) -> Column:
    return pc.is_in(places(table.num_rows), pa.array(list(wanted), pa.int64()))


def without(table: Table, unwanted: Collection[int]) -> Table:
    """All but the rows at those places."""
    return table.filter(pc.invert(among_places(table, unwanted))) if unwanted else table


def with_retracted(table: Table) -> Table:
    """Events as those outside see them, with `retracted` where any is."""
    return (
        table if (gone := flag(table, RETRACTED)) is None else with_column(table, "retracted", gone)
    )


def places(count: int) -> Column:
    return pa.arange(0, count)


def normalise(table: Table) -> Table:
    """A table from elsewhere, in the few types that streams have."""
    if len(set(table.column_names)) < table.num_columns:
        raise ValueError("two columns have the same name")
    columns = {}
    for name in table.column_names:
        try:
            columns[name] = _plain(table[name])
        except pa.ArrowException:
            raise ValueError(
                f"the column {name!r} has the type {table[name].type}; make it text or numbers"
            ) from None
    return pa.table(columns)


def _plain(values: Column) -> Column:
    arrow = values.type
    if pa.types.is_dictionary(arrow):
        return _plain(values.cast(arrow.value_type))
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
    plain = _plain_type(arrow)
    return values if plain == arrow else values.cast(plain)


def _plain_type(arrow: Any) -> Any:
    if pa.types.is_large_string(arrow) or pa.types.is_string_view(arrow):
        return pa.string()
    if pa.types.is_binary_view(arrow):
        return pa.binary()
    if (
        pa.types.is_list(arrow)
        or pa.types.is_large_list(arrow)
        or pa.types.is_fixed_size_list(arrow)
    ):
        return pa.list_(_plain_type(arrow.value_type))
    if pa.types.is_struct(arrow):
        return pa.struct([(field.name, _plain_type(field.type)) for field in arrow])
    if pa.types.is_timestamp(arrow):
        return pa.timestamp(arrow.unit, "UTC")
    return pa.int64() if pa.types.is_signed_integer(arrow) else arrow


def widened(tables: Sequence[Table]) -> Table | None:
    """One table of them all, if Arrow's own types hold every value as it is."""
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError):
        return None


def concat(tables: Iterable[Table]) -> Table:
    """One table of them all. A column whose parts have no type in common becomes JSON."""
    from headrace_engine.rows.jsonrows import json_column

    given = list(tables)
    parts = [table for table in given if table.num_rows] or given[:1]
    if (whole := parts[0] if len(parts) == 1 else widened(parts)) is not None:
        return whole
    for name in dict.fromkeys(name for part in parts for name in part.column_names):
        if widened([part.select([name]) for part in parts if name in part.column_names]) is None:
            parts = [
                with_column(part, name, json_column(part[name]))
                if name in part.column_names
                else part
                for part in parts
            ]
    return pa.concat_tables(parts, promote_options="permissive")


def pack(table: Table) -> bytes:
    """A table as it is stored: an Arrow IPC stream."""
    compression = "lz4" if table.nbytes >= _COMPRESS_FROM_BYTES else None
    options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    sink = io.BytesIO()
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return sink.getvalue()


def unpack(data: bytes) -> Table:
    return pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
