"""Suspects on the other side of a call: the service, one of its endpoints, or the credentials."""

import asyncio
from collections.abc import Sequence

from msgspec.structs import replace

from headrace_broker.endpoint_state import EndpointState
from headrace_broker.survey import absence
from headrace_dscl.elements.common import Labels, Step
from headrace_dscl.values import format_time
from headrace_engine.storage import AttemptRecord
from headrace_engine.workflow.run import Run
from headrace_services.diagnosis.evidence import Command, EvidenceSource
from headrace_services.diagnosis.failure import Failure
from headrace_services.diagnosis.graph import Suspect

_DEPARTURE_WORDS = {"expired": "its lease ran out", "removed": "it was removed"}
_HEALTHY_ERROR_RATE = 0.1


def outage(
    evidence: EvidenceSource, service: str, resume: Sequence[Command], labels: Labels = ()
) -> Suspect:
    """Describe why a service has no live endpoint with these labels, and how to give it one."""
    balancer = evidence.engine.broker.registry.balancers[service]
    now = asyncio.get_running_loop().time()
    departures = evidence.departures(service) if evidence.departures else ()
    why = absence(balancer, labels, now)
    remedy = f"Start an endpoint of {service}"
    commands = resume
    facts = {}
    if balancer.endpoints and not balancer.matching(labels):
        remedy = f"Register an endpoint of {service} with those labels, or change them"
    elif drained := [state for state in balancer.endpoints if state.drained]:
        remedy = f"If {service} may be called again"
        commands = [["drain", service, drained[0].name, "--undo"], *resume]
    elif balancer.endpoints:
        failures = [state.last_failure for state in balancer.endpoints if state.ejection_s]
        why = why or "; ".join(failures)[:300]
    elif departures:
        last = departures[-1]
        how = _DEPARTURE_WORDS.get(last.why, last.why)
        why = f"{how} at {format_time(round(last.time))}, at {last.url}"
        remedy = f"Find out why {last.url} has stopped registering, and start it"
        facts = {"endpoint": last.url, "left": format_time(last.time)}

    has_recovered = any(state.is_open(now) for state in balancer.matching(labels))
    explanation = f"The service {service} {'had' if has_recovered else 'has'} no live endpoint"
    if why:
        explanation += f": {why}"
    return Suspect(
        type="service-down",
        chance=0.5,
        explanation=f"{explanation}.",
        suggestion=evidence.advice(remedy, *commands),
        check=f"See whether {service} answers at all.",
        kind="unavailable",
        service=service,
        evidence=facts,
    )


def lacks_endpoint(evidence: EvidenceSource, service: str, labels: Labels) -> bool:
    """Return whether calls wait for an endpoint of a service, or would have to."""
    balancer = evidence.engine.broker.registry.balancers[service]
    if balancer.endpoint_waiters:
        return True
    return not any(state.is_live and not state.unreachable for state in balancer.matching(labels))


def is_table(evidence: EvidenceSource, run: Run, name: str | None) -> bool:
    """Return whether what a fault or a wait names as its service is a lookup table."""
    return name in evidence.engine.tables and name not in run.network.services


def table_outage(table: str, reason: str, run: Run) -> Suspect:
    """Describe a lookup table that cannot be read."""
    return Suspect(
        type="service-down",
        chance=0.5,
        explanation=f"The table {table} is not available: {reason}.",
        suggestion=f"See to the file or the database that [tables.{table}] names in headrace.toml.",
        check=f"See whether `headrace query 'from {table}'` answers.",
        kind="unavailable",
        run=run.id,
        service=table,
    )


def suspect_service(failure: Failure) -> bool:
    """Add the suspects on the service's side, and return whether the fault must lie there."""
    fault = failure.fault
    service = fault.service
    if not service:
        if fault.kind == "timeout":
            _suspect_awaited_services(failure)
        return False
    if is_table(failure.evidence, failure.run, service):
        suspect = table_outage(service, fault.message, failure.run)
        failure.graph.add_suspect(f"table {service}", failure.symptom, suspect)
        return True
    if fault.kind == "constraint":
        return False
    if fault.kind == "unavailable" and not fault.endpoint:
        _suspect_outage(failure, service, failure.step)
        return True

    _suspect_endpoint(failure, service)
    if fault.kind == "denied":
        _suspect_credentials(failure, service)
        return True
    if fault.kind in ("unavailable", "timeout"):
        how = "does not answer in time" if fault.kind == "timeout" else "is not available"
        suspect = Suspect(
            type="service-down",
            chance=0.2,
            explanation=f"The service {service} {how}: {fault.message}",
            suggestion=failure.advice(f"Look at the load and the log of {service}"),
            check=f"See whether {service} answers at all.",
        )
        failure.suspect_here(f"down {service}", suspect)
        return True
    return False


def _suspect_awaited_services(failure: Failure) -> None:
    """A block that has timed out may have waited for a service that is down."""
    balancers = failure.evidence.engine.broker.registry.balancers
    for step in failure.run.network.reach(failure.step, False):
        service = getattr(step, "service", "")
        if not (service and isinstance(step, Step)):
            continue
        if all(state.ejection_s or not state.is_live for state in balancers[service].endpoints):
            _suspect_outage(failure, service, step)


def _suspect_outage(failure: Failure, service: str, caller: Step) -> None:
    labels = getattr(caller, "labels", ())
    suspect = outage(failure.evidence, service, failure.resume_commands, labels)
    if caller is failure.step:
        failure.suspect_here(f"down {service}", suspect)
    else:
        suspect = replace(suspect, run=failure.run.id, activity=caller.id)
        failure.suspect_elsewhere(f"down {service}", suspect)


def _suspect_credentials(failure: Failure, service: str) -> None:
    successes = [
        attempt
        for attempt in failure.attempts
        if attempt.service == service and not attempt.fault and attempt.started < failure.time
    ]
    last_success = None
    refuses = "refuses our credentials"
    if successes:
        last_success = format_time(successes[-1].started)
        refuses = f"took our credentials until {last_success}, and now refuses them"
    suspect = Suspect(
        type="credentials",
        chance=0.4,
        explanation=f"The service {service} {refuses}: {failure.fault.message}",
        suggestion=failure.advice(
            f"Renew the key for {service}; one in headrace.toml is read at a restart"
        ),
        check=f"Call {service} by hand with the same key.",
        evidence={"last_success": last_success},
    )
    failure.suspect_here(f"credentials {service}", suspect)


def _suspect_endpoint(failure: Failure, service: str) -> None:
    """Suspect the endpoint that has failed, if the service has or has had others."""
    fault = failure.fault
    address = fault.endpoint
    states = list(failure.evidence.engine.broker.registry.balancers[service].endpoints)
    attempts = [a for a in failure.attempts if a.service == service and a.endpoint]
    others = {state.endpoint.address for state in states} | {a.endpoint for a in attempts}
    others.discard(address)
    if not others:
        return
    healthy = _healthy_addresses(states, attempts) & others

    # The broker's counts cover all runs, but only since the endpoint was registered.
    own_state = next((state for state in states if state.endpoint.address == address), None)
    own_attempts = [attempt for attempt in attempts if attempt.endpoint == address]
    if own_state and own_state.calls > len(own_attempts):
        calls = own_state.calls
        failures = own_state.failures
    else:
        calls = len(own_attempts)
        failures = sum(1 for attempt in own_attempts if attempt.fault)

    if not healthy or fault.kind == "rejected":
        chance = 0.02
    elif 2 * failures > calls or all(attempt.fault for attempt in own_attempts[-2:]):
        chance = 0.45
    else:
        chance = 0.1
    explanation = f"The endpoint {address} of {service} has failed {failures} of {calls} calls"
    if healthy:
        explanation += f", while {len(healthy)} of its {len(others)} others answer"
    drain = [["drain", service, own_state.name]] if own_state else []
    suspect = Suspect(
        type="bad-endpoint",
        chance=chance,
        explanation=f"{explanation}: {fault.message}",
        suggestion=failure.advice(f"Look at the log of {address}", *drain),
        check=f"Make the same call at another endpoint of {service} than {address}.",
        evidence={"healthy_endpoints": sorted(healthy) or None},
    )
    turn = failure.last_failed.turn if failure.last_failed else ""
    has_failed_elsewhere = any(
        attempt.fault and attempt.turn == turn and attempt.endpoint not in (address, *healthy)
        for attempt in failure.own_attempts
    )
    failure.suspect_here(f"endpoint {service} {address}", suspect, has_failed_elsewhere)


def _healthy_addresses(
    states: Sequence[EndpointState], attempts: Sequence[AttemptRecord]
) -> set[str]:
    """Return the endpoints that answer: by the run's last attempt there, or else by the broker."""
    latest = {attempt.endpoint: attempt for attempt in attempts if attempt.endpoint}
    healthy = {address for address, attempt in latest.items() if not attempt.fault}
    for state in states:
        has_answered = state.calls > state.failures
        is_sound = state.errors < _HEALTHY_ERROR_RATE and not state.ejection_s
        if state.endpoint.address not in latest and has_answered and is_sound:
            healthy.add(state.endpoint.address)
    return healthy
