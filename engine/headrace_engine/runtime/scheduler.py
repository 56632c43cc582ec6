"""All the runs of a store. Only those with something to do are in memory."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, Literal, NamedTuple, NoReturn
from weakref import WeakValueDictionary

import msgspec

from headrace_broker.faults import Fault
from headrace_dscl.errors import DocumentError
from headrace_dscl.network import Network
from headrace_engine.engine import Engine
from headrace_engine.storage import RunFilter
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.workflow import external_exceptions
from headrace_engine.workflow.lifecycle import AT_REST, TRANSITIONS, ConflictError, Event, State
from headrace_engine.workflow.run import Run

SWEEP_S = 0.5
_PARK_FROM_S = 5.0
"""A shorter wait is spent in memory."""
_WAKE_AT_ONCE = 200
_MOVING = State.RUNNING, State.STOPPING


class UnknownError(Exception):
    """Nothing has that name."""


class _Order(NamedTuple):
    event: Literal["stop", "cancel"]
    names: list[str]
    given: float


class Scheduler:
    def __init__(self, engine: Engine, tasks: asyncio.TaskGroup, orders: StateTree) -> None:
        self._engine, self._group = engine, tasks
        self.live: dict[str, Run] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._watchers: dict[str, list[asyncio.Future[Run | None]]] = {}
        self._next_wake = 0.0
        self._draining = False
        self._orders, engine.spread = orders, self._spread
        engine.start = lambda run: self.launch(run, "start")

    def create(self, network: Network, values: dict[str, Any], start: bool) -> Run:
        run = self._engine.create(network, values)
        if start:
            self.launch(run, "start")
        return run

    async def find(self, name: str) -> str:
        """A run's id, from that or from the name of its document, which stands for its newest run."""
        if name in self.live:
            return name
        store = self._engine.store
        for record in await store.runs(RunFilter(id=name), 1) or await store.runs(
            RunFilter(name=name), 1
        ):
            return record.id
        raise UnknownError(f"no run has the id or name {name!r}")

    @asynccontextmanager
    async def hold(self, name: str) -> AsyncIterator[Run]:
        """A run that nobody else commands meanwhile. What is done to it is durable on leaving."""
        run_id = await self.find(name)
        async with self._locks.setdefault(run_id, asyncio.Lock()):
            # One that is about to leave memory is taken from the store, once it has.
            run = self.live.get(run_id)
            if run and not run.busy and (run.is_parking or run.state not in _MOVING):
                await self.settled(run)
            run = self.live.get(run_id) or await self._load(run_id)
            try:
                yield run
            finally:
                stored = run.state  # It may move on while this commits.
                await asyncio.shield(self._engine.journal.durable())
        if stored in AT_REST and run.state is stored:
            self._announce_rest(run)

    async def _load(self, run_id: str) -> Run:
        if not (records := await self._engine.store.runs(RunFilter(id=run_id), 1)):
            raise UnknownError(f"the run {run_id} has been deleted")
        try:
            return await self._engine.load(records[0])
        except DocumentError as error:
            # As when a stage's package has been removed. It can be resumed once that is back.
            if records[0].state in (*_MOVING, State.WAITING):
                fault = msgspec.json.encode(Fault("error", str(error), activity="composition"))
                self._engine.journal.changes.runs[run_id] = records[0]._replace(
                    state=State.FAILED.value, fault=fault, wake=None
                )
                await self._engine.journal.durable()
            raise ConflictError(
                f"the document of run {run_id} no longer compiles: {error}"
            ) from None

    def launch(self, run: Run, event: Event) -> None:
        run.advance(event)
        self.live[run.id] = run
        self._tasks[run.id] = self._group.create_task(self._carry(run))
        if self._draining:
            run.park(0.0)

    async def _carry(self, run: Run) -> None:
        try:
            await run.proceed()
        finally:
            if self._tasks.get(run.id) is asyncio.current_task():
                del self.live[run.id], self._tasks[run.id]
        if run.state in AT_REST:
            self._announce_rest(run)
        elif run.wake is not None:
            self._next_wake = min(self._next_wake, run.wake)

    def _announce_rest(self, run: Run) -> None:
        for watcher in self._watchers.get(run.id, ()):
            _answer(watcher, run)

    async def settled(self, run: Run) -> None:
        if task := self._tasks.get(run.id):
            await asyncio.wait([task])

    async def until_at_rest(self, run_id: str, limit_s: float) -> Run | None:
        """The run once it is durably at rest, or None if the time is up or the engine drains first."""
        loop = asyncio.get_running_loop()
        watcher: asyncio.Future[Run | None] = loop.create_future()
        self._watchers.setdefault(run_id, []).append(watcher)
        timer = loop.call_later(0 if self._draining else limit_s, _answer, watcher, None)
        try:
            if run_id not in self.live:
                async with self.hold(run_id):
                    pass  # Letting go of one that is at rest announces it.
            return await watcher
        finally:
            timer.cancel()
            self._watchers[run_id].remove(watcher)
            if not self._watchers[run_id]:
                del self._watchers[run_id]

    def signal(self, run: Run, name: str, value: Any) -> None:
        run.signal(name, value)
        if run.state is State.WAITING:
            self.launch(run, "wake")

    def raise_exception(self, run: Run, name: str, value: Any) -> None:
        """Waits end when the run is parked, and whatever takes them up again raises it."""
        external_exceptions.add(run, name, value)
        if run.state is State.WAITING:
            self.launch(run, "wake")
        else:
            run.park(0.0)

    def _spread(self, run: Run, event: Literal["stop", "cancel"]) -> None:
        self._orders.set(run.id, _Order(event, run.network.names, self._engine.now()))

    async def _obey(self, cause: str, order: "_Order") -> None:
        states = tuple(state for state in State if order.event in TRANSITIONS[state])
        for name in order.names:
            for record in await self._engine.store.runs(RunFilter(name=name, states=states), -1):
                with suppress(ConflictError, UnknownError):
                    if record.id != cause and record.started <= order.given:
                        async with self.hold(record.id) as run:
                            await self.cancel(run) if order.event == "cancel" else run.stop()

    async def cancel(self, run: Run) -> None:
        """Calls under way are abandoned. It is one small write, however much is going on."""
        run.advance("cancel")
        if task := self._tasks.get(run.id):
            task.cancel()
            await asyncio.wait([task])
            self.live.pop(run.id, None)
            self._tasks.pop(run.id, None)
        self._group.create_task(run.clean_up())

    async def drain(self) -> None:
        """Let calls under way finish. Each run goes on when the store is next opened."""
        self._draining = True
        for run in self.live.values():
            run.park(0.0)
        for watchers in self._watchers.values():
            for watcher in watchers:
                _answer(watcher, None)
        while self._tasks:
            await asyncio.wait(list(self._tasks.values()))

    async def run_loop(self) -> NoReturn:
        """Take up the runs that had a process, then park those that idle and wake those that are due."""
        engine = self._engine
        orphans = await engine.store.runs(RunFilter(states=_MOVING), -1)
        for first in range(0, len(orphans), _WAKE_AT_ONCE):
            await asyncio.gather(
                *(self._wake(record.id) for record in orphans[first : first + _WAKE_AT_ONCE])
            )
        while True:
            for cause in list(self._orders.values):
                await engine.journal.durable()
                if order := self._orders.get(cause, _Order):
                    await self._obey(cause, order)
                self._orders.drop(cause)
            for run in self.live.values():
                if (wake := run.idle_until()) and wake > engine.now() + _PARK_FROM_S:
                    run.park(wake)
            while self._next_wake <= (soon := engine.now() + 2 * SWEEP_S) and not self._draining:
                self._next_wake = math.inf
                due = await engine.store.sleepers(_WAKE_AT_ONCE)
                await asyncio.gather(*(self._wake(run_id) for run_id, wake in due if wake <= soon))
                later = [wake for _, wake in due if wake > soon]
                self._next_wake = min(
                    self._next_wake, later[0] if later else 0.0 if due else math.inf
                )
            await asyncio.sleep(SWEEP_S)

    async def _wake(self, run_id: str) -> None:
        with suppress(ConflictError, UnknownError):
            async with self.hold(run_id) as run:
                if run.id not in self.live and run.state is State.STOPPING:
                    run.advance("halt")
                    if run.is_ending:
                        self.launch(run, "resume")
                elif run.id not in self.live and run.state in (State.RUNNING, State.WAITING):
                    self.launch(run, "wake")


def _answer(watcher: asyncio.Future[Run | None], run: Run | None) -> None:
    if not watcher.done():
        watcher.set_result(run)
