"""Keeps a nested decimal a decimal when the object around it is held as JSON, which has none.

That happens where a field is an object in some events of a batch, and something else in others. The
digits stay in the JSON. The table gains a *hint*: a hidden column without values, whose name is the
path. An expression reads such a path as a decimal.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from headrace_dscl.expressions import Expression, paths
from headrace_dscl.expressions.tree import Node
from headrace_engine.rows.decimals import decimals_of
from headrace_engine.rows.tables import DECIMAL, HIDDEN, Column, Table, visible
from headrace_engine.stages import Fragment

_PREFIX = HIDDEN + "decimal "
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def hints_in(table: Table) -> list[str]:
    return [name for name in table.column_names if name.startswith(_PREFIX)]


def paths_of(name: str, arrow: Any) -> list[str]:
    """Return the paths of the decimals that a column has, or the path that it is a hint for."""
    return [name.removeprefix(_PREFIX)] if name.startswith(_PREFIX) else [*_decimals(name, arrow)]


def hint(path: str, name: str, outer: Column) -> dict[str, Column]:
    """Return the hint for a path of decimals, unless the column that holds them has their type."""
    is_typed = path in _decimals(name, outer.type)
    return {} if is_typed else {_PREFIX + path: pa.nulls(len(outer))}


def with_hints(whole: Table, parts: Iterable[Table]) -> Table:
    """Add hints for the nested decimals of some tables that their concatenation holds as JSON."""
    lost = {path for part in parts for path in _nested_decimals(part)} - _nested_decimals(whole)
    for name in sorted({_PREFIX + path for path in lost}.difference(whole.column_names)):
        whole = whole.append_column(name, pa.nulls(whole.num_rows))
    return whole


def _nested_decimals(table: Table) -> set[str]:
    structs = [field for field in table.schema if pa.types.is_struct(field.type)]
    return {path for field in structs for path in _decimals(field.name, field.type)}


def _decimals(path: str, arrow: Any) -> Iterator[str]:
    if pa.types.is_decimal(arrow):
        yield path
    elif pa.types.is_struct(arrow):
        for member in arrow:
            yield from _decimals(f"{path}.{member.name}", member.type)


def with_casts(fragments: Sequence[Fragment], rows: Table) -> tuple[Sequence[Fragment], Table]:
    """Return fragments that follow the rows' hints, and the rows without hints that those outdate."""
    hints = hints_in(rows)
    if not hints:
        return fragments, rows
    valid = {name: name.removeprefix(_PREFIX) for name in hints}
    changed = []
    for fragment in fragments:
        hinted = {path.lower() for path in valid.values()}
        where = fragment.where and _with_cast(fragment.where, hinted)
        columns = {name: _with_cast(value, hinted) for name, value in fragment.columns.items()}
        changed.append(replace(fragment, where=where, columns=columns))
        valid = {
            name: path
            for name, path in valid.items()
            if fragment.columns.keys().isdisjoint(paths.columns_for(path))
        }
    rows = rows.drop_columns([name for name in hints if name not in valid])
    return _with_columns(changed, rows, valid.values())


def _with_columns(
    fragments: list[Fragment], rows: Table, hinted: Iterable[str]
) -> tuple[list[Fragment], Table]:
    """Give each path that is read a column of its name, which the fragments then leave out."""
    expressions = [each for fragment in fragments for each in fragment.expressions]
    read = {path.lower() for expression in expressions for path in expression.paths}
    added = [path for path in hinted if path.lower() in read and path not in rows.column_names]
    if added and all(fragment.keep is None for fragment in fragments):
        derived = [name for fragment in fragments for name in fragment.columns]
        keep = tuple(dict.fromkeys([*visible(rows), *derived]))
        fragments = [*fragments[:-1], replace(fragments[-1], keep=keep)]
    for path in added:
        rows = rows.append_column(path, _exact_values(rows, path))
    return fragments, rows


def _exact_values(rows: Table, path: str) -> Column:
    """Return the decimals at a path within JSON. DuckDB would round them to doubles."""
    from headrace_engine.rows.jsonrows import json_column  # It imports DuckDB.

    found = pa.nulls(rows.num_rows, DECIMAL)
    for name, fields in paths.readings(tuple(path.split("."))):
        if name in rows.column_names:
            outer = json_column(rows[name]).cast(pa.string()).to_pylist()
            texts = [reduce(_member, fields, text) for text in outer]
            found = pc.coalesce(found, decimals_of(pa.array(texts, pa.string())))
    return found


def _member(text: str | None, name: str) -> str | None:
    member = _decode_members(text).get(name) if text and text.startswith("{") else None
    return None if member is None else bytes(member).decode()


def _with_cast(expression: Expression, hinted: set[str]) -> Expression:
    def cast(node: Node) -> Node | None:
        is_hinted = paths.text_of(node).lower() in hinted
        return Node("cast", (node,), "DECIMAL") if is_hinted else None

    return Expression(expression.text, expression.tree.rewrite(cast))
