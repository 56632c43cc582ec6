"""What each release has stored opens whole, and its work goes on."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest

import headrace
from headrace.api.tokens import Tokens
from headrace_engine.questions import Question
from stored.make import lines
from support.world import open_node

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/headrace.db"))


def test_there_is_one():
    assert RELEASES


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
@pytest.mark.virtual_time
async def test_a_release_s_data_opens_and_goes_on(tmp_path, release):
    shutil.copytree(release, tmp_path / "data")
    undone = []

    service = headrace.Service("s")

    @service.operation
    async def undo(x):
        undone.append(x)

    async with open_node(tmp_path, "2026-03-01T00:20Z", {"s": service}) as node:

        async def ask(question):
            return json.loads(
                b"".join([part async for part in node.warehouse.answer(question, "json")])
            )["rows"]

        assert [(a["name"], a["key"]) for a in node.alerts.listing(None, 9)["alerts"]] == [
            ("high", {"k": "b"})
        ]
        assert [t["name"] for t in Tokens(await node.engine.load_tree("tokens"), "").listing()] == [
            "reader"
        ]
        assert node.documents.listing()[0]["next_turn"].startswith("2026-03-01T03:00")
        assert [
            d["record"]
            async for some in node.streams.dead_letters.batches(None, None, ())
            for d in some
        ] == ["torn"]

        await node.streams.publish("in", lines((4, "01:20", "a", 3)) + b"torn\n", key="once")
        await node.streams.publish(
            "in", lines((1, "00:10", "a", 1), (5, "00:30", "b", 1), (6, "01:30", "a", 4))
        )
        await node.streams.publish("other", b'{"id": 3, "w": 6}\n')
        for stream in "in", "other":
            await node.streams.end(stream)
        await node.signal("saga", "go")
        assert [(await node.run(name, 60))["state"] for name in ("streams", "saga")] == [
            "finished"
        ] * 2
        await asyncio.sleep(1)

        assert (undone, node.alerts.listing(None, 9)["alerts"]) == (["seat 7"], [])
        assert await ask(Question("select k, s, revision from sums order by k, window_start")) == [
            ["a", 1, 0],
            ["a", 15, 0],
            ["b", 19, 1],
        ]
        assert await ask(Question("select m from pairs")) == [[4]]
        assert await ask(Question(cube="c", by=("k",))) == [["a", 11], ["b", 10]]
