"""Parses only some fields of JSON objects, and gives for those what `json_parsing.parse` would.

msgspec checks a whole line and passes over the other fields at about a nanosecond a byte. It makes a
Python object of each wanted value, so this pays only if those are few.
"""

from collections.abc import Collection, Iterator
from typing import Any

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
            _parse_block(texts.slice(start, _BLOCK_LINES), ordered)
            for start in range(0, len(texts), _BLOCK_LINES)
        ]
    except ValueError, RecursionError:
        return None
    table = null_padding.concat_events(blocks).combine_chunks()
    left_out = [name for name in ordered if table[name].null_count == len(table)]
    if left_out:  # Only the marks will show where such a field is null, and not absent.
        table = null_padding.marked(table).drop_columns(left_out)
    return tables.columns_of(table)


def _parse_block(texts: Column, names: list[str]) -> Table:
    fields = fields_of(texts, names)
    table = pa.table({name: field.column for name, field in fields.items()})
    lacks_fields = not all(field.is_in_every_line for field in fields.values())
    if not lacks_fields and not any(map(null_padding.has_null_member, table.columns)):
        return table

    def records(is_chosen: Column) -> Iterator[dict[str, Any]]:
        for index in pc.indices_nonzero(is_chosen).to_pylist():
            yield {name: field.values[index] for name, field in fields.items()}

    return null_padding.of_lines(table, texts, records)
