"""Makes a store with a last value or a model for each spelling of a key.

Run `python tests/stored/make_last_values.py VERSION` with that release installed.
test_last_values.py goes on from where it stops.
"""

import asyncio
import json
import sqlite3
import sys
from contextlib import closing
from datetime import datetime
from pathlib import Path

import headrace

MADE = datetime.fromisoformat("2026-03-01T00:10Z").timestamp()
SPELLINGS = ["2026-01-0{} 00:00:00", "2026-01-0{}T00:00:00Z", "2026-01-0{}T01:00+01:00"]
DAYS = 1, 2, 3
"""Each is a key. The spellings take turns at being its newest, and its most frequent."""
DOCUMENT = """<dscl name="last"><streams><stream name="in" partitions="2"/></streams>
  <composition><parallel>
    <pipeline from="asked" to="looked_up"><lookup from="in" on="k" as="found"/></pipeline>
    <pipeline from="in" to="before"><filter where="v &lt; 100"/>
      <previous of="v" by="k" as="before"/></pipeline>
    <pipeline from="in" to="scaled"><mine using="scale" of="v" by="k" as="z"/></pipeline>
    <pipeline from="prices" to="firsts">
      <condition><when test="places = 2"><derive name="price">1.5::decimal(9, 2)</derive></when>
        <otherwise><derive name="price">1.5::decimal(9, 3)</derive></otherwise></condition>
      <dedupe by="price" time="t" within="8s"/></pipeline>
  </parallel></composition></dscl>"""


def row(day, spelling, v):
    return {"k": SPELLINGS[(day + spelling) % 3].format(day), "v": v}


def price(places, second):
    return {"places": places, "t": f"2026-03-01T00:00:{second}Z"}


def lines(events):
    return "".join(json.dumps(event) + "\n" for event in events).encode()


async def make(folder):
    history = [(0, 1), (0, 2), (0, 2), (0, 3), (0, 2), (1, 50), (1, 60), (2, 70), (1, 500)]
    async with headrace.embed(folder, {}, now=lambda: MADE) as node:
        await node.apply("last", DOCUMENT)
        await node.streams.publish("in", lines(row(day, *each) for each in history for day in DAYS))
        for places, second in (2, 10), (3, 40):
            await node.streams.publish("prices", lines([price(places, second)]))
            await asyncio.sleep(2)
    with closing(sqlite3.connect(folder / "headrace.db")) as db:
        db.execute("VACUUM")


if __name__ == "__main__":
    asyncio.run(make(Path(__file__).with_name(f"{sys.argv[1]}-last-values") / "data"))
