"""What the tests of alerts and channels share."""

import asyncio
import json
import socket
from datetime import datetime

import headrace
from headrace_engine.virtual_time import VirtualTimeLoop
from support.server import Server
from support.world import document

NASTY = 'x"\r\nBcc: evil@example.org\r\n<!channel> <b>@everyone</b> [a](http://e) =?utf-8?b?aGk=?='


class SystemClock:
    """A clock that can be wrong, for nodes that run one after another in virtual time."""

    def __init__(self, folder, start="2026-03-01T12:00:30Z"):
        self.folder, self.wrong_s = folder, 0
        self._origin, self._elapsed = datetime.fromisoformat(start).timestamp(), 0.0

    def true(self):
        return self._origin + asyncio.get_running_loop().time()

    def now(self):
        return self.true() + self.wrong_s

    def run(self, scenario):
        """Start a node, and run a coroutine function of it."""

        async def main():
            async with headrace.embed(self.folder / "data", now=self.now) as node:
                return await scenario(node)

        with asyncio.Runner(loop_factory=lambda: VirtualTimeLoop(self._elapsed)) as runner:
            try:
                return runner.run(main())
            finally:
                self._elapsed = runner.get_loop().time()


async def publish(node, *rows, stream="in", then_s=1):
    await node.streams.publish(stream, "".join(json.dumps(row) + "\n" for row in rows).encode())
    await asyncio.sleep(then_s)


async def events_of(node, stream="alerts"):
    if stream not in node.engine.heads.values:
        return []
    return [
        json.loads(line) async for part in node.streams.read(stream) for line in part.splitlines()
    ]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def rule(to="ops", more=""):
    channels = f'to="{to}"' if to else ""
    alert = f'<alert name="hot" when="v > 0" by="k" message="{{k}} is at {{v}}" {channels}/>'
    return document(f'<pipeline from="in">{alert}</pipeline>', more=more)


def configured(**urls):
    return "".join(f'[channels.{name}]\nurl = "{url}"\n' for name, url in urls.items())


def serving(shell, config, text=None):
    shell.write("headrace.toml", config)
    server = Server(shell).start()
    server.submit(text or rule())
    return server


def channel(server, name="ops"):
    return next(c for c in server.ok("GET", "/v1/channels")["channels"] if c["name"] == name)
