"""Finds the type of an expression within a query, by having DuckDB bind it in the same scopes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import duckdb

from headrace_dscl import decimals, shapes
from headrace_dscl.shapes import Shape
from headrace_services.warehouse import syntax
from headrace_services.warehouse.syntax import Syntax, Tree

_INNER = "\x01inner"
_OTHER_DECIMAL = Shape("decimal", wide=True)
"""An exact number that may have more digits than a `decimal`, before the point or after it."""
_SHAPES = {
    "JSON": shapes.JSON, "VARCHAR": shapes.TEXT, "BOOLEAN": shapes.BOOLEAN, "DATE": shapes.DATE,
    "DOUBLE": shapes.DOUBLE, "FLOAT": shapes.DOUBLE, "INTERVAL": shapes.INTERVAL,
    "JSON[]": Shape("list", shapes.JSON), '"NULL"': shapes.NULL, "HUGEINT": _OTHER_DECIMAL, "UBIGINT": _OTHER_DECIMAL,
} | dict.fromkeys(("TINYINT", "SMALLINT", "INTEGER", "BIGINT"), shapes.INTEGER)  # fmt: skip
_LITERALS = {"STRING": shapes.TEXT, "NULL_LITERAL": shapes.NULL}


def _shape(sql_type: Any) -> Shape:
    """Return the shape of a scalar type, or of a list of JSON. Any other is `OTHER`."""
    if sql_type.id == "decimal":
        scale = dict(sql_type.children)["scale"]
        return shapes.DECIMAL if 0 < scale <= decimals.PLACES else _OTHER_DECIMAL
    if sql_type.id.startswith("timestamp"):
        return shapes.TIME
    return _SHAPES.get(str(sql_type), shapes.OTHER)


class Outputs(NamedTuple):
    """The columns of a query. There are none if it cannot be bound."""

    names: list[str]
    shapes: list[Shape]

    def index_of(self, key: Tree) -> int | None:
        """Return the index of the column that a key of an ORDER BY names or numbers, if any."""
        literal = key.get("literal", {})
        number = int(literal["text"]) if literal.get("kind") == "INTEGER" else key.get("index", 0)
        if 0 < number <= len(self.names):
            return number - 1
        path = [part.lower() for part in key.get("column_names", ())]
        return next((n for n, name in enumerate(self.names) if [name.lower()] == path), None)


class Scope:
    """What one level of a query lets the expressions within it name."""

    def __init__(self, source: Tree) -> None:
        self.source = source
        self.ctes: list[Tree] = []
        self.items: list[Tree] = []
        """The items of its SELECT, whose aliases can be named too."""

    def enter(self, select: Tree) -> None:
        self.source = select["from_table"]
        self.items = select.get("select_list", [])

    def define(self, name: str, query: Tree, aliases: list[str]) -> None:
        """Add an entry to the WITH clause."""
        value = {"aliases": aliases, "query_node": query, "materialized": "CTE_MATERIALIZE_DEFAULT"}
        self.ctes.append({"key": name, "value": value})


class OperandTypes:
    """Follows a walk over a query through its scopes, and tells types at the present place."""

    def __init__(self, db: duckdb.DuckDBPyConnection, variables: Mapping[str, Any]) -> None:
        self._db = db
        self._sql = Syntax(db)
        self._variables = variables
        self._scopes: list[Scope] = []
        self._bound: dict[str, Outputs] = {}

    @contextmanager
    def scope(self, source: Tree = syntax.NO_TABLE) -> Iterator[Scope]:
        self._scopes.append(Scope(source))
        yield self._scopes[-1]
        self._scopes.pop()

    def shape(self, expression: Tree) -> Shape:
        """Return the shape of an expression, which is `OTHER` if it cannot be bound by itself."""
        if literal := _LITERALS.get(expression.get("literal", {}).get("kind")):
            return literal
        if syntax.has_star(expression):
            return shapes.OTHER
        *outer, own = self._scopes
        names = {n["column_names"][0].lower() for n in syntax.nodes(expression) if _is_name(n)}
        aliased = [item for item in own.items if item.get("alias", "").lower() in names]
        # An alias counts only if no column has its name.
        for earlier in [], aliased, own.items:
            query = syntax.select([*earlier, expression], own.source)
            query["cte_map"] = {"map": own.ctes}
            query["aggregate_handling"] = "FORCE_AGGREGATES" if earlier else "STANDARD_HANDLING"
            if found := self._bind(query, outer).shapes:
                return found[-1]
        return shapes.OTHER

    def expansion(self, star: Tree) -> Outputs:
        """Return the columns that `COLUMNS(…)` stands for."""
        *outer, own = self._scopes
        query = syntax.select([star], own.source) | {"cte_map": {"map": own.ctes}}
        return self._bind(query, outer)

    def shapes_of_query(self, query: Tree) -> list[Shape]:
        """Return the shapes of the columns of a subquery."""
        return self._bind(query, self._scopes).shapes

    def outputs(self, query: Tree, orders: list[Tree] | None = None) -> Outputs:
        """Return the columns of the query whose scope is the present one, if sorted by `orders`."""
        modifiers = [{"type": "ORDER_MODIFIER", "orders": orders}] if orders else []
        return self._bind(query | {"modifiers": modifiers}, self._scopes[:-1])

    def _bind(self, query: Tree, scopes: list[Scope]) -> Outputs:
        for scope in reversed(scopes):
            source = syntax.subquery(query, _INNER)
            if scope.source["type"] != "EMPTY":
                source = syntax.cross_join(scope.source, source)  # DuckDB makes it lateral.
            query = syntax.select([syntax.star(_INNER)], source) | {"cte_map": {"map": scope.ctes}}
        sql = self._sql.sql_of_query(query)
        if sql not in self._bound:
            used = (node for node in syntax.nodes(query) if node.get("class") == "PARAMETER")
            parameters = {n["identifier"]: self._variables.get(n["identifier"]) for n in used}
            try:
                relation = self._db.sql(f"FROM ({sql}) LIMIT 0", params=parameters or None)
                self._bound[sql] = Outputs(relation.columns, [*map(_shape, relation.types)])
            except duckdb.Error:
                self._bound[sql] = Outputs([], [])  # If the query is at fault, running it says why.
        return self._bound[sql]


def _is_name(node: Tree) -> bool:
    return node.get("class") == "COLUMN_REF"
