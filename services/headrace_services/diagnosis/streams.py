"""From a stream's reader to its writers, its sources, and what has become of its fields."""

from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import pyarrow.compute as pc

from headrace_broker.faults import Fault
from headrace_dscl.declare import Element, within
from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.elements.common import Step
from headrace_dscl.elements.stages import InvokeStage, Stage
from headrace_dscl.errors import DocumentError, suggest
from headrace_dscl.values import format_time
from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.tables import ARRIVED
from headrace_engine.stages import BUILT_IN, DEAD_LETTERS
from headrace_engine.storage import RunFilter
from headrace_engine.workflow.lifecycle import ENDED, State
from headrace_engine.workflow.run import Run
from headrace_services.diagnosis import fields
from headrace_services.diagnosis.case import Suspect
from headrace_services.diagnosis.failure import Failure
from headrace_services.diagnosis.values import diff, last_change, undoing

if TYPE_CHECKING:
    from headrace_services.diagnosis.root_cause import RootCauseAnalysis

_RUNS_MAX, _LETTERS = 200, 1000


class Upstream:
    def __init__(self, analysis: "RootCauseAnalysis") -> None:
        self._analysis, self._evidence, self._case = analysis, analysis.evidence, analysis.case
        self._engine = analysis.evidence.engine
        self._streams: dict[str, list[str]] = {}
        self._gone: dict[str, list[fields.Gone]] = {}
        self._runs: list[Run] | None = None
        self._letters: list[dict[str, Any]] | None = None

    async def _writers(self, stream: str) -> list[tuple[Run, Pipeline]]:
        """Of the runs in memory, and the newest that are not."""
        if self._runs is None:
            self._runs = [
                run for run in self._evidence.scheduler.live.values() if run.network.feeds
            ]
            writes: dict[tuple[str, str], bool] = {}
            for state in State.FAILED, State.STOPPED, State.WAITING, State.INITIALISED:
                for record in await self._engine.store.runs(RunFilter(states=(state,)), _RUNS_MAX):
                    with suppress(DocumentError):
                        if record.id not in self._evidence.scheduler.live and writes.get(
                            kind := (record.document, record.name), True
                        ):
                            run = await self._evidence.run(record)
                            writes[kind] = bool(run.network.feeds)
                            self._runs.append(run)
        return [
            (run, pipeline)
            for run in self._runs
            for pipeline in run.network.pipelines
            if stream not in BUILT_IN
            and stream in run.network.feeds.get(pipeline.id, ())
            and run.state not in ENDED
        ]

    async def of_stream(self, name: str) -> list[str]:
        """Its symptom, if anything that feeds it is in trouble."""
        if name not in self._streams:
            self._streams[name], symptom, earlier = [], f"stream {name}", []
            for run, pipeline in await self._writers(name):
                earlier += await self.of_pipeline(run, pipeline)
            for tie in self._evidence.ties():
                if (tie["stream"], tie["way"]) == (name, "source") and tie["reason"]:
                    earlier.append(
                        source := self._case.saw(f"source {name}", f"the source {tie['connector']}")
                    )
                    self._case.suspect(source, source, self._failing_source(tie))
            if earlier:
                self._streams[name] = [self._case.saw(symptom, f"the stream {name}")]
            for each in earlier:
                self._case.follows(symptom, each)
        return self._streams[name]

    def _failing_source(self, tie: dict[str, Any]) -> Suspect:
        return Suspect(
            "source-failing", 0.5, f"The source {tie['connector']} of {tie['stream']} is failing: {tie['reason']}",
            f"Look at [connectors.{tie['connector']}] in headrace.toml, and at what it names.", "", evidence={"error": tie["reason"]},
        )  # fmt: skip

    async def of_pipeline(self, run: Run, pipeline: Pipeline) -> list[str]:
        """The symptoms that keep rows from coming out of it."""
        own = {part.id for part in within(pipeline, Step)}
        troubles = await self._analysis.troubles(run)
        found = [s for s, step in troubles if step in own or not run.tracker.active[pipeline.id]]
        if not found and run.state in (State.STOPPED, State.INITIALISED):
            command = "resume" if run.state is State.STOPPED else "start"
            found.append(
                symptom := self._case.saw(f"{run.id} rests", f"{run.network.name}: {pipeline.id}")
            )
            explanation = f"The run of {run.network.name} is {run.state}."
            advice = self._evidence.advice("If it is meant to run", [command, run.id])
            self._case.suspect(
                symptom,
                symptom,
                Suspect("stopped", 0.5, explanation, advice, "", run=run.id, activity=pipeline.id),
            )
        return found or await self.starved(run, pipeline)

    async def starved(self, run: Run, pipeline: Pipeline) -> list[str]:
        """It fails at nothing, and gets no rows, or none that it can use."""
        symptom, words = f"{run.id} {pipeline.id} starves", f"{run.network.name}: {pipeline.id}"
        earlier = [each for name in pipeline.streams_read() for each in await self.of_stream(name)]
        for each in earlier:
            self._case.follows(symptom, each)
        is_misled = await self.suspect_fields(symptom, pipeline, pipeline, only_renamed=True)
        return [self._case.saw(symptom, words)] if earlier or is_misled else []

    async def suspect_fields(
        self,
        symptom: str,
        pipeline: Pipeline,
        user: Element | None,
        only_renamed: bool = False,
        kind: str | None = None,
    ) -> bool:
        """Whether a field has gone that `user` names, or with None any."""
        name, used = pipeline.source, fields.names_in(user) if user else None
        found = [
            gone
            for gone in await self._vanished(name)
            if (used is None or gone.field.lower() in used)
            and ((gone.successor and gone.had >= fields.SURE_AFTER) or not only_renamed)
            and not (used and gone.successor and gone.successor.lower() in used)
        ]
        for gone in found:
            suspect = await self._renaming(name, gone, kind)
            if used is None and not gone.successor and kind != "rejected":
                suspect.chance = 0.02  # Nothing says that the service needs it.
            self._case.suspect(f"field {name} {gone.field}", symptom, suspect)
        return bool(found)

    async def _vanished(self, stream: str) -> list[fields.Gone]:
        if stream not in self._gone:
            parts = [] if stream in BUILT_IN else await fields.sample(self._engine.log[stream])
            self._gone[stream] = await self._engine.work(fields.gone, parts)
        return self._gone[stream]

    async def about_fields(self, stream: str) -> None:
        """The renamings that a running pipeline has not kept up with."""
        for run in list(self._evidence.scheduler.live.values()):
            for pipeline in (p for p in run.network.pipelines if p.source == stream):
                await self.starved(run, pipeline)

    async def _renaming(self, stream: str, gone: fields.Gone, kind: str | None) -> Suspect:
        since, field = format_time(gone.since_us // 10**6), gone.field
        instead = f", and have {gone.successor} instead" if gone.successor else ""
        mend = (
            f'<derive name="{field}">coalesce({field}, {gone.successor})</derive>'
            if gone.successor
            else "a <filter> or a <derive> for it"
        )
        suspect = Suspect(
            "field-renamed" if gone.successor else "field-gone", 0.5 if gone.successor else 0.25,
            f"Since {since}, the events of {stream} lack the field {field}{instead}.",
            f"Have its publisher send {field} again, or begin the pipeline with {mend}.",
            f"Compare the first and the last events of {stream}.", kind,
            evidence={"stream": stream, "time": since, "row_before": gone.before, "row": gone.after},
        )  # fmt: skip
        for run, pipeline in (await self._writers(stream))[:1]:
            suspect.run, suspect.activity = run.id, pipeline.id
            if changed := await last_change(run, self._evidence.scheduler.repository):
                suspect.explanation += f" Its writer, {run.network.name}, changed at {format_time(round(changed.time))}."
                suspect.suggestion += f" To get the version before: {undoing(run)}" * bool(
                    self._evidence.departures
                )
                suspect.evidence["diff"] = diff(changed, run)
        return suspect

    async def letters(self) -> list[dict[str, Any]]:
        """The latest dead letters, newest first."""
        if self._letters is None:
            stream = self._engine.log[DEAD_LETTERS]
            parts = await stream.parts(
                max(stream.head.first, stream.head.size - _LETTERS), stream.head.size
            )
            self._letters = (
                (await self._engine.work(lambda: jsonrows.records(tables.concat(parts))))[::-1]
                if parts
                else []
            )
        return self._letters

    async def _letter(self, run: Run, stage: str) -> dict[str, Any] | None:
        return next(
            (x for x in await self.letters() if (x["run"], x["activity"]) == (run.id, stage)), None
        )

    async def rejections(self, run: Run) -> list[Fault]:
        """The stages whose latest rows have failed, with no handler of the author's to say that they may."""
        found = []
        for stage in within(run.network.document, Stage):
            if (
                (rows := run.history.counters(stage.id).rows)
                and rows.streak
                and (letter := await self._letter(run, stage.id))
            ):
                found.append(_fault(letter, stage))
        return found

    async def about_letters(self) -> None:
        """The commonest among the latest dead letters."""
        letters = await self.letters()
        places = Counter((x["run"], x["activity"], x["stream"]) for x in letters)
        for place, _ in places.most_common(3):
            letter = next(x for x in letters if (x["run"], x["activity"], x["stream"]) == place)
            run = await self._evidence.find(letter["run"]) if letter["run"] else None
            if run and (stage := run.network.steps.get(letter["activity"])):
                await self._analysis.explain(
                    run, _fault(letter, stage), await self._engine.store.attempts(run.id)
                )
                continue
            symptom = self._case.saw(f"letters {place}", f"records of {letter['stream']}")
            self._case.suspect(symptom, symptom, Suspect(
                "bad-records", 0.5, f"Records of {letter['stream']} are set aside: {letter['reason']}",
                self._evidence.advice("Mend their sender or the stream's declaration", ["dead-letters", "--stream", letter["stream"]]),
                "", "rejected", evidence={"row": letter["record"]},
            ))  # fmt: skip

    async def suspect_rows(self, failure: Failure, pipeline: Pipeline) -> None:
        run, stage, source = failure.run, failure.step, self._engine.log[pipeline.source]
        if letter := await self._letter(run, stage.id):
            failure.row = letter["record"]
        elif last := await fields.last_event(source):
            (failure.row,) = jsonrows.records(last)
        user = None if isinstance(stage, InvokeStage) else pipeline
        await self.suspect_fields(failure.symptom, pipeline, user, kind=failure.fault.kind)
        for name in getattr(run.history.counters(stage.id).rows, "absent", None) or ():
            hint = suggest(name, failure.row or (), "compare it with the events")
            failure.suspect(
                f"column {run.id} {name}", "no-such-column", 0.3, f"{stage.id} names the column {name}, which no row has had.",
                f"Mend the name: {hint}", f"Look for {name} in the events of {pipeline.source}.",
            )  # fmt: skip

    async def lately(self, stream: str) -> str:
        if not (last := await fields.last_event(self._engine.log[stream])):
            return "The stream has had none at all."
        return f"The stream's last came at {format_time(pc.max(last[ARRIVED]).as_py() // 10**6)}."


def _fault(letter: dict[str, Any], stage: Step) -> Fault:
    kind, _, message = letter["reason"].partition(": ")
    hint = "mend the stage or the data, and replay the dead letters"
    return Fault(
        kind, message, hint, service=getattr(stage, "service", None) or None, activity=stage.id
    )
