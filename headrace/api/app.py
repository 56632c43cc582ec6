"""The aiohttp application, which takes a request to its route's handler and the result back.

Every route gets the same treatment, in `_RouteServer.serve`: check the token's scope and the size
of the body, validate the query and the body against the route's declaration, call the handler, and
encode or stream what it returns. A change is made durable before the response goes out. An
exception becomes a problem response (see `problems`).
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Any, cast

import msgspec
import structlog
from aiohttp import web

from headrace.api import codings, full_disk, problems, uploads
from headrace.api.console import add_console
from headrace.api.declare import Call, Route, WaitQuery
from headrace.api.protocol_log import protocol_logger
from headrace.api.routes import ROUTES
from headrace.api.tokens import Tokens
from headrace.api.uploads import BODY_BYTES_MAX, TRANSFER_TIMEOUT_S
from headrace.node.errors import RequestError
from headrace.node.node import Node
from headrace.schemas.server import Nodes
from headrace_broker.memory.transfers import Transfer
from headrace_engine.tasks import HaltedError

_log = structlog.get_logger()
_encode = msgspec.json.Encoder(decimal_format="number").encode


def application(node: Node, tokens: Tokens, list_nodes: Callable[[], Nodes]) -> web.Application:
    """Return the application that serves the API's routes and the console."""

    async def explain_unrouted(request: web.Request) -> web.Response:
        # Without a token, a path that exists cannot be told from one that does not.
        if request.path not in public_paths and tokens.scopes(_token(request)) is None:
            return problems.unauthorised()
        allowed: set[str] = set()
        for resource in resources:
            _, methods = await resource.resolve(request)
            allowed |= methods
        if allowed:
            return problems.method_not_allowed(request.method, allowed)
        return problems.response(
            404,
            "no_such_route",
            "there is nothing at this path; GET /v1/openapi.json lists the routes",
        )

    app = web.Application(handler_args={"auto_decompress": False, "logger": protocol_logger()})
    for route in ROUTES:
        handler = _RouteServer(route, node, tokens, list_nodes).serve
        app.router.add_route(route.method, route.path, handler)
        if route.method == "GET":
            app.router.add_head(route.path, handler)
    public_paths = {route.path for route in ROUTES if route.scope is None}
    public_paths.update(add_console(app))
    resources = list(app.router.resources())
    app.router.add_route("*", "/{path:(?s:.*)}", explain_unrouted)
    return app


class _RouteServer:
    """Serves the requests for one route."""

    def __init__(
        self,
        route: Route,
        node: Node,
        tokens: Tokens,
        list_nodes: Callable[[], Nodes],
    ) -> None:
        self._route = route
        self._node = node
        self._tokens = tokens
        self._list_nodes = list_nodes
        self._list_parameters = {
            field.encode_name
            for field in msgspec.structs.fields(route.query)
            if field.default_factory is list
        }

    async def serve(self, request: web.Request) -> web.StreamResponse:
        route = self._route
        refusal = self._refusal(request)
        if refusal is not None:
            return refusal
        try:
            full_disk.refuse_change(self._node, route)
            memory = self._node.engine.memory
            with uploads.transfer_for(request, memory, route.scope == "publish") as transfer:
                call = Call(
                    self._node,
                    self._tokens,
                    self._list_nodes,
                    request.match_info,
                    self._parse_query(request),
                    await self._read_body(request, transfer),
                    request.headers,
                    request.content_type,
                    _token(request),
                    transfer,
                    f"{hash(_token(request))} {request.remote}",
                )
                if transfer.held_bytes and isinstance(call.query, WaitQuery) and call.query.wait_s:
                    transfer.settle(0)  # The run that it waits for may need the pool.
                outcome = route.handler(call)
                if isinstance(outcome, AsyncIterator):
                    transfer.settle(0)  # A reader may take any time.
                    return await self._stream(request, outcome)
                if route.scope == "operate":
                    # A command that has begun is carried out, whether or not its caller stays.
                    outcome = asyncio.shield(outcome)
                if self._node.stall.is_on and full_disk.is_read(route):
                    outcome = full_disk.bounded(outcome)
                result = await outcome
            # Publishing has already waited for its own commit.
            if not full_disk.is_read(route) and route.scope != "publish":
                await self._node.engine.journal.durable()
        except web.HTTPRequestEntityTooLarge:
            return _too_large()
        except codings.CodingError as error:
            refusal = problems.response(415, "unsupported_encoding", str(error))
            refusal.headers["Accept-Encoding"] = ", ".join(codings.CODECS)
            return refusal
        except problems.EXPECTED_ERRORS as error:
            return problems.from_error(error)
        except Exception:
            _log.exception("request failed", method=route.method, route=route.path)
            return problems.response(
                500, "internal_error", "a fault in Headrace; its log has the details"
            )
        body = result if result is None or isinstance(result, bytes) else _encode(result)
        return web.Response(
            status=route.status, body=body, headers={"Content-Type": route.media_type}
        )

    def _refusal(self, request: web.Request) -> web.Response | None:
        """Return the response that refuses a request for its token or its size, if any."""
        scope = self._route.scope
        if scope:
            scopes = self._tokens.scopes(_token(request))
            if scopes is None:
                return problems.unauthorised()
            if scope not in scopes:
                return problems.response(
                    403, "forbidden", f"this needs a token with the scope {scope!r}"
                )
        if (request.content_length or 0) > BODY_BYTES_MAX:
            return _too_large()
        return None

    def _parse_query(self, request: web.Request) -> Any:
        if not request.query_string:
            return self._route.query()
        given = request.query
        parameters = {
            name: given.getall(name) if name in self._list_parameters else given[name]
            for name in given
        }
        try:
            return msgspec.convert(parameters, self._route.query, strict=False)
        except ValueError as error:
            raise RequestError(f"the query is wrong: {error}") from None

    async def _read_body(self, request: web.Request, transfer: Transfer) -> Any:
        """Return the body, decompressed, and decoded if the route takes JSON."""
        route = self._route
        if route.body is None:
            return None
        data = await uploads.read(request, transfer, self._node.engine)
        if not route.takes_json:
            return data
        try:
            return msgspec.json.decode(data or b"null", type=route.body)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"the body is wrong: {error}") from None

    async def _stream(
        self, request: web.Request, parts: AsyncIterator[bytes | str]
    ) -> web.StreamResponse:
        """Send a response part by part, until it ends or the request's token is revoked."""
        route = self._route
        response = web.StreamResponse(
            headers={"Content-Type": route.media_type, "Cache-Control": "no-store"}
        )
        # A query, which is a POST, holds a worker while it is read, so its reader must keep up.
        write_timeout_s = TRANSFER_TIMEOUT_S if route.method == "POST" else None
        try:
            async with aclosing(cast(Any, parts)):
                async for part in parts:
                    if self._refusal(request) is not None:
                        break
                    if isinstance(part, str):
                        response.content_type = part
                        continue
                    await response.prepare(request)
                    if request.method == "HEAD":
                        break  # The first part has settled the status, and the rest may never end.
                    async with asyncio.timeout(write_timeout_s):
                        await response.write(part)
        except HaltedError:
            pass  # The server is draining.
        except Exception as error:
            # Once the status has gone out, only a broken connection says that the rest is missing.
            if response.prepared and request.transport:
                _log.warning("answer broken off", route=route.path, reason=str(error))
                request.transport.close()
            raise
        return response


def _token(request: web.Request) -> str:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _too_large() -> web.Response:
    return problems.response(
        413, "body_too_large", f"the body is over {BODY_BYTES_MAX >> 20} MiB; send it in parts"
    )
