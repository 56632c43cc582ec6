"""Faults that other engines have had, and that no feature's own tests look for."""

import asyncio
import json
import sqlite3
from contextlib import closing

import pytest

import headrace
from headrace_engine.storage.sqlite import SqliteStore
from support.shell import wait_until
from support.world import document, open_node


def test_a_reader_locks_out_no_writer(server, shell):
    server.publish("s", [{"n": 1}])
    with closing(sqlite3.connect(shell.folder / "headrace-data/headrace.db")) as reader:
        reader.execute("BEGIN")
        assert reader.execute("SELECT count(*) FROM batch_pointers").fetchone() == (1,)
        assert server.publish("s", [{"n": 2}]) == {"accepted": 1, "rejected": 0}


def test_a_costly_expression_starves_no_other_run_and_no_stop(server):
    costly = "levenshtein(repeat('ab', 30000), repeat('ba', 30000))"
    slow = server.submit(
        document(f'<assign variable="x">{costly}</assign><fail message="not stopped"/>', "x")
    )
    assert server.ok("POST", "/v1/runs?wait=30s&name=quick", document(""))["state"] == "finished"
    assert server.ok("POST", f"/v1/runs/{slow}/stop")["state"] == "stopping"


async def test_cancelling_100_000_parallel_activities_is_one_small_write(tmp_path):
    written = []

    class Watched(SqliteStore):
        async def commit(self, changes):
            written.append(len(changes.entries) + len(changes.runs) + len(changes.attempts))
            await super().commit(changes)

    text = document(
        '<loop over="range(100000)" as="i" concurrency="100000"><wait signal="go"/></loop>'
    )
    async with headrace.embed(tmp_path, store=Watched(tmp_path)) as node:
        run = (await node.submit(text))["id"]
        while sum(written) < 100_000:
            await asyncio.sleep(0.01)
        await node.run(run)
        written.clear()
        assert (await node.command(run, "cancel"))["state"] == "cancelled"
    assert 0 < sum(written) < 10


@pytest.mark.virtual_time
async def test_a_busy_or_stopped_stream_is_not_taken_for_quiet(tmp_path):
    async with open_node(tmp_path, "2026-03-01T00:00Z") as node:

        async def publish():
            await node.streams.publish("in", b'{"t": "2026-01-01T00:00:00Z"}\n')

        await node.submit(
            document('<pipeline from="in" to="out"><window time="t" size="1s"/></pipeline>'),
            name="d",
        )
        for _ in range(30):
            await publish()
            await asyncio.sleep(5)
        await node.command("d", "stop")
        await asyncio.sleep(600)
        await node.command("d", "resume")
        await asyncio.sleep(5)
        assert (await node.streams.describe("out"))["events"] == 0
        await asyncio.sleep(30)
        assert (await node.streams.describe("out"))["events"] == 1


def test_nan_and_infinity_make_no_invalid_json_and_block_no_batch(world):
    world.serve("s", lambda call: call.body["rows"])
    world.feed("in", [{"v": "nan"}, {"v": "-inf"}, {"v": "1"}])
    stages = '<derive name="v">v::double</derive><derive name="l">[v]</derive><invoke service="s" operation="f"/>'
    world.run(document(f'<pipeline from="in" to="out">{stages}</pipeline>'))
    assert world.rows("out") == [{"v": v, "l": [v]} for v in (None, None, 1)]
    json.dumps(world.calls[0].body, allow_nan=False)


def test_nothing_runnable_can_be_registered(server):
    for registration in (
        {"url": "file:///bin/sh"},
        {"url": "local://x"},
        {"url": "http://127.0.0.1:1", "operations": {"f": ["true"]}},
        {"url": "http://127.0.0.1:1", "pool": {"command": ["true"]}},
    ):
        assert server("PUT", "/v1/services/s/endpoints/e", registration).status == 400


def test_a_call_is_made_once_and_follows_no_redirect_so_that_its_fallback_is_reached(
    server, receiver
):
    answers = {"/busy": 503, "/moved": (307, {"Location": f"{receiver.url}/elsewhere"})}
    receiver.answer = lambda post: answers[post.path]
    server.register("s", receiver)
    calls = (
        f'<invoke service="s" operation="{name}"><exceptionHandler><skip/></exceptionHandler></invoke>'
        for name in ("moved", "busy")
    )
    run = server.submit(document("".join(calls)))
    wait_until(lambda: server.run(run)["state"] == "finished")
    assert [post.path for post in receiver.posts] == ["/moved", "/busy"]
