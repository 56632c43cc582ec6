"""Questions about runs. Nothing here changes a run."""

import asyncio
from typing import cast

from headrace.schemas.runs import AttemptList, RunPage, RunSummary, VariableSource
from headrace_broker.rewriting import physical
from headrace_dscl.graph import Chart, chart
from headrace_dscl.values import format_time
from headrace_engine.engine import Engine
from headrace_engine.runtime.scheduler import Scheduler, UnknownError
from headrace_engine.storage import RunFilter, RunRecord
from headrace_engine.workflow import reuse
from headrace_engine.workflow.history import HISTORY_ATTEMPTS, AttemptEvent, attempt_event
from headrace_engine.workflow.lifecycle import State
from headrace_engine.workflow.view import RunView, shown_state, view
from headrace_services.diagnosis.values import last_change


class RunQueries:
    """Reads runs. A run is named by its id, or by its document's name for the newest."""

    def __init__(self, engine: Engine, scheduler: Scheduler) -> None:
        self._engine = engine
        self._scheduler = scheduler

    async def run(self, name: str, wait_s: float = 0) -> RunView:
        """Return a run, once it is at rest or `wait_s` has passed."""
        run_id = await self._scheduler.find(name)
        rested = await self._scheduler.until_at_rest(run_id, wait_s) if wait_s else None
        if rested is None:
            async with self._scheduler.inspect(run_id) as run:
                return view(run)
        seen = view(rested)
        if rested.state is not State.FINISHED:  # It may have moved again since.
            await self._engine.journal.durable()
        return seen

    async def listing(
        self,
        name: str | None,
        state: str | None,
        before: str | None,
        limit: int,
        parent: str | None = None,
    ) -> RunPage:
        """Return a page of runs, newest first. Its `next` is the `before` of the following page."""
        states: tuple[str, ...] = (state,) if state else ()
        if state == State.WAITING:
            states += (State.RUNNING,)  # A run that waits in memory is stored as running.
        parent_id = await self._scheduler.find(parent) if parent else None
        wanted = RunFilter(name=name, states=states, before=before, parent=parent_id)
        records = await self._engine.store.runs(wanted, limit)
        runs = [run for run in map(self._summary, records) if state in (None, run["state"])]
        return {"runs": runs, "next": records[-1].id if len(records) == limit else None}

    async def history(
        self, name: str, activity: str | None = None, limit: int = HISTORY_ATTEMPTS
    ) -> list[AttemptEvent]:
        """Return a run's latest calls, oldest first."""
        run_id = await self._scheduler.find(name)
        await self._durable(run_id)
        attempts = await self._engine.store.attempts(run_id)
        records = [record for record in attempts if activity in (None, record.activity)]
        return [attempt_event(record) for record in records[-limit:]]

    async def attempts(self, name: str, activity: str | None, limit: int) -> AttemptList:
        """Return a run's latest calls, with the latest steps of its handlers."""
        async with self._scheduler.inspect(name) as run:
            steps = run.history.handler_steps()
        steps = [step for step in steps if activity in (None, step["activity"])]
        return {"attempts": await self.history(run.id, activity, limit), "handling": steps[-limit:]}

    async def provenance(self, name: str) -> dict[str, VariableSource]:
        """Return, by variable, the call that its value came from."""
        async with self._scheduler.inspect(name) as run:
            await self._durable(run.id)
            sources = reuse.provenance(run, await self._engine.store.attempts(run.id))
        return cast(dict[str, VariableSource], sources)

    async def graph(self, name: str) -> Chart:
        async with self._scheduler.inspect(name) as run:
            return chart(run.network)

    async def document(self, name: str, is_physical: bool = False) -> bytes:
        """Return a run's document; if `is_physical`, with the endpoints that would be chosen now."""
        async with self._scheduler.inspect(name) as run:
            network = run.network
        if not is_physical:
            return network.source
        return physical(network, self._engine.broker.registry, asyncio.get_running_loop().time())

    async def previous_document(self, name: str) -> bytes:
        """Return a run's document as it was before its last change."""
        async with self._scheduler.inspect(name) as run:
            changed = await last_change(run, self._scheduler.repository)
            if changed is None:
                raise UnknownError(f"the document of run {run.id} has not changed")
            return changed.source

    async def _durable(self, run_id: str) -> None:
        """Wait until all that a run has done is stored. A run leaves memory only after that."""
        if run_id in self._scheduler.live:
            await self._engine.journal.durable()

    def _summary(self, record: RunRecord) -> RunSummary:
        live = self._scheduler.live.get(record.id)
        return {
            "id": record.id,
            "name": record.name,
            "state": shown_state(live) if live else State(record.state),
            "started": format_time(record.started),
            "ended": format_time(record.ended) if record.ended else None,
            "parent": record.parent,
        }
