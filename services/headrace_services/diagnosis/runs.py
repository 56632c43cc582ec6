"""Finds what is wrong in a run, and adds the suspects that would explain each failure.

A run's symptoms are its unhandled faults, the calls that are held up, the stages whose latest rows
have all become dead letters, and its waits for a table, a rule or disk space. A failure that a
handler has dealt with is no symptom, so a healthy run has none.
"""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import msgspec

from headrace_broker.broker import QUEUED
from headrace_broker.faults import FailedError, Fault, Kind
from headrace_dscl.declare import within
from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.elements.common import Step
from headrace_dscl.elements.handlers import takes
from headrace_dscl.elements.stages import InvokeStage, Stage
from headrace_dscl.expressions import Expression
from headrace_dscl.values import format_time
from headrace_engine.storage import AttemptRecord
from headrace_engine.storage.keys import StepKey
from headrace_engine.workflow.attempts import HandlerProgress
from headrace_engine.workflow.effects import fault_variables
from headrace_engine.workflow.lifecycle import ACTIVE, ENDED
from headrace_engine.workflow.run import Run
from headrace_services.diagnosis.evidence import DeadLetter, EvidenceSource
from headrace_services.diagnosis.failure import Failure
from headrace_services.diagnosis.graph import CausalGraph, Suspect
from headrace_services.diagnosis.services import (
    is_table,
    lacks_endpoint,
    suspect_service,
    table_outage,
)
from headrace_services.diagnosis.values import suspect_change, suspect_nulls

if TYPE_CHECKING:
    from headrace_services.diagnosis.rows import RowAnalysis

_ATTEMPTS_MAX = 5000

DISK = Suspect(
    type="disk-low",
    chance=0.5,
    explanation="The disk is down to its reserve.",
    suggestion="Free some space, or give streams a retain.",
)


class RunSymptom(NamedTuple):
    """A symptom in the graph, and the step that shows it. For a table, `step_id` is its name."""

    name: str
    step_id: str


class RunAnalysis:
    """Examines runs for one analysis, each at most once."""

    def __init__(self, evidence: EvidenceSource, graph: CausalGraph) -> None:
        self._evidence = evidence
        self._graph = graph
        self._symptoms: dict[str, list[RunSymptom]] = {}

    @cached_property
    def rows(self) -> RowAnalysis:
        """The analysis of streams' events. It imports Arrow, which plain control flow never needs."""
        from headrace_services.diagnosis.rows import RowAnalysis

        return RowAnalysis(self._evidence, self._graph)

    async def symptoms(self, run: Run) -> list[RunSymptom]:
        """Add a run's symptoms and their suspects to the graph, and return the symptoms."""
        if run.id in self._symptoms:
            return self._symptoms[run.id]
        engine = self._evidence.engine
        await engine.journal.durable()
        attempts: Sequence[AttemptRecord] = []
        if run.fault or run.state not in ENDED:
            attempts = (await engine.store.attempts(run.id))[-_ATTEMPTS_MAX:]

        faults = list(_unhandled_faults(run))
        if run.state in ACTIVE:
            faults += _faults_in_handlers(run)
            faults += self._faults_of_waiting_calls(run, attempts)
        if run.tracker.pipelines:
            faults += await self._faults_of_stages(run)
        found = [await self.explain(run, fault, attempts) for fault in faults]
        found += self._explain_waits(run)
        self._symptoms[run.id] = found
        return found

    def _faults_of_waiting_calls(
        self, run: Run, attempts: Sequence[AttemptRecord]
    ) -> Iterator[Fault]:
        """Yield a fault for each call that waits for its service to come back."""
        awaited = {
            wait.name
            for wait in run.tracker.waits
            if wait.kind == "service" and wait.reason != QUEUED
        }
        last_attempts = {attempt.activity: attempt for attempt in attempts}
        for step in _active_steps(run):
            service = getattr(step, "service", "")
            labels = getattr(step, "labels", ())
            attempt = last_attempts.get(step.id)
            if service in awaited and lacks_endpoint(self._evidence, service, labels):
                message = f"{service!r} has no live endpoint"
                yield Fault("unavailable", message, service=service, activity=step.id)
            elif attempt and attempt.fault and (service in awaited or step.id in awaited):
                yield msgspec.json.decode(attempt.fault, type=Fault)

    async def _faults_of_stages(self, run: Run) -> list[Fault]:
        """Return a fault for each stage whose latest rows have failed with no handler for that."""
        faults = []
        for stage in within(run.network.document, Stage):
            counts = run.history.counters(stage.id).rows
            if not (counts and counts.streak):
                continue
            if letter := await self.rows.last_dead_letter(run, stage.id):
                faults.append(fault_of(letter, stage))
        return faults

    def _explain_waits(self, run: Run) -> Iterator[RunSymptom]:
        """Add a symptom and its suspect for each wait for a table, a rule or disk space."""
        waits = list(run.tracker.waits)
        if run.parked and run.parked.waiting_for:
            waits.append(run.parked.waiting_for)
        for wait in waits:
            symptom = f"{run.id} {wait.name} waits"
            if wait.kind == "service" and is_table(self._evidence, run, wait.name):
                name = f"table {wait.name}"
                suspect = table_outage(wait.name, wait.reason, run)
            elif wait.kind == "disk":
                name = "disk"
                suspect = DISK
            elif wait.kind == "rule":
                name = symptom
                suspect = Suspect(
                    type="no-rule",
                    chance=0.5,
                    explanation=f"No rule of {wait.name} covers this case.",
                    suggestion=self._evidence.advice("Add a rule for it", ["rule", run.id]),
                    run=run.id,
                    activity=wait.name,
                )
            else:
                continue
            self._graph.add_symptom(symptom, f"{run.network.name}: {wait.name}")
            self._graph.add_suspect(name, symptom, suspect)
            yield RunSymptom(symptom, wait.name)

    async def explain(
        self, run: Run, fault: Fault, attempts: Sequence[AttemptRecord]
    ) -> RunSymptom:
        """Add one fault to the graph as a symptom, with all that may have caused it."""
        failure = Failure(self._evidence, self._graph, run, fault, attempts)
        is_stage = isinstance(failure.step, Stage)
        await _apply_explanations(failure)
        is_services_fault = suspect_service(failure)
        if is_stage and failure.pipeline and not is_services_fault:
            await self.rows.suspect_rows(failure, failure.pipeline)
        await suspect_change(failure)
        if not is_services_fault:
            nulls_from_parent = [] if is_stage else suspect_nulls(failure)
            if nulls_from_parent:
                await self._suspect_parent(failure, nulls_from_parent[0])
            _suspect_step_itself(failure)
        await asyncio.sleep(0)  # There may be many faults, and the server has other work.
        return RunSymptom(failure.symptom, failure.step.id)

    async def _suspect_parent(self, failure: Failure, null_variable: str) -> None:
        """Suspect a field that has gone from the parent's stream, or else the starting event."""
        origin = failure.run.origin
        assert origin
        parent = await self._evidence.find(origin.run)
        start = parent.network.steps.get(origin.activity) if parent else None
        if parent and start:
            for pipeline in parent.network.pipelines:
                if start not in pipeline.walk():
                    continue
                if await self.rows.suspect_fields(failure.symptom, pipeline, start):
                    return
        suspect = Suspect(
            type="null-value",
            chance=0.35,
            explanation=f"{origin.activity} started it with a null {null_variable}, as its event had no value for that.",
            suggestion=f"Mend the <parameter> of {origin.activity}, or filter such events out.",
            check=f"See whether {failure.step.id} can take a null {null_variable}.",
            run=origin.run,
            activity=origin.activity,
            evidence={"row": origin.event},
        )
        failure.suspect_elsewhere(f"event {origin.run} {origin.activity}", suspect)


def fault_of(letter: DeadLetter, stage: Step) -> Fault:
    """Rebuild the fault that made a stage's dead letter."""
    kind, _, message = letter.reason.partition(": ")
    hint = "mend the stage or the data, and replay the dead letters"
    service = getattr(stage, "service", None) or None
    return Fault(cast(Kind, kind), message, hint, service=service, activity=stage.id)


def _unhandled_faults(run: Run) -> Iterator[Fault]:
    """Yield the fault that ended a run, those of other branches, and that of an alternative."""
    fault = run.fault
    if not fault:
        return
    yield fault
    yield from fault.also
    later = fault.later
    if later and (later.activity, later.service) != (fault.activity, fault.service):
        yield later


def _faults_in_handlers(run: Run) -> Iterator[Fault]:
    """Yield each fault whose handler is still at work."""
    for tree in run.tree.walk():
        for key in [key for key in tree.values if key.startswith(StepKey.HANDLING)]:
            if handling := tree.get(key, HandlerProgress):
                yield handling.cause


def _active_steps(run: Run) -> list[Step]:
    """Return the steps under way, and the invoke stages of those that are pipelines, in order."""
    ids = {step_id for step_id, count in run.tracker.active.items() if count > 0}
    if run.parked:
        ids.update(run.parked.active)
    steps = [run.network.steps[step_id] for step_id in ids if step_id in run.network.steps]
    pipelines = [step for step in steps if isinstance(step, Pipeline)]
    for pipeline in pipelines:
        steps += within(pipeline, InvokeStage)
    return sorted(steps, key=lambda step: step.order)


async def _apply_explanations(failure: Failure) -> None:
    """Apply the document's `<explain>` elements to a failure.

    One whose test is true is a suspect of its own. The innermost that has no test supplies the
    words that go before those of later suspects.
    """
    fault = failure.fault
    explanations = [
        explain
        for step in failure.enclosing
        for explain in step.explanations
        if takes(explain.on, fault.kind, fault.status)
    ]
    for explain in explanations:
        if explain.test and await _holds(explain.test, failure):
            suspect = Suspect(
                type="explained",
                chance=0.7,
                explanation=explain.cause,
                suggestion=explain.remedy,
                check=f"See whether this is so: {explain.cause}",
                evidence={"test": explain.test.text},
            )
            failure.suspect_here(
                f"said {failure.run.network.document_name} {explain.order}", suspect
            )
    failure.authors_words = next((explain for explain in explanations if not explain.test), None)


async def _holds(test: Expression, failure: Failure) -> bool:
    """Evaluate the test of an `<explain>`. A test that fails is false."""
    variables = failure.run.variables
    of_fault = fault_variables(failure.fault)

    def lookup(name: str) -> Any:
        return of_fault.get(name, variables.get(name))

    with suppress(FailedError):
        return await variables.holds(test, lookup)
    return False


def _suspect_step_itself(failure: Failure) -> None:
    """Add the suspect of last resort: the failure has no cause but itself."""
    run = failure.run
    fault = failure.fault
    remedy = fault.hint or "mend that"
    if any(entry["step"] == "compensate" for entry in run.history.handler_steps()):
        remedy += ". Its earlier steps have been undone: resume to do them anew, or else cancel it"
    check = f"Look at what {failure.step.id} was given."
    if fault.service:
        check = f"Look in the log of {fault.service} at {format_time(round(failure.time))}."
    suspect = Suspect(
        type="failure",
        chance=0.05,
        explanation=f"{_what_happened(fault, failure.step.id)}: {fault.message}",
        suggestion=failure.advice(remedy[0].upper() + remedy[1:]),
        check=check,
    )
    culprit = fault.service or (run.network.name, failure.step.id)
    failure.suspect_here(f"itself {culprit} {fault.kind} {fault.status}", suspect)


def _what_happened(fault: Fault, step_id: str) -> str:
    subject = f"The service {fault.service}" if fault.service else step_id
    match fault.kind:
        case "constraint":
            return f"{step_id} broke a constraint"
        case "external":
            return f"{subject} was interrupted from outside"
        case "timeout":
            return f"{subject} ran out of time"
        case "rejected" if fault.service:
            return f"{subject} refused {step_id}"
        case "rejected":
            return f"{subject} could not use its input"
        case _ if fault.service:
            return f"{subject} failed at {step_id}"
        case _:
            return f"{subject} failed"
