"""Storage, queries and cubes on a server. compare.py runs it: `warehouse.py READINGS`."""

import asyncio
import statistics
import sys
import tempfile
import time
from pathlib import Path

import duckdb
import uvloop

from server import COMMAND, LINES, in_lanes, row, started, timed

DOCUMENT = """<dscl><streams><cube name="c" from="readings">
  <dimension levels="site sensor"/><dimension time="ts"/>
  <measure name="n">count(*)</measure><measure name="mean">avg(temp)</measure><measure name="top">max(temp)</measure>
</cube></streams><composition><pipeline from="readings"><analyse cube="c" by="site hour"/></pipeline></composition></dscl>"""
QUERIES = {
    "Group by sensor": "select sensor, count(*), avg(temp) from readings group by 1",
    "Filter and count": "select count(*) from readings where temp > 30 and humidity < 40",
    "Top ten": "from readings order by temp desc limit 10",
    "The cube's cells, by a scan": """select site, date_trunc('hour', ts::timestamp), count(*), avg(temp), max(temp)
        from readings group by all""",
}
NO_COMPACTION = """
import sys, headrace_engine.log.compaction as c, headrace.cli.main
c.TAIL_ROWS = c.TAIL_BATCHES = c.TAIL_BYTES = c.TAIL_UNPACKED_BYTES = 2**62
headrace.cli.main.main()
"""


async def ingest(client, readings):
    """How many events each body had, and the seconds for all."""
    counts = []

    async def publish(body):
        receipt = await client.request(
            "POST", "streams", "readings", "events", body=body, media_type=LINES
        )
        counts.append(receipt["accepted"])

    with readings.open("rb") as file:
        bodies = iter(lambda: file.read(4 * 2**20) + file.readline(), b"")
        return counts, await timed(in_lanes(2, bodies, publish))


async def median_ms(ask, rounds=5):
    return 1000 * statistics.median([await timed(ask()) for _ in range(rounds)])


async def main(readings):
    print("\n| Warehouse | |\n| --- | --- |")
    with tempfile.TemporaryDirectory() as data:
        async with started(
            sys.executable, "-c", NO_COMPACTION, "serve", "--data", data, "--port"
        ) as client:
            counts, plain_s = await ingest(client, readings)
    with tempfile.TemporaryDirectory() as data:
        async with started(COMMAND, "serve", "--data", data, "--port") as client:
            await client.submit(DOCUMENT)
            began = time.perf_counter()
            await ingest(client, readings)
            events = sum(counts)
            assert (await client.cube("c"))[0]["n"] == events
            full_s = time.perf_counter() - began
            row(
                f"Publishing {events:,} events, until compacted and in a cube",
                f"{round(events / full_s, -3):,.0f} a second; with neither, {round(events / plain_s, -3):,.0f}",
            )
            await asyncio.sleep(2)
            size = sum(path.stat().st_size for path in Path(data).rglob("*") if path.is_file())
            row(
                "The data directory",
                f"{size / 1e6:.0f} MB, {size / readings.stat().st_size:.0%} of the JSON",
            )
            with tempfile.TemporaryDirectory() as folder:
                db = duckdb.connect()
                db.execute(f"""
                    COPY (SELECT COLUMNS(lambda c: c[1] <> '_') FROM '{data}/segments/readings/*.parquet')
                    TO '{folder}/bare.parquet' (COMPRESSION zstd);
                    CREATE VIEW readings AS FROM '{folder}/bare.parquet'
                """)
                for name, sql in QUERIES.items():
                    ours = await median_ms(lambda sql=sql: client.query(sql))
                    bare = await median_ms(
                        lambda sql=sql: asyncio.to_thread(lambda: db.execute(sql).fetchall())
                    )
                    row(name, f"{ours:.0f} ms; bare DuckDB {bare:.0f} ms")

            async def after_an_event(stream, ask):
                await client.publish(
                    stream, {"site": "a", "sensor": "a", "temp": 1.5, "ts": "2026-01-01T00:00:00Z"}
                )
                return await timed(ask())

            for name, stream, ask in (
                ("The same from the cube", "readings", lambda: client.cube("c", "site", "hour")),
                (
                    "A query on a small stream",
                    "small",
                    lambda: client.query("select count(*) from small"),
                ),
            ):
                times = [await after_an_event(stream, ask) for _ in range(21)]
                row(f"{name}, after a new event", f"{1000 * statistics.median(times):.1f} ms")


if __name__ == "__main__":
    uvloop.run(main(Path(sys.argv[1])))
