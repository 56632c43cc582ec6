"""The window assigner for tumbling and sliding windows: from times to window numbers and back."""

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.times.zones import clock_offset_us
from headrace_engine.rows.columns import EARLIEST_US, Slots
from headrace_engine.rows.tables import Column
from headrace_engine.rows.zones import ZoneClock
from headrace_services.stages.windows.spec import WindowSpec

_HOUR_US = 3_600_000_000
_NEW_YEAR_2025_US = 1_735_689_600_000_000


class Grid:
    """Numbers the windows in order of time, from one that is before all valid times."""

    def __init__(self, spec: WindowSpec) -> None:
        assert spec.size_s
        self._size_us = round(spec.size_s * 1e6)
        self._slide_us = round((spec.slide_s or spec.size_s) * 1e6)
        self.overlap = -(-self._size_us // self._slide_us)
        """The most windows that one row is in: 1 for tumbling windows."""
        # Arrow's division rounds towards zero, so count from a window that is before all times.
        before_all = EARLIEST_US - self._size_us - 48 * _HOUR_US
        self._origin_us = (before_all // self._slide_us - 1) * self._slide_us
        self._clock = None if spec.timezone == "UTC" else ZoneClock(spec.timezone)
        if self._clock and _HOUR_US % self._slide_us == 0:
            # An hour that daylight saving repeats must count as two. So windows that divide an
            # hour follow only the part of the zone's offset that is not whole windows. Their
            # numbers are stored, and count from the offset of 2025.
            base_us = clock_offset_us(spec.timezone, _NEW_YEAR_2025_US)
            self._origin_us -= base_us % _HOUR_US
            self._clock = ZoneClock(spec.timezone, self._slide_us, base_us)
        self.slots = Slots(self._slide_us, self._origin_us)
        self._definition = self._size_us, self._slide_us, spec.timezone

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grid) and self._definition == other._definition

    def __hash__(self) -> int:
        return hash(self._definition)

    def _local(self, times_us: Column) -> Column:
        return self._clock.at(times_us) if self._clock else times_us

    def _utc(self, local_us: Column) -> Column:
        return self._clock.reaches(local_us) if self._clock else local_us

    def numbers(self, times_us: Column) -> tuple[Column, Column]:
        """Return the numbers of the first and the last window that each time is in."""
        local = self._local(times_us)
        last = self.slots.of(local)
        if self._size_us % self._slide_us == 0:
            return pc.subtract(last, self.overlap - 1), last
        return pc.add(self.slots.of(pc.subtract(local, self._size_us)), 1), last

    def each_ended(self, rising_us: Column) -> Column:
        """For each of some times that never fall, return the last window that has ended by then."""
        local = self._local(pc.max_element_wise(rising_us, EARLIEST_US))
        return self.slots.of(pc.subtract(local, self._size_us))

    def ended(self, time_us: int) -> int:
        """Return the number of the last window that has ended by this time."""
        return int(self.each_ended(pa.array([time_us]))[0].as_py())

    def bounds_us(self, numbers: Column) -> tuple[Column, Column]:
        """Return the start and the end of each of these windows."""
        starts = pc.add(pc.multiply(numbers, self._slide_us), self._origin_us)
        return self._utc(starts), self._utc(pc.add(starts, self._size_us))

    def end_us(self, number: int) -> int:
        return int(self.bounds_us(pa.array([number]))[1][0].as_py())
