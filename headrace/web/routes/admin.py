"""The routes for the server as a whole."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from headrace.web import metrics
from headrace.web.declare import ROUTES, Call, openapi, route
from headrace.web.tokens import Grant
from headrace_engine.store.backup import archive
from headrace_engine.store.sqlite import FILE_NAME, SEGMENTS

_encoder = msgspec.json.Encoder()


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
