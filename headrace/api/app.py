"""From a request to its route and back: tokens, limits, validation and problem objects."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, nullcontext
from typing import Any, cast

import msgspec
import structlog
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from headrace.api import codings, problems
from headrace.api.console import add_console
from headrace.api.declare import Call, Route
from headrace.api.protocol_log import protocol_logger
from headrace.api.routes import ROUTES
from headrace.api.tokens import Tokens
from headrace.node.errors import RequestError
from headrace.node.node import Node
from headrace_engine.tasks import HaltedError

BODY_BYTES_MAX = 64 * 2**20
_LARGE_BYTES, _LARGE_AT_ONCE = 2**16, 4
_UPLOAD_S = 30
_log = structlog.get_logger()
_encode = msgspec.json.Encoder().encode


def application(node: Node, tokens: Tokens) -> web.Application:
    # Large bodies wait their turn unread, so a fast publisher is held back and memory is not spent.
    turns = asyncio.Semaphore(_LARGE_AT_ONCE)

    def served(route: Route) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
        lists = {
            field.encode_name
            for field in msgspec.structs.fields(route.query)
            if field.default_factory is list
        }

        async def serve(request: web.Request) -> web.StreamResponse:
            if (refusal := _refusal(request, route, tokens)) is not None:
                return refusal
            large = (
                request.can_read_body and (request.content_length or _LARGE_BYTES) >= _LARGE_BYTES
            )
            try:
                async with turns if large and route.scope == "publish" else nullcontext():
                    call = Call(
                        node,
                        tokens,
                        request.match_info,
                        _query(request, route, lists),
                        await _body(request, route, node),
                        request.headers,
                        request.content_type,
                        _token(request),
                    )
                    outcome = route.handler(call)
                    if isinstance(outcome, AsyncIterator):
                        return await _streamed(
                            request, route, outcome, lambda: _refusal(request, route, tokens)
                        )
                    # A command that has begun is carried out, whether or not its caller stays.
                    answer = await (
                        asyncio.shield(outcome) if route.scope == "operate" else outcome
                    )
                if route.method != "GET" and route.scope != "publish":
                    await node.engine.journal.durable()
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
            body = (
                None if answer is None else answer if isinstance(answer, bytes) else _encode(answer)
            )
            return web.Response(
                status=route.status, body=body, headers={"Content-Type": route.answers}
            )

        return serve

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

    app = web.Application(
        client_max_size=BODY_BYTES_MAX,
        handler_args={"auto_decompress": False, "logger": protocol_logger()},
    )
    for route in ROUTES:
        handler = served(route)
        app.router.add_route(route.method, route.path, handler)
        if route.method == "GET":
            app.router.add_head(route.path, handler)
    public_paths = {route.path for route in ROUTES if route.scope is None}
    public_paths.update(add_console(app))
    resources = list(app.router.resources())
    app.router.add_route("*", "/{path:(?s:.*)}", explain_unrouted)
    return app


def problem(status: int, detail: str) -> web.Response:
    """Return the response of a node that cannot reach the leader."""
    return problems.response(status, "no_leader", detail)


def _token(request: web.Request) -> str:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _too_large() -> web.Response:
    return problems.response(
        413, "body_too_large", f"the body is over {BODY_BYTES_MAX >> 20} MiB; send it in parts"
    )


def _refusal(request: web.Request, route: Route, tokens: Tokens) -> web.Response | None:
    if route.scope:
        if (scopes := tokens.scopes(_token(request))) is None:
            return problems.unauthorised()
        if route.scope not in scopes:
            return problems.response(
                403, "forbidden", f"this needs a token with the scope {route.scope!r}"
            )
    if (request.content_length or 0) > BODY_BYTES_MAX:
        return _too_large()
    return None


def _query(request: web.Request, route: Route, lists: set[str]) -> Any:
    if not request.query_string:
        return route.query()
    given = request.query
    try:
        return msgspec.convert(
            {name: given.getall(name) if name in lists else given[name] for name in given},
            route.query,
            strict=False,
        )
    except ValueError as error:
        raise RequestError(f"the query is wrong: {error}") from None


async def _body(request: web.Request, route: Route, node: Node) -> Any:
    if route.body is None:
        return None
    applied = codings.parse(request.headers.getall("Content-Encoding", ()))
    try:
        async with nullcontext() if request.content.is_eof() else asyncio.timeout(_UPLOAD_S):
            data = await request.read()
    except TimeoutError:
        raise RequestError(
            f"the body took over {_UPLOAD_S} s to arrive; send it in parts"
        ) from None
    except (HttpProcessingError, web.RequestPayloadError) as error:
        raise RequestError(f"the body is wrong: {error}") from None
    if applied:
        data = await node.engine.work_on(len(data), codings.unpack, data, applied, BODY_BYTES_MAX)
    if not route.takes_json:
        return data
    try:
        return msgspec.json.decode(data or b"null", type=route.body)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the body is wrong: {error}") from None


async def _streamed(
    request: web.Request,
    route: Route,
    parts: AsyncIterator[bytes | str],
    revoked: Callable[[], object],
) -> web.StreamResponse:
    response = web.StreamResponse(
        headers={"Content-Type": route.answers, "Cache-Control": "no-store"}
    )
    try:
        async with aclosing(cast(Any, parts)):
            async for part in parts:
                if revoked() is not None:
                    break
                if isinstance(part, str):
                    response.content_type = part
                    continue
                await response.prepare(request)
                if request.method == "HEAD":
                    break  # The first part has settled the status, and the rest may have no end.
                # A query holds a worker, so its reader may not dawdle.
                async with asyncio.timeout(_UPLOAD_S if route.method == "POST" else None):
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
