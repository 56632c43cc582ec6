"""What this process and its workers hold in memory, and what of that they can do without.

These are facts about the process, so all the engines in one process share them.
"""

from typing import Protocol
from weakref import WeakSet


class Reclaimable(Protocol):
    """Holds memory only to save time, as a cache, an idle worker or an allocator does."""

    def reclaim(self) -> None:
        """Give that memory up. This is called on an event loop, while worker threads run."""


reclaimables: WeakSet[Reclaimable] = WeakSet()
worker_pids: set[int] = set()
"""The worker processes, whose memory counts as this process's own."""


def reclaim() -> None:
    for each in list(reclaimables):
        each.reclaim()


def own_bytes() -> int:
    return private_bytes(None)


def worker_bytes() -> int:
    return sum(map(private_bytes, list(worker_pids)))


def private_bytes(pid: int | None) -> int:
    """Return resident memory less the pages of files, which the kernel drops before it kills."""
    import psutil  # The client's commands import this module, and never measure.

    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.NoSuchProcess:
        return 0
    return int(memory.rss - getattr(memory, "shared", 0))  # Only Linux tells them apart.
