"""Bounds the input of all pipelines' batches in flight, together, by a share of the memory budget.

A batch is charged for its events from before they are read until it is on disk. While the share is
used up, batches wait, and are admitted by weighted fair queueing: a small one passes large ones, but
only by the difference in size, so none starves. A tiny batch is not counted, and never waits.

A batch may wait for a service for days. So the oldest is written off whenever no batch has finished
for a while, or many have overtaken it. Its memory is then only measured, as that of caches is.
Lest such batches pile up, no further one that makes calls is admitted while memory is tight.
"""

import asyncio
import heapq
import itertools
from typing import NamedTuple

from headrace_broker.memory.budget import MemoryBudget
from headrace_engine.tasks import Scope

BATCH_SHARE = 1 / 16
GROWTH = 4
"""A batch comes to about so many times its input, with its output and its changes to keyed state."""
TINY_BYTES = 2**17
STALLED_S = 1.0
_OVERTAKEN_MAX = 64

type Ticket = asyncio.Future[None]
"""Stands for one batch, and is done once that has been admitted."""


class _Waiter(NamedTuple):
    """A batch in the queue. The least goes first."""

    finish: int
    """The queue's virtual time when the batch came, plus its size."""
    number: int
    size_bytes: int
    ticket: Ticket


class _Charge(NamedTuple):
    """An admitted batch."""

    size_bytes: int
    finished_before: int
    """How many batches had finished when it was admitted."""


class BatchAdmission:
    """Decides when each batch of an engine's pipelines may be read."""

    def __init__(self, memory: MemoryBudget) -> None:
        self._memory = memory
        self.share_bytes = int(memory.limit_bytes * BATCH_SHARE)
        self._free_bytes = self.share_bytes
        """The batch that was admitted last may take this below zero."""
        self._charges: dict[Ticket, _Charge] = {}
        """Oldest first."""
        self._written_off: set[Ticket] = set()
        """The batches that have stalled, and are still in flight."""
        self._finished = 0
        self._queue: list[_Waiter] = []
        self._numbers = itertools.count()
        self._virtual_time = 0
        self._stall_timer: asyncio.TimerHandle | None = None

    async def admit(
        self, size_bytes: int, scope: Scope, makes_calls: bool = False
    ) -> Ticket | None:
        """Wait until a batch of about this size may start. `release` its ticket, if it gets one."""
        if size_bytes <= TINY_BYTES:
            return None
        while True:
            while self._must_hold_back(makes_calls):
                await scope.sleep(STALLED_S)
            ticket = await self._take_turn(size_bytes, scope)
            if not self._must_hold_back(makes_calls):
                return ticket
            self.release(ticket)

    def _must_hold_back(self, makes_calls: bool) -> bool:
        return makes_calls and bool(self._written_off) and self._memory.is_tight()

    async def _take_turn(self, size_bytes: int, scope: Scope) -> Ticket:
        ticket = asyncio.get_running_loop().create_future()
        finish = self._virtual_time + size_bytes
        heapq.heappush(self._queue, _Waiter(finish, next(self._numbers), size_bytes, ticket))
        self._admit_waiters()
        try:
            await scope.wait(ticket)
        except BaseException:
            ticket.cancel()
            self.release(ticket)
            raise
        return ticket

    def release(self, ticket: Ticket | None) -> None:
        """Note that a batch has ended. To do so twice does no harm."""
        if ticket is not None:
            self._written_off.discard(ticket)
            self._stop_counting(ticket)

    def _stop_counting(self, ticket: Ticket) -> None:
        if ticket not in self._charges:
            return
        self._free_bytes += self._charges.pop(ticket).size_bytes
        self._finished += 1
        if self._charges:
            oldest, charge = next(iter(self._charges.items()))
            if self._finished - charge.finished_before > _OVERTAKEN_MAX + len(self._charges):
                self._free_bytes += self._charges.pop(oldest).size_bytes
                self._written_off.add(oldest)
        if self._stall_timer:
            self._stall_timer.cancel()
            self._stall_timer = None
        self._admit_waiters()

    def _write_off(self, ticket: Ticket) -> None:
        self._written_off.add(ticket)
        self._stop_counting(ticket)

    def _admit_waiters(self) -> None:
        while self._queue and self._free_bytes > 0:
            finish, _, size_bytes, ticket = heapq.heappop(self._queue)
            if not ticket.done():
                self._virtual_time = max(self._virtual_time, finish - size_bytes)
                self._virtual_time += size_bytes // (len(self._queue) + 1)
                self._charges[ticket] = _Charge(size_bytes, self._finished)
                self._free_bytes -= size_bytes
                ticket.set_result(None)
        if self._queue and not self._stall_timer:
            oldest = next(iter(self._charges))
            loop = asyncio.get_running_loop()
            self._stall_timer = loop.call_later(STALLED_S, self._write_off, oldest)
