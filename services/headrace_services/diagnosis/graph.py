"""The causal graph of one analysis, and its translation into a model of jobs.

A *symptom* is something that has been seen to fail, such as an activity or a stream. A *suspect* is
something that may have failed unseen, and has a prior probability. An edge leads from a symptom to
each suspect or earlier symptom that would explain it. A suspect has *counter-evidence* if something
has succeeded that the suspect would have prevented.

`solve` makes a job of each node. A job fails if any of its reasons has failed, a suspect's job may
fail by itself, and a symptom's job must have failed. The library then finds the minimal sets of
suspects that fit, smallest and likeliest first.
"""

import graphlib
from collections import defaultdict
from decimal import Decimal
from typing import Any, Literal

from msgspec import Struct, to_builtins

from headrace_services.diagnosis.answer import Cause, Diagnoses, Diagnosis
from headrace_services.diagnosis.library import Model

LIMIT_S = 10.0
_LISTED_MAX = 50

CauseType = Literal[
    "bad-endpoint",
    "bad-records",
    "condition",
    "credentials",
    "disk-low",
    "document-changed",
    "explained",
    "failure",
    "field-gone",
    "field-renamed",
    "no-rule",
    "no-such-column",
    "null-value",
    "service-down",
    "silence",
    "source-failing",
    "stopped",
]


class Suspect(Struct, kw_only=True):
    """A possible root cause, with the words that present it to the user."""

    type: CauseType
    chance: float
    """The prior probability, which only serves to rank diagnoses."""
    explanation: str
    suggestion: str
    check: str = ""
    """What the user can do to find out whether this is the cause."""
    kind: str | None = None
    """The kind of the exception that it has caused, if any."""
    run: str | None = None
    activity: str | None = None
    service: str | None = None
    evidence: dict[str, Any] = {}
    """Facts to show, which differ from type to type. Those that are None are left out."""


class CausalGraph:
    """Symptoms and suspects, each under a name that is unique but never shown."""

    def __init__(self) -> None:
        self._symptoms: dict[str, str] = {}
        """The description of each symptom."""
        self._suspects: dict[str, Suspect] = {}
        self._reasons: dict[str, dict[str, None]] = defaultdict(dict)
        """For each symptom: the nodes that would explain it, as an ordered set."""
        self._refuted: set[str] = set()
        """The suspects that have counter-evidence."""

    def add_symptom(self, name: str, description: str) -> str:
        """Add a symptom, and return its name."""
        self._symptoms[name] = description
        return name

    def add_reason(self, symptom: str, reason: str) -> None:
        """Record that the node `reason` would explain a symptom.

        Where streams form a cycle, the edge that would close the cycle is left out.
        """
        upstream = [reason]
        for name in upstream:  # The list grows as it is read.
            upstream += self._reasons.get(name, {}).keys() - set(upstream)
        if symptom not in upstream:
            self._reasons[symptom][reason] = None

    def add_suspect(
        self, name: str, symptom: str, suspect: Suspect, has_counter_evidence: bool = False
    ) -> None:
        """Add a suspect that would explain a symptom.

        Calls with the same name mean the same suspect, and the first call's description is kept.
        """
        node = f"suspect {name}"
        self._suspects.setdefault(node, suspect)
        self.add_reason(symptom, node)
        if has_counter_evidence:
            self._refuted.add(node)

    def solve(self) -> Diagnoses:
        """Rank the sets of suspects that explain all symptoms. This blocks for up to `LIMIT_S`."""
        report = self._model().diagnose(minimal=True, limit_s=LIMIT_S)
        diagnoses = [
            Diagnosis(causes=[self._cause(failure.job) for failure in diagnosis.causes])
            for diagnosis in report.diagnoses
            if diagnosis.causes
        ]
        decisive = self._suspects.get(report.look_at or "")
        look_at = decisive.check if decisive else None
        return Diagnoses(diagnoses=diagnoses, more=report.more, look_at=look_at)

    def _model(self) -> Model:
        refuted = set(self._refuted)
        for symptom in self._symptoms:
            # Something is to blame, so counter-evidence cannot clear all of a symptom's suspects.
            if self._reasons[symptom].keys() <= refuted:
                refuted -= self._reasons[symptom].keys()

        model = Model()
        edges = {symptom: self._reasons[symptom] for symptom in self._symptoms}
        for name in graphlib.TopologicalSorter(edges).static_order():
            reasons = [model.jobs[reason] for reason in self._reasons[name]]
            job = model.declare_job(name, [reason.finished for reason in reasons])
            for reason in reasons:
                job.trigger_failure("follows", [reason.failed], is_cause=False)
            if name in self._suspects:
                job.allow_failure(chance=self._suspects[name].chance)
            elif reasons:
                job.validate_success()
            if name in refuted:
                success = model.declare_job(f"counter-evidence of {name}", [job.finished])
                success.validate_success([job.failed])
        return model

    def _cause(self, name: str) -> Cause:
        suspect = self._suspects[name]
        evidence = to_builtins(suspect.evidence, builtin_types=(Decimal,))
        brought_down = self._downstream(name)
        unlisted = len(brought_down) - _LISTED_MAX
        if unlisted > 0:
            brought_down[_LISTED_MAX:] = [f"and {unlisted:,} more"]
        return Cause(
            type=suspect.type,
            explanation=suspect.explanation,
            suggestion=suspect.suggestion,
            kind=suspect.kind,
            run=suspect.run,
            activity=suspect.activity,
            service=suspect.service,
            evidence={key: value for key, value in evidence.items() if value is not None},
            brought_down=brought_down,
        )

    def _downstream(self, suspect: str) -> list[str]:
        """Return the descriptions of the symptoms that a suspect would explain, nearest first."""
        reached = {suspect}
        descriptions: list[str] = []
        while following := [
            symptom
            for symptom in self._symptoms
            if symptom not in reached and not reached.isdisjoint(self._reasons[symptom])
        ]:
            reached.update(following)
            descriptions += [self._symptoms[symptom] for symptom in following]
        return list(dict.fromkeys(descriptions))
