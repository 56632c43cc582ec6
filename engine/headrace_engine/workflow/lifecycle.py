"""A run's life cycle."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Final, Literal


class State(StrEnum):
    INITIALISED = "initialised"
    RUNNING = "running"
    WAITING = "waiting"
    """Parked: it is on disk alone until its time or a signal comes."""
    STOPPING = "stopping"
    STOPPED = "stopped"
    FINISHED = "finished"
    FAILED = "failed"
    CANCELLED = "cancelled"


Event = Literal["start", "resume", "wake", "park", "stop", "halt", "finish", "fail", "cancel"]

_ENDINGS: Final[Mapping[Event, State]] = {
    "finish": State.FINISHED,
    "fail": State.FAILED,
    "cancel": State.CANCELLED,
}
TRANSITIONS: Final[Mapping[State, Mapping[Event, State]]] = {
    State.INITIALISED: {"start": State.RUNNING, "cancel": State.CANCELLED},
    # A run that is found running has lost its process, and is woken.
    State.RUNNING: {
        "wake": State.RUNNING,
        "park": State.WAITING,
        "stop": State.STOPPING,
        **_ENDINGS,
    },
    State.WAITING: {"wake": State.RUNNING, "stop": State.STOPPED, "cancel": State.CANCELLED},
    State.STOPPING: {"halt": State.STOPPED, **_ENDINGS},
    State.STOPPED: {"resume": State.RUNNING, "cancel": State.CANCELLED},
    State.FAILED: {"resume": State.RUNNING, "cancel": State.CANCELLED},
    State.FINISHED: {},
    State.CANCELLED: {},
}
AT_REST: Final = (State.STOPPED, State.FINISHED, State.FAILED, State.CANCELLED)
EXECUTING: Final = (State.RUNNING, State.STOPPING)
"""A run in one of these states has a task, unless its process has ended abruptly."""
STARTING_EVENTS: Final[tuple[Event, ...]] = ("start", "resume", "wake")
ENDED: Final = (State.FINISHED, State.CANCELLED)


class ConflictError(Exception):
    """The present state of things forbids what was asked."""


def advance(state: State, event: Event) -> State:
    if event not in TRANSITIONS[state]:
        raise ConflictError(f"cannot {event} a run that is {state}")
    return TRANSITIONS[state][event]
