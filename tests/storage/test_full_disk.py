"""A server on a disk with no room at all stays up, starts again, answers reads and deletes."""

import asyncio
import errno
import os
import resource
import sqlite3
import sys
from contextlib import closing, contextmanager
from urllib.request import Request, urlopen

import pytest

from headrace.node.errors import NoRoomError
from headrace_engine.storage import StoreFullError
from headrace_engine.storage.directory import DATABASE, SPARE_FILE
from headrace_engine.storage.full_disk import SPARE_BYTES
from headrace_engine.storage.sqlite_write import Writer
from support.catalog import doc, numbers, publish
from support.server import TOKEN, Server
from support.shell import wait_until
from support.world import open_node

START = "2026-03-01T00:00Z"


@contextmanager
def no_room_for_events(monkeypatch, until=lambda: False):
    """Let each append to a log file write a little and then fail, as on a disk that is full."""
    write = os.pwritev

    def write_a_little(handle, buffers, position):
        if until():
            return write(handle, buffers, position)
        write(handle, buffers[:1], position)
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwritev", write_a_little)
        yield


@pytest.mark.virtual_time
async def test_the_spare_file_makes_room_and_comes_back(tmp_path, monkeypatch):
    spare = tmp_path / "data" / SPARE_FILE
    async with open_node(tmp_path, START) as node:
        await asyncio.sleep(1)
        assert spare.stat().st_size == SPARE_BYTES
        with no_room_for_events(monkeypatch, until=lambda: not spare.exists()):
            await publish(node, "in", 1)
        assert not spare.exists()
        await asyncio.sleep(61)
        assert spare.stat().st_size == SPARE_BYTES


@pytest.mark.virtual_time
async def test_a_commit_waits_for_room_while_reads_and_deleting_go_on(tmp_path, monkeypatch):
    async with open_node(tmp_path, START, retain_runs_s=10) as node:
        await publish(node, "in", 1)
        old = await node.submit(doc("", "", "old"))
        await asyncio.sleep(1)
        with no_room_for_events(monkeypatch):
            unanswered = asyncio.create_task(publish(node, "other", 1))
            await asyncio.sleep(1)
            async with asyncio.timeout(1):
                assert await numbers(node, "in") == [0]
                assert (await node.run(old["id"]))["state"] == "finished"
                with pytest.raises(NoRoomError):
                    await publish(node, "in", 3)
            await asyncio.sleep(25)
            assert (await node.queries.listing(None, None, None, 10))["runs"] == []
            assert not unanswered.done()
        await unanswered
        assert list(node.engine.incidents) == []
    async with open_node(tmp_path, START) as node:
        assert (await numbers(node, "in"), await numbers(node, "other")) == ([0], [0])


@pytest.mark.virtual_time
async def test_events_that_are_written_but_not_committed_leave_no_trace(tmp_path, monkeypatch):
    def no_room(self):
        error = sqlite3.OperationalError("database or disk is full")
        error.sqlite_errorname = "SQLITE_FULL"
        raise error

    with pytest.raises(StoreFullError):  # It is stopped while it is stalled.
        async with open_node(tmp_path, START) as node:
            await publish(node, "in", 1)
            monkeypatch.setattr(Writer, "commit", no_room)
            unanswered = asyncio.create_task(publish(node, "in", 2))
            await asyncio.sleep(5)
    unanswered.cancel()
    monkeypatch.undo()
    (file,) = (tmp_path / "data" / "tail").iterdir()
    with closing(sqlite3.connect(tmp_path / "data" / DATABASE)) as db:
        assert db.execute("SELECT size FROM log_files").fetchall() == [(file.stat().st_size,)]
    async with open_node(tmp_path, START) as node:
        assert await numbers(node, "in") == [0]


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_server_starts_on_a_full_disk_and_goes_on_when_there_is_room(shell):
    server = Server(shell).start()
    server.publish("in", [{"n": 1}])
    done = server.submit(doc("", "", "done"), "wait=5s")
    server.submit(doc('<pipeline from="in" to="out"/>', "", "copy"))
    assert server.events("out", 1) == [{"n": 1}]
    server.process.kill()
    server.process.wait()

    # SQLite's index of its log fits in this limit, and the end of that log lies beyond it.
    full = 2**15, resource.RLIM_INFINITY
    server.log.write_bytes(bytes(full[0]))
    with server.log.open("a") as log:
        process = shell.start(
            *("serve", "--port", server.port),
            stderr=log,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, full),
        )
    wait_until(lambda: process.poll() is not None or is_refusing_events(server))
    assert server.run(done)["state"] == "finished"
    assert server.events("in") == [{"n": 1}]

    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    wait_until(lambda: is_refusing_events(server) is False)
    server.publish("in", [{"n": 2}])
    assert server.events("out", 2) == [{"n": 1}, {"n": 2}]


def is_refusing_events(server):
    """A request that has come before the first commit failed waits with it, and is given up."""
    request = Request(f"{server.url}/metrics", headers={"Authorization": f"Bearer {TOKEN}"})
    try:
        with urlopen(request, timeout=1) as response:
            metrics = response.read().decode()
    except OSError:
        return None
    return "headrace_disk_low 1.0" in metrics
