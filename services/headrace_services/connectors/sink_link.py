"""How a sink reads its stream, names events to the other side, and records what it has delivered."""

import asyncio
import os
from bisect import bisect_right
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from itertools import pairwise

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from headrace_dscl.network import digest
from headrace_engine.engine import Engine
from headrace_engine.log.streams import EncodedBatch, dead_letters
from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.tables import IDENTITY, Column, Table
from headrace_engine.stages import DEAD_LETTERS
from headrace_engine.storage.keys import ConnectorKey, SinkKey
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.tasks import Condition, Scope
from headrace_services.connectors.kinds import Connector
from headrace_services.connectors.link import Link
from headrace_services.formats import screening

OFFSET = tables.HIDDEN + "offset"
"""The column in which `screen` gives each event's offset."""
CONFLICT = "headrace.sink-conflict"
"""The incident of a sink that has found data in its way, and kept it."""
SINK_GAP = "headrace.sink-gap"
"""The incident of a sink whose stream has forgotten events that it had yet to deliver."""
LETTER_REFUSED = "headrace.dead-letter-refused"
"""The incident of a sink of the dead letters that cannot deliver one."""


class IdPrefix(Struct, frozen=True):
    """The name in the ids of the events that were appended during one start of a sink.

    A restored store gives new events offsets that the original has used already. Each start draws
    a name, so two copies of a store agree on an id only for an event that both hold.
    """

    start: int
    name: str


class _Listener(Condition):
    """Calls a function as soon as a stream changes, so that what it stores joins that commit."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        super().__init__()
        self._on_change = on_change

    def ring(self) -> None:
        self._on_change()


def row_ids(events: Table) -> list[str | None]:
    """For each row that has an identity, a name that its revisions share."""
    if IDENTITY not in events.column_names:
        return [None] * events.num_rows
    return [name and digest(name.encode()) for name in events[IDENTITY].to_pylist()]


def _unbroken_runs(events: Table) -> list[Table]:
    """The events, cut wherever an offset is missing."""
    if not events.num_rows:
        return []
    steps = pc.subtract(events[OFFSET][1:], events[OFFSET][:-1]).combine_chunks()
    cuts = [place + 1 for place in pc.indices_nonzero(pc.greater(steps, 1)).to_pylist()]
    return [events[start:stop] for start, stop in pairwise([0, *cuts, events.num_rows])]


def needed_from(tree: StateTree) -> int:
    """The offset from which the sink with that state still needs its stream's events."""
    return 0 if SinkKey.REWRITES in tree.values else tree.get(SinkKey.DELIVERED, int) or 0


class SinkLink(Link):
    """The link of a sink."""

    def __init__(
        self,
        engine: Engine,
        stream: str,
        connector: Connector,
        target: str,
        tree: StateTree,
        name: str,
        restored_size: int | None = None,
    ) -> None:
        """`restored_size`: that of the stream when the store was first restored from a backup."""
        super().__init__(engine, stream, connector, target, tree, name)
        self.restored_at = tree.get(ConnectorKey.RESTORED, float)
        """When this sink's state was last restored from a backup."""
        self._skip_expired()
        self.is_hurried = False
        """It is being waited for."""
        self.moved = Condition()
        self._prefixes = self._begin_prefix(restored_size)
        self.maybe_sent = self._prefixes[-1].start
        """The other side may have the events before this offset, though they are not recorded as delivered."""
        self._extend_prefix()
        self._listener = _Listener(self._extend_prefix)
        self.stream.conditions.add(self._listener)

    def close(self) -> None:
        self.stream.conditions.discard(self._listener)

    def _skip_expired(self) -> None:
        """Retention waits only for a sink that is tied. A new one starts from the oldest event."""
        stream = self.stream.name
        oldest = self.stream.head.first
        due = self.tree.get(SinkKey.DELIVERED, int)
        if due is not None and due >= oldest:
            return
        self.tree.set(SinkKey.DELIVERED, oldest)
        if due is not None:
            last = oldest - 1
            message = (
                f"The sink of {stream} has skipped the offsets {due} to {last}, "
                "which expired while it was untied"
            )
            key = {"stream": stream, "where": f"{self.name} at {due}"}
            self.engine.incidents.report(SINK_GAP, key, message, {"first": due, "last": last})

    def _begin_prefix(self, restored_size: int | None) -> list[IdPrefix]:
        """The new prefix takes in the events that were appended while no sink was running."""
        start = self.tree.get(SinkKey.ID_PREFIX_END, int)
        if start is None and self.restored_at is not None:
            # The original gave the ids of format 1 to other events at the offsets after the backup.
            start = restored_size
        if start is None:
            start = self.stream.head.size
        # Format 1 has no prefixes, and names all events after the link.
        prefixes = self.tree.get(SinkKey.ID_PREFIXES, list[IdPrefix]) or [IdPrefix(0, self.name)]
        prefixes = [prefix for prefix in prefixes if prefix.start < start]
        prefixes.append(IdPrefix(start, f"headrace-{os.urandom(7).hex()}"))
        # The id of the last event delivered shows whether the other side is where we left it.
        while len(prefixes) > 1 and prefixes[1].start < self.delivered:
            del prefixes[0]
        self.tree.set(SinkKey.ID_PREFIXES, prefixes)
        return prefixes

    def _extend_prefix(self) -> None:
        if self.tree.get(SinkKey.ID_PREFIX_END, int) != self.stream.head.size:
            self.tree.set(SinkKey.ID_PREFIX_END, self.stream.head.size)

    def event_id(self, offset: int) -> str:
        """Names an event to the other side, the same each time that it is sent."""
        later = bisect_right(self._prefixes, offset, lo=1, key=lambda prefix: prefix.start)
        return f"{self._prefixes[later - 1].name}-{offset}"

    def event_ids(self, start: int, stop: int) -> Column:
        """`event_id` of each of those offsets."""
        offsets = pa.arange(start, stop)
        names = pa.scalar(self._prefixes[0].name)
        for prefix in self._prefixes[1:]:
            names = pc.if_else(pc.less(offsets, prefix.start), names, prefix.name)
        return pc.binary_join_element_wise(names, offsets.cast(pa.string()), "-")

    @property
    def delivered(self) -> int:
        return self.stream.first_from(self.tree.get(SinkKey.DELIVERED, int) or 0)

    def connected(self) -> None:
        """With events waiting, only their delivery shows that all is well."""
        if self.delivered >= self.stream.head.size:
            self.report("")

    def advance(self, offset: int) -> None:
        self.tree.set(SinkKey.DELIVERED, offset)
        self.report("")
        self.moved.notify_all()

    async def rest(self, seconds: float) -> None:
        """Wait that long, unless the sink is being waited for."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.moved.wait_for(lambda: self.is_hurried, Scope())

    async def batches(self, rows_max: int) -> AsyncIterator[tuple[int, Table]]:
        """Durable events, each batch with its offset. Asking for the next says that one was delivered."""
        while await self.stream.has(offset := self.delivered, Scope()):
            table = await self.stream.read(offset, rows_max)
            encodable = self.screen(offset, table)
            await self.engine.journal.durable()
            for run in _unbroken_runs(encodable):
                first = run[OFFSET][0].as_py()
                yield first, run.drop_columns(OFFSET)
                self.advance(first + run.num_rows)
            self.advance(offset + table.num_rows)

    async def messages(self, table: Table) -> list[bytes]:
        lines = await self.engine.work_on(
            table.nbytes, jsonrows.json_lines, tables.with_retracted(table)
        )
        return lines.split(b"\n")[:-1]

    def screen(self, offset: int, events: Table, takes_any_decimal: bool = False) -> Table:
        """The events that can be encoded, with the column `OFFSET`. The rest become dead letters, once."""
        events = events.append_column(OFFSET, pa.arange(offset, offset + events.num_rows))
        encodable, reasons = screening.screen(events, takes_any_decimal)
        for row, reason in sorted(reasons.items()):
            if offset + row >= (self.tree.get(SinkKey.SCREENED, int) or 0):
                self.refuse(offset + row, screening.describe(events.take([row])), reason)
                self.tree.set(SinkKey.SCREENED, offset + row + 1)
        return encodable

    def refuse(self, offset: int, record: bytes, reason: str) -> None:
        """The other side will never take this event, and it must not hold up the rest."""
        if self.stream.name == DEAD_LETTERS:
            # A letter about it would come to this sink too, and be refused in its turn.
            message = f"The sink of {DEAD_LETTERS} has skipped event {offset}: {reason}"
            self.engine.incidents.report(LETTER_REFUSED, {"stream": DEAD_LETTERS}, message, {})
            return
        letter = {
            "id": digest(self.event_id(offset).encode()),
            "stream": self.stream.name,
            "activity": "sink",
            "reason": f"event {offset}: {reason}",
            "record": msgspec.json.decode(record),
        }
        self.engine.log[DEAD_LETTERS].append(
            EncodedBatch.of(dead_letters([letter], round(self.engine.now() * 1e6)))
        )
