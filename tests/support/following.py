"""A file source on a real store, polled by hand, and the real logrotate."""

import os
import shutil
import subprocess
import time
from contextlib import AsyncExitStack

from headrace.language import VOCABULARY
from headrace_broker.broker import Broker
from headrace_engine.engine import Engine
from headrace_engine.rows import jsonrows
from headrace_engine.storage.sqlite import SqliteStore
from headrace_engine.tasks import task_group
from headrace_services.connectors.files.source import Follower
from headrace_services.connectors.kinds import Connector, ConnectorConfig
from headrace_services.connectors.source_context import SourceTaskContext
from headrace_services.ingest.stream_writer import StreamWriter
from support.shell import needs


class Clock:
    """Stands in for the module `time`, so that a test can make files seem older."""

    def __init__(self):
        self.ahead_s = 0.0

    def time(self):
        return time.time() + self.ahead_s

    def time_ns(self):
        """What is stored does not move with `ahead_s`, as the files' own times do not."""
        return time.time_ns()


class Source:
    """A file source that a test polls, stops and restores."""

    def __init__(self, folder, url, clock, **options):
        self._folder, self._clock = folder, clock
        self._connector = Connector(ConnectorConfig(url, options), folder)
        self._stack = None
        self.error = ""
        self.restored_at = None

    async def start(self):
        self._stack = AsyncExitStack()
        opening = Engine.open(SqliteStore(self._folder / "data"), Broker(), VOCABULARY)
        self.engine = engine = await self._stack.enter_async_context(opening)
        tasks = await self._stack.enter_async_context(task_group())
        stream_writer = StreamWriter(engine, "s", await engine.load_tree("fields"), tasks)
        self.tree = await engine.load_tree("source")
        self._context = SourceTaskContext(
            engine, "s", self._connector, "s", self.tree, "", stream_writer, False
        )
        self._context.restored_at = self.restored_at
        self._context.report = lambda error: setattr(self, "error", error)
        self._follower = None

    async def stop(self):
        if self._stack:
            if self._follower:
                self._follower.close()
            await self.engine.journal.durable()
            await self._stack.aclose()
            self._stack = None

    async def poll(self, after_s=None):
        """Poll once, when the files have aged that much more."""
        if not self._stack:
            await self.start()
        self._follower = self._follower or Follower(self._context)
        self._clock.ahead_s = after_s or 0.0
        await self._follower.poll()

    async def settle(self, after_s=2):
        for _ in range(3):
            await self.poll(after_s)

    async def back_up(self):
        await self.stop()
        shutil.copytree(self._folder / "data", self._folder / "backup")

    async def restore(self):
        await self.stop()
        shutil.rmtree(self._folder / "data")
        shutil.copytree(self._folder / "backup", self._folder / "data")
        self.restored_at = time.time()

    async def rows(self, stream="s"):
        await self.engine.journal.durable()
        log, found = self.engine.log[stream], []
        while len(found) < log.head.end_offset:
            found += jsonrows.padded_records(await log.read(len(found)))
        return found

    async def numbers(self):
        assert [letter["record"] for letter in await self.rows("dead_letters")] == []
        return [row["n"] for row in await self.rows()]

    @property
    def gaps(self):
        return [incident.message for incident in self.engine.incidents]


def logrotate(log, *directives):
    needs(shutil.which("logrotate"), "logrotate")
    home = log.parent.parent
    lines = "\n".join(["rotate 9", "missingok", *directives])
    (home / "rotate.conf").write_text(f"{log} {{\n{lines}\n}}\n")
    (home / "rotate.conf").chmod(0o644)
    command = ["logrotate", "--force", "--state", home / "rotate.state", home / "rotate.conf"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def tick():
    """Let the file system's coarse clock move on."""
    time.sleep(0.005)


class Writer:
    """A program that logs numbered lines, through a handle that it keeps open."""

    def __init__(self, path, appends=True, banner=False):
        self.path, self.count = path, 0
        self._flags = os.O_WRONLY | os.O_CREAT | (os.O_APPEND if appends else 0)
        self._banner = banner
        self._rest = b""
        self.banners = 0
        self._handle = None
        self.reopen()

    def reopen(self):
        self.close()
        self._handle = os.open(self.path, self._flags)
        if not os.lseek(self._handle, 0, os.SEEK_END) and not self._rest:
            if self.path.suffix == ".csv":
                os.write(self._handle, b"pad,n\n")
            if self._banner:
                os.write(self._handle, self._line(-1, 2000))
                self.banners += 1

    def _line(self, number, padding=1):
        form = "%s,%d\n" if self.path.suffix == ".csv" else '{"pad": "%s", "n": %d}\n'
        return (form % ("x" * padding, number)).encode()

    def write(self, count=1, held_back=0):
        """Finish the last line and add more, but for some bytes."""
        data = self._rest + b"".join(self._line(100 + self.count + n) for n in range(count))
        self.count += count
        cut = len(data) - held_back
        os.write(self._handle, data[:cut])
        self._rest = data[cut:]

    @property
    def numbers(self):
        return list(range(100, 100 + self.count))

    def close(self):
        if self._handle is not None:
            os.close(self._handle)
        self._handle = None
