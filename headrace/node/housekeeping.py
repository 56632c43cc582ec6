"""The loops that do a server's periodic work: schedules, retention, and deleting old runs."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import NoReturn

from headrace.node.receipts import Receipts
from headrace.node.retention import Retention
from headrace.node.schedules import Schedules
from headrace_engine.engine import Engine
from headrace_engine.listeners import Listeners
from headrace_engine.runtime.scheduler import Scheduler
from headrace_engine.storage import RunFilter
from headrace_engine.tasks import Scope
from headrace_engine.workflow.lifecycle import ENDED

_TICK_S = 0.5
_DELETE_EVERY_S = 60.0
_DELETE_AT_ONCE = 500


class Housekeeping:
    """A loop for each periodic job. Once `closing` has halted, no run starts and no event expires."""

    def __init__(
        self,
        engine: Engine,
        scheduler: Scheduler,
        schedules: Schedules,
        retention: Retention,
        receipts: Receipts,
        retain_runs_s: float,
        closing: Scope,
    ) -> None:
        self._engine = engine
        self._scheduler = scheduler
        self._schedules = schedules
        self._retention = retention
        self._receipts = receipts
        self._retain_runs_s = retain_runs_s
        self._closing = closing
        self.deletions: Listeners[set[str]] = Listeners()
        """Told the ids of the runs that are being deleted."""

    async def start_scheduled_runs(self) -> None:
        while not self._closing.halted:
            await self._schedules.start_due_runs()
            await asyncio.sleep(_TICK_S)

    async def expire_events(self) -> None:
        while not self._closing.halted:
            await self._retention.sweep()
            await asyncio.sleep(_TICK_S)

    async def expire_receipts(self) -> NoReturn:
        await self._now_and_then(lambda _: self._receipts.expire())

    async def delete_runs(self) -> NoReturn:
        await self._now_and_then(lambda now: self._delete_runs(now - self._retain_runs_s))

    async def _now_and_then(self, job: Callable[[float], Awaitable[None]]) -> NoReturn:
        """Do a job at intervals of the expiry clock, and give it that clock's time."""
        interval_s = min(_DELETE_EVERY_S, self._retain_runs_s)
        last = -math.inf
        while True:
            now = self._engine.expiry_clock()
            if abs(now - last) >= interval_s:  # The clock may have been set back.
                last = now
                await job(now)
            await asyncio.sleep(_TICK_S)

    async def _delete_runs(self, ended_before: float) -> None:
        journal = self._engine.journal
        old = RunFilter(states=ENDED, ended_before=ended_before)
        while records := await self._engine.store.runs(old, _DELETE_AT_ONCE):
            old = old._replace(before=records[-1].id)
            run_ids = [one.id for one in records if not self._scheduler.is_cleaning_up(one.id)]
            journal.changes.dropped += run_ids
            journal.changes.cleared += run_ids
            self.deletions.notify(set(run_ids))
            await journal.durable()
