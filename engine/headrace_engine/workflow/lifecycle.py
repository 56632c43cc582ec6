"""A run's life cycle: its states, and the table of the events that move it between them."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Final, Literal


class State(StrEnum):
    """The state of a run, as it is stored and as users see it."""

    INITIALISED = "initialised"
    RUNNING = "running"
    WAITING = "waiting"
    """The run is parked: it is only on disk, until its timer ends or a signal comes."""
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
ACTIVE: Final = (State.RUNNING, State.WAITING)
"""A run in one of these states goes on by itself, with no command from an operator."""
UNFINISHED: Final = tuple(state for state in State if state not in ENDED)


class ConflictError(Exception):
    """A request is refused because of the present state of a run, a stream or the server."""


def advance(state: State, event: Event) -> State:
    """Return the state that follows an event, or raise `ConflictError`."""
    if event not in TRANSITIONS[state]:
        raise ConflictError(f"cannot {event} a run that is {state}")
    return TRANSITIONS[state][event]
