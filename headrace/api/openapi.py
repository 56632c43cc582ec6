"""The OpenAPI document, made from the declarations of the routes."""

import re
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any, get_args

import msgspec

from headrace.api.codings import CODECS
from headrace.api.declare import Header, Route
from headrace.schemas.problems import ProblemDetails
from headrace_services.ingest.bodies import JSON, LINES

Json = dict[str, Any]

_ABOUT = (
    "Every GET also answers HEAD. Later versions may add properties to any object in an answer. "
    "For JSON Lines, `x-itemSchema` describes each line."
)
_SCHEMAS = "#/components/schemas/"
_BYTES = {"type": "string", "format": "binary"}
_CONTENT_ENCODING = Header("Content-Encoding", f"How the body is compressed: {', '.join(CODECS)}.")


def openapi(routes: Sequence[Route], version: str) -> Json:
    """Return the OpenAPI 3.1 document of these routes."""
    types = [ProblemDetails]
    types += [route.returns for route in routes if route.returns is not None]
    types += [route.body for route in routes if route.takes_json]
    schemas, components = msgspec.json.schema_components(types, ref_template=_SCHEMAS + "{name}")
    schema_of = dict(zip(types, schemas, strict=True))

    paths: dict[str, Json] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schema_of)
    problem = {
        "description": "A problem, as in RFC 9457",
        "content": {"application/problem+json": {"schema": schema_of[ProblemDetails]}},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Headrace", "version": version, "description": _ABOUT},
        "paths": paths,
        "components": {
            "schemas": components,
            "responses": {"Problem": problem},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, schema_of: dict[Any, Json]) -> Json:
    operation = {
        "operationId": route.handler.__name__,
        "tags": [route.handler.__module__.rpartition(".")[2]],
        "summary": " ".join((route.handler.__doc__ or "").split()),
        "security": [{"token": [route.scope]}] if route.scope else [],
        "parameters": _parameters(route),
        "responses": {
            str(route.status): _response(route, schema_of),
            "default": {"$ref": "#/components/responses/Problem"},
        },
    }
    if route.takes_json:
        operation["requestBody"] = {
            "required": route.body is not Any and type(None) not in get_args(route.body),
            "content": {JSON: {"schema": schema_of[route.body]}},
        }
    elif route.body:
        operation["requestBody"] = {
            "required": not route.body_is_optional,
            "content": {media_type: {"schema": _BYTES} for media_type in route.body},
        }
    return operation


def _parameters(route: Route) -> list[Json]:
    parameters: list[Json] = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
        for name in re.findall(r"{(\w+)}", route.path)
    ]
    _, components = msgspec.json.schema_components([route.query], ref_template=_SCHEMAS + "{name}")
    for name, schema in components[route.query.__name__]["properties"].items():
        parameters.append({"name": name, "in": "query", "schema": _without_null(schema)})
    headers = [*route.headers, _CONTENT_ENCODING] if route.body else route.headers
    for header in headers:
        parameters.append(
            {
                "name": header.name,
                "in": "header",
                "description": header.description,
                "schema": {"type": "string"},
            }
        )
    return parameters


def _without_null(schema: Json) -> Json:
    """Remove null from a query parameter's schema: a client leaves such a parameter out instead."""
    if "anyOf" not in schema:
        return schema
    (given,) = (option for option in schema["anyOf"] if option != {"type": "null"})
    notes = {key: value for key, value in schema.items() if key not in ("anyOf", "default")}
    return {**given, **notes}


def _response(route: Route, schema_of: dict[Any, Json]) -> Json:
    response: Json = {"description": HTTPStatus(route.status).phrase}
    if route.status == HTTPStatus.NO_CONTENT:
        return response
    response["content"] = {}
    for content_type in route.media_type, *route.other_media_types:
        described: Json = {"schema": _BYTES}
        if content_type == JSON:
            described = {"schema": schema_of[route.returns]}
        elif content_type == route.media_type == LINES:
            described["x-itemSchema"] = schema_of[route.returns]
        response["content"][content_type.partition(";")[0]] = described
    return response
