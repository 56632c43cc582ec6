"""Moves the log's batches from the store into segments, and merges small segments."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import NoReturn, TypedDict

import pyarrow as pa

from headrace_engine.listeners import Listeners
from headrace_engine.log import segment_files
from headrace_engine.log.segment_files import Encoded
from headrace_engine.log.streams import Growth, Log
from headrace_engine.storage import BatchRecord, SegmentStoreError
from headrace_engine.storage.checksums import DamagedError
from headrace_engine.storage.manifest import Segment

TAIL_ROWS, TAIL_BATCHES, TAIL_BYTES = 2**15, 128, 2**22
"""A stream's part in the store is compacted once it is past any of these."""
_STEP_BYTES = 2**24
_FULL_BYTES = 2**24
"""A segment that is this large in memory is merged no more."""
FAN_IN = 8
_TICK_S, _RETRY_S = 0.5, 30.0


class CompactionFailure(TypedDict):
    """Why a stream could not be compacted."""

    stream: str
    reason: str


class Compactor:
    """A failure loses nothing, so it is only told, and that stream is left alone for a while."""

    def __init__(self, log: Log, disk_is_low: Callable[[], bool]) -> None:
        self._log = log
        self._segments = log.segments
        self._disk_is_low = disk_is_low
        self.failures: Listeners[CompactionFailure] = Listeners()
        self._lock = asyncio.Lock()
        self._failed: dict[str, float] = {}
        self._pauses = 0
        self._unmergeable: set[str] = set()
        """The segments that have been found damaged."""

    def _is_due(self, stream: str, stop: int) -> bool:
        if self._pauses or self._log.now() < self._failed.get(stream, 0):
            return False
        if self._log[stream].head.first > (end := self._segments.end(stream)):
            return True
        # A tail from before this process may have as many batches as events.
        growth = self._log.growth.get(stream) or Growth(batches=stop - end)
        return (
            stop - end >= TAIL_ROWS
            or growth.batches >= TAIL_BATCHES
            or growth.size_bytes >= TAIL_BYTES
        )

    async def run_loop(self) -> NoReturn:
        streams = set(self._log.metadata.heads.values)
        while True:
            await asyncio.sleep(_TICK_S)
            for stream in streams | self._log.growth.keys():
                await self.settle(stream)
                if first := self._log[stream].head.first:
                    async with self._lock:
                        self._segments.expire(stream, first)
            streams = set()
            async with self._lock:
                await self._sweep()

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """The catalogue stays as it is, and nobody waits for it to change."""
        self._pauses += 1
        try:
            async with self._lock:
                yield
        finally:
            self._pauses -= 1

    async def settle(self, stream: str) -> None:
        """Leave only a short tail of its present events in the store, if that can be done now."""
        stop = self._log[stream].head.size
        if not self._is_due(stream, stop) or self._disk_is_low():
            return
        await self._log.journal.durable()
        try:
            while self._segments.end(stream) < stop:
                if self._pauses:
                    return
                # One who gives up waiting must not leave a file under way with the lock free.
                await asyncio.shield(self._step(stream, stop))
        except (OSError, pa.ArrowException, SegmentStoreError) as error:
            self._failed[stream] = self._log.now() + _RETRY_S
            self.failures.notify({"stream": stream, "reason": str(error)})
        else:
            self._log.growth[stream] = Growth()

    async def _step(self, stream: str, stop: int) -> None:
        async with self._lock:
            if (start := self._segments.end(stream)) >= stop:
                return
            batches = await self._log.batches(stream, start, stop, _STEP_BYTES)
            await self.move(stream, batches, batches[-1].stop)
            del batches
            await self._merge(stream)
            await self._sweep()

    async def move(self, stream: str, batches: list[BatchRecord], stop: int) -> None:
        """Put segments of these batches in place of all the stream's batches before `stop`."""
        new = await self._write(await asyncio.to_thread(_encode, stream, batches))
        self._segments.replace(stream, (), new)
        self._segments.move_end(stream, stop)
        self._log.journal.changes.trimmed[stream] = stop

    async def _merge(self, stream: str) -> None:
        segment_store = self._segments.segment_store
        head = self._log[stream].head
        while True:
            # Merging would put off the end of what is forgotten.
            kept = [s for s in self._segments.of(stream) if s.start >= head.first]
            old = _to_merge(kept, self._unmergeable)
            if not old:
                return
            parts = (segment_files.load(segment_store, segment) for segment in old)
            with self._log.reading(stream):
                try:
                    merged = await asyncio.to_thread(segment_files.encode, stream, parts)
                except DamagedError as error:
                    self._unmergeable.add(error.part)
                    raise
            self._segments.replace(stream, old, await self._write([merged]))

    async def _write(self, encoded: list[Encoded]) -> list[Segment]:
        for segment, _ in encoded:
            self._segments.reserve(segment.file)
        await self._log.journal.durable()
        for segment, content in encoded:
            await asyncio.to_thread(self._segments.segment_store.write, segment.file, content)
        return [segment for segment, _ in encoded]

    async def _sweep(self) -> None:
        if garbage := self._segments.garbage:
            await self._log.journal.durable()
            with suppress(OSError):  # They stay listed, for the next time.
                await self._segments.delete(garbage)


def _encode(stream: str, batches: list[BatchRecord]) -> list[Encoded]:
    groups = segment_files.by_schema((batch.start, batch.data) for batch in batches)
    return [segment_files.encode(stream, [events]) for events in groups]


def _to_merge(present: list[Segment], damaged: set[str]) -> list[Segment]:
    """The newest of one schema, if they are many and none outweighs the rest.

    So an event is rewritten a few times at most.
    """
    runs: dict[bytes, list[Segment]] = defaultdict(list)
    for segment in present:
        if segment.size < _FULL_BYTES and segment.file not in damaged:
            runs[segment.schema].append(segment)
        else:
            runs[segment.schema] = []
    for run in runs.values():
        sizes = [segment.size for segment in run]
        for first in range(len(run) - FAN_IN + 1):
            if 3 * sizes[first] <= sum(sizes[first + 1 :]):
                return run[first : first + FAN_IN]
    return []
