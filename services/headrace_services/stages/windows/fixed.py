"""Tumbling and sliding windows, which are numbered along a grid.

State is kept by pane: the rows of one key that belong to the same windows, numbered `first` to
`last`. A row is added to one pane however many windows overlap it, and a window's result is the
merge of its panes. Panes are addressed by `last` and then by the key's hash, so closing some
windows reads one range of the state table. Open and closed windows are the same state, so closing a
window writes nothing, and a late row only adds a pane and emits its windows again.

Whether a row is late depends only on the rows before it, and a window's revision is the number of
its late rows. So a window's last row, revision and all, does not depend on batch boundaries.

A step closes only as much as fits in memory: some windows, or a range of the hashes of one window's
keys. For a key that has been emitted, that window counts as closed. Late rows that would revise too
many windows at once wait in a backlog.

A window may have closed before the cutoff passed it: at the end of an earlier run, or under a
wrong system clock. Its revision is deferred until the cutoff passes, as its first row would
have been.
"""

from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import columns, tables
from headrace_engine.rows.tables import AS_OF, IDENTITY, Table
from headrace_engine.stages import Batch, Moment, Outcome, State
from headrace_engine.storage.keys import StateTableName
from headrace_engine.streaming.state_backend.state_table import AT, NAME, StateTable
from headrace_services.stages.watermarks import NEVER
from headrace_services.stages.windows.base import (
    FLUSH_BYTES,
    Emitted,
    WindowMachine,
    apply_tombstones,
    window_identities,
    with_output,
)
from headrace_services.stages.windows.key_migration import FormerKeys, PaneMigration
from headrace_services.stages.windows.panes import Panes
from headrace_services.stages.windows.spec import WindowSpec

_EXPANDED_ROWS_MAX = 2**19
"""The most rows that are made at once by copying panes for each of their windows."""
_DEFERRED_US = 200_000


class _Closing(NamedTuple):
    """The windows that one step emits for the first time."""

    panes: Table | None
    first: int
    last: int
    flushed_hash: int = 0
    """Unless it is 0, there is one window, and the step emits only its keys below this hash."""


class FixedWindows(WindowMachine):
    """The machine of a `<window>` with a `size`."""

    def __init__(self, spec: WindowSpec, state: State) -> None:
        super().__init__(spec, state)
        self._state = state
        self._window = Panes.of(spec, self.aggregator)
        self._grid = self._window.grid
        self._hash_bits = self._grid.slots.bits
        self._panes = StateTable(state, StateTableName.WINDOW_PANES, self._window.merge)
        self._deferred = StateTable(state, StateTableName.WINDOW_DEFERRED)
        self._former_keys = FormerKeys(state, self._grid)
        self.key_migration = PaneMigration(self._grid)

    def _address(self, window: int) -> int:
        """Return the least address of the panes whose last window is this one."""
        return window << self._hash_bits

    def step(self, batch: Batch, moment: Moment) -> Outcome:
        tracker = self.tracker
        progress = tracker.progress
        outcome = Outcome()
        tracker.begin(moment, batch)
        late = self._through_backlog(self._add(batch, outcome, moment))
        # Closing has a fixed cost. To defer it is as if this batch were part of the next.
        is_deferred = moment.may_defer and not progress.flushed_hash
        cutoff_us = None if is_deferred else tracker.cutoff_us
        passed = None if cutoff_us is None else self._grid.ended(cutoff_us)

        emitted: list[Emitted] = []
        due_until = self._last_begun if moment.final else max(tracker.passed, passed or NEVER)
        to_revise = self._due_revisions(late, due_until)
        if to_revise:
            emitted += self._revise(to_revise, moment)

        last_due = max(self._last_begun, progress.newest if moment.final else passed or NEVER)
        if last_due > progress.closed:
            emitted += self._close(self._next_closing(last_due, moment), moment)
        outcome.more = progress.closed < last_due or progress.backlog > 0

        tracker.end(progress.closed, passed, moment)
        if is_deferred:
            outcome.wake_us = _DEFERRED_US
        elif moment.quiet_us is not None:
            outcome.wake_us = self._wake_us(due_until)
        return with_output(outcome, emitted)

    @property
    def _last_begun(self) -> int:
        """The last window that has been emitted for all keys, or for some."""
        progress = self.tracker.progress
        return progress.closed + bool(progress.flushed_hash)

    def _add(self, batch: Batch, outcome: Outcome, moment: Moment) -> Table | None:
        """Store a batch as panes and advance the watermark.

        Return the closed windows that have new panes, as a `key` and a range from `first` to `last`.
        """
        progress = self.tracker.progress
        if not progress.backlog:
            self._panes.expire(progress.expired)
            self._former_keys.expire(progress.expired)
        first_us = self._grid.end_us(progress.expired) if progress.expired >= 0 else NEVER
        admitted = self.admit(batch, first_us, outcome, moment)
        watermarks = self.tracker.advance(batch, outcome.refused)
        delay_us = self.tracker.delay_us
        parts = []
        if admitted.tombstones:
            parts.append(self._window.start(admitted.tombstones, None, delay_us, self._last_begun))
        if admitted.rows:
            parts.append(self._window.start(admitted.rows, watermarks, delay_us, self._last_begun))
        if not parts:
            return None
        panes = tables.concat_unmarked(parts)
        self._panes.add(panes)
        progress.newest = max(progress.newest, pc.max(panes["last"]).as_py())
        late = panes.filter(pc.less_equal(panes["first"], self._last_begun))
        if not late:
            return None
        hashes = pc.bit_wise_and(late[AT], self._address(1) - 1)
        closed = pc.add(pc.less(hashes, progress.flushed_hash).cast(pa.int64()), progress.closed)
        last = pc.min_element_wise(late["last"], closed)
        ranges = pa.table({"key": late["key"], "first": late["first"], "last": last})
        return ranges.filter(pc.less_equal(late["first"], last))

    def _through_backlog(self, late: Table | None) -> Table | None:
        """Return as many late ranges as one step can revise, and store the others for later steps."""
        progress = self.tracker.progress
        if late:
            count = max(_EXPANDED_ROWS_MAX // self._grid.overlap, 1)
            if late.num_rows > count:
                late = late.sort_by("key")
            for start in range(count, late.num_rows, count):
                self._state.put(
                    _backlog_key(progress.backlog), tables.pack(late.slice(start, count))
                )
                progress.backlog += 1
            return late.slice(0, count)
        if not progress.backlog:
            return None
        progress.backlog -= 1
        key = _backlog_key(progress.backlog)
        stored = self._state.get([key])[key]
        self._state.delete(key)
        return tables.unpack(stored)

    def _wake_us(self, due_until: int) -> int | None:
        """Return how much more quiet it takes for a deferred revision or the next window to be due."""
        deferred = self._deferred.first_from(self._address(max(due_until + 1, 0)))
        upcoming = self._next_open() if deferred is None else deferred >> self._hash_bits
        if upcoming is None:
            return None
        return self.tracker.wake_us(self._grid.end_us(upcoming))

    def _due_revisions(self, late: Table | None, due_until: int) -> Table | None:
        """Return the windows to revise now, as a `key` and a range from `first` to `last`.

        They are the windows up to `due_until` among these late ones, and those of earlier
        batches. The revisions of later windows are deferred.
        """
        if due_until >= self._last_begun and self._deferred.is_empty:
            return late
        due = None
        if due_until >= 0:
            due = self._deferred.between(0, self._address(due_until + 1) - 1)
        if due:
            self._deferred.delete(due)
        if not late:
            return due
        indices, numbers = columns.expand_ranges(late["first"], pc.add(late["last"], 1))
        keys = late["key"].take(indices)
        windows = pa.table(
            {
                "key": keys,
                "first": numbers,
                "last": numbers,
                AT: self._grid.slots.address(numbers, columns.hashes(keys)),
                NAME: columns.joined(numbers, keys),
            }
        )
        is_due = pc.less_equal(numbers, due_until)
        self._deferred.put(windows.filter(pc.and_not(columns.is_last(windows[NAME]), is_due)))
        return (
            tables.concat_unmarked([due, windows.filter(is_due)]) if due else windows.filter(is_due)
        )

    def _next_open(self) -> int | None:
        """Return the first window that has not closed and may have a row."""
        first = self.tracker.progress.closed + 1
        at = self._panes.first_from(self._address(max(first, 0)))
        if at is None:
            return None
        return max((at >> self._hash_bits) - self._grid.overlap + 1, first)

    def _next_closing(self, last_due: int, moment: Moment) -> _Closing:
        """Choose what fits in memory of the windows up to `last_due`: some, or some keys of one."""
        overlap = self._grid.overlap
        first = self._next_open()
        if first is None or first > last_due:
            return _Closing(None, last_due, last_due)
        start = self.tracker.progress.flushed_hash
        budget_bytes = FLUSH_BYTES // moment.partitions
        reach = self._panes.reach(self._address(first), budget_bytes)
        last = last_due if reach is None else min(last_due, (reach >> self._hash_bits) - overlap)
        if last >= first and not start:
            panes = self._panes.between(self._address(first), self._address(last + overlap) - 1)
            return _Closing(panes, first, last)

        hash_count = self._address(1)
        slots = range(self._address(first), self._address(first + overlap), hash_count)
        size_bytes = self._panes.extent(slots.start, slots.stop - 1).size_bytes
        width = min(hash_count * budget_bytes // max(size_bytes, 1) + 1, hash_count - start)
        panes = self._panes.in_ranges(range(slots.start + start, slots.stop, hash_count), width)
        return _Closing(panes, first, first, (start + width) % hash_count)

    def _close(self, closing: _Closing, moment: Moment) -> list[Emitted]:
        """Emit windows until they fill a batch, as few panes may make many, and note how far that was."""
        progress = self.tracker.progress
        progress.flushed_hash = closing.flushed_hash
        progress.closed = closing.last - bool(closing.flushed_hash)
        emitted: list[Emitted] = []
        if not closing.panes:
            return emitted
        revised = None if moment.is_last else False
        size_bytes = 0
        for part in _by_window(apply_tombstones(closing.panes), closing.first, closing.last):
            if size_bytes >= FLUSH_BYTES // moment.partitions:
                progress.closed = pc.min(part["w"]).as_py() - 1
                break
            emitted.append(self._finish(part, revised, moment))
            size_bytes += emitted[-1].rows.get_total_buffer_size()
        return emitted

    def _revise(self, late: Table, moment: Moment) -> Iterator[Emitted]:
        """Emit again each closed window of a `key` in `late`, from its `first` to its `last`."""
        stops = pc.add(late["last"], 1)
        indices, numbers = columns.expand_ranges(late["first"], stops)
        touched = pc.unique(columns.joined(numbers, late["key"].take(indices)))

        # A window's panes are addressed by their last window, which may be a later one.
        indices, numbers = columns.expand_ranges(
            late["first"], pc.add(stops, self._grid.overlap - 1)
        )
        key_hashes = columns.hashes(late["key"]).take(indices)
        panes = self._panes.find(self._grid.slots.address(numbers, key_hashes))
        first = pc.min(late["first"]).as_py()
        for part in _by_window(apply_tombstones(panes), first, pc.max(late["last"]).as_py()):
            wanted = part.filter(columns.among(columns.joined(part["w"], part["key"]), touched))
            if wanted:
                yield self._finish(wanted, True, moment)

    def _finish(self, state: Table, revised: bool | None, moment: Moment) -> Emitted:
        """Emit the windows of this state. `revised` is None if they can never be revised."""
        results = self._window.finish(state, moment.variables)
        flags = pa.repeat(pa.scalar(revised, pa.bool_()), results.num_rows)
        starts_us, ends_us = self._grid.bounds_us(results["w"])
        emitted = self.emit(results, starts_us, ends_us, flags, moment)
        former = self._former_keys.take(results["key"], results["w"])
        if not former:
            return emitted
        keys, numbers = former
        starts_us, _ = self._grid.bounds_us(numbers)
        replaced = {IDENTITY: window_identities(keys, starts_us, moment), AS_OF: starts_us}
        return Emitted(
            emitted.rows, tables.concat_unmarked([emitted.retracted, pa.table(replaced)])
        )


def _backlog_key(number: int) -> str:
    return f"{StateTableName.WINDOW_BACKLOG}/{number}"


def _by_window(panes: Table, low: int, high: int) -> Iterator[Table]:
    """Copy each pane for each of its windows from `low` to `high`, whose number becomes `w`.

    The copies come in parts of bounded size, in the order of their windows.
    """
    starts = pc.max_element_wise(panes["first"], low)
    stops = pc.add(pc.min_element_wise(panes["last"], high), 1)
    sizes = pc.max_element_wise(pc.subtract(stops, starts), 0)
    total = pc.sum(sizes).as_py()
    if not total:
        return
    if pc.min(sizes).as_py() == 0:
        yield from _by_window(panes.filter(pc.greater(sizes, 0)), low, high)
    elif total == panes.num_rows:
        yield panes.append_column("w", starts)
    elif total <= _EXPANDED_ROWS_MAX:
        indices, numbers = columns.expand_ranges(starts, stops)
        yield panes.take(indices).append_column("w", numbers)
    else:
        low = pc.min(starts).as_py()
        high = pc.max(stops).as_py() - 1
        middle = (low + high) // 2
        yield from _by_window(panes, low, middle)
        yield from _by_window(panes, middle + 1, high)
