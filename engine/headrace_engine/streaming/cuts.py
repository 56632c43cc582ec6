"""What a partly committed batch requires of a new version of its pipeline.

A *cut* is the branch in which a batch goes on in parts from some stage (`batch_parts.py`). It holds
rows that have passed the earlier stages, whose own effects have yet to commit. So until the batch
has finished, the earlier stages must stay as they are, and the cut stage must stay right after them.
The cut stage may be edited in place, and all after it may change, as they may between two batches.

This module imports no Arrow, so that commands can use it.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from headrace_dscl.declare import within
from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.elements.stages import InvokeStage, Stage
from headrace_dscl.network import fingerprint
from headrace_engine.stages import StatefulStage
from headrace_engine.storage.keys import PipelineKey
from headrace_engine.storage.state_tree import StateTree


class StageOutline(NamedTuple):
    """What a cut must know about one outermost stage."""

    id: str
    form: str
    """All that decides whether it shares an operator with a neighbour (see `operator_chain.py`)."""
    content: str
    """Its fingerprint, without its handlers. It is empty if the stage has been reset since."""


class Cut(NamedTuple):
    """The branch of the parts from one stage on, and the branch that holds it."""

    stage: str
    parent: StateTree

    @property
    def tree(self) -> StateTree:
        return self.parent.children[PipelineKey.PARTS + self.stage]

    @property
    def has_effects(self) -> bool:
        """Whether a part has committed, or has made a call that a service may have applied."""
        for tree in self.tree.walk():
            open_calls = tree.children.get(PipelineKey.OPEN_CALLS)
            if PipelineKey.PROGRESS in tree.values or (open_calls and open_calls.values):
                return True
            if any(key.startswith(PipelineKey.REPLY) for key in tree.values):
                return True
        return False

    def drop(self) -> None:
        self.parent.drop(PipelineKey.PARTS + self.stage)


def cuts_in(tree: StateTree) -> Iterator[Cut]:
    """Yield the cuts below a branch, each before those of its own parts."""
    for parent in tree.walk():
        for key in parent.children:
            if key.startswith(PipelineKey.PARTS):
                yield Cut(key.removeprefix(PipelineKey.PARTS), parent)


def makes_calls(stages: Sequence[Stage]) -> bool:
    return any(call for stage in stages for call in within(stage, InvokeStage))


def needs_all_rows(stages: Sequence[Stage]) -> bool:
    return any(call.each == "all" for stage in stages for call in within(stage, InvokeStage))


def outline(pipeline: Pipeline) -> list[StageOutline]:
    return [
        StageOutline(stage.id, _form(stage), fingerprint(stage, ("handlers", "explanations")))
        for stage in pipeline.stages
    ]


def _form(stage: Stage) -> str:
    is_observer = isinstance(stage, StatefulStage) and stage.only_watches and not stage.handlers
    return f"{stage.xml_name()} {bool(stage.requirements)} {is_observer}"


def obstacle(
    cut: Cut, before: Sequence[StageOutline], new: Pipeline, reset: Collection[str] = ()
) -> str | None:
    """Return why a pipeline cannot go on from a cut that was made among the stages `before`, if so.

    An earlier stage that is in `reset` may be edited in place. That is the way forward if it fails.
    """
    ids = [stage.id for stage in before]
    if cut.stage not in ids:
        return None
    index = ids.index(cut.stage)
    after = outline(new)
    places = [(stage.id, stage.form) for stage in before[: index + 1]]
    if places != [(stage.id, stage.form) for stage in after[: index + 1]]:
        return "the stages up to that one must keep their places"
    if makes_calls([new.stages[index]]) or needs_all_rows(new.stages[index:]):
        return "the new stages could not take the rest in parts"
    for old, edited in zip(before[:index], after, strict=False):
        if old.content not in ("", edited.content) and old.id not in reset:
            return f"the earlier stage {old.id!r} may be edited only with --reset {old.id}"
    return None


def refusal(
    tree: StateTree, before: Sequence[StageOutline], new: Pipeline, reset: Collection[str] = ()
) -> str | None:
    """Return why a pipeline cannot finish the partly committed batch below a branch, if so."""
    if new.id in reset:
        return None
    for cut in cuts_in(tree):
        if cut.has_effects and (reason := obstacle(cut, before, new, reset)):
            return (
                f"the pipeline {new.id!r} has committed a part of a batch from {cut.stage!r} on, "
                f"and {reason}"
            )
    return None


def inherited_refusal(
    inherited: StateTree, new: Pipeline, reset: Collection[str] = ()
) -> str | None:
    """Like `refusal`, for the batch that a run has left in the branch of inherited state."""
    copy = inherited.children.get(PipelineKey.UNFINISHED)
    if copy is None:
        return None
    return refusal(copy, copy.get(PipelineKey.STAGES, list[StageOutline]) or [], new, reset)


def note_reset(inherited: StateTree, stage_id: str) -> None:
    """Let whichever run finishes an inherited batch have another version of a stage."""
    copy = inherited.children.get(PipelineKey.UNFINISHED)
    if copy and (stages := copy.get(PipelineKey.STAGES, list[StageOutline])):
        kept = [each._replace(content="") if each.id == stage_id else each for each in stages]
        copy.set(PipelineKey.STAGES, kept)
