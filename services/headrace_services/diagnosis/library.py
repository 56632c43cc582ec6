"""Jobs that depend on each other and can fail, after the modelling library of Brik and Xu.

A job runs once, at the first step at which its prerequisites hold. Each way in which it can fail is
an action that may or must occur at that step. What has been observed rules trajectories out. A
diagnosis is the set of failures in a trajectory that remains. A failure costs the negative logarithm
of its chance, so among diagnoses of one size the cheapest is the likeliest.
"""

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
    """One way in which a job has failed, with what its `explain` function returned."""

    job: str
    kind: str
    explanation: Any = None


class Diagnosis(NamedTuple):
    """A set of failures that explains all that has been observed."""

    causes: list[Failure]
    failed: set[str]
    """All the jobs that have failed, if these are the causes."""


class Report(NamedTuple):
    """The result of `Model.diagnose`."""

    diagnoses: list[Diagnosis]
    more: bool
    """Whether there are more diagnoses, or the time was up."""
    look_at: str | None
    """The job whose outcome would best tell the diagnoses apart."""


class Job:
    """A unit of work that runs once, and succeeds or fails. `Model.declare_job` makes one.

    `finished`, `succeeded` and `failed` are literals, for use in other jobs' conditions.
    """

    def __init__(self, model: Model, name: str, prerequisites: Iterable[str]) -> None:
        self.name = name
        self.prerequisites = literals(prerequisites)
        self.finished = f"finished({name})"
        self.succeeded = f"succeeded({name})"
        self.failed = f"failed({name})"
        self._model = model
        self._description = model.description
        self._ends = f"ends({name})"
        """True only in the state just after the job has run."""
        self._ready = (*self.prerequisites, f"-{self.finished}")

        self._description.default_fluent(f"-{self._ends}")
        self._description.trigger(f"do({name})", self._ready)
        self._description.causes(f"do({name})", self._ends)
        self._description.holds(self.finished, [self._ends])
        self._description.holds(self.succeeded, [self._ends, f"-{self.failed}"])

    def allow_failure(
        self,
        kind: str = "failure",
        when: Sequence[str] = (),
        check: Check | None = None,
        explain: Explainer | None = None,
        *,
        chance: float = 0.01,
    ) -> None:
        """Say that the job may fail in this way, if `when` and `check` hold."""
        action = self._declare_failure(kind, explain, chance, when, check)
        self._description.allow(action, (*self._ready, *literals(when)), check)

    def trigger_failure(
        self,
        kind: str = "failure",
        when: Sequence[str] = (),
        check: Check | None = None,
        explain: Explainer | None = None,
        *,
        is_cause: bool = True,
    ) -> None:
        """Say that the job does fail in this way, if `when` and `check` hold.

        Pass `is_cause=False` for a failure that only follows from another. No diagnosis lists that.
        """
        action = self._declare_failure(kind, explain, 1.0 if is_cause else None, when, check)
        self._description.trigger(action, (*self._ready, *literals(when)), check)

    def validate_success(self, when: Sequence[str] = (), check: Check | None = None) -> None:
        """Say that the job cannot have succeeded if `when` and `check` hold."""
        self._invalidate(self.succeeded, when, check)

    def validate_failure(self, when: Sequence[str] = (), check: Check | None = None) -> None:
        """Say that the job cannot have failed if `when` and `check` hold."""
        self._invalidate(self.failed, when, check)

    def _invalidate(self, outcome: str, when: Sequence[str], check: Check | None) -> None:
        # Each job has its own contradiction, as a shared one would be worked out anew at each step.
        self._description.holds(
            f"invalid({self.name})", (self._ends, outcome, *literals(when)), check
        )
        self._description.holds(f"-invalid({self.name})")

    def _declare_failure(
        self,
        kind: str,
        explain: Explainer | None,
        chance: float | None,
        when: Sequence[str],
        check: Check | None,
    ) -> str:
        """Return the action that stands for a failure. With no `chance`, it is not a cause."""
        if chance is not None and not 0 < chance <= 1:
            raise ValueError("a chance is above 0, and at most 1")
        action = f"{kind}!({self.name})"
        if action not in self._description.effects:
            self._description.causes(action, self.failed)
        if explain:
            name = _explanation_parameter(self.name, kind)
            self._description.causes(
                action, self.failed, when, check, update=lambda known: {name: explain(known)}
            )
        if chance:
            self._model.causes[action] = Failure(self.name, kind), round(-100 * math.log(chance))
        return action


def _explanation_parameter(job: str, kind: str) -> str:
    return f"explanation({job}, {kind})"


class Model:
    """A set of jobs, with how they can fail and what has been observed of them."""

    def __init__(self) -> None:
        self.description = Description()
        self.jobs: dict[str, Job] = {}
        self.causes: dict[str, tuple[Failure, int]] = {}
        """For each action that is a root cause: its failure, and its cost."""

    def declare_job(self, name: str, prerequisites: Iterable[str] = ()) -> Job:
        """Add a job that runs once all these literals hold."""
        if name in self.jobs:
            raise ValueError(f"the job {name!r} has been declared already")
        self.jobs[name] = Job(self, name, prerequisites)
        return self.jobs[name]

    def diagnose(self, most: int = 20, minimal: bool = False, limit_s: float = 30.0) -> Report:
        """Find up to `most` sets of causes that fit the observations, smallest and likeliest first.

        If nothing need have failed, the first set is empty. With `minimal`, no set contains another.
        """
        self._validate()
        costs = {action: cost for action, (_, cost) in self.causes.items()}
        job_names = {job.failed: name for name, job in self.jobs.items()}
        found: list[Diagnosis] = []
        more = False
        try:
            trajectories = Trajectories(self.description, None, limit_s)
            for trajectory in trajectories.best(costs, minimal, job_names):
                if len(found) == most:
                    more = True
                    break
                found.append(self._diagnosis(trajectory, job_names))
        except OutOfTimeError:
            more = True
        return Report(found, more, _most_decisive_job(found))

    def _validate(self) -> None:
        """Raise `ValueError` for a job that could never begin, as it would look like a healthy one."""
        job_of_fluent = {
            fluent: name
            for name, job in self.jobs.items()
            for fluent in (job.finished, job.succeeded, job.failed)
        }
        known = set(job_of_fluent)
        for laws in (self.description.constraints, *self.description.effects.values()):
            known.update(law.literal.removeprefix("-") for law in laws)

        waits_for = {}
        for name, job in self.jobs.items():
            for literal in job.prerequisites:
                fluent = literal.removeprefix("-")
                if fluent not in known:
                    raise ValueError(
                        f"the job {name!r} waits for {fluent!r}, which nothing makes true; use a job's .finished"
                    )
            waits_for[name] = [
                job_of_fluent[literal] for literal in job.prerequisites if literal in job_of_fluent
            ]
        try:
            graphlib.TopologicalSorter(waits_for).prepare()
        except graphlib.CycleError as error:
            cycle = ", ".join(error.args[1])
            raise ValueError(f"these jobs wait for each other: {cycle}") from None

    def _diagnosis(self, trajectory: Trajectory, job_names: Mapping[str, str]) -> Diagnosis:
        """Read a trajectory's causes, earliest first. `job_names` is by the jobs' `failed` fluents."""
        steps = trajectory.actions
        causes = []
        for action in sorted(steps.keys() & self.causes.keys(), key=lambda a: (steps[a], a)):
            failure, _ = self.causes[action]
            parameter = _explanation_parameter(failure.job, failure.kind)
            causes.append(failure._replace(explanation=trajectory.parameters.get(parameter)))
        return Diagnosis(causes, {job_names[fluent] for fluent in trajectory.fluents})


def _most_decisive_job(diagnoses: list[Diagnosis]) -> str | None:
    """Return the job that has failed in closest to half of the diagnoses, but not in all."""
    counts = Counter(job for diagnosis in diagnoses for job in sorted(diagnosis.failed))
    disputed = [job for job, count in counts.items() if count < len(diagnoses)]
    return min(disputed, key=lambda job: abs(2 * counts[job] - len(diagnoses)), default=None)
