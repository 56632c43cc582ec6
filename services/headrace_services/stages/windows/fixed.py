"""Tumbling and sliding windows, which are numbered along a grid.

State is kept by pane: the rows of one key that belong to the same windows, `first` to `last`. Open
and closed windows are the same state, so closing one writes nothing, and a late row only adds to it.

Whether a row is late depends only on the rows before it, and a window's revision is the number of
its late rows. So a window's last row, revision and all, is the same however batches were cut.

A window may have closed before the clock passed it: at the end of an earlier run, or under a wrong
system clock. Its revision waits for the clock, as its first row would have.
"""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import tables
from headrace_engine.rows.tables import Column, Table
from headrace_engine.stages import Batch, Moment, Outcome, State
from headrace_engine.storage.keys import StateTableName
from headrace_engine.streaming.state_backend import columns
from headrace_engine.streaming.state_backend.columns import keys_of
from headrace_engine.streaming.state_backend.state_table import AT, NAME, UNTIL, StateTable
from headrace_services.stages.watermarks import NEVER
from headrace_services.stages.windows.base import FLUSH_BYTES, Windows, living
from headrace_services.stages.windows.element import Window
from headrace_services.stages.windows.grid import Grid

_FOLD_ROWS = 2**19
_PANE = ("first", "last", "shut")
"""A pane's rows came late for its windows up to `shut`."""
_REVISION = {"revision": "sum(if(w <= shut, n, 0)) - CAST(bool_and(w <= shut) AS INTEGER)"}


class FixedWindows(Windows):
    def __init__(self, window: Window, state: State) -> None:
        super().__init__(window, state)
        self._grid = Grid(window)
        self._bits = self._grid.slots.bits
        self._panes = StateTable(state, StateTableName.WINDOW_PANES, self._merge)
        self._deferred = StateTable(state, StateTableName.WINDOW_DEFERRED)

    def _merge(self, panes: Table) -> Table:
        # Rows that are later for a pane have come later, and their order settles ties.
        return self.folding.merge(panes, (AT, UNTIL, "key", *_PANE)).sort_by("shut")

    def step(self, batch: Batch, moment: Moment) -> Outcome:
        clock, grid, marks, outcome = self.clock, self._grid, self.clock.marks, Outcome()
        clock.begin(moment, batch)
        self._panes.expire(marks.horizon)
        first_us = grid.end_us(marks.horizon) if marks.horizon >= 0 else NEVER
        withdrawn, rows = self.admit(batch, first_us, outcome, moment)
        parts = [self._as_panes(withdrawn, None)] if withdrawn else []
        clocks = clock.advance(batch, outcome.refused)
        parts += [self._as_panes(rows, clocks)] if rows else []
        before, made = marks.edge, list[tuple[Table, Table]]()
        passed = None if clock.watermark_us is None else grid.ended(clock.watermark_us)
        late = None
        if parts:
            self._panes.add(new := tables.concat(parts))
            marks.newest = max(marks.newest, pc.max(new["last"]).as_py())
            late = new.filter(pc.less_equal(new["first"], before))
        reached = before if moment.final else max(clock.passed, passed or NEVER)
        if late := self._due(late, reached):
            made += self._revised(late, moment)
        edge = before if passed is None else max(before, passed)
        if moment.final:
            closing, edge, low = self._flush(before)
            outcome.more = edge < marks.newest
        else:
            closing, low = self._panes_of(before + 1, edge), before + 1
        revised = None if moment.is_last else False
        for part in _by_window(living(closing), low, max(edge, low)) if closing else ():
            made.append(self._rows(part, revised, moment))
        clock.end(edge, passed, moment)
        if moment.quiet_us is not None:
            deferred = self._deferred.first_from(max(reached + 1, 0) << self._bits)
            upcoming = self._next_after(edge) if deferred is None else deferred >> self._bits
            if upcoming is not None:
                outcome.wake_us = clock.wake_us(grid.end_us(upcoming))
        return self.gather(made, outcome)

    def _due(self, late: Table | None, reached: int) -> Table | None:
        """Of these late panes and earlier ones, the parts in the windows up to `reached`."""
        edge = self.clock.marks.edge
        if reached >= edge and self._deferred.is_empty:
            return late
        due = self._deferred.between(0, (reached + 1 << self._bits) - 1) if reached >= 0 else None
        if due:
            self._deferred.delete(due)
        if not late:
            return due
        stops = pc.add(pc.min_element_wise(late["last"], edge), 1)
        panes, numbers = columns.spread(late["first"], stops)
        keys = late["key"].take(panes)
        windows = pa.table(
            {
                "key": keys,
                "first": numbers,
                "last": numbers,
                AT: self._grid.slots.address(numbers, columns.hashes(keys)),
                NAME: columns.joined(numbers, keys),
            }
        )
        is_due = pc.less_equal(numbers, reached)
        self._deferred.put(windows.filter(pc.and_not(columns.is_last(windows[NAME]), is_due)))
        return tables.concat([due, windows.filter(is_due)]) if due else windows.filter(is_due)

    def _as_panes(self, rows: Table, clocks: Column | None) -> Table:
        grid, marks, lateness_us = self._grid, self.clock.marks, self.clock.lateness_us
        first, last = grid.numbers(rows["t_us"])
        shut = pc.max_element_wise(pc.subtract(first, 1), marks.edge)
        if (
            clocks is not None
            and lateness_us is not None
            and _may_be_late(rows["t_us"], clocks, lateness_us)
        ):
            shut = pc.max_element_wise(shut, grid.each_ended(pc.subtract(clocks, lateness_us)))
        # Grouping costs by its columns, and each of these is nearly always the same for all rows.
        offsets = {
            "first": pc.subtract(last, first),
            "shut": pc.max_element_wise(pc.subtract(last, shut), 0),
        }
        spans = {name: pc.min_max(values).as_py() for name, values in offsets.items()}
        varying = {name: offsets[name] for name, span in spans.items() if span["min"] < span["max"]}
        panes = self.folding.start(
            pa.table(tables.columns_of(rows) | varying | {"last": last}), ("last", *varying)
        )
        for name, span in spans.items():
            panes = tables.with_column(
                panes,
                name,
                pc.subtract(panes["last"], panes[name] if name in varying else span["min"]),
            )
        panes = panes.sort_by("shut") if "shut" in varying and self.folding.mergeable else panes
        keys = keys_of(panes)
        at = grid.slots.address(panes["last"], columns.hashes(keys))
        return pa.table(tables.columns_of(panes) | {"key": keys, AT: at, UNTIL: panes["last"]})

    def _next_after(self, edge: int) -> int | None:
        """The first window after that one which may have a row."""
        at = self._panes.first_from(max(edge + 1, 0) << self._bits)
        return None if at is None else max((at >> self._bits) - self._grid.depth + 1, edge + 1)

    def _panes_of(self, low: int, high: int) -> Table | None:
        if low > high:
            return None
        return self._panes.between(
            max(low, 0) << self._bits, (high + self._grid.depth << self._bits) - 1
        )

    def _flush(self, edge: int) -> tuple[Table | None, int, int]:
        """At the end: the panes for one step, how far that closes windows, and its first window.

        A step takes what fits in memory: some windows, or some of the keys of one.
        """
        marks, bits, depth = self.clock.marks, self._bits, self._grid.depth
        if (first := self._next_after(edge)) is None:
            return None, max(edge, marks.newest), edge
        reach = self._panes.reach((first << bits) + marks.part, FLUSH_BYTES // depth)
        last = marks.newest if reach is None else (reach >> bits) - 1
        if last >= first and not marks.part:
            return self._panes_of(first, last), last, first
        start, stop = (
            marks.part,
            1 << bits if reach is None or last >= first else reach - (first << bits),
        )
        found = [
            self._panes.between((n << bits) + start, (n << bits) + stop - 1)
            for n in range(first, first + depth)
        ]
        marks.part = stop % (1 << bits)
        parts = [part for part in found if part]
        return tables.concat(parts) if parts else None, first - bool(marks.part), first

    def _revised(self, late: Table, moment: Moment) -> Iterator[tuple[Table, Table]]:
        """The closed windows that those panes belong to."""
        edge = self.clock.marks.edge
        stops = pc.add(pc.min_element_wise(late["last"], edge), 1)
        panes, numbers = columns.spread(late["first"], stops)
        touched = pc.unique(columns.joined(numbers, late["key"].take(panes)))
        panes, numbers = columns.spread(late["first"], pc.add(stops, self._grid.depth - 1))
        found = self._panes.find(
            self._grid.slots.address(numbers, columns.hashes(late["key"]).take(panes))
        )
        for part in _by_window(living(found), pc.min(late["first"]).as_py(), edge):
            if part := part.filter(columns.among(columns.joined(part["w"], part["key"]), touched)):
                yield self._rows(part, True, moment)

    def _rows(self, state: Table, revised: bool | None, moment: Moment) -> tuple[Table, Table]:
        found = self.folding.finish(state, _REVISION, moment.variables)
        flags = pa.repeat(pa.scalar(revised, pa.bool_()), found.num_rows)
        return self.rows(found, *self._grid.bounds_us(found["w"]), flags, moment)


def _may_be_late(times: Column, clocks: Column, lateness_us: int) -> bool:
    return bool(pc.any(pc.less(pc.add(times, lateness_us), clocks)).as_py())


def _by_window(panes: Table, low: int, high: int) -> Iterator[Table]:
    """Each pane once for each of its windows `w` from `low` to `high`: in order, and in parts of bounded size."""
    starts = pc.max_element_wise(panes["first"], low)
    stops = pc.add(pc.min_element_wise(panes["last"], high), 1)
    sizes = pc.max_element_wise(pc.subtract(stops, starts), 0)
    if not (total := pc.sum(sizes).as_py()):
        return
    if pc.min(sizes).as_py() == 0:
        yield from _by_window(panes.filter(pc.greater(sizes, 0)), low, high)
    elif total == panes.num_rows:
        yield panes.append_column("w", starts)
    elif total <= _FOLD_ROWS:
        places, numbers = columns.spread(starts, stops)
        yield panes.take(places).append_column("w", numbers)
    else:
        low, high = pc.min(starts).as_py(), pc.max(stops).as_py() - 1
        yield from _by_window(panes, low, (low + high) // 2)
        yield from _by_window(panes, (low + high) // 2 + 1, high)
