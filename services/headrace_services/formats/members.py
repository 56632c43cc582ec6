"""Reads and replaces one member of the objects in a column, which is of structs or of JSON.

A row that is no object has no members, and is left as it is.
"""

import msgspec
import pyarrow as pa
from msgspec import Raw

from headrace_dscl.shapes import can_be_struct
from headrace_engine.rows import json_parsing, tables
from headrace_engine.rows.columns import contiguous
from headrace_engine.rows.jsonrows import json_column
from headrace_engine.rows.tables import Column

type Texts = list[bytes | None]
"""The JSON text of a value in each row, or None for null."""

_decode_members = msgspec.json.Decoder(dict[str, Raw]).decode


def texts_of(values: Column, *, tags: bool = False) -> Texts:
    """Return the values of a column of any type as JSON."""
    texts: Texts = json_column(values, tags=tags).cast(pa.string()).cast(pa.binary()).to_pylist()
    return texts


def member_texts(texts: Texts, name: str) -> Texts:
    """Return the member of that name in each text, as it is written there."""
    members = (bytes(_members(text).get(name, b"null")) for text in texts)
    return [None if member == b"null" else member for member in members]


def as_structs(values: Column, name: str) -> Column:
    """Make structs, with a member of that name, of objects that are JSON because one is empty.

    A member of a struct keeps its type, whereas JSON has no times.
    """
    if values.type != tables.JSON:
        return values
    texts = texts_of(values)
    if b"{}" not in texts or not all(text is None or text.startswith(b"{") for text in texts):
        return values
    names = list(dict.fromkeys([*(key for text in texts for key in _members(text)), name]))
    if not can_be_struct(names):
        return values
    members = {
        key: json_parsing.typed(pa.array(member_texts(texts, key), pa.string())) for key in names
    }
    return tables.struct_column(members, contiguous(values.is_null()))


def member(values: Column, name: str) -> Column | None:
    """Return the member of that name in each row, or None if the column has no such member."""
    if pa.types.is_struct(values.type):
        return _struct_members(values).get(name)
    if values.type != tables.JSON:
        return None
    found = pa.array(member_texts(texts_of(values), name), pa.string())
    return tables.as_json(found) if found.null_count < len(found) else None


def with_member(values: Column, name: str, replacement: Column) -> Column:
    """Replace what `member` has returned."""
    if pa.types.is_struct(values.type):
        members = _struct_members(values) | {name: contiguous(replacement)}
        return tables.struct_column(members, contiguous(values.is_null()))
    texts = texts_of(values, tags=True)
    for row, new in enumerate(texts_of(replacement, tags=True)):
        if new is not None:
            texts[row] = msgspec.json.encode(_members(texts[row]) | {name: Raw(new)})
    return tables.as_json(pa.array(texts, pa.string()))


def _struct_members(structs: Column) -> dict[str, Column]:
    return dict(zip(structs.type.names, contiguous(structs).flatten(), strict=True))


def _members(text: bytes | None) -> dict[str, Raw]:
    return _decode_members(text) if text and text.startswith(b"{") else {}
