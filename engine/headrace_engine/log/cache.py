"""Batches in memory, so that all the readers of a stream share one decoding of each.

`AppendCache` has the newest batches, which is where most readers are. `ReadCache` has the batches
that readers who are behind have just read from the store.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from headrace_broker.memory import usage
from headrace_engine.log.batches import Wanted, covers
from headrace_engine.rows import tables
from headrace_engine.rows.tables import Table

_APPENDED_BYTES = 20 * 2**20
_APPENDED_BATCHES = 4096
_READ_BYTES = 24 * 2**20
_READS = 64


class Batch(NamedTuple):
    """Consecutive events in memory, with the offset of the first."""

    start: int
    table: Table
    parsed: Wanted
    """The fields that were parsed for the table."""


class _Appended(NamedTuple):
    """Accounts for one appended batch."""

    stream: str
    size_bytes: int


class AppendCache:
    """The newest batches of all streams. The oldest of any stream make room for a new one."""

    def __init__(self) -> None:
        self._by_stream: dict[str, list[Batch]] = {}
        self._order: deque[_Appended] = deque()
        self._size_bytes = 0

    def of(self, stream: str) -> Sequence[Batch]:
        """Return a stream's newest batches, in order."""
        return self._by_stream.get(stream, ())

    def add(self, stream: str, batch: Batch) -> int:
        """Keep a batch, and return its size in memory."""
        size_bytes: int = batch.table.get_total_buffer_size()
        self._by_stream.setdefault(stream, []).append(batch)
        self._order.append(_Appended(stream, size_bytes))
        self._size_bytes += size_bytes
        while self._size_bytes > _APPENDED_BYTES or len(self._order) > _APPENDED_BATCHES:
            oldest = self._order.popleft()
            self._size_bytes -= oldest.size_bytes
            batches = self._by_stream[oldest.stream]
            del batches[0]
            if not batches:
                del self._by_stream[oldest.stream]
        return size_bytes


class _Read(NamedTuple):
    """The consecutive batches that one read of the store has given."""

    stream: str
    batches: Sequence[Batch]
    size_bytes: int


class ReadCache:
    """The latest reads of the store, newest first. It always has room for one."""

    def __init__(self) -> None:
        self._reads: deque[_Read] = deque(maxlen=_READS)
        usage.reclaimables.add(self)

    def reclaim(self) -> None:
        self._reads.clear()

    def of(self, stream: str) -> Iterator[Sequence[Batch]]:
        """Yield the batches of each read of a stream."""
        return (read.batches for read in self._reads if read.stream == stream)

    def add(self, stream: str, batches: Sequence[Batch]) -> None:
        size_bytes = sum(batch.table.nbytes for batch in batches)
        while self._reads and size_bytes + sum(r.size_bytes for r in self._reads) > _READ_BYTES:
            self._reads.pop()
        self._reads.appendleft(_Read(stream, batches, size_bytes))


def gather(
    runs: Iterable[Sequence[Batch]], start: int, stop: int, wanted: Wanted, bytes_max: int
) -> Table | None:
    """Return events of one schema from `start`, if any of these runs of batches has them.

    They end at `stop`, or with the batch that takes them to `bytes_max`, or earlier.
    """
    for batches in runs:
        first = bisect_right(batches, start, key=lambda batch: batch.start) - 1
        if first < 0 or not covers(batches[first].parsed, wanted):
            continue
        if start < batches[first].start + batches[first].table.num_rows:
            following = (batches[index] for index in range(first, len(batches)))
            return _joined(following, start, stop, wanted, bytes_max)
    return None


def _joined(
    batches: Iterable[Batch], start: int, stop: int, wanted: Wanted, bytes_max: int
) -> Table:
    parts: list[Table] = []
    size_bytes = 0
    for first, table, parsed in batches:
        if parts and first >= stop:
            break
        if parts:
            size_bytes += parts[-1].nbytes  # This is slow, so it is left out for the last part.
        # Revisions start a batch of their own, so that no batch has one identity twice.
        if parts and (
            size_bytes >= bytes_max
            or not covers(parsed, wanted)
            or table.schema != parts[0].schema
            or tables.flag(table, tables.REVISED) is not None
        ):
            break
        if start <= first and first + table.num_rows <= stop:
            parts.append(table)
        else:
            parts.append(table.slice(max(start - first, 0), stop - max(start, first)))
    return parts[0] if len(parts) == 1 else pa.concat_tables(parts)
