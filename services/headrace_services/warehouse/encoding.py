"""Writes a query's answer in the format that was asked for, a part at a time."""

import io
from collections.abc import Iterator
from typing import Any

import msgspec

from headrace_engine.questions import ABSENT
from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.tables import Table
from headrace_services.formats.writers import TableWriter
from headrace_services.warehouse.messages import Format

_CHUNK_BYTES_MIN = 2**20


def encoded(parts: Iterator[Table], form: Format) -> Iterator[bytes]:
    """Yield an answer in chunks of a MiB or more, so that a short one fails before any of it is sent.

    There must be at least one part, which may be empty.
    """
    if form == "arrow":
        pieces = _as_arrow(parts)
    elif form == "json":
        pieces = _as_json(parts)
    else:
        pieces = _as_file(parts, f".{form}")
    chunk = b""
    for piece in pieces:
        if len(chunk) >= _CHUNK_BYTES_MIN:
            yield chunk
            chunk = b""
        chunk += piece
    yield chunk


def _as_arrow(parts: Iterator[Table]) -> Iterator[bytes]:
    """Each part is packed by itself, after its length."""
    for data in map(tables.pack, parts):
        yield len(data).to_bytes(8, "little") + data


def _as_json(parts: Iterator[Table]) -> Iterator[bytes]:
    decode = msgspec.json.Decoder(list[dict[str, msgspec.Raw]]).decode
    for index, rows in enumerate(parts):
        arrays = [[*row.values()] for row in decode(jsonrows.padded_array(rows))]
        before = b"," if index else _json_opening(rows)
        yield before + msgspec.json.encode(arrays)[1:-1]
    yield b"]}"


def _json_opening(rows: Table) -> bytes:
    opening = b'{"columns":%s,' % msgspec.json.encode(rows.column_names)
    if absent := (rows.schema.metadata or {}).get(ABSENT):
        opening += b'"absent_columns":%s,' % absent
    return opening + b'"rows":['


def _as_file(parts: Iterator[Table], suffix: str) -> Iterator[bytes]:
    buffer: Any = _Buffer()
    writer = None
    for rows in parts:
        writer = writer or TableWriter(buffer, suffix, rows.schema)
        writer.add(rows)
        yield buffer.drain()
    assert writer
    writer.close()
    yield buffer.drain()


class _Buffer(io.RawIOBase):
    """A write-only file whose contents can be taken out as they are written."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._pieces.append(bytes(data))
        return len(self._pieces[-1])

    def drain(self) -> bytes:
        data = b"".join(self._pieces)
        self._pieces = []
        return data
