"""Paths such as `after.id`, which name a column or a field within one.

A path means the same in an attribute and in an expression. `a.b.c` is the column `a.b.c`, or else
the field `c` of the column `a.b`, or else the field `c` of the field `b` of the column `a`. Each row
takes the first of those readings that is not NULL, so the other rows of its batch do not matter.

A stage that makes a column for a path, as a window does for its key, names it as the path is
written. Later stages thus find it by the same path.
"""

from collections.abc import Collection, Iterator
from functools import reduce
from typing import Any, NamedTuple

from headrace_dscl.expressions.evaluate import field_of, member_of
from headrace_dscl.expressions.tree import Node


class Reading(NamedTuple):
    """One way to read a path: a column, and the fields to follow from there."""

    column: str
    fields: tuple[str, ...]


def parts_of(node: Node) -> tuple[str, ...]:
    """Return the parts of a name, or of a chain of fields of a name. Other nodes have none."""
    if node.op == "name":
        return tuple(node.value.split("."))
    outer = parts_of(node.args[0]) if node.op == "field" else ()
    return (*outer, node.value) if outer else ()


def text_of(node: Node) -> str:
    """Return the path that a node stands for, or an empty text if it is no path."""
    return ".".join(parts_of(node))


def readings(parts: tuple[str, ...]) -> list[Reading]:
    """Return the ways to read a path, in order of precedence."""
    return [Reading(".".join(parts[:count]), parts[count:]) for count in range(len(parts), 0, -1)]


def columns_for(path: str) -> list[str]:
    """Return the columns that a path may read: for `a.b`, those are `a.b` and `a`."""
    return [reading.column for reading in readings(tuple(path.split(".")))]


def paths_in(tree: Node) -> Iterator[Node]:
    """Yield each path in an expression, at its full length."""
    if parts_of(tree):
        yield tree
    else:
        for arg in tree.args:
            yield from paths_in(arg)


def can_read(path: str, columns: Collection[str]) -> bool:
    """Return whether a path may read one of these columns, in any letter case."""
    return not set(columns_for(path.lower())).isdisjoint(map(str.lower, columns))


def absent_names(tree: Node, columns: Collection[str]) -> list[str]:
    """Return the name with which each path begins that can read none of these columns."""
    lacking = (path for path in paths_in(tree) if not can_read(text_of(path), columns))
    return [node.value for path in lacking for node in path.walk() if node.op == "name"]


def value_at(row: dict[str, Any], path: str) -> Any:
    """Return the value of a path in one row, or None if it has none."""
    for column, fields in readings(tuple(path.split("."))):
        value = reduce(member_of, fields, field_of(row, column))
        if value is not None:
            return value
    return None


def named_value(row: dict[str, Any], name: str) -> Any:
    """Return the value of a name in one row, with each column `name.field` as a field of it.

    This is for an evaluator that looks a name up before it knows which field will be read.
    """
    value = value_at(row, name)
    prefix = name.lower() + "."
    flat = {
        column[len(prefix) :]: inner
        for column, inner in row.items()
        if column.lower().startswith(prefix) and inner is not None
    }
    if not flat or not isinstance(value, dict | None):
        return value
    fields = dict.fromkeys(column.partition(".")[0] for column in flat)
    merged = (value or {}) | flat
    return (value or {}) | {field: named_value(merged, field) for field in fields}
