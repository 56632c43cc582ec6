"""Finds and removes the tags of decimals (`decimals.TAG`) in Arrow columns of JSON.

`untagged` is the one way to prepare a column for code or a file outside Headrace.
"""

from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from headrace_broker.kit.objects import has_json
from headrace_dscl.decimals import STRING_OR_TAG, TAG

_JSON = pa.json_()


def has_tags(values: Any) -> bool:
    """Return False if there is no tagged decimal in a column, at any depth."""
    if not has_json(values.type):
        return False
    if pa.types.is_list(values.type):
        return has_tags(pc.list_flatten(values))
    if pa.types.is_struct(values.type):
        return any(map(has_tags, values.flatten()))
    return bool(pc.any(pc.match_substring(values.cast(pa.string()), TAG)).as_py())


def untagged(values: Any) -> Any:
    """Return a column without its tags. Each decimal keeps all its digits."""

    def convert(texts: Any) -> Any:
        return _JSON.wrap_array(pc.replace_substring_regex(texts, STRING_OR_TAG, r"\1"))

    return rewritten(values, convert)


def untagged_table(table: Any) -> Any:
    """Return a table without its tags."""
    for index, field in enumerate(table.schema):
        if has_tags(table[index]):
            table = table.set_column(index, field.name, untagged(table[index]))
    return table


def rewritten(values: Any, convert: Callable[[Any], Any]) -> Any:
    """Convert the texts of each leaf of JSON that has tags. A column in chunks stays in chunks."""
    if not has_tags(values):
        return values
    if isinstance(values, pa.ChunkedArray):
        return pa.chunked_array([rewritten(values.combine_chunks(), convert)])
    if pa.types.is_list(values.type):
        ends = pc.cumulative_sum(pc.list_value_length(values).fill_null(0))
        offsets = pa.concat_arrays([pa.array([0], ends.type), ends])
        items = rewritten(values.flatten(), convert)
        return pa.ListArray.from_arrays(offsets, items, mask=values.is_null())
    if pa.types.is_struct(values.type):
        members = [rewritten(member, convert) for member in values.flatten()]
        return pa.StructArray.from_arrays(members, values.type.names, mask=values.is_null())
    return convert(values.cast(pa.string()))
