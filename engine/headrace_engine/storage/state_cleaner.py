"""Deletes large keyed state in steps, so that no commit waits long for it.

A transaction that clears little state deletes it at once. One that would clear more than a step
commits a tombstone for each prefix instead. The values then go in later transactions, and the
tombstone goes last, so whatever a crash leaves is found again. Until then nothing may use the
state under that prefix: a pipeline that has been reset waits before its first batch.
"""

from itertools import accumulate
from typing import NoReturn

from headrace_engine.storage import Changes, ValueSize, purging
from headrace_engine.storage.journal import Journal
from headrace_engine.storage.keys import Owner
from headrace_engine.tasks import Condition, Scope


class StateCleaner:
    """Takes over the clearing of large keyed state from the journal. `run_loop` does the work."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._prefixes: dict[str, None] = {}
        """Those that have a tombstone, oldest first."""
        self._changed = Condition()
        journal.before_clearing.append(self._defer_if_large)

    async def load(self) -> None:
        """Read the tombstones that an earlier process has left."""
        for prefix, _ in await self._journal.store.entries(Owner.CLEARED_STATE):
            self._prefixes[prefix] = None

    async def wait_until_cleared(self, prefix: str, scope: Scope) -> None:
        """Wait until the state under a prefix may be used. Await `Journal.durable` first."""

        def is_cleared() -> bool:
            return not any(p.startswith(prefix) or prefix.startswith(p) for p in self._prefixes)

        await self._changed.wait_for(is_cleared, scope)

    async def run_loop(self) -> NoReturn:
        while True:
            await self._changed.wait_for(lambda: self._prefixes, Scope())
            await self._journal.durable()
            await self._step(next(iter(self._prefixes)))

    async def _defer_if_large(self, changes: Changes) -> None:
        prefixes = list(dict.fromkeys(changes.cleared))
        values = await self._journal.store.value_sizes(prefixes, purging.STEP_ROWS + 1)
        if len(_first_step(values)) == len(values):
            return
        changes.cleared = []
        for prefix in prefixes:
            changes.entries[Owner.CLEARED_STATE, prefix] = b"true"
            self._prefixes[prefix] = None
        self._changed.notify_all()

    async def _step(self, prefix: str) -> None:
        """Delete some of the values under a prefix, or its tombstone if there are none."""
        journal = self._journal
        values = await journal.store.value_sizes([prefix], purging.STEP_ROWS)
        for owner, key, _ in _first_step(values):
            journal.changes.keyed_state[owner, key] = None
        if not values:
            journal.delete((Owner.CLEARED_STATE, prefix))
            del self._prefixes[prefix]
            self._changed.notify_all()


def _first_step(values: list[ValueSize]) -> list[ValueSize]:
    """Return as many of the first values as one transaction may delete."""
    before = accumulate((value.size_bytes for value in values), initial=0)
    pairs = zip(values[: purging.STEP_ROWS], before, strict=False)
    return [value for value, bytes_before in pairs if bytes_before < purging.STEP_BYTES]
