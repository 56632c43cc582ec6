"""Keeps only busy runs in memory, so that a server can hold millions of waiting ones."""

import asyncio
import math
from collections.abc import Iterable
from typing import NoReturn

from headrace_broker.memory import usage
from headrace_broker.pacing import in_slices, snapshot
from headrace_engine.engine import Engine
from headrace_engine.runtime.scheduler import Scheduler
from headrace_engine.storage import RunFilter
from headrace_engine.workflow import variable_sizes
from headrace_engine.workflow.lifecycle import EXECUTING
from headrace_engine.workflow.run import Run

SWEEP_S = 0.5
_PARK_FROM_S = 5.0
"""A shorter wait is spent in memory, unless that is needed."""
_WAKE_EARLY_S = 2 * SWEEP_S
_WAKE_AT_ONCE = 200
_LOADERS = 4
"""A run's size is not known until it has been loaded, so only a few are loaded at a time."""


class Parking:
    """Parks the runs that only wait, and wakes each when it is due. It is a server's timer service."""

    def __init__(self, engine: Engine, scheduler: Scheduler) -> None:
        self._engine = engine
        self._scheduler = scheduler
        self._next_wake = 0.0
        """No parked run is due before this time."""
        self._is_memory_needed = False
        self._large: dict[str, int] = {}
        """By the id of each run that was parked with large variables: their size."""
        scheduler.departures.add(self._note_wake)
        usage.reclaimables.add(self)

    def reclaim(self) -> None:
        """Have the next sweep park the runs whose waits are short, too."""
        self._is_memory_needed = True

    async def run_loop(self) -> NoReturn:
        self._next_wake = 0.0  # The loop is started again after a failure.
        await self._recover()
        while True:
            await self._park_idle()
            await self._wake_due()
            await asyncio.sleep(SWEEP_S)

    def _note_wake(self, run: Run) -> None:
        if run.wake is None:
            self._large.pop(run.id, None)
        else:
            self._next_wake = min(self._next_wake, run.wake)

    async def _recover(self) -> None:
        """Wake the runs that were executing when the last process ended."""
        orphans = await self._engine.store.runs(RunFilter(states=EXECUTING), -1)
        left = [record.id for record in orphans]
        while left := await self._wake(left):
            await self._park_idle()
            await asyncio.sleep(SWEEP_S)

    async def _park_idle(self) -> None:
        is_crowded = self._is_memory_needed or not variable_sizes.has_room(self._engine.memory, 0)
        self._is_memory_needed = False
        async for run in in_slices(snapshot(self._scheduler.live.values())):
            size_bytes = run.variable_sizes.total_bytes
            is_large = size_bytes >= variable_sizes.LARGE_BYTES
            shortest_s = _WAKE_EARLY_S if is_crowded or is_large else _PARK_FROM_S
            wake = run.tracker.idle_until()
            if wake and wake > self._engine.now() + shortest_s:
                if is_large and wake < math.inf:
                    self._large[run.id] = size_bytes
                run.park(wake)

    async def _wake_due(self) -> None:
        """Wake runs a little early, so that each finishes its wait in memory, on time."""
        while not self._scheduler.is_draining:
            soon = self._engine.now() + _WAKE_EARLY_S
            if self._next_wake > soon:
                return
            self._next_wake = math.inf
            first_due = await self._engine.store.next_due_runs(_WAKE_AT_ONCE + len(self._large))
            due = [run_id for run_id, wake in first_due if wake <= soon]
            left = await self._wake(due)
            if len(due) < len(first_due):
                _, wake = first_due[len(due)]
                self._next_wake = min(self._next_wake, wake)
            elif due:
                self._next_wake = 0.0  # The store may hold more that are due.
            if left:
                self._next_wake = 0.0
                if len(left) == len(due) or not self._large.keys() >= set(left):
                    return

    async def _wake(self, run_ids: Iterable[str]) -> list[str]:
        """Wake runs, and return those for which there is no room in memory now."""
        memory = self._engine.memory
        remaining = iter(run_ids)
        left = []
        is_loading_large = False
        has_overdrawn = False

        async def load() -> None:
            nonlocal is_loading_large, has_overdrawn
            for run_id in remaining:
                size_bytes = self._large.get(run_id, 0)
                if has_overdrawn or (
                    size_bytes
                    and (is_loading_large or not variable_sizes.admit(memory, size_bytes))
                ):
                    left.append(run_id)
                elif size_bytes:
                    del self._large[run_id]
                    is_loading_large = True
                    await self._scheduler.wake(run_id)
                    is_loading_large = False
                    self._measure(run_id)
                else:
                    await self._scheduler.wake(run_id)
                    # After a restart any run may be large. The rest then wait for the next sweep.
                    if memory.used_bytes > memory.limit_bytes / 2 and self._measure(run_id):
                        has_overdrawn = not variable_sizes.has_room(memory, 0)

        await asyncio.gather(*(load() for _ in range(_LOADERS)))
        return left

    def _measure(self, run_id: str) -> bool:
        """Count the variables of a run that has been woken, and return whether they are large."""
        run = self._scheduler.live.get(run_id)
        if run is None:
            return False
        run.variable_sizes.measure()
        return run.variable_sizes.total_bytes >= variable_sizes.LARGE_BYTES
