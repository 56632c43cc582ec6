"""Ends the isolation of work that has killed the process, so that it is tried again."""

import asyncio
from contextlib import suppress
from typing import NoReturn

import msgspec

from headrace.node.alerts import Alerts
from headrace.node.run_commands import RunCommands
from headrace_broker.faults import Fault
from headrace_engine.crashes.guard import Isolation
from headrace_engine.engine import Engine
from headrace_engine.runtime.scheduler import UnknownError
from headrace_engine.storage import RunFilter
from headrace_engine.workflow.lifecycle import ConflictError, State
from headrace_engine.workflow.quarantine import ISOLATED_HINT

_TICK_S = 1.0


class IsolationTimer:
    """Resolves a crash-loop incident when its time is up, and resumes the run that it has stopped."""

    def __init__(self, engine: Engine, alerts: Alerts, commands: RunCommands) -> None:
        self._engine = engine
        self._alert_manager = alerts.alert_manager
        self._commands = commands

    async def run_loop(self) -> NoReturn:
        guard = self._engine.crash_guard
        while True:
            await asyncio.sleep(_TICK_S)
            for isolation in guard.isolations():
                if guard.is_cleared(isolation):
                    self._resolve(isolation, "the work has been done")
                elif isolation.until <= self._engine.now():
                    await self._release(isolation)

    async def _release(self, isolation: Isolation) -> None:
        """The incident is closed last, so that a crash cannot leave the run stopped without it."""
        run_id = isolation.incident.key.get("run")
        if run_id and await self._is_isolated(run_id) and not isolation.is_revised:
            with suppress(ConflictError, UnknownError):  # Another run may have taken its place.
                await self._commands.command(run_id, "resume")
        self._resolve(isolation, "the work is tried again")

    async def _is_isolated(self, run_id: str) -> bool:
        """Return whether a run is still stopped by the guard, and not by an operator or a handler."""
        records = await self._engine.store.runs(RunFilter(id=run_id, states=(State.STOPPED,)), 1)
        fault = records[0].fault if records else None
        return fault is not None and msgspec.json.decode(fault, type=Fault).hint == ISOLATED_HINT

    def _resolve(self, isolation: Isolation, reason: str) -> None:
        incident = isolation.incident
        alert = self._alert_manager.firing.get(incident.id)
        # An incident that has yet to fire is resolved at a later tick.
        if alert and not isolation.is_revised:
            self._alert_manager.resolve([alert], reason)
            self._engine.incidents.close(incident.id)
