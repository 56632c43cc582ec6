"""Deals stored events out to a run in order of arrival, a slice at a time, so that it sees the past unfold.

Pipelines catch up after each slice. So a query sees nothing that came later, and windows close as they did.
"""

from collections.abc import AsyncIterator, Sequence

import pyarrow.compute as pc

from headrace_engine.log.streams import EncodedBatch, Stream
from headrace_engine.rows import tables
from headrace_engine.rows.tables import ARRIVED, Table
from headrace_engine.tasks import Scope
from headrace_engine.workflow.run import Run

SLICES = 300
"""Of a long stream. A short one has one for each second in which something arrived."""


class Replayer:
    """Appends `count` events to a stream, of which `remaining` are those that it lacks."""

    def __init__(self, remaining: AsyncIterator[Table], count: int, target: Stream) -> None:
        self._remaining = remaining
        self.target = target
        self._slice_rows = count // SLICES + 1
        self._rows: Table = None
        self._last_us = 0

    async def horizon(self) -> int | None:
        """Where its next slice would end, if it has one."""
        if not self._rows and (rows := await anext(self._remaining, None)):
            times = pc.cumulative_max(rows[ARRIVED], start=self._last_us)
            self._last_us, self._rows = times[-1].as_py(), tables.with_column(rows, ARRIVED, times)
        if not self._rows:
            return None
        last_us: int = self._rows[ARRIVED][min(self._slice_rows, len(self._rows)) - 1].as_py()
        return (last_us // 10**6 + 1) * 10**6

    def deal(self, before_us: int) -> None:
        if self._rows and (count := pc.sum(pc.less(self._rows[ARRIVED], before_us)).as_py()):
            self.target.append(
                EncodedBatch.of(self._rows.slice(0, count).take(tables.places(count)))
            )
            self._rows = self._rows.slice(count)


async def replay(run: Run, replayers: Sequence[Replayer]) -> None:
    def is_ready() -> bool:
        return bool(run.tracker.pipelines) and all(
            driver.has_caught_up for driver in run.tracker.pipelines
        )

    while ends := [end for replayer in replayers if (end := await replayer.horizon())]:
        await run.progressed.wait_for(is_ready, Scope())
        for replayer in replayers:
            replayer.deal(min(ends))
