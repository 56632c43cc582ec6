"""Receives the bodies of requests, within one budget of memory for all of them.

A body counts by the bytes that have arrived, and then at its unpacked size, until its request has
been handled. While the budget is short, the server stops reading, and TCP holds the sender back. A
small body does not count, so commands and single events never wait.
"""

import asyncio
import io

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from headrace.api import codings
from headrace.node.errors import RequestError
from headrace_broker.memory.reservations import Pool, Reservation
from headrace_engine.engine import Engine

BODY_BYTES_MAX = 64 * 2**20
TRANSFER_TIMEOUT_S = 30
_SMALL_BYTES = 2**16
"""This is less than what aiohttp buffers for a connection anyway."""


def reservation_for(request: web.Request, pool: Pool) -> Reservation:
    """Return a reservation that holds nothing yet, and has room for a body and its unpacking."""
    bytes_max = request.content_length or BODY_BYTES_MAX
    if "Content-Encoding" in request.headers:
        bytes_max += BODY_BYTES_MAX
    return Reservation(pool, bytes_max)


async def read(request: web.Request, reservation: Reservation, engine: Engine) -> bytes:
    """Return a request's body, with its content codings undone."""
    applied = codings.parse(request.headers.getall("Content-Encoding", ()))
    content = request.content
    try:
        if content.is_eof() and content.total_bytes <= _SMALL_BYTES:
            body = content.read_nowait()
        else:
            body = await _receive(request, reservation)
    except TimeoutError:
        raise RequestError(
            f"the body took over {TRANSFER_TIMEOUT_S} s to arrive; send it in parts"
        ) from None
    except (HttpProcessingError, web.RequestPayloadError) as error:
        raise RequestError(f"the body is wrong: {error}") from None
    return await _unpack(body, applied, reservation, engine) if applied else body


async def _receive(request: web.Request, reservation: Reservation) -> bytes:
    """Read a body as it arrives. The time spent waiting for the budget is not the sender's."""
    now = asyncio.get_running_loop().time
    body = io.BytesIO()  # Unlike a bytearray, it becomes bytes without a copy.
    async with asyncio.timeout(TRANSFER_TIMEOUT_S) as timeout:
        while part := await request.content.readany():
            size_bytes = body.tell() + len(part)
            if size_bytes > BODY_BYTES_MAX:
                raise web.HTTPRequestEntityTooLarge(BODY_BYTES_MAX)
            if size_bytes > _SMALL_BYTES:
                left_s = (timeout.when() or 0) - now()
                timeout.reschedule(None)
                await reservation.take(size_bytes - reservation.held_bytes)
                timeout.reschedule(now() + left_s)
            body.write(part)
    return body.getvalue()


async def _unpack(
    body: bytes, applied: list[str], reservation: Reservation, engine: Engine
) -> bytes:
    """Undo a body's codings. Its size is known only afterwards, so the most is held meanwhile."""
    if len(body) <= _SMALL_BYTES:
        try:
            return codings.unpack(body, applied, _SMALL_BYTES)
        except web.HTTPRequestEntityTooLarge:
            pass
    await reservation.take(BODY_BYTES_MAX)
    body = await reservation.covering(engine.work(codings.unpack, body, applied, BODY_BYTES_MAX))
    reservation.settle(len(body))
    return body
