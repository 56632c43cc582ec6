"""Ends a crash loop: finds the work that kills the process, and stops its run.

A piece of *work* is one batch of a pipeline, or one activity at one position. It passes through
`CrashGuard.watch`, which marks it while its code runs (`headrace_broker/computing.py`). The marks are
in a file that outlasts the process (`storage/crash_file.py`), so they cost no commit. A start that
finds that file knows what was computing at the death, and `suspects.py` weighs that evidence.

The guard acts when the same work comes to it again. It holds a suspect back for `QUIET_S` from the
start, and then puts it on trial. If the work is guilty, it stops the run and reports an incident.
The run keeps its position, and can be resumed. All other work goes on as usual. Only after a trial
that other work has made inconclusive does that wait, during the next trial.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import xxhash

from headrace_broker.faults import FailedError, Fault
from headrace_engine.storage import crash_file
from headrace_engine.tasks import Condition, HaltedError, Scope
from headrace_engine.workflow.run import Run
from headrace_engine.workflow.suspects import Evidence, Suspect

CRASH_LOOP = "headrace.crash-loop"
QUIET_S = 2.0
"""For how long a process must live without the suspects before it tries them."""
TRIALS_S = 10.0
"""The suspects share this time. One that outlasts its share stays on trial, beside the next."""
_STABLE_S = 60.0
"""Once a process has lived this long, the deaths before it cast no doubt on new evidence."""
_SAMPLE_S = 0.1
_IDLE_LOAD = 0.1
"""A process that uses less than this part of one core is idle."""

Job = Callable[[], Coroutine[Any, Any, None]]


class Work(msgspec.Struct, frozen=True):
    """A batch or an activity, as it is known again after a restart."""

    run: Run
    scope: Scope
    activity: str
    path: str
    """The branch of the run's state tree in which the activity executes."""
    offsets: range | None = None
    """The events of a batch."""
    stream: str = ""

    @property
    def key(self) -> int:
        """A number other than 0. A batch whose plan was lost begins at the same offset again."""
        start = self.offsets.start if self.offsets else ""
        name = f"{self.run.id} {self.path}{self.activity} {start}"
        return xxhash.xxh3_64_intdigest(name.encode()) | 1


class CrashGuard:
    """Watches the work of one node. Make it once the store is open, and `close` it at any end."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._is_closed = False
        self._evidence = Evidence()
        remains = crash_file.read(directory)
        self.follows_death = remains is not None
        """Whether the last process died suddenly, and this one has not yet lived for long."""
        if remains:
            with suppress(msgspec.DecodeError):  # A power cut can leave anything in the file.
                self._evidence = msgspec.msgpack.decode(remains.notes, type=Evidence)
            self._evidence.add_death(remains.computing)
        self._file = crash_file.CrashFile(directory)
        self._marks = self._file.marks
        self._save()

        self._loop = asyncio.get_running_loop()
        self._quiet_until = self._loop.time() + QUIET_S
        self._turn_s = TRIALS_S / max(len(self._evidence.suspects), 1)
        self._queue: list[object] = []
        """A ticket for each suspect that waits for its turn. The first has the turn."""
        self._alone: Run | None = None
        """The run for whose trial the work of all others waits."""
        self._turn_ended = Condition()
        self._stable = self._loop.call_later(_STABLE_S, self._note_stable)

    def close(self) -> None:
        """From now on, the end of the process is no evidence against any work."""
        if not self._is_closed:  # Later on, the file may be that of the next process.
            self._is_closed = True
            self._stable.cancel()
            crash_file.discard(self._directory)

    def watch(self, work: Work, job: Job) -> Awaitable[None]:
        """Do the work by awaiting `job`. Raises `HaltedError` if it has stopped the run instead."""
        key = work.key
        if key in self._evidence.suspects:
            return self._judge(work, job)
        if self._alone:
            return self._after_trial(work, job)
        return self._marks.run(key, job())

    def _save(self) -> None:
        self._file.write_notes(msgspec.msgpack.encode(self._evidence))

    def _note_stable(self) -> None:
        self.follows_death = False
        self._evidence.has_unexplained_death = False
        self._save()

    async def _after_trial(self, work: Work, job: Job) -> None:
        # The batch on trial may have to wait for another of its run.
        await self._wait(work, lambda: self._alone is None or self._alone is work.run)
        await self._marks.run(work.key, job())

    async def _wait(self, work: Work, is_ready: Callable[[], bool]) -> None:
        work.run.tracker.busy += 1  # The run must not be parked for its other waits.
        try:
            await self._turn_ended.wait_for(is_ready, work.scope)
        finally:
            work.run.tracker.busy -= 1

    async def _judge(self, work: Work, job: Job) -> None:
        suspect = self._evidence.suspects.get(work.key) or Suspect()
        if suspect.is_guilty:
            await self._isolate(work, suspect)
        ticket = object()
        self._queue.append(ticket)
        try:
            await self._wait(work, lambda: self._queue[0] is ticket)
            await self._prepare_trial(work, suspect)
            timer = self._loop.call_later(self._turn_s, self._end_turn, ticket)
            try:
                await self._try(work, suspect, job)
            finally:
                timer.cancel()
        finally:
            self._end_turn(ticket)

    async def _prepare_trial(self, work: Work, suspect: Suspect) -> None:
        """Wait out the quiet time. For a second trial, also let the work on other threads end."""
        work.run.tracker.busy += 1
        try:
            await work.scope.sleep(max(self._quiet_until - self._loop.time(), 0))
            if suspect.deaths:
                self._alone = work.run
                deadline = self._loop.time() + self._turn_s
                while self._marks.snapshot().keys and self._loop.time() < deadline:
                    await work.scope.sleep(_SAMPLE_S)
            await work.run.engine.journal.durable()  # The next start must find the same work.
        finally:
            work.run.tracker.busy -= 1

    def _end_turn(self, ticket: object) -> None:
        if ticket not in self._queue:
            return
        if self._queue[0] is ticket:
            self._alone = None
        self._queue.remove(ticket)
        self._turn_ended.notify_all()

    async def _try(self, work: Work, suspect: Suspect, job: Job) -> None:
        """Do the work on trial, and clear it if it comes to an end, even by failing."""
        suspect.is_on_trial = True
        self._save()
        sampling = asyncio.create_task(self._sample_load())
        try:
            await self._marks.run(work.key, job())
            self._evidence.suspects.pop(work.key, None)
        except FailedError:
            self._evidence.suspects.pop(work.key, None)
            raise
        finally:
            sampling.cancel()
            self._marks.note_idle(False)
            suspect.is_on_trial = False
            self._save()

    async def _sample_load(self) -> NoReturn:
        """Tell a function that computes on its thread from one that only waits there."""
        while True:
            before_s = time.process_time()
            await asyncio.sleep(_SAMPLE_S)
            self._marks.note_idle(time.process_time() - before_s < _IDLE_LOAD * _SAMPLE_S)

    async def _isolate(self, work: Work, suspect: Suspect) -> NoReturn:
        """Stop the run where it stands, and report that in the same commit."""
        run = work.run
        message = f"the process has died {suspect.deaths + 1} times in {_describe(work)}"
        hint = "mend the cause, or change the document, and then resume the run"
        run.end_by("stop", Fault("error", message, hint, activity=work.activity))
        key = {"document": run.network.name, "run": run.id, "activity": work.activity}
        row: dict[str, Any] = {}
        if work.offsets:
            row = {"stream": work.stream, "first": work.offsets[0], "last": work.offsets[-1]}
        text = f"The run {run.id} of {run.network.name} is stopped, because {message}"
        run.engine.incidents.report(CRASH_LOOP, key, text, row)
        await run.engine.journal.durable()
        self._evidence.suspects[work.key] = Suspect()  # If it is resumed, that is a new trial.
        self._save()
        raise HaltedError


def _describe(work: Work) -> str:
    if work.offsets is None:
        return f"the activity {work.activity}"
    if not work.offsets:
        return f"the pipeline {work.activity}, at offset {work.offsets.start} of {work.stream}"
    offsets = f"offsets {work.offsets[0]} to {work.offsets[-1]} of {work.stream}"
    return f"the pipeline {work.activity}, on the batch with {offsets}"
