"""Reads a user's SQL with DuckDB's own parser, and lets only one SELECT over named rows through.

DuckDB's settings keep out every other file, but a worker may read the segments.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import duckdb
import msgspec

from headrace_dscl.errors import InvalidError, suggest

_NODES = {"SELECT_NODE", "SET_OPERATION_NODE", "RECURSIVE_CTE_NODE", "CTE_NODE"}
_FUNCTIONS = ("range", "generate_series", "unnest", "json_each", "json_tree")
_BARRED = {"setseed", "json_serialize_plan", "write_log"}
"""These outlast the query, or bind SQL that is not seen here."""
_ONE_SELECT = "a query is one SELECT"
_NOT_OWN = re.compile(r"[./\x01]|^(duckdb|pragma|sqlite|pg)_", re.IGNORECASE)
"""Where a WITH is out of scope, DuckDB would try its name as a file's, or in its catalogue."""


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    waiting = [tree]
    while waiting:
        if isinstance(node := waiting.pop(), dict):
            yield node
        waiting += (
            node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
        )


def resolve(name: str, known: Collection[str]) -> str | None:
    return name if name in known else next((k for k in known if k.lower() == name.lower()), None)


def unknown(name: str, known: Collection[str]) -> InvalidError:
    listed = (
        f"there are {', '.join(sorted(known)[:20])}{'…' * (len(known) > 20)}"
        if known
        else "publish to it first"
    )
    return InvalidError(f"no stream, view or table is named {name!r}", suggest(name, known, listed))


class Select:
    def __init__(self, db: duckdb.DuckDBPyConnection, sql: str, known: Collection[str]) -> None:
        self.reads: list[str] = []
        self.parameters: set[str] = set()
        text = db.execute(
            "SELECT json_serialize_sql(?, skip_null := true, skip_empty := true)", [sql]
        )
        tree = msgspec.json.decode(text.fetchall()[0][0])
        if tree.get("error_type") == "parser":
            at = int(tree.get("position", 0))
            raise InvalidError(tree["error_message"], f"see {sql[max(at - 20, 0) : at + 30]!r}")
        if len(tree.get("statements", ())) != 1:
            hint = (
                "a PIVOT needs its values, as in ON a IN (1, 2)"
                if "pivot" in sql.lower()
                else "it can only read"
            )
            raise InvalidError(_ONE_SELECT, hint)
        nodes = list(_nodes(tree))
        own = [cte["key"] for node in nodes for cte in node.get("cte_map", {}).get("map", ())]
        for node in nodes:
            kind = node.get("type")
            if isinstance(kind, str) and kind.endswith("_NODE") and kind not in _NODES:
                raise InvalidError(_ONE_SELECT, "it can only read")
            if (name := node.get("function_name", "").lower()) in _BARRED:
                raise InvalidError(f"a query cannot call {name}()", "leave it out")
            if kind == "VALUE_PARAMETER":
                self.parameters.add(node["identifier"])
            elif kind == "SHOW_REF" and "query" not in node:
                raise InvalidError(_ONE_SELECT, "`headrace streams` lists the streams")
            elif kind == "TABLE_FUNCTION":
                if (name := node["function"].get("function_name")) not in _FUNCTIONS:
                    hint = f"name a file in [tables] of headrace.toml; FROM takes {', '.join(_FUNCTIONS)}"
                    raise InvalidError(f"a query cannot call {name}()", hint)
            elif kind == "BASE_TABLE":
                self._read(node["qualified_name"]["path"], known, own)

    def _read(self, path: list[str], known: Collection[str], own: list[str]) -> None:
        found = resolve(name := ".".join(path), known)
        if found and len(path) > 1:
            raise InvalidError(f"the name {name} needs quotes", f'write "{name}"')
        if found:
            self.reads.append(found)
        elif not resolve(name, own) or _NOT_OWN.search(name):
            raise unknown(name, known)


def in_order(
    db: duckdb.DuckDBPyConnection,
    names: list[str],
    views: Mapping[str, str],
    known: Collection[str],
) -> list[str]:
    """Those and all that they read, each after what it needs."""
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
