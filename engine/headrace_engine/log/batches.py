"""The stored form of a batch of events.

A stored batch is an Arrow IPC stream, followed by a checksum. It has one of two forms:

- Usually the stream is the table of the events.
- A large batch of JSON of which pipelines use only some fields is stored as its text, and the other
  fields are parsed if they are ever read. Its stream has one row, with the text and with a packed
  table of what the text does not tell: the arrival times, and the declared fields as they were
  converted at the time. So a later declaration does not change how the batch reads.
"""

from collections.abc import Mapping, Sequence

import pyarrow as pa
from msgspec import Struct

from headrace_engine.rows import json_parsing, json_skimming, lines, null_padding, tables
from headrace_engine.rows.tables import HIDDEN, Column, Table
from headrace_engine.storage import SegmentStoreError, checksums

type Wanted = frozenset[str] | None
"""The names of the fields that a reader needs, or None for all fields."""

_TEXT = HIDDEN + "json text"
_FIXED = HIDDEN + "fixed columns"
_LARGE_BYTES = 2**18


def covers(present: Wanted, wanted: Wanted) -> bool:
    """Return whether a table that was parsed for the fields `present` serves another reader."""
    return present is None or (wanted is not None and wanted <= present)


class EncodedBatch(Struct, frozen=True):
    """Events that are ready to append: the table, and its stored form."""

    table: Table
    data: bytes | memoryview
    parsed: Wanted = None
    """The fields that were parsed for `table`."""

    @classmethod
    def of(cls, table: Table, *, compress: bool = True) -> EncodedBatch:
        """Encode a table. For a large table, call this on a worker thread."""
        return cls(table, _stored(table, compress))

    @classmethod
    def of_json(cls, skimmed: Skimmed, *, compress: bool) -> EncodedBatch:
        """Encode events as their text."""
        text = pa.table(
            {_FIXED: [tables.pack(skimmed.fixed)], _TEXT: lines.as_one_value(skimmed.text)}
        )
        table = _with_fixed(skimmed.columns, skimmed.fixed)
        return cls(table, _stored(text, compress), skimmed.parsed)

    def narrowed(self, wanted: frozenset[str]) -> EncodedBatch:
        """Keep only some fields in memory. A reader of the others gets them from the store."""
        return EncodedBatch(tables.with_only(self.table, wanted), self.data, wanted)


class Skimmed(Struct, frozen=True):
    """Lines of JSON that are known to be records, of which only some fields have been parsed."""

    text: memoryview
    parsed: frozenset[str]
    columns: Mapping[str, Column]
    """Those of the parsed fields that have any value."""
    fixed: Table
    """The declared fields and the arrival times."""


def _stored(table: Table, compress: bool) -> bytes | memoryview:
    """Return a table's stream and checksum. A large one that is not compressed is copied once."""
    if compress or table.get_total_buffer_size() < _LARGE_BYTES:
        return checksums.with_trailer(tables.pack(table))
    measure = pa.MockOutputStream()
    _write(table, measure)
    room = pa.allocate_buffer(measure.size() + checksums.TRAILER_BYTES)
    sink = pa.FixedSizeBufferWriter(room)
    _write(table, sink)
    view = memoryview(room).cast("B")
    sink.write(checksums.trailer_of(view[: measure.size()]))
    return view


def _write(table: Table, sink: object) -> None:
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)


def decode(data: bytes | memoryview, wanted: Wanted = None) -> tuple[list[Table], Wanted]:
    """Return the events of a stored batch in order, and which of their fields have been parsed."""
    stored = tables.unpack(data)
    if _TEXT not in stored.column_names:
        return [stored], None
    texts, fixed = _parts(stored)
    columns = json_skimming.parse_fields(texts, wanted) if wanted else None
    if columns is not None:
        return [_with_fixed(columns, fixed)], wanted
    return _parse_all(texts, fixed), None


def pick(data: bytes | memoryview, indices: Sequence[int]) -> list[Table]:
    """Return the whole events at some indices of a stored batch. This parses no other events."""
    stored = tables.unpack(data)
    if _TEXT not in stored.column_names:
        return [stored.take(indices)]
    texts, fixed = _parts(stored)
    return _parse_all(texts.take(indices), fixed.take(indices))


def _parts(stored: Table) -> tuple[Column, Table]:
    """Return the lines of a batch that is stored as text, and its fixed columns."""
    texts = lines.split(lines.joined(stored[_TEXT].chunk(0)))
    return texts, tables.unpack(stored[_FIXED][0].as_py())


def _parse_all(texts: Column, fixed: Table) -> list[Table]:
    parsed = json_parsing.parse(texts)
    if parsed.reasons:
        reason = next(iter(parsed.reasons.values()))
        raise SegmentStoreError(f"a stored event can no longer be parsed: {reason}")
    parts = []
    start = 0
    for part in parsed.tables:
        parts.append(_with_fixed(tables.columns_of(part), fixed.slice(start, part.num_rows)))
        start += part.num_rows
    return parts


def tables_of(data: bytes | memoryview) -> list[Table]:
    """Return the whole events of a stored batch, in order."""
    return decode(data)[0]


def _with_fixed(columns: Mapping[str, Column], fixed: Table) -> Table:
    """Make a table of the declared fields, the other fields, and the hidden columns."""
    declared = {name: fixed[name] for name in tables.visible(fixed)}
    parsed = null_padding.implied(
        pa.table({**columns, tables.ARRIVED: fixed[tables.ARRIVED]}), declared
    )
    return pa.table(declared | tables.columns_of(parsed) | tables.columns_of(fixed))
