"""The older part of the log, in Parquet files.

A file holds events of one schema with their offsets, so that they come back exactly as they were;
the files of a stream whose events vary interleave. The catalogue in the store says which files
count, and any other is left over from a merge or a crash. A file's name has its writer's epoch, so
that a node which has been taken over neither writes to nor deletes a file of its successor.
"""

import asyncio
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any
from urllib.parse import quote

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from headrace_dscl.network import digest
from headrace_engine.place import Place
from headrace_engine.rows import tables
from headrace_engine.rows.tables import HIDDEN, IDENTITY, Table
from headrace_engine.store.shelf import Shelf

OFFSET = HIDDEN + "offset"
GROUP_ROWS, _GROUP_BYTES = 2**17, 2**24
_OURS, _FORGOTTEN = "_headrace_", "forgotten schemas"
_NAME = re.compile(r"[^/]+/\d{15}-\d{15}-(\d+)\.(parquet|arrow|partial)")


class Segment(Struct, frozen=True):
    file: str
    """On the shelf."""
    start: int
    stop: int
    size: int
    """In memory."""
    schema: bytes
    """That of its events, and then `OFFSET`."""

    @property
    def is_parquet(self) -> bool:
        return self.file.endswith(".parquet")


class Segments:
    def __init__(self, shelf: Shelf, epoch: int, catalogue: Place) -> None:
        self.shelf, self.epoch, self._catalogue = shelf, epoch, catalogue
        self._held: Counter[str] = Counter()

    def of(self, stream: str) -> list[Segment]:
        place = self._catalogue.child(stream)
        found = (place.get(file, Segment) for file in place.values)
        return sorted(filter(None, found), key=lambda segment: segment.start)

    def end(self, stream: str) -> int:
        """The events before this offset are in segments, and the rest in the store."""
        return self._catalogue.get(stream, int) or 0

    def replace(self, stream: str, old: Iterable[Segment], new: Iterable[Segment]) -> None:
        for segment in old:
            self._catalogue.child(stream).drop(segment.file)
        for segment in new:
            self._catalogue.child(stream).set(segment.file, segment)
            self._catalogue.set(stream, max(self.end(stream), segment.stop))

    def expire(self, stream: str, first: int) -> bool:
        """Drop those with no event from `first` on, and say whether there were any."""
        self.replace(stream, old := [s for s in self.of(stream) if s.stop <= first], ())
        for segment in old:
            self._catalogue.child(stream).child(_FORGOTTEN).set(
                digest(segment.schema), segment.schema
            )
        return bool(old)

    def forgotten(self, stream: str) -> list[Table]:
        """Empty tables with the columns that expired events had, which queries may still name."""
        place = self._catalogue.child(stream).child(_FORGOTTEN)
        schemas = (pa.ipc.read_schema(pa.py_buffer(place.get(key, bytes))) for key in place.values)
        return [pa.Table.from_batches([], schema).drop_columns(OFFSET) for schema in schemas]

    def everything(self) -> list[Segment]:
        return [segment for stream in self._catalogue.values for segment in self.of(stream)]

    @contextmanager
    def holding(self, segments: Iterable[Segment]) -> Iterator[None]:
        """Their files stay meanwhile, even if they are replaced."""
        files = Counter(segment.file for segment in segments)
        self._held += files
        try:
            yield
        finally:
            self._held -= files

    async def sweep(self) -> bool:
        """Delete the files that do not count, and say whether any may be left.

        The catalogue must be durable, and no file be under way.
        """

        def delete_all_but(kept: set[str]) -> None:
            for file in {*self.shelf.files()} - kept:
                if (name := _NAME.fullmatch(file)) and int(name[1]) <= self.epoch:
                    self.shelf.delete(file)

        wanted, held = {segment.file for segment in self.everything()}, {*self._held}
        with suppress(OSError):
            await asyncio.to_thread(delete_all_but, wanted | held)
            return bool(held - wanted)
        return True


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


def write(shelf: Shelf, epoch: int, stream: str, parts: Iterable[Table]) -> Segment:
    """Write events of one schema that end with `OFFSET`, so that they survive a power cut."""
    import pyarrow.parquet as pq

    events = pa.concat_tables(parts)
    start, last = events[OFFSET][0].as_py(), events[OFFSET][-1].as_py()
    outward = events.rename_columns([_outward(name) for name in events.column_names])
    is_parquet = _fits_parquet(outward)
    # Some file systems have short names, and no letter case.
    is_plain = stream.isascii() and stream.replace("-", "_").isidentifier() and stream.islower()
    name = stream if is_plain else f"{quote(stream, '')[:80]}~{digest(stream.encode())[:12]}"
    file = f"{name}/{start:015}-{last:015}-{epoch}.{'parquet' if is_parquet else 'arrow'}"
    with shelf.create(file) as out:
        if is_parquet:
            pq.write_table(
                outward,
                out,
                row_group_size=max(min(GROUP_ROWS, _GROUP_BYTES * len(events) // events.nbytes), 1),
                compression="zstd",
                use_dictionary=_repetitive(outward.slice(0, 4096).drop_columns(_outward(OFFSET))),
                column_encoding={_outward(OFFSET): "DELTA_BINARY_PACKED"},
            )
        else:
            out.write(tables.pack(events))
    schema = events.schema.serialize().to_pybytes()
    return Segment(file, start, last + 1, events.nbytes, schema)


def _repetitive(sample: Table) -> list[str]:
    """A dictionary of values that do not repeat is costly, and then thrown away."""
    return [
        name
        for name, values in tables.columns_of(sample).items()
        if (pa.types.is_string(values.type) or pa.types.is_primitive(values.type))
        and values.type != pa.null()
        and len(pc.unique(values)) < 0.9 * len(values)
    ]


def load(shelf: Shelf, segment: Segment, group: int | None = None) -> Table:
    """All its events, or those of one row group."""
    import pyarrow.parquet as pq

    with shelf.open(segment.file) as source:
        if not segment.is_parquet:
            return tables.unpack(source.read())
        file = pq.ParquetFile(source, pre_buffer=shelf.is_remote)
        groups = range(file.num_row_groups) if group is None else [group]
        events = file.read_row_groups(groups, use_threads=False)
    return events.rename_columns((schema := schema_of(segment)).names).cast(schema)


_group = lru_cache(4)(load)


@lru_cache(256)
def _starts(shelf: Shelf, segment: Segment) -> list[int]:
    """The first offset of each row group."""
    import pyarrow.parquet as pq

    if not segment.is_parquet:
        return [segment.start]
    with shelf.open(segment.file) as source:
        about = pq.read_metadata(source)
    return [
        about.row_group(group).column(about.num_columns - 1).statistics.min
        for group in range(about.num_row_groups)
    ]


def read(shelf: Shelf, candidates: Sequence[Segment], start: int, stop: int) -> Table:
    """Events from `start`, as many as make one batch: of one schema, and no identity twice."""
    for segment in candidates:
        group = sum(first <= start for first in _starts(shelf, segment)) - 1
        events = _group(shelf, segment, group)
        place = pc.search_sorted(events[OFFSET], pa.scalar(start)).as_py()
        events = events.slice(place, stop - start)
        wanted = pa.arange(start, start + len(events))
        if not (events := _until(events, pc.not_equal(events[OFFSET], wanted))):
            continue
        if IDENTITY in events.column_names:
            from headrace_engine.keyed import columns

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
