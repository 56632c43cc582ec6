"""Which rows say nothing about the present: those older than their key's newest, and those from the
far future. An alert leaves them out, and passes them on like any other.

A row's verdict depends only on its arrival and on the rows before it, so batches make no difference.
"""

from collections.abc import Collection

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import tables
from headrace_engine.rows.tables import ARRIVED, AS_OF, REVISED, Column, Table
from headrace_engine.stages import Batch, Moment, Outcome, State
from headrace_engine.storage.keys import StateKey, StateTableName
from headrace_engine.streaming.observer_operator import NOTES
from headrace_engine.streaming.state_backend import columns
from headrace_engine.streaming.state_backend.columns import keys_of
from headrace_engine.streaming.state_backend.state_table import AT, NAME, UNTIL, StateTable
from headrace_engine.system_clock import AHEAD_MAX_US
from headrace_services.alerting.element import Alert
from headrace_services.stages.keys import times_us
from headrace_services.stages.watermarks import NEVER

OLD, FUTURE = 1, 2
"""The verdicts on a row that is left out. One that counts has 0."""
_DAY_US = 86_400_000_000
"""No time zone puts a time further ahead."""
_YEAR_US = 366 * _DAY_US


def is_outdated(time_us: int, arrived_us: int, newest_us: int) -> bool:
    """Whether a row is older than the newest, and that is not itself wrong.

    A newest time that lies ahead of the system clock yields to a row that does not. If it is less
    than a day ahead, it may only be in another time zone, and yields only to a row of the last day.
    """
    if time_us >= newest_us:
        return False
    if newest_us <= arrived_us + AHEAD_MAX_US or time_us > arrived_us + AHEAD_MAX_US:
        return True
    return newest_us <= arrived_us + _DAY_US and time_us < arrived_us - _DAY_US


def _is_far_ahead(time_us: int, arrived_us: int, latest_us: int) -> bool:
    """Over a day ahead; or over a year, if the stream has never agreed with the system clock, or
    has ceased to, as it is then the system clock that may be wrong."""
    if NEVER < latest_us <= arrived_us + _DAY_US:
        return time_us > arrived_us + _DAY_US
    return time_us > max(arrived_us, latest_us) + _YEAR_US


class _NewestTimes:
    """The newest time of each key, and of the whole stream."""

    def __init__(self, state: State, name: str) -> None:
        self._state = state
        self._state_table = StateTable(state, name)
        self._cell = StateKey.LATEST_TIME + name
        stored = state.get([self._cell]).get(self._cell, b"[%d, %d]" % (NEVER, NEVER))
        self._latest_us, self._greatest_us = msgspec.json.decode(stored, type=tuple[int, int])
        """The newest time, and the greatest that any key may have stored, which never falls."""
        if self._greatest_us == NEVER and (known := self._state_table.everything()):
            self._greatest_us = pc.max(known[AS_OF]).as_py()

    def judge(self, rows: Table, moment: Moment) -> Column:
        """Return a verdict for each row, and store the times of those that count.

        `rows` has the columns `NAME`, `AS_OF` and `ARRIVED`, and says which are `exempt` from being
        from the future, and which `may_be_old`.
        """
        self._state_table.expire(moment.now_us)
        is_future = self._are_future(rows)
        places = pc.indices_nonzero(pc.invert(is_future)).cast(pa.int64())
        if is_future.true_count:
            rows = rows.take(places)
        verdicts = pc.if_else(is_future, FUTURE, 0)
        if not rows.num_rows:
            return verdicts
        old, newest = self._old(rows)
        self._greatest_us = max(self._greatest_us, pc.max(rows[AS_OF]).as_py())
        if not moment.is_last:
            until = tables.repeat(moment.now_us + moment.revisable_us, newest.num_rows)
            addresses = columns.hashes(newest[NAME])
            self._state_table.put(newest.append_column(AT, addresses).append_column(UNTIL, until))
            self._state.put(self._cell, msgspec.json.encode([self._latest_us, self._greatest_us]))
        if old:
            is_old = columns.among(tables.places(len(verdicts)), places.take(old))
            verdicts = pc.if_else(is_old, OLD, verdicts)
        return verdicts

    def _are_future(self, rows: Table) -> Column:
        greatest_us = max(self._latest_us, pc.max(rows[AS_OF]).as_py())
        if greatest_us <= pc.min(rows[ARRIVED]).as_py() + _DAY_US:
            self._latest_us = greatest_us
            return tables.repeat(False, rows.num_rows)
        found = []
        parts = (rows[name].to_pylist() for name in (AS_OF, ARRIVED, "exempt"))
        for time_us, arrived_us, is_exempt in zip(*parts, strict=True):
            is_far = _is_far_ahead(time_us, arrived_us, self._latest_us)
            found.append(is_far and not is_exempt)
            agrees_again = abs(time_us - arrived_us) <= _DAY_US < self._latest_us - arrived_us
            if agrees_again or (time_us > self._latest_us and not is_far):
                self._latest_us = time_us
        return pa.array(found, pa.bool_())

    def _old(self, rows: Table) -> tuple[list[int], Table]:
        """Return the places of the rows that are outdated, and each key's newest time afterwards."""
        seen = rows.select([NAME, AS_OF])
        times = columns.whole(rows[AS_OF])
        is_ordered = pc.equal(times, pc.cumulative_max(times, start=self._greatest_us))
        if not is_ordered.false_count:
            return [], seen.filter(columns.is_last(rows[NAME]))
        known = self._state_table.find(columns.hashes(rows[NAME]))
        both = tables.concat([known.select([NAME, AS_OF]), seen]) if known else seen
        before = both[AS_OF].take(columns.earlier(both[NAME], both[AS_OF])[-rows.num_rows :])
        # Only the keys whose time falls somewhere are followed row by row.
        is_doubtful = columns.among(rows[NAME], rows[NAME].filter(pc.less(times, before)))
        sure = seen.filter(pc.and_not(columns.is_last(rows[NAME]), is_doubtful))
        doubtful = rows.select([NAME, AS_OF, ARRIVED, "may_be_old"]).append_column("before", before)
        doubtful = doubtful.append_column("place", tables.places(rows.num_rows)).filter(is_doubtful)
        old, newest = [], dict[str, int]()
        for key, time_us, arrived_us, may_be_old, before_us, place in zip(
            *(column.to_pylist() for column in doubtful.columns), strict=True
        ):
            newest_us = newest.setdefault(key, NEVER if before_us is None else before_us)
            if not is_outdated(time_us, arrived_us, newest_us):
                newest[key] = time_us
            elif may_be_old:
                old.append(place)
        followed = pa.table([list(newest), list(newest.values())], schema=seen.schema)
        return old, tables.concat([sure, followed])


class Order:
    """Judges the rows of one alert.

    Of neighbouring alerts with the same `by` and `time`, the first stores the times and leaves its
    verdicts as a note for the others.
    """

    def __init__(self, alert: Alert, state: State) -> None:
        self._has_time = bool(alert.time)
        self._note = f"{NOTES} order {(alert.by, alert.time)}"
        self._by_time = _NewestTimes(state, StateTableName.ALERT_NEWEST_TIMES)
        self._by_window = _NewestTimes(state, StateTableName.ALERT_NEWEST_WINDOWS)

    def all_count(self, inputs: Table) -> bool:
        """Whether it is known, with no step, that no row is left out."""
        if self._note in inputs.column_names:
            return not pc.max(inputs[self._note]).as_py()
        return not (self._has_time or AS_OF in inputs.column_names)

    def leave_out(self, batch: Batch, moment: Moment, outcome: Outcome) -> Column:
        """Return whether each row counts, and note in the outcome how many do not."""
        inputs = batch.inputs
        is_counted = tables.repeat(True, inputs.num_rows)
        if outcome.refused:
            is_counted = pc.invert(tables.among_places(inputs, outcome.refused))
        if self.all_count(inputs):
            return is_counted
        if self._note in inputs.column_names:
            verdicts = pc.fill_null(columns.whole(inputs[self._note]), 0)
        else:
            verdicts = self._judge(inputs, outcome.refused, moment)
            if NOTES in batch.rows.column_names:
                noted = batch.rows.append_column(self._note, verdicts)
                outcome.rows = tables.without(noted, outcome.refused)
                outcome.are_same = True
        outcome.too_old += pc.equal(verdicts, OLD).true_count
        outcome.from_future += pc.equal(verdicts, FUTURE).true_count
        return pc.and_(is_counted, pc.equal(verdicts, 0))

    def _judge(self, inputs: Table, refused: Collection[int], moment: Moment) -> Column:
        count = inputs.num_rows
        no, yes = tables.repeat(False, count), tables.repeat(True, count)
        rows = {NAME: keys_of(inputs), ARRIVED: inputs[ARRIVED]}
        verdicts = tables.repeat(0, count)
        is_usable = pc.invert(tables.among_places(inputs, refused)) if refused else yes
        is_window = (
            columns.whole(pc.is_valid(inputs[AS_OF])) if AS_OF in inputs.column_names else no
        )
        if is_window.true_count:
            # A first row may be about an earlier time than the last, as when a long session ends.
            is_revision = tables.flag(inputs, REVISED)
            rows |= {AS_OF: inputs[AS_OF], "exempt": no}
            rows["may_be_old"] = no if is_revision is None else is_revision
            chosen = pc.and_(is_window, is_usable)
            verdicts = _judged(self._by_window, pa.table(rows), chosen, verdicts, moment)
        if self._has_time:
            # A window that is emitted early ends in the future.
            rows |= {AS_OF: times_us(inputs), "exempt": is_window, "may_be_old": yes}
            chosen = pc.and_(pc.equal(verdicts, 0), is_usable)
            verdicts = _judged(self._by_time, pa.table(rows), chosen, verdicts, moment)
        return verdicts


def _judged(
    times: _NewestTimes, rows: Table, chosen: Column, verdicts: Column, moment: Moment
) -> Column:
    """The verdicts, with new ones for the chosen rows."""
    if not chosen.false_count:
        return times.judge(rows, moment)
    if not chosen.true_count:
        return verdicts
    return pc.replace_with_mask(verdicts, chosen, times.judge(rows.filter(chosen), moment))
