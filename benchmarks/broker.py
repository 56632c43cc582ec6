"""Measure the broker, and print a Markdown table. compare.py runs it: `broker.py READINGS`."""

import asyncio
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import uvloop
from aiohttp import web

import headrace
from headrace_broker.calls import Endpoint
from headrace_broker.endpoint_state import EndpointState
from headrace_broker.load_balancer import LoadBalancer, Selector
from server import COMMAND, HERE, row, started

service = headrace.Service("s")
BATCHES = '<dscl><composition><pipeline from="in" to="out"><invoke service="s" operation="convert"/></pipeline></composition></dscl>'
CALL = '<dscl><composition><invoke service="{}" operation="work" {}/></composition></dscl>'
LOOP = '<dscl><composition><loop while="true"><invoke service="{}" operation="work"/></loop></composition></dscl>'


@service.operation
def convert(rows: pa.Table) -> pa.Table:
    return rows.append_column("kelvin", pc.add(rows["temp"], 273.15))


def batches(readings):
    """`headrace run`, with the function in its own process or in a pool of one host."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "d.xml").write_text(BATCHES)
        pool = json.dumps([COMMAND, "host", "broker:service"])
        Path(folder, "headrace.toml").write_text(f"services.s.pool.command = {pool}")
        env = os.environ | {"PYTHONPATH": str(HERE), "XDG_STATE_HOME": folder}

        def seconds(*more):
            began = time.perf_counter()
            command = [COMMAND, "run", "d.xml", f"--input=in={readings}", *more]
            subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True)
            return time.perf_counter() - began

        rounds = [(seconds("--service=s=broker:service"), seconds()) for _ in range(3)]
    local, hosted = map(statistics.median, zip(*rounds, strict=True))
    with Path(readings).open("rb") as file:
        events = sum(1 for _ in file)
    row(
        f"An Arrow function on {events:,} events, whole process",
        f"hosted {round(events / hosted, -3):,.0f} events/s, in process {round(events / local, -3):,.0f}: {local / hosted:.0%}",
    )


@contextlib.asynccontextmanager
async def endpoint(delay_s):
    """Gives its URL, and an event that its first call sets."""
    called = asyncio.Event()

    async def work(request):
        called.set()
        await asyncio.sleep(delay_s)
        return web.json_response(None)

    app = web.Application()
    app.router.add_post("/work", work)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}", called
    finally:
        await runner.cleanup()


async def percentile_95(client, documents, at_once):
    times, todo = [], itertools.islice(itertools.cycle(documents), 150 + 50 * at_once)

    async def lane():
        for document in todo:
            began = time.perf_counter()
            assert (await client.submit(document, wait="30s"))["state"] == "finished"
            times.append(time.perf_counter() - began)

    await asyncio.gather(*(lane() for _ in range(at_once)))
    return statistics.quantiles(times, n=20)[-1] * 1000


async def one_slow(client):
    """Round robin is the same server, with labels that send each call to the next endpoint."""
    async with contextlib.AsyncExitStack() as stack:
        urls = [(await stack.enter_async_context(endpoint(s)))[0] for s in (0.005, 0.05, 0.005)]
        for at_once in 1, 20:
            name = f"uneven-{at_once}"
            for n, url in enumerate(urls):
                await client.register(name, str(n), url, labels={"n": n})
            chosen = await percentile_95(client, [CALL.format(name, "")], at_once)
            in_turn = [CALL.format(name, f'labels="n={n}"') for n in range(3)]
            row(
                f"Endpoints of 5, 5 and 50 ms, {at_once} at a time: 95th percentile of a run",
                f"{chosen:.1f} ms; round robin {await percentile_95(client, in_turn, at_once):.1f} ms",
            )


async def newcomers(client):
    async with contextlib.AsyncExitStack() as stack:
        await client.register("busy", "old", (await stack.enter_async_context(endpoint(0.005)))[0])
        runs = [await client.submit(LOOP.format("busy")) for _ in range(4)]
        delays = []
        for n in range(20):
            url, called = await stack.enter_async_context(endpoint(0.005))
            began = time.perf_counter()
            await client.register("busy", str(n), url)
            await called.wait()
            delays.append(time.perf_counter() - began)
        for run in runs:
            await client.command(run["id"], "stop", "30s")
    row("From registering to the first call, slowest of 20", f"{max(delays) * 1000:.1f} ms")


def choosing_us(count):
    balancer, selector, calls = LoadBalancer(), Selector(), 200_000
    for n in range(count):
        (target := Endpoint()).address = str(n)
        balancer.add(EndpointState(str(n), target))
    began = time.perf_counter()
    for n in range(calls):
        state = balancer.take(selector, n)
        balancer.succeeded(state, False, n, n + 0.001 * (1 + int(state.name) % 10))
        balancer.release(state)
    return (time.perf_counter() - began) / calls * 1e6


async def served():
    with tempfile.TemporaryDirectory() as data:
        async with started(COMMAND, "serve", "--data", data, "--port") as client:
            await one_slow(client)
            await newcomers(client)


if __name__ == "__main__":
    print("\n| Broker | |\n| --- | --- |")
    batches(sys.argv[1])
    uvloop.run(served())
    row(
        "Choosing among 3, 1,000 and 10,000 endpoints",
        ", ".join(f"{choosing_us(count):.1f}" for count in (3, 1000, 10_000)) + " µs",
    )
