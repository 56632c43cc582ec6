"""Uploads share one budget of bytes, in which a slow upload holds only what it has sent."""

import asyncio
import gzip
import random
import socket
from contextlib import ExitStack

import pytest

from headrace_broker.memory.budget import MemoryBudget
from headrace_broker.memory.reservations import Reservation
from support.server import TOKEN

LINES = "application/x-ndjson"


def test_stalled_uploads_hold_up_no_other_publisher(server):
    head = (
        f"POST /v1/streams/slow/events HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n"
        f"Content-Type: {LINES}\r\nContent-Length: {64 * 2**20}\r\n\r\n"
    )
    body = b'{"a":1}\n' * 20_000
    with ExitStack() as stack:
        stalled = [
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            for _ in range(8)
        ]
        for connection in stalled:
            connection.sendall(head.encode() + body)
        path = "/v1/streams/s/events"
        assert server.ok("POST", path, body, Content_Type=LINES)["accepted"] == 20_000
        # Each holds 64 MiB while it is unpacked, so these would hang if that were not released.
        for _ in range(5):
            packed = gzip.compress(body)
            receipt = server.ok("POST", path, packed, Content_Type=LINES, Content_Encoding="gzip")
            assert receipt["accepted"] == 20_000
        for connection in stalled:  # None has had to time out to make room.
            with pytest.raises(BlockingIOError):
                connection.recv(1, socket.MSG_DONTWAIT)


@pytest.mark.virtual_time
async def test_uploads_that_together_exceed_the_budget_all_finish_within_it():
    draw = random.Random(1)
    pool = MemoryBudget(400).transfers
    held = []

    async def upload(size):
        with Reservation(pool, draw.choice([size, 60])) as reservation:
            for _ in range(size):
                await reservation.take(1)
                held.append(pool.held_bytes)
                await asyncio.sleep(draw.random())

    async with asyncio.timeout(10_000):
        await asyncio.gather(*(upload(draw.randint(1, 60)) for _ in range(40)))
    assert 90 < max(held) <= pool.size_bytes == 100
    assert pool.held_bytes == 0


@pytest.mark.virtual_time
async def test_a_body_counts_until_it_is_stored_even_if_its_sender_has_left():
    pool = MemoryBudget(400).transfers

    async def request():
        with Reservation(pool, 60) as reservation:
            await reservation.take(60)
            await reservation.covering(asyncio.sleep(10))

    task = asyncio.create_task(request())
    await asyncio.sleep(1)
    task.cancel()
    await asyncio.sleep(1)
    assert pool.held_bytes == 60
    await asyncio.sleep(10)
    assert pool.held_bytes == 0
