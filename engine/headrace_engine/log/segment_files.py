"""The format of segment files, which hold the older part of the log.

A file holds events whose schemas are compatible (see `segment_layout.py`), plus a last column with
their offsets, so that the events can be read back exactly as they were appended. If a stream has
events that are not compatible, the offsets of its files interleave. A file is Parquet, unless its
schema has a type that Parquet cannot hold. In that case it is an Arrow IPC stream.

Other tools read these files, so a column that has tagged decimals is written without its tags.
Headrace reads a hidden copy that has them.

The functions that take a segment store block, so the engine calls them on a worker thread.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

import pyarrow as pa
import pyarrow.compute as pc

from headrace_broker.kit.decimal_tags import has_tags, untagged
from headrace_broker.memory.failures import is_lack_of_memory
from headrace_engine.log import batches, segment_layout
from headrace_engine.log.segment_layout import OFFSET as OFFSET
from headrace_engine.log.segment_layout import SCHEMA, SCHEMA_NUMBER, Layout, read_schema
from headrace_engine.rows import tables
from headrace_engine.rows.tables import HIDDEN, Column, Table
from headrace_engine.storage import checksums
from headrace_engine.storage.checksums import DamagedError
from headrace_engine.storage.manifest import Segment, new_file_name
from headrace_engine.storage.segment_store import SegmentStore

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
    return read_schema(segment.schema)


def layout_of(segment: Segment) -> Layout:
    """Return what decides which other segments this one can be merged with."""
    return Layout.of(segment.schema, segment.wide, segment.rows or segment.stop - segment.start)


def _parquet_name(name: str) -> str:
    """Return the name that a column has in a Parquet file, which other tools may read."""
    if name.startswith(HIDDEN):
        return _HIDDEN_PREFIX + name.removeprefix(HIDDEN).replace(" ", "_")
    if name.lstrip("_").startswith(_HIDDEN_PREFIX.lstrip("_")):
        return "_" + name  # A user's column must not collide with a hidden column.
    return name


def tagged_copy_of(name: str) -> str:
    """Return the name of the hidden copy that a file has of a column with tagged decimals."""
    return f"{HIDDEN}tagged {quote(name)}"


def _with_tags_hidden(events: Table) -> Table:
    for name in tables.visible(events):
        values = events[name]
        if has_tags(values):
            events = events.add_column(events.num_columns - 1, tagged_copy_of(name), values)
            events = tables.with_column(events, name, untagged(values))
    return events


def _with_tags_restored(events: Table) -> Table:
    names = set(events.column_names)
    for name in tables.visible(events):
        copy = tagged_copy_of(name)
        if copy in names:
            events = tables.with_column(events, name, events[copy]).drop_columns(copy)
    return events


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


def encode(stream: str, events: Table) -> Encoded:
    """Encode one of the tables that `grouped` gives as a segment."""
    events = _with_tags_hidden(events)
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
        rows=len(events),
        wide=tuple(segment_layout.wide_paths(events)),
        file_bytes=len(content),
    )
    return Encoded(segment, content)


def merge(segment_store: SegmentStore, stream: str, segments: Iterable[Segment]) -> Encoded:
    """Encode the events of compatible segments as one segment."""
    parts = []
    for segment in segments:
        events = load(segment_store, segment)
        if SCHEMA in events.column_names:
            parts += segment_layout.restored(events, segment_layout.own_schemas(events))
        else:
            parts.append(events)
    return encode(stream, segment_layout.widened(parts))


def _as_parquet(events: Table) -> bytes:
    import pyarrow.parquet as pq

    rows_that_fit = _GROUP_BYTES * len(events) // events.nbytes
    sample = events.slice(0, 4096).drop_columns(_parquet_name(OFFSET))
    repetitive = _repetitive_columns(sample)
    integers = [field.name for field in events.schema if pa.types.is_int64(field.type)]
    # The least and the greatest of some labels are costly to find, and rule out no row group.
    labels = {name for name in repetitive if pa.types.is_string(events[name].type)}
    ranged = [
        leaf for f in events.schema if f.name not in labels for leaf in _leaves(f.name, f.type)
    ]
    sink = pa.BufferOutputStream()
    pq.write_table(
        events,
        sink,
        row_group_size=max(min(GROUP_ROWS, rows_that_fit), 1),
        compression="zstd",
        use_dictionary=repetitive,
        write_statistics=ranged,
        column_encoding={n: "DELTA_BINARY_PACKED" for n in integers if n not in repetitive},
    )
    return bytes(sink.getvalue())


def _leaves(path: str, arrow: Any) -> list[str]:
    """Return the Parquet paths of a column, or of its members if it is a struct."""
    if not pa.types.is_struct(arrow):
        return [path]
    return [leaf for member in arrow for leaf in _leaves(f"{path}.{member.name}", member.type)]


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


def load(segment_store: SegmentStore, segment: Segment) -> Table:
    """Return all of a segment's events, with their offsets, in the file's own schema."""
    return decode(segment, checked_bytes(segment_store, segment))


def load_columns(
    segment_store: SegmentStore, segment: Segment, indices: Iterable[int]
) -> dict[int, Column]:
    """Return some columns of an Arrow file by their indices. The others are not decompressed."""
    included = sorted(indices)
    options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=included)
    events = pa.ipc.open_stream(checked_bytes(segment_store, segment), options=options).read_all()
    return dict(zip(included, events.columns, strict=True))


def decode(segment: Segment, content: bytes, group: int | None = None) -> Table:
    """Decode one row group of a file, or all of them if `group` is None."""
    import pyarrow.parquet as pq

    schema = schema_of(segment)
    try:
        if not segment.is_parquet:
            return _with_tags_restored(tables.unpack(content))
        file = pq.ParquetFile(pa.py_buffer(content))
        groups = range(file.num_row_groups) if group is None else [group]
        events = file.read_row_groups(groups, use_threads=False)
        return _with_tags_restored(events.rename_columns(schema.names).cast(schema))
    except (OSError, pa.ArrowInvalid) as error:
        if is_lack_of_memory(error):
            raise
        # The file was damaged under format 1, before its checksum was taken.
        raise DamagedError(segment.file, f"cannot be decoded ({str(error).strip()})") from None


def own_schemas(segment: Segment, content: bytes) -> dict[int, bytes]:
    """Return the schemas of a file's events by number. It is empty if they have the file's schema."""
    import pyarrow.parquet as pq

    names = [SCHEMA_NUMBER, SCHEMA]
    if SCHEMA not in schema_of(segment).names:
        return {}
    if not segment.is_parquet:
        return segment_layout.own_schemas(decode(segment, content))
    file = pq.ParquetFile(pa.py_buffer(content))
    marks = file.read([_parquet_name(name) for name in names], use_threads=False)
    return segment_layout.own_schemas(marks.rename_columns(names))


def row_group_starts(segment: Segment, content: bytes) -> list[int]:
    """Return the first offset of each row group. An Arrow file counts as one group."""
    import pyarrow.parquet as pq

    if not segment.is_parquet:
        return [segment.start]
    metadata = pq.read_metadata(pa.BufferReader(content))
    return [
        metadata.row_group(group).column(metadata.num_columns - 1).statistics.min
        for group in range(metadata.num_row_groups)
    ]


def grouped(stored: Iterable[tuple[int, bytes | memoryview]]) -> list[Table]:
    """Decode stored batches, each given with its first offset, into a table for each file to be.

    Each table gets the column `OFFSET`.
    """
    return first_grouped(stored, math.inf)[0]


def first_grouped(
    stored: Iterable[tuple[int, bytes | memoryview]], bytes_max: float
) -> tuple[list[Table], int]:
    """Like `grouped`, but stop once the events take `bytes_max`. Also return the count of batches."""
    decoded = []
    count = 0
    size_bytes = 0
    for start, data in stored:
        for events in batches.tables_of(data):
            decoded.append((start, events))
            start += len(events)
            size_bytes += events.get_total_buffer_size()
        count += 1
        if size_bytes >= bytes_max:
            break
    parts = segment_layout.by_schema(decoded, lambda part: part[1])
    # The narrowest come first, so that a rare wide event finds the others in a group already.
    of_one_schema = sorted(map(_with_offsets, parts.values()), key=lambda part: part.num_columns)
    groups = segment_layout.compatible_groups(of_one_schema, _layout_of_events)
    return [segment_layout.widened(group) for group in groups], count


def _with_offsets(parts: Sequence[tuple[int, Table]]) -> Table:
    """Concatenate tables of one schema, each given with its first offset."""
    events = pa.concat_tables(part for _, part in parts)
    offsets = pa.concat_arrays([pa.arange(start, start + len(part)) for start, part in parts])
    events = events.append_column(OFFSET, offsets)
    if len(events) < 1024 * len(parts):
        return events.combine_chunks()  # Many small chunks are slow to encode.
    return events


def _layout_of_events(events: Table) -> Layout:
    schema = events.schema.serialize().to_pybytes()
    return Layout.of(schema, segment_layout.wide_paths(events), len(events))
