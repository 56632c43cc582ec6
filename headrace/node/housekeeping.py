"""The loop that does a server's periodic work: schedules, retention, and deleting old runs."""

import asyncio
import math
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
    """Runs the periodic work. Once `closing` has halted, it starts no run and expires no event."""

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

    async def run_loop(self) -> NoReturn:
        interval_s = min(_DELETE_EVERY_S, self._retain_runs_s)
        last_deleted = -math.inf
        while True:
            if not self._closing.halted:
                await self._schedules.start_due_runs()
                await self._retention.sweep()
            now = self._engine.expiry_clock()
            if abs(now - last_deleted) >= interval_s:  # The clock may have been set back.
                last_deleted = now
                await self._receipts.expire()
                await self._delete_runs(ended_before=now - self._retain_runs_s)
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
