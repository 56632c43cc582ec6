"""A pool of bytes that requests share, and that gives backpressure without deadlock.

A request declares the most that it may come to hold, and is charged only for the bytes that it
takes. It may take bytes only while all that it may still need is free, as in Dijkstra's banker's
algorithm. So the request that took last can always finish, and then the one before it. A request
that has taken little holds little, however slow it is and however much it has declared.

A task must not wait for a second reservation in a pool while it holds one.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Self


class MemoryPool:
    """A share of the memory budget. It counts the bytes that its reservations hold."""

    def __init__(self, size_bytes: int, is_short: Callable[[], bool]) -> None:
        self.size_bytes = size_bytes
        self.held_bytes = 0
        self._is_short = is_short
        self._released = asyncio.Event()

    async def take(self, size_bytes: int, needed_bytes: int) -> None:
        """Hold so many bytes more, once `needed_bytes` are free."""
        while self.size_bytes - self.held_bytes < needed_bytes:
            self._released.clear()
            await self._released.wait()
        self.held_bytes += size_bytes
        self._is_short()  # Caches give way before the bytes are used.

    def release(self, size_bytes: int) -> None:
        self.held_bytes -= size_bytes
        self._released.set()


class Reservation:
    """One request's share of a pool. As a context manager, it releases that at the end."""

    def __init__(self, pool: MemoryPool, bytes_max: int) -> None:
        """`bytes_max` is the most that will be held. One larger than the pool has it alone."""
        self._pool = pool
        self.bytes_max = bytes_max
        self.held_bytes = 0
        self._work: asyncio.Future[Any] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._work and not self._work.done():
            self._work.add_done_callback(lambda _: self.settle(0))
        elif self.held_bytes:
            self.settle(0)

    async def take(self, size_bytes: int) -> None:
        """Wait until the pool has room, and hold so many more bytes."""
        needed_bytes = min(self.bytes_max, self._pool.size_bytes) - self.held_bytes
        await self._pool.take(size_bytes, needed_bytes)
        self.held_bytes += size_bytes

    def settle(self, size_bytes: int) -> None:
        """Hold only so many bytes."""
        self._pool.release(self.held_bytes - size_bytes)
        self.held_bytes = size_bytes

    def covering[T](self, work: Awaitable[T]) -> Awaitable[T]:
        """Keep the bytes held until `work` ends, as it goes on using them if its caller leaves."""
        self._work = asyncio.ensure_future(work)
        return asyncio.shield(self._work)
