"""Exceptions that are raised in a run from outside, until an activity takes them."""

from typing import Any

from headrace_broker.faults import FailedError, Fault
from headrace_dscl.elements.stages import Stage
from headrace_dscl.values import show, storable
from headrace_engine.storage.keys import RunKey
from headrace_engine.workflow.handlers import select
from headrace_engine.workflow.lifecycle import ENDED, ConflictError
from headrace_engine.workflow.run import Raised, Run

_WAITING_MAX = 1000


def add(run: Run, name: str, value: Any) -> None:
    """It is for the activity under way that has a handler for it, or else for any."""
    if run.state in ENDED:
        raise ConflictError(f"cannot raise an exception in a run that is {run.state}")
    if len(run.raised) >= _WAITING_MAX:
        raise ConflictError(f"{_WAITING_MAX:,} exceptions are waiting already")
    active = {*(run.parked.active if run.parked else ()), *+run.tracker.active}
    takers = [
        step.id
        for step in run.network.steps.values()
        if step.id in active and not isinstance(step, Stage) and select(step.handlers, "external")
    ]
    _keep(run, [*run.raised, Raised(name, storable(value), "".join(takers[-1:]))])


def first_for(run: Run, activity: str) -> Raised | None:
    steps = run.network.steps
    for one in run.raised:
        if one.target not in steps or steps[activity] in run.network.reach(steps[one.target]):
            return one
    return None


def take(run: Run, activity: str) -> None:
    """Raise the first that is for this activity, if any."""
    if first := first_for(run, activity):
        _keep(run, [one for one in run.raised if one is not first])
        message = first.name if first.value is None else f"{first.name}: {show(first.value, 200)}"
        raise FailedError(Fault("external", message, name=first.name, value=first.value))


def pass_on(run: Run, finished: str) -> None:
    if any(one.target == finished for one in run.raised):
        _keep(
            run, [one._replace(target="") if one.target == finished else one for one in run.raised]
        )
        run.park(0.0)  # Whatever is waiting has to look again.


def _keep(run: Run, raised: list[Raised]) -> None:
    run.raised = raised
    run.tree.set(RunKey.RAISED, raised)
