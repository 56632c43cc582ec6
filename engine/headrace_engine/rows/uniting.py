"""Joins columns of different types into one, end to end, without changing any value.

Structs are united member by member, and lists item by item. Leaves that have no exact type in
common become JSON. So the values never depend on the order in which parts were joined.

Decimals beside other numbers become JSON too, in which they are tagged (see `json_decimals.py`).
As decimals, those other numbers would give other results in arithmetic than they do alone.

`common_leaf_type` is the rule for leaves that are only written or queried, where decimals hold both.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl import shapes
from headrace_engine.rows.decimals import decimals_of
from headrace_engine.rows.schema import DECIMAL, Column, list_column, shape_of, struct_column

_DIGITS_MAX = 38


def unite(parts: Sequence[Column], *, keeps_kinds: bool = True) -> Column:
    """Return one array of the values of all the parts, in order.

    Without `keeps_kinds`, numbers beside decimals become decimals, and no tag is added.
    """
    by_type: dict[Any, list[int]] = {}
    for index, part in enumerate(parts):
        by_type.setdefault(part.type, []).append(index)
    # Each type is converted once, however many parts have it.
    groups = [_joined([parts[index] for index in indices]) for indices in by_type.values()]
    whole = _unite_arrays(groups, keeps_kinds)
    if len(groups) in (1, len(parts)):
        return whole
    order = [index for indices in by_type.values() for index in indices]
    starts = dict(zip(order, accumulate((len(parts[i]) for i in order), initial=0), strict=False))
    return pa.concat_arrays([whole.slice(starts[i], len(part)) for i, part in enumerate(parts)])


def _joined(parts: Sequence[Column]) -> Column:
    """Join columns of one type into an array."""
    chunks = [chunk for part in parts for chunk in getattr(part, "chunks", [part])]
    return pa.concat_arrays(chunks) if chunks else pa.nulls(0, parts[0].type)


def _unite_arrays(arrays: list[Column], keeps_kinds: bool) -> Column:
    if len(arrays) == 1:
        return arrays[0]
    types = [array.type for array in arrays if not pa.types.is_null(array.type)]
    if len(types) == 1:
        return pa.concat_arrays([_typed_nulls(array, types[0]) for array in arrays])
    if all(map(pa.types.is_list, types)):
        lists = [_typed_nulls(array, types[0]) for array in arrays]
        lengths = pa.concat_arrays([pc.list_value_length(array) for array in lists])
        return list_column(
            lengths, unite([array.flatten() for array in lists], keeps_kinds=keeps_kinds)
        )
    if all(map(pa.types.is_struct, types)):
        names = list(dict.fromkeys(name for arrow in types for name in arrow.names))
        if shapes.can_be_struct(names):
            structs = [_typed_nulls(array, types[0]) for array in arrays]
            return _unite_structs(structs, names, keeps_kinds)
    changes_kinds = len(set(map(pa.types.is_decimal, types))) > 1
    with suppress(pa.ArrowInvalid, pa.ArrowTypeError):
        if not (keeps_kinds and changes_kinds) and (common := common_leaf_type(types)):
            return pa.concat_arrays([_exactly(array, common) for array in arrays])

    from headrace_engine.rows.jsonrows import json_column  # It imports DuckDB.

    return _joined([json_column(array, tags=keeps_kinds) for array in arrays])


def _typed_nulls(array: Column, arrow: Any) -> Column:
    return pa.nulls(len(array), arrow) if pa.types.is_null(array.type) else array


def _unite_structs(structs: list[Column], names: list[str], keeps_kinds: bool) -> Column:
    flattened = [dict(zip(s.type.names, s.flatten(), strict=True)) for s in structs]
    blanks = [pa.nulls(len(struct)) for struct in structs]
    members = {
        name: unite(
            [own.get(name, blank) for own, blank in zip(flattened, blanks, strict=True)],
            keeps_kinds=keeps_kinds,
        )
        for name in names
    }
    return struct_column(members, pa.concat_arrays([struct.is_null() for struct in structs]))


def common_leaf_type(types: Sequence[Any]) -> Any | None:
    """Return the type for leaves of all these types, or None if only JSON can hold them.

    The caller must still check that this type changes no value, and use JSON if it would.
    """
    kinds = {shape_of(arrow).kind for arrow in types}
    match shapes.widest_number(kinds):
        case "integer":
            return pa.int64()
        case "double":
            return pa.float64()
        case "decimal":
            scales = [arrow.scale for arrow in types if pa.types.is_decimal(arrow)]
            least = DECIMAL.scale if "double" in kinds else 0
            scale = max([least, *scales])
            return pa.decimal128(_DIGITS_MAX, scale) if scale <= _DIGITS_MAX else None
    for is_of_family in pa.types.is_timestamp, pa.types.is_time, pa.types.is_duration:
        if all(map(is_of_family, types)):
            schemas = [pa.schema([("value", arrow)]) for arrow in types]
            return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    return None


def _exactly(array: Column, arrow: Any) -> Column:
    """Cast an array, or raise `ArrowInvalid` if a value would change."""
    if not pa.types.is_decimal(arrow):
        return array.cast(arrow)
    if pa.types.is_integer(array.type):
        return array.cast(pa.decimal128(_DIGITS_MAX, 0)).cast(arrow)
    if not pa.types.is_floating(array.type):
        return array.cast(arrow)
    # By way of text, so that the double 0.1 becomes the decimal 0.1.
    decimals = decimals_of(array.cast(pa.string()))
    if decimals.null_count > array.null_count:
        raise pa.ArrowInvalid("a number has too many digits for a decimal")
    return decimals.cast(arrow)
