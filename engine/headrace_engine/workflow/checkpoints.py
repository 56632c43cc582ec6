"""A checkpoint is a copy of a run's position and variables."""

from msgspec import Raw

from headrace_engine.storage.keys import RunKey, ScopeKey, StepKey
from headrace_engine.workflow.run import Run

_LEFT_OUT = StepKey.ACTING, StepKey.AWAY, StepKey.DEADLINE, StepKey.HANDLING, StepKey.WAIVES
"""So that an activity whose handler keeps one is attempted anew, and blocks have all their time again."""


def _is_position(key: str) -> bool:
    """The rest, such as counts, signals and what there is to compensate, has happened for good."""
    return (":" in key or key.startswith(ScopeKey.VARIABLE)) and not key.startswith(StepKey.ACTS)


def keep(name: str, run: Run) -> None:
    def wanted(key: str, is_outermost: bool) -> bool:
        return (_is_position(key) or not is_outermost) and not key.startswith(_LEFT_OUT)

    run.tree.child(RunKey.CHECKPOINTS).set(name, run.tree.dump(wanted))
    run.tree.child(RunKey.COMPENSATIONS_AT_CHECKPOINTS).set(
        name, run.tree.get(RunKey.COMPENSATION_COUNT, int) or 0
    )


def discard_since(record: int, run: Run) -> None:
    """That deed is being undone, so a position in which it is done is no longer true."""
    for name in names(run):
        if (run.tree.child(RunKey.COMPENSATIONS_AT_CHECKPOINTS).get(name, int) or 0) >= record:
            run.tree.child(RunKey.CHECKPOINTS).drop(name)


def names(run: Run) -> list[str]:
    return sorted(getattr(run.tree.children.get(RunKey.CHECKPOINTS), "values", ()))


def restore(name: str, run: Run) -> None:
    for key in filter(_is_position, [*run.tree.values, *run.tree.children]):
        run.tree.drop(key)
    run.tree.restore(run.tree.child(RunKey.CHECKPOINTS).get(name, dict[str, Raw]) or {})
