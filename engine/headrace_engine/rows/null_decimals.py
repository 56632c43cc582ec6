"""Keeps the type of a null from deciding whether the numbers beside it become decimals.

In `coalesce(price, 1)` the 1 becomes a decimal if `price` has that type. But a null has its column's
type, which depends on the other rows of its batch. So a null counts as a decimal only in a field
that is declared one, and otherwise has no type. `stepwise.py` evaluates such rows apart.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.expressions import paths
from headrace_dscl.expressions.sql import COMPARISONS, operation_of
from headrace_dscl.expressions.tree import Node
from headrace_engine.rows import tables
from headrace_engine.rows.schema import DECIMAL, HIDDEN, Column

DECLARED_DECIMALS = HIDDEN + "declared decimals"
"""Among a pipeline's variables: the paths that its stream declares as decimals, in lower case."""
SIDE_BY_SIDE = "list", "least", "greatest"
"""These compute all their operands, and give them one type, as `coalesce` and `case` do."""
_OF_FIXED_TYPE = (*COMPARISONS, "cast", "try_cast", "and", "or", "not", "like", "ilike")

type _Leaf = tuple[str | None, ...]
"""The way to a scalar within a value: a name for a member, and None for the items of a list."""


def deciding_paths(node: Node, is_deciding: bool = False) -> Iterator[Node]:
    """Yield the paths whose type may decide that of a value beside them."""
    if paths.parts_of(node):
        if is_deciding:
            yield node
        return
    op = operation_of(node)
    is_deciding = is_deciding and op not in _OF_FIXED_TYPE
    for index, arg in enumerate(node.args):
        if op == "case":
            is_result = index % 2 == 1 or index == len(node.args) - 1
            yield from deciding_paths(arg, is_result)
        else:
            yield from deciding_paths(arg, is_deciding or op in ("coalesce", *SIDE_BY_SIDE))


def is_declared(path: Node, variable: Callable[[str], Any]) -> bool:
    return paths.text_of(path).lower() in (variable("$" + DECLARED_DECIMALS) or ())


def is_settled(values: Column, is_declared: bool) -> bool:
    """Return whether a column's type is the right one for its nulls."""
    if pa.types.is_decimal(values.type):
        return is_declared or not values.null_count
    return not (values.null_count if is_declared else any(True for _ in _leaves(values.type)))


def settled(
    columns: Mapping[str, Column], count: int, declared: Mapping[str, bool]
) -> list[tuple[Column, dict[str, Column]]]:
    """Group rows by which of their decimals are null. Return each group's indices and columns.

    `declared` has the columns to look at, and whether each is declared a decimal.
    """
    groups = [(tables.indices(count), dict(columns))]
    for name, is_declared in declared.items():
        if is_settled(columns[name], is_declared):
            continue
        leaves: Collection[_Leaf] = [()] if is_declared else list(_leaves(columns[name].type))
        for leaf in leaves:
            null_type = DECIMAL if is_declared else pa.null()
            groups = [part for group in groups for part in _apart(*group, name, leaf, null_type)]
    return groups


def _apart(
    indices: Column, columns: dict[str, Column], name: str, leaf: _Leaf, null_type: Any
) -> Iterator[tuple[Column, dict[str, Column]]]:
    """Yield the rows that have a value at a leaf, and then the others, with that type there."""
    has_value = _has_value(columns[name], leaf)
    if has_value.true_count:
        yield indices.filter(has_value), {key: c.filter(has_value) for key, c in columns.items()}
    if has_value.false_count:
        lacks_value = pc.invert(has_value)
        own = {key: c.filter(lacks_value) for key, c in columns.items()}
        yield indices.filter(lacks_value), own | {name: _retyped(own[name], leaf, null_type)}


def _leaves(arrow: Any) -> Iterator[_Leaf]:
    """Yield the way to each decimal within a type."""
    if pa.types.is_decimal(arrow):
        yield ()
    elif pa.types.is_list(arrow):
        yield from ((None, *leaf) for leaf in _leaves(arrow.value_type))
    elif pa.types.is_struct(arrow):
        yield from ((member.name, *leaf) for member in arrow for leaf in _leaves(member.type))


def _has_value(values: Column, leaf: Sequence[str | None]) -> Column:
    if not leaf:
        return values.is_valid()
    step, *rest = leaf
    if step is not None:
        return _has_value(pc.struct_field(values, [step]), rest)
    parents = pc.list_parent_indices(values).filter(_has_value(values.flatten(), rest))
    return pc.is_in(tables.indices(len(values)), parents.cast(pa.int64()))


def _retyped(values: Column, leaf: Sequence[str | None], null_type: Any) -> Column:
    if not leaf:
        return pa.nulls(len(values), null_type)
    step, *rest = leaf
    if step is None:
        items = _retyped(values.flatten(), rest, null_type)
        return tables.list_column(pc.list_value_length(values), items)
    members = dict(zip(values.type.names, values.flatten(), strict=True))
    members[step] = _retyped(members[step], rest, null_type)
    return tables.struct_column(members, values.is_null())
