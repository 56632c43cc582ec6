"""A run's life cycle."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Final, Literal


class State(StrEnum):
    INITIALISED = "initialised"
    RUNNING = "running"
    STOPPING = "stopping"
    STOPPED = "stopped"
    FINISHED = "finished"
    FAILED = "failed"


Event = Literal["go", "stop", "halt", "finish", "fail"]

TRANSITIONS: Final[Mapping[State, Mapping[Event, State]]] = {
    State.INITIALISED: {"go": State.RUNNING},
    # A run that is found running or stopping has lost its process, and may go on.
    State.RUNNING: {
        "go": State.RUNNING,
        "stop": State.STOPPING,
        "finish": State.FINISHED,
        "fail": State.FAILED,
    },
    State.STOPPING: {
        "go": State.RUNNING,
        "halt": State.STOPPED,
        "finish": State.FINISHED,
        "fail": State.FAILED,
    },
    State.STOPPED: {"go": State.RUNNING},
    State.FAILED: {"go": State.RUNNING},
    State.FINISHED: {},
}
