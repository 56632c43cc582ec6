"""The responses about alerts, silences and channels."""

from typing import Literal, TypedDict

from headrace.schemas.common import Row, Time


class AlertEvent(TypedDict):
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
