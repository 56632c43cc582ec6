"""The node: one Headrace with its data directory, which a server serves and a program embeds.

`Node` only gathers the parts that `embedding.py` assembles. Each job is in a module of its own:

| Job | Module |
| --- | --- |
| Checking documents and values | `validation.py` |
| Making, moving and changing runs | `run_commands.py`, `duplicates.py`, `reads.py` |
| Reading runs | `run_queries.py` |
| Applying documents, and their schedules | `documents.py`, `applied.py`, `schedules.py` |
| Writing a document's declarations to the catalog | `catalog_updates.py`, `unnamed.py`, `connector_use.py` |
| Publishing and reading events | `streams.py`, `dead_letters.py` |
| Periodic work | `housekeeping.py`, `retention.py`, `run_deletion.py`, `holds.py`, `isolation.py` |
"""

import asyncio
from pathlib import Path

from msgspec import Struct

from headrace.config import Config
from headrace.node.alerts import Alerts
from headrace.node.diagnoser import Diagnoser
from headrace.node.documents import Documents
from headrace.node.endpoints import Endpoints
from headrace.node.event_bus import EventBus
from headrace.node.run_commands import RunCommands
from headrace.node.run_queries import RunQueries
from headrace.node.streams import Streams
from headrace.node.validation import DocumentValidator
from headrace.runtime import Runtime
from headrace_engine.storage.full_disk import Stall
from headrace_engine.tasks import Scope


class Settings(Struct, frozen=True):
    """The options of `embed` and `serve`."""

    config: Path | None = None
    """The operator's headrace.toml."""
    retain_runs_s: float = 30 * 86_400
    """How long finished and cancelled runs are kept."""
    reserve_bytes: int = 256 * 2**20
    """The free disk space below which no more events are accepted."""
    memory_bytes: int | None = None
    """The memory to keep within. By default it is the control group's limit, or the machine's."""


class Node:
    """A server without its HTTP: a runtime, and all that operators can do to it. See `embed`."""

    def __init__(
        self,
        runtime: Runtime,
        directory: Path,
        config: Config,
        closing: Scope,
        stall: Stall,
        *,
        validator: DocumentValidator,
        commands: RunCommands,
        queries: RunQueries,
        documents: Documents,
        streams: Streams,
        endpoints: Endpoints,
        alerts: Alerts,
        diagnoser: Diagnoser,
        events: EventBus,
    ) -> None:
        self.engine = runtime.engine
        self.runs = runtime.scheduler
        self.catalog = runtime.catalog
        self.consumers = runtime.consumers
        self.warehouse = runtime.warehouse
        self.directory = directory
        self.config = config
        self.closing = closing
        """Halts when the node begins to drain, which ends whatever follows a stream."""
        self.stall = stall
        """Whether commits wait for room on the disk."""
        self.validator = validator
        self.commands = commands
        self.queries = queries
        self.documents = documents
        self.streams = streams
        self.endpoints = endpoints
        self.alerts = alerts
        self.diagnoser = diagnoser
        self.events = events
        self.trying = asyncio.Lock()
        """Held by the one trial that may run at a time."""

        # What an embedding program does most often can be called on the node itself.
        self.compile = validator.compile
        self.submit = commands.submit
        self.rerun = commands.rerun
        self.command = commands.command
        self.change = commands.change
        self.signal = commands.signal
        self.raise_exception = commands.raise_exception
        self.apply = documents.apply
        self.run = queries.run
        self.history = queries.history

    async def drain(self) -> None:
        """Start nothing new, and return once the calls under way have finished."""
        self.closing.halt()
        self.stall.give_up()
        if crash_record := self.engine.crash_guard.record:
            crash_record.close()  # Whoever has asked for the end may soon kill the process.
        await self.runs.drain()
