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
from headrace_engine.rows import duck, jsonrows, tables
from headrace_engine.rows.tables import AS_OF, REVISED, Column, Table
from headrace_engine.stages import ALERTS, Fragment, Moment, Outcome, State
from headrace_services.alerts.element import Alert
from headrace_services.keys import key_inputs, key_text, time_input, times_us

_CHANGES = """
    SELECT place, key, hot FROM t
    QUALIFY hot IS DISTINCT FROM lag(hot) OVER (PARTITION BY key ORDER BY place) ORDER BY place
"""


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
        keys = duck.query(
            f"SELECT {key_text(inputs, self._keys)} AS key FROM t",
            {name: inputs[name] for name in ["hot", *self._keys]},
        )["key"]
        table = pa.table(
            {"place": tables.places(inputs.num_rows), "key": keys, "hot": inputs["hot"]}
        )
        if revisable:
            table = table.filter(_current(state, keys, inputs))
        suspects = pa.concat_arrays(
            [pa.array(list(firing), pa.string()), *table["key"].filter(table["hot"]).chunks]
        )
        table = table.filter(pc.and_(pc.is_valid(table["hot"]), pc.is_in(table["key"], suspects)))
        changes = []
        for change in duck.query(
            _CHANGES, dict(zip(table.column_names, table.columns, strict=True))
        ).to_pylist():
            place, key, hot = change.values()
            if hot and key not in firing:
                firing[key] = hashlib.sha256(
                    f"{moment.run} {moment.name} {moment.number} {place}".encode()
                ).hexdigest()[:32]
                state.put(f"firing/{key}", firing[key].encode())
                changes.append((place, firing[key], "firing"))
            elif not hot and key in firing:
                state.delete(f"firing/{key}")
                changes.append((place, firing.pop(key), "resolved"))
        return Outcome(
            emitted={ALERTS: self._events(changes, rows, inputs, moment)} if changes else {}
        )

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


def _current(state: State, keys: Column, inputs: Table) -> Column:
    """Which rows count: all but the revisions of a window older than their key's newest."""
    cells = [f"newest/{key}" for key in keys.to_pylist()]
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
    return pa.array(current)


def _fill(template: str, row: dict[str, Any]) -> str:
    def value(match: re.Match[str]) -> str:
        path = [match[1]] if match[1] in row else match[1].split(".")
        if path[0].lower() not in map(str.lower, row):
            return match[0]
        found = reduce(field_of, path, row)
        return found if isinstance(found, str) else show(found, 1000)

    return re.sub(r"\{([^{}]+)\}", value, template)
