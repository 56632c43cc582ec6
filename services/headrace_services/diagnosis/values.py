"""Suspects in what an activity was given: a null from an earlier step, or an edited document."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from headrace_dscl.checks import variables_written
from headrace_dscl.declare import Element
from headrace_dscl.elements.common import Step
from headrace_dscl.errors import DocumentError
from headrace_dscl.values import format_time
from headrace_engine.runtime.change import Changed, edited_steps
from headrace_engine.runtime.repository import RunRepository
from headrace_engine.storage import RunFilter
from headrace_engine.storage.keys import RunKey
from headrace_engine.workflow.lifecycle import State
from headrace_engine.workflow.run import Run
from headrace_engine.workflow.variables import Provenance, values_with_provenance
from headrace_services.diagnosis.failure import Failure, inputs_of
from headrace_services.diagnosis.graph import Suspect

_RECENT_S = 3600.0
"""A change is a likely cause of a failure that follows within this long."""
_DIFF_LINES_MAX = 12
_DIFF_BYTES_MAX = 2**17

_Assignments = Mapping[str, tuple[Any, Provenance | None]]
"""For each variable that has been set: its value, and what set it."""


class _NullInput(NamedTuple):
    """A null that the failed step was given, traced back to where it first appeared."""

    given_as: str
    """The parameter or variable by which the step got it."""
    variable: str
    """The variable that it first came from."""
    is_null: bool
    """Whether that variable is null itself, rather than lacking a field."""
    has_counter_evidence: bool
    """Whether the step has ever succeeded with the same parameter null."""


def _variables_read(element: Element) -> Iterator[str]:
    """Yield the variables that an element reads, but not those of its inner steps or handlers."""
    for role, value in element.references():
        if role == "reads":
            yield value
        elif role == "control":
            yield from value.names
    for part in element.parts():
        if not isinstance(part, Step) and part.xml_name() != "exceptionHandler":
            yield from _variables_read(part)


def suspect_nulls(failure: Failure) -> list[str]:
    """Suspect whatever made each null that the failed step was given.

    Return the variables that were null in the event that started the run, as their cause lies in
    the parent run.
    """
    run = failure.run
    assignments = values_with_provenance(run.tree)
    nulls = {name for name, value in run.variables.all().items() if value is None}
    nulls -= assignments.keys()
    nulls |= {name for name, (value, _) in assignments.items() if value is None}

    from_parent = []
    for name, given_as in _null_inputs(failure, nulls).items():
        variable, maker = _trace_null(name, assignments)
        has_counter_evidence = any(
            not attempt.fault and _has_null(inputs_of(attempt), given_as)
            for attempt in failure.own_attempts
        )
        null = _NullInput(given_as, variable, variable in nulls, has_counter_evidence)
        if maker:
            _suspect_maker(failure, null, maker.activity)
        elif run.origin and variable in run.network.document.declared and variable in assignments:
            if not has_counter_evidence:
                from_parent.append(variable)
        elif null.is_null:
            _suspect_unset(failure, null)
    return from_parent


def _has_null(inputs: Mapping[str, Any], name: str) -> bool:
    return name in inputs and inputs[name] is None


def _null_inputs(failure: Failure, nulls: set[str]) -> dict[str, str]:
    """Return each variable that has given the step a null, with the name that the step got it by."""
    found = {}
    if not failure.inputs:
        found = {name: name for name in _variables_read(failure.step) if name in nulls}
    for parameter in getattr(failure.step, "parameters", ()):
        if _has_null(failure.inputs, parameter.key):
            found |= dict.fromkeys(_variables_read(parameter), parameter.key)
    return found


def _trace_null(variable: str, assignments: _Assignments) -> tuple[str, Provenance | None]:
    """Follow a null back through the assigns that only passed it on.

    Return the first variable that had it, and what set that variable.
    """
    _, maker = assignments.get(variable, (None, None))
    for _ in range(len(assignments)):  # Assigns may form a cycle.
        inputs = maker.inputs if maker and maker.inputs else {}
        earlier = [name for name, value in inputs.items() if value is None and name != variable]
        if not earlier:
            break
        variable = earlier[0]
        _, maker = assignments.get(variable, (None, None))
    return variable, maker


def _suspect_maker(failure: Failure, null: _NullInput, maker: str) -> None:
    """Suspect the activity that succeeded, but returned the null."""
    run = failure.run
    step = failure.step
    if null.is_null:
        returned = f"null as {null.variable}"
        remedy = f'Find out why, and guard it with <require after="{null.variable} is not null"/>'
    else:
        returned = f"a {null.variable} that lacks a value"
        remedy = f"Compare {null.variable} with what {step.id} takes from it"
    suspect = Suspect(
        type="null-value",
        chance=0.35,
        explanation=f"{maker} succeeded but returned {returned}, so {step.id} was given a null {null.given_as}.",
        suggestion=failure.evidence.advice(remedy, ["rerun", run.id, "--again", maker]),
        check=f"See whether {step.id} can take a null {null.given_as}.",
        run=run.id,
        activity=maker,
    )
    calls = [a for a in failure.attempts if a.activity == maker and not a.fault]
    if calls:
        call = calls[-1]
        suspect.service = call.service
        suspect.evidence = {
            "source_inputs": inputs_of(call),
            "source_endpoint": call.endpoint,
            "source_time": format_time(call.started),
        }
    name = f"null {run.network.name} {maker}"
    failure.suspect_elsewhere(name, suspect, null.has_counter_evidence)


def _suspect_unset(failure: Failure, null: _NullInput) -> None:
    """Suspect a variable that nothing has set."""
    run = failure.run
    skipped = "".join(
        f" ({step.id} failed and was skipped)"
        for step in run.network.steps.values()
        if run.history.counters(step.id).skips and null.variable in variables_written(step)
    )
    suspect = Suspect(
        type="null-value",
        chance=0.1,
        explanation=f"Nothing has set the variable {null.variable}{skipped}, "
        f"so {failure.step.id} was given a null {null.given_as}.",
        suggestion=failure.advice(
            "Give it a value", ["change", run.id, "--set", f"{null.variable}=VALUE"]
        ),
        check=f"See whether {failure.step.id} can take a null {null.given_as}.",
    )
    name = f"unset {run.network.name} {null.variable}"
    failure.suspect_here(name, suspect, null.has_counter_evidence)


async def last_change(run: Run, repository: RunRepository) -> Changed | None:
    """Return the last change to a run, or else how its document differs from that of the last run
    of its name that finished. Return None if there is neither."""
    engine = run.engine
    if changed := run.tree.get(RunKey.CHANGED, Changed):
        return changed
    finished = RunFilter(name=run.network.name, states=(State.FINISHED,), before=run.id)
    records = await engine.store.runs(finished, 1)
    if not records or records[0].document == run.network.digest:
        return None
    try:
        old = await repository.network_of(records[0], await engine.load_tree(records[0].id))
    except DocumentError:
        return None
    return Changed(run.started, edited_steps(old, run.network), [], old.source)


def diff(changed: Changed, run: Run) -> list[str] | None:
    """Return the first lines that a change removed or added, or None if the document is too long
    or the same."""
    if len(run.network.source) > _DIFF_BYTES_MAX:
        return None
    old = _lines(changed.source)
    new = _lines(run.network.source)
    lines = list(difflib.unified_diff(old, new, n=0, lineterm=""))[2:]
    return [line for line in lines if not line.startswith("@@")][:_DIFF_LINES_MAX] or None


def _lines(source: bytes) -> list[str]:
    text = source.decode(errors="replace").replace("><", ">\n<")
    return [line.strip()[:200] for line in text.splitlines()]


def previous_version_command(run: Run) -> str:
    return f"headrace document {run.id} --previous > previous.xml"


async def suspect_change(failure: Failure) -> None:
    """Suspect the last change, if it touched the failed step or anything that feeds that step."""
    run = failure.run
    changed = await last_change(run, failure.evidence.scheduler.repository)
    if not changed:
        return
    steps, variables = _dependencies(failure)
    edited = [step.id for step in steps if step.id in changed.steps]
    touched = edited or sorted(variables.intersection(changed.values))
    if not touched:
        return

    when = format_time(round(changed.time))
    suggestion = "Undo or mend the change."
    if edited and failure.evidence.has_server:
        suggestion += f" To get the version before it: {previous_version_command(run)}"
    suspect = Suspect(
        type="document-changed",
        chance=0.3 if failure.time - changed.time < _RECENT_S else 0.03,
        explanation=f"{', '.join(touched)} changed at {when}, "
        f"and {failure.step.id} has failed since: {failure.fault.message}",
        suggestion=suggestion,
        check=f"See whether the document as it was before {when} still works.",
        run=run.id,
        activity=edited[0] if edited else failure.step.id,
        service=failure.fault.service,
        evidence={"changed": when, "diff": diff(changed, run)},
    )
    # A stage may fail on some rows and not on others, so its successes prove nothing.
    has_succeeded_since = not failure.pipeline and any(
        not attempt.fault and attempt.started > changed.time for attempt in failure.own_attempts
    )
    name = f"changed {run.network.document_name} {changed.time}"
    failure.suspect_elsewhere(name, suspect, has_succeeded_since)


def _dependencies(failure: Failure) -> tuple[list[Step], set[str]]:
    """Return the failed step with all steps that feed it, and the variables that those read."""
    assignments = values_with_provenance(failure.run.tree)
    steps_by_id = failure.run.network.steps
    steps = [failure.step]
    if failure.pipeline:
        for part in failure.pipeline.walk():
            if isinstance(part, Step) and part.order < failure.step.order:
                steps.append(part)
    variables = set()
    for step in steps:  # The list grows as it is read.
        for name in _variables_read(step):
            variables.add(name)
            _, maker = assignments.get(name, (None, None))
            feeder = steps_by_id.get(maker.activity) if maker else None
            if feeder and feeder not in steps:
                steps.append(feeder)
    return steps, variables
