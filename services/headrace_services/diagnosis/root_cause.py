"""From a run, a stream or an alert upstream to all that may be to blame."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import msgspec

from headrace_broker.broker import QUEUED
from headrace_broker.faults import FailedError, Fault
from headrace_dscl.declare import within
from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.elements.common import Step
from headrace_dscl.elements.handlers import takes
from headrace_dscl.elements.stages import InvokeStage, Stage
from headrace_dscl.errors import DocumentError
from headrace_dscl.values import format_time
from headrace_engine.storage import AttemptRecord, RunFilter
from headrace_engine.storage.keys import StepKey
from headrace_engine.workflow.attempts import Handling
from headrace_engine.workflow.effects import particulars
from headrace_engine.workflow.lifecycle import ENDED, State
from headrace_engine.workflow.run import Run
from headrace_services.diagnosis.case import Case, Suspect
from headrace_services.diagnosis.evidence import EvidenceSource
from headrace_services.diagnosis.failure import Failure
from headrace_services.diagnosis.services import is_table, suspect_service, table_outage
from headrace_services.diagnosis.values import suspect_change, suspect_nulls

if TYPE_CHECKING:
    from headrace_services.diagnosis.streams import Upstream

_CHILDREN_MAX, _RECORDS_MAX = 100, 5000


class RootCauseAnalysis:
    def __init__(self, evidence: EvidenceSource) -> None:
        self.evidence, self.case = evidence, Case()
        self._troubles: dict[str, list[tuple[str, str]]] = {}
        """By run: each symptom, with its activity."""
        self._upstream: Upstream | None = None

    @property
    def upstream(self) -> "Upstream":
        from headrace_services.diagnosis.streams import Upstream  # It imports Arrow.

        self._upstream = self._upstream or Upstream(self)
        return self._upstream

    async def answer(self) -> dict[str, Any]:
        return await asyncio.to_thread(self.case.solve)

    async def about_run(self, run: Run) -> None:
        await self.troubles(run)
        for pipeline in run.network.pipelines if run.state is State.RUNNING else ():
            if run.tracker.active[pipeline.id]:
                await self.upstream.starved(run, pipeline)
        children = RunFilter(parent=run.id, states=(State.FAILED, State.STOPPED))
        for record in await self.evidence.engine.store.runs(children, _CHILDREN_MAX):
            with suppress(DocumentError):
                await self.troubles(await self.evidence.run(record))

    async def troubles(self, run: Run) -> list[tuple[str, str]]:
        """What is wrong in a run and has not been dealt with."""
        if run.id not in self._troubles:
            self._troubles[run.id] = found = []
            await self.evidence.engine.journal.durable()
            is_quiet = run.state in ENDED and not run.fault
            records = (
                []
                if is_quiet
                else (await self.evidence.engine.store.attempts(run.id))[-_RECORDS_MAX:]
            )
            faults = [
                *_faults(run, records),
                *(await self.upstream.rejections(run) if run.tracker.pipelines else ()),
            ]
            for fault in faults:
                found.append(await self.explain(run, fault, records))
            found += self._waits(run)
        return self._troubles[run.id]

    async def explain(
        self, run: Run, fault: Fault, records: Sequence[AttemptRecord]
    ) -> tuple[str, str]:
        await self._suspect(failure := Failure(self.evidence, self.case, run, fault, records))
        await asyncio.sleep(0)
        return failure.symptom, failure.step.id

    def _waits(self, run: Run) -> Iterator[tuple[str, str]]:
        for wait in [*run.tracker.waits, *filter(None, [run.parked and run.parked.waiting_for])]:
            if wait.kind == "service" and is_table(self.evidence, run, wait.name):
                symptom = self.case.saw(
                    f"{run.id} {wait.name} waits", f"{run.network.name}: {wait.name}"
                )
                outage = table_outage(wait.name, wait.reason, run)
                self.case.suspect(f"table {wait.name}", symptom, outage)
                yield symptom, wait.name
            elif wait.kind in ("rule", "disk"):
                symptom = self.case.saw(
                    f"{run.id} {wait.name} waits", f"{run.network.name}: {wait.name}"
                )
                advice = self.evidence.advice("Add a rule for it", ["rule", run.id])
                no_rule = Suspect(
                    "no-rule",
                    0.5,
                    f"No rule of {wait.name} covers this case.",
                    advice,
                    "",
                    run=run.id,
                    activity=wait.name,
                )
                self.case.suspect(
                    "disk" if wait.kind == "disk" else symptom,
                    symptom,
                    DISK if wait.kind == "disk" else no_rule,
                )
                yield symptom, wait.name

    async def _suspect(self, failure: Failure) -> None:
        run, fault, step = failure.run, failure.fault, failure.step
        await self._hear_author(failure)
        is_settled = suspect_service(failure)
        if isinstance(step, Stage) and failure.pipeline and not is_settled:
            await self.upstream.suspect_rows(failure, failure.pipeline)
        await suspect_change(failure)
        if is_settled:
            return
        if not isinstance(step, Stage) and (nulls := suspect_nulls(failure)):
            await self._suspect_parent(failure, nulls)
        who = (
            f"The service {fault.service}"
            if fault.service and fault.kind != "constraint"
            else step.id
        )
        did = {
            "rejected": f"refused {step.id}" if fault.service else "could not use its input",
            "constraint": "broke a constraint",
            "external": "was interrupted from outside",
            "timeout": "ran out of time",
        }.get(fault.kind, f"failed at {step.id}" if fault.service else "failed")
        hint, check = fault.hint or "mend that", f"Look at what {step.id} was given."
        if any(said["step"] == "compensate" for said in run.history.handler_steps()):
            hint += (
                ". Its earlier steps have been undone: resume to do them anew, or else cancel it"
            )
        if fault.service:
            check = f"Look in the log of {fault.service} at {format_time(round(failure.time))}."
        failure.suspect(
            f"itself {fault.service or (run.network.name, step.id)} {fault.kind} {fault.status}", "failure", 0.05,
            f"{who} {did}: {fault.message}", self.evidence.advice(hint[0].upper() + hint[1:], *failure.resume),
            check,
        )  # fmt: skip

    async def _hear_author(self, failure: Failure) -> None:
        """Words with no test go with whatever is found. With one that is true, they are a cause of their own."""
        fault, variables, known = failure.fault, failure.run.variables, particulars(failure.fault)
        words: tuple[str, str] | None = None
        for step in failure.around:
            for said in (
                said for said in step.explanations if takes(said.on, fault.kind, fault.status)
            ):
                if not said.test:
                    words = words or (said.cause, said.remedy)
                    continue
                with suppress(FailedError):
                    if await variables.holds(
                        said.test, lambda name: known.get(name, variables.get(name))
                    ):
                        failure.suspect(
                            f"said {failure.run.network.family} {said.order}", "explained", 0.7, said.cause, said.remedy,
                            f"See whether this is so: {said.cause}", evidence={"test": said.test.text},
                        )  # fmt: skip
        failure.author = words or ("", "")

    async def _suspect_parent(self, failure: Failure, nulls: Sequence[str]) -> None:
        origin = failure.run.origin
        assert origin
        parent = await self.evidence.find(origin.run)
        start = parent.network.steps.get(origin.activity) if parent else None
        for pipeline in parent.network.pipelines if parent and start else ():
            if (
                parent
                and start
                and start in pipeline.walk()
                and await self.upstream.suspect_fields(failure.symptom, pipeline, start)
            ):
                return
        failure.suspect(
            f"event {origin.run} {origin.activity}", "null-value", 0.35,
            f"{origin.activity} started it with a null {nulls[0]}, as its event had no value for that.",
            f"Mend the <parameter> of {origin.activity}, or filter such events out.",
            f"See whether {failure.step.id} can take a null {nulls[0]}.",
            evidence={"row": origin.event}, run=origin.run, activity=origin.activity, service=None,
        )  # fmt: skip

    async def about_alert(self, alert: Mapping[str, Any], activity: str) -> None:
        """One that a document has raised."""
        run = await self.evidence.find(alert["run"])
        symptom = self.case.saw(f"alert {alert['id']}", f"the alert {alert['name']}")
        step = run.network.steps.get(activity) if run else None
        pipeline = (
            next((p for p in run.network.pipelines if step in p.walk()), None)
            if run and step
            else None
        )
        key, evidence = (
            msgspec.json.encode(alert["key"]).decode(),
            {"time": alert["time"], "row": alert["row"]},
        )
        own = Suspect(
            "condition", 0.05, f"The events themselves meet its condition: {alert['message']}",
            f"Look at the source of {key}, or at the rule.", f"Look at the latest events of {key}.",
            run=alert["run"], activity=activity, evidence=evidence,
        )  # fmt: skip
        if run and pipeline and getattr(step, "absent", None):
            for earlier in await self.upstream.of_pipeline(run, pipeline):
                self.case.follows(symptom, earlier)
            await self.upstream.suspect_fields(symptom, pipeline, pipeline)
            own.type, own.suggestion = (
                "silence",
                f"Look at whatever publishes {key} to {pipeline.source}.",
            )
            own.explanation = f"No event of {key} has come to {pipeline.source}. {await self.upstream.lately(pipeline.source)}"
        self.case.suspect(symptom, symptom, own)


DISK = Suspect(
    "disk-low",
    0.5,
    "The disk is down to its reserve.",
    "Free some space, or give streams a retain.",
    "",
)


def _faults(run: Run, records: Sequence[AttemptRecord]) -> Iterator[Fault]:
    if fault := run.fault:
        later = fault.later
        is_another = later and (later.activity, later.service) != (fault.activity, fault.service)
        yield from [fault, *fault.also, *([later] if later and is_another else [])]
    if run.state in (State.RUNNING, State.WAITING):
        yield from _holdups(run, records)


def _holdups(run: Run, records: Sequence[AttemptRecord]) -> Iterator[Fault]:
    """The calls that wait for a service, or whose handler is still at work."""
    waits = {
        w.name: w.reason for w in run.tracker.waits if w.kind == "service" and w.reason != QUEUED
    }
    for tree in run.tree.walk():
        for key in [key for key in tree.values if key.startswith(StepKey.HANDLING)]:
            if handling := tree.get(key, Handling):
                yield handling.cause
    last, steps = {record.activity: record for record in records}, run.network.steps
    active: list[Step] = [
        steps[name]
        for name in {*+run.tracker.active, *(run.parked.active if run.parked else ())}
        if name in steps
    ]
    active += [
        stage
        for step in active
        if isinstance(step, Pipeline)
        for stage in within(step, InvokeStage)
    ]
    for step in sorted(active, key=lambda step: step.order):
        service, record = getattr(step, "service", ""), last.get(step.id)
        if service in waits and "no live endpoint" in waits[service]:
            yield Fault(
                "unavailable",
                f"{service!r} has no live endpoint",
                service=service,
                activity=step.id,
            )
        elif record and record.fault and (service in waits or step.id in waits):
            yield msgspec.json.decode(record.fault, type=Fault)
