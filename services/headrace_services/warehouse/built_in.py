"""The columns of the built-in streams, which a query can name before there is any event."""

from collections.abc import Mapping

from headrace_dscl.shapes import DOUBLE, INTEGER, JSON, TEXT, TIME, Shape
from headrace_engine.stages import ALERT_HISTORY, ALERTS, ATTEMPTS, DEAD_LETTERS


def _columns(names: str, **others: Shape) -> dict[str, Shape]:
    """Return columns that are text, apart from the `others`."""
    return {name: others.get(name, TEXT) for name in names.split()}


COLUMNS: Mapping[str, Mapping[str, Shape]] = {
    ALERTS: _columns("id name state key severity message time run row", key=JSON, row=JSON),
    ALERT_HISTORY: _columns(
        "time what alert name document key severity message channel by note", time=TIME, key=JSON
    ),
    ATTEMPTS: _columns(
        "time run activity turn attempt service endpoint duration_s outcome message",
        attempt=INTEGER,
        duration_s=DOUBLE,
    ),
    DEAD_LETTERS: _columns(
        "id stream run activity reason record header record_base64", record=JSON
    ),
}
