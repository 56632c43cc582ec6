"""The static checks of checkpoints, rollbacks and compensation.

A checkpoint saves one position of a run, so it cannot stand in concurrent branches, a pipeline or a
compensation. A rollback cannot go back over a pipeline, whose committed output stays. A stage's
handler acts on rows, so it cannot change the run.
"""

from collections.abc import Callable, Iterator

from headrace_dscl.declare import Element, within
from headrace_dscl.elements.activities import Checkpoint, Compensation, Loop, Parallel, Pipeline
from headrace_dscl.elements.document import Document
from headrace_dscl.elements.handlers import (
    AssignTerm,
    CallTerm,
    CheckpointTerm,
    Compensate,
    Rollback,
)
from headrace_dscl.errors import Problem, suggest

Reach = Callable[[Element, bool], Iterator[Element]]
"""The type of `Network.reach`."""
_AnyCheckpoint = Checkpoint | CheckpointTerm


def check_recovery(document: Document, reach: Reach) -> Iterator[Problem]:
    """Yield a problem for each use of recovery that would have no clear meaning."""
    checkpoints = [part for part in document.walk() if isinstance(part, _AnyCheckpoint)]
    yield from _check_stage_handlers(document)
    if checkpoints:
        yield from _check_checkpoints(document, reach)
    yield from _check_rollbacks(document, [part.name for part in checkpoints], reach)


def _check_stage_handlers(document: Document) -> Iterator[Problem]:
    for pipeline in within(document, Pipeline):
        for part in (inner for stage in pipeline.stages for inner in stage.walk()):
            if isinstance(part, AssignTerm | Compensate | Rollback) or (
                isinstance(part, CallTerm) and part.results
            ):
                message = f"this <{part.xml_name()}> would change the run from inside a pipeline"
                yield Problem(
                    part.line, message, "a stage's handler acts on rows; move it to the <pipeline>"
                )


def _check_checkpoints(document: Document, reach: Reach) -> Iterator[Problem]:
    for block in document.walk():
        for step in _steps_without_one_position(block):
            for part in reach(step, False):
                if isinstance(part, _AnyCheckpoint):
                    message = f"inside the <{block.xml_name()}> on line {block.line}, a run has no one position to keep"
                    yield Problem(part.line, message, "put the checkpoint before or after that")


def _steps_without_one_position(block: Element) -> tuple[Element, ...]:
    """Return a block's steps if a run has no single position while it is in that block."""
    if isinstance(block, Pipeline):
        return block.stages
    if isinstance(block, Parallel | Compensation):
        return block.body
    if isinstance(block, Loop) and block.concurrency > 1:
        return block.body
    return ()


def _check_rollbacks(document: Document, checkpoints: list[str], reach: Reach) -> Iterator[Problem]:
    for term in within(document, Rollback):
        if term.to not in checkpoints:
            hint = suggest(term.to, checkpoints, "add a <checkpoint>")
            yield Problem(term.line, f"no checkpoint is named {term.to!r}", hint)
        for pipeline in pipelines_after(term.to, document, reach):
            message = f"this would go back over the pipeline on line {pipeline.line}, and what that has committed stays"
            yield Problem(term.line, message, "put the checkpoint after the pipeline")


def pipelines_after(checkpoint: str, document: Document, reach: Reach) -> set[Pipeline]:
    """Return the pipelines that a rollback to this checkpoint might go back over."""
    targets = [p for p in document.walk() if isinstance(p, _AnyCheckpoint) and p.name == checkpoint]
    found = set[Pipeline]()
    for flow in document, *document.workflows:
        handlers = flow.composition.handlers
        is_after = any(target in reach(h, False) for h in handlers for target in targets)
        for step in *flow.composition.body, *handlers:
            reached = list(reach(step, False))
            is_after = is_after or any(target in reached for target in targets)
            if is_after:
                found |= {part for part in reached if isinstance(part, Pipeline)}
    return found
