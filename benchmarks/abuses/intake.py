"""More comes in at once than fits in memory: bodies, replies and notices."""

import asyncio
import gzip
import io

import aiohttp
from aiohttp import web

from abuses.kit import LINES, TOKEN, case, document, start_pipeline

CLIENTS = 16
BODY_BYTES = 60 * 2**20
TEXT = "x" * 200
RECORD = b'{"n":12345,"text":"%b"}' % TEXT.encode()
COUNT = BODY_BYTES // (len(RECORD) + 1)


async def post_at_once(client, body, media_type, **headers):
    """Post one body from many clients that do not retry."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    headers |= {"Authorization": f"Bearer {TOKEN}", "Content-Type": media_type}

    async def post(number):
        url = f"{client.url}/v1/streams/abused{number % 4}/events"
        async with session.post(url, data=io.BytesIO(body)) as response:
            return (await response.json()).get("accepted", response.status)

    async with aiohttp.ClientSession(headers=headers) as session:
        answers = await asyncio.gather(*map(post, range(CLIENTS)))
    stored = answers.count(COUNT)
    return stored == CLIENTS, f"{stored} of {CLIENTS} bodies stored whole"


@case
async def large_lines(client, _):
    """Sixteen clients each post 60 MiB of JSON Lines at once."""
    return await post_at_once(client, (RECORD + b"\n") * COUNT, LINES)


@case
async def large_arrays(client, _):
    """Sixteen clients each post a JSON array of 60 MiB at once."""
    return await post_at_once(client, b"[%b]" % b",".join([RECORD] * COUNT), "application/json")


@case
async def large_csv(client, _):
    """Sixteen clients each post 60 MiB of CSV at once."""
    body = b"n,text\n" + b"12345,%b\n" % (TEXT + "x" * 15).encode() * COUNT
    return await post_at_once(client, body, "text/csv")


@case
async def large_gzip(client, _):
    """Sixteen clients each post what unpacks to 60 MiB at once."""
    body = gzip.compress((RECORD + b"\n") * COUNT, 1)
    return await post_at_once(client, body, LINES, Content_Encoding="gzip")


@case
async def large_arrow(client, _):
    """Sixteen clients each post 60 MiB of Arrow at once."""
    import pyarrow as pa

    from headrace_broker.kit import wire

    table = pa.table({"n": pa.repeat(12345, COUNT), "text": pa.repeat(TEXT, COUNT)})
    body = bytes(wire.pack(table))
    return await post_at_once(client, body, "application/vnd.apache.arrow.stream")


@case
async def large_replies(client, _):
    """A service gives forty runs 30 MiB each, at once."""
    calls = 40
    part = b" " * 2**20
    all_have_called = asyncio.Barrier(calls)

    async def answer(request):
        await all_have_called.wait()
        response = web.StreamResponse()
        await response.prepare(request)
        for _ in range(30):
            await response.write(part)
        await response.write(b"1")
        return response

    app = web.Application()
    app.router.add_post("/get", answer)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    await client.register("large", "one", f"http://127.0.0.1:{runner.addresses[0][1]}")
    text = document("abuser", '<invoke service="large" operation="get"/>')
    runs = await asyncio.gather(*(client.submit(text, wait="60s") for _ in range(calls)))
    await runner.cleanup()
    finished = sum(run["state"] == "finished" for run in runs)
    return finished == calls, f"{finished} of {calls} runs finished"


@case
async def dead_channel(client, _):
    """Alerts with rows of 4 KiB fire and resolve 100,000 times, for a receiver that answers 503."""
    app = web.Application()

    async def refuse(_):
        return web.Response(status=503)

    app.router.add_post("/", refuse)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    await client.register("receiver", "one", url)  # A document may then name this URL.
    alert = '<alert name="hot" when="v > 0" by="k" to="dead"/>'
    await start_pipeline(
        client, alert, declarations=f'<channels><channel name="dead" url="{url}/"/></channels>'
    )
    for turn in range(50):
        rows = [{"k": key, "v": (turn + 1) % 2, "text": "x" * 4096} for key in range(2000)]
        await client.publish("abused", rows)
    queued = 0
    while queued < 100_000:
        await asyncio.sleep(0.5)
        channels = (await client.request("GET", "channels"))["channels"]
        queued = sum(channel["undelivered"] for channel in channels)
    await runner.cleanup()
    return queued == 100_000, f"{queued:,} notices queued"
