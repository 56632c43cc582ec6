"""Makes a store whose state is keyed by times and decimals: `python tests/stored/make_keys.py VERSION`.

Run it with that release installed. test_keys.py goes on from where it stops.
"""

import asyncio
import json
import sqlite3
import sys
from contextlib import closing
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import pyarrow as pa

import headrace

MADE = datetime.fromisoformat("2026-03-01T00:10Z").timestamp()
KEYS = {
    "text": [f"2026-02-0{day}T09:00:00+01:00" for day in (1, 2, 3)],
    "typed": [datetime.fromisoformat(f"2026-02-0{day}T0{day // 3}:00Z") for day in (1, 2, 3)],
    "decimal": [Decimal("1.50"), Decimal("7.00"), Decimal("20.25")],
}
SUM = '<aggregate name="v">sum(v)</aggregate>'
KEYED = f"""<dscl name="KIND"><streams><stream name="KIND" partitions="4"/></streams>
  <composition><parallel>
    <pipeline from="KIND">
      <window time="t" size="1m" by="k" lateness="0s">{SUM}</window><emit to="KIND_minutes"/>
      <window time="window_start" size="1h" by="k">{SUM}</window><emit to="KIND_hours"/>
    </pipeline>
    <pipeline from="KIND" to="KIND_sessions"><window time="t" gap="1h" by="k">{SUM}</window></pipeline>
    <pipeline from="KIND" to="KIND_firsts"><dedupe by="k"/></pipeline>
    <pipeline from="KIND" to="KIND_rows">
      <alert name="high" when="v > 5" by="k"/><alert name="silent" absent="30s" by="k"/>
      <previous of="v" by="k" as="last"/><mine using="scale" of="v" by="k"/>
    </pipeline>
    <pipeline from="KIND" to="KIND_pairs"><join with="KIND_asked" on="k" as="asked"/></pipeline>
    <pipeline from="KIND_asked" to="KIND_found"><lookup from="KIND" on="k" as="found"/></pipeline>
  </parallel></composition></dscl>"""
LOOKALIKES = """<dscl name="lookalikes"><composition><parallel>
  <pipeline from="ids" to="new_ids"><alert name="twice" when="v > 5" by="k"/><dedupe by="k"/></pipeline>
  <pipeline from="ids"><derive name="k">(v / 2)::decimal(9, 2)</derive>
    <alert name="cast" when="t like '%00:10Z'" by="k"/></pipeline>
  <pipeline from="ids" to="prices"><derive name="price">(v / 2)::decimal(9, 2)</derive></pipeline>
  <pipeline from="prices"><alert name="dear" when="v > 5" by="price"/></pipeline>
  <pipeline from="beats"><alert name="quiet" absent="1m" by="k" time="t"/></pipeline>
</parallel></composition></dscl>"""
ONE_TIME = ["2026-02-01T08:00Z", "2026-02-01T09:00+01:00"]
ALIVE = ["2026-02-02T08:00Z", "2026-02-02T09:00+01:00"]


def rows(keys, time, v):
    return [{"k": key, "t": f"2026-03-01T00:{time}Z", "v": v} for key in keys]


def lines(events):
    return "".join(json.dumps(event) + "\n" for event in events).encode()


async def publish(node, stream, events):
    table = pa.Table.from_pylist(events)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    await node.streams.publish(
        stream, sink.getvalue().to_pybytes(), "application/vnd.apache.arrow.stream"
    )


async def make(folder):
    async with headrace.embed(folder, {}, now=lambda: MADE) as node:
        await node.apply("lookalikes", LOOKALIKES)
        await node.streams.publish("ids", lines(rows(["1.10", *ONE_TIME], "00:10", 9)))
        beats = rows(ONE_TIME, "00:10", 0) + rows(ALIVE, "09:50", 0)
        await node.streams.publish("beats", lines(beats))
        for kind, keys in KEYS.items():
            await node.apply(kind, KEYED.replace("KIND", kind))
            await publish(node, kind, rows(keys, "00:10", 1) + rows(keys, "01:10", 9))
        await asyncio.sleep(8)
    with closing(sqlite3.connect(folder / "headrace.db")) as db:
        db.execute("VACUUM")


if __name__ == "__main__":
    asyncio.run(make(Path(__file__).with_name(f"{sys.argv[1]}-keys") / "data"))
