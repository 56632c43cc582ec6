"""What a run has done: counters for each step, a record of each attempt, and its handlers' steps.

History is for operators, diagnosis and reruns. A run never replays it: it resumes from its
position. So history can be bounded, and the records of loops and pipelines are kept in rings.
"""

from typing import Any, TypedDict

import msgspec

from headrace_broker.broker import Route
from headrace_broker.faults import Fault
from headrace_dscl.values import format_time
from headrace_engine.engine import Engine
from headrace_engine.stages import ATTEMPTS
from headrace_engine.storage import AttemptRecord
from headrace_engine.storage.journal import encode
from headrace_engine.storage.keys import RunKey
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.workflow.counters import Counters
from headrace_engine.workflow.variables import brief

HISTORY_ATTEMPTS = 1000
"""The size of the ring of failed attempts, and of calls that repeat without end."""
_HANDLER_STEPS_MAX = 200
_RECORD_BYTES = 4096
"""The most that a record keeps of a call's inputs, and that the ring keeps of a result."""


class AttemptEvent(TypedDict):
    """One attempt at a call, as the API and the stream `attempts` show it."""

    time: str
    run: str
    activity: str
    turn: str
    attempt: int
    service: str | None
    endpoint: str | None
    duration_s: float
    outcome: str
    message: str | None


class HandlerStep(TypedDict):
    """Something that an exception handler has chosen to do."""

    time: str
    activity: str
    turn: str
    step: str


class CallReport(msgspec.Struct):
    """A finished attempt at a call, to be recorded."""

    activity: str
    turn: tuple[int, ...]
    attempt: int
    avoided: tuple[str, ...]
    """The endpoints at which earlier attempts have failed."""
    repeats: bool
    """Whether the activity may make calls without end, so that only the latest are kept."""
    route: Route
    started: float | None
    """None if the result of an earlier run was reused."""
    fault: Fault | None
    inputs: bytes | None
    signature: str | None = None
    """Given if a rerun may reuse the result."""
    result: Any = None


class AttemptStream:
    """Copies the attempts of all runs to the stream `attempts`, once any document has read that."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.is_enabled = ATTEMPTS in engine.heads.values
        self._pending: list[AttemptEvent] = []
        engine.journal.before_commit.append(self._flush)

    def enable(self) -> None:
        if not self.is_enabled:
            self.is_enabled = True
            self._engine.heads.set(ATTEMPTS, self._engine.log[ATTEMPTS].head)

    def append(self, record: AttemptRecord) -> None:
        self._pending.append(attempt_event(record))

    def _flush(self) -> None:
        """Append the attempts of one transaction as one batch."""
        if self._pending:
            self._engine.log.append_records(ATTEMPTS, self._pending)
            self._pending.clear()


class RunHistory:
    """The history of one run. What is added commits with the run's next transaction."""

    def __init__(
        self, engine: Engine, run_id: str, tree: StateTree, attempt_stream: AttemptStream
    ) -> None:
        self._engine = engine
        self._run_id = run_id
        self._tree = tree
        self._attempt_stream = attempt_stream
        self._counters = tree.child(RunKey.COUNTERS)
        self._attempts = sum(each.calls + each.reused for each in self.all_counters())

    def counters(self, step: str) -> Counters:
        """Return a step's counters, for reading."""
        return self._counters.get(step, Counters) or Counters()

    def all_counters(self) -> list[Counters]:
        return [self.counters(step) for step in self._counters.values]

    def count(self, step: str) -> Counters:
        """Return a step's counters, for changing. Change them before the next `await`."""
        counters = self.counters(step)
        self._counters.set(step, counters)
        return counters

    def reset_counters(self, step: str) -> None:
        self._counters.drop(step)

    def record(self, call: CallReport) -> None:
        """Count an attempt, and store its record."""
        self._count_attempt(call)
        now = self._engine.now()
        is_permanent = not (call.fault or call.repeats)
        signature = call.signature
        result = encode(call.result) if signature else None
        if result and len(result) > _RECORD_BYTES and not is_permanent:
            result = signature = None
        record = AttemptRecord(
            self._run_id,
            ~self._attempts if is_permanent else self._attempts % HISTORY_ATTEMPTS,
            call.activity,
            ".".join(map(str, call.turn)),
            call.attempt,
            call.route.endpoint,
            call.started or now,
            None if call.started is None else now - call.started,
            encode(call.fault) if call.fault else None,
            call.route.service or None,
            _abridged(call.inputs),
            signature,
            result,
        )
        self._engine.journal.changes.attempts.append(record)
        if self._attempt_stream.is_enabled:
            self._attempt_stream.append(record)
        self._attempts += 1

    def _count_attempt(self, call: CallReport) -> None:
        counters = self.count(call.activity)
        if call.started is None:
            counters.reused += 1
        else:
            counters.calls += 1
        if call.fault:
            counters.failures += 1
        route = call.route
        has_moved = call.avoided and route.endpoint and route.endpoint not in call.avoided
        if route.failovers or has_moved:
            counters.failovers += 1

    def note_handler_step(self, activity: str, turn: tuple[int, ...], step: str) -> None:
        ring = self._tree.child(RunKey.HANDLER_STEPS)
        count = (ring.get(RunKey.HANDLER_STEP_COUNT, int) or 0) + 1
        ring.set(RunKey.HANDLER_STEP_COUNT, count)
        entry = self._engine.now(), activity, ".".join(map(str, turn)), step
        ring.set(str(count % _HANDLER_STEPS_MAX), entry)

    def handler_steps(self) -> list[HandlerStep]:
        """Return the latest steps of the run's handlers, oldest first."""
        ring = self._tree.child(RunKey.HANDLER_STEPS)
        slots = [key for key in ring.values if key.isdigit()]
        entries = (ring.get(slot, tuple[float, str, str, str]) for slot in slots)
        return [
            {"time": format_time(time), "activity": activity, "turn": turn, "step": step}
            for time, activity, turn, step in sorted(filter(None, entries))
        ]


def _abridged(inputs: bytes | None) -> bytes | None:
    if not inputs or len(inputs) <= _RECORD_BYTES:
        return inputs
    return encode({name: brief(value) for name, value in msgspec.json.decode(inputs).items()})


def attempt_event(record: AttemptRecord) -> AttemptEvent:
    fault = msgspec.json.decode(record.fault, type=Fault) if record.fault else None
    outcome = "reused" if record.duration_s is None else "ok"
    return {
        "time": format_time(record.started),
        "run": record.run,
        "activity": record.activity,
        "turn": record.turn,
        "attempt": record.attempt,
        "service": record.service,
        "endpoint": record.endpoint,
        "duration_s": float(record.duration_s or 0),
        "outcome": fault.kind if fault else outcome,
        "message": fault.message if fault else None,
    }
