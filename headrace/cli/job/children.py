"""The runs that a job's document starts with `<start>`."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from headrace.runtime import Runtime
from headrace_dscl.elements.activities import Wait
from headrace_engine.runtime.change import change
from headrace_engine.storage import RunFilter
from headrace_engine.workflow.lifecycle import UNFINISHED, State
from headrace_engine.workflow.run import Run

_Signals = Sequence[tuple[str, Any]]


class Children:
    """Gives a job's child runs its signals and its changed document, and counts how they ended."""

    def __init__(self, runtime: Runtime, parent: Run, signals: _Signals) -> None:
        self._store = runtime.engine.store
        self._scheduler = runtime.scheduler
        self._parent = parent
        self.unfinished: list[Run] = []
        """The children that an earlier command has left, until `resume` makes them live."""
        self.states: Counter[State] = Counter()
        self.first_failed: Run | None = None
        self._scheduler.new_children.add(lambda child: _send(signals, child))
        self._scheduler.departures.add(self._note_departure)

    async def load(self, new_signals: _Signals) -> None:
        """Load the unfinished children. Raises `ConflictError` if one cannot take the document."""
        network = self._parent.network
        unfinished = RunFilter(states=UNFINISHED)
        for record in reversed(await self._store.runs(unfinished, -1)):
            if not record.parent:
                continue
            child = await self._scheduler.repository.load(record)
            assert child.origin
            workflow = child.origin.workflow
            if child.network.digest != network.digest and workflow in network.workflows:
                change(self._scheduler.environment, child, network.rooted(workflow), {})
            _send(new_signals, child)
            self.unfinished.append(child)

    def resume(self) -> None:
        for child in self.unfinished:
            self._scheduler.continue_run(child)
        self.unfinished = []

    async def count(self) -> None:
        """Fill `states` from the store, which must be up to date."""
        self.states = Counter(
            {State(state): n for state, n in (await self._store.count_runs_by_state()).items()}
        )
        self.states -= Counter([self._parent.state])

    @property
    def have_finished(self) -> bool:
        return self.states.keys() <= {State.FINISHED}

    def streams_written(self) -> set[str]:
        """Return the streams that a live child may yet write to."""
        if not self._parent.network.output_streams:
            return set()
        networks = {run.network for run in self._scheduler.live.values() if run.origin}
        return {
            name for n in networks for name in n.output_streams.get(n.document.composition.id, ())
        }

    def _note_departure(self, run: Run) -> None:
        if run.origin:
            if run.fault and not self.first_failed:
                self.first_failed = run
            self._parent.progressed.notify_all()


def _send(signals: _Signals, run: Run) -> None:
    """Send the signals that the run can wait for."""
    for name, value in signals:
        if any(isinstance(s, Wait) and s.signal == name for s in run.network.steps.values()):
            run.signal(name, value)
