"""Converts between SQL and its syntax tree, by DuckDB's own parser. A tree is made of JSON values."""

from collections.abc import Iterator
from typing import Any

import duckdb
import msgspec

type Tree = dict[str, Any]

NO_TABLE: Tree = {"type": "EMPTY"}


def nodes(tree: Any) -> Iterator[Tree]:
    """Yield every object in a tree."""
    waiting = [tree]
    while waiting:
        node = waiting.pop()
        if isinstance(node, dict):
            yield node
            waiting += node.values()
        elif isinstance(node, list):
            waiting += node


def is_query(node: Tree) -> bool:
    """Return whether a node is a whole query, such as a SELECT or a UNION."""
    kind = node.get("type")
    return isinstance(kind, str) and kind.endswith("_NODE")


def has_star(expression: Any) -> bool:
    """Return whether an expression has `*` or `COLUMNS(…)`, outside any subquery."""
    if isinstance(expression, list):
        return any(map(has_star, expression))
    if not isinstance(expression, dict) or is_query(expression):
        return False
    return expression.get("class") == "STAR" or has_star([*expression.values()])


def joins_by_names(node: Tree) -> bool:
    """Return whether a node is a join by USING, or a natural join."""
    return "using_columns" in node or node.get("ref_type") == "NATURAL"


def names_column(expression: Tree) -> bool:
    return any("column_names" in node for node in nodes(expression))


def arguments_of(call: Tree) -> list[Tree]:
    return [argument["expression"] for argument in call.get("arguments", ())]


def operands_of(expression: Tree) -> list[Tree]:
    """Return the expressions that an operator has directly below it."""
    below = [each for v in expression.values() for each in (v if isinstance(v, list) else [v])]
    return [each for each in below if isinstance(each, dict) and "class" in each]


def ctes_of(query: Tree) -> list[Tree]:
    """Return the entries of a query's WITH clause."""
    return list(query.get("cte_map", {}).get("map", ()))


def table_names(tree: Tree) -> set[str]:
    """Return the names and aliases by which a column in a tree may be qualified."""
    tables = (node for node in nodes(tree) if "type" in node and "class" not in node)
    return {node.get("alias") or node.get("table_name", "") for node in tables}


def overwrite(node: Tree, new: Tree) -> None:
    """Replace a node in place. It keeps its alias."""
    alias = {"alias": node["alias"]} if "alias" in node else {}
    node.clear()
    node.update(new | alias)


class Syntax:
    """Parses and writes SQL on one connection."""

    def __init__(self, db: duckdb.DuckDBPyConnection) -> None:
        self._db = db

    def parse(self, sql: str) -> Tree:
        """Return an object that has either `statements`, or the details of an error."""
        call = "SELECT json_serialize_sql(?, skip_null := true, skip_empty := true)"
        return msgspec.json.decode(self._db.execute(call, [sql]).fetchall()[0][0], type=dict)

    def query(self, sql: str) -> Tree:
        """Return the tree of a valid query."""
        return dict(self.parse(sql)["statements"][0]["node"])

    def expression(self, sql: str) -> Tree:
        """Return the tree of a valid expression."""
        return dict(self.query(f"SELECT {sql}")["select_list"][0])

    def sql_of_query(self, query: Tree) -> str:
        text = msgspec.json.encode({"statements": [{"node": query}]}).decode()
        return str(self._db.execute("SELECT json_deserialize_sql(?)", [text]).fetchall()[0][0])

    def sql_of_expression(self, expression: Tree) -> str:
        """Return the SQL of an expression, without its alias."""
        bare = {key: value for key, value in expression.items() if key != "alias"}
        return self.sql_of_query(select([bare], NO_TABLE)).removeprefix("SELECT ")


def select(items: list[Tree], source: Tree) -> Tree:
    """Return the tree of `SELECT items FROM source`."""
    return {
        "type": "SELECT_NODE",
        "cte_map": {},
        "select_list": items,
        "from_table": source,
        "aggregate_handling": "STANDARD_HANDLING",
    }


def star(table: str = "") -> Tree:
    return {"class": "STAR", "type": "STAR", "columns": False, "relation_name": table}


def subquery(query: Tree, alias: str = "") -> Tree:
    """Return a query as an item of a FROM clause."""
    return {"type": "SUBQUERY", "alias": alias, "subquery": {"node": query}}


def cross_join(left: Tree, right: Tree) -> Tree:
    return {"type": "JOIN", "left": left, "right": right, "join_type": "INNER", "ref_type": "CROSS"}
