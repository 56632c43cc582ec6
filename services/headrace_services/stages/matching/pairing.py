"""Finding the stored rows that match others, and a row as one column of another."""

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl import shapes
from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.tables import Column, Table
from headrace_engine.streaming.state_backend import columns
from headrace_engine.streaming.state_backend.columns import Slots, key_names
from headrace_engine.streaming.state_backend.state_table import AT, StateTable


def near(
    state_table: StateTable, slots: Slots, rows: Table, distance_us: int | None
) -> tuple[Column, Table] | None:
    """Each pair of a row and a stored one with its `key`, whose `t_us` are at most that far apart.

    Gives the rows' places, in order, and the stored row for each.
    """
    around = slots.around(rows[AT])
    if not (stored := state_table.find(*around)):
        return None
    stored = stored.sort_by(AT).combine_chunks()
    pairs = [columns.matches(columns.whole(stored[AT]), addresses) for addresses in around]
    here, there = (pa.concat_arrays(list(part)) for part in zip(*pairs, strict=True))
    fits = pc.equal(rows["key"].take(here), stored["key"].take(there))
    if distance_us is not None:
        apart = pc.abs(pc.subtract(rows["t_us"].take(here), stored["t_us"].take(there)))
        fits = pc.and_(fits, pc.less_equal(apart, distance_us))
    here, there = here.filter(fits := columns.whole(fits)), there.filter(fits)
    order = pc.sort_indices(here)
    return (here.take(order), stored.take(there.take(order))) if len(here) else None


def has_key(inputs: Table) -> Column:
    """As in SQL, a key with a NULL in it matches nothing."""
    found = tables.repeat(True, inputs.num_rows)
    for name in key_names(inputs):
        found = pc.and_(found, pc.is_valid(inputs[name]))
    return columns.whole(found)


def as_column(rows: Table) -> Column:
    """Each row as a struct; or as JSON, where DuckDB could not take that struct."""
    names = tables.visible(rows)
    shape = shapes.shape_of(dict.fromkeys(names))
    if shape.kind == "struct" and all(rows[name].type != tables.JSON for name in names):
        return pa.StructArray.from_arrays([columns.whole(rows[name]) for name in names], names)
    lines = jsonrows.json_lines(rows).decode().split("\n")[:-1]
    return tables.as_json(pa.array(lines, pa.string()))
