"""Reports for operators: the state of each endpoint, and why it is or is not being chosen."""

import math
from typing import Literal, NamedTuple

from msgspec import Struct

from headrace_broker.endpoint_state import EndpointState, Source
from headrace_broker.load_balancer import MARGIN, LoadBalancer, Selector
from headrace_dscl.durations import format_duration
from headrace_dscl.elements.common import Labels

Status = Literal["ready", "full", "ejected", "resting", "down", "draining", "drained"]


class ServiceReport(Struct):
    """One service, as `headrace services` lists it."""

    name: str
    endpoints: int
    in_flight: int
    queued: int
    note: str | None
    """Why its pool is starting no endpoint, if that is so."""


class EndpointReport(Struct):
    """One endpoint of a service, as `headrace services` lists it."""

    service: str
    id: str
    url: str
    source: Source
    state: Status
    reason: str
    operations: list[str] | None
    factory: str | None
    labels: dict[str, str]
    capacity: int | None
    in_flight: int
    load: float | None
    latency_s: float | None
    calls: int
    failures: int


class _Verdict(NamedTuple):
    """An endpoint's status, and the reason for it in words."""

    status: Status
    reason: str


def _rounded_duration(seconds: float) -> str:
    return format_duration(max(round(seconds, 3 if seconds < 1 else 0), 0.001))


def _why_unavailable(state: EndpointState, now: float) -> _Verdict | None:
    """Return what keeps calls from an endpoint, or None if it is ready."""
    if state.drained:
        return _Verdict("draining" if state.in_flight else "drained", "an operator has drained it")
    if state.health_error:
        return _Verdict("down", f"its health check fails: {state.health_error}")
    if state.unreachable:
        return _Verdict("down", f"its probe fails: {state.unreachable}")
    if now < state.resting_until:
        left = _rounded_duration(state.resting_until - now)
        return _Verdict("resting", f"it asked for no calls for another {left}")
    if state.ejection_s:
        trial = "its next call is a trial"
        if now < state.ejected_until:
            trial = f"a trial call comes in {_rounded_duration(state.ejected_until - now)}"
        return _Verdict("ejected", f"{state.last_failure}; {trial}")
    if state.in_flight >= state.capacity:
        return _Verdict("full", f"it takes {state.capacity} at a time")
    return None


def _why_not_preferred(state: EndpointState, best: EndpointState, usual_s: float) -> str:
    """Name the factor that does most to make a ready endpoint cost more than the best."""
    if state.cost(usual_s) <= MARGIN * best.cost(usual_s):
        return "it takes its turn"
    own, least = state.factors(usual_s), best.factors(usual_s)
    reasons = (
        "is slower",
        "has more calls under way",
        "reports more load",
        f"fails more ({state.last_failure})",
    )
    worst = max(range(len(reasons)), key=lambda index: own[index] / least[index])
    return f"it {reasons[worst]}, so {best.name} is preferred"


def best_endpoint(balancer: LoadBalancer, labels: Labels, now: float) -> EndpointState | None:
    """Return the cheapest endpoint with these labels, preferring those with spare capacity."""
    usual_s = balancer.usual_s or 0
    candidates = balancer.candidates(Selector(labels), now)
    return min(
        candidates, key=lambda state: (not state.has_room(now), state.cost(usual_s)), default=None
    )


def absence(balancer: LoadBalancer, labels: Labels, now: float) -> str:
    """Explain why no endpoint with these labels can be called. At most three are described."""
    if not balancer.endpoints:
        return balancer.absence or "nothing provides it"
    states = balancer.matching(labels)
    if not states:
        return f"none has the labels {' '.join(map('='.join, labels))}"
    reasons = []
    for state in states[:3]:
        if verdict := _why_unavailable(state, now):
            reasons.append(f"{state.endpoint.address}: {verdict.reason}")
    return "; ".join(reasons)


def describe_service(name: str, balancer: LoadBalancer) -> ServiceReport:
    """Report how many endpoints a service has, and how many calls are in flight or waiting."""
    return ServiceReport(
        name=name,
        endpoints=len(balancer.endpoints),
        in_flight=balancer.in_flight,
        queued=balancer.queue.size + len(balancer.endpoint_waiters),
        note=balancer.absence or None,
    )


def describe_endpoints(service: str, balancer: LoadBalancer, now: float) -> list[EndpointReport]:
    """Report on each endpoint of a service, in order of id."""
    best = best_endpoint(balancer, (), now)
    reports = []
    for state in sorted(balancer.endpoints, key=lambda state: state.name):
        verdict = _why_unavailable(state, now)
        if verdict is None:
            reason = _why_not_preferred(state, best or state, balancer.usual_s or 0)
            verdict = _Verdict("ready", reason)
        reports.append(_describe_endpoint(service, state, verdict))
    return reports


def _describe_endpoint(service: str, state: EndpointState, verdict: _Verdict) -> EndpointReport:
    offer = state.endpoint.offer
    operations = None
    if offer:
        operations = [f"{name}{signature}" for name, signature in offer.operations.items()]
    return EndpointReport(
        service=service,
        id=state.name,
        url=state.endpoint.address,
        source=state.source,
        state=verdict.status,
        reason=verdict.reason,
        operations=operations,
        factory=str(offer.factory) if offer and offer.factory else None,
        labels=state.labels,
        capacity=int(state.capacity) if state.capacity < math.inf else None,
        in_flight=state.in_flight,
        load=state.load,
        latency_s=None if state.latency_s is None else round(state.latency_s, 4),
        calls=state.calls,
        failures=state.failures,
    )
