"""The summary that `headrace run` prints when a job has ended."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, get_args

from headrace.cli import diagnosis_text
from headrace.cli.job.job import Job
from headrace.cli.left_out import left_out
from headrace.text import aligned, printable
from headrace_broker.faults import Fault
from headrace_dscl.elements.common import Step
from headrace_dscl.elements.stages import InvokeStage
from headrace_dscl.network import Network
from headrace_dscl.values import show
from headrace_engine.stages import DEAD_LETTERS
from headrace_engine.workflow.lifecycle import State
from headrace_engine.workflow.view import ActivityView, view

_LINES_MAX = 20
_CallCount = Literal["calls", "failures", "retries", "failovers", "alternatives", "skips", "reused"]
_STAGE_HEADER = ("stage", "in", "added", "out", "removed", "dead")
_CALL_COUNTS: tuple[_CallCount, ...] = get_args(_CallCount)
_Row = tuple[str, list[int]]
"""A row of a table: a name and its counts."""


def summary(job: Job, seconds: float, resume_command: str) -> str:
    """Return the summary: how the run ended, its counts, its variables, and what to do next."""
    about = view(job.run)
    activities = about["activities"]
    paragraphs = [
        [_headline(job, seconds)],
        _stage_table(activities),
        _call_table(activities),
        _variables(about["variables"]),
        [*_streams(job), *_stage_warnings(job.run.network, activities)],
        list(_next_steps(job, resume_command)),
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in paragraphs if lines)


def _headline(job: Job, seconds: float) -> str:
    run = job.run
    if not job.was_finished:
        outcome = f"{run.state} after {seconds:.1f} s"
    elif run.state is State.FINISHED:
        outcome = "had finished already"
    else:
        outcome = "was cancelled already"
    if run.state is State.FINISHED and not job.children.have_finished:
        outcome += ", but not all that it started"
    return f"{run.network.name}: {outcome}"


def _stage_table(activities: Sequence[ActivityView]) -> list[str]:
    table: list[_Row] = []
    for activity in activities:
        if rows := activity.get("rows"):
            counts = [
                rows["in"],
                rows["added"],
                rows["out"],
                rows["removed"],
                rows["dead_lettered"],
            ]
            table.append((activity["id"], counts))
    return _table(_STAGE_HEADER, table)


def _call_table(activities: Sequence[ActivityView]) -> list[str]:
    """List the activities that have counts. Of many, list those with more than calls, and a total."""
    table: list[_Row] = []
    for activity in activities:
        counts = [activity[name] for name in _CALL_COUNTS]
        if any(counts):
            table.append((activity["id"], counts))
    if len(table) > _LINES_MAX:
        notable = [(name, counts) for name, counts in table if any(counts[1:])]
        totals = [sum(activity[name] for activity in activities) for name in _CALL_COUNTS]
        table = [*notable[:_LINES_MAX], (f"all {len(table):,}", totals)]
    return _table(["activity", *_CALL_COUNTS], table)


def _variables(values: Mapping[str, Any]) -> list[str]:
    lines = [f"{name} = {show(value)}" for name, value in values.items()]
    if len(lines) <= _LINES_MAX:
        return lines
    more = f"and {len(lines) - _LINES_MAX} more variables, which --json shows"
    return [*lines[:_LINES_MAX], more]


def dead_letter_file(job: Job) -> str | None:
    return dict(job.plan.outputs).get(DEAD_LETTERS)


def input_is_at_fault(job: Job) -> bool:
    if job.file_error is None:
        return False
    from headrace_services.formats.records import InputError  # It imports Arrow.

    return isinstance(job.file_error, InputError)


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def _table(header: Sequence[str], rows: Sequence[_Row]) -> list[str]:
    cells = [header, *([name, *(f"{number:,}" for number in numbers)] for name, numbers in rows)]
    return ["  ".join(line) for line in aligned(cells, str.rjust)] if rows else []


def _streams(job: Job) -> Iterator[str]:
    """Yield how many events each stream has read or written."""
    for source in job.file_sources:
        read = source.source_offset
        set_aside = f", and {read.rejected:,} set aside" if read.rejected else ""
        yield f"{source.stream}: {_count(read.accepted, 'event')} from {source.path}{set_aside}"
        if read.title:
            yield f"  above its header, and left out: {show(read.title)}"
        yield from (f"  {remark}" for remark in read.left_out)
    written = dict(job.plan.outputs)
    bindings = job.runtime.connectors.listing() if job.bindings else []
    for binding in bindings:
        name = binding["stream"]
        count = job.engine.log[name].head.end_offset - (binding["behind"] or 0)
        direction = "from" if binding["way"] == "source" else "to"
        yield f"{name}: {_count(count, 'event')} {direction} {binding['connector']}"
        written[name] = ""
    for output in job.outputs:
        if output.stream.name != DEAD_LETTERS:
            yield f"{output.stream.name}: {_count(output.rows, 'row')} to {output.path}"
    network = job.run.network
    read_by_pipelines = {name for p in network.pipelines for name in p.streams_read()}
    unread = network.output_streams.get(network.document.composition.id, set()) - read_by_pipelines
    for name in sorted(unread - written.keys()):
        yield f"{name}: {_count(job.engine.log[name].head.end_offset, 'event')}, which --output {name}=FILE would write"


def _stage_warnings(network: Network, activities: Sequence[ActivityView]) -> Iterator[str]:
    """Yield a warning for each stage whose counts suggest a mistake."""
    for activity in activities:
        step = network.steps[activity["id"]]
        saw_parts = isinstance(step, InvokeStage) and step.each == "batch" and activity["calls"] > 1
        if saw_parts and activity["rows"]["removed"]:
            yield f'{step.id}: each call saw a part of the rows; to group or rank them all, add each="all"'
        yield from left_out(activity)
        if activity.get("too_old"):
            yield f"  if the file is not in order of time, add {_arrival_option(network, step)}"
        for name in activity.get("absent_columns", ()):
            hint = "; <derive> a column from a nested field first" if "." in name else ""
            yield f"{step.id}: no row had a column {name!r}, so it was NULL throughout{hint}"


def _arrival_option(network: Network, step: Step) -> str:
    """Return the option that puts a stage's input in order of its time."""
    stream = next(
        (p.source for p in network.pipelines if any(one is step for one in p.walk())), "STREAM"
    )
    return f"--arrival {stream}={getattr(step, 'time', '') or 'COLUMN'}"


def _next_steps(job: Job, resume_command: str) -> Iterator[str]:
    """Yield what has gone wrong, and what the user can do about it."""
    for incident in job.engine.incidents:
        yield f"{incident.name}: {incident.message}"
    if count := job.dead_letters:
        where = dead_letter_file(job)
        yield f"{_count(count, 'dead letter')} in {where or 'the data directory'}"
        yield f"  the first: {job.first_dead_letter}"
        if not where:
            yield f"  to see them: {resume_command} --dead-letters dead.jsonl"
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
        reason = f": {why}" if why else ""
        yield f"{_count(count, 'notice')} not delivered to {channel}{reason}"
    if job.file_error:
        yield str(job.file_error)
    if not (job.is_complete or job.run.state is State.CANCELLED) and not input_is_at_fault(job):
        yield f"To resume: {resume_command}"


def _fault(fault: Fault) -> Iterator[str]:
    def describe(fault: Fault) -> str:
        turn = f", turn {'.'.join(map(str, fault.turn))}" if fault.turn else ""
        endpoint = f", at {fault.endpoint}" if fault.endpoint else ""
        kind = f"{fault.kind} {fault.status}" if fault.status else fault.kind
        return f"{fault.activity}{turn}, attempt {fault.attempt}{endpoint}: {kind}: {fault.message}"

    yield describe(fault)
    if fault.later:
        yield f"  and in the end {describe(fault.later)}"
    if fault.warning:
        yield f"  {fault.warning}"
    if fault.hint:
        yield f"  hint: {fault.hint}"
