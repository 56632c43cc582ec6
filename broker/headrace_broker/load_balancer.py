"""The endpoints of one service, and which of them gets the next call."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, cast

from msgspec import Struct

from headrace_broker.endpoint_state import EndpointState, blend
from headrace_broker.queueing import Queue, resolve
from headrace_dscl.elements.common import Labels

Wait = Callable[[asyncio.Future[Any]], Awaitable[Any]]
SAMPLE = 3
MARGIN = 1.5
"""An endpoint keeps its turn unless it costs this many times what another does."""
_DISCOUNT = 0.98
RETRIES_AT_ONCE, RETRIES_PER_S = 100.0, 20.0
_LOOK_AGAIN_S = 0.05


class Selector(Struct, frozen=True):
    """Which endpoints a call can use."""

    labels: Labels = ()
    avoid: tuple[str, ...] = ()
    """Addresses to use only if there is no other."""
    never: tuple[EndpointState, ...] = ()
    only: EndpointState | None = None
    is_retry: bool = False

    @property
    def line(self) -> Hashable:
        return self.labels, self.only, self.is_retry


class LoadBalancer:
    def __init__(self) -> None:
        self.members: dict[EndpointState, None] = {}
        self.queue: Queue[Selector] = Queue()
        self.vigil: dict[asyncio.Future[None], int] = {}
        """The calls that wait for any endpoint to be live, with their priorities."""
        self.in_flight = self.peak = 0
        """`peak` is the most calls that have wanted it at once since a pool last looked."""
        self.is_growing = False
        """A pool will start an endpoint if one is wanted."""
        self.absence = ""
        """Why a pool will not."""
        self.usual_s: float | None = None
        self._matching: dict[Labels, list[EndpointState]] = {}
        self._turn = -1
        self._next: EndpointState | None = None
        self._budget, self._budget_at = RETRIES_AT_ONCE, 0.0
        self._timer: asyncio.TimerHandle | None = None

    def add(self, member: EndpointState) -> None:
        self.members[member] = None
        self._next = member if self._turn >= 0 else None
        self._matching.clear()
        self.changed()

    def remove(self, member: EndpointState) -> None:
        del self.members[member]
        self._next = None
        self._matching.clear()
        self.changed()

    def changed(self) -> None:
        """Let the calls that wait look again."""
        self._dispatch()
        for waiter in sorted(self.vigil, key=lambda waiter: -self.vigil[waiter]):
            resolve(waiter)

    @property
    def demand(self) -> int:
        return self.in_flight + self.queue.size + len(self.vigil)

    def matching(self, labels: Labels) -> list[EndpointState]:
        if (found := self._matching.get(labels)) is None:
            found = self._matching[labels] = [m for m in self.members if _has(m, labels)]
        return found

    def front(self, wish: Selector, now: float) -> list[EndpointState]:
        """The live endpoints that the least speaks against, whether or not they have room."""
        if wish.only:
            return [wish.only] if wish.only in self.members and wish.only not in wish.never else []
        ranks = {
            m: (
                now < m.resting_until,
                bool(m.unreachable),
                m.endpoint.address in wish.avoid,
                m.is_ejected(now),
            )
            for m in self.matching(wish.labels)
            if m.is_live and m not in wish.never
        }
        best = min(ranks.values(), default=None)
        return [member for member, rank in ranks.items() if rank == best]

    def take(self, wish: Selector, now: float) -> EndpointState | None:
        """An endpoint with room, if there is one and no earlier call wants it. `release` it after."""
        return None if self.queue.lines and wish.line in self.queue.lines else self._take(wish, now)

    def _take(self, wish: Selector, now: float) -> EndpointState | None:
        if wish.is_retry and self._retries_left(now) < 1:
            return None
        members = self.matching(wish.labels)
        self._turn += 1
        if len(members) == 1 and not (wish.only or wish.never) and members[0].is_open(now):
            usable = members
        elif wish.only or not (usable := self._sample(members, wish, now)):
            if not (usable := [m for m in self.front(wish, now) if m.has_room(now)]):
                return None
            usable.insert(0, usable.pop(self._turn % len(usable)))
        member = usable[0] if len(usable) == 1 else self._choose(usable)
        member.begin()
        self.in_flight += 1
        if self.in_flight > self.peak:
            self.peak = self.in_flight
        self._budget -= wish.is_retry
        return member

    def _sample(
        self, members: list[EndpointState], wish: Selector, now: float
    ) -> list[EndpointState]:
        """A few that nothing speaks against, the one whose turn it is first."""
        if (count := len(members)) > SAMPLE:
            others = (members[int(random.random() * count)] for _ in range(SAMPLE - 1))
            members = [members[self._turn % count], *others]
        elif count > 1:
            members = members[(turn := self._turn % count) :] + members[:turn]
        if self._next and _has(self._next, wish.labels):
            members, self._next = [self._next, *members], None
        return [
            m
            for m in members
            if m.is_open(now) and m.endpoint.address not in wish.avoid and m not in wish.never
        ]

    def _choose(self, usable: list[EndpointState]) -> EndpointState:
        due, usual_s = usable[0], self.usual_s or 0.0
        if not due.in_flight and (due.ejection_s or not due.calls):
            return due
        costs = [member.cost(usual_s) for member in usable]
        if costs[0] * due.discount <= MARGIN * (least := min(costs)):
            return due
        if not due.in_flight:
            due.discount *= _DISCOUNT
        return usable[costs.index(least)]

    def succeeded(self, member: EndpointState, was_retry: bool, began: float, now: float) -> None:
        """Each success pays for a retry, and a retry that succeeds costs nothing. So the retries that
        an outage has held back go out at a doubling pace once it is over."""
        member.succeeded(began, now)
        self.usual_s = blend(self.usual_s, now - began)
        if self._budget < RETRIES_AT_ONCE:
            self._budget += 1 + was_retry

    def _retries_left(self, now: float) -> float:
        earned = RETRIES_PER_S * (now - self._budget_at)
        self._budget, self._budget_at = min(self._budget + earned, RETRIES_AT_ONCE), now
        return self._budget

    def release(self, member: EndpointState) -> None:
        member.end()
        self.in_flight -= 1
        if self.queue.lines:
            self._next = member if member in self.members else None
            self._dispatch(just_one=True)

    def is_worth_queueing(self, wish: Selector, now: float) -> bool:
        return wish.line in self.queue.lines or self._has_prospect(wish, now)

    def _has_prospect(self, wish: Selector, now: float) -> bool:
        if wish.only:
            return bool(self.front(wish, now))
        is_coming = self.is_growing and not self.members
        return is_coming or any(
            m.is_live and m not in wish.never for m in self.matching(wish.labels)
        )

    async def queue_up(
        self, wish: Selector, priority: int, run: str, wait: Wait
    ) -> EndpointState | None:
        """Wait for room. Gives None if no live endpoint is left to wait for."""
        with self.queue.ticket(wish.line, wish, priority, run) as grant:
            self.peak = max(self.peak, self.demand)
            self._look_again_soon()
            try:
                await wait(grant)
            except BaseException:
                granted = grant.done() and not grant.cancelled() and not grant.exception()
                if granted and (member := grant.result()):
                    self.release(member)
                raise
            return cast(EndpointState | None, grant.result())

    async def keep_vigil(self, limit_s: float, priority: int, wait: Wait) -> None:
        """Wait until the endpoints change, but no longer than that."""
        loop = asyncio.get_running_loop()
        self.vigil[waiter := loop.create_future()] = priority
        timer = loop.call_later(limit_s, resolve, waiter)
        try:
            await wait(waiter)
        finally:
            timer.cancel()
            del self.vigil[waiter]

    def _dispatch(self, just_one: bool = False) -> None:
        """Serve the queue. With `just_one`, only one place has come free since it was last served."""
        stuck: set[Hashable] = set()
        while self.queue.lines and (wish := self.queue.first(stuck)):
            now = asyncio.get_running_loop().time()
            if member := self._take(wish, now):
                self.queue.serve(wish.line, member)
                if just_one and member.in_flight >= member.capacity:
                    return
            elif self._has_prospect(wish, now):
                stuck.add(wish.line)
            else:
                self.queue.serve(wish.line, None)

    def _look_again_soon(self) -> None:
        """Time alone ends an ejection or a rest, and refills the budget."""

        def look() -> None:
            self._timer = None
            self._dispatch()
            self._look_again_soon()

        if self.queue.lines and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_LOOK_AGAIN_S, look)


def _has(member: EndpointState, labels: Labels) -> bool:
    return all(member.labels.get(name) == value for name, value in labels)
