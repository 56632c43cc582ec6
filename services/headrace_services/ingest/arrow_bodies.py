"""Unpacks published Arrow, in which a small body can stand for a very large table."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from headrace_broker.kit.unpacked_size import TooLargeError
from headrace_broker.memory.reservations import Pool, Reservation
from headrace_engine.engine import Engine
from headrace_engine.rows.tables import Table
from headrace_services.formats.arrow import read_body
from headrace_services.formats.records import InputError

UNPACKED_BYTES_MAX = 256 * 2**20
_FREE_GROWTH = 2
_FREE_BYTES = 2**20


class ArrowBodies:
    """Limits the unpacked size of each Arrow body, and of all that are being stored at once.

    A body that unpacks to little more than its own size has been counted as an upload. Any other
    waits for its share of a budget, before it is unpacked.
    """

    def __init__(self) -> None:
        self._budget = Pool(UNPACKED_BYTES_MAX * 3 // 2, bool)

    async def store[T](
        self, engine: Engine, body: bytes, submit: Callable[[Table, int], Awaitable[T]]
    ) -> T:
        """Give a body's table and its unpacked size to `submit`. Raises `InputError`."""
        free_bytes = min(_FREE_BYTES + _FREE_GROWTH * len(body), UNPACKED_BYTES_MAX)
        with suppress(TooLargeError):
            return await submit(*await engine.work(read_body, body, free_bytes))

        with Reservation(self._budget, UNPACKED_BYTES_MAX) as reservation:
            await reservation.take(UNPACKED_BYTES_MAX)
            reading = engine.work(read_body, body, UNPACKED_BYTES_MAX)
            try:
                table, size_bytes = await reservation.covering(reading)
            except TooLargeError as error:
                raise InputError(f"{error}; send it in parts") from None
            reservation.settle(size_bytes)
            return await reservation.covering(submit(table, size_bytes))
