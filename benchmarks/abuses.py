"""The cases of abuse.py, which runs each as `abuses.py CASE URL DATA_FOLDER` on its own server.

A case returns whether the abuser got what it is due, and a few words on what it got. Bad input is
due a clear error or a dead letter. Work that is only large is due its whole result.
"""

import asyncio
import gzip
import json
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp

import headrace

TOKEN = "benchmark"
LINES = "application/x-ndjson"
CASES = {}
OPTIONS = {"retention": ["--retain-runs=5s"]}
"""By case: further options for its server."""

service = headrace.Service("s")
"""The innocent workflow and the failing pipeline call the same service."""


@service.operation
async def one(v):
    return {"w": v}


@service.operation
def even(rows):
    if any(row["n"] % 2 for row in rows):
        raise ValueError("n is odd")
    return rows


def case(function):
    CASES[function.__name__.replace("_", "-")] = function
    return function


def document(name, composition, declarations=""):
    return f'<dscl name="{name}">{declarations}<composition>{composition}</composition></dscl>'


def with_variable(name, composition):
    return document(name, composition, '<variables><variable name="v"/></variables>')


async def start_pipeline(client, stages, name="abuser", declarations=""):
    """Start a pipeline from the stream `abused` to a stream of its own name."""
    pipeline = f'<pipeline from="abused" to="{name}">{stages}</pipeline>'
    await client.apply(name, document(name, pipeline, declarations))


async def post(client, body, media_type=LINES):
    path = "streams", "abused", "events"
    return await client.request("POST", *path, body=body, media_type=media_type)


async def wait_for_events(client, streams, count):
    """Wait until these streams together have so many events, and return how many each has."""
    while True:
        listed = (await client.request("GET", "streams"))["streams"]
        sizes = {stream["name"]: stream["events"] for stream in listed}
        found = [sizes.get(name, 0) for name in streams]
        if sum(found) >= count:
            return found
        await asyncio.sleep(0.2)


async def refusal_or_receipt(publishing):
    """Judge a body that may be either refused or stored."""
    try:
        receipt = await publishing
    except headrace.ApiError as error:
        return 400 <= error.status < 500, f"{error.status}: {error}"
    return True, f"{receipt['accepted']:,} events, {receipt['rejected']:,} dead letters"


async def one_dead_letter(client, expression, good, bad):
    """Send a bad event between two good ones, through an expression."""
    await start_pipeline(client, f'<derive name="result">{expression}</derive>')
    await client.publish("abused", [good, bad, good])
    sizes = await wait_for_events(client, ["abuser", "dead_letters"], 3)
    if sizes != [2, 1]:
        return False, f"{sizes[0]} rows and {sizes[1]} dead letters"
    (letter,) = [letter async for letter in client.dead_letters()]
    return True, f"A dead letter: {letter['reason']}"


@case
async def huge_value(client, _):
    """One small event asks for a list of 400 million numbers."""
    return await one_dead_letter(client, "range(n)", {"n": 3}, {"n": 400_000_000})


@case
async def slow_expression(client, _):
    """One event makes an expression take minutes."""
    slow = {"a": "ab" * 150_000, "b": "cd" * 150_000}
    return await one_dead_letter(client, "levenshtein(a, b)", {"a": "x", "b": "y"}, slow)


@case
async def doubling_variable(client, _):
    """A text doubles thirty times."""
    doubling = """<assign variable="v">'0123456789'</assign>
        <loop over="range(30)" as="i"><assign variable="v">v || v</assign></loop>"""
    run = await client.submit(with_variable("abuser", doubling), wait="5m")
    if run["state"] != "failed":
        return False, f"a run that is {run['state']}"
    return True, f"A failed run: {run['error']['message']}"


@case
async def arrow_bomb(client, _):
    """An Arrow body of under a kilobyte repeats one long text two million times."""
    import pyarrow as pa

    indices = pa.repeat(pa.scalar(0, pa.int8()), 2_000_000)
    table = pa.table({"site": pa.DictionaryArray.from_arrays(indices, ["x" * 900])})
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    body = sink.getvalue().to_pybytes()
    return await refusal_or_receipt(post(client, body, "application/vnd.apache.arrow.stream"))


@case
async def gzip_bomb(client, _):
    """A body of two megabytes unpacks to two gigabytes."""
    body = gzip.compress(b'{"n":1}\n' * 2**20) * 256
    headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": LINES}
    async with (
        aiohttp.ClientSession(headers=headers | {"Content-Encoding": "gzip"}) as session,
        session.post(f"{client.url}/v1/streams/abused/events", data=body) as response,
    ):
        return response.status == 413, f"{response.status}: {(await response.json())['detail']}"


@case
async def bad_lines(client, _):
    """A million lines of CSV are sent as JSON Lines."""
    body = b"".join(b"%d,%d\n" % (n % 9000, n % 70) for n in range(1_000_000))
    return await refusal_or_receipt(post(client, body))


@case
async def wide_event(client, _):
    """One event has 4,096 fields, and narrow events follow it in the same stream."""
    await client.publish("abused", {"n": 0} | {f"field{n}": 1 for n in range(4095)})
    accepted = 0
    for _ in range(20):
        accepted += (await post(client, b'{"n":1}\n' * 4000))["accepted"]
    return accepted == 80_000, f"{accepted:,} later events stored"


@case
async def slow_uploads(client, _):
    """Sixteen large uploads stall, and another large body must not wait for them."""
    head = (
        f"POST /v1/streams/stalled/events HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer {TOKEN}\r\n"
        f'Content-Type: {LINES}\r\nContent-Length: 1000000\r\n\r\n{{"n":1}}\n'
    )
    writers = []
    for _ in range(16):
        _, writer = await asyncio.open_connection("127.0.0.1", urlsplit(client.url).port)
        writer.write(head.encode())
        writers.append(writer)
    await asyncio.sleep(1)
    slowest_s = 0
    for _ in range(10):
        began = time.monotonic()
        await post(client, b'{"n":1}\n' * 10_000)
        slowest_s = max(slowest_s, time.monotonic() - began)
        await asyncio.sleep(0.2)
    return slowest_s < 1, f"No turn: other large bodies took up to {slowest_s * 1000:,.0f} ms"


@case
async def busy_pipelines(client, _):
    """Twelve pipelines each have a costly expression to compute on a backlog."""
    names = [f"abuser{n}" for n in range(12)]
    await post(client, b"".join(b'{"text":"%040d"}\n' % n for n in range(50_000)))
    for name in names:
        stage = f"""<derive name="distance">levenshtein(text, '{name * 5}')</derive>"""
        await start_pipeline(client, stage, name)
    sizes = await wait_for_events(client, names, 50_000 * len(names))
    return set(sizes) == {50_000}, f"All {sum(sizes):,} rows"


@case
async def failing_function(client, _):
    """A function raises on every second row."""
    await start_pipeline(client, '<invoke service="s" operation="even"/>')
    began = time.monotonic()
    await client.publish("abused", [{"n": n} for n in range(2000)])
    passed, dead = await wait_for_events(client, ["abuser", "dead_letters"], 2000)
    rate = 2000 / (time.monotonic() - began)
    return passed == dead == 1000, f"{dead:,} dead letters, at {rate:,.0f} rows a second"


@case
async def parallel_turns(client, _):
    """A loop has 100,000 iterations under way at once."""
    loop = '<loop over="range(100000)" as="i" concurrency="100000"><wait for="1s"/></loop>'
    run = await client.submit(document("abuser", loop), wait="5m")
    while run["state"] in ("running", "waiting"):
        await asyncio.sleep(0.2)
        run = await client.run(run["id"], "5m")
    return run["state"] == "finished", f"A run that has {run['state']}"


@case
async def child_runs(client, _):
    """One body starts 10,000 child runs."""
    workflow = """<workflow name="child"><variables><variable name="v"/></variables>
        <composition><assign variable="v">1</assign></composition></workflow>"""
    await start_pipeline(client, '<start workflow="child" key="n"/>', declarations=workflow)
    await client.publish("abused", [{"n": n} for n in range(10_000)])
    await wait_for_events(client, ["abuser"], 10_000)
    # A batch's children are created just after its commit, so none may be running yet.
    end = time.monotonic() + 30
    finished = 0
    while finished < 10_000 and time.monotonic() < end:
        await asyncio.sleep(1)
        finished = len([run async for run in client.runs("abuser.child", "finished")])
    return finished == 10_000, f"{finished:,} finished runs"


@case
async def retention(client, data):
    """A hundred runs of two megabytes each expire, and their disk space must come back."""

    def size_mib():
        return sum(path.stat().st_size for path in data.glob("headrace.db*")) >> 20

    large = with_variable("abuser", """<assign variable="v">repeat('x', 2000000)</assign>""")
    largest_mib = 0
    for _ in range(100):
        await client.submit(large, wait="1m")
        largest_mib = max(largest_mib, size_mib())
    while await anext(client.runs("abuser"), None):
        await asyncio.sleep(0.5)
    end = time.monotonic() + 10
    while size_mib() > largest_mib / 2 and time.monotonic() < end:
        await asyncio.sleep(0.2)
    return size_mib() <= largest_mib / 2, f"A store of {size_mib()} MiB, from {largest_mib}"


async def main(name, url, data):
    try:
        async with headrace.Client(url, TOKEN) as client:
            outcome = await CASES[name](client, Path(data))
    except (aiohttp.ClientError, headrace.ApiError) as error:
        outcome = False, f"{type(error).__name__}: {error}"
    print(json.dumps(outcome))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
