"""The memory that a published body takes while it is decoded, and its reservation for that."""

from contextlib import suppress

from headrace_broker.kit.unpacked_size import TooLargeError
from headrace_broker.memory.transfers import FREE_BYTES, Transfer
from headrace_engine.engine import Engine
from headrace_engine.rows.tables import Table
from headrace_services.formats.arrow import read_body
from headrace_services.formats.records import InputError
from headrace_services.ingest.bodies import ARROW_TYPES

UNPACKED_BYTES_MAX = 256 * 2**20
_UNPACKED_SHARE_MAX = 0.25
"""Of the whole budget."""
_DECODING_COPIES = 3
"""Beside a body there are its lines or its table, the converted columns, and their stored form."""
_USUAL_GROWTH = 2
_USUAL_BYTES = 2**20


def decoding_bytes(body_bytes: int, unpacked_bytes: int = 0) -> int:
    """Return what a body takes until it is stored. Only Arrow has an unpacked size of its own."""
    return body_bytes + _DECODING_COPIES * max(body_bytes, unpacked_bytes)


def bytes_max(body_bytes: int, media_type: str) -> int:
    """Return the most that a body may come to take. A small Arrow body can stand for much."""
    return decoding_bytes(body_bytes, UNPACKED_BYTES_MAX if media_type in ARROW_TYPES else 0)


async def unpack_arrow(engine: Engine, body: bytes, transfer: Transfer) -> tuple[Table, int]:
    """Return a body's table and its size, once there is room to store it. Raises `InputError`.

    The size is known only afterwards. So a body is first tried within the usual size, and only
    one that exceeds it waits for the most that it could need.
    """
    limit_bytes = min(UNPACKED_BYTES_MAX, int(engine.memory.limit_bytes * _UNPACKED_SHARE_MAX))
    usual_bytes = min(_USUAL_BYTES + _USUAL_GROWTH * len(body), limit_bytes)
    with suppress(TooLargeError):
        table, size_bytes = await engine.work(read_body, body, usual_bytes)
        if size_bytes > FREE_BYTES:
            await transfer.grow_to(decoding_bytes(len(body), size_bytes))
        return table, size_bytes

    await transfer.grow_to(decoding_bytes(len(body), limit_bytes))
    try:
        table, size_bytes = await engine.work(read_body, body, limit_bytes)
    except TooLargeError as error:
        hint = ", or raise --memory" if limit_bytes < UNPACKED_BYTES_MAX else ""
        raise InputError(f"{error}; send it in parts{hint}") from None
    transfer.shrink_to(decoding_bytes(len(body), size_bytes))
    return table, size_bytes
