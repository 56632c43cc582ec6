"""Keeps in memory the runs that state tables have lately written or searched."""

import itertools
from collections.abc import Callable

from headrace_broker.memory.cache import SizedCache
from headrace_engine.rows.tables import Column, Table

_ENTRY_OVERHEAD_BYTES = 2048
_LOOKUP_BYTES_MAX = 256 * 2**20
_LOOKUP_SHARE = 1 / 8
"""One step may fill the cache, before any commit can make it give way."""

_CacheKey = tuple[int, str, int]
"""The number of a state table, which part of a run it is, and the id of the run."""
ROWS = "rows"
ADDRESSES = "addresses"


# There are two caches, as most of what is written is never looked up, and must not evict what is.
_lookup_cache = SizedCache[_CacheKey, Table | Column](_LOOKUP_BYTES_MAX)
_write_cache = SizedCache[_CacheKey, Table | Column](16 * 2**20)
_table_numbers = itertools.count()


def keep_within(memory_bytes: int) -> None:
    """Size the caches of this process for that budget."""
    _lookup_cache.bytes_max = min(int(memory_bytes * _LOOKUP_SHARE), _LOOKUP_BYTES_MAX)


class RunCache:
    """One state table's entries in the caches that all state tables share."""

    def __init__(self) -> None:
        self._number = next(_table_numbers)

    def put(self, part: str, run_id: int, value: Table | Column) -> None:
        """Keep a part of a run that has just been written."""
        _write_cache.put((self._number, part, run_id), value, _size_bytes(value))

    def get(
        self, part: str, run_id: int, load: Callable[[], Table | Column], *, is_lookup: bool
    ) -> Table | Column:
        """Return a part of a run, by `load` if no cache has it. A lookup keeps it for longer."""
        key = self._number, part, run_id
        value = _lookup_cache.get(key)
        if value is None:
            value = _write_cache.get(key)
            if value is None:
                value = load()
            _write_cache.pop(key)
            (_lookup_cache if is_lookup else _write_cache).put(key, value, _size_bytes(value))
        return value

    def evict(self, run_id: int) -> None:
        for cache in _lookup_cache, _write_cache:
            cache.pop((self._number, ROWS, run_id))
            cache.pop((self._number, ADDRESSES, run_id))


def _size_bytes(value: Table | Column) -> int:
    return int(value.get_total_buffer_size()) + _ENTRY_OVERHEAD_BYTES
