"""Finds the type of an expression within a query, by having DuckDB bind it in the same scopes."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import duckdb

from headrace_broker.memory.failures import is_lack_of_memory
from headrace_dscl import decimals, shapes
from headrace_dscl.expressions.sql import named
from headrace_dscl.shapes import Shape
from headrace_services.warehouse import syntax
from headrace_services.warehouse.syntax import Syntax, Tree

_INNER = "\x01inner"
_GROUPING = "group_expressions", "group_sets", "aggregate_handling"
_OTHER_DECIMAL = Shape("decimal", wide=True)
"""An exact number that may have more digits than a `decimal`, before the point or after it."""
_SHAPES = {
    "JSON": shapes.JSON, "VARCHAR": shapes.TEXT, "BOOLEAN": shapes.BOOLEAN, "DATE": shapes.DATE,
    "DOUBLE": shapes.DOUBLE, "FLOAT": shapes.DOUBLE, "INTERVAL": shapes.INTERVAL,
    '"NULL"': shapes.NULL, "HUGEINT": _OTHER_DECIMAL, "UBIGINT": _OTHER_DECIMAL,
} | dict.fromkeys(("TINYINT", "SMALLINT", "INTEGER", "BIGINT"), shapes.INTEGER)  # fmt: skip
UNKNOWN = Shape("other", shapes.JSON, wide=True)
"""The shape of what cannot be bound by itself. It counts as one that holds JSON."""
_LITERALS = {"STRING": shapes.TEXT, "NULL_LITERAL": shapes.NULL}


def _shape(sql_type: Any) -> Shape:
    """Return the shape of a scalar type, or of one that holds JSON. Any other is `OTHER`."""
    if sql_type.id in ("list", "array", "struct", "tuple", "map", "union"):
        return _container_shape(sql_type)
    if sql_type.id == "decimal":
        scale = dict(sql_type.children)["scale"]
        return shapes.DECIMAL if 0 < scale <= decimals.PLACES else _OTHER_DECIMAL
    if sql_type.id.startswith("timestamp"):
        return shapes.TIME
    return _SHAPES.get(str(sql_type), shapes.OTHER)


def _container_shape(sql_type: Any) -> Shape:
    inner = [(name, _shape(each)) for name, each in sql_type.children if not isinstance(each, int)]
    if not any(shape.holds_json for _, shape in inner):
        return shapes.OTHER
    if sql_type.id in ("list", "array"):
        return Shape("list", inner[0][1])
    if sql_type.id in ("struct", "tuple"):
        return Shape("struct", fields=tuple(inner))
    return Shape("other", shapes.JSON)


def makes_json(trees: Iterable[Tree]) -> bool:
    """Return whether a query may make JSON of typed values, as `o -> 'x'` does."""
    return any(
        node.get("syntax_type") == "SINGLE_ARROW"
        or "json" in (node.get("function_name", "") + node.get("type_name", "")).lower()
        for node in syntax.nodes([*trees])
    )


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
        self.grouping: Tree = {}
        """The GROUP BY of its SELECT."""
        self.parameters: list[tuple[str, str]] = []
        """Those of the lambdas around the present place, each with the SQL of a list of its values."""

    def enter(self, select: Tree) -> None:
        self.grouping = {key: select[key] for key in _GROUPING if key in select}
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

    @contextmanager
    def lambda_over(self, items: Tree, function: Tree, item_count: int) -> Iterator[None]:
        """Enter a lambda whose first parameters are items of a list. Any further one is an index."""
        listed = self._sql.sql_of_expression(items)
        scope = self._scopes[-1]
        outer = scope.parameters
        parameters = syntax.arguments_of(function["lhs"]) or [function["lhs"]]
        own = [
            (each.get("column_names", ["_"])[0], listed if n < item_count else "[1::BIGINT]")
            for n, each in enumerate(parameters)
        ]
        # The first may hide a name that the list's SQL has, so it is bound last.
        scope.parameters = [*outer, *reversed(own)]
        yield
        scope.parameters = outer

    def shape(self, expression: Tree) -> Shape:
        """Return the shape of an expression, which is `UNKNOWN` if it cannot be bound by itself."""
        if literal := _LITERALS.get(expression.get("literal", {}).get("kind")):
            return literal
        if syntax.has_star(expression):
            found = self.expansion(expression).shapes
            is_typed = found and not any(shape.holds_json for shape in found)
            return shapes.OTHER if is_typed else UNKNOWN
        *outer, own = self._scopes
        for name, items in reversed(own.parameters):
            body = self._sql.sql_of_expression(expression)
            sql = f"list_transform({items}, lambda {named(name)}: {body})[1]"
            expression = self._sql.expression(sql)
        names = {n["column_names"][0].lower() for n in syntax.nodes(expression) if _is_name(n)}
        aliased = [item for item in own.items if item.get("alias", "").lower() in names]
        by_all = {"aggregate_handling": "FORCE_AGGREGATES"}
        # An alias counts only if no column has its name.
        attempts: list[tuple[list[Tree], Tree]] = [
            ([], {}),
            (aliased, by_all),
            (own.items, by_all),
            (own.items, own.grouping),
        ]
        for earlier, grouping in attempts:
            query = syntax.select([*earlier, expression], own.source) | grouping
            query["cte_map"] = {"map": own.ctes}
            if found := self._bind(query, outer).shapes:
                return found[-1]
        return shapes.OTHER if self._is_made_of_typed(expression) else UNKNOWN

    def _is_made_of_typed(self, call: Tree) -> bool:
        """Return whether a call has no JSON in it, such as an aggregate of an outer query."""
        args = syntax.arguments_of(call)
        if not args or self._scopes[-1].parameters or makes_json([call]):
            return False
        return not any(self.shape(arg).holds_json for arg in args)

    def expansion(self, star: Tree) -> Outputs:
        """Return the columns that `COLUMNS(…)` stands for."""
        *outer, own = self._scopes
        query = syntax.select([star], own.source) | {"cte_map": {"map": own.ctes}}
        return self._bind(query, outer)

    def outputs_of(self, query: Tree) -> Outputs:
        """Return the columns of a subquery."""
        return self._bind(query, self._scopes)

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
            except duckdb.Error as error:
                if is_lack_of_memory(error):
                    raise
                self._bound[sql] = Outputs([], [])  # If the query is at fault, running it says why.
        return self._bound[sql]


def _is_name(node: Tree) -> bool:
    return node.get("class") == "COLUMN_REF"
