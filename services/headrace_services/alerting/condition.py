"""The step of an alert with a condition. Only rows that can change a key's state become Python objects."""

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.tree import Node
from headrace_engine.rows import tables
from headrace_engine.rows.tables import ARRIVED, IDENTITY, Column, Table
from headrace_engine.stages import ALERTS, Batch, Machine, Moment, Outcome, State
from headrace_engine.storage.keys import StateTableName
from headrace_engine.streaming.state_backend import columns
from headrace_engine.streaming.state_backend.columns import keys_of
from headrace_engine.streaming.state_backend.revisions import revisable
from headrace_engine.streaming.state_backend.state_table import AT, NAME, StateTable
from headrace_services.alerting.element import Alert
from headrace_services.alerting.events import Turn, events, new_id, remembered
from headrace_services.alerting.order import Order, is_outdated
from headrace_services.stages.keys import inputs_of, times_us
from headrace_services.stages.watermarks import unusable

_SIEVE_KEYS_PER_ROW = 4
"""Up to here, going through all keys that have a state costs less than looking up each row's."""


class Condition(Machine):
    """A key has a state from its first hot row: since when, and its alert's id once it fires."""

    def __init__(self, alert: Alert, state: State) -> None:
        tests = {
            name: Expression(test.text, Node("and", (test.tree,)))
            for name, test in (("hot", alert.when), ("clear", alert.clear))
            if test
        }
        self._alert, self.inputs = alert, inputs_of(alert.by, alert.time, **tests)
        self._held_us = round((alert.held or 0) * 1e6)
        self._states = StateTable(state, StateTableName.ALERT_STATES)
        self._order = Order(alert, state)

    def ignores(self, inputs: Table) -> bool:
        return (
            self._states.is_empty
            and self._order.all_count(inputs)
            and not any(chunk.cast(pa.bool_()).true_count for chunk in inputs["hot"].chunks)
        )

    def step(self, batch: Batch, moment: Moment) -> Outcome:
        outcome = Outcome()
        if moment.clock_step_us and self._held_us and not self._alert.time:
            self._shift(moment.clock_step_us)
        made = [
            self._take(batch, moment, outcome) if batch.inputs.num_rows else None,
            self._retract(batch.gone, moment) if batch.gone else None,
        ]
        if any(made):
            outcome.emitted[ALERTS] = tables.concat(filter(None, made))
        return outcome

    def _shift(self, step_us: int) -> None:
        """The system clock has been set, which is no time that a condition has held."""
        if states := self._states.everything():
            self._states.put(tables.with_column(states, "since", pc.add(states["since"], step_us)))

    def _take(self, batch: Batch, moment: Moment, outcome: Outcome) -> Table | None:
        inputs, hot = batch.inputs, batch.inputs["hot"].cast(pa.bool_())
        if self.ignores(inputs):
            return None
        if self._alert.time:
            outcome.refused = unusable(times_us(inputs), self._alert.time)
        is_counted = self._order.leave_out(batch, moment, outcome)
        if self._states.is_empty and not pc.any(hot).as_py():
            return None
        keys = keys_of(inputs)
        places = pc.indices_nonzero(pc.and_(is_counted, self._telling(keys, hot)))
        if not len(places):
            return None
        keys, inputs = keys.take(places), inputs.take(places)
        rows = pa.table({AT: columns.hashes(keys), NAME: keys})
        before: dict[str, tuple[int | None, str | None]] = {}
        if found := self._states.find(rows[AT]):
            names, *parts = (found[name].to_pylist() for name in (NAME, "since", "id"))
            before = dict(zip(names, zip(*parts, strict=True), strict=True))
        turns, states, changed = self._follow(dict(before), keys, inputs, moment)
        if not changed:
            return None

        given = batch.rows.take(places)
        kept = {key: place for key, place in changed.items() if key in states}
        if kept:
            at = pa.array(kept.values(), pa.int64())
            since, ids = zip(*map(states.__getitem__, kept), strict=True)
            state = tables.columns_of(rows) | remembered(self._alert, given)
            if (identities := revisable(inputs)) is not None:
                state[IDENTITY] = identities
            more = {"since": pa.array(since, pa.int64()), "id": pa.array(ids, pa.string())}
            self._states.put(pa.table(tables.columns_of(pa.table(state).take(at)) | more))
        if ended := [place for key, place in changed.items() if key in before and key not in kept]:
            self._states.delete(rows.take(ended))
        return events(self._alert, turns, given, moment) if turns else None

    def _telling(self, keys: Column, hot: Column) -> Column:
        """Whether each row may change its key's state."""
        telling = tables.repeat(True, len(keys))
        if (stateful := self._states.names(_SIEVE_KEYS_PER_ROW * len(keys))) is not None:
            telling = columns.among(
                keys, pa.concat_arrays([stateful, columns.whole(keys.filter(hot))])
            )
        return columns.whole(telling)

    def _follow(
        self,
        states: dict[str, tuple[int | None, str | None]],
        keys: Column,
        inputs: Table,
        moment: Moment,
    ) -> tuple[list[Turn], dict[str, tuple[int | None, str | None]], dict[str, int]]:
        """The turns, the states afterwards, and for each key to store the place of its row."""
        hots = inputs["hot"].cast(pa.bool_()).to_pylist()
        clears = inputs["clear"].to_pylist() if self._alert.clear else [h is False for h in hots]
        turns, changed, is_revisable = [], {}, IDENTITY in inputs.column_names
        times, arrivals = times_us(inputs).to_pylist(), inputs[ARRIVED].to_pylist()
        rows = zip(keys.to_pylist(), hots, clears, times, arrivals, strict=True)
        for place, (key, hot, clear, time_us, arrived_us) in enumerate(rows):
            since, alert = old = states.get(key, (None, None))
            if since is not None and time_us < since:
                # A state may outlive its key's newest time, as when rules are reordered.
                if self._alert.time and is_outdated(time_us, arrived_us, since):
                    continue
                since = time_us
            if hot and not alert:
                since = time_us if since is None else since
                if time_us - since >= self._held_us:
                    turns.append(Turn(alert := new_id(moment, place), "firing", time_us, place))
            elif alert and clear and not hot:
                turns.append(Turn(alert, "resolved", time_us, place))
                since = alert = None
            elif hot is False and not alert:
                since = None
            # A retraction ends an alert only if it is of the last row that was hot.
            if (since, alert) != old or (hot and is_revisable):
                changed[key] = place
                if since is None:
                    del states[key]
                else:
                    states[key] = since, alert
        return turns, states, changed

    def _retract(self, gone: Table, moment: Moment) -> Table | None:
        """The row that a state rests on has ceased to exist."""
        if not ((states := self._states.everything()) and IDENTITY in states.column_names):
            return None
        self._states.delete(ended := states.filter(columns.among(states[IDENTITY], gone[IDENTITY])))
        ids = enumerate(ended["id"].to_pylist())
        turns = [Turn(alert, "resolved", moment.now_us, place) for place, alert in ids if alert]
        return events(self._alert, turns, columns.unwrap(ended), moment) if turns else None
