"""The endpoints that have been registered, their leases, and the URLs that a document may call."""

import asyncio
from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct
from yarl import URL

from headrace.node.errors import RequestError, vet_name
from headrace.node.news import News
from headrace_broker.broker import Broker
from headrace_broker.calls import Endpoint
from headrace_broker.faults import FailedError
from headrace_dscl.declare import SPAN
from headrace_engine.place import Place
from headrace_engine.runs import UnknownError


class Registration(Struct, forbid_unknown_fields=True):
    url: Annotated[str, Meta(max_length=2000)]
    ttl: Annotated[
        str | None, Meta(description="It lives this long after each registration, as in 10s.")
    ] = None
    health: str | None = None
    labels: dict[str, str | int | float | bool] = {}
    capacity: Annotated[int, Meta(ge=1)] | None = None


class Endpoints:
    def __init__(self, broker: Broker, place: Place, news: News, allowed: Sequence[str]) -> None:
        """Each registration in the store gets one more lease."""
        self._broker, self._place, self._news, self._allowed = broker, place, news, allowed
        self._live: dict[tuple[str, str], Endpoint] = {}
        self._leases: dict[tuple[str, str], asyncio.TimerHandle] = {}
        broker.open, broker.allows = True, self.allows
        for service, members in list(place.children.items()):
            for name in list(members.values):
                if registration := members.get(name, Registration):
                    self.register(service, name, registration)

    def register(self, service: str, name: str, registration: Registration) -> None:
        key = vet_name("service", service), vet_name("endpoint", name)
        ttl_s = None if registration.ttl is None else SPAN.parse(registration.ttl)
        if (
            key not in self._live
            or self._place.child(service).get(name, Registration) != registration
        ):
            if _parsed(registration.url).password:
                raise RequestError(
                    "the URL has a password, and registrations are stored; leave it out"
                )
            try:
                endpoint = self._broker.provide(service, registration.url)
            except FailedError as error:
                raise RequestError(f"url: {error.fault.message}; {error.fault.hint}") from None
            if key in self._live:
                self._broker.registry.remove(service, self._live[key])
            self._live[key] = endpoint
            self._place.child(service).set(name, registration)
            self._news.tell(
                "endpoint",
                {"service": service, "id": name, "url": endpoint.address, "state": "registered"},
            )
        if lease := self._leases.pop(key, None):
            lease.cancel()
        if ttl_s:
            self._leases[key] = asyncio.get_running_loop().call_later(
                ttl_s, self.remove, *key, "expired"
            )

    def remove(self, service: str, name: str, why: str = "removed") -> None:
        if (endpoint := self._live.pop((service, name), None)) is None:
            raise UnknownError(f"the service {service!r} has no endpoint {name!r}")
        if lease := self._leases.pop((service, name), None):
            lease.cancel()
        self._broker.registry.remove(service, endpoint)
        self._place.child(service).drop(name)
        self._news.tell(
            "endpoint", {"service": service, "id": name, "url": endpoint.address, "state": why}
        )

    def listing(self) -> list[dict[str, Any]]:
        return [
            {"service": service, "id": name, "url": endpoint.address}
            for (service, name), endpoint in sorted(self._live.items())
        ]

    def allows(self, url: str) -> bool:
        """Whether a URL is at or under an allowed one, or at a registered endpoint."""
        target = _parsed(url)
        return (
            target.is_absolute()
            and ".." not in target.path.split("/")
            and any(
                (base.scheme, base.host, base.port) == (target.scheme, target.host, target.port)
                and (target.path + "/").startswith(base.path.rstrip("/") + "/")
                for base in map(
                    _parsed,
                    [*self._allowed, *(endpoint.address for endpoint in self._live.values())],
                )
            )
        )

    def close(self) -> None:
        for lease in self._leases.values():
            lease.cancel()


def _parsed(url: str) -> URL:
    try:
        return URL(url)
    except ValueError:
        return URL()
