"""Makes a store that has keys in several spellings: `python tests/stored/make_spellings.py VERSION`.

Run it with that release installed. test_spellings.py goes on from where it stops.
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
SPELLINGS = ["2026-01-01 00:00:00", "2026-01-01T00:00:00Z", "2026-01-01T01:00+01:00"]
DIGITS = [2026030108, 2026030160]
"""Epoch seconds of 2034. The first also spells a date and an hour."""
PARTITIONS = {"one": 1, "four": 4}
SUM = '<aggregate name="v">sum(v)</aggregate>'
ALL = '<aggregate name="v">list_sum(list(v))</aggregate>'
DOCUMENT = f"""<dscl name="NAME"><streams><stream name="NAME" partitions="COUNT"/></streams>
  <composition><parallel>
    <pipeline from="NAME">
      <window time="t" size="1m" by="k">{SUM}</window><emit to="NAME_minutes"/>
      <window time="window_start" size="1h" by="k">{SUM}</window><emit to="NAME_hours"/>
    </pipeline>
    <pipeline from="NAME" to="NAME_slides">
      <window time="t" size="2m" slide="1m" by="k">{ALL}</window></pipeline>
    <pipeline from="NAME" to="NAME_sessions"><window time="t" gap="1m" by="k">{SUM}</window></pipeline>
    <pipeline from="NAME" to="NAME_lists"><window time="t" gap="1m" by="k">{ALL}</window></pipeline>
    <pipeline from="NAME" to="NAME_firsts"><dedupe by="k" time="t" within="8s"/></pipeline>
    <pipeline from="NAME" to="NAME_pairs"><join with="NAME_asked" on="k" as="asked"/></pipeline>
    <pipeline from="NAME" to="NAME_near">
      <join with="NAME_asked" on="k" as="asked" time="t" within="1m" type="left"/></pipeline>
    <pipeline from="NAME" to="NAME_revised"><window time="t" size="1m" by="k">{SUM}</window>
      <join with="NAME_asked" on="k" as="asked"/></pipeline>
    <pipeline from="NAME" to="NAME_versions"><derive name="version">'1.1' || zeros</derive>
      <window time="t" size="1h" by="version">{SUM}</window></pipeline>
    <pipeline from="NAME" to="NAME_prices"><derive name="price">1.5::decimal(9, 2)</derive>
      <join with="NAME_asked" on="price" as="asked"/></pipeline>
  </parallel></composition></dscl>"""


def row(spelling, time, v, **more):
    return {"k": SPELLINGS[spelling], "t": f"2026-03-01T00:{time}Z", "v": v, **more}


def lines(events):
    return "".join(json.dumps(event) + "\n" for event in events).encode()


async def make(folder):
    events = [
        *(row(n, f"00:{n + 1}0", 2**n, zeros="0" * n) for n in range(3)),
        *(row(n, f"05:{n + 1}0", 8 * 2**n, zeros="0" * n) for n in range(3)),
    ]
    async with headrace.embed(folder, {}, now=lambda: MADE) as node:
        for name, count in PARTITIONS.items():
            await node.apply(name, DOCUMENT.replace("NAME", name).replace("COUNT", str(count)))
            await node.streams.publish(f"{name}_asked", lines([row(0, "00:15", 1, price=1.5)]))
            await asyncio.sleep(1)
            await node.streams.publish(name, lines(events))
        await node.streams.publish("digits", lines({"t": digits} for digits in DIGITS))
        await asyncio.sleep(3)
    with closing(sqlite3.connect(folder / "headrace.db")) as db:
        db.execute("VACUUM")


if __name__ == "__main__":
    asyncio.run(make(Path(__file__).with_name(f"{sys.argv[1]}-spellings") / "data"))
