"""Work that would take more than its turn of the event loop or of the threads."""

import asyncio
import time

from abuses.kit import (
    case,
    document,
    post,
    start_pipeline,
    wait_for_events,
)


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
    await client.publish("abused", [{"n": n} for n in range(10_000)])
    passed, dead = await wait_for_events(client, ["abuser", "dead_letters"], 10_000)
    rate = 10_000 / (time.monotonic() - began)
    return passed == dead == 5000, f"{dead:,} dead letters, at {rate:,.0f} rows a second"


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
async def stopped_turns(client, _):
    """A run with 40,000 waiting iterations is stopped, resumed and cancelled."""
    loop = """<loop over="range(40000)" as="i" concurrency="40000">
        <condition><when test="i = 39999"><invoke service="s" operation="one">
            <parameter name="v" value="1"/></invoke></when></condition>
        <wait for="1h"/></loop>"""
    run = await client.submit(document("abuser", loop))
    while not any(step["calls"] for step in (await client.run(run["id"]))["activities"]):
        await asyncio.sleep(0.2)
    await client.command(run["id"], "stop")
    await until_state(client, run, "stopped")
    await client.command(run["id"], "resume")
    await asyncio.sleep(3)
    await client.command(run["id"], "cancel")
    await until_state(client, run, "cancelled")
    return True, "A run that was stopped, resumed and cancelled"


async def until_state(client, run, state):
    while (await client.run(run["id"]))["state"] != state:
        await asyncio.sleep(0.5)
