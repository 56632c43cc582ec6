"""What a run is doing at this moment. None of it is stored."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from headrace_broker.broker import QUEUED
from headrace_broker.pacing import Flow
from headrace_dscl.elements.activities import Pipeline

_PARKABLE = ("timer", "signal", "rule")
"""The kinds of wait that a run can spend on disk, as the scheduler knows when they end."""


class Waiting(NamedTuple):
    """One thing that a run waits for."""

    kind: str
    """`timer`, `signal`, `rule`, `service` or `disk`."""
    name: str
    reason: str


class ActivePipeline(Protocol):
    """A running pipeline, as far as those who watch a run see it."""

    pipeline: Pipeline

    @property
    def lag(self) -> int:
        """How many events of its stream the pipeline has yet to commit."""

    @property
    def has_caught_up(self) -> bool:
        """Whether it has no batch in flight and no event to read."""

    @property
    def partition_counts(self) -> dict[str, int]:
        """By stage: how many partitions it has, if it has several."""


class ActivityTracker:
    """Tracks a run's work and waits, for `headrace status` and for deciding when to park it."""

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.active: Counter[str] = Counter()
        """By activity: how many executions of it are under way."""
        self.in_flight: Counter[str] = Counter()
        """By stage: the rows that have entered it, and whose batch has not committed."""
        self.pipelines: set[ActivePipeline] = set()
        self.busy = 0
        """How many calls, queries and pipelines are under way."""
        self.waits: Counter[Waiting] = Counter()
        self.has_moved = True
        """Whether the run has done any work since `idle_until` was last called."""
        self._alarms: dict[object, float] = {}

    @contextmanager
    def waiting(self, kind: str, name: str, reason: str = "") -> Iterator[None]:
        """Show the run as waiting for something while the block lasts."""
        wait = Waiting(kind, name, reason)
        self.waits[wait] += 1
        try:
            yield
        finally:
            self.waits[wait] -= 1
            if not self.waits[wait]:
                del self.waits[wait]

    @contextmanager
    def alarm(self, moment: float) -> Iterator[None]:
        """While the block lasts, the run must be awake at that time, for a timer or a deadline."""
        key = object()
        self._alarms[key] = moment
        try:
            yield
        finally:
            del self._alarms[key]

    def idle_until(self) -> float | None:
        """Return when to wake the run if it can be parked, or None if it has worked since the last call.

        The time is infinite if only a signal or a new rule can end its waits.
        """
        is_queued = self.flow.pending > 0
        has_moved = self.has_moved or is_queued
        self.has_moved = is_queued  # A task that the pacer has just woken may not have run yet.
        if has_moved or self.busy or not self.waits:
            return None
        if any(wait.kind not in _PARKABLE for wait in self.waits):
            return None
        return min(self._alarms.values(), default=math.inf)

    @property
    def main_wait(self) -> Waiting | None:
        """The wait to show. A missing service or a full disk shows even while other work goes on."""
        for wait in self.waits:
            if wait.kind in ("service", "disk") and wait.reason != QUEUED:
                return wait
        if self.busy:
            return None
        return next(iter(self.waits), None)
