"""Reads and replaces the expressions in a query's tree."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import duckdb

from headrace_dscl.errors import InvalidError
from headrace_dscl.expressions.operands import decimal_text, unwrapped
from headrace_dscl.expressions.sql import Sql, read_as
from headrace_dscl.expressions.tree import Node, column
from headrace_dscl.shapes import DOUBLE, JSON, Shape
from headrace_services.warehouse import syntax
from headrace_services.warehouse.mixed import times
from headrace_services.warehouse.mixed.numbers import CANONICAL, ExactTranslator
from headrace_services.warehouse.mixed.operand_types import UNKNOWN, OperandTypes
from headrace_services.warehouse.mixed.order import has_order_key, order_key
from headrace_services.warehouse.syntax import Syntax, Tree

_HINTS = {
    "json": "cast it, as in try_cast(v as double) or v::text",
    "list": "cast it, as in try_cast(v as double[]) or v::text[]",
    "struct": "use one of its members, as in v.id",
}
_SHOWN_CHARACTERS = 60


class Editor:
    """What the cases of the rewriting share, for one query."""

    def __init__(self, db: duckdb.DuckDBPyConnection, variables: Mapping[str, Any]) -> None:
        self.variables = variables
        self.sql = Syntax(db)
        self.types = OperandTypes(db, variables)
        self.doubts: list[InvalidError] = []
        """The refusals of operands that cannot be bound, which may just be misspelled."""
        self._written: dict[int, tuple[Tree, Tree]] = {}
        """By the id of a replaced node: that node, and what the user had written there."""
        self._numbers = itertools.count()

    def hidden_name(self) -> str:
        """Return a new name for a column or a table, which the user's query does not have."""
        return f"\x01hidden {next(self._numbers)}"

    def shape(self, node: Tree) -> Shape:
        return self.types.shape(node)

    def is_json(self, node: Tree) -> bool:
        return self.shape(node) == JSON

    def holds_json(self, node: Tree) -> bool:
        return self.shape(node).holds_json

    def is_double_from_data(self, node: Tree) -> bool:
        """Return whether an operand may be an integer that is a double for another row's sake."""
        return syntax.names_column(node) and node["class"] != "CAST" and self.shape(node) == DOUBLE

    def operand(self, node: Tree) -> Sql:
        return Sql(f"({self.sql.sql_of_expression(node)})", self.shape(node))

    def replace(self, node: Tree, sql: str) -> None:
        self._written.setdefault(id(node), (node, dict(node)))
        syntax.overwrite(node, self.sql.expression(sql))

    def read_as(self, node: Tree, kind: str) -> None:
        """If an operand is JSON, cast it to a kind."""
        if self.is_json(node):
            self.replace(node, read_as(self.operand(node), kind).text)

    def make_sort_key(self, node: Tree, function: str = "") -> None:
        """If an operand holds JSON, replace it by its `order_key`."""
        if not has_order_key(self.shape(node)):
            self.refuse("order by", [node])
        elif self.holds_json(node):
            self.replace(node, order_key(self.operand(node), function))

    def unify(self, alternatives: Sequence[Tree]) -> None:
        """Make text and numbers JSON if they stand in for JSON, as in `coalesce(reading, 'none')`."""
        if any(map(self.is_json, alternatives)):
            for node in alternatives:
                if self.shape(node).kind in ("text", "double", "decimal"):
                    self.replace(node, as_json(self.operand(node)).text)

    def original(self, node: Tree) -> Tree:
        """Return a node as it was before it was replaced."""
        return self._written.get(id(node), (node, node))[1]

    def written(self, node: Tree) -> str:
        """Return an operand as the user wrote it, for a message."""
        text = self.sql.sql_of_expression(self.original(node))
        return text if len(text) <= _SHOWN_CHARACTERS else "its operand"

    def refuse(self, operation: str, operands: Sequence[Tree], hint: str = "") -> None:
        """Refuse the query if any of these operands holds JSON."""
        for node in filter(self.holds_json, operands):
            self.refuse_shapes(operation, {self.written(node): self.shape(node)}, hint)

    def refuse_shapes(self, operation: str, shapes: Mapping[str, Shape], hint: str = "") -> None:
        """Like `refuse`, for operands of which there is only a name and a shape."""
        for name, shape in shapes.items():
            start = f"{operation} cannot take {name}, whose values"
            cast = _HINTS.get(shape.kind, _HINTS["json"])
            if shape == UNKNOWN:
                doubt = InvalidError(f"{start} may be of mixed types", f"name a column, or {cast}")
                self.doubts.append(doubt)
            elif shape.holds_json:
                raise InvalidError(f"{start} are of mixed types", hint or cast)


def translated(op: str, operands: Sequence[Sql], value: object = None) -> str:
    """Return the SQL that an expression has for an operation."""
    translator = ExactTranslator(lambda name: None, lambda name: operands[int(name)])
    args = tuple(column(str(index)) for index in range(len(operands)))
    return translator.translate(Node(op, args, value)).text


def as_json(value: Sql) -> Sql:
    if value.shape == JSON:
        return value
    text = decimal_text(value.text) if value.kind == "decimal" else f"to_json({value.text})"
    return Sql(f"{CANONICAL}({text})", JSON)


def key_text(value: Sql) -> str:
    """Return SQL for a text that equal values share. Unlike a comparison, a join can hash that."""
    return unwrapped(Sql(times.in_utc(as_json(value).text), JSON)).text
