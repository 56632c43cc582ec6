"""Suspects in a stream's events: fields that have gone, and columns that never existed.

This is the part of the analysis that reads streams, and so the part that imports Arrow.
"""

from contextlib import suppress
from typing import Any

import pyarrow.compute as pc

from headrace_dscl.declare import Element
from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.elements.stages import InvokeStage
from headrace_dscl.errors import DocumentError, suggest
from headrace_dscl.values import format_time
from headrace_engine.rows import event_json, null_padding
from headrace_engine.rows.tables import ARRIVED, Table
from headrace_engine.stages import BUILT_IN, DEAD_LETTERS
from headrace_engine.storage import RunFilter
from headrace_engine.workflow.lifecycle import ENDED, State
from headrace_engine.workflow.run import Run
from headrace_services.diagnosis import fields
from headrace_services.diagnosis.evidence import DeadLetter, EvidenceSource
from headrace_services.diagnosis.failure import Failure
from headrace_services.diagnosis.fields import MissingField
from headrace_services.diagnosis.graph import CausalGraph, Suspect
from headrace_services.diagnosis.values import diff, last_change, previous_version_command

_RUNS_PER_STATE_MAX = 200
_DEAD_LETTERS_MAX = 1000


class RowAnalysis:
    """Reads streams and dead letters for one analysis, each at most once, and adds suspects."""

    def __init__(self, evidence: EvidenceSource, graph: CausalGraph) -> None:
        self._evidence = evidence
        self._graph = graph
        self._engine = evidence.engine
        self._missing: dict[str, list[MissingField]] = {}
        self._writing_runs: list[Run] | None = None
        self._dead_letters: list[DeadLetter] | None = None

    async def writers(self, stream: str) -> list[tuple[Run, Pipeline]]:
        """Return the pipelines that write to a stream, in runs that have not ended."""
        if stream in BUILT_IN:
            return []
        if self._writing_runs is None:
            self._writing_runs = await self._load_writing_runs()
        return [
            (run, pipeline)
            for run in self._writing_runs
            for pipeline in run.network.pipelines
            if stream in run.network.output_streams.get(pipeline.id, ()) and run.state not in ENDED
        ]

    async def _load_writing_runs(self) -> list[Run]:
        """Return the runs that write to any stream: all in memory, and the newest of the rest."""
        live = self._evidence.scheduler.live
        runs = [run for run in live.values() if run.network.output_streams]
        without_output = set()
        for state in State.FAILED, State.STOPPED, State.WAITING, State.INITIALISED:
            records = await self._engine.store.runs(RunFilter(states=(state,)), _RUNS_PER_STATE_MAX)
            for record in records:
                if record.id in live or (record.document, record.name) in without_output:
                    continue
                with suppress(DocumentError):
                    run = await self._evidence.load(record)
                    if run.network.output_streams:
                        runs.append(run)
                    else:
                        without_output.add((record.document, record.name))
        return runs

    async def dead_letters(self) -> list[DeadLetter]:
        """Return the latest dead letters, newest first."""
        if self._dead_letters is None:
            stream = self._engine.log[DEAD_LETTERS]
            start = max(stream.head.start_offset, stream.head.end_offset - _DEAD_LETTERS_MAX)
            parts = await stream.read_all(start, stream.head.end_offset)
            self._dead_letters = await self._engine.work(_newest_first, parts) if parts else []
        return self._dead_letters

    async def last_dead_letter(self, run: Run, stage_id: str) -> DeadLetter | None:
        for letter in await self.dead_letters():
            if letter.run == run.id and letter.activity == stage_id:
                return letter
        return None

    async def describe_last_arrival(self, stream: str) -> str:
        """Return a sentence that says when a stream last got an event."""
        last = await fields.last_event(self._engine.log[stream])
        if not last:
            return "The stream has had none at all."
        return f"The stream's last came at {format_time(pc.max(last[ARRIVED]).as_py() // 10**6)}."

    async def suspect_rows(self, failure: Failure, pipeline: Pipeline) -> None:
        """Add the suspects for a stage that has failed, and give the failure a row to show."""
        run = failure.run
        stage = failure.step
        if letter := await self.last_dead_letter(run, stage.id):
            failure.row = letter.record
        elif last := await fields.last_event(self._engine.log[pipeline.source]):
            (failure.row,) = event_json.records(last)
        # A service is given whole rows, so it may need any field.
        reader = None if isinstance(stage, InvokeStage) else pipeline
        await self.suspect_fields(failure.symptom, pipeline, reader, kind=failure.fault.kind)

        counts = run.history.counters(stage.id).rows
        if not (counts and counts.absent):
            return
        for name in counts.absent:
            hint = suggest(name, failure.row or (), "compare it with the events")
            suspect = Suspect(
                type="no-such-column",
                chance=0.3,
                explanation=f"{stage.id} names the column {name}, which no row has had.",
                suggestion=f"Mend the name: {hint}",
                check=f"Look for {name} in the events of {pipeline.source}.",
            )
            failure.suspect_here(f"column {run.id} {name}", suspect)

    async def suspect_fields(
        self,
        symptom: str,
        pipeline: Pipeline,
        reader: Element | None,
        only_renamed: bool = False,
        kind: str | None = None,
    ) -> bool:
        """Suspect each field that has gone from a pipeline's source, and return whether any has.

        If `reader` is given, only the fields that it names count. `kind` is that of the fault.
        """
        stream = pipeline.source
        used = fields.names_in(reader) if reader else None
        has_found = False
        for missing in await self._missing_fields(stream):
            if used is not None and not _depends_on(used, missing):
                continue
            is_surely_renamed = missing.successor and missing.count_before >= fields.SURE_AFTER
            if only_renamed and not is_surely_renamed:
                continue
            suspect = await self._describe(stream, missing, kind)
            if used is None and not missing.successor and kind != "rejected":
                suspect.chance = 0.02  # Nothing says that the service needs it.
            self._graph.add_suspect(f"field {stream} {missing.name}", symptom, suspect)
            has_found = True
        return has_found

    async def _missing_fields(self, stream: str) -> list[MissingField]:
        if stream not in self._missing:
            parts = [] if stream in BUILT_IN else await fields.sample(self._engine.log[stream])
            self._missing[stream] = await self._engine.work(fields.find_missing, parts)
        return self._missing[stream]

    async def _describe(self, stream: str, missing: MissingField, kind: str | None) -> Suspect:
        """Return the suspect for a missing field, with any recent change to the stream's writer."""
        name = missing.name
        since = format_time(missing.since_us // 10**6)
        instead = ""
        remedy = "a <filter> or a <derive> for it"
        if missing.successor:
            instead = f", and have {missing.successor} instead"
            remedy = f'<derive name="{name}">coalesce({name}, {missing.successor})</derive>'
        evidence: dict[str, Any] = {
            "stream": stream,
            "time": since,
            "row_before": missing.last_row_with,
            "row": missing.first_row_without,
        }
        suspect = Suspect(
            type="field-renamed" if missing.successor else "field-gone",
            chance=0.5 if missing.successor else 0.25,
            explanation=f"Since {since}, the events of {stream} lack the field {name}{instead}.",
            suggestion=f"Have its publisher send {name} again, or begin the pipeline with {remedy}.",
            check=f"Compare the first and the last events of {stream}.",
            kind=kind,
            evidence=evidence,
        )
        writers = await self.writers(stream)
        if not writers:
            return suspect
        run, pipeline = writers[0]
        suspect.run = run.id
        suspect.activity = pipeline.id
        if changed := await last_change(run, self._evidence.scheduler.repository):
            when = format_time(round(changed.time))
            suspect.explanation += f" Its writer, {run.network.name}, changed at {when}."
            if self._evidence.has_server:
                suspect.suggestion += f" To get the version before: {previous_version_command(run)}"
            suspect.evidence["diff"] = diff(changed, run)
        return suspect


def _depends_on(names: set[str], missing: MissingField) -> bool:
    """Return whether an element with these names reads the field, and not yet its successor."""
    if missing.successor and missing.successor.lower() in names:
        return False
    return missing.name.lower() in names


def _newest_first(parts: list[Table]) -> list[DeadLetter]:
    records = event_json.records(null_padding.concat_events(parts))
    return [
        DeadLetter(row["stream"], row["run"], row["activity"], row["reason"], row["record"])
        for row in reversed(records)
    ]
