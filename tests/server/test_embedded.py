"""Headrace inside a program, which also lets schedules and long waits run in virtual time."""

import asyncio

import pytest

import headrace
from support.shell import EXAMPLES
from support.world import document, live, open_node


def scheduled(attributes, body=""):
    return document(body).replace("<dscl>", f'<dscl name="d" {attributes}>')


async def starts_after(node, seconds, text=None):
    """Apply a document if one is given, wait, and return the times at which its runs started."""
    if text:
        assert (await node.apply("d", text))["run"] is None
    await asyncio.sleep(seconds)
    listing = await node.queries.listing("d", None, None, 100)
    return [run["started"][11:16] for run in reversed(listing["runs"])]


@pytest.mark.parametrize(("missed", "runs"), [("", 1), ('missed="skip"', 0), ('missed="all"', 10)])
def test_scheduled_times_that_were_missed(tmp_path, missed, runs):
    text = scheduled(f'schedule="0 * * * *" {missed}')
    live(tmp_path, "2026-03-01T00:30Z", lambda node: starts_after(node, 1, text))
    assert len(live(tmp_path, "2026-03-01T10:30Z", lambda node: starts_after(node, 20))) == runs


@pytest.mark.parametrize(
    ("overlap", "starts"),
    [
        ("skip", ["00:01", "00:03"]),
        ("queue", ["00:01", "00:02", "00:04"]),
        ("allow", ["00:01", "00:02", "00:03", "00:04"]),
    ],
)
@pytest.mark.virtual_time
async def test_scheduled_runs_that_overlap(tmp_path, overlap, starts):
    text = scheduled(f'schedule="* * * * *" overlap="{overlap}"', '<wait for="95s"/>')
    async with open_node(tmp_path, "2026-03-01T00:00:30Z") as node:
        assert await starts_after(node, 230, text) == starts


@pytest.mark.parametrize(
    ("start", "seconds", "starts"),
    [("2026-03-29T00:59Z", 120, ["01:00"]), ("2026-10-25T00:29Z", 3800, ["00:30"])],
)
@pytest.mark.virtual_time
async def test_a_skipped_hour_and_a_repeated_hour_each_get_one_run(
    tmp_path, start, seconds, starts
):
    text = scheduled('schedule="30 2 * * *" timezone="Europe/Oslo"')
    async with open_node(tmp_path, start) as node:
        assert await starts_after(node, seconds, text) == starts


@pytest.mark.virtual_time
async def test_a_parked_run_wakes_for_its_timers_and_deadlines(tmp_path):
    async with open_node(tmp_path, "2026-03-01T00:00Z") as node:
        run = await node.submit(
            document('<wait for="1m"/><sequence timeout="2m"><wait signal="never"/></sequence>')
        )
        seen = []
        for _ in range(4):
            await asyncio.sleep(50)
            now = await node.run(run["id"])
            seen.append(((now["waiting_for"] or now["error"])["kind"], len(node.runs.live)))
    assert seen == [
        ("timer", 0),
        ("signal", 0),
        ("signal", 0),
        ("timeout", 0),
    ]


@pytest.mark.virtual_time
async def test_a_program_brings_its_own_services(tmp_path):
    math = headrace.Service("math")

    @math.operation
    async def add(a, b):
        return a + b

    async with open_node(tmp_path, "2026-03-01T00:00Z", {"math": math}) as node:
        await node.submit((EXAMPLES / "count.xml").read_text(), {"turns": 5})
        run = await node.run("count", wait_s=10)
    assert run["variables"]["total"] == 10


async def test_the_client(server):
    async with headrace.Client(server.url, "the-admin-token") as client:
        run = await client.submit(
            document('<pipeline from="a/b" to="out"><filter where="n > $n"/></pipeline>', "n id"),
            {"n": 1, "id": "123"},
        )
        assert run["variables"] == {"n": 1, "id": "123"}
        await client.publish("a/b", [{"n": 1}, {"n": 2}])
        await client.end("a/b")
        assert (await client.run(run["id"], wait="10s"))["state"] == "finished"
        with pytest.raises(headrace.ApiError, match="cannot stop"):
            await client.command(run["id"], "stop")
        assert [event async for event in client.tail("out")] == [{"n": 2}]
