"""Ends a crash loop: finds the work that kills the process, and isolates it.

Work passes through `CrashGuard.watch`, which marks it while its code runs
(`headrace_broker/computing.py`). Work inside other work has its own mark. The marks are in a file that
outlasts the process (`storage/crash_file.py`), so they cost no commit. A start that finds that file
knows what was computing at the death, and `suspects.py` weighs that evidence.

The guard acts when the same work comes to it again. It holds a suspect back for `QUIET_S` from the
start, and then puts it on trial. Guilty work is refused, and gets an incident. That incident is the
only stored record of the isolation, and `headrace/node/isolation.py` closes it when its time is up.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, NamedTuple, NoReturn

from headrace_broker.faults import FailedError
from headrace_dscl.values import format_time
from headrace_engine.crashes.record import CrashRecord
from headrace_engine.crashes.suspects import Suspect
from headrace_engine.crashes.work import Work
from headrace_engine.incidents import Incident, Incidents
from headrace_engine.storage.journal import Journal
from headrace_engine.tasks import Condition, HaltedError

CRASH_LOOP = "headrace.crash-loop"
QUIET_S = 2.0
"""For how long a process must live without the suspects before it tries them."""
TRIALS_S = 10.0
"""The suspects share this time. One whose turn is over stays on trial, beside the next."""
_TURN_CHECK_S = 0.5
CLEARED_AFTER_S = 600.0
"""Work that has no end, such as a source, is cleared once it has been on trial for this long."""
_RELEASE_POLL_S = 1.0

type Job[T] = Callable[[], Coroutine[Any, Any, T]]


class IsolatedError(Exception):
    """The work is isolated, and has not been done."""


class Isolation(NamedTuple):
    """An open incident of the guard, and what its row says."""

    incident: Incident
    key: int
    deaths: int
    until: float

    @classmethod
    def of(cls, incident: Incident) -> Isolation:
        row = incident.row
        return cls(incident, int(row["work"], 16), row["deaths"], row["until"])

    @property
    def is_revised(self) -> bool:
        """Whether the work has been isolated anew since this was made."""
        return self != self.of(self.incident)


class CrashGuard:
    """Watches the work of one engine. Without a record, as under `headrace run`, it only does it."""

    def __init__(
        self,
        record: CrashRecord | None,
        incidents: Incidents,
        journal: Journal,
        now: Callable[[], float],
    ) -> None:
        self.record = record
        self._incidents = incidents
        self._journal = journal
        self._now = now
        self._suspects = record.evidence.suspects if record else {}
        if record:
            for isolation in self.isolations():
                record.evidence.add_isolation(isolation.key, isolation.deaths)
            record.save()

        self._loop = asyncio.get_running_loop()
        self._quiet_until = self._loop.time() + QUIET_S
        self._turn_s = TRIALS_S / max(len(self._suspects), 1)
        self._queue: list[object] = []
        """A ticket for each suspect that waits for its turn. The first has the turn."""
        self._turn_ended = Condition()

    def watch[T](self, work: Work, job: Job[T]) -> Awaitable[T]:
        """Do the work by awaiting `job`, unless it is isolated.

        Then this raises `HaltedError` if it has stopped the work's run, and else `IsolatedError`.
        """
        if self.record is None:
            return job()
        key = work.key
        if key in self._suspects:
            return self._judge(self.record, work, job)
        return self.record.marks.run(key, job())

    async def until_released(self, work: Work) -> None:
        """Wait until work that has raised `IsolatedError` may be tried again."""
        while self.is_isolated(work):
            await asyncio.sleep(_RELEASE_POLL_S)

    def is_isolated(self, work: Work) -> bool:
        return self._incident_of(work.key) is not None

    def isolations(self) -> Iterator[Isolation]:
        return map(Isolation.of, self._incidents.named(CRASH_LOOP))

    def is_cleared(self, isolation: Isolation) -> bool:
        """Return whether the work has passed a trial since, as when its run has been resumed."""
        return isolation.key not in self._suspects

    def _incident_of(self, key: int) -> Incident | None:
        """Return the incident that isolates this work, unless its time is up."""
        now = self._now()
        current = (each for each in self.isolations() if now < each.until)
        return next((each.incident for each in current if each.key == key), None)

    async def _judge[T](self, record: CrashRecord, work: Work, job: Job[T]) -> T:
        suspect = self._suspects.get(work.key) or Suspect()
        if suspect.is_guilty:
            suspect.note_position(await work.position())
        if suspect.is_guilty:
            await self._isolate(record, work, suspect)
        if not work.stops_run and (incident := self._incident_of(work.key)):
            raise IsolatedError(incident.message)
        ticket = object()
        self._queue.append(ticket)
        try:
            with work.held_back():
                await self._turn_ended.wait_for(lambda: self._queue[0] is ticket, work.scope)
                await work.scope.sleep(max(self._quiet_until - self._loop.time(), 0))
                await self._journal.durable()  # The next start must find the same work.
                suspect.note_position(await work.position())
            timing = asyncio.create_task(self._time_turn(record, work.key, ticket))
            try:
                return await self._try(record, work.key, suspect, job)
            finally:
                timing.cancel()
        finally:
            self._end_turn(ticket)

    async def _time_turn(self, record: CrashRecord, key: int, ticket: object) -> None:
        """End a turn when its share of the time is over, or sooner if the work only waits."""
        deadline = self._loop.time() + self._turn_s
        await asyncio.sleep(min(_TURN_CHECK_S, self._turn_s))
        while key in record.marks.computing() and self._loop.time() < deadline:
            await asyncio.sleep(_TURN_CHECK_S)
        self._end_turn(ticket)

    def _end_turn(self, ticket: object) -> None:
        if ticket in self._queue:
            self._queue.remove(ticket)
            self._turn_ended.notify_all()

    async def _try[T](self, record: CrashRecord, key: int, suspect: Suspect, job: Job[T]) -> T:
        """Do the work on trial, and clear it if it comes to an end, even by failing."""

        def clear() -> None:
            self._suspects.pop(key, None)
            record.save()

        suspect.is_on_trial = True
        record.save()
        timer = self._loop.call_later(CLEARED_AFTER_S, clear)
        try:
            result = await record.marks.run(key, job())
        except FailedError:
            clear()
            raise
        finally:
            timer.cancel()
            suspect.is_on_trial = False
            record.save()
        clear()
        return result

    async def _isolate(self, record: CrashRecord, work: Work, suspect: Suspect) -> NoReturn:
        until = self._now() + suspect.isolation_s
        cause = f"the process has died {suspect.deaths} times in {work.description}"
        message = f"{work.isolate(cause)}. It is tried again at {format_time(round(until))}"
        if not work.stops_run:
            message += ", or when this alert is resolved"
        row = work.facts | {"work": f"{work.key:x}", "deaths": suspect.deaths, "until": until}
        self._incidents.report_or_revise(CRASH_LOOP, work.subject, message, row)
        await self._journal.durable()
        suspect.deaths_reported = suspect.deaths
        record.save()
        raise HaltedError if work.stops_run else IsolatedError(message)
