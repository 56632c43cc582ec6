"""A real server with streams that are bound to connectors."""

import asyncio
import json

from headrace.language import VOCABULARY
from headrace_broker.broker import Broker
from headrace_engine.engine import Engine
from headrace_engine.storage.sqlite import SqliteStore
from support.server import Server
from support.shell import wait_until
from support.world import document


def as_format_1(bindings):
    """Leave the sources only what format 1 has: a name and a position."""
    bindings.drop("shared")
    bindings.drop("holders")
    for tree in bindings.children.values():
        for key in tree.values.keys() - {"name", "position"}:
            tree.drop(key)


def numbered(*bounds):
    return [b'{"n": %d}' % n for n in range(*bounds)]


class ConnectedServer(Server):
    """A started server with connectors, and ways to declare and inspect their bindings."""

    def __init__(self, shell, **connectors):
        """Each connector is a URL, or a URL and its options."""
        super().__init__(shell)
        self.configure(**connectors)
        self.start()

    def configure(self, **connectors):
        lines = []
        for name, given in connectors.items():
            url, options = (given, {}) if isinstance(given, str) else given
            lines += [f"[connectors.{name}]", f"url = {json.dumps(url)}"]
            lines += [f'options."{key}" = {json.dumps(value)}' for key, value in options.items()]
        self.shell.write("headrace.toml", "\n".join(lines))

    def declare(self, direction, **streams):
        """Each stream is given its connector, or its connector and its topic."""
        elements = ""
        for name, given in streams.items():
            connector, topic = (given, name) if isinstance(given, str) else given
            elements += f'<stream name="{name}" {direction}="{connector}" topic="{topic}"/>'
        self.submit(document("", more=f"<streams>{elements}</streams>"), f"name={direction}")

    def binding(self, stream):
        return next(
            binding
            for binding in self.ok("GET", "/v1/streams")["ties"]
            if binding["stream"] == stream
        )

    def settle(self):
        """Wait until each source is connected, and each sink has delivered all."""
        wait_until(
            lambda: all(
                binding["state"] in ("ok", "gap") and not binding["behind"]
                for binding in self.ok("GET", "/v1/streams")["ties"]
            )
        )

    def stop(self):
        self.process.terminate()
        self.process.wait(30)

    def numbers(self, stream, at_least):
        return [event["n"] for event in self.events(stream, at_least)]

    def gaps(self, stream):
        """What is known of each."""
        return [gap["message"].partition(": ")[2] for gap in self.binding(stream)["gaps"]]

    def reason(self, stream):
        wait_until(lambda: self.binding(stream)["reason"])
        return self.binding(stream)["reason"] or self.reason(stream)

    def refused(self, stream):
        """By the number of each event that is a dead letter: the reason."""
        letters = self("GET", f"/v1/dead-letters?stream={stream}").lines
        found = {letter["record"]["n"]: letter["reason"] for letter in letters}
        assert len(found) == len(letters)
        return found

    def restore(self):
        """Go on from backup.tar, in a new data directory."""
        self.stop()
        assert self.shell("restore", "backup.tar", "--data", "restored").returncode == 0
        return self.start("--data", "restored")

    def edit_state(self, data, edit):
        """Change the bindings' state in the data directory of a server that is stopped."""

        async def go():
            store = SqliteStore(self.shell.folder / data)
            async with Engine.open(store, Broker(), VOCABULARY) as engine:
                edit(await engine.load_tree("ties"))
                await engine.journal.durable()

        asyncio.run(go())
