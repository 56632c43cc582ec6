"""The run object that users see."""

from typing import Any

from msgspec import to_builtins

from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.elements.common import Step
from headrace_dscl.elements.stages import Stage
from headrace_dscl.values import format_time
from headrace_engine.stages import OF_OTHER
from headrace_engine.storage.keys import StepKey
from headrace_engine.workflow import checkpoints
from headrace_engine.workflow.counters import RowCounts
from headrace_engine.workflow.effects import error_value
from headrace_engine.workflow.run import Run


def view(run: Run) -> dict[str, Any]:
    wait = run.waiting_for
    pipelines = {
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
            _activity(run, step, pipelines.get(step.id, step)) for step in run.network.activities
        ],
        "checkpoints": checkpoints.names(run),
        "has_rules": bool(run.engine.rulebook.cases(run)),
        "error": error_value(run.fault) if run.fault else None,
    }


def shown_state(run: Run) -> str:
    return "waiting" if run.waiting_for else run.state.value


def _activity(run: Run, step: Step, driver: Step) -> dict[str, Any]:
    """`driver` is a stage's pipeline, and an activity itself."""
    tally = run.tally(step.id)
    if run.fault and run.fault.activity == step.id:
        state = "failed"
    elif run.active[driver.id] or (run.parked and driver.id in run.parked.active):
        state = "running"
    elif StepKey.DONE + driver.id in run.tree.values or run.tally(driver.id).finished:
        state = "finished"
    else:
        state = "pending"
    found: dict[str, Any] = {"id": step.id, "kind": step.xml_name(), "state": state}
    for name in "calls", "failures", "retries", "failovers", "alternatives", "skips", "reused":
        found[name] = getattr(tally, name)
    rows, in_flight = tally.rows or RowCounts(), run.in_flight[step.id]
    if isinstance(step, Pipeline):
        lags = [driver.lag for driver in run.drivers if driver.pipeline.id == step.id]
        found |= {"read": rows.entered, "lag": max(lags, default=None)}
    elif isinstance(step, Stage):
        other = run.tally(step.id + OF_OTHER).rows or RowCounts()
        found["rows"] = {
            "in": rows.entered + in_flight,
            "added": rows.added,
            "out": rows.passed,
            "removed": rows.removed,
            "dead_lettered": rows.dead,
            "in_flight": in_flight,
        }
        found |= {
            "emitted": rows.emitted,
            "too_old": rows.too_old,
            "from_future": rows.from_future,
            "absent_columns": [*(rows.absent or ()), *(other.absent or ())],
        }
        for homes in (going.homes for going in run.drivers):
            found |= {"partitions": list(homes[step.id])} if step.id in homes else {}
    return found
