"""A sink that a restore makes repeat events says so."""

import asyncio
import shutil

import pytest

from headrace.cli import maintenance
from support.catalog import doc
from support.operations.commands import back_up
from support.operations.outside import Files
from support.world import live, read_lines


@pytest.mark.parametrize("path", ["out.jsonl", "out-*.jsonl"])
@pytest.mark.parametrize("delivers_after_backup", [True, False])
def test_a_file_sink_reports_a_restore_only_if_it_repeats_lines(
    tmp_path, path, delivers_after_backup
):
    files = Files(tmp_path)
    files.config.write_text(files.config.read_text().replace("out.jsonl", path))
    streams = '<stream name="in" source="in"/><stream name="out" sink="out"/>'

    async def before(node):
        await node.apply("d", doc('<pipeline from="in" to="out"/>', streams, "d"))
        files.append("in", 1)
        await asyncio.sleep(15)
        await back_up(node, tmp_path / "backup.tar")
        if delivers_after_backup:
            files.append("in", 1)
            await asyncio.sleep(15)

    async def after(node):
        if not delivers_after_backup:
            files.append("in", 1)
        await asyncio.sleep(15)
        delivered = sorted(row["n"] for file in tmp_path.glob(path) for row in read_lines(file))
        incidents = [(one.name, one.row) for one in node.engine.incidents]
        if delivers_after_backup:
            assert (delivered, incidents) == ([0, 1, 1], [("headrace.sink-repeat", {"first": 1})])
        else:
            assert (delivered, incidents) == ([0, 1], [])
        for incident in node.engine.incidents:
            node.engine.incidents.close(incident.id)

    async def after_restart(node):
        files.append("in", 1)
        await asyncio.sleep(15)
        assert list(node.engine.incidents) == []

    live(tmp_path, "2026-03-01T00:00Z", before, config=files.config)
    shutil.rmtree(tmp_path / "data")
    asyncio.run(maintenance.restore(tmp_path / "backup.tar", tmp_path / "data", None, False))
    live(tmp_path, "2026-03-01T01:00Z", after, config=files.config)
    live(tmp_path, "2026-03-01T02:00Z", after_restart, config=files.config)
