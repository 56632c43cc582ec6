"""Alerts: latency, a storm beside Alertmanager, and what rules cost. compare.py runs it: `alerts.py READINGS`."""

import asyncio
import contextlib
import json
import socket
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import duckdb
import psutil
import uvloop
from stages import measure

from server import COMMAND, WINDOW, row, started

RULE = '<dscl><composition><pipeline from="in"><alert name="a" when="hot" by="k" to="ops"/></pipeline></composition></dscl>'
SECRET = "whsec_" + "A" * 44


class Receiver(asyncio.Protocol):
    """Takes webhooks at next to no cost."""

    def __init__(self, arrivals):
        self.arrivals, self.data = arrivals, b""

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.data += data
        head, found, body = self.data.partition(b"\r\n\r\n")
        if found and len(body) >= int(head.lower().partition(b"content-length: ")[2].split()[0]):
            self.arrivals.append((time.perf_counter(), body))
            self.data = b""
            self.transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")


@contextlib.asynccontextmanager
async def receiving():
    arrivals, loop = [], asyncio.get_running_loop()
    server = await loop.create_server(lambda: Receiver(arrivals), "127.0.0.1", 0, backlog=4096)
    with tempfile.TemporaryDirectory() as folder:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", arrivals, Path(folder)
    server.close()


@contextlib.asynccontextmanager
async def headrace(rule=RULE):
    async with receiving() as (url, arrivals, folder):
        (folder / "c.toml").write_text(f'[channels.ops]\nurl = "{url}"\nsecret = "{SECRET}"')
        options = "--config", folder / "c.toml", "--data", folder / "data", "--port"
        async with started(COMMAND, "serve", *options) as client:
            await client.submit(rule)
            await client.publish("in", [{"k": -1, "hot": True, "sent": 0.0}])
            await arrived(arrivals, 1)
            arrivals.clear()
            yield client, arrivals


async def arrived(arrivals, count):
    async with asyncio.timeout(300):
        while len(arrivals) < count:
            await asyncio.sleep(0.01)
    return arrivals[count - 1][0]


def cpu_s(process):
    spent = process.cpu_times()
    return spent.user + spent.system


async def latency(_):
    """One event in ten changes its key's alert. Each is timed from when it was due to be sent."""
    others = "".join(f'<alert name="r{n}" when="k > {n + 100}" by="k"/>' for n in range(99))
    for title, rule in (
        ("", RULE),
        (", with 99 more rules", RULE.replace("<alert", others + "<alert")),
    ):
        async with headrace(rule) as (client, arrivals):
            sends, began, cpu_before = [], time.perf_counter(), cpu_s(client.process)
            for number in range(10_000):
                await asyncio.sleep(max(0, (due := began + number / 1000) - time.perf_counter()))
                event = {
                    "k": number % 10,
                    "hot": number % 20 == 0,
                    "sent": min(due, time.perf_counter()),
                }
                sends.append(asyncio.create_task(client.publish("in", [event])))
            await asyncio.gather(*sends)
            await arrived(arrivals, 900)
            delays = [at - json.loads(body)["row"]["sent"] for at, body in arrivals]
            cuts = statistics.quantiles(delays[50:], n=100)
            row(
                f"Publish to webhook, at 1,000 events a second{title}",
                f"median {cuts[49] * 1000:.1f} ms, 99th percentile {cuts[98] * 1000:.1f} ms; "
                f"the server used {(cpu_s(client.process) - cpu_before) / 10:.0%} of a core",
            )


async def our_storm(count):
    async with headrace() as (client, arrivals):
        began = time.perf_counter()
        await client.publish("in", [{"k": n, "hot": True} for n in range(count)])
        took = await arrived(arrivals, count) - began
        assert len({json.loads(body)["id"] for _, body in arrivals}) == count
        return took, client.process.memory_info().rss >> 20


async def their_storm(count):
    async with receiving() as (url, arrivals, folder), aiohttp.ClientSession() as session:
        route = {"receiver": "r", "group_by": ["..."], "group_wait": "0s"}
        receivers = [{"name": "r", "webhook_configs": [{"url": url}]}]
        (folder / "c.yml").write_text(json.dumps({"route": route, "receivers": receivers}))
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        options = f"--config.file={folder}/c.yml", f"--storage.path={folder}", "--log.level=error"
        options += f"--web.listen-address={address}", "--cluster.listen-address="

        async def post(keys):
            alerts = [{"labels": {"alertname": "a", "k": str(key)}} for key in keys]
            async with session.post(f"http://{address}/api/v2/alerts", json=alerts) as response:
                response.raise_for_status()

        with psutil.Popen(["prometheus-alertmanager", *options]) as process:
            try:
                await asyncio.sleep(2)
                await post([-1])
                await arrived(arrivals, 1)
                began = time.perf_counter()
                await post(range(count))
                return await arrived(arrivals, count + 1) - began, process.memory_info().rss >> 20
            finally:
                process.kill()


async def storm(_):
    for count, rounds in (10_000, 3), (100_000, 1):
        for name, once in ("Headrace", our_storm), ("Alertmanager", their_storm):
            took, memory = statistics.median_low([await once(count) for _ in range(rounds)])
            row(f"{count:,} alerts, a webhook each: {name}", f"{took:.2f} s, {memory} MiB")


async def cost(readings):
    """The key is a device, of which there are 100,000. About one reading in a thousand is hot."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "devices.jsonl")
        rows = f"read_json('{readings}', timestampformat = 'none')"
        duckdb.sql(
            f"COPY (SELECT *, 'd-' || hash(id) % 100000 AS device FROM {rows}) TO '{source}' (FORMAT json)"
        )
        limits = duckdb.sql(f"SELECT quantile_disc(temp, [0.999, 0.9]) FROM {rows}").fetchall()[0][
            0
        ]

        def rule(number=0, limit=limits[0]):
            return f'<alert name="r{number}" when="temp > {limit + number / 100}" by="device" time="ts"/>'

        base = None
        for title, stages in {
            "The window job": "",
            "With an alert over 100,000 keys": rule(),
            "The same, with one reading in ten hot": rule(limit=limits[1]),
            "With absent over 100,000 keys": '<alert name="a" absent="30m" by="device" time="ts"/>',
            "With a hundred alerts": "".join(map(rule, range(100))),
        }.items():
            seconds, peak = measure(WINDOW.replace("<window", stages + "<window"), source, 5)
            base = base or seconds
            row(title, f"{seconds:.2f} s, {base / seconds:.0%} of its rate; {peak} MiB")


async def main():
    print("\n| Alerts | |\n| --- | --- |")
    for part in latency, storm, cost:
        if part.__name__ in sys.argv[2:] or not sys.argv[2:]:
            await part(Path(sys.argv[1]))


if __name__ == "__main__":
    uvloop.run(main())
