"""Where evidence comes from."""

import shlex
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct

from headrace_engine.engine import Engine
from headrace_engine.runtime.scheduler import Scheduler
from headrace_engine.storage import RunFilter, RunRecord
from headrace_engine.workflow.run import Run


class Departure(Struct):
    """An endpoint has left its service."""

    id: str
    url: str
    why: str
    time: float


class EvidenceSource(Struct):
    engine: Engine
    scheduler: Scheduler
    ties: Callable[[], Sequence[dict[str, Any]]]
    departures: Callable[[str], Sequence[Departure]] | None = None
    """None under `run`, where there is no server to give commands to."""

    async def run(self, record: RunRecord) -> Run:
        return self.scheduler.live.get(record.id) or await self.scheduler.repository.load(record)

    async def find(self, run_id: str) -> Run | None:
        records = await self.engine.store.runs(RunFilter(id=run_id), 1)
        return await self.run(records[0]) if records else None

    def advice(self, words: str, *commands: Sequence[str]) -> str:
        """Words, and what to paste."""
        if not (commands and self.departures):
            return f"{words}."
        return f"{words}, then: " + " && ".join(
            shlex.join(["headrace", *each]) for each in commands
        )
