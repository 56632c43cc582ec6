"""What a person reads when a job has ended."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

from headrace import diagnosis_text
from headrace.job.job import Job
from headrace.left_out import left_out
from headrace.text import aligned, printable
from headrace_broker.faults import Fault
from headrace_dscl.elements.common import Step
from headrace_dscl.network import Network
from headrace_dscl.values import show
from headrace_engine.stages import DEAD_LETTERS
from headrace_engine.workflow.lifecycle import State
from headrace_engine.workflow.view import view

_LINES_MAX = 20
_ROW_COUNTS = {
    "in": "in",
    "added": "added",
    "out": "out",
    "removed": "removed",
    "dead_lettered": "dead",
}
_CALL_COUNTS = ("calls", "failures", "retries", "failovers", "alternatives", "skips", "reused")


def summary(job: Job, seconds: float, again: str) -> str:
    run, about = job.run, view(job.run)
    activities = cast(list[dict[str, Any]], about["activities"])
    stages = [
        [a["id"], *(a["rows"][count] for count in _ROW_COUNTS)] for a in activities if "rows" in a
    ]
    calls = [
        [a["id"], *(a[count] for count in _CALL_COUNTS)]
        for a in activities
        if any(a[count] for count in _CALL_COUNTS)
    ]
    if len(calls) > _LINES_MAX:
        troubled = [line for line in calls if any(line[2:])][:_LINES_MAX]
        calls = [*troubled, [f"all {len(calls):,}", *map(sum, list(zip(*calls, strict=True))[1:])]]
    variables = [f"{name} = {show(value)}" for name, value in about["variables"].items()]
    before = "had finished already" if run.state is State.FINISHED else "was cancelled already"
    blocks = [
        [
            f"{run.network.name}: {before if job.was_finished else f'{run.state} after {seconds:.1f} s'}"
            + ", but not all that it started"
            * (not job.children.have_finished and run.state is State.FINISHED)
        ],
        _table(["stage", *_ROW_COUNTS.values()], stages),
        _table(["activity", *_CALL_COUNTS], calls),
        variables[:_LINES_MAX]
        + [f"and {len(variables) - _LINES_MAX} more variables, which --json shows"]
        * (len(variables) > _LINES_MAX),
        list(_streams(job, activities)),
        list(_next_steps(job, again)),
    ]
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks if block)


def dead_letter_file(job: Job) -> str | None:
    return dict(job.plan.outputs).get(DEAD_LETTERS)


def input_is_at_fault(job: Job) -> bool:
    if job.file_error is None:
        return False
    from headrace_services.formats.records import InputError

    return isinstance(job.file_error, InputError)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> list[str]:
    cells = [header, *([name, *(f"{number:,}" for number in numbers)] for name, *numbers in rows)]
    return ["  ".join(line) for line in aligned(cells, str.rjust)] if rows else []


def _streams(job: Job, activities: list[dict[str, Any]]) -> Iterator[str]:
    for capture in job.file_sources:
        unreadable = (
            f", and {capture.source_offset.rejected:,} set aside"
            if capture.source_offset.rejected
            else ""
        )
        yield f"{capture.stream}: {_count(capture.source_offset.accepted, 'event')} from {capture.path}{unreadable}"
        if capture.source_offset.title:
            yield f"  above its header, and left out: {show(capture.source_offset.title)}"
    written = dict(job.plan.outputs)
    for tie in job.runtime.connectors.listing() if job.bindings else ():
        count = job.engine.log[tie["stream"]].head.size - (tie["behind"] or 0)
        yield f"{tie['stream']}: {_count(count, 'event')} {'from' if tie['way'] == 'source' else 'to'} {tie['connector']}"
        written[tie["stream"]] = ""
    for output in job.outputs:
        if output.stream.name != DEAD_LETTERS:
            yield f"{output.stream.name}: {_count(output.rows, 'row')} to {output.path}"
    network = job.run.network
    unread = network.feeds.get(network.document.composition.id, set()) - {
        name for p in network.pipelines for name in p.streams_read()
    }
    for name in sorted(unread - written.keys()):
        yield f"{name}: {_count(job.engine.log[name].head.size, 'event')}, which --output {name}=FILE would write"
    for activity in activities:
        step, rows = network.steps[activity["id"]], activity.get("rows", {})
        if getattr(step, "each", "") == "batch" and activity["calls"] > 1 and rows["removed"]:
            yield f'{step.id}: each call saw a part of the rows; to group or rank them all, add each="all"'
        yield from left_out(activity)
        if activity.get("too_old"):
            yield f"  if the file is not in order of time, add {_sorting(network, step)}"
        for name in activity.get("absent_columns", ()):
            yield f"{activity['id']}: no row had a column {name!r}, so it was NULL throughout" + (
                "; <derive> a column from a nested field first" if "." in name else ""
            )


def _sorting(network: Network, step: Step) -> str:
    """The option that puts a stage's input in order of its time."""
    stream = next(
        (p.source for p in network.pipelines if any(one is step for one in p.walk())), "STREAM"
    )
    return f"--arrival {stream}={getattr(step, 'time', '') or 'COLUMN'}"


def _next_steps(job: Job, again: str) -> Iterator[str]:
    for incident in job.engine.incidents:
        yield f"{incident.name}: {incident.message}"
    if count := job.dead_letters:
        where = dead_letter_file(job)
        yield f"{_count(count, 'dead letter')} " + (
            f"in {where}" if where else "in the data directory"
        )
        yield f"  the first: {job.first_dead_letter}"
        if not where:
            yield f"  to see them: {again} --dead-letters dead.jsonl"
    if job.run.fault:
        yield from _fault(job.run.fault)
    if states := job.children.states:
        counts = ", ".join(f"{count:,} {state}" for state, count in states.items())
        yield f"{_count(states.total(), 'run')} started: {counts}"
    if (child := job.children.first_failed) and child.fault and child.origin:
        yield f"the first to fail was started by {show(child.origin.event, 200)}"
        yield from _fault(child.fault)
    if job.diagnosis["diagnoses"]:
        yield from ("", *diagnosis_text.lines(job.diagnosis), "")
    for channel, count, why in job.alerts.undelivered():
        yield f"{_count(count, 'notice')} not delivered to {channel}" + f": {why}" * bool(why)
    if job.file_error:
        yield str(job.file_error)
    if not (job.is_complete or job.run.state is State.CANCELLED) and not input_is_at_fault(job):
        yield f"To resume: {again}"


def _fault(fault: Fault) -> Iterator[str]:
    def said(fault: Fault) -> str:
        turn = f", turn {'.'.join(map(str, fault.turn))}" if fault.turn else ""
        endpoint = f", at {fault.endpoint}" if fault.endpoint else ""
        kind = f"{fault.kind} {fault.status}" if fault.status else fault.kind
        return f"{fault.activity}{turn}, attempt {fault.attempt}{endpoint}: {kind}: {fault.message}"

    yield said(fault)
    if fault.later:
        yield f"  and in the end {said(fault.later)}"
    if fault.warning:
        yield f"  {fault.warning}"
    if fault.hint:
        yield f"  hint: {fault.hint}"
