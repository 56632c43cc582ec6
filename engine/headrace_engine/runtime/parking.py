"""Keeps only busy runs in memory, so that a server can hold millions of waiting ones."""

import asyncio
import math
from itertools import batched
from typing import NoReturn

from headrace_broker.pacing import in_slices, snapshot
from headrace_engine.engine import Engine
from headrace_engine.runtime.scheduler import Scheduler
from headrace_engine.storage import RunFilter
from headrace_engine.workflow.lifecycle import EXECUTING
from headrace_engine.workflow.run import Run

SWEEP_S = 0.5
_PARK_FROM_S = 5.0
"""A shorter wait is spent in memory."""
_WAKE_AT_ONCE = 200


class Parking:
    """Parks the runs that only wait, and wakes each when it is due. It is a server's timer service."""

    def __init__(self, engine: Engine, scheduler: Scheduler) -> None:
        self._engine = engine
        self._scheduler = scheduler
        self._next_wake = 0.0
        """No parked run is due before this time."""
        scheduler.departures.add(self._note_wake)

    async def run_loop(self) -> NoReturn:
        self._next_wake = 0.0  # The loop is started again after a failure.
        await self._recover()
        while True:
            await self._park_idle()
            await self._wake_due()
            await asyncio.sleep(SWEEP_S)

    def _note_wake(self, run: Run) -> None:
        if run.wake is not None:
            self._next_wake = min(self._next_wake, run.wake)

    async def _recover(self) -> None:
        """Wake the runs that were executing when the last process ended."""
        orphans = await self._engine.store.runs(RunFilter(states=EXECUTING), -1)
        for records in batched(orphans, _WAKE_AT_ONCE, strict=False):
            await asyncio.gather(*(self._scheduler.wake(record.id) for record in records))

    async def _park_idle(self) -> None:
        async for run in in_slices(snapshot(self._scheduler.live.values())):
            wake = run.tracker.idle_until()
            if wake and wake > self._engine.now() + _PARK_FROM_S:
                run.park(wake)

    async def _wake_due(self) -> None:
        """Wake runs a little early, so that each finishes its wait in memory, on time."""
        while not self._scheduler.is_draining:
            soon = self._engine.now() + 2 * SWEEP_S
            if self._next_wake > soon:
                return
            self._next_wake = math.inf
            first_due = await self._engine.store.next_due_runs(_WAKE_AT_ONCE)
            due = [run_id for run_id, wake in first_due if wake <= soon]
            await asyncio.gather(*map(self._scheduler.wake, due))
            if len(due) < len(first_due):
                _, wake = first_due[len(due)]
                self._next_wake = min(self._next_wake, wake)
            elif due:
                self._next_wake = 0.0  # The store may hold more that are due.
