"""Registrations and their leases, what the operator has drained, and the URLs that a document may call."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace
from yarl import URL

from headrace.node.errors import RequestError, validate_name
from headrace.node.event_bus import EventBus
from headrace_broker import survey
from headrace_broker.broker import Broker
from headrace_broker.endpoint_state import EndpointState
from headrace_broker.kit.wire import Kit
from headrace_broker.secrets import names_a_secret
from headrace_broker.transports.http import Site, parse
from headrace_broker.transports.link import hosted
from headrace_broker.transports.plain import PlainEndpoint
from headrace_dscl.declare import SPAN
from headrace_dscl.errors import InvalidError, suggest
from headrace_engine.runtime.scheduler import UnknownError
from headrace_engine.storage.keys import ServerKey
from headrace_engine.storage.state_tree import StateTree
from headrace_services.diagnosis.evidence import Departure

_DEPARTURES = 4
_Url = Annotated[str, Meta(max_length=2000)]


class Registration(Struct, forbid_unknown_fields=True):
    url: _Url
    ttl: Annotated[
        str | None, Meta(description="It lives this long after each registration, as in 10s.")
    ] = None
    health: Annotated[_Url | None, Meta(description="A URL or a path to probe.")] = None
    labels: Annotated[dict[str, str | int | float | bool], Meta(max_length=100)] = {}
    capacity: Annotated[int, Meta(ge=1, le=10**6)] | None = None
    load: (
        Annotated[float, Meta(ge=0, le=1e6, description="0 is idle, and 1 fully busy.")] | None
    ) = None
    kit: Annotated[Kit | None, Meta(description="What `headrace host` says of itself.")] = None


class Endpoints:
    def __init__(
        self, broker: Broker, tree: StateTree, news: EventBus, allowed: Sequence[str]
    ) -> None:
        """Each registration in the store gets one more lease."""
        self._registry, self._news = broker.registry, news
        self._stored, self._drained = (
            tree.child(ServerKey.REGISTERED_ENDPOINTS),
            tree.child(ServerKey.DRAINED_ENDPOINTS),
        )
        self._departed = tree.child(ServerKey.DEPARTED_ENDPOINTS)
        self._allowed = [_parsed(url) for url in allowed]
        self._registered: dict[tuple[str, str], EndpointState] = {}
        self._leases: dict[tuple[str, str], asyncio.TimerHandle] = {}
        broker.open, broker.allows = True, self._is_allowed
        self._registry.drained = lambda service, name: name in self._drained.child(service).values
        self._registry.tell = self._tell
        for service, members in list(self._stored.children.items()):
            for name in list(members.values):
                if registration := members.get(name, Registration):
                    self.register(service, name, registration)

    def _tell(self, service: str, member: EndpointState, state: str) -> None:
        url = member.endpoint.address
        self._news.tell(
            "endpoint", {"service": service, "id": member.name, "url": url, "state": state}
        )

    def register(self, service: str, name: str, registration: Registration) -> None:
        """A renewal changes the load and the lease, and nothing of what calls have shown."""
        key = validate_name("service", service), validate_name("endpoint", name)
        ttl_s = None if registration.ttl is None else SPAN.parse(registration.ttl)
        lasting, stored = replace(registration, load=None), self._stored.child(service)
        if key not in self._registered or stored.get(name, Registration) != lasting:
            if key not in self._registered and name.startswith(("config-", "pool-", "given-")):
                raise RequestError(
                    "ids that begin with config-, pool- or given- are Headrace's own"
                )
            member, old = self._member(name, registration), self._registered.get(key)
            self._registry.add(service, member)
            if old:
                self._registry.remove(service, old, "")
            if registration.health or not ttl_s:
                self._registry.probe(service, member, registration.health)
            self._registered[key] = member
            stored.set(name, lasting)
        self._registered[key].load = registration.load
        if lease := self._leases.pop(key, None):
            lease.cancel()
        if ttl_s:
            self._leases[key] = asyncio.get_running_loop().call_later(
                ttl_s, self._remove, *key, "expired"
            )

    def _member(self, name: str, registration: Registration) -> EndpointState:
        http, kit, health = self._registry.http, registration.kit, registration.health
        try:
            site = Site(http, registration.url)
            for url in parse(registration.url), site.health_url(health or "/"):
                if url.user is not None or any(map(names_a_secret, url.query)):
                    message = "the URL has a password or a key, and registrations are stored"
                    raise InvalidError(message, "declare the service in headrace.toml")
            if kit and not (kit.token.isascii() and kit.token.isprintable()):
                raise InvalidError("the token cannot go in a header", "keep it to plain letters")
        except InvalidError as error:
            raise RequestError(f"url or health: {error.message}; {error.hint}") from None
        endpoint = hosted(http, registration.url, kit) if kit else PlainEndpoint(site)
        return EndpointState(
            name, endpoint, "registered", registration.labels, registration.capacity
        )

    def _find(self, service: str, name: str) -> EndpointState:
        members = {m.name: m for m in getattr(self._registry.balancers.get(service), "members", ())}
        if name not in members:
            hint = suggest(name, members, "`headrace services` lists them")
            raise UnknownError(f"the service {service!r} has no endpoint {name!r}; {hint}")
        member: EndpointState = members[name]
        return member

    async def remove(self, service: str, name: str, wait_s: float = 0) -> None:
        """It gets no new calls. Waits that long for those under way."""
        member = self._registered.get((service, name)) or self._find(service, name)
        if member.source != "registered":
            raise RequestError(
                f"{name!r} was not registered but declared; drain it, or edit headrace.toml"
            )
        self._remove(service, name, "removed")
        await _idle(member, wait_s)

    def _remove(self, service: str, name: str, why: str) -> None:
        if lease := self._leases.pop((service, name), None):
            lease.cancel()
        self._registry.remove(service, member := self._registered.pop((service, name)), why)
        departure = Departure(name, member.endpoint.address, why, self._news.now())
        self._departed.set(service, [*self.departures(service)[-_DEPARTURES:], departure])
        self._stored.child(service).drop(name)

    def departures(self, service: str) -> list[Departure]:
        """The last few, oldest first."""
        return self._departed.get(service, list[Departure]) or []

    async def drain(self, service: str, name: str, wait_s: float = 0) -> dict[str, Any]:
        """No new calls go to an endpoint of that id, even if it registers anew, until `undrain`."""
        member = self._find(service, name)
        self._drained.child(service).set(name, True)
        self._mark(service, member, True)
        await _idle(member, wait_s)
        return {"service": service, "id": name, "in_flight": member.in_flight}

    def undrain(self, service: str, name: str) -> None:
        was_drained = name in self._drained.child(service).values
        self._drained.child(service).drop(name)
        with suppress(*[UnknownError] * was_drained):
            self._mark(service, self._find(service, name), False)

    def _mark(self, service: str, member: EndpointState, drained: bool) -> None:
        member.drained, member.resting_until = drained, 0.0
        member.readmit()
        self._registry.balancers[service].changed()
        self._tell(service, member, "drained" if drained else "undrained")

    def listing(self, only: str | None = None) -> dict[str, list[dict[str, Any]]]:
        """The services that have an endpoint, a pool or a call that waits."""
        now = asyncio.get_running_loop().time()
        balancers = [
            (name, balancer)
            for name, balancer in sorted(self._registry.balancers.items())
            if only in (None, name)
            and (balancer.members or balancer.demand or balancer.is_growing or balancer.absence)
        ]
        return {
            "services": [survey.service_report(*pair) for pair in balancers],
            "endpoints": [one for pair in balancers for one in survey.endpoint_reports(*pair, now)],
        }

    def allows(self, url: str) -> bool:
        return bool(self._registry.locate(url)) or self._is_allowed(url)

    def _is_allowed(self, url: str) -> bool:
        target = _parsed(url)
        return (
            target.is_absolute()
            and ".." not in target.path.split("/")
            and any(
                (base.scheme, base.host, base.port) == (target.scheme, target.host, target.port)
                and (target.path + "/").startswith(base.path.rstrip("/") + "/")
                for base in self._allowed
            )
        )

    def close(self) -> None:
        for lease in self._leases.values():
            lease.cancel()


async def _idle(member: EndpointState, limit_s: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(limit_s):
            await member.idle()


def _parsed(url: str) -> URL:
    try:
        return URL(url)
    except ValueError:
        return URL()
