"""The runs that a job's document starts. They all stay in memory until they come to rest."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from typing import Any

from headrace_dscl.elements.activities import Wait
from headrace_dscl.network import Network
from headrace_engine.runtime.change import change
from headrace_engine.storage import RunFilter
from headrace_engine.tasks import Scope
from headrace_engine.workflow.lifecycle import ENDED, State
from headrace_engine.workflow.run import Run

_Signals = Sequence[tuple[str, Any]]


class Children:
    def __init__(self, parent: Run, signals: _Signals) -> None:
        """Each new one gets those of the signals that it can wait for."""
        self._parent, self._signals = parent, signals
        self.going: dict[str, Run] = {}
        self.states: Counter[State] = Counter()
        self.first_failed: Run | None = None
        self._tasks: asyncio.TaskGroup | None = None
        self._is_stopping = False
        parent.engine.start = self._adopt

    async def take_up(self, new_signals: _Signals, network: Network) -> None:
        """Load those that have yet to end. Raises `ConflictError` if they cannot take the document."""
        engine = self._parent.engine
        for record in await engine.store.runs(RunFilter(), -1):
            if record.parent and record.state in ENDED:
                self.states[State(record.state)] += 1
            elif record.parent:
                self.going[record.id] = run = await engine.load(record)
                assert run.origin
                if (
                    run.network.digest != network.digest
                    and run.origin.workflow in network.workflows
                ):
                    change(run, network.rooted(run.origin.workflow), {})
                _send(new_signals, run)

    def start(self, tasks: asyncio.TaskGroup) -> None:
        self._tasks = tasks
        for run in reversed(self.going.values()):
            tasks.create_task(self._carry(run))

    def _adopt(self, run: Run) -> None:
        assert self._tasks
        _send(self._signals, run)
        self.going[run.id] = run
        self._tasks.create_task(self._carry(run))

    async def _carry(self, run: Run) -> None:
        if not self._is_stopping:
            await run.go()
        del self.going[run.id]
        self.states[run.state] += 1
        if run.fault and not self.first_failed:
            self.first_failed = run
        self._parent.progressed.notify_all()

    def stop(self) -> None:
        self._is_stopping = True
        for run in self.going.values():
            if run.state is State.RUNNING:
                run.stop()

    async def wait(self) -> None:
        await self._parent.progressed.wait_for(lambda: not self.going, Scope())

    @property
    def have_finished(self) -> bool:
        return not self.going and self.states.keys() <= {State.FINISHED}

    def streams_written(self) -> set[str]:
        networks = (
            {run.network for run in self.going.values()} if self._parent.network.feeds else ()
        )
        return {name for n in networks for name in n.feeds.get(n.document.composition.id, ())}


def _send(signals: _Signals, run: Run) -> None:
    for name, value in signals:
        if any(isinstance(s, Wait) and s.signal == name for s in run.network.steps.values()):
            run.signal(name, value)
