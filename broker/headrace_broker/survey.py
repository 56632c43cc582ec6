"""The information service: how each endpoint is doing, and why it is or is not being chosen."""

import math
from typing import Any

from headrace_broker.endpoint_state import EndpointState
from headrace_broker.load_balancer import MARGIN, LoadBalancer, Selector
from headrace_dscl.durations import format_duration
from headrace_dscl.elements.common import Labels


def _span(seconds: float) -> str:
    return format_duration(max(round(seconds, 3 if seconds < 1 else 0), 0.001))


def _hindrance(member: EndpointState, now: float) -> tuple[str, str] | None:
    """A state other than `ready`, and its reason."""
    if member.drained:
        state = "draining" if member.in_flight else "drained"
        return state, "an operator has drained it"
    if member.sick:
        return "down", f"its health check fails: {member.sick}"
    if member.unreachable:
        return "down", f"its probe fails: {member.unreachable}"
    if now < member.resting_until:
        return "resting", f"it asked for no calls for another {_span(member.resting_until - now)}"
    if member.ejection_s:
        left_s = member.ejected_until - now
        trial = (
            f"a trial call comes in {_span(left_s)}" if left_s > 0 else "its next call is a trial"
        )
        return "ejected", f"{member.last_failure}; {trial}"
    if member.in_flight >= member.capacity:
        return "full", f"it takes {member.capacity} at a time"
    return None


def _handicap(member: EndpointState, best: EndpointState, usual_s: float) -> str:
    """What most makes it cost more than the best."""
    if member.cost(usual_s) <= MARGIN * best.cost(usual_s):
        return "it takes its turn"
    own, least = member.factors(usual_s), best.factors(usual_s)
    reasons = (
        "is slower",
        "has more calls under way",
        "reports more load",
        f"fails more ({member.last_failure})",
    )
    worst = max(range(len(reasons)), key=lambda place: own[place] / least[place])
    return f"it {reasons[worst]}, so {best.name} is preferred"


def favourite(balancer: LoadBalancer, labels: Labels, now: float) -> EndpointState | None:
    """The endpoint that is the best choice just now."""
    front = balancer.front(Selector(labels), now)
    return min(
        front, key=lambda m: (not m.has_room(now), m.cost(balancer.usual_s or 0)), default=None
    )


def absence(balancer: LoadBalancer, labels: Labels, now: float) -> str:
    """Why no endpoint can be called."""
    if not balancer.members:
        return balancer.absence or "nothing provides it"
    if not (members := balancer.matching(labels)):
        return f"none has the labels {' '.join(map('='.join, labels))}"
    hindrances = ((member, _hindrance(member, now)) for member in members[:3])
    return "; ".join(f"{m.endpoint.address}: {why[1]}" for m, why in hindrances if why)


def service_report(name: str, balancer: LoadBalancer) -> dict[str, Any]:
    return {
        "name": name,
        "endpoints": len(balancer.members),
        "in_flight": balancer.in_flight,
        "queued": balancer.queue.size + len(balancer.vigil),
        "note": balancer.absence or None,
    }


def endpoint_reports(name: str, balancer: LoadBalancer, now: float) -> list[dict[str, Any]]:
    best = favourite(balancer, (), now)

    def report(member: EndpointState) -> dict[str, Any]:
        state, reason = _hindrance(member, now) or (
            "ready",
            _handicap(member, best or member, balancer.usual_s or 0),
        )
        offer = member.endpoint.offer
        return {
            "service": name,
            "id": member.name,
            "url": member.endpoint.address,
            "source": member.source,
            "state": state,
            "reason": reason,
            "operations": offer and [f"{op}{takes}" for op, takes in offer.operations.items()],
            "factory": offer and offer.factory and str(offer.factory),
            "labels": member.labels,
            "capacity": member.capacity if member.capacity < math.inf else None,
            "in_flight": member.in_flight,
            "load": member.load,
            "latency_s": member.latency_s and round(member.latency_s, 4),
            "calls": member.calls,
            "failures": member.failures,
        }

    return [report(member) for member in sorted(balancer.members, key=lambda member: member.name)]
