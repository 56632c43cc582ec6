"""The responses about alerts and channels."""

from typing import Annotated, Any, NotRequired, TypedDict

from msgspec import Meta

from headrace.schemas.common import Row, Time


class AlertEvent(TypedDict):
    """An event of the stream `alerts`."""

    id: str
    name: str
    state: Annotated[str, Meta(extra_json_schema={"enum": ["firing", "resolved", "notice"]})]
    key: Row
    severity: str
    message: str
    time: Time
    run: str | None
    # The server passes the row on as encoded JSON, so that its numbers keep all their digits.
    row: Annotated[Any, Meta(extra_json_schema={"type": ["object", "null"]})]


class AcknowledgedBy(TypedDict):
    """Who acknowledged an alert, and their note."""

    by: str
    note: str


class Alert(AlertEvent):
    """An alert. A firing alert has `muted_by`, `silence` and `acknowledged`; a past one `resolved`."""

    document: NotRequired[str | None]
    activity: NotRequired[str | None]
    to: NotRequired[list[str]]
    muted_by: NotRequired[str | None]
    silence: NotRequired[
        Annotated[str | None, Meta(description="The id of a silence that mutes it.")]
    ]
    acknowledged: NotRequired[AcknowledgedBy | None]
    resolved: NotRequired[Time | None]


class AlertList(TypedDict):
    """Alerts. `count` is how many match, whatever the limit. A list of resolved alerts has no counts."""

    alerts: list[Alert]
    count: NotRequired[int]
    firing: NotRequired[int]


class Series(TypedDict):
    """The values that an alert's condition reads, around the time at which the alert fired."""

    columns: list[str]
    rows: list[list[Any]]
    fired: Time


class Acknowledged(TypedDict):
    """The ids of the alerts that were acknowledged."""

    acknowledged: list[str]


class Resolved(TypedDict):
    """The ids of the alerts that were resolved."""

    resolved: list[str]


class Channel(TypedDict):
    """How delivery to a channel is going. `oldest` is when its first undelivered notice was queued."""

    name: str
    kind: str | None
    state: str
    reason: str | None
    undelivered: int
    oldest: Time | None
    sent: int


class ChannelList(TypedDict):
    """The channels to which alerts are delivered."""

    channels: list[Channel]


class Notice(AlertEvent):
    """An alert event that waits to be delivered to a channel."""

    webhook_id: str
    queued: Time


class NoticeList(TypedDict):
    """The notices that wait for one channel, oldest first."""

    notices: list[Notice]


class TestNotice(TypedDict):
    """The id of a test notice that has been queued."""

    notice: str
