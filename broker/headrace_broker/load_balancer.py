"""The load balancer of one service: which of its endpoints gets the next call.

The choice is round-robin, corrected by cost. Each call compares the endpoint that is due with up to
two others, and goes elsewhere only if the one that is due costs `MARGIN` times the cheapest. So
equal endpoints share the load evenly, and a choice takes constant time however many there are. Only
when the sample holds no usable endpoint are all of them ranked, by `candidates`.

A call that finds every endpoint full waits in the queue (see `queueing.py`), which is served when a
call ends, when the endpoints change, and on a timer. Retries also draw on a token bucket, the retry
budget, so that an outage does not end in a retry storm.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, cast

from msgspec import Struct

from headrace_broker.endpoint_state import EndpointState, moving_average
from headrace_broker.pacing import QUEUED_SLICE, Flow, Steps
from headrace_broker.queueing import Queue
from headrace_dscl.elements.common import Labels

Wait = Callable[[asyncio.Future[Any]], Awaitable[Any]]
SAMPLE = 3
MARGIN = 1.5
"""An endpoint keeps its turn unless it costs this many times what another does."""
_DISCOUNT = 0.98
RETRIES_AT_ONCE = 100.0
"""The size of the retry budget."""
RETRIES_PER_S = 20.0
"""The rate at which the retry budget refills."""
_DISPATCH_EVERY_S = 0.05


class Selector(Struct, frozen=True):
    """Describes the endpoints that a call can use."""

    labels: Labels = ()
    avoid: tuple[str, ...] = ()
    """Addresses to use only if there is no other."""
    excluded: tuple[EndpointState, ...] = ()
    only: EndpointState | None = None
    """The one endpoint that the call must use, such as the one that holds its instance."""
    is_retry: bool = False

    @property
    def lane(self) -> Hashable:
        """The key of the queue lane in which the call waits."""
        return self.labels, self.only, self.is_retry


class LoadBalancer:
    """Holds the endpoints of one service, and assigns calls to them."""

    def __init__(self) -> None:
        self.endpoints: dict[EndpointState, None] = {}
        """An ordered set."""
        self.queue: Queue[Selector] = Queue()
        self.endpoint_waiters: dict[asyncio.Future[None], int] = {}
        """The calls that wait for any endpoint to be live, with their priorities."""
        self._flow = Flow(f"balancer {id(self)}")
        """Paces the waking of those calls."""
        self.in_flight = 0
        self.peak = 0
        """The highest demand since the service's pool last read and reset this."""
        self.is_growing = False
        """Whether a pool will start an endpoint when there is demand."""
        self.absence = ""
        """Why the service's pool will not start an endpoint, if that is so."""
        self.usual_s: float | None = None
        """The moving average of latency over all endpoints."""
        self._matching: dict[Labels, list[EndpointState]] = {}
        self._cursor = -1
        """The round-robin position."""
        self._try_next: EndpointState | None = None
        """An endpoint that is new or has just freed capacity. The next sample starts with it."""
        self._budget = RETRIES_AT_ONCE
        self._budget_at = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def add(self, state: EndpointState) -> None:
        self.endpoints[state] = None
        self._try_next = state if self._cursor >= 0 else None
        self._matching.clear()
        self.changed()

    def remove(self, state: EndpointState) -> None:
        del self.endpoints[state]
        self._try_next = None
        self._matching.clear()
        self.changed()

    def changed(self) -> None:
        """Wake the waiting calls, highest priority first, as an endpoint's state has changed."""
        self._dispatch()
        if waiters := self.endpoint_waiters:
            self._flow.wake(sorted(waiters, key=waiters.__getitem__, reverse=True))

    @property
    def demand(self) -> int:
        """The number of calls that are in flight or waiting."""
        return self.in_flight + self.queue.size + len(self.endpoint_waiters)

    def matching(self, labels: Labels) -> list[EndpointState]:
        """Return the endpoints that have all these labels. The list is cached: do not change it."""
        found = self._matching.get(labels)
        if found is None:
            found = [state for state in self.endpoints if _has_labels(state, labels)]
            self._matching[labels] = found
        return found

    def candidates(self, selector: Selector, now: float) -> list[EndpointState]:
        """Return the best-ranked live endpoints, whether or not they have room.

        From worst to least bad, an endpoint may be resting, unreachable, one to avoid, or ejected.
        """
        if selector.only:
            is_usable = selector.only in self.endpoints and selector.only not in selector.excluded
            return [selector.only] if is_usable else []
        ranks = {
            state: (
                now < state.resting_until,
                bool(state.unreachable),
                state.endpoint.address in selector.avoid,
                state.is_ejected(now),
            )
            for state in self.matching(selector.labels)
            if state.is_live and state not in selector.excluded
        }
        best = min(ranks.values(), default=None)
        return [state for state, rank in ranks.items() if rank == best]

    def take(self, selector: Selector, now: float) -> EndpointState | None:
        """Reserve capacity on an endpoint, which the caller must `release`.

        Return None if no endpoint has room, or if earlier calls are queued for the same endpoints.
        """
        if self.queue.lanes and selector.lane in self.queue.lanes:
            return None
        return self._take(selector, now)

    def _take(self, selector: Selector, now: float) -> EndpointState | None:
        if selector.is_retry and self._retries_left(now) < 1:
            return None
        states = self.matching(selector.labels)
        self._cursor += 1
        if len(states) == 1 and not (selector.only or selector.excluded) and states[0].is_open(now):
            usable = states
        else:
            usable = [] if selector.only else self._sample(states, selector, now)
            if not usable:
                usable = [state for state in self.candidates(selector, now) if state.has_room(now)]
                if not usable:
                    return None
                due = usable.pop(self._cursor % len(usable))
                usable.insert(0, due)
        state = usable[0] if len(usable) == 1 else self._choose(usable)
        state.begin()
        self.in_flight += 1
        if self.in_flight > self.peak:
            self.peak = self.in_flight
        if selector.is_retry:
            self._budget -= 1
        return state

    def _sample(
        self, states: list[EndpointState], selector: Selector, now: float
    ) -> list[EndpointState]:
        """Return a few endpoints that can take the call now, starting with the one that is due."""
        count = len(states)
        if count > SAMPLE:
            others = (states[int(random.random() * count)] for _ in range(SAMPLE - 1))
            states = [states[self._cursor % count], *others]
        elif count > 1:
            due = self._cursor % count
            states = states[due:] + states[:due]
        if self._try_next and _has_labels(self._try_next, selector.labels):
            states = [self._try_next, *states]
            self._try_next = None
        return [
            state
            for state in states
            if state.is_open(now)
            and state.endpoint.address not in selector.avoid
            and state not in selector.excluded
        ]

    def _choose(self, usable: list[EndpointState]) -> EndpointState:
        """Return the first endpoint, which is due, unless another is much cheaper."""
        due = usable[0]
        if not due.in_flight and (due.ejection_s or not due.calls):
            return due  # It needs a trial call, or has yet to be measured.
        usual_s = self.usual_s or 0.0
        costs = [state.cost(usual_s) for state in usable]
        least = min(costs)
        if costs[0] * due.discount <= MARGIN * least:
            return due
        if not due.in_flight:
            due.discount *= _DISCOUNT
        return usable[costs.index(least)]

    def succeeded(self, state: EndpointState, was_retry: bool, began: float, now: float) -> None:
        """Record a success, and add to the retry budget.

        Each success pays for one retry, and a retry that succeeds is refunded. So the retries that
        an outage has held back go out at a doubling pace once it is over.
        """
        state.succeeded(began, now)
        self.usual_s = moving_average(self.usual_s, now - began)
        if self._budget < RETRIES_AT_ONCE:
            self._budget += 2 if was_retry else 1

    def _retries_left(self, now: float) -> float:
        earned = RETRIES_PER_S * (now - self._budget_at)
        self._budget = min(self._budget + earned, RETRIES_AT_ONCE)
        self._budget_at = now
        return self._budget

    def release(self, state: EndpointState) -> None:
        """Give back the capacity that `take` or `enqueue` reserved, and serve the queue."""
        state.end()
        self.in_flight -= 1
        if self.queue.lanes:
            self._try_next = state if state in self.endpoints else None
            self._dispatch(just_one=True)

    def is_worth_queueing(self, selector: Selector, now: float) -> bool:
        """Whether a call that `take` has refused can expect an endpoint if it waits."""
        return selector.lane in self.queue.lanes or self._can_be_served_later(selector, now)

    def _can_be_served_later(self, selector: Selector, now: float) -> bool:
        if selector.only:
            return bool(self.candidates(selector, now))
        if self.is_growing and not self.endpoints:
            return True
        return any(
            state.is_live and state not in selector.excluded
            for state in self.matching(selector.labels)
        )

    async def enqueue(
        self, selector: Selector, priority: int, run: str, wait: Wait
    ) -> EndpointState | None:
        """Wait for an endpoint with room and reserve it. Return None if no live one is left."""
        with self.queue.waiting(selector.lane, selector, priority, run) as grant:
            self.peak = max(self.peak, self.demand)
            self._schedule_dispatch()
            try:
                await wait(grant)
            except BaseException:
                granted = grant.done() and not grant.cancelled() and not grant.exception()
                if granted and (state := grant.result()):
                    self.release(state)
                raise
            return cast(EndpointState | None, grant.result())

    async def wait_for_change(self, limit_s: float, priority: int, wait: Wait) -> None:
        """Wait until the endpoints change, for at most `limit_s`."""
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        self.endpoint_waiters[waiter] = priority
        timer = loop.call_later(limit_s, self._flow.wake, (waiter,))
        try:
            await wait(waiter)
        finally:
            timer.cancel()
            del self.endpoint_waiters[waiter]

    def _dispatch(self, just_one: bool = False) -> None:
        """Give endpoints to queued calls.

        With `just_one`, only one call has ended since the queue was last served. If many calls can
        go on, as when the last endpoint goes, the rest of them are woken at the pacer's pace.
        """
        for served, _ in enumerate(self._serve_calls(just_one), 1):
            if served == QUEUED_SLICE:
                if not self._flow.pending:
                    self._flow.run(self._serve_calls(just_one=False))
                return

    def _serve_calls(self, just_one: bool) -> Steps:
        """Give an endpoint, or the news that there is none, to one queued call in each step."""
        blocked: set[Hashable] = set()
        while self.queue.lanes and (selector := self.queue.first(blocked)):
            now = asyncio.get_running_loop().time()
            if state := self._take(selector, now):
                self.queue.serve(selector.lane, state)
                if just_one and state.in_flight >= state.capacity:
                    return
            elif self._can_be_served_later(selector, now):
                blocked.add(selector.lane)
                continue
            else:
                self.queue.serve(selector.lane, None)
            yield None

    def _schedule_dispatch(self) -> None:
        """Keep serving the queue on a timer, as time alone ends ejections and refills the budget."""

        def tick() -> None:
            self._timer = None
            self._dispatch()
            self._schedule_dispatch()

        if self.queue.lanes and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_DISPATCH_EVERY_S, tick)


def _has_labels(state: EndpointState, labels: Labels) -> bool:
    return all(state.labels.get(name) == value for name, value in labels)
