"""The shapes of the API's answers, from which the OpenAPI document takes its schemas.

They only describe: routes answer with plain dictionaries, and a test holds those to the schemas.
Every object is open to more properties. One that may be left out is `Omittable`.
"""

from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from msgspec import UNSET, Meta, Struct, UnsetType, field

from headrace.schemas.server import Scope

_T = TypeVar("_T")
Omittable: TypeAlias = _T | UnsetType
Time = Annotated[str, Meta(extra_json_schema={"format": "date-time"})]
Row = dict[str, Any]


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
