"""Exceptions that are raised in a run from outside. Each is stored until an activity takes it."""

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
    """Queue an exception for the last active step that handles it, or else for any activity."""
    if run.state in ENDED:
        raise ConflictError(f"cannot raise an exception in a run that is {run.state}")
    if len(run.raised) >= _WAITING_MAX:
        raise ConflictError(f"{_WAITING_MAX:,} exceptions are waiting already")
    active = {step for step, count in run.tracker.active.items() if count > 0}
    if run.parked:
        active.update(run.parked.active)
    takers = [
        step.id
        for step in run.network.steps.values()
        if step.id in active and not isinstance(step, Stage) and select(step.handlers, "external")
    ]
    target = takers[-1] if takers else ""
    _store(run, [*run.raised, Raised(name, storable(value), target)])


def first_for(run: Run, activity: str) -> Raised | None:
    """Return the first queued exception that this activity may take."""
    steps = run.network.steps
    for raised in run.raised:
        if raised.target not in steps or steps[activity] in run.network.reach(steps[raised.target]):
            return raised
    return None


def take(run: Run, activity: str) -> None:
    """Dequeue and raise the first exception that this activity may take, if there is one."""
    if first := first_for(run, activity):
        _store(run, [raised for raised in run.raised if raised is not first])
        message = first.name if first.value is None else f"{first.name}: {show(first.value, 200)}"
        raise FailedError(Fault("external", message, name=first.name, value=first.value))


def pass_on(run: Run, finished: str) -> None:
    """Let any activity take the exceptions that were meant for an activity that has ended."""
    if any(raised.target == finished for raised in run.raised):
        _store(
            run,
            [
                raised._replace(target="") if raised.target == finished else raised
                for raised in run.raised
            ],
        )
        run.park(0.0)  # Whatever is waiting has to look again.


def _store(run: Run, raised: list[Raised]) -> None:
    run.raised = raised
    run.tree.set(RunKey.RAISED, raised)
