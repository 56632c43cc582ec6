"""The SQL that reads text and numbers as times.

DuckDB's own casts know few spellings, and guess at abbreviations. So the SQL calls the reader of
times instead, which `headrace_engine.rows.time_functions` defines on each connection.
"""

import re

from headrace_dscl.errors import InvalidError
from headrace_dscl.expressions.tree import Node
from headrace_dscl.times.zones import AMBIGUOUS

READ_TIME = "read_time"
READ_CLOCK = "read_clock"
"""Each has a twin with the prefix `try_`, which gives NULL where this one fails."""
EVIDENT_TIME = "evident_time"
"""Gives NULL for text that may be something other than a time."""
FIX_ZONES = "zones_as_offsets"
TYPES = ("TIMESTAMPTZ", "TIMESTAMP", "DATE")
"""The types that `cast` converts to. A TIMESTAMP is a clock time, and occurs only within `at time zone`."""
_READ_KINDS = ("text", "json", "integer", "double", "decimal")


def cast(sql: str, kind: str, sql_type: str, *, is_try: bool = False) -> str:
    """Return the SQL that converts a value of some kind to one of `TYPES`."""
    prefix = "try_" if is_try else ""
    if kind not in _READ_KINDS:
        return f"{prefix.upper()}CAST({sql} AS {sql_type})"
    if kind == "json":
        sql = f"({sql} ->> '$')"
    if sql_type == "TIMESTAMPTZ":
        return f"{prefix}{READ_TIME}({sql})"
    return f"CAST({prefix}{READ_CLOCK}({sql}) AS {sql_type})"


def strptime_arguments(name: str, texts: list[str]) -> list[str]:
    """Return the arguments of a call. For `strptime` with `%Z`, abbreviations become offsets first."""
    if name not in ("strptime", "try_strptime") or "%Z" not in texts[1]:
        return texts
    fixed = f"{FIX_ZONES}({texts[0]})"
    return [fixed if name == "strptime" else f"TRY({fixed})", texts[1]]


def lenient(sql: str) -> str:
    """Return SQL that gives NULL where the reader refuses a value."""
    calls = rf"('[^']*')|\b(?={READ_TIME}\(|{READ_CLOCK}\()"
    return re.sub(calls, lambda found: found[1] or "try_", sql)


def settle_types(tree: Node) -> Node:
    """Make each TIMESTAMP of a parsed expression a TIMESTAMPTZ, except within `at time zone`.

    That operator is the one place where they differ: it gives a zone to the first, and shows the
    second by a zone's clock.
    """
    for node in tree.walk():
        if _is_zone_call(node) and node.args[0].op == "literal":
            zone = str(node.args[0].value).upper()
            if zone in AMBIGUOUS:
                message = f"{zone} may be the time of {AMBIGUOUS[zone]}"
                raise InvalidError(message, "name the zone by a place, such as 'Europe/London'")
    return tree.rewrite(_with_zone)


def _with_zone(node: Node) -> Node | None:
    if _is_zone_call(node):
        return node
    if node.op in ("cast", "try_cast") and node.value.partition("[")[0] == "TIMESTAMP":
        operands = tuple(arg.rewrite(_with_zone) for arg in node.args)
        return Node(node.op, operands, node.value.replace("TIMESTAMP", "TIMESTAMPTZ"))
    return None


def _is_zone_call(node: Node) -> bool:
    return node.op == "call" and node.value == "timezone" and len(node.args) == 2
