"""State that a release has keyed by times and decimals goes on, in whichever way its keys now come."""

import asyncio
import json
import shutil
from decimal import Decimal
from pathlib import Path

import pytest

from headrace_engine.questions import Question
from stored.make_keys import ALIVE, KEYS, ONE_TIME, lines, rows
from support.world import open_node

STORE = Path(__file__).with_name("0.1.0-keys") / "data"
RESPELT = {
    "text": [f"2026-02-0{day}T08:00Z" for day in (1, 2, 3)],
    "typed": ["2026-02-01", "2026-02-02T01:00+01:00", "20260203T010000Z"],
    "decimal": [1.5, 7, 20.25],
}
"""The values of `KEYS`, as JSON brings them."""


async def ask(node, sql):
    parts = [part async for part in node.warehouse.answer(Question(sql), "json")]
    return json.loads(b"".join(parts), parse_float=Decimal)["rows"]


def firing(node, name):
    return [
        alert["key"].get("k")
        for alert in node.alerts.listing(None, 99)["alerts"]
        if alert["name"] == name
    ]


@pytest.mark.virtual_time
async def test_each_keyed_stage_finds_its_state(tmp_path):
    shutil.copytree(STORE, tmp_path / "data")
    async with open_node(tmp_path, "2026-03-01T00:11Z") as node:
        assert len(firing(node, "high")) == 9
        for kind, keys in RESPELT.items():
            await node.streams.publish(f"{kind}_asked", lines(rows(keys, "01:10", 0)))
        await asyncio.sleep(1)

    # The aliases are stored, and the keys come after a restart.
    async with open_node(tmp_path, "2026-03-01T00:12Z") as node:
        for kind, keys in RESPELT.items():
            await node.streams.publish(kind, lines(rows(keys, "00:20", 2) + rows(keys, "01:20", 4)))
        await asyncio.sleep(1)
        assert firing(node, "high") == []
        await asyncio.sleep(40)
        assert len(firing(node, "silent")) == 9

        for kind in KEYS:
            for stream in kind, f"{kind}_asked":
                await node.streams.end(stream)
            assert (await node.run(kind, 60))["state"] == "finished"
            answers = {
                "minutes": f"select list(v order by v) from {kind}_minutes",
                "hours": f"select list(v) from {kind}_hours",
                "sessions": f"select list(v) from {kind}_sessions",
                "firsts": f"select list(v) from {kind}_firsts",
                "previous": f"select list(last) from {kind}_rows where v = 2",
                "scored": f"select count(score) from {kind}_rows where v = 2",
                "pairs": f"select list(v order by v) from {kind}_pairs",
                "found": f"select list(found.v) from {kind}_found",
            }
            (found,) = await ask(
                node, "select " + ", ".join(f"({sql})" for sql in answers.values())
            )
            assert dict(zip(answers, found, strict=True)) == {
                "minutes": [3] * 3 + [13] * 3,
                "hours": [16] * 3,
                "sessions": [16] * 3,
                "firsts": [1] * 3,
                "previous": [9] * 3,
                "scored": 3,
                "pairs": [1] * 3 + [2] * 3 + [4] * 3 + [9] * 3,
                "found": [9] * 3,
            }, kind


@pytest.mark.virtual_time
async def test_a_stored_text_is_not_the_number_that_it_looks_like(tmp_path):
    shutil.copytree(STORE, tmp_path / "data")
    async with open_node(tmp_path, "2026-03-01T00:11Z") as node:
        await node.streams.publish("ids", lines(rows([1.1], "00:20", 0)))
        await asyncio.sleep(1)
        assert "1.10" in firing(node, "twice")
        assert await ask(node, "select count(*) from new_ids where v = 0") == [[1]]
        await node.streams.publish("ids", lines(rows(["1.10"], "00:20", 0)))
        await asyncio.sleep(1)
        assert "1.10" not in firing(node, "twice")


@pytest.mark.virtual_time
async def test_a_stored_decimal_is_that_number(tmp_path):
    shutil.copytree(STORE, tmp_path / "data")
    async with open_node(tmp_path, "2026-03-01T00:11Z") as node:
        assert len(firing(node, "dear")) == len(firing(node, "cast")) == 1
        await node.streams.publish("prices", lines([{"price": 4.5, "v": 0}]))
        await asyncio.sleep(1)
        assert firing(node, "dear") == []
        await node.streams.publish("ids", lines(rows(["a"], "00:20", 9)))
        await asyncio.sleep(1)
        assert firing(node, "cast") == []


@pytest.mark.virtual_time
@pytest.mark.parametrize("spelling", [ONE_TIME[0], "2026-02-01 08:00:00"])
async def test_one_row_resolves_the_alerts_of_all_spellings_of_its_key(tmp_path, spelling):
    shutil.copytree(STORE, tmp_path / "data")
    async with open_node(tmp_path, "2026-03-01T00:10:01Z") as node:
        assert (len(firing(node, "twice")), len(firing(node, "quiet"))) == (3, 2)
        await node.streams.publish("ids", lines(rows(["a"], "00:20", 0)))
        await node.streams.publish("beats", lines(rows(ALIVE[:1], "10:00", 0)))
        await asyncio.sleep(1)

    async with open_node(tmp_path, "2026-03-01T00:10:03Z") as node:
        await node.streams.publish("ids", lines(rows([spelling], "00:20", 0)))
        for time in "10:30", "11:10":  # The other spelling of ALIVE would now be silent.
            await node.streams.publish("beats", lines(rows([spelling, ALIVE[0]], time, 0)))
        await asyncio.sleep(1)
        assert (firing(node, "twice"), firing(node, "quiet")) == (["1.10"], [])
