"""The calls that wait for room: by priority, then run by run in turn, then as they came."""

import asyncio
import heapq
import itertools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Generic, NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


def resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


class _Ticket(NamedTuple, Generic[T]):
    rank: int
    round: int
    number: int
    grant: asyncio.Future[T]


class Queue(Generic[K, T]):
    """Calls that want the same share a line, so one that cannot be served holds up no other kind."""

    def __init__(self) -> None:
        self.size = 0
        self.lines: dict[K, list[_Ticket[T]]] = {}
        self._numbers = itertools.count()
        self._rounds: dict[int, int] = {}
        """By rank: the round being served. A run has one call in each round."""
        self._runs: dict[str, tuple[int, int]] = {}
        """By run: its last round, and how many of its calls wait."""

    @contextmanager
    def ticket(self, wish: K, priority: int, run: str) -> Iterator[asyncio.Future[T]]:
        last, waiting = self._runs.get(run, (0, 0))
        turn = max(last, self._rounds.get(-priority, 0)) + 1
        self._runs[run] = turn, waiting + 1
        grant: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        ticket = _Ticket(-priority, turn, next(self._numbers), grant)
        heapq.heappush(self.lines.setdefault(wish, []), ticket)
        self.size += 1
        try:
            yield grant
        finally:
            grant.cancel()
            last, waiting = self._runs.pop(run)
            if waiting > 1:
                self._runs[run] = last, waiting - 1
            self.size -= 1
            if not self.size:
                self.lines.clear()
                self._rounds.clear()

    def first(self, leaving_out: set[K]) -> K | None:
        """What the foremost call wants."""
        for wish, line in list(self.lines.items()):
            while line and line[0].grant.done():
                heapq.heappop(line)
            if not line:
                del self.lines[wish]
        wishes = (wish for wish in self.lines if wish not in leaving_out)
        return min(wishes, key=lambda wish: self.lines[wish][0], default=None)

    def serve(self, wish: K, answer: T) -> None:
        """Answer the call that `first` has just found."""
        ticket = heapq.heappop(line := self.lines[wish])
        if not line:
            del self.lines[wish]
        self._rounds[ticket.rank] = max(ticket.round, self._rounds.get(ticket.rank, 0))
        ticket.grant.set_result(answer)
