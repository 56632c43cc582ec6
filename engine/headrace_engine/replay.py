"""Deals stored events out to a run in order of arrival, a slice at a time, so that it sees the past unfold.

Pipelines catch up after each slice. So a query sees nothing that came later, and windows close as they did.
"""

from collections.abc import Callable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.log import Sealed, Stream
from headrace_engine.rows import tables
from headrace_engine.rows.tables import ARRIVED, Column, Table
from headrace_engine.run import Run
from headrace_engine.tasks import Scope

SLICES = 300
"""Of a long stream. A short one has one for each second in which something arrived."""


class Dealer:
    def __init__(
        self, source: Stream, target: Stream, start: int, arrivals: Callable[[Table], Column]
    ) -> None:
        """It goes on from as many events after `start` as the target has. `arrivals` may give NULL."""
        self._source, self.target, self._arrivals = source, target, arrivals
        self._offset, self._stop = start + target.head.size, source.head.size
        self._slice_rows = (self._stop - start) // SLICES + 1
        self._rows: Table = None
        self._last_us = 0

    async def horizon(self, run: Run) -> int | None:
        """Where its next slice would end, if it has one."""
        if not self._last_us and (size := self.target.head.size):
            self._last_us = (await self.target.read(size - 1))[ARRIVED][0].as_py()
        if not self._rows and self._offset < self._stop:
            rows = await self._source.read(self._offset, self._stop - self._offset)
            self._offset += rows.num_rows
            self._rows = await run.engine.work(self._stamped, rows)
        if not self._rows:
            return None
        last_us: int = self._rows[ARRIVED][min(self._slice_rows, len(self._rows)) - 1].as_py()
        return (last_us // 10**6 + 1) * 10**6

    def _stamped(self, rows: Table) -> Table:
        """Arrivals never go back, and one that is not known is that of the event before."""
        times = self._arrivals(rows)
        first_us = self._last_us or next(iter(times.drop_null()), pa.scalar(0)).as_py()
        times = pc.cumulative_max(pc.fill_null(times, 0), start=first_us)
        self._last_us = times[-1].as_py()
        return tables.with_column(rows, ARRIVED, times).combine_chunks()

    def deal(self, before_us: int) -> None:
        if self._rows:
            count = pc.search_sorted(self._rows[ARRIVED], pa.scalar(before_us)).as_py()
            self.target.append(Sealed.of(self._rows.take(tables.places(count))))
            self._rows = self._rows.slice(count)


async def replay(run: Run, dealers: Sequence[Dealer]) -> None:
    def is_ready() -> bool:
        return bool(run.drivers) and all(driver.has_caught_up for driver in run.drivers)

    while ends := [end for dealer in dealers if (end := await dealer.horizon(run))]:
        await run.progressed.until(is_ready, Scope())
        for dealer in dealers:
            dealer.deal(min(ends))
