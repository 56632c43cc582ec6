"""The shapes of the API's answers, from which the OpenAPI document takes its schemas.

They only describe: routes answer with plain dictionaries, and a test holds those to the schemas.
Every object is open to more properties. One that may be left out is `Omittable`.
"""

from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from msgspec import UNSET, Meta, Struct, UnsetType, field

from headrace.api.tokens import Scope
from headrace_dscl.errors import Problem
from headrace_dscl.graph import Chart
from headrace_engine.workflow.lifecycle import State

_T = TypeVar("_T")
Omittable: TypeAlias = _T | UnsetType
Time = Annotated[str, Meta(extra_json_schema={"format": "date-time"})]
Row = dict[str, Any]


class ProblemDetails(Struct):
    """An error, as in RFC 9457. For a faulty document it has `problems`."""

    type: str
    title: str
    status: int
    detail: str
    problems: Omittable[list[Problem]] = UNSET


# The server


class Health(Struct):
    status: Literal["ok"]


class Nodes(Struct):
    """The URLs of the nodes. A server that is alone has no leader."""

    leader: str | None
    helpers: list[str]


class Token(Struct):
    id: str
    name: str
    scopes: list[Scope]


class NewToken(Token):
    token: str


class TokenList(Struct):
    tokens: list[Token]


class SignInLink(Struct):
    path: str


class Session(Struct):
    scopes: list[Scope]


class PipelineLag(Struct):
    """How many events a running pipeline has committed, and how many it has yet to."""

    run: str
    document: str
    id: str
    stream: str
    read: int
    lag: int


class Overview(Struct):
    runs: Annotated[dict[str, int], Meta(description="How many there are, by state.")]
    dead_letters: int
    pipelines: list[PipelineLag]


# Runs


class Parent(Struct):
    """The `<start>` stage that has made a run, and the event that it did so for."""

    run: str
    activity: str
    workflow: str
    event: Row


class Wait(Struct):
    kind: str
    name: str


class StageRows(Struct, kw_only=True):
    """in + added = out + removed + dead_lettered + in_flight."""

    entered: int = field(name="in")
    added: int
    out: int
    removed: int
    dead_lettered: int
    in_flight: int


class Activity(Struct):
    """A step of a run. A pipeline has `read` and `lag`, and a stage the properties after those."""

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
    read: Omittable[int] = UNSET
    lag: Omittable[int | None] = UNSET
    rows: Omittable[StageRows] = UNSET
    emitted: Omittable[int] = UNSET
    absent_columns: Omittable[list[str]] = UNSET
    too_old: Omittable[int] = UNSET
    from_future: Omittable[int] = UNSET
    partitions: Omittable[list[str | None]] = UNSET


class RunError(Struct):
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


class Run(Struct):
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


class RunSummary(Struct):
    id: str
    name: str
    state: State
    started: Time
    ended: Time | None
    parent: str | None


class RunPage(Struct):
    runs: list[RunSummary]
    next: Annotated[str | None, Meta(description="The `before` of the next page.")]


class Resumed(Struct):
    resumed: list[str]


class Cancelled(Struct):
    cancelled: list[str]


class Stopped(Struct):
    stopped: list[str]


class Signalled(Struct):
    run: str


class Attempt(Struct):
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


class HandlerStep(Struct):
    time: Time
    activity: str
    turn: str
    step: str


class AttemptList(Struct):
    attempts: list[Attempt]
    handling: list[HandlerStep]


class VariableSource(Struct):
    value: Any
    activity: str | None
    inputs: dict[str, Any] | None
    service: str | None
    endpoint: str | None
    time: Time | None
    reused: bool


class Provenance(Struct):
    variables: dict[str, VariableSource]


class Cause(Struct):
    type: str
    explanation: str
    suggestion: str
    kind: str | None
    run: str | None
    activity: str | None
    service: str | None
    evidence: dict[str, Any]
    brought_down: list[str]


class Diagnosis(Struct):
    """Causes that together explain all that has been seen."""

    causes: list[Cause]


class Diagnoses(Struct):
    diagnoses: list[Diagnosis]
    more: bool
    look_at: Annotated[str | None, Meta(description="What would tell them apart.")]


# Rules


class Cornerstone(Struct):
    """The case that a rule was added for, or the first that it decided."""

    run: str
    case: dict[str, Any]


class Difference(Struct):
    name: str
    case: Any
    cornerstone: Any


class LearnedRule(Struct):
    id: str
    activity: str
    xml: str


class RuleCase(Struct):
    """The variables that a run has put to its rules, and the tests that were true for them."""

    run: str
    activity: str
    time: Time
    case: dict[str, Any]
    conclusion: list[str]
    compared_with: list[str]
    cornerstone: Cornerstone | None
    differences: list[Difference]
    added: list[LearnedRule]


class AddedRule(Struct):
    id: str
    run: str
    xml: str


# Documents


class CheckResult(Struct):
    """A document with problems has no other property."""

    problems: list[Problem]
    name: Omittable[str] = UNSET
    variables: Omittable[list[str]] = UNSET
    graph: Omittable[Chart] = UNSET


class ApplyResult(Struct):
    """What was done, or in a dry run would be. The four lists hold the ids of activities."""

    document: str
    dry_run: bool
    action: Literal["started", "scheduled", "changed", "unchanged", "refused"]
    added: list[str]
    kept: list[str]
    removed: list[str]
    lost: list[str]
    run: str | None
    next_turn: Time | None
    notes: list[str]


class DocumentSummary(Struct):
    name: str
    run: str | None
    next_turn: Time | None


class DocumentList(Struct):
    documents: list[DocumentSummary]


class Document(Struct):
    name: str
    source: str
    values: dict[str, Any]


# Services


class Service(Struct):
    name: str
    endpoints: int
    in_flight: int
    queued: int
    note: str | None


class Endpoint(Struct):
    service: str
    id: str
    url: str
    source: str
    state: str
    reason: Annotated[str, Meta(description="Why it is or is not being chosen.")]
    operations: list[str] | None
    factory: str | None
    labels: dict[str, str | float | bool]
    capacity: int | None
    in_flight: int
    load: float | None
    latency_s: float | None
    calls: int
    failures: int


class ServiceList(Struct):
    services: list[Service]
    endpoints: list[Endpoint]


class Registered(Struct):
    service: str
    id: str


class Drained(Registered):
    in_flight: int


# Streams and queries


class StreamSummary(Struct):
    name: str
    events: int
    ended: bool
    own: Annotated[bool, Meta(description="Only Headrace writes to it.")]


class Gap(Struct):
    """A source may have missed or repeated events. It is listed until its alert is resolved."""

    alert: str
    time: Time
    message: str


class Tie(Struct):
    """The binding of a stream to a connector. `behind` counts what a sink has yet to deliver."""

    stream: str
    way: Literal["source", "sink"]
    connector: str
    target: str | None
    state: str
    behind: int | None
    reason: str | None
    gaps: list[Gap]


class StreamList(Struct):
    streams: list[StreamSummary]
    ties: list[Tie]


class StreamField(Struct):
    name: str
    type: str


class Stream(Struct):
    name: str
    events: int
    ended: bool
    fields: list[StreamField]


class Receipt(Struct):
    """How many events were stored, and how many records became dead letters."""

    accepted: int
    rejected: int


class Ended(Struct):
    name: str
    ended: bool


class QueryResult(Struct):
    columns: list[str]
    rows: list[list[Any]]
    absent_columns: Omittable[list[str]] = UNSET


class Cube(Struct, kw_only=True):
    name: str
    source: str = field(name="from")
    levels: list[str]


class CubeList(Struct):
    cubes: list[Cube]


class DeadLetter(Struct):
    """`record` is a row, or the text that could not be read."""

    id: str
    stream: str | None
    run: str | None
    activity: str | None
    reason: str
    record: Any
    header: Omittable[str | None] = UNSET
    record_base64: Omittable[str | None] = UNSET


class Replayed(Struct):
    """`skipped` counts those that have nowhere to go, or that a service may have applied."""

    replayed: int
    skipped: Omittable[int] = UNSET


class Discarded(Struct):
    discarded: int


# Alerts


class AlertEvent(Struct):
    """An event of the stream `alerts`."""

    id: str
    name: str
    state: Literal["firing", "resolved", "notice"]
    key: Row
    severity: str
    message: str
    time: Time
    run: str | None
    row: Row | None


class AcknowledgedBy(Struct):
    by: str
    note: str


class Alert(AlertEvent):
    """One that is firing has `muted_by` and `acknowledged`. One that has resolved says when."""

    document: Omittable[str | None] = UNSET
    activity: Omittable[str | None] = UNSET
    to: Omittable[list[str]] = UNSET
    muted_by: Omittable[str | None] = UNSET
    acknowledged: Omittable[AcknowledgedBy | None] = UNSET
    resolved: Omittable[Time | None] = UNSET


class AlertList(Struct):
    """`count` is how many match, whatever the limit. A list of resolves has no counts."""

    alerts: list[Alert]
    count: Omittable[int] = UNSET
    firing: Omittable[int] = UNSET


class Series(Struct):
    columns: list[str]
    rows: list[list[Any]]
    fired: Time


class Acknowledged(Struct):
    acknowledged: list[str]


class Resolved(Struct):
    resolved: list[str]


class StoredSilence(Struct, kw_only=True):
    """`from` and `until` are the time that it covers now or next."""

    id: str
    match: dict[str, str | int | bool | None]
    lasts: str = field(name="for")
    starts: Time
    schedule: str | None
    timezone: str
    by: str
    note: str
    active: bool
    since: Time = field(name="from")
    until: Time


class NewSilence(StoredSilence, kw_only=True):
    alerts: Annotated[int, Meta(description="How many firing alerts it matches.")]


class SilenceList(Struct):
    silences: list[StoredSilence]


class Channel(Struct):
    name: str
    kind: str | None
    state: str
    reason: str | None
    undelivered: int
    oldest: Time | None
    sent: int


class ChannelList(Struct):
    channels: list[Channel]


class Notice(AlertEvent):
    webhook_id: str
    queued: Time


class NoticeList(Struct):
    notices: list[Notice]


class TestNotice(Struct):
    notice: str


class RuleCounts(Struct):
    name: str
    fired: int
    resolved: int


class TrialResult(Struct):
    alerts: list[AlertEvent]
    rules: list[RuleCounts]
    events: Annotated[dict[str, int], Meta(description="How many were read, by stream.")]
    starts: Annotated[dict[str, int], Meta(description="How many runs would have started.")]
    absent_columns: list[str]
    dead_letters: int
    first_dead_letter: str | None
    error: str | None
