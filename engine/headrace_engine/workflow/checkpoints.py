"""Checkpoints: named copies of a run's position and variables, to which it can be rolled back.

A run needs no checkpoint to survive a crash. A checkpoint is made only where the document asks.
"""

from msgspec import Raw

from headrace_engine.storage.keys import RunKey, ScopeKey, StepKey
from headrace_engine.workflow.run import Run

_LEFT_OUT = StepKey.ACTING, StepKey.AWAY, StepKey.DEADLINE, StepKey.HANDLING, StepKey.WAIVES
"""Without these entries, a rollback restarts handlers and timeouts from their beginning."""


def _is_position(key: str) -> bool:
    """Return whether an entry of a run's root is rolled back.

    The other entries, such as counters, signals and compensation records, describe what has
    happened for good.
    """
    return (":" in key or key.startswith(ScopeKey.VARIABLE)) and not key.startswith(StepKey.ACTS)


def save(name: str, run: Run) -> None:
    """Save a checkpoint, in place of any other with this name."""

    def wanted(key: str, is_outermost: bool) -> bool:
        return (_is_position(key) or not is_outermost) and not key.startswith(_LEFT_OUT)

    run.tree.child(RunKey.CHECKPOINTS).set(name, run.tree.dump(wanted))
    run.tree.child(RunKey.COMPENSATIONS_AT_CHECKPOINTS).set(
        name, run.tree.get(RunKey.COMPENSATION_COUNT, int) or 0
    )


def discard_since(record: int, run: Run) -> None:
    """Drop the checkpoints saved since this compensation record, whose work is being undone."""
    for name in names(run):
        if (run.tree.child(RunKey.COMPENSATIONS_AT_CHECKPOINTS).get(name, int) or 0) >= record:
            run.tree.child(RunKey.CHECKPOINTS).drop(name)


def names(run: Run) -> list[str]:
    saved = run.tree.children.get(RunKey.CHECKPOINTS)
    return sorted(saved.values) if saved else []


def restore(name: str, run: Run) -> None:
    """Replace the run's position and variables with those of a checkpoint."""
    for key in filter(_is_position, [*run.tree.values, *run.tree.children]):
        run.tree.drop(key)
    run.tree.restore(run.tree.child(RunKey.CHECKPOINTS).get(name, dict[str, Raw]) or {})
    run.save()
