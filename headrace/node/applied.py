"""The stored record of each applied document, which applying and scheduling share."""

import asyncio
from typing import Any
from weakref import WeakValueDictionary

from msgspec import Struct

from headrace_engine.storage.keys import ServerKey
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.workflow.lifecycle import State

BUSY = (State.RUNNING, State.WAITING, State.STOPPING, State.STOPPED)
"""A run in one of these states overlaps with its document's next scheduled run."""


class Applied(Struct):
    """A document as it was last applied, with its latest run and where its schedule stands."""

    source: bytes
    values: dict[str, Any]
    run: str | None = None
    due: float | None = None
    """When the next scheduled run is due."""
    owed: int = 0
    """How many scheduled runs wait for the last run to end."""
    due_before: float | None = None
    """What was due when the system clock was last set back."""


class AppliedDocuments:
    """The applied documents, by name. Hold a document's `lock` while changing its record."""

    def __init__(self, tree: StateTree) -> None:
        self._tree = tree
        self._forgotten = tree.child(ServerKey.FORGOTTEN_DOCUMENTS)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._scheduled = {name: one for name, one in self.all().items() if one.due}

    def lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    def get(self, name: str) -> Applied | None:
        return self._tree.get(name, Applied)

    def all(self) -> dict[str, Applied]:
        return {name: applied for name in self._tree.values if (applied := self.get(name))}

    def scheduled(self) -> list[tuple[str, Applied]]:
        """Return the documents that have a next scheduled run, each after its name."""
        return list(self._scheduled.items())

    def put(self, name: str, applied: Applied) -> None:
        self._tree.set(name, applied)
        self._forgotten.drop(name)
        if applied.due:
            self._scheduled[name] = applied
        else:
            self._scheduled.pop(name, None)

    def forget(self, name: str) -> None:
        self._tree.drop(name)
        self._scheduled.pop(name, None)
        self._forgotten.set(name, True)

    def was_forgotten(self, name: str) -> bool:
        return name in self._forgotten.values
