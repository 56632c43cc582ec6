"""Bounds the memory of variables: a fixed limit for each run, and backpressure among runs.

Only large values are counted. They are known by their paths in the run's state tree, so dropping a
branch costs nothing here. Those that have gone are found when a sum seems too large.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import msgspec

from headrace_broker.memory import usage
from headrace_broker.memory.budget import MemoryBudget
from headrace_dscl.errors import InvalidError
from headrace_dscl.values import json_size
from headrace_engine.storage.journal import Journal
from headrace_engine.storage.keys import PATH_SEPARATOR, ScopeKey
from headrace_engine.storage.state_tree import StateTree

RUN_SHARE = 1 / 8
"""The share of the memory budget that the variables of one run may have, as JSON."""
ALL_RUNS_SHARE = 1 / 8
"""Beyond this share for all runs in memory, further large values come only slowly."""
OVERDRAFT_BYTES_PER_S = 32 * 2**20
"""That leaves time to park idle runs, and to measure what the values before have come to."""
_OVERDRAFT_BELOW = 0.7
"""The share of the budget that may be in use then."""
_COPIES = 4
"""How often a value is in memory while it is computed and committed."""
_RECLAIM_EVERY_S = 1.0
COUNTED_FROM_BYTES = 2**11
LARGE_BYTES = 2**20
"""A smaller value never waits, and a run that has less keeps no other waiting."""
_UNSTORED_BYTES_MAX = 4 * 2**20
_RECOUNT_EVERY_S = 0.1

_holders: WeakKeyDictionary[MemoryBudget, WeakSet[VariableSizes]] = WeakKeyDictionary()
"""The executing runs that have `LARGE_BYTES` or more."""


_overdrawn_until: WeakKeyDictionary[MemoryBudget, float] = WeakKeyDictionary()


def held_bytes(memory: MemoryBudget) -> int:
    """Return the size of the variables of those executing runs that have large ones."""
    holders = list(_holders.get(memory, ()))
    for sizes in holders:
        sizes.recount_if_due()
    return sum(sizes.total_bytes + sizes.expected_bytes for sizes in holders)


def has_room(memory: MemoryBudget, size_bytes: int) -> bool:
    """Whether so many more bytes of variables fit in the share of all runs."""
    held = held_bytes(memory)
    return not held or held + size_bytes <= memory.limit_bytes * ALL_RUNS_SHARE


def admit(memory: MemoryBudget, size_bytes: int) -> bool:
    """Return whether a large value, or a run that has one, may come into memory now.

    Those who fill the share may never leave, as runs with a live pipeline do not. So it may be
    overdrawn, at a limited rate, while the process has memory to spare.
    """
    if has_room(memory, size_bytes):
        return True
    now = asyncio.get_running_loop().time()
    if now < _overdrawn_until.get(memory, 0) or memory.is_short():
        return False
    if memory.used_bytes + _COPIES * size_bytes > memory.limit_bytes * _OVERDRAFT_BELOW:
        usage.reclaim()  # Caches would otherwise keep the room that is needed.
        _overdrawn_until[memory] = now + _RECLAIM_EVERY_S
        return False
    _overdrawn_until[memory] = now + size_bytes / OVERDRAFT_BYTES_PER_S
    return True


class VariableSizes:
    """The sizes of one run's variables in all its scopes, and of what its loops have collected."""

    __slots__ = (
        "__weakref__",
        "_by_path",
        "_disk_queue",
        "_memory",
        "_recount_at",
        "_root",
        "_set_bytes",
        "_stored_bytes",
        "expected_bytes",
        "total_bytes",
    )

    def __init__(self, root: StateTree, memory: MemoryBudget) -> None:
        self._root = root
        self._memory = memory
        self._by_path: dict[str, int] | None = None
        """None until the stored values have been measured, which most runs never need."""
        self._recount_at = 0.0
        self._disk_queue: asyncio.Lock | None = None
        self.total_bytes = 0
        self.expected_bytes = 0
        self._set_bytes = 0
        self._stored_bytes = 0
        """These two count all that has ever been set, and how much of that is known to be on disk."""

    def record(self, tree: StateTree, key: str, size_bytes: int) -> None:
        """Count a value that is about to be set. Raise `InvalidError` if the run may not have it."""
        if size_bytes < COUNTED_FROM_BYTES:
            if self._by_path:
                self.total_bytes -= self._by_path.pop(tree.path + key, 0)
            return
        by_path = self.measure()
        path = tree.path + key
        bytes_max = int(self._memory.limit_bytes * RUN_SHARE)
        if self.total_bytes - by_path.get(path, 0) + size_bytes > bytes_max:
            self._recount()
        added_bytes = size_bytes - by_path.get(path, 0)
        if added_bytes > 0 and self.total_bytes + added_bytes > bytes_max:
            raise InvalidError(
                f"the run's variables would have over {bytes_max >> 20:,} MiB together,"
                " the limit that --memory sets",
                "keep large data in a stream or a file, or raise --memory",
            )
        by_path[path] = size_bytes
        self._set_bytes += size_bytes
        self._add(added_bytes)

    @property
    def is_ahead_of_disk(self) -> bool:
        return self._set_bytes - self._stored_bytes >= _UNSTORED_BYTES_MAX

    async def await_disk(self, journal: Journal, queue: str) -> None:
        """Wait until little is left to commit. The journal encodes a transaction on the event loop."""
        self._disk_queue = self._disk_queue or asyncio.Lock()
        async with self._disk_queue:  # Otherwise each commit would wake all of a loop's iterations.
            while self.is_ahead_of_disk:
                set_bytes = self._set_bytes
                await journal.durable(queue)
                self._stored_bytes = set_bytes

    def may_grow(self, size_bytes: int) -> bool:
        """Admit another large value. The run that has most never waits, so waiters cannot deadlock."""
        if admit(self._memory, size_bytes):
            return True
        return self is max(_holders[self._memory], key=_rank)

    @contextmanager
    def expecting(self, size_bytes: int) -> Iterator[None]:
        """Keep room for a value while it is computed, so that not all who wait compute theirs."""
        self.expected_bytes += size_bytes
        _holders.setdefault(self._memory, WeakSet()).add(self)
        try:
            yield
        finally:
            self.expected_bytes -= size_bytes

    def measure(self) -> dict[str, int]:
        """Count the values that the run had before it began to execute, unless that is done."""
        if self._by_path is None:
            self._by_path = {
                tree.path + key: size_bytes
                for tree in self._root.walk()
                for key, value in tree.values.items()
                if _is_variable(tree, key) and (size_bytes := _size(value)) >= COUNTED_FROM_BYTES
            }
            self._add(sum(self._by_path.values()))
        return self._by_path

    def release(self) -> None:
        """Stop counting a run that has ceased to execute."""
        if self._by_path is not None:
            self._by_path = None
            self.total_bytes = 0
            _holders.get(self._memory, WeakSet()).discard(self)

    def recount_if_due(self) -> None:
        if time.monotonic() >= self._recount_at:
            self._recount()

    def _add(self, size_bytes: int) -> None:
        self.total_bytes += size_bytes
        if self.total_bytes >= LARGE_BYTES:
            _holders.setdefault(self._memory, WeakSet()).add(self)

    def _recount(self) -> None:
        by_path = self.measure()
        for path in [path for path in by_path if not self._exists(path)]:
            self.total_bytes -= by_path.pop(path)
        self._recount_at = time.monotonic() + _RECOUNT_EVERY_S

    def _exists(self, path: str) -> bool:
        *names, key = path.split(PATH_SEPARATOR)
        tree = self._root
        for name in names:
            if name not in tree.children:
                return False
            tree = tree.children[name]
        return key in tree.values


def _rank(sizes: VariableSizes) -> tuple[int, int]:
    return sizes.total_bytes + sizes.expected_bytes, id(sizes)


def _is_variable(tree: StateTree, key: str) -> bool:
    is_collected = tree.path.endswith(ScopeKey.GATHERED + PATH_SEPARATOR)
    return is_collected or key.startswith(ScopeKey.VARIABLE)


def _size(value: Any) -> int:
    return len(value) if type(value) is msgspec.Raw else json_size(value)
