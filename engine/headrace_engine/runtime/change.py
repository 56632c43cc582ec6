"""A new document, or new values, under a run that is not running. State carries over by id."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from msgspec import Struct

from headrace_dscl.declare import within
from headrace_dscl.elements.activities import Call, Loop, Parallel, Pipeline, Sequence
from headrace_dscl.elements.common import Step
from headrace_dscl.network import Network, fingerprint, layout_digest
from headrace_engine.engine import Engine
from headrace_engine.storage.keys import (
    PipelineKey,
    RunKey,
    ScopeKey,
    StepKey,
    inherited_state_owner,
)
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.workflow.alerting import Retirement
from headrace_engine.workflow.context import Environment
from headrace_engine.workflow.lifecycle import ConflictError, State
from headrace_engine.workflow.position import PASSING, state_owner
from headrace_engine.workflow.run import Run

_PREFIXES = *PASSING, StepKey.AT, StepKey.INSIDE


class Changed(Struct):
    """A run's last change."""

    time: float
    steps: list[str]
    values: list[str]
    source: bytes
    """Of the document before it."""


def edited_steps(old: Network, new: Network) -> list[str]:
    """Those that are new, or that themselves say something else."""
    inner = "id", "body", "stages", "handlers", "explanations", "compensation"
    return [
        name
        for name, step in new.steps.items()
        if name not in old.steps or fingerprint(step, inner) != fingerprint(old.steps[name], inner)
    ]


class LossError(ConflictError):
    """A change would lose state, or take one step's state for another's."""


class RereadError(ConflictError):
    """A reset would have a pipeline read its stream again, and add to its own earlier output."""

    code = "output_would_double"

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(
            f"the pipeline {pipeline.id!r} would read {pipeline.source!r} again, and add to all that "
            "it has written already; reset only its stages, or give --force to do so anyway"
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
            new = network.steps.get(old.id)
            if not isinstance(new, Pipeline) or new.source != old.source or new.start == "latest":
                continue
            keeps_offset = old is not step and old.start == new.start == "last-run"
            if not keeps_offset:
                raise RereadError(new)


def _has_read(environment: Environment, run: Run, pipeline: Pipeline) -> bool:
    rows = run.history.counters(pipeline.id).rows
    if rows and rows.entered:
        return True
    return inherited_state_owner(run.network.name, pipeline.id) in environment.inheritance.values


def compare(environment: Environment, run: Run, network: Network) -> Comparison:
    network = environment.rulebook.amended(network)
    old, new = ({step.id for step in n.activities} for n in (run.network, network))
    lost = dict(_conflicts(run, network))
    return Comparison(
        kept=sorted(old & new - lost.keys()),
        added=sorted(new - old),
        removed=sorted(old - new),
        lost=sorted(lost),
    )


def validate(environment: Environment, run: Run, network: Network, reset: Collection[str]) -> None:
    """Raise `LossError` if a change would lose or mix up state that is not to be reset."""
    if conflicts := [
        why
        for name, why in dict(_conflicts(run, environment.rulebook.amended(network))).items()
        if name not in reset
    ]:
        raise LossError("; ".join(conflicts))


def change(
    environment: Environment,
    run: Run,
    network: Network,
    values: Mapping[str, Any],
    reset: Collection[str] = (),
) -> None:
    validate(environment, run, network := environment.rulebook.amended(network), reset)
    steps = run.network.steps
    inner = {part.id for name in reset if name in steps for part in within(steps[name], Step)}
    retired = (run.network.alerts - network.alerts) | (run.network.alerts & inner)
    for tree, step in list(_marks(run)):
        _reset(environment, run, tree, step, {*reset, *retired})
    if retired:
        environment.alerts().retire(Retirement(run.id, run.network.family, frozenset(retired)))
    marks = list(_marks(run))
    before, after = run.network.document.declared, network.document.declared
    changed = {*values, *(name for name in after if after[name] != before.get(name))}
    if changed or network.digest != run.network.digest:
        edits = edited_steps(run.network, network)
        run.tree.set(
            RunKey.CHANGED, Changed(run.engine.now(), edits, sorted(changed), run.network.source)
        )
    run.adopt(network, values)
    own = {pipeline.id for pipeline in within(network.document.composition, Pipeline)}
    for tree, step in marks:
        # A plain block is as far as its children are, so one that holds others starts from theirs.
        if isinstance(step, Sequence | Parallel) and _contents(step) != _contents(
            network.steps.get(step.id)
        ):
            for prefix in StepKey.DONE, StepKey.DEADLINE, StepKey.HANDLING, StepKey.FAILING:
                tree.drop(prefix + step.id)
        if StepKey.AT + step.id in tree.values and _has_new_list(
            step, network.steps.get(step.id), changed
        ):
            tree.child(StepKey.INSIDE + step.id).set(ScopeKey.STALE, True)
        if step.id in own and (inside := tree.children.get(StepKey.INSIDE + step.id)):
            inside.set(
                PipelineKey.VARIABLES, {**(inside.get(PipelineKey.VARIABLES, dict) or {}), **values}
            )


def supersede(engine: Engine, environment: Environment, old: Network, new: Network) -> None:
    """Later runs have a new document. The alerts that it lacks resolve, and leave no state to inherit."""
    if retired := old.alerts - new.alerts:
        environment.alerts().retire(Retirement("", old.name, frozenset(retired)))
        for pipeline in old.pipelines:
            for name in retired if pipeline.start == "last-run" else ():
                _discard(
                    engine,
                    environment,
                    state_owner("", pipeline, environment.inheritance, old.name),
                    name,
                )


def _discard(engine: Engine, environment: Environment, owner: str, stage: str) -> None:
    engine.journal.clear_keyed_state(f"{owner}{stage}\n")
    environment.inheritance.child(owner).drop(stage)


def _has_new_list(old: Step, new: Step | None, changed: set[str]) -> bool:
    if not (isinstance(old, Loop) and isinstance(new, Loop) and new.over):
        return False
    return repr(new.over) != repr(old.over) or not changed.isdisjoint(new.over.names)


def _reset(
    environment: Environment, run: Run, tree: StateTree, step: Step, reset: Collection[str]
) -> None:
    if isinstance(step, Pipeline):
        owner = state_owner(run.id, step, tree.child(StepKey.INSIDE + step.id), run.network.name)
        for stage in within(step, Step):
            if stage.id in reset or step.id in reset:
                _discard(run.engine, environment, owner, stage.id)
                run.history.reset_counters(stage.id)
        if step.id in reset:
            environment.inheritance.drop(owner)
    if step.id in reset:
        for prefix in _PREFIXES:
            tree.drop(prefix + step.id)


def _marks(run: Run) -> Iterator[tuple[StateTree, Step]]:
    """Each step that has state, and where."""
    for tree in run.tree.walk():
        keys = [*tree.values, *tree.children]
        names = {key.partition(":")[2] for key in keys if key.startswith(_PREFIXES)}
        yield from (
            (tree, run.network.steps[name]) for name in sorted(names & run.network.steps.keys())
        )


def _contents(step: Step | None) -> set[str]:
    return (
        {inner.id for inner in within(step, Step) if not isinstance(inner, Sequence | Parallel)}
        if step
        else set()
    )


def _conflicts(run: Run, new: Network) -> Iterator[tuple[str, str]]:
    moved = set(_moved(run.network, new))
    for tree, old in _marks(run):
        name = old.id
        if name in moved:
            yield (
                name,
                f'{name!r} would take the state of a neighbour that says much the same (give it activityID="{name}")',
            )
        if StepKey.DONE + name in tree.values:
            continue
        if isinstance(old, Loop) and not isinstance(new.steps.get(name), Loop):
            yield (
                name,
                f"the loop {name!r} is under way, and would start again (keep its activityID)",
            )
        if isinstance(old, Pipeline):
            yield from _dropped_calls(run, tree.child(StepKey.INSIDE + name), new)
        for step in within(old, Step) if isinstance(old, Pipeline) else ():
            now = new.steps.get(step.id)
            kept = now and type(now) is type(step) and layout_digest(now) == layout_digest(step)
            expendable = step.raises_alerts and not now
            if (
                step.keeps_state
                and not (kept or expendable)
                and (rows := run.history.counters(step.id).rows)
                and rows.entered
            ):
                yield step.id, f"the <{step.xml_name()}> {step.id!r} would lose its state"


def _dropped_calls(run: Run, tree: StateTree, new: Network) -> Iterator[tuple[str, str]]:
    """Under another id, a stage would send rows that may have been applied with another key."""
    from headrace_engine.streaming.open_calls import in_flight  # It imports Arrow.

    for stage, call in in_flight(tree):
        # A call that is merely under way finishes before the change is made.
        is_under_way = call.outcome == "sent" and run.state is State.RUNNING
        if stage not in new.steps and not is_under_way:
            yield (
                stage,
                (
                    f"{stage!r} has a call whose outcome is unknown, and its rows would go out again "
                    f'under another key (keep activityID="{stage}")'
                ),
            )


def _moved(old: Network, new: Network) -> Iterator[str]:
    """Steps with the same label are told apart by their order, which a change can upset."""

    def lookalikes(network: Network) -> dict[str, dict[str, str]]:
        found: dict[str, dict[str, str]] = defaultdict(dict)
        for name, step in network.steps.items():
            if not isinstance(step, Sequence | Parallel):
                found[name.partition("#")[0]][name] = fingerprint(
                    step,
                    ("id", "handlers", "timeout", "requirements", "explanations", "compensation"),
                )
        return found

    afterwards = lookalikes(new)
    for label, before in lookalikes(old).items():
        after = afterwards[label]
        said = set(after.values())
        for name, was in before.items():
            if (
                max(len(before), len(after)) > 1
                and after.get(name) != was
                and (len(after) != len(before) or was in said)
            ):
                yield name
