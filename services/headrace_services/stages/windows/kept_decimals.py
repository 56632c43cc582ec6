"""Keeps decimals in columns of their own, in the state of a window that keeps its rows.

A column of state holds the rows of many batches and windows. If it had decimals beside doubles or
integers, those would become decimals too, and would add up otherwise than they do alone.
"""

from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import tables
from headrace_engine.rows.tables import Column, Table
from headrace_engine.rows.uniting import unite

_PREFIX = "decimal_"


def set_apart(rows: Table, inputs: Collection[str]) -> Table:
    """Rename each of these inputs that is a column of decimals."""
    names = {
        field.name: _PREFIX + field.name
        for field in rows.schema
        if field.name in inputs and pa.types.is_decimal(field.type)
    }
    return rows.rename_columns(names) if names else rows


def columns_of(state: Table, name: str) -> list[Column]:
    """Return an input's column of decimals and that of its other values, where it has them."""
    found = [state[each] for each in (name, _PREFIX + name) if each in state.column_names]
    if len(found) == 2 and pa.types.is_decimal(found[0].type):
        return [_merged(*found)]  # State of format 1 has decimals under the input's own name.
    return found


def rejoined(state: Table, inputs: Collection[str]) -> Table:
    """Give each input one column again, for the calls that do not add its values up."""
    for name in inputs:
        if _PREFIX + name in state.column_names:
            values = state[_PREFIX + name]
            if name in state.column_names:
                values = _merged(state[name], values)
            state = tables.with_column(state.drop_columns(_PREFIX + name), name, values)
    return state


def _merged(others: Column, decimals: Column) -> Column:
    if others.null_count == len(others):
        return decimals
    rows = tables.indices(len(others))
    places = pc.if_else(decimals.is_valid(), pc.add(rows, len(others)), rows)
    return unite([others, decimals]).take(places)
