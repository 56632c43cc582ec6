"""The service registry: the endpoints behind each logical name, and behind each address.

Each service has a `LoadBalancer`, which is created when its name is first used. Endpoints are also
indexed by address, so that a call to a URL or to an instance's handle shares the capacity and the
credentials of the endpoint that it lies under. The registry owns the background tasks (probes and
pools), the HTTP connections and the child processes, and `close` ends them all.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Coroutine
from functools import cached_property
from typing import TYPE_CHECKING, Any

from headrace_broker.calls import Endpoint
from headrace_broker.deadlines import Deadlines
from headrace_broker.endpoint_state import EndpointState
from headrace_broker.load_balancer import LoadBalancer
from headrace_broker.memory.budget import MemoryBudget
from headrace_broker.replies import Replies
from headrace_broker.restarting import restarting
from headrace_broker.signatures import Offer
from headrace_dscl.elements.common import Labels

if TYPE_CHECKING:
    from headrace_broker.processes import Processes
    from headrace_broker.transports.http import HttpClient


Listener = Callable[[str, EndpointState, str], object]
"""Takes a service's name, one of its endpoints, and a word for what has happened to the endpoint."""


class Registry:
    """Holds all endpoints, and the resources that they share."""

    def __init__(self, memory: MemoryBudget | None = None) -> None:
        self.memory = memory or MemoryBudget()
        self.replies = Replies(self.memory, lambda: self.deadlines)
        self.balancers: defaultdict[str, LoadBalancer] = defaultdict(LoadBalancer)
        self.version = 0
        """Rises whenever an endpoint comes or goes."""
        self._listeners: list[Listener] = []
        self._drained: set[tuple[str, str]] = set()
        """The service and the id of each drained endpoint, whether or not it is registered now."""
        self._by_address: dict[str, list[tuple[LoadBalancer, EndpointState]]] = {}
        self._ad_hoc: dict[str, tuple[LoadBalancer, EndpointState]] = {}
        self._probes: dict[EndpointState, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @cached_property
    def deadlines(self) -> Deadlines:
        """The timer for all calls. It is created at first use, as it needs a running loop."""
        return Deadlines()

    # These two are slow to import, and many a short run needs neither.

    @cached_property
    def http(self) -> HttpClient:
        from headrace_broker.transports.http import HttpClient

        return HttpClient(self.replies)

    @cached_property
    def processes(self) -> Processes:
        from headrace_broker.processes import Processes

        return Processes()

    def plain_endpoint(self, url: str) -> Endpoint:
        """Return an endpoint for plain HTTP and JSON at a URL. Raises `InvalidError` for a bad URL."""
        from headrace_broker.transports.http import Site
        from headrace_broker.transports.plain import PlainEndpoint

        return PlainEndpoint(Site(self.http, url))

    def subscribe(self, listener: Listener) -> None:
        """Call `listener` whenever an endpoint comes, goes, changes health, or is (un)drained."""
        self._listeners.append(listener)

    def _notify(self, service: str, state: EndpointState, event: str) -> None:
        for listener in self._listeners:
            listener(service, state, event)

    def find(self, service: str, name: str) -> EndpointState | None:
        """Return the endpoint of a service that has this id, or None."""
        balancer = self.balancers.get(service)
        if balancer is None:
            return None
        return next((state for state in balancer.endpoints if state.name == name), None)

    def set_drained(self, service: str, name: str, is_drained: bool) -> None:
        """Stop or resume giving new calls to the endpoint with this id.

        The setting also applies to any endpoint that is added under that id later. Either change
        ends the endpoint's ejection and its Retry-After.
        """
        if is_drained:
            self._drained.add((service, name))
        else:
            self._drained.discard((service, name))
        if state := self.find(service, name):
            state.drained = is_drained
            state.resting_until = 0.0
            state.readmit()
            self.balancers[service].changed()
            self._notify(service, state, "drained" if is_drained else "undrained")

    def add(self, service: str, state: EndpointState) -> None:
        """Add an endpoint to a service, and wake the calls that wait for one."""
        self.version += 1
        state.drained = (service, state.name) in self._drained
        self._by_address.setdefault(state.endpoint.address, []).append(
            (self.balancers[service], state)
        )
        self.balancers[service].add(state)
        self._notify(service, state, "registered")

    def probe(self, service: str, state: EndpointState, health: str | None) -> None:
        """Start probing an HTTP endpoint: with a GET of `health`, or else by connecting."""
        from headrace_broker.probes import watch

        def changed(is_up: bool) -> None:
            self.balancers[service].changed()
            self._notify(service, state, "up" if is_up else "down")

        self._probes[state] = self.spawn(restarting(lambda: watch(state, health, changed)))

    def remove(self, service: str, state: EndpointState, why: str) -> None:
        """Stop giving calls to an endpoint, and close it once those in flight have ended.

        `why` is reported as the event. It is empty for an endpoint that has been replaced, which is
        not reported.
        """

        async def close() -> None:
            try:
                await state.idle()
            finally:
                await state.endpoint.close()

        balancer = self.balancers[service]
        address = state.endpoint.address
        self._by_address[address].remove((balancer, state))
        if not self._by_address[address]:
            del self._by_address[address]
        if probe := self._probes.pop(state, None):
            probe.cancel()
        self.version += 1
        balancer.remove(state)
        self.spawn(close())
        if why:
            self._notify(service, state, why)

    def offers(self, service: str, labels: Labels) -> list[Offer | None]:
        """Return the offer of each endpoint with these labels, or None where it is not known."""
        balancer = self.balancers.get(service)
        return [state.endpoint.offer for state in balancer.matching(labels)] if balancer else []

    def locate(
        self, handle: str, operation: str = "", service: str | None = None
    ) -> tuple[LoadBalancer, EndpointState] | None:
        """Return the endpoint whose address is the longest prefix of a handle, with its balancer.

        Where services share that address, `service` is preferred, and then one that offers
        `operation`. A handle with `..` in its path is under no endpoint.
        """
        own = self.balancers.get(service or "")
        path = handle.partition("?")[0].partition("#")[0]
        if ".." in path.replace("%2e", ".").replace("%2E", ".").replace("\\", "/").split("/"):
            return None
        while "://" in path:
            if found := self._by_address.get(path):
                return max(
                    found, key=lambda at: (at[0] is own, _offers(at[1].endpoint.offer, operation))
                )
            path = path.rpartition("/")[0]
        return None

    def ad_hoc_endpoint(self, url: str) -> tuple[LoadBalancer, EndpointState]:
        """Return an endpoint for a server that is not registered, and that a document names by URL.

        Each origin gets a load balancer of its own, so that it too has a queue and a retry budget.
        """
        from headrace_broker.transports.http import parse

        origin = str(parse(url).origin())
        if origin not in self._ad_hoc:
            state = EndpointState("", self.plain_endpoint(origin))
            balancer = LoadBalancer()
            balancer.add(state)
            self._ad_hoc[origin] = balancer, state
        return self._ad_hoc[origin]

    def spawn(self, job: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run a background task until it ends or the registry is closed."""

        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled():
                task.result()  # The event loop logs what this raises.

        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(ended)
        return task

    async def close(self) -> None:
        """Cancel the background tasks, and close every endpoint and shared resource."""
        while self._tasks:
            await asyncio.sleep(0)  # A task must have begun in order to clean up.
            tasks = list(self._tasks)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        states = [state for found in self._by_address.values() for _, state in found]
        await asyncio.gather(*(state.endpoint.close() for state in states))
        if "http" in vars(self):
            await self.http.close()
        if "processes" in vars(self):
            self.processes.close()


def _offers(offer: Offer | None, operation: str) -> bool:
    return offer is not None and operation in offer.operations
