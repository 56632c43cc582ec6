"""The columns of a window's state, as operands of SQL aggregates."""

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.expressions.sql import NOTHING, Sql
from headrace_engine.rows import duck, tables
from headrace_engine.rows.tables import Table
from headrace_services.stages.aggregates import NUMERAL


def column_sql(table: Table, name: str) -> Sql:
    """Return the SQL that reads a column, which is NULL if the column is absent or has no type."""
    if name not in table.column_names or pa.types.is_null(table[name].type):
        return NOTHING
    return duck.reference(name, table[name].type)


def needs_order_key(table: Table, name: str) -> bool:
    """Return whether SQL would order a column as text although it may have numbers."""
    if name not in table.column_names:
        return False
    values = table[name]
    if values.type == pa.string():
        return bool(pc.any(pc.match_substring_regex(values, f"^{NUMERAL}$")).as_py())
    return bool(values.type == tables.JSON)
