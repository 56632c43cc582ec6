"""The one way in for a stream's events, whether they are published, consumed or read from a file.

A producer hands the `StreamWriter` a *write*: some undecoded records, and an `Origin` that stands for
where they came from. Writes wait in one queue and commit in its order. To commit a write is to append
its events and its dead letters, store the fields that it has added to the stream's schema, and let
its origin store a source offset or an idempotency key. No `await` comes between those, so the journal
puts them in one transaction. The producer gets its receipt once that transaction is durable.

Decoding (`group_decoder.py`), with the making of dead letters, is the costly part, and runs on worker
threads. It is made cheap in two ways:

- Small bodies of JSON Lines that wait at the same time are decoded as one, and make one batch.
- A chunk of a file, or a large body, begins to be decoded as soon as it is queued, side by side with
  those before it. That is speculative, as the schema may change meanwhile: by a declaration, or by the
  columns of earlier CSV. If it has changed when a write's turn comes, the write is decoded again. The
  result is therefore always that of decoding the writes one after another.

A stream must have only one writer at a time, as the writer holds the schema in memory.
"""

import asyncio
import os
from collections import deque
from collections.abc import Callable
from typing import Protocol, TypedDict

from msgspec import Struct, field
from msgspec.structs import replace

from headrace_broker.computing import as_marked_task
from headrace_broker.memory.transfers import Transfer
from headrace_dscl.elements.document import Stream
from headrace_engine.engine import Engine
from headrace_engine.fair_queue import Account
from headrace_engine.rows.tables import Table
from headrace_engine.stages import DEAD_LETTERS
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.tasks import Scope
from headrace_engine.workers import ACCOUNT, SMALL_BYTES
from headrace_engine.workflow.lifecycle import ConflictError
from headrace_services.formats import cloudevents
from headrace_services.formats.byte_source import CHUNK_BYTES
from headrace_services.formats.cloudevents import Attributes
from headrace_services.formats.records import Content, Fields, Reader, Reject
from headrace_services.ingest.bodies import CSV, TABLE_TYPES, body_as_lines
from headrace_services.ingest.body_memory import unpack_arrow
from headrace_services.ingest.dead_letters import DeadLetter, dead_letter_for
from headrace_services.ingest.decoding import DecodeHints
from headrace_services.ingest.group_decoder import BodyFormat, GroupDecoder, Records, StreamSchema

_LARGE_BODY_BYTES = 2**19
_MERGED_BYTES = CHUNK_BYTES // 2
"""A group of merged bodies takes no further body once it has this size."""
_INLINE_LINES_MAX = 1000
"""Even if all are rejected, so many lines take little enough time to decode on the event loop."""


class Receipt(TypedDict):
    """How many records of a write became events, and how many became dead letters."""

    accepted: int
    rejected: int


class Origin(Protocol):
    """Where a write came from. The writer calls it only when all earlier writes have committed."""

    def dead_letter(self, reject: Reject, reader: Reader) -> DeadLetter:
        """Make the dead letter of a record. `reject.line` counts from the start of this write.

        This runs on a worker thread, and must change nothing, as the write may yet be dropped.
        """

    def commit(self, receipt: Receipt, lines: int) -> None:
        """Store whatever must commit with the write, which spans so many lines or records."""


class _Publisher(Struct):
    """The origin of a body or a connector's write, whose records are numbered within that write."""

    stream: str
    position_prefix: str
    on_commit: Callable[[Receipt], None]
    id_prefix: str = field(default_factory=lambda: os.urandom(12).hex())
    """Ids that differ only in their line take far less room than random ones."""

    def dead_letter(self, reject: Reject, reader: Reader) -> DeadLetter:
        position = f"{self.position_prefix}record {reject.line + 1}"
        return dead_letter_for(reject, f"{self.id_prefix}{reject.line:08x}", self.stream, position)

    def commit(self, receipt: Receipt, lines: int) -> None:
        self.on_commit(receipt)


class _Write(Struct):
    """An entry in the writer's queue."""

    records: Records
    origin: Origin
    receipt: asyncio.Future[Receipt]
    scope: Scope | None = None
    """See `StreamWriter.submit_chunk`."""
    arrived_us: int | None = None
    """The arrival time of a chunk's events. A small body's is the time at which its turn comes."""
    speculation: asyncio.Future[GroupDecoder | None] | None = None
    """A chunk's decoding, begun when it was queued."""


class StreamWriter:
    """Decodes and commits everything that is written to one stream, in order, and owns its schema."""

    def __init__(
        self, engine: Engine, name: str, tree: StateTree, tasks: asyncio.TaskGroup
    ) -> None:
        """The schema is stored in `tree`, under the stream's name. `tasks` must outlive all writes."""
        self._engine = engine
        self.name = name
        self._tree = tree
        self._tasks = tasks
        self.schema = tree.get(name, StreamSchema) or StreamSchema()
        self._queue: deque[_Write] = deque()
        self._is_draining = False
        self._account = Account()
        self._unsynced = 0
        """How many groups have committed, and wait for the disk."""

    def declare(self, stream: Stream) -> None:
        """Apply a document's declaration. A declared type overrules one that was learned."""
        declared = self.schema.declared.updated(stream)
        self._set_schema(
            StreamSchema(self.schema.fields | declared.shapes, declared, self.schema.dialect)
        )

    def adopt_fields(self, fields: Fields) -> None:
        """Add fields that were learned elsewhere. A field that the schema has keeps its type."""
        new = {name: shape for name, shape in fields.items() if name not in self.schema.fields}
        self._set_schema(replace(self.schema, fields=self.schema.fields | new))

    def _set_schema(self, schema: StreamSchema) -> None:
        if schema != self.schema:
            self.schema = schema
            self._tree.set(self.name, schema)

    async def publish(
        self,
        body: bytes,
        media_type: str,
        attributes: Attributes,
        on_commit: Callable[[Receipt], None],
    ) -> Receipt:
        """Store the events of a body of text durably. What `on_commit` stores is in the same transaction.

        With `attributes`, the body is the data of a CloudEvent in binary mode. Raises `InputError`
        if the body cannot be read at all, and `ConflictError` if the stream has ended.
        """
        ACCOUNT.set(self._account)
        engine = self._engine
        origin = _Publisher(self.name, "", on_commit)

        def submit(content: Content, size_bytes: int, kind: BodyFormat) -> asyncio.Future[Receipt]:
            records = Records(content, size_bytes, kind, attributes, can_be_refused=True)
            return self._submit(records, origin)

        if media_type == CSV:
            return await submit(body, len(body), "csv")
        if attributes and media_type not in TABLE_TYPES:
            line = await engine.work_on(len(body), cloudevents.binary_line, attributes, body)
            return await self._submit(Records(line, len(line), "lines"), origin)
        lines = await engine.work_on(len(body), body_as_lines, body, media_type)
        return await submit(lines, len(lines), "lines")

    async def unpack(self, body: bytes, transfer: Transfer) -> tuple[Table, int]:
        """Return the table of an Arrow body and its size, with which `transfer` grows."""
        ACCOUNT.set(self._account)
        return await unpack_arrow(self._engine, body, transfer)

    async def publish_table(
        self,
        table: Table,
        size_bytes: int,
        attributes: Attributes,
        on_commit: Callable[[Receipt], None],
    ) -> Receipt:
        """Like `publish`, for what `unpack` has returned."""
        records = Records(table, size_bytes, "arrow", attributes, can_be_refused=True)
        return await self._submit(records, _Publisher(self.name, "", on_commit))

    async def publish_chunk(
        self,
        reader: Reader | None,
        content: Content,
        where: str,
        on_commit: Callable[[Receipt], None],
    ) -> Receipt:
        """Like `publish`, for a chunk that `reader` has cut, or with None for `bodies`' JSON Lines.

        The reasons of its dead letters begin with `where`. The write commits even if the caller is
        cancelled meanwhile.
        """
        origin = _Publisher(self.name, where, on_commit)
        return await self._submit(Records(content, _size_of(content), reader or "lines"), origin)

    def submit_chunk(
        self, reader: Reader, content: Content, origin: Origin, scope: Scope
    ) -> asyncio.Future[Receipt]:
        """Queue a chunk without waiting, so that a source can have several decoded side by side.

        The source must limit how many chunks it has in flight, and give them all one `scope`. Once
        that has halted, its chunks are dropped and their futures cancelled. A chunk that fails halts
        the scope, so that no later chunk moves the source offset past it.
        """
        return self._submit(Records(content, _size_of(content), reader), origin, scope)

    def _submit(
        self, records: Records, origin: Origin, scope: Scope | None = None
    ) -> asyncio.Future[Receipt]:
        ACCOUNT.set(self._account)
        write = _Write(records, origin, asyncio.get_running_loop().create_future(), scope)
        if _is_chunk(records):
            write.arrived_us = self._now_us()
            decoder = self._decoder([write], write.arrived_us)
            write.speculation = self._engine.work(decoder.speculate)
        self._queue.append(write)
        if not self._is_draining:
            self._is_draining = True
            self._tasks.create_task(as_marked_task(self._drain()))
        return write.receipt

    def _decoder(self, group: list[_Write], arrived_us: int) -> GroupDecoder:
        parts = [write.records for write in group]
        letter_makers = [write.origin.dead_letter for write in group]
        return GroupDecoder(parts, letter_makers, self.schema, arrived_us, self._hints())

    def _hints(self) -> DecodeHints:
        return DecodeHints(
            wanted=self._engine.log[self.name].wanted,
            will_compact=self._engine.inputs.is_live,
            is_disk_behind=self._unsynced > 0,
        )

    def _now_us(self) -> int:
        return round(self._engine.now() * 1e6)

    async def _drain(self) -> None:
        """Commit the queued writes in order, until none is left."""
        while self._queue:
            group, size_bytes = self._take_group()
            outcome: list[Receipt] | Exception | None
            try:
                outcome = await self._store(group)
            except Exception as error:  # It is for the producers, and must not end the server.
                outcome = error
                if group[0].scope:
                    group[0].scope.halt()
            futures = [write.receipt for write in group]
            answering = self._tasks.create_task(self._answer(futures, outcome))
            if size_bytes <= SMALL_BYTES and not group[0].speculation:
                await answering  # More small bodies gather while these are synced.
        self._is_draining = False

    def _take_group(self) -> tuple[list[_Write], int]:
        """Dequeue the next write and any that can be merged with it. Also return their size."""
        group = [self._queue.popleft()]
        size_bytes = group[0].records.size_bytes
        if _is_mergeable(group[0].records):
            while (
                self._queue and _is_mergeable(self._queue[0].records) and size_bytes < _MERGED_BYTES
            ):
                group.append(self._queue.popleft())
                size_bytes += len(group[-1].records.content)
        return group, size_bytes

    async def _store(self, group: list[_Write]) -> list[Receipt] | None:
        """Decode a group and commit it. Return its receipts, or None if it was dropped."""
        first = group[0]
        arrived_us = self._now_us() if first.arrived_us is None else first.arrived_us
        result = await first.speculation if first.speculation else None
        while not (first.scope and first.scope.halted):
            # An earlier write, or a document that is applied meanwhile, may change the schema.
            if result is None or result.schema is not self.schema:
                result = self._decoder(group, arrived_us)
            if result.is_done:
                return self._commit(group, result)
            if _is_quick(group):
                result.step()
            else:
                await self._engine.work(result.step)
        return None

    def _commit(self, group: list[_Write], result: GroupDecoder) -> list[Receipt]:
        """Put all that follows from a group in one transaction. This must never await."""
        log = self._engine.log
        stream = log[self.name]
        if stream.head.ended:
            raise ConflictError(f"the stream {self.name!r} has ended")
        for batch in result.batches:
            stream.append(batch)

        dialect = result.reader.dialect or self.schema.dialect
        self._set_schema(StreamSchema(dict(result.fields), self.schema.declared, dialect))

        for batch in result.letters:
            log[DEAD_LETTERS].append(batch)

        rejected = result.rejected
        if len(group) == 1:  # Its lines may be blank, or be parts of one CSV record.
            accepted = [sum(batch.table.num_rows for batch in result.batches)]
        else:
            accepted = [n - bad for n, bad in zip(result.line_counts, rejected, strict=True)]
        receipts = []
        for index, write in enumerate(group):
            receipt: Receipt = {"accepted": accepted[index], "rejected": rejected[index]}
            write.origin.commit(receipt, result.line_counts[index])
            receipts.append(receipt)
        return receipts

    async def _answer(
        self, futures: list[asyncio.Future[Receipt]], outcome: list[Receipt] | Exception | None
    ) -> None:
        """Tell the producers of a group its outcome, once that is durable."""
        self._unsynced += 1
        await self._engine.journal.durable()
        self._unsynced -= 1
        for index, future in enumerate(futures):
            if future.done():
                continue  # Its producer was cancelled.
            if outcome is None:
                future.cancel()
            elif isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome[index])


def _size_of(content: Content) -> int:
    return len(content) if isinstance(content, bytes | bytearray) else int(content.nbytes)


def _is_chunk(records: Records) -> bool:
    """Return whether a reader has cut it from a file, or it is as worth decoding ahead of its turn."""
    return not isinstance(records.reader, str) or records.size_bytes >= _LARGE_BODY_BYTES


def _is_mergeable(records: Records) -> bool:
    return records.reader == "lines" and not records.attributes and not _is_chunk(records)


def _is_quick(group: list[_Write]) -> bool:
    """Return whether a group is so small that handing it to a worker thread would cost more."""
    parts = [write.records for write in group]
    if parts[0].reader not in ("lines", "csv"):
        return False
    if sum(part.size_bytes for part in parts) > SMALL_BYTES:
        return False
    return sum(part.content.count(b"\n") for part in parts) <= _INLINE_LINES_MAX
