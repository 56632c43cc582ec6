"""What both stores share for deleting runs in small steps.

A run may be larger than the free disk space, so it is not deleted in one transaction:

1. `Store.hide_runs` gives its record the state `DELETED`. That is the tombstone: from then on, no
   listing or lookup finds the run.
2. `Store.purge_runs` deletes its attempts, entries and keyed state, a bounded amount at a time.
3. The tombstone goes last, so whatever a crash leaves is found again.

These transactions do not go through the journal, as nothing in memory depends on them. So one that
finds no room on the disk can be rolled back and tried later, and the engine goes on.
"""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Final

DELETED: Final = "deleted"
"""The stored state of a run that is being deleted. Users never see it."""
STEP_ROWS = 1000
STEP_BYTES = 2**22
"""A step deletes no further row once it has deleted this much."""


class UnusedDocuments:
    """Finds the documents that no run refers to, while commits go on.

    The search reads every run, which takes too long to do between two commits. So a document that
    is committed during or after the search is spared.
    """

    def __init__(self) -> None:
        self._sizes: dict[str, int] = {}
        """By digest of a document that may be unused: its size in bytes."""

    async def search(self, read: Callable[[str], Awaitable[list[Any]]], schema: str = "") -> None:
        """`read` returns the rows of a query. `schema` is the prefix of the tables' names."""
        self._sizes = dict(await read(f"SELECT digest, length(source) FROM {schema}documents"))
        used = await read(f"SELECT DISTINCT document FROM {schema}runs")
        self.spare(digest for (digest,) in used)

    def spare(self, digests: Iterable[str]) -> None:
        """Call this with the documents of each commit, before any other transaction can begin."""
        for digest in digests:
            self._sizes.pop(digest, None)

    def __bool__(self) -> bool:
        return bool(self._sizes)

    def take_step(self) -> list[str]:
        """Return one step's documents. No commit may come between this call and their deletion."""
        taken: list[str] = []
        taken_bytes = 0
        while self._sizes and len(taken) < STEP_ROWS and taken_bytes < STEP_BYTES:
            digest, size = self._sizes.popitem()
            taken.append(digest)
            taken_bytes += size
        return taken
