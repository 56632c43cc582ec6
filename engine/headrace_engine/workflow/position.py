"""How a run's position is stored, and how a part of it is reset.

Each activity has entries in the state tree, named by a prefix from `StepKey` and the activity's id.
They are in the branch of the innermost loop iteration or workflow around the activity. A sequence
needs no cursor: it goes on after its last child that is marked as done.

So the position grows with the document, and not with the length of the run. As it is keyed by ids,
it also survives a change of the document.
"""

from headrace_dscl.checks import variables_written
from headrace_dscl.declare import within
from headrace_dscl.elements.activities import Activity, Call, Condition, Loop, Pipeline, Rules
from headrace_dscl.elements.common import Step
from headrace_dscl.elements.handlers import Alternative
from headrace_dscl.network import Network, digest
from headrace_engine.storage.keys import ScopeKey, StepKey, inherited_state_owner
from headrace_engine.storage.state_tree import StateTree

TRANSIENT_PREFIXES = (
    StepKey.DONE,
    StepKey.DEADLINE,
    StepKey.HANDLING,
    StepKey.FAILING,
    StepKey.PHASE,
    StepKey.ACTING,
)
"""The prefixes of the entries that are always dropped when an activity is reset."""


def reset_activity(
    step: Step, tree: StateTree, network: Network, renewed: frozenset[str] = frozenset()
) -> None:
    """Make an activity start afresh, for a retry or after its compensation.

    A pipeline keeps its progress, because what it has committed must happen only once. `renewed`
    are the variables that will have been set again by the time that the activity starts.
    """
    for prefix in TRANSIENT_PREFIXES:
        tree.drop(prefix + step.id)
    targets = {term.target for handler in step.handlers for term in within(handler, Alternative)}
    for target in targets:
        reset_workflow(target, f"{StepKey.INSTEAD}{target} {step.id}", tree, network)
    if isinstance(step, Call):
        reset_workflow(step.workflow, StepKey.INSIDE + step.id, tree, network)
    elif isinstance(step, Loop) and _holds_pipeline(step, network):
        for iteration_tree in list(tree.child(StepKey.INSIDE + step.id).walk()):
            for inner in step.body:
                reset_activity(inner, iteration_tree, network)
    elif isinstance(step, Loop):
        tree.drop(StepKey.INSIDE + step.id)
        # Unless its test starts over, the iterations that follow need new numbers.
        if not step.test or renewed.intersection(step.test.names):
            tree.drop(StepKey.AT + step.id)
    elif not isinstance(step, Pipeline):
        tree.drop(StepKey.AT + step.id)
        for part in step.steps():
            tree.drop(StepKey.AWAY + part.id)
            reset_activity(part, tree, network, renewed)
            renewed = renewed.union(variables_written(part))


def reset_workflow(name: str, key: str, tree: StateTree, network: Network) -> None:
    """Reset the call of a workflow whose position is in the branch `key`, if it has begun."""
    if key in tree.children and _holds_pipeline(network.workflows[name].composition, network):
        tree.children[key].drop(ScopeKey.ENTERED)
        reset_activity(network.workflows[name].composition, tree.children[key], network)
    else:
        tree.drop(key)


def _holds_pipeline(step: Step, network: Network) -> bool:
    return any(isinstance(part, Pipeline) for part in network.reach(step))


def chosen_branch(condition: Condition | Rules, tree: StateTree) -> tuple[Activity, ...] | None:
    """Return the branch that a block has chosen, or None if it has yet to choose.

    A branch is stored as the ids of its activities, so the choice survives a change to the tests.
    """
    ids = tree.get(StepKey.AT + condition.id, list)
    if ids is None:
        return None
    if not ids:
        return ()
    for body in condition.bodies():
        if any(activity.id in ids for activity in body):
            return body
    return None


def state_owner(run_id: str, pipeline: Pipeline, tree: StateTree, document: str) -> str:
    """Return the prefix of the owners of a pipeline's keyed state. `tree` is the pipeline's branch."""
    if pipeline.start == "last-run":
        return inherited_state_owner(document, pipeline.id)
    return f"{run_id}/{digest(tree.path.encode())[:16]}/"


def may_run(step: Step, leading: set[str], tree: StateTree, network: Network) -> bool:
    """Return whether a step of the run's own composition could still run one of some pipelines.

    `leading` is what `Network.leading_to` returns for those pipelines.
    """
    if step.id not in leading or StepKey.DONE + step.id in tree.values:
        return False
    alternatives = (part for handler in step.handlers for part in network.reach(handler))
    if isinstance(step, Pipeline | Loop | Call) or any(
        isinstance(part, Pipeline) for part in alternatives
    ):
        return True
    branch = chosen_branch(step, tree) if isinstance(step, Condition | Rules) else None
    children = step.steps() if branch is None else branch
    return any(may_run(child, leading, tree, network) for child in children)
