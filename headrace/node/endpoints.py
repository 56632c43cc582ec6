"""The endpoints that register with a server, as opposed to those that headrace.toml declares.

A registration adds an endpoint to the broker's registry, and is stored so that it survives a
restart. If it has a `ttl`, it is a lease: the endpoint is removed unless it registers again in
time. An endpoint that has a `health` URL, or no lease, is probed. The ids that an operator has
drained are stored as well, and so are each service's last few departures, for diagnosis.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace
from yarl import URL

from headrace.node.errors import RequestError, validate_name
from headrace.node.event_bus import EventBus
from headrace.schemas.services import Drained, ServiceList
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

_DEPARTURES_KEPT = 5
_RESERVED_ID_PREFIXES = ("config-", "pool-", "given-")
_Url = Annotated[str, Meta(max_length=2000)]


class Registration(Struct, forbid_unknown_fields=True):
    """Where an endpoint is, and how it is to be called."""

    url: _Url
    ttl: Annotated[str | None, Meta(description="How long the registration lasts, as in 10s.")] = (
        None
    )
    health: Annotated[_Url | None, Meta(description="A URL or a path to probe.")] = None
    labels: Annotated[dict[str, str | int | float | bool], Meta(max_length=100)] = {}
    capacity: Annotated[int, Meta(ge=1, le=10**6)] | None = None
    load: (
        Annotated[float, Meta(ge=0, le=1e6, description="0 is idle, and 1 fully busy.")] | None
    ) = None
    kit: Annotated[Kit | None, Meta(description="What `headrace host` says of itself.")] = None


class AllowList:
    """The URLs under which the operator lets documents call servers that are not registered."""

    def __init__(self, urls: Sequence[str]) -> None:
        self._bases = [_parsed(url) for url in urls]

    def allows(self, url: str) -> bool:
        target = _parsed(url)
        if not target.is_absolute() or ".." in target.path.split("/"):
            return False
        return any(
            (base.scheme, base.host, base.port) == (target.scheme, target.host, target.port)
            and (target.path + "/").startswith(base.path.rstrip("/") + "/")
            for base in self._bases
        )


class Endpoints:
    """Registers, removes, drains and lists endpoints. It serves the routes under /v1/services."""

    def __init__(self, broker: Broker, tree: StateTree, events: EventBus) -> None:
        """Restore what is stored. Each stored registration starts a new lease."""
        self._is_allowed = broker.allows
        self._registry = broker.registry
        self._events = events
        self._stored = tree.child(ServerKey.REGISTERED_ENDPOINTS)
        self._drained = tree.child(ServerKey.DRAINED_ENDPOINTS)
        self._departed = tree.child(ServerKey.DEPARTED_ENDPOINTS)
        self._registered: dict[tuple[str, str], EndpointState] = {}
        self._leases: dict[tuple[str, str], asyncio.TimerHandle] = {}

        for service, drained in self._drained.children.items():
            for name in drained.values:
                self._registry.set_drained(service, name, True)
        self._registry.subscribe(self._publish_change)
        for service, stored in list(self._stored.children.items()):
            for name in list(stored.values):
                if registration := stored.get(name, Registration):
                    self.register(service, name, registration)

    def _publish_change(self, service: str, state: EndpointState, change: str) -> None:
        url = state.endpoint.address
        self._events.publish(
            "endpoint", {"service": service, "id": state.name, "url": url, "state": change}
        )

    def register(self, service: str, name: str, registration: Registration) -> None:
        """Register an endpoint, or renew its lease.

        If only the load has changed, the endpoint keeps its latency and its count of failures.
        """
        key = validate_name("service", service), validate_name("endpoint", name)
        ttl_s = None if registration.ttl is None else SPAN.parse(registration.ttl)
        previous = self._registered.get(key)
        if not previous and name.startswith(_RESERVED_ID_PREFIXES):
            raise RequestError("ids that begin with config-, pool- or given- are Headrace's own")

        without_load = replace(registration, load=None)
        stored = self._stored.child(service)
        if not previous or stored.get(name, Registration) != without_load:
            state = self._new_endpoint(name, registration)
            self._registry.add(service, state)
            if previous:
                self._registry.remove(service, previous, "")
            if registration.health or not ttl_s:
                self._registry.probe(service, state, registration.health)
            self._registered[key] = state
            stored.set(name, without_load)
        self._registered[key].load = registration.load

        if lease := self._leases.pop(key, None):
            lease.cancel()
        if ttl_s:
            loop = asyncio.get_running_loop()
            self._leases[key] = loop.call_later(ttl_s, self._remove, service, name, "expired")

    def _new_endpoint(self, name: str, registration: Registration) -> EndpointState:
        """Check a registration, and return the endpoint that it describes."""
        http = self._registry.http
        kit = registration.kit
        try:
            site = Site(http, registration.url)
            for url in parse(registration.url), site.health_url(registration.health or "/"):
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
        """Return an endpoint, whether it is registered or declared, or raise `UnknownError`."""
        balancer = self._registry.balancers.get(service)
        by_id = {state.name: state for state in balancer.endpoints} if balancer else {}
        if name not in by_id:
            hint = suggest(name, by_id, "`headrace services` lists them")
            raise UnknownError(f"the service {service!r} has no endpoint {name!r}; {hint}")
        return by_id[name]

    async def remove(self, service: str, name: str, wait_s: float = 0) -> None:
        """Remove a registered endpoint, and wait at most `wait_s` for its calls in flight."""
        state = self._registered.get((service, name)) or self._find(service, name)
        if state.source != "registered":
            raise RequestError(
                f"{name!r} was not registered but declared; drain it, or edit headrace.toml"
            )
        self._remove(service, name, "removed")
        await _wait_until_idle(state, wait_s)

    def _remove(self, service: str, name: str, reason: str) -> None:
        if lease := self._leases.pop((service, name), None):
            lease.cancel()
        state = self._registered.pop((service, name))
        self._registry.remove(service, state, reason)
        departure = Departure(name, state.endpoint.address, reason, self._events.now())
        self._departed.set(service, [*self.departures(service), departure][-_DEPARTURES_KEPT:])
        self._stored.child(service).drop(name)

    def departures(self, service: str) -> list[Departure]:
        """Return the last few endpoints that have left a service, oldest first."""
        return self._departed.get(service, list[Departure]) or []

    async def drain(self, service: str, name: str, wait_s: float = 0) -> Drained:
        """Give the endpoint with this id no new calls until `undrain`, even if it registers anew."""
        state = self._find(service, name)
        self._drained.child(service).set(name, True)
        self._registry.set_drained(service, name, True)
        await _wait_until_idle(state, wait_s)
        return {"service": service, "id": name, "in_flight": state.in_flight}

    def undrain(self, service: str, name: str) -> None:
        """Let an endpoint have calls again. A drained id can be undrained while it is away."""
        if name not in self._drained.child(service).values:
            self._find(service, name)  # This raises if there is no such endpoint.
        self._drained.child(service).drop(name)
        self._registry.set_drained(service, name, False)

    def listing(self, only: str | None = None) -> ServiceList:
        """Return the services that have an endpoint, a pool or a waiting call, and their endpoints."""
        now = asyncio.get_running_loop().time()
        listing: ServiceList = {"services": [], "endpoints": []}
        for name, balancer in sorted(self._registry.balancers.items()):
            if only not in (None, name):
                continue
            if balancer.endpoints or balancer.demand or balancer.is_growing or balancer.absence:
                listing["services"].append(survey.describe_service(name, balancer))
                listing["endpoints"] += survey.describe_endpoints(name, balancer, now)
        return listing

    def allows(self, url: str) -> bool:
        """Return whether a document may call a URL: a known endpoint's, or an allowed one."""
        return bool(self._registry.locate(url)) or self._is_allowed(url)

    def close(self) -> None:
        for lease in self._leases.values():
            lease.cancel()


async def _wait_until_idle(state: EndpointState, limit_s: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(limit_s):
            await state.idle()


def _parsed(url: str) -> URL:
    """Parse a URL. A malformed one becomes the empty URL, which nothing allows."""
    try:
        return URL(url)
    except ValueError:
        return URL()
