"""Validates a user's SQL: it must be one SELECT that reads only streams, views and tables.

DuckDB's settings keep a worker from every file but the segments. That is not enough, since a query
must not read segment files directly, nor leave anything behind for the next query. So the SQL is
parsed with DuckDB's own parser, and each node of the tree is checked before anything runs.
"""

import re
from collections.abc import Collection, Mapping

import duckdb

from headrace_dscl.errors import InvalidError, suggest
from headrace_services.warehouse import syntax
from headrace_services.warehouse.syntax import Syntax, Tree

_QUERY_NODES = {"SELECT_NODE", "SET_OPERATION_NODE", "RECURSIVE_CTE_NODE", "CTE_NODE"}
_TABLE_FUNCTIONS = ("range", "generate_series", "unnest", "json_each", "json_tree")
_BARRED_FUNCTIONS = {"setseed", "json_serialize_plan", "write_log"}
"""These have effects that outlast the query, or bind SQL that is not checked here."""
_LISTED_MAX = 20
_ONE_SELECT = "a query is one SELECT"
_UNSAFE_CTE_NAME = re.compile(r"[./\x01]|^(duckdb|pragma|sqlite|pg)_", re.IGNORECASE)
"""Where a WITH is out of scope, DuckDB would try its name as a file's, or in its catalogue."""


def resolve(name: str, known: Collection[str]) -> str | None:
    """Return the known name that matches exactly, or else one that differs only in letter case."""
    if name in known:
        return name
    return next((each for each in known if each.lower() == name.lower()), None)


def unknown(name: str, known: Collection[str]) -> InvalidError:
    """Return the error for a name that is no stream, view or table."""
    hint = "publish to it first"
    if known:
        hint = f"there are {', '.join(sorted(known)[:_LISTED_MAX])}"
        if len(known) > _LISTED_MAX:
            hint += "…"
    return InvalidError(f"no stream, view or table is named {name!r}", suggest(name, known, hint))


def _parse(db: duckdb.DuckDBPyConnection, sql: str) -> Tree:
    """Return the syntax tree of a single statement."""
    tree = Syntax(db).parse(sql)
    if tree.get("error_type") == "parser":
        at = int(tree.get("position", 0))
        raise InvalidError(tree["error_message"], f"see {sql[max(at - 20, 0) : at + 30]!r}")
    if len(tree.get("statements", ())) != 1:
        if "pivot" in sql.lower():
            raise InvalidError(_ONE_SELECT, "a PIVOT needs its values, as in ON a IN (1, 2)")
        raise InvalidError(_ONE_SELECT, "it can only read")
    return tree


class Select:
    """A query that has passed validation. The constructor raises `InvalidError` for any other."""

    def __init__(self, db: duckdb.DuckDBPyConnection, sql: str, known: Collection[str]) -> None:
        self.reads: list[str] = []
        """The streams, views and tables that it names, as `known` spells them."""
        self.parameters: set[str] = set()
        nodes = list(syntax.nodes(_parse(db, sql)))
        ctes = [cte["key"] for node in nodes for cte in syntax.ctes_of(node)]
        for node in nodes:
            kind = node.get("type")
            if syntax.is_query(node) and kind not in _QUERY_NODES:
                raise InvalidError(_ONE_SELECT, "it can only read")
            function = node.get("function_name", "").lower()
            if function in _BARRED_FUNCTIONS:
                raise InvalidError(f"a query cannot call {function}()", "leave it out")
            if kind == "VALUE_PARAMETER":
                self.parameters.add(node["identifier"])
            elif kind == "SHOW_REF" and "query" not in node:
                raise InvalidError(_ONE_SELECT, "`headrace streams` lists the streams")
            elif kind == "TABLE_FUNCTION":
                function = node["function"].get("function_name")
                if function not in _TABLE_FUNCTIONS:
                    hint = f"name a file in [tables] of headrace.toml; FROM takes {', '.join(_TABLE_FUNCTIONS)}"
                    raise InvalidError(f"a query cannot call {function}()", hint)
            elif kind == "BASE_TABLE":
                self._check_table(node["qualified_name"]["path"], known, ctes)

    def _check_table(self, path: list[str], known: Collection[str], ctes: list[str]) -> None:
        name = ".".join(path)
        found = resolve(name, known)
        if found and len(path) > 1:
            raise InvalidError(f"the name {name} needs quotes", f'write "{name}"')
        if found:
            self.reads.append(found)
        elif not resolve(name, ctes) or _UNSAFE_CTE_NAME.search(name):
            raise unknown(name, known)


def with_dependencies(
    db: duckdb.DuckDBPyConnection,
    names: list[str],
    views: Mapping[str, str],
    known: Collection[str],
) -> list[str]:
    """Return these names and all that the views among them read, each after its dependencies."""
    found: dict[str, None] = {}

    def visit(name: str, above: tuple[str, ...]) -> None:
        if name in above:
            raise InvalidError(f"the view {name!r} reads itself", "give it a name of its own")
        if name in views and name not in found:
            try:
                inner = Select(db, views[name], known).reads
            except InvalidError as error:
                raise InvalidError(f"in the view {name!r}: {error.message}", error.hint) from None
            for each in inner:
                visit(each, (*above, name))
        found[name] = None

    for name in names:
        visit(name, ())
    if len({name.lower() for name in found}) < len(found):
        raise InvalidError("two names differ only in letter case", "query one at a time")
    return list(found)
