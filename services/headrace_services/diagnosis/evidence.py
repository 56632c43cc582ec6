"""The evidence source: an analysis's read-only view of a runtime."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from headrace_engine.engine import Engine
from headrace_engine.runtime.scheduler import Scheduler
from headrace_engine.storage import RunFilter, RunRecord
from headrace_engine.workflow.run import Run

Command = Sequence[str]
"""The arguments of a `headrace` command."""


class Departure(Struct):
    """The record that an endpoint has left its service."""

    id: str
    url: str
    why: str
    time: float


class DeadLetter(NamedTuple):
    """An event of the stream of dead letters."""

    stream: str
    run: str | None
    activity: str | None
    """The stage that failed on the record, if it was a stage."""
    reason: str
    """For a stage: the fault's kind, a colon and its message."""
    record: Any


class EvidenceSource(Struct):
    """Gives an analysis the runs, streams, services and connectors that it looks at."""

    engine: Engine
    scheduler: Scheduler
    connectors: Callable[[], Sequence[Mapping[str, Any]]]
    """Returns the status of each connector binding, as the API shows it."""
    departures: Callable[[str], Sequence[Departure]] | None = None
    """Returns the endpoints that have left a service, oldest first. None under `headrace run`."""

    @property
    def has_server(self) -> bool:
        """Whether there is a server that the user can give commands to."""
        return self.departures is not None

    async def load(self, record: RunRecord) -> Run:
        """Return the run in memory, or else load it from the store."""
        return self.scheduler.live.get(record.id) or await self.scheduler.repository.load(record)

    async def find(self, run_id: str) -> Run | None:
        """Return the run with this id, or None if there is none."""
        records = await self.engine.store.runs(RunFilter(id=run_id), 1)
        return await self.load(records[0]) if records else None

    def advice(self, words: str, *commands: Command) -> str:
        """Return a sentence of advice, followed by commands to paste if there is a server."""
        if not (commands and self.has_server):
            return f"{words}."
        line = " && ".join(shlex.join(["headrace", *command]) for command in commands)
        return f"{words}, then: {line}"
