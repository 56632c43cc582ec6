"""The responses about streams, queries and dead letters."""

from typing import Annotated, Any, NotRequired, TypedDict

from msgspec import Meta

from headrace_services.connectors.status import BindingStatus


class StreamSummary(TypedDict):
    """A stream as the list of streams shows it."""

    name: str
    events: int
    ended: bool
    own: Annotated[bool, Meta(description="Only Headrace writes to it.")]


class RetentionHold(TypedDict):
    """A run that needs an operator, and the events past their retention that are kept for it."""

    stream: str
    run: str
    document: str
    state: Annotated[str, Meta(description="failed, stopped, initialised or unreadable.")]
    events: int
    bytes: Annotated[int, Meta(description="About how much storage those events take.")]


class StreamList(TypedDict):
    """The streams, their bindings to connectors, and the runs that hold their retention back."""

    streams: list[StreamSummary]
    ties: list[BindingStatus]
    holds: list[RetentionHold]


class StreamField(TypedDict):
    """The name and the type of one field of a stream's events."""

    name: str
    type: str


class Stream(TypedDict):
    """A stream's size, the fields of its latest events, and the runs that hold its retention back."""

    name: str
    events: int
    ended: bool
    fields: list[StreamField]
    holds: list[RetentionHold]


class Ended(TypedDict):
    """The stream that was ended."""

    name: str
    ended: bool


class QueryResult(TypedDict):
    """The result of a query. `absent_columns` are columns that no event has had."""

    columns: list[str]
    rows: list[list[Any]]
    absent_columns: NotRequired[list[str]]


# The call syntax allows a key that is a Python keyword.
Cube = TypedDict("Cube", {"name": str, "from": str, "levels": list[str]})


class CubeList(TypedDict):
    """The cubes that documents have declared."""

    cubes: list[Cube]


class DeadLetter(TypedDict):
    """A record that could not be processed. `record` is a row, or the unreadable text."""

    id: str
    stream: str | None
    run: str | None
    activity: str | None
    reason: str
    record: Any
    decimals: NotRequired[str | None]
    header: NotRequired[str | None]
    record_base64: NotRequired[str | None]


class Replayed(TypedDict):
    """How many dead letters were replayed.

    `skipped` counts the letters that have nowhere to go, or that a service may have applied.
    """

    replayed: int
    skipped: NotRequired[int]


class Discarded(TypedDict):
    """How many dead letters were discarded."""

    discarded: int
