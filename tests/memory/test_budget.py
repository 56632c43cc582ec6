"""The budget of memory: its limit, what gives way to it, and what waits or is refused."""

import asyncio
import gzip
from contextlib import asynccontextmanager

import psutil
import pytest
from aiohttp import web

import headrace
from headrace import client
from headrace.api.app import application
from headrace.api.tokens import Tokens
from headrace.node import streams
from headrace_broker.memory import transfers
from headrace_broker.memory.budget import MemoryBudget
from headrace_broker.memory.cache import SizedCache
from headrace_broker.memory.limit import available_bytes
from headrace_broker.memory.transfers import FREE_BYTES, Transfer
from headrace_engine.storage.keys import Owner
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.workflow import blocks
from headrace_services.formats import byte_source
from headrace_services.formats.records import InputError
from headrace_services.ingest import file_source
from headrace_services.ingest.file_source import FileSource
from headrace_services.ingest.stream_writer import StreamWriter
from support.alerting import events_of
from support.memory import MIB, Gauge
from support.world import document, open_node

START = "2026-03-01T00:00Z"
SMALL = b'{"a":1}\n' * (FREE_BYTES // 8)
LARGE = SMALL + b"\n"
WAITING = document('<wait for="1d"/>')
V1 = "sys/fs/cgroup/memory/%smemory.limit_in_bytes"
V2 = "sys/fs/cgroup/%smemory.max"


@pytest.fixture
def gauge(monkeypatch):
    return Gauge(monkeypatch)


@pytest.mark.parametrize(
    ("groups", "limits", "expected"),
    [
        ("0::/a/b", {V2 % "a/b/": 300, V2 % "a/": 400}, 300),
        ("0::/a/b", {V2 % "a/b/": "max", V2 % "a/": 400, V2 % "other/": 100}, 400),
        ("0::/not/mounted", {V2 % "": 500}, 500),
        ("0::/", {V2 % "": "max"}, None),
        ("5:cpu:/x\n4:blkio,memory:/a\n0::/", {V1 % "a/": 600, V1 % "x/": 100}, 600),
        ("4:memory:/docker/a:b", {V1 % "": 700}, 700),
        ("4:memory:/", {V1 % "": 2**63 - 4096}, None),
        (None, {V2 % "": 100}, None),
    ],
)
def test_the_limit_is_the_lowest_of_the_groups_and_the_machine(tmp_path, groups, limits, expected):
    for name, text in (limits | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert available_bytes(tmp_path) == (expected or psutil.virtual_memory().total)


@pytest.mark.virtual_time
async def test_a_cache_gives_way_to_a_reservation_before_anything_must_wait(gauge):
    memory = MemoryBudget(1024 * MIB)
    cache = SizedCache(4)
    for key in "abcd":
        cache.put(key, key, 1)
    await gauge.set(600)
    assert (memory.is_short(), cache.get("a")) == (False, "a")
    await gauge.set(600)
    with Transfer(memory, 150 * MIB) as transfer:
        await transfer.grow_to(150 * MIB)
        assert [key for key in "abcd" if cache.get(key)] == ["a", "d"]
        assert not memory.is_short()


@pytest.mark.virtual_time
async def test_a_shortage_refuses_large_publishes_and_new_runs_and_nothing_else(tmp_path, gauge):
    async with open_node(tmp_path, START, memory_bytes=1024 * MIB) as node:
        run = await node.submit(WAITING, key="first")
        await gauge.set(900)
        for request in (
            node.streams.publish("s", LARGE),
            node.submit(WAITING),
            node.rerun(run["id"]),
        ):
            with pytest.raises(headrace.MemoryShortError, match=r"900 of 1,024 MiB .* --memory"):
                await request
        await node.streams.publish("s", SMALL)
        assert (await node.submit(WAITING, key="first"))["id"] == run["id"]
        await node.command(run["id"], "cancel")
        assert (await node.run(run["id"], wait_s=10))["state"] == "cancelled"

        publishing = asyncio.create_task(node.streams.publish("s", LARGE))
        await asyncio.sleep(transfers.ADMISSION_WAIT_S - 1)
        await gauge.set(800)
        await publishing
        assert node.engine.log["s"].head.end_offset == 2 * SMALL.count(b"\n")
        assert node.engine.memory.transfers.held_bytes == 0


@pytest.mark.virtual_time
async def test_a_source_waits_out_a_shortage_and_an_alert_tells_of_it(tmp_path, gauge, monkeypatch):
    (tmp_path / "headrace.toml").write_text(
        '[connectors.far]\nurl = "in/*.jsonl"\n[alerts]\nafter = "2s"'
    )
    (tmp_path / "in").mkdir()
    declared = '<streams><stream name="s" source="far"/></streams>'
    config = tmp_path / "headrace.toml"
    async with open_node(tmp_path, START, memory_bytes=1024 * MIB, config=config) as node:
        await node.apply("reader", document("", more=declared))
        await gauge.set(900)
        (tmp_path / "in/a.jsonl").write_text('{"n": 1}\n')
        await asyncio.sleep(10)
        assert await events_of(node, "s") == []
        await gauge.set(100)
        await asyncio.sleep(10)
        assert await events_of(node, "s") == [{"n": 1}]
        alerts = [(alert["name"], alert["state"]) for alert in await events_of(node)]
        assert alerts == [("headrace.memory-short", state) for state in ("firing", "resolved")]


@pytest.mark.virtual_time
async def test_an_input_is_read_no_further_during_a_shortage(tmp_path, gauge, monkeypatch):
    monkeypatch.setattr(byte_source, "FIRST_CHUNK_BYTES", FREE_BYTES)
    monkeypatch.setattr(byte_source, "CHUNK_BYTES", FREE_BYTES)
    (tmp_path / "in.jsonl").write_bytes(SMALL * 4)
    await gauge.set(900)
    async with (
        open_node(tmp_path, START, memory_bytes=1024 * MIB) as node,
        asyncio.TaskGroup() as tasks,
    ):
        engine = node.engine
        writer = StreamWriter(engine, "s", StateTree(engine.journal, "fields"), tasks)
        tree = StateTree(engine.journal, "offsets")
        source = FileSource(engine, "run", "s", None, str(tmp_path / "in.jsonl"), tree, writer)
        monkeypatch.setattr(file_source, "MEMORY_WAIT_S", 4)
        with pytest.raises(InputError, match=r"short for 4 s, with 900 of 1,024 MiB .* --memory"):
            await source.run()
        reading = tasks.create_task(source.run())
        await asyncio.sleep(3)
        assert source.source_offset.offset <= 2 * len(SMALL)
        await gauge.set(100)
        await reading
        assert source.source_offset.accepted == 4 * SMALL.count(b"\n")


@pytest.mark.virtual_time
@pytest.mark.parametrize("recovers", [False, True])
async def test_a_wide_loop_begins_fewer_iterations_at_once_while_memory_is_tight(
    tmp_path, gauge, monkeypatch, recovers
):
    monkeypatch.setattr(blocks, "_WORKERS_AT_ONCE", 10)
    loop = '<loop over="range(30)" as="i" concurrency="30"><wait for="4s"/></loop>'
    settings = headrace.Settings(memory_bytes=1024 * MIB)
    now = asyncio.get_running_loop().time
    async with headrace.embed(tmp_path, settings=settings, now=now) as node:
        await gauge.set(800)
        began = now()
        run = await node.submit(document(loop), wait_s=0)
        await asyncio.sleep(1)
        await gauge.set(100 if recovers else 800)
        while (await node.run(run["id"]))["state"] != "finished":
            await asyncio.sleep(0.1)
        assert int(now() - began) == (5 if recovers else 12)


@asynccontextmanager
async def serving(folder):
    """Yield a node in this process, and a client of its API."""
    settings = headrace.Settings(memory_bytes=1024 * MIB)
    async with headrace.embed(folder, settings=settings) as node:
        tokens = Tokens(await node.engine.load_tree(Owner.TOKENS), "token")
        runner = web.AppRunner(application(node, tokens, dict), handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        try:
            url = f"http://127.0.0.1:{runner.addresses[0][1]}"
            async with headrace.Client(url, "token") as api:
                yield node, api
        finally:
            await runner.cleanup()


async def test_the_client_repeats_what_a_shortage_has_refused(tmp_path, gauge, monkeypatch):
    monkeypatch.setattr(transfers, "ADMISSION_WAIT_S", 0)
    monkeypatch.setattr(headrace.MemoryShortError, "retry_after_s", 0)
    events = [{"a": 1}] * 20_000
    async with serving(tmp_path) as (node, api):
        await gauge.set(900)
        answers = []
        read_problem = api._read_problem

        async def recover_at_third(response):
            answers.append((response.status, response.headers["Retry-After"]))
            if len(answers) == 3:
                await gauge.set(100)
            return await read_problem(response)

        monkeypatch.setattr(api, "_read_problem", recover_at_third)
        with monkeypatch.context() as impatient:
            impatient.setattr(client, "_SHORTAGE_PATIENCE_S", 0)
            with pytest.raises(headrace.ApiError) as refused:
                await api.publish("s", events)
        assert refused.value.code == "memory_short"
        async with api._session.get(f"{api.url}/metrics") as response:
            lines = (await response.text()).splitlines()
        metrics = {
            name: float(value)
            for name, value in (x.split() for x in lines if x.startswith("headrace_memory"))
        }
        assert metrics["headrace_memory_used_bytes"] == 900 * MIB
        assert metrics["headrace_memory_limit_bytes"] == 1024 * MIB

        await api.publish("s", events)
        assert answers == [(503, "0")] * 3
        assert node.engine.log["s"].head.end_offset == len(events)


async def test_a_small_packed_body_passes_slow_transfers_and_a_large_one_waits(tmp_path, gauge):
    async with serving(tmp_path) as (node, api):
        memory = node.engine.memory

        async def publish(body):
            headers = {"Content-Type": "application/x-ndjson", "Content-Encoding": "gzip"}
            url = f"{api.url}/v1/streams/s/events"
            async with api._session.post(url, data=gzip.compress(body), headers=headers) as reply:
                return (await reply.json())["accepted"]

        with Transfer(memory, 100 * MIB) as slow:
            await slow.grow_to(100 * MIB)
            large = asyncio.create_task(publish(SMALL * 40))
            async with asyncio.timeout(60):
                assert await publish(SMALL * 2) == 2 * SMALL.count(b"\n")
            assert not large.done()
        assert await large == 40 * SMALL.count(b"\n")
        assert memory.transfers.held_bytes == memory.small_transfers.held_bytes == 0


async def test_a_request_that_waits_for_its_run_holds_no_reservation(tmp_path, gauge):
    async with serving(tmp_path) as (node, api):
        text = WAITING + " " * 2 * FREE_BYTES
        waiting = asyncio.create_task(api.submit(text, name="large", wait="1h"))
        while not [run async for run in api.runs()]:
            assert not waiting.done(), waiting.result()
        assert node.engine.memory.transfers.held_bytes == 0
        await api.command("large", "cancel")
        await waiting


@pytest.mark.virtual_time
async def test_readers_get_parts_of_bounded_size_and_miss_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "_FIRST_READ_EVENTS", 2)
    monkeypatch.setattr(streams, "_READ_BYTES", 5000)
    body = b'{"t":"%b"}\n' % (b"x" * 1000) * 40
    async with open_node(tmp_path, START) as node:
        await node.streams.publish("s", body)
        parts = [part async for part in node.streams.read("s")]
        assert (b"".join(parts), max(map(len, parts)) < 6000) == (body, True)

        for number in range(20):
            node.events.publish("alert", number, MIB)
        batches = node.events.follow(0, node.closing)
        assert [[e.data for e in await anext(batches)] for _ in range(2)] == [[4], [5]]
        await batches.aclose()
