"""The operator of an alert with a `when` condition.

A row for which the condition holds is called hot. Each key is in one of three states:

    inactive   nothing is stored
    pending    since a hot row, whose time is stored; a row where the condition is false ends this
    firing     since a hot row that came at least `for` after the first; the alert's id is stored too

A firing key resolves at a row that is not hot and clears it, or when the hot row that its state
rests on is retracted. Most rows belong to inactive keys and are not hot. Arrow filters those out,
so only the rows that can change a key's state become Python objects.
"""

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.tree import Node
from headrace_engine.rows import columns, tables
from headrace_engine.rows.columns import keys_of
from headrace_engine.rows.tables import ARRIVED, IDENTITY, Column, Table
from headrace_engine.stages import ALERTS, Batch, Machine, Moment, Outcome, State
from headrace_engine.storage.keys import StateTableName
from headrace_engine.streaming.state_backend.revisions import revisable
from headrace_engine.streaming.state_backend.state_table import AT, NAME, StateTable
from headrace_services.alerting.events import (
    Transition,
    build_events,
    new_alert_id,
    remembered_columns,
)
from headrace_services.alerting.order import OrderFilter, is_outdated
from headrace_services.alerting.rule import AlertRule
from headrace_services.stages.keys import inputs_of, times_us
from headrace_services.stages.watermarks import unusable

_SCAN_KEYS_PER_ROW = 4
"""Up to this many stored keys for each row, scanning them all costs less than a lookup a row."""

_KeyState = tuple[int | None, str | None]
"""Since when a key has been hot, and its alert's id if it is firing."""
_INACTIVE: _KeyState = (None, None)


class ConditionAlert(Machine):
    """Fires and resolves an alert for each key, as the rule's condition comes and goes."""

    def __init__(self, rule: AlertRule, state: State) -> None:
        tests = {
            name: Expression(test.text, Node("and", (test.tree,)))
            for name, test in (("hot", rule.when), ("clear", rule.clear))
            if test
        }
        self.inputs = inputs_of(rule.by, rule.time, **tests)
        self._rule = rule
        self._held_us = round(rule.held_s * 1e6)
        self._states = StateTable(state, StateTableName.ALERT_STATES)
        self._order = OrderFilter(rule, state)

    def ignores(self, inputs: Table) -> bool:
        return (
            self._states.is_empty
            and self._order.keeps_all(inputs)
            and not any(chunk.cast(pa.bool_()).true_count for chunk in inputs["hot"].chunks)
        )

    def step(self, batch: Batch, moment: Moment) -> Outcome:
        outcome = Outcome()
        if moment.clock_step_us and self._held_us and not self._rule.time:
            self._follow_clock_step(moment.clock_step_us)
        events = []
        if batch.inputs.num_rows:
            events.append(self._process_rows(batch, moment, outcome))
        if batch.gone:
            events.append(self._retract(batch.gone, moment))
        if any(events):
            outcome.emitted[ALERTS] = tables.concat(filter(None, events))
        return outcome

    def _follow_clock_step(self, step_us: int) -> None:
        """Move each stored time with the system clock, so that the step does not count for `for`."""
        if states := self._states.everything():
            self._states.put(tables.with_column(states, "since", pc.add(states["since"], step_us)))

    def _process_rows(self, batch: Batch, moment: Moment, outcome: Outcome) -> Table | None:
        """Update the keys' states with the batch's rows, and return the events that result."""
        inputs = batch.inputs
        if self.ignores(inputs):
            return None
        if self._rule.time:
            outcome.refused = unusable(times_us(inputs), self._rule.time)
        is_counted = self._order.counted_rows(batch, moment, outcome)
        is_hot = inputs["hot"].cast(pa.bool_())
        if self._states.is_empty and not pc.any(is_hot).as_py():
            return None

        keys = keys_of(inputs)
        relevant = pc.indices_nonzero(pc.and_(is_counted, self._may_change_state(keys, is_hot)))
        if not len(relevant):
            return None
        keys = keys.take(relevant)
        inputs = inputs.take(relevant)
        addressed = pa.table({AT: columns.hashes(keys), NAME: keys})
        before = self._load(addressed[AT])
        after = dict(before)
        transitions, changed = self._apply_rows(after, keys, inputs, moment)
        if not changed:
            return None

        rows = batch.rows.take(relevant)
        active = {key: index for key, index in changed.items() if key in after}
        if active:
            self._store(after, active, addressed, inputs, rows)
        ended = [index for key, index in changed.items() if key in before and key not in after]
        if ended:
            self._states.delete(addressed.take(ended))
        return build_events(self._rule, transitions, rows, moment)

    def _may_change_state(self, keys: Column, is_hot: Column) -> Column:
        """Return whether each row's key may have a state, or has a hot row in this batch."""
        stored_keys = self._states.names(_SCAN_KEYS_PER_ROW * len(keys))
        if stored_keys is None:
            return tables.repeat(True, len(keys))
        hot_keys = columns.contiguous(keys.filter(is_hot))
        return columns.contiguous(columns.among(keys, pa.concat_arrays([stored_keys, hot_keys])))

    def _load(self, addresses: Column) -> dict[str, _KeyState]:
        found = self._states.find(addresses)
        if not found:
            return {}
        states = zip(found["since"].to_pylist(), found["id"].to_pylist(), strict=True)
        return dict(zip(found[NAME].to_pylist(), states, strict=True))

    def _store(
        self,
        states: dict[str, _KeyState],
        row_of_key: dict[str, int],
        addressed: Table,
        inputs: Table,
        rows: Table,
    ) -> None:
        """Store the states of some keys, each with what is needed of the row that it rests on."""
        of_rows = tables.columns_of(addressed) | remembered_columns(self._rule, rows)
        identities = revisable(inputs)
        if identities is not None:
            of_rows[IDENTITY] = identities
        stored = pa.table(of_rows).take(pa.array(row_of_key.values(), pa.int64()))
        since, ids = zip(*(states[key] for key in row_of_key), strict=True)
        stored = stored.append_column("since", pa.array(since, pa.int64()))
        self._states.put(stored.append_column("id", pa.array(ids, pa.string())))

    def _apply_rows(
        self, states: dict[str, _KeyState], keys: Column, inputs: Table, moment: Moment
    ) -> tuple[list[Transition], dict[str, int]]:
        """Run the state machine over the rows, updating `states` in place.

        Return the transitions, and for each key that has changed, the last row that changed it.
        """
        hots = inputs["hot"].cast(pa.bool_()).to_pylist()
        clears = inputs["clear"].to_pylist() if self._rule.clear else [h is False for h in hots]
        times = times_us(inputs).to_pylist()
        arrivals = inputs[ARRIVED].to_pylist()
        is_revisable = IDENTITY in inputs.column_names

        transitions = []
        changed = {}
        rows = zip(keys.to_pylist(), hots, clears, times, arrivals, strict=True)
        for index, (key, hot, clear, time_us, arrived_us) in enumerate(rows):
            previous = states.get(key, _INACTIVE)
            since_us, alert_id = previous
            if since_us is not None and time_us < since_us:
                # A state may outlive its key's newest time, as when rules are reordered.
                if self._rule.time and is_outdated(time_us, arrived_us, since_us):
                    continue
                since_us = time_us
            if hot and not alert_id:
                if since_us is None:
                    since_us = time_us
                if time_us - since_us >= self._held_us:
                    alert_id = new_alert_id(moment, index)
                    transitions.append(Transition(alert_id, "firing", time_us, index))
            elif alert_id and clear and not hot:
                transitions.append(Transition(alert_id, "resolved", time_us, index))
                since_us, alert_id = _INACTIVE
            elif hot is False and not alert_id:
                since_us = None
            # A retraction ends an alert only if it is of the last row that was hot.
            if (since_us, alert_id) != previous or (hot and is_revisable):
                changed[key] = index
                if since_us is None:
                    del states[key]
                else:
                    states[key] = since_us, alert_id
        return transitions, changed

    def _retract(self, gone: Table, moment: Moment) -> Table | None:
        """End each state that rests on a retracted row, and return the resolves."""
        states = self._states.everything()
        if not states or IDENTITY not in states.column_names:
            return None
        ended = states.filter(columns.among(states[IDENTITY], gone[IDENTITY]))
        self._states.delete(ended)
        transitions = [
            Transition(alert_id, "resolved", moment.now_us, index)
            for index, alert_id in enumerate(ended["id"].to_pylist())
            if alert_id
        ]
        return build_events(self._rule, transitions, columns.unwrap(ended), moment)
