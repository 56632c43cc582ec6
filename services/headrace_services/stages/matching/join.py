"""The machine of `<join>`, a symmetric interval join.

The left side is the pipeline's own stream, and the right side is the other stream. Both are kept in
state tables, addressed by time and key. A new row is looked up in the other side's table, so a pair
is emitted when its second row comes. A row expires once the cutoff has passed its time by
`within`, and the allowed lateness is over. When an input row is revised or retracted, the pairs
that its old version was in are retracted.

In a left join, a left row with no partner also waits in a third table, which is addressed by its
deadline: its time plus `within`. When the cutoff passes the deadline, the row is emitted alone.
That row is retracted if a late partner comes after all.

A stored row has the user's columns (see `columns.wrap`), those of `_LOCATION`, and `revised` if
the input row had the hidden column of that name. Its `UNTIL` is its deadline.
"""

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from headrace_engine.growth_quota import GrowthQuota
from headrace_engine.rows import columns, null_padding, tables
from headrace_engine.rows.columns import EARLIEST_US, keys_of
from headrace_engine.rows.tables import (
    ARRIVED,
    AS_OF,
    IDENTITY,
    INPUT_ORDER,
    REVISED,
    Column,
    Table,
)
from headrace_engine.stages import Batch, Machine, Moment, Outcome, State
from headrace_engine.storage.keys import StateTableName
from headrace_engine.streaming.state_backend.revisions import Revisions
from headrace_engine.streaming.state_backend.state_table import AT, NAME, UNTIL, StateTable
from headrace_services.stages.keys import inputs_of, times_us
from headrace_services.stages.matching.key_migration import JoinMigration, UnitedPairs
from headrace_services.stages.matching.pairing import (
    ColumnPair,
    as_column,
    has_key,
    near,
    without_partner,
)
from headrace_services.stages.timers import Fired, Frontier, fire
from headrace_services.stages.timing import WatermarkPolicy
from headrace_services.stages.watermarks import NEVER, WatermarkTracker, with_watermarks

_FLUSH_BYTES = 16 * 2**20
"""About how many bytes of waiting rows one step emits."""
_SLOT_MIN_US = 1000
_LOCATION = ("key", "t_us", "id", AS_OF, AT, NAME, UNTIL)
"""The columns that it takes to find a stored row's pairs, and to delete the row."""


class _Side:
    """The state of one of the two inputs."""

    def __init__(self, state: State, name: str, index: int) -> None:
        self.index = index
        self.rows = StateTable(state, name)
        self.revisions = Revisions(state, f"{name} {StateTableName.REVISIONS}")


class _Changes(Struct):
    """What a batch does to one side."""

    withdrawn: Table | None = None
    """The locations of the stored rows that are revised or retracted."""
    added: Table | None = None
    """The new rows, in their stored form."""


class _Pairs(NamedTuple):
    """Stored rows of both sides, of which those with the same index are partners."""

    left: Table
    right: Table


class JoinMachine(Machine):
    """Pairs the rows of two streams that have the same key and are close in time."""

    def __init__(
        self,
        state: State,
        *,
        on: Sequence[ColumnPair],
        time: ColumnPair,
        within_s: float | None,
        name: str,
        is_left_join: bool,
        watermark: WatermarkPolicy,
    ) -> None:
        left_key, right_key = zip(*on, strict=True)
        left_time, right_time = time
        self.inputs = inputs_of(left_key, left_time)
        self.other_inputs = inputs_of(right_key, right_time)
        self._name = name
        self._tracker = WatermarkTracker(state, watermark)
        self._within_us = None if within_s is None else round(within_s * 1e6)
        slot_us = None if self._within_us is None else max(self._within_us, _SLOT_MIN_US)
        self._slots = columns.Slots(slot_us)
        self._left = _Side(state, StateTableName.JOIN_LEFT, 0)
        self._right = _Side(state, StateTableName.JOIN_RIGHT, 1)
        self._waiting = StateTable(state, StateTableName.JOIN_WAITING) if is_left_join else None
        self._united = UnitedPairs(state)
        self.key_migration = JoinMigration((left_key, right_key), self._slots, self._within_us)

    def survey(self, batch: Batch) -> Batch:
        return with_watermarks(batch)

    def step(self, batch: Batch, moment: Moment) -> Outcome:
        tracker = self._tracker
        progress = tracker.progress
        outcome = Outcome()
        tracker.begin(moment, batch)
        self._reopen(moment)
        left = self._admit(batch, self._left, outcome.refused, moment)
        right = _Changes()
        if batch.other:
            right = self._admit(batch.other, self._right, outcome.refused_other, moment)
        self._advance_watermark(moment)

        undone_by_left = self._pairs_for_left(left.withdrawn)
        undone_by_right = self._pairs_for_right(right.withdrawn)
        for side, changes in (self._left, left), (self._right, right):
            if changes.withdrawn:
                side.rows.delete(changes.withdrawn)
            side.rows.expire(progress.expired)

        # In this order, a pair of two new rows is found exactly once.
        new_by_right = self._pairs_for_right(right.added, moment.quota)
        if united := self._united.after(new_by_right, (left.withdrawn, right.withdrawn)):
            new_by_right = _Pairs(*united)
        if right.added:
            self._right.rows.add(right.added)
        new_by_left = self._pairs_for_left(left.added, moment.quota)
        if left.added:
            self._left.rows.add(_with_key(left.added))

        output = [self._output(*pairs, moment) for pairs in (new_by_right, new_by_left) if pairs]
        retracted = [
            _identities(*pairs, moment) for pairs in (undone_by_left, undone_by_right) if pairs
        ]
        closed_us = max(progress.closed, tracker.cutoff_us or NEVER)
        if self._waiting:
            unmatched = []
            if undone_by_right:
                unmatched.append(_except(undone_by_right.left, left.withdrawn))
            if left.added:
                unmatched.append(_except(left.added, new_by_left.left if new_by_left else None))
            alone, closed_us = self._wait(unmatched, left.withdrawn, closed_us, outcome, moment)
            if alone:
                output.append(self._output(alone, None, moment))
            retracted += self._no_longer_alone(new_by_right, left.withdrawn, moment)

        tracker.end(closed_us, tracker.cutoff_us, moment)
        outcome.rows = tables.concat_unmarked(output or [tables.table_of([], 0)])
        if retracted:
            outcome.gone = _not_revised(tables.concat_unmarked(retracted), outcome.rows)
        return outcome

    def _reopen(self, moment: Moment) -> None:
        """If more has closed than the cutoff has passed, let new rows wait there again."""
        progress = self._tracker.progress
        before = Frontier(progress.closed, progress.flushed_hash)
        if self._tracker.reopen(moment) and self._waiting:
            # The rows up to there have been emitted, and must not be emitted a second time.
            self._waiting.expire(progress.closed - 1)
            fired = Fired(None, Frontier(progress.closed), more=True)
            while fired.more:
                stop_us = before.position + bool(before.hash)
                fired = fire(self._waiting, _hashes, fired.frontier, stop_us, _FLUSH_BYTES)
                if timers := fired.timers:
                    is_emitted = before.has_passed(timers[UNTIL], _hashes(timers))
                    self._waiting.delete(timers.filter(is_emitted))

    def _advance_watermark(self, moment: Moment) -> None:
        # A side with a backlog may yet bring older rows, so it holds the watermark back.
        progress = self._tracker.progress
        watermarks_us = progress.input_watermarks_us
        lagging = [
            time_us
            for time_us, is_behind in zip(watermarks_us, moment.behind, strict=True)
            if is_behind
        ]
        progress.watermark_us = max(progress.watermark_us, min(lagging, default=max(watermarks_us)))

    def _admit(
        self, batch: Batch, side: _Side, refused: dict[int, str], moment: Moment
    ) -> _Changes:
        """Return what a batch changes on one side, and add its dead letters to `refused`."""
        progress = self._tracker.progress
        added = None
        locations = {}
        if batch.rows.num_rows:
            added = self._as_stored(batch, moment)
            first_us = NEVER if self._within_us is None else progress.expired + 1
            refused |= self._tracker.refusals(times_us(batch.inputs), first_us)
            # The prefix keeps these apart from the addresses and names that `Revisions` has itself.
            locations = {f"was {n}": added[n] for n in _LOCATION if n in added.column_names}
            added = tables.without(added, refused)
            if side is self._right:
                added = _with_key(added)
        latest_us = with_watermarks(batch).latest_us
        if latest_us is not None:
            watermarks_us = progress.input_watermarks_us
            watermarks_us[side.index] = max(watermarks_us[side.index], latest_us)
        withdrawn = side.revisions.swap(batch.rows, locations, batch.gone, moment)
        if withdrawn:
            withdrawn = pa.table({name: withdrawn[f"was {name}"] for name in _LOCATION})
            withdrawn = withdrawn.filter(pc.greater_equal(withdrawn[AT], 0))
        return _Changes(withdrawn, added)

    def _as_stored(self, batch: Batch, moment: Moment) -> Table:
        """Put a batch's rows in their stored form, each with an id that is unique over partitions."""
        progress = self._tracker.progress
        rows = batch.rows
        count = rows.num_rows
        keys = keys_of(batch.inputs)
        times = times_us(batch.inputs)
        numbers = pa.arange(progress.row_count, progress.row_count + count)
        progress.row_count += count
        ids = pc.add(pc.multiply(numbers, moment.partitions), moment.partition).cast(pa.string())
        at = self._slots.address(self._slots.of(times), columns.hashes(keys))
        stored = {
            "key": pc.if_else(has_key(batch.inputs), keys, None),
            "t_us": times,
            "id": ids,
            AS_OF: times,
            AT: at,
        }
        if self._within_us is None:
            stored[UNTIL] = pa.nulls(count, pa.int64())
        else:
            stored[UNTIL] = pc.add(times, self._within_us)
        if IDENTITY in rows.column_names:
            stored["id"] = pc.coalesce(rows[IDENTITY], ids)
            stored[AS_OF] = pc.coalesce(rows[AS_OF], times)
        if REVISED in rows.column_names:
            stored[NAME] = columns.joined(stored["id"], at)
            stored["revised"] = rows[REVISED]
        return pa.table(
            columns.wrap(null_padding.marked(rows), [ARRIVED, INPUT_ORDER, null_padding.MARK])
            | stored
        )

    def _pairs_for_left(
        self, rows: Table | None, quota: GrowthQuota | None = None
    ) -> _Pairs | None:
        """Pair some left rows with their stored partners."""
        found = near(self._right.rows, self._slots, rows, self._within_us, quota) if rows else None
        return _Pairs(rows.take(found.indices), found.stored) if rows and found else None

    def _pairs_for_right(
        self, rows: Table | None, quota: GrowthQuota | None = None
    ) -> _Pairs | None:
        """Pair some right rows with their stored partners."""
        found = near(self._left.rows, self._slots, rows, self._within_us, quota) if rows else None
        return _Pairs(found.stored, rows.take(found.indices)) if rows and found else None

    def _wait(
        self,
        unmatched: list[Table],
        withdrawn: Table | None,
        closed_us: int,
        outcome: Outcome,
        moment: Moment,
    ) -> tuple[Table | None, int]:
        """Make unmatched left rows wait, and take out those whose deadline is before `closed_us`.

        Return the rows to emit alone, and `closed_us`, which the end of the input moves further,
        and too many rows less far.
        Set `more` and `wake_us` in the outcome.
        """
        waiting = self._waiting
        assert waiting
        progress = self._tracker.progress
        if withdrawn:
            waiting.delete(_by_deadline(withdrawn))
        due = []
        start = Frontier(progress.closed, progress.flushed_hash)
        for rows in filter(None, unmatched):
            hashes = _hashes(_by_deadline(rows)) if start.hash else None
            is_late = start.has_passed(rows[UNTIL], hashes)
            late = rows.filter(is_late)
            due.append(tables.with_column(late, "revised", tables.repeat(True, late.num_rows)))
            waiting.put(_by_deadline(rows.filter(pc.invert(is_late))))
            progress.newest = max(progress.newest, pc.max(rows[UNTIL]).as_py() + 1)

        if moment.final:
            closed_us = max(closed_us, progress.newest)
        size_bytes = _FLUSH_BYTES // moment.partitions
        ended, frontier, outcome.more = fire(waiting, _hashes, start, closed_us, size_bytes)
        closed_us, progress.flushed_hash = frontier
        if ended:
            due.append(tables.with_column(ended, AT, ended["home"]).sort_by("t_us"))
        waiting.expire(closed_us - 1)
        if moment.quiet_us is not None:
            next_deadline = waiting.first_from(max(closed_us - EARLIEST_US, 0))
            if next_deadline:
                outcome.wake_us = self._tracker.wake_us(next_deadline + EARLIEST_US + 1)

        candidates = tables.concat_unmarked(due) if due else None
        if not candidates:
            return None, closed_us
        # A row stays in the waiting table when a partner comes, so look for partners once more.
        candidates = candidates.filter(columns.is_last(candidates["id"]))
        alone = without_partner(self._right.rows, self._slots, candidates, self._within_us)
        return alone, closed_us

    def _no_longer_alone(
        self, new_by_right: _Pairs | None, withdrawn: Table | None, moment: Moment
    ) -> list[Table]:
        """Return retractions for the left rows that may have been emitted alone, and that now have
        a partner or have been withdrawn."""
        progress = self._tracker.progress
        partnered = None
        if new_by_right:
            ever_closed_us = max(progress.closed + bool(progress.flushed_hash), progress.reopened)
            partnered = new_by_right.left.filter(pc.less(new_by_right.left[UNTIL], ever_closed_us))
        return [_identities(rows, None, moment) for rows in (partnered, withdrawn) if rows]

    def _output(self, left: Table, right: Table | None, moment: Moment) -> Table:
        """Build the output rows for pairs, or for left rows alone if `right` is None."""
        rows = null_padding.from_state(columns.unwrap(left))
        partners = null_padding.from_state(columns.unwrap(right)) if right else None
        output = tables.columns_of(rows)
        output[null_padding.MARK] = null_padding.marks_of_pairs(rows, self._name, partners)
        if partners:
            output[self._name] = as_column(partners)
            output[ARRIVED] = pc.max_element_wise(output[ARRIVED], partners[ARRIVED])
        else:
            output[self._name] = pa.nulls(left.num_rows)

        # An output row may be revised if either input row may be, or if a partner may yet come.
        flags = [
            side["revised"] for side in (left, right) if side and "revised" in side.column_names
        ]
        if not right and not moment.is_last:
            flags.append(tables.repeat(False, left.num_rows))
        if flags:
            greatest = pc.max_element_wise(*(flag.cast(pa.int8()) for flag in flags))
            revised = greatest.cast(pa.bool_())
            identities = _identities(left, right, moment)
            for name in IDENTITY, AS_OF:
                output[name] = pc.if_else(pc.is_valid(revised), identities[name], None)
            output[REVISED] = revised
        return pa.table(output)


def _identities(left: Table, right: Table | None, moment: Moment) -> Table:
    """Return the hidden columns by which later stages know each output row."""
    names = columns.joined(moment.name[:8], left["id"], right["id"] if right else "")
    return pa.table({IDENTITY: names, AS_OF: left[AS_OF]})


def _not_revised(retracted: Table, output: Table) -> Table | None:
    """Return the distinct retractions that no row of the step's output replaces."""
    retracted = retracted.filter(columns.is_last(retracted[IDENTITY]))
    if IDENTITY in output.column_names:
        is_revised = columns.among(retracted[IDENTITY], output[IDENTITY])
        retracted = retracted.filter(pc.invert(is_revised))
    return retracted or None


def _with_key(rows: Table) -> Table:
    """Drop the rows whose key has a NULL in it, which can be nobody's partner."""
    return rows.filter(pc.is_valid(rows["key"]))


def _except(rows: Table, others: Table | None) -> Table:
    return rows.filter(pc.invert(columns.among(rows["id"], others["id"]))) if others else rows


def _hashes(waiting: Table) -> Column:
    return columns.hashes(waiting[NAME])


def _by_deadline(rows: Table) -> Table:
    """Address left rows for the waiting table. `home` keeps their address in the left table."""
    address: dict[str, Column] = {
        "home": rows[AT],
        AT: pc.subtract(rows[UNTIL], EARLIEST_US),
        NAME: columns.joined(rows["id"], rows[UNTIL]),
    }
    return pa.table(tables.columns_of(rows) | address)
