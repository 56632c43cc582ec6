"""Gives a run that is not running a new document, or new values.

A run has no history to replay, only a position in which each step's state is under that step's id.
So a change swaps the document, and every step that keeps its id goes on from its state. It is
refused where state would be lost or would pass to another step (see `conflicts.py`), unless the
caller names those steps in `reset`, which discards their state.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from msgspec import Struct

from headrace_dscl.declare import within
from headrace_dscl.elements.activities import Call, Loop, Parallel, Pipeline, Sequence
from headrace_dscl.elements.common import Step
from headrace_dscl.elements.stages import InvokeStage
from headrace_dscl.network import Network, fingerprint
from headrace_engine.engine import Engine
from headrace_engine.runtime.conflicts import STATE_PREFIXES, conflicts, steps_with_state
from headrace_engine.storage.keys import (
    PipelineKey,
    RunKey,
    ScopeKey,
    StepKey,
    inherited_state_owner,
)
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.streaming import cuts
from headrace_engine.workflow.alerting import Retirement
from headrace_engine.workflow.context import Environment
from headrace_engine.workflow.lifecycle import ConflictError
from headrace_engine.workflow.position import state_owner
from headrace_engine.workflow.run import Run


class Changed(Struct):
    """A run's last change."""

    time: float
    steps: list[str]
    """The ids of the steps that it added or edited."""
    values: list[str]
    """The names of the variables that it set, or whose declarations it changed."""
    source: bytes
    """The document as it was before."""


def edited_steps(old: Network, new: Network) -> list[str]:
    """Return the ids of the steps that are new or edited. An edit to an inner step does not count."""
    inner = "id", "body", "stages", "handlers", "explanations", "compensation"
    return [
        name
        for name, step in new.steps.items()
        if name not in old.steps or fingerprint(step, inner) != fingerprint(old.steps[name], inner)
    ]


class LossError(ConflictError):
    """A change would discard a step's state, or hand it to a different step."""


class RereadError(ConflictError):
    """A reset or a new id would have a pipeline read its stream again, and add to its own earlier output."""

    code = "output_would_double"

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(
            f"the pipeline {pipeline.id!r} would read {pipeline.source!r} again, and add to all that "
            "it has written already; keep its activityID and reset only its stages, or give --force to do so anyway"
        )


class PartlyCommittedError(ConflictError):
    """A change concerns stages that a partly committed batch still needs (see `streaming/cuts.py`)."""

    code = "batch_partly_committed"

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"{reason}; try again when the batch has finished, or reset the pipeline. "
            "Later stages can be changed now"
        )


class Comparison(Struct, frozen=True):
    """The ids of the activities that a change would keep, add and remove, or lose the state of."""

    kept: list[str]
    added: list[str]
    removed: list[str]
    lost: list[str]


def refuse_rereading(
    environment: Environment, run: Run, network: Network, reset: Collection[str]
) -> None:
    """Raise `RereadError` if a reset would have a pipeline read the same events once more."""
    for name in reset:
        step = run.network.steps.get(name)
        # The position of a pipeline is inside that of a loop or a call, but beside a plain block's.
        if not isinstance(step, Pipeline | Loop | Call):
            continue
        for old in run.network.reach(step, started=False):
            if not (isinstance(old, Pipeline) and _has_read(environment, run, old)):
                continue
            for new in _successors(old, run.network, network):
                is_inherited = new.id == old.id and old.start == new.start == "last-run"
                keeps_offset = is_inherited and old is not step
                if new.start != "latest" and not keeps_offset:
                    raise RereadError(new)


def _successors(old: Pipeline, before: Network, after: Network) -> Iterator[Pipeline]:
    """Yield the pipelines that take over a pipeline's work, under its id or under a new one."""
    for new in after.pipelines:
        is_renamed = new.id not in before.steps and _destinations(new) & _destinations(old)
        if new.source == old.source and (new.id == old.id or is_renamed):
            yield new


def _destinations(pipeline: Pipeline) -> set[tuple[str, str]]:
    """Return the streams that a pipeline writes to, and the services that it calls."""
    steps = within(pipeline, Step)
    streams = {("stream", name) for step in steps for name in step.streams_written()}
    return streams | {("service", stage.service) for stage in within(pipeline, InvokeStage)}


def _has_read(environment: Environment, run: Run, pipeline: Pipeline) -> bool:
    rows = run.history.counters(pipeline.id).rows
    if rows and rows.entered:
        return True
    return inherited_state_owner(run.network.name, pipeline.id) in environment.inheritance.values


def _pipelines_under_way(
    run: Run, network: Network
) -> Iterator[tuple[StateTree, Pipeline, Pipeline]]:
    """Yield the branch of each pipeline that has begun, with its old and its new version."""
    for tree, old in steps_with_state(run):
        new = network.steps.get(old.id)
        inside = tree.children.get(StepKey.INSIDE + old.id)
        if inside and isinstance(old, Pipeline) and isinstance(new, Pipeline):
            yield inside, old, new


def unfinished_batch_refusal(run: Run, network: Network, reset: Collection[str]) -> str | None:
    """Return why a change must wait for a partly committed batch, if it must."""
    for tree, old, new in _pipelines_under_way(run, network):
        if any(cuts.cuts_in(tree)) and (
            reason := cuts.refusal(tree, cuts.outline(old), new, reset)
        ):
            return reason
    return None


def _drop_outdated_cuts(run: Run, network: Network, has_new_values: bool) -> None:
    """Have a batch that was cut, but has had no effects yet, pass the new stages from the first."""
    for tree, old, new in _pipelines_under_way(run, network):
        for cut in reversed(list(cuts.cuts_in(tree))):
            if not cut.has_effects and (
                has_new_values or cuts.obstacle(cut, cuts.outline(old), new)
            ):
                cut.drop()


def compare(environment: Environment, run: Run, network: Network) -> Comparison:
    network = environment.rulebook.amended(network)
    old = {step.id for step in run.network.activities}
    new = {step.id for step in network.activities}
    lost = conflicts(run, network)
    return Comparison(
        kept=sorted(old & new - lost.keys()),
        added=sorted(new - old),
        removed=sorted(old - new),
        lost=sorted(lost),
    )


def validate(environment: Environment, run: Run, network: Network, reset: Collection[str]) -> None:
    """Raise `ConflictError` if a change would lose or mix up state that is not to be reset."""
    found = conflicts(run, environment.rulebook.amended(network))
    reasons = [reason for step_id, reason in found.items() if step_id not in reset]
    if reasons:
        raise LossError("; ".join(reasons))
    if reason := unfinished_batch_refusal(run, network, reset):
        raise PartlyCommittedError(reason)


def change(
    environment: Environment,
    run: Run,
    network: Network,
    values: Mapping[str, Any],
    reset: Collection[str] = (),
) -> None:
    """Change a run, or raise `ConflictError` and leave it as it was."""
    network = environment.rulebook.amended(network)
    validate(environment, run, network, reset)

    retired = _retired_alerts(run.network, network, reset)
    for tree, step in steps_with_state(run):
        _reset(environment, run, tree, step, {*reset, *retired})
    if retired:
        environment.alerts().retire(
            Retirement(run.id, run.network.document_name, frozenset(retired))
        )

    before = run.network.document.declared
    after = network.document.declared
    variables = {*values, *(name for name in after if after[name] != before.get(name))}
    if variables or network.digest != run.network.digest:
        edits = edited_steps(run.network, network)
        record = Changed(run.engine.now(), edits, sorted(variables), run.network.source)
        run.tree.set(RunKey.CHANGED, record)

    _drop_outdated_cuts(run, network, has_new_values=bool(variables))
    remaining = steps_with_state(run)
    run.adopt(network, values)
    own_pipelines = {pipeline.id for pipeline in within(network.document.composition, Pipeline)}
    for tree, step in remaining:
        _adjust_position(tree, step, network.steps.get(step.id), variables)
        inside = tree.children.get(StepKey.INSIDE + step.id)
        if inside and step.id in own_pipelines:
            # A pipeline sees the variables as they were when it began, but for those set by hand.
            seen = inside.get(PipelineKey.VARIABLES, dict) or {}
            inside.set(PipelineKey.VARIABLES, {**seen, **values})
    run.save()


def supersede(engine: Engine, environment: Environment, old: Network, new: Network) -> None:
    """Give a document's later runs a new version: resolve the alerts that it lacks, and drop their state."""
    retired = old.alerts - new.alerts
    if not retired:
        return
    environment.alerts().retire(Retirement("", old.name, frozenset(retired)))
    for pipeline in old.pipelines:
        if pipeline.start == "last-run":
            owner = inherited_state_owner(old.name, pipeline.id)
            for stage_id in retired:
                discard_stage_state(engine, environment, owner, stage_id)


def _retired_alerts(old: Network, new: Network, reset: Collection[str]) -> set[str]:
    """Return the ids of the alert rules that are removed, or that are reset with what holds them."""
    reset_steps = [old.steps[step_id] for step_id in reset if step_id in old.steps]
    within_reset = {part.id for step in reset_steps for part in within(step, Step)}
    return (old.alerts - new.alerts) | (old.alerts & within_reset)


def _reset(
    environment: Environment, run: Run, tree: StateTree, step: Step, reset: Collection[str]
) -> None:
    """Discard the state of a step, or of its stages, as far as `reset` names them."""
    if isinstance(step, Pipeline):
        owner = state_owner(run.id, step, tree.child(StepKey.INSIDE + step.id), run.network.name)
        for stage in within(step, Step):
            if stage.id in reset or step.id in reset:
                discard_stage_state(run.engine, environment, owner, stage.id)
                run.history.reset_counters(stage.id)
        if step.id in reset:
            environment.inheritance.drop(owner)
    if step.id in reset:
        for prefix in STATE_PREFIXES:
            tree.drop(prefix + step.id)


def discard_stage_state(
    engine: Engine, environment: Environment, owner: str, stage_id: str
) -> None:
    """Delete one stage's keyed state, and the record of its layout. `owner` is its pipeline's."""
    engine.journal.clear_keyed_state(f"{owner}{stage_id}\n")
    environment.inheritance.child(owner).drop(stage_id)
    cuts.note_reset(environment.inheritance.child(owner), stage_id)


def _adjust_position(tree: StateTree, old: Step, new: Step | None, variables: set[str]) -> None:
    """Make a step's position fit its new version. `variables` are those that have changed."""
    # A plain block is as far as its children are, so one with other children starts from theirs.
    if isinstance(old, Sequence | Parallel) and _contents(old) != _contents(new):
        for prefix in StepKey.DONE, StepKey.DEADLINE, StepKey.HANDLING, StepKey.FAILING:
            tree.drop(prefix + old.id)
    if StepKey.AT + old.id in tree.values and _has_new_list(old, new, variables):
        tree.child(StepKey.INSIDE + old.id).set(ScopeKey.STALE, True)


def _has_new_list(old: Step, new: Step | None, variables: set[str]) -> bool:
    """Whether a loop's `over` has been edited, or depends on one of those variables."""
    if not (isinstance(old, Loop) and isinstance(new, Loop) and new.over):
        return False
    return repr(new.over) != repr(old.over) or not variables.isdisjoint(new.over.names)


def _contents(step: Step | None) -> set[str]:
    """Return the ids of the steps inside a block, apart from other plain blocks."""
    if step is None:
        return set()
    return {inner.id for inner in within(step, Step) if not isinstance(inner, Sequence | Parallel)}
