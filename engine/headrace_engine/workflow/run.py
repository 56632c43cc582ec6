"""One run of a document: its state, its position and what it has counted."""

import math
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import msgspec

from headrace_broker.broker import QUEUED, Route
from headrace_broker.faults import FailedError, Fault
from headrace_dscl.network import Network
from headrace_dscl.values import format_time, storable
from headrace_engine.stages import ATTEMPTS, BUILT_IN, Child
from headrace_engine.storage import AttemptRecord, RunRecord, StoreError
from headrace_engine.storage.journal import encode
from headrace_engine.storage.keys import RunKey
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.tasks import Condition, HaltedError, Scope
from headrace_engine.workflow import checkpoints
from headrace_engine.workflow.alerting import Retirement
from headrace_engine.workflow.context import Attempt, Context
from headrace_engine.workflow.counters import Counters
from headrace_engine.workflow.external_exceptions import Raised
from headrace_engine.workflow.interpreter import execute
from headrace_engine.workflow.lifecycle import (
    ENDED,
    TRANSITIONS,
    ConflictError,
    Event,
    State,
    advance,
)
from headrace_engine.workflow.service_calls import destroy_leftovers
from headrace_engine.workflow.variables import Variables, brief

if TYPE_CHECKING:
    from headrace_engine.engine import Engine
    from headrace_engine.streaming.driver import PipelineDriver

HISTORY_ATTEMPTS = SIGNALS_MAX = 1000
_STEPS_MAX = 200
_RECORD_BYTES = 4096
"""Of the inputs in a call's record, and of a result in the ring."""
_WAYS_IN: tuple[Event, ...] = ("start", "resume", "wake")


class Waiting(NamedTuple):
    kind: str
    name: str
    reason: str


class Parked(NamedTuple):
    waiting_for: Waiting | None
    active: list[str]


class _Ending(NamedTuple):
    event: str
    cause: Fault | None
    checkpoint: str | None


class Origin(msgspec.Struct):
    """Where a run that `<start>` has made comes from."""

    run: str
    activity: str
    workflow: str
    event: Mapping[str, Any]


class Run:
    def __init__(
        self, engine: "Engine", record: RunRecord, network: Network, tree: StateTree
    ) -> None:
        self.engine, self.network, self.tree = engine, network, tree
        self.id, self.started, self.state = record.id, record.started, State(record.state)
        self.fault = msgspec.json.decode(record.fault, type=Fault) if record.fault else None
        self.origin = tree.get(RunKey.ORIGIN, Origin)
        self.raised = tree.get(RunKey.RAISED, list[Raised]) or []
        self.drivers: set[PipelineDriver] = set()
        self.trace = self.id.rjust(32, "0")
        self.tallies, self.signals = tree.child(RunKey.COUNTERS), tree.child(RunKey.SIGNALS)
        self.signalled, self.progressed = Condition(), Condition()
        """`progressed` rings when a step that could write to a stream ends or chooses a branch."""
        self.active: Counter[str] = Counter()
        self.in_flight: Counter[str] = Counter()
        self.busy = 0
        self.waits: Counter[Waiting] = Counter()
        self.alarms: list[float] = []
        """When each of its timers and deadlines is due."""
        self.wake, self.is_parking, self.has_moved = record.wake, False, True
        self.scope = Scope()
        self._is_recovering = self.state in (State.RUNNING, State.STOPPING)
        """Its last process ended abruptly, and it has yet to be taken up."""
        self._calls = sum(t.calls + t.reused for t in map(self.tally, self.tallies.values))

    @property
    def variables(self) -> Variables:
        return Variables(self, self.tree, self.network.document.declared)

    @property
    def failed_at(self) -> float | None:
        return self.tree.get(RunKey.FAILED_AT, float) if self.fault else None

    @property
    def is_ending(self) -> bool:
        """A handler has decided to end it, and that has yet to take effect."""
        return RunKey.ENDING in self.tree.values

    async def go(self) -> None:
        """Start, resume or take up the run, and return once it has durably come to rest."""
        if self.state is State.STOPPING:
            self.advance("halt")
        self.advance(next(event for event in _WAYS_IN if event in TRANSITIONS[self.state]))
        await self.proceed()

    async def proceed(self) -> None:
        event = "halt" if self.is_ending else await self._carry_out()
        if ending := self.tree.get(RunKey.ENDING, _Ending):
            self.tree.drop(RunKey.ENDING)
            self.fault, event = ending.cause, "cancel" if ending.event == "cancel" else "halt"
            if ending.checkpoint in checkpoints.names(self):
                checkpoints.restore(ending.checkpoint or "", self)
            if event == "halt" and self.state is State.RUNNING:
                self.advance("stop")
        if self.fault:
            self.tree.set(RunKey.FAILED_AT, self.engine.now())
        self.advance(event)
        if event == "cancel":
            await self.clean_up()
        await self.engine.journal.durable()

    async def _carry_out(self) -> Event:
        try:
            if (amended := self.engine.rulebook.amended(self.network)) is not self.network:
                self.adopt(amended, {})
            context = self._context().framed(is_resumed=self._is_recovering)
            self._is_recovering = False
            await execute(self.network.document.composition, context)
            await destroy_leftovers(self._context())
            return "finish"
        except HaltedError:
            return "halt" if self.state is State.STOPPING else "park"
        except FailedError as error:
            self.fault = error.fault
        except StoreError:
            raise
        except Exception as error:  # One run's fault must not end the others.
            place = traceback.extract_tb(error.__traceback__)[-1]
            self.fault = Fault(
                "error",
                f"{type(error).__name__}: {error}",
                f"a fault in Headrace or a stage, at {place.filename}:{place.lineno}",
                activity="composition",
            )
        return "fail"

    def end_by(
        self, event: Literal["stop", "cancel"], cause: Fault | None, checkpoint: str | None = None
    ) -> None:
        """A handler's decision. It takes effect once calls under way have finished."""
        if not self.is_ending or event == "cancel":
            self.tree.set(RunKey.ENDING, _Ending(event, cause, checkpoint))
        self.scope.halt()

    async def clean_up(self) -> None:
        """Free what a cancelled run holds."""
        self.engine.journal.clear_keyed_state(self.id)
        self.scope = Scope()
        await destroy_leftovers(self._context())

    def _context(self) -> Context:
        return Context(self, self.scope, self.tree, self.variables, (self.tree,))

    def start_children(self, activity: str, children: Iterable[Child]) -> None:
        for child in children:
            origin = Origin(self.id, activity, child.workflow, child.event)
            network = self.network.rooted(child.workflow)
            self.engine.start(self.engine.create(network, child.values, origin))

    def stop(self) -> None:
        """Let calls under way finish, and start nothing new."""
        self.advance("stop")
        self.scope.halt()

    def park(self, wake: float) -> None:
        """Halt likewise, but to go on by itself at that time, or with a signal."""
        if self.state is State.RUNNING and not self.is_parking:
            self.is_parking, self.wake = True, wake if wake < math.inf else None
            self.tree.set(
                RunKey.PARKED,
                Parked(self.waiting_for, [step for step, count in self.active.items() if count]),
            )
            self.scope.halt()

    def idle_until(self) -> float | None:
        """If it has only waited since this was last asked: when the first of its waits ends."""
        idle, self.has_moved = self.waits and not (self.busy or self.has_moved), False
        return (
            min([*self.alarms, math.inf])
            if idle and all(wait.kind in ("timer", "signal", "rule") for wait in self.waits)
            else None
        )

    @property
    def parked(self) -> Parked | None:
        return self.tree.get(RunKey.PARKED, Parked) if self.state is State.WAITING else None

    def signal(self, name: str, value: Any) -> None:
        if self.state in ENDED:
            raise ConflictError(f"cannot signal a run that is {self.state}")
        if len(waiting := self.signals.get(name, list) or []) >= SIGNALS_MAX:
            raise ConflictError(f"{SIGNALS_MAX:,} signals named {name!r} are waiting already")
        self.signals.set(name, [*waiting, storable(value)])
        self.has_moved = True
        self.signalled.notify_all()

    def adopt(self, network: Network, values: Mapping[str, Any]) -> None:
        """Take a document and values of variables."""
        self.network, engine = network, self.engine
        engine.journal.changes.documents[network.digest] = network.source
        for name, value in values.items():
            self.variables.set(name, value)
        if values:
            self.tree.set(RunKey.GIVEN, {**(self.tree.get(RunKey.GIVEN, dict) or {}), **values})
        for name in {name for pipeline in network.pipelines for name in pipeline.streams_read()} & {
            *BUILT_IN
        }:
            if name not in self.tree.child(RunKey.STARTS).values:
                self.tree.child(RunKey.STARTS).set(name, engine.log[name].head.size)
            if name == ATTEMPTS and engine.attempts is None:
                engine.attempts = []
                engine.heads.set(name, engine.log[name].head)
        self._save()

    def advance(self, event: Event) -> None:
        """Raises `ConflictError` if the state forbids it."""
        self.state = advance(self.state, event)
        if event in _WAYS_IN:
            self.scope, self.fault, self.has_moved = Scope(), None, True
        if event != "park":
            self.wake = None
        if event == "cancel" and self.network.alerts and self.engine.alert_manager:
            self.engine.alert_manager.retire(Retirement(run=self.id))
        if event == "cancel" and self.network.pipelines:
            from headrace_engine.streaming.open_calls import report_abandoned  # It imports Arrow.

            report_abandoned(self)
        self.is_parking = False
        self._save()
        self.engine.on_state(self)

    def _save(self) -> None:
        ended = self.engine.now() if self.state in ENDED else None
        fault = msgspec.json.encode(self.fault) if self.fault else None
        self.engine.journal.changes.runs[self.id] = RunRecord(
            self.id,
            self.network.name,
            self.network.digest,
            self.state.value,
            self.started,
            ended,
            fault,
            self.wake,
            self.origin.run if self.origin else None,
        )

    def tally(self, step: str) -> Counters:
        return self.tallies.get(step, Counters) or Counters()

    def count(self, step: str) -> Counters:
        """A step's tally, to add to before the next `await`."""
        self.tallies.set(step, tally := self.tally(step))
        return tally

    def record(
        self,
        step: str,
        context: Context,
        attempt: Attempt,
        route: Route,
        started: float | None,
        fault: Fault | None,
        inputs: bytes | None,
        signature: str | None = None,
        result: Any = None,
    ) -> None:
        """A result that is reused has no start."""
        tally, now = self.count(step), self.engine.now()
        tally.calls += started is not None
        tally.reused += started is None
        tally.failures += fault is not None
        tally.failovers += bool(
            route.failovers
            or (attempt.avoid and route.endpoint and route.endpoint not in attempt.avoid)
        )
        is_lasting = not (fault or context.frame.repeats)
        data = encode(result) if signature else None
        if data and len(data) > _RECORD_BYTES and not is_lasting:
            data = signature = None
        if inputs and len(inputs) > _RECORD_BYTES:
            inputs = encode({name: brief(v) for name, v in msgspec.json.decode(inputs).items()})
        record = AttemptRecord(
            self.id, ~self._calls if is_lasting else self._calls % HISTORY_ATTEMPTS, step,
            ".".join(map(str, context.turn)), attempt.number, route.endpoint, started or now,
            None if started is None else now - started, encode(fault) if fault else None,
            route.service or None, inputs, signature, data,
        )  # fmt: skip
        self.engine.journal.changes.attempts.append(record)
        if self.engine.attempts is not None:
            self.engine.attempts.append(attempt_event(record))
        self._calls += 1

    def note_step(self, activity: str, turn: tuple[int, ...], step: str) -> None:
        """What a handler has chosen to do. The last are kept, in a ring."""
        ring = self.tree.child(RunKey.HANDLER_STEPS)
        ring.set(
            RunKey.HANDLER_STEP_COUNT, count := (ring.get(RunKey.HANDLER_STEP_COUNT, int) or 0) + 1
        )
        ring.set(
            str(count % _STEPS_MAX), (self.engine.now(), activity, ".".join(map(str, turn)), step)
        )

    def handler_steps(self) -> list[dict[str, str]]:
        ring = self.tree.child(RunKey.HANDLER_STEPS)
        steps = (
            ring.get(key, tuple[float, str, str, str]) for key in list(ring.values) if key.isdigit()
        )
        return [
            {"time": format_time(time), "activity": activity, "turn": turn, "step": step}
            for time, activity, turn, step in sorted(filter(None, steps))
        ]

    @contextmanager
    def waiting(self, kind: str, name: str, reason: str = "") -> Iterator[None]:
        self.waits[wait := Waiting(kind, name, reason)] += 1
        try:
            yield
        finally:
            self.waits[wait] -= 1
            if not self.waits[wait]:
                del self.waits[wait]

    @contextmanager
    def alarm(self, moment: float) -> Iterator[None]:
        self.alarms.append(moment)
        try:
            yield
        finally:
            self.alarms.remove(moment)

    @property
    def waiting_for(self) -> Waiting | None:
        """A missing service always shows; any other wait only while nothing else goes on."""
        if self.state is not State.RUNNING:
            return self.parked.waiting_for if self.parked else None
        urgent = next(
            (w for w in self.waits if w.kind in ("service", "disk") and w.reason != QUEUED), None
        )
        return urgent or (next(iter(self.waits)) if self.waits and not self.busy else None)


def attempt_event(record: AttemptRecord) -> dict[str, Any]:
    fault = msgspec.json.decode(record.fault, type=Fault) if record.fault else None
    return {
        "time": format_time(record.started),
        "run": record.run,
        "activity": record.activity,
        "turn": record.turn,
        "attempt": record.attempt,
        "service": record.service,
        "endpoint": record.endpoint,
        "duration_s": float(record.duration_s or 0),
        "outcome": fault.kind if fault else "reused" if record.duration_s is None else "ok",
        "message": fault.message if fault else None,
    }
