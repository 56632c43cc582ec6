"""The work of a run, as the crash guard (`headrace_engine/crashes/`) sees it.

Isolating any of it stops the run where it stands. The run keeps its position, and can be resumed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import xxhash

from headrace_broker.faults import Fault
from headrace_engine.crashes.work import Work, key_of
from headrace_engine.tasks import Scope
from headrace_engine.workflow.run import Run

ISOLATED_HINT = "mend the cause, or change the document, and then resume the run"
"""The hint of the fault of a run that is isolated, and of no other."""


class RunWork(Work):
    """A batch or an activity."""

    __slots__ = ("_activity", "_offsets", "_path", "_progress", "_run", "_scope", "_stream")

    stops_run = True

    def __init__(
        self,
        run: Run,
        scope: Scope,
        activity: str,
        path: str,
        offsets: range | None = None,
        stream: str = "",
        progress: Callable[[], int] = int,
    ) -> None:
        """`path` is its branch of the run's state tree, and `offsets` are the events of a batch.

        `progress` returns a number that changes when some of the work commits.
        """
        self._run = run
        self._scope = scope
        self._activity = activity
        self._path = path
        self._offsets = offsets
        self._stream = stream
        self._progress = progress

    @property
    def key(self) -> int:
        """A batch whose plan was lost begins at the same offset again."""
        start = self._offsets.start if self._offsets else ""
        return key_of(f"{self._run.id} {self._path}{self._activity} {start}")

    @property
    def subject(self) -> dict[str, str]:
        run = self._run
        return {"document": run.network.name, "run": run.id, "activity": self._activity}

    @property
    def description(self) -> str:
        offsets = self._offsets
        if offsets is None:
            return f"the activity {self._activity}"
        pipeline = f"the pipeline {self._activity}"
        if not offsets:
            return f"{pipeline}, at offset {offsets.start} of {self._stream}"
        events = f"offsets {offsets[0]} to {offsets[-1]} of {self._stream}"
        return f"{pipeline}, on the batch with {events}"

    @property
    def facts(self) -> dict[str, object]:
        if not self._offsets:
            return {}
        return {"stream": self._stream, "first": self._offsets[0], "last": self._offsets[-1]}

    @property
    def scope(self) -> Scope:
        return self._scope

    async def position(self) -> int:
        return self._progress()

    @contextmanager
    def held_back(self) -> Iterator[None]:
        self._run.tracker.busy += 1  # The run must not be parked for its other waits.
        try:
            yield
        finally:
            self._run.tracker.busy -= 1

    def isolate(self, cause: str) -> str:
        run = self._run
        run.end_by("stop", Fault("error", cause, ISOLATED_HINT, activity=self._activity))
        return f"The run {run.id} of {run.network.name} is stopped, because {cause}"


class WholeRun(RunWork):
    """All that a run does outside its batches and calls, such as assigning, or reading a stream."""

    __slots__ = ()

    def __init__(self, run: Run) -> None:
        super().__init__(run, run.scope, "composition", "/")

    @property
    def description(self) -> str:
        return "this run, outside its calls and batches"

    async def position(self) -> int:
        entries = await self._run.engine.store.entries(self._run.id)
        digest = 0
        for name, value in entries:
            digest ^= xxhash.xxh3_64_intdigest(value, seed=key_of(name))
        return digest
