"""The journal: write-behind with group commit.

The engine's state lives in memory. Code changes that state at once, and records each change in the
journal without waiting. One task commits all that has been recorded as one transaction. Whatever
changes while that transaction syncs shares the next one, so any number of writers pay for one sync.

Two rules make this safe:

- A transaction is closed only between iterations of the event loop. So changes with no `await`
  among them commit together, and commits keep the order of the changes. All atomicity rests on this.
- Before anything leaves the process, such as a call, a reply or a line of output, its sender awaits
  `Journal.durable`. So a crash can lose only changes that nobody outside has seen.

Waiters are woken through the pacer. While the next transaction is large, the pacer's queues wait for
it to be closed. That backpressure keeps each commit short, however large a burst is.

If a commit fails, memory is ahead of the store and cannot be rolled back, so the engine must stop.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

import msgspec

from headrace_broker.pacing import pacer
from headrace_broker.queueing import resolve
from headrace_dscl import decimals
from headrace_engine.storage import Changes, Store

_DELETED = object()
_Waiters = defaultdict[str, list[asyncio.Future[None]]]
"""By the pacer's queue through which they are woken."""
LARGE_TRANSACTION_ROWS = 1024
_READER_ITERATIONS = 4
"""Enough to plan a batch, to process it, to route its alerts, and to queue for the sync."""


def _expression_source(expression: Any) -> str:
    """Encode an expression as its source text. A handler's stored terms contain expressions."""
    return str(expression.source)


encode = msgspec.json.Encoder(enc_hook=_expression_source, decimal_format=decimals.as_stored).encode
"""Encodes the value of an entry as JSON."""
canonical = msgspec.json.Encoder(order="sorted", decimal_format=decimals.as_canonical).encode
"""Encodes equal values as equal bytes, for digests and idempotency keys."""


def _waiter_count(item: tuple[str, list[asyncio.Future[None]]]) -> int:
    return len(item[1])


class Journal:
    """Collects changes into the next transaction, and commits one transaction after another."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._create_future = asyncio.get_running_loop().create_future
        self.before_commit: list[Callable[[], object]] = []
        """Callbacks that run just before each transaction is closed, and may still add to it."""
        self.before_clearing: list[Callable[[Changes], Awaitable[None]]] = []
        """Callbacks that may amend a closed transaction which clears keyed state."""
        self._changes = Changes()
        self._entries: dict[tuple[str, str], Any] = {}
        """The entries of the next transaction, by owner and key, not yet encoded."""
        self._unstored: set[tuple[str, str]] = set()
        """The keys in `_entries` that the store does not have. Deleting one needs no write."""
        self._dirty = asyncio.Event()
        self._pacer = pacer()
        self._next_waiters: _Waiters = defaultdict(list)
        self._syncing_waiters: _Waiters | None = None
        """The waiters for the commit that is under way, or None between commits."""
        self._has_failed = False

    @property
    def changes(self) -> Changes:
        """The next transaction, to add to. Reading this property schedules a commit.

        Do not keep it across an `await`. Set entries with `put` and `delete`.
        """
        self._dirty.set()
        return self._changes

    def put(self, key: tuple[str, str], value: Any, is_new: bool) -> None:
        """Set an entry. `is_new` says that the entry has no value at present.

        Bytes are stored as they are. Any other value is encoded as JSON only when the transaction
        is closed, so an entry that is set many times is encoded once.
        """
        if not self._entries:
            self._dirty.set()
        if is_new and key not in self._entries:
            self._unstored.add(key)
        self._entries[key] = value

    def delete(self, key: tuple[str, str]) -> None:
        """Delete an entry. An entry that was created in this transaction never reaches the store."""
        if key in self._unstored:
            self._unstored.remove(key)
            del self._entries[key]
        else:
            if not self._entries:
                self._dirty.set()
            self._entries[key] = _DELETED

    def delete_prefix(self, owner: str, prefix: str) -> None:
        """Delete all of an owner's entries, stored or pending, whose keys have this prefix."""
        self.changes.dropped.append((owner, prefix))
        pending = [key for key in self._entries if key[0] == owner and key[1].startswith(prefix)]
        for key in pending:
            del self._entries[key]
        self._unstored.difference_update(pending)

    def clear_keyed_state(self, prefix: str) -> None:
        """Delete the keyed state, stored or pending, of every owner whose name has this prefix."""
        changes = self.changes
        changes.cleared.append(prefix)
        changes.keyed_state = {
            (owner, key): value
            for (owner, key), value in changes.keyed_state.items()
            if not owner.startswith(prefix)
        }

    async def durable(self, queue: str = "") -> None:
        """Return once every change made so far is on disk. Work that comes in bursts names its queue."""
        waiters = self._next_waiters if self._dirty.is_set() else self._syncing_waiters
        if waiters is not None:
            if self._has_failed:
                # All work is being cancelled, and a wait in a `finally` would hold that up for ever.
                raise asyncio.CancelledError
            committed = self._create_future()
            waiters[queue].append(committed)
            await committed

    async def run_loop(self) -> NoReturn:
        """Commit whenever there are changes. If a commit fails, this raises and all work must end."""
        self._pacer.brakes.append(self._is_large)
        try:
            await self._commit_forever()
        finally:
            self._pacer.brakes.remove(self._is_large)
            self._pacer.release_brake()

    def _is_large(self) -> bool:
        rows = len(self._entries) + len(self._changes.attempts) + len(self._changes.runs)
        return rows >= LARGE_TRANSACTION_ROWS

    async def _commit_forever(self) -> NoReturn:
        while True:
            await self._dirty.wait()
            if self._changes.batches:
                await self._let_readers_follow()
            changes = self._close_transaction()
            self._syncing_waiters = self._next_waiters
            self._next_waiters = defaultdict(list)
            self._pacer.release_brake()
            try:
                if changes.cleared:
                    for amend in self.before_clearing:
                        await amend(changes)
                await self.store.commit(changes)
            except BaseException:
                self._has_failed = True
                raise
            del changes  # An idle journal must not keep a large transaction in memory.
            # The shortest lists go first, so that a burst does not use up the room for them.
            for queue, waiters in sorted(self._syncing_waiters.items(), key=_waiter_count):
                self._pacer.run(queue, map(resolve, waiters))
            self._syncing_waiters = None
            # Let the woken tasks make their changes, so that they share a transaction again.
            await asyncio.sleep(0)

    async def _let_readers_follow(self) -> None:
        """Keep a transaction that has events open for a few iterations of the event loop.

        That waits for no time to pass. What readers make of a few events at once, such as an alert
        and its notice, then shares the sync of those events, and need not wait for a second.
        """
        for _ in range(_READER_ITERATIONS):
            await asyncio.sleep(0)

    def _close_transaction(self) -> Changes:
        """Return all the changes recorded so far, and begin an empty transaction."""
        for callback in self.before_commit:
            callback()
        self._dirty.clear()
        changes = self._changes
        self._changes = Changes()
        entries = changes.entries = {}
        for key, value in self._entries.items():
            if value is _DELETED:
                entries[key] = None
            elif type(value) is bytes:
                entries[key] = value
            else:
                entries[key] = encode(value)
        self._entries.clear()
        self._unstored.clear()
        return changes
