"""Gives one SQL type to values that stand side by side: the results of a `case`, the arguments of
`coalesce`, or the items of a list.

Each value keeps its kind, in JSON if need be. It may not take the kind of a field beside it, because
a field that is null in one row has a kind only if other rows of the batch give it one.
"""

from collections.abc import Sequence
from functools import reduce

from headrace_dscl import decimals, shapes
from headrace_dscl.expressions.operands import (
    NUMBERS,
    TIMES,
    Sql,
    as_decimal,
    as_double,
    as_json,
    decimal_text,
    exact_or_failure,
    read_as,
)
from headrace_dscl.shapes import DOUBLE, JSON, NULL, OTHER, Shape


def intended_kind(operands: Sequence[Sql]) -> str | None:
    """Return the kind that the expression shows it wants, as `coalesce(reading, 0)` does."""
    kinds = {sql.kind for sql in operands}
    constants = {sql.kind for sql in operands if sql.is_constant}
    if kinds & TIMES:
        return "time"
    if "text" in constants:
        return None
    if "decimal" in kinds:
        return "decimal"
    if constants & NUMBERS:
        return "double"
    return min((kinds & {"interval"}) | constants, default=None)


def converted(sql: Sql, kind: str | None, *, checks_range: bool) -> Sql:
    """Read text as the intended kind. Beside a decimal, any number becomes a decimal."""
    if kind is None or sql.kind == "null":
        return sql
    if kind == "decimal" and sql.kind in NUMBERS:
        return as_decimal(sql)
    if kind == "double" and sql.kind == "text" and checks_range:
        return _checked(sql)
    return read_as(sql, kind)


def unified(operands: Sequence[Sql], *, checks_range: bool) -> tuple[list[str], Shape]:
    """Return the SQL of the operands in one type, and the shape of that.

    `checks_range` makes the SQL fail where a double would round an integer.
    """
    kind = intended_kind(operands)
    operands = [converted(sql, kind, checks_range=checks_range) for sql in operands]
    shape = _common_shape({sql.shape for sql in operands} - {NULL})
    if shape == JSON:
        operands = [_as_tagged_json(sql) for sql in operands]
    elif shape == DOUBLE and checks_range:
        operands = [_checked(sql) if sql.kind == "integer" else sql for sql in operands]
    return [sql.text for sql in operands], shape


def _as_tagged_json(sql: Sql) -> Sql:
    if sql.kind != "decimal":
        return as_json(sql)
    return Sql(f"CAST({decimal_text(sql.text)} || '{decimals.TAG}' AS JSON)", JSON)


def _checked(sql: Sql) -> Sql:
    if sql.is_small:
        return sql
    double = as_double(sql).text
    return Sql(exact_or_failure(double, f"abs({double})"), DOUBLE)


def _common_shape(found: set[Shape]) -> Shape:
    if len(found) < 2:
        return next(iter(found), NULL)
    if {shape.kind for shape in found} == TIMES:
        return shapes.TIME
    if JSON not in found and any(OTHER in (shape, shape.item) for shape in found):
        return OTHER
    widened = reduce(shapes.widen, found)
    innermost = widened
    while innermost.item:
        innermost = innermost.item
    # DuckDB unites neither the members of structs nor JSON with other types as `widen` does.
    if innermost.kind in ("struct", "json"):
        return JSON
    return widened
