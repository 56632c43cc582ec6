"""Incidents: things that happened once, that Headrace cannot mend, and that an operator must see."""

import os
from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Struct

from headrace_engine.place import Place
from headrace_engine.tasks import Bell, Scope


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
        stored = filter(None, (place.get(name, Incident) for name in list(place.values)))
        self._open = {one.id: one for one in sorted(stored, key=lambda one: one.time)}
        self._subjects = {_subject(one.name, one.key) for one in self}
        self._unannounced = [one for one in self if not one.is_announced]
        self._reported = Bell()

    def report(self, name: str, key: dict[str, str], message: str, row: dict[str, Any]) -> None:
        """Open an incident, unless one with that name and key is open."""
        if _subject(name, key) in self._subjects:
            return
        incident = Incident(os.urandom(16).hex(), name, key, message, row, self._now())
        self._place.set(incident.id, incident)
        self._open[incident.id] = incident
        self._subjects.add(_subject(name, key))
        self._unannounced.append(incident)
        self._reported.ring()

    @property
    def has_news(self) -> bool:
        return bool(self._unannounced)

    async def wait_for_news(self) -> None:
        await self._reported.until(lambda: self.has_news, Scope())

    def take_news(self) -> list[Incident]:
        """Those that have not been announced. The caller does that before its next `await`."""
        news = self._unannounced
        self._unannounced = []
        for incident in news:
            incident.is_announced = True
            self._place.set(incident.id, incident)
        return news

    def close(self, incident_id: str) -> None:
        if incident := self._open.pop(incident_id, None):
            self._place.drop(incident_id)
            self._subjects.remove(_subject(incident.name, incident.key))

    def __contains__(self, incident_id: str) -> bool:
        return incident_id in self._open

    def __iter__(self) -> Iterator[Incident]:
        return iter(list(self._open.values()))


def _subject(name: str, key: dict[str, str]) -> object:
    return name, frozenset(key.items())
