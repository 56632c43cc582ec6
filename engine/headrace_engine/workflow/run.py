"""A run: one execution of a document, like a workflow execution in Temporal.

A run is a row in the store (`RunRecord`) and a state tree. The tree holds its position and its
variables, so a run resumes from where it stood, with no history to replay.

`Run` is that state in memory, with the rules for changing it. It executes nothing itself:

- `lifecycle.py` is the table of states that `advance` follows.
- `executor.py` takes a running run through its activities.
- `history.py` records what it has done, and `tracker.py` what it is doing now.
- `runtime/scheduler.py` decides when it executes, and when it leaves memory.

Stopping, parking and a handler's decision to end the run all work by halting its `scope`: calls
under way finish, waits end at once, and the executor unwinds with the position untouched.
"""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import msgspec

from headrace_broker.faults import Fault
from headrace_broker.pacing import Flow
from headrace_dscl.network import Network
from headrace_dscl.values import storable
from headrace_engine.engine import Engine
from headrace_engine.listeners import Listeners
from headrace_engine.stages import ATTEMPTS, BUILT_IN
from headrace_engine.storage import RunRecord
from headrace_engine.storage.keys import RunKey
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.tasks import Condition, Scope
from headrace_engine.workflow.history import AttemptStream, RunHistory
from headrace_engine.workflow.lifecycle import (
    ENDED,
    EXECUTING,
    STARTING_EVENTS,
    ConflictError,
    Event,
    State,
    advance,
)
from headrace_engine.workflow.tracker import ActivityTracker, Waiting
from headrace_engine.workflow.variable_sizes import VariableSizes
from headrace_engine.workflow.variables import Variables

SIGNALS_MAX = 1000


class Parked(NamedTuple):
    """What a run was doing when it was parked, so that its status can be shown without waking it."""

    waiting_for: Waiting | None
    active: list[str]


class Ending(NamedTuple):
    """A handler's decision to stop or cancel the run, stored until it has taken effect."""

    event: str
    cause: Fault | None
    checkpoint: str | None
    """The checkpoint to roll back to, if any."""


class Raised(NamedTuple):
    """An exception that was raised in a run from outside, and that no activity has taken yet."""

    name: str
    value: Any
    target: str
    """The activity that it is meant for, or empty for any."""


class Origin(msgspec.Struct):
    """The `<start>` stage that has made a child run, and the event that it did so for."""

    run: str
    activity: str
    workflow: str
    event: Mapping[str, Any]


class Run:
    """The state of one run. Every change commits with the journal's next transaction."""

    def __init__(
        self,
        engine: Engine,
        record: RunRecord,
        network: Network,
        tree: StateTree,
        attempt_stream: AttemptStream,
        transitions: Listeners[Run],
        saves: Listeners[Run],
    ) -> None:
        self.engine = engine
        self.network = network
        self.tree = tree
        self.id = record.id
        self.started = record.started
        self.state = State(record.state)
        self.fault = msgspec.json.decode(record.fault, type=Fault) if record.fault else None
        self.wake = record.wake
        """When a parked run is due."""
        self.origin = tree.get(RunKey.ORIGIN, Origin)
        self.raised = tree.get(RunKey.RAISED, list[Raised]) or []
        self.signals = tree.child(RunKey.SIGNALS)
        """By name: the values of the signals that no `<wait>` has taken yet."""
        self.trace = self.id.rjust(32, "0")
        """The W3C trace id of its calls."""
        self.history = RunHistory(engine, self.id, tree, attempt_stream)
        self.tracker = ActivityTracker(Flow(network.name))
        self.variable_sizes = VariableSizes(tree, engine.memory)
        self.scope = Scope(self.tracker.flow)
        self.signalled = Condition()
        self.progressed = Condition()
        """Notified when a step that could write to a stream ends or chooses a branch."""
        self.is_parking = False
        self.was_interrupted = self.state in (State.RUNNING, State.STOPPING)
        """Its last process ended abruptly, so the first calls that it makes may be repeats."""
        self._attempt_stream = attempt_stream
        self._transitions = transitions
        self._saves = saves

    @property
    def variables(self) -> Variables:
        return Variables(self, self.tree, self.network.document.declared)

    @property
    def failed_at(self) -> float | None:
        return self.tree.get(RunKey.FAILED_AT, float) if self.fault else None

    @property
    def is_ending(self) -> bool:
        """Whether a handler has decided to end the run, and that has yet to take effect."""
        return RunKey.ENDING in self.tree.values

    @property
    def parked(self) -> Parked | None:
        return self.tree.get(RunKey.PARKED, Parked) if self.state is State.WAITING else None

    @property
    def waiting_for(self) -> Waiting | None:
        """What to show the run as waiting for, whether it is in memory or parked."""
        if self.state is State.RUNNING:
            return self.tracker.main_wait
        return self.parked.waiting_for if self.parked else None

    def advance(self, event: Event) -> None:
        """Move to the next state of the life cycle, or raise `ConflictError`."""
        self.state = advance(self.state, event)
        if event in STARTING_EVENTS:
            self.scope = Scope(self.tracker.flow)
            self.fault = None
            self.tracker.has_moved = True
        elif self.state not in EXECUTING:
            self.variable_sizes.release()
        if event != "park":
            self.wake = None
        self.is_parking = False
        self.save()
        self._transitions.notify(self)

    def stop(self) -> None:
        """Let calls under way finish, and start nothing new until the run is resumed."""
        self.advance("stop")
        self.scope.halt()

    def park(self, wake: float) -> None:
        """Let calls under way finish, and leave memory until the time `wake` or a signal."""
        if self.state is not State.RUNNING or self.is_parking:
            return
        self.is_parking = True
        self.wake = wake if wake < math.inf else None
        active = [step for step, count in self.tracker.active.items() if count]
        self.tree.set(RunKey.PARKED, Parked(self.waiting_for, active))
        self.scope.halt()

    def end_by(
        self, event: Literal["stop", "cancel"], cause: Fault | None, checkpoint: str | None = None
    ) -> None:
        """Record a handler's decision. It takes effect once calls under way have finished."""
        if not self.is_ending or event == "cancel":
            self.tree.set(RunKey.ENDING, Ending(event, cause, checkpoint))
        self.scope.halt()

    def signal(self, name: str, value: Any) -> None:
        """Queue a signal for the next `<wait>` of that name."""
        if self.state in ENDED:
            raise ConflictError(f"cannot signal a run that is {self.state}")
        queued = self.signals.get(name, list) or []
        if len(queued) >= SIGNALS_MAX:
            raise ConflictError(f"{SIGNALS_MAX:,} signals named {name!r} are waiting already")
        self.signals.set(name, [*queued, storable(value)])
        self.tracker.has_moved = True
        self.signalled.notify_all()

    def adopt(self, network: Network, values: Mapping[str, Any]) -> None:
        """Make this the run's document, and set those variables."""
        self.network = network
        self.engine.journal.changes.documents[network.digest] = network.source
        for name, value in values.items():
            self.variables.set(name, value)
        if values:
            given = self.tree.get(RunKey.GIVEN, dict) or {}
            self.tree.set(RunKey.GIVEN, {**given, **values})
        for pipeline in network.pipelines:
            for stream in pipeline.streams_read():
                if stream in BUILT_IN:
                    self._subscribe(stream)
        self.save()

    def _subscribe(self, stream: str) -> None:
        """A run reads one of Headrace's own streams from where that stood when it first named it."""
        starts = self.tree.child(RunKey.STARTS)
        if stream not in starts.values:
            starts.set(stream, self.engine.log[stream].head.end_offset)
        if stream == ATTEMPTS:
            self._attempt_stream.enable()

    def save(self) -> None:
        """Store the run's row, and tell those who keep an index of runs."""
        self.engine.journal.changes.runs[self.id] = RunRecord(
            self.id,
            self.network.name,
            self.network.digest,
            self.state.value,
            self.started,
            self.engine.now() if self.state in ENDED else None,
            msgspec.json.encode(self.fault) if self.fault else None,
            self.wake,
            self.origin.run if self.origin else None,
        )
        self._saves.notify(self)
