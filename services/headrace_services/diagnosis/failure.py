"""One activity's failure while it is being explained."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import msgspec
from msgspec.structs import replace

from headrace_broker.faults import Fault
from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.elements.common import Explain, Step
from headrace_dscl.values import format_time
from headrace_engine.storage import AttemptRecord
from headrace_engine.workflow.lifecycle import State
from headrace_engine.workflow.run import Run
from headrace_services.diagnosis.evidence import Command, EvidenceSource
from headrace_services.diagnosis.graph import CausalGraph, Suspect


def inputs_of(attempt: AttemptRecord) -> dict[str, Any]:
    """Return the parameters that an attempt was given, by name."""
    inputs: dict[str, Any] = msgspec.json.decode(attempt.inputs or b"{}")
    return inputs


class Failure:
    """A fault with what is known of its run. Making one adds its symptom to the graph.

    The `suspect_…` functions of the other modules read this, and add suspects through it.
    """

    def __init__(
        self,
        evidence: EvidenceSource,
        graph: CausalGraph,
        run: Run,
        fault: Fault,
        attempts: Sequence[AttemptRecord],
    ) -> None:
        self.evidence = evidence
        self.graph = graph
        self.run = run
        self.fault = fault
        self.step = run.network.steps.get(fault.activity or "") or run.network.document.composition

        self.attempts = attempts
        """The recorded attempts of all the run's activities, oldest first."""
        self.own_attempts = [attempt for attempt in attempts if attempt.activity == self.step.id]
        self.last_failed = next((a for a in reversed(self.own_attempts) if a.fault), None)
        if self.last_failed:
            self.time = self.last_failed.started
            self.inputs = inputs_of(self.last_failed)
        else:
            self.time = run.failed_at or evidence.engine.now()
            self.inputs = {}
        self.row: Any = None
        """For a stage: a row that it has failed on, or else its stream's last event."""
        self.authors_words: Explain | None = None
        """The innermost `<explain>` that applies and has no test."""

        place = self.step.id
        if fault.turn:
            place += f", turn {'.'.join(map(str, fault.turn))}"
        self.symptom = graph.add_symptom(f"{run.id} {place}", f"{run.network.name}: {place}")

    @cached_property
    def enclosing(self) -> list[Step]:
        """The pipelines and the steps with an `<explain>` that are, hold or call the failed step.

        The innermost comes first.
        """
        network = self.run.network
        found = []
        for step in network.steps.values():
            if step.explanations or isinstance(step, Pipeline):
                parts = list(network.reach(step, False))
                if self.step in parts:
                    found.append((len(parts), step))
        found.sort(key=lambda pair: pair[0])
        return [step for _, step in found]

    @property
    def pipeline(self) -> Pipeline | None:
        """The pipeline that the failed step is part of, if any."""
        return next((step for step in self.enclosing if isinstance(step, Pipeline)), None)

    @property
    def resume_commands(self) -> list[Command]:
        """The command that resumes the run, if the run needs one."""
        if self.run.state in (State.FAILED, State.STOPPED):
            return [["resume", self.run.id]]
        return []

    def advice(self, words: str, *commands: Command) -> str:
        """Return advice that ends by resuming the run."""
        return self.evidence.advice(words, *commands, *self.resume_commands)

    def suspect_here(self, name: str, suspect: Suspect, has_counter_evidence: bool = False) -> None:
        """Add a suspect that lies at the failed step. The author's words go before its own."""
        suspect = replace(
            suspect, run=self.run.id, activity=self.step.id, service=self.fault.service
        )
        if words := self.authors_words:
            suspect.explanation = f"{words.cause} {suspect.explanation}"
            suspect.suggestion = f"{words.remedy} {suspect.suggestion}"
        self.suspect_elsewhere(name, suspect, has_counter_evidence)

    def suspect_elsewhere(
        self, name: str, suspect: Suspect, has_counter_evidence: bool = False
    ) -> None:
        """Add a suspect that names its own run, activity and service, with this failure's facts."""
        facts = {
            "error": self.fault.message,
            "status": self.fault.status,
            "endpoint": self.fault.endpoint,
            "time": format_time(self.time),
            "inputs": self.inputs or None,
            "row": self.row,
        }
        suspect = replace(
            suspect,
            explanation=suspect.explanation.strip(),
            suggestion=suspect.suggestion.strip(),
            kind=self.fault.kind,
            evidence=facts | suspect.evidence,
        )
        self.graph.add_suspect(name, self.symptom, suspect, has_counter_evidence)
