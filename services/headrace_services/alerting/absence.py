"""The step of an alert on keys that fall silent.

Silence is measured on the stream's clock, as each row has left it, so batches make no difference.
The clock runs on while a live stream is quiet, and stands still while no server is there to listen.
"""

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import tables
from headrace_engine.rows.tables import ARRIVED, Column, Table
from headrace_engine.stages import ALERTS, Batch, Machine, Moment, Outcome, State
from headrace_engine.storage.keys import StateKey, StateTableName
from headrace_engine.streaming.state_backend import columns
from headrace_engine.streaming.state_backend.columns import keys_of
from headrace_engine.streaming.state_backend.state_table import AT, NAME, StateTable
from headrace_engine.system_clock import AHEAD_MAX_US
from headrace_services.alerting.element import Alert
from headrace_services.alerting.events import Turn, events, new_id, remembered
from headrace_services.alerting.order import Order, is_outdated
from headrace_services.stages.keys import inputs_of, times_us
from headrace_services.stages.watermarks import NEVER, unusable

_TICKS = 10
"""A quiet stream's clock is stored this often in a span, which is what a crash can set it back."""


class Marks(msgspec.Struct):
    clock: int = NEVER
    quiet_us: int = 0
    """How long it has run on since the last row."""
    down_us: int = 0
    """How far it is behind the rows' times, as it has stood still, or a clock has been set."""
    oldest: int | None = None
    """No key that is not firing was last heard before this."""
    arrived_us: int | None = None
    """With `time`: when the last row that counted arrived."""
    now_us: int = NEVER
    """Of the last step."""


class Absence(Machine):
    def __init__(self, alert: Alert, state: State) -> None:
        self._alert, self._state, self.inputs = alert, state, inputs_of(alert.by, alert.time)
        self._span_us = round((alert.absent or 0) * 1e6)
        self._heard, self._firing = (
            StateTable(state, StateTableName.ALERT_HEARD),
            StateTable(state, StateTableName.ALERT_FIRING),
        )
        self._order = Order(alert, state)
        self._marks = msgspec.json.decode(
            state.get([StateKey.WATERMARK]).get(StateKey.WATERMARK, b"{}"), type=Marks
        )

    def step(self, batch: Batch, moment: Moment) -> Outcome:
        marks, outcome, rows = self._marks, Outcome(), None
        if moment.now_us < marks.now_us - AHEAD_MAX_US and not self._alert.time:
            # The system clock has been set back.
            marks.down_us -= marks.now_us + (moment.quiet_us or 0) - moment.now_us
        marks.now_us = moment.now_us
        if batch.inputs.num_rows:
            rows = self._counted(batch, moment, outcome)
        if not rows:
            if marks.clock > NEVER and not self._alert.time:
                stopped = marks.clock + marks.quiet_us + marks.down_us
                marks.down_us += max(moment.up_since_us - stopped, 0)
            marks.quiet_us += moment.quiet_us or 0
        now = marks.clock + marks.quiet_us
        made = [self._returned(rows, moment) if rows else None]
        if marks.oldest is not None and now - marks.oldest > self._span_us:
            made.append(self._silences(rows, now, moment))
        elif rows:
            self._hear(rows.filter(columns.is_last(rows[NAME])))
        if any(made):
            outcome.emitted[ALERTS] = tables.concat(filter(None, made))
        if marks.oldest is not None:
            outcome.wake_us = min(marks.oldest + self._span_us + 1 - now, self._span_us // _TICKS)
        self._state.put(StateKey.WATERMARK, msgspec.json.encode(marks))
        return outcome

    def _counted(self, batch: Batch, moment: Moment, outcome: Outcome) -> Table | None:
        """The rows that are signs of life, each with its key and the clock as it has left it."""
        outcome.refused = unusable(times_us(batch.inputs), self._alert.time)
        is_counted = self._order.leave_out(batch, moment, outcome)
        inputs, given = batch.inputs, remembered(self._alert, batch.rows)
        rows = pa.table({NAME: keys_of(inputs)} | given)
        if is_counted.false_count:
            inputs, rows = inputs.filter(is_counted), rows.filter(is_counted)
        if not rows:
            return None
        if self._alert.time:
            clocks = self._event_clocks(inputs, moment, outcome)
            rows = rows.append_column("clock", clocks)
            rows = rows.filter(pc.is_valid(clocks)) if clocks.null_count else rows
        else:
            rows = rows.append_column("clock", self._arrival_clocks(inputs, moment))
        if rows:
            self._marks.clock = rows["clock"][-1].as_py()
            self._marks.quiet_us = 0
            if self._marks.oldest is None:
                self._marks.oldest = rows["clock"][0].as_py()
        return rows or None

    def _arrival_clocks(self, inputs: Table, moment: Moment) -> Column:
        marks, times = self._marks, times_us(inputs)
        stopped = marks.clock + marks.quiet_us + marks.down_us
        are_later = pc.greater_equal(times, moment.up_since_us)
        times = pc.subtract(times, marks.down_us)
        if marks.clock > NEVER and stopped < moment.up_since_us and pc.any(are_later).as_py():
            last = pc.max(times.filter(pc.invert(are_later))).as_py() or NEVER
            down_us = moment.up_since_us - max(stopped, last + marks.down_us)
            times = pc.if_else(are_later, pc.subtract(times, down_us), times)
            marks.down_us += down_us
        return columns.whole(pc.cumulative_max(times, start=marks.clock))

    def _event_clocks(self, inputs: Table, moment: Moment, outcome: Outcome) -> Column:
        """NULL for a row that is left out. One that is more than a span behind the clock is, as its
        key would be silent even with it."""
        marks, times, arrivals = self._marks, times_us(inputs), columns.whole(inputs[ARRIVED])
        limits = pc.add(arrivals, AHEAD_MAX_US)
        is_clock_ahead = marks.clock + marks.down_us > pc.min(limits).as_py()
        if is_clock_ahead or pc.greater(times, limits).true_count:
            return self._skewed_clocks(times, arrivals, moment, outcome)
        times = pc.subtract(times, marks.down_us)
        clocks = pc.cumulative_max(times, start=marks.clock)
        is_behind = pc.greater(pc.subtract(clocks, times), self._span_us)
        outcome.too_old += is_behind.true_count
        if is_behind.false_count:
            marks.arrived_us = arrivals.filter(pc.invert(is_behind))[-1].as_py()
        return pc.if_else(is_behind, None, clocks)

    def _skewed_clocks(
        self, times: Column, arrivals: Column, moment: Moment, outcome: Outcome
    ) -> Column:
        """The same where rows or the clock are ahead of the system clock.

        A row that is ahead moves the clock only by the time since the last one arrived. A row that
        shows the clock to be ahead sets it back, and every key's silence keeps its length.
        """
        marks, clock = self._marks, self._marks.clock
        clocks: list[int | None] = []
        for time_us, arrived_us in zip(times.to_pylist(), arrivals.to_pylist(), strict=True):
            reading_us = clock + marks.down_us
            if time_us > arrived_us + AHEAD_MAX_US:
                if moment.quiet_us is None:  # A file's arrival says nothing.
                    outcome.from_future += 1
                    clocks.append(None)
                    continue
                passed_us = max(arrived_us - (marks.arrived_us or arrived_us), 0)
                clock = time_us if clock == NEVER else clock + passed_us
            elif time_us >= reading_us - self._span_us:
                clock = max(clock, time_us - marks.down_us)
            elif is_outdated(time_us, arrived_us, reading_us):
                outcome.too_old += 1
                clocks.append(None)
                continue
            else:
                marks.down_us = time_us - clock
            marks.arrived_us = arrived_us
            clocks.append(clock)
        return pa.array(clocks, pa.int64())

    def _hear(self, rows: Table) -> None:
        self._heard.put(rows.append_column(AT, columns.hashes(rows[NAME])))

    def _returned(self, rows: Table, moment: Moment) -> Table | None:
        """Resolve the keys that were firing and have a row."""
        if (suspects := self._firing.names(4 * rows.num_rows)) is not None:
            rows = rows.filter(columns.among(rows[NAME], suspects))
        if not (rows and (found := self._firing.find(columns.hashes(rows[NAME])))):
            return None
        self._firing.delete(found := found.filter(columns.among(found[NAME], rows[NAME])))
        places = pc.index_in(found[NAME], columns.whole(rows[NAME]))
        turns = [
            Turn(alert, "resolved", clock + self._marks.down_us, place)
            for alert, clock, place in zip(
                *(c.to_pylist() for c in (found["id"], rows["clock"].take(places), places)),
                strict=True,
            )
        ]
        return self._events(turns, rows, moment)

    def _silences(self, rows: Table | None, now: int, moment: Moment) -> Table | None:
        """Fire for each gap after a key's row, and resolve at once if a later row has ended it."""
        heard = self._heard.everything()
        if not (parts := [*filter(None, [heard and heard.drop_columns(AT), rows])]):
            self._marks.oldest = None
            return None
        both = tables.concat(parts)
        clocks, earlier = columns.whole(both["clock"]), columns.earlier(both[NAME], both["clock"])
        is_last = columns.is_last(both[NAME])
        is_silent = pc.and_(is_last, pc.less(clocks, now - self._span_us))
        ends = pc.indices_nonzero(
            pc.greater(pc.subtract(clocks, clocks.take(earlier)), self._span_us)
        )
        silent = pc.indices_nonzero(is_silent)
        turns, down_us = [], self._marks.down_us

        def fire(place: int) -> str:
            time_us = clocks[place].as_py() + self._span_us + down_us
            turns.append(Turn(new_id(moment, place), "firing", time_us, place))
            return turns[-1].id

        for start, end in zip(earlier.take(ends).to_pylist(), ends.to_pylist(), strict=True):
            alert = fire(start)
            turns.append(Turn(alert, "resolved", clocks[end].as_py() + down_us, end))
        if ids := [fire(place) for place in silent.to_pylist()]:
            names = both[NAME].take(silent)
            fired = pa.table({AT: columns.hashes(names), NAME: names, "id": ids})
            self._firing.put(fired)
            self._heard.delete(fired)
        is_alive = pc.and_not(is_last, is_silent)
        if rows:
            self._hear(rows.filter(is_alive[-rows.num_rows :]))
        self._marks.oldest = pc.min(clocks.filter(is_alive)).as_py()
        return self._events(turns, both, moment)

    def _events(self, turns: list[Turn], rows: Table, moment: Moment) -> Table | None:
        turns.sort(key=lambda turn: turn.time_us)
        return events(self._alert, turns, columns.unwrap(rows), moment) if turns else None
