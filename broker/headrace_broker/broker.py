"""One attempt at a call: choose an endpoint, fail over while that is safe, keep to the timeout.

`Broker.call` takes a `Route`, which names a service or a URL, and a `Request`. It loops:

1. Ask the service's load balancer for an endpoint. If all are full, join its queue. Time in the
   queue does not count against the timeout.
2. Send the request, or with replicas send it to several endpoints and take the first success.
3. If the request provably never left (`NeverSentError`), exclude that endpoint and go back to 1.
   Such a failover cannot repeat an effect.
4. If no endpoint is left, wait for one until the timeout, and then fail as `unavailable`.

Any other failure ends the attempt with `FailedError`, because the service may have acted on the
request. Whether to try again is for the engine's exception handlers to decide. Every durable step
that calls a service passes through here, so a call that succeeds at once must stay cheap.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import cached_property, partial
from typing import Any, Final, Protocol

from msgspec import Struct
from msgspec.structs import replace

from headrace_broker.backoff import Backoff
from headrace_broker.calls import Endpoint, Request
from headrace_broker.deadlines import Deadlines
from headrace_broker.endpoint_state import EndpointState
from headrace_broker.faults import FailedError, Fault, NeverSentError, failed, rejected
from headrace_broker.kit.service import Service
from headrace_broker.load_balancer import LoadBalancer, Selector
from headrace_broker.memory.budget import MemoryBudget
from headrace_broker.registry import Registry
from headrace_broker.survey import absence
from headrace_broker.transports.local import LOCAL, LocalEndpoint
from headrace_dscl.durations import format_duration
from headrace_dscl.elements.common import Labels
from headrace_dscl.errors import InvalidError

_RECONNECT_BACKOFF = Backoff(0.05, 0.5)
_CONFLICT_BACKOFF = Backoff(0.05, 2.0)
_MAKE_ANOTHER = "an instance dies with its endpoint: let a handler make a new one"
QUEUED = "its calls wait for their turn"
"""The reason given to `Caller.wait` by a call that is queued because all endpoints are full."""


class Route(Struct, gc=False):
    """Says where a call may go. The broker records where it went in the last three fields."""

    service: str = ""
    labels: Labels = ()
    replicas: int = 1
    handle: str = ""
    """In place of a service: a URL, or an instance's handle."""
    made_by: str | None = None
    """The service whose factory gave this run the handle. It is empty for a factory that was named
    by URL, and None if no factory made the handle."""
    avoid: tuple[str, ...] = ()
    """Addresses to use only if there is no other."""
    prefer: str | None = None
    """An address to use if it is live."""
    is_retry: bool = False
    """Whether the call is charged to the service's retry budget."""
    patient: bool = True
    """Whether to wait for an endpoint when none is live."""
    ruled_out: tuple[str, ...] = ()
    """Addresses never to use, as `<migrate/>` has excluded them."""
    validate: Callable[[EndpointState], Awaitable[None]] | None = None
    """Called with the chosen endpoint before the request is sent. It may raise to stop the call."""
    chosen: EndpointState | None = None
    """The endpoint that the request was last sent to, or the replica that answered."""
    endpoint: str | None = None
    """The address at which the call succeeded."""
    failovers: int = 0
    """How many endpoints could not be reached on the way."""


class Caller(Protocol):
    """The run on whose behalf a call is made, as far as the broker needs to know it."""

    @property
    def priority_and_id(self) -> tuple[int, str]:
        """The run's priority and its id, which decide its position in a queue."""

    async def wait(self, service: str, reason: str, future: asyncio.Future[Any]) -> None:
        """Wait for a future, or raise if the call is no longer wanted."""


class Broker:
    """Makes calls to the endpoints in a registry."""

    def __init__(
        self,
        registry: Registry | None = None,
        *,
        allows: Callable[[str], bool] = bool,
        accepts_registrations: bool = False,
        memory: MemoryBudget | None = None,
    ) -> None:
        self.registry = registry or Registry(memory)
        self.memory = self.registry.memory
        """The budget that replies share with all else. An engine uses that of its broker."""
        self.allows: Final = allows
        """Whether a document may call a URL that is not at a known endpoint. By default it may."""
        self._accepts_registrations = accepts_registrations
        """Whether endpoints may yet register, so that a service with none is worth waiting for."""

    @cached_property
    def deadlines(self) -> Deadlines:
        return self.registry.deadlines

    def calls_under_way(self) -> int:
        """Return how many requests have been sent and await their replies."""
        return len(self.deadlines.due) if "deadlines" in vars(self) else 0

    def provide(self, name: str, provider: str | Service) -> None:
        """Add an endpoint to a service: a URL, or a service in this process."""
        number = len(self.registry.balancers[name].endpoints) + 1
        endpoint = (
            self.registry.plain_endpoint(provider)
            if isinstance(provider, str)
            else LocalEndpoint(f"{LOCAL}{name}-{number}", provider)
        )
        self.registry.add(name, EndpointState(f"given-{number}", endpoint))

    def takes_whole_batches(self, service: str, labels: Labels) -> bool:
        """Whether every endpoint with these labels takes a batch of any size in one call."""
        states = self.registry.balancers[service].matching(labels)
        return bool(states) and all(state.endpoint.takes_whole_batches for state in states)

    def is_in_process(self, route: Route) -> bool:
        """Whether all the endpoints that a call could go to are functions of this process."""
        if not route.service:
            return route.handle.startswith(LOCAL)
        states = self.registry.balancers[route.service].matching(route.labels)
        return bool(states) and all(isinstance(state.endpoint, LocalEndpoint) for state in states)

    async def call(self, route: Route, request: Request, timeout_s: float, caller: Caller) -> Any:
        """Make one attempt at a call and return its result, or raise `FailedError`."""
        clock = self.deadlines.loop.time
        balancer, only = self._find(route, request)
        selector = Selector(
            route.labels, route.avoid, _ruled_out(balancer, route), only, route.is_retry
        )
        call = _Call(
            self.deadlines,
            balancer,
            selector,
            route,
            request,
            timeout_s,
            clock,
            clock() + timeout_s,
            {},
        )
        while True:
            state = balancer.take(call.selector, clock()) or await call.enqueue(caller)
            if state:
                try:
                    if route.replicas > 1:
                        return await call.race(state)
                    try:
                        if route.validate:
                            await route.validate(state)
                        return await call.send(state)
                    finally:
                        balancer.release(state)
                except NeverSentError:
                    continue
            if call.selector.only and route.service:
                # The preferred endpoint cannot be used, so any other will do.
                call.selector = replace(call.selector, only=None)
                continue
            if self._may_get_endpoint(balancer, route) and await call.wait_for_endpoint(caller):
                continue
            balancer.peak = max(balancer.peak, 1)  # A pool must learn that there was demand.
            raise FailedError(call.no_endpoint())

    def _may_get_endpoint(self, balancer: LoadBalancer, route: Route) -> bool:
        """Whether a call that has found no live endpoint should wait for one."""
        # An instance dies with its endpoint, so only a service is worth waiting for.
        if not (route.patient and route.service):
            return False
        if balancer.endpoints:
            return len(_ruled_out(balancer, route)) < len(balancer.endpoints)
        return bool(balancer.absence) or self._accepts_registrations

    def _find(self, route: Route, request: Request) -> tuple[LoadBalancer, EndpointState | None]:
        """Return the load balancer for a route, and the one endpoint that it must choose, if any."""
        if route.service:
            balancer = self.registry.balancers[route.service]
            if route.prefer:
                for state in balancer.matching(route.labels):
                    if state.is_live and state.endpoint.address == route.prefer:
                        return balancer, state
            return balancer, None
        if found := self.registry.locate(route.handle, request.operation, route.made_by):
            return found
        if not route.handle.startswith(LOCAL) and self.allows(route.handle):
            try:
                return self.registry.ad_hoc_endpoint(route.handle)
            except InvalidError as error:
                raise rejected(error) from None
        if route.made_by is not None or route.handle.startswith(LOCAL):
            message = f"the instance {_redacted(route.handle)} is at no endpoint that is known now"
            raise failed("unavailable", message, _MAKE_ANOTHER)
        hint = "register it as an endpoint, or add it to allow in headrace.toml"
        raise failed("denied", "the operator has not allowed that URL", hint)


def _ruled_out(balancer: LoadBalancer, route: Route) -> tuple[EndpointState, ...]:
    if not (route.ruled_out and route.service):
        return ()
    return tuple(state for state in balancer.endpoints if state.endpoint.address in route.ruled_out)


class _Call(Struct, gc=False):
    """The state of one attempt, as it moves from one endpoint to the next."""

    deadlines: Deadlines
    balancer: LoadBalancer
    selector: Selector
    route: Route
    request: Request
    timeout_s: float
    clock: Callable[[], float]
    deadline: float
    unreachable: dict[EndpointState, str]
    """The endpoints that could not be reached, each with the reason."""
    conflict: str = ""
    """What the service said with its last 409, if it is still at work on an earlier attempt."""
    reconnect_s: float = _RECONNECT_BACKOFF.first_s
    """How long to wait before trying the unreachable endpoints again."""

    async def enqueue(self, caller: Caller) -> EndpointState | None:
        """Wait in the queue for an endpoint with room. Return None if there is none to wait for."""
        balancer = self.balancer
        route = self.route
        began = self.clock()
        if not balancer.is_worth_queueing(self.selector, began):
            return None
        if not route.patient:
            # A long Retry-After must not keep a handler from its alternative.
            candidates = balancer.candidates(self.selector, began)
            if candidates and all(state.resting_until > self.deadline for state in candidates):
                return None
        wait = partial(caller.wait, route.service or _redacted(route.handle), QUEUED)
        state = await balancer.enqueue(self.selector, *caller.priority_and_id, wait)
        self.deadline += self.clock() - began
        return state

    async def wait_for_endpoint(self, caller: Caller) -> bool:
        """Wait until an endpoint may have become live. Return whether there is time to try it."""
        limit_s = self.deadline - self.clock()
        if limit_s <= 0:
            return False
        if self.unreachable:
            # Nothing announces that a port has begun to take connections.
            limit_s = min(self.reconnect_s, limit_s)
        priority, _ = caller.priority_and_id
        wait = partial(caller.wait, self.route.service, "it has no live endpoint")
        await self.balancer.wait_for_change(limit_s, priority, wait)
        if self.clock() + _RECONNECT_BACKOFF.first_s > self.deadline:
            return False
        self.reconnect_s = _RECONNECT_BACKOFF.next_s(self.reconnect_s)
        excluded = _ruled_out(self.balancer, self.route)
        self.selector = replace(self.selector, excluded=excluded, is_retry=False)
        self.unreachable = {}
        return True

    async def send(self, state: EndpointState) -> Any:
        """Send the request to one endpoint, and record the outcome in its statistics."""
        route = self.route
        request = self.request
        endpoint = state.endpoint
        handle = route.handle
        if handle and handle.rstrip("/") == endpoint.address:
            handle = ""  # It names the endpoint itself, and no instance.
        address = _redacted(handle) if handle else endpoint.address
        began = self.clock()
        route.chosen = state
        creates = request.verb == "create"
        if creates:
            state.creating += 1
        task = self.deadlines.start(self.deadline)
        try:
            try:
                if request.earlier:
                    result = await self._resend(endpoint, handle)
                else:
                    result = await endpoint.send(request, handle)
            finally:
                # A wait for memory has put the deadline off, and is not the endpoint's latency.
                began += self.deadlines.due.get(task, self.deadline) - self.deadline
                if self.deadlines.stop(task):
                    raise FailedError(self._timed_out())
        except FailedError as error:
            state.failed(error, began, self.clock())
            fault = replace(error.fault, service=route.service or None, endpoint=address)
            raise FailedError(fault) from None
        except NeverSentError as error:
            if not handle:
                state.last_failure = str(error)
                state.eject(self.clock())
            self.unreachable[state] = f"{address}: {error}"
            self.selector = replace(
                self.selector, excluded=(*self.selector.excluded, state), is_retry=False
            )
            route.failovers = len(self.unreachable)
            raise
        except asyncio.CancelledError:
            state.abandoned(began, self.clock())
            raise
        finally:
            if creates:
                state.creating -= 1
            elif request.verb == "destroy":
                state.instances.discard(handle)
        self.balancer.succeeded(state, route.is_retry, began, self.clock())
        if creates and state.source == "pool":
            state.instances.add(result)
        route.endpoint = address
        return result

    async def _resend(self, endpoint: Endpoint, handle: str) -> Any:
        """Send a request whose key the service may have seen, and wait while that gets a 409.

        By the IETF draft on `Idempotency-Key`, it means that the first attempt is still under way.
        """
        delays = _CONFLICT_BACKOFF.delays()
        while True:
            try:
                return await endpoint.send(self.request, handle)
            except FailedError as error:
                if error.fault.status != 409:
                    raise
                self.conflict = error.fault.message
            await asyncio.sleep(next(delays))

    def _timed_out(self) -> Fault:
        message = f"no answer within {format_duration(self.timeout_s)}"
        hint = "look at the service, or raise the timeout"
        if self.conflict:
            message += f" but 409 to its repeated key: {self.conflict}"
        return Fault("timeout", message, hint, 409 if self.conflict else None, unanswered=True)

    async def race(self, first: EndpointState) -> Any:
        """Send the request to `first` and to other endpoints that have room now, up to `replicas`.

        The first success cancels the rest. An endpoint that cannot be reached is replaced.
        """
        started: dict[asyncio.Task[Any], EndpointState] = {}
        running: set[asyncio.Task[Any]] = set()
        faults: list[BaseException] = []

        def start(state: EndpointState) -> None:
            task = asyncio.create_task(self.send(state))
            task.add_done_callback(lambda _: self.balancer.release(state))
            started[task] = state
            running.add(task)

        start(first)
        try:
            while True:
                while len(running) + len(faults) < self.route.replicas:
                    excluded = (*self.selector.excluded, *started.values())
                    selector = replace(self.selector, excluded=excluded, only=None, is_retry=False)
                    state = self.balancer.take(selector, self.clock())
                    if state is None:
                        break
                    start(state)
                if not running:
                    if faults:
                        raise max(faults, key=_may_be_applied)
                    raise NeverSentError
                ended, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                # Every exception is retrieved before any return, or the event loop would log it.
                errors = {task: task.exception() for task in ended}
                for task, error in errors.items():
                    if error is None:
                        self.route.chosen = started[task]
                        self.route.endpoint = started[task].endpoint.address
                        return task.result()
                    if not isinstance(error, NeverSentError):
                        faults.append(error)
        finally:
            for task in running:
                task.cancel()

    def no_endpoint(self) -> Fault:
        """Return the fault of a call that has found no endpoint to send its request to."""
        route = self.route
        route.failovers = 0
        why = "; ".join(list(self.unreachable.values())[:3])
        if not route.service:
            return Fault(
                "unavailable", f"cannot reach {why or _redacted(route.handle)}", _MAKE_ANOTHER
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


def _redacted(handle: str) -> str:
    """Return a URL without its credentials and its query, for messages and the store."""
    scheme, _, rest = handle.partition("?")[0].partition("://")
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}".rstrip("/")
