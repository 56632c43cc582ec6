"""The interface that every format's reader implements, and the helpers that the readers share."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from msgspec import Struct, field

from headrace_dscl.shapes import Shape
from headrace_engine.rows import tables
from headrace_engine.rows.tables import Column, Table
from headrace_services.formats.dialect import CsvDialect

PIECE_RECORDS_MAX = 2**17
PIECE_BYTES = 8 * 2**20
_LINE_FEED = ord("\n")

Fields = Mapping[str, Shape]
"""The types of a stream's CSV columns, which cells do not carry. Other formats have no use for it."""
type Content = Any
"""The undecoded records of a chunk: bytes for JSON, `CsvRecords` for CSV, and an Arrow table for Parquet."""
Unit = Literal["line", "record"]


class InputError(Exception):
    """An input cannot be read at all, or no further. One bad record is a `Reject` instead."""


class Reject(NamedTuple):
    """A record that cannot be decoded or does not fit the schema. It becomes a dead letter."""

    line: int
    """The number of its line or record, counted from 0 within its chunk."""
    original: bytes
    reason: str
    header: str = ""
    """For CSV, the lines that must stand above the record for it to be read again."""


class Decoded(Struct):
    """The result of decoding one chunk."""

    fields: Fields
    """The stream's fields as they are known after this chunk."""
    lines: int = 0
    """How many lines or records the chunk spans."""
    tables: list[Table] = field(default_factory=list)
    rejects: list[Reject] = field(default_factory=list)


class Chunk(NamedTuple):
    """A run of whole records, which can be decoded without the rest of the input."""

    content: Content
    offset: int
    """Where the next chunk starts: in bytes for JSON Lines and CSV, and otherwise in records."""
    state: bytes = b""
    """What `reader_for` needs to resume at `offset`: for CSV, the header that is in force there."""
    left_out: tuple[str, ...] = ()
    """A remark on each of the chunk's first few lines that are neither records nor a header."""


class Reader(Protocol):
    """Cuts one input of some format into chunks, and decodes those chunks."""

    unit: Unit
    """What the number in a dead letter's reason counts."""
    lines_before: int
    """How many lines come before the first record."""
    title: str
    """The text above a CSV header, which is left out."""

    @property
    def dialect(self) -> CsvDialect | None:
        """How the input writes numbers and dates, or None unless it is CSV."""

    def chunks(self, offset: int) -> Iterator[Chunk]:
        """Yield the chunks from 0 or from an earlier chunk's `offset`. This blocks on the input."""

    def pieces(self, content: Content) -> Iterator[Content]:
        """Cut a chunk or a body into parts that `decode` takes one after another.

        Decoding may make Python objects for each record, so a part has a bounded number of them. A
        chunk of ordinary records is one part.
        """

    def decode(self, content: Content, fields: Fields, arrived: int) -> Decoded:
        """Decode a chunk, and stamp its rows with the arrival time, which is in microseconds.

        This must be pure, as chunks are decoded side by side, and again if the fields have changed.
        """


def event_table(columns: Mapping[str, Column], count: int, arrived: int) -> Table:
    """Make a table of `count` rows from these columns and the hidden column of arrival times."""
    return pa.table({**columns, tables.ARRIVED: tables.repeat(arrived, count)})


def line_breaks(data: bytes | memoryview) -> int:
    """Count line feeds. On much data, `bytes.count` is slower, and holds the GIL."""
    if len(data) < 2**16:
        return bytes(data).count(b"\n")
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == _LINE_FEED))


def blocks_of_lines(text: bytes, size_bytes: int) -> Iterator[bytes]:
    """Cut a text at the first line break after each `size_bytes`. A shorter one is not copied."""
    if len(text) <= size_bytes:
        yield text
        return
    start = 0
    while start < len(text):
        stop = text.find(b"\n", start + size_bytes) + 1 or len(text)
        yield text[start:stop]
        start = stop


def reason_of(error: Exception) -> str:
    """Return an error's message. That of an `OSError` comes without its number and its path."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error)
