"""Of what a release has kept under several spellings of a key, the right one goes on."""

import asyncio
import shutil
from pathlib import Path

import pytest

from stored.make_last_values import DAYS, lines, price, row
from stored.test_keys import ask
from support.world import open_node

STORE = Path(__file__).with_name("0.1.0-last-values") / "data"
EXPECTED = {
    "select list(found.v) from looked_up": [500] * 3,
    "select list(before) from before where v = 4": [70] * 3,
    "select list(round(z * z)::int) from scaled where v = 4": [8] * 3,
    "select count(*) from firsts": 2,
}
"""A filter has kept 500 from `<previous>`. The model with most points has mean 2 and variance 0.5."""


@pytest.mark.virtual_time
async def test_the_newest_value_and_the_model_that_has_learnt_most_go_on(tmp_path):
    shutil.copytree(STORE, tmp_path / "data")
    async with open_node(tmp_path, "2026-03-01T00:10:01Z") as node:
        await node.streams.publish("asked", lines(row(day, 0, 0) for day in DAYS))
        await asyncio.sleep(1)
        await node.streams.publish("in", lines(row(day, 1, 4) for day in DAYS))
        await node.streams.publish("prices", lines([price(3, 11), price(2, 41)]))
        for stream in "asked", "in", "prices":
            await node.streams.end(stream)
        assert (await node.run("last", 60))["state"] == "finished"
        (found,) = await ask(node, f"select {', '.join(f'({sql})' for sql in EXPECTED)}")
        assert dict(zip(EXPECTED, found, strict=True)) == EXPECTED
