"""Finds one schema for a file whose batches differ in their columns, and fits each batch to it."""

from typing import Any

import pyarrow as pa

from headrace_engine.rows import json_decimals, tables
from headrace_engine.rows.tables import Column, Table
from headrace_engine.rows.uniting import unite

EMPTY = pa.schema([])


def extended(schema: Any, table: Table) -> Any:
    """Return a schema that also has a table's visible columns, and holds their values exactly.

    A wider type may not hold every earlier value, as a double does not hold every integer. So if a
    type has changed, extend the schema by the earlier tables once more.
    """
    types = dict(zip(schema.names, schema.types, strict=True))
    for name in tables.visible(table):
        types[name] = _united(types.get(name, pa.null()), table[name]).type
    return pa.schema(types)


def conformed(table: Table, schema: Any) -> Table:
    """Return a table with exactly the columns of a schema that was extended for it."""
    given = tables.columns_of(table)
    nulls = pa.nulls(table.num_rows)
    columns = [_united(field.type, given.get(field.name, nulls)) for field in schema]
    return pa.table(columns, schema=schema)


def _united(arrow: Any, values: Column) -> Column:
    """Return the values in a type that holds both them and those of another type."""
    values = json_decimals.as_typed(values)
    if arrow in (values.type, pa.null()):
        return values
    return unite([pa.nulls(1, arrow), values], keeps_kinds=False).slice(1)
