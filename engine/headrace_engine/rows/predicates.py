"""Computes the simplest conditions with Arrow's kernels, which start in microseconds.

A DuckDB query costs about a millisecond before its first row. That is most of the cost of a filter
or a rule, when a hundred of them read one stream or when a batch has one row.

DuckDB defines what an expression means. This module takes only what can never fail and needs no
cast: comparisons of a column with constants of its own kind, tests for NULL, and `and`, `or` and
`not` of those. That depends on the columns' types, so it is decided for each schema.
"""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.expressions.tree import Node
from headrace_engine.rows.schema import Column, Table

type Kernel = Callable[[Table], Column]

_COMPARISONS = {
    "=": "equal",
    "<>": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}
# In DuckDB, NaN is greater than any number. In Arrow it is neither greater nor less.
_OPPOSITES = {">": "<=", ">=": "<"}
_CONNECTIVES = {"and": "and_kleene", "or": "or_kleene"}
_EXACT_INTEGERS = 2**53
_LISTED_MAX = 8
"""A longer list after `in` is quicker in DuckDB."""


class _NotSimpleError(Exception):
    """The expression must be left to DuckDB."""


def kernel_for(tree: Node, schema: Any, variables: Mapping[str, Any]) -> Kernel | None:
    """Return a function that computes a condition on tables of that schema, if it is simple."""
    try:
        return _Compiler(schema, variables).condition(tree)
    except _NotSimpleError:
        return None


def column_for(tree: Node, schema: Any) -> Kernel | None:
    """Return a function that picks a column, if an expression is no more than its exact name."""
    index = _index_of(tree, schema)
    return None if index < 0 else lambda rows: rows.column(index)


def _index_of(tree: Node, schema: Any) -> int:
    """Return the index of the column that a name means, or -1 if it may also mean another."""
    if tree.op != "name" or "." in tree.value:
        return -1
    spellings = [name for name in schema.names if name.lower() == tree.value.lower()]
    return int(schema.get_field_index(tree.value)) if len(spellings) == 1 else -1


class _Compiler:
    """Turns the tree of a condition into nested calls of kernels."""

    def __init__(self, schema: Any, variables: Mapping[str, Any]) -> None:
        self._schema = schema
        self._variables = variables

    def condition(self, tree: Node) -> Kernel:
        match tree.op, tree.args:
            case (("and" | "or"), operands):
                return _connected(tree.op, [self.condition(operand) for operand in operands])
            case "not", (operand,):
                return _negated(self.condition(operand))
            case "is", (column, Node(op="literal", value=None)):
                return self._is_null(column)
            case "in", (column, *listed) if len(listed) <= _LISTED_MAX:
                return _connected("or", [self._compared("=", column, item) for item in listed])
            case op, (column, constant) if op in _COMPARISONS:
                return self._compared(op, column, constant)
        index, kind = self._column(tree)
        if kind != pa.bool_():
            raise _NotSimpleError
        return lambda rows: rows.column(index)

    def _is_null(self, column: Node) -> Kernel:
        index, _ = self._column(column)
        return lambda rows: pc.call_function("is_null", [rows.column(index)])

    def _compared(self, op: str, column: Node, constant: Node) -> Kernel:
        index, kind = self._column(column)
        if kind == pa.float64() and op in _OPPOSITES:
            return _negated(self._compared(_OPPOSITES[op], column, constant))
        value = self._constant(constant)
        if kind == pa.null():
            return lambda rows: rows.column(index).cast(pa.bool_())
        scalar = _as_scalar(value, kind)
        compare = pc.get_function(_COMPARISONS[op]).call
        return lambda rows: compare([rows.column(index), scalar])

    def _column(self, tree: Node) -> tuple[int, Any]:
        """Return the index and the type of a plain column that is named in its own letter case."""
        index = _index_of(tree, self._schema)
        if index < 0:
            raise _NotSimpleError
        kind = self._schema.field(index).type
        if kind not in (pa.string(), pa.int64(), pa.float64(), pa.bool_(), pa.null()):
            raise _NotSimpleError
        return index, kind

    def _constant(self, tree: Node) -> object:
        match tree:
            case Node(op="literal"):
                return tree.value
            case Node(op="variable"):
                return self._variables.get(tree.value[1:])
            case Node(op="negate", args=(Node(op="literal", value=int() | float() as number),)):
                if not isinstance(number, bool):
                    return -number
        raise _NotSimpleError


def _as_scalar(value: object, kind: Any) -> Any:
    """Return a constant in a column's type, if that type holds it exactly."""
    match value:
        case bool():
            fits = kind == pa.bool_()
        case str():
            fits = kind == pa.string()
        case int() | float() if abs(value) < _EXACT_INTEGERS:
            fits = kind == pa.float64() or (kind == pa.int64() and isinstance(value, int))
        case _:
            fits = False
    if not fits:
        raise _NotSimpleError
    return pa.scalar(value, kind)


def _negated(operand: Kernel) -> Kernel:
    return lambda rows: pc.call_function("invert", [operand(rows)])


def _connected(op: str, operands: list[Kernel]) -> Kernel:
    function = _CONNECTIVES[op]

    def connect(left: Kernel, right: Kernel) -> Kernel:
        return lambda rows: pc.call_function(function, [left(rows), right(rows)])

    return reduce(connect, operands)
