"""A cube's levels and measures as SQL that groups and orders values as a window does."""

from collections.abc import Callable
from typing import Any

import duckdb
from duckdb.func import PythonUDFType

from headrace_dscl import shapes
from headrace_dscl.expressions import paths
from headrace_dscl.expressions.arithmetic import ON_INTEGERS
from headrace_dscl.expressions.ordering import VALUE, booleans_as_numbers
from headrace_dscl.expressions.sql import (
    COMPARISONS,
    NOTHING,
    SQL_TYPES,
    Sql,
    Translator,
    operation_of,
)
from headrace_dscl.expressions.tree import Node, column, literal
from headrace_engine.rows import key_parts
from headrace_services.stages.aggregates import takes_only_numbers
from headrace_services.warehouse.mixed import numbers
from headrace_services.warehouse.mixed.decimal_members import IsDecimal, MayHaveDecimals, decimal_at
from headrace_services.warehouse.mixed.numbers import CANONICAL, KEY, TOTAL, ExactTranslator
from headrace_services.warehouse.mixed.order import order_key, with_order_key
from headrace_services.warehouse.mixed.times import is_time
from headrace_services.warehouse.twins import spelling_of

_MAY_HOLD_NUMBERS = shapes.TEXT, shapes.JSON
_BY_ORDER = "min", "max", "quantile", "quantile_disc"
"""These give one of their operand's values, which they choose by its order."""
_BY_SECOND_OPERAND = "arg", "min_by", "max_by"
_BY_POSITION = "first", "last", "any_value", "arbitrary", "list", "array_agg", "mode"
"""These give some of their operand's values too."""


def define_key_text(db: duckdb.DuckDBPyConnection) -> None:
    """Define the function that `cell_key` calls."""
    text = duckdb.sqltype("VARCHAR")
    db.create_function(
        "key_text", lambda texts: key_parts.canonical(texts), [text], text, type=PythonUDFType.ARROW
    )


def cell_key(level: Sql) -> str | None:
    """Return SQL that all spellings of a level's value share, or None if its type has only one."""
    if level.shape == shapes.JSON:
        text = f"key_text({level.text} ->> '$')"
        return f"if(json_type({level.text}) = 'VARCHAR', to_json({text}), {level.text})"
    return f"key_text({level.text})" if level.shape == shapes.TEXT else None


def with_times_read(node: Node, translator: Translator) -> Node | None:
    """If a node compares JSON with constants that spell times, make it compare times."""
    if node.op not in COMPARISONS or node.op == "is":
        return None
    others = [arg for arg in node.args if not (arg.op == "literal" and is_time(arg.value))]
    if len(others) != 1 or translator.translate(others[0]).shape != shapes.JSON:
        return None
    test = Node(node.op, tuple(Node("time", (arg,), True) for arg in node.args))
    if node.op not in ("=", "<>", "in"):
        return test
    is_null = Node("is", (others[0], literal(None)))
    otherwise = Node("case", (is_null, literal(None), literal(node.op == "<>")))
    return Node("call", (test, otherwise), "coalesce")


def with_range_checks(node: Node, *, is_shown: bool = True) -> Node:
    """Return a measure that fails where a step on doubles may round an integer (see `rounding.py`)."""
    new = Node(node.op, tuple(with_range_checks(a, is_shown=False) for a in node.args), node.value)
    if node.op == "aggregate":
        is_checked = node.value.name == "sum" and not is_shown
        return Node(numbers.CHECKED, (new, node)) if is_checked else new
    operands = [arg for arg in node.args if any(paths.paths_in(arg))]
    if operands and operation_of(node) in ON_INTEGERS:
        return Node(numbers.CHECKED, (new, node, *operands))
    return new


def with_exact_doubles(node: Node, translator: Translator) -> Node:
    """Return an expression that reads its columns of doubles as JSON, whose integers stay exact."""
    if paths.parts_of(node):
        is_double = translator.translate(node).shape == shapes.DOUBLE
        return Node(numbers.MIXED, (node,)) if is_double else node
    args = [with_exact_doubles(arg, translator) for arg in node.args]
    op = operation_of(node)
    if op in ("coalesce", "case") and translator.translate(node).shape == shapes.DOUBLE:
        # JSON beside a number would be read as a double again.
        results = [*range(1, len(args), 2), -1] if op == "case" else range(len(args))
        for index in results:
            if translator.translate(args[index]).kind in ("integer", "double"):
                args[index] = Node("call", (Node(numbers.MIXED, (args[index],)),), "to_json")
    return Node(node.op, tuple(args), node.value)


class CubeTranslator(ExactTranslator):
    """Translates a cube's expressions, in which the path of a decimal within JSON is a decimal."""

    def __init__(
        self, variable: Callable[[str], Any], column: Callable[[str], Sql], is_decimal: IsDecimal
    ) -> None:
        super().__init__(variable, column)
        self._is_decimal = is_decimal

    def _path(self, parts: tuple[str, ...]) -> Sql:
        assert self._column
        value = super()._path(parts)
        if value.shape != shapes.JSON or len(parts) == 1 or not self._is_decimal(".".join(parts)):
            return value
        readings = [(self._column(name), fields) for name, fields in paths.readings(parts)]
        exact = (decimal_at(outer, fields).text for outer, fields in readings if outer != NOTHING)
        return Sql(f"coalesce({', '.join(exact)})", shapes.DECIMAL)


class CubeOperands:
    """Translates expressions over the columns of a cube's source."""

    def __init__(self, fields: dict[str, Sql], is_decimal: IsDecimal) -> None:
        self._fields = fields
        self._added: dict[str, Sql] = {}
        self.translator = CubeTranslator(lambda name: None, self.column, is_decimal)

    def column(self, name: str) -> Sql:
        """Return the SQL of a column, which is NULL if no event has had it."""
        if name in self._added:
            return self._added[name]
        spelling = spelling_of(name, self._fields)
        return NOTHING if spelling is None else self._fields[spelling]

    def level(self, path: str) -> Sql:
        """Return the SQL to group by for a column or path. As in a key, 7, 7.0 and "7" are one."""
        value = self.translator.translate(column(path))
        if value.shape != shapes.JSON:
            return value
        return Sql(f"{KEY}({CANONICAL}({value.text}))", shapes.JSON)

    def measure(self, tree: Node) -> Node:
        """Return a measure in which no aggregate orders numbers as text, or rounds an integer."""
        tree = tree.rewrite(lambda node: with_times_read(node, self.translator))
        return tree.rewrite(lambda node: self._call(node) if node.op == "aggregate" else None)

    def with_decimals(self, tree: Node, may_have_decimals: MayHaveDecimals) -> Node:
        """Return a measure whose arithmetic reads mixed values as decimals, if they may have any."""

        def operand(node: Node) -> Node:
            new = self.with_decimals(node, may_have_decimals)
            names = filter(None, map(paths.parts_of, paths.paths_in(node)))
            is_mixed = self.translator.translate(new).shape == shapes.JSON
            if not (is_mixed and any(map(may_have_decimals, names))):
                return new
            return Node("cast", (new,), "DECIMAL")

        def exact(node: Node) -> Node | None:
            name = node.value.name if node.op == "aggregate" else operation_of(node)
            is_of_times = any(arg.op == "interval" for arg in node.args)
            if name in numbers.EXACT_OPERATORS and not is_of_times:
                return Node(node.op, tuple(map(operand, node.args)), node.value)
            if name in (*numbers.EXACT_FUNCTIONS, "negate"):
                return Node(node.op, (operand(node.args[0]), *node.args[1:]), node.value)
            return None

        return tree.rewrite(exact)

    def _call(self, call: Node) -> Node:
        about = call.value
        args = list(call.args)
        sort_keys = [*range(about.arity, about.arity + len(about.order))]
        if about.name.startswith(_BY_SECOND_OPERAND):
            sort_keys.append(1)
        for index in sort_keys:
            key = self.translator.translate(args[index])
            if key.shape in _MAY_HOLD_NUMBERS:
                args[index] = self._opaque(
                    order_key(key, about.name if index < about.arity else "")
                )
        for index, arg in enumerate(args[: about.arity]):
            if takes_only_numbers(about.name, index):
                operand = self.translator.translate(arg)
                if (number := booleans_as_numbers(operand)) != operand:
                    args[index] = self._opaque(number.text, number.shape)
        first = self.translator.translate(args[0]) if about.arity else NOTHING
        if about.name == "sum" and first.shape == shapes.JSON:
            parts = numbers.integers(first), numbers.fractions(first)
            sums = (Node("aggregate", (self._opaque(part), *args[1:]), about) for part in parts)
            return Node(TOTAL, tuple(sums))
        if about.name in _BY_ORDER and first.shape in _MAY_HOLD_NUMBERS:
            keyed = Node(
                "aggregate", (self._opaque(with_order_key(first, about.name)), *args[1:]), about
            )
            return self._values_of(keyed, first)
        if (
            about.name.startswith((*_BY_POSITION, *_BY_SECOND_OPERAND))
            and first.shape == shapes.JSON
        ):
            args[0] = self._opaque(first.text)
        return Node("aggregate", tuple(args), about)

    def _values_of(self, keyed: Node, operand: Sql) -> Node:
        """Take the value out of the key that an aggregate gives, or the values out of the keys."""
        about = keyed.value
        gives_list = about.arity > 1 and (
            about.name in ("min", "max") or keyed.args[1].op == "list"
        )
        if gives_list:
            keys = self.translator.translate(keyed).text
            return self._opaque(f"list_transform({keys}, lambda keyed: keyed.{VALUE})")
        return Node("cast", (Node("field", (keyed,), VALUE),), SQL_TYPES[operand.shape.kind])

    def _opaque(self, sql: str, shape: shapes.Shape = shapes.OTHER) -> Node:
        """Return an operand that the translator passes on as it is."""
        name = f"\x01operand {len(self._added)}"
        self._added[name] = Sql(sql, shape)
        return column(name)
