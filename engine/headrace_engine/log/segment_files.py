"""Writing and reading segments: the Parquet files that hold the older part of the log.

A file holds events of one schema with their offsets, so that they come back exactly as they were.
The files of a stream whose events vary interleave.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import tables
from headrace_engine.rows.tables import HIDDEN, IDENTITY, Table
from headrace_engine.storage import checksums
from headrace_engine.storage.checksums import DamagedError
from headrace_engine.storage.manifest import Segment, new_file_name
from headrace_engine.storage.segment_store import SegmentStore

OFFSET = HIDDEN + "offset"
GROUP_ROWS = 2**17
_GROUP_BYTES = 2**24
_OURS = "_headrace_"


class Encoded(NamedTuple):
    """A segment whose file is yet to be written."""

    segment: Segment
    content: bytes


def schema_of(segment: Segment) -> Any:
    return pa.ipc.read_schema(pa.py_buffer(segment.schema))


def _outward(name: str) -> str:
    if name.startswith(HIDDEN):
        return _OURS + name[1:].replace(" ", "_")
    return "_" * name.lstrip("_").startswith(_OURS[1:]) + name


def _fits_parquet(events: Table) -> bool:
    """It has no intervals, for one."""
    import pyarrow.parquet as pq

    try:
        pq.write_table(sample := events.slice(0, 1), sink := pa.BufferOutputStream())
        pq.ParquetFile(sink.getvalue()).read(use_threads=False).cast(sample.schema)
    except (pa.ArrowException, OSError):
        return False
    return True


def encode(stream: str, parts: Iterable[Table]) -> Encoded:
    """The segment of events of one schema that end with `OFFSET`."""
    events = pa.concat_tables(parts)
    outward = events.rename_columns([_outward(name) for name in events.column_names])
    if _fits_parquet(outward):
        content = _as_parquet(outward)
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

    sink = pa.BufferOutputStream()
    pq.write_table(
        events,
        sink,
        row_group_size=max(min(GROUP_ROWS, _GROUP_BYTES * len(events) // events.nbytes), 1),
        compression="zstd",
        use_dictionary=_repetitive(events.slice(0, 4096).drop_columns(_outward(OFFSET))),
        column_encoding={_outward(OFFSET): "DELTA_BINARY_PACKED"},
    )
    return bytes(sink.getvalue())


def _repetitive(sample: Table) -> list[str]:
    """A dictionary of values that do not repeat is costly, and then thrown away."""
    return [
        name
        for name, values in tables.columns_of(sample).items()
        if (pa.types.is_string(values.type) or pa.types.is_primitive(values.type))
        and values.type != pa.null()
        and len(pc.unique(values)) < 0.9 * len(values)
    ]


def checked_bytes(segment_store: SegmentStore, segment: Segment) -> bytes:
    """The whole file. Raises `DamagedError` if that is not what was written."""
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
    """All its events."""
    return _decode(segment, checked_bytes(segment_store, segment))


def _decode(segment: Segment, content: bytes, group: int | None = None) -> Table:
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
        # It was damaged under format 1, before its checksum was taken.
        raise DamagedError(segment.file, f"cannot be decoded ({str(error).strip()})") from None


@lru_cache(4)
def _group(segment_store: SegmentStore, segment: Segment, group: int) -> Table:
    return _decode(segment, _cached_bytes(segment_store, segment), group)


@lru_cache(256)
def _starts(segment_store: SegmentStore, segment: Segment) -> list[int]:
    """The first offset of each row group."""
    import pyarrow.parquet as pq

    if not segment.is_parquet:
        return [segment.start]
    about = pq.read_metadata(pa.BufferReader(_cached_bytes(segment_store, segment)))
    return [
        about.row_group(group).column(about.num_columns - 1).statistics.min
        for group in range(about.num_row_groups)
    ]


def read(
    segment_store: SegmentStore, candidates: Sequence[Segment], start: int, stop: int
) -> Table:
    """Events from `start`, as many as make one batch: of one schema, and no identity twice."""
    for segment in candidates:
        group = sum(first <= start for first in _starts(segment_store, segment)) - 1
        events = _group(segment_store, segment, group)
        place = pc.search_sorted(events[OFFSET], pa.scalar(start)).as_py()
        events = events.slice(place, stop - start)
        wanted = pa.arange(start, start + len(events))
        if not (events := _until(events, pc.not_equal(events[OFFSET], wanted))):
            continue
        if IDENTITY in events.column_names:
            from headrace_engine.streaming.state_backend import columns

            names = columns.whole(events[IDENTITY])
            events = _until(events, pc.is_valid(columns.earlier(names, names)))
        return events.drop_columns(OFFSET)
    raise FileNotFoundError(f"no segment holds the event {start}")


def _until(events: Table, marks: Any) -> Table:
    first = pc.index(marks, True).as_py()
    return events if first < 0 else events.slice(0, first)


def by_schema(batches: Iterable[tuple[int, bytes]]) -> list[Table]:
    """Stored batches, each with its first offset, as one table for each schema."""
    groups: dict[Any, list[tuple[int, Table]]] = {}
    for start, data in batches:
        events = tables.unpack(data)
        groups.setdefault(events.schema, []).append((start, events))
    found = []
    for parts in groups.values():
        events = pa.concat_tables(part for _, part in parts)
        offsets = pa.concat_arrays([pa.arange(start, start + len(part)) for start, part in parts])
        events = events.append_column(OFFSET, offsets)
        found.append(events.combine_chunks() if len(events) < 1024 * len(parts) else events)
    return found
