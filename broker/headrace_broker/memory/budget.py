"""The budget: its shares, when caches must give way, and when new work must wait."""

import asyncio
import math
import time

from headrace_broker.memory import usage
from headrace_broker.memory.limit import available_bytes
from headrace_broker.memory.reservations import MemoryPool

_TRANSFER_SHARE = 0.25
_SMALL_TRANSFER_SHARE = 1 / 32
_WORKER_SHARE = 0.4
_RECLAIM_ABOVE = 0.7
_SHORT_ABOVE = 0.85
"""The rest is for the work under way, which must finish for memory to come back."""
_MEASURE_EVERY_S = 0.02
_RECLAIM_EVERY_S = 0.25


class MemoryBudget:
    """The memory that an engine, with its worker processes, keeps within.

    It has no timer. Memory grows only with work, so each commit calls `is_short`.
    """

    def __init__(self, limit_bytes: int | None = None) -> None:
        self.limit_bytes = limit_bytes or available_bytes()
        self.transfers = MemoryPool(int(self.limit_bytes * _TRANSFER_SHARE), self.is_short)
        """For the bodies of requests, and the replies of services."""
        self.small_transfers = MemoryPool(
            int(self.limit_bytes * _SMALL_TRANSFER_SHARE), self.is_short
        )
        """For bodies that are small so far, but whose final size is unknown."""
        self.workers = MemoryPool(int(self.limit_bytes * _WORKER_SHARE), self.is_short)
        """For the jobs of worker processes: queries, and costly expressions."""
        self.used_bytes = 0
        """What the process and its workers held when they were last measured."""
        self._measure_at = 0.0
        self._reclaim_at = 0.0

    def is_short(self) -> bool:
        """Return whether new work must wait, after reclaiming if need be. Most calls cost nothing."""
        now = time.monotonic()
        if now >= self._measure_at:
            self._measure_at = now + _MEASURE_EVERY_S
            expected_bytes = self._measure()
            if expected_bytes > self.limit_bytes * _RECLAIM_ABOVE and now >= self._reclaim_at:
                self._reclaim_at = now + _RECLAIM_EVERY_S
                usage.reclaim()
                self._measure()
        return self.used_bytes > self.limit_bytes * _SHORT_ABOVE

    def is_tight(self) -> bool:
        """Return whether to avoid taking memory that may be held for long, as caches give no more."""
        return self.is_short() or self.used_bytes > self.limit_bytes * _RECLAIM_ABOVE

    async def wait_for_room(self, limit_s: float = math.inf) -> bool:
        """Apply backpressure: wait until memory is not short. Return False if the time runs out."""
        give_up_at = time.monotonic() + limit_s
        while self.is_short():
            if time.monotonic() >= give_up_at:
                return False
            await asyncio.sleep(_MEASURE_EVERY_S)
        return True

    def _measure(self) -> int:
        """Set `used_bytes`, and return what it may come to once the reservations are used."""
        own_bytes = usage.own_bytes()
        worker_bytes = usage.worker_bytes()
        self.used_bytes = own_bytes + worker_bytes
        transfer_bytes = self.transfers.held_bytes + self.small_transfers.held_bytes
        return own_bytes + transfer_bytes + max(worker_bytes, self.workers.held_bytes)
