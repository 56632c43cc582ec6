"""Session windows: a key's rows belong together while each is less than `gap` after the one before.

A batch's rows are added to the open state as fragments of sessions, each from `start` to `stop`,
with an event-time timer at each stop. When a timer fires, its key's fragments are merged into
sessions, and those that have ended are emitted and move to the closed state. A late fragment
reopens the closed sessions that it touches, which are then revised, or retracted if their start
has changed. A step fires only as many timers as fit in memory (`timers.py`).

If the aggregates are not mergeable, the open state holds every row. A table of outlines then keeps
only the fragments' spans, so that a timer need not read the rows of a session that goes on.
"""

from operator import itemgetter
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import columns, tables
from headrace_engine.rows.columns import EARLIEST_US, keys_of
from headrace_engine.rows.tables import AS_OF, IDENTITY, Column, Table
from headrace_engine.stages import Batch, Moment, Outcome, State
from headrace_engine.storage.keys import StateTableName
from headrace_engine.streaming.state_backend.key_migration import FORMER_KEY
from headrace_engine.streaming.state_backend.state_table import AT, NAME, UNTIL, StateTable
from headrace_services.stages.timers import Fired, Frontier, fire
from headrace_services.stages.watermarks import NEVER
from headrace_services.stages.windows.base import (
    FLUSH_BYTES,
    Emitted,
    WindowMachine,
    apply_tombstones,
    window_identities,
    with_output,
)
from headrace_services.stages.windows.key_migration import SessionMigration
from headrace_services.stages.windows.spec import WindowSpec

_FRAGMENT = ("key", "start", "stop", "behind", "shown")
"""The columns that identify a fragment. `behind` is true if it may touch a closed session. `shown`
is the last revision that included it, or -1."""
_FINISH = {"revision": "max(shown)", "window_stop": "max(stop)", "revised": "bool_or(behind)"}


class _Sessions(NamedTuple):
    """For each of some spans of time, the session that it is part of."""

    numbers: Column
    starts: Column
    stops: Column


class SessionWindows(WindowMachine):
    """The machine of a `<window>` with a `gap`."""

    def __init__(self, spec: WindowSpec, state: State) -> None:
        super().__init__(spec, state)
        self._gap_us = round((spec.gap_s or 0) * 1e6)
        self._outlines = StateTable(state, StateTableName.SESSION_OUTLINES)
        self._open = StateTable(state, StateTableName.SESSION_OPEN)
        self._closed = StateTable(state, StateTableName.SESSION_CLOSED)
        self._timers = StateTable(state, StateTableName.SESSION_TIMERS)
        """Addressed by time since EARLIEST_US. The column `of` is the address of the timer's key."""
        self.key_migration = SessionMigration(has_outlines=not self.aggregator.mergeable)

    def step(self, batch: Batch, moment: Moment) -> Outcome:
        tracker = self.tracker
        progress = tracker.progress
        outcome = Outcome()
        tracker.begin(moment, batch)
        if tracker.reopen(moment):
            self._timers.expire(progress.closed)
        self._closed.expire(progress.expired)
        admitted = self.admit(batch, progress.expired, outcome, moment)
        tracker.advance(batch, outcome.refused)
        # The addresses of the keys whose sessions may end or change in this step.
        due = [self._add(rows) for rows in (admitted.tombstones, admitted.rows) if rows]

        timers, frontier, outcome.more = self._fire_timers(moment)
        if timers:
            due.append(timers["of"])
        if due and not self.aggregator.mergeable:
            due = [self._may_have_ended(due, frontier)]
        fragments = self._open.find(*due) if due else None
        emitted = [self._close(fragments, frontier, moment)] if fragments else []

        closed_us = frontier.position - 1
        progress.flushed_hash = frontier.hash
        self._timers.expire(closed_us)
        tracker.end(closed_us, tracker.cutoff_us, moment)
        if moment.quiet_us is not None:
            next_timer = self._timers.first_from(max(closed_us + 1 - EARLIEST_US, 0))
            if next_timer is not None:
                outcome.wake_us = tracker.wake_us(next_timer + EARLIEST_US)
        return with_output(outcome, emitted)

    @property
    def _frontier(self) -> Frontier:
        """How far sessions have ended, by their stop and their key's hash."""
        progress = self.tracker.progress
        return Frontier(progress.closed + 1, progress.flushed_hash)

    def _fire_timers(self, moment: Moment) -> Fired:
        """Fire as many of the due timers as stand for about `FLUSH_BYTES` of open fragments."""
        due_us = self.tracker.cutoff_us or NEVER
        if moment.final:
            due_us = max(due_us, self.tracker.progress.newest)
        share = self._timers.extent().size_bytes / max(self._open.extent().size_bytes, 1)
        size_bytes = int(FLUSH_BYTES * min(share, 1)) // moment.partitions
        return fire(self._timers, itemgetter("of"), self._frontier, due_us + 1, size_bytes)

    def _add(self, rows: Table) -> Column:
        """Store rows as fragments with timers. Return the addresses of those that are due already."""
        progress = self.tracker.progress
        fragments = self._as_fragments(rows)
        self._open.add(fragments)
        if not self.aggregator.mergeable:
            self._outlines.add(_outline(fragments))
        stops = fragments["stop"]
        progress.newest = max(progress.newest, pc.max(stops).as_py())
        is_late = self._frontier.has_passed(stops, fragments[AT])
        timers = pa.table({AT: pc.subtract(stops, EARLIEST_US), UNTIL: stops, "of": fragments[AT]})
        self._timers.add(timers.filter(pc.invert(is_late)))
        return fragments[AT].filter(is_late)

    def _may_have_ended(self, due: list[Column], frontier: Frontier) -> Column:
        """Return those of the addresses `due` at which, by the outlines, a session may have ended."""
        spans = self._outlines.find(*due)
        if not spans:
            return tables.indices(0)
        sessions = _sessions_of(spans)
        spans = _with_bounds(spans, sessions)
        is_open = pc.invert(frontier.has_passed(sessions.stops, spans[AT]))
        ending = spans[AT].filter(pc.or_(pc.invert(is_open), spans["unsure"]))
        self._outlines.delete(spans.filter(columns.is_last(spans[NAME])))
        self._outlines.add(_outline(spans.filter(is_open)))
        return ending

    def _as_fragments(self, rows: Table) -> Table:
        progress = self.tracker.progress
        keys = keys_of(rows)
        starts = rows["t_us"]
        stops = pc.add(starts, self._gap_us)
        # Taking a row back may split its session, so a row that may be revised keeps its own span.
        if "identity" not in rows.column_names:
            _, starts, stops = _sessions(keys, starts, stops)
        closed_us = progress.closed + bool(progress.flushed_hash)
        behind = pc.less(starts, max(closed_us, progress.reopened))
        shown = tables.repeat(-1, rows.num_rows)
        for name, values in zip(_FRAGMENT, (keys, starts, stops, behind, shown), strict=True):
            rows = rows.append_column(name, values)
        return _as_open(self.aggregator.start(rows, _FRAGMENT))

    def _close(self, fragments: Table, frontier: Frontier, moment: Moment) -> Emitted:
        """Merge all open fragments of some keys, and emit the sessions that `frontier` has passed."""
        reopened = self._reopen(fragments)
        state = apply_tombstones(
            tables.concat_unmarked([reopened, fragments]) if reopened else fragments
        )
        if FORMER_KEY in state.column_names:
            state = state.drop_columns(FORMER_KEY)
        changed_keys = []
        if reopened:
            changed_keys.append(reopened["key"])
            numbers = _sessions_of(state).numbers
            for name in "shown", "behind":
                state = tables.with_column(state, name, columns.greatest_by(state[name], numbers))
        if "alive" in state.column_names:
            changed_keys.append(state["key"].filter(pc.invert(state["alive"])))
            state = state.filter(state["alive"])

        sessions = _sessions_of(state)
        has_ended = frontier.has_passed(sessions.stops, state[AT])
        is_revisable = "identity" in state.column_names
        if not is_revisable:
            state = _with_bounds(state, sessions)
        # Rewriting the fragments of a session that goes on pays only if that makes them fewer.
        if self.aggregator.mergeable and not is_revisable:
            changed_keys.append(state["key"])
        else:
            changed_keys.append(state["key"].filter(has_ended))
        self._rewrite_open(changed_keys, state, has_ended)

        shown = pc.add(columns.greatest_by(state["shown"], sessions.numbers), 1)
        of_session = {"shown": shown, "w": sessions.starts, "end_us": sessions.stops}
        ended = pa.table(tables.columns_of(state) | of_session).filter(has_ended)
        rows = self._finish(ended, moment) if ended else tables.table_of([], 0)
        return Emitted(rows, _retracted(reopened, rows, moment) if reopened else rows.slice(0, 0))

    def _rewrite_open(self, changed_keys: list[Column], state: Table, has_ended: Column) -> None:
        """Replace the open fragments of some keys with those in `state` that have not ended."""
        keys = pc.unique(pa.concat_arrays([columns.contiguous(part) for part in changed_keys]))
        self._open.delete(pa.table({AT: columns.hashes(keys), NAME: keys}))
        still_open = state.filter(pc.and_not(columns.among(state["key"], keys), has_ended))
        if still_open:
            self._open.add(_as_open(self.aggregator.merge(still_open, _FRAGMENT)))

    def _finish(self, ended: Table, moment: Moment) -> Table:
        """Return the output rows of sessions that have ended, and add them to the closed state."""
        ended = self.aggregator.merge(ended, (*_FRAGMENT, "w", "end_us"))
        results = self.aggregator.finish(ended, _FINISH, moment.variables)
        revised = pc.if_else(results["revised"], True, None if moment.is_last else False)
        emitted = self.emit(results, results["w"], results["window_stop"], revised, moment)
        if not moment.is_last:
            self._closed.add(_as_closed(ended))
        return emitted.rows

    def _reopen(self, fragments: Table) -> Table | None:
        """Remove from the closed state the sessions that these fragments touch, and return them."""
        behind = fragments.filter(fragments["behind"])
        closed = self._closed.find(behind[AT])
        if not closed:
            return None
        spans = closed.select(["key", "w", "end_us"]).rename_columns(["key", "start", "stop"])
        numbers = _sessions_of(pa.concat_tables([spans, behind.select(spans.column_names)])).numbers
        count = closed.num_rows
        touched = closed.filter(columns.among(numbers[:count], numbers[count:]))
        self._closed.delete(touched)
        return touched


def _retracted(reopened: Table, rows: Table, moment: Moment) -> Table:
    """Return the identities of the reopened sessions that no row in `rows` revises."""
    keys = reopened["key"]
    if FORMER_KEY in reopened.column_names:
        keys = pc.coalesce(reopened[FORMER_KEY].cast(pa.string()), keys)
    identities = window_identities(keys, reopened["w"], moment)
    retracted = pa.table({IDENTITY: identities, AS_OF: reopened["w"]})
    retracted = retracted.filter(columns.is_last(retracted[IDENTITY]))
    if not rows:
        return retracted
    return retracted.filter(pc.invert(columns.among(retracted[IDENTITY], rows[IDENTITY])))


def _outline(fragments: Table) -> Table:
    """Return the distinct spans of some fragments.

    A span is `unsure` if it is late or has a row that may be taken back. The outline then cannot
    tell whether its session has ended, so the session's rows are always read.
    """
    if "unsure" not in fragments.column_names:
        unsure = pc.or_(fragments["behind"], "identity" in fragments.column_names)
        fragments = fragments.append_column("unsure", unsure)
    described = ["key", "start", "stop", "unsure"]
    spans = fragments.select([AT, NAME, *described])
    return spans.filter(columns.is_last(columns.joined(*(spans[name] for name in described))))


def _as_open(state: Table) -> Table:
    """Address fragments for the open state, where all those of a key have one name."""
    kept = {name: state[name] for name in state.column_names if name not in ("w", "end_us", UNTIL)}
    return pa.table(kept | {AT: columns.hashes(state["key"]), NAME: state["key"]})


def _as_closed(state: Table) -> Table:
    """Address fragments for the closed state, where each session has its own name and expiry."""
    address = {
        AT: columns.hashes(state["key"]),
        NAME: columns.joined(state["w"], state["key"]),
        UNTIL: state["end_us"],
    }
    return pa.table(tables.columns_of(state) | address)


def _with_bounds(spans: Table, sessions: _Sessions) -> Table:
    """Widen each span to the whole of its session."""
    return pa.table(tables.columns_of(spans) | {"start": sessions.starts, "stop": sessions.stops})


def _sessions_of(spans: Table) -> _Sessions:
    return _sessions(spans["key"], spans["start"], spans["stop"])


def _sessions(keys: Column, starts: Column, stops: Column) -> _Sessions:
    """Merge the spans of each key that overlap into sessions.

    With a key's starts and its stops each sorted, a session begins wherever a start is not before
    the preceding stop.
    """
    spans = pa.table({"key": columns.codes(keys), "start": starts, "stop": stops}).combine_chunks()
    if not spans:
        return _Sessions(tables.indices(0), starts, stops)
    by_start = pc.sort_indices(spans, [("key", "ascending"), ("start", "ascending")])
    by_stop = pc.sort_indices(spans, [("key", "ascending"), ("stop", "ascending")])
    key = columns.contiguous(spans["key"]).take(by_start)
    start = columns.contiguous(spans["start"]).take(by_start)
    stop = columns.contiguous(spans["stop"]).take(by_stop)
    breaks = pc.or_(pc.not_equal(key[1:], key[:-1]), pc.greater_equal(start[1:], stop[:-1]))
    begins = pa.concat_arrays([pa.array([True]), breaks])
    ends = pa.concat_arrays([breaks, pa.array([True])])
    in_order = pc.subtract(pc.cumulative_sum(begins.cast(pa.int64())), 1)
    numbers = pc.scatter(in_order, by_start.cast(pa.int64()))
    return _Sessions(numbers, start.filter(begins).take(numbers), stop.filter(ends).take(numbers))
