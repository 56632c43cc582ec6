"""What every format's reader gives, and keeps between chunks."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct, field

from headrace_dscl.shapes import Shape
from headrace_engine.rows import tables
from headrace_engine.rows.tables import Column, Table

FIELDS_MAX = 4096
Fields = Mapping[str, Shape]


class InputError(Exception):
    """A file cannot be read at all, or no further."""


class Reject(NamedTuple):
    line: int
    """Counted from 0 within its chunk."""
    original: bytes
    reason: str


class Decoded(Struct):
    fields: Fields
    """What is known of the stream's fields after this chunk."""
    lines: int = 0
    tables: list[Table] = field(default_factory=list)
    rejects: list[Reject] = field(default_factory=list)


class Chunk(NamedTuple):
    content: Any
    offset: int
    """Where the next one starts, in the reader's own unit."""


class Reader(Protocol):
    unit: str
    """What a dead letter's number counts: lines, or records."""
    lines_before: int
    title: str
    """What stands above a header."""
    header: str
    """The lines that a record needs above it to be read again."""

    def chunks(self, offset: int) -> Iterator[Chunk]:
        """Blocks on the input. Each chunk holds whole records."""

    def decode(self, content: Any, fields: Fields, arrived: int) -> Decoded:
        """Pure, so that chunks can be decoded side by side, and again if the fields have changed."""


def stamped(columns: Mapping[str, Column], count: int, arrived: int) -> Table:
    return pa.table({**columns, tables.ARRIVED: tables.repeat(arrived, count)})


def line_breaks(data: bytes | memoryview) -> int:
    """On much data, `bytes.count` is slower than Arrow, and holds the GIL."""
    if len(data) < 2**16:
        return bytes(data).count(b"\n")
    return int(_is_line_break(data).true_count)


def _is_line_break(data: bytes | memoryview) -> Column:
    octets = pa.Array.from_buffers(pa.uint8(), len(data), [None, pa.py_buffer(data)])
    return pc.equal(octets, pa.scalar(10, pa.uint8()))


def split_lines(data: memoryview) -> Column:
    """Each line with its line break."""
    ends = pc.add(pc.indices_nonzero(_is_line_break(data)).cast(pa.int64()), 1)
    offsets = pa.concat_arrays(
        [pa.array([0]), ends, pa.array([len(data)] * (data[-1] != 10), pa.int64())]
    )
    return pa.Array.from_buffers(
        pa.large_binary(), len(offsets) - 1, [None, offsets.buffers()[1], pa.py_buffer(data)]
    )
