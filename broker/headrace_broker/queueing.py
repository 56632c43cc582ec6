"""The calls that wait for room: by priority, then run by run in turn, then as they came."""

import asyncio
import heapq
import itertools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")


def resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


class Ticket(NamedTuple, Generic[T]):
    rank: int
    round: int
    number: int
    wish: T
    grant: asyncio.Future[Any]


class Queue(Generic[T]):
    """Calls that want much the same share a line, so one that cannot be served holds up no other kind."""

    def __init__(self) -> None:
        self.size = 0
        self.lines: dict[Hashable, list[Ticket[T]]] = {}
        self._numbers = itertools.count()
        self._rounds: dict[int, int] = {}
        """By rank: the round being served. A run has one call in each round."""
        self._runs: dict[str, tuple[int, int]] = {}
        """By run: its last round, and how many of its calls wait."""

    @contextmanager
    def ticket(
        self, line: Hashable, wish: T, priority: int, run: str
    ) -> Iterator[asyncio.Future[Any]]:
        last, waiting = self._runs.get(run, (0, 0))
        turn = max(last, self._rounds.get(-priority, 0)) + 1
        self._runs[run] = turn, waiting + 1
        grant = asyncio.get_running_loop().create_future()
        ticket = Ticket(-priority, turn, next(self._numbers), wish, grant)
        heapq.heappush(self.lines.setdefault(line, []), ticket)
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

    def first(self, leaving_out: set[Hashable]) -> T | None:
        """What the foremost call of the other lines wants."""
        for name, line in list(self.lines.items()):
            while line and line[0].grant.done():
                heapq.heappop(line)
            if not line:
                del self.lines[name]
        heads = [line[0] for name, line in self.lines.items() if name not in leaving_out]
        return min(heads).wish if heads else None

    def serve(self, name: Hashable, answer: object) -> None:
        """Answer the call that `first` has just found."""
        ticket = heapq.heappop(line := self.lines[name])
        if not line:
            del self.lines[name]
        self._rounds[ticket.rank] = max(ticket.round, self._rounds.get(ticket.rank, 0))
        ticket.grant.set_result(answer)
