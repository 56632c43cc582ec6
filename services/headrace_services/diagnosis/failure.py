"""One activity's trouble, with what is known of its run."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import msgspec

from headrace_broker.faults import Fault
from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.elements.common import Step
from headrace_dscl.values import format_time
from headrace_engine.storage import AttemptRecord
from headrace_engine.workflow.lifecycle import State
from headrace_engine.workflow.run import Run
from headrace_services.diagnosis.case import Case, Suspect
from headrace_services.diagnosis.evidence import EvidenceSource


class Failure:
    def __init__(
        self,
        evidence: EvidenceSource,
        case: Case,
        run: Run,
        fault: Fault,
        records: Sequence[AttemptRecord],
    ) -> None:
        self.evidence, self.case, self.run, self.fault, self.records = (
            evidence,
            case,
            run,
            fault,
            records,
        )
        self.step = run.network.steps.get(fault.activity or "") or run.network.document.composition
        turn = f", turn {'.'.join(map(str, fault.turn))}" if fault.turn else ""
        words = f"{run.network.name}: {self.step.id}{turn}"
        self.symptom = case.saw(f"{run.id} {self.step.id}{turn}", words)
        self.own = [record for record in records if record.activity == self.step.id]
        self.record = next((record for record in reversed(self.own) if record.fault), None)
        self.time = self.record.started if self.record else run.failed_at or evidence.engine.now()
        self.inputs: dict[str, Any] = msgspec.json.decode(
            (self.record and self.record.inputs) or b"{}"
        )
        self.row: Any = None
        self.author: tuple[str, str] = "", ""
        """What an `<explain>` says of its cause, and of what to try."""

    @cached_property
    def around(self) -> list[Step]:
        """Itself and the steps that hold or call it, innermost first."""
        network = self.run.network
        holding = (s for s in network.steps.values() if s.explanations or isinstance(s, Pipeline))
        found = [(list(network.reach(step, False)), step) for step in holding]
        return [
            step
            for parts, step in sorted(found, key=lambda pair: len(pair[0]))
            if self.step in parts
        ]

    @property
    def pipeline(self) -> Pipeline | None:
        return next((step for step in self.around if isinstance(step, Pipeline)), None)

    @property
    def resume(self) -> list[list[str]]:
        return [["resume", self.run.id]] * (self.run.state in (State.FAILED, State.STOPPED))

    def suspect(
        self,
        name: str,
        type: str,
        chance: float,
        explanation: str,
        suggestion: str,
        check: str,
        *,
        has_counter_evidence: bool = False,
        evidence: dict[str, Any] | None = None,
        **where: Any,
    ) -> None:
        """One that is here, and not further up, gets the author's words too."""
        fault, (cause, remedy) = self.fault, ("", "") if where else self.author
        seen = {
            "error": fault.message,
            "status": fault.status,
            "endpoint": fault.endpoint,
            "time": format_time(self.time),
            "inputs": self.inputs or None,
            "row": self.row,
        }
        here = {"run": self.run.id, "activity": self.step.id, "service": fault.service}
        suspect = Suspect(
            type, chance, f"{cause} {explanation}".strip(), f"{remedy} {suggestion}".strip(), check,
            fault.kind, evidence=seen | (evidence or {}), **here | where,
        )  # fmt: skip
        self.case.suspect(name, self.symptom, suspect, has_counter_evidence)
