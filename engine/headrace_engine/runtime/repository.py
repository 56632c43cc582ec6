"""Creates runs, and loads them from the store."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from headrace_dscl.network import Network
from headrace_engine.crashes.guard import IsolatedError
from headrace_engine.crashes.work import NamedWork
from headrace_engine.engine import Engine
from headrace_engine.listeners import Listeners
from headrace_engine.storage import RunRecord
from headrace_engine.storage.keys import Owner, RunKey
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.workflow.history import AttemptStream
from headrace_engine.workflow.lifecycle import ConflictError, State
from headrace_engine.workflow.rulebook import Rulebook
from headrace_engine.workflow.run import Origin, Run


class UnloadableError(ConflictError):
    """Loading a run has killed the process, and is isolated."""


class RunRepository:
    """Makes the `Run` objects of one store.

    It keeps none of them. To change a run, get it from the `Scheduler`, which sees to it that
    only one object stands for the run at a time.
    """

    def __init__(self, engine: Engine, rulebook: Rulebook) -> None:
        self._engine = engine
        self.rulebook = rulebook
        self.transitions: Listeners[Run] = Listeners()
        """Told of each run that has just changed its state."""
        self.saves: Listeners[Run] = Listeners()
        """Told of each run that has just been created, changed or rolled back, or has a new state."""
        self._attempt_stream = AttemptStream(engine)

    @classmethod
    async def open(cls, engine: Engine) -> RunRepository:
        return cls(engine, Rulebook(engine, await engine.load_tree(Owner.RULES)))

    def create(
        self, network: Network, values: Mapping[str, Any], origin: Origin | None = None
    ) -> Run:
        """Store a new run, which has not started."""
        now = self._engine.now()
        network = self.rulebook.amended(network)
        # Ids in order of time list runs in order, and keep the store's writes close together.
        run_id = f"{int(now * 1e6):013x}{os.urandom(5).hex()}"
        record = RunRecord(run_id, network.name, "", State.INITIALISED, now, None, None)
        tree = StateTree(self._engine.journal, run_id)
        if origin:
            tree.set(RunKey.ORIGIN, origin)
        run = self._run(record, network, tree)
        run.adopt(network, values)
        return run

    async def load(self, record: RunRecord) -> Run:
        """Raises `DocumentError` if the run's document no longer compiles, or `UnloadableError`."""
        subject = {"document": record.name, "run": record.id}
        work = NamedWork(subject, f"loading the run {record.id} of {record.name}")
        try:
            return await self._engine.crash_guard.watch(work, partial(self._load, record))
        except IsolatedError as error:
            raise UnloadableError(str(error)) from None

    async def _load(self, record: RunRecord) -> Run:
        tree = await self._engine.load_tree(record.id)
        return self._run(record, await self.network_of(record, tree), tree)

    async def network_of(self, record: RunRecord, tree: StateTree) -> Network:
        """Compile a run's document. A child's network starts at the workflow that it runs."""
        source = await self._engine.store.document(record.document)
        origin = tree.get(RunKey.ORIGIN, Origin)
        if origin is None:
            return self._engine.compile(source, record.name)
        family = record.name.removesuffix(f".{origin.workflow}")
        return self._engine.compile(source, family).rooted(origin.workflow)

    def _run(self, record: RunRecord, network: Network, tree: StateTree) -> Run:
        return Run(
            self._engine, record, network, tree, self._attempt_stream, self.transitions, self.saves
        )
