"""Hands a partly committed batch on to the next run, for a pipeline with `start="last-run"`.

The parts of a batch (`batch_parts.py`) change state that later runs inherit. So each part's commit
also copies the batch's plan and progress to beside the inherited position. A run that finds another
run's copy there goes on with that batch, as it would with its own after a crash.
"""

from typing import Any

from msgspec.structs import replace

from headrace_engine.storage.keys import PipelineKey
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.streaming.cuts import StageOutline
from headrace_engine.streaming.planner import BatchPlan, Position, batch_key
from headrace_engine.streaming.transaction import Progress

_KINDS: dict[str, Any] = {
    PipelineKey.PART_INPUT: bytes,
    PipelineKey.PROGRESS: Progress,
    PipelineKey.PART_SIZE: int,
    PipelineKey.REFUSED: bool,
}
"""What is copied. Replies are not, as another run's calls have other keys."""


def record(batch: StateTree, stages: list[StageOutline], inherited: StateTree) -> None:
    """Copy a batch of which a part is committing. `inherited` is the branch of the pipeline's state."""
    copy = inherited.child(PipelineKey.UNFINISHED)
    if copy.get(PipelineKey.BATCH_OF, str) != _name(batch):
        plan = batch.get(PipelineKey.PLAN, BatchPlan)
        assert plan
        copy.set(PipelineKey.BATCH_OF, _name(batch))
        copy.set(PipelineKey.PLAN, replace(plan, replays=[]))
    if copy.get(PipelineKey.STAGES, list[StageOutline]) != stages:
        copy.set(PipelineKey.STAGES, stages)
    _copy_progress(batch, copy)


def is_overtaken(pipeline: StateTree, position: Position, inherited: StateTree) -> bool:
    """Whether another run has committed parts from this position on, or has finished this run's."""
    copy = inherited.children.get(PipelineKey.UNFINISHED)
    if copy is None:
        return position.partly_until is not None
    batch = pipeline.children.get(batch_key(position.number))
    return batch is None or copy.get(PipelineKey.BATCH_OF, str) != _name(batch)


def take_over(pipeline: StateTree, position: Position, inherited: StateTree) -> None:
    """Make the batch that another run has left unfinished, if any, a pipeline's next batch."""
    copy = inherited.children.get(PipelineKey.UNFINISHED)
    plan = copy.get(PipelineKey.PLAN, BatchPlan) if copy else None
    if not (copy and plan):
        return
    plan = replace(
        plan,
        number=position.number,
        offset=position.offset,  # Retention may have moved it on.
        stop=max(plan.stop, position.offset),
        is_taken_over=True,
    )
    batch = pipeline.child(batch_key(position.number))
    batch.set(PipelineKey.PLAN, plan)
    _copy_progress(copy, batch)
    copy.set(PipelineKey.BATCH_OF, _name(batch))


def _name(tree: StateTree) -> str:
    return f"{tree.owner} {tree.path}"


def _copy_progress(source: StateTree, target: StateTree) -> None:
    for key, kind in _KINDS.items():
        value = source.get(key, kind)
        if value is not None and value != target.get(key, kind):
            target.set(key, value)
    for name in target.children.keys() - source.children.keys():
        target.drop(name)
    for name, branch in source.children.items():
        if name.startswith((PipelineKey.PARTS, PipelineKey.PART)):
            _copy_progress(branch, target.child(name))
