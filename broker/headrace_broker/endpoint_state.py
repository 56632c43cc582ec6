"""One endpoint of a service, and how it has been doing."""

import asyncio
import math
from collections.abc import Mapping
from typing import Literal

from headrace_broker.calls import Endpoint
from headrace_broker.faults import FailedError
from headrace_broker.queueing import resolve

Source = Literal["given", "configured", "registered", "pool"]
LabelValues = Mapping[str, str | int | float | bool]
EJECTION_FIRST_S, EJECTION_MAX_S = 0.5, 30.0
REST_MAX_S = 3600.0
_NOISE_S = 0.003
"""Added to every latency, so that differences far below it decide nothing."""
_NEWEST = 0.25
"""The weight of the last call in a running mean."""
_LOAD_COST, _ERROR_COST = 3, 10


def blend(mean: float | None, value: float) -> float:
    return value if mean is None else mean + _NEWEST * (value - mean)


class EndpointState:
    def __init__(
        self,
        name: str,
        endpoint: Endpoint,
        source: Source = "given",
        labels: LabelValues | None = None,
        capacity: int | None = None,
    ) -> None:
        self.name, self.endpoint, self.source = name, endpoint, source
        self.labels = {
            key: str(value).lower() if isinstance(value, bool) else str(value)
            for key, value in (labels or {}).items()
        }
        self.capacity = capacity or endpoint.capacity or math.inf
        self.in_flight = self.calls = self.failures = 0
        self.instances: set[str] = set()
        self.making = 0
        """A pool keeps it while it has instances, or is making one."""
        self.load: float | None = None
        """As it has reported: 0 is idle, and 1 fully busy."""
        self.latency_s: float | None = None
        self.errors = 0.0
        """The share of its recent calls that ended in `error` or `denied`."""
        self.discount = 1.0
        """Falls while it is passed over, so that a bad record gets tested again in the end."""
        self.drained = False
        self.sick = self.unreachable = ""
        """What the last probes of its health URL, and of its port, have found."""
        self.last_failure = ""
        self.ejection_s = self.ejected_until = self.resting_until = 0.0
        self._idlers: list[asyncio.Future[None]] = []

    @property
    def is_live(self) -> bool:
        return not (self.drained or self.sick)

    def is_ejected(self, now: float) -> bool:
        """Once its time is up it takes one call at a time, each a trial."""
        return bool(self.ejection_s) and (now < self.ejected_until or self.in_flight > 0)

    def has_room(self, now: float) -> bool:
        return self.in_flight < self.capacity and now >= self.resting_until

    def is_open(self, now: float) -> bool:
        """Whether there is no reason at all not to call it."""
        return (
            self.in_flight < self.capacity
            and now >= self.resting_until
            and not (self.drained or self.sick or self.unreachable)
            and not (self.ejection_s and self.is_ejected(now))
        )

    def factors(self, usual_s: float) -> tuple[float, float, float, float]:
        """Latency, calls under way, reported load and errors. `usual_s` stands in for no latency."""
        return (
            (usual_s if self.latency_s is None else self.latency_s) + _NOISE_S,
            self.in_flight + 1,
            1 + _LOAD_COST * (self.load or 0),
            1 + _ERROR_COST * self.errors,
        )

    def cost(self, usual_s: float) -> float:
        """In proportion to how long one more call may be expected to take."""
        return math.prod(self.factors(usual_s))

    def succeeded(self, began: float, now: float) -> None:
        # Only a success is timed, or one that fails at once would draw every call. The first is
        # not, as it pays for connecting and warming up.
        if self.calls > 1:
            self.latency_s = blend(self.latency_s, now - began)
        self._answered(began, now, 0.0)

    def failed(self, error: FailedError, began: float, now: float) -> None:
        kind = error.fault.kind
        self.failures += 1
        self.last_failure = str(error.fault)[:200]
        if error.retry_after_s:
            self.resting_until = max(self.resting_until, now + min(error.retry_after_s, REST_MAX_S))
        elif kind in ("unavailable", "timeout"):
            # The trial of one that hangs costs a whole timeout, so it comes seldom.
            self.eject(now, 4 * (now - began) if kind == "timeout" else 0.0)
        else:
            self._answered(began, now, float(kind != "rejected"))

    def abandoned(self, began: float, now: float) -> None:
        """The call would have taken at least this long."""
        if now - began > (self.latency_s or 0):
            self.latency_s = blend(self.latency_s, now - began)

    def _answered(self, began: float, now: float, error: float) -> None:
        self.errors, self.unreachable = blend(self.errors, error), ""
        # A call that began before the ejection shows nothing of how it is doing since.
        since = self.ejected_until - self.ejection_s
        if self.ejection_s and (now >= self.ejected_until or began >= since):
            self.readmit()

    def eject(self, now: float, at_least_s: float = 0.0) -> None:
        if now >= self.ejected_until:
            longer_s = max(self.ejection_s * 2, EJECTION_FIRST_S, at_least_s)
            self.ejection_s = min(longer_s, EJECTION_MAX_S)
            self.ejected_until = now + self.ejection_s

    def readmit(self) -> None:
        self.ejection_s = self.ejected_until = 0.0

    def begin(self) -> None:
        self.in_flight += 1
        self.calls += 1
        self.discount = 1.0

    def end(self) -> None:
        self.in_flight -= 1
        while self._idlers and not self.in_flight:
            resolve(self._idlers.pop())

    async def idle(self) -> None:
        """Return once no call is under way."""
        if self.in_flight:
            self._idlers.append(idler := asyncio.get_running_loop().create_future())
            await idler
