"""Root-cause analysis: from a run, a stream or an alert to all that may be to blame.

An analysis has two phases. The `about_…` methods walk upstream from what the user has asked about,
and fill a causal graph with symptoms and suspects. They only read, and run on the event loop.
`answer` then solves the graph on a thread.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.errors import DocumentError
from headrace_engine.storage import RunFilter
from headrace_engine.workflow.lifecycle import State
from headrace_engine.workflow.run import Run
from headrace_services.diagnosis.answer import Diagnoses
from headrace_services.diagnosis.evidence import EvidenceSource
from headrace_services.diagnosis.graph import CausalGraph, Suspect
from headrace_services.diagnosis.runs import RunAnalysis
from headrace_services.diagnosis.streams import StreamAnalysis

_CHILDREN_MAX = 100


class RootCauseAnalysis:
    """Answers one question of the form "why is this failing?". It caches, so do not reuse it."""

    def __init__(self, evidence: EvidenceSource) -> None:
        self._evidence = evidence
        self.graph = CausalGraph()
        self._runs = RunAnalysis(evidence, self.graph)
        self.streams = StreamAnalysis(evidence, self.graph, self._runs)

    async def answer(self) -> Diagnoses:
        """Return the diagnoses that explain all the symptoms found so far."""
        return await asyncio.to_thread(self.graph.solve)

    async def about_run_alone(self, run: Run) -> None:
        """Examine a run's own failures and waits, but neither its streams nor its children."""
        await self._runs.symptoms(run)

    async def about_run(self, run: Run) -> None:
        """Examine a run, the streams that it reads, and its children that have failed or stopped."""
        await self._runs.symptoms(run)
        if run.state is State.RUNNING:
            for pipeline in run.network.pipelines:
                if run.tracker.active[pipeline.id]:
                    await self.streams.of_inputs(run, pipeline)
        children = RunFilter(parent=run.id, states=(State.FAILED, State.STOPPED))
        for record in await self._evidence.engine.store.runs(children, _CHILDREN_MAX):
            with suppress(DocumentError):
                await self._runs.symptoms(await self._evidence.load(record))

    async def about_alert(self, event: Mapping[str, Any], activity: str) -> None:
        """Examine an event of the stream `alerts`, which the stage `activity` has raised."""
        symptom = self.graph.add_symptom(f"alert {event['id']}", f"the alert {event['name']}")
        key = msgspec.json.encode(event["key"]).decode()
        suspect = Suspect(
            type="condition",
            chance=0.05,
            explanation=f"The events themselves meet its condition: {event['message']}",
            suggestion=f"Look at the source of {key}, or at the rule.",
            check=f"Look at the latest events of {key}.",
            run=event["run"],
            activity=activity,
            evidence={"time": event["time"], "row": event["row"]},
        )
        run = await self._evidence.find(event["run"])
        pipeline = _pipeline_of_absence_alert(run, activity) if run else None
        if run and pipeline:
            # A key may only seem silent, because of a failure on the way to the alert.
            for reason in await self.streams.of_pipeline(run, pipeline):
                self.graph.add_reason(symptom, reason)
            await self._runs.rows.suspect_fields(symptom, pipeline, pipeline)
            last_arrival = await self._runs.rows.describe_last_arrival(pipeline.source)
            suspect.type = "silence"
            suspect.explanation = f"No event of {key} has come to {pipeline.source}. {last_arrival}"
            suspect.suggestion = f"Look at whatever publishes {key} to {pipeline.source}."
        self.graph.add_suspect(symptom, symptom, suspect)


def _pipeline_of_absence_alert(run: Run, activity: str) -> Pipeline | None:
    """Return the pipeline that holds this step, if the step is an alert with `absent`."""
    step = run.network.steps.get(activity)
    if not (step and getattr(step, "absent", None)):
        return None
    return next((pipeline for pipeline in run.network.pipelines if step in pipeline.walk()), None)
