"""One attempt at a call: choose an endpoint, fail over while that is safe, keep to the timeout."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import cached_property, partial
from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import replace

from headrace_broker.calls import Endpoint, Request
from headrace_broker.deadlines import Deadlines
from headrace_broker.endpoint_state import EndpointState
from headrace_broker.faults import FailedError, Fault, NeverSentError, failed, rejected
from headrace_broker.kit.service import Service
from headrace_broker.load_balancer import LoadBalancer, Selector
from headrace_broker.registry import Registry
from headrace_broker.survey import absence
from headrace_broker.transports.local import LOCAL, LocalEndpoint
from headrace_dscl.durations import format_duration
from headrace_dscl.elements.common import Labels
from headrace_dscl.errors import InvalidError

LOOK_AGAIN_FIRST_S, LOOK_AGAIN_MAX_S = 0.05, 0.5
_CONFLICT_FIRST_S = 0.05
_CONFLICT_MAX_S = 2.0
QUEUED = "its calls wait for their turn"


class Route(Struct, gc=False):
    """Where a call goes. The broker fills in where it has succeeded."""

    service: str = ""
    labels: Labels = ()
    replicas: int = 1
    handle: str = ""
    """In place of a service: a URL, or an instance's handle."""
    made_by: str | None = None
    """If a factory has given this run the handle: its service, or nothing for one named by URL."""
    avoid: tuple[str, ...] = ()
    prefer: str | None = None
    is_retry: bool = False
    patient: bool = True
    """Whether to wait for an endpoint where none is live."""
    ruled_out: tuple[str, ...] = ()
    validate: Callable[[EndpointState], Awaitable[None]] | None = None
    """Is shown the endpoint that has been chosen, and may raise."""
    member: EndpointState | None = None
    endpoint: str | None = None
    failovers: int = 0


class Caller(Protocol):
    @property
    def standing(self) -> tuple[int, str]:
        """The priority of its run, and the run's id."""

    async def wait(self, service: str, reason: str, future: asyncio.Future[Any]) -> None:
        """Wait for a future, or raise if the call is no longer wanted."""


class Broker:
    def __init__(self) -> None:
        self.registry = Registry()
        self.open = False
        """Whether endpoints may yet be registered, so that a service with none is worth waiting for."""
        self.allows: Callable[[str], bool] = bool
        """Whether a document may call a URL that is not at a known endpoint."""

    @cached_property
    def deadlines(self) -> Deadlines:
        return Deadlines()

    def calls_under_way(self) -> int:
        return len(self.deadlines.due) if "deadlines" in vars(self) else 0

    def provide(self, name: str, provider: str | Service) -> None:
        """Add an endpoint to a service: a URL, or a service in this process."""
        number = len(self.registry.balancers[name].members) + 1
        endpoint = (
            self.registry.plain(provider)
            if isinstance(provider, str)
            else LocalEndpoint(f"{LOCAL}{name}-{number}", provider)
        )
        self.registry.add(name, EndpointState(f"given-{number}", endpoint))

    def takes_whole_batches(self, service: str, labels: Labels) -> bool:
        members = self.registry.balancers[service].matching(labels)
        return bool(members) and all(member.endpoint.takes_whole_batches for member in members)

    def is_in_process(self, route: Route) -> bool:
        """Whether all the endpoints that a call could go to are functions of this process."""
        if not route.service:
            return route.handle.startswith(LOCAL)
        members = self.registry.balancers[route.service].matching(route.labels)
        return bool(members) and all(isinstance(m.endpoint, LocalEndpoint) for m in members)

    async def call(self, route: Route, request: Request, timeout_s: float, caller: Caller) -> Any:
        clock = self.deadlines.loop.time
        balancer, only = self._find(route, request)
        wish = Selector(
            route.labels, route.avoid, _ruled_out(balancer, route), only, route.is_retry
        )
        call = _Call(
            self.deadlines,
            balancer,
            wish,
            route,
            request,
            timeout_s,
            clock,
            clock() + timeout_s,
            {},
        )
        pause_s = LOOK_AGAIN_FIRST_S
        while True:
            if member := balancer.take(call.wish, clock()) or await call.queue_up(caller):
                try:
                    if route.replicas > 1:
                        return await call.race(member)
                    try:
                        if route.validate:
                            await route.validate(member)
                        return await call.send(member)
                    finally:
                        balancer.release(member)
                except NeverSentError:
                    continue
            if call.wish.only and route.service:
                call.wish = replace(call.wish, only=None)
                continue
            # An instance dies with its endpoint, so only a service is worth waiting for.
            hopeful = route.service and (balancer.members or balancer.absence or self.open)
            is_barred = balancer.members and len(_ruled_out(balancer, route)) == len(
                balancer.members
            )
            if (
                route.patient
                and hopeful
                and not is_barred
                and (left_s := call.deadline - clock()) > 0
            ):
                # Nothing announces that a port has begun to take connections.
                limit_s = min(pause_s, left_s) if call.unreached else left_s
                wait = partial(caller.wait, route.service, "it has no live endpoint")
                await balancer.keep_vigil(limit_s, caller.standing[0], wait)
                if clock() + LOOK_AGAIN_FIRST_S <= call.deadline:
                    pause_s = min(pause_s * 2, LOOK_AGAIN_MAX_S)
                    call.wish = replace(
                        call.wish, never=_ruled_out(balancer, route), is_retry=False
                    )
                    call.unreached = {}
                    continue
            balancer.peak = max(balancer.peak, 1)
            raise FailedError(call.no_endpoint())

    def _find(self, route: Route, request: Request) -> tuple[LoadBalancer, EndpointState | None]:
        """The endpoints to choose from, and the one that it has to be, if any."""
        if route.service:
            balancer = self.registry.balancers[route.service]
            for member in balancer.matching(route.labels) if route.prefer else ():
                if member.is_live and member.endpoint.address == route.prefer:
                    return balancer, member
            return balancer, None
        if found := self.registry.locate(route.handle, request.operation, route.made_by):
            return found
        if not route.handle.startswith(LOCAL) and self.allows(route.handle):
            try:
                return self.registry.stranger(route.handle)
            except InvalidError as error:
                raise rejected(error) from None
        if route.made_by is not None or route.handle.startswith(LOCAL):
            message = f"the instance {_shown(route.handle)} is at no endpoint that is known now"
            raise failed("unavailable", message, _MAKE_ANOTHER)
        hint = "register it as an endpoint, or add it to allow in headrace.toml"
        raise failed("denied", "the operator has not allowed that URL", hint)


def _ruled_out(balancer: LoadBalancer, route: Route) -> tuple[EndpointState, ...]:
    if not (route.ruled_out and route.service):
        return ()
    return tuple(
        member for member in balancer.members if member.endpoint.address in route.ruled_out
    )


_MAKE_ANOTHER = "an instance dies with its endpoint: let a handler make a new one"


class _Call(Struct, gc=False):
    deadlines: Deadlines
    balancer: LoadBalancer
    wish: Selector
    route: Route
    request: Request
    timeout_s: float
    clock: Callable[[], float]
    deadline: float
    unreached: dict[EndpointState, str]
    conflict: str = ""
    """What the service said with its last 409, if it is still at work on an earlier attempt."""

    async def queue_up(self, caller: Caller) -> EndpointState | None:
        balancer, route, began = self.balancer, self.route, self.clock()
        if not balancer.is_worth_queueing(self.wish, began):
            return None
        # A long Retry-After must not keep a handler from its alternative.
        front = () if route.patient else balancer.front(self.wish, began)
        if front and all(member.resting_until > self.deadline for member in front):
            return None
        wait = partial(caller.wait, route.service or _shown(route.handle), QUEUED)
        member = await balancer.queue_up(self.wish, *caller.standing, wait)
        self.deadline += self.clock() - began
        return member

    async def send(self, member: EndpointState) -> Any:
        route, request, endpoint = self.route, self.request, member.endpoint
        handle = route.handle and (
            "" if route.handle.rstrip("/") == endpoint.address else route.handle
        )
        address, began = _shown(handle) if handle else endpoint.address, self.clock()
        route.member = member
        member.making += (makes := request.verb == "create")
        task = self.deadlines.start(self.deadline)
        try:
            try:
                if request.earlier:
                    result = await self._repeat(endpoint, handle)
                else:
                    result = await endpoint.send(request, handle)
            finally:
                if self.deadlines.stop(task):
                    raise FailedError(self._timed_out())
        except FailedError as error:
            member.failed(error, began, self.clock())
            fault = replace(error.fault, service=route.service or None, endpoint=address)
            raise FailedError(fault) from None
        except NeverSentError as error:
            if not handle:
                member.last_failure = str(error)
                member.eject(self.clock())
            self.unreached[member] = f"{address}: {error}"
            self.wish = replace(self.wish, never=(*self.wish.never, member), is_retry=False)
            route.failovers = len(self.unreached)
            raise
        except asyncio.CancelledError:
            member.abandoned(began, self.clock())
            raise
        finally:
            member.making -= makes
            if request.verb == "destroy":
                member.instances.discard(handle)
        self.balancer.succeeded(member, route.is_retry, began, self.clock())
        if makes and member.source == "pool":
            member.instances.add(result)
        route.endpoint = address
        return result

    async def _repeat(self, endpoint: Endpoint, handle: str) -> Any:
        """Send a request whose key the service may have seen, and wait while that gets a 409.

        By the IETF draft on `Idempotency-Key`, it means that the first attempt is still under way.
        """
        pause_s = _CONFLICT_FIRST_S
        while True:
            try:
                return await endpoint.send(self.request, handle)
            except FailedError as error:
                if error.fault.status != 409:
                    raise
                self.conflict = error.fault.message
            await asyncio.sleep(pause_s)
            pause_s = min(pause_s * 2, _CONFLICT_MAX_S)

    def _timed_out(self) -> Fault:
        message = f"no answer within {format_duration(self.timeout_s)}"
        hint = "look at the service, or raise the timeout"
        if self.conflict:
            message += f" but 409 to its repeated key: {self.conflict}"
        return Fault("timeout", message, hint, 409 if self.conflict else None, unanswered=True)

    async def race(self, first: EndpointState) -> Any:
        """Call others too, of those that have room now. The first success ends them all."""
        entered: dict[asyncio.Task[Any], EndpointState] = {}
        faults: list[BaseException] = []

        def enter(member: EndpointState) -> None:
            entered[task := asyncio.create_task(self.send(member))] = member
            task.add_done_callback(lambda _: self.balancer.release(member))
            running.add(task)

        running: set[asyncio.Task[Any]] = set()
        enter(first)
        try:
            while True:
                while len(running) + len(faults) < self.route.replicas:
                    never = (*self.wish.never, *entered.values())
                    wish = replace(self.wish, never=never, only=None, is_retry=False)
                    if not (member := self.balancer.take(wish, self.clock())):
                        break
                    enter(member)
                if not running:
                    raise max(faults, key=_may_be_applied) if faults else NeverSentError
                ended, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                for task, error in [(task, task.exception()) for task in ended]:
                    if error is None:
                        self.route.member = entered[task]
                        self.route.endpoint = entered[task].endpoint.address
                        return task.result()
                    if not isinstance(error, NeverSentError):
                        faults.append(error)
        finally:
            for task in running:
                task.cancel()

    def no_endpoint(self) -> Fault:
        route = self.route
        route.failovers = 0
        why = "; ".join(list(self.unreached.values())[:3])
        if not route.service:
            return Fault(
                "unavailable", f"cannot reach {why or _shown(route.handle)}", _MAKE_ANOTHER
            )
        why = (
            why
            or absence(self.balancer, route.labels, self.clock())
            or "<migrate/> has ruled out the rest"
        )
        message = f"{route.service!r} has no live endpoint ({why})"
        hint = "start one, or give the service another"
        return Fault("unavailable", message, hint, service=route.service)


def _may_be_applied(error: BaseException) -> bool:
    return isinstance(error, FailedError) and bool(error.fault.unanswered or error.fault.outcome)


def _shown(handle: str) -> str:
    """Without a password or a query."""
    scheme, _, rest = handle.partition("?")[0].partition("://")
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}".rstrip("/")
