"""Reads events from segment files by offset, each with the schema that it was appended with.

A *run* is a stretch of consecutive events of one schema. Runs may be as short as one event, so one
read gives many of them, and the stream keeps them in its cache. The functions here block.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from heapq import merge
from itertools import islice
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.log import segment_files, segment_layout
from headrace_engine.log.cache import Batch
from headrace_engine.log.segment_layout import OFFSET
from headrace_engine.rows import tables
from headrace_engine.rows.tables import IDENTITY, Column, Table
from headrace_engine.storage.manifest import Segment
from headrace_engine.storage.segment_store import SegmentStore

_RUNS_MAX = 2048


class _RowGroup(NamedTuple):
    """The decoded events of one row group."""

    parts: list[Table]
    """A table for each schema."""
    runs: Table
    """For each run, in order: its `start` and `stop` offsets, its `part`, and its `index` in that."""

    def runs_from(self, offset: int) -> Iterator[Batch]:
        """Yield the runs from `offset` on. The first is cut if it begins before that."""
        first = pc.search_sorted(self.runs["stop"], pa.scalar(offset), side="right").as_py()
        columns = self.runs.slice(first, _RUNS_MAX).to_pydict().values()
        for start, stop, part, index in zip(*columns, strict=True):
            skipped = max(offset - start, 0)
            events = self.parts[part].slice(index + skipped, stop - start - skipped)
            yield Batch(start + skipped, events, None)


def read(
    segment_store: SegmentStore, candidates: Sequence[Segment], start: int, stop: int
) -> list[Batch]:
    """Return some consecutive runs from `start`. The first ends at `stop` or earlier.

    `candidates` are the segments whose range includes `start`, of which only one has that event. No
    run has an identity twice.
    """
    runs = []
    for segment in candidates:
        group = bisect_right(_row_group_starts(segment_store, segment), start) - 1
        runs.append(_row_group(segment_store, segment, group).runs_from(start))
    found: list[Batch] = []
    for run in islice(merge(*runs, key=lambda run: run.start), _RUNS_MAX):
        if run.start != start:
            break
        events = run.table if found else run.table.slice(0, stop - start)
        if len(events) > 1 and IDENTITY in events.schema.names:
            events = events.slice(0, _first_repeat(events[IDENTITY]))
        found.append(Batch(start, events, None))
        start += len(events)
    if not found:
        raise FileNotFoundError(f"no segment holds the event {start}")
    return found


def _first_repeat(values: Column) -> int:
    """Return the index of the first value that an earlier row has too, or else the length.

    Nulls never repeat.
    """
    array = values.combine_chunks()
    # Codes are given out in order of first appearance, so until a repeat they count 0, 1, 2...
    codes = array.dictionary_encode().indices
    counted = pc.subtract(pc.cumulative_sum(pc.is_valid(array).cast(pa.int64())), 1)
    index: int = pc.index(pc.not_equal(codes, counted), True).as_py()
    return len(array) if index < 0 else index


_content = lru_cache(2)(segment_files.checked_bytes)


@lru_cache(256)
def _row_group_starts(segment_store: SegmentStore, segment: Segment) -> list[int]:
    return segment_files.row_group_starts(segment, _content(segment_store, segment))


@lru_cache(4)
def _row_group(segment_store: SegmentStore, segment: Segment, group: int) -> _RowGroup:
    content = _content(segment_store, segment)
    events = segment_files.decode(segment, content, group)
    schemas = segment_files.own_schemas(segment, content)
    parts = segment_layout.restored(events, schemas) if schemas else [events]
    runs = [_runs(part[OFFSET].combine_chunks(), number) for number, part in enumerate(parts)]
    return _RowGroup(
        [part.drop_columns(OFFSET) for part in parts], pa.concat_tables(runs).sort_by("start")
    )


def _runs(offsets: Column, part: int) -> Table:
    """Find the stretches of consecutive offsets, for `_RowGroup.runs`."""
    is_first = pc.not_equal(pc.pairwise_diff(offsets), 1).fill_null(True)
    firsts = pc.indices_nonzero(is_first).cast(pa.int64())
    lasts = pa.concat_arrays([pc.subtract(firsts[1:], 1), pa.array([len(offsets) - 1])])
    return pa.table(
        {
            "start": offsets.take(firsts),
            "stop": pc.add(offsets.take(lasts), 1),
            "part": tables.repeat(part, len(firsts)),
            "index": firsts,
        }
    )
