"""Sets up the memory allocators for a process that moves buffers of megabytes between threads."""

import ctypes
import os
import platform
import sys

from headrace_broker.memory import usage

# The parameters of glibc's mallopt(3).
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


class _FreePages:
    """The pages that the allocators keep for later, though nothing uses them."""

    def reclaim(self) -> None:
        ctypes.CDLL(None).malloc_trim(0)
        if pyarrow := sys.modules.get("pyarrow"):
            pyarrow.default_memory_pool().release_unused()


_free_pages = _FreePages()


def configure() -> None:
    """Call this before Arrow is imported, and before any thread starts."""
    if platform.libc_ver()[0] != "glibc":
        return
    usage.reclaimables.add(_free_pages)
    # In a busy pipeline, Arrow's default pool holds on to about 40 MiB more, and glibc's fragments.
    if platform.machine() == "x86_64":  # Arrow's wheels for ARM have no jemalloc.
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "jemalloc")
    # By default each thread has its own heap, and gives a freed buffer back to the system, whose
    # pages the next batch must then fault in again.
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_ARENA_MAX, max((os.cpu_count() or 1) // 2, 1))
    mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
    mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
