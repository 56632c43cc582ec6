"""The responses about runs. A run itself is a `RunView`, from the engine's workflow/view.py."""

from typing import Annotated, Any, TypedDict

from msgspec import Meta

from headrace.schemas.common import Time
from headrace_engine.workflow.history import AttemptEvent, HandlerStep
from headrace_engine.workflow.lifecycle import State


class RunSummary(TypedDict):
    """A run as the list of runs shows it."""

    id: str
    name: str
    state: State
    started: Time
    ended: Time | None
    parent: str | None


class RunPage(TypedDict):
    """One page of the list of runs."""

    runs: list[RunSummary]
    next: Annotated[str | None, Meta(description="The `before` of the next page.")]


class Resumed(TypedDict):
    """The ids of the runs that were resumed."""

    resumed: list[str]


class Cancelled(TypedDict):
    """The ids of the runs that were cancelled."""

    cancelled: list[str]


class Stopped(TypedDict):
    """The ids of the runs that were stopped."""

    stopped: list[str]


class Signalled(TypedDict):
    """The id of the run that received a signal or an exception."""

    run: str


class AttemptList(TypedDict):
    """A run's latest calls, and the latest steps of its error handlers."""

    attempts: list[AttemptEvent]
    handling: list[HandlerStep]


class VariableSource(TypedDict):
    """A variable's value, and the call that produced it."""

    value: Any
    activity: str | None
    inputs: dict[str, Any] | None
    service: str | None
    endpoint: str | None
    time: Time | None
    reused: bool


class Provenance(TypedDict):
    """Where the value of each of a run's variables came from."""

    variables: dict[str, VariableSource]
