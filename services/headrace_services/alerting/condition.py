"""The operator of an alert with a `when` condition.

A row for which the condition holds is called hot. Each key is in one of three states:

    inactive   nothing is stored
    pending    since a hot row, whose time is stored; a row where the condition is false ends this
    firing     since a hot row that came at least `for` after the first; the alert's id is stored too

A firing key resolves at a row that is not hot and clears it, or when the hot row that its state
rests on is retracted. Most rows belong to inactive keys and are not hot. Those change nothing and
are not looked at. The others are found in an index that rules share, so a rule costs what concerns it.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.tree import Node
from headrace_engine.rows import columns, null_padding, taking
from headrace_engine.rows.tables import ARRIVED, IDENTITY, Column, Table
from headrace_engine.stages import ALERTS, Batch, Machine, Moment, Outcome, State
from headrace_engine.streaming.state_backend.revisions import revisable
from headrace_services.alerting.active_keys import ActiveKeys, KeyState
from headrace_services.alerting.events import (
    AlertEvents,
    Transition,
    build_events,
    new_alert_id,
    remembered_columns,
)
from headrace_services.alerting.key_index import KeyIndex, batch_keys, index_of
from headrace_services.alerting.order import OrderFilter, is_outdated, unusable_times
from headrace_services.alerting.rule import AlertRule
from headrace_services.stages.keys import inputs_of, times_us

_SCAN_KEYS_PER_ROW = 4
"""Up to this many stored keys for each row, scanning them all costs less than a lookup a row."""
_FEW_ROWS = 64
"""Following so many rows one by one costs less than finding those that matter."""
_LOOKAHEAD = 4
_INACTIVE = None, None


class _Result(NamedTuple):
    """What the state machine has made of some rows."""

    before: dict[str, KeyState]
    after: dict[str, KeyState]
    changed: dict[str, int]
    """For each key whose state has changed, the last row that changed it."""
    transitions: list[Transition]
    left_active: list[int]
    """The rows after which their key was active, so that its next row matters."""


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
        self._active = ActiveKeys(state)
        self._order = OrderFilter(rule, state)

    def ignores(self, inputs: Mapping[str, Column]) -> bool:
        return (
            self._active.is_empty and self._order.keeps_all(inputs) and not _has_true(inputs["hot"])
        )

    def is_in_memory(self, inputs: Table) -> bool:
        names = inputs.column_names
        return (
            self._active.is_in_memory
            and not self._order.must_judge(names)
            and IDENTITY not in names
        )

    def step(self, batch: Batch, moment: Moment) -> Outcome:
        outcome = Outcome()
        if moment.clock_step_us and self._held_us and not self._rule.time:
            self._active.shift(moment.clock_step_us)  # The step must not count for `for`.
        transitions = self._process_rows(batch, moment, outcome) if batch.inputs.num_rows else []
        resolves = self._retract(batch.gone, moment) if batch.gone else None
        if resolves:
            events = build_events(self._rule, transitions, batch.rows, moment)
            outcome.emitted[ALERTS] = null_padding.concat_events(filter(None, [events, resolves]))
        elif transitions:
            outcome.emitted[ALERTS] = AlertEvents(self._rule, transitions, batch.rows, moment)
        return outcome

    def _process_rows(self, batch: Batch, moment: Moment, outcome: Outcome) -> list[Transition]:
        """Update the keys' states with the batch's rows, and return the transitions."""
        inputs = batch.inputs
        if self._rule.time:
            outcome.refused = unusable_times(inputs, self._rule.time)
        is_counted = self._order.counted_rows(batch, moment, outcome)
        if self._active.is_empty and not _has_true(inputs["hot"]):
            return []

        if inputs.num_rows <= _FEW_ROWS and not is_counted.false_count:
            keys = columns.keys_of(inputs).to_pylist()
            result = self._apply_rows(keys, inputs, range(inputs.num_rows), moment)
        else:
            result = self._apply_relevant_rows(inputs, is_counted, moment)

        before, after, changed = result.before, result.after, result.changed
        if changed:
            active = {key: after[key] for key in changed if key in after}
            ended = [key for key in changed if key in before and key not in after]
            rests_on = self._retractable(batch, [changed[key] for key in active])
            self._active.update(active, ended, rests_on)
        return result.transitions

    def _apply_relevant_rows(self, inputs: Table, is_counted: Column, moment: Moment) -> _Result:
        """Run the state machine over the rows that count and are hot, or whose key is active."""
        keys = batch_keys(inputs)

        def apply(rows: Column) -> _Result:
            own_keys = keys.take(rows).to_pylist()
            return self._apply_rows(own_keys, taking.take(inputs, rows), rows.to_pylist(), moment)

        active_keys = self._active.keys(_SCAN_KEYS_PER_ROW * len(keys))
        if active_keys is None or len(keys) <= _FEW_ROWS or not is_counted.true_count:
            return apply(pc.indices_nonzero(is_counted))

        index = index_of(keys, is_counted)
        rows = _likely_rows(inputs, is_counted, index, index.first_rows(active_keys))
        result = apply(rows)
        needed = index.next_rows(pa.array(result.left_active, pa.int64()))
        missed = needed.filter(pc.invert(columns.among(needed, rows)))
        return apply(_union(rows, index.rows_like(missed))) if len(missed) else result

    def _retractable(self, batch: Batch, row_indices: list[int]) -> Table | None:
        """If the batch's rows may be retracted, return what a state must keep of each of these."""
        identities = revisable(batch.inputs)
        if identities is None:
            return None
        kept = remembered_columns(self._rule, batch.rows) | {IDENTITY: identities}
        return pa.table(kept).take(pa.array(row_indices, pa.int64()))

    def _apply_rows(
        self, keys: list[str], inputs: Table, indices: Sequence[int], moment: Moment
    ) -> _Result:
        """Run the state machine over some rows of a batch. Nothing is stored."""
        before = self._active.find(set(keys)) if keys else {}
        states = dict(before)
        hots = _is_hot(inputs).to_pylist()
        clears = inputs["clear"].to_pylist() if self._rule.clear else [h is False for h in hots]
        times = times_us(inputs).to_pylist()
        arrivals = inputs[ARRIVED].to_pylist()
        is_revisable = IDENTITY in inputs.column_names

        transitions = []
        changed = {}
        left_active = []
        rows = zip(indices, keys, hots, clears, times, arrivals, strict=True)
        for index, key, hot, clear, time_us, arrived_us in rows:
            previous = states.get(key, _INACTIVE)
            since_us, alert_id = previous
            if since_us is not None and time_us < since_us:
                # A state may outlive its key's newest time, as when rules are reordered.
                if self._rule.time and is_outdated(time_us, arrived_us, since_us):
                    left_active.append(index)
                    continue
                since_us = time_us
            if hot and not alert_id:
                if since_us is None:
                    since_us = time_us
                if time_us - since_us >= self._held_us:
                    alert_id = new_alert_id(moment, index)
                    transitions.append(Transition(alert_id, "firing", time_us, index))
            elif alert_id and clear and not hot:
                ids = alert_id.split()  # Format 1 may have fired for several spellings of the key.
                transitions += [Transition(each, "resolved", time_us, index) for each in ids]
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
            if since_us is not None:
                left_active.append(index)
        return _Result(before, states, changed, transitions, left_active)

    def _retract(self, gone: Table, moment: Moment) -> Table | None:
        """End each state that rests on a retracted row, and return the resolves."""
        ended = self._active.retract(gone[IDENTITY])
        if not ended:
            return None
        transitions = [
            Transition(alert_id, "resolved", moment.now_us, index)
            for index, ids in enumerate(ended["id"].to_pylist())
            for alert_id in (ids or "").split()
        ]
        return build_events(self._rule, transitions, columns.unwrap(ended), moment)


def _likely_rows(inputs: Table, is_counted: Column, index: KeyIndex, first_rows: Column) -> Column:
    """Return the hot rows and `first_rows`, and after each the next few of its key until one clears."""
    is_hot = columns.contiguous(_is_hot(inputs))
    clears = pc.invert(is_hot)
    if "clear" in inputs.column_names:
        clears = pc.and_(clears, columns.contiguous(inputs["clear"]).cast(pa.bool_()))
    hot_rows = pc.indices_nonzero(pc.and_(is_hot, is_counted)).cast(pa.int64())
    found = [pa.concat_arrays([hot_rows, first_rows])]
    for _ in range(_LOOKAHEAD):
        unsettled = found[-1].filter(pc.invert(clears.take(found[-1])).fill_null(True))
        if not len(unsettled):
            break
        found.append(index.next_rows(unsettled))
    return _union(*found)


def _union(*rows: Column) -> Column:
    return pc.unique(pa.concat_arrays(rows)).sort()


def _has_true(values: Column) -> bool:
    """Return whether a condition holds for any row. It has no type if it is NULL for every row."""
    return values.null_count < len(values) and any(chunk.true_count for chunk in values.chunks)


def _is_hot(inputs: Table) -> Column:
    """Return the input `hot` as booleans. It has no type if it is NULL for every row."""
    hot = inputs["hot"]
    return hot if hot.type == pa.bool_() else hot.cast(pa.bool_())
