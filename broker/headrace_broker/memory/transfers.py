"""Admission of what comes in: the bodies of requests, the replies of services, and new runs.

A body or a reply has one reservation in the pool `transfers`, from its first bytes until it has been
decoded. It waits for that pool for as long as it takes, because all that holds the pool will end.
A shortage of memory may last, so a publisher waits for that only briefly, and is then refused.

A packed or chunked body may come to need most of the pool, and would wait for slow transfers even if
it is small. So it starts in the pool `small_transfers`, and moves only once it has proved large.
"""

from headrace_broker.memory.budget import MemoryBudget
from headrace_broker.memory.reservations import Reservation

FREE_BYTES = 2**16
"""A transfer of up to this size never waits. aiohttp buffers more for a connection anyway."""
SMALL_BYTES = 8 * 2**20
"""The most that one transfer holds in the pool of small ones."""
ADMISSION_WAIT_S = 5.0
_POOL_SHARE_MAX = 0.75
"""If one transfer could need the whole pool, any stalled upload would block it."""


class MemoryShortError(Exception):
    """Memory is short, so a request has had no effect. It can safely be repeated."""

    code = "memory_short"
    retry_after_s = 2

    def __init__(self, memory: MemoryBudget) -> None:
        super().__init__(
            f"memory is short: {memory.used_bytes >> 20:,} of {memory.limit_bytes >> 20:,} MiB "
            "are in use; repeat the request later, or raise --memory"
        )


async def admit(memory: MemoryBudget) -> None:
    """Return once memory is not short. Raise `MemoryShortError` if that takes too long."""
    if not await memory.wait_for_room(ADMISSION_WAIT_S):
        raise MemoryShortError(memory)


class Transfer(Reservation):
    """The reservation of one body or reply, which grows with each step of its handling."""

    def __init__(
        self,
        memory: MemoryBudget,
        bytes_max: int,
        can_be_refused: bool = False,
        is_likely_small: bool = False,
    ) -> None:
        """`bytes_max` is the most that any step will hold."""
        self._memory = memory
        self._can_be_refused = can_be_refused
        self._large_bytes_max = min(bytes_max, int(memory.transfers.size_bytes * _POOL_SHARE_MAX))
        if is_likely_small and bytes_max > SMALL_BYTES:
            super().__init__(memory.small_transfers, SMALL_BYTES)
        else:
            super().__init__(memory.transfers, self._large_bytes_max)

    async def become_large(self) -> None:
        """Move from the pool of small transfers to the other, once that has room."""
        if self._pool is self._memory.transfers:
            return
        size_bytes = self.held_bytes
        await self._memory.transfers.take(size_bytes, self._large_bytes_max)
        self._pool.release(size_bytes)
        self._pool = self._memory.transfers
        self.bytes_max = self._large_bytes_max

    async def grow_to(self, size_bytes: int) -> None:
        """Wait until so many bytes are held. Raises `MemoryShortError` if it can be refused."""
        if size_bytes > SMALL_BYTES:
            await self.become_large()
        more_bytes = min(size_bytes, self.bytes_max) - self.held_bytes
        if more_bytes > 0:
            if self._can_be_refused:
                await admit(self._memory)
            await self.take(more_bytes)

    def shrink_to(self, size_bytes: int) -> None:
        self.settle(min(size_bytes, self.held_bytes))
