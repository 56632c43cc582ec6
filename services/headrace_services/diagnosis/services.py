"""What may be wrong on the other side of a call: the service, one endpoint, or the credentials."""

import asyncio
from typing import Any

from headrace_broker.survey import absence
from headrace_dscl.elements.common import Labels, Step
from headrace_dscl.values import format_time
from headrace_engine.workflow.run import Run
from headrace_services.diagnosis.case import Suspect
from headrace_services.diagnosis.evidence import EvidenceSource
from headrace_services.diagnosis.failure import Failure

_LEFT = {"expired": "its lease ran out", "removed": "it was removed"}


def outage(
    evidence: EvidenceSource, service: str, resume: list[list[str]], labels: Labels = ()
) -> Suspect:
    balancer = evidence.engine.broker.registry.balancers[service]
    facts = {}
    why = absence(balancer, labels, asyncio.get_running_loop().time())
    words, commands = f"Start an endpoint of {service}", resume
    if balancer.members and not balancer.matching(labels):
        words = f"Register an endpoint of {service} with those labels, or change them"
    elif drained := [member for member in balancer.members if member.drained]:
        words = f"If {service} may be called again"
        commands = [["drain", service, drained[0].name, "--undo"], *resume]
    elif not balancer.members and (left := evidence.departures and evidence.departures(service)):
        last = left[-1]
        why = f"{_LEFT.get(last.why, last.why)} at {format_time(round(last.time))}, at {last.url}"
        words = f"Find out why {last.url} has stopped registering, and start it"
        facts = {"endpoint": last.url, "left": format_time(last.time)}
    elif balancer.members:
        why = why or "; ".join(m.last_failure for m in balancer.members if m.ejection_s)[:300]
    has_live = any(
        member.is_open(asyncio.get_running_loop().time()) for member in balancer.matching(labels)
    )
    explanation = (
        f"The service {service} {'had' if has_live else 'has'} no live endpoint"
        + f": {why}" * bool(why)
    )
    check = f"See whether {service} answers at all."
    return Suspect(
        "service-down",
        0.5,
        f"{explanation}.",
        evidence.advice(words, *commands),
        check,
        "unavailable",
        service=service,
        evidence=facts,
    )


def is_table(evidence: EvidenceSource, run: Run, name: str | None) -> bool:
    """Whether what a fault or a wait names as its service is a table."""
    return name in evidence.engine.tables and name not in run.network.services


def table_outage(table: str, reason: str, run: Run) -> Suspect:
    return Suspect(
        "service-down",
        0.5,
        f"The table {table} is not available: {reason}.",
        f"See to the file or the database that [tables.{table}] names in headrace.toml.",
        f"See whether `headrace query 'from {table}'` answers.",
        "unavailable",
        run=run.id,
        service=table,
    )


def suspect_service(failure: Failure) -> bool:
    """Says whether that leaves room for nothing else."""
    fault, evidence = failure.fault, failure.evidence
    if fault.service and is_table(evidence, failure.run, fault.service):
        suspect = table_outage(fault.service, fault.message, failure.run)
        failure.case.suspect(f"table {fault.service}", failure.symptom, suspect)
        return True
    if fault.kind == "timeout" and not fault.service:  # A block may have waited for one.
        balancers = evidence.engine.broker.registry.balancers
        for step in failure.run.network.reach(failure.step, False):
            name = getattr(step, "service", "")
            if (
                isinstance(step, Step)
                and name
                and all(m.ejection_s or not m.is_live for m in balancers[name].members)
            ):
                _suspect_outage(failure, name, step)
    if not (service := fault.service) or fault.kind == "constraint":
        return False
    if fault.kind == "unavailable" and not fault.endpoint:
        _suspect_outage(failure, service, failure.step)
        return True
    _suspect_endpoint(failure, service)
    successes = [r for r in failure.records if r.service == service and not r.fault]
    if fault.kind == "denied":
        before = [
            format_time(record.started) for record in successes if record.started < failure.time
        ]
        story = (
            f"took our credentials until {before[-1]}, and now refuses them"
            if before
            else "refuses our credentials"
        )
        failure.suspect(
            f"credentials {service}", "credentials", 0.4,
            f"The service {service} {story}: {fault.message}",
            evidence.advice(f"Renew the key for {service}; one in headrace.toml is read at a restart", *failure.resume),
            f"Call {service} by hand with the same key.", evidence={"last_success": before[-1] if before else None},
        )  # fmt: skip
        return True
    if fault.kind in ("unavailable", "timeout"):
        how = "does not answer in time" if fault.kind == "timeout" else "is not available"
        failure.suspect(
            f"down {service}", "service-down", 0.2, f"The service {service} {how}: {fault.message}",
            evidence.advice(f"Look at the load and the log of {service}", *failure.resume), f"See whether {service} answers at all.",
        )  # fmt: skip
        return True
    return False


def _suspect_outage(failure: Failure, service: str, step: Step) -> None:
    down = outage(failure.evidence, service, failure.resume, getattr(step, "labels", ()))
    where: dict[str, Any] = (
        {} if step is failure.step else {"service": service, "activity": step.id}
    )
    words = down.explanation, down.suggestion, down.check
    failure.suspect(
        f"down {service}", down.type, down.chance, *words, evidence=down.evidence, **where
    )


def _suspect_endpoint(failure: Failure, service: str) -> None:
    evidence, address = failure.evidence, failure.fault.endpoint
    members = evidence.engine.broker.registry.balancers[service].members
    this = next((member for member in members if member.endpoint.address == address), None)
    records = [
        record for record in failure.records if record.service == service and record.endpoint
    ]
    others = {m.endpoint.address for m in members} | {record.endpoint for record in records}
    if not (others := others - {address}):
        return
    latest = {record.endpoint: record for record in records}
    well = {other for other in others if other in latest and not latest[other].fault}
    well |= {
        m.endpoint.address
        for m in members
        if m is not this
        and m.endpoint.address not in latest
        and m.calls > m.failures
        and m.errors < 0.1
        and not m.ejection_s
    }
    turn = failure.record.turn if failure.record else ""
    elsewhere = any(
        r.fault and r.endpoint != address and r.turn == turn and r.endpoint not in well
        for r in failure.own
    )
    own = [record for record in records if record.endpoint == address]
    calls, failures = (
        (this.calls, this.failures)
        if this and this.calls > len(own)
        else (len(own), sum(bool(r.fault) for r in own))
    )
    is_marked = (
        well
        and (2 * failures > calls or all(r.fault for r in own[-2:]))
        and failure.fault.kind != "rejected"
    )
    beside = f", while {len(well)} of its {len(others)} others answer" * bool(well)
    drain = [["drain", service, this.name]] if this else []
    failure.suspect(
        f"endpoint {service} {address}", "bad-endpoint", 0.45 if is_marked else 0.1 if well and failure.fault.kind != "rejected" else 0.02,
        f"The endpoint {address} of {service} has failed {failures} of {calls} calls{beside}: {failure.fault.message}",
        evidence.advice(f"Look at the log of {address}", *drain, *failure.resume),
        f"Make the same call at another endpoint of {service} than {address}.",
        has_counter_evidence=elsewhere, evidence={"healthy_endpoints": sorted(filter(None, well)) or None},
    )  # fmt: skip
