"""Fires event-time timers a bounded number at a time, however many are due.

A timer is a row of a state table whose address is its time since `EARLIEST_US`. Millions may have
the same time, so timers are ordered by time and then by a hash, and a `Frontier` is a place in that
order. A stage stores its frontier in its `WatermarkState`.
"""

from collections.abc import Callable
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import tables
from headrace_engine.rows.columns import EARLIEST_US
from headrace_engine.rows.tables import Column, Table
from headrace_engine.streaming.state_backend.state_table import AT, StateTable

_ORDER = [("time", "ascending"), ("hash", "ascending")]


class Frontier(NamedTuple):
    """All that is before `position` has closed, and at that position the hashes below `hash`."""

    position: int
    hash: int = 0

    def has_passed(self, positions: Column, hashes: Column) -> Column:
        is_before = pc.less(positions, self.position)
        if not self.hash:
            return is_before
        is_begun = pc.and_(pc.equal(positions, self.position), pc.less(hashes, self.hash))
        return pc.or_(is_before, is_begun)


class Fired(NamedTuple):
    """The timers of one step."""

    timers: Table | None
    frontier: Frontier
    """How far timers have fired after it."""
    more: bool
    """Whether further timers are due."""


def fire(
    table: StateTable,
    hashes_of: Callable[[Table], Column],
    start: Frontier,
    stop_us: int,
    size_bytes: int,
) -> Fired:
    """Return the first timers from `start` that are before `stop_us`, of about that size.

    A time that `start` has begun is due whatever `stop_us` is. Rows of one name must have one hash.
    """
    stop = Frontier(max(stop_us, start.position + bool(start.hash)))
    low = max(start.position - EARLIEST_US, 0)
    high = stop.position - 1 - EARLIEST_US
    cut = None
    extent = table.extent(low, high)
    if extent.size_bytes > size_bytes:
        count = max(extent.row_count * size_bytes // extent.size_bytes, 1)
        cut = _after(count, table, hashes_of, start, low, high)
    if not (cut or start.hash):
        return Fired(table.between(low, high), stop, more=False)
    end = cut or stop

    def is_due(rows: Table) -> Column:
        place = pc.add(rows[AT], EARLIEST_US), hashes_of(rows)
        return pc.and_not(end.has_passed(*place), start.has_passed(*place))

    timers = table.between(low, min(high, end.position - EARLIEST_US), is_due)
    return Fired(timers, end, more=cut is not None)


def _after(
    count: int,
    table: StateTable,
    hashes_of: Callable[[Table], Column],
    start: Frontier,
    low: int,
    high: int,
) -> Frontier | None:
    """Return the frontier after so many timers from `start`, or None if there are no more than that."""
    first = pa.table({"time": tables.indices(0), "hash": tables.indices(0)})
    for least, read in table.runs(low, high):
        if first.num_rows > count and least + EARLIEST_US > first["time"][-1].as_py():
            break
        rows = read()
        places = pa.table({"time": pc.add(rows[AT], EARLIEST_US), "hash": hashes_of(rows)})
        places = places.filter(pc.invert(start.has_passed(places["time"], places["hash"])))
        if places:
            first = pa.concat_tables([first, places])
            first = first.take(pc.select_k_unstable(first, count + 1, _ORDER))
    if first.num_rows <= count:
        return None
    return Frontier(first["time"][count - 1].as_py(), first["hash"][count - 1].as_py() + 1)
