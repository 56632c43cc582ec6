"""Starts the runs of applied documents that have a `schedule`.

A document's record has the time at which its next run is due. A new run and the next such time
commit together, so each time of the schedule starts one run at most, whatever crashes. The
document's `missed` decides what becomes of the times that passed during downtime, and its
`overlap` of those that come while its last run is busy.
"""

import math
from contextlib import suppress

from headrace.node.applied import BUSY, Applied, AppliedDocuments
from headrace_dscl.elements.document import Document, next_scheduled_time
from headrace_dscl.errors import DocumentError
from headrace_dscl.network import Network
from headrace_engine.engine import Engine
from headrace_engine.runtime.scheduler import Scheduler
from headrace_engine.storage import RunFilter

_ON_TIME_S = 60.0
"""A scheduled time that is noticed later than this was missed."""
_OWED_MAX = 1000
_REPEAT_S = 3 * 3600.0
"""When the system clock is set back by less than this, the run just started is not started again."""


def next_due(document: Document, after: float) -> float | None:
    return next_scheduled_time(document.schedule, document.timezone, after)


class Schedules:
    """The timer of scheduled runs. Call `start_due_runs` often."""

    def __init__(self, engine: Engine, scheduler: Scheduler, applied: AppliedDocuments) -> None:
        self._engine = engine
        self._scheduler = scheduler
        self._applied = applied
        self._last_looked = math.inf

    async def start_due_runs(self) -> None:
        now = self._engine.now()
        if now < self._last_looked:
            self._follow_clock_back(now)
        self._last_looked = now
        for name, applied in self._applied.scheduled():
            if not (applied.due and (applied.owed or applied.due <= self._engine.now())):
                continue
            async with self._applied.lock(name):
                busy = await self._engine.store.runs(RunFilter(name=name, states=BUSY), 1)
                if self._applied.get(name) is not applied:
                    continue  # It has just been applied again, or forgotten.
                with suppress(DocumentError):  # Its runs wait until it compiles again.
                    self._start(self._engine.compile(applied.source, name), applied, bool(busy))
                await self._engine.journal.durable()

    def _follow_clock_back(self, now: float) -> None:
        """The system clock may have been set back: bring forward the runs that this has put off."""
        for name, applied in self._applied.scheduled():
            if not (applied.due and applied.due > now):
                continue
            with suppress(DocumentError):
                document = self._engine.compile(applied.source, name).document
                due = next_due(document, now)
                if due is None or due >= applied.due:
                    continue
                if due - now < _REPEAT_S and next_due(document, due) == applied.due:
                    continue
                applied.due_before = applied.due
                applied.due = due
                self._applied.put(name, applied)

    def _start(self, network: Network, applied: Applied, is_busy: bool) -> None:
        document = network.document
        was_due = applied.due
        count = _advance(document, applied, self._engine.now())
        if not (is_busy and document.overlap == "skip"):
            applied.owed = min(applied.owed + count, _OWED_MAX)
        starting = applied.owed
        if document.overlap != "allow":
            starting = 0 if is_busy else min(starting, 1)
        for _ in range(starting):
            applied.run = self._scheduler.create(network, applied.values, start=True).id
        applied.owed -= starting
        if starting or applied.due != was_due:
            self._applied.put(network.name, applied)


def _advance(document: Document, applied: Applied, now: float) -> int:
    """Move a schedule past `now`, and return how many runs the times that have passed call for."""
    if _clock_was_only_slow(document, applied, now):
        applied.due = applied.due_before
    passed = []
    while applied.due and applied.due <= now:
        passed.append(applied.due)
        applied.due = next_due(document, applied.due if len(passed) < _OWED_MAX else now)
    if not passed or document.missed == "all":
        return len(passed)
    is_on_time = now - passed[-1] <= _ON_TIME_S
    return 1 if is_on_time or document.missed == "once" else 0


def _clock_was_only_slow(document: Document, applied: Applied, now: float) -> bool:
    """Whether the system clock has leapt to where it was set back from. No run was missed then."""
    if not (applied.due and applied.due_before and applied.due < applied.due_before):
        return False
    has_leapt = now - applied.due > _ON_TIME_S
    return has_leapt and (next_due(document, now) or now) >= applied.due_before
