"""How a run's position is kept.

Each activity has entries named by a prefix and its id, in the place of the innermost turn or
workflow around it. A sequence needs none: it goes on after its last child that is done. So the
position is as large as the document, however long the run, and survives a change of the document.
"""

from headrace_dscl.checks import written
from headrace_dscl.declare import within
from headrace_dscl.elements.activities import Activity, Call, Condition, Loop, Pipeline, Rules
from headrace_dscl.elements.common import Step
from headrace_dscl.elements.handlers import Alternative
from headrace_dscl.network import Network, digest
from headrace_engine.storage.keys import KeyedStateOwner, ScopeKey, StepKey
from headrace_engine.storage.state_tree import StateTree

PASSING = (
    StepKey.DONE,
    StepKey.DEADLINE,
    StepKey.HANDLING,
    StepKey.FAILING,
    StepKey.PHASE,
    StepKey.ACTING,
)
"""What goes when it starts afresh."""


def forget(
    step: Step, tree: StateTree, network: Network, renewed: frozenset[str] = frozenset()
) -> None:
    """Make an activity start afresh. What a pipeline has committed happens once, so that stays.

    `renewed` are the variables that will have been set again by the time that it starts.
    """
    for prefix in PASSING:
        tree.drop(prefix + step.id)
    for target in {
        term.target for handler in step.handlers for term in within(handler, Alternative)
    }:
        forget_workflow(target, f"{StepKey.INSTEAD}{target} {step.id}", tree, network)
    if isinstance(step, Call):
        forget_workflow(step.workflow, StepKey.INSIDE + step.id, tree, network)
    elif isinstance(step, Loop) and _holds_pipeline(step, network):
        for turn in list(tree.child(StepKey.INSIDE + step.id).walk()):
            for inner in step.body:
                forget(inner, turn, network)
    elif isinstance(step, Loop):
        tree.drop(StepKey.INSIDE + step.id)
        # Unless its test starts over, the turns that follow are new ones, and need new numbers.
        if not step.test or renewed.intersection(step.test.names):
            tree.drop(StepKey.AT + step.id)
    elif not isinstance(step, Pipeline):
        tree.drop(StepKey.AT + step.id)
        for part in step.steps():
            tree.drop(StepKey.AWAY + part.id)
            forget(part, tree, network, renewed)
            renewed = renewed.union(written(part))


def forget_workflow(name: str, key: str, tree: StateTree, network: Network) -> None:
    """The same for the workflow, if any, whose place is `key`."""
    if key in tree.children and _holds_pipeline(
        composition := network.workflows[name].composition, network
    ):
        tree.children[key].drop(ScopeKey.ENTERED)
        forget(composition, tree.children[key], network)
    else:
        tree.drop(key)


def _holds_pipeline(step: Step, network: Network) -> bool:
    return any(isinstance(part, Pipeline) for part in network.reach(step))


def chosen_branch(condition: Condition | Rules, tree: StateTree) -> tuple[Activity, ...] | None:
    """A branch is remembered by its activities, which outlast a change to the tests."""
    ids = tree.get(StepKey.AT + condition.id, list)
    bodies = condition.bodies() if ids else ()
    return (
        ()
        if ids == []
        else next((body for body in bodies if any(a.id in (ids or ()) for a in body)), None)
    )


def state_owner(run_id: str, pipeline: Pipeline, tree: StateTree, document: str) -> str:
    """What the owners of a pipeline's cells begin with. `place` is the pipeline's own."""
    heritable = pipeline.start == "last-run"
    name = f"{document}\n{pipeline.id}" if heritable else tree.path
    return f"{KeyedStateOwner.INHERITED if heritable else run_id}/{digest(name.encode())[:16]}/"


def may_run(step: Step, leading: set[str], tree: StateTree, network: Network) -> bool:
    """Whether a step of the run's own composition could still run one of some pipelines.

    `leading` is what `Network.leading_to` gives for those.
    """
    if step.id not in leading or StepKey.DONE + step.id in tree.values:
        return False
    alternatives = (part for handler in step.handlers for part in network.reach(handler))
    if isinstance(step, Pipeline | Loop | Call) or any(
        isinstance(part, Pipeline) for part in alternatives
    ):
        return True
    branch = chosen_branch(step, tree) if isinstance(step, Condition | Rules) else None
    return any(
        may_run(inner, leading, tree, network)
        for inner in (step.steps() if branch is None else branch)
    )
