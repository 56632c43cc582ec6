"""What runs ask of the alert desk, which is a floor above."""

from collections.abc import Sequence
from typing import Any, Protocol

from msgspec import Struct


class Retirement(Struct, frozen=True):
    """Alerts whose rule has gone: those of a run, or of all a document's runs."""

    run: str = ""
    document: str = ""
    activities: frozenset[str] | None = None
    """None: all of them, but those whose state a later run inherits."""


class Alerting(Protocol):
    """What either method does commits with whatever else is done before the next `await`."""

    def retire(self, which: Retirement) -> None:
        """Resolve them."""

    def notify(self, event: dict[str, Any], document: str, destinations: Sequence[str]) -> None:
        """Send a notice that has no resolve."""
