"""How a route is declared. Its scope check, its validation and its OpenAPI all follow from that."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from headrace.node.node import Node
from headrace.web.tokens import Scope, Tokens
from headrace_dscl.durations import parse_duration
from headrace_services.capture.inlet import JSON

XML = "application/xml"
_WAIT_MAX_S = 3600.0


class NoQuery(msgspec.Struct, forbid_unknown_fields=True):
    """The base of every query, so that a misspelt parameter is an error."""


class Waited(NoQuery):
    wait: Annotated[str, Meta(description="Answer once it is at rest, or after this long.")] = "0s"

    @property
    def wait_s(self) -> float:
        return min(parse_duration(self.wait), _WAIT_MAX_S)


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
"""A text before the first bytes of an answer is their media type."""


class Route(NamedTuple):
    method: str
    path: str
    scope: Scope | Literal["sign-in"] | None
    """None opens it to all."""
    handler: Handler
    query: type[NoQuery] = NoQuery
    body: Any = None
    """The type of a JSON body, or the media types of one that is passed on as bytes."""
    status: int = 200
    answers: str = JSON


ROUTES: list[Route] = []


def route(
    method: str, path: str, scope: Scope | Literal["sign-in"] | None, **more: Any
) -> Callable[[Handler], Handler]:
    def declare(handler: Handler) -> Handler:
        ROUTES.append(Route(method, path, scope, handler, **more))
        return handler

    return declare


def openapi(routes: Sequence[Route], version: str) -> dict[str, Any]:
    types = list(
        dict.fromkeys(
            [
                *(r.query for r in routes),
                *(r.body for r in routes if r.body and not isinstance(r.body, tuple)),
            ]
        )
    )
    schemas, components = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    schema_of = dict(zip(types, schemas, strict=True))
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        parameters = [
            {
                "name": name,
                "in": "path",
                "required": True,
                "schema": {"type": "string", "minLength": 1},
            }
            for name in re.findall(r"{(\w+)}", route.path)
        ]
        query = components[route.query.__name__].get("properties", {})
        operation: dict[str, Any] = {
            "summary": " ".join((route.handler.__doc__ or "").split()),
            "security": [{"token": [route.scope]}] if route.scope else [],
            "parameters": parameters
            + [{"name": name, "in": "query", "schema": schema} for name, schema in query.items()],
            "responses": {
                str(route.status): {"description": "Done", "content": {route.answers: {}}},
                "default": {
                    "description": "A problem, as in RFC 9457",
                    "content": {"application/problem+json": {}},
                },
            },
        }
        if isinstance(route.body, tuple):
            operation["requestBody"] = {
                "content": {
                    media: {"schema": {"type": "string", "format": "binary"}}
                    for media in route.body
                }
            }
        elif route.body:
            operation["requestBody"] = {"content": {JSON: {"schema": schema_of[route.body]}}}
        paths.setdefault(route.path, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Headrace", "version": version},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
