"""What has been seen to fail, and what may be to blame, as a model of jobs."""

import graphlib
from collections import defaultdict
from typing import Any

from msgspec import Struct, to_builtins

from headrace_services.diagnosis.library import Model

LIMIT_S = 10.0
_LISTED_MAX = 50


class Suspect(Struct):
    type: str
    chance: float
    explanation: str
    suggestion: str
    check: str
    """What would show whether it is to blame."""
    kind: str | None = None
    run: str | None = None
    activity: str | None = None
    service: str | None = None
    evidence: dict[str, Any] = {}


class Case:
    def __init__(self) -> None:
        self.symptoms: dict[str, str] = {}
        """By name: the words for it."""
        self._suspects: dict[str, Suspect] = {}
        self._reasons: dict[str, dict[str, None]] = defaultdict(dict)
        self._alibis: set[str] = set()

    def saw(self, name: str, words: str) -> str:
        self.symptoms[name] = words
        return name

    def follows(self, symptom: str, earlier: str) -> None:
        """Where streams go round in a circle, the edge that would close it is left out."""
        upstream = [earlier]
        for name in upstream:
            upstream += self._reasons.get(name, {}).keys() - {*upstream}
        if symptom not in upstream:
            self._reasons[symptom][earlier] = None

    def suspect(
        self, name: str, symptom: str, suspect: Suspect, has_counter_evidence: bool = False
    ) -> None:
        """One name is one suspect, however many symptoms it would explain. An alibi is a success that it would have prevented."""
        self._suspects.setdefault(name := f"suspect {name}", suspect)
        self.follows(symptom, name)
        self._alibis |= {name} if has_counter_evidence else set()

    def solve(self) -> dict[str, Any]:
        """It blocks."""
        model = Model()
        for symptom in self.symptoms:  # Whatever its alibi, something is to blame.
            if self._reasons[symptom].keys() <= self._alibis:
                self._alibis -= self._reasons[symptom].keys()
        for name in graphlib.TopologicalSorter(
            {s: self._reasons[s] for s in self.symptoms}
        ).static_order():
            reasons = [model.jobs[reason] for reason in self._reasons[name]]
            job = model.declare_job(name, [reason.finished for reason in reasons])
            for reason in reasons:
                job.trigger_failure("follows", [reason.failed], is_cause=False)
            if name in self._suspects:
                job.allow_failure(chance=self._suspects[name].chance)
            elif reasons:
                job.validate_success()
            if name in self._alibis:
                model.declare_job(f"alibi of {name}", [job.finished]).validate_success([job.failed])
        report = model.diagnose(minimal=True, limit_s=LIMIT_S)
        doubt = self._suspects.get(report.look_at or "")
        return {
            "diagnoses": [
                {"causes": [self._cause(c.job) for c in d.causes]}
                for d in report.diagnoses
                if d.causes
            ],
            "more": report.more,
            "look_at": doubt and doubt.check,
        }

    def _cause(self, name: str) -> dict[str, Any]:
        down, size = {name: None}, 0
        while size < (size := len(down)):
            down |= {s: None for s in self.symptoms if not down.keys().isdisjoint(self._reasons[s])}
        words = list(dict.fromkeys(self.symptoms[symptom] for symptom in down if symptom != name))
        shown: dict[str, Any] = to_builtins(self._suspects[name])
        del shown["chance"], shown["check"]
        shown["evidence"] = {
            key: value for key, value in shown["evidence"].items() if value is not None
        }
        more = [f"and {len(words) - _LISTED_MAX:,} more"] * (len(words) > _LISTED_MAX)
        return shown | {"brought_down": words[:_LISTED_MAX] + more}
