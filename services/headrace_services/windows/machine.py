"""The step of a window: its clock, which windows close, and which are revised.

Whether a row is late depends only on the rows before it, and a window's revision is the number of
its late rows. So a window's last row, revision and all, is the same however batches were cut.
"""

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.durations import format_duration
from headrace_dscl.values import format_time
from headrace_engine.rows import tables
from headrace_engine.rows.tables import ARRIVED, AS_OF, IDENTITY, REVISED, Column, Table
from headrace_engine.stages import Fragment, Moment, Outcome, State
from headrace_services.keys import times_us
from headrace_services.windows.element import BOUNDS, Window
from headrace_services.windows.folding import Folding
from headrace_services.windows.shelves import ClosedWindows, OpenWindows

_NEVER, _FOREVER = -(2**62), 2**62
_LIVE_LATENESS_S = 5.0
_AHEAD_MAX_US = 60_000_000
_YEAR_1000_US, _YEAR_9900_US = -30_610_224_000_000_000, 250_246_627_200_000_000


class _Marks(msgspec.Struct):
    clock: int = _NEVER
    edge: int = _NEVER
    """Windows that start at or before this have closed."""
    horizon: int = _NEVER
    """Those at or before this can no longer be revised."""
    next_expiry_us: int = _FOREVER
    quiet_us: int = 0
    """How long the pipeline has waited since the last row."""
    newest: int = _NEVER
    """The start of the last window that has had a row."""


class Windows:
    def __init__(self, window: Window) -> None:
        self._window, self._folding = window, Folding(window)
        self._size_us = round(window.size * 1e6)
        self._wait_us: int | None = None
        """From a window's start to its closing."""
        self.inputs = self._folding.inputs
        self.outputs: Fragment | None = self._folding.outputs
        self._open: OpenWindows | None = None
        self._marks = _Marks()

    def step(
        self, state: State, rows: Table, inputs: Table, gone: Table | None, moment: Moment
    ) -> Outcome:
        if self._open is None:
            self._open = OpenWindows(state, self._folding.merge)
            self._marks = msgspec.json.decode(state.get(["marks"]).get("marks", b"{}"), type=_Marks)
            lateness = (
                _LIVE_LATENESS_S
                if self._window.lateness is None and moment.quiet_us is not None
                else self._window.lateness
            )
            self._wait_us = None if lateness is None else self._size_us + round(lateness * 1e6)
        marks, closed, outcome = self._marks, ClosedWindows(state), Outcome()
        self._expire(closed, moment.now_us)
        self._idle(moment.quiet_us or 0, bool(inputs.num_rows))
        new = self._admit(inputs, outcome) if inputs.num_rows else None
        edge = max(
            marks.edge,
            marks.newest if moment.final else _NEVER,
            _NEVER if self._wait_us is None else marks.clock - self._wait_us,
        )
        expires_us = moment.now_us + round(self._window.retain * 1e6)

        late, closing, still_open = _part(new, marks.edge, edge)
        revised = self._withdraw(_superseded(inputs, gone), closed)
        if late is not None:
            revised |= self._correct(late, closed, revised)
        parts = []
        for table, page_expires_us in map(revised.__getitem__, sorted(revised)):
            closed.put(_untouched(table), page_expires_us or expires_us)
            parts.append(self._rows(table, True, moment))
            marks.next_expiry_us = min(marks.next_expiry_us, page_expires_us or expires_us)
        ending = [
            part
            for part in [*self._open.close(marks.edge, edge), closing]
            if part is not None and part.num_rows
        ]
        if ending:
            table = self._folding.merge(tables.concat(ending))
            parts.append(self._rows(table, False, moment))
            if moment.inherited or not moment.final:
                closed.put(_untouched(table), expires_us)
                marks.next_expiry_us = min(marks.next_expiry_us, expires_us)
        if still_open is not None:
            self._open.add(still_open, edge)
        marks.edge = edge
        if (
            moment.quiet_us is not None
            and self._wait_us
            and marks.clock > _NEVER
            and (first := self._open.first_after(edge)) is not None
        ):
            resting_us = max(round(self._window.idle * 1e6) - marks.quiet_us, 0)
            outcome.wake_us = resting_us + first + self._wait_us - marks.clock
        state.put("marks", msgspec.json.encode(marks))

        outcome.rows = tables.concat([made for made, _ in parts] or [tables.table_of([], 0)])
        if ended := [lost for _, lost in parts if lost.num_rows]:
            outcome.gone = tables.concat(ended)
        return outcome

    def _idle(self, waited_us: int, has_rows: bool) -> None:
        """Once no row has come for `idle`, the clock runs on at the pace of the wall clock."""
        marks, idle_us = self._marks, round(self._window.idle * 1e6)
        if marks.clock > _NEVER:
            marks.clock += max(marks.quiet_us + waited_us - idle_us, 0) - max(
                marks.quiet_us - idle_us, 0
            )
        marks.quiet_us = 0 if has_rows else marks.quiet_us + waited_us

    def _expire(self, closed: ClosedWindows, now_us: int) -> None:
        if self._marks.next_expiry_us >= now_us:
            return
        self._marks.next_expiry_us = _FOREVER
        for page in closed:
            if page.expires_us >= now_us:
                self._marks.next_expiry_us = page.expires_us
                return
            closed.delete(page)
            self._marks.horizon = page.last

    def _admit(self, inputs: Table, outcome: Outcome) -> Table | None:
        """Move the clock, and give the state of the rows that have a window to go to."""
        times = times_us(inputs)
        span = pc.min_max(times).as_py()
        first = max(_YEAR_1000_US, self._marks.horizon + self._size_us)
        if span["min"] < first or span["max"] > _YEAR_9900_US:
            refused = pc.or_(pc.less(times, first), pc.greater(times, _YEAR_9900_US))
            places = pc.indices_nonzero(refused).to_pylist()
            outcome.refused = dict(
                zip(places, map(self._refusal, times.filter(refused).to_pylist()), strict=True)
            )
            inputs, times = inputs.filter(pc.invert(refused)), times.filter(pc.invert(refused))
            if not inputs.num_rows:
                return None
        # Arrow's division rounds towards zero, so count from a window that is before all times.
        origin = _YEAR_1000_US // self._size_us * self._size_us
        starts = pc.add(
            pc.multiply(pc.divide(pc.subtract(times, origin), self._size_us), self._size_us), origin
        )
        self._marks.newest = max(self._marks.newest, pc.max(starts).as_py())
        credible = pc.if_else(
            pc.less_equal(times, pc.add(inputs[ARRIVED], _AHEAD_MAX_US)), times, _NEVER
        )
        clock = pc.cumulative_max(credible, start=self._marks.clock)
        self._marks.clock = clock[-1].as_py()
        late = pc.less_equal(starts, self._marks.edge)
        if self._wait_us is not None:
            late = pc.or_(late, pc.less_equal(pc.add(starts, self._wait_us), clock))
        columns = {name: inputs[name] for name in tables.visible(inputs) if name != "t"}
        columns |= {
            "w": starts,
            "early": pc.invert(late).cast(pa.int8()),
            "late": late.cast(pa.int8()),
        }
        columns["touched"] = tables.repeat(True, inputs.num_rows)
        if IDENTITY in inputs.column_names:
            columns |= {"identity": inputs[IDENTITY], "alive": columns["touched"]}
        return self._folding.start(pa.table(columns))

    def _refusal(self, time_us: int) -> str:
        if not _YEAR_1000_US <= time_us <= _YEAR_9900_US:
            return f"rejected: {self._window.time} is not between the years 1000 and 9900; write it year first, like 2026-03-01 12:00"
        return f"rejected: the window of {format_time(time_us / 1e6)} closed more than {format_duration(self._window.retain)} ago"

    def _withdraw(
        self, identities: Column | None, closed: ClosedWindows
    ) -> dict[int, tuple[Table, int]]:
        """Take back the rows that have been revised or retracted. Gives the pages that this changes."""
        if identities is None:
            return {}

        def change(table: Table, is_closed: bool = False) -> Table | None:
            if "identity" not in table.column_names or table["identity"].type == pa.null():
                return None
            hit = pc.and_kleene(table["alive"], pc.is_in(table["identity"], identities))
            if not pc.any(hit).as_py():
                return None
            table = tables.with_column(table, "alive", pc.and_not(table["alive"], hit))
            if is_closed:
                table = tables.with_column(
                    table, "late", pc.add(table["late"], hit.cast(pa.int8()))
                )
                table = tables.with_column(table, "touched", hit)
            return table

        assert self._open
        self._open.rewrite(change)
        return {
            page.last: (table, page.expires_us)
            for page in closed
            if (table := change(page.table, True)) is not None
        }

    def _correct(
        self, late: Table, closed: ClosedWindows, changed: dict[int, tuple[Table, int]]
    ) -> dict[int, tuple[Table, int]]:
        """Merge late state into the pages that it belongs to. A new page has no expiry yet."""
        pages: dict[int, tuple[Table, int]] = {}
        while late.num_rows:
            page = closed.holding(pc.min(late["w"]).as_py())
            if page is None:
                return pages | {_FOREVER: (self._folding.merge(late), 0)}
            here = pc.less_equal(late["w"], page.last)
            table = changed[page.last][0] if page.last in changed else page.table
            pages[page.last] = (
                self._folding.merge(tables.concat([table, late.filter(here)])),
                page.expires_us,
            )
            late = late.filter(pc.invert(here))
        return pages

    def _rows(self, state: Table, revised: bool, moment: Moment) -> tuple[Table, Table]:
        """The rows of the groups that are touched, and of those that have no rows left."""
        found = self._folding.finish(state, moment.name, moment.variables)
        bounds = (found["w"], pc.add(found["w"], self._size_us))
        columns = {
            name: found[key] for name, key in zip(self._window.by, self._folding.keys, strict=True)
        }
        columns |= {
            name: values.cast(tables.TIME) for name, values in zip(BOUNDS, bounds, strict=True)
        }
        columns |= {
            name: found[f"v{place}"] for place, name in enumerate(self._folding.calls.values())
        }
        columns |= {"revision": found["revision"], IDENTITY: found["identity"], AS_OF: found["w"]}
        columns |= {
            ARRIVED: tables.repeat(moment.now_us, found.num_rows),
            REVISED: tables.repeat(revised, found.num_rows),
        }
        table = pa.table(columns)
        lost = table.filter(pc.invert(found["alive"])).drop_columns(
            list(self._folding.calls.values())
        )
        return table.filter(found["alive"]), lost if revised else lost.slice(0, 0)


def _part(state: Table | None, edge: int, new_edge: int) -> list[Table | None]:
    """The state of the windows that had closed, of those that close now, and of the others."""
    if state is None:
        return [None, None, None]
    before, after = pc.less_equal(state["w"], edge), pc.greater(state["w"], new_edge)
    parts = [state.filter(mask) for mask in (before, pc.invert(pc.or_(before, after)), after)]
    return [part if part.num_rows else None for part in parts]


def _superseded(inputs: Table, gone: Table | None) -> Column | None:
    revised = tables.flag(inputs, REVISED)
    parts = [
        *([] if revised is None else inputs[IDENTITY].filter(revised).chunks),
        *([] if gone is None else gone[IDENTITY].chunks),
    ]
    return pa.concat_arrays(parts) if parts else None


def _untouched(state: Table) -> Table:
    return tables.with_column(state, "touched", tables.repeat(False, state.num_rows))
