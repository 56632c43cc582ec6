"""Stages that make a batch far larger than it came, and runs whose variables are large together."""

import asyncio

from abuses.kit import case, document, start_pipeline, wait_for_events, with_variable

TEXT = "0123456789" * 50_000


async def all_rows(client, stages, events, count, declarations=""):
    """Send events through stages that make about a gigabyte of them, and keep only sizes."""
    await client.publish("abused", events)
    await start_pipeline(client, stages + '<select columns="n"/>', declarations=declarations)
    passed, dead = await wait_for_events(client, ["abuser", "dead_letters"], count)
    return passed == count, f"{passed:,} rows and {dead:,} dead letters"


def numbered(count):
    return [{"n": n, "k": 1} for n in range(count)]


@case
async def large_results(client, _):
    """A costly expression gives a megabyte for each of 1,000 rows of one batch."""
    stages = """<derive name="s">repeat('x', k * 1000000)</derive><emit to="large"/>"""
    return await all_rows(client, stages, numbered(1000), 1000)


@case
async def copied_variable(client, _):
    """A variable of half a megabyte is copied into an aggregate's 1,000 inputs, and 1,000 rows."""
    variable = f'<variables><variable name="v"><value>{TEXT}</value></variable></variables>'
    window = """<window size="1s"><aggregate name="m">len(max($v))</aggregate></window>"""
    stages = f'<parallel>{window}</parallel><derive name="s">$v</derive><emit to="large"/>'
    return await all_rows(client, stages, numbered(1000), 1000, variable)


@case
async def wide_unnest(client, _):
    """Each of 20 events has half a megabyte beside a list of 100 items."""
    events = [event | {"s": TEXT, "items": [0] * 100} for event in numbered(20)]
    return await all_rows(client, '<unnest column="items"/>', events, 2000)


@case
async def large_lookup(client, _):
    """A lookup adds half a megabyte to each of 2,000 rows."""
    await client.publish("other", {"k": 1, "s": TEXT})
    return await all_rows(client, '<lookup from="other" on="k" as="o"/>', numbered(2000), 2000)


@case
async def many_matches(client, _):
    """A join pairs each of 1,000 rows with each of 1,000 others, which have a kilobyte."""
    await client.publish("other", [{"k": 1, "s": TEXT[:1000]}] * 1000)
    stages = '<join with="other" on="k" within="1h" as="o" type="left"/>'
    return await all_rows(client, stages, numbered(1000), 1_000_000)


@case
async def doubling_derives(client, _):
    """Forty stages each double a text, which is empty in all events but one."""
    await start_pipeline(client, '<derive name="s">s || s</derive>' * 40)
    await client.publish("abused", [{"s": ""}, {"s": "x"}, {"s": ""}])
    sizes = await wait_for_events(client, ["abuser", "dead_letters"], 3)
    return sizes == [2, 1], f"{sizes[0]} rows and {sizes[1]} dead letter"


async def failed_run(client, text):
    run = await client.submit(text, wait="5m")
    if run["state"] != "failed":
        return False, f"a run that is {run['state']}"
    return "--memory" in run["error"]["message"], f"A failed run: {run['error']['message']}"


@case
async def many_variables(client, _):
    """One run sets thirty variables of 30 MB each."""
    declared = "".join(f'<variable name="v{n}"/>' for n in range(30))
    steps = """<assign variable="v0">repeat('x', 30000000)</assign>"""
    steps += "".join(f'<assign variable="v{n}">v0 || {n}</assign>' for n in range(1, 30))
    return await failed_run(client, document("abuser", steps, f"<variables>{declared}</variables>"))


@case
async def large_turns(client, _):
    """Each of 100,000 iterations holds a megabyte."""
    steps = """<assign variable="v">repeat('x', 1000000)</assign>
        <loop over="range(100000)" as="i" collect="w" into="v" concurrency="100000">
          <assign variable="w">v || i</assign><wait for="1s"/></loop>"""
    return await failed_run(client, with_variable("abuser", steps))


@case
async def large_runs(client, _):
    """Twelve runs each hold 60 MB for three seconds."""
    steps = """<assign variable="v">repeat('x', 15000000)</assign>
        <assign variable="v">(v || v) || (v || v)</assign>
        <wait for="3s"/><assign variable="v">len(v)</assign>"""
    for _ in range(12):
        await client.submit(with_variable("abuser", steps))
    states = []
    while len(states) < 12 or {"running", "waiting"} & set(states):
        await asyncio.sleep(0.5)
        states = [run["state"] async for run in client.runs("abuser")]
    return set(states) == {"finished"}, f"{states.count('finished')} finished runs"
