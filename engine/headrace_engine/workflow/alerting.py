"""The records that runs pass to the alert manager."""

import os
from typing import Any

from msgspec import Struct

from headrace_dscl.values import format_time


class Retirement(Struct, frozen=True):
    """Alerts whose rule has gone: those of a run, or of all a document's runs."""

    run: str = ""
    document: str = ""
    activities: frozenset[str] | None = None
    """None: all of them, but those whose state a later run inherits."""


def notice(
    name: str, severity: str, message: str, now: float, run: str | None, row: dict[str, Any]
) -> dict[str, Any]:
    """An event that has no resolve."""
    event = {"id": os.urandom(16).hex(), "name": name, "state": "notice", "key": {}}
    return event | {
        "severity": severity,
        "message": message,
        "time": format_time(now),
        "run": run,
        "row": row,
    }
