"""Publishing to streams, and reading them."""

from collections.abc import AsyncIterator
from functools import partial

from headrace.node.dead_letters import DeadLetters
from headrace.node.errors import NoRoomError, RequestError, validate_name
from headrace.node.holds import RetentionHolds
from headrace.node.receipts import Receipts
from headrace.runtime import Runtime
from headrace.schemas.streams import Stream, StreamField, StreamSummary
from headrace_broker.memory.transfers import FREE_BYTES, SMALL_BYTES, Transfer
from headrace_engine.rows import event_json, tables
from headrace_engine.stages import BUILT_IN
from headrace_engine.tasks import Scope
from headrace_engine.workflow.lifecycle import ConflictError
from headrace_services.formats.cloudevents import Attributes
from headrace_services.formats.records import InputError
from headrace_services.formats.text_encoding import to_utf_8
from headrace_services.ingest import body_memory
from headrace_services.ingest.bodies import ARROW_TYPES, CSV, JSON, LINES
from headrace_services.ingest.stream_writer import Receipt, StreamWriter

_DESCRIBED_EVENTS = 100
_READ_EVENTS = 2**14
_FIRST_READ_EVENTS = 2**10
_READ_BYTES = 2 * 2**20
"""About the most that a reader holds when it stalls."""

_TEXT_TYPES = (CSV, JSON, LINES, "application/jsonl")
"""The media types to which a declared encoding applies."""


class ExpiredError(ConflictError):
    """Retention has overtaken a reader, whose events would otherwise have a gap."""

    def __init__(self, stream: str, offset: int, start_offset: int) -> None:
        super().__init__(
            f"the events of {stream!r} from offset {offset} have expired during the read;"
            f" read on from offset {start_offset}"
        )


class Streams:
    """A server's streams, with their connectors and their dead letters."""

    def __init__(
        self, runtime: Runtime, receipts: Receipts, dead_letters: DeadLetters, holds: RetentionHolds
    ) -> None:
        self._engine = runtime.engine
        self._receipts = receipts
        self.connectors = runtime.connectors
        self.dead_letters = dead_letters
        self.holds = holds
        self.stream_writer = runtime.stream_writer

    async def publish(
        self,
        name: str,
        body: bytes,
        media_type: str = LINES,
        key: str | None = None,
        attributes: Attributes | None = None,
        charset: str = "",
        transfer: Transfer | None = None,
    ) -> Receipt:
        """Store a body's events. With `attributes`, the body is the data of a CloudEvent.

        If the stream declares an encoding, text is in that, unless it names its own `charset`.
        `transfer` is the reservation that the body already has, if any. While memory is short, a
        large body raises `MemoryShortError`.
        """
        writer = self.stream_writer(_writable(name))
        if self._engine.disk_is_low():
            raise NoRoomError("the disk is down to its reserve; free some space, and publish again")
        if len(body) <= FREE_BYTES and media_type not in ARROW_TYPES:
            return await self._store(writer, body, media_type, key, attributes, charset, None)

        bytes_max = body_memory.bytes_max(len(body), media_type)
        is_likely_small = len(body) <= SMALL_BYTES
        transfer = transfer or Transfer(
            self._engine.memory, bytes_max, can_be_refused=True, is_likely_small=is_likely_small
        )
        with transfer as held:
            if len(body) > FREE_BYTES:
                await held.grow_to(body_memory.decoding_bytes(len(body)))
            storing = self._store(writer, body, media_type, key, attributes, charset, held)
            return await held.covering(storing)

    async def _store(
        self,
        writer: StreamWriter,
        body: bytes,
        media_type: str,
        key: str | None,
        attributes: Attributes | None,
        charset: str,
        transfer: Transfer | None,
    ) -> Receipt:
        """Store a body that has been admitted, unless its key has been used."""
        encoding = writer.schema.declared.encoding
        try:
            if encoding and media_type in _TEXT_TYPES:
                body = await self._engine.work_on(len(body), to_utf_8, body, charset or encoding)
            if transfer and media_type in ARROW_TYPES:
                # This may wait for the pool, so it must not hold the key's lock.
                table, size_bytes = await writer.unpack(body, transfer)
                write = partial(writer.publish_table, table, size_bytes, attributes or {})
            else:
                write = partial(writer.publish, body, media_type, attributes or {})
            receipt: Receipt = await self._receipts.once(f"stream {writer.name}", key, body, write)
        except InputError as error:
            raise RequestError(f"cannot read the body: {error}") from None
        return receipt

    async def end(self, name: str) -> None:
        """Say that a stream will get no more events, which lets its pipelines finish."""
        self._engine.log[_writable(name)].end()
        await self._engine.journal.durable()

    def listing(self) -> list[StreamSummary]:
        heads = {name: self._engine.log[name].head for name in sorted(self._engine.heads.values)}
        return [
            {"name": name, "events": head.end_offset, "ended": head.ended, "own": name in BUILT_IN}
            for name, head in heads.items()
        ]

    async def describe(self, name: str) -> Stream:
        """Return a stream's size, the fields of its latest events, and what holds its retention back."""
        stream = self._engine.log[validate_name("stream", name)]
        size = stream.head.end_offset
        types = {}
        for part in await stream.read_all(
            max(size - _DESCRIBED_EVENTS, stream.head.start_offset), size
        ):
            for field in tables.visible(part):
                types[field] = tables.shape_of(part[field].type).kind
        fields = [StreamField(name=field, type=kind) for field, kind in types.items()]
        return {
            "name": name,
            "events": size,
            "ended": stream.head.ended,
            "fields": fields,
            "holds": await self.holds.listing(name),
        }

    async def read(
        self, name: str, offset: int = 0, follow: Scope | None = None, limit: int | None = None
    ) -> AsyncIterator[bytes]:
        """Yield JSON Lines up to the present end, or until `follow` halts or the stream ends.

        The read begins at the first retained event. If later ones expire before it has reached them,
        it raises `ExpiredError`.
        """
        engine = self._engine
        stream = engine.log[validate_name("stream", name)]
        offset = stream.first_from(offset)
        stop = stream.head.end_offset
        if limit is not None:
            stop = min(stop, stream.offset_after(offset, limit))
        part_events = min(_FIRST_READ_EVENTS, _READ_EVENTS)
        yield b""  # A follower learns at once that it is following.
        while await stream.wait_for_event(offset, follow) if follow else offset < stop:
            if offset < stream.head.start_offset:
                raise ExpiredError(name, offset, stream.head.start_offset)
            count = part_events if follow else min(stop - offset, part_events)
            table = await stream.read(offset, count)
            offset = stream.skip_lost(offset + table.num_rows)
            table = tables.with_retracted(table)
            lines = await engine.work_on(
                table.get_total_buffer_size(), event_json.json_lines, table
            )
            part_events = min(1 + table.num_rows * _READ_BYTES // (len(lines) + 1), _READ_EVENTS)
            del table  # The reader may stall for any time.
            await stream.durable(offset)
            yield lines


def _writable(name: str) -> str:
    if name in BUILT_IN:
        raise RequestError(
            f"the stream {name!r} is Headrace's own, and nothing else may write to it"
        )
    return validate_name("stream", name)
