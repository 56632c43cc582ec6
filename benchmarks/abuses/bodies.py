"""Bodies that are too large, malformed or slow to arrive."""

import asyncio
import gzip
import time
from urllib.parse import urlsplit

import aiohttp

from abuses.kit import (
    LINES,
    TOKEN,
    case,
    post,
    refusal_or_receipt,
)


@case
async def arrow_bomb(client, _):
    """An Arrow body of under a kilobyte repeats one long text two million times."""
    import pyarrow as pa

    indices = pa.repeat(pa.scalar(0, pa.int8()), 2_000_000)
    table = pa.table({"site": pa.DictionaryArray.from_arrays(indices, ["x" * 900])})
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    body = sink.getvalue().to_pybytes()
    return await refusal_or_receipt(post(client, body, "application/vnd.apache.arrow.stream"))


@case
async def gzip_bomb(client, _):
    """A body of two megabytes unpacks to two gigabytes."""
    body = gzip.compress(b'{"n":1}\n' * 2**20) * 256
    headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": LINES}
    async with (
        aiohttp.ClientSession(headers=headers | {"Content-Encoding": "gzip"}) as session,
        session.post(f"{client.url}/v1/streams/abused/events", data=body) as response,
    ):
        return response.status == 413, f"{response.status}: {(await response.json())['detail']}"


@case
async def bad_lines(client, _):
    """A million lines of CSV are sent as JSON Lines."""
    body = b"".join(b"%d,%d\n" % (n % 9000, n % 70) for n in range(1_000_000))
    return await refusal_or_receipt(post(client, body))


@case
async def wide_event(client, _):
    """One event has 4,096 fields, and narrow events follow it in the same stream."""
    await client.publish("abused", {"n": 0} | {f"field{n}": 1 for n in range(4095)})
    accepted = 0
    for _ in range(20):
        accepted += (await post(client, b'{"n":1}\n' * 4000))["accepted"]
    return accepted == 80_000, f"{accepted:,} later events stored"


@case
async def slow_uploads(client, _):
    """Sixteen large uploads stall, and another large body must not wait for them."""
    head = (
        f"POST /v1/streams/stalled/events HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer {TOKEN}\r\n"
        f'Content-Type: {LINES}\r\nContent-Length: 1000000\r\n\r\n{{"n":1}}\n'
    )
    writers = []
    for _ in range(16):
        _, writer = await asyncio.open_connection("127.0.0.1", urlsplit(client.url).port)
        writer.write(head.encode())
        writers.append(writer)
    await asyncio.sleep(1)
    slowest_s = 0
    for _ in range(10):
        began = time.monotonic()
        await post(client, b'{"n":1}\n' * 10_000)
        slowest_s = max(slowest_s, time.monotonic() - began)
        await asyncio.sleep(0.2)
    return slowest_s < 1, f"No turn: other large bodies took up to {slowest_s * 1000:,.0f} ms"
