"""The step of an alert. Only the rows that can change a key's state become Python objects."""

import hashlib
import re
from functools import reduce
from itertools import compress
from typing import Any

import msgspec
import pyarrow.compute as pc

from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.evaluate import field_of
from headrace_dscl.expressions.tree import Node
from headrace_dscl.values import format_time, show
from headrace_engine.rows import duck, jsonrows, tables
from headrace_engine.rows.tables import AS_OF, REVISED, Column, Table
from headrace_engine.stages import ALERTS, Fragment, Moment, Outcome, State
from headrace_services.alerts.element import Alert
from headrace_services.keys import key_inputs, time_input, times_us

_SIFT_FROM_ROWS = 2000
"""Fewer rows take less time in Python than a query takes to start."""


class Alerts:
    outputs: Fragment | None = None

    def __init__(self, alert: Alert) -> None:
        self._alert = alert
        self._keys = list(key_inputs(alert.by))
        columns = key_inputs(alert.by) | ({"t": time_input(alert.time)} if alert.time else {})
        columns["hot"] = Expression(alert.when.text, Node("and", (alert.when.tree,)))
        self.inputs = Fragment(
            columns=columns, keep=tuple(columns), required=("t",) if alert.time else ()
        )
        self._firing: dict[str, str] | None = None

    def step(
        self, state: State, rows: Table, inputs: Table, gone: Table | None, moment: Moment
    ) -> Outcome:
        if self._firing is None:
            self._firing = {
                key.removeprefix("firing/"): value.decode()
                for key, value in state.scan("firing/", "firing0")
            }
        firing, revisable = self._firing, AS_OF in inputs.column_names
        if not (inputs.num_rows and (revisable or firing or pc.any(inputs["hot"]).as_py())):
            return Outcome()
        table = inputs.append_column("place", tables.places(inputs.num_rows))
        if not revisable and table.num_rows >= _SIFT_FROM_ROWS:
            table = table.take(self._turning_points(table))
        columns = [table[name].to_pylist() for name in self._keys]
        keys = [_key_text(values) for values in zip(*columns, strict=True)] or [
            "[]"
        ] * table.num_rows
        current = _current(state, keys, table) if revisable else [True] * table.num_rows
        changes = []
        for place, key, hot in compress(
            zip(table["place"].to_pylist(), keys, table["hot"].to_pylist(), strict=True), current
        ):
            if hot and key not in firing:
                firing[key] = hashlib.sha256(
                    f"{moment.run} {moment.name} {moment.number} {place}".encode()
                ).hexdigest()[:32]
                state.put(f"firing/{key}", firing[key].encode())
                changes.append((place, firing[key], "firing"))
            elif hot is False and key in firing:
                state.delete(f"firing/{key}")
                changes.append((place, firing.pop(key), "resolved"))
        return Outcome(
            emitted={ALERTS: self._events(changes, rows, inputs, moment)} if changes else {}
        )

    def _turning_points(self, table: Table) -> Column:
        """The places where a key's condition is first known, or differs from the time before."""
        by = f"PARTITION BY {', '.join(self._keys)}" if self._keys else ""
        sql = f"""SELECT place FROM t WHERE hot IS NOT NULL
            QUALIFY hot IS DISTINCT FROM lag(hot) OVER ({by} ORDER BY place) ORDER BY place"""
        return duck.query(sql, {name: table[name] for name in ("place", "hot", *self._keys)})[
            "place"
        ]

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


def _key_text(values: tuple[Any, ...]) -> str:
    """It stays the same when a field widens from integers to doubles."""
    whole = [
        int(value) if isinstance(value, float) and value.is_integer() else value for value in values
    ]
    return msgspec.json.encode(whole).decode()


def _current(state: State, keys: list[str], inputs: Table) -> list[bool]:
    """Which rows count: all but the revisions of a window older than their key's newest."""
    cells = [f"newest/{key}" for key in keys]
    stored = {cell: int(value) for cell, value in state.get(set(cells)).items()}
    newest, current = dict(stored), []
    for cell, as_of, revised in zip(
        cells, inputs[AS_OF].to_pylist(), inputs[REVISED].to_pylist(), strict=True
    ):
        if as_of is not None:
            newest[cell] = max(as_of, newest.get(cell, as_of))
        current.append(not revised or as_of == newest[cell])
    for cell, as_of in newest.items() - stored.items():
        state.put(cell, str(as_of).encode())
    return current


def _fill(template: str, row: dict[str, Any]) -> str:
    def value(match: re.Match[str]) -> str:
        path = [match[1]] if match[1] in row else match[1].split(".")
        if path[0].lower() not in map(str.lower, row):
            return match[0]
        found = reduce(field_of, path, row)
        return found if isinstance(found, str) else show(found, 1000)

    return re.sub(r"\{([^{}]+)\}", value, template)
