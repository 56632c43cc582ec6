"""Measure `headrace serve`, and print a Markdown table. compare.py runs it: `server.py READINGS`.

The load comes from this process, so it shares the machine's cores with the server.
"""

import asyncio
import contextlib
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import psutil
import uvloop

import headrace

HERE = Path(__file__).resolve().parent
COMMAND = str(Path(sys.executable).with_name("headrace"))
WINDOW = (HERE.parent / "examples/window.xml").read_text()
WAIT = '<dscl name="w"><composition><wait signal="go" timeout="30d"/></composition></dscl>'
LINES = "application/x-ndjson"
TOKEN = "benchmark"


def row(name, value):
    print(f"| {name} | {value} |", flush=True)


@contextlib.asynccontextmanager
async def started(*command):
    """A server that takes its port as the last argument, once it answers."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = os.environ | {"HEADRACE_TOKEN": TOKEN}
    with psutil.Popen(
        [*map(str, command), str(port)], env=env, stderr=subprocess.DEVNULL
    ) as process:
        try:
            async with headrace.Client(f"http://127.0.0.1:{port}", TOKEN) as client:
                while True:
                    try:
                        await client.request("GET", "streams")
                    except aiohttp.ClientConnectorError:
                        assert process.poll() is None, "the server did not start"
                        await asyncio.sleep(0.01)
                        continue
                    except headrace.ApiError:
                        pass  # The bare server has no such route.
                    break
                client.process, client.port = process, port
                yield client
        finally:
            process.kill()


def serving(data, *options):
    return started(COMMAND, "serve", "--data", data, *options, "--port")


async def timed(awaitable):
    began = time.perf_counter()
    await awaitable
    return time.perf_counter() - began


async def in_lanes(count, items, act):
    async def lane():
        for item in items:
            await act(item)

    await asyncio.gather(*(lane() for _ in range(count)))


async def hammer(port, path, body, seconds=4):
    """Requests a second from 100 connections, by a client that costs next to nothing."""
    head = f"POST {path} HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer {TOKEN}\r\nContent-Type: {LINES}\r\n"
    request, end = (
        f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body,
        time.perf_counter() + seconds,
    )

    async def connection():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        count = 0
        while time.perf_counter() < end:
            writer.write(request)
            assert (await reader.readuntil(b"}")).startswith(b"HTTP/1.1 200")
            count += 1
        writer.close()
        return count

    return sum(await asyncio.gather(*(connection() for _ in range(100)))) / seconds


def bodies_of(readings):
    with readings.open("rb") as file:
        return [b"".join(lines) for lines in iter(lambda: file.readlines(4 * 2**20), [])]


async def publish(client, bodies):
    path = "streams", "readings", "events"
    await in_lanes(
        2, iter(bodies), lambda body: client.request("POST", *path, body=body, media_type=LINES)
    )


async def window_rate(client, bodies):
    run = (await client.submit(WINDOW))["id"]
    began = time.perf_counter()
    await publish(client, bodies)
    await client.end("readings")
    read = (await client.run(run, "60s"))["activities"][0]["read"]
    rate = read / (time.perf_counter() - began)
    # Bodies may overtake each other, and their windows are then revised.
    assert await client.query("select sum(n) as n from minutes") == [{"n": 1_960_090}]
    return round(rate, -3)


async def batches(data, readings):
    bodies = bodies_of(readings)
    async with serving(data) as client:
        row(
            "The window job, in bodies of 4 MiB",
            f"{await window_rate(client, bodies):,.0f} events/s",
        )
    async with serving(data / "loaded") as client:
        run, loading = (
            (await client.submit(WINDOW))["id"],
            asyncio.create_task(publish(client, bodies)),
        )
        answers, stops = [], []
        while not loading.done():
            await asyncio.sleep(0.1)
            answers.append(await timed(client.run(run)))
            stops.append(await timed(client.command(run, "stop")))
            await client.run(run, "10s")
            await client.command(run, "resume")
        row(
            "`status` and `stop` under that load, slowest",
            f"{max(answers) * 1000:.0f} ms and {max(stops) * 1000:.0f} ms",
        )


async def singles(data, readings):
    with readings.open("rb") as file:
        event = file.readline()
    async with serving(data) as client:
        alone = await hammer(client.port, "/v1/streams/unread/events", event)
        await client.submit(WINDOW)
        ours = await hammer(client.port, "/v1/streams/readings/events", event)
    async with started(sys.executable, HERE / "workflow/step_server.py") as bare:
        theirs = await hammer(bare.port, "/", event.replace(b'"id"', b'"n"'))
    row(
        "Single events from 100 clients",
        f"{alone:,.0f} a second, or {ours:,.0f} into the window job; a bare aiohttp handler takes {theirs:,.0f}",
    )


async def waiting(data, _):
    async with serving(data) as client:
        took = await timed(in_lanes(100, iter(range(100_000)), lambda _: client.submit(WAIT)))
        await asyncio.sleep(3)
        client.process.cpu_percent()
        await asyncio.sleep(3)
        memory = client.process.memory_info().rss >> 20
        row(
            "100,000 waiting runs",
            f"submitted in {took:.0f} s; {memory} MiB, {client.process.cpu_percent():.1f}% of a core",
        )
    began = time.perf_counter()
    async with serving(data) as client:
        await client.signal("w", "go")
        assert (await client.run("w", "5s"))["state"] == "finished"
        row(
            "From a restart with those, until one is signalled and has finished",
            f"{time.perf_counter() - began:.2f} s",
        )
        env, times = os.environ | {"HEADRACE_TOKEN": TOKEN, "HEADRACE_URL": client.url}, []
        for _ in range(11):
            began = time.perf_counter()
            subprocess.run([COMMAND, "status", "w"], env=env, check=True, capture_output=True)
            times.append(time.perf_counter() - began)
        row("`headrace status`, whole process", f"{statistics.median(times):.3f} s")


async def main():
    print("\n| Server | |\n| --- | --- |")
    for part in batches, singles, waiting:
        if part.__name__ in sys.argv[2:] or not sys.argv[2:]:
            with tempfile.TemporaryDirectory() as folder:
                await part(Path(folder), Path(sys.argv[1]))


if __name__ == "__main__":
    uvloop.run(main())
