"""The responses about documents: checking, applying and trying them."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import Meta

from headrace.schemas.alerts import AlertEvent
from headrace.schemas.common import Time
from headrace_dscl.errors import Problem
from headrace_dscl.graph import Chart


class CheckResult(TypedDict):
    """The result of checking a document. If there are problems, it has no other property."""

    problems: list[Problem]
    name: NotRequired[str]
    variables: NotRequired[list[str]]
    graph: NotRequired[Chart]


class ShortenedRetention(TypedDict):
    """A stream whose retention a document shortens."""

    stream: str
    retain_s: float
    events: Annotated[int, Meta(description="The stored events that would expire sooner.")]


class ApplyResult(TypedDict):
    """What applying a document did, or in a dry run would do.

    `added`, `kept`, `removed` and `lost` hold the ids of activities.
    """

    document: str
    dry_run: bool
    action: Literal["started", "scheduled", "changed", "unchanged", "refused"]
    added: list[str]
    kept: list[str]
    removed: list[str]
    lost: list[str]
    shortened: list[ShortenedRetention]
    run: str | None
    next_turn: Time | None
    notes: list[str]


class DocumentSummary(TypedDict):
    """An applied document, with its run and the time at which it is next scheduled."""

    name: str
    run: str | None
    next_turn: Time | None


class DocumentList(TypedDict):
    """The documents that have been applied."""

    documents: list[DocumentSummary]


class Document(TypedDict):
    """A document as it was applied, with the values of its variables."""

    name: str
    source: str
    values: dict[str, Any]


class RuleCounts(TypedDict):
    """How often one alert rule fired and resolved in a trial."""

    name: str
    fired: int
    resolved: int


class TrialResult(TypedDict):
    """What a document would have done with the stored events."""

    alerts: list[AlertEvent]
    rules: list[RuleCounts]
    events: Annotated[dict[str, int], Meta(description="How many were read, by stream.")]
    starts: Annotated[dict[str, int], Meta(description="How many runs would have started.")]
    absent_columns: list[str]
    dead_letters: int
    first_dead_letter: str | None
    error: str | None
