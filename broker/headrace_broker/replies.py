"""Keeps the large replies of services within the budget of memory.

While the pool is full, a reply is not read any further, and TCP or a pipe holds its sender back.
That wait is Headrace's own, so the call's timeout does not run meanwhile.
"""

import io
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from headrace_broker.calls import REPLY_BYTES_MAX
from headrace_broker.deadlines import Deadlines
from headrace_broker.memory.budget import MemoryBudget
from headrace_broker.memory.transfers import FREE_BYTES, Transfer

_HOSTED_SHARE_MAX = 1 / 8
"""A batch is copied about three times on its way into a stream."""


class Replies:
    """Reserves memory for replies while they arrive and are unpacked. Use it in a call's task."""

    def __init__(self, memory: MemoryBudget, deadlines: Callable[[], Deadlines]) -> None:
        self._memory = memory
        self._deadlines = deadlines
        self.hosted_bytes_max = int(memory.limit_bytes * _HOSTED_SHARE_MAX)
        """The largest reply that is taken from a host, which has a limit of its own too."""

    async def read(self, read_part: Callable[[], Awaitable[bytes]]) -> bytes | None:
        """Join parts until an empty one comes. Return None if they are over `REPLY_BYTES_MAX`."""
        reply = io.BytesIO()  # Unlike a list of parts, it becomes bytes without a copy.
        with Transfer(self._memory, REPLY_BYTES_MAX) as transfer:
            while part := await read_part():
                size_bytes = reply.tell() + len(part)
                if size_bytes > REPLY_BYTES_MAX:
                    return None
                if size_bytes > FREE_BYTES:
                    with self._deadlines().paused():
                        await transfer.grow_to(size_bytes)
                reply.write(part)
        return reply.getvalue()

    @asynccontextmanager
    async def room(self, size_bytes: int) -> AsyncIterator[None]:
        """Hold so many bytes during the block."""
        with Transfer(self._memory, size_bytes) as transfer:
            if size_bytes > FREE_BYTES:
                with self._deadlines().paused():
                    await transfer.grow_to(size_bytes)
            yield
