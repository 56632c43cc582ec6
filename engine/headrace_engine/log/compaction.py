"""Compaction: moves each stream's tail from the store into segments, and merges small segments.

Every half second, the compactor looks for streams whose tail has grown long. It moves a tail in
steps, and a crash between any two parts of a step loses nothing and leaks no file:

1. Encode some batches as files, as few as their schemas allow.
2. Commit the names of those files as garbage.
3. Write and sync the files.
4. In one transaction, list the files in the manifest, unmark them as garbage, and delete the batches.

Merging follows the same steps, and marks the files that it replaces as garbage. It is size-tiered, as
in an LSM tree, so an event is rewritten only a few times. Expired segments become garbage too, and
garbage is deleted once no reader is using it. One lock keeps all of this work in sequence.

While the disk is low, no file is written, but expiry goes on: a batch whose events have all expired
is deleted straight from the tail.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import batched
from typing import Any, NoReturn, TypedDict

import pyarrow as pa

from headrace_broker.computing import as_marked_task
from headrace_engine.crashes.guard import CrashGuard, IsolatedError
from headrace_engine.crashes.work import NamedWork
from headrace_engine.listeners import Listeners
from headrace_engine.log import segment_files, segment_layout
from headrace_engine.log.segment_files import Encoded
from headrace_engine.log.streams import Growth, Log
from headrace_engine.storage import BatchRecord, SegmentStoreError
from headrace_engine.storage.checksums import DamagedError
from headrace_engine.storage.manifest import Segment

# A stream's tail is compacted once it reaches any of these sizes.
TAIL_ROWS = 2**15
TAIL_BATCHES = 128
TAIL_BYTES = 2**22
TAIL_UNPACKED_BYTES = 2**24

_STEP_BYTES = 2**24
UNPACKED_BYTES_MAX = 2**26
"""The most that is decoded at once. A stored batch may be a hundredth of the size of its events."""
_FULL_BYTES = 2**22
"""A segment that is this large in memory is not merged, so a busy stream is encoded only once."""
FAN_IN = 8
"""How many segments one merge combines."""
_CANDIDATES_MAX = 256
"""How many of a stream's small segments, the newest, are considered for a merge."""
_EXPIRED_PER_COMMIT = 256
"""How many expired segments leave the manifest in one transaction."""
_TICK_S = 0.5
_RETRY_S = 30.0


class CompactionFailure(TypedDict):
    """Why a stream could not be compacted."""

    stream: str
    reason: str


class Compactor:
    """Compacts the streams of one log in the background.

    A failure loses nothing, so it is only reported to `failures`, and that stream is retried later.
    """

    def __init__(self, log: Log, disk_is_low: Callable[[], bool], crash_guard: CrashGuard) -> None:
        self._crash_guard = crash_guard
        self._log = log
        self._segments = log.segments
        self._disk_is_low = disk_is_low
        self.failures: Listeners[CompactionFailure] = Listeners()
        self._lock = asyncio.Lock()
        self._retry_at: dict[str, float] = {}
        """By stream whose compaction has failed: the time before which it is not tried again."""
        self._pauses = 0
        self._unmergeable: set[str] = set()
        """The files that a merge has found damaged."""

    def _is_due(self, stream: str, stop: int) -> bool:
        """Return whether to compact the stream's tail, which ends at the offset `stop`."""
        tail_start = self._segments.end(stream)
        if self._log[stream].head.start_offset > tail_start:
            return True  # A batch that has partly expired must not stay in the tail for ever.
        tail_rows = stop - tail_start
        # A tail from before this process started may have as many batches as events.
        growth = self._log.growth.get(stream) or Growth(batches=tail_rows)
        return (
            tail_rows >= TAIL_ROWS
            or growth.batches >= TAIL_BATCHES
            or growth.size_bytes >= TAIL_BYTES
            or growth.unpacked_bytes >= TAIL_UNPACKED_BYTES
        )

    async def run_loop(self) -> NoReturn:
        """Compact, expire and delete garbage at each tick.

        The first tick visits every stored stream, and later ticks only the streams that this
        process has changed.
        """
        unvisited = set(self._log.metadata.heads.values)
        while True:
            await asyncio.sleep(_TICK_S)
            for stream in unvisited | self._log.growth.keys():
                await self.compact_if_due(stream)
                await self._expire_segments(stream)
            unvisited.clear()
            async with self._lock:
                await self._delete_garbage()

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Keep the manifest unchanged. Meanwhile, a request to compact returns without waiting."""
        self._pauses += 1
        try:
            async with self._lock:
                yield
        finally:
            self._pauses -= 1

    async def compact_if_due(self, stream: str, *, due_before: int = 0) -> None:
        """Move the stream's present tail into segments, if the tail is long enough.

        A tail of any length is due if it has an event before the offset `due_before`. Expired
        batches are deleted first, and while the disk is low, that is all. This does nothing while
        the compactor is paused, or soon after a failure.
        """
        if self._pauses or self._log.now() < self._retry_at.get(stream, 0):
            return
        stop = self._log[stream].head.end_offset
        if self._segments.end(stream) >= due_before and not self._is_due(stream, stop):
            return
        has_expired = self._log[stream].head.start_offset > self._segments.end(stream)
        if self._disk_is_low() and not has_expired:
            return  # A query that has asked must not wait for a commit, which may have no room.
        await self._log.journal.durable()
        subject = {"task": "compaction", "stream": stream}
        position = partial(self._segments.end, stream)
        work = NamedWork(subject, f"the compaction of the stream {stream}", position)
        try:
            await self._crash_guard.watch(work, partial(self._compact, stream, stop))
        except IsolatedError:
            self._log.growth.setdefault(stream, Growth(batches=TAIL_BATCHES))  # It stays due.
        except (OSError, pa.ArrowException, SegmentStoreError) as error:
            self._retry_at[stream] = self._log.now() + _RETRY_S
            self.failures.notify({"stream": stream, "reason": str(error)})

    async def _compact(self, stream: str, stop: int) -> None:
        while not self._pauses and await self._delete_expired_batches(stream):
            await self._log.journal.durable()
        while self._segments.end(stream) < stop:
            if self._pauses or self._disk_is_low():
                return
            # A cancelled caller must not release the lock while a file is being written.
            await asyncio.shield(as_marked_task(self._step(stream, stop)))
        self._log.growth[stream] = Growth()

    async def _delete_expired_batches(self, stream: str) -> bool:
        """Delete a bounded part of the tail that has wholly expired. Return whether there was any."""
        stop = self._log[stream].head.start_offset
        if stop <= self._segments.end(stream):
            return False
        async with self._lock:
            start = self._segments.end(stream)
            if not await self._log.journal.store.batch_bytes(stream, start, stop):
                return False
            batches = await self._log.batches(stream, start, stop, _STEP_BYTES)
            expired = [batch for batch in batches if batch.stop <= stop]
            for schema in await asyncio.to_thread(_schemas, expired):
                self._segments.keep_schema(stream, schema)
                await asyncio.sleep(0)
            self._trim(stream, expired[-1].stop)
            return True

    async def _expire_segments(self, stream: str) -> None:
        start_offset = self._log[stream].head.start_offset
        if not start_offset:
            return
        async with self._lock:
            expired = self._segments.expired(stream, start_offset)
            for segments in batched(expired, _EXPIRED_PER_COMMIT, strict=False):
                for segment in segments:
                    self._segments.expire(stream, segment)
                    await asyncio.sleep(0)
                await self._log.journal.durable()

    async def _step(self, stream: str, stop: int) -> None:
        """Move a bounded part of the tail into segments, then merge and delete garbage."""
        async with self._lock:
            start = self._segments.end(stream)
            if start >= stop:
                return
            batches = await self._log.batches(stream, start, stop, _STEP_BYTES)
            await self.move(stream, batches, batches[-1].stop, UNPACKED_BYTES_MAX)
            del batches  # Free their memory before the merge.
            await self._merge(stream)
            await self._delete_garbage()

    async def move(
        self, stream: str, batches: list[BatchRecord], stop: int, bytes_max: float = math.inf
    ) -> None:
        """Write these batches as segments, and delete all of the stream's batches before `stop`.

        If they decode to over `bytes_max`, the later ones stay in the tail.
        """
        encoded, count = await asyncio.to_thread(_encode, stream, batches, bytes_max)
        if count < len(batches):
            stop = batches[count - 1].stop
        new = await self._write(encoded)
        self._segments.replace(stream, (), new)
        self._trim(stream, stop)

    def _trim(self, stream: str, stop: int) -> None:
        self._segments.move_end(stream, stop)
        self._log.journal.changes.trimmed[stream] = stop

    async def _merge(self, stream: str) -> None:
        """Merge the stream's small segments until no group of them qualifies."""
        segment_store = self._segments.segment_store
        head = self._log[stream].head
        while True:
            # Merging a segment that has expired events would delay their deletion.
            kept = [s for s in self._segments.of(stream) if s.start >= head.start_offset]
            small = [s for s in kept if s.size < _FULL_BYTES and s.file not in self._unmergeable]
            if len(small) < FAN_IN:
                return
            old = await asyncio.to_thread(_choose_merge, small[-_CANDIDATES_MAX:])
            if not old:
                return
            with self._log.reading(stream):
                try:
                    merged = await asyncio.to_thread(
                        segment_files.merge, segment_store, stream, old
                    )
                except DamagedError as error:
                    self._unmergeable.add(error.part)
                    raise
            new = await self._write([merged])
            self._segments.replace(stream, old, new)

    async def _write(self, encoded: list[Encoded]) -> list[Segment]:
        """Write segment files, after committing their names as garbage in case of a crash."""
        for segment, _ in encoded:
            self._segments.reserve(segment.file)
        await self._log.journal.durable()
        for segment, content in encoded:
            await asyncio.to_thread(self._segments.segment_store.write, segment.file, content)
        return [segment for segment, _ in encoded]

    async def _delete_garbage(self) -> None:
        """Delete the files that are garbage, once the changes that made them so are durable."""
        garbage = self._segments.garbage
        if garbage:
            await self._log.journal.durable()
            with suppress(OSError):  # The files stay marked as garbage, for the next try.
                await self._segments.delete(garbage)


def _encode(stream: str, batches: list[BatchRecord], bytes_max: float) -> tuple[list[Encoded], int]:
    """Encode the first batches, as a segment for each group of compatible schemas. Also count them."""
    stored = ((batch.start, batch.data) for batch in batches)
    groups, count = segment_files.first_grouped(stored, bytes_max)
    return [segment_files.encode(stream, events) for events in groups], count


def _schemas(batches: list[BatchRecord]) -> list[Any]:
    """Return the Arrow schemas that the segments of these batches would have."""
    stored = ((batch.start, batch.data) for batch in batches)
    schemas = []
    while groups := segment_files.first_grouped(stored, UNPACKED_BYTES_MAX)[0]:
        schemas += [events.schema for events in groups]
    return schemas


def _choose_merge(small: list[Segment]) -> list[Segment]:
    """Choose `FAN_IN` consecutive segments of a compatible group to merge, or return an empty list.

    The first must be at most a third the size of all the group's later segments together, so that
    an event is rewritten only a few times.
    """
    for candidates in segment_layout.compatible_groups(small, segment_files.layout_of):
        sizes = [segment.size for segment in candidates]
        for first in range(len(candidates) - FAN_IN + 1):
            if 3 * sizes[first] <= sum(sizes[first + 1 :]):
                return candidates[first : first + FAN_IN]
    return []
