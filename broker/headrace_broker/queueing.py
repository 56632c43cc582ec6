"""The queue of calls that wait for an endpoint with spare capacity.

Calls are served by priority, then round-robin between runs, then in order of arrival. For the
round-robin, each waiting call of a run is given the run's next round number, so a run with a
thousand calls cannot starve a run with one.
"""

import asyncio
import heapq
import itertools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple


def resolve(future: asyncio.Future[None]) -> None:
    """Complete a future, unless it is already done or cancelled."""
    if not future.done():
        future.set_result(None)


class _Entry[T](NamedTuple):
    """One waiting call. Entries sort in the order in which they are served."""

    rank: int
    """The negated priority, so that the highest comes first."""
    round: int
    number: int
    selector: T
    grant: asyncio.Future[Any]


class Queue[T]:
    """A fair priority queue, divided into lanes.

    Calls that can use much the same endpoints share a lane, so a call that cannot be served blocks
    only its own lane.
    """

    def __init__(self) -> None:
        self.size = 0
        self.lanes: dict[Hashable, list[_Entry[T]]] = {}
        self._numbers = itertools.count()
        self._rounds: dict[int, int] = {}
        """By rank: the round being served. A run has one call in each round."""
        self._runs: dict[str, tuple[int, int]] = {}
        """By run: its last round, and how many of its calls wait."""

    @contextmanager
    def waiting(
        self, lane: Hashable, selector: T, priority: int, run: str
    ) -> Iterator[asyncio.Future[Any]]:
        """Keep a call in the queue for the length of the block. `serve` completes the future."""
        rank = -priority
        last_round, waiting = self._runs.get(run, (0, 0))
        own_round = max(last_round, self._rounds.get(rank, 0)) + 1
        self._runs[run] = own_round, waiting + 1
        grant = asyncio.get_running_loop().create_future()
        entry = _Entry(rank, own_round, next(self._numbers), selector, grant)
        heapq.heappush(self.lanes.setdefault(lane, []), entry)
        self.size += 1
        try:
            yield grant
        finally:
            grant.cancel()  # `first` drops the entry when it reaches the head of its lane.
            last_round, waiting = self._runs.pop(run)
            if waiting > 1:
                self._runs[run] = last_round, waiting - 1
            self.size -= 1
            if not self.size:
                self.lanes.clear()
                self._rounds.clear()

    def first(self, leaving_out: set[Hashable]) -> T | None:
        """Return the selector of the next call to serve, ignoring the lanes in `leaving_out`."""
        for name, lane in list(self.lanes.items()):
            while lane and lane[0].grant.done():
                heapq.heappop(lane)
            if not lane:
                del self.lanes[name]
        heads = [lane[0] for name, lane in self.lanes.items() if name not in leaving_out]
        return min(heads).selector if heads else None

    def serve(self, name: Hashable, result: object) -> None:
        """Give `result` to the call at the head of a lane, which `first` has just found."""
        lane = self.lanes[name]
        entry = heapq.heappop(lane)
        if not lane:
            del self.lanes[name]
        self._rounds[entry.rank] = max(entry.round, self._rounds.get(entry.rank, 0))
        entry.grant.set_result(result)
