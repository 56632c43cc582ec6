"""The columns of a window's state, as operands of SQL aggregates."""

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.expressions.operands import CONTAINERS
from headrace_dscl.expressions.ordering import NUMBER_TEXT
from headrace_dscl.expressions.sql import NOTHING, Sql
from headrace_dscl.shapes import EXACT_IN_DOUBLE
from headrace_engine.rows import columns, duck, json_decimals, tables
from headrace_engine.rows.tables import Column, Table


def column_sql(table: Table, name: str) -> Sql:
    """Return the SQL that reads a column, which is NULL if the column is absent or has no type."""
    if name not in table.column_names or pa.types.is_null(table[name].type):
        return NOTHING
    return duck.reference(name, table[name].type)


def needs_order_key(table: Table, name: str) -> bool:
    """Return whether SQL might order a column's values otherwise than in a column of JSON."""
    if name not in table.column_names:
        return False
    values = table[name]
    if values.type == pa.string():
        return bool(pc.any(pc.match_substring_regex(values, f"^{NUMBER_TEXT}$")).as_py())
    return tables.shape_of(values.type).kind in ("json", *CONTAINERS)


def by_decimals(state: Table, name: str) -> list[Table]:
    """Divide the rows of state so that the windows with only decimals in a column have it in that type."""
    if name not in state.column_names:
        return [state]
    *others, decimals = json_decimals.apart(state[name])
    if not pa.types.is_decimal(decimals.type):
        return [state]
    typed = tables.with_column(state, name, decimals)
    if not others:
        return [typed]
    windows = columns.joined(state["w"], state["key"])
    is_counted = others[0].is_valid()
    if "alive" in state.column_names:
        is_counted = pc.and_(is_counted, pc.fill_null(state["alive"], True))
    has_others = columns.among(windows, windows.filter(is_counted))
    parts = typed.filter(pc.invert(has_others)), state.filter(has_others)
    return [part for part in parts if part.num_rows]


def booleans_as_numbers(values: Column) -> Column:
    """Return a column with 1 in the place of true, and 0 in the place of false."""
    if values.type == pa.bool_():
        return values.cast(pa.int64())
    if values.type != tables.JSON:
        return values
    texts = pc.replace_substring(values.cast(pa.string()), "true", "1")
    return tables.as_json(pc.replace_substring(texts, "false", "0"))


def with_exact_integers(numbers: Column, written: Column) -> Column:
    """Undo the rounding of large integers that were read from text or JSON as doubles."""
    if written.type not in (tables.JSON, pa.string()):
        return numbers
    if numbers.type == tables.JSON:
        numbers = numbers.cast(pa.string()).cast(pa.float64())
    if numbers.type != pa.float64():
        return numbers
    is_wide = pc.greater_equal(pc.abs(numbers), float(EXACT_IN_DOUBLE))
    texts = pc.ascii_trim(pc.if_else(is_wide, written.cast(pa.string()), None), '"')
    integers = pc.if_else(pc.match_substring_regex(texts, r"^-?\d+$"), texts, None)
    if integers.null_count == len(integers):
        return numbers
    pairs = zip(numbers.to_pylist(), integers.to_pylist(), strict=True)
    return tables.column_of([double if exact is None else int(exact) for double, exact in pairs])
