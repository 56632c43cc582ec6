"""How a route is declared. Its scope check, its validation and its OpenAPI all follow from that.

    @route("GET", "/v1/tokens", "admin")
    async def list_tokens(call: Call) -> TokenList:
        return {"tokens": call.tokens.listing()}

The handler's name is the `operationId`, and its docstring is the summary that users read. Its
return annotation, a type from `headrace.schemas`, is the schema of the response, so mypy holds the
handler to what the OpenAPI document says.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from headrace.api.tokens import Tokens
from headrace.node.node import Node
from headrace.schemas.server import Nodes, Scope
from headrace_broker.memory.transfers import Transfer
from headrace_dscl.durations import parse_duration
from headrace_services.ingest.bodies import JSON

XML = "application/xml"
_WAIT_MAX_S = 3600.0


class Query(msgspec.Struct, forbid_unknown_fields=True):
    """The base class of every route's query parameters. A misspelt parameter is an error."""


class WaitQuery(Query):
    """The query of a route that can wait before it responds."""

    wait: Annotated[str, Meta(description="Answer once it is at rest, or after this long.")] = "0s"

    @property
    def wait_s(self) -> float:
        return min(parse_duration(self.wait), _WAIT_MAX_S)


class Header(NamedTuple):
    """A request header that a route acts on."""

    name: str
    description: str


IDEMPOTENCY_KEY = Header(
    "Idempotency-Key",
    "A repeat with the same key within a day has no second effect. With another body it gets 409.",
)


class MediaTypeError(Exception):
    """A body is in a format that its route does not read."""


class Call(NamedTuple):
    """What a handler is given: the server's parts, and a request that has been validated.

    `query` and `body` have the types that the route declares.
    """

    node: Node
    tokens: Tokens
    list_nodes: Callable[[], Nodes]
    path: Mapping[str, str]
    query: Any
    body: Any
    headers: Mapping[str, str]
    media_type: str
    token: str
    transfer: Transfer
    """The reservation of memory that holds the body."""
    client: str
    """Tells clients apart, so that they take fair turns: a hash of the token, and the address."""


Handler = Callable[[Call], Awaitable[Any] | AsyncIterator[bytes | str]]
"""A coroutine function, or for a streamed response an async generator of its parts.

A generator may yield a `str` before its first bytes, to set their media type.
"""


class Route(NamedTuple):
    """The declaration of one route."""

    method: str
    path: str
    scope: Scope | Literal["sign-in"] | None
    """The scope that a request's token must have. With None, no token is needed."""
    handler: Handler
    query: type[Query] = Query
    body: Any = None
    """The type of a JSON body, or the media types of one that is passed on as bytes."""
    body_is_optional: bool = False
    """For a body of bytes. A JSON body is optional if its type allows null."""
    headers: tuple[Header, ...] = ()
    status: int = 200
    media_type: str = JSON
    """The media type of the response."""
    other_media_types: tuple[str, ...] = ()
    """Other media types that a request may ask for."""
    returns: Any = None
    """The type of a JSON response, or of each line of JSON Lines.

    It defaults to the handler's return annotation, so only a streamed response has to give it.
    """

    @property
    def takes_json(self) -> bool:
        return self.body is not None and not isinstance(self.body, tuple)


ROUTES: list[Route] = []


def route(
    method: str, path: str, scope: Scope | Literal["sign-in"] | None, **more: Any
) -> Callable[[Handler], Handler]:
    """Declare the decorated function as a route's handler. `more` are the other fields of `Route`."""

    def declare(handler: Handler) -> Handler:
        declared = Route(method, path, scope, handler, **more)
        if declared.returns is None and declared.media_type == JSON and declared.status != 204:
            declared = declared._replace(returns=handler.__annotations__["return"])
        ROUTES.append(declared)
        return handler

    return declare
