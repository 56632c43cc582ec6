"""What the matching stages share: finding stored rows by key, and nesting a row in another."""

from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl import shapes
from headrace_engine.growth_quota import GrowthQuota
from headrace_engine.rows import columns, jsonrows, tables, value_sizes
from headrace_engine.rows.columns import Slots, key_names
from headrace_engine.rows.tables import Column, Table
from headrace_engine.streaming.state_backend.state_table import AT, StateTable

ColumnPair = tuple[str, str]
"""The name of a column in a stage's own stream, and of its counterpart in the other."""
_CANDIDATES_MAX = 2**19


class Matches(NamedTuple):
    """Pairs of a row and a stored row."""

    indices: Column
    """For each pair, the index of the row. These never fall."""
    stored: Table
    """For each pair, the stored row."""


def near(
    state_table: StateTable,
    slots: Slots,
    rows: Table,
    distance_us: int | None,
    quota: GrowthQuota | None = None,
) -> Matches | None:
    """Find each row's stored rows that have its `key`, and a `t_us` at most `distance_us` from its own.

    The quota is charged for both rows of each pair.
    """
    stored = _candidates(state_table, slots, rows)
    if not stored:
        return None
    pieces = []
    for in_rows, in_stored in _pairs(stored, slots, rows, distance_us):
        if quota:
            size_bytes = value_sizes.taken_bytes(stored, in_stored)
            quota.charge(size_bytes + value_sizes.taken_bytes(rows, in_rows))
        pieces.append((in_rows, in_stored))
    if not pieces:
        return None
    in_rows, in_stored = map(pa.concat_arrays, zip(*pieces, strict=True))
    order = pc.sort_indices(in_rows)
    return Matches(in_rows.take(order), stored.take(in_stored.take(order)))


def without_partner(
    state_table: StateTable, slots: Slots, rows: Table, distance_us: int | None
) -> Table:
    """Return the rows for which `near` would find nothing."""
    stored = _candidates(state_table, slots, rows)
    pairs = _pairs(stored, slots, rows, distance_us) if stored else ()
    matched = pa.chunked_array([pc.unique(in_rows) for in_rows, _ in pairs], pa.int64())
    return rows.filter(pc.invert(pc.is_in(tables.indices(rows.num_rows), matched.combine_chunks())))


def _candidates(state_table: StateTable, slots: Slots, rows: Table) -> Table | None:
    stored = state_table.find(*slots.around(rows[AT]))
    return stored.sort_by(AT).combine_chunks() if stored else None


def _pairs(
    stored: Table, slots: Slots, rows: Table, distance_us: int | None
) -> Iterator[tuple[Column, Column]]:
    """Yield the indices of rows and of their partners, a bounded number of candidates at a time."""
    addresses = columns.contiguous(stored[AT])
    step = rows.num_rows
    if step * stored.num_rows > _CANDIDATES_MAX:
        longest = pc.max(pc.value_counts(addresses).field("counts")).as_py()
        step = max(_CANDIDATES_MAX // longest, 1)
    for start in range(0, rows.num_rows, step):
        piece = rows.slice(start, step)
        candidates = [columns.matches(addresses, wanted) for wanted in slots.around(piece[AT])]
        in_rows = pa.concat_arrays([indices for indices, _ in candidates])
        in_stored = pa.concat_arrays([indices for _, indices in candidates])
        fits = pc.equal(piece["key"].take(in_rows), stored["key"].take(in_stored))
        if distance_us is not None:
            apart = pc.abs(pc.subtract(piece["t_us"].take(in_rows), stored["t_us"].take(in_stored)))
            fits = pc.and_(fits, pc.less_equal(apart, distance_us))
        fits = columns.contiguous(fits)
        if fits.true_count:
            yield pc.add(in_rows.filter(fits), start), in_stored.filter(fits)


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
