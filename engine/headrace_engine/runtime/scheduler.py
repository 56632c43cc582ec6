"""The scheduler: the one supervisor of a store's runs, under `run`, `try`, `embed` and `serve`.

A run that has something to do is *live*: it is in memory, and has a task that executes it. A run
that only waits for a timer, a signal or a rule is *parked* by `parking.py`: it is on disk alone,
with the time at which it is due. Any other run is *at rest*, and is loaded only to be commanded.

Commands take a run through `hold`, which locks it, loads it if need be, and returns once the
command is durable. Two things outlast the command that causes them, so they are stored with it
and taken up again after a crash: the clean-up of a cancelled run, and a handler's order to end all
runs of its document.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any, Literal, NamedTuple, NoReturn
from weakref import WeakValueDictionary

import msgspec

from headrace_broker.pacing import SLICE, in_slices
from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.network import Network
from headrace_engine.engine import Engine
from headrace_engine.listeners import Listeners
from headrace_engine.runtime.loading import load_run
from headrace_engine.runtime.repository import RunRepository
from headrace_engine.stages import Child
from headrace_engine.storage import RunFilter
from headrace_engine.storage.keys import Owner
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.tasks import Condition, Scope
from headrace_engine.workflow import external_exceptions
from headrace_engine.workflow.alerting import Retirement
from headrace_engine.workflow.context import Context, Environment
from headrace_engine.workflow.executor import clean_up, execute_run
from headrace_engine.workflow.lifecycle import (
    AT_REST,
    EXECUTING,
    STARTING_EVENTS,
    TRANSITIONS,
    ConflictError,
    Event,
    State,
)
from headrace_engine.workflow.ports import AlertSink, QueryService
from headrace_engine.workflow.risks import Risks
from headrace_engine.workflow.run import Origin, Run


class UnknownError(Exception):
    """Nothing has that name."""


class _Order(NamedTuple):
    """A handler's order to stop or cancel the runs of its document that had started by then."""

    event: Literal["stop", "cancel"]
    names: list[str]
    given: float


class SchedulerState(msgspec.Struct, frozen=True):
    """The stored state that all runs share."""

    orders: StateTree
    """By the run whose handler gave it: an `_Order` that has yet to be carried out."""
    clean_ups: StateTree
    """The cancelled runs that have yet to free what they hold."""
    inheritance: StateTree
    risks: StateTree

    @classmethod
    async def load(cls, engine: Engine) -> SchedulerState:
        return cls(
            orders=await engine.load_tree(Owner.ORDERS),
            clean_ups=await engine.load_tree(Owner.CLEAN_UPS),
            inheritance=await engine.load_tree(Owner.INHERITANCE),
            risks=await engine.load_tree(Owner.RISKS),
        )


class Scheduler:
    """Starts, holds, cancels and awaits runs. It implements the `Supervisor` that they call."""

    def __init__(
        self,
        engine: Engine,
        repository: RunRepository,
        state: SchedulerState,
        tasks: asyncio.TaskGroup,
        alerts: Callable[[], AlertSink],
        warehouse: Callable[[], QueryService],
    ) -> None:
        self._engine = engine
        self._group = tasks
        self._orders = state.orders
        self._clean_ups = state.clean_ups
        self.repository = repository
        self.environment = Environment(
            supervisor=self,
            rulebook=repository.rulebook,
            risks=Risks(state.risks, engine.now),
            inheritance=state.inheritance,
            alerts=alerts,
            warehouse=warehouse,
            run_pipeline=_run_pipeline,
            crash_guard=engine.crash_guard if engine.crash_guard.record else None,
        )
        self.live: dict[str, Run] = {}
        self.new_children: Listeners[Run] = Listeners()
        """Told of each run that a `<start>` has created, before it starts."""
        self.departures: Listeners[Run] = Listeners()
        """Told of each run that is no longer live."""
        self.is_draining = False
        self._starts_children = True
        self._pinned: dict[str, Run] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._watchers: dict[str, list[asyncio.Future[Run | None]]] = {}
        self._cleaning = 0
        self._ordered = Condition()
        self._changed = Condition()
        repository.transitions.add(self._on_transition)

    # Starting runs.

    def create(self, network: Network, values: Mapping[str, Any], start: bool) -> Run:
        run = self.repository.create(network, values)
        if start:
            self.launch(run, "start")
        return run

    def launch(self, run: Run, event: Event) -> None:
        """Make a run live, by the event `start`, `resume` or `wake`."""
        run.advance(event)
        self.live[run.id] = run
        self._tasks[run.id] = self._group.create_task(self._execute(run))
        if self.is_draining:
            run.park(0.0)

    def continue_run(self, run: Run) -> None:
        """Make a run live from whichever unfinished state it was left in."""
        if run.state is State.STOPPING:
            run.advance("halt")
        allowed = TRANSITIONS[run.state]
        self.launch(run, next(event for event in STARTING_EVENTS if event in allowed))

    async def wake(self, run_id: str) -> None:
        """Make a run live if it is parked, or if it was executing when its process ended."""
        with suppress(ConflictError, UnknownError):
            async with self.hold(run_id) as run:
                if run.id in self.live:
                    return
                if run.state is State.STOPPING and not run.is_ending:
                    run.advance("halt")
                elif run.state in (*EXECUTING, State.WAITING):
                    self.continue_run(run)

    def start_children(self, parent: Run, stage: str, children: Sequence[Child]) -> None:
        for child in children:
            origin = Origin(parent.id, stage, child.workflow, child.event)
            network = parent.network.rooted(child.workflow)
            run = self.repository.create(network, child.values, origin)
            self.new_children.notify(run)
            if self._starts_children:
                self.launch(run, "start")

    def hold_back_children(self) -> None:
        """From now on, store the runs that `<start>` creates without starting them."""
        self._starts_children = False

    async def _execute(self, run: Run) -> None:
        try:
            await execute_run(run, self.environment)
            if run.state is State.CANCELLED:
                await self._clean_up(run)
            await self._engine.journal.durable(run.tracker.flow.queue)
        finally:
            if self._tasks.get(run.id) is asyncio.current_task():
                self._retire_task(run)
        if run.state in AT_REST:
            self._announce_rest(run)

    def _retire_task(self, run: Run) -> None:
        del self.live[run.id]
        del self._tasks[run.id]
        run.tree.free_in_steps()
        self.departures.notify(run)
        self._changed.notify_all()

    # Finding and holding runs.

    async def find(self, name: str) -> str:
        """Return a run's id, given that id, or the name of a document for its newest run."""
        if name in self.live:
            return name
        for wanted in RunFilter(id=name), RunFilter(name=name):
            if records := await self._engine.store.runs(wanted, 1):
                return records[0].id
        raise UnknownError(f"no run has the id or name {name!r}")

    @asynccontextmanager
    async def hold(self, name: str) -> AsyncIterator[Run]:
        """Lock a run against other commands. What is done to it is durable when the block ends."""
        run_id = await self.find(name)
        async with self._locks.setdefault(run_id, asyncio.Lock()):
            run = self.live.get(run_id)
            if run and _is_leaving(run):
                await self.settled(run)
            run = self.live.get(run_id) or await self._load(run_id)
            try:
                yield run
            finally:
                stored = run.state  # The run may move on while this commits.
                await asyncio.shield(self._engine.journal.durable())
        if run.id not in self.live:
            run.tree.free_in_steps()
        if stored in AT_REST and run.state is stored:
            self._announce_rest(run)

    @asynccontextmanager
    async def inspect(self, name: str) -> AsyncIterator[Run]:
        """Like `hold`, to read a run. One that is only on disk needs no commit, nor room for one."""
        run_id = await self.find(name)
        async with self._locks.setdefault(run_id, asyncio.Lock()):
            if run_id not in self.live and run_id not in self._pinned:
                run = await self._load(run_id)
                yield run
                run.tree.free_in_steps()
                return
        async with self.hold(run_id) as run:
            yield run

    def pin(self, run: Run) -> None:
        """Keep this object for the run even while it is not live, for a caller who watches it."""
        self._pinned[run.id] = run

    async def _load(self, run_id: str) -> Run:
        if run_id in self._pinned:
            return self._pinned[run_id]
        records = await self._engine.store.runs(RunFilter(id=run_id), 1)
        if not records:
            raise UnknownError(f"the run {run_id} has been deleted")
        return await load_run(self._engine, self.repository, records[0])

    # Commands, for a run that is held.

    def signal(self, run: Run, name: str, value: Any) -> None:
        run.signal(name, value)
        if run.state is State.WAITING:
            self.launch(run, "wake")

    def raise_exception(self, run: Run, name: str, value: Any) -> None:
        """Raise an exception from outside. Parking ends the run's waits, so that it notices."""
        external_exceptions.add(run, name, value)
        if run.state is State.WAITING:
            self.launch(run, "wake")
        else:
            run.park(0.0)

    async def cancel(self, run: Run) -> None:
        """Abandon a run's calls under way. It is one small write, however much is going on."""
        run.advance("cancel")
        if task := self._tasks.get(run.id):
            task.cancel()
        # The clean-up is started before any wait, as the caller may itself be cancelled.
        self._cleaning += 1
        self._group.create_task(self._clean_up_in_background(run.id, run))
        await self._until_abandoned(run)

    async def _until_abandoned(self, run: Run) -> None:
        await self.settled(run)
        if run.id in self._tasks:  # The task was cancelled before it began.
            self._retire_task(run)

    # What follows from a command, and is stored until it is done.

    def _on_transition(self, run: Run) -> None:
        if run.state is not State.CANCELLED:
            return
        self._clean_ups.set(run.id, True)
        if run.network.alerts:
            self.environment.alerts().retire(Retirement(run=run.id))
        if run.network.pipelines:
            from headrace_engine.streaming.open_calls import report_abandoned  # It imports Arrow.

            report_abandoned(run)

    async def _clean_up(self, run: Run) -> None:
        job = partial(clean_up, run, self.environment)
        await self._engine.background.supervise(f"clean-up of {run.id}", job)
        self._clean_ups.drop(run.id)

    async def _clean_up_in_background(self, run_id: str, run: Run | None) -> None:
        try:
            job = partial(self._load_and_clean_up, run_id, run)
            await self._engine.background.restart(f"clean-up of {run_id}", job)
        finally:
            self._cleaning -= 1
            self._changed.notify_all()

    async def _load_and_clean_up(self, run_id: str, run: Run | None) -> None:
        try:
            run = run or await self._load(run_id)
            await self._until_abandoned(run)
            await self._clean_up(run)
        except UnknownError:
            self._clean_ups.drop(run_id)
        except ConflictError:
            pass  # It cannot be loaded just now. The next start tries again.

    def is_cleaning_up(self, run_id: str) -> bool:
        """Whether a cancelled run has yet to free what it holds, and so must not be deleted."""
        return run_id in self._clean_ups.values

    def resume_clean_ups(self) -> None:
        """Finish the clean-ups that a crash has cut short. Call it once endpoints are registered."""
        for run_id in list(self._clean_ups.values):
            self._cleaning += 1
            self._group.create_task(self._clean_up_in_background(run_id, None))

    def end_siblings(self, run: Run, event: Literal["stop", "cancel"]) -> None:
        self._orders.set(run.id, _Order(event, run.network.names, self._engine.now()))
        self._ordered.notify_all()

    async def follow_orders(self) -> NoReturn:
        """Carry out the orders of `end_siblings`, including those from before a crash."""
        while True:
            await self._ordered.wait_for(lambda: self._orders.values, Scope())
            await self._engine.journal.durable()
            for cause in list(self._orders.values):
                if order := self._orders.get(cause, _Order):
                    await self._follow(cause, order)
                self._orders.drop(cause)
            self._changed.notify_all()

    async def _follow(self, cause: str, order: _Order) -> None:
        states = tuple(state for state in State if order.event in TRANSITIONS[state])
        for name in order.names:
            for record in await self._engine.store.runs(RunFilter(name=name, states=states), -1):
                if record.id == cause or record.started > order.given:
                    continue
                with suppress(ConflictError, UnknownError):
                    async with self.hold(record.id) as run:
                        if order.event == "cancel":
                            await self.cancel(run)
                        else:
                            run.stop()

    # Waiting.

    async def settled(self, run: Run) -> None:
        """Wait until a run is no longer live."""
        if task := self._tasks.get(run.id):
            await asyncio.wait([task])

    async def until_idle(self) -> None:
        """Wait until no run is live, and no order or clean-up is left."""
        await self._changed.wait_for(
            lambda: not (self._tasks or self._orders.values or self._cleaning), Scope()
        )

    async def until_at_rest(self, run_id: str, limit_s: float) -> Run | None:
        """Return the run once it is durably at rest, or None after `limit_s` or on draining."""
        loop = asyncio.get_running_loop()
        watcher: asyncio.Future[Run | None] = loop.create_future()
        self._watchers.setdefault(run_id, []).append(watcher)
        timer = loop.call_later(0 if self.is_draining else limit_s, _answer, watcher, None)
        try:
            if run_id not in self.live:
                async with self.hold(run_id):
                    pass  # Releasing a run that is at rest announces it.
            return await watcher
        finally:
            timer.cancel()
            self._watchers[run_id].remove(watcher)
            if not self._watchers[run_id]:
                del self._watchers[run_id]

    def _announce_rest(self, run: Run) -> None:
        for watcher in self._watchers.get(run.id, ()):
            _answer(watcher, run)

    async def drain(self) -> None:
        """Park all live runs, letting their calls finish. They go on when the store is next opened."""
        self.is_draining = True
        async for run in in_slices(list(self.live.values())):
            run.park(0.0)
        for watchers in self._watchers.values():
            for watcher in watchers:
                _answer(watcher, None)
        while self._tasks:
            await asyncio.wait(list(islice(self._tasks.values(), SLICE)))


def _is_leaving(run: Run) -> bool:
    """Whether a live run is about to leave memory, and has no call to wait for."""
    return not run.tracker.busy and (run.is_parking or run.state not in EXECUTING)


def _answer(watcher: asyncio.Future[Run | None], run: Run | None) -> None:
    if not watcher.done():
        watcher.set_result(run)


async def _run_pipeline(pipeline: Pipeline, context: Context) -> None:
    from headrace_engine.streaming.driver import PipelineDriver  # It imports Arrow and DuckDB.

    await PipelineDriver(pipeline, context).run()
