"""Streams: appending events to the log, and reading them by offset.

An append does not wait. It adds a batch to the journal's next transaction, advances the stream's
end offset, and wakes the readers. So a reader may see events that are not durable yet. That is safe,
because the journal commits in order: nothing that a reader derives from an event can become durable
before the event does.

A read finds its events in one of three places, from the newest to the oldest:

1. the caches in memory (`cache.py`, `shared_scan.py`), which all readers share;
2. the tail, which is the batches that have not been compacted (`batches.py`);
3. the segment files, to which `compaction.py` moves the tail.

A reader may say which fields it wants. The stream remembers what its readers have lately wanted, so
that its writer parses those fields once for all of them, and may leave the others unparsed.

Offsets are dense, with one exception: the events that `verification.py` has set aside leave gaps. So
a reader either uses `Stream.scan`, or calls `Stream.skip_lost` before `Stream.read`.
"""

import asyncio
from bisect import bisect_left, bisect_right
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, takewhile
from typing import Any
from weakref import WeakValueDictionary

import pyarrow as pa
from msgspec import Struct

from headrace_engine.incidents import SEGMENT_DAMAGED, Incidents
from headrace_engine.log import batches, segment_reading
from headrace_engine.log.batches import EncodedBatch, Wanted
from headrace_engine.log.cache import AppendCache, Batch, ReadCache, gather
from headrace_engine.log.metadata import LogMetadata
from headrace_engine.log.segments import Segments
from headrace_engine.log.shared_scan import SharedScan
from headrace_engine.log.unsynced import UnsyncedEvents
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
from headrace_engine.storage.manifest import Segment, Span, StreamHead
from headrace_engine.tasks import Condition, Scope
from headrace_engine.workers import WorkerPool

BATCH_ROWS_MAX = 2**18
BATCH_BYTES_MAX = 8 * 2**20
_READERS_GRACE_S = 0.5
_DEMAND_LASTS_S = 2.0


class Growth(Struct):
    """How much has been appended to a stream, by which the compactor decides when it is due."""

    batches: int = 0
    size_bytes: int = 0
    unpacked_bytes: int = 0


class Log:
    """All the streams of one engine, by name, and the caches of their batches."""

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
        self.appended = AppendCache()
        self.lately_read = ReadCache()
        self.unsynced = UnsyncedEvents(journal)

    def __getitem__(self, name: str) -> Stream:
        """Return the stream of this name. A stream that was never written to is empty."""
        stream = self._streams.get(name)
        if stream is None:
            stream = self._streams[name] = Stream(name, self)
        return stream

    def append_records(self, name: str, records: Sequence[Mapping[str, Any]]) -> None:
        """Append a few Python records to a stream, as events that arrive now."""
        arrived_us = round(self.now() * 1e6)
        self[name].append(EncodedBatch.of(tables.table_of(records, arrived_us)))

    @contextmanager
    def reading(self, stream: str) -> Iterator[None]:
        """Turn a failure to read stored events into `SegmentStoreError`, and alert on damage."""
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
        """Read batches of a stream's tail as `LogStore.batches` does, and verify their checksums."""
        found = await self.journal.store.batches(stream, start, stop, bytes_max)
        self._check(stream, found)
        return found

    async def check_before_scan(self, stream: str, segments: Sequence[Segment]) -> None:
        """Verify segments before they are read by something that ignores checksums, such as DuckDB."""
        if segments:
            with self.reading(stream):
                await asyncio.to_thread(self.segments.check_before_scan, segments)

    async def check_tail(self, stream: str) -> None:
        """Verify the checksums of all of a stream's batches that are in no segment yet."""
        start = self.segments.end(stream)
        stop = self[stream].head.end_offset
        async for found in batches_between(self.journal.store, stream, start, stop):
            self._check(stream, found)

    def _check(self, stream: str, found: list[BatchRecord]) -> None:
        with self.reading(stream):
            for batch in found:
                checksums.check_batch(batch)


class Stream:
    """One stream of the log. Get it with `log[name]`, so that all users share one object."""

    def __init__(self, name: str, log: Log) -> None:
        self.name = name
        self._log = log
        self.head = self._log.metadata.heads.get(name, StreamHead) or StreamHead()
        self.lost = self._log.metadata.lost_events.get(name, list[Span]) or []
        """The ranges of offsets, in order, whose events were damaged and have been set aside."""
        self._wanted_at: dict[Wanted, float] = {}
        """When a reader has last wanted each set of fields."""
        self._tail_lock = asyncio.Lock()
        self._changed = Condition()
        self.conditions = {self._changed}
        """Notified of each change. A reader of several streams adds its own condition to each."""
        self._leading_offset: int | None = None
        """The offset of the reader that is furthest ahead, or None if there has been no reader."""
        self._reader_advanced = Condition()
        self.shared_scan = SharedScan()
        self._measured_span = 0, 0
        self._measured_bytes = 0

    def append(self, events: EncodedBatch) -> None:
        """Append events. Readers see them at once, and they commit with the next transaction."""
        count = events.table.num_rows
        if not count:
            return
        start = self.head.end_offset
        batch = BatchRecord(self.name, 0, start, start + count, events.data)
        self._log.journal.changes.batches.append(batch)
        self._log.unsynced.add(self.name, start)
        growth = self._log.growth.setdefault(self.name, Growth())
        growth.batches += 1
        growth.size_bytes += len(batch.data)
        in_memory = Batch(start, events.table, events.parsed)
        growth.unpacked_bytes += self._log.appended.add(self.name, in_memory)
        self.shared_scan.add(in_memory)
        self.head.end_offset += count
        self._head_changed()

    async def durable(self, stop: int) -> None:
        """Return once the events before this offset are on disk."""
        await self._log.unsynced.wait(self.name, stop)

    def end(self) -> None:
        """Mark the stream as ended: no more events will be appended."""
        self.head.ended = True
        self._head_changed()

    def expire_before(self, stop: int) -> None:
        """Raise the log start offset to `stop`. The compactor later deletes the expired segments."""
        if stop > self.head.start_offset:
            self.head.start_offset = stop
            self._head_changed()
            self._log.growth.setdefault(self.name, Growth())  # The compactor must look at it.

    def _head_changed(self) -> None:
        """Store the changed head, and wake the readers."""
        self._log.metadata.heads.set(self.name, self.head)
        self.wake_readers()

    async def wait_for_readers(self) -> None:
        """Backpressure for a writer: wait briefly until the leading reader reaches the newest batch.

        A writer that runs further ahead only pushes batches out of the cache, to be read back from disk.
        """

        def reader_is_near() -> bool:
            newest = self._newest()
            if self._leading_offset is None or not newest:
                return True
            return self._leading_offset >= newest[-1].start

        grace_s = _READERS_GRACE_S * self.shared_scan.slowdown
        with suppress(TimeoutError):
            async with asyncio.timeout(grace_s):
                await self._reader_advanced.wait_for(reader_is_near, Scope())

    def fills_batch(self, start: int) -> bool:
        """Return whether the events from `start` on are as many as a pipeline takes in one batch."""
        newest = self._newest()
        if not newest or start < newest[0].start or self.shared_scan.boundary_after(start):
            return True
        scale = self.shared_scan.scale_at(start)
        if self.head.end_offset - start >= BATCH_ROWS_MAX * scale:
            return True
        span = start, self.head.end_offset
        if span != self._measured_span:  # Many readers ask about the same events.
            unread = takewhile(lambda batch: batch.start >= start, reversed(newest))
            self._measured_bytes = sum(batch.table.nbytes for batch in unread)
            self._measured_span = span
        return self._measured_bytes >= BATCH_BYTES_MAX * scale

    def _newest(self) -> Sequence[Batch]:
        """Return the newest batches, as far back as they are in memory."""
        return max(self._log.appended.of(self.name), self.shared_scan.batches, key=len)

    def wake_readers(self) -> None:
        """Wake every reader that is waiting for this stream, to check its condition again."""
        for condition in self.conditions:
            condition.notify_all()

    def note_reader(self, offset: int) -> None:
        """Record that a reader has reached `offset`, which may let a waiting writer go on."""
        self._leading_offset = max(offset, self._leading_offset or 0)
        self._reader_advanced.notify_all()

    def note_wanted(self, wanted: Wanted) -> None:
        """Record that a reader wants these fields."""
        self._wanted_at[wanted] = self._log.now()

    @property
    def wanted(self) -> Wanted:
        """The fields that the stream's readers have lately wanted, or None if it has had none."""
        since = self._log.now() - _DEMAND_LASTS_S * self.shared_scan.slowdown
        self._wanted_at = {names: at for names, at in self._wanted_at.items() if at >= since}
        if None in self._wanted_at:
            return None
        return frozenset[str]().union(*filter(None, self._wanted_at)) or None

    async def wait_for_event(self, offset: int, scope: Scope) -> bool:
        """Wait until the event at `offset` exists or the stream ends. Return whether it exists."""
        self.note_reader(offset)
        await self._changed.wait_for(
            lambda: offset < self.head.end_offset or self.head.ended, scope
        )
        return offset < self.head.end_offset

    def skip_lost(self, offset: int) -> int:
        """Return the first offset at or after `offset` that has not been set aside."""
        following = bisect_right(self.lost, offset, key=lambda span: span.start)
        if following == 0:
            return offset
        return max(offset, self.lost[following - 1].stop)

    def first_from(self, offset: int) -> int:
        """Return the first offset at or after `offset` that has neither expired nor been set aside."""
        return self.skip_lost(max(offset, self.head.start_offset))

    async def scan(
        self, start: int, stop: int, rows_max: int = BATCH_ROWS_MAX
    ) -> AsyncIterator[tuple[int, Table]]:
        """Yield the events from `start` up to `stop` in batches, each with its first offset.

        Events that have been set aside are skipped.
        """
        while (start := self.skip_lost(start)) < stop:
            table = await self.read(start, min(stop - start, rows_max))
            yield start, table
            start += table.num_rows

    async def read_all(self, start: int, stop: int) -> list[Table]:
        """Return all the batches that `scan` yields, as a list."""
        return [table async for _, table in self.scan(start, stop)]

    async def offset_for_time(self, since_us: float) -> int:
        """Return the offset of the first event that arrived at or after a time, by binary search.

        The result is approximate, because arrival times are only roughly in order.
        """
        low = self.head.start_offset
        high = self.head.end_offset
        while since_us and low < high:
            middle = (low + high) // 2
            probe = self.skip_lost(middle)
            if probe < high and await self._arrival_us(probe) < since_us:
                low = probe + 1
            else:
                high = middle
        return self.skip_lost(low)

    async def _arrival_us(self, offset: int) -> int:
        event = await self.read(offset, 1, frozenset())
        return int(event[tables.ARRIVED][0].as_py())

    async def read(
        self, start: int, rows_max: int = BATCH_ROWS_MAX, wanted: Wanted = None
    ) -> Table:
        """Return events of one schema from `start`: at least one, and at most `rows_max`.

        The event at `start` must exist, and must not have been set aside (see `skip_lost`). The
        events may lack a field that is not `wanted`, and a wanted one that is null in all of them.
        """
        stop = min(start + rows_max, self.head.end_offset)
        self.note_wanted(wanted)
        events = self._read_cached(start, stop, wanted)
        if events is None and start >= self._log.segments.end(self.name):
            await self.durable(stop)
            async with self._tail_lock:  # Those who wait here often want the same batch.
                events = await self._read_tail(start, stop, wanted)
        if events is None:
            return await self._read_segments(start, stop)
        return events

    async def pick(self, offsets: Sequence[int]) -> list[Table]:
        """Return the whole events at some rising offsets, without having all fields parsed for all."""
        found: list[Table] = []
        while offsets:
            start = offsets[0]
            events = self._read_cached(start, offsets[-1] + 1, None)
            record = await self._stored_batch(start) if events is None else None
            if record:
                count = bisect_left(offsets, record.stop)
                indices = [offset - record.start for offset in offsets[:count]]
                found += await self._log.workers.run(batches.pick, record.data, indices)
            else:
                if events is None:
                    events = await self._read_segments(start, offsets[-1] + 1)
                count = bisect_left(offsets, start + events.num_rows)
                found.append(events.take([offset - start for offset in offsets[:count]]))
            offsets = offsets[count:]
        return found

    async def _stored_batch(self, offset: int) -> BatchRecord | None:
        """Return the batch of the tail that has an event, or None if the event is in a segment."""
        await self.durable(offset + 1)
        stored = await self._log.batches(self.name, offset, offset + 1, 1)
        return stored[0] if stored and stored[0].start <= offset else None

    def offset_after(self, start: int, count: int) -> int:
        """Return the offset of the event that comes `count` events after the offset `start`."""
        offset = start + count
        for span in self.lost:
            if start < span.stop and span.start <= offset:
                offset += span.stop - max(span.start, start)
        return offset

    def _read_cached(self, start: int, stop: int, wanted: Wanted) -> Table | None:
        runs = chain([self._newest()], self._log.lately_read.of(self.name))
        return gather(runs, start, stop, wanted, BATCH_BYTES_MAX)

    async def _read_tail(self, start: int, stop: int, wanted: Wanted) -> Table | None:
        """Read from the batches in the store, or return None if `start` is in a segment."""
        cached = self._read_cached(start, stop, wanted)
        segments = self._log.segments
        if cached is not None or start < segments.end(self.name):
            return cached
        stored = await self._log.batches(self.name, start, stop, BATCH_BYTES_MAX // 4)
        if stored and stored[0].start <= start:
            self.note_wanted(wanted)
            decoded = await self._log.workers.run(_decoded, stored, self.wanted)
            self._log.lately_read.add(self.name, decoded)
            return self._read_cached(start, stop, wanted)
        if start < segments.end(self.name):
            return None  # The batch was compacted during the read.
        raise StoreError(f"the store lacks event {start} of {self.name!r}")

    async def _read_segments(self, start: int, stop: int) -> Table:
        segments = self._log.segments
        candidates = [
            segment for segment in segments.of(self.name) if segment.start <= start < segment.stop
        ]
        with segments.holding(candidates), self._log.reading(self.name):
            found = await self._log.workers.run(
                segment_reading.read, segments.segment_store, candidates, start, stop
            )
        if len(found) > 1:
            self._log.lately_read.add(self.name, found)
        return found[0].table


def _decoded(stored: Iterable[BatchRecord], wanted: Wanted) -> list[Batch]:
    found = []
    for record in stored:
        parts, parsed = batches.decode(record.data, wanted)
        start = record.start
        for table in parts:
            found.append(Batch(start, table, parsed))
            start += table.num_rows
    return found
