"""An embedded node whose stream `out` has a sink, and copies of its data directory."""

import asyncio
import json
import shutil
import sqlite3
import time
from contextlib import aclosing, closing

import pyarrow as pa

import headrace
from headrace.cli import maintenance
from headrace_engine.log.batches import EncodedBatch
from headrace_engine.rows import tables
from headrace_engine.storage import backup
from headrace_engine.storage.segment_store import SegmentStore
from headrace_engine.storage.sqlite import SqliteStore
from headrace_engine.virtual_time import VirtualTimeLoop
from support.brokers import free_port
from support.world import document

WINDOWS = """<pipeline from="in" to="out"><window time="t" size="1m" by="k" lateness="0s" idle="1h">
    <aggregate name="n">sum(v)</aggregate></window><filter where="n &lt; 1000"/></pipeline>"""


def reading(minute, v, k="a"):
    return {"t": f"2026-03-01T00:{minute:02d}:00Z", "k": k, "v": v}


def numbered(*numbers):
    return [{"n": n} for n in numbers]


class Session:
    """What a test does with a running node: publish, wait for the sink, and read dead letters."""

    def __init__(self, node):
        self.node = node

    @property
    def sink(self):
        return self.node.streams.connectors.listing()[0]

    @property
    def incidents(self):
        return [incident.name for incident in self.node.engine.incidents]

    async def wait_for(self, ready):
        deadline = time.monotonic() + 30
        while not ready():
            assert time.monotonic() < deadline, self.sink
            await asyncio.sleep(0.01)

    async def publish(self, events, stream="out"):
        if isinstance(events, pa.Table):
            # A stage or a service may give a stream more types than publishing admits.
            self.node.engine.log[stream].append(EncodedBatch.of(tables.stamped(events, 0)))
        else:
            body = "".join(json.dumps(event) + "\n" for event in events)
            await self.node.streams.publish(stream, body.encode())

    async def deliver(self, events=(), stream="out", emits=0):
        """Publish, and wait for the sink. `emits`: how many events a pipeline makes of these."""
        head = self.node.engine.log["out"].head
        size = head.end_offset + emits
        if len(events):
            await self.publish(events, stream)
        await self.wait_for(lambda: head.end_offset >= size and self.sink["behind"] == 0)
        await self.wait_for(lambda: self.sink["state"] == "ok")

    async def letters(self):
        batches = self.node.streams.dead_letters.batches(None, None, ())
        return [letter async for batch in batches for letter in batch]


class Site:
    """A data directory and a configuration, whose document binds a stream to the connector `far`.

    Each call starts a node on a new event loop, runs `scenario(session)`, and stops the node.
    Time is virtual if the sink is a file.
    """

    def __init__(self, folder, url, composition="", table="out", stream="out"):
        self.folder = folder
        streams = f'<streams><stream name="{stream}" sink="far" table="{table}"/></streams>'
        self.document = document(composition, more=streams).replace("<dscl>", '<dscl name="d">')
        self.loop = None if "://" in url else VirtualTimeLoop
        self.connect(url)

    def connect(self, url):
        """With None, the operator names no connector."""
        text = f'connectors.far.url = "{url}"' if url else ""
        (self.folder / "headrace.toml").write_text(text)

    def __call__(self, scenario, data="data"):
        async def main():
            is_new = not (self.folder / data).exists()
            settings = headrace.Settings(self.folder / "headrace.toml", reserve_bytes=1)
            async with headrace.embed(self.folder / data, None, settings) as node:
                if is_new:
                    await node.apply("d", self.document)
                return await scenario(Session(node))

        with asyncio.Runner(loop_factory=self.loop) as runner:
            return runner.run(main())

    def deliver(self, *batches, data="data", **options):
        """Deliver each batch in turn, and give the dead letters."""

        async def scenario(session):
            for events in batches or [[]]:
                await session.deliver(events, **options)
            self.incidents = session.incidents
            return await session.letters()

        return self(scenario, data)

    def hold_back(self, events, url):
        """Store events while the sink's other side is away."""

        async def scenario(session):
            await session.publish(events)

        self.connect(f"postgresql://127.0.0.1:{free_port()}/nothing")
        self(scenario)
        self.connect(url)

    def copy(self, name, data="data"):
        shutil.copytree(self.folder / data, self.folder / name)

    def back_up(self):
        """Of a store that is too small to have segments."""
        data = self.folder / "data"
        copy = self.folder / "backup.db"

        async def copy_database():
            async with aclosing(SqliteStore(data, is_owner=False)) as store:
                await store.copy_to(copy)

        copy.unlink(missing_ok=True)
        asyncio.run(copy_database())
        chunks = backup.archive(copy, SegmentStore(str(data), "."), [])
        (self.folder / "backup.tar").write_bytes(b"".join(chunks))

    def restore(self, name):
        asyncio.run(
            maintenance.restore(self.folder / "backup.tar", self.folder / name, None, False)
        )

    def make_format_1(self, **values):
        """Leave the sink only the entries that format 1 has, and set some. Gives its name."""
        kept = "name", "delivered", "claimed", "rewrites"
        with closing(sqlite3.connect(self.folder / "data/headrace.db")) as db, db:
            entries = dict(db.execute("SELECT key, value FROM entries WHERE owner = 'ties'"))
            (prefix,) = (key.removesuffix("name") for key in entries if key.endswith("\x1fname"))
            for key in entries:
                is_newer = key.startswith(prefix) and key.removeprefix(prefix) not in kept
                if is_newer or key.startswith("holders"):
                    db.execute("DELETE FROM entries WHERE owner = 'ties' AND key = ?", [key])
            for key, value in values.items():
                entry = prefix + key, json.dumps(value).encode()
                db.execute("REPLACE INTO entries VALUES ('ties', ?, ?)", entry)
        return json.loads(entries[prefix + "name"])
