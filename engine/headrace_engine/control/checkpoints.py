"""A checkpoint is a copy of a run's position and variables."""

from typing import TYPE_CHECKING

from msgspec import Raw

from headrace_engine.control.position import ACTING, ACTS, AWAY, DEADLINE, HANDLING

if TYPE_CHECKING:
    from headrace_engine.run import Run

_CHECKPOINTS = "checkpoints"
_LEFT_OUT = ACTING, AWAY, DEADLINE, HANDLING
"""So that an activity whose handler keeps one is attempted anew, and blocks have all their time again."""


def _is_position(key: str) -> bool:
    """The rest, such as counts, signals and what there is to compensate, has happened for good."""
    return (":" in key or key.startswith("$")) and not key.startswith(ACTS)


def keep(name: str, run: "Run") -> None:
    def wanted(path: list[str]) -> bool:
        return _is_position(path[0]) and not any(key.startswith(_LEFT_OUT) for key in path)

    run.place.child(_CHECKPOINTS).set(name, run.place.dump(wanted))


def names(run: "Run") -> list[str]:
    return sorted(getattr(run.place.children.get(_CHECKPOINTS), "values", ()))


def restore(name: str, run: "Run") -> None:
    for key in filter(_is_position, [*run.place.values, *run.place.children]):
        run.place.drop(key)
    run.place.restore(run.place.child(_CHECKPOINTS).get(name, dict[str, Raw]) or {})
