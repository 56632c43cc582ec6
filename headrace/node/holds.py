"""Finds the runs that hold retention back and will not go on by themselves, such as failed ones."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable

from headrace.node.retention import Retention
from headrace.schemas.streams import RetentionHold
from headrace_engine.engine import Engine
from headrace_engine.log.consumers import ConsumerOffset, ConsumerRegistry
from headrace_engine.storage.full_disk import Stall
from headrace_engine.storage.manifest import Segment, Span

HOLDS_PER_STREAM_MAX = 20
_HOLDS_IN_SUMMARY = 3


class RetentionHolds:
    """Measures the events that are past their stream's retention, and that an idle run keeps."""

    def __init__(
        self, engine: Engine, retention: Retention, consumers: ConsumerRegistry, stall: Stall
    ) -> None:
        self._stall = stall
        self._engine = engine
        self._retention = retention
        self._consumers = consumers

    async def listing(self, stream: str | None = None) -> list[RetentionHold]:
        """Return the holds on one stream or on all, the largest first."""
        overdue = self._retention.overdue()
        if stream is not None:
            overdue = {stream: overdue[stream]} if stream in overdue else {}
        if not overdue or self._stall.is_on:  # Reading the offsets needs a commit.
            return []
        idle = defaultdict(list)
        for consumer in await self._consumers.offsets():
            if consumer.idle_state and consumer.needs_from < overdue.get(consumer.stream, 0):
                idle[consumer.stream].append(consumer)
        holds = []
        for name, consumers in idle.items():
            holds += await self._measure(name, _furthest_behind(consumers), overdue[name])
        return sorted(holds, key=lambda hold: -hold["bytes"])

    async def _measure(
        self, stream: str, consumers: list[ConsumerOffset], stop: int
    ) -> list[RetentionHold]:
        log = self._engine.log
        segments = log.segments.of(stream)
        tail_start = log.segments.end(stream)
        holds = []
        for consumer in consumers:
            start = log[stream].first_from(consumer.needs_from)
            if start >= stop:
                continue
            size = await asyncio.to_thread(_bytes_in_segments, segments, Span(start, stop))
            if stop > tail_start:
                size += await self._engine.store.batch_bytes(stream, max(start, tail_start), stop)
            hold = RetentionHold(
                stream=stream,
                run=consumer.run or "",
                document=consumer.document,
                state=consumer.idle_state,
                events=stop - start,
                bytes=size,
            )
            holds.append(hold)
        return holds


def summary(holds: list[RetentionHold]) -> str:
    """Return sentences for an alert that name the largest of some holds, and say what to do."""
    named = [
        f"the {hold['state']} run {hold['run']} of {hold['document']} holds "
        f"{hold['bytes']:,} bytes of {hold['stream']}"
        for hold in holds[:_HOLDS_IN_SUMMARY]
    ]
    return (
        f"Retention is held back: {'; '.join(named)}. "
        "See `headrace streams`, and cancel the runs that you will not resume"
    )


def _furthest_behind(consumers: list[ConsumerOffset]) -> list[ConsumerOffset]:
    """Return the consumer that is furthest behind in each run, for as many runs as are listed."""
    by_run: dict[str | None, ConsumerOffset] = {}
    for consumer in sorted(consumers, key=lambda one: one.needs_from):
        by_run.setdefault(consumer.run, consumer)
    return list(by_run.values())[:HOLDS_PER_STREAM_MAX]


def _bytes_in_segments(segments: Iterable[Segment], span: Span) -> int:
    """Return the size of these offsets' files. A file that has others too counts in proportion."""
    total = 0
    for segment in segments:
        shared = min(segment.stop, span.stop) - max(segment.start, span.start)
        if shared > 0:
            total += segment.file_bytes * shared // (segment.stop - segment.start)
    return total
