"""Keeps in memory the runs that state tables have lately written or searched."""

import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable

from headrace_engine.rows.tables import Column, Table

_ENTRY_OVERHEAD_BYTES = 2048

_CacheKey = tuple[int, str, int]
"""The number of a state table, which part of a run it is, and the id of the run."""
ROWS = "rows"
ADDRESSES = "addresses"


class _Cache:
    """A least-recently-used cache of tables and columns, bounded in bytes."""

    def __init__(self, bytes_max: int) -> None:
        self._free_bytes = bytes_max
        self._items: OrderedDict[_CacheKey, tuple[Table | Column, int]] = OrderedDict()
        # It is reentrant because a state table's finalizer may run inside any of these methods.
        self._lock = threading.RLock()

    def get(self, key: _CacheKey) -> Table | Column | None:
        with self._lock:
            if key not in self._items:
                return None
            self._items.move_to_end(key)
            return self._items[key][0]

    def put(self, key: _CacheKey, value: Table | Column) -> None:
        with self._lock:
            self.drop(key)
            size_bytes = value.get_total_buffer_size() + _ENTRY_OVERHEAD_BYTES
            self._items[key] = value, size_bytes
            self._free_bytes -= size_bytes
            while self._free_bytes < 0:
                self.drop(next(iter(self._items)))

    def drop(self, key: _CacheKey) -> None:
        with self._lock:
            _, size_bytes = self._items.pop(key, (None, 0))
            self._free_bytes += size_bytes


# There are two caches, as most of what is written is never looked up, and must not evict what is.
_lookup_cache = _Cache(256 * 2**20)
_write_cache = _Cache(16 * 2**20)
_table_numbers = itertools.count()


class RunCache:
    """One state table's entries in the caches that all state tables share."""

    def __init__(self) -> None:
        self._number = next(_table_numbers)

    def put(self, part: str, run_id: int, value: Table | Column) -> None:
        """Keep a part of a run that has just been written."""
        _write_cache.put((self._number, part, run_id), value)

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
            _write_cache.drop(key)
            (_lookup_cache if is_lookup else _write_cache).put(key, value)
        return value

    def evict(self, run_id: int) -> None:
        for cache in _lookup_cache, _write_cache:
            cache.drop((self._number, ROWS, run_id))
            cache.drop((self._number, ADDRESSES, run_id))
