"""The responses about services and their endpoints."""

from typing import Annotated, TypedDict

from msgspec import Meta


class Service(TypedDict):
    """A logical service: how many endpoints it has, and how many calls are in flight or queued."""

    name: str
    endpoints: int
    in_flight: int
    queued: int
    note: str | None


class Endpoint(TypedDict):
    """One endpoint of a service, as the load balancer sees it."""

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


class ServiceList(TypedDict):
    """The services and their endpoints."""

    services: list[Service]
    endpoints: list[Endpoint]


class Registered(TypedDict):
    """The endpoint that a request acted on."""

    service: str
    id: str


class Drained(Registered):
    """An endpoint that gets no new calls, and how many of its calls are still in flight."""

    in_flight: int
