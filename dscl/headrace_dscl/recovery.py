"""Where checkpoints, rollbacks and compensation have no clear meaning."""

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
_Keeping = Checkpoint | CheckpointTerm


def check_recovery(document: Document, reach: Reach) -> Iterator[Problem]:
    parts = list(document.walk())
    for pipeline in within(document, Pipeline):
        for part in (inner for stage in pipeline.stages for inner in stage.walk()):
            if isinstance(part, AssignTerm | Compensate | Rollback) or (
                isinstance(part, CallTerm) and part.results
            ):
                message = f"this <{part.xml_name()}> would change the run from inside a pipeline"
                yield Problem(
                    part.line, message, "a stage's handler acts on rows; move it to the <pipeline>"
                )
    checkpoints = [part for part in parts if isinstance(part, _Keeping)]
    for block in parts if checkpoints else ():
        is_one_place = not (
            isinstance(block, Parallel | Pipeline | Compensation)
            or (isinstance(block, Loop) and block.concurrency > 1)
        )
        for step in (
            () if is_one_place else getattr(block, "body", None) or getattr(block, "stages", ())
        ):
            for part in reach(step, False):
                if isinstance(part, _Keeping):
                    message = f"inside the <{block.xml_name()}> on line {block.line}, a run has no one position to keep"
                    yield Problem(part.line, message, "put the checkpoint before or after that")
    for term in within(document, Rollback):
        if not any(part.name == term.to for part in checkpoints):
            hint = suggest(term.to, (part.name for part in checkpoints), "add a <checkpoint>")
            yield Problem(term.line, f"no checkpoint is named {term.to!r}", hint)
        for pipeline in pipelines_after(term.to, document, reach):
            message = f"this would go back over the pipeline on line {pipeline.line}, and what that has committed stays"
            yield Problem(term.line, message, "put the checkpoint after the pipeline")


def pipelines_after(checkpoint: str, document: Document, reach: Reach) -> set[Pipeline]:
    targets = [p for p in document.walk() if isinstance(p, _Keeping) and p.name == checkpoint]
    found = set[Pipeline]()
    for flow in document, *document.workflows:
        handlers = flow.composition.handlers
        is_after = any(target in reach(h, False) for h in handlers for target in targets)
        for step in *flow.composition.body, *handlers:
            reached = list(reach(step, False))
            is_after = is_after or any(target in reached for target in targets)
            found |= {part for part in reached if is_after and isinstance(part, Pipeline)}
    return found
