"""The routes for the server as a whole."""

from collections.abc import AsyncIterator
from importlib.metadata import version
from typing import Any, cast

import msgspec

from headrace.api import metrics
from headrace.api.declare import ROUTES, Call, Header, route
from headrace.api.openapi import openapi
from headrace.api.tokens import SIGN_IN, Grant
from headrace.node.event_bus import ServerEvent
from headrace.schemas.server import (
    Health,
    NewToken,
    Nodes,
    Overview,
    PipelineLag,
    Scope,
    Session,
    SignInLink,
    TokenList,
)

_LAST_EVENT_ID = Header("Last-Event-ID", "The id of the last event that the client has seen.")
_KEEPALIVE = b":\n\n"
_PIPELINES_LISTED = 100
_LAG_STEP = 1024
"""Pipelines are ordered by lag in steps of this size, so that the list does not keep reordering."""
_encoder = msgspec.json.Encoder()


@route("GET", "/healthz", None)
async def get_health(call: Call) -> Health:
    """Whether the server is up."""
    return {"status": "ok"}


@route("GET", "/v1/nodes", "read")
async def list_nodes(call: Call) -> Nodes:
    """The node that leads a PostgreSQL store, and the standby nodes."""
    return call.list_nodes()


@route("GET", "/metrics", "read", media_type=metrics.MEDIA_TYPE)
async def get_metrics(call: Call) -> bytes:
    """Metrics, for Prometheus."""
    return await metrics.exposition(call.node)


@route("GET", "/v1/openapi.json", "read")
async def get_openapi(call: Call) -> dict[str, Any]:
    """This OpenAPI document."""
    return openapi(ROUTES, version("headrace"))


@route("GET", "/v1/events", "read", media_type="text/event-stream", headers=(_LAST_EVENT_ID,))
async def follow_server_events(call: Call) -> AsyncIterator[bytes]:
    """Server-sent events on runs, endpoints and alerts."""
    last_seen = call.headers.get(_LAST_EVENT_ID.name, "")
    is_id = last_seen.isascii() and last_seen.isdigit() and len(last_seen) < 20
    after_id = int(last_seen) if is_id else call.node.events.last_id
    yield b": connected\n\n"
    async for events in call.node.events.follow(after_id, call.node.closing):
        yield b"".join(map(_encode_event, events)) or _KEEPALIVE


def _encode_event(event: ServerEvent) -> bytes:
    data = _encoder.encode(event.data)
    return b"id: %d\nevent: %b\ndata: %b\n\n" % (event.id, event.kind.encode(), data)


@route("POST", "/v1/tokens", "admin", body=Grant, status=201)
async def create_token(call: Call) -> NewToken:
    """Make a token. The token is shown only in this response."""
    return call.tokens.create(call.body)


@route("GET", "/v1/tokens", "admin")
async def list_tokens(call: Call) -> TokenList:
    """The tokens that have been made."""
    return {"tokens": call.tokens.listing()}


@route("DELETE", "/v1/tokens/{id}", "admin", status=204)
async def revoke_token(call: Call) -> None:
    """Revoke a token."""
    call.tokens.revoke(call.path["id"])


class Link(msgspec.Struct, forbid_unknown_fields=True):
    """What the session that a link starts may do."""

    read_only: bool = False


@route("POST", "/v1/links", "admin", body=Link | None, status=201)
async def create_link(call: Call) -> SignInLink:
    """Make a path that signs in to the console once, within an hour."""
    scope: Scope = "read" if call.body and call.body.read_only else "operate"
    return {"path": call.tokens.link([scope])}


@route("POST", "/v1/sessions", SIGN_IN, status=201)
async def sign_in(call: Call) -> NewToken:
    """Trade a link's code, given as the token, for a token that lasts thirty days."""
    return call.tokens.sign_in(call.token)


@route("GET", "/v1/session", "read")
async def get_session(call: Call) -> Session:
    """What this token may do."""
    # Only a link's code has a scope that is no `Scope`, and it cannot call this route.
    scopes = cast(set[Scope], call.tokens.scopes(call.token) or set())
    return {"scopes": sorted(scopes)}


@route("DELETE", "/v1/session", "read", status=204)
async def sign_out(call: Call) -> None:
    """Revoke this token, if a sign-in link made it."""
    call.tokens.sign_out(call.token)


@route("GET", "/v1/overview", "read")
async def get_overview(call: Call) -> Overview:
    """Runs by state, the count of dead letters, and the running pipelines that lag most."""
    node = call.node
    pipelines: list[PipelineLag] = []
    for consumer in await node.consumers.offsets():
        run = node.runs.live.get(consumer.run or "")
        if not (run and consumer.kind == "pipeline" and consumer.is_running):
            continue
        rows = run.history.counters(consumer.name).rows
        pipelines.append(
            {
                "run": run.id,
                "document": consumer.document,
                "id": consumer.name,
                "stream": consumer.stream,
                "read": rows.entered if rows else 0,
                "lag": node.consumers.lag(consumer),
            }
        )
    pipelines.sort(key=lambda entry: (-(entry["lag"] // _LAG_STEP), entry["run"], entry["id"]))
    return {
        "runs": await node.engine.store.count_runs_by_state(),
        "dead_letters": node.streams.dead_letters.count,
        "pipelines": pipelines[:_PIPELINES_LISTED],
    }
