"""A cache that is bounded in bytes, and gives way when memory is needed."""

import threading
from collections import OrderedDict

from headrace_broker.memory import usage


class SizedCache[K, V]:
    """Evicts what was least recently used. Any thread may use it."""

    def __init__(self, bytes_max: int) -> None:
        self.bytes_max = bytes_max
        self._size_bytes = 0
        self._items: OrderedDict[K, tuple[V, int]] = OrderedDict()
        # It is reentrant because an owner's finalizer may run inside any of these methods.
        self._lock = threading.RLock()
        usage.reclaimables.add(self)

    def get(self, key: K) -> V | None:
        with self._lock:
            if key not in self._items:
                return None
            self._items.move_to_end(key)
            return self._items[key][0]

    def put(self, key: K, value: V, size_bytes: int) -> None:
        with self._lock:
            self.pop(key)
            self._items[key] = value, size_bytes
            self._size_bytes += size_bytes
            self._evict_down_to(self.bytes_max)

    def pop(self, key: K) -> V | None:
        with self._lock:
            value, size_bytes = self._items.pop(key, (None, 0))
            self._size_bytes -= size_bytes
            return value

    def reclaim(self) -> None:
        """Keep half. If that is not enough, this is soon called again."""
        with self._lock:
            self._evict_down_to(self._size_bytes // 2)

    def _evict_down_to(self, size_bytes: int) -> None:
        while self._size_bytes > size_bytes:
            self.pop(next(iter(self._items)))
