"""Keeps compiled documents, as many runs share one."""

from weakref import WeakValueDictionary

from headrace_broker.memory.cache import SizedCache
from headrace_dscl.declare import Vocabulary
from headrace_dscl.network import Network, digest

_CACHE_SHARE = 1 / 16
_NETWORKS_MAX = 256
_BYTES_PER_SOURCE_BYTE = 32
"""About how much larger than its text a compiled document is."""


class NetworkCache:
    """Has each network that is in use, and of the others the latest that fit in its share of memory."""

    def __init__(self, vocabulary: Vocabulary, memory_bytes: int) -> None:
        self._vocabulary = vocabulary
        self._in_use: WeakValueDictionary[str, Network] = WeakValueDictionary()
        self._latest = SizedCache[str, Network](int(memory_bytes * _CACHE_SHARE))

    def compile(self, source: bytes, file: str) -> Network:
        """Return a document's activity network."""
        key = f"{file} {digest(source)}"
        network = self._in_use.get(key)
        if network is None:
            network = self._in_use[key] = Network(source, file, self._vocabulary)
        bytes_max = self._latest.bytes_max
        size_bytes = max(len(source) * _BYTES_PER_SOURCE_BYTE, bytes_max // _NETWORKS_MAX)
        self._latest.put(key, network, min(size_bytes, bytes_max))
        return network
