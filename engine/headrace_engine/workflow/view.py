"""The run object: a run as the API, `--json` and `embed` show it."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict, cast

from msgspec import Meta, to_builtins

from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.elements.common import Step
from headrace_dscl.elements.stages import Stage
from headrace_dscl.values import format_time
from headrace_engine.stages import OF_OTHER
from headrace_engine.storage.keys import StepKey
from headrace_engine.workflow import checkpoints
from headrace_engine.workflow.counters import RowCounts
from headrace_engine.workflow.effects import ErrorView, error_value
from headrace_engine.workflow.lifecycle import State
from headrace_engine.workflow.rulebook import Rulebook
from headrace_engine.workflow.run import Run

ActivityState = Literal["pending", "running", "finished", "failed"]


class ParentView(TypedDict):
    """The `<start>` stage that has made a run, and the event that it did so for."""

    run: str
    activity: str
    workflow: str
    event: dict[str, Any]


class WaitView(TypedDict):
    """What a run waits for."""

    kind: str
    name: str


# For each stage: in + added = out + removed + dead_lettered + in_flight.
StageRows = TypedDict(
    "StageRows",
    {"in": int, "added": int, "out": int, "removed": int, "dead_lettered": int, "in_flight": int},
)


class ActivityView(TypedDict):
    """A step of a run. A pipeline has `read` and `lag`, and a stage the properties after those."""

    id: str
    kind: str
    state: ActivityState
    calls: int
    failures: int
    retries: int
    failovers: int
    alternatives: int
    skips: int
    reused: int
    read: NotRequired[int]
    lag: NotRequired[int | None]
    rows: NotRequired[StageRows]
    emitted: NotRequired[int]
    too_old: NotRequired[int]
    from_future: NotRequired[int]
    absent_columns: NotRequired[list[str]]
    partitions: NotRequired[list[str | None]]


class RunView(TypedDict):
    """A run, with its variables and the state of each step."""

    id: str
    name: str
    document: Annotated[str, Meta(description="A hash of its present document.")]
    state: State
    started: Annotated[str, Meta(extra_json_schema={"format": "date-time"})]
    parent: ParentView | None
    waiting_for: WaitView | None
    variables: dict[str, Any]
    activities: list[ActivityView]
    checkpoints: list[str]
    has_rules: bool
    error: ErrorView | None


def view(run: Run) -> RunView:
    wait = run.waiting_for
    pipeline_of = {
        stage.id: step
        for step in run.network.steps.values()
        if isinstance(step, Pipeline)
        for stage in step.walk()
        if isinstance(stage, Stage)
    }
    return {
        "id": run.id,
        "name": run.network.name,
        "document": run.network.digest,
        "state": shown_state(run),
        "started": format_time(run.started),
        "parent": to_builtins(run.origin),
        "waiting_for": {"kind": wait.kind, "name": wait.name} if wait else None,
        "variables": run.variables.all(),
        "activities": [
            _step_view(run, step, pipeline_of.get(step.id, step)) for step in run.network.activities
        ],
        "checkpoints": checkpoints.names(run),
        "has_rules": bool(Rulebook.cases(run)),
        "error": error_value(run.fault) if run.fault else None,
    }


def shown_state(run: Run) -> State:
    """A run that waits in memory is shown as waiting, like one that is parked."""
    # Users get plain text, which prints as such.
    return cast(State, State.WAITING.value if run.waiting_for else run.state.value)


def _step_view(run: Run, step: Step, activity: Step) -> ActivityView:
    """`activity` is the pipeline of a stage, and otherwise the step itself."""
    counters = run.history.counters(step.id)
    found: ActivityView = {
        "id": step.id,
        "kind": step.xml_name(),
        "state": _step_state(run, step, activity),
        "calls": counters.calls,
        "failures": counters.failures,
        "retries": counters.retries,
        "failovers": counters.failovers,
        "alternatives": counters.alternatives,
        "skips": counters.skips,
        "reused": counters.reused,
    }
    rows = counters.rows or RowCounts()
    if isinstance(step, Pipeline):
        lags = [each.lag for each in run.tracker.pipelines if each.pipeline.id == step.id]
        found["read"] = rows.entered
        found["lag"] = max(lags, default=None)
    elif isinstance(step, Stage):
        _add_stage_counts(found, run, step, rows)
    return found


def _step_state(run: Run, step: Step, activity: Step) -> ActivityState:
    if run.fault and run.fault.activity == step.id:
        return "failed"
    if run.tracker.active[activity.id] or (run.parked and activity.id in run.parked.active):
        return "running"
    if StepKey.DONE + activity.id in run.tree.values or run.history.counters(activity.id).finished:
        return "finished"
    return "pending"


def _add_stage_counts(found: ActivityView, run: Run, stage: Stage, rows: RowCounts) -> None:
    in_flight = run.tracker.in_flight[stage.id]
    other = run.history.counters(stage.id + OF_OTHER).rows or RowCounts()
    found["rows"] = {
        "in": rows.entered + in_flight,
        "added": rows.added,
        "out": rows.passed,
        "removed": rows.removed,
        "dead_lettered": rows.dead,
        "in_flight": in_flight,
    }
    found["emitted"] = rows.emitted
    found["too_old"] = rows.too_old
    found["from_future"] = rows.from_future
    found["absent_columns"] = [*(rows.absent or ()), *(other.absent or ())]
    for pipeline in run.tracker.pipelines:
        if count := pipeline.partition_counts.get(stage.id):
            # The field names the node of each partition, and the empty text is this server.
            found["partitions"] = [""] * count
