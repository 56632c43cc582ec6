"""Feeds stored events to a run in their order of arrival, so that the run sees the past unfold.

The events are appended a slice at a time, and all pipelines catch up after each slice. So a query
sees nothing that came later, and windows close as they did at the time.
"""

from collections.abc import AsyncIterator, Sequence

import pyarrow.compute as pc

from headrace_engine.log.batches import EncodedBatch
from headrace_engine.log.streams import Stream
from headrace_engine.rows import tables
from headrace_engine.rows.tables import ARRIVED, Table
from headrace_engine.tasks import Scope
from headrace_engine.workflow.run import Run

SLICES = 300
"""About how many slices a long stream has. A short one has a slice for each second with events."""


class Replayer:
    """Appends past events to one stream, a slice at a time."""

    def __init__(self, remaining: AsyncIterator[Table], count: int, target: Stream) -> None:
        """`count` is the number of all events, and `remaining` gives those that `target` lacks."""
        self._remaining = remaining
        self._target = target
        self._slice_rows = count // SLICES + 1
        self._buffer: Table | None = None
        """The events that have been read and not yet appended."""
        self._last_arrival_us = 0

    async def next_slice_end(self) -> int | None:
        """Return the whole second, in microseconds, before which the next slice has arrived.

        Return None if no events are left.
        """
        if not self._buffer:
            await self._refill()
        if not self._buffer:
            return None
        last_index = min(self._slice_rows, self._buffer.num_rows) - 1
        last_us: int = self._buffer[ARRIVED][last_index].as_py()
        return (last_us // 10**6 + 1) * 10**6

    async def _refill(self) -> None:
        if rows := await anext(self._remaining, None):
            # Arrival times must not go backwards.
            arrivals = pc.cumulative_max(rows[ARRIVED], start=self._last_arrival_us)
            self._last_arrival_us = arrivals[-1].as_py()
            self._buffer = tables.with_column(rows, ARRIVED, arrivals)

    def append_before(self, end_us: int) -> None:
        """Append the buffered events that arrived before that time."""
        if not self._buffer:
            return
        if count := pc.sum(pc.less(self._buffer[ARRIVED], end_us)).as_py():
            # `take` copies. A mere slice would keep the whole buffer in memory.
            events = self._buffer.slice(0, count).take(tables.indices(count))
            self._target.append(EncodedBatch.of(events))
            self._buffer = self._buffer.slice(count)


async def replay(run: Run, replayers: Sequence[Replayer]) -> None:
    """Append all events of the replayers, keeping their streams in step by arrival time."""

    def has_caught_up() -> bool:
        pipelines = run.tracker.pipelines
        return bool(pipelines) and all(pipeline.has_caught_up for pipeline in pipelines)

    while True:
        ends = [await replayer.next_slice_end() for replayer in replayers]
        earliest_end = min(filter(None, ends), default=None)
        if earliest_end is None:
            return
        await run.progressed.wait_for(has_caught_up, Scope())
        for replayer in replayers:
            replayer.append_before(earliest_end)
