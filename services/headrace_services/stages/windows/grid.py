"""Where tumbling and sliding windows lie, by their numbers."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows.tables import Column
from headrace_engine.streaming.state_backend.columns import EARLIEST_US, Slots
from headrace_services.stages.windows.element import Window

_HOUR_US = 3_600_000_000


class Grid:
    def __init__(self, window: Window) -> None:
        assert window.size
        self._size_us = round(window.size * 1e6)
        self._slide_us = round((window.slide or window.size) * 1e6)
        self.depth = -(-self._size_us // self._slide_us)
        """The most windows that a row is in."""
        # Arrow's division rounds towards zero, so count from a window that is before all times.
        before_all = EARLIEST_US - self._size_us - 48 * _HOUR_US
        self._origin_us = (before_all // self._slide_us - 1) * self._slide_us
        self._zone = None if window.timezone == "UTC" else window.timezone
        if self._zone and _HOUR_US % self._slide_us == 0:
            # An hour that the clocks repeat is two hours, so these follow only the zone's odd minutes.
            offset = ZoneInfo(self._zone).utcoffset(datetime(2025, 1, 1))  # noqa: DTZ001
            self._origin_us -= round(offset.total_seconds() * 1e6) % _HOUR_US if offset else 0
            self._zone = None
        self.slots = Slots(self._slide_us, self._origin_us)

    def _local(self, times_us: Column) -> Column:
        if self._zone is None:
            return times_us
        return pc.local_timestamp(times_us.cast(pa.timestamp("us", self._zone))).cast(pa.int64())

    def _utc(self, local_us: Column) -> Column:
        if self._zone is None:
            return local_us
        naive = local_us.cast(pa.timestamp("us"))
        zoned = pc.assume_timezone(naive, self._zone, ambiguous="earliest", nonexistent="latest")
        return zoned.cast(pa.int64())

    def numbers(self, times_us: Column) -> tuple[Column, Column]:
        """The first and the last window that each time is in."""
        last = self.slots.of(local := self._local(times_us))
        if self._size_us % self._slide_us == 0:
            return pc.subtract(last, self.depth - 1), last
        return pc.add(self.slots.of(pc.subtract(local, self._size_us)), 1), last

    def each_ended(self, rising_us: Column) -> Column:
        """The last window that has ended by each of those times."""
        local = self._local(pc.max_element_wise(rising_us, EARLIEST_US))
        ended = self.slots.of(pc.subtract(local, self._size_us))
        return pc.cumulative_max(ended) if self._zone else ended

    def ended(self, time_us: int) -> int:
        return int(self.each_ended(pa.array([time_us]))[0].as_py())

    def bounds_us(self, numbers: Column) -> tuple[Column, Column]:
        starts = pc.add(pc.multiply(numbers, self._slide_us), self._origin_us)
        return self._utc(starts), self._utc(pc.add(starts, self._size_us))

    def end_us(self, number: int) -> int:
        return int(self.bounds_us(pa.array([number]))[1][0].as_py())
