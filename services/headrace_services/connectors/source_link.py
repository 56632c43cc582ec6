"""How a source stores events with its offset, and reports that some may be missing."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from headrace_engine.engine import Engine
from headrace_engine.incidents import Incident
from headrace_engine.storage.state_tree import StateTree
from headrace_services.connectors.kinds import Connector
from headrace_services.connectors.link import Link
from headrace_services.ingest.stream_writer import StreamWriter, messages_as_lines

SOURCE_GAP = "headrace.source-gap"
_DISK_POLL_S = 1.0
_OPEN_GAPS_MAX = 20
"""A source that is always behind its broker's retention would otherwise alert without end."""


def open_gaps(engine: Engine, stream: str) -> list[Incident]:
    """The gaps in a stream's source that no operator has resolved, the oldest first."""
    return [gap for gap in engine.incidents.named(SOURCE_GAP) if gap.key["stream"] == stream]


class SourceLink(Link):
    """The link of a source. With `is_once`, it takes the files that are there, and ends."""

    def __init__(
        self,
        engine: Engine,
        stream: str,
        connector: Connector,
        target: str,
        tree: StateTree,
        name: str,
        stream_writer: StreamWriter,
        is_once: bool,
        shared: StateTree | None = None,
        restored_at: float | None = None,
    ) -> None:
        super().__init__(engine, stream, connector, target, tree, name)
        self.stream_writer = stream_writer
        self.is_once = is_once
        self.shared = shared or tree
        """The state that all sources of this connector share, those that have ended included."""
        self.restored_at = restored_at
        """When this store was last restored from a backup."""

    def report_gap(self, where: str, known: str, **facts: Any) -> None:
        """Raise the alert that events may have been missed or repeated.

        `where` tells this gap from the source's others, such as a partition and an offset. Move the
        stored offset past the gap before the next `await`, so that the two commit together.
        """
        stream = self.stream.name
        others = {gap.key["where"] for gap in open_gaps(self.engine, stream)}
        if where not in others and len(others) >= _OPEN_GAPS_MAX:
            where = "further gaps"
            known += ". There are so many gaps that this alert stands for all that follow"
        message = f"The source of {stream} may have missed or repeated events: {known}"
        self.engine.incidents.report(SOURCE_GAP, {"stream": stream, "where": where}, message, facts)

    async def drain(self) -> None:
        """Wait for the events that a cancelled source has handed over, and so for its offset."""
        await self.stream_writer.publish_read(None, b"", "", lambda receipt: None)

    async def room(self) -> None:
        while self.engine.disk_is_low():
            self.report("the disk is down to its reserve")
            await asyncio.sleep(_DISK_POLL_S)

    async def store(
        self,
        payloads: Sequence[bytes],
        on_commit: Callable[[], None],
        topics: Sequence[str] = (),
    ) -> None:
        """Return once these messages are durable. What `on_commit` stores commits with them."""
        await self.room()
        lines = messages_as_lines(
            payloads, topics, "value" in self.stream_writer.known.declared.types
        )
        await self.stream_writer.publish_read(None, lines, "", lambda receipt: on_commit())
        self.report("")
