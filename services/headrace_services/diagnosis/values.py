"""What may be wrong with what an activity was given: a null from further up, or a changed document."""

import difflib
from collections.abc import Iterator

import msgspec

from headrace_dscl.checks import written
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
from headrace_engine.workflow.variables import makers
from headrace_services.diagnosis.failure import Failure

_LATELY_S = 3600.0
_DIFF_LINES, _DIFF_BYTES_MAX = 12, 2**17


def _reads(element: Element) -> Iterator[str]:
    """The variables that it reads, apart from those that steps inside it do."""
    for role, value in element.references():
        yield from [value] if role == "reads" else value.names if role == "control" else ()
    for part in element.parts():
        if not isinstance(part, Step) and part.xml_name() != "exceptionHandler":
            yield from _reads(part)


def suspect_nulls(failure: Failure) -> list[str]:
    """Gives the variables that came null from the event that started the run."""
    run, step, known = failure.run, failure.step, makers(failure.run.tree)
    nulls = {name for name, (value, _) in known.items() if value is None}
    nulls |= {
        name for name, value in run.variables.all().items() if value is None and name not in known
    }
    from_parent, suspects = (
        [],
        {name: name for name in _reads(step) if name in nulls and not failure.inputs},
    )
    for parameter in getattr(step, "parameters", ()):
        if failure.inputs.get(parameter.key, 0) is None:
            suspects |= dict.fromkeys(_reads(parameter), parameter.key)
    for name, given_as in suspects.items():
        source, maker = name, known.get(name, (None, None))[1]
        for _ in known:  # An assign only hands a null on.
            inputs = (maker and maker.inputs) or {}
            if not (
                earlier := next((n for n, v in inputs.items() if v is None and n != source), None)
            ):
                break
            source, maker = earlier, known.get(earlier, (None, None))[1]
        has_counter_evidence = any(
            not record.fault
            and msgspec.json.decode(record.inputs or b"{}").get(given_as, 0) is None
            for record in failure.own
        )
        check = f"See whether {step.id} can take a null {given_as}."
        if maker:
            call = next(
                (
                    r
                    for r in reversed(failure.records)
                    if r.activity == maker.activity and not r.fault
                ),
                None,
            )
            did = (
                f"returned null as {source}"
                if source in nulls
                else f"returned a {source} that lacks a value"
            )
            advice = (
                f'Find out why, and guard it with <require after="{source} is not null"/>'
                if source in nulls
                else f"Compare {source} with what {step.id} takes from it"
            )
            failure.suspect(
                f"null {run.network.name} {maker.activity}", "null-value", 0.35,
                f"{maker.activity} succeeded but {did}, so {step.id} was given a null {given_as}.",
                failure.evidence.advice(advice, ["rerun", run.id, "--again", maker.activity]),
                check, has_counter_evidence=has_counter_evidence, activity=maker.activity, service=call and call.service,
                evidence={
                    "source_inputs": call and msgspec.json.decode(call.inputs or b"{}"),
                    "source_endpoint": call and call.endpoint,
                    "source_time": call and format_time(call.started),
                },
            )  # fmt: skip
        elif run.origin and source in run.network.document.declared and source in known:
            from_parent += [source] * (not has_counter_evidence)
        elif source in nulls:
            writers = (
                s.id
                for s in run.network.steps.values()
                if run.history.counters(s.id).skips and source in written(s)
            )
            skipped = "".join(f" ({name} failed and was skipped)" for name in writers)
            failure.suspect(
                f"unset {run.network.name} {source}", "null-value", 0.1,
                f"Nothing has set the variable {source}{skipped}, so {step.id} was given a null {given_as}.",
                failure.evidence.advice("Give it a value", ["change", run.id, "--set", f"{source}=VALUE"], *failure.resume),
                check, has_counter_evidence=has_counter_evidence,
            )  # fmt: skip
    return from_parent


async def last_change(run: Run, repository: RunRepository) -> Changed | None:
    """Under the run itself, or else since the last one that finished."""
    engine = run.engine
    if changed := run.tree.get(RunKey.CHANGED, Changed):
        return changed
    finished = RunFilter(name=run.network.name, states=(State.FINISHED,), before=run.id)
    for record in await engine.store.runs(finished, 1):
        if record.document != run.network.digest:
            try:
                old = await repository.network_of(record, await engine.load_tree(record.id))
            except DocumentError:
                return None
            return Changed(run.started, edited_steps(old, run.network), [], old.source)
    return None


def diff(changed: Changed, run: Run) -> list[str] | None:
    if len(run.network.source) > _DIFF_BYTES_MAX:
        return None
    old, new = (
        [
            line.strip()[:200]
            for line in source.decode(errors="replace").replace("><", ">\n<").splitlines()
        ]
        for source in (changed.source, run.network.source)
    )
    lines = list(difflib.unified_diff(old, new, n=0, lineterm=""))[2:]
    return [line for line in lines if not line.startswith("@@")][:_DIFF_LINES] or None


def undoing(run: Run) -> str:
    return f"headrace document {run.id} --previous > previous.xml"


async def suspect_change(failure: Failure) -> None:
    run = failure.run
    if not (changed := await last_change(run, failure.evidence.scheduler.repository)):
        return
    known, steps = makers(run.tree), run.network.steps
    upstream, names = [failure.step], set[str]()
    if pipeline := failure.pipeline:
        upstream += [
            s for s in pipeline.walk() if isinstance(s, Step) and s.order < failure.step.order
        ]
    for step in upstream:
        names |= (read := set(_reads(step)))
        found = (known[name][1] for name in read if name in known)
        upstream += {steps[m.activity] for m in found if m and m.activity in steps} - {*upstream}
    edited = [step.id for step in upstream if step.id in changed.steps]
    if not (what := edited or sorted(names.intersection(changed.values))):
        return
    when = format_time(round(changed.time))
    advice = (
        f"Undo or mend the change. To get the version before it: {undoing(run)}"
        if failure.evidence.departures and edited
        else "Undo or mend the change."
    )
    failure.suspect(
        f"changed {run.network.family} {changed.time}", "document-changed",
        0.3 if failure.time - changed.time < _LATELY_S else 0.03,
        f"{', '.join(what)} changed at {when}, and {failure.step.id} has failed since: {failure.fault.message}",
        advice, f"See whether the document as it was before {when} still works.",
        has_counter_evidence=any(not record.fault and record.started > changed.time for record in failure.own) and not pipeline,
        evidence={"changed": when, "diff": diff(changed, run)}, activity=(edited or [failure.step.id])[0],
    )  # fmt: skip
