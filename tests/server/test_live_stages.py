"""Stages on live streams, where time passes by itself: a node in virtual time."""

import asyncio
import json
import sqlite3
from contextlib import asynccontextmanager, closing
from datetime import UTC, datetime

import pytest

import headrace
from headrace_engine.runtime.change import LossError
from support.world import EPOCH, document

COUNT = '<aggregate name="n">count(*)</aggregate>'

pytestmark = pytest.mark.virtual_time


def now():
    return EPOCH + asyncio.get_running_loop().time()


@asynccontextmanager
async def pipeline(folder, stages):
    """Run the stages from `in` to `out`, and yield `send(stream, *events)` and `seen(*columns)`.

    An event's `t` is in seconds from the start. The run must have no error at the end.
    """
    async with headrace.embed(folder, now=now) as node:

        async def send(stream, *events):
            for event in events:
                event["t"] = datetime.fromtimestamp(EPOCH + event.get("t", 0), UTC).isoformat()
            await node.streams.publish(stream, "\n".join(map(json.dumps, events)).encode())
            await asyncio.sleep(0.1)

        async def seen(*names):
            text = b"".join([part async for part in node.streams.read("out")])
            return [
                tuple(row.get(name) for name in names) for row in map(json.loads, text.splitlines())
            ]

        run = await node.submit(document(f'<pipeline from="in" to="out">{stages}</pipeline>'))
        yield send, seen
        assert (await node.run(run["id"]))["error"] is None


async def test_a_quiet_stream_closes_its_sessions_and_a_late_row_merges_them(tmp_path):
    stages = f'<window time="t" gap="20s">{COUNT}</window>'
    async with pipeline(tmp_path, stages) as (send, seen):
        await send("in", {"t": -50}, {"t": -20})
        await asyncio.sleep(60)
        assert await seen("n", "revision") == [(1, 0), (1, 0)]
        await send("in", {"t": -35})
        assert (await seen("n", "revision", "retracted"))[2:] == [(1, 0, True), (3, 1, False)]


async def test_a_left_join_gives_up_on_a_silent_stream_and_retracts_for_a_late_partner(tmp_path):
    stages = '<join with="other" on="k" time="t" within="1m" type="left" as="o"/>'
    async with pipeline(tmp_path, stages) as (send, seen):
        await send("in", {"k": 1}, {"k": 2})
        await send("other", {"k": 2})
        await asyncio.sleep(30)
        assert await seen("k") == [(2,)]
        await asyncio.sleep(60)
        await send("other", {"k": 1, "t": 59})
        assert [(k, bool(o), gone) for k, o, gone in await seen("k", "o", "retracted")] == [
            (2, True, None), (1, False, None), (1, False, True), (1, True, False)
        ]  # fmt: skip


async def test_a_lookup_in_a_live_stream_finds_the_latest_at_that_moment(tmp_path):
    stages = '<lookup from="other" on="k" as="o"/><derive name="v">o.v</derive>'
    async with pipeline(tmp_path, stages) as (send, seen):
        for v in 1, 2:
            await send("in", {"k": "7"})
            await send("other", {"k": 7, "v": v})
        await send("in", {"k": "7"})
        assert await seen("v") == [(None,), (1,), (2,)]


async def test_no_retraction_goes_out_for_a_row_that_never_did(tmp_path):
    stages = f'<window time="t" size="10s">{COUNT}</window><filter where="n > 2"/>'
    async with pipeline(tmp_path, stages) as (send, seen):
        await send("in", {"t": -50}, {"t": 0})
        await send("in", {"t": -50})
        await send("in", {"t": -50})
        assert await seen("n", "retracted") == [(3, None)]


@pytest.mark.parametrize(
    "stage",
    [
        '<window size="1m" slide="30s" by="k" retain="1m"/>',
        '<window gap="1m" by="k" retain="1m"/>',
        '<dedupe by="k" within="1m"/>',
        '<join with="other" on="k" within="1m" retain="1m" type="left" as="o"/>',
    ],
)
async def test_a_key_is_forgotten_and_a_commit_does_not_rewrite_what_is_held(tmp_path, stage):
    def keyed_state():
        with closing(sqlite3.connect(tmp_path / "headrace.db")) as db:
            return dict(db.execute("SELECT owner || key, value FROM cells"))

    stages = f'{stage}<filter where="false"/>'
    async with pipeline(tmp_path, stages) as (send, _):
        await send("in", *({"k": k} for k in range(30_000)))
        held = keyed_state()
        await send("in", {"k": -1})
        assert (
            sum(len(value) for key, value in keyed_state().items() if held.get(key) != value)
            < 10_000
        )
        assert sum(map(len, held.values())) > 200_000
        for _ in range(3):
            await asyncio.sleep(200)
            await send("in", {"k": -1})
        assert sum(map(len, keyed_state().values())) < 20_000


async def test_what_a_last_run_leaves_neither_expires_early_nor_serves_a_changed_stage(tmp_path):
    window = f'<window activityID="w" time="t" size="1h" retain="2m">{COUNT}</window>'
    text = document(
        f'<pipeline from="in" to="out" start="last-run" until="caught-up">{window}</pipeline>'
    )

    async with headrace.embed(tmp_path, now=now) as node:
        for time in "2099-01-01", EPOCH, EPOCH + 600:
            await node.streams.publish("in", json.dumps({"t": str(time)}).encode())
            run = await node.submit(text, name="d", wait_s=60)
            assert run["activities"][1]["rows"]["dead_lettered"] == 0
            await asyncio.sleep(300)
        assert b'"n":2' in b"".join([part async for part in node.streams.read("out")])
        changed = text.replace("1h", "2h")
        with pytest.raises(LossError, match="would lose its state"):
            await node.submit(changed, name="d")
        assert "has changed" in (await node.rerun("d", changed, wait_s=60))["error"]["message"]
