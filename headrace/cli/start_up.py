"""Spares a command the imports that its libraries would make for nothing."""

import importlib
from functools import cache

from headrace_broker.hiding import Hidden

_PLUG_IN_GROUPS = ("headrace.stages", "headrace.models")


def hide_pandas() -> None:
    """Hide pandas, unless a plug-in may use it. Call this only if no Python service is to be run."""
    Hidden("pandas", is_needed=_has_plug_ins).install()


@cache
def _has_plug_ins() -> bool:
    from importlib.metadata import entry_points

    return any(
        entry.group in _PLUG_IN_GROUPS and not entry.module.startswith("headrace_services.")
        for entry in entry_points()
    )


def import_structlog() -> None:
    """Import structlog without rich, whose tracebacks our logs do not use."""
    with Hidden("rich"):
        importlib.import_module("structlog")
