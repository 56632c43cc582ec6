"""The records that runs pass to the alert manager."""

import os
from typing import Any

from msgspec import Struct

from headrace_dscl.values import format_time


class Retirement(Struct, frozen=True):
    """Selects the alerts whose rule has ended: those of one run, or of all runs of a document."""

    run: str = ""
    document: str = ""
    activities: frozenset[str] | None = None
    """The alert stages. None selects all, except those whose state a later run inherits."""


def notice(
    name: str, severity: str, message: str, now: float, run: str | None, row: dict[str, Any]
) -> dict[str, Any]:
    """Build a one-off alert event, which is never resolved."""
    return {
        "id": os.urandom(16).hex(),
        "name": name,
        "state": "notice",
        "key": {},
        "severity": severity,
        "message": message,
        "time": format_time(now),
        "run": run,
        "row": row,
    }
