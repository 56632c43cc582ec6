"""The keyed state of a stage: ordered keys and values, which commit with each batch.

A stage may take its next batch before the last has committed, so the store can be behind. Each
step's changes therefore stay in memory until they are on disk. A read looks at the current step's
changes first, then at those of earlier steps, and only then at the store.
"""

import asyncio
from collections import deque
from collections.abc import Coroutine, Iterable
from typing import Any

from headrace_engine.engine import Engine

StateChanges = dict[str, bytes | None]
"""By key: the new value, or None if the key is deleted."""
READ_SHARE = 0.2
"""The share of the memory budget that one read may return. Aggregating it takes thrice that."""


class KeyedState:
    """The `State` that a stateful stage is given.

    It is made on the event loop. `get` and `scan` block, so they must be called on a worker thread,
    by way of `BatchTransaction.run_with_state`.
    """

    def __init__(self, engine: Engine, owner: str) -> None:
        self.owner = owner
        """The name under which the store keeps these keys."""
        self.read_bytes_max = int(engine.memory.limit_bytes * READ_SHARE)
        self._store = engine.store
        self._loop = asyncio.get_running_loop()
        self._unstored: deque[StateChanges] = deque()
        """The changes of finished steps that are not yet on disk, oldest first."""
        self._changes: StateChanges = {}
        """The changes of the current step."""
        self._overlay: StateChanges = {}
        """Both of those, merged."""

    def begin_step(self) -> None:
        self._overlay = {key: value for step in self._unstored for key, value in step.items()}

    def end_step(self) -> StateChanges:
        """Return the step's changes. If there are any, call `release_oldest` once they are on disk."""
        changes = self._changes
        self._changes = {}
        self._overlay = {}
        if changes:
            self._unstored.append(changes)
        return changes

    def release_oldest(self) -> None:
        """Drop the oldest step's changes from memory, as the store now has them."""
        self._unstored.popleft()

    def put(self, key: str, value: bytes) -> None:
        self._changes[key] = self._overlay[key] = value

    def delete(self, key: str) -> None:
        self._changes[key] = self._overlay[key] = None

    def get(self, keys: Iterable[str]) -> dict[str, bytes]:
        found = {}
        unchanged = []
        for key in keys:
            if key not in self._overlay:
                unchanged.append(key)
            elif (value := self._overlay[key]) is not None:
                found[key] = value
        if not unchanged:
            return found
        return self._block_on(self._store.keyed_state(self.owner, unchanged)) | found

    def get_shared(self, owner: str, keys: list[str]) -> dict[str, bytes]:
        """Read the keyed state of an owner that is no stage, and never changes."""
        return self._block_on(self._store.keyed_state(owner, keys))

    def scan(self, start: str, stop: str, limit: int = 2**31) -> list[tuple[str, bytes]]:
        changed = {key: value for key, value in self._overlay.items() if start <= key < stop}
        deletions = sum(value is None for value in changed.values())
        stored = self._block_on(self._store.scan(self.owner, start, stop, limit + deletions))
        merged = dict(stored) | changed
        entries = [(key, value) for key in sorted(merged) if (value := merged[key]) is not None]
        return entries[:limit]

    def _block_on[T](self, read: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(read, self._loop).result()
