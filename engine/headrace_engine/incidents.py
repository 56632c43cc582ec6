"""Incidents: things that happened once, that Headrace cannot mend, and that an operator must see."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Struct

from headrace_engine.storage.state_tree import StateTree
from headrace_engine.tasks import Condition, Scope

SEGMENT_DAMAGED = "headrace.segment-damaged"
"""Both the readers of the log and the log cleaner report this."""


class Incident(Struct):
    """One of Headrace's own alerts, which fires until an operator resolves it."""

    id: str
    name: str
    key: dict[str, str]
    message: str
    row: dict[str, Any]
    time: float
    is_announced: bool = False
    """Whether its firing event is in the stream `alerts`."""


class Incidents:
    """The incidents that are open. A change commits with all else done before the next `await`."""

    def __init__(self, tree: StateTree, now: Callable[[], float]) -> None:
        self._tree = tree
        self._now = now
        stored = filter(None, (tree.get(name, Incident) for name in list(tree.values)))
        self._open = {each.id: each for each in sorted(stored, key=lambda each: each.time)}
        self._by_name: dict[str, dict[object, Incident]] = defaultdict(dict)
        """The open incidents, by name and then by key."""
        for incident in self:
            self._by_name[incident.name][_hashable(incident.key)] = incident
        self._unannounced = [incident for incident in self if not incident.is_announced]
        self._reported = Condition()

    def report(self, name: str, key: dict[str, str], message: str, row: dict[str, Any]) -> None:
        """Open an incident, unless one with that name and key is open."""
        if _hashable(key) in self._by_name[name]:
            return
        incident = Incident(os.urandom(16).hex(), name, key, message, row, self._now())
        self._tree.set(incident.id, incident)
        self._open[incident.id] = incident
        self._by_name[name][_hashable(key)] = incident
        self._unannounced.append(incident)
        self._reported.notify_all()

    def report_or_revise(
        self, name: str, key: dict[str, str], message: str, row: dict[str, Any]
    ) -> None:
        """Like `report`, but an incident that is open gets this message and row, with no new alert."""
        self.report(name, key, message, row)
        incident = self._by_name[name][_hashable(key)]
        incident.message = message
        incident.row = row
        self._tree.set(incident.id, incident)

    @property
    def has_unannounced(self) -> bool:
        return bool(self._unannounced)

    async def wait_for_unannounced(self) -> None:
        await self._reported.wait_for(lambda: self.has_unannounced, Scope())

    def take_unannounced(self) -> list[Incident]:
        """Mark the new incidents as announced. The caller announces them before its next `await`."""
        taken = self._unannounced
        self._unannounced = []
        for incident in taken:
            incident.is_announced = True
            self._tree.set(incident.id, incident)
        return taken

    def close(self, incident_id: str) -> None:
        if incident := self._open.pop(incident_id, None):
            self._tree.drop(incident_id)
            del self._by_name[incident.name][_hashable(incident.key)]

    def named(self, name: str) -> list[Incident]:
        """Return the open incidents of this name, oldest first."""
        return list(self._by_name[name].values())

    def __contains__(self, incident_id: str) -> bool:
        return incident_id in self._open

    def __iter__(self) -> Iterator[Incident]:
        return iter(list(self._open.values()))


def _hashable(key: dict[str, str]) -> object:
    return frozenset(key.items())
