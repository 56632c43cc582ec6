"""The step of a join. Both sides are kept, and a pair is emitted when its second row comes.

In a left join, a row with no partner waits until the clock has passed it by `within`. It is then
emitted alone, and retracted if a partner comes after all.
"""

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import tables
from headrace_engine.rows.tables import ARRIVED, AS_OF, IDENTITY, PLACE, REVISED, Column, Table
from headrace_engine.stages import Batch, Machine, Moment, Outcome, State
from headrace_engine.storage.keys import StateTableName
from headrace_engine.streaming.state_backend import columns
from headrace_engine.streaming.state_backend.columns import EARLIEST_US, keys_of
from headrace_engine.streaming.state_backend.revisions import Revisions
from headrace_engine.streaming.state_backend.state_table import AT, NAME, UNTIL, StateTable
from headrace_services.stages.keys import inputs_of, times_us
from headrace_services.stages.matching.elements import Join
from headrace_services.stages.matching.pairing import as_column, has_key, near
from headrace_services.stages.watermarks import NEVER, WatermarkTracker, with_clock

_FLUSH_BYTES = 16 * 2**20
_LOCATION = ("key", "t_us", "id", AS_OF, AT, NAME, UNTIL)
"""A stored row has these, the user's columns, and `revised` as the hidden column of that name is."""


class _Side:
    def __init__(self, state: State, name: str) -> None:
        self.rows, self.revisions = (
            StateTable(state, name),
            Revisions(state, f"{name} {StateTableName.REVISIONS}"),
        )


class Joining(Machine):
    def __init__(self, stage: Join, state: State) -> None:
        times = stage.times[0] if stage.times else ("", "")
        self.inputs, self.other_inputs = map(inputs_of, zip(*stage.on, strict=True), times)
        self._stage, self._clock = stage, WatermarkTracker(state, stage)
        self._within_us = None if stage.within is None else round(stage.within * 1e6)
        self._slots = columns.Slots(None if self._within_us is None else max(self._within_us, 1000))
        self._left, self._right = (
            _Side(state, StateTableName.JOIN_LEFT),
            _Side(state, StateTableName.JOIN_RIGHT),
        )
        self._waiting = (
            StateTable(state, StateTableName.JOIN_WAITING) if stage.type == "left" else None
        )

    def survey(self, batch: Batch) -> Batch:
        return with_clock(batch)

    def step(self, batch: Batch, moment: Moment) -> Outcome:
        clock, marks, outcome = self._clock, self._clock.marks, Outcome()
        clock.begin(moment, batch)
        edge_before = marks.edge
        if clock.reopen(moment) and self._waiting:
            # These have been emitted, and are only waiting to expire.
            self._waiting.expire(marks.edge - 1)
            if emitted := self._waiting.between(0, edge_before - 1 - EARLIEST_US):
                self._waiting.delete(emitted)
        old_left, left = self._admit(batch, 0, outcome.refused, moment)
        old_right, right = (
            self._admit(batch.other, 1, outcome.refused_other, moment)
            if batch.other
            else (None, None)
        )
        # A side with a backlog may yet bring older rows, so the other's time says nothing of it.
        lagging = [
            time for time, is_behind in zip(marks.clocks, moment.behind, strict=True) if is_behind
        ]
        marks.clock = max(marks.clock, min(lagging, default=max(marks.clocks)))

        undone = [self._pairs(old_left, self._right), _flipped(self._pairs(old_right, self._left))]
        for side, old in (self._left, old_left), (self._right, old_right):
            if old:
                side.rows.delete(old)
            side.rows.expire(marks.horizon)
        by_right = _flipped(self._pairs(right, self._left))
        if right:
            self._right.rows.add(right)
        by_left = self._pairs(left, self._right)
        if left:
            self._left.rows.add(left.filter(pc.is_valid(left["key"])))
        made = [self._rows(*pair, moment) for pair in (by_right, by_left) if pair]
        lost = [_named(*pair, moment) for pair in undone if pair]
        edge = max(marks.edge, clock.watermark_us or NEVER)
        if self._waiting:
            bereft = undone[1] and _apart_from(undone[1][0], old_left)
            alone = [
                rows
                for rows in (bereft, left and _apart_from(left, by_left and by_left[0]))
                if rows
            ]
            due, edge = self._wait(alone, old_left, edge, outcome, moment)
            made += [self._rows(due, None, moment)] if due else []
            closed = max(marks.edge, marks.reopened)
            found = by_right and by_right[0].filter(pc.less(by_right[0][UNTIL], closed))
            lost += [_named(rows, None, moment) for rows in (found, old_left) if rows]
        clock.end(edge, clock.watermark_us, moment)
        outcome.rows = tables.concat(made or [tables.table_of([], 0)])
        if lost:
            gone = tables.concat(lost)
            gone = gone.filter(columns.is_last(gone[IDENTITY]))
            if IDENTITY in outcome.rows.column_names:
                gone = gone.filter(pc.invert(columns.among(gone[IDENTITY], outcome.rows[IDENTITY])))
            outcome.gone = gone or None
        return outcome

    def _admit(
        self, batch: Batch, side: int, refused: dict[int, str], moment: Moment
    ) -> tuple[Table | None, Table | None]:
        """The stored rows to take back, and the new ones in that form."""
        rows, marks, new = batch.rows, self._clock.marks, None
        if count := rows.num_rows:
            keys, times = keys_of(batch.inputs), times_us(batch.inputs)
            refused |= self._clock.refusals(
                times, NEVER if self._within_us is None else marks.horizon + 1
            )
            numbers = pc.multiply(pa.arange(marks.rows, marks.rows + count), moment.partitions)
            ids = pc.add(numbers, moment.partition).cast(pa.string())
            marks.rows += count
            at = self._slots.address(self._slots.of(times), columns.hashes(keys))
            own = {
                "key": pc.if_else(has_key(batch.inputs), keys, None),
                "t_us": times,
                "id": ids,
                AS_OF: times,
                AT: at,
            }
            own[UNTIL] = (
                pa.nulls(count, pa.int64())
                if self._within_us is None
                else pc.add(times, self._within_us)
            )
            if IDENTITY in rows.column_names:
                own |= {
                    "id": pc.coalesce(rows[IDENTITY], ids),
                    AS_OF: pc.coalesce(rows[AS_OF], times),
                }
            if REVISED in rows.column_names:
                own |= {NAME: columns.joined(own["id"], at), "revised": rows[REVISED]}
            new = pa.table(columns.wrap(rows, [ARRIVED, PLACE]) | own)
        if (latest_us := with_clock(batch).latest_us) is not None:
            marks.clocks[side] = max(marks.clocks[side], latest_us)
        notes = {name: new[name] for name in _LOCATION if name in new.column_names} if new else {}
        # `Revisions` has addresses and names of its own.
        notes = {f"was {name}": values for name, values in notes.items()}
        old = (self._left, self._right)[side].revisions.swap(rows, notes, batch.gone, moment)
        old = old and pa.table({name: old[f"was {name}"] for name in _LOCATION})
        new = new and tables.without(new, refused)
        return old and old.filter(pc.greater_equal(old[AT], 0)), new and (
            new.filter(pc.is_valid(new["key"])) if side else new
        )

    def _pairs(self, rows: Table | None, others: _Side) -> tuple[Table, Table] | None:
        found = rows and near(others.rows, self._slots, rows, self._within_us)
        return (rows.take(found[0]), found[1]) if rows and found else None

    def _wait(
        self,
        alone: list[Table],
        withdrawn: Table | None,
        edge: int,
        outcome: Outcome,
        moment: Moment,
    ) -> tuple[Table | None, int]:
        """The rows that have waited in vain, and how far that has been settled."""
        waiting, marks = self._waiting, self._clock.marks
        assert waiting
        if withdrawn:
            waiting.delete(_by_deadline(withdrawn))
        due = []
        for rows in alone:
            is_late = pc.less(rows[UNTIL], marks.edge)
            late = rows.filter(is_late)
            due.append(tables.with_column(late, "revised", tables.repeat(True, late.num_rows)))
            waiting.put(_by_deadline(rows.filter(pc.invert(is_late))))
            marks.newest = max(marks.newest, pc.max(rows[UNTIL]).as_py() + 1)
        low = max(marks.edge - EARLIEST_US, 0)
        if moment.final:
            reach = waiting.reach(low, _FLUSH_BYTES)
            edge = max(edge, marks.newest if reach is None else reach + EARLIEST_US)
            outcome.more = edge < marks.newest
        if ended := waiting.between(low, edge - 1 - EARLIEST_US):
            due.append(tables.with_column(ended, AT, ended["home"]).sort_by("t_us"))
        waiting.expire(edge - 1)
        if moment.quiet_us is not None and (
            first := waiting.first_from(max(edge - EARLIEST_US, 0))
        ):
            outcome.wake_us = self._clock.wake_us(first + EARLIEST_US + 1)
        if not (due and (rows := tables.concat(due))):
            return None, edge
        matched = self._pairs(rows := rows.filter(columns.is_last(rows["id"])), self._right)
        return _apart_from(rows, matched and matched[0]), edge

    def _rows(self, left: Table, right: Table | None, moment: Moment) -> Table:
        made = tables.columns_of(columns.unwrap(left))
        made[self._stage.name] = (
            as_column(columns.unwrap(right)) if right else pa.nulls(left.num_rows)
        )
        if right:
            made[ARRIVED] = pc.max_element_wise(made[ARRIVED], columns.unwrap(right)[ARRIVED])
        flags = [
            side["revised"] for side in (left, right) if side and "revised" in side.column_names
        ]
        flags += [] if right or moment.is_last else [tables.repeat(False, left.num_rows)]
        if flags:
            revised = pc.max_element_wise(*(flag.cast(pa.int8()) for flag in flags)).cast(
                pa.bool_()
            )
            named = _named(left, right, moment)
            made |= {
                name: pc.if_else(pc.is_valid(revised), named[name], None)
                for name in (IDENTITY, AS_OF)
            }
            made[REVISED] = revised
        return pa.table(made)


def _named(left: Table, right: Table | None, moment: Moment) -> Table:
    names = columns.joined(moment.name[:8], left["id"], right["id"] if right else "")
    return pa.table({IDENTITY: names, AS_OF: left[AS_OF]})


def _flipped(pair: tuple[Table, Table] | None) -> tuple[Table, Table] | None:
    return (pair[1], pair[0]) if pair else None


def _apart_from(rows: Table, others: Table | None) -> Table:
    return rows.filter(pc.invert(columns.among(rows["id"], others["id"]))) if others else rows


def _by_deadline(rows: Table) -> Table:
    own: dict[str, Column] = {"home": rows[AT], AT: pc.subtract(rows[UNTIL], EARLIEST_US)}
    return pa.table(tables.columns_of(rows) | own | {NAME: columns.joined(rows["id"], rows[UNTIL])})
