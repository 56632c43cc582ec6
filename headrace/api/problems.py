"""Turning errors into problem responses (RFC 9457), each with a status and a stable code.

A client decides by the `code` of a problem, and shows its `detail` to people. The status and the
code of an exception come from the nearest of its classes in `_KINDS`. An exception that has a
`code` attribute, on its class or on itself, gives that code instead. So a new refusal needs only a
subclass with a code:

    class AlreadyRunningError(ConflictError):
        code = "already_running"

Codes are part of the API. Add new ones freely, but never change one.
"""

from collections.abc import Sequence
from http import HTTPStatus
from typing import NamedTuple

import msgspec
from aiohttp import web

from headrace.api.declare import MediaTypeError
from headrace.node.errors import NoRoomError, RequestError
from headrace.schemas.problems import ProblemDetails
from headrace_broker.memory.transfers import MemoryShortError
from headrace_dscl.errors import DocumentError, InvalidError, Problem
from headrace_engine.runtime.change import LossError
from headrace_engine.runtime.scheduler import UnknownError
from headrace_engine.storage import StoreError
from headrace_engine.workflow.lifecycle import ConflictError
from headrace_services.formats.records import InputError


class _Kind(NamedTuple):
    """How the API reports one class of exception."""

    status: int
    code: str


_KINDS: dict[type[Exception], _Kind] = {
    RequestError: _Kind(400, "invalid_request"),
    InputError: _Kind(400, "unreadable_input"),
    InvalidError: _Kind(400, "invalid_value"),
    DocumentError: _Kind(400, "invalid_document"),
    ConnectionError: _Kind(400, "connection_failed"),
    TimeoutError: _Kind(400, "timed_out"),
    UnknownError: _Kind(404, "not_found"),
    ConflictError: _Kind(409, "conflict"),
    LossError: _Kind(409, "state_would_be_lost"),
    MediaTypeError: _Kind(415, "unsupported_media_type"),
    StoreError: _Kind(503, "store_unavailable"),
    MemoryShortError: _Kind(503, MemoryShortError.code),
    NoRoomError: _Kind(507, "disk_full"),
}

EXPECTED_ERRORS = tuple(_KINDS)
"""The exceptions that `from_error` accepts. Any other exception is a fault in Headrace."""


def response(status: int, code: str, detail: str, problems: Sequence[Problem] = ()) -> web.Response:
    """Return a problem response. `problems` are those of a faulty document."""
    body = ProblemDetails(
        type="about:blank",
        title=HTTPStatus(status).phrase,
        status=status,
        code=code,
        detail=detail.encode(errors="replace").decode(),  # JSON cannot hold a lone surrogate.
    )
    if problems:
        body["problems"] = list(problems)
    return web.Response(
        status=status, body=msgspec.json.encode(body), content_type="application/problem+json"
    )


def from_error(error: Exception) -> web.Response:
    """Return the response for an exception that is one of `EXPECTED_ERRORS`."""
    kind = next(_KINDS[base] for base in type(error).__mro__ if base in _KINDS)
    own_code = getattr(error, "code", None)
    code = own_code if isinstance(own_code, str) else kind.code

    detail = str(error)
    if isinstance(error, DocumentError):
        return response(kind.status, code, detail, error.problems)
    if isinstance(error, InvalidError):
        detail += f"; {error.hint}"
    if isinstance(error, LossError):
        detail += "; to let it start empty, and forget what it has seen, give --reset that id"
    refusal = response(kind.status, code, detail)
    if isinstance(error, MemoryShortError):
        refusal.headers["Retry-After"] = str(error.retry_after_s)
    return refusal


def unauthorised() -> web.Response:
    refusal = response(
        401, "unauthorised", "this needs a valid token, as in Authorization: Bearer …"
    )
    refusal.headers["WWW-Authenticate"] = "Bearer"
    return refusal


def method_not_allowed(method: str, allowed: set[str]) -> web.Response:
    listed = ", ".join(sorted(allowed))
    refusal = response(405, "method_not_allowed", f"this path takes {listed}, and not {method}")
    refusal.headers["Allow"] = listed
    return refusal
