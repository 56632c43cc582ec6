"""The step of an alert on keys that fall silent.

Silence is measured on the stream's clock, as each row has left it, so batches make no difference.
The clock runs on while a live stream is quiet, and stands still while no server is there to listen.
"""

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.keyed import columns
from headrace_engine.keyed.columns import keys_of
from headrace_engine.keyed.ledger import AT, NAME, Ledger
from headrace_engine.rows import tables
from headrace_engine.rows.tables import Column, Table
from headrace_engine.stages import ALERTS, Batch, Machine, Moment, Outcome, State
from headrace_services.alerts.element import Alert
from headrace_services.alerts.events import Turn, events, new_id, remembered
from headrace_services.clock import NEVER, credible, unusable
from headrace_services.keys import inputs_of, times_us

_TICKS = 10
"""A quiet stream's clock is stored this often in a span, which is what a crash can set it back."""


class Marks(msgspec.Struct):
    clock: int = NEVER
    quiet_us: int = 0
    """How long it has run on since the last row."""
    down_us: int = 0
    """How far it is behind the time of arrival, as it has stood still."""
    oldest: int | None = None
    """No key that is not firing was last heard before this."""


class Absence(Machine):
    def __init__(self, alert: Alert, state: State) -> None:
        self._alert, self._state, self.inputs = alert, state, inputs_of(alert.by, alert.time)
        self._span_us = round((alert.absent or 0) * 1e6)
        self._heard, self._firing = Ledger(state, "heard"), Ledger(state, "firing")
        self._marks = msgspec.json.decode(state.get(["marks"]).get("marks", b"{}"), type=Marks)

    def step(self, batch: Batch, moment: Moment) -> Outcome:
        marks, outcome, rows = self._marks, Outcome(), None
        if batch.inputs.num_rows:
            outcome.refused = unusable(times_us(batch.inputs), self._alert.time)
        if inputs := tables.without(batch.inputs, outcome.refused):
            given = remembered(self._alert, tables.without(batch.rows, outcome.refused))
            rows = pa.table({NAME: keys_of(inputs), "clock": self._clocks(inputs, moment)} | given)
        else:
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
        self._state.put("marks", msgspec.json.encode(marks))
        return outcome

    def _clocks(self, inputs: Table, moment: Moment) -> Column:
        marks, times = self._marks, times_us(inputs)
        if self._alert.time:
            times = credible(inputs, times)
        else:
            stopped = marks.clock + marks.quiet_us + marks.down_us
            are_later = pc.greater_equal(times, moment.up_since_us)
            times = pc.subtract(times, marks.down_us)
            if marks.clock > NEVER and stopped < moment.up_since_us and pc.any(are_later).as_py():
                last = pc.max(times.filter(pc.invert(are_later))).as_py() or NEVER
                down_us = moment.up_since_us - max(stopped, last + marks.down_us)
                times = pc.if_else(are_later, pc.subtract(times, down_us), times)
                marks.down_us += down_us
        clocks = columns.whole(pc.cumulative_max(times, start=marks.clock))
        if marks.clock == NEVER:  # Rows from the future count as of the first that is not.
            clocks = pc.fill_null_backward(pc.if_else(pc.equal(clocks, NEVER), None, clocks))
            clocks = pc.fill_null(clocks, moment.now_us)
        marks.clock, marks.quiet_us = clocks[-1].as_py(), 0
        marks.oldest = clocks[0].as_py() if marks.oldest is None else marks.oldest
        return clocks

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
