"""Stages on live streams, where time passes by itself: a node in virtual time."""

import asyncio
import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import pytest

import headrace
from headrace_engine.virtual_time import VirtualTimeLoop
from support.world import EPOCH, document

COUNT = '<aggregate name="n">count(*)</aggregate>'


def live(folder, stages, script):
    """`script` gets `send(stream, *events)` and `seen()`. An event's `t` is in seconds from the start."""

    async def go():
        async with headrace.embed(
            folder, now=lambda: EPOCH + asyncio.get_running_loop().time()
        ) as node:

            async def send(stream, *events):
                for event in events:
                    event["t"] = datetime.fromtimestamp(EPOCH + event.get("t", 0), UTC).isoformat()
                await node.streams.publish(stream, "\n".join(map(json.dumps, events)).encode())
                await asyncio.sleep(0.1)

            async def seen(*names):
                text = b"".join([part async for part in node.streams.read("out")])
                return [
                    tuple(row.get(name) for name in names)
                    for row in map(json.loads, text.splitlines())
                ]

            run = await node.submit(document(f'<pipeline from="in" to="out">{stages}</pipeline>'))
            await script(send, seen)
            assert (await node.run(run["id"]))["error"] is None

    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        runner.run(go())


def test_a_quiet_stream_closes_its_sessions_and_a_late_row_merges_them(tmp_path):
    async def script(send, seen):
        await send("in", {"t": -50}, {"t": -20})
        await asyncio.sleep(60)
        assert await seen("n", "revision") == [(1, 0), (1, 0)]
        await send("in", {"t": -35})
        assert (await seen("n", "revision", "retracted"))[2:] == [(1, 0, True), (3, 1, False)]

    live(tmp_path, f'<window time="t" gap="20s">{COUNT}</window>', script)


def test_a_left_join_gives_up_on_a_silent_stream_and_retracts_for_a_late_partner(tmp_path):
    async def script(send, seen):
        await send("in", {"k": 1}, {"k": 2})
        await send("other", {"k": 2})
        await asyncio.sleep(30)
        assert await seen("k") == [(2,)]
        await asyncio.sleep(60)
        await send("other", {"k": 1, "t": 59})
        assert [(k, bool(o), gone) for k, o, gone in await seen("k", "o", "retracted")] == [
            (2, True, None), (1, False, None), (1, False, True), (1, True, False)
        ]  # fmt: skip

    live(tmp_path, '<join with="other" on="k" time="t" within="1m" type="left" as="o"/>', script)


def test_a_lookup_in_a_live_stream_finds_the_latest_at_that_moment(tmp_path):
    async def script(send, seen):
        for v in 1, 2:
            await send("in", {"k": "7"})
            await send("other", {"k": 7, "v": v})
        await send("in", {"k": "7"})
        assert await seen("v") == [(None,), (1,), (2,)]

    live(tmp_path, '<lookup from="other" on="k" as="o"/><derive name="v">o.v</derive>', script)


def test_no_retraction_goes_out_for_a_row_that_never_did(tmp_path):
    async def script(send, seen):
        await send("in", {"t": -50}, {"t": 0})
        await send("in", {"t": -50})
        await send("in", {"t": -50})
        assert await seen("n", "retracted") == [(3, None)]

    live(tmp_path, f'<window time="t" size="10s">{COUNT}</window><filter where="n > 2"/>', script)


@pytest.mark.parametrize(
    "stage",
    [
        '<window size="1m" slide="30s" by="k" retain="1m"/>',
        '<window gap="1m" by="k" retain="1m"/>',
        '<dedupe by="k" within="1m"/>',
        '<join with="other" on="k" within="1m" retain="1m" type="left" as="o"/>',
    ],
)
def test_a_key_is_forgotten_and_a_commit_does_not_rewrite_what_is_held(tmp_path, stage):
    def cells():
        with closing(sqlite3.connect(tmp_path / "headrace.db")) as db:
            return dict(db.execute("SELECT owner || key, value FROM cells"))

    async def script(send, seen):
        await send("in", *({"k": k} for k in range(30_000)))
        held = cells()
        await send("in", {"k": -1})
        assert sum(len(value) for key, value in cells().items() if held.get(key) != value) < 10_000
        assert sum(map(len, held.values())) > 200_000
        for _ in range(3):
            await asyncio.sleep(200)
            await send("in", {"k": -1})
        assert sum(map(len, cells().values())) < 20_000

    live(tmp_path, f'{stage}<filter where="false"/>', script)


def test_what_a_last_run_leaves_neither_expires_early_nor_serves_a_changed_stage(tmp_path):
    window = f'<window activityID="w" time="t" size="1h" retain="2m">{COUNT}</window>'
    text = document(
        f'<pipeline from="in" to="out" start="last-run" until="caught-up">{window}</pipeline>'
    )

    async def go():
        async with headrace.embed(
            tmp_path, now=lambda: EPOCH + asyncio.get_running_loop().time()
        ) as node:
            for time in "2099-01-01", EPOCH, EPOCH + 600:
                await node.streams.publish("in", json.dumps({"t": str(time)}).encode())
                run = await node.submit(text, wait_s=60)
                assert run["activities"][1]["rows"]["dead_lettered"] == 0
                await asyncio.sleep(300)
            assert b'"n":2' in b"".join([part async for part in node.streams.read("out")])
            assert (
                "has changed"
                in (await node.submit(text.replace("1h", "2h"), wait_s=60))["error"]["message"]
            )

    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        runner.run(go())
