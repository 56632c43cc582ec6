"""Receives the bodies of requests, within one budget of memory for all of them.

A body counts by the bytes that have arrived, and then by what its unpacking and decoding take, until
its request has been handled. While the pool is full, the server stops reading, and TCP holds the
sender back. A small body does not count, so commands and single events never wait.
"""

import asyncio
import io
from contextlib import suppress

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from headrace.api import codings
from headrace.node.errors import RequestError
from headrace_broker.memory.budget import MemoryBudget
from headrace_broker.memory.transfers import FREE_BYTES, Transfer
from headrace_engine.engine import Engine
from headrace_services.ingest import body_memory

BODY_BYTES_MAX = 64 * 2**20
TRANSFER_TIMEOUT_S = 30
SMALL_BODY_BYTES = 2**20


def transfer_for(request: web.Request, memory: MemoryBudget, is_publish: bool) -> Transfer:
    """Return a reservation that holds nothing yet, and has room for all that a body may take."""
    sent_bytes = request.content_length or BODY_BYTES_MAX
    is_packed = "Content-Encoding" in request.headers
    if is_publish:
        body_bytes = BODY_BYTES_MAX if is_packed else sent_bytes
        bytes_max = body_memory.bytes_max(body_bytes, request.content_type)
        is_likely_small = (request.content_length or 0) <= SMALL_BODY_BYTES
        return Transfer(memory, bytes_max, can_be_refused=True, is_likely_small=is_likely_small)
    return Transfer(memory, sent_bytes + BODY_BYTES_MAX if is_packed else sent_bytes)


async def read(request: web.Request, transfer: Transfer, engine: Engine) -> bytes:
    """Return a request's body, with its content codings undone."""
    applied = codings.parse(request.headers.getall("Content-Encoding", ()))
    content = request.content
    try:
        if content.is_eof() and content.total_bytes <= FREE_BYTES:
            body = content.read_nowait()
        else:
            body = await _receive(request, transfer)
    except TimeoutError:
        raise RequestError(
            f"the body took over {TRANSFER_TIMEOUT_S} s to arrive; send it in parts"
        ) from None
    except (HttpProcessingError, web.RequestPayloadError) as error:
        raise RequestError(f"the body is wrong: {error}") from None
    return await _unpack(body, applied, transfer, engine) if applied else body


async def _receive(request: web.Request, transfer: Transfer) -> bytes:
    """Read a body as it arrives. The time spent waiting for the budget is not the sender's."""
    now = asyncio.get_running_loop().time
    body = io.BytesIO()  # Unlike a bytearray, it becomes bytes without a copy.
    async with asyncio.timeout(TRANSFER_TIMEOUT_S) as timeout:
        while part := await request.content.readany():
            size_bytes = body.tell() + len(part)
            if size_bytes > BODY_BYTES_MAX:
                raise web.HTTPRequestEntityTooLarge(BODY_BYTES_MAX)
            if size_bytes > FREE_BYTES:
                left_s = (timeout.when() or 0) - now()
                timeout.reschedule(None)
                if size_bytes > SMALL_BODY_BYTES:
                    await transfer.become_large()
                await transfer.grow_to(size_bytes)
                timeout.reschedule(now() + left_s)
            body.write(part)
    return body.getvalue()


async def _unpack(body: bytes, applied: list[str], transfer: Transfer, engine: Engine) -> bytes:
    """Undo a body's codings. Its size is known only afterwards, so ever larger limits are tried."""
    if len(body) <= FREE_BYTES:
        with suppress(web.HTTPRequestEntityTooLarge):
            return codings.unpack(body, applied, FREE_BYTES)

    async def unpack_within(bytes_max: int) -> bytes:
        await transfer.grow_to(len(body) + bytes_max)
        unpacked = await transfer.covering(engine.work(codings.unpack, body, applied, bytes_max))
        transfer.shrink_to(len(unpacked))
        return unpacked

    if len(body) <= SMALL_BODY_BYTES:
        with suppress(web.HTTPRequestEntityTooLarge):
            return await unpack_within(2 * SMALL_BODY_BYTES)
    return await unpack_within(BODY_BYTES_MAX)
