"""Follows a stream upstream, from its reader to its writers and sources.

A pipeline that has no symptom of its own is starved if a stream that it reads has one. A stream has
a symptom if a pipeline that writes it has one, or if its source is failing. These two rules call
each other until they reach a run's own symptoms, which `RunAnalysis` explains.
"""

from collections import Counter

from headrace_dscl.declare import within
from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.elements.common import Step
from headrace_engine.workflow.lifecycle import State
from headrace_engine.workflow.run import Run
from headrace_services.diagnosis.evidence import DeadLetter, EvidenceSource
from headrace_services.diagnosis.graph import CausalGraph, Suspect
from headrace_services.diagnosis.runs import RunAnalysis, fault_of

_DEAD_LETTER_ORIGINS_MAX = 3


class StreamAnalysis:
    """Examines streams and pipelines for one analysis. Its methods return names of symptoms."""

    def __init__(self, evidence: EvidenceSource, graph: CausalGraph, runs: RunAnalysis) -> None:
        self._evidence = evidence
        self._graph = graph
        self._runs = runs
        self._symptoms: dict[str, list[str]] = {}

    async def of_stream(self, stream: str) -> list[str]:
        """Return the stream's symptom if anything that feeds the stream has one, or else none."""
        if stream in self._symptoms:
            return self._symptoms[stream]
        self._symptoms[stream] = []  # This ends the recursion if streams form a cycle.
        reasons = []
        for run, pipeline in await self._runs.rows.writers(stream):
            reasons += await self.of_pipeline(run, pipeline)
        for status in self._evidence.connectors():
            if status["stream"] == stream and status["way"] == "source" and status["reason"]:
                reasons.append(self._failing_source(stream, status["connector"], status["reason"]))
        if reasons:
            symptom = self._graph.add_symptom(f"stream {stream}", f"the stream {stream}")
            for reason in reasons:
                self._graph.add_reason(symptom, reason)
            self._symptoms[stream] = [symptom]
        return self._symptoms[stream]

    def _failing_source(self, stream: str, connector: str, error: str) -> str:
        symptom = self._graph.add_symptom(f"source {stream}", f"the source {connector}")
        suspect = Suspect(
            type="source-failing",
            chance=0.5,
            explanation=f"The source {connector} of {stream} is failing: {error}",
            suggestion=f"Look at [connectors.{connector}] in headrace.toml, and at what it names.",
            evidence={"error": error},
        )
        self._graph.add_suspect(symptom, symptom, suspect)
        return symptom

    async def of_pipeline(self, run: Run, pipeline: Pipeline) -> list[str]:
        """Return the symptoms that keep rows from coming out of a pipeline."""
        symptoms = await self._runs.symptoms(run)
        if run.tracker.active[pipeline.id]:
            # It is running, so failures elsewhere in the run do not hold it up.
            own_steps = {step.id for step in within(pipeline, Step)}
            symptoms = [symptom for symptom in symptoms if symptom.step_id in own_steps]
        if symptoms:
            return [symptom.name for symptom in symptoms]
        if run.state in (State.STOPPED, State.INITIALISED):
            return [self._not_running(run, pipeline)]
        return await self.of_inputs(run, pipeline)

    def _not_running(self, run: Run, pipeline: Pipeline) -> str:
        symptom = self._graph.add_symptom(f"{run.id} rests", f"{run.network.name}: {pipeline.id}")
        command = "resume" if run.state is State.STOPPED else "start"
        suspect = Suspect(
            type="stopped",
            chance=0.5,
            explanation=f"The run of {run.network.name} is {run.state}.",
            suggestion=self._evidence.advice("If it is meant to run", [command, run.id]),
            run=run.id,
            activity=pipeline.id,
        )
        self._graph.add_suspect(symptom, symptom, suspect)
        return symptom

    async def of_inputs(self, run: Run, pipeline: Pipeline) -> list[str]:
        """Return a symptom if a pipeline gets no rows, or if a field that it reads was renamed."""
        symptom = f"{run.id} {pipeline.id} starves"
        reasons = []
        for stream in pipeline.streams_read():
            reasons += await self.of_stream(stream)
        for reason in reasons:
            self._graph.add_reason(symptom, reason)
        has_renamed_field = await self._runs.rows.suspect_fields(
            symptom, pipeline, pipeline, only_renamed=True
        )
        if not (reasons or has_renamed_field):
            return []
        return [self._graph.add_symptom(symptom, f"{run.network.name}: {pipeline.id}")]

    async def about_fields(self, stream: str) -> None:
        """Examine the inputs of the pipelines that read a stream, to find renamed fields."""
        for run in list(self._evidence.scheduler.live.values()):
            for pipeline in run.network.pipelines:
                if pipeline.source == stream:
                    await self.of_inputs(run, pipeline)

    async def about_dead_letters(self) -> None:
        """Explain the stages and streams that have made most of the latest dead letters."""
        counts: Counter[tuple[str | None, str | None, str]] = Counter()
        newest: dict[tuple[str | None, str | None, str], DeadLetter] = {}
        for letter in await self._runs.rows.dead_letters():
            origin = letter.run, letter.activity, letter.stream
            counts[origin] += 1
            newest.setdefault(origin, letter)
        for origin, _ in counts.most_common(_DEAD_LETTER_ORIGINS_MAX):
            await self._explain_dead_letter(newest[origin])

    async def _explain_dead_letter(self, letter: DeadLetter) -> None:
        run = await self._evidence.find(letter.run) if letter.run else None
        stage = run.network.steps.get(letter.activity or "") if run else None
        if run and stage:
            attempts = await self._evidence.engine.store.attempts(run.id)
            await self._runs.explain(run, fault_of(letter, stage), attempts)
            return
        name = f"letters {letter.run} {letter.activity} {letter.stream}"
        symptom = self._graph.add_symptom(name, f"records of {letter.stream}")
        suspect = Suspect(
            type="bad-records",
            chance=0.5,
            explanation=f"Records of {letter.stream} are set aside: {letter.reason}",
            suggestion=self._evidence.advice(
                "Mend their sender or the stream's declaration",
                ["dead-letters", "--stream", letter.stream],
            ),
            kind="rejected",
            evidence={"row": letter.record},
        )
        self._graph.add_suspect(symptom, symptom, suspect)
