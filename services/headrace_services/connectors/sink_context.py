"""The context of a sink task, through which it reads its stream and commits its offset.

Delivery is at least once. A sink sends only events that are durable, and commits its offset after
the external system has accepted them, so a crash in between makes it send them again. Each event
has an id that is the same on every attempt (see `IdPrefix`), by which the external system can
discard repeats. An event that can never be delivered becomes a dead letter, so that it does not
block the events after it.
"""

import asyncio
import os
from bisect import bisect_right
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from itertools import pairwise

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from headrace_broker.kit.encoding import decode_exactly
from headrace_dscl.network import digest
from headrace_engine.engine import Engine
from headrace_engine.log.batches import EncodedBatch
from headrace_engine.log.dead_letters import dead_letters
from headrace_engine.log.streams import BATCH_ROWS_MAX
from headrace_engine.rows import event_json, null_padding, tables
from headrace_engine.rows.tables import IDENTITY, REVISED, SHARED_FIELDS, Column, Table
from headrace_engine.stages import DEAD_LETTERS
from headrace_engine.storage.keys import ConnectorKey, SinkKey
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.tasks import Condition, Scope
from headrace_services.connectors.context import Report, TaskContext, report_nothing
from headrace_services.connectors.kinds import Connector
from headrace_services.formats import screening

OFFSET = tables.HIDDEN + "offset"
"""The column in which `screen` returns each event's offset."""
CONFLICT = "headrace.sink-conflict"
"""The incident of a sink that found other data at its destination, and preserved that data."""
SINK_GAP = "headrace.sink-gap"
"""The incident of a sink whose stream expired events before the sink had delivered them."""
SINK_REPEAT = "headrace.sink-repeat"
"""The incident of a restored sink that may deliver again what was delivered after the backup."""
LETTER_REFUSED = "headrace.dead-letter-refused"
"""The incident of a sink of the dead-letter stream that cannot deliver a dead letter."""
_READ_BYTES = 2**22
_READS_MAX = 500
"""A batch joins at most this many reads, as those that are cached do not yield to the event loop."""


class IdPrefix(Struct, frozen=True):
    """The prefix of the ids of the events from offset `start` up to the next prefix.

    A restored store gives new events offsets that the original store has already used. So a sink
    draws a random prefix each time that it starts, and two copies of a store agree on an id only
    for an event that both hold.
    """

    start: int
    name: str


class _Listener(Condition):
    """Calls a function whenever a stream changes, so that the function's writes join that commit."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        super().__init__()
        self._on_change = on_change

    def notify_all(self) -> None:
        self._on_change()


def row_ids(events: Table) -> list[str | None]:
    """Return for each row an id that all its revisions share, or None if it has no identity."""
    if IDENTITY not in events.column_names:
        return [None] * events.num_rows
    return [name and digest(name.encode()) for name in events[IDENTITY].to_pylist()]


def _contiguous_ranges(events: Table) -> list[Table]:
    """Split the events into tables of consecutive offsets."""
    if not events.num_rows:
        return []
    steps = pc.subtract(events[OFFSET][1:], events[OFFSET][:-1]).combine_chunks()
    breaks = [row + 1 for row in pc.indices_nonzero(pc.greater(steps, 1)).to_pylist()]
    return [events[start:stop] for start, stop in pairwise([0, *breaks, events.num_rows])]


class SinkTaskContext(TaskContext):
    """The context of a sink task."""

    def __init__(
        self,
        engine: Engine,
        stream: str,
        connector: Connector,
        target: str,
        tree: StateTree,
        name: str,
        restored_size: int | None = None,
        report: Report = report_nothing,
    ) -> None:
        """`restored_size` is the stream's size when the store was first restored from a backup."""
        super().__init__(engine, stream, connector, target, tree, name, report)
        self.restored_at = tree.get(ConnectorKey.RESTORED, float)
        """When this sink's state was last restored from a backup."""
        self._skip_expired()
        self.is_hurried = False
        """Whether the manager is waiting for the sink to deliver everything, so it must not linger.
        """
        self.moved = Condition()
        """Notified when the committed offset advances, and when a flush begins."""
        self._prefixes = self._begin_prefix(restored_size)
        self.maybe_sent = self._prefixes[-1].start
        """Events before this offset may have been sent, even if they are not recorded as delivered.
        """
        self._extend_prefix()
        self._listener = _Listener(self._extend_prefix)
        self.stream.conditions.add(self._listener)

    def close(self) -> None:
        self.stream.conditions.discard(self._listener)

    def _skip_expired(self) -> None:
        """Move the committed offset up to the oldest event, and report any events that this skips.

        Retention waits for a sink only while the sink is bound. A new sink starts from the oldest
        event, which is not a gap.
        """
        stream = self.stream.name
        oldest = self.stream.head.start_offset
        committed = self.tree.get(SinkKey.DELIVERED, int)
        if committed is not None and committed >= oldest:
            return
        self.tree.set(SinkKey.DELIVERED, oldest)
        if committed is not None:
            last = oldest - 1
            message = (
                f"The sink of {stream} has skipped the offsets {committed} to {last}, "
                "which expired while it was untied"
            )
            key = {"stream": stream, "where": f"{self.name} at {committed}"}
            self.engine.incidents.report(SINK_GAP, key, message, {"first": committed, "last": last})

    def _begin_prefix(self, restored_size: int | None) -> list[IdPrefix]:
        """Draw a new id prefix, store it, and return all the prefixes that are still needed.

        The new prefix also covers the events that were appended while no sink was running.
        """
        start = self.tree.get(SinkKey.ID_PREFIX_END, int)
        if start is None and self.restored_at is not None:
            # The original gave the ids of format 1 to other events at the offsets after the backup.
            start = restored_size
        if start is None:
            start = self.stream.head.end_offset
        # Format 1 has no prefixes, and uses the binding's name in every id.
        prefixes = self.tree.get(SinkKey.ID_PREFIXES, list[IdPrefix]) or [IdPrefix(0, self.name)]
        prefixes = [prefix for prefix in prefixes if prefix.start < start]
        prefixes.append(IdPrefix(start, f"headrace-{os.urandom(7).hex()}"))
        # The id of the last event delivered shows whether the other side is where we left it.
        while len(prefixes) > 1 and prefixes[1].start < self.delivered:
            del prefixes[0]
        self.tree.set(SinkKey.ID_PREFIXES, prefixes)
        return prefixes

    def _extend_prefix(self) -> None:
        """Record that the newest prefix covers every event that the stream has now."""
        if self.tree.get(SinkKey.ID_PREFIX_END, int) != self.stream.head.end_offset:
            self.tree.set(SinkKey.ID_PREFIX_END, self.stream.head.end_offset)

    def event_id(self, offset: int) -> str:
        """Return the id of the event at an offset, which is the same each time that it is sent."""
        later = bisect_right(self._prefixes, offset, lo=1, key=lambda prefix: prefix.start)
        return f"{self._prefixes[later - 1].name}-{offset}"

    def event_ids(self, start: int, stop: int) -> Column:
        """Return a column with the `event_id` of each offset from `start` up to `stop`."""
        offsets = pa.arange(start, stop)
        names = pa.scalar(self._prefixes[0].name)
        for prefix in self._prefixes[1:]:
            names = pc.if_else(pc.less(offsets, prefix.start), names, prefix.name)
        return pc.binary_join_element_wise(names, offsets.cast(pa.string()), "-")

    @property
    def delivered(self) -> int:
        """The committed offset: that of the next event to deliver."""
        return self.stream.first_from(self.tree.get(SinkKey.DELIVERED, int) or 0)

    def connected(self) -> None:
        """Report a healthy status, unless events are waiting: then only delivery proves health."""
        if self.delivered >= self.stream.head.end_offset:
            self.report("")

    def advance(self, offset: int) -> None:
        """Commit that every event before `offset` has been delivered or is a dead letter."""
        self.tree.set(SinkKey.DELIVERED, offset)
        self.report("")
        self.moved.notify_all()

    def report_repeats(self, evidence: str) -> None:
        """Report that a restore may make the sink repeat events, unless that has been decided.

        An event that is read or computed again cannot be told from a new one with the same fields.
        To skip it could lose an event, so the sink delivers it and tells the operator.
        """
        if self.restored_at in (None, self.tree.get(SinkKey.RESTORE_CHECKED, float)):
            return
        self.end_restore_check()
        stream = self.stream.name
        message = (
            f"The store was restored from a backup, and the sink of {stream} goes on from offset "
            f"{self.delivered}. {evidence}, so it may repeat the events that were delivered after "
            "the backup"
        )
        key = {"stream": stream, "where": f"{self.name} restored at {self.restored_at}"}
        self.engine.incidents.report(SINK_REPEAT, key, message, {"first": self.delivered})

    def end_restore_check(self) -> None:
        """Note that the last restore has no repeats left to report."""
        if self.restored_at not in (None, self.tree.get(SinkKey.RESTORE_CHECKED, float)):
            self.tree.set(SinkKey.RESTORE_CHECKED, self.restored_at)

    async def linger(self, seconds: float) -> None:
        """Wait for more events to accumulate. A flush ends the wait early."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.moved.wait_for(lambda: self.is_hurried, Scope())

    async def batches(self, rows_max: int) -> AsyncIterator[tuple[int, Table]]:
        """Yield batches of durable events without end, each with the offset of its first event.

        The offsets in a batch are consecutive. Asking for the next batch commits the previous batch
        as delivered.
        """
        while await self.stream.wait_for_event(offset := self.delivered, Scope()):
            encodable, stop = await self.read(offset, rows_max)
            self.report_repeats("It cannot tell which events the destination has already")
            await self.engine.journal.durable()
            for part in _contiguous_ranges(encodable):
                first = part[OFFSET][0].as_py()
                yield first, part.drop_columns(OFFSET)
                self.advance(first + part.num_rows)
            self.advance(stop)

    async def read(self, offset: int, rows_max: int = BATCH_ROWS_MAX) -> tuple[Table, int]:
        """Return screened events from an offset, and the offset after them.

        The log gives events of one schema at a time. Those are joined here, so that events whose
        fields vary do not each cost a write.
        """
        limit = min(offset + rows_max, self.stream.head.end_offset)
        parts: list[Table] = []
        names: set[str] = set()
        size_bytes = 0
        while (
            offset < limit and size_bytes < _READ_BYTES and self.stream.skip_lost(offset) == offset
        ):
            events = await self.stream.read(offset, limit - offset)
            is_too_sparse = len(names.union(events.column_names)) > max(len(names), SHARED_FIELDS)
            # Revisions start a batch of their own, so that no batch has one identity twice.
            if parts and (is_too_sparse or tables.flag(events, REVISED) is not None):
                break
            parts.append(self.screen(offset, events))
            names.update(events.column_names)
            size_bytes += events.nbytes
            offset += events.num_rows
            if len(parts) == _READS_MAX:
                break
        return await self.engine.work_on(size_bytes, null_padding.concat_events, parts), offset

    async def messages(self, table: Table) -> list[bytes]:
        """Encode each event as a JSON message."""
        lines = await self.engine.work_on(
            table.nbytes, event_json.json_lines, tables.with_retracted(table)
        )
        return lines.split(b"\n")[:-1]

    def screen(self, offset: int, events: Table) -> Table:
        """Return the events that can be encoded, with the column `OFFSET` added.

        Each other event becomes a dead letter, only once however often it is screened.
        """
        events = events.append_column(OFFSET, pa.arange(offset, offset + events.num_rows))
        encodable, reasons = screening.screen(events)
        for row, reason in sorted(reasons.items()):
            if offset + row >= (self.tree.get(SinkKey.SCREENED, int) or 0):
                self.refuse(offset + row, screening.describe(events.take([row])), reason)
                self.tree.set(SinkKey.SCREENED, offset + row + 1)
        return encodable

    def refuse(self, offset: int, record: bytes, reason: str) -> None:
        """Make a dead letter of an event that the external system will never accept."""
        if self.stream.name == DEAD_LETTERS:
            # A dead letter about this event would reach the same sink, and be refused again.
            message = f"The sink of {DEAD_LETTERS} has skipped event {offset}: {reason}"
            self.engine.incidents.report(LETTER_REFUSED, {"stream": DEAD_LETTERS}, message, {})
            return
        letter = {
            "id": digest(self.event_id(offset).encode()),
            "stream": self.stream.name,
            "activity": "sink",
            "reason": f"event {offset}: {reason}",
            "record": decode_exactly(record),
        }
        self.engine.log[DEAD_LETTERS].append(
            EncodedBatch.of(dead_letters([letter], round(self.engine.now() * 1e6)))
        )
