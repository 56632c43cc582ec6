"""State that a release has kept for one key under several spellings goes on as that of one key."""

import asyncio
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from headrace_engine.storage import migrations
from stored.make_spellings import DIGITS, MADE, PARTITIONS, lines, row
from stored.test_keys import ask
from support.world import open_node

STORE = Path(__file__).with_name("0.1.0-spellings") / "data"
EXPECTED = {
    "select list(v order by v) from NAME_minutes": [1 + 2 + 4 + 64, 8 + 16 + 32 + 128],
    "select list(v) from NAME_hours": [255],
    "select list(v order by v) from NAME_slides": [71, 71, 184, 184],
    "select list(v order by v) from NAME_sessions": [71, 184],
    "select list(v order by v) from NAME_lists": [71, 184],
    "select list(v order by v) from NAME_firsts": [1, 2, 4, 8, 16, 32],
    "select list(v order by v) from NAME_pairs where asked.v = 1": [2**n for n in range(8)],
    "select list(v order by v) from NAME_pairs where asked.v = 2": [2**n for n in range(8)],
    "select list(v order by v) from NAME_near where asked.v = 1": [1, 2, 4, 64],
    "select list(v order by v) from NAME_near where asked.v = 2": [8, 16, 32, 128],
    "select count(*) from NAME_near where asked is null": 0,
    "select list(v order by v) from NAME_revised": [71, 71, 184, 184],
    "select list(v order by version) from NAME_versions": [1 + 8 + 64 + 128, 2 + 16, 4 + 32],
    "select count(*) from NAME_prices": 16,
}
"""0.1.0 has closed the minute with 1, 2 and 4, and has 8, 16 and 32 open, each in its own spelling."""


@pytest.mark.virtual_time
async def test_windows_joins_and_dedupes_unite_the_spellings_of_a_key(tmp_path):
    shutil.copytree(STORE, tmp_path / "data")
    async with open_node(tmp_path, "2026-03-01T00:10:01Z") as node:
        for name in PARTITIONS:
            await node.streams.publish(name, lines([row(1, "05:12", 128, zeros="")]))
        await asyncio.sleep(1)

    async with open_node(tmp_path, "2026-03-01T00:10:03Z") as node:
        for name in PARTITIONS:
            await node.streams.publish(f"{name}_asked", lines([row(2, "05:40", 2, price=1.5)]))
            await node.streams.publish(name, lines([row(0, "00:22", 64, zeros="")]))
        await asyncio.sleep(1)
        for name in PARTITIONS:
            for stream in name, f"{name}_asked":
                await node.streams.end(stream)
            assert (await node.run(name, 60))["state"] == "finished"
            queries = ", ".join(f"({sql})" for sql in EXPECTED).replace("NAME", name)
            (found,) = await ask(node, f"select {queries}")
            assert dict(zip(EXPECTED, found, strict=True)) == EXPECTED, name


@pytest.mark.virtual_time
async def test_stored_seconds_that_spell_a_date_read_as_they_did(tmp_path, monkeypatch):
    upgraded_ns = int(MADE + 60) * 10**9
    monkeypatch.setattr(migrations, "time", SimpleNamespace(time_ns=lambda: upgraded_ns))
    shutil.copytree(STORE, tmp_path / "data")
    async with open_node(tmp_path, "2026-03-01T00:12Z") as node:
        await node.streams.publish("digits", lines([{"t": DIGITS[0]}]))
        await node.streams.end("digits")
        counting = """<dscl><composition><pipeline from="digits" to="counts">
          <window time="t" size="1h"><aggregate name="n">count(*)</aggregate></window>
        </pipeline></composition></dscl>"""
        await node.apply("counting", counting)
        assert (await node.run("counting", 60))["state"] == "finished"
        assert await ask(node, "select year(window_start), n from counts") == [[2034, 2]]
        assert await ask(node, "select count(*) from dead_letters") == [[1]]
