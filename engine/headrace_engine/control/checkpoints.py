"""A checkpoint is a copy of a run's position and variables."""

from typing import TYPE_CHECKING

from msgspec import Raw

from headrace_engine.control.position import ACTING, ACTS, AWAY, DEADLINE, DEEDS, HANDLING, WAIVES

if TYPE_CHECKING:
    from headrace_engine.run import Run

_CHECKPOINTS, _DEEDS_THEN = "checkpoints", "deeds at checkpoints"
_LEFT_OUT = ACTING, AWAY, DEADLINE, HANDLING, WAIVES
"""So that an activity whose handler keeps one is attempted anew, and blocks have all their time again."""


def _is_position(key: str) -> bool:
    """The rest, such as counts, signals and what there is to compensate, has happened for good."""
    return (":" in key or key.startswith("$")) and not key.startswith(ACTS)


def keep(name: str, run: "Run") -> None:
    def wanted(key: str, is_outermost: bool) -> bool:
        return (_is_position(key) or not is_outermost) and not key.startswith(_LEFT_OUT)

    run.place.child(_CHECKPOINTS).set(name, run.place.dump(wanted))
    run.place.child(_DEEDS_THEN).set(name, run.place.get(DEEDS, int) or 0)


def discard_since(deed: int, run: "Run") -> None:
    """That deed is being undone, so a position in which it is done is no longer true."""
    for name in names(run):
        if (run.place.child(_DEEDS_THEN).get(name, int) or 0) >= deed:
            run.place.child(_CHECKPOINTS).drop(name)


def names(run: "Run") -> list[str]:
    return sorted(getattr(run.place.children.get(_CHECKPOINTS), "values", ()))


def restore(name: str, run: "Run") -> None:
    for key in filter(_is_position, [*run.place.values, *run.place.children]):
        run.place.drop(key)
    run.place.restore(run.place.child(_CHECKPOINTS).get(name, dict[str, Raw]) or {})
