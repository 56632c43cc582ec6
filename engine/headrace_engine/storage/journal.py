"""Group commit: whatever changes while one transaction syncs shares the next.

A transaction is cut only between turns of the event loop. So changes made with no `await` among
them commit together, and commits keep the order of changes. All atomicity rests on this.
"""

import asyncio
from collections.abc import Callable
from typing import Any, NoReturn

import msgspec

from headrace_engine.storage import Changes, Store

_DELETED = object()


def _source(expression: Any) -> str:
    """A handler's terms are stored with their expressions as text."""
    return str(expression.source)


encode = msgspec.json.Encoder(enc_hook=_source).encode
canonical = msgspec.json.Encoder(order="sorted").encode
"""Encodes equal values as equal bytes, for digests and idempotency keys."""


class Journal:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._create_future = asyncio.get_running_loop().create_future
        self.before_commit: list[Callable[[], object]] = []
        """The last chance to add to a transaction."""
        self._changes = Changes()
        self._entries: dict[tuple[str, str], Any] = {}
        self._unstored: set[tuple[str, str]] = set()
        self._dirty = asyncio.Event()
        self._next: list[asyncio.Future[None]] = []
        self._syncing: list[asyncio.Future[None]] | None = None

    @property
    def changes(self) -> Changes:
        """The next transaction, to add to."""
        self._dirty.set()
        return self._changes

    def put(self, key: tuple[str, str], value: Any, new: bool) -> None:
        """Set an entry to bytes, or to anything else as JSON: as it is when the transaction is cut."""
        if not self._entries:
            self._dirty.set()
        if new and key not in self._entries:
            self._unstored.add(key)
        self._entries[key] = value

    def delete(self, key: tuple[str, str]) -> None:
        if key in self._unstored:
            self._unstored.remove(key)
            del self._entries[key]
        else:
            self._entries[key] = _DELETED
            self._dirty.set()

    def clear_keyed_state(self, owner: str) -> None:
        """Delete the cells of every owner that begins so."""
        changes = self.changes
        changes.cleared.append(owner)
        changes.keyed_state = {
            key: value for key, value in changes.keyed_state.items() if not key[0].startswith(owner)
        }

    async def durable(self) -> None:
        """Return once every change made so far is on disk."""
        waiters = self._next if self._dirty.is_set() else self._syncing
        if waiters is not None:
            waiters.append(done := self._create_future())
            await done

    async def write(self) -> NoReturn:
        """Commit for ever. If a commit fails, memory is ahead of the disk, and all work must end."""
        while True:
            await self._dirty.wait()
            for add in self.before_commit:
                add()
            self._dirty.clear()
            changes, self._changes = self._changes, Changes()
            changes.entries = {
                key: None if value is _DELETED else value if type(value) is bytes else encode(value)
                for key, value in self._entries.items()
            }
            self._entries.clear()
            self._unstored.clear()
            self._syncing, self._next = self._next, []
            await self.store.commit(changes)
            del changes
            for waiter in self._syncing:
                if not waiter.done():
                    waiter.set_result(None)
            self._syncing = None
            # Let those just woken make their changes, so that they share a transaction again.
            await asyncio.sleep(0)
