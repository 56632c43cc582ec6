"""How a run's position is kept.

Each activity has entries named by a prefix and its id, in the place of the innermost turn or
workflow around it. A sequence needs none: it goes on after its last child that is done. So the
position is as large as the document, however long the run, and survives a change of the document.
"""

from headrace_dscl.elements.activities import Activity, Call, Condition, Loop, Pipeline
from headrace_dscl.elements.common import Step
from headrace_dscl.network import Network
from headrace_engine.place import Place

DONE = "done:"
AT = "at:"
"""How far it has come: a loop's turn, a condition's branch, a wait's end."""
INSIDE = "in:"
"""The place of a loop's turns, of a called workflow, or of a pipeline's batches."""
DEADLINE = "deadline:"
HANDLING = "handling:"
FAILING = "failing:"
"""The fault of a block whose other branches are still finishing their calls."""
INSTEAD = "instead:"
"""The place of a workflow that runs as its alternative."""
SNAPSHOT = "variables"
"""In a pipeline's place: the variables as they were when it started."""


def forget(step: Step, place: Place, network: Network, outermost: bool = True) -> None:
    """Make an activity start afresh. What a pipeline has committed happens once, so it stays."""
    if isinstance(step, Pipeline):
        return
    for prefix in DONE, DEADLINE, HANDLING, FAILING, INSTEAD:
        place.drop(prefix + step.id)
    # The variables keep what earlier turns did, so the turns that follow need numbers of their own.
    if not (outermost and isinstance(step, Loop) and step.test):
        place.drop(AT + step.id)
    if isinstance(step, Call):
        if inside := place.children.get(INSIDE + step.id):
            forget(network.workflows[step.workflow].composition, inside, network, False)
    else:
        place.drop(INSIDE + step.id)
    for inner in step.steps():
        forget(inner, place, network, False)


def chosen_branch(condition: Condition, place: Place) -> tuple[Activity, ...] | None:
    """A branch is remembered by its activities, which outlast a change to the tests."""
    ids = place.get(AT + condition.id, list)
    bodies = map(condition.body, range(len(condition.branches) + 1))
    return (
        ()
        if ids == []
        else next((body for body in bodies if any(a.id in (ids or ()) for a in body)), None)
    )


def may_write(step: Step, stream: str, place: Place, network: Network) -> bool:
    """Whether a step of the run's own composition could still add to a stream."""
    if stream not in network.feeds.get(step.id, ()) or DONE + step.id in place.values:
        return False
    alternatives = (part for handler in step.handlers for part in network.reach(handler))
    if isinstance(step, Pipeline | Loop | Call) or any(
        isinstance(part, Pipeline) for part in alternatives
    ):
        return True
    branch = chosen_branch(step, place) if isinstance(step, Condition) else None
    return any(
        may_write(inner, stream, place, network)
        for inner in (step.steps() if branch is None else branch)
    )
