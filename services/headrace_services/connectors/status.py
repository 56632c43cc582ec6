"""The status of a connector binding, as the API shows it."""

from typing import Annotated, Literal, TypedDict

from msgspec import Meta


class Gap(TypedDict):
    """A point at which a source may have missed or repeated events.

    It is listed until its alert is resolved.
    """

    alert: str
    time: Annotated[str, Meta(extra_json_schema={"format": "date-time"})]
    message: str


class BindingStatus(TypedDict):
    """The binding of a stream to a connector. `behind` counts what a sink has yet to deliver."""

    stream: str
    way: Literal["source", "sink"]
    connector: str
    target: str | None
    state: str
    behind: int | None
    reason: str | None
    gaps: list[Gap]
