"""A damaged log file, or events that expire under a reader, never go unmentioned."""

import asyncio
import errno
import json
import os

import pytest

from headrace.cli import maintenance
from headrace_engine.storage import log_files
from headrace_engine.storage.log_cleaner import LINGER_S
from headrace_engine.tasks import Scope
from headrace_engine.workflow.lifecycle import ConflictError
from support.faults import read_events
from support.world import open_node

pytestmark = pytest.mark.virtual_time

START = "2026-03-01T00:00Z"


async def test_the_cleaner_reports_a_damaged_file_once_and_cleans_the_others(tmp_path):
    data = tmp_path / "data"
    for quiet in "lost", "kept":  # Each start begins a new file.
        async with open_node(tmp_path, START) as node:
            await node.streams.publish("busy", b'{"n": 0}\n')
            await node.streams.publish(quiet, b'{"n": 1}\n')
    damaged, sound = sorted(data.glob("tail/*.batches"))
    os.truncate(damaged, damaged.read_bytes().index(b'[["busy"') + 200)

    async with open_node(tmp_path, START) as node:
        engine = node.engine
        await engine.compactor.move("busy", await engine.log.batches("busy", 0, 2, 2**20), 2)
        await asyncio.sleep(LINGER_S + 10)
        (incident,) = [each for each in engine.incidents if "stream" not in each.key]
        assert incident.name == "headrace.segment-damaged"
        assert incident.key == {"segment": f"tail/{damaged.name}"}
        assert damaged.name in incident.message
        assert "run `headrace verify`" in incident.message
        assert (damaged.exists(), sound.exists()) == (True, False)

        engine.incidents.close(incident.id)
        await asyncio.sleep(LINGER_S + 10)
        assert incident.key not in [each.key for each in engine.incidents]

    await maintenance.verify_directory(data, set_aside=True)
    async with open_node(tmp_path, START) as node:
        await asyncio.sleep(10)
        assert not damaged.exists()
        assert await read_events(node, "kept") == [{"n": 1}]


@pytest.mark.parametrize(("number", "reports"), [(errno.EIO, 1), (errno.ENOSPC, 0)])
async def test_the_cleaner_reports_a_lasting_io_error_and_keeps_trying(
    tmp_path, monkeypatch, number, reports
):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    async with open_node(tmp_path, START) as node:
        await node.streams.publish("busy", b'{"n": 0}\n')
    (file,) = tmp_path.glob("data/tail/*.batches")

    async with open_node(tmp_path, START) as node:
        engine = node.engine
        with monkeypatch.context() as patch:
            patch.setattr(log_files, "delete", fail)
            await engine.compactor.move("busy", await engine.log.batches("busy", 0, 1, 2**20), 1)
            await asyncio.sleep(LINGER_S + 100)
        found = [(each.name, each.key) for each in engine.incidents]
        assert found == [("headrace.segment-damaged", {"segment": f"tail/{file.name}"})] * reports
        assert all(os.strerror(number) in each.message for each in engine.incidents)
        await asyncio.sleep(100)
        assert not file.exists()


@pytest.mark.parametrize("follows", [False, True])
async def test_a_read_breaks_off_where_events_have_expired_under_it(tmp_path, follows):
    async with open_node(tmp_path, START) as node:
        for name in "abcd":  # A read gives one schema at a time.
            await node.streams.publish("s", b'{"%s": 1}\n' % name.encode())
        node.engine.log["s"].expire_before(1)
        parts = node.streams.read("s", follow=Scope() if follows else None)
        assert await anext(parts) == b""
        assert json.loads(await anext(parts)) == {"b": 1}

        node.engine.log["s"].expire_before(3)
        with pytest.raises(ConflictError, match=r"from offset 2 .* expired .* from offset 3"):
            await anext(parts)
        assert await read_events(node, "s") == [{"d": 1}]
