"""Compaction decodes a bounded amount at once, however well the events compress."""

import pytest

from headrace_engine.log import compaction
from support.alerting import events_of
from support.world import open_node


@pytest.mark.virtual_time
async def test_a_step_of_compaction_ends_at_a_size_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(compaction, "UNPACKED_BYTES_MAX", 30_000)
    monkeypatch.setattr(compaction, "TAIL_ROWS", 6)
    async with open_node(tmp_path, "2026-03-01T00:00Z") as node:
        async with node.engine.compactor.paused():
            for number in range(6):
                await node.streams.publish("s", b'{"n":%d,"t":"%b"}' % (number, b"x" * 20_000))
        await node.engine.compactor.compact_if_due("s")
        assert [segment.stop for segment in node.engine.log.segments.of("s")] == [2, 4, 6]
        assert [event["n"] for event in await events_of(node, "s")] == list(range(6))
