"""The format of segment files, which hold the older part of the log.

A file holds events of one schema, plus a last column with their offsets, so that the events can be
read back exactly as they were appended. If a stream's events vary in schema, the offsets of its
files interleave. A file is Parquet, unless its schema has a type that Parquet cannot hold. In that
case it is an Arrow IPC stream.

The functions that take a segment store block, so the engine calls them on a worker thread.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import tables
from headrace_engine.rows.tables import HIDDEN, IDENTITY, Column, Table
from headrace_engine.storage import checksums
from headrace_engine.storage.checksums import DamagedError
from headrace_engine.storage.manifest import Segment, new_file_name
from headrace_engine.storage.segment_store import SegmentStore

OFFSET = HIDDEN + "offset"
GROUP_ROWS = 2**17
_GROUP_BYTES = 2**24
_HIDDEN_PREFIX = "_headrace_"
"""The prefix that hidden columns have in a Parquet file."""


class Encoded(NamedTuple):
    """A segment whose file is yet to be written."""

    segment: Segment
    content: bytes


def schema_of(segment: Segment) -> Any:
    """Return the Arrow schema of a segment's events, with the column `OFFSET` last."""
    return pa.ipc.read_schema(pa.py_buffer(segment.schema))


def _parquet_name(name: str) -> str:
    """Return the name that a column has in a Parquet file, which other tools may read."""
    if name.startswith(HIDDEN):
        return _HIDDEN_PREFIX + name.removeprefix(HIDDEN).replace(" ", "_")
    if name.lstrip("_").startswith(_HIDDEN_PREFIX.lstrip("_")):
        return "_" + name  # A user's column must not collide with a hidden column.
    return name


def _fits_parquet(events: Table) -> bool:
    """Return whether these columns can be written to Parquet and read back. Intervals cannot."""
    import pyarrow.parquet as pq

    sample = events.slice(0, 1)
    sink = pa.BufferOutputStream()
    try:
        pq.write_table(sample, sink)
        pq.ParquetFile(sink.getvalue()).read(use_threads=False).cast(sample.schema)
    except pa.ArrowException, OSError:
        return False
    return True


def encode(stream: str, parts: Iterable[Table]) -> Encoded:
    """Encode tables as one segment. They must share a schema whose last column is `OFFSET`."""
    events = pa.concat_tables(parts)
    renamed = events.rename_columns([_parquet_name(name) for name in events.column_names])
    if _fits_parquet(renamed):
        content = _as_parquet(renamed)
        ending = ".parquet"
    else:
        content = tables.pack(events)
        ending = ".arrow"
    start = events[OFFSET][0].as_py()
    last = events[OFFSET][-1].as_py()
    segment = Segment(
        file=new_file_name(stream, start, last, ending),
        start=start,
        stop=last + 1,
        size=events.nbytes,
        schema=events.schema.serialize().to_pybytes(),
        checksum=checksums.of_bytes(content),
    )
    return Encoded(segment, content)


def _as_parquet(events: Table) -> bytes:
    import pyarrow.parquet as pq

    rows_that_fit = _GROUP_BYTES * len(events) // events.nbytes
    sample = events.slice(0, 4096).drop_columns(_parquet_name(OFFSET))
    sink = pa.BufferOutputStream()
    pq.write_table(
        events,
        sink,
        row_group_size=max(min(GROUP_ROWS, rows_that_fit), 1),
        compression="zstd",
        use_dictionary=_repetitive_columns(sample),
        column_encoding={_parquet_name(OFFSET): "DELTA_BINARY_PACKED"},
    )
    return bytes(sink.getvalue())


def _repetitive_columns(sample: Table) -> list[str]:
    """Return the columns whose values repeat enough to be worth dictionary encoding.

    For any other column, Parquet's writer would build a costly dictionary and then throw it away.
    """
    return [
        name
        for name, values in tables.columns_of(sample).items()
        if (pa.types.is_string(values.type) or pa.types.is_primitive(values.type))
        and values.type != pa.null()
        and len(pc.unique(values)) < 0.9 * len(values)
    ]


def checked_bytes(segment_store: SegmentStore, segment: Segment) -> bytes:
    """Return a file's whole content. Raise `DamagedError` if it is missing or has changed."""
    try:
        with segment_store.open(segment.file) as source:
            content: bytes = source.read()
    except FileNotFoundError:
        raise DamagedError(segment.file, "is missing") from None
    if segment.checksum and checksums.of_bytes(content) != segment.checksum:
        raise DamagedError(segment.file, "does not match its checksum")
    return content


_cached_bytes = lru_cache(2)(checked_bytes)


def load(segment_store: SegmentStore, segment: Segment) -> Table:
    """Return all of a segment's events, with their offsets."""
    return _decode(segment, checked_bytes(segment_store, segment))


def _decode(segment: Segment, content: bytes, group: int | None = None) -> Table:
    """Decode one row group of a file, or all of them if `group` is None."""
    import pyarrow.parquet as pq

    schema = schema_of(segment)
    try:
        if not segment.is_parquet:
            return tables.unpack(content)
        file = pq.ParquetFile(pa.py_buffer(content))
        groups = range(file.num_row_groups) if group is None else [group]
        events = file.read_row_groups(groups, use_threads=False)
        return events.rename_columns(schema.names).cast(schema)
    except (OSError, pa.ArrowInvalid) as error:
        # The file was damaged under format 1, before its checksum was taken.
        raise DamagedError(segment.file, f"cannot be decoded ({str(error).strip()})") from None


@lru_cache(4)
def _row_group(segment_store: SegmentStore, segment: Segment, group: int) -> Table:
    return _decode(segment, _cached_bytes(segment_store, segment), group)


@lru_cache(256)
def _row_group_starts(segment_store: SegmentStore, segment: Segment) -> list[int]:
    """Return the first offset of each row group. An Arrow file counts as one group."""
    import pyarrow.parquet as pq

    if not segment.is_parquet:
        return [segment.start]
    metadata = pq.read_metadata(pa.BufferReader(_cached_bytes(segment_store, segment)))
    return [
        metadata.row_group(group).column(metadata.num_columns - 1).statistics.min
        for group in range(metadata.num_row_groups)
    ]


def read(
    segment_store: SegmentStore, candidates: Sequence[Segment], start: int, stop: int
) -> Table:
    """Return one batch of consecutive events from `start`, ending at `stop` or earlier.

    `candidates` are the segments whose range includes `start`, of which only one has that event. The
    batch has one schema, and no identity twice.
    """
    for segment in candidates:
        group = bisect_right(_row_group_starts(segment_store, segment), start) - 1
        events = _row_group(segment_store, segment, group)
        index = pc.search_sorted(events[OFFSET], pa.scalar(start)).as_py()
        events = events.slice(index, stop - start)
        consecutive = pa.arange(start, start + len(events))
        first_gap = pc.index(pc.not_equal(events[OFFSET], consecutive), True).as_py()
        events = _rows_before(events, first_gap)
        if not events:
            continue
        if IDENTITY in events.column_names:
            events = _rows_before(events, _first_repeat(events[IDENTITY]))
        return events.drop_columns(OFFSET)
    raise FileNotFoundError(f"no segment holds the event {start}")


def _first_repeat(values: Column) -> int:
    """Return the index of the first value that an earlier row has too, or -1. Nulls never repeat."""
    array = values.combine_chunks()
    # Codes are given out in order of first appearance, so until a repeat they count 0, 1, 2...
    codes = array.dictionary_encode().indices
    counted = pc.subtract(pc.cumulative_sum(pc.is_valid(array).cast(pa.int64())), 1)
    return int(pc.index(pc.not_equal(codes, counted), True).as_py())


def _rows_before(events: Table, index: int) -> Table:
    """Return the rows before `index`, or all of them if it is -1."""
    return events if index < 0 else events.slice(0, index)


def by_schema(batches: Iterable[tuple[int, bytes]]) -> list[Table]:
    """Decode stored batches, each given with its first offset, into one table for each schema.

    Each table gets the column `OFFSET`.
    """
    groups: dict[Any, list[tuple[int, Table]]] = {}
    for start, data in batches:
        events = tables.unpack(data)
        groups.setdefault(events.schema, []).append((start, events))
    found = []
    for parts in groups.values():
        events = pa.concat_tables(part for _, part in parts)
        offsets = pa.concat_arrays([pa.arange(start, start + len(part)) for start, part in parts])
        events = events.append_column(OFFSET, offsets)
        if len(events) < 1024 * len(parts):
            events = events.combine_chunks()  # Many small chunks are slow to encode.
        found.append(events)
    return found
