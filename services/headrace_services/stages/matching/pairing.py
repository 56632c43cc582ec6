"""What the matching stages share: finding stored rows by key, and nesting a row in another."""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl import shapes
from headrace_engine.rows import columns, jsonrows, tables
from headrace_engine.rows.columns import Slots, key_names
from headrace_engine.rows.tables import Column, Table
from headrace_engine.streaming.state_backend.state_table import AT, StateTable

ColumnPair = tuple[str, str]
"""The name of a column in a stage's own stream, and of its counterpart in the other."""


class Matches(NamedTuple):
    """Pairs of a row and a stored row."""

    indices: Column
    """For each pair, the index of the row. These never fall."""
    stored: Table
    """For each pair, the stored row."""


def near(
    state_table: StateTable, slots: Slots, rows: Table, distance_us: int | None
) -> Matches | None:
    """Find each row's stored rows that have its `key`, and a `t_us` at most `distance_us` from its own."""
    around = slots.around(rows[AT])
    stored = state_table.find(*around)
    if not stored:
        return None
    stored = stored.sort_by(AT).combine_chunks()
    candidates = [
        columns.matches(columns.contiguous(stored[AT]), addresses) for addresses in around
    ]
    in_rows = pa.concat_arrays([indices for indices, _ in candidates])
    in_stored = pa.concat_arrays([indices for _, indices in candidates])
    fits = pc.equal(rows["key"].take(in_rows), stored["key"].take(in_stored))
    if distance_us is not None:
        apart = pc.abs(pc.subtract(rows["t_us"].take(in_rows), stored["t_us"].take(in_stored)))
        fits = pc.and_(fits, pc.less_equal(apart, distance_us))
    fits = columns.contiguous(fits)
    in_rows = in_rows.filter(fits)
    if not len(in_rows):
        return None
    order = pc.sort_indices(in_rows)
    return Matches(in_rows.take(order), stored.take(in_stored.filter(fits).take(order)))


def has_key(inputs: Table) -> Column:
    """Return whether each row's key is free of NULL. As in SQL, any other key matches nothing."""
    found = tables.repeat(True, inputs.num_rows)
    for name in key_names(inputs):
        found = pc.and_(found, pc.is_valid(inputs[name]))
    return columns.contiguous(found)


def as_column(rows: Table) -> Column:
    """Return each row as one value: a struct, or JSON where DuckDB could not take that struct."""
    names = tables.visible(rows)
    shape = shapes.shape_of(dict.fromkeys(names))
    if shape.kind == "struct" and all(rows[name].type != tables.JSON for name in names):
        return pa.StructArray.from_arrays([columns.contiguous(rows[name]) for name in names], names)
    lines = jsonrows.padded_lines(rows, tags=True).decode().split("\n")[:-1]
    return tables.as_json(pa.array(lines, pa.string()))
