"""Parses only some fields of JSON objects, and gives for those what `json_parsing.parse` would.

msgspec checks a whole line and passes over the other fields at about a nanosecond a byte. It makes a
Python object of each wanted value, so this pays only if those are few.
"""

from collections.abc import Collection
from functools import lru_cache, reduce
from typing import Any, TypedDict

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import lines, null_padding, tables
from headrace_engine.rows.json_parsing import fields_of
from headrace_engine.rows.tables import Column, Table

_SKIMMED_LINE_BYTES = 2**14
"""A line of this size cannot have too many fields."""
_BLOCK_LINES = 4096
"""msgspec holds the GIL for a whole block."""


def can_skim(text: bytes | bytearray, texts: Column) -> bool:
    """Return whether `parse_fields` would notice any line of a text that is no record."""
    may_have_nul = b"\\" in text and b"\\u0000" in text  # One byte is far quicker to find.
    return not may_have_nul and pc.max(pc.binary_length(texts)).as_py() <= _SKIMMED_LINE_BYTES


def parse_fields(texts: Column, names: Collection[str]) -> dict[str, Column] | None:
    """Parse some fields of braced lines, or return None unless each is one object of JSON proper.

    A field that is null in all the lines is left out. The columns may include `null_padding.MARK`.
    """
    ordered = sorted(names)
    try:
        # msgspec does not check the encoding of what it passes over.
        lines.check_utf_8(texts)
        blocks = [
            pa.table(fields_of(texts.slice(start, _BLOCK_LINES), ordered))
            for start in range(0, len(texts), _BLOCK_LINES)
        ]
    except ValueError, RecursionError:
        return None
    table = tables.concat_unmarked(blocks).combine_chunks()
    if _needs_marks(table, texts):
        table = null_padding.of_lines(
            table, texts, msgspec.json.Decoder(_some_fields(tuple(ordered))).decode
        )
    columns = tables.columns_of(table)
    return {name: values for name, values in columns.items() if values.null_count < len(values)}


def _needs_marks(table: Table, texts: Column) -> bool:
    """Return False if all the nulls of a table are explicit, and no column of it is to be left out."""
    names = tuple(name for name in table.column_names if table[name].null_count)
    is_left_out = any(table[name].null_count == len(table) for name in names)
    if is_left_out or any(map(null_padding.has_null_member, table.columns)):
        return True
    if names:
        has_null = reduce(pc.or_, (table[name].is_null() for name in names))
        with_nulls = lines.joined(texts.filter(has_null.combine_chunks()))
        try:
            msgspec.json.Decoder(_all_fields(names)).decode_lines(with_nulls)
        except msgspec.ValidationError:
            return True
    return False


@lru_cache(64)
def _all_fields(names: tuple[str, ...]) -> Any:
    """Return the type of a record that must have all these fields."""
    attributes = {f"f{index}": name for index, name in enumerate(names)}
    fields = [(attribute, msgspec.Raw) for attribute in attributes]
    return msgspec.defstruct("Record", fields, rename=attributes, gc=False)


@lru_cache(64)
def _some_fields(names: tuple[str, ...]) -> Any:
    """Return the type of a record that has those of these fields that its line has."""
    return TypedDict("Record", dict.fromkeys(names, Any), total=False)  # type: ignore[operator]
