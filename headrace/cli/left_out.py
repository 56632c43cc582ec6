"""What `run` and `status` print about rows that an alert stage skipped because of their time."""

from collections.abc import Iterator, Mapping
from typing import Any

_REASONS = {
    "too_old": "as older than rows that came before",
    "from_future": "as from the future; check the times, and the system clock",
}


def left_out(activity: Mapping[str, Any]) -> Iterator[str]:
    """Yield a line for each reason for which this activity of a run object skipped rows."""
    for name, reason in _REASONS.items():
        if count := activity.get(name):
            rows = "row" if count == 1 else "rows"
            yield f"{activity['id']}: left out {count:,} {rows} {reason}"
