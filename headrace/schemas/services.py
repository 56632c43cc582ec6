"""The responses about services and their endpoints."""

from typing import TypedDict

from headrace_broker.survey import EndpointReport, ServiceReport


class ServiceList(TypedDict):
    """The services and their endpoints."""

    services: list[ServiceReport]
    endpoints: list[EndpointReport]


class Registered(TypedDict):
    """The endpoint that a request acted on."""

    service: str
    id: str


class Drained(Registered):
    """An endpoint that gets no new calls, and how many of its calls are still in flight."""

    in_flight: int
