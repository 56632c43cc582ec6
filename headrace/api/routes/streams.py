"""The routes for streams, queries and dead letters."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from email.message import Message
from functools import lru_cache
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from headrace.api.declare import IDEMPOTENCY_KEY, Call, Header, MediaTypeError, Query, route
from headrace.schemas.streams import (
    CubeList,
    DeadLetter,
    Discarded,
    Ended,
    QueryResult,
    Replayed,
    Stream,
    StreamList,
)
from headrace_engine.questions import Question
from headrace_services.diagnosis.answer import Diagnoses
from headrace_services.formats import cloudevents
from headrace_services.formats.declared import Declared
from headrace_services.ingest.bodies import CSV, JSON, LINES, MEDIA_TYPES
from headrace_services.ingest.stream_writer import Receipt

_MEDIA_TYPES_BY_FORMAT = {
    "json": JSON,
    "jsonl": LINES,
    "csv": CSV,
    "parquet": "application/vnd.apache.parquet",
}
_OTHER_FORMATS = tuple(
    media_type for media_type in _MEDIA_TYPES_BY_FORMAT.values() if media_type != JSON
)
_CLOUD_EVENT_HEADERS = (
    Header(
        "ce-specversion",
        "Makes the body the data of a CloudEvent, of any media type. Each ce-NAME gives a column ce_NAME.",
    ),
    *(
        Header(f"ce-{name}", f"The CloudEvent's {name}, percent-encoded.")
        for name in ("id", "source", "type", "subject", "time", "dataschema")
    ),
)

_encoder = msgspec.json.Encoder()


class EventsQuery(Query):
    """The parameters of reading a stream."""

    offset: Annotated[int, Meta(ge=0, le=2**62)] = msgspec.field(default=0, name="from")
    follow: bool = False
    limit: Annotated[int, Meta(ge=0, description="Without follow.")] | None = None


class DeadLetterQuery(Query):
    """The parameters of choosing dead letters."""

    run: str | None = None
    stream: str | None = None
    id: list[str] = []


@route("GET", "/v1/streams", "read")
async def list_streams(call: Call) -> StreamList:
    """The streams, and their bindings to connectors."""
    streams = call.node.streams
    holds = await streams.holds.listing()
    return {"streams": streams.listing(), "ties": streams.connectors.listing(), "holds": holds}


@route("GET", "/v1/streams/{name}", "read")
async def get_stream(call: Call) -> Stream:
    """A stream's size, and the fields of its latest events."""
    return await call.node.streams.describe(call.path["name"])


@route("DELETE", "/v1/streams/{name}/ties", "operate", status=204)
async def untie_stream(call: Call) -> None:
    """Stop a stream's source and sink, until a document declares them again."""
    call.node.streams.connectors.untie(call.path["name"])


@route(
    "POST",
    "/v1/streams/{name}/events",
    "publish",
    body=(*MEDIA_TYPES, "*/*"),
    body_is_optional=True,
    headers=(IDEMPOTENCY_KEY, *_CLOUD_EVENT_HEADERS),
)
async def publish_events(call: Call) -> Receipt:
    """Store events."""
    attributes = None
    if cloudevents.is_binary_mode(call.media_type, call.headers):
        attributes = cloudevents.header_attributes(call.headers)
    elif call.media_type not in MEDIA_TYPES:
        raise MediaTypeError(f"Content-Type must be one of {', '.join(MEDIA_TYPES)}")
    key = call.headers.get(IDEMPOTENCY_KEY.name)
    return await call.node.streams.publish(
        call.path["name"],
        call.body,
        call.media_type,
        key,
        attributes,
        _charset(call.headers.get("Content-Type", "")),
        call.transfer,
    )


@lru_cache(64)
def _charset(content_type: str) -> str:
    """Return the charset that a Content-Type names, or ""."""
    message = Message()
    message["Content-Type"] = content_type
    return message.get_content_charset("")


@route("GET", "/v1/streams/{name}/declaration", "publish")
async def get_stream_declaration(call: Call) -> Declared:
    """What documents have said of how the stream's records are read."""
    return call.node.streams.stream_writer(call.path["name"]).schema.declared


@route("GET", "/v1/streams/{name}/diagnosis", "read", returns=Diagnoses)
async def diagnose_stream(call: Call) -> Any:
    """What is wrong with whatever feeds a stream, likeliest first."""
    return await call.node.diagnoser.stream(call.path["name"])


@route("POST", "/v1/streams/{name}/end", "publish")
async def end_stream(call: Call) -> Ended:
    """Say that no more events will come."""
    await call.node.streams.end(call.path["name"])
    return {"name": call.path["name"], "ended": True}


@route(
    "GET",
    "/v1/streams/{name}/events",
    "read",
    query=EventsQuery,
    media_type=LINES,
    returns=dict[str, Any],
)
def read_events(call: Call) -> AsyncIterator[bytes]:
    """A stream's events."""
    return call.node.streams.read(
        call.path["name"],
        call.query.offset,
        call.node.closing if call.query.follow else None,
        call.query.limit,
    )


class AnswerQuery(Query):
    """The parameters of a query."""

    format: Literal["json", "jsonl", "csv", "parquet"] = "json"


class Select(msgspec.Struct, forbid_unknown_fields=True):
    """One SELECT, with the values of its variables."""

    sql: Annotated[str, Meta(max_length=2**20)]
    variables: Annotated[dict[str, Any], Meta(description="The values of `$name`.")] = {}


class Slice(msgspec.Struct, forbid_unknown_fields=True):
    """The levels to group a cube's cells by, a filter, and a level to spread over columns."""

    by: list[str] = []
    where: str | None = None
    pivot: str | None = None


async def _answer(call: Call, question: Question) -> AsyncIterator[bytes | str]:
    yield _MEDIA_TYPES_BY_FORMAT[call.query.format]
    async with aclosing(
        call.node.warehouse.answer(question, call.query.format, call.client)
    ) as parts:
        async for part in parts:
            yield part


@route(
    "POST",
    "/v1/query",
    "read",
    query=AnswerQuery,
    body=Select,
    other_media_types=_OTHER_FORMATS,
    returns=QueryResult,
)
def run_query(call: Call) -> AsyncIterator[bytes | str]:
    """Run one SELECT over streams, views and tables."""
    return _answer(call, Question(call.body.sql, variables=call.body.variables))


@route(
    "POST",
    "/v1/cubes/{name}/query",
    "read",
    query=AnswerQuery,
    body=Slice,
    other_media_types=_OTHER_FORMATS,
    returns=QueryResult,
)
def query_cube(call: Call) -> AsyncIterator[bytes | str]:
    """A cube's cells at some levels."""
    asked = call.body
    return _answer(
        call, Question("", call.path["name"], tuple(asked.by), asked.where or "", asked.pivot or "")
    )


class DeadLetterListQuery(DeadLetterQuery):
    """The parameters of listing dead letters."""

    limit: Annotated[int, Meta(ge=1)] | None = None


@route("GET", "/v1/cubes", "read")
async def list_cubes(call: Call) -> CubeList:
    """The cubes, and their levels."""
    plans = call.node.catalog.cubes()
    return {
        "cubes": [
            {"name": name, "from": p.source, "levels": list(p.levels)}
            for name, p in sorted(plans.items())
        ]
    }


@route(
    "GET",
    "/v1/dead-letters",
    "read",
    query=DeadLetterListQuery,
    media_type=LINES,
    returns=DeadLetter,
)
async def list_dead_letters(call: Call) -> AsyncIterator[bytes]:
    """The dead letters that have been neither replayed nor discarded."""
    left = call.query.limit
    async for letters in call.node.streams.dead_letters.batches(
        call.query.run, call.query.stream, call.query.id
    ):
        yield _encoder.encode_lines(letters[:left])
        if left is not None:
            left -= len(letters)
            if left <= 0:
                return


@route("POST", "/v1/dead-letters/replay", "operate", query=DeadLetterQuery)
async def replay_dead_letters(call: Call) -> Replayed:
    """Send dead letters through again, from where they failed."""
    count, skipped = await call.node.streams.dead_letters.replay(
        call.query.run, call.query.stream, call.query.id
    )
    if skipped:
        return {"replayed": count, "skipped": skipped}
    return {"replayed": count}


@route("DELETE", "/v1/dead-letters", "operate", query=DeadLetterQuery)
async def discard_dead_letters(call: Call) -> Discarded:
    """Discard dead letters."""
    count = await call.node.streams.dead_letters.discard(
        call.query.run, call.query.stream, call.query.id
    )
    return {"discarded": count}
