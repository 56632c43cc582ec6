"""Converts columns between UTC and a zone's clock, in any year. All values are microseconds.

Arrow's own kernels forget daylight saving after 2037. So the changes of a zone's offset are found
with `zoneinfo`, for the stretches of time that a column touches, and then looked up by binary search.
"""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.times.zones import offset_at_us
from headrace_engine.rows.schema import Column

_DAY_US = 86_400_000_000
_BLOCK_BITS = 44
"""Offsets are found for blocks of about 200 days."""


class _Periods(NamedTuple):
    """Periods with one offset each, in order of time. Each lasts until the next starts."""

    starts: Column
    offsets: Column


class ZoneClock:
    """A zone's clock that never runs backwards: while an hour repeats, it waits at that hour's end.

    So each span of clock time is one span of real time, as a window must be. With `modulo_us`, the
    clock is ahead of UTC only by `(offset - base_us) % modulo_us`.
    """

    def __init__(self, zone: str, modulo_us: int = 0, base_us: int = 0) -> None:
        self._zone = zone
        self._modulo_us = modulo_us
        self._base_us = base_us

    def at(self, times_us: Column) -> Column:
        """Return what the clock shows at each time."""
        starts, offsets = self._periods(times_us)
        if len(offsets.unique()) == 1:
            return pc.add(times_us, offsets[0])
        index = _index(starts, times_us)
        offsets_before = pa.concat_arrays([offsets[:1], offsets[:-1]])
        reached = pc.subtract(pc.add(starts, offsets_before), 1)
        clocks = pc.add(times_us, offsets.take(index))
        return pc.max_element_wise(clocks, reached.take(index), skip_nulls=False)

    def reaches(self, clocks_us: Column) -> Column:
        """Return the first time at which the clock shows each clock time, or a later one."""
        starts, offsets = self._periods(clocks_us)
        offsets_before = pa.concat_arrays([offsets[:1], offsets[:-1]])
        index = _index(pc.add(starts, offsets_before), clocks_us)
        times = pc.subtract(clocks_us, offsets.take(index))
        return pc.max_element_wise(times, starts.take(index), skip_nulls=False)

    def _periods(self, near_us: Column) -> _Periods:
        starts, offsets = _periods(self._zone, near_us)
        if self._modulo_us:
            shifts = [(each - self._base_us) % self._modulo_us for each in offsets.to_pylist()]
            offsets = pa.array(shifts, pa.int64())
        return _Periods(starts, offsets)


def to_clock(times_us: Column, zone: str) -> Column:
    """Return what the zone's clocks show at each time."""
    starts, offsets = _periods(zone, times_us)
    return pc.add(times_us, offsets.take(_index(starts, times_us)))


def from_clock(clocks_us: Column, zone: str) -> Column:
    """Return the time of each clock time, by the rule of `zones.clock_offset_us`."""
    starts, offsets = _periods(zone, clocks_us)
    return pc.subtract(clocks_us, offsets.take(_index(pc.add(starts, offsets), clocks_us)))


def _index(starts: Column, values: Column) -> Column:
    """Return for each value the index of the last start that is not after it."""
    return pc.subtract(pc.search_sorted(starts, values, side="right").cast(pa.int64()), 1)


def _periods(zone: str, near_us: Column) -> _Periods:
    """Return the periods that cover some times, with a block to spare on each side."""
    touched = pc.shift_right(near_us, _BLOCK_BITS).unique().drop_null().to_pylist() or [0]
    blocks = sorted({block + step for block in touched for step in (-1, 0, 1)})
    found = [period for block in blocks for period in _block(zone, block)]
    changes = [found[0], *(new for old, new in pairwise(found) if new[1] != old[1])]
    starts, offsets = zip(*changes, strict=True)
    return _Periods(pa.array(starts, pa.int64()), pa.array(offsets, pa.int64()))


@lru_cache(2**15)
def _block(zone: str, block: int) -> list[tuple[int, int]]:
    """Return the start and the offset of each period in a block."""
    start = block << _BLOCK_BITS
    last = start + (1 << _BLOCK_BITS) - 1
    periods = [(start, offset_at_us(zone, start))]
    for low, high in pairwise([*range(start, last, _DAY_US), last]):
        offset = offset_at_us(zone, high)
        if offset == periods[-1][1]:
            continue
        while high - low > 1:
            middle = (low + high) // 2
            if offset_at_us(zone, middle) == offset:
                high = middle
            else:
                low = middle
        periods.append((high, offset))
    return periods
