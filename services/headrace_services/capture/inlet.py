"""Events that are published. Bodies that wait at the same time are read as one, and share a commit."""

import asyncio
import os
import re
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from headrace_dscl.elements.document import Stream
from headrace_dscl.shapes import Shape
from headrace_dscl.values import TYPES
from headrace_engine.engine import SMALL_BYTES, Engine
from headrace_engine.lifecycle import ConflictError
from headrace_engine.log import Sealed, dead_letters
from headrace_engine.place import Place
from headrace_engine.rows import jsonrows, tables
from headrace_engine.stages import DEAD_LETTERS
from headrace_services.capture.feed import CHUNK_BYTES, Body
from headrace_services.capture.jsonlines import BOM, Json, JsonLines
from headrace_services.capture.reading import decode, letter, reader_for
from headrace_services.capture.records import Decoded, InputError, Reader

LINES, JSON, CSV, ARROW = (
    "application/x-ndjson",
    "application/json",
    "text/csv",
    "application/vnd.apache.arrow.stream",
)
CLOUD_EVENTS = "application/cloudevents+json", "application/cloudevents-batch+json"
MEDIA_TYPES = (
    LINES,
    "application/jsonl",
    JSON,
    CSV,
    ARROW,
    "application/vnd.apache.arrow.file",
    *CLOUD_EVENTS,
)
_ARROW_ROWS_MAX = 10_000_000
_BLANK = re.compile(rb"\n\s")
_CONTEXT = ("id", "source", "type", "subject", "time")

Receipt = dict[str, int]


class Known(msgspec.Struct):
    """What is known of a stream's records."""

    fields: dict[str, Shape] = {}
    declared: dict[str, str] = {}
    missing: tuple[str, ...] = ()


class _Waiting(NamedTuple):
    content: bytes
    is_csv: bool
    on_commit: Callable[[Receipt], None]
    done: asyncio.Future[Receipt]


class Inlet:
    def __init__(self, engine: Engine, name: str, place: Place, tasks: asyncio.TaskGroup) -> None:
        self._engine, self._name, self._place, self._tasks = engine, name, place, tasks
        self._known = place.get(name, Known) or Known()
        self._queue: deque[_Waiting] = deque()
        self._pumping = False

    def declare(self, stream: Stream) -> None:
        known = self._known
        declared = {field.name: field.type for field in stream.fields}
        fields = known.fields | {name: TYPES[kind] for name, kind in declared.items()}
        self._know(Known(fields, known.declared | declared, stream.missing or known.missing))

    def _know(self, known: Known) -> None:
        if known != self._known:
            self._known = known
            self._place.set(self._name, known)

    async def publish(
        self,
        body: bytes,
        media_type: str,
        context: Mapping[str, str],
        on_commit: Callable[[Receipt], None],
    ) -> Receipt:
        """Store a body's events durably. `on_commit` may add to the same transaction.

        `context` holds the attributes of a CloudEvent that came as headers.
        """
        if media_type == CSV:
            content = body
        elif len(body) <= SMALL_BYTES and "arrow" not in media_type:
            content = _as_lines(body, media_type, context)
        else:
            content = await self._engine.work(_as_lines, body, media_type, context)
        self._queue.append(
            waiting := _Waiting(
                content, media_type == CSV, on_commit, asyncio.get_running_loop().create_future()
            )
        )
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
                and not (group[0].is_csv or self._queue[0].is_csv)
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
        size = sum(len(waiting.content) for waiting in group)
        while known is not self._known:  # A document may declare fields meanwhile.
            known = self._known
            decoded, sealed, sizes, header = await engine.work_on(
                size, _read, group, known, arrived
            )
        if engine.log[self._name].head.ended:
            raise ConflictError(f"the stream {self._name!r} has ended")
        for events in sealed:
            engine.log[self._name].append(events)
        self._know(msgspec.structs.replace(known, fields=dict(decoded.fields)))

        starts, rejected, letters = [0, *accumulate(sizes[:-1])], [0] * len(group), []
        for reject in decoded.rejects:
            rejected[place := bisect_right(starts, reject.line) - 1] += 1
            letters.append(
                letter(
                    os.urandom(16).hex(),
                    self._name,
                    reject,
                    f"record {reject.line - starts[place] + 1}",
                    header,
                )
            )
        if letters:
            engine.log[DEAD_LETTERS].append(Sealed.of(dead_letters(letters, arrived)))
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
) -> tuple[Decoded, list[Sealed], list[int], str]:
    """The bodies as one, how many lines each has, and their header if any."""
    content = b"".join(waiting.content for waiting in group)
    reader: Reader = JsonLines(Body(b"", ""), known.declared)
    if group[0].is_csv:
        reader = reader_for(Body(content, ".csv"), known.declared, known.missing)
        content = b"".join(chunk.content for chunk in reader.chunks(0))
    sizes = [waiting.content.count(b"\n") for waiting in group] if len(group) > 1 else [0]
    decoded, sealed = (
        decode(reader, content, known.fields, arrived) if content else (Decoded(known.fields), [])
    )
    return decoded, sealed, sizes, reader.header


def _as_lines(body: bytes, media_type: str, context: Mapping[str, str]) -> bytes:
    """JSON Lines with no blank one, so that a body's records can be counted among those of others."""
    if "arrow" in media_type:
        return jsonrows.json_lines(_arrow(body))
    body = body.removeprefix(BOM)
    if media_type in CLOUD_EVENTS or context:
        return _cloud_events(body, context)
    if media_type == JSON:
        feed = Body(body, ".json")
        feed.open()
        return b"".join(chunk.content + b"\n" for chunk in Json(feed, {}).chunks(0))
    if _BLANK.search(b"\n" + body[:1]) or _BLANK.search(body):
        body = b"\n".join(line for line in body.split(b"\n") if line.strip())
    return body if body.endswith(b"\n") or not body else body + b"\n"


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


def _cloud_events(body: bytes, context: Mapping[str, str]) -> bytes:
    """An event's `data` gives the fields, and its attributes are added as `ce_id` and so on."""
    try:
        found = msgspec.json.decode(body or b"null")
        events = (
            [{**context, "data": found}]
            if context
            else msgspec.convert(
                found if isinstance(found, list) else [found], list[dict[str, Any]]
            )
        )
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not a CloudEvent in JSON: {error}") from None
    rows = []
    for event in events:
        data = event.get("data", event.get("data_base64"))
        rows.append(
            (data if isinstance(data, dict) else {"data": data})
            | {f"ce_{name}": event[name] for name in _CONTEXT if name in event}
        )
    return msgspec.json.Encoder().encode_lines(rows)
