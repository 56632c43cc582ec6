"""Events that are published. Bodies that wait at the same time are read as one, and share a commit."""

import asyncio
import os
import re
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import msgspec
import pyarrow as pa

from headrace_dscl.elements.document import Stream
from headrace_dscl.shapes import Shape
from headrace_engine.engine import SMALL_BYTES, Engine
from headrace_engine.log.streams import EncodedBatch, dead_letters
from headrace_engine.rows import jsonrows, tables
from headrace_engine.stages import DEAD_LETTERS
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.workflow.lifecycle import ConflictError
from headrace_services.formats import cloudevents
from headrace_services.formats.byte_source import CHUNK_BYTES, Body
from headrace_services.formats.cloudevents import Attributes
from headrace_services.formats.declared import Declared
from headrace_services.formats.dialect import CsvDialect
from headrace_services.formats.jsonlines import BOM, Json, JsonLines
from headrace_services.formats.reading import decode, letter, reader_for
from headrace_services.formats.records import Decoded, InputError, Reader, line_breaks

LINES, JSON, CSV, ARROW = (
    "application/x-ndjson",
    "application/json",
    "text/csv",
    "application/vnd.apache.arrow.stream",
)
_ARROW_TYPES = (ARROW, "application/vnd.apache.arrow.file")
_TABLE_TYPES = (LINES, "application/jsonl", CSV, *_ARROW_TYPES)
"""These hold many records, even as the data of one CloudEvent."""
_CLOUD_EVENT_TYPES = (cloudevents.STRUCTURED, cloudevents.BATCHED)
MEDIA_TYPES = (*_TABLE_TYPES, JSON, *_CLOUD_EVENT_TYPES)
_ARROW_ROWS_MAX = 10_000_000
_BLANK = re.compile(rb"\n\s")

Receipt = dict[str, int]


class Known(msgspec.Struct):
    """What is known of a stream's records."""

    fields: dict[str, Shape] = {}
    declared: Declared = Declared()
    dialect: CsvDialect = msgspec.field(default_factory=CsvDialect, name="habits")
    """What its CSV bodies have shown, for those too small to show it."""


class _Waiting(NamedTuple):
    content: Any
    reader: Reader | Literal["csv"] | None
    """None for JSON Lines, of which several bodies are read as one."""
    where: str
    on_commit: Callable[[Receipt], None]
    done: asyncio.Future[Receipt]
    attributes: Attributes | None
    """Those of the CloudEvent whose data this is, for each of its rows."""


class StreamWriter:
    def __init__(
        self, engine: Engine, name: str, tree: StateTree, tasks: asyncio.TaskGroup
    ) -> None:
        self._engine, self._name, self._tree, self._tasks = engine, name, tree, tasks
        self.known = tree.get(name, Known) or Known()
        self._queue: deque[_Waiting] = deque()
        self._pumping = False

    def declare(self, stream: Stream) -> None:
        declared = self.known.declared.updated(stream)
        self._know(Known(self.known.fields | declared.shapes, declared, self.known.dialect))

    def _know(self, known: Known) -> None:
        if known != self.known:
            self.known = known
            self._tree.set(self._name, known)

    async def publish(
        self,
        body: bytes,
        media_type: str,
        attributes: Attributes,
        on_commit: Callable[[Receipt], None],
    ) -> Receipt:
        """Store a body's events durably. `on_commit` may add to the same transaction.

        With `attributes`, the body is the data of a CloudEvent in binary mode.
        """
        if media_type == CSV:
            return await self.publish_read("csv", body, "", on_commit, attributes)
        if attributes and media_type not in _TABLE_TYPES:
            line = await self._engine.work_on(len(body), cloudevents.binary_line, attributes, body)
            return await self.publish_read(None, line, "", on_commit)
        if len(body) <= SMALL_BYTES and media_type not in _ARROW_TYPES:
            content = _as_lines(body, media_type)
        else:
            content = await self._engine.work(_as_lines, body, media_type)
        # With a reader of its own it is not read along with other bodies, whose attributes differ.
        reader = JsonLines(Body(b"", ""), self.known.declared) if attributes else None
        return await self.publish_read(reader, content, "", on_commit, attributes)

    async def publish_read(
        self,
        reader: Reader | Literal["csv"] | None,
        content: Any,
        where: str,
        on_commit: Callable[[Receipt], None],
        attributes: Attributes | None = None,
    ) -> Receipt:
        """The same for a chunk of a reader's. `where` begins the reasons of its dead letters."""
        done = asyncio.get_running_loop().create_future()
        waiting = _Waiting(content, reader, where, on_commit, done, attributes)
        self._queue.append(waiting)
        if not self._pumping:
            self._pumping = True
            self._tasks.create_task(self._pump())
        return await waiting.done

    async def _pump(self) -> None:
        while self._queue:
            group = [self._queue.popleft()]
            size = len(group[0].content)
            while (
                self._queue
                and size < CHUNK_BYTES // 2
                and not (group[0].reader or self._queue[0].reader)
            ):
                group.append(self._queue.popleft())
                size += len(group[-1].content)
            outcomes: list[Receipt | Exception]
            try:
                outcomes = [*await self._store(group)]
            except (
                Exception
            ) as error:  # It is the publishers' to hear of, and must not end the server.
                outcomes = [error] * len(group)
            answering = self._tasks.create_task(self._answer(group, outcomes))
            if size <= SMALL_BYTES:
                await answering  # Small bodies gather while the last ones sync.
        self._pumping = False

    async def _answer(self, group: list[_Waiting], outcomes: list[Receipt | Exception]) -> None:
        await self._engine.journal.durable()
        for waiting, outcome in zip(group, outcomes, strict=True):
            if waiting.done.done():
                continue
            if isinstance(outcome, Exception):
                waiting.done.set_exception(outcome)
            else:
                waiting.done.set_result(outcome)

    async def _store(self, group: list[_Waiting]) -> list[Receipt]:
        engine, known, arrived = self._engine, None, round(self._engine.now() * 1e6)
        size = sum(getattr(waiting.content, "nbytes", len(waiting.content)) for waiting in group)
        while known is not self.known:  # A document may declare fields meanwhile.
            known = self.known
            decoded, sealed, sizes, reader = await engine.work_on(
                size, _read, group, known, arrived
            )
        if engine.log[self._name].head.ended:
            raise ConflictError(f"the stream {self._name!r} has ended")
        for events in sealed:
            engine.log[self._name].append(events)
        self._know(
            msgspec.structs.replace(
                known,
                fields=dict(decoded.fields),
                dialect=getattr(reader, "dialect", known.dialect),
            )
        )

        starts, rejected, letters = [0, *accumulate(sizes[:-1])], [0] * len(group), []
        for reject in decoded.rejects:
            rejected[place := bisect_right(starts, reject.line) - 1] += 1
            letters.append(
                letter(
                    os.urandom(16).hex(),
                    self._name,
                    reject,
                    f"{group[0].where}record {reject.line - starts[place] + 1}",
                    reader.header,
                )
            )
        if letters:
            engine.log[DEAD_LETTERS].append(EncodedBatch.of(dead_letters(letters, arrived)))
        accepted = [size - count for size, count in zip(sizes[1:], rejected[1:], strict=True)]
        accepted.insert(0, sum(events.table.num_rows for events in sealed) - sum(accepted))
        receipts = [
            {"accepted": good, "rejected": bad}
            for good, bad in zip(accepted, rejected, strict=True)
        ]
        for waiting, receipt in zip(group, receipts, strict=True):
            waiting.on_commit(receipt)
        return receipts


def _read(
    group: list[_Waiting], known: Known, arrived: int
) -> tuple[Decoded, list[EncodedBatch], list[int], Reader]:
    """The bodies as one, how many lines each has, and what has read them."""
    content = (
        group[0].content if group[0].reader else b"".join(waiting.content for waiting in group)
    )
    reader = group[0].reader or JsonLines(Body(b"", ""), known.declared)
    if isinstance(reader, str):
        reader = reader_for(Body(content, ".csv"), known.declared, known.dialect)
        content = b"".join(chunk.content for chunk in reader.chunks(0))
    sizes = [waiting.content.count(b"\n") for waiting in group] if len(group) > 1 else [0]
    if not content:
        return Decoded(known.fields), [], sizes, reader
    decoded, sealed = decode(reader, content, known.fields, arrived)
    if group[0].attributes:
        cloudevents.add_attributes(decoded, group[0].attributes, known.declared)
        sealed = [EncodedBatch.of(table) for table in decoded.tables]
    return decoded, sealed, sizes, reader


def _as_lines(body: bytes, media_type: str) -> bytes:
    """JSON Lines with no blank one, so that a body's records can be counted among those of others."""
    if media_type in _ARROW_TYPES:
        return jsonrows.json_lines(_arrow(body))
    body = body.removeprefix(BOM)
    if media_type in _CLOUD_EVENT_TYPES:
        return cloudevents.structured_lines(body)
    if media_type == JSON:
        feed = Body(body, ".json")
        feed.open()
        return b"".join(chunk.content + b"\n" for chunk in Json(feed, Declared()).chunks(0))
    if _BLANK.search(b"\n" + body[:1]) or _BLANK.search(body):
        body = b"\n".join(line for line in body.split(b"\n") if line.strip())
    return body if body.endswith(b"\n") or not body else body + b"\n"


def messages_as_lines(payloads: Sequence[bytes], topics: Sequence[str], takes_text: bool) -> bytes:
    """A message is an object, an array of them, or a bare value. `topics` are added as `_topic`."""
    count = len(payloads)
    if not topics and min(payloads, default=b"")[:1] == max(payloads, default=b"")[:1] == b"{":
        lines = b"\n".join([*payloads, b""])
        if line_breaks(lines) == count:
            return lines
    found = []
    for payload, topic in zip(payloads, topics or [""] * count, strict=True):
        label = b'{"_topic":%b' % msgspec.json.encode(topic) if topic else b""
        for line in _records(payload, takes_text):
            is_labelled = label and line.startswith(b"{") and line.endswith(b"}")
            found.append(
                label + b"," * bool(line[1:-1].strip()) + line[1:] if is_labelled else line
            )
    return b"".join(line + b"\n" for line in found)


def _records(payload: bytes, takes_text: bool) -> list[bytes]:
    payload = payload.strip()
    if payload.startswith(b"{") and b"\n" not in payload:
        return [payload]
    try:
        whole = msgspec.json.decode(
            payload, type=list[msgspec.Raw] if payload.startswith(b"[") else msgspec.Raw
        )
    except (ValueError, RecursionError):
        if takes_text and payload and not payload.startswith(b"{"):
            with suppress(UnicodeError):
                return [msgspec.json.encode({"value": payload.decode()})]
        # JSON Lines; or else text, which becomes a dead letter.
        return [line.strip() for line in payload.split(b"\n") if line.strip()]
    items = (
        bytes(item).replace(b"\n", b" ") for item in (whole if isinstance(whole, list) else [whole])
    )
    return [item if item.startswith(b"{") else b'{"value":%b}' % item for item in items]


def _arrow(body: bytes) -> Any:
    try:
        table = (pa.ipc.open_file if body.startswith(b"ARROW1") else pa.ipc.open_stream)(
            body
        ).read_all()
        table.validate(full=True)
        if table.num_rows > _ARROW_ROWS_MAX:
            raise InputError(f"it has over {_ARROW_ROWS_MAX:,} rows")
        return tables.normalise(table)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(f"it is not sound Arrow: {error}") from None
