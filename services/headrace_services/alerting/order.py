"""Finds the rows that an alert must ignore because of their time.

An alert is about the present, so it leaves out a row that is older than its key's newest row, and
a row from the far future. Such rows still pass on to the next stage like any other. Each row gets a
verdict, which depends only on the row's arrival and on the rows before it, so batch boundaries make
no difference.

Two kinds of time are judged separately: the time of the window that a row came from, and the
alert's own `time` column. Both are checked with Arrow for the whole batch, and only the keys whose
time falls somewhere are followed row by row in Python.
"""

from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import columns, tables
from headrace_engine.rows.sharing import ByValue, shared
from headrace_engine.rows.tables import ARRIVED, AS_OF, REVISED, Column, Table
from headrace_engine.stages import Batch, Moment, Outcome, State
from headrace_engine.storage.keys import StateTableName
from headrace_engine.streaming.observer_operator import NOTES
from headrace_engine.streaming.state_backend.state_table import NAME
from headrace_engine.system_clock import AHEAD_MAX_US
from headrace_services.alerting.key_index import batch_keys
from headrace_services.alerting.newest_times import NewestTimes
from headrace_services.alerting.rule import AlertRule
from headrace_services.stages.keys import encoded, times_us
from headrace_services.stages.watermarks import NEVER, span_of, unusable

# The verdicts on a row.
_COUNTS = 0
_TOO_OLD = 1
_FROM_FUTURE = 2

_DAY_US = 86_400_000_000
"""No time zone puts a time further ahead than this."""
_YEAR_US = 366 * _DAY_US
_FEW_LATE_ROWS = 4
"""If fewer than one row in this many is late, it pays to set aside the keys that have none."""
_repeated = lru_cache(maxsize=8, typed=True)(tables.repeat)
"""Rules share a result only if they compute it from the same buffers, constant columns included."""


def is_outdated(time_us: int, arrived_us: int, newest_us: int) -> bool:
    """Return whether a row is older than the newest time, and that time is to be trusted.

    A newest time that lies ahead of the system clock yields to a row that does not. If it is less
    than a day ahead, it may only be in another time zone, and yields only to a row of the last day.
    """
    if time_us >= newest_us:
        return False
    if newest_us <= arrived_us + AHEAD_MAX_US or time_us > arrived_us + AHEAD_MAX_US:
        return True
    return newest_us <= arrived_us + _DAY_US and time_us < arrived_us - _DAY_US


def unusable_times(inputs: Table, column: str) -> dict[int, str]:
    """Return a dead-letter reason, by row index, for each time outside the supported years."""
    return dict(_unusable(inputs["t"], column))


@shared
def _unusable(times: Column, column: str) -> dict[int, str]:
    in_microseconds, _ = _event_times(times)
    return unusable(in_microseconds, column)


def _is_far_ahead(time_us: int, arrived_us: int, stream_us: int) -> bool:
    """Return whether a row's time is more than a day ahead of its arrival.

    The limit is a year if the stream has never agreed with the system clock, or has ceased to,
    because it may then be the system clock that is wrong.
    """
    if NEVER < stream_us <= arrived_us + _DAY_US:
        return time_us > arrived_us + _DAY_US
    return time_us > max(arrived_us, stream_us) + _YEAR_US


class _TimeCheck:
    """Gives verdicts on one kind of time, and stores the times of the rows that count."""

    def __init__(self, state: State, name: str) -> None:
        self._newest = NewestTimes(state, name)

    def judge(self, rows: Table, chosen: Column, verdicts: Column, moment: Moment) -> Column:
        """Return `verdicts`, with new verdicts for the `chosen` rows.

        `rows` has the columns `NAME`, `AS_OF` and `ARRIVED`, and two flags. A row that is `exempt`
        is never from the future, and only a row that `may_be_old` can be too old.
        """
        if not chosen.false_count:
            return self._judge_all(rows, moment)
        if not chosen.true_count:
            return verdicts
        return pc.replace_with_mask(verdicts, chosen, self._judge_all(rows.filter(chosen), moment))

    def _judge_all(self, rows: Table, moment: Moment) -> Column:
        self._newest.expire(moment.now_us)
        is_future = self._find_future(rows)
        if is_future.true_count:
            rows = rows.filter(pc.invert(is_future))
        if not rows.num_rows:
            return _repeated(_FROM_FUTURE, len(is_future))

        too_old, corrections = self._find_too_old(rows)
        if not moment.is_last:
            # A key's last record wins, so the corrections override the rows that were outdated.
            newest = tables.concat_unmarked(
                [_last_of_each_key(rows[NAME], rows[AS_OF]), corrections]
            )
            self._newest.record(newest, until_us=moment.now_us + moment.revisable_us)
        return _verdicts(is_future, too_old)

    def _find_future(self, rows: Table) -> Column:
        """Return whether each row is from the far future, and advance the stream's newest time."""
        stream_us = self._newest.stream_us
        greatest_us = max(stream_us, span_of(rows[AS_OF]).greatest)
        if greatest_us <= span_of(rows[ARRIVED]).least + _DAY_US:
            self._newest.stream_us = greatest_us
            return _repeated(False, rows.num_rows)

        is_future = []
        values = (rows[name].to_pylist() for name in (AS_OF, ARRIVED, "exempt"))
        for time_us, arrived_us, is_exempt in zip(*values, strict=True):
            is_far = _is_far_ahead(time_us, arrived_us, stream_us)
            is_future.append(is_far and not is_exempt)
            is_stream_ahead = stream_us - arrived_us > _DAY_US
            agrees_again = is_stream_ahead and abs(time_us - arrived_us) <= _DAY_US
            if agrees_again or (time_us > stream_us and not is_far):
                stream_us = time_us
        self._newest.stream_us = stream_us
        return pa.array(is_future, pa.bool_())

    def _find_too_old(self, rows: Table) -> tuple[Column, Table]:
        """Return the index of each row that is too old, and the newest time after the batch of
        each key whose last row may not be its newest."""
        seen = rows.select([NAME, AS_OF])
        stored = tables.concat_unmarked([seen.schema.empty_table(), *self._newest.lookup(seen)])
        given = (rows[name] for name in (NAME, AS_OF, ARRIVED, "may_be_old"))
        return _outdated_rows(ByValue(stored), self._newest.greatest_us, *given)


@shared
def _verdicts(is_future: Column, too_old: Column) -> Column:
    """`too_old` has indices among the rows that are not from the future."""
    verdicts = pc.if_else(is_future, _FROM_FUTURE, _COUNTS)
    if not len(too_old):
        return verdicts
    indices = pc.indices_nonzero(pc.invert(is_future)).take(too_old).cast(pa.int64())
    old = pc.scatter(tables.repeat(_TOO_OLD, len(indices)), indices, max_index=len(verdicts) - 1)
    return pc.coalesce(old, verdicts)


@shared
def _last_of_each_key(keys: Column, times: Column) -> Table:
    indices = tables.indices(len(keys))
    is_last = pc.equal(indices, columns.last_by(indices, encoded(keys).indices))
    return pa.table({NAME: keys, AS_OF: times}).filter(is_last)


@shared
def _outdated_rows(
    stored: ByValue, greatest_us: int, keys: Column, times: Column, arrivals: Column, flags: Column
) -> tuple[Column, Table]:
    """Do the job of `_find_too_old` with no state, so that pipelines whose states agree share it.

    `stored` has the times from before the batch, of which none is after `greatest_us`.
    """
    rows = pa.table({NAME: keys, AS_OF: times, ARRIVED: arrivals, "may_be_old": flags})
    rows = rows.append_column("place", tables.indices(rows.num_rows))
    falling = _rows_of_falling_keys(rows, stored.table, greatest_us)
    if (
        falling
        and max(greatest_us, pc.max(times).as_py()) <= pc.min(arrivals).as_py() + AHEAD_MAX_US
    ):
        return _behind_their_keys(*map(columns.contiguous, falling))

    too_old = []
    newest: dict[str, int] = {}
    values = (column.to_pylist() for column in falling)
    for key, time_us, arrived_us, may_be_old, place, previous_us in zip(*values, strict=True):
        newest_us = newest.setdefault(key, NEVER if previous_us is None else previous_us)
        if not is_outdated(time_us, arrived_us, newest_us):
            newest[key] = time_us
        elif may_be_old:
            too_old.append(place)
    schema = rows.select([NAME, AS_OF]).schema
    corrections = pa.table([list(newest), list(newest.values())], schema=schema)
    return pa.array(too_old, pa.int64()), corrections


def _behind_their_keys(
    keys: Column, times: Column, arrivals: Column, flags: Column, places: Column, previous: Column
) -> tuple[Column, Table]:
    """Do the job of `_outdated_rows` where no time is ahead of the clock, so that all are trusted."""
    newest = columns.running_max(pc.max_element_wise(times, previous), columns.codes(keys))
    too_old = places.filter(pc.and_(pc.less(times, newest), flags))
    return too_old, pa.table({NAME: keys, AS_OF: newest}).filter(columns.is_last(keys))


def _rows_of_falling_keys(rows: Table, stored: Table, greatest_us: int) -> list[Column]:
    """Return the columns of all rows of the keys whose time falls somewhere.

    A last column is added: the key's time just before the row, if known.
    """
    # A row cannot be older than its key's newest unless it is older than the stream's.
    times = columns.contiguous(rows[AS_OF])
    is_late = pc.less(times, pc.cumulative_max(times, start=greatest_us))
    if not is_late.true_count:
        return []
    if is_late.true_count * _FEW_LATE_ROWS < rows.num_rows:
        rows = rows.filter(columns.among(rows[NAME], rows[NAME].filter(is_late)))

    history = tables.concat_unmarked([stored, rows.select([NAME, AS_OF])])
    previous = columns.earlier(history[NAME], history[AS_OF])[-rows.num_rows :]
    previous_us = history[AS_OF].take(previous)
    falling_keys = rows[NAME].filter(pc.less(rows[AS_OF], previous_us))
    rows = rows.append_column("previous", previous_us)
    return list(rows.filter(columns.among(rows[NAME], falling_keys)).columns)


@shared
def _event_times(times: Column) -> tuple[Column, Column]:
    """Return the input `t` in microseconds, and a flag that is true for each row."""
    return times_us(pa.table({"t": times})), tables.repeat(True, len(times))


class _Tally(NamedTuple):
    """What the verdicts on a batch come to."""

    is_counted: Column
    too_old: int
    from_future: int


@shared
def _tally(verdicts: Column) -> _Tally:
    verdicts = pc.fill_null(columns.contiguous(verdicts), _COUNTS)
    return _Tally(
        is_counted=pc.equal(verdicts, _COUNTS),
        too_old=pc.equal(verdicts, _TOO_OLD).true_count,
        from_future=pc.equal(verdicts, _FROM_FUTURE).true_count,
    )


class OrderFilter:
    """Decides which rows count for one alert.

    Among neighbouring alerts with the same `by` and `time`, only the first stores the times. It
    passes its verdicts to the others in a hidden column, called a note.
    """

    def __init__(self, rule: AlertRule, state: State) -> None:
        self._has_time = bool(rule.time)
        self._note = f"{NOTES} order {(rule.by, rule.time)}"
        self._event_times = _TimeCheck(state, StateTableName.ALERT_NEWEST_TIMES)
        self._window_times = _TimeCheck(state, StateTableName.ALERT_NEWEST_WINDOWS)

    def must_judge(self, names: Collection[str]) -> bool:
        """Return whether inputs of these names have times that no earlier alert has judged.

        Judging reads state.
        """
        return self._note not in names and (self._has_time or AS_OF in names)

    def keeps_all(self, inputs: Mapping[str, Column]) -> bool:
        """Return True if it is known, without reading any state, that every row counts."""
        if self._note in inputs:
            return not _tally(inputs[self._note]).is_counted.false_count
        return not self.must_judge(inputs)

    def counted_rows(self, batch: Batch, moment: Moment, outcome: Outcome) -> Column:
        """Return whether each row counts, and add those left out to the outcome's counters.

        The rows in `outcome.refused` do not count either.
        """
        inputs = batch.inputs
        is_usable = _repeated(True, inputs.num_rows)
        if outcome.refused:
            is_usable = pc.invert(tables.index_mask(inputs, outcome.refused))
        if self.must_judge(inputs.column_names):
            verdicts = self._judge(inputs, is_usable, moment)
            if NOTES in batch.rows.column_names:
                noted = batch.rows.append_column(self._note, verdicts)
                outcome.rows = tables.without(noted, outcome.refused)
                outcome.are_same = True
        elif self._note in inputs.column_names:
            verdicts = inputs[self._note]
        else:
            return is_usable
        tally = _tally(verdicts)
        outcome.too_old += tally.too_old
        outcome.from_future += tally.from_future
        return pc.and_(is_usable, tally.is_counted) if outcome.refused else tally.is_counted

    def _judge(self, inputs: Table, is_usable: Column, moment: Moment) -> Column:
        """Return a verdict for each row: first by its window's time, then by the alert's `time`."""
        none = _repeated(False, inputs.num_rows)
        common = {NAME: batch_keys(inputs), ARRIVED: inputs[ARRIVED]}
        verdicts = _repeated(_COUNTS, inputs.num_rows)
        is_window = none
        if AS_OF in inputs.column_names:
            is_window = columns.contiguous(pc.is_valid(inputs[AS_OF]))

        if is_window.true_count:
            # Only a revision can be too old. A window's first row may be about an earlier time
            # than the last window's, as when a long session ends.
            is_revision = tables.flag(inputs, REVISED)
            may_be_old = none if is_revision is None else is_revision
            rows = common | {AS_OF: inputs[AS_OF], "exempt": none, "may_be_old": may_be_old}
            chosen = pc.and_(is_window, is_usable)
            verdicts = self._window_times.judge(pa.table(rows), chosen, verdicts, moment)
        if self._has_time:
            # Windows are exempt, because a window that is emitted early ends in the future.
            times, every = _event_times(inputs["t"])
            rows = common | {AS_OF: times, "exempt": is_window, "may_be_old": every}
            chosen = pc.and_(_tally(verdicts).is_counted, is_usable)
            verdicts = self._event_times.judge(pa.table(rows), chosen, verdicts, moment)
        return verdicts
