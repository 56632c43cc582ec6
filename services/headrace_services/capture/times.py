"""Text as times and dates."""

from contextlib import suppress
from datetime import UTC, datetime

import pyarrow as pa

from headrace_engine.rows import tables
from headrace_engine.rows.tables import Column


def read_times(texts: Column, kind: str) -> Column:
    """ISO 8601 as a column of the kind `time` or `date`. What is not that becomes NULL."""
    routes = (
        [[pa.date32()]] if kind == "date" else [[tables.TIME], [pa.timestamp("us"), tables.TIME]]
    )
    for route in routes:
        with suppress(pa.ArrowInvalid):
            return texts.cast(route[0]).cast(route[-1])
    # Arrow reads a column only if all its values have a zone, or none has.
    times = pa.array([_time(text) for text in texts.to_pylist()], tables.TIME)
    return times.cast(pa.timestamp("us")).cast(pa.date32()) if kind == "date" else times


def _time(text: str | None) -> datetime | None:
    try:
        moment = datetime.fromisoformat((text or "").strip())
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return None
