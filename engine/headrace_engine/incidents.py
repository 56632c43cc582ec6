"""Incidents: things that happened once, that Headrace cannot mend, and that an operator must see."""

import os
from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Struct

from headrace_engine.place import Place


class Incident(Struct):
    """One of Headrace's own alerts, which fires until an operator resolves it."""

    id: str
    name: str
    key: dict[str, str]
    message: str
    row: dict[str, Any]
    time: float
    is_announced: bool = False
    """Its firing is in the stream `alerts`."""


class Incidents:
    """The incidents that are open. A change commits with all else done before the next `await`."""

    def __init__(self, place: Place, now: Callable[[], float]) -> None:
        self._place = place
        self._now = now

    def report(self, name: str, key: dict[str, str], message: str, row: dict[str, Any]) -> None:
        """Open an incident, unless one with that name and key is open."""
        if not any(known.name == name and known.key == key for known in self):
            self.save(Incident(os.urandom(16).hex(), name, key, message, row, self._now()))

    def save(self, incident: Incident) -> None:
        self._place.set(incident.id, incident)

    def close(self, incident_id: str) -> None:
        self._place.drop(incident_id)

    def __contains__(self, incident_id: str) -> bool:
        return incident_id in self._place.values

    def __iter__(self) -> Iterator[Incident]:
        for incident_id in list(self._place.values):
            if incident := self._place.get(incident_id, Incident):
                yield incident
