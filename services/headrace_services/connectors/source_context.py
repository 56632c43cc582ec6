"""The context of a source task, through which it stores events and reports gaps.

A source stores each event exactly once by committing its offset in the same transaction as the
events (see `SourceTaskContext.store`), and by resuming from that offset after any failure. If the
external system cannot serve the stored offset, the source reports a gap, which raises an alert, and
continues from where it can.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from headrace_engine.engine import Engine
from headrace_engine.incidents import Incident
from headrace_engine.storage.state_tree import StateTree
from headrace_services.connectors.context import Report, TaskContext, report_nothing
from headrace_services.connectors.kinds import Connector
from headrace_services.formats.text_encoding import is_utf_8, message_as_utf_8
from headrace_services.ingest.bodies import messages_as_lines
from headrace_services.ingest.stream_writer import StreamWriter

SOURCE_GAP = "headrace.source-gap"
"""The incident of a source that may have missed or repeated events."""
_DISK_POLL_S = 1.0
_OPEN_GAPS_MAX = 20
"""A source that is always behind its broker's retention would otherwise alert without end."""


def open_gaps(engine: Engine, stream: str) -> list[Incident]:
    """Return the unresolved gap incidents of a stream's source, oldest first."""
    return [gap for gap in engine.incidents.named(SOURCE_GAP) if gap.key["stream"] == stream]


class SourceTaskContext(TaskContext):
    """The context of a source task."""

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
        report: Report = report_nothing,
    ) -> None:
        super().__init__(engine, stream, connector, target, tree, name, report)
        self.stream_writer = stream_writer
        self.is_once = is_once
        """Whether a file source should read the files that exist now and then return."""
        self.shared = shared or tree
        """State that is shared by all sources of this connector, including those that have ended.
        """
        self.restored_at = restored_at
        """When the store was last restored from a backup, or None if it never was."""

    def report_gap(self, where: str, description: str, **facts: Any) -> None:
        """Raise an alert that events may have been missed or repeated.

        `where` distinguishes this gap from the source's other gaps, for example by a partition and
        an offset. Move the stored offset past the gap before the next `await`, so that the alert
        and the offset commit together.
        """
        stream = self.stream.name
        others = {gap.key["where"] for gap in open_gaps(self.engine, stream)}
        if where not in others and len(others) >= _OPEN_GAPS_MAX:
            where = "further gaps"
            description += ". There are so many gaps that this alert stands for all that follow"
        message = f"The source of {stream} may have missed or repeated events: {description}"
        self.engine.incidents.report(SOURCE_GAP, {"stream": stream, "where": where}, message, facts)

    async def drain(self) -> None:
        """Wait until the events that a cancelled task handed over are stored, with their offset."""
        await self.stream_writer.publish_chunk(None, b"", "", lambda receipt: None)

    async def wait_for_room(self) -> None:
        """Apply backpressure: wait for as long as memory is short, or the disk is down to its reserve."""
        await self.engine.memory.wait_for_room()
        while self.engine.disk_is_low():
            self.report("the disk is down to its reserve")
            await asyncio.sleep(_DISK_POLL_S)

    async def store(
        self,
        payloads: Sequence[bytes],
        on_commit: Callable[[], None],
        topics: Sequence[str] = (),
    ) -> None:
        """Append messages to the stream, and return once they are durable.

        State that `on_commit` sets, such as the source's offset, commits atomically with the
        events. `topics` is empty, or gives the topic of each message.
        """
        await self.wait_for_room()
        declared = self.stream_writer.schema.declared
        if not is_utf_8(declared.encoding):
            payloads = [message_as_utf_8(payload, declared.encoding) for payload in payloads]
        lines = messages_as_lines(payloads, topics, "value" in declared.types)
        await self.stream_writer.publish_chunk(None, lines, "", lambda receipt: on_commit())
        self.report("")
