"""The loops that do a server's periodic work: schedules, retention, and deleting old runs."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import NoReturn

from headrace.node.receipts import Receipts
from headrace.node.retention import Retention
from headrace.node.run_deletion import RunDeletion
from headrace.node.schedules import Schedules
from headrace_engine.engine import Engine
from headrace_engine.tasks import Scope

_TICK_S = 0.5
_DELETE_EVERY_S = 60.0


class Housekeeping:
    """A loop for each periodic job. Once `closing` has halted, no run starts and no event expires."""

    def __init__(
        self,
        engine: Engine,
        run_deletion: RunDeletion,
        schedules: Schedules,
        retention: Retention,
        receipts: Receipts,
        retain_runs_s: float,
        closing: Scope,
    ) -> None:
        self._engine = engine
        self._run_deletion = run_deletion
        self._schedules = schedules
        self._retention = retention
        self._receipts = receipts
        self._retain_runs_s = retain_runs_s
        self._closing = closing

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
        await self._now_and_then(lambda now: self._run_deletion.delete(now - self._retain_runs_s))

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
