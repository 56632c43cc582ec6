"""Jobs that depend on each other and can fail, after the modelling library of Brik and Xu."""

import graphlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from headrace_services.diagnosis.ale import Check, Description, literals
from headrace_services.diagnosis.circuit import OutOfTimeError
from headrace_services.diagnosis.trajectories import Trajectories, Trajectory

Explainer = Callable[[Mapping[str, Any]], Any]


class Failure(NamedTuple):
    job: str
    kind: str
    explanation: Any = None


class Diagnosis(NamedTuple):
    causes: list[Failure]
    failed: set[str]
    """All the jobs that have failed, if these are the causes."""


class Report(NamedTuple):
    diagnoses: list[Diagnosis]
    more: bool
    """There are more, or the time was up."""
    look_at: str | None
    """The job whose outcome would best tell them apart."""


class Job:
    """`finished`, `succeeded` and `failed` are literals, for the prerequisites of others."""

    def __init__(self, model: "Model", name: str, prerequisites: Iterable[str]) -> None:
        self._model, self._said, self.name = model, model.description, name
        self.finished, self.succeeded, self.failed, self._ends = (
            f"{word}({name})" for word in ("finished", "succeeded", "failed", "ends")
        )
        self.prerequisites = literals(prerequisites)
        self._ready = (*self.prerequisites, f"-{self.finished}")
        self._said.default_fluent(f"-{self._ends}")
        self._said.trigger(f"do({name})", self._ready)
        self._said.causes(f"do({name})", self._ends)
        self._said.holds(self.finished, [self._ends])
        self._said.holds(self.succeeded, [self._ends, f"-{self.failed}"])

    def allow_failure(
        self,
        kind: str = "failure",
        when: Sequence[str] = (),
        check: Check | None = None,
        explain: Explainer | None = None,
        *,
        chance: float = 0.01,
    ) -> None:
        """It may fail so."""
        self._said.allow(
            self._failure(kind, explain, chance, when, check),
            (*self._ready, *literals(when)),
            check,
        )

    def trigger_failure(
        self,
        kind: str = "failure",
        when: Sequence[str] = (),
        check: Check | None = None,
        explain: Explainer | None = None,
        *,
        is_cause: bool = True,
    ) -> None:
        """It does fail so. A failure that only follows from another is no cause."""
        action = self._failure(kind, explain, 1.0 if is_cause else None, when, check)
        self._said.trigger(action, (*self._ready, *literals(when)), check)

    def validate_success(self, when: Sequence[str] = (), check: Check | None = None) -> None:
        """It cannot have succeeded if those hold."""
        self._invalidate(self.succeeded, when, check)

    def validate_failure(self, when: Sequence[str] = (), check: Check | None = None) -> None:
        """It cannot have failed if those hold."""
        self._invalidate(self.failed, when, check)

    def _invalidate(self, outcome: str, when: Sequence[str], check: Check | None) -> None:
        # A contradiction of its own, as one shared by all jobs would be worked out anew at each step.
        self._said.holds(f"invalid({self.name})", (self._ends, outcome, *literals(when)), check)
        self._said.holds(f"-invalid({self.name})")

    def _failure(
        self,
        kind: str,
        explain: Explainer | None,
        chance: float | None,
        when: Sequence[str],
        check: Check | None,
    ) -> str:
        if chance is not None and not 0 < chance <= 1:
            raise ValueError("a chance is above 0, and at most 1")
        if (action := f"{kind}!({self.name})") not in self._said.effects:
            self._said.causes(action, self.failed)
        if explain:
            name = f"explanation({self.name}, {kind})"
            self._said.causes(
                action, self.failed, when, check, update=lambda known: {name: explain(known)}
            )
        if chance:
            self._model.causes[action] = Failure(self.name, kind), round(-100 * math.log(chance))
        return action


class Model:
    def __init__(self) -> None:
        self.description = Description()
        self.jobs: dict[str, Job] = {}
        self.causes: dict[str, tuple[Failure, int]] = {}

    def declare_job(self, name: str, prerequisites: Iterable[str] = ()) -> Job:
        if name in self.jobs:
            raise ValueError(f"the job {name!r} has been declared already")
        self.jobs[name] = job = Job(self, name, prerequisites)
        return job

    def diagnose(self, most: int = 20, minimal: bool = False, limit_s: float = 30.0) -> Report:
        """The sets of causes that fit, smallest and likeliest first. If nothing need have failed, the first is empty.

        With `minimal`, none that holds another.
        """
        self._validate()
        costs, found = (
            {action: cost for action, (_, cost) in self.causes.items()},
            list[Diagnosis](),
        )
        failures, more = {job.failed: name for name, job in self.jobs.items()}, True
        try:
            for trajectory in Trajectories(self.description, None, limit_s).best(
                costs, minimal, failures
            ):
                if len(found) == most:
                    break
                found.append(self._diagnosis(trajectory, failures))
            else:
                more = False
        except OutOfTimeError:
            pass
        blamed = Counter(job for diagnosis in found for job in sorted(diagnosis.failed))
        telling = [job for job, count in blamed.items() if count < len(found)]
        return Report(
            found,
            more,
            min(telling, key=lambda job: abs(2 * blamed[job] - len(found)), default=None),
        )

    def _validate(self) -> None:
        """A job that could never begin would look like one that is well."""
        owners = {
            fluent: name
            for name, job in self.jobs.items()
            for fluent in (job.finished, job.succeeded, job.failed)
        }
        said = self.description
        known = {
            law.literal.removeprefix("-")
            for laws in (said.constraints, *said.effects.values())
            for law in laws
        }
        for name, job in self.jobs.items():
            for literal in (
                {one.removeprefix("-") for one in job.prerequisites} - owners.keys() - known
            ):
                raise ValueError(
                    f"the job {name!r} waits for {literal!r}, which nothing makes true; use a job's .finished"
                )
        try:
            graphlib.TopologicalSorter(
                {
                    name: [owners[one] for one in job.prerequisites if one in owners]
                    for name, job in self.jobs.items()
                }
            ).prepare()
        except graphlib.CycleError as error:
            raise ValueError(
                f"these jobs wait for each other: {', '.join(error.args[1])}"
            ) from None

    def _diagnosis(self, trajectory: Trajectory, failures: Mapping[str, str]) -> Diagnosis:
        actions = sorted(
            trajectory.actions.keys() & self.causes.keys(), key=lambda a: (trajectory.actions[a], a)
        )
        causes = [
            cause._replace(
                explanation=trajectory.parameters.get(f"explanation({cause.job}, {cause.kind})")
            )
            for cause, _ in map(self.causes.__getitem__, actions)
        ]
        return Diagnosis(causes, {failures[fluent] for fluent in trajectory.fluents})
