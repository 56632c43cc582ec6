"""Headrace inside a program, which also lets schedules and long waits run in virtual time."""

import asyncio

import pytest

import headrace
from support.shell import EXAMPLES
from support.world import document, live


def scheduled(attributes, body=""):
    return document(body).replace("<dscl>", f'<dscl name="d" {attributes}>')


def starts_after(seconds, text=None):
    async def scenario(node):
        if text:
            assert (await node.apply("d", text))["run"] is None
        await asyncio.sleep(seconds)
        return [
            run["started"][11:16]
            for run in reversed((await node.queries.listing("d", None, None, 100))["runs"])
        ]

    return scenario


@pytest.mark.parametrize(("missed", "runs"), [("", 1), ('missed="skip"', 0), ('missed="all"', 10)])
def test_turns_that_were_missed(tmp_path, missed, runs):
    live(
        tmp_path, "2026-03-01T00:30Z", starts_after(1, scheduled(f'schedule="0 * * * *" {missed}'))
    )
    assert len(live(tmp_path, "2026-03-01T10:30Z", starts_after(20))) == runs


@pytest.mark.parametrize(
    ("overlap", "starts"),
    [
        ("skip", ["00:01", "00:03"]),
        ("queue", ["00:01", "00:02", "00:04"]),
        ("allow", ["00:01", "00:02", "00:03", "00:04"]),
    ],
)
def test_turns_that_overlap(tmp_path, overlap, starts):
    text = scheduled(f'schedule="* * * * *" overlap="{overlap}"', '<wait for="95s"/>')
    assert live(tmp_path, "2026-03-01T00:00:30Z", starts_after(230, text)) == starts


@pytest.mark.parametrize(
    ("start", "seconds", "starts"),
    [("2026-03-29T00:59Z", 120, ["01:00"]), ("2026-10-25T00:29Z", 3800, ["00:30"])],
)
def test_a_skipped_hour_and_a_repeated_hour_each_get_one_turn(tmp_path, start, seconds, starts):
    assert (
        live(
            tmp_path,
            start,
            starts_after(seconds, scheduled('schedule="30 2 * * *" timezone="Europe/Oslo"')),
        )
        == starts
    )


def test_a_parked_run_wakes_for_its_timers_and_deadlines(tmp_path):
    async def scenario(node):
        run = await node.submit(
            document('<wait for="1m"/><sequence timeout="2m"><wait signal="never"/></sequence>')
        )
        seen = []
        for _ in range(4):
            await asyncio.sleep(50)
            now = await node.run(run["id"])
            seen.append(((now["waiting_for"] or now["error"])["kind"], len(node.runs.live)))
        return seen

    assert live(tmp_path, "2026-03-01T00:00Z", scenario) == [
        ("timer", 0),
        ("signal", 0),
        ("signal", 0),
        ("timeout", 0),
    ]


def test_a_program_brings_its_own_services(tmp_path):
    math = headrace.Service("math")

    @math.operation
    async def add(a, b):
        return a + b

    async def scenario(node):
        await node.submit((EXAMPLES / "count.xml").read_text(), {"turns": 5})
        return await node.run("count", wait_s=10)

    assert live(tmp_path, "2026-03-01T00:00Z", scenario, {"math": math})["variables"]["total"] == 10


def test_the_client(server):
    async def main():
        async with headrace.Client(server.url, "the-admin-token") as client:
            run = await client.submit(
                document(
                    '<pipeline from="a/b" to="out"><filter where="n > $n"/></pipeline>', "n id"
                ),
                {"n": 1, "id": "123"},
            )
            assert run["variables"] == {"n": 1, "id": "123"}
            await client.publish("a/b", [{"n": 1}, {"n": 2}])
            await client.end("a/b")
            assert (await client.run(run["id"], wait="10s"))["state"] == "finished"
            with pytest.raises(headrace.ApiError, match="cannot stop"):
                await client.command(run["id"], "stop")
            return [event async for event in client.tail("out")]

    assert asyncio.run(main()) == [{"n": 2}]
