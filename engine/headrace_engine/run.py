"""One run of a document: its state, its position and what it has counted."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from headrace_broker.broker import Route
from headrace_broker.faults import FailedError, Fault
from headrace_dscl.network import Network
from headrace_engine.context import Attempt, Context
from headrace_engine.control.activities import execute
from headrace_engine.control.services import destroy_leftovers
from headrace_engine.lifecycle import TRANSITIONS, Event, State
from headrace_engine.place import Place
from headrace_engine.store import AttemptRecord, RunRecord
from headrace_engine.tally import Tally
from headrace_engine.tasks import Bell, HaltedError, Scope
from headrace_engine.variables import Variables

if TYPE_CHECKING:
    from headrace_engine.engine import Engine

HISTORY_ATTEMPTS = 1000


class Waiting(NamedTuple):
    kind: str
    name: str
    reason: str


class Run:
    def __init__(self, engine: "Engine", record: RunRecord, network: Network, place: Place) -> None:
        self.engine, self.network, self.place = engine, network, place
        self.id, self.started, self.state = record.id, record.started, State(record.state)
        self.fault = msgspec.json.decode(record.fault, type=Fault) if record.fault else None
        self.trace = self.id.rjust(32, "0")
        self.tallies, self.signals = place.child("tallies"), place.child("signals")
        self.signalled, self.progressed = Bell(), Bell()
        """`progressed` rings when a step that could write to a stream ends or chooses a branch."""
        self.active: Counter[str] = Counter()
        self.in_flight: Counter[str] = Counter()
        self.busy = 0
        self.waits: list[Waiting] = []
        self._scope = Scope()
        self._calls = sum(self.tally(step).calls for step in self.tallies.values)

    @property
    def variables(self) -> Variables:
        return Variables(self, self.place, self.network.document.declared)

    async def go(self) -> None:
        """Start or resume, and return once the run has durably finished, failed or stopped."""
        self._scope, self.fault = Scope(), None
        self._advance("go")
        context = Context(self, self._scope, self.place, self.variables, (self.place,))
        try:
            await execute(self.network.document.composition, context)
            await destroy_leftovers(context)
            self._advance("finish")
        except HaltedError:
            self._advance("halt")
        except FailedError as error:
            self.fault = error.fault
            self._advance("fail")
        await self.engine.journal.durable()

    def stop(self) -> None:
        """Let calls under way finish, and start nothing new."""
        if "stop" in TRANSITIONS[self.state]:
            self._advance("stop")
            self._scope.halt()

    def signal(self, name: str, value: Any) -> None:
        self.signals.set(name, [*(self.signals.get(name, list) or ()), value])
        self.signalled.ring()

    def assign(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            self.variables.set(name, value)

    def _advance(self, event: Event) -> None:
        self.state = TRANSITIONS[self.state][event]
        self.save()

    def save(self) -> None:
        ended = self.engine.now() if self.state in (State.FINISHED, State.FAILED) else None
        fault = msgspec.json.encode(self.fault) if self.fault else None
        self.engine.journal.changes.runs[self.id] = RunRecord(
            self.id,
            self.network.name,
            self.engine.keep(self.network),
            self.state.value,
            self.started,
            ended,
            fault,
        )

    def tally(self, step: str) -> Tally:
        return self.tallies.get(step, Tally) or Tally()

    def count(self, step: str) -> Tally:
        """A step's tally, to add to before the next `await`."""
        self.tallies.set(step, tally := self.tally(step))
        return tally

    def record(
        self,
        step: str,
        turn: tuple[int, ...],
        attempt: Attempt,
        route: Route,
        started: float,
        fault: Fault | None,
    ) -> None:
        tally = self.count(step)
        tally.calls += 1
        tally.failures += fault is not None
        tally.failovers += bool(
            route.failovers
            or (attempt.avoid and route.endpoint and route.endpoint not in attempt.avoid)
        )
        self.engine.journal.changes.attempts.append(
            AttemptRecord(
                self.id, self._calls % HISTORY_ATTEMPTS, step, ".".join(map(str, turn)), attempt.number,
                route.endpoint, started, self.engine.now() - started,
                msgspec.json.encode(fault) if fault else None,
            )
        )  # fmt: skip
        self._calls += 1

    @contextmanager
    def waiting(self, kind: str, name: str, reason: str = "") -> Iterator[None]:
        self.waits.append(wait := Waiting(kind, name, reason))
        try:
            yield
        finally:
            self.waits.remove(wait)

    @property
    def waiting_for(self) -> Waiting | None:
        """A missing service always shows; a timer or a signal only while nothing else goes on."""
        if self.state is not State.RUNNING:
            return None
        urgent = next((wait for wait in self.waits if wait.kind == "service"), None)
        return urgent or (self.waits[0] if self.waits and not self.busy else None)
