"""Carries connections to a loopback port: `wire.py PORT`. Freeze it, and they go silent."""

import asyncio
import sys
from contextlib import closing, suppress


async def pour(reader, writer):
    with closing(writer), suppress(OSError):
        while part := await reader.read(2**16):
            writer.write(part)
            await writer.drain()


async def carry(near_reader, near_writer):
    with closing(near_writer), suppress(OSError):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", int(sys.argv[1]))
        await asyncio.gather(pour(near_reader, far_writer), pour(far_reader, near_writer))


async def main():
    server = await asyncio.start_server(carry, "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


asyncio.run(main())
