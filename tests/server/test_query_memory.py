"""Queries keep within the memory budget, spill within the disk's reserve, and free their workers."""

import asyncio
import json
import shutil
import stat
from contextlib import aclosing

import psutil
import pytest

import headrace
from headrace_dscl.errors import InvalidError
from headrace_engine.questions import Question
from headrace_engine.storage.spilling import SpillSpace
from headrace_services.warehouse import sources, warehouse
from headrace_services.warehouse.spool import spooled
from support.queries import exact_answer
from support.server import Server
from support.shell import wait_until
from support.world import document

MIB = 2**20
ENDLESS = "select sum(hash(range)) from range(100000000000000)"
SMALL_LIMITS = "[query]\nmemory_mib = 128"


def distinct(count):
    """A query that needs about 1 KiB for each row."""
    texts = f"select distinct repeat(range::text || '.', 150) from range({count})"
    return f"select count(*) from ({texts})"


def spill_files(folder):
    return [f for f in folder.glob("**/.headrace-scratch/*/*") if not f.name.endswith("_owner")]


def embedded(folder, config=""):
    """A node with a budget of 1 GiB for its workers. The test process has more than that itself."""
    (folder / "headrace.toml").write_text(f"{SMALL_LIMITS}\n{config}")
    settings = headrace.Settings(config=folder / "headrace.toml", memory_bytes=1024 * MIB)
    return headrace.embed(folder / "data", None, settings)


@pytest.fixture(autouse=True)
def pytest_is_not_counted(monkeypatch):
    monkeypatch.setattr("headrace_broker.memory.usage.own_bytes", lambda: 0)


async def until(ready):
    await asyncio.to_thread(wait_until, ready)


async def test_a_query_spills_as_far_as_the_disk_has_room(tmp_path, monkeypatch):
    async with embedded(tmp_path) as node:
        assert (await exact_answer(node, distinct(130_000)))["rows"] == [[130_000]]
        await until(lambda: not spill_files(tmp_path))
        monkeypatch.setattr(SpillSpace, "free_bytes", lambda _: MIB)
        with pytest.raises(InvalidError, match="the disk has too little room"):
            await exact_answer(node, distinct(130_000))
        await until(lambda: not spill_files(tmp_path))


async def test_a_query_gives_up_its_files_when_others_fill_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(
        SpillSpace, "free_bytes", lambda _: -1 if spill_files(tmp_path) else 1024 * MIB
    )
    async with embedded(tmp_path) as node:
        with pytest.raises(InvalidError, match="the disk has too little room"):
            await exact_answer(node, distinct(10**9))
        await until(lambda: not spill_files(tmp_path))


def test_spill_files_are_private_and_end_with_a_killed_server(shell):
    shell.write("headrace.toml", SMALL_LIMITS)
    server = Server(shell).start("--memory", "1024")
    connection = server.connect("POST", "/v1/query", {"sql": distinct(10**9)})
    wait_until(lambda: spill_files(shell.folder))
    file = spill_files(shell.folder)[0]
    assert [stat.S_IMODE(each.stat().st_mode) for each in file.parents[:2]] == [0o700, 0o700]
    for sql in f"from read_blob('{file}')", f"from '{file}'", "set memory_limit = '1TB'":
        assert server("POST", "/v1/query", {"sql": sql}).status == 400
    server.process.kill()
    connection.close()
    wait_until(lambda: not file.parent.exists())


async def test_what_cannot_spill_is_held_to_a_share_of_the_budget(tmp_path):
    def text_of(size_mib):
        return f"select length(repeat('x' || range, {size_mib * MIB // 2})) from range(1)"

    async with embedded(tmp_path) as node:
        assert (await exact_answer(node, text_of(100)))["rows"] == [[100 * MIB]]
        with pytest.raises(InvalidError, match="more memory") as refusal:
            await exact_answer(node, text_of(300))
        assert "--memory, of which a query may have 289 MiB" in refusal.value.hint


async def test_cancelling_a_run_or_dropping_a_request_frees_its_worker(tmp_path):
    async with embedded(tmp_path) as node:
        memory = node.engine.memory.workers
        await exact_answer(node, "select 1")
        children = psutil.Process().children()
        (worker,) = [each for each in children if str(tmp_path) in " ".join(each.cmdline())]
        run = await node.submit(document(f"<query>{ENDLESS}</query>"))
        request = asyncio.create_task(exact_answer(node, ENDLESS))
        await until(lambda: memory.held_bytes == 240 * MIB)
        request.cancel()
        await node.command(run["id"], "cancel")
        await until(lambda: not memory.held_bytes and not worker.is_running())


async def test_what_passes_through_the_server_is_limited(tmp_path, monkeypatch):
    async def run_query(sql):
        return await node.submit(document(f"<query>{sql}</query>"), wait_s=60)

    monkeypatch.setattr(warehouse, "ANSWER_UNPACKED_SHARE", 1 / 1024)
    (tmp_path / "t.jsonl").write_text('{"k": 1, "v": "a"}\n{"k": 2, "v": 2.5}\n')
    async with embedded(tmp_path, '[tables.t]\nurl = "t.jsonl"') as node:
        texts = "select repeat('x', 1020) as s from range({})"
        assert (await run_query(texts.format(1000)))["state"] == "finished"
        assert "1 MiB unpacked" in (await run_query(texts.format(1050)))["error"]["message"]

        for number in range(3):
            await node.streams.publish("e", b'{"n": %d}\n' % number)
        monkeypatch.setattr(sources, "TAIL_SHARE", 0)
        async with node.engine.compactor.paused():
            with pytest.raises(InvalidError, match="too much of 'e' waits to be compacted"):
                await exact_answer(node, "select count(*) from e")
        with monkeypatch.context() as full_disk:
            full_disk.setattr(SpillSpace, "free_bytes", lambda _: 0)
            with pytest.raises(InvalidError, match="the disk has too little room"):
                await exact_answer(node, "from t")
        assert (await exact_answer(node, "from t"))["rows"] == [[1, "a"], [2, 2.5]]
        assert not spill_files(tmp_path)
        monkeypatch.setattr(sources, "TAIL_SHARE", 1 / 4)
        assert (await exact_answer(node, "select count(*) from e"))["rows"] == [[3]]


async def test_a_client_that_does_not_read_holds_no_worker(tmp_path):
    question = Question("select range, repeat('x', 100) from range(60000)")
    async with embedded(tmp_path) as node, aclosing(node.warehouse.answer(question, "json")) as got:
        parts = [await anext(got)]
        await until(lambda: not node.engine.memory.workers.held_bytes)
        parts += [part async for part in got]
    assert len(parts) > 3
    assert [row[0] for row in json.loads(b"".join(parts))["rows"]] == list(range(60_000))


async def numbered(count, ended):
    try:
        for number in range(count):
            yield bytes([number]) * 1000
    finally:
        ended.set()


async def test_an_answer_is_whole_though_the_disk_has_no_room_for_it(tmp_path):
    space = SpillSpace(tmp_path, shutil.disk_usage(tmp_path).total)
    parts = [part async for part in spooled(numbered(9, asyncio.Event()), space, 60)]
    assert [part[0] for part in parts] == list(range(9))
    assert not space.folder.exists()


async def test_an_answer_that_is_not_read_is_dropped(tmp_path):
    space = SpillSpace(tmp_path, shutil.disk_usage(tmp_path).total)
    ended = asyncio.Event()
    parts = spooled(numbered(9, ended), space, 0.01)
    await anext(parts)
    await ended.wait()
    with pytest.raises(InvalidError, match="was not read"):
        _ = [part async for part in parts]
