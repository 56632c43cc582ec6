"""The operator of an alert with `absent`, which fires for each key that falls silent.

Silence is measured on the stream's own clock. Each row is stamped with that clock as the row has
left it, so batch boundaries make no difference. The clock follows the greatest time so far, runs on
while a live stream is quiet, and stands still while no server is there to listen. The time for
which it has stood still is kept as an offset, which converts the clock back to the time of events.

One table holds the clock at each key's last row, and another holds the keys that are firing. The
first is scanned only when its oldest entry may have been silent for the whole span. The scan also
finds gaps that began and ended within one batch, and these fire and resolve at once. If very many keys
have fallen silent, they fire over several steps.
"""

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import field

from headrace_engine.rows import columns, null_padding, tables
from headrace_engine.rows.tables import ARRIVED, Column, Table
from headrace_engine.stages import ALERTS, Batch, Machine, Moment, Outcome, State
from headrace_engine.storage.keys import StateKey, StateTableName
from headrace_engine.streaming.state_backend.state_table import AT, NAME, StateTable
from headrace_engine.system_clock import AHEAD_MAX_US
from headrace_services.alerting import format_1
from headrace_services.alerting.events import (
    Transition,
    build_events,
    new_alert_id,
    remembered_columns,
)
from headrace_services.alerting.key_index import batch_keys
from headrace_services.alerting.order import OrderFilter, is_outdated
from headrace_services.alerting.rule import AlertRule
from headrace_services.stages.keys import inputs_of, times_us
from headrace_services.stages.watermarks import NEVER, unusable

_SAVES_PER_SPAN = 10
"""How often a quiet stream's clock is stored in one span. A crash loses the time since then."""
FIRINGS_PER_STEP = 2**15
_SCAN_KEYS_PER_ROW = 4
"""Up to this many firing keys for each row, scanning them all costs less than a lookup a row."""


class StreamClock(msgspec.Struct):
    """The stored state of the clock on which silence is measured."""

    at_last_row_us: int = field(default=NEVER, name="clock")
    quiet_us: int = 0
    """How long the clock has run on since the last row."""
    offset_us: int = field(default=0, name="down_us")
    """How far the clock is behind the rows' times, because of downtime or a clock that was set."""
    oldest_heard_us: int | None = field(default=None, name="oldest")
    """Every key that is not firing was last heard at this reading of the clock, or later."""
    arrived_us: int | None = None
    """When the last row that counted arrived. Only a rule with `time` sets this."""
    stepped_us: int = field(default=NEVER, name="now_us")
    """The `Moment.now_us` of the last step."""

    @property
    def reading_us(self) -> int:
        return self.at_last_row_us + self.quiet_us

    @property
    def has_started(self) -> bool:
        return self.at_last_row_us > NEVER


class AbsenceAlert(Machine):
    """Fires an alert for each key that has had no row for a span, and resolves it at the next."""

    def __init__(self, rule: AlertRule, state: State) -> None:
        self.inputs = inputs_of(rule.by, rule.time)
        self._rule = rule
        self._state = state
        self._span_us = round(rule.absent_s * 1e6)
        self._heard = StateTable(state, StateTableName.ALERT_HEARD)
        self._firing = StateTable(state, StateTableName.ALERT_FIRING)
        format_1.unite_absences(state, self._heard, self._firing)
        self._order = OrderFilter(rule, state)
        stored = state.get([StateKey.WATERMARK]).get(StateKey.WATERMARK, b"{}")
        self._clock = msgspec.json.decode(stored, type=StreamClock)

    def step(self, batch: Batch, moment: Moment) -> Outcome:
        clock = self._clock
        outcome = Outcome()
        if moment.now_us < clock.stepped_us - AHEAD_MAX_US and not self._rule.time:
            # The system clock has been set back.
            clock.offset_us -= clock.stepped_us + (moment.quiet_us or 0) - moment.now_us
        clock.stepped_us = moment.now_us

        events = []
        rows = self._signs_of_life(batch, moment, outcome) if batch.inputs.num_rows else None
        if rows:
            events.append(self._resolve_returned_keys(rows, moment))
        else:
            self._run_clock_on(moment)
        if self._may_have_silence:
            events.append(self._fire_for_silences(rows, moment))
            outcome.more = self._may_have_silence
        elif rows:
            self._record_heard(rows.filter(columns.is_last(rows[NAME])))
        if any(events):
            outcome.emitted[ALERTS] = null_padding.concat_events(filter(None, events))

        if clock.oldest_heard_us is not None:
            next_silence_us = clock.oldest_heard_us + self._span_us + 1 - clock.reading_us
            outcome.wake_us = min(next_silence_us, self._span_us // _SAVES_PER_SPAN)
        self._state.put(StateKey.WATERMARK, msgspec.json.encode(clock))
        return outcome

    @property
    def _may_have_silence(self) -> bool:
        oldest_us = self._clock.oldest_heard_us
        return oldest_us is not None and self._clock.reading_us - oldest_us > self._span_us

    def _run_clock_on(self, moment: Moment) -> None:
        """Advance the clock by the time that the stream has been quiet, leaving out downtime."""
        clock = self._clock
        if clock.has_started and not self._rule.time:
            stopped_us = clock.reading_us + clock.offset_us
            clock.offset_us += max(moment.up_since_us - stopped_us, 0)
        clock.quiet_us += moment.quiet_us or 0

    def _signs_of_life(self, batch: Batch, moment: Moment, outcome: Outcome) -> Table | None:
        """Return the rows that count, each with its key and its `clock`, and advance the clock."""
        inputs = batch.inputs
        outcome.refused = unusable(times_us(inputs), self._rule.time)
        is_counted = self._order.counted_rows(batch, moment, outcome)
        keys = batch_keys(inputs)
        rows = pa.table({NAME: keys} | remembered_columns(self._rule, batch.rows))
        if is_counted.false_count:
            inputs = inputs.filter(is_counted)
            rows = rows.filter(is_counted)
        if not rows:
            return None

        readings = self._readings(inputs, moment, outcome)
        rows = rows.append_column("clock", readings)
        if readings.null_count:
            rows = rows.filter(pc.is_valid(readings))
        if not rows:
            return None

        self._clock.at_last_row_us = rows["clock"][-1].as_py()
        self._clock.quiet_us = 0
        if self._clock.oldest_heard_us is None:
            self._clock.oldest_heard_us = rows["clock"][0].as_py()
        return rows

    def _readings(self, inputs: Table, moment: Moment, outcome: Outcome) -> Column:
        if self._rule.time:
            return self._readings_by_event_time(inputs, moment, outcome)
        return self._readings_by_arrival(inputs, moment)

    def _readings_by_arrival(self, inputs: Table, moment: Moment) -> Column:
        """Return the clock after each row. Downtime before or within the batch is left out."""
        clock = self._clock
        arrivals = times_us(inputs)
        stopped_us = clock.reading_us + clock.offset_us
        is_after_restart = pc.greater_equal(arrivals, moment.up_since_us)
        times = pc.subtract(arrivals, clock.offset_us)
        was_down = clock.has_started and stopped_us < moment.up_since_us
        if was_down and pc.any(is_after_restart).as_py():
            last_before_us = pc.max(times.filter(pc.invert(is_after_restart))).as_py() or NEVER
            downtime_us = moment.up_since_us - max(stopped_us, last_before_us + clock.offset_us)
            times = pc.if_else(is_after_restart, pc.subtract(times, downtime_us), times)
            clock.offset_us += downtime_us
        return columns.contiguous(pc.cumulative_max(times, start=clock.at_last_row_us))

    def _readings_by_event_time(self, inputs: Table, moment: Moment, outcome: Outcome) -> Column:
        """Return the clock after each row, or NULL for a row that is left out.

        A row more than a span behind the clock is left out, as its key would be silent even with it.
        """
        clock = self._clock
        times = times_us(inputs)
        arrivals = columns.contiguous(inputs[ARRIVED])
        limits = pc.add(arrivals, AHEAD_MAX_US)
        is_clock_ahead = clock.at_last_row_us + clock.offset_us > pc.min(limits).as_py()
        if is_clock_ahead or pc.greater(times, limits).true_count:
            return self._skewed_readings(times, arrivals, moment, outcome)

        times = pc.subtract(times, clock.offset_us)
        readings = pc.cumulative_max(times, start=clock.at_last_row_us)
        is_behind = pc.greater(pc.subtract(readings, times), self._span_us)
        outcome.too_old += is_behind.true_count
        if is_behind.false_count:
            clock.arrived_us = arrivals.filter(pc.invert(is_behind))[-1].as_py()
        return pc.if_else(is_behind, None, readings)

    def _skewed_readings(
        self, times: Column, arrivals: Column, moment: Moment, outcome: Outcome
    ) -> Column:
        """Do the job of `_readings_by_event_time` where a row or the clock is ahead of the system's.

        A row that is ahead moves the clock only by the time since the last row arrived. A row that
        shows the clock to be ahead changes the offset, so every key's silence keeps its length.
        """
        clock = self._clock
        reading_us = clock.at_last_row_us
        readings: list[int | None] = []
        for time_us, arrived_us in zip(times.to_pylist(), arrivals.to_pylist(), strict=True):
            stream_time_us = reading_us + clock.offset_us
            if time_us > arrived_us + AHEAD_MAX_US:
                if moment.quiet_us is None:  # The input is a file, whose arrival says nothing.
                    outcome.from_future += 1
                    readings.append(None)
                    continue
                passed_us = max(arrived_us - (clock.arrived_us or arrived_us), 0)
                reading_us = time_us if reading_us == NEVER else reading_us + passed_us
            elif time_us >= stream_time_us - self._span_us:
                reading_us = max(reading_us, time_us - clock.offset_us)
            elif is_outdated(time_us, arrived_us, stream_time_us):
                outcome.too_old += 1
                readings.append(None)
                continue
            else:
                clock.offset_us = time_us - reading_us
            clock.arrived_us = arrived_us
            readings.append(reading_us)
        return pa.array(readings, pa.int64())

    def _record_heard(self, rows: Table) -> None:
        self._heard.put(rows.append_column(AT, columns.hashes(rows[NAME])))

    def _resolve_returned_keys(self, rows: Table, moment: Moment) -> Table | None:
        """Resolve each key that was firing, at its first row in this batch."""
        firing_keys = self._firing.names(_SCAN_KEYS_PER_ROW * rows.num_rows)
        if firing_keys is not None:
            rows = rows.filter(columns.among(rows[NAME], firing_keys))
        if not rows:
            return None
        found = self._firing.find(columns.hashes(rows[NAME]))
        if not found:
            return None
        # Another key may have the same hash.
        found = found.filter(columns.among(found[NAME], rows[NAME]))
        self._firing.delete(found)

        first_rows = pc.index_in(found[NAME], columns.contiguous(rows[NAME]))
        transitions = [
            Transition(alert_id, "resolved", reading_us + self._clock.offset_us, index)
            for alert_id, reading_us, index in zip(
                found["id"].to_pylist(),
                rows["clock"].take(first_rows).to_pylist(),
                first_rows.to_pylist(),
                strict=True,
            )
        ]
        return self._events(transitions, rows, moment)

    def _fire_for_silences(self, rows: Table | None, moment: Moment) -> Table | None:
        """Fire for each gap after a key's row, and resolve at once if a later row has ended it."""
        clock = self._clock
        parts, oldest_us = self._silent_keys(rows)
        if rows:
            parts.append(rows)
        clock.oldest_heard_us = oldest_us
        if not parts:
            return None
        history = tables.concat_unmarked(parts)
        readings = columns.contiguous(history["clock"])

        def firing_after(index: int) -> Transition:
            time_us = readings[index].as_py() + self._span_us + clock.offset_us
            return Transition(new_alert_id(moment, index), "firing", time_us, index)

        transitions = []
        previous = columns.earlier(history[NAME], history["clock"])
        gaps_us = pc.subtract(readings, readings.take(previous))
        gap_ends = pc.indices_nonzero(pc.greater(gaps_us, self._span_us))
        gap_starts = previous.take(gap_ends)
        for start, end in zip(gap_starts.to_pylist(), gap_ends.to_pylist(), strict=True):
            firing = firing_after(start)
            resolved_us = readings[end].as_py() + clock.offset_us
            transitions += [firing, Transition(firing.alert_id, "resolved", resolved_us, end)]

        is_last = columns.is_last(history[NAME])
        is_silent = pc.and_(is_last, pc.less(readings, clock.reading_us - self._span_us))
        silent = pc.indices_nonzero(is_silent)
        if len(silent):
            firings = [firing_after(index) for index in silent.to_pylist()]
            transitions += firings
            keys = history[NAME].take(silent)
            ids = [firing.alert_id for firing in firings]
            fired = pa.table({AT: columns.hashes(keys), NAME: keys, "id": ids})
            self._firing.put(fired)
            self._heard.delete(fired)

        is_alive = pc.and_not(is_last, is_silent)
        if rows:
            self._record_heard(rows.filter(is_alive[-rows.num_rows :]))
        clock.oldest_heard_us = _least(oldest_us, readings.filter(is_alive))
        return self._events(transitions, history, moment)

    def _silent_keys(self, rows: Table | None) -> tuple[list[Table], int | None]:
        """Return some of the stored keys that were last heard over a span ago, and all that `rows` have.

        Also return when the oldest of the other keys was heard, or an earlier time if some are silent.
        """
        silent_before_us = self._clock.reading_us - self._span_us
        returning = pc.unique(rows[NAME]) if rows else pa.array([], pa.string())
        parts = []
        oldest_us = None
        room = FIRINGS_PER_STEP
        for heard in self._heard.by_shard():
            is_returning = columns.among(heard[NAME], returning)
            is_silent = pc.less(heard["clock"], silent_before_us)
            is_due = pc.and_not(is_silent, is_returning)
            has_room = pc.less_equal(pc.cumulative_sum(is_due.cast(pa.int64())), room)
            room -= pc.sum(is_due).as_py()
            is_taken = pc.and_(is_silent, pc.or_(is_returning, has_room))
            if taken := heard.filter(is_taken):
                parts.append(taken.drop_columns(AT))
            is_left = pc.invert(pc.or_(is_taken, is_returning))
            oldest_us = _least(oldest_us, heard["clock"].filter(is_left))
            if room < 0 and not rows:
                return parts, self._clock.oldest_heard_us
        return parts, oldest_us

    def _events(self, transitions: list[Transition], rows: Table, moment: Moment) -> Table | None:
        transitions.sort(key=lambda transition: transition.time_us)
        return build_events(self._rule, transitions, columns.unwrap(rows), moment)


def _least(known_us: int | None, readings: Column) -> int | None:
    candidates = known_us, pc.min(readings).as_py()
    return min((each for each in candidates if each is not None), default=None)
