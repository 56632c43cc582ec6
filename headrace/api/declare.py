"""How a route is declared. Its scope check, its validation and its OpenAPI all follow from that."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from headrace.api.tokens import Scope, Tokens
from headrace.node.node import Node
from headrace_dscl.durations import parse_duration
from headrace_services.ingest.stream_writer import JSON

XML = "application/xml"
_WAIT_MAX_S = 3600.0


class NoQuery(msgspec.Struct, forbid_unknown_fields=True):
    """The base of every query, so that a misspelt parameter is an error."""


class Waited(NoQuery):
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
    node: Node
    tokens: Tokens
    path: Mapping[str, str]
    query: Any
    body: Any
    headers: Mapping[str, str]
    media_type: str
    token: str


Handler = Callable[[Call], Awaitable[Any] | AsyncIterator[bytes | str]]
"""Its name is the route's `operationId`. A text before the first bytes of an answer is their media type."""


class Route(NamedTuple):
    method: str
    path: str
    scope: Scope | Literal["sign-in"] | None
    """None opens it to all."""
    handler: Handler
    query: type[NoQuery] = NoQuery
    body: Any = None
    """The type of a JSON body, or the media types of one that is passed on as bytes."""
    body_is_optional: bool = False
    """For a body of bytes. A JSON body is optional if its type allows null."""
    headers: tuple[Header, ...] = ()
    status: int = 200
    answers: str = JSON
    also_answers: tuple[str, ...] = ()
    """Other media types that a request may ask for."""
    returns: Any = None
    """The type of a JSON answer, or of each line of JSON Lines."""

    @property
    def takes_json(self) -> bool:
        return self.body is not None and not isinstance(self.body, tuple)


ROUTES: list[Route] = []


def route(
    method: str, path: str, scope: Scope | Literal["sign-in"] | None, **more: Any
) -> Callable[[Handler], Handler]:
    def declare(handler: Handler) -> Handler:
        ROUTES.append(Route(method, path, scope, handler, **more))
        return handler

    return declare
