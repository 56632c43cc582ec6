"""Keyed state and batches in flight stay within the memory budget, however many keys and pipelines."""

import asyncio
import gc
import json
import sqlite3
import weakref
from collections import Counter
from contextlib import closing

import pytest

from headrace.language import VOCABULARY
from headrace_broker.memory.budget import MemoryBudget
from headrace_broker.memory.limit import available_bytes
from headrace_engine import admission
from headrace_engine.log.streams import Stream
from headrace_engine.network_cache import NetworkCache
from headrace_engine.rows import duck
from headrace_engine.storage import purging
from headrace_engine.storage.sqlite import SqliteStore
from headrace_engine.storage.state_cleaner import StateCleaner
from headrace_engine.streaming import keyed_state
from headrace_engine.streaming.state_backend import state_table
from headrace_engine.streaming.transaction import BatchTransaction
from headrace_engine.tasks import HaltedError, Scope
from support.memory import MIB, Gauge
from support.world import document, live, open_node

START = "2026-03-01T12:00:00Z"
EARLY = "2026-03-01T08:00:00Z"
LATER = "2026-03-01T11:00:00Z"
COUNT = '<aggregate name="n">count(*)</aggregate>'
KEYS = 200


def pipeline(stages, source="in", to="out"):
    return document(f'<pipeline from="{source}" to="{to}">{stages}</pipeline>')


async def send(node, stream, events):
    await node.streams.publish(stream, "\n".join(map(json.dumps, events)).encode())
    await asyncio.sleep(0.1)


async def read(node, stream):
    text = b"".join([part async for part in node.streams.read(stream)])
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture
def appended(monkeypatch):
    """Make a step small, and list the stream and the number of rows of each batch that is appended."""
    monkeypatch.setattr(state_table, "SHARD_BYTES", 2000)
    for name in "windows.fixed.", "windows.sessions.", "matching.join._":
        monkeypatch.setattr(f"headrace_services.stages.{name}FLUSH_BYTES", 4000)
    monkeypatch.setattr("headrace_services.stages.windows.fixed._EXPANDED_ROWS_MAX", 100)
    monkeypatch.setattr("headrace_services.alerting.absence.FIRINGS_PER_STEP", 70)
    batches = []
    append = Stream.append

    def noting(self, events):
        batches.append((self.name, events.table.num_rows))
        append(self, events)

    monkeypatch.setattr(Stream, "append", noting)
    return batches


def largest(batches, stream):
    return max(count for name, count in batches if name == stream)


@pytest.mark.virtual_time
@pytest.mark.parametrize(
    ("stage", "rows_per_key"),
    [
        (f'<window time="t" size="1h" by="k">{COUNT}</window>', 1),
        (f'<window time="t" size="1h" slide="30m" by="k">{COUNT}</window>', 2),
        (f'<window time="t" gap="1m" by="k">{COUNT}</window>', 1),
        ('<join with="other" on="k" time="t" within="1m" type="left" as="o"/>', 1),
    ],
)
async def test_keys_that_close_at_once_come_in_several_batches(
    tmp_path, appended, stage, rows_per_key
):
    async with open_node(tmp_path, START) as node:
        await node.submit(pipeline(stage))
        await send(node, "in", [{"k": k, "t": EARLY} for k in range(KEYS)])
        await send(node, "in", [{"k": -1, "t": LATER}])
        rows = await read(node, "out")
    assert Counter(row["k"] for row in rows) == dict.fromkeys(range(KEYS), rows_per_key)
    assert largest(appended, "out") <= KEYS // 2


@pytest.mark.virtual_time
async def test_many_late_rows_revise_sliding_windows_in_several_batches(tmp_path, appended):
    async with open_node(tmp_path, START) as node:
        await node.submit(
            pipeline(f'<window time="t" size="1h" slide="30m" by="k">{COUNT}</window>')
        )
        await send(node, "in", [{"k": -1, "t": LATER}])
        await send(node, "in", [{"k": k, "t": EARLY} for k in range(KEYS)])
        rows = await read(node, "out")
    assert Counter(row["k"] for row in rows) == dict.fromkeys(range(KEYS), 2)
    assert largest(appended, "out") <= KEYS // 2


@pytest.mark.parametrize("spans", ['size="1h"', 'gap="1m"'])
def test_rows_count_once_that_come_while_their_window_is_closing(
    world, appended, set_batch_bytes, spans
):
    set_batch_bytes(2000)
    events = [{"k": k, "t": EARLY} for k in range(120)]
    world.feed("in", [*events, {"k": -1, "t": LATER}, *events])
    stage = f'<window time="t" {spans} lateness="0s" by="k">{COUNT}</window>'
    world.run_crashing(pipeline(stage), [5, 4])
    counts = sorted((row["k"], row["n"]) for row in world.rows("out"))
    assert counts == [(-1, 1), *((k, 2) for k in range(120))]


@pytest.mark.virtual_time
async def test_keys_that_fall_silent_at_once_fire_in_several_batches(tmp_path, appended):
    async with open_node(tmp_path, START) as node:
        await node.submit(pipeline('<alert name="silent" absent="1m" by="k"/>'))
        await send(node, "in", [{"k": k} for k in range(KEYS)])
        await asyncio.sleep(70)
        alerts = await read(node, "alerts")
    assert len({alert["id"] for alert in alerts}) == len(alerts) == KEYS
    assert largest(appended, "alerts") == 70


@pytest.mark.parametrize(("rows", "state"), [(500, "finished"), (1500, "failed")])
def test_one_key_may_hold_only_a_share_of_the_budget(
    world, monkeypatch, set_batch_bytes, rows, state
):
    set_batch_bytes(8000)
    monkeypatch.setattr(state_table, "_COMPACTION_BYTES_MAX", 10_000)
    world.feed("in", [{"v": v, "t": EARLY} for v in range(rows)])
    text = pipeline('<window time="t" gap="1h"><aggregate name="m">median(v)</aggregate></window>')
    with monkeypatch.context() as smaller:
        smaller.setattr(keyed_state, "READ_SHARE", 80_000 / available_bytes())
        run = world.run(text)
    assert run["state"] == state
    if state == "failed":
        assert "a fifth of --memory" in run["error"]["message"]
        world.run(text)
    assert [row["m"] for row in world.rows("out")] == [(rows - 1) / 2]


def test_a_stage_that_outgrows_duckdbs_share_fails_its_run(world, monkeypatch):
    monkeypatch.setattr(duck, "_limits", duck._limits.copy())
    monkeypatch.setattr(duck, "MEMORY_SHARE", 200_000 / available_bytes())
    world.feed("in", [{"k": k, "t": EARLY} for k in range(5000)])
    run = world.run(pipeline(f'<window time="t" size="1h" by="k">{COUNT}</window>'))
    assert "half of --memory" in run["error"]["message"]


# Batches in flight.

FULL = 8 * 2**20


@pytest.mark.virtual_time
async def test_pipelines_with_backlogs_take_turns(tmp_path, monkeypatch):
    monkeypatch.setattr(admission, "BATCH_SHARE", 400_000 / available_bytes())
    reading, most = set(), []
    read_events, append = Stream.read, Stream.append

    async def noting_read(self, *args):
        if self.name.startswith("in"):
            reading.add(self.name[2:])
            most.append(len(reading))
        return await read_events(self, *args)

    def noting_append(self, events):
        reading.discard(self.name[3:])
        append(self, events)

    async with open_node(tmp_path, START) as node:
        for n in range(8):
            await send(node, f"in{n}", [{"v": v} for v in range(200)])
        monkeypatch.setattr(Stream, "read", noting_read)
        monkeypatch.setattr(Stream, "append", noting_append)
        stage = '<dedupe by="v"/>'
        pipelines = (f'<pipeline from="in{n}" to="out{n}">{stage}</pipeline>' for n in range(8))
        await node.submit(document(f"<parallel>{''.join(pipelines)}</parallel>"))
        await asyncio.sleep(0.5)
        assert [len(await read(node, f"out{n}")) for n in range(8)] == [200] * 8
    assert max(most) <= 2


@pytest.mark.virtual_time
async def test_an_idle_pipeline_keeps_no_batch(tmp_path):
    def transactions():
        gc.collect()
        return sum(type(each) is BatchTransaction for each in gc.get_objects())

    async with open_node(tmp_path, START) as node:
        await node.submit(pipeline('<dedupe by="v"/>'))
        before = transactions()
        await send(node, "in", [{"v": 1}])
        assert await read(node, "out") == [{"v": 1}]
        assert transactions() <= before


@pytest.mark.virtual_time
async def test_a_small_batch_passes_large_ones_and_a_tiny_one_never_waits():
    queue = admission.BatchAdmission(MemoryBudget(16 * FULL))
    first = await queue.admit(FULL, Scope())
    large = asyncio.create_task(queue.admit(FULL, Scope()))
    small = asyncio.create_task(queue.admit(FULL // 16, Scope()))
    order = []
    for name, task in ("large", large), ("small", small):
        task.add_done_callback(lambda _, name=name: order.append(name))
    assert await queue.admit(admission.TINY_BYTES, Scope()) is None
    await asyncio.sleep(admission.STALLED_S / 2)
    assert order == []
    queue.release(first)
    await asyncio.sleep(0.01)
    assert order == ["small", "large"]


@pytest.mark.virtual_time
async def test_neither_a_stalled_batch_nor_a_halted_one_blocks_the_others():
    queue = admission.BatchAdmission(MemoryBudget(16 * FULL))
    await queue.admit(FULL, Scope())
    scope = Scope()
    halted = asyncio.create_task(queue.admit(FULL, scope))
    await asyncio.sleep(0.01)
    scope.halt()
    with pytest.raises(HaltedError):
        await halted
    async with asyncio.timeout(1.5 * admission.STALLED_S):
        assert await queue.admit(FULL, Scope())


@pytest.mark.virtual_time
async def test_stalled_batches_stop_piling_up_when_memory_is_tight(monkeypatch):
    gauge = Gauge(monkeypatch)
    queue = admission.BatchAdmission(MemoryBudget(1024 * MIB))
    stalled = []

    async def call_a_dead_service():
        stalled.append(await queue.admit(8 * MIB, Scope(), makes_calls=True))
        gauge.used_mib += 32

    waiting = [asyncio.create_task(call_a_dead_service()) for _ in range(100)]
    await asyncio.sleep(1000)
    assert len(stalled) == 23
    async with asyncio.timeout(1.5 * admission.STALLED_S):
        queue.release(await queue.admit(8 * MIB, Scope()))

    await gauge.set(0)
    for ticket in stalled[:23]:
        queue.release(ticket)
    await asyncio.sleep(1000)
    assert len(stalled) == 46
    for task in waiting:
        task.cancel()


def test_a_large_document_is_cached_only_while_there_is_room():
    cache = NetworkCache(VOCABULARY, 16 * 100_000)
    texts = [document(f'<wait for="{n}s"/><!--{"x" * 2000}-->').encode() for n in (1, 2, 3)]
    in_use = cache.compile(texts[0], "d.xml")
    unused = weakref.ref(cache.compile(texts[1], "d.xml"))
    cache.compile(texts[2], "d.xml")
    gc.collect()
    assert unused() is None
    assert cache.compile(texts[0], "d.xml") is in_use


# Clearing keyed state.

DEDUPE = pipeline('<dedupe activityID="once" by="k"/>')


def stored_values(folder):
    with closing(sqlite3.connect(folder / "data" / "headrace.db")) as db:
        return db.execute("SELECT count(*) FROM cells WHERE owner LIKE '%once%'").fetchone()[0]


@pytest.fixture
def steps(monkeypatch):
    """Make the state of a few keys large, and list how many values each commit deletes."""
    monkeypatch.setattr(state_table, "SHARD_BYTES", 500)
    monkeypatch.setattr(purging, "STEP_ROWS", 5)
    counts = []
    commit = SqliteStore.commit

    async def counting(self, changes):
        before = stored_values(self._directory.parent)
        await commit(self, changes)
        counts.append(before - stored_values(self._directory.parent))

    monkeypatch.setattr(SqliteStore, "commit", counting)
    return counts


def test_a_cancelled_run_loses_its_state_in_steps_even_across_a_restart(
    tmp_path, steps, monkeypatch
):
    async def cancel(node):
        run = await node.submit(DEDUPE)
        await send(node, "in", [{"k": k} for k in range(KEYS)])
        await node.command(run["id"], "cancel")
        await asyncio.sleep(1)

    with monkeypatch.context() as idle:
        idle.setattr(StateCleaner, "run_loop", lambda _: asyncio.Event().wait())
        live(tmp_path, START, cancel)
    assert stored_values(tmp_path) > 10
    live(tmp_path, START, lambda _: asyncio.sleep(1))
    assert stored_values(tmp_path) == 0
    assert max(steps) == 5


@pytest.mark.virtual_time
async def test_a_stage_that_is_reset_starts_empty_once_its_state_has_gone(tmp_path, steps):
    events = [{"k": k} for k in range(KEYS)]
    async with open_node(tmp_path, START) as node:
        await node.apply("d", DEDUPE)
        await send(node, "in", events)
        await node.apply("d", DEDUPE, reset=["once"], force=True)
        await send(node, "in", events)
        await send(node, "in", events)
        assert await read(node, "out") == events * 2
    assert max(steps) == 5
