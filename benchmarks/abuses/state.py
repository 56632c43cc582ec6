"""State, tables and backlogs that would not fit in memory at once."""

import asyncio
import io

import pyarrow as pa
import pyarrow.compute as pc

from abuses.kit import case, document, start_pipeline, wait_for_events

ARROW = "application/vnd.apache.arrow.stream"
BODY_ROWS = 250_000


async def post_keys(client, stream, start, stop, time="2026-03-01T08:00:00Z", width=0):
    """Publish an event for each key, in bodies of a usual size. `width` pads the key's text."""
    for first in range(start, stop, BODY_ROWS):
        numbers = pa.arange(first, min(first + BODY_ROWS, stop))
        keys = pc.utf8_lpad(numbers.cast(pa.string()), width, "k")
        events = pa.table({"n": numbers, "k": keys, "t": pa.repeat(time, len(numbers))})
        body = io.BytesIO()
        with pa.ipc.new_stream(body, events.schema) as writer:
            writer.write_table(events)
        await client.request(
            "POST", "streams", stream, "events", body=body.getvalue(), media_type=ARROW
        )


async def close_all_at_once(client, spans, key_count, windows_per_key=1):
    window = f'<window time="t" {spans} by="k"><aggregate name="n">max(n)</aggregate></window>'
    await start_pipeline(client, f'{window}<filter where="n % 1000 = 0"/>')
    await post_keys(client, "abused", 0, key_count, width=40)
    await post_keys(client, "abused", 1, 2, time="2026-04-01T08:00:00Z")
    expected = key_count * windows_per_key // 1000
    (found,) = await wait_for_events(client, ["abuser"], expected)
    return found == expected, f"All {found * 1000:,} results"


@case
async def closing_window(client, _):
    """One event far ahead closes a window of 2,000,000 keys."""
    return await close_all_at_once(client, 'size="1h"', 2_000_000)


@case
async def closing_sliding_windows(client, _):
    """One event far ahead closes 600 windows for each of 5,000 keys."""
    return await close_all_at_once(client, 'size="10h" slide="1m"', 5000, 600)


@case
async def closing_sessions(client, _):
    """A million sessions end in the same microsecond."""
    return await close_all_at_once(client, 'gap="1m"', 1_000_000)


@case
async def hot_key(client, _):
    """One window must keep 3,000,000 rows to count the distinct ones."""
    aggregate = '<aggregate name="n">count(distinct k)</aggregate>'
    await start_pipeline(client, f'<window time="t" size="1h">{aggregate}</window>')
    await post_keys(client, "abused", 0, 3_000_000, width=40)
    await post_keys(client, "abused", 1, 2, time="2026-04-01T08:00:00Z")
    while not (failed := [run async for run in client.runs("abuser", "failed")]):
        await asyncio.sleep(0.2)
    message = (await client.run(failed[0]["id"]))["error"]["message"]
    return "--memory" in message, f"A failed run: {message}"


@case
async def many_backlogs(client, _):
    """A hundred pipelines start at once, each with 8 MiB waiting on a stream of its own."""
    numbers = range(100)
    for n in numbers:
        await post_keys(client, f"backlog{n}", 0, 8000, width=1000)
    stages = '<derive name="copy">upper(k)</derive><dedupe by="copy"/><select columns="n"/>'
    pipelines = (f'<pipeline from="backlog{n}" to="abuser">{stages}</pipeline>' for n in numbers)
    await client.apply("abuser", document("abuser", f"<parallel>{''.join(pipelines)}</parallel>"))
    (found,) = await wait_for_events(client, ["abuser"], 8000 * len(numbers))
    return found == 8000 * len(numbers), f"All {found:,} rows"
