"""Finds the steps of a run whose state would not survive a change of its document."""

from collections import defaultdict
from collections.abc import Iterator

from headrace_dscl.declare import within
from headrace_dscl.elements.activities import Loop, Parallel, Pipeline, Sequence
from headrace_dscl.elements.common import Step
from headrace_dscl.network import Network, fingerprint, layout_digest
from headrace_engine.storage.keys import StepKey
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.workflow.lifecycle import State
from headrace_engine.workflow.position import TRANSIENT_PREFIXES
from headrace_engine.workflow.run import Run

STATE_PREFIXES = *TRANSIENT_PREFIXES, StepKey.AT, StepKey.INSIDE
"""The prefixes of the keys under which a step has state in its run's position."""
_NOT_IDENTIFYING = "id", "handlers", "timeout", "requirements", "explanations", "compensation"


def steps_with_state(run: Run) -> list[tuple[StateTree, Step]]:
    """Return each step that has state, after the branch of the run's position that has it."""
    steps = run.network.steps
    found = []
    for tree in run.tree.walk():
        keys = [*tree.values, *tree.children]
        ids = {key.partition(":")[2] for key in keys if key.startswith(STATE_PREFIXES)}
        found += [(tree, steps[step_id]) for step_id in sorted(ids & steps.keys())]
    return found


def conflicts(run: Run, new: Network) -> dict[str, str]:
    """Return, by the id of each step that would lose or mix up its state, the reason in words."""
    reordered = set(_reordered(run.network, new))
    found = {}
    for tree, step in steps_with_state(run):
        if step.id in reordered:
            found[step.id] = (
                f"{step.id!r} would take the state of a neighbour that says much the same "
                f'(give it activityID="{step.id}")'
            )
        if StepKey.DONE + step.id in tree.values:
            continue
        if isinstance(step, Loop) and not isinstance(new.steps.get(step.id), Loop):
            found[step.id] = (
                f"the loop {step.id!r} is under way, and would start again (keep its activityID)"
            )
        if isinstance(step, Pipeline):
            found.update(_dropped_calls(run, tree.child(StepKey.INSIDE + step.id), new))
            for part in within(step, Step):
                if _loses_state(run, part, new.steps.get(part.id)):
                    found[part.id] = f"the <{part.xml_name()}> {part.id!r} would lose its state"
    return found


def _loses_state(run: Run, old: Step, new: Step | None) -> bool:
    """Whether a pipeline or a stage has state that its new version could not go on from."""
    rows = run.history.counters(old.id).rows
    if not (old.keeps_state and rows and rows.entered):
        return False
    if new is None:
        return not old.raises_alerts  # An alert that is removed is resolved, and needs no state.
    return type(new) is not type(old) or layout_digest(new) != layout_digest(old)


def _dropped_calls(run: Run, tree: StateTree, new: Network) -> Iterator[tuple[str, str]]:
    """Under another id, a stage would send rows that may have been applied with another key."""
    from headrace_engine.streaming.open_calls import in_flight  # It imports Arrow.

    for stage, call in in_flight(tree):
        # A call that is merely under way finishes before the change is made.
        is_under_way = call.outcome == "sent" and run.state is State.RUNNING
        if stage not in new.steps and not is_under_way:
            reason = (
                f"{stage!r} has a call whose outcome is unknown, and its rows would go out again "
                f'under another key (keep activityID="{stage}")'
            )
            yield stage, reason


def _reordered(old: Network, new: Network) -> Iterator[str]:
    """Yield the ids that would name another step afterwards.

    Steps with the same label and no activityID are numbered in order, which a change can upset.
    """
    afterwards = _by_label(new)
    for label, before in _by_label(old).items():
        after = afterwards[label]
        if len(before) <= 1 and len(after) <= 1:
            continue
        contents = set(after.values())
        for step_id, content in before.items():
            if after.get(step_id) != content and (len(after) != len(before) or content in contents):
                yield step_id


def _by_label(network: Network) -> dict[str, dict[str, str]]:
    """Return the fingerprints of a document's steps, by label and then by id."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for step_id, step in network.steps.items():
        if not isinstance(step, Sequence | Parallel):
            label = step_id.partition("#")[0]
            found[label][step_id] = fingerprint(step, _NOT_IDENTIFYING)
    return found
