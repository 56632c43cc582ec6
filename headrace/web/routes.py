"""The routes."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, aclosing
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from headrace.node.endpoints import Registration
from headrace.node.errors import RequestError
from headrace.text import Typed
from headrace.web import metrics
from headrace.web.declare import XML, Call, Handler, NoQuery, Route, openapi
from headrace.web.tokens import Grant, Scope
from headrace_dscl.durations import parse_duration
from headrace_dscl.values import from_text
from headrace_engine.lifecycle import Event, State
from headrace_engine.questions import Question
from headrace_engine.store.backup import archive
from headrace_engine.store.sqlite import FILE_NAME, SEGMENTS
from headrace_services.capture.inlet import CSV, JSON, LINES, MEDIA_TYPES

ROUTES: list[Route] = []
_WAIT_MAX_S = 3600.0
_ANSWERS = {"json": JSON, "jsonl": LINES, "csv": CSV, "parquet": "application/vnd.apache.parquet"}
_encoder = msgspec.json.Encoder()


def route(method: str, path: str, scope: Scope | None, **more: Any) -> Callable[[Handler], Handler]:
    def declare(handler: Handler) -> Handler:
        ROUTES.append(Route(method, path, scope, handler, **more))
        return handler

    return declare


class Waited(NoQuery):
    wait: Annotated[str, Meta(description="Answer once it is at rest, or after this long.")] = "0s"

    @property
    def wait_s(self) -> float:
        return min(parse_duration(self.wait), _WAIT_MAX_S)


Settings = Annotated[list[str], Meta(description="Values of variables, each as name=value.")]
JsonSettings = Annotated[list[str], Meta(description="The same, as name=JSON.")]
Resets = Annotated[
    list[str], Meta(description="The ids of activities whose state may be discarded.")
]


class Submitted(Waited):
    start: bool = True
    set: Settings = []
    set_json: JsonSettings = []
    name: Annotated[str, Meta(description="For a document that has none.")] = "document"


class Changed(NoQuery):
    set: Settings = []
    set_json: JsonSettings = []
    reset: Resets = []


class Applying(Changed):
    dry_run: bool = False


class Listed(NoQuery):
    name: str | None = None
    state: State | None = None
    before: Annotated[str | None, Meta(description="The `next` of the page before.")] = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100


class Resumed(NoQuery):
    name: str | None = None
    state: Literal["failed", "stopped"] = "failed"


class Shown(NoQuery):
    physical: Annotated[bool, Meta(description="With the endpoints that would be chosen now.")] = (
        False
    )


class Named(NoQuery):
    name: str | None = None


class Tailed(NoQuery):
    offset: Annotated[int, Meta(ge=0, le=2**62)] = msgspec.field(default=0, name="from")
    follow: bool = False


class Lettered(NoQuery):
    run: str | None = None
    stream: str | None = None
    id: list[str] = []


def _values(query: Submitted | Changed) -> dict[str, Any]:
    for text in *query.set, *query.set_json:
        if "=" not in text:
            raise RequestError(f"set takes name=value, not {text!r}")
    typed = {name: Typed(value) for name, _, value in (text.partition("=") for text in query.set)}
    return typed | {
        name: from_text(value, "json")
        for name, _, value in (text.partition("=") for text in query.set_json)
    }


@route("GET", "/healthz", None)
async def health(call: Call) -> Any:
    """Whether the server is up."""
    return {"status": "ok"}


@route("GET", "/metrics", "read", answers=metrics.MEDIA_TYPE)
async def exposition(call: Call) -> Any:
    """Metrics, for Prometheus."""
    return await metrics.exposition(call.node)


@route("GET", "/v1/openapi.json", "read")
async def description(call: Call) -> Any:
    """This description."""
    return openapi(ROUTES, version("headrace"))


@route("POST", "/v1/runs", "operate", query=Submitted, body=(XML,), status=201)
async def submit(call: Call) -> Any:
    """Make a run of the document in the body. Honours Idempotency-Key."""
    query: Submitted = call.query
    return await call.node.submit(
        call.body,
        _values(query),
        start=query.start,
        key=call.headers.get("Idempotency-Key"),
        name=query.name,
        wait_s=query.wait_s,
    )


@route("GET", "/v1/runs", "read", query=Listed)
async def runs(call: Call) -> Any:
    """A page of runs, newest first."""
    return await call.node.listing(
        call.query.name, call.query.state, call.query.before, call.query.limit
    )


@route("POST", "/v1/resume", "operate", query=Resumed)
async def resume_all(call: Call) -> Any:
    """Resume every run in a state."""
    return {"resumed": await call.node.resume_all(call.query.name, call.query.state)}


@route("GET", "/v1/runs/{id}", "read", query=Waited)
async def run(call: Call) -> Any:
    """A run, with its variables as they are now."""
    return await call.node.run(call.path["id"], call.query.wait_s)


def _command(event: Event) -> None:
    async def command(call: Call) -> Any:
        wait_s = call.query.wait_s
        run = await call.node.command(call.path["id"], event)
        return await call.node.run(run["id"], wait_s) if wait_s else run

    command.__doc__ = f"{event.title()} a run."
    route("POST", f"/v1/runs/{{id}}/{event}", "operate", query=Waited)(command)


for _event in ("start", "stop", "resume", "cancel"):
    _command(_event)


@route("POST", "/v1/runs/{id}/signals/{name}", "signal", body=Any)
async def signal(call: Call) -> Any:
    """Send a signal, whose value is the body. Honours Idempotency-Key."""
    run_id = await call.node.signal(
        call.path["id"], call.path["name"], call.body, key=call.headers.get("Idempotency-Key")
    )
    return {"run": run_id}


@route("GET", "/v1/runs/{id}/attempts", "read")
async def attempts(call: Call) -> Any:
    """A run's latest calls, oldest first."""
    return {"attempts": await call.node.history(call.path["id"])}


@route("GET", "/v1/runs/{id}/document", "read", query=Shown, answers=XML)
async def document(call: Call) -> Any:
    """A run's document."""
    return await call.node.source(call.path["id"], call.query.physical)


@route("PUT", "/v1/runs/{id}/document", "operate", query=Changed, body=(XML,))
async def change(call: Call) -> Any:
    """Change the document, or with no body only the values, of a run that is not running."""
    return await call.node.change(call.path["id"], call.body, _values(call.query), call.query.reset)


@route("PUT", "/v1/documents/{name}", "operate", query=Applying, body=(XML,))
async def apply(call: Call) -> Any:
    """Make this the document of that name: start it, schedule it, or change its run."""
    query: Applying = call.query
    return await call.node.apply(
        call.path["name"], call.body, _values(query), reset=query.reset, dry_run=query.dry_run
    )


@route("GET", "/v1/documents", "read")
async def documents(call: Call) -> Any:
    """The documents that have been applied."""
    return {"documents": call.node.documents.listing()}


@route("DELETE", "/v1/documents/{name}", "operate", status=204)
async def forget(call: Call) -> Any:
    """Forget a document and its schedule. Its runs go on."""
    call.node.documents.remove(call.path["name"])


@route("GET", "/v1/services", "read", query=Named)
async def services(call: Call) -> Any:
    """Services and their endpoints, with why each is or is not being chosen."""
    return call.node.endpoints.listing(call.query.name)


@route("PUT", "/v1/services/{name}/endpoints/{id}", "register", body=Registration)
async def register(call: Call) -> Any:
    """Register an endpoint, or renew its lease."""
    call.node.endpoints.register(call.path["name"], call.path["id"], call.body)
    return {"service": call.path["name"], "id": call.path["id"]}


@route("DELETE", "/v1/services/{name}/endpoints/{id}", "register", query=Waited, status=204)
async def deregister(call: Call) -> Any:
    """Remove an endpoint. Its calls under way may finish."""
    await call.node.endpoints.remove(call.path["name"], call.path["id"], call.query.wait_s)


@route("PUT", "/v1/services/{name}/endpoints/{id}/drain", "operate", query=Waited)
async def drain(call: Call) -> Any:
    """Give an endpoint no new calls, whatever it registers."""
    return await call.node.endpoints.drain(call.path["name"], call.path["id"], call.query.wait_s)


@route("DELETE", "/v1/services/{name}/endpoints/{id}/drain", "operate", status=204)
async def undrain(call: Call) -> Any:
    """Let an endpoint have calls again."""
    call.node.endpoints.undrain(call.path["name"], call.path["id"])


@route("GET", "/v1/streams", "read")
async def streams(call: Call) -> Any:
    """The streams, and their ties to connectors."""
    return {"streams": call.node.streams.listing(), "ties": call.node.streams.ties.listing()}


@route("DELETE", "/v1/streams/{name}/ties", "operate", status=204)
async def untie(call: Call) -> Any:
    """Stop a stream's source and sink, until a document declares them again."""
    call.node.streams.ties.untie(call.path["name"])


@route("POST", "/v1/streams/{name}/events", "publish", body=MEDIA_TYPES)
async def publish(call: Call) -> Any:
    """Store events. Honours Idempotency-Key."""
    headers = call.headers
    context = (
        {name[3:].lower(): text for name, text in headers.items() if name[:3].lower() == "ce-"}
        if "ce-specversion" in headers
        else None
    )
    return await call.node.streams.publish(
        call.path["name"], call.body, call.media_type, headers.get("Idempotency-Key"), context
    )


@route("GET", "/v1/streams/{name}/declaration", "publish")
async def declaration(call: Call) -> Any:
    """What documents have said of how the stream's records are read."""
    return call.node.streams.inlet(call.path["name"]).known.declared


@route("POST", "/v1/streams/{name}/end", "publish")
async def end(call: Call) -> Any:
    """Say that no more events will come."""
    await call.node.streams.end(call.path["name"])
    return {"name": call.path["name"], "ended": True}


@route("GET", "/v1/streams/{name}/events", "read", query=Tailed, answers=LINES)
def tail(call: Call) -> AsyncIterator[bytes]:
    """A stream's events."""
    return call.node.streams.read(
        call.path["name"], call.query.offset, call.node.closing if call.query.follow else None
    )


class Asked(NoQuery):
    format: Literal["json", "jsonl", "csv", "parquet"] = "json"


class Select(msgspec.Struct, forbid_unknown_fields=True):
    sql: Annotated[str, Meta(max_length=2**20)]
    variables: Annotated[dict[str, Any], Meta(description="The values of `$name`.")] = {}


class Slice(msgspec.Struct, forbid_unknown_fields=True):
    by: list[str] = []
    where: str | None = None
    pivot: str | None = None


async def _answer(call: Call, question: Question) -> AsyncIterator[bytes | str]:
    yield _ANSWERS[call.query.format]
    async with aclosing(call.node.warehouse.answer(question, call.query.format)) as parts:
        async for part in parts:
            yield part


@route("POST", "/v1/query", "read", query=Asked, body=Select)
def query(call: Call) -> AsyncIterator[bytes | str]:
    """Run one SELECT over streams, views and tables."""
    return _answer(call, Question(call.body.sql, variables=call.body.variables))


@route("POST", "/v1/cubes/{name}/query", "read", query=Asked, body=Slice)
def analyse(call: Call) -> AsyncIterator[bytes | str]:
    """A cube's cells at some levels."""
    asked = call.body
    return _answer(
        call, Question("", call.path["name"], tuple(asked.by), asked.where or "", asked.pivot or "")
    )


@route("GET", "/v1/dead-letters", "read", query=Lettered, answers=LINES)
async def dead_letters(call: Call) -> AsyncIterator[bytes]:
    """The dead letters that have been neither replayed nor discarded."""
    async for letters in call.node.streams.letters(
        call.query.run, call.query.stream, call.query.id
    ):
        yield _encoder.encode_lines(letters)


@route("POST", "/v1/dead-letters/replay", "operate", query=Lettered)
async def replay(call: Call) -> Any:
    """Send dead letters through again, from where they failed."""
    count, skipped = await call.node.streams.settle(
        True, call.query.run, call.query.stream, call.query.id
    )
    return {"replayed": count} | ({"skipped": skipped} if skipped else {})


@route("DELETE", "/v1/dead-letters", "operate", query=Lettered)
async def discard(call: Call) -> Any:
    """Discard dead letters."""
    count, _ = await call.node.streams.settle(
        False, call.query.run, call.query.stream, call.query.id
    )
    return {"discarded": count}


@route("GET", "/v1/events", "read", answers="text/event-stream")
async def events(call: Call) -> AsyncIterator[bytes]:
    """Server-sent events on runs, endpoints and alerts. Honours Last-Event-ID."""
    last = call.headers.get("Last-Event-ID", "")
    since = (
        int(last) if last.isascii() and last.isdigit() and len(last) < 20 else call.node.news.last
    )
    yield b": connected\n\n"
    async for items in call.node.news.after(since, call.node.closing):
        yield b"".join(
            b"id: %d\nevent: %b\ndata: %b\n\n"
            % (item.id, item.kind.encode(), _encoder.encode(item.data))
            for item in items
        )


@route("POST", "/v1/tokens", "admin", body=Grant, status=201)
async def create_token(call: Call) -> Any:
    """Make a token. It is shown this once."""
    return call.tokens.create(call.body)


@route("GET", "/v1/tokens", "admin")
async def tokens(call: Call) -> Any:
    """The tokens that have been made."""
    return {"tokens": call.tokens.listing()}


@route("DELETE", "/v1/tokens/{id}", "admin", status=204)
async def revoke(call: Call) -> Any:
    """Revoke a token."""
    call.tokens.revoke(call.path["id"])


@route("GET", "/v1/backup", "admin", answers="application/x-tar")
async def backup(call: Call) -> AsyncIterator[bytes]:
    """A consistent copy of the whole store."""
    engine, older = call.node.engine, call.node.engine.log.segments
    with (
        tempfile.TemporaryDirectory(prefix="backup-", dir=call.node.directory) as folder,
        ExitStack() as held,
    ):
        async with engine.log.compactor.paused():
            held.enter_context(older.holding(present := older.everything()))
            await engine.journal.durable()
            await engine.store.copy_to(copy := Path(folder, "copy"))
        files = {f"{SEGMENTS}/{segment.file}": older.folder / segment.file for segment in present}
        parts = archive({FILE_NAME: copy} | files)
        while (part := await asyncio.to_thread(next, parts, None)) is not None:
            yield part
