"""The responses about runs."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import Meta

from headrace.schemas.common import Row, Time
from headrace_engine.workflow.lifecycle import State


class Parent(TypedDict):
    """The `<start>` stage that made a run, and the event that it made the run for."""

    run: str
    activity: str
    workflow: str
    event: Row


class Wait(TypedDict):
    """What a run is waiting for."""

    kind: str
    name: str


# The call syntax allows a key that is a Python keyword.
StageRows = TypedDict(
    "StageRows",
    {"in": int, "added": int, "out": int, "removed": int, "dead_lettered": int, "in_flight": int},
)
StageRows.__doc__ = "in + added = out + removed + dead_lettered + in_flight."


class Activity(TypedDict):
    """A step of a run. A pipeline has `read` and `lag`. A stage has the properties after those two."""

    id: str
    kind: str
    state: Literal["pending", "running", "finished", "failed"]
    calls: int
    failures: int
    retries: int
    failovers: int
    alternatives: int
    skips: int
    reused: int
    read: NotRequired[int]
    lag: NotRequired[int | None]
    rows: NotRequired[StageRows]
    emitted: NotRequired[int]
    absent_columns: NotRequired[list[str]]
    too_old: NotRequired[int]
    from_future: NotRequired[int]
    partitions: NotRequired[list[str | None]]


class RunError(TypedDict):
    """The first cause of a failure. `later` is how the handler's last attempt failed."""

    kind: str
    activity: str | None
    message: str
    hint: str
    turn: list[int]
    attempt: int
    service: str | None
    endpoint: str | None
    status: int | None
    name: str | None
    value: Any
    key: Annotated[str | None, Meta(description="The Idempotency-Key of the call that failed.")]
    outcome: Annotated[
        Literal["unknown", "applied"] | None,
        Meta(description="Null if the service is known not to have applied the call."),
    ]
    later: "RunError | None"


class Run(TypedDict):
    """A run, with its variables and the progress of its activities."""

    id: str
    name: str
    document: Annotated[str, Meta(description="A hash of its present document.")]
    state: State
    started: Time
    parent: Parent | None
    waiting_for: Wait | None
    variables: dict[str, Any]
    activities: list[Activity]
    checkpoints: list[str]
    has_rules: bool
    error: RunError | None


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


class Attempt(TypedDict):
    """One call to a service."""

    time: Time
    run: str
    activity: str
    turn: str
    attempt: int
    service: str | None
    endpoint: str | None
    duration_s: float
    outcome: Annotated[str, Meta(description="ok, reused, or the kind of its error.")]
    message: str | None


class HandlerStep(TypedDict):
    """One step that an activity's error handler took."""

    time: Time
    activity: str
    turn: str
    step: str


class AttemptList(TypedDict):
    """A run's latest calls, and the latest steps of its error handlers."""

    attempts: list[Attempt]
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
