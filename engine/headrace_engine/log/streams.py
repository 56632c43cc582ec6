"""Streams: append-only sequences of events, stored as Arrow batches."""

import asyncio
from bisect import bisect_right
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakValueDictionary

import pyarrow as pa
from msgspec import Struct

from headrace_dscl.shapes import JSON, TEXT
from headrace_engine.incidents import Incidents
from headrace_engine.log import segment_files
from headrace_engine.log.metadata import LogMetadata
from headrace_engine.log.segments import Segments
from headrace_engine.rows import tables
from headrace_engine.rows.tables import Table
from headrace_engine.storage import (
    BatchRecord,
    SegmentStoreError,
    StoreError,
    batches_between,
    checksums,
)
from headrace_engine.storage.checksums import DamagedError
from headrace_engine.storage.journal import Journal
from headrace_engine.storage.manifest import Segment, StreamHead
from headrace_engine.tasks import Condition, Scope
from headrace_engine.workers import WorkerPool

BATCH_ROWS_MAX = 2**17
BATCH_BYTES_MAX = 8 * 2**20
_CACHE_BYTES, _CACHE_BATCHES = 24 * 2**20, 4096
_READERS_GRACE_S = 0.1
SEGMENT_DAMAGED = "headrace.segment-damaged"


class EncodedBatch(Struct, frozen=True):
    """Events that are ready to append. Sealing is work for a worker thread."""

    table: Table
    data: bytes

    @classmethod
    def of(cls, table: Table) -> "EncodedBatch":
        return cls(table, checksums.with_trailer(tables.pack(table)))


class Growth(Struct):
    """How much has been appended to a stream. The compactor decides by this when it is due."""

    batches: int = 0
    size_bytes: int = 0


class Log:
    """The streams, and a cache of their newest batches, which is where most readers are."""

    def __init__(
        self,
        journal: Journal,
        metadata: LogMetadata,
        workers: WorkerPool,
        incidents: Incidents,
        now: Callable[[], float],
    ) -> None:
        self.journal = journal
        self.metadata = metadata
        self.workers = workers
        self.now = now
        self._incidents = incidents
        self.segments = Segments(journal.store.segments, metadata.manifest, metadata.garbage)
        self.growth: dict[str, Growth] = {}
        """By stream that this process has changed: what was appended since its last compaction."""
        self._streams: WeakValueDictionary[str, Stream] = WeakValueDictionary()
        self._cached: deque[tuple[Stream, int]] = deque()
        self._cached_bytes = 0

    def __getitem__(self, name: str) -> "Stream":
        if (stream := self._streams.get(name)) is None:
            stream = self._streams[name] = Stream(name, self)
        return stream

    def append_records(self, name: str, records: Sequence[Mapping[str, Any]]) -> None:
        self[name].append(EncodedBatch.of(tables.table_of(records, round(self.now() * 1e6))))

    @contextmanager
    def reading(self, stream: str) -> Iterator[None]:
        """A failure to read its stored events becomes `SegmentStoreError`, and damage raises an alert."""
        try:
            yield
        except (OSError, pa.ArrowInvalid) as error:
            message = f"cannot read stored events of {stream!r}: {error}"
            if isinstance(error, DamagedError):
                key = {"stream": stream, "segment": error.part}
                self._incidents.report(SEGMENT_DAMAGED, key, f"Headrace {message}", {})
            raise SegmentStoreError(message) from None

    async def batches(
        self, stream: str, start: int, stop: int, bytes_max: int
    ) -> list[BatchRecord]:
        """As the store gives them, with their checksums checked."""
        found = await self.journal.store.batches(stream, start, stop, bytes_max)
        self._check(stream, found)
        return found

    async def check_before_scan(self, stream: str, segments: Sequence[Segment]) -> None:
        """For those who have the files read by something that knows no checksums."""
        if segments:
            with self.reading(stream):
                await asyncio.to_thread(self.segments.check_before_scan, segments)

    async def check_tail(self, stream: str) -> None:
        """Check the batches that are still in the store."""
        start = self.segments.end(stream)
        stop = self[stream].head.size
        async for batches in batches_between(self.journal.store, stream, start, stop):
            self._check(stream, batches)

    def _check(self, stream: str, batches: list[BatchRecord]) -> None:
        with self.reading(stream):
            for batch in batches:
                checksums.check_batch(batch)

    def cache(self, stream: "Stream", start: int, table: Table) -> None:
        stream.recent.append((start, table))
        self._cached.append((stream, size := table.get_total_buffer_size()))
        self._cached_bytes += size
        while self._cached_bytes > _CACHE_BYTES or len(self._cached) > _CACHE_BATCHES:
            oldest, size = self._cached.popleft()
            del oldest.recent[0]
            self._cached_bytes -= size


class Stream:
    def __init__(self, name: str, log: Log) -> None:
        self.name = name
        self._log = log
        self.head = self._log.metadata.heads.get(name, StreamHead) or StreamHead()
        self.lost = self._log.metadata.lost_events.get(name, list[tuple[int, int]]) or []
        """The ranges of offsets, in order, whose events were damaged and have been set aside."""
        self.recent: list[tuple[int, Table]] = []
        self._changed = Condition()
        self.conditions = {self._changed}
        """All these ring when it changes. One who waits for several streams adds a bell to each."""
        self._read_to: int | None = None
        self._was_read = Condition()

    def append(self, events: EncodedBatch) -> None:
        if count := events.table.num_rows:
            start = self.head.size
            batch = BatchRecord(self.name, 0, start, start + count, events.data)
            self._log.journal.changes.batches.append(batch)
            growth = self._log.growth.setdefault(self.name, Growth())
            growth.batches += 1
            growth.size_bytes += len(batch.data)
            self._log.cache(self, start, events.table)
            self.head.size += count
            self._announce()

    def end(self) -> None:
        self.head.ended = True
        self._announce()

    def forget(self, stop: int) -> None:
        if stop > self.head.first:
            self.head.first = stop
            self._announce()
            self._log.growth.setdefault(self.name, Growth())  # The compactor must look at it.

    def _announce(self) -> None:
        self._log.metadata.heads.set(self.name, self.head)
        self.nudge()

    async def pace(self) -> None:
        """Give the foremost reader a moment to take the batches before the newest.

        A writer that runs ahead only pushes them out of the cache, to be read back from disk.
        """

        def near() -> bool:
            return self._read_to is None or not self.recent or self._read_to >= self.recent[-1][0]

        with suppress(TimeoutError):
            async with asyncio.timeout(_READERS_GRACE_S):
                await self._was_read.wait_for(near, Scope())

    def nudge(self) -> None:
        for condition in self.conditions:
            condition.notify_all()

    def note_reader(self, offset: int) -> None:
        self._read_to = max(offset, self._read_to or 0)
        self._was_read.notify_all()

    async def has(self, offset: int, scope: Scope) -> bool:
        """Wait until the event at `offset` exists, or never will."""
        self.note_reader(offset)
        await self._changed.wait_for(lambda: offset < self.head.size or self.head.ended, scope)
        return offset < self.head.size

    def skip_lost(self, offset: int) -> int:
        """The first offset from there on that has not been set aside."""
        following = bisect_right(self.lost, offset, key=lambda span: span[0])
        return max(offset, self.lost[following - 1][1]) if following else offset

    def first_from(self, offset: int) -> int:
        """The first offset from there on that has neither expired nor been set aside."""
        return self.skip_lost(max(offset, self.head.first))

    async def scan(
        self, start: int, stop: int, rows_max: int = BATCH_ROWS_MAX
    ) -> AsyncIterator[tuple[int, Table]]:
        """Those events in batches, each with its offset."""
        while (start := self.skip_lost(start)) < stop:
            table = await self.read(start, min(stop - start, rows_max))
            yield start, table
            start += table.num_rows

    async def parts(self, start: int, stop: int) -> list[Table]:
        """All those events, in batches."""
        return [table async for _, table in self.scan(start, stop)]

    async def first_since(self, since_us: float) -> int:
        """About where the events begin that have arrived since then."""
        low, high = self.head.first, self.head.size
        while since_us and low < high:
            middle = (low + high) // 2
            probe = self.skip_lost(middle)
            if probe < high and (await self.read(probe, 1))[tables.ARRIVED][0].as_py() < since_us:
                low = probe + 1
            else:
                high = middle
        return self.skip_lost(low)

    async def read(self, start: int, rows_max: int = BATCH_ROWS_MAX) -> Table:
        """Events from `start`: at least one, and as many as make one batch. See `skip_lost` first.

        They may not be durable yet, but they are before anything that follows from them is.
        """
        stop = min(start + rows_max, self.head.size)
        if self.recent and start >= self.recent[0][0]:
            return _gather(
                self.recent[bisect_right(self.recent, start, key=lambda part: part[0]) - 1 :],
                start,
                stop,
            )
        await self._log.journal.durable()
        older = self._log.segments
        while start >= older.end(self.name):
            stored = await self._log.batches(self.name, start, stop, BATCH_BYTES_MAX // 4)
            if stored and stored[0].start <= start:  # Else they were compacted meanwhile.
                parts = ((batch.start, tables.unpack(batch.data)) for batch in stored)
                return await self._log.workers.run(_gather, parts, start, stop)
            if start >= older.end(self.name):
                raise StoreError(f"the store lacks event {start} of {self.name!r}")
        found = [
            segment for segment in older.of(self.name) if segment.start <= start < segment.stop
        ]
        with older.holding(found), self._log.reading(self.name):
            return await self._log.workers.run(
                segment_files.read, older.segment_store, found, start, stop
            )


def _gather(parts: Iterable[tuple[int, Table]], start: int, stop: int) -> Table:
    found: list[Table] = []
    size = 0
    for first, table in parts:
        # Revisions start a batch of their own, so that no batch has one identity twice.
        if found and (
            first >= stop
            or size >= BATCH_BYTES_MAX // 2
            or table.schema != found[0].schema
            or tables.flag(table, tables.REVISED) is not None
        ):
            break
        found.append(table.slice(max(start - first, 0), stop - max(start, first)))
        size += found[-1].nbytes
    return pa.concat_tables(found)


def dead_letters(letters: Sequence[Mapping[str, Any]], arrived: int) -> Table:
    """Events for the stream of dead letters. `record` is a row, or the text that could not be read."""
    names = dict.fromkeys(
        [
            "id",
            "stream",
            "run",
            "activity",
            "reason",
            "record",
            *(n for letter in letters for n in letter),
        ]
    )
    columns = {
        name: tables.column_of(
            [letter.get(name) for letter in letters], JSON if name == "record" else TEXT
        )
        for name in names
    }
    return pa.table(columns | {tables.ARRIVED: tables.repeat(arrived, len(letters))})
