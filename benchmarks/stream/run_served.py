"""The window job on a Headrace server: publish the input, and wait until all of it is compacted.

The publisher is this process, so it shares the machine's cores with the server.
"""

import asyncio
import os
import sys
from pathlib import Path

import uvloop
from common import arguments

sys.path.append(str(Path(__file__).resolve().parents[1]))
from server import COMMAND, TOKEN, WINDOW, publish, serving


async def main(args):
    async with serving(args.state) as client:
        run = (await client.submit(WINDOW))["id"]
        with args.input.open("rb") as file:
            await publish(client, iter(lambda: file.read(4 * 2**20) + file.readline(), b""))
        await client.end("readings")
        read = (await client.run(run, "60s"))["activities"][0]["read"]
        # A query first has the tail of its stream compacted.
        assert await client.query("select count(*) as n from readings") == [{"n": read}]
        env = os.environ | {
            "HEADRACE_URL": f"http://127.0.0.1:{client.port}",
            "HEADRACE_TOKEN": TOKEN,
        }
        command = COMMAND, "query", "from minutes", "-o", args.rows / "rows.jsonl"
        query = await asyncio.create_subprocess_exec(*command, env=env)
        assert await query.wait() == 0


if __name__ == "__main__":
    uvloop.run(main(arguments(__doc__)))
