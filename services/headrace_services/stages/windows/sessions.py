"""Session windows: a key's rows belong together while each is less than `gap` after the one before.

A batch's rows are added to the open state as fragments, from `start` to `stop`, with a timer at
each stop. When a timer is due, its key's fragments are joined up, and the sessions that have ended
move to the closed state. A late fragment brings back the closed sessions that it touches.
"""

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import tables
from headrace_engine.rows.tables import AS_OF, IDENTITY, Column, Table
from headrace_engine.stages import Batch, Moment, Outcome, State
from headrace_engine.storage.keys import StateTableName
from headrace_engine.streaming.state_backend import columns
from headrace_engine.streaming.state_backend.columns import EARLIEST_US, keys_of
from headrace_engine.streaming.state_backend.state_table import AT, NAME, UNTIL, StateTable
from headrace_services.stages.windows.base import FLUSH_BYTES, Windows, identities, living
from headrace_services.stages.windows.element import Window

_FRAGMENT = ("key", "start", "stop", "behind", "shown")
"""One is `behind` if it may touch a closed session. `shown` is the last revision that held it, or -1."""
_FINISH = {"revision": "max(shown)", "window_stop": "max(stop)", "revised": "bool_or(behind)"}
_TIMER_SHARE = 8
"""A timer takes about this share of the room that its fragment does."""


class Sessions(Windows):
    def __init__(self, window: Window, state: State) -> None:
        super().__init__(window, state)
        self._outlines = StateTable(state, StateTableName.SESSION_OUTLINES)
        self._gap_us = round((window.gap or 0) * 1e6)
        self._open, self._closed, self._timers = (
            StateTable(state, n)
            for n in (
                StateTableName.SESSION_OPEN,
                StateTableName.SESSION_CLOSED,
                StateTableName.SESSION_TIMERS,
            )
        )

    def step(self, batch: Batch, moment: Moment) -> Outcome:
        clock, marks, outcome = self.clock, self.clock.marks, Outcome()
        clock.begin(moment, batch)
        if clock.reopen(moment):
            self._timers.expire(marks.edge)
        self._closed.expire(marks.horizon)
        withdrawn, rows = self.admit(batch, marks.horizon, outcome, moment)
        before, due = marks.edge, []
        clock.advance(batch, outcome.refused)
        for part in filter(None, (withdrawn, rows)):
            self._open.add(new := self._as_fragments(part))
            if not self.folding.mergeable:
                self._outlines.add(_outline(new))
            marks.newest = max(marks.newest, pc.max(new["stop"]).as_py())
            is_late = pc.less_equal(new["stop"], before)
            due.append(new[AT].filter(is_late))
            timers = {AT: pc.subtract(new["stop"], EARLIEST_US), UNTIL: new["stop"], "of": new[AT]}
            self._timers.add(pa.table(timers).filter(pc.invert(is_late)))
        edge, low = max(before, clock.watermark_us or before), max(before + 1 - EARLIEST_US, 0)
        if moment.final:
            reach = self._timers.reach(low, FLUSH_BYTES // _TIMER_SHARE)
            edge = max(edge, marks.newest if reach is None else reach + EARLIEST_US)
            outcome.more = edge < marks.newest
        if rung := self._timers.between(low, edge - EARLIEST_US):
            due.append(rung["of"])
        if due and not self.folding.mergeable:
            due = [self._ending(due, edge)]
        fragments = self._open.find(*due) if due else None
        made = [self._close(fragments, edge, moment)] if fragments else []
        self._timers.expire(edge)
        clock.end(edge, clock.watermark_us, moment)
        if moment.quiet_us is not None:
            first = self._timers.first_from(max(edge + 1 - EARLIEST_US, 0))
            outcome.wake_us = clock.wake_us(None if first is None else first + EARLIEST_US)
        return self.gather(made, outcome)

    def _ending(self, due: list[Column], edge: int) -> Column:
        """The addresses among those where a session may have ended. It spares reading a long one's rows."""
        if not (spans := self._outlines.find(*due)):
            return tables.places(0)
        _, starts, stops = _sessions(spans["key"], spans["start"], spans["stop"])
        spans = pa.table(tables.columns_of(spans) | {"start": starts, "stop": stops})
        # One with a late fragment, or with a row that may be taken back, is always looked into.
        is_open = pc.greater(stops, edge)
        ending = spans[AT].filter(pc.or_(pc.invert(is_open), spans["unsure"]))
        self._outlines.delete(spans.filter(columns.is_last(spans[NAME])))
        self._outlines.add(_outline(spans.filter(is_open)))
        return ending

    def _as_fragments(self, rows: Table) -> Table:
        keys, starts, stops = keys_of(rows), rows["t_us"], pc.add(rows["t_us"], self._gap_us)
        # A row that may be taken back may part its session, so it keeps its own time.
        if "identity" not in rows.column_names:
            _, starts, stops = _sessions(keys, starts, stops)
        behind = pc.less(starts, max(self.clock.marks.edge, self.clock.marks.reopened))
        shown = tables.repeat(-1, rows.num_rows)
        for name, values in zip(_FRAGMENT, (keys, starts, stops, behind, shown), strict=True):
            rows = rows.append_column(name, values)
        return _addressed(self.folding.start(rows, _FRAGMENT), closed=False)

    def _close(self, fragments: Table, edge: int, moment: Moment) -> tuple[Table, Table]:
        reopened = self._reopen(fragments)
        state = living(tables.concat([reopened, fragments]) if reopened else fragments)
        if reopened:
            groups, _, _ = _sessions(state["key"], state["start"], state["stop"])
            state = tables.with_column(state, "shown", columns.greatest_by(state["shown"], groups))
            state = tables.with_column(
                state, "behind", columns.greatest_by(state["behind"], groups)
            )
        changed = [reopened["key"]] if reopened else []
        if "alive" in state.column_names:
            changed.append(state["key"].filter(pc.invert(state["alive"])))
            state = state.filter(state["alive"])
        groups, starts, stops = _sessions(state["key"], state["start"], state["stop"])
        ended = pc.less_equal(stops, edge)
        is_plain = "identity" not in state.column_names
        if is_plain:
            state = pa.table(tables.columns_of(state) | {"start": starts, "stop": stops})
        # Joining a key's fragments up is worth a write only where that makes them fewer.
        changed.append(
            state["key"] if is_plain and self.folding.mergeable else state["key"].filter(ended)
        )
        keys = pc.unique(pa.concat_arrays([columns.whole(part) for part in changed]))
        self._open.delete(pa.table({AT: columns.hashes(keys), NAME: keys}))
        if rest := state.filter(pc.and_not(columns.among(state["key"], keys), ended)):
            self._open.add(_addressed(self.folding.merge(rest, _FRAGMENT), closed=False))

        shown = pc.add(columns.greatest_by(state["shown"], groups), 1)
        state = pa.table(
            tables.columns_of(state) | {"shown": shown, "w": starts, "end_us": stops}
        ).filter(ended)
        rows = tables.table_of([], 0)
        if state:
            state = self.folding.merge(state, (*_FRAGMENT, "w", "end_us"))
            found = self.folding.finish(state, _FINISH, moment.variables)
            revised = pc.if_else(found["revised"], True, None if moment.is_last else False)
            rows, _ = self.rows(found, found["w"], found["window_stop"], revised, moment)
            if not moment.is_last:
                self._closed.add(_addressed(state, closed=True))
        if not reopened:
            return rows, rows.slice(0, 0)
        lost = pa.table(
            {IDENTITY: identities(reopened["key"], reopened["w"], moment), AS_OF: reopened["w"]}
        )
        lost = lost.filter(columns.is_last(lost[IDENTITY]))
        return rows, lost.filter(
            pc.invert(columns.among(lost[IDENTITY], rows[IDENTITY]))
        ) if rows else lost

    def _reopen(self, fragments: Table) -> Table | None:
        """Take out the closed sessions that those fragments touch."""
        behind = fragments.filter(fragments["behind"])
        if not (closed := self._closed.find(behind[AT])):
            return None
        spans = closed.select(["key", "w", "end_us"]).rename_columns(["key", "start", "stop"])
        both = pa.concat_tables([spans, behind.select(spans.column_names)])
        groups, _, _ = _sessions(*both.columns)
        closed = closed.filter(columns.among(groups[: closed.num_rows], groups[closed.num_rows :]))
        self._closed.delete(closed)
        return closed


def _outline(fragments: Table) -> Table:
    if "unsure" not in fragments.column_names:
        unsure = pc.or_(fragments["behind"], "identity" in fragments.column_names)
        fragments = fragments.append_column("unsure", unsure)
    spans = fragments.select([AT, NAME, "key", "start", "stop", "unsure"])
    return spans.filter(columns.is_last(columns.joined(*spans.columns[2:])))


def _addressed(state: Table, closed: bool) -> Table:
    own = {n: state[n] for n in state.column_names if closed or n not in ("w", "end_us", UNTIL)}
    own |= {AT: columns.hashes(state["key"]), NAME: state["key"]}
    if closed:
        own |= {NAME: columns.joined(state["w"], state["key"]), UNTIL: state["end_us"]}
    return pa.table(own)


def _sessions(keys: Column, starts: Column, stops: Column) -> tuple[Column, Column, Column]:
    """For each span: a number for its session, and where that starts and stops.

    With a key's starts and its stops each in order, a session begins wherever a start is not
    before the stop ahead of it.
    """
    spans = pa.table({"key": columns.codes(keys), "start": starts, "stop": stops}).combine_chunks()
    if not spans:
        return tables.places(0), starts, stops
    by_start, by_stop = (
        pc.sort_indices(spans, [("key", "ascending"), (name, "ascending")])
        for name in ("start", "stop")
    )
    key, start = (columns.whole(spans[name]).take(by_start) for name in ("key", "start"))
    stop = columns.whole(spans["stop"]).take(by_stop)
    breaks = pc.or_(pc.not_equal(key[1:], key[:-1]), pc.greater_equal(start[1:], stop[:-1]))
    begins, ends = (
        pa.concat_arrays(parts)
        for parts in ([pa.array([True]), breaks], [breaks, pa.array([True])])
    )
    numbers = pc.subtract(pc.cumulative_sum(begins.cast(pa.int64())), 1)
    groups = pc.scatter(numbers, by_start.cast(pa.int64()))
    return groups, start.filter(begins).take(groups), stop.filter(ends).take(groups)
