"""One endpoint of a service: its load, its statistics and its circuit breaker.

An endpoint is *live* unless it is drained or fails its health check. A live endpoint is avoided
while it is *resting*, which it asks for with Retry-After, or *ejected*, which follows a call that
timed out or found it unavailable. Ejection is the circuit breaker. When its time is up the endpoint
takes one trial call at a time: an answer readmits it, and another outage doubles the time.

The load balancer compares endpoints by `cost`, which grows with latency, calls in flight, reported
load and the recent error rate. All times are on the event loop's clock.
"""

import asyncio
import math
from collections.abc import Mapping
from typing import Literal

from headrace_broker.backoff import Backoff
from headrace_broker.calls import Endpoint
from headrace_broker.faults import FailedError
from headrace_broker.queueing import resolve

Source = Literal["given", "configured", "registered", "pool"]
LabelValues = Mapping[str, str | int | float | bool]
_EJECTION_BACKOFF = Backoff(0.5, 30.0)
REST_MAX_S = 3600.0
_NOISE_S = 0.003
"""Added to every latency, so that differences far below it decide nothing."""
_NEWEST_WEIGHT = 0.25
"""The weight of the last call in a running mean."""
_LOAD_COST = 3
_ERROR_COST = 10


def moving_average(mean: float | None, value: float) -> float:
    """Return an exponentially weighted moving average, updated with one more value."""
    return value if mean is None else mean + _NEWEST_WEIGHT * (value - mean)


class EndpointState:
    """An `Endpoint` together with what the broker has learned from calling and probing it."""

    def __init__(
        self,
        name: str,
        endpoint: Endpoint,
        source: Source = "given",
        labels: LabelValues | None = None,
        capacity: int | None = None,
    ) -> None:
        self.name = name
        self.endpoint = endpoint
        self.source = source
        self.labels = {
            key: str(value).lower() if isinstance(value, bool) else str(value)
            for key, value in (labels or {}).items()
        }
        self.capacity = capacity or endpoint.capacity or math.inf
        self.in_flight = 0
        self.calls = 0
        self.failures = 0
        self.instances: set[str] = set()
        """For a pool's process: the handles of its instances. The pool keeps it while it has any."""
        self.creating = 0
        """How many calls that create an instance are in flight. These too keep a pool's process."""
        self.load: float | None = None
        """The load that the endpoint last reported: 0 is idle, and 1 fully busy."""
        self.latency_s: float | None = None
        self.errors = 0.0
        """The share of its recent calls that ended in `error` or `denied`."""
        self.discount = 1.0
        """A factor on its cost that falls while it is passed over, so that it is tried again."""
        self.drained = False
        self.health_error = ""
        """Why the probes of its health URL fail, if they do."""
        self.unreachable = ""
        """Why the probes of its port fail, if they do."""
        self.last_failure = ""
        self.ejection_s = 0.0
        """The length of the current ejection, or 0 if it is not ejected."""
        self.ejected_until = 0.0
        self.resting_until = 0.0
        self._idle_waiters: list[asyncio.Future[None]] = []

    @property
    def is_live(self) -> bool:
        """Whether the endpoint may be called at all, if only as a last resort."""
        return not (self.drained or self.health_error)

    def is_ejected(self, now: float) -> bool:
        """Whether the ejection's time is still running, or its one trial call is in flight."""
        return bool(self.ejection_s) and (now < self.ejected_until or self.in_flight > 0)

    def has_room(self, now: float) -> bool:
        """Whether the endpoint is below its capacity and is not resting."""
        return self.in_flight < self.capacity and now >= self.resting_until

    def is_open(self, now: float) -> bool:
        """Whether the endpoint is live, reachable, not ejected, and has room for a call."""
        return (
            self.in_flight < self.capacity
            and now >= self.resting_until
            and not (self.drained or self.health_error or self.unreachable)
            and not (self.ejection_s and self.is_ejected(now))
        )

    def factors(self, usual_s: float) -> tuple[float, float, float, float]:
        """Return the factors of the cost: latency, calls in flight, reported load and errors.

        `usual_s` is the latency to assume until one has been measured.
        """
        return (
            (usual_s if self.latency_s is None else self.latency_s) + _NOISE_S,
            self.in_flight + 1,
            1 + _LOAD_COST * (self.load or 0),
            1 + _ERROR_COST * self.errors,
        )

    def cost(self, usual_s: float) -> float:
        """Return a number in proportion to how long one more call may be expected to take."""
        return math.prod(self.factors(usual_s))

    def succeeded(self, began: float, now: float) -> None:
        """Record a call that succeeded."""
        # Failures are not timed, or an endpoint that fails at once would draw every call. Nor is
        # the first call, which pays for connecting and warming up.
        if self.calls > 1:
            self.latency_s = moving_average(self.latency_s, now - began)
        self._answered(began, now, 0.0)

    def failed(self, error: FailedError, began: float, now: float) -> None:
        """Record a call that failed, and rest or eject the endpoint if the failure is an outage."""
        kind = error.fault.kind
        self.failures += 1
        self.last_failure = str(error.fault)[:200]
        if error.retry_after_s:
            self.resting_until = max(self.resting_until, now + min(error.retry_after_s, REST_MAX_S))
        elif kind == "timeout":
            # A trial of an endpoint that hangs costs a whole timeout, so it must come seldom.
            self.eject(now, at_least_s=4 * (now - began))
        elif kind == "unavailable":
            self.eject(now)
        else:
            self._answered(began, now, float(kind != "rejected"))

    def abandoned(self, began: float, now: float) -> None:
        """Record a call that was cancelled. Its latency would have been at least this long."""
        if now - began > (self.latency_s or 0):
            self.latency_s = moving_average(self.latency_s, now - began)

    def _answered(self, began: float, now: float, error: float) -> None:
        self.errors = moving_average(self.errors, error)
        self.unreachable = ""
        # A call that began before the ejection shows nothing of how it is doing since.
        since = self.ejected_until - self.ejection_s
        if self.ejection_s and (now >= self.ejected_until or began >= since):
            self.readmit()

    def eject(self, now: float, at_least_s: float = 0.0) -> None:
        """Start an ejection that is twice as long as the last, unless one is still running."""
        if now >= self.ejected_until:
            longer_s = max(_EJECTION_BACKOFF.next_s(self.ejection_s), at_least_s)
            self.ejection_s = min(longer_s, _EJECTION_BACKOFF.max_s)
            self.ejected_until = now + self.ejection_s

    def readmit(self) -> None:
        """End the ejection, and forget its length."""
        self.ejection_s = self.ejected_until = 0.0

    def begin(self) -> None:
        """Count a call that the load balancer has given to this endpoint."""
        self.in_flight += 1
        self.calls += 1
        self.discount = 1.0

    def end(self) -> None:
        """Count the end of a call, however it went."""
        self.in_flight -= 1
        while self._idle_waiters and not self.in_flight:
            resolve(self._idle_waiters.pop())

    async def idle(self) -> None:
        """Return once no call is under way."""
        if self.in_flight:
            waiter = asyncio.get_running_loop().create_future()
            self._idle_waiters.append(waiter)
            await waiter
