"""Which endpoints stand behind each logical name and each address, and the tasks that tend them."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Coroutine
from functools import cached_property
from typing import TYPE_CHECKING, Any

from headrace_broker.calls import Endpoint
from headrace_broker.endpoint_state import EndpointState
from headrace_broker.load_balancer import LoadBalancer
from headrace_broker.signatures import Offer
from headrace_dscl.elements.common import Labels

if TYPE_CHECKING:
    from headrace_broker.processes import Processes
    from headrace_broker.transports.http import HttpClient


class Registry:
    def __init__(self) -> None:
        self.balancers: defaultdict[str, LoadBalancer] = defaultdict(LoadBalancer)
        self.drained: Callable[[str, str], bool] = lambda service, name: False
        self.tell: Callable[[str, EndpointState, str], object] = lambda service, member, what: None
        """Hears of each endpoint that comes, goes, or fails or passes its probes."""
        self.version = 0
        """Rises whenever an endpoint comes or goes."""
        self._at: dict[str, list[tuple[LoadBalancer, EndpointState]]] = {}
        self._strangers: dict[str, tuple[LoadBalancer, EndpointState]] = {}
        self._probes: dict[EndpointState, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    # These two are slow to import, and many a short run needs neither.

    @cached_property
    def http(self) -> "HttpClient":
        from headrace_broker.transports.http import HttpClient

        return HttpClient()

    @cached_property
    def processes(self) -> "Processes":
        from headrace_broker.processes import Processes

        return Processes()

    def plain(self, url: str) -> Endpoint:
        """Raises `InvalidError` if that is no URL."""
        from headrace_broker.transports.http import Site
        from headrace_broker.transports.plain import PlainEndpoint

        return PlainEndpoint(Site(self.http, url))

    def add(self, service: str, member: EndpointState) -> None:
        self.version += 1
        member.drained = self.drained(service, member.name)
        self._at.setdefault(member.endpoint.address, []).append((self.balancers[service], member))
        self.balancers[service].add(member)
        self.tell(service, member, "registered")

    def probe(self, service: str, member: EndpointState, health: str | None) -> None:
        """Keep probing an HTTP endpoint: at that URL, or else by connecting."""
        from headrace_broker.probes import watch

        def changed(is_up: bool) -> None:
            self.balancers[service].changed()
            self.tell(service, member, "up" if is_up else "down")

        self._probes[member] = self.spawn(watch(member, health, changed))

    def remove(self, service: str, member: EndpointState, why: str) -> None:
        """It gets no more calls, and those under way may finish. No reason: it has been replaced."""

        async def close() -> None:
            try:
                await member.idle()
            finally:
                await member.endpoint.close()

        balancer, address = self.balancers[service], member.endpoint.address
        self._at[address].remove((balancer, member))
        if not self._at[address]:
            del self._at[address]
        if probe := self._probes.pop(member, None):
            probe.cancel()
        self.version += 1
        balancer.remove(member)
        self.spawn(close())
        if why:
            self.tell(service, member, why)

    def offers(self, service: str, labels: Labels) -> list[Offer | None]:
        balancer = self.balancers.get(service)
        return [member.endpoint.offer for member in balancer.matching(labels)] if balancer else []

    def locate(
        self, handle: str, operation: str = "", service: str | None = None
    ) -> tuple[LoadBalancer, EndpointState] | None:
        """The endpoint that a handle is at or under. Where services share a URL, it is that service's,
        or else that of one with the operation."""
        own = self.balancers.get(service or "")
        path = handle.partition("?")[0].partition("#")[0]
        if ".." in path.replace("%2e", ".").replace("%2E", ".").replace("\\", "/").split("/"):
            return None
        while "://" in path:
            if found := self._at.get(path):
                return max(
                    found, key=lambda at: (at[0] is own, _offers(at[1].endpoint.offer, operation))
                )
            path = path.rpartition("/")[0]
        return None

    def stranger(self, url: str) -> tuple[LoadBalancer, EndpointState]:
        """Stands for a server that only documents name, so that it too has a queue and a budget."""
        from headrace_broker.transports.http import parse

        if (origin := str(parse(url).origin())) not in self._strangers:
            self._strangers[origin] = balancer, member = (
                LoadBalancer(),
                EndpointState("", self.plain(origin)),
            )
            balancer.add(member)
        return self._strangers[origin]

    def spawn(self, job: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run something until it ends or the registry is closed."""

        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled():
                task.result()  # The event loop logs what this raises.

        self._tasks.add(task := asyncio.create_task(job))
        task.add_done_callback(ended)
        return task

    async def close(self) -> None:
        while self._tasks:
            await asyncio.sleep(0)  # A task must have begun in order to clean up.
            for task in (tasks := list(self._tasks)):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(m.endpoint.close() for at in self._at.values() for _, m in at))
        if "http" in vars(self):
            await self.http.close()
        if "processes" in vars(self):
            self.processes.close()


def _offers(offer: Offer | None, operation: str) -> bool:
    return offer is not None and operation in offer.operations
