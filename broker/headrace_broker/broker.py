"""One attempt at a call: choose an endpoint, fail over while that is safe, keep to the timeout."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from headrace_broker.calls import Endpoint, Request
from headrace_broker.faults import FailedError, Fault, NeverSentError, failed
from headrace_broker.kit import Service
from headrace_broker.local import LOCAL, LocalEndpoint
from headrace_broker.registry import Member, Registry
from headrace_dscl.durations import format_duration

if TYPE_CHECKING:
    from headrace_broker.http import HttpClient

LOOK_AGAIN_FIRST_S, LOOK_AGAIN_MAX_S = 0.05, 0.5


class Route(Struct, gc=False):
    """Where a call goes. The broker fills in where it went."""

    service: str = ""
    handle: str = ""
    """In place of a service: a factory's URL, or an instance's handle."""
    avoid: Collection[str] = ()
    prefer: str | None = None
    endpoint: str | None = None
    failovers: int = 0


class Broker:
    def __init__(self) -> None:
        self.registry = Registry()
        self.open = False
        """Whether endpoints may yet be registered, so that a service with none is worth waiting for."""
        self.allows: Callable[[str], bool] = bool
        """Whether a document may call a URL."""
        self.calls_under_way = 0
        self._local: dict[str, LocalEndpoint] = {}
        self._http: HttpClient | None = None

    def provide(self, name: str, provider: str | Service) -> Endpoint:
        """Add an endpoint to a service: a URL, or a service in this process."""
        endpoint: Endpoint
        if isinstance(provider, str):
            endpoint = self._over_http(provider)
        else:
            address = f"{LOCAL}{name}-{len(self._local) + 1}"
            endpoint = self._local[address] = LocalEndpoint(address, provider)
        self.registry.add(name, endpoint)
        return endpoint

    def in_process(self, service: str) -> bool:
        return {type(endpoint) for endpoint in self.registry.endpoints(service)} == {LocalEndpoint}

    async def close(self) -> None:
        if self._http:
            await self._http.close()

    async def call(
        self,
        route: Route,
        request: Request,
        timeout_s: float,
        pause: Callable[[float], Awaitable[None]] | None,
    ) -> Any:
        """With no live endpoint, wait for one by `pause` until the timeout; or not, without it."""
        now = asyncio.get_running_loop().time
        deadline, wait_s = now() + timeout_s, LOOK_AGAIN_FIRST_S
        while True:
            members = self._candidates(route, now())
            reasons: list[str] = []
            for member in members:
                route.endpoint = member.endpoint.address
                route.failovers = len(reasons)
                try:
                    return await self._send(member, route, request, deadline, timeout_s)
                except NeverSentError as error:
                    member.demote(now())
                    reasons.append(f"{route.endpoint}: {error}")
            route.endpoint, route.failovers = None, 0
            # An instance dies with its endpoint, so only a service is worth waiting for.
            if not (pause and (members or self.open) and route.service and now() < deadline):
                raise FailedError(_no_endpoint(route, reasons))
            await pause(min(wait_s, deadline - now()))
            if now() + LOOK_AGAIN_FIRST_S > deadline:
                raise FailedError(_no_endpoint(route, reasons))
            wait_s = min(wait_s * 2, LOOK_AGAIN_MAX_S)

    async def _send(
        self, member: Member, route: Route, request: Request, deadline: float, timeout_s: float
    ) -> Any:
        instance = route.handle if route.handle and request.verb != "create" else None
        self.calls_under_way += 1
        try:
            async with asyncio.timeout_at(deadline):
                result = await member.endpoint.send(request, instance)
        except TimeoutError:
            message = f"no answer within {format_duration(timeout_s)}"
            fault = Fault(
                "timeout", message, "look at the service, or raise the timeout", unanswered=True
            )
        except FailedError as error:
            fault = error.fault
        else:
            member.answered()
            return result
        finally:
            self.calls_under_way -= 1
        if fault.kind in ("unavailable", "timeout"):
            member.demote(
                asyncio.get_running_loop().time(), timeout_s * 4 if fault.kind == "timeout" else 0
            )
        raise FailedError(replace(fault, service=route.service or None, endpoint=route.endpoint))

    def _candidates(self, route: Route, now: float) -> list[Member]:
        if route.service:
            return self.registry.ranked(route.service, now, route.avoid, route.prefer)
        if route.handle.startswith(LOCAL):
            endpoint = self._local.get(route.handle.rpartition("/")[0])
            return [Member(endpoint)] if endpoint else []
        if not self.allows(route.handle):
            raise failed(
                "denied",
                "the operator has not allowed that URL",
                "register it as an endpoint, or add it to allow in headrace.toml",
            )
        return [Member(self._over_http(route.handle))]

    def _over_http(self, url: str) -> Endpoint:
        # Importing aiohttp takes longer than all the rest of a short run.
        from headrace_broker.http import HttpClient, HttpEndpoint

        self._http = self._http or HttpClient()
        return HttpEndpoint(url, self._http)


def _no_endpoint(route: Route, reasons: list[str]) -> Fault:
    why = "; ".join(reasons[:3]) or "nothing provides it"
    if route.service:
        message = f"{route.service!r} has no live endpoint ({why})"
        return Fault(
            "unavailable", message, "start one, or give the service another", service=route.service
        )
    hint = "an instance dies with its endpoint: let a handler make a new one"
    return Fault("unavailable", f"cannot reach {why if reasons else route.handle}", hint)
