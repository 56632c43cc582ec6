"""The step of an alert. Only the rows that can change a key's state become Python objects."""

import hashlib
import re
from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.evaluate import field_of
from headrace_dscl.expressions.tree import Node
from headrace_dscl.values import format_time, show
from headrace_engine.keyed import columns
from headrace_engine.keyed.ledger import AT, NAME, UNTIL, Ledger
from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.tables import AS_OF, REVISED, Table
from headrace_engine.stages import ALERTS, Batch, Machine, Moment, Outcome, State
from headrace_services.alerts.element import Alert
from headrace_services.keys import inputs_of, keys_of, times_us


class Alerts(Machine):
    def __init__(self, alert: Alert, state: State) -> None:
        hot = Expression(alert.when.text, Node("and", (alert.when.tree,)))
        self._alert, self.inputs = alert, inputs_of(alert.by, alert.time, hot=hot)
        self._firing, self._newest = Ledger(state, "firing"), Ledger(state, "newest")

    def step(self, batch: Batch, moment: Moment) -> Outcome:
        inputs = batch.inputs
        if not inputs.num_rows:
            return Outcome()
        hot = inputs["hot"].cast(pa.bool_())
        if self._firing.is_empty and not (pc.any(hot).as_py() or REVISED in inputs.column_names):
            return Outcome()
        keys = keys_of(inputs)
        rows = pa.table(
            {NAME: keys, AT: columns.hashes(keys), "hot": hot, "place": tables.places(len(keys))}
        )
        if REVISED in inputs.column_names:
            rows = self._current(rows, inputs, moment)
        rows = rows.filter(pc.is_valid(rows["hot"]))
        found = self._firing.find(rows[AT])
        firing: dict[str, str] = {}
        if found:
            rows = tables.concat(
                [found.append_column("hot", tables.repeat(True, found.num_rows)), rows]
            )
        before = pc.fill_null(rows["hot"].take(columns.earlier(rows[NAME], rows["hot"])), False)
        turns = rows.filter(pc.and_(pc.not_equal(rows["hot"], before), pc.is_valid(rows["place"])))
        if not turns:
            return Outcome()
        if found:
            found = found.filter(columns.among(found[NAME], turns[NAME]))
            firing = dict(zip(found[NAME].to_pylist(), found["id"].to_pylist(), strict=True))
        changes = []
        for place, key, is_hot in zip(
            *(turns[n].to_pylist() for n in ("place", NAME, "hot")), strict=True
        ):
            if is_hot:
                firing[key] = hashlib.sha256(
                    f"{moment.run} {moment.name} {moment.number} {place}".encode()
                ).hexdigest()[:32]
            changes.append((place, firing[key], "firing" if is_hot else "resolved"))
        ends = tables.with_column(turns, "id", pa.array([name for _, name, _ in changes])).filter(
            columns.is_last(turns[NAME])
        )
        self._firing.put(ends.filter(ends["hot"]).select([AT, NAME, "id"]))
        self._firing.delete(ends.filter(pc.invert(ends["hot"])))
        return Outcome(emitted={ALERTS: self._events(changes, batch.rows, inputs, moment)})

    def _current(self, rows: Table, inputs: Table, moment: Moment) -> Table:
        """The rows that count: all but the revisions of a window older than their key's newest."""
        until = tables.repeat(moment.now_us + moment.revisable_us, rows.num_rows)
        seen = pa.table({NAME: rows[NAME], AT: rows[AT], AS_OF: inputs[AS_OF], UNTIL: until})
        self._newest.expire(moment.now_us)
        known = self._newest.find(rows[AT])
        both = tables.concat([known, seen]) if known else seen
        newest = columns.greatest_by(both[AS_OF], columns.codes(both[NAME]))[
            both.num_rows - rows.num_rows :
        ]
        self._newest.put(
            tables.with_column(seen, AS_OF, newest).filter(columns.is_last(rows[NAME]))
        )
        is_old = pc.and_kleene(inputs[REVISED], pc.less(inputs[AS_OF], newest))
        return rows.filter(pc.invert(pc.fill_null(is_old, False)))

    def _events(
        self, changes: list[tuple[int, str, str]], rows: Table, inputs: Table, moment: Moment
    ) -> Table:
        alert, places = self._alert, [place for place, _, _ in changes]
        times = times_us(inputs).take(places).to_pylist()
        events = [
            {
                "id": alert_id,
                "name": alert.name,
                "state": state,
                "key": {name: field_of(row, name) for name in alert.by},
                "severity": alert.severity,
                "message": _fill(alert.message, row)
                if alert.message
                else f"{alert.name}: {alert.when.text}",
                "time": format_time(time_us / 1e6),
                "run": moment.run,
                "row": row,
            }
            for (_, alert_id, state), row, time_us in zip(
                changes, jsonrows.records(rows.take(places)), times, strict=True
            )
        ]
        return tables.table_of(events, moment.now_us)


def _fill(template: str, row: dict[str, Any]) -> str:
    def value(match: re.Match[str]) -> str:
        path = [match[1]] if match[1] in row else match[1].split(".")
        if path[0].lower() not in map(str.lower, row):
            return match[0]
        found = reduce(field_of, path, row)
        return found if isinstance(found, str) else show(found, 1000)

    return re.sub(r"\{([^{}]+)\}", value, template)
