"""Pools: endpoints that the broker itself starts and retires, as a policy says."""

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

_TICK_S, _LOOK_S = 0.1, 0.02
_RESTART_FIRST_S, _RESTART_MAX_S = 0.25, 30.0
_STEADY_S = 10.0
"""A process that ends sooner than this after its start puts off the next start."""
_STOP_S, _SICK_S = 10.0, 30.0
LOAD_CAPACITY = 4


def is_in_slot(during: str, timezone: str, now: float) -> bool:
    """Whether the minute that the zone's clocks show matches a cron expression.

    The time has no zone, so that cron's rules for a change of the clocks do not apply.
    """
    minute = datetime.fromtimestamp(now // 60 * 60, ZoneInfo(timezone)).replace(tzinfo=None)
    return next(CronSim(during, minute - timedelta(seconds=1)), None) == minute


class _Worker:
    def __init__(self, name: str) -> None:
        self.name, self.retire = name, asyncio.Event()
        self.member: EndpointState | None = None
        self.well_at = 0.0


class Pool:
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
        self._registry, self._service, self._config = registry, service, config
        self._policy: PoolConfig = config.pool
        self._endpoint_at, self._folder, self._env, self._now = endpoint_at, folder, env, now
        self._inherited = inherited
        self._secrets = secrets
        self._balancer = registry.balancers[service]
        self._capacity = config.capacity or (
            LOAD_CAPACITY if self._policy.policy == "load" else None
        )
        self._workers: list[_Worker] = []
        self._needs: deque[tuple[float, int]] = deque()
        """The sizes that were needed in the last `idle`, each larger than all after it."""
        self._trouble, self._restart_s, self._not_before = "", 0.0, 0.0
        self._announce()

    def _is_in_slot(self) -> bool:
        if self._policy.policy != "slot":
            return True
        return is_in_slot(self._policy.during, self._policy.timezone, self._now())

    def _wanted(self, now: float) -> int:
        policy, balancer = self._policy, self._balancer
        demand, balancer.peak = max(balancer.peak, balancer.demand), 0
        if policy.policy in ("fixed", "slot"):
            return policy.size if self._is_in_slot() else policy.min
        by_load = math.ceil(demand / (self._capacity or 1))
        need = min(by_load if policy.policy == "load" else policy.size * bool(demand), policy.size)
        while self._needs and self._needs[-1][1] <= need:
            self._needs.pop()
        self._needs.append((now, need))
        while self._needs[0][0] < now - parse_duration(policy.idle):
            self._needs.popleft()
        return max(self._needs[0][1], policy.min)

    def _announce(self) -> None:
        """Tell the calls that find no endpoint whether one is coming."""
        is_closed = not (self._policy.min or self._is_in_slot())
        absence = "it is outside its pool's time slot" if is_closed else self._trouble
        if (absence, not absence) != (self._balancer.absence, self._balancer.is_growing):
            self._balancer.absence, self._balancer.is_growing = absence, not absence
            self._balancer.changed()

    async def run(self) -> None:
        clock = asyncio.get_running_loop().time
        async with asyncio.TaskGroup() as tasks:
            while True:
                wanted = self._wanted(clock())
                staying = [worker for worker in self._workers if not worker.retire.is_set()]
                # One that is retiring counts until it has gone, so `size` is never exceeded.
                for _ in range(min(wanted - len(staying), self._policy.size - len(self._workers))):
                    if clock() >= self._not_before:
                        names = (f"pool-{number + 1}" for number in range(self._policy.size))
                        taken = {worker.name for worker in self._workers}
                        self._workers.append(
                            worker := _Worker(next(n for n in names if n not in taken))
                        )
                        tasks.create_task(self._keep(worker))
                for worker in staying:
                    if not (worker.member and worker.member.sick):
                        worker.well_at = clock()
                    elif clock() - worker.well_at > _SICK_S:
                        worker.retire.set()
                spare = [
                    w for w in staying if not (w.member and (w.member.instances or w.member.making))
                ]
                for worker in spare[::-1][: max(len(staying) - wanted, 0)]:
                    worker.retire.set()
                self._announce()
                await asyncio.sleep(_TICK_S)

    async def _keep(self, worker: _Worker) -> None:
        clock = asyncio.get_running_loop().time
        began = clock()
        try:
            with tempfile.TemporaryDirectory(prefix="headrace-pool-") as private:
                trouble = await self._live(worker, Path(private, "kit"))
        except OSError as error:
            trouble = f"cannot be run: {error.strerror}"
        finally:
            self._workers.remove(worker)
        if not trouble or (worker.member and clock() - began >= _STEADY_S):
            self._restart_s = 0.0
        elif clock() >= self._not_before:
            self._restart_s = min(max(self._restart_s * 2, _RESTART_FIRST_S), _RESTART_MAX_S)
            self._not_before = clock() + self._restart_s
        if trouble and not worker.member:
            self._trouble = f"its pool's command {self._policy.command[0]} {trouble}"
            self._trouble += " on Ray" * bool(self._policy.ray)

    async def _live(self, worker: _Worker, kit_file: Path) -> str:
        """One process from its start to its end. Gives what went wrong, if anything."""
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
                endpoint = await self._ready(url, kit_file, ended, retired)
                if endpoint:
                    await self._serve(worker, endpoint, ended, retired)
                if ended.done():
                    return f"ended with exit status {ended.result()}"
                return "" if retired.done() else f"was not ready within {self._policy.start_within}"
            finally:
                retired.cancel()
                signal_group(process.pid, signal.SIGTERM)
                await asyncio.wait([ended], timeout=_STOP_S)

    async def _ready(
        self, url: str, kit_file: Path, *ends: asyncio.Task[object]
    ) -> Endpoint | None:
        told = kit_file.with_suffix(".url")
        with suppress(TimeoutError):
            async with asyncio.timeout(parse_duration(self._policy.start_within)):
                while not any(end.done() for end in ends):
                    url = url or (told.read_text() if told.exists() else "")
                    endpoint = self._endpoint_at(url) if url else None
                    if endpoint and not await endpoint.site.probe(self._config.health):
                        if kit_file.exists():
                            kit = msgspec.json.decode(kit_file.read_bytes(), type=Kit)
                            return hosted(self._registry.http, url, kit, self._secrets)
                        return endpoint
                    await asyncio.sleep(_LOOK_S)
        return None

    async def _serve(
        self,
        worker: _Worker,
        endpoint: Endpoint,
        ended: asyncio.Task[int],
        retired: asyncio.Task[object],
    ) -> None:
        worker.member = member = EndpointState(
            worker.name, endpoint, "pool", self._config.labels, self._capacity
        )
        self._trouble = ""
        self._registry.add(self._service, member)
        if self._config.health:
            self._registry.probe(self._service, member, self._config.health)
        try:
            await asyncio.wait([ended, retired], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._registry.remove(self._service, member, "exited" if ended.done() else "retired")
        await member.idle()
