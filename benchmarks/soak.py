"""A server under steady, mixed load: is what it holds flat? `soak.py [MINUTES]`, an hour if left out.

Events and runs each come at a quarter of the rate that the server takes them alone: half its load in all.
"""

import asyncio
import itertools
import sys
import tempfile
import time
from pathlib import Path

import duckdb
import uvloop
from wide import hosted

from server import LINES, in_lanes, row

ROWS, SAMPLES = 20_000, 6
STREAMS = "".join(
    f'<stream name="{name}" retain="2m"/>' for name in ("in", "out", "alerts", "dead_letters")
)
PIPELINE = f"""<dscl name="soak"><streams>{STREAMS}</streams><composition><pipeline from="in" to="out">
  <filter where="v > 0"/>
  <window time="ts" size="10s" by="k" retain="1m"><aggregate name="m">max(v)</aggregate></window>
  <invoke service="s" operation="arrow"/>
  <alert name="high" when="m > 99.98 and k = 'k1'" by="k"/>
</pipeline></composition></dscl>"""
CHAIN = """<dscl name="chain"><composition><loop over="range(10)" as="n">
  <invoke service="s" operation="one"><parameter name="v" variable="n"/></invoke></loop></composition></dscl>"""
((EVENTS,),) = duckdb.sql(
    "SELECT string_agg(to_json({id: i, ts: 'NOW', k: 'k' || hash(i) % 1000, v: hash(i, 1) % 10000 / 100}), '\n') "
    f"FROM range({ROWS}) t(i)"
).fetchall()


async def publish(client):
    body = EVENTS.encode().replace(b'"NOW"', b"%d" % (time.time() * 1000))
    await client.request("POST", "streams", "in", "events", body=body, media_type=LINES)


async def submit(client):
    assert (await client.submit(CHAIN, wait="1m"))["state"] == "finished"


async def keep_up(client, act, lanes, seconds, rate=None):
    """How many a second it has done."""
    began, numbers = time.monotonic(), itertools.count()

    async def one(number):
        await asyncio.sleep(began + number / rate - time.monotonic() if rate else 0)
        await act(client)

    await in_lanes(
        lanes, itertools.takewhile(lambda _: time.monotonic() < began + seconds, numbers), one
    )
    return next(numbers) / (time.monotonic() - began)


def megabytes(paths):
    return sum(path.stat().st_size for path in paths if path.is_file()) / 1e6


async def main(seconds, folder):
    async with hosted(folder, "--retain-runs", "2m") as client:
        await client.submit(PIPELINE)
        loads = [(publish, 2), (submit, 50)]
        rates = [await keep_up(client, act, lanes, 5) / 4 for act, lanes in loads]
        print(
            "| Minute | Events/s | Steps/s | Lag | Memory, MiB | Open files | Store, MB | Segments, MB |\n"
            + "| --- " * 8
            + "|"
        )
        for sample in range(1, SAMPLES + 1):
            bodies, runs = await asyncio.gather(
                *(
                    keep_up(client, *load, seconds / SAMPLES, rate)
                    for load, rate in zip(loads, rates, strict=True)
                )
            )
            figures = (
                bodies * ROWS, runs * 10, (await client.run("soak"))["activities"][0]["lag"],
                client.process.memory_info().rss >> 20, client.process.num_fds(),
                megabytes([*folder.glob("headrace.db*"), *folder.glob("tail/*")]), megabytes(folder.glob("segments/*/*.parquet")),
            )  # fmt: skip
            row(
                f"{seconds * sample / SAMPLES / 60:.0f}",
                " | ".join(f"{figure:,.0f}" for figure in figures),
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        uvloop.run(main(60 * float(sys.argv[1] if sys.argv[1:] else 60), Path(scratch)))
