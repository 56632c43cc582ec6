"""Deletes finished and cancelled runs once they are old enough, and shrinks the store afterwards."""

import structlog

from headrace_engine.engine import Engine
from headrace_engine.listeners import Listeners
from headrace_engine.runtime.scheduler import Scheduler
from headrace_engine.storage import RunFilter, StoreFullError
from headrace_engine.storage.full_disk import Stall
from headrace_engine.storage.purging import DELETED
from headrace_engine.workflow.lifecycle import ENDED

_RUNS_AT_ONCE = 500


class RunDeletion:
    """Decides which runs to delete. `storage/purging.py` says how they are deleted."""

    def __init__(self, engine: Engine, scheduler: Scheduler, stall: Stall) -> None:
        self._stall = stall
        self._engine = engine
        self._store = engine.store
        self._scheduler = scheduler
        self.deletions: Listeners[set[str]] = Listeners()
        """Told the ids of the runs that are being deleted. After a crash, it may be told again."""
        self._may_have_unused_documents = True

    async def delete(self, ended_before: float) -> None:
        """Delete the runs that had ended by then, or as many as the disk has room to delete."""
        try:
            await self._make_pass(ended_before)
        except StoreFullError as error:
            # This raises no alert, as the commit of one would find no room either.
            structlog.get_logger().warning("deleting runs has to wait", reason=str(error))

    async def _make_pass(self, ended_before: float) -> None:
        await self._purge_hidden()
        old = RunFilter(states=ENDED, ended_before=ended_before)
        while records := await self._store.runs(old, _RUNS_AT_ONCE):
            old = old._replace(before=records[-1].id)
            run_ids = [one.id for one in records if not self._scheduler.is_cleaning_up(one.id)]
            # A clean-up's last changes must not be written after the run's rows have been deleted.
            await self._durable()
            await self._store.hide_runs(run_ids)
            await self._purge(run_ids)
            if self._engine.disk_is_low():
                await self._store.shrink(is_urgent=True)
        if self._may_have_unused_documents:
            await self._store.purge_documents()
            self._may_have_unused_documents = False
        await self._store.shrink(is_urgent=self._engine.disk_is_low())

    async def _durable(self) -> None:
        """A commit that has no room must not hold up the deleting that would give it some."""
        await self._stall.unless_on(self._engine.journal.durable)

    async def _purge_hidden(self) -> None:
        """Finish what a crash or a full disk has cut short."""
        while records := await self._store.runs(RunFilter(states=(DELETED,)), _RUNS_AT_ONCE):
            await self._purge([record.id for record in records])

    async def _purge(self, run_ids: list[str]) -> None:
        self._may_have_unused_documents = True
        self.deletions.notify(set(run_ids))
        await self._durable()
        await self._store.purge_runs(run_ids)
