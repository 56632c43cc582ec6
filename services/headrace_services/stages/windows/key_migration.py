"""Merges the windows that format 1 has stored for one key under several spellings.

A window that has closed was emitted with its spelling in its identity. That row stands until the
window is revised. Then the merged window is emitted, and the rows of other spellings are retracted.
"""

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import columns, tables
from headrace_engine.rows.columns import EARLIEST_US, KEY
from headrace_engine.rows.tables import Column, Table
from headrace_engine.stages import State
from headrace_engine.storage.keys import StateTableName as Name
from headrace_engine.streaming.state_backend.key_migration import FORMER_KEY, Rekey, Released
from headrace_engine.streaming.state_backend.state_table import AT, NAME, UNTIL, StateTable
from headrace_services.stages.keys import remembered_keys
from headrace_services.stages.rekeying import key_parts_of, take_rekeyed, with_columns
from headrace_services.stages.watermarks import WatermarkState, load_progress, save_progress
from headrace_services.stages.windows.grid import Grid

_CLOSED = "closed before"
"""The column of how far a row's former partition had closed. Partitions may differ in that."""


class PaneMigration:
    """The `KeyMigration` of tumbling and sliding windows."""

    def __init__(self, grid: Grid) -> None:
        self._slots = grid.slots

    def release(self, state: State, keys: Column, rekey: Rekey) -> Released:
        panes = take_rekeyed(StateTable(state, Name.WINDOW_PANES), keys, rekey)
        if not panes:
            return {}
        if "seq" in panes.column_names and not panes["seq"].null_count:
            panes = panes.sort_by("seq")
        deferred = StateTable(state, Name.WINDOW_DEFERRED).extract(
            lambda rows: columns.among(rows["key"], panes[FORMER_KEY])
        )
        if deferred:
            indices = pc.index_in(deferred["key"], columns.contiguous(panes[FORMER_KEY]))
            deferred = with_columns(deferred, {"key": panes["key"].take(indices)})
        return {
            Name.WINDOW_PANES: _with_closed(panes, state),
            Name.WINDOW_DEFERRED: deferred,
            Name.REVISIONS: _take_revisions(state, keys, rekey),
        }

    def adopt(self, state: State, rows: Released) -> None:
        _add_revisions(state, rows)
        deferred = StateTable(state, Name.WINDOW_DEFERRED)
        if waiting := rows.get(Name.WINDOW_DEFERRED):
            deferred.put(self._as_deferred(waiting["key"], waiting["last"]))
        panes = rows.get(Name.WINDOW_PANES)
        if not panes:
            return
        progress = _follow(state, panes, panes["last"])
        stored = with_columns(panes, {AT: self._address(panes["key"], panes["last"])})
        StateTable(state, Name.WINDOW_PANES).add(_as_stored(stored))

        # These windows were open where they lay, and have closed here.
        firsts = pc.max_element_wise(panes["first"], pc.add(panes[_CLOSED], 1))
        stops = pc.add(pc.min_element_wise(panes["last"], progress.closed), 1)
        indices, numbers = columns.expand_ranges(firsts, stops)
        deferred.put(self._as_deferred(panes["key"].take(indices), numbers))

        moved = panes.filter(pc.not_equal(panes["key"], panes[FORMER_KEY]))
        stops = pc.add(pc.min_element_wise(moved["last"], moved[_CLOSED]), 1)
        indices, numbers = columns.expand_ranges(moved["first"], stops)
        emitted = self._windows(moved["key"].take(indices), numbers)
        emitted |= {FORMER_KEY: moved[FORMER_KEY].take(indices), UNTIL: numbers}
        StateTable(state, Name.WINDOW_FORMER_KEYS).add(pa.table(emitted))

    def _address(self, keys: Column, numbers: Column) -> Column:
        return self._slots.address(numbers, columns.hashes(keys))

    def _windows(self, keys: Column, numbers: Column) -> dict[str, Column]:
        return {AT: self._address(keys, numbers), NAME: columns.joined(numbers, keys)}

    def _as_deferred(self, keys: Column, numbers: Column) -> Table:
        windows = {"key": keys, "first": numbers, "last": numbers}
        return pa.table(windows | self._windows(keys, numbers))


class FormerKeys:
    """The other spellings under which closed tumbling or sliding windows have been emitted."""

    def __init__(self, state: State, grid: Grid) -> None:
        self._slots = grid.slots
        self._table = StateTable(state, Name.WINDOW_FORMER_KEYS)

    def take(self, keys: Column, numbers: Column) -> tuple[Column, Column] | None:
        """Forget and return the former keys of these windows, and the number of each one's window."""
        if self._table.is_empty:
            return None
        found = self._table.find(self._slots.address(numbers, columns.hashes(keys)))
        if found:
            found = found.filter(columns.among(found[NAME], columns.joined(numbers, keys)))
        if not found:
            return None
        self._table.delete(found)
        found = found.filter(columns.is_last(columns.joined(found[UNTIL], found[FORMER_KEY])))
        return columns.contiguous(found[FORMER_KEY]), columns.contiguous(found[UNTIL])

    def expire(self, window: int) -> None:
        self._table.expire(window)


class SessionMigration:
    """The `KeyMigration` of session windows. A closed session keeps its `FORMER_KEY`."""

    def __init__(self, *, has_outlines: bool) -> None:
        self._has_outlines = has_outlines

    def release(self, state: State, keys: Column, rekey: Rekey) -> Released:
        """The timers and outlines of the former keys stay, and lapse when they find no fragment."""
        released = {Name.REVISIONS: _take_revisions(state, keys, rekey)}
        for name in Name.SESSION_OPEN, Name.SESSION_CLOSED:
            if fragments := take_rekeyed(StateTable(state, name), keys, rekey):
                released[name] = _with_closed(fragments, state)
        return released

    def adopt(self, state: State, rows: Released) -> None:
        _add_revisions(state, rows)
        if closed := rows.get(Name.SESSION_CLOSED):
            _follow(state, closed, closed["stop"])
            keys = closed["key"]
            address = {AT: columns.hashes(keys), NAME: columns.joined(closed["w"], keys)}
            closed = with_columns(closed, address).drop_columns(_CLOSED)
            StateTable(state, Name.SESSION_CLOSED).add(closed)
        if fragments := rows.get(Name.SESSION_OPEN):
            self._add_open(state, fragments)

    def _add_open(self, state: State, fragments: Table) -> None:
        due_us = pc.max_element_wise(fragments["stop"], load_progress(state).closed + 1)
        _follow(state, fragments, due_us)
        addresses = columns.hashes(fragments["key"])
        fragments = with_columns(fragments, {AT: addresses, NAME: fragments["key"]})
        StateTable(state, Name.SESSION_OPEN).add(_as_stored(fragments))
        timers = {AT: pc.subtract(due_us, EARLIEST_US), UNTIL: due_us, "of": addresses}
        StateTable(state, Name.SESSION_TIMERS).add(pa.table(timers))
        if self._has_outlines:
            spans = fragments.select([AT, NAME, "key", "start", "stop"])
            unsure = tables.repeat(True, spans.num_rows)
            StateTable(state, Name.SESSION_OUTLINES).add(spans.append_column("unsure", unsure))


def _with_closed(rows: Table, state: State) -> Table:
    return rows.append_column(_CLOSED, tables.repeat(load_progress(state).closed, rows.num_rows))


def _as_stored(rows: Table) -> Table:
    return rows.drop_columns([FORMER_KEY, _CLOSED])


def _follow(state: State, rows: Table, ends: Column) -> WatermarkState:
    """Make a partition's progress cover adopted rows, which are due at the positions `ends`."""
    progress = load_progress(state)
    progress.newest = max(progress.newest, pc.max(ends).as_py())
    if "seq" in rows.column_names:
        progress.row_count = max(progress.row_count, (pc.max(rows["seq"]).as_py() or 0) + 1)
    closed_before = pc.max(rows[_CLOSED]).as_py()
    if closed_before > progress.closed:
        progress.reopened = max(progress.reopened, closed_before)
    save_progress(state, progress)
    return progress


def _take_revisions(state: State, keys: Column, rekey: Rekey) -> Table | None:
    """Remove and return what is remembered of the input rows of these keys that may be revised."""
    table = StateTable(state, Name.REVISIONS)
    rows = table.extract(lambda stored: columns.among(remembered_keys(stored), keys))
    return rows and with_columns(rows, dict.fromkeys(("key", KEY), rekey.of(key_parts_of(rows))))


def _add_revisions(state: State, rows: Released) -> None:
    if revisions := rows.get(Name.REVISIONS):
        StateTable(state, Name.REVISIONS).add(revisions.drop_columns("key"))
