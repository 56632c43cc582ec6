"""Alerts under `headrace run`, which must deliver them before it exits."""

import asyncio
from typing import NamedTuple, NoReturn

from headrace.cli.job.options import Plan
from headrace.runtime import Runtime
from headrace_engine.stages import ALERT_HISTORY, ALERTS

PATIENCE_S = 30.0
"""How long a channel may fail, once the run has ended."""
_POLL_S = 0.02


class Undelivered(NamedTuple):
    """The notices that one destination has not taken."""

    channel: str
    notices: int
    reason: str


class AlertDelivery:
    """Runs the alert manager for a job, if its alerts have somewhere to go or may be retired."""

    def __init__(self, runtime: Runtime, plan: Plan) -> None:
        self._runtime = runtime
        self._engine = runtime.engine
        self._plan = plan
        network = plan.network
        self._has_alerts = bool(
            network.alerts or network.channels_named or ALERTS in self._engine.heads.values
        )
        self._tasks: list[asyncio.Task[NoReturn]] = []
        self._is_delivering = False

    def start(self, tasks: asyncio.TaskGroup) -> None:
        self._is_delivering = self._has_alerts and self._has_audience()
        if self._is_delivering:
            self._tasks.append(tasks.create_task(self._runtime.alert_manager.run_loop()))
        self._tasks.append(tasks.create_task(self._follow_incidents()))

    async def finish(self, stopping: asyncio.Event) -> None:
        """Deliver what is left, until a channel has failed for too long or the job is stopped."""
        self._announce_incidents()
        if self._is_delivering:
            manager = self._runtime.alert_manager
            manager.hurry()
            while self._may_deliver_more() and not stopping.is_set():
                await asyncio.sleep(_POLL_S)
            await manager.close()
            await self._engine.journal.durable()
        for task in self._tasks:
            task.cancel()

    def undelivered(self) -> list[Undelivered]:
        if not self._has_alerts:
            return []
        return [
            Undelivered(destination.split()[0], len(outbox), outbox.trouble)
            for destination, outbox in self._runtime.alert_manager.outboxes.items()
            if len(outbox)
        ]

    def _has_audience(self) -> bool:
        """Return whether anything uses the alerts. If not, their firing keys need not be in memory."""
        network = self._plan.network
        manager = self._runtime.alert_manager
        read = {name for pipeline in network.pipelines for name in pipeline.streams_read()}
        wants_history = ALERT_HISTORY in read or ALERT_HISTORY in dict(self._plan.outputs)
        return bool(
            network.channels_named or manager.pending_retirements or manager.offset or wants_history
        )

    def _may_deliver_more(self) -> bool:
        manager = self._runtime.alert_manager
        now = self._engine.now()
        return not manager.has_caught_up or any(
            len(outbox) and now - (outbox.failing_since or now) < PATIENCE_S
            for outbox in manager.outboxes.values()
        )

    async def _follow_incidents(self) -> NoReturn:
        while True:
            await self._engine.incidents.wait_for_unannounced()
            self._announce_incidents()

    def _announce_incidents(self) -> None:
        """Append new incidents to the stream `alerts`. Only a server sends them to a channel."""
        if self._engine.incidents.has_unannounced:
            from headrace_services.alerting.incidents import announce  # It imports Arrow.

            announce(self._engine.incidents, self._runtime.alert_manager, ())
