"""Making, combining and storing Arrow tables, and the hidden columns that rows carry.

Hidden columns make a stream a changelog, as in Flink's dynamic tables. A row with an `IDENTITY` is
an upsert: a later row with the same identity *revises* it, or *retracts* it if `RETRACTED` is set.
Windows and left joins make such rows. All other rows are only ever appended.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl import decimals, shapes
from headrace_dscl.shapes import Shape
from headrace_engine.rows.uniting import unite

# This module is the one that other packages import, so it exports these names as its own.
# isort: off
from headrace_engine.rows.schema import (
    DECIMAL as DECIMAL,
    HIDDEN as HIDDEN,
    JSON as JSON,
    TIME as TIME,
    Column as Column,
    Table as Table,
    arrow_type as arrow_type,
    as_json as as_json,
    list_column as list_column,
    normalise as normalise,
    shape_of as shape_of,
    storage_type as storage_type,
    struct_column as struct_column,
    visible as visible,
)
# isort: on

ARRIVED = HIDDEN + "arrived"
"""When the event arrived, in microseconds since 1970. Every row has it, even one with no fields."""
IDENTITY = HIDDEN + "identity"
"""The upsert key of a row that can be revised. A later row with the same identity replaces it."""
AS_OF = HIDDEN + "as of"
"""For a row with an identity: the time that it is about, in microseconds. A revision keeps it."""
REVISED = HIDDEN + "revised"
"""For a row with an identity: true if it may replace an earlier row, and false if it is the first.
NULL if it is the first and will never be revised."""
RETRACTED = HIDDEN + "retracted"
"""In a stream: true if the row with this identity has ceased to exist."""

INPUT_ORDER = HIDDEN + "place among the partitions"
"""While a batch is split over partitions: a number that sorts rows into their order of input."""

SHARED_FIELDS = 256
"""A table may have this many columns however few of them one of its rows has."""

STORED_HIDDEN = (ARRIVED, IDENTITY, AS_OF, REVISED)
"""The hidden columns that go with a row into a stream."""

_COMPRESS_FROM_BYTES = 2**14
_PLAIN_IPC = pa.ipc.IpcWriteOptions(use_threads=False)
_COMPRESSED_IPC = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


def column_of(values: Sequence[Any], shape: Shape | None = None) -> Column:
    """Make a column of JSON values. A leaf is JSON if no other type holds its values unchanged."""
    shape = shape or shapes.shape_of_all(values)
    if shape == shapes.DECIMAL and int in map(type, values):
        shape = shapes.JSON
    if shape == shapes.DECIMAL or not (shape.holds_json or shape.holds("decimal")):
        return pa.array(values, arrow_type(shape))
    if shape.item:
        lengths = pa.array([None if value is None else len(value) for value in values], pa.int32())
        items = [item for value in values if value for item in value]
        return list_column(lengths, column_of(items, shape.item))
    if shape.fields:
        members = {
            name: column_of([value.get(name) if value else None for value in values], inner)
            for name, inner in shape.fields
        }
        return struct_column(members, pa.array([value is None for value in values], pa.bool_()))
    texts = [None if value is None else decimals.encode_tagged(value) for value in values]
    return as_json(pa.array(texts, pa.string()))


def table_of(records: Sequence[Mapping[str, Any]], arrived: int) -> Table:
    """Make a table of JSON objects that all arrived at one time."""
    names = dict.fromkeys(
        name for record in records for name in record if not name.startswith(HIDDEN)
    )
    columns = {name: column_of([record.get(name) for record in records]) for name in names}
    return pa.table(columns | {ARRIVED: repeat(arrived, len(records))})


def stamped(table: Table, arrived: int) -> Table:
    """Give all rows that arrival time."""
    return table.append_column(ARRIVED, repeat(arrived, table.num_rows))


def repeat(value: Any, count: int) -> Column:
    return pa.repeat(value, count)


def columns_of(table: Table) -> dict[str, Column]:
    return dict(zip(table.column_names, table.columns, strict=True))


def with_only(rows: Table, fields: Collection[str]) -> Table:
    """Return those of the fields that the rows have, and the hidden columns."""
    return rows.select([name for name in rows.column_names if name in fields or name[:1] == HIDDEN])


def with_column(table: Table, name: str, values: Column) -> Table:
    """Replace the column of that name, or add it."""
    index = table.schema.get_field_index(name)
    return table.append_column(name, values) if index < 0 else table.set_column(index, name, values)


def flag(table: Table, name: str) -> Column | None:
    """Return a boolean column with NULL as false, or None if it is absent or true for no row."""
    if name in table.column_names and pc.any(table[name]).as_py():
        return pc.fill_null(table[name], False)
    return None


def index_mask(table: Table, wanted: Iterable[int]) -> Column:
    """Return a mask that is true for the rows at those indices."""
    return pc.is_in(indices(table.num_rows), pa.array(list(wanted), pa.int64()))


def without(table: Table, unwanted: Collection[int]) -> Table:
    """Return all but the rows at those indices."""
    return table.filter(pc.invert(index_mask(table, unwanted))) if unwanted else table


def with_retracted(table: Table) -> Table:
    """Add the visible column `retracted`, for readers outside, if any event is a retraction."""
    is_retracted = flag(table, RETRACTED)
    if is_retracted is None:
        return table
    return with_column(table, "retracted", is_retracted)


def indices(count: int) -> Column:
    """Return the indices of that many rows: 0, 1, 2 and so on."""
    return pa.arange(0, count)


def concat_unmarked(tables: Iterable[Table]) -> Table:
    """Concatenate tables. No value changes: see `uniting` for columns whose types differ.

    Nothing records which nulls this adds. For events, use `null_padding.concat_events`.
    """
    given = list(tables)
    parts = [table for table in given if table.num_rows] or given[:1]
    if len(parts) == 1:
        return parts[0]
    with suppress(pa.ArrowInvalid):
        return pa.concat_tables(parts)

    types: dict[str, list[Any]] = {}
    for schema in {part.schema.serialize().to_pybytes(): part.schema for part in parts}.values():
        for name, arrow in zip(schema.names, schema.types, strict=True):
            known = types.setdefault(name, [])
            if len(known) < 2 and arrow not in known and not pa.types.is_null(arrow):
                known.append(arrow)
    clashing = {name for name, known in types.items() if len(known) > 1}
    if not clashing:
        return pa.concat_tables(parts, promote_options="default")

    rests = []
    pieces: dict[str, list[Column]] = {name: [] for name in clashing}
    for part in parts:
        names = part.schema.names
        rests.append(part.select([name for name in names if name not in clashing]))
        for name in clashing:
            pieces[name].append(part[name] if name in names else pa.nulls(part.num_rows))
    columns = columns_of(pa.concat_tables(rests, promote_options="default"))
    columns |= {name: unite(pieces[name]) for name in clashing}
    return pa.table({name: columns[name] for name in types})


def pack(table: Table) -> bytes:
    """Encode a table as it is stored: an Arrow IPC stream."""
    options = _PLAIN_IPC
    # The first size is an upper bound of the second, and far quicker to find.
    if (
        table.get_total_buffer_size() >= _COMPRESS_FROM_BYTES
        and table.nbytes >= _COMPRESS_FROM_BYTES
    ):
        options = _COMPRESSED_IPC
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def unpack(data: bytes | memoryview) -> Table:
    return pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
