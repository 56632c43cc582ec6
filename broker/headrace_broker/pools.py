"""Pools: endpoints whose processes the broker itself starts, scales and retires.

`Pool.run` is a reconciliation loop. Each tick it computes the desired size from the policy (fixed,
a time slot, load, or scale to zero when idle), starts the workers that are missing, and retires
those that are surplus or have long been unhealthy. A worker that holds instances is never surplus.

Each worker has a task that starts its process, waits until it answers, registers it as an endpoint,
and removes the endpoint when the process exits or is retired. A retired process finishes its calls
before it gets SIGTERM. A process that crashes soon after its start delays the next, with backoff.
"""

import asyncio
import math
import signal
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT
from zoneinfo import ZoneInfo

import msgspec
from cronsim import CronSim

from headrace_broker.backoff import Backoff
from headrace_broker.calls import Endpoint
from headrace_broker.config import PoolConfig, ServiceConfig
from headrace_broker.endpoint_state import EndpointState
from headrace_broker.kit.wire import Kit
from headrace_broker.launching import launch
from headrace_broker.processes import relaying, signal_group
from headrace_broker.registry import Registry
from headrace_broker.secrets import Secrets
from headrace_broker.transports.http import HttpEndpoint
from headrace_broker.transports.link import hosted
from headrace_dscl.durations import parse_duration

_TICK_S = 0.1
_READY_POLL_S = 0.02
_RESTART_BACKOFF = Backoff(0.25, 30.0)
_STEADY_S = 10.0
"""A process that ends sooner than this after its start delays the next start."""
_STOP_S = 10.0
"""How long a process has between SIGTERM and SIGKILL."""
_UNHEALTHY_MAX_S = 30.0
LOAD_CAPACITY = 4
"""The default number of calls at a time for each process, under the `load` policy."""


def is_in_slot(during: str, timezone: str, now: float) -> bool:
    """Whether the minute that the zone's clocks show matches a cron expression.

    The time has no zone, so that cron's rules for a change of the clocks do not apply.
    """
    minute = datetime.fromtimestamp(now // 60 * 60, ZoneInfo(timezone)).replace(tzinfo=None)
    return next(CronSim(during, minute - timedelta(seconds=1)), None) == minute


class _Worker:
    """One process of a pool, from before it starts until it has exited."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.retire = asyncio.Event()
        self.state: EndpointState | None = None
        """Its endpoint, once the process has become ready."""
        self.healthy_at = 0.0

    @property
    def holds_instances(self) -> bool:
        return bool(self.state and (self.state.instances or self.state.creating))


class Pool:
    """Keeps the number of processes that a service's pool policy asks for."""

    def __init__(
        self,
        registry: Registry,
        service: str,
        config: ServiceConfig,
        endpoint_at: Callable[[str], HttpEndpoint],
        folder: Path,
        inherited: Mapping[str, str],
        env: Mapping[str, str],
        secrets: Secrets,
        now: Callable[[], float] = time.time,
    ) -> None:
        assert config.pool
        self._registry = registry
        self._service = service
        self._config = config
        self._policy: PoolConfig = config.pool
        self._endpoint_at = endpoint_at
        self._folder = folder
        self._env = env
        self._now = now
        self._inherited = inherited
        self._secrets = secrets
        self._balancer = registry.balancers[service]
        self._capacity = config.capacity or (
            LOAD_CAPACITY if self._policy.policy == "load" else None
        )
        self._workers: list[_Worker] = []
        self._needs: deque[tuple[float, int]] = deque()
        """A sliding maximum: the sizes needed in the last `idle`, each larger than all after it."""
        self._start_error = ""
        self._restart_s = 0.0
        self._not_before = 0.0
        self._publish_status()

    def _is_in_slot(self) -> bool:
        if self._policy.policy != "slot":
            return True
        return is_in_slot(self._policy.during, self._policy.timezone, self._now())

    def _desired_size(self, now: float) -> int:
        """Return how many processes should run now. A pool shrinks only after `idle`."""
        policy = self._policy
        demand = max(self._balancer.peak, self._balancer.demand)
        self._balancer.peak = 0
        if policy.policy in ("fixed", "slot"):
            return policy.size if self._is_in_slot() else policy.min
        if policy.policy == "load":
            need = min(math.ceil(demand / (self._capacity or 1)), policy.size)
        elif demand:
            need = policy.size
        else:
            need = 0
        while self._needs and self._needs[-1][1] <= need:
            self._needs.pop()
        self._needs.append((now, need))
        while self._needs[0][0] < now - parse_duration(policy.idle):
            self._needs.popleft()
        return max(self._needs[0][1], policy.min)

    def _publish_status(self) -> None:
        """Tell the calls that find no endpoint whether one is coming."""
        is_closed = not (self._policy.min or self._is_in_slot())
        reason = "it is outside its pool's time slot" if is_closed else self._start_error
        is_growing = not reason
        balancer = self._balancer
        if reason != balancer.absence or is_growing != balancer.is_growing:
            balancer.absence = reason
            balancer.is_growing = is_growing
            balancer.changed()

    async def run(self) -> None:
        """Start and retire workers until cancelled."""
        clock = asyncio.get_running_loop().time
        async with asyncio.TaskGroup() as tasks:
            while True:
                now = clock()
                desired = self._desired_size(now)
                active = [worker for worker in self._workers if not worker.retire.is_set()]
                # A retiring worker counts until it has gone, so `size` is never exceeded.
                missing = min(desired - len(active), self._policy.size - len(self._workers))
                if now >= self._not_before:
                    for _ in range(missing):
                        tasks.create_task(self._supervise(self._add_worker()))
                _retire_unhealthy(active, now)
                _retire_surplus(active, desired)
                self._publish_status()
                await asyncio.sleep(_TICK_S)

    def _add_worker(self) -> _Worker:
        """Add a worker under the lowest number that is free."""
        taken = {worker.name for worker in self._workers}
        names = (f"pool-{number}" for number in range(1, self._policy.size + 1))
        worker = _Worker(next(name for name in names if name not in taken))
        self._workers.append(worker)
        return worker

    async def _supervise(self, worker: _Worker) -> None:
        """Run a worker's process, and delay the next start if it failed early."""
        clock = asyncio.get_running_loop().time
        began = clock()
        try:
            with tempfile.TemporaryDirectory(prefix="headrace-pool-") as private:
                error = await self._run_process(worker, Path(private, "kit"))
        except OSError as cause:
            error = f"cannot be run: {cause.strerror}"
        finally:
            self._workers.remove(worker)
        if not error or (worker.state and clock() - began >= _STEADY_S):
            self._restart_s = 0.0
        elif clock() >= self._not_before:
            self._restart_s = _RESTART_BACKOFF.next_s(self._restart_s)
            self._not_before = clock() + self._restart_s
        if error and not worker.state:
            self._start_error = f"its pool's command {self._policy.command[0]} {error}"
            if self._policy.ray:
                self._start_error += " on Ray"

    async def _run_process(self, worker: _Worker, kit_file: Path) -> str:
        """Run one process from its start to its end.

        Return what went wrong, or "" if it was retired.
        """
        command, own, url = launch(self._policy, self._env, kit_file)
        env = {**self._inherited, **self._env, **own}
        output = PIPE if self._secrets.values else sys.stderr.fileno()
        async with (
            self._registry.processes.run(
                command, self._folder, env, stdin=DEVNULL, stdout=output, stderr=STDOUT
            ) as process,
            relaying(process.stdout, self._secrets),
        ):
            ended = asyncio.create_task(process.wait())
            retired = asyncio.create_task(worker.retire.wait())
            try:
                endpoint = await self._wait_until_ready(url, kit_file, ended, retired)
                if endpoint:
                    await self._serve(worker, endpoint, ended, retired)
                if ended.done():
                    return f"ended with exit status {ended.result()}"
                return "" if retired.done() else f"was not ready within {self._policy.start_within}"
            finally:
                retired.cancel()
                signal_group(process.pid, signal.SIGTERM)
                await asyncio.wait([ended], timeout=_STOP_S)

    async def _wait_until_ready(
        self, url: str, kit_file: Path, *ends: asyncio.Task[object]
    ) -> Endpoint | None:
        """Return the process's endpoint once it passes a probe.

        Return None if `start_within` passes or one of `ends` is done first.
        """
        url_file = kit_file.with_suffix(".url")
        with suppress(TimeoutError):
            async with asyncio.timeout(parse_duration(self._policy.start_within)):
                while not any(end.done() for end in ends):
                    if not url and url_file.exists():
                        url = url_file.read_text()
                    endpoint = self._endpoint_at(url) if url else None
                    if endpoint and not await endpoint.site.probe(self._config.health):
                        if kit_file.exists():
                            kit = msgspec.json.decode(kit_file.read_bytes(), type=Kit)
                            return hosted(self._registry.http, url, kit, self._secrets)
                        return endpoint
                    await asyncio.sleep(_READY_POLL_S)
        return None

    async def _serve(
        self,
        worker: _Worker,
        endpoint: Endpoint,
        ended: asyncio.Task[int],
        retired: asyncio.Task[object],
    ) -> None:
        """Keep the endpoint registered until its process ends or is retired, then let calls finish."""
        state = EndpointState(worker.name, endpoint, "pool", self._config.labels, self._capacity)
        worker.state = state
        self._start_error = ""
        self._registry.add(self._service, state)
        if self._config.health:
            self._registry.probe(self._service, state, self._config.health)
        try:
            await asyncio.wait([ended, retired], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._registry.remove(self._service, state, "exited" if ended.done() else "retired")
        await state.idle()


def _retire_unhealthy(workers: list[_Worker], now: float) -> None:
    """Retire the workers whose health check has been failing for too long."""
    for worker in workers:
        if not (worker.state and worker.state.health_error):
            worker.healthy_at = now
        elif now - worker.healthy_at > _UNHEALTHY_MAX_S:
            worker.retire.set()


def _retire_surplus(workers: list[_Worker], desired: int) -> None:
    """Retire the workers beyond the desired number, newest first, sparing those with instances."""
    surplus = max(len(workers) - desired, 0)
    removable = [worker for worker in reversed(workers) if not worker.holds_instances]
    for worker in removable[:surplus]:
        worker.retire.set()
