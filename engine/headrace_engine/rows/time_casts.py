"""Makes the casts to times in a user's query go through the reader of times, as an expression's do.

DuckDB's own cast takes BST for the time of Bangladesh, and drops an offset on the way to TIMESTAMP.
A cast cannot be redefined, so each one in the query's syntax tree is given a macro's result instead.
"""

import re
from typing import Any

import duckdb
import msgspec

from headrace_dscl.expressions.time_sql import READ_CLOCK, READ_TIME

_TYPES = {
    "timestamptz": "timestamptz",
    "timestamp with time zone": "timestamptz",
    "timestamp": "timestamp",
    "timestamp without time zone": "timestamp",
    "datetime": "timestamp",
    "date": "date",
}
_READS = (
    (READ_TIME, "timestamptz"),
    (READ_TIME, "timestamp"),
    (READ_CLOCK, "timestamp"),
    (READ_CLOCK, "date"),
)
_MACRO = """
    CREATE MACRO {lenient}{reader}_as_{target}(x) AS CASE
        WHEN typeof(x) = 'VARCHAR' THEN coalesce(
            CASE WHEN suffix(x::VARCHAR, 'Z') OR x::VARCHAR IN ('infinity', '-infinity', 'epoch')
                THEN TRY_CAST(x AS {target}) END,
            {lenient}{reader}(x::VARCHAR)::{target})
        WHEN typeof(x) = 'JSON' THEN {lenient}{reader}(x::JSON ->> '$')::{target}
        WHEN typeof(x) IN ('INTEGER', 'BIGINT', 'DOUBLE') OR typeof(x) LIKE 'DECIMAL%)'
            THEN {lenient}{reader}(x)::{target}
        ELSE {lenient}CAST(x AS {target}) END"""
"""Text in UTC is left to DuckDB, which reads it rightly, and on all its threads."""
MACROS = frozenset(
    f"{lenient}{reader}_as_{target}" for reader, target in _READS for lenient in ("", "try_")
)
"""The functions that stand for casts in a query that is `rewritten`. They take JSON too."""


def define_macros(connection: duckdb.DuckDBPyConnection) -> None:
    """Prepare a connection in UTC, which has the functions of `time_functions`, for `rewritten`."""
    for reader, target in _READS:
        for lenient in "", "try_":
            connection.execute(_MACRO.format(reader=reader, lenient=lenient, target=target))


def rewritten(connection: duckdb.DuckDBPyConnection, sql: str) -> str:
    """Return a valid SELECT with its casts to times rewritten. Its columns keep their names."""
    if not re.search("date|timestamp", sql, re.IGNORECASE):
        return sql
    rewriter = _Rewriter(connection)
    tree = rewriter.visit(rewriter.parse(sql), is_in_zone_call=False)
    return rewriter.write(tree) if rewriter.count else sql


class _Rewriter:
    """Copies a syntax tree, which is made of JSON values, and counts the casts that it changes."""

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self._connection = connection
        self.count = 0

    def parse(self, sql: str) -> Any:
        found = self._connection.execute("SELECT json_serialize_sql(?)", [sql])
        return msgspec.json.decode(found.fetchall()[0][0])

    def write(self, tree: Any) -> str:
        text = msgspec.json.encode(tree).decode()
        found = self._connection.execute("SELECT json_deserialize_sql(?::JSON)", [text])
        return str(found.fetchall()[0][0])

    def visit(self, node: Any, is_in_zone_call: bool) -> Any:
        if isinstance(node, list):
            return [self.visit(each, is_in_zone_call) for each in node]
        if not isinstance(node, dict):
            return node
        is_in_zone_call = is_in_zone_call or node.get("function_name") == "timezone"
        copy = {name: self.visit(inner, is_in_zone_call) for name, inner in node.items()}
        for old, new in zip(node.get("select_list", ()), copy.get("select_list", ()), strict=True):
            if old != new and not old.get("alias") and b'"STAR"' not in msgspec.json.encode(old):
                new["alias"] = self._text_of(old)
        if node.get("class") == "CAST":
            self._route(copy, is_in_zone_call)
        return copy

    def _route(self, cast: dict[str, Any], is_in_zone_call: bool) -> None:
        type_name = (cast.get("type_expr") or {}).get("type_name", "").lower()
        target = _TYPES.get(type_name)
        if not target:
            return
        wants_clock = target == "date" or (target == "timestamp" and is_in_zone_call)
        reader = READ_CLOCK if wants_clock else READ_TIME
        lenient = "try_" if cast["try_cast"] else ""
        (call,) = _select_list(self.parse(f"SELECT {lenient}{reader}_as_{target}(x)"))
        call["arguments"][0]["expression"] = cast["child"]
        cast["child"] = call
        self.count += 1

    def _text_of(self, expression: Any) -> str:
        tree = self.parse("SELECT x")
        _select_list(tree)[0] = expression
        return self.write(tree).removeprefix("SELECT ")


def _select_list(tree: Any) -> Any:
    return tree["statements"][0]["node"]["select_list"]
