"""Work that kills the server."""

import asyncio
import os
import subprocess
import sys

from abuses.kit import case, document

STAGE = '''
import os, signal

from headrace.stages import Machine, StatefulStage


class Fatal(StatefulStage, kw_only=True, tag="fatal"):
    """Kills the process at its first batch."""

    def machine(self, state):
        return Killing()


class Killing(Machine):
    def step(self, batch, moment):
        os.kill(os.getpid(), signal.SIGKILL)
'''
DOCUMENT = document(
    "abuser", '<wait for="1s"/><pipeline from="abused" to="abuser"><fatal/></pipeline>'
)
LIFE = f"""
import asyncio, headrace

async def main():
    async with headrace.embed("data") as node:
        if not node.documents.listing():
            await node.streams.publish("abused", b'{{"n": 1}}')
            await node.apply("abuser", {DOCUMENT!r})
        await asyncio.sleep(15)

asyncio.run(main())
"""


def die_twice(folder):
    """Install a stage that kills the process, and let it. Return the server's further environment."""
    (folder / "fatal.py").write_text(STAGE)
    package = folder / "fatal-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: fatal\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[headrace.stages]\nfatal = fatal:Fatal\n")
    env = {"PYTHONPATH": str(folder)}
    for _ in range(2):
        subprocess.run([sys.executable, "-c", LIFE], cwd=folder, env=os.environ | env, check=False)
    return env


@case
async def crash_loop(client, data):
    """A batch has killed the process twice, and this is the third start."""
    for _ in range(50):
        async for alert in client.tail("alerts"):
            if alert["name"] == "headrace.crash-loop":
                run = await client.request("GET", "runs", "abuser")
                return run["state"] == "stopped", f"An alert: {run['error']['message']}"
        await asyncio.sleep(0.2)
    return False, "no alert"


crash_loop.prepare = die_twice
