"""The routes for the server as a whole."""

from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar
from importlib.metadata import version
from typing import Any

import msgspec

from headrace.api import answers, metrics
from headrace.api.declare import ROUTES, Call, Header, route
from headrace.api.openapi import openapi
from headrace.api.tokens import SIGN_IN, Grant

_LAST_EVENT_ID = Header("Last-Event-ID", "The id of the last event that the client has seen.")
_encoder = msgspec.json.Encoder()
NODES = ContextVar[Callable[[], answers.Nodes] | None]("nodes", default=None)
"""On a server that leads a PostgreSQL store: the function that lists the store's nodes."""


@route("GET", "/healthz", None, returns=answers.Health)
async def get_health(call: Call) -> Any:
    """Whether the server is up."""
    return {"status": "ok"}


@route("GET", "/v1/nodes", "read", returns=answers.Nodes)
async def list_nodes(call: Call) -> Any:
    """The node that leads a PostgreSQL store, and those that help it."""
    nodes = NODES.get()
    return nodes() if nodes else answers.Nodes(leader=None, helpers=[])


@route("GET", "/metrics", "read", answers=metrics.MEDIA_TYPE)
async def get_metrics(call: Call) -> Any:
    """Metrics, for Prometheus."""
    return await metrics.exposition(call.node)


@route("GET", "/v1/openapi.json", "read", returns=dict[str, Any])
async def get_openapi(call: Call) -> Any:
    """This description."""
    return openapi(ROUTES, version("headrace"))


@route("GET", "/v1/events", "read", answers="text/event-stream", headers=(_LAST_EVENT_ID,))
async def follow_server_events(call: Call) -> AsyncIterator[bytes]:
    """Server-sent events on runs, endpoints and alerts."""
    last = call.headers.get(_LAST_EVENT_ID.name, "")
    since = (
        int(last) if last.isascii() and last.isdigit() and len(last) < 20 else call.node.news.last
    )
    yield b": connected\n\n"
    async for items in call.node.news.after(since, call.node.closing):
        yield (
            b"".join(
                b"id: %d\nevent: %b\ndata: %b\n\n"
                % (item.id, item.kind.encode(), _encoder.encode(item.data))
                for item in items
            )
            or b":\n\n"
        )


@route("POST", "/v1/tokens", "admin", body=Grant, status=201, returns=answers.NewToken)
async def create_token(call: Call) -> Any:
    """Make a token. It is shown this once."""
    return call.tokens.create(call.body)


@route("GET", "/v1/tokens", "admin", returns=answers.TokenList)
async def list_tokens(call: Call) -> Any:
    """The tokens that have been made."""
    return {"tokens": call.tokens.listing()}


@route("DELETE", "/v1/tokens/{id}", "admin", status=204)
async def revoke_token(call: Call) -> Any:
    """Revoke a token."""
    call.tokens.revoke(call.path["id"])


class Link(msgspec.Struct, forbid_unknown_fields=True):
    read_only: bool = False


@route("POST", "/v1/links", "admin", body=Link | None, status=201, returns=answers.SignInLink)
async def create_link(call: Call) -> Any:
    """Make a path that signs in to the console once, within an hour."""
    return {"path": call.tokens.link(["read" if call.body and call.body.read_only else "operate"])}


@route("POST", "/v1/sessions", SIGN_IN, status=201, returns=answers.NewToken)
async def sign_in(call: Call) -> Any:
    """Trade a link's code, given as the token, for a token that lasts thirty days."""
    return call.tokens.sign_in(call.token)


@route("GET", "/v1/session", "read", returns=answers.Session)
async def get_session(call: Call) -> Any:
    """What this token may do."""
    return {"scopes": sorted(call.tokens.scopes(call.token) or ())}


@route("DELETE", "/v1/session", "read", status=204)
async def sign_out(call: Call) -> Any:
    """End this token, if a link has made it."""
    call.tokens.sign_out(call.token)


@route("GET", "/v1/overview", "read", returns=answers.Overview)
async def get_overview(call: Call) -> Any:
    """How many runs are stored in each state, how many dead letters wait, and the running pipelines that lag most."""
    node = call.node
    pipelines: list[dict[str, Any]] = [
        {
            "run": run.id,
            "document": run.network.name,
            "id": driver.pipeline.id,
            "stream": driver.pipeline.source,
        }
        | {
            "read": getattr(run.history.counters(driver.pipeline.id).rows, "entered", 0),
            "lag": driver.lag,
        }
        for run in node.runs.live.values()
        for driver in run.tracker.pipelines
    ]
    pipelines.sort(key=lambda one: (-(one["lag"] >> 10), one["run"], one["id"]))
    runs = await node.engine.store.census()
    return {
        "runs": runs,
        "dead_letters": node.streams.letters_waiting,
        "pipelines": pipelines[:100],
    }
