"""Deleting runs and events needs little space, frees much, and what prevents it is shown."""

import asyncio
import resource
import shutil
import sqlite3
from contextlib import aclosing, closing, contextmanager
from pathlib import Path

import pytest

from headrace.api.metrics import exposition
from headrace.node.holds import HOLDS_PER_STREAM_MAX
from headrace_engine.storage import (
    AttemptRecord,
    Changes,
    RunFilter,
    RunRecord,
    StoreFullError,
    purging,
    sqlite_purge,
)
from headrace_engine.storage.directory import DATABASE, WRITE_AHEAD_LOG
from headrace_engine.storage.migrations import migrate
from headrace_engine.storage.sqlite import SqliteStore
from support.catalog import doc, numbers, on_node, publish, stop
from support.faults import compact_early, set_disk_low
from support.server import Server
from support.shell import wait_until
from support.world import CrashError

MIB = 2**20
RELEASED = Path(__file__).parents[1] / "stored" / "0.1.0"
KEPT_FOR_A_MINUTE = '<stream name="in" retain="1m"/>'
READER = '<pipeline from="in"/>'


def ended_run(run_id, values, value_bytes):
    """Return a finished run with that many attempts, entries and values of keyed state."""
    value = b"x" * value_bytes
    return Changes(
        documents={run_id: b"<dscl/>"},
        runs={run_id: RunRecord(run_id, "n", run_id, "finished", 0, 0, None)},
        attempts=[
            AttemptRecord(run_id, n, "a", "", 1, None, 0, 0, None, None, None, None, value)
            for n in range(values)
        ],
        entries={(run_id, f"{n}"): value for n in range(values)},
        keyed_state={(f"{run_id}/stage", f"{n}"): value for n in range(values)},
    )


def rows_of(data, run_id):
    """Count a run's rows in all tables, as another process sees them."""
    sql = """SELECT (SELECT count(*) FROM runs WHERE id = :id)
        + (SELECT count(*) FROM documents WHERE digest = :id)
        + (SELECT count(*) FROM attempts WHERE run = :id)
        + (SELECT count(*) FROM entries WHERE owner = :id)
        + (SELECT count(*) FROM cells WHERE owner = :id || '/stage')"""
    with closing(sqlite3.connect(data / DATABASE)) as db:
        return db.execute(sql, {"id": run_id}).fetchone()[0]


async def store_with(data, changes):
    async with aclosing(SqliteStore(data)) as store:
        await migrate(store)
        await store.commit(changes)


async def delete(store, run_id):
    await store.hide_runs([run_id])
    await store.purge_runs([run_id])
    await store.purge_documents()


@contextmanager
def no_file_grows_past(size_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("is_released", [False, True])
async def test_the_database_and_its_log_shrink(tmp_path, is_released):
    if is_released:
        shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    async with aclosing(SqliteStore(tmp_path)) as store:
        await migrate(store)
        await store.commit(ended_run("old", 8, MIB))
        await store.commit(ended_run("new", 2, 10_000))
        await delete(store, "old")
        await store.shrink(is_urgent=False)
        assert (tmp_path / DATABASE).stat().st_size < MIB
        assert (tmp_path / WRITE_AHEAD_LOG).stat().st_size <= sqlite_purge.WAL_BYTES
        assert (rows_of(tmp_path, "old"), rows_of(tmp_path, "new")) == (0, 8)
        assert await store.problems() == []


@pytest.mark.parametrize(("values", "value_bytes"), [(1, 3 * MIB), (1500, 2000)])
async def test_deleting_takes_far_less_space_than_the_run_has(
    tmp_path, monkeypatch, values, value_bytes
):
    monkeypatch.setattr(purging, "STEP_BYTES", MIB // 4)
    await store_with(tmp_path, ended_run("old", values, value_bytes))
    async with aclosing(SqliteStore(tmp_path)) as store:
        await delete(store, "old")
        assert (tmp_path / WRITE_AHEAD_LOG).stat().st_size < MIB
    assert rows_of(tmp_path, "old") == 0


async def test_a_step_that_finds_no_room_harms_nothing(tmp_path):
    await store_with(tmp_path, ended_run("old", 50, 2000))
    async with aclosing(SqliteStore(tmp_path)) as store:
        with no_file_grows_past(1), pytest.raises(StoreFullError):
            await delete(store, "old")
        await store.commit(ended_run("new", 1, 1))
        await delete(store, "old")
        assert await store.problems() == []
    assert (rows_of(tmp_path, "old"), rows_of(tmp_path, "new")) == (0, 5)


@pytest.mark.virtual_time
async def test_deleting_waits_for_a_reader_that_keeps_the_log_from_being_reused(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(sqlite_purge, "_BACKLOG_PAGES_MAX", 10)
    monkeypatch.setattr(purging, "STEP_ROWS", 20)
    await store_with(tmp_path, ended_run("old", 100, 2000))
    async with aclosing(SqliteStore(tmp_path)) as store:
        with closing(sqlite3.connect(tmp_path / DATABASE)) as backup:
            backup.execute("BEGIN")
            backup.execute("SELECT * FROM owner").fetchall()
            deletion = asyncio.create_task(delete(store, "old"))
            await asyncio.sleep(5)
            await store.commit(ended_run("new", 1, 1))
            assert rows_of(tmp_path, "old") > 200
        await deletion
    assert rows_of(tmp_path, "old") == 0


@pytest.mark.parametrize("steps", [0, 3, 6])
def test_a_crash_between_steps_shows_no_half_run_and_leaks_nothing(tmp_path, monkeypatch, steps):
    monkeypatch.setattr(purging, "STEP_ROWS", 5)
    data = tmp_path / "data"
    purge = sqlite_purge._purge
    steps_left = iter(range(steps))

    def purge_until_the_crash(*arguments):
        if next(steps_left, None) is None:
            raise CrashError
        return purge(*arguments)

    async def crash():
        await store_with(data, ended_run("old", 10, 1))
        async with aclosing(SqliteStore(data)) as store:
            with pytest.raises(CrashError):
                await delete(store, "old")
        async with aclosing(SqliteStore(data)) as store:
            assert await store.runs(RunFilter(id="old"), 1) == []
            assert await store.count_runs_by_state() == {}

    with monkeypatch.context() as patch:
        patch.setattr(sqlite_purge, "_purge", purge_until_the_crash)
        asyncio.run(crash())
    assert rows_of(data, "old") == 32 - 5 * steps
    on_node(tmp_path, lambda node: asyncio.sleep(1), retain_runs_s=1e12)
    assert rows_of(data, "old") == 0


def test_expired_events_leave_a_low_disk_and_their_columns_stay_known(tmp_path, monkeypatch):
    compact_early(monkeypatch, 100)
    data = tmp_path / "data"

    async def scenario(node):
        await node.submit(doc(streams=KEPT_FOR_A_MINUTE, name="keeper"))
        await publish(node, "in", 100)
        await node.streams.publish("in", b'{"only_in_the_tail": "%b"}' % (b"x" * 2 * MIB))
        await asyncio.sleep(50)
        await publish(node, "in", 7, 9)
        assert list(data.glob("segments/in/*"))
        set_disk_low(node, True)
        await asyncio.sleep(25)
        assert not list(data.glob("segments/in/*"))
        assert sum(file.stat().st_size for file in data.glob("tail/*")) < MIB
        assert await numbers(node, "in") == [7, 8]
        (remembered,) = node.engine.log.segments.removed_schemas("in")
        assert "only_in_the_tail" in remembered.names

    on_node(tmp_path, scenario)


def test_a_stopped_run_is_shown_with_its_bytes_until_it_is_cancelled(tmp_path, monkeypatch):
    compact_early(monkeypatch, 100)

    async def scenario(node):
        run = await node.submit(doc(READER, '<stream name="in" retain="10m"/>', "reader"))
        await publish(node, "in", 100)
        await stop(node, run)
        await publish(node, "in", 1000)
        assert await node.streams.holds.listing() == []
        await asyncio.sleep(660)
        (file,) = (tmp_path / "data").glob("segments/in/*")
        size = file.stat().st_size
        assert (await node.streams.describe("in"))["holds"] == [
            {"stream": "in", "run": run["id"], "document": "reader", "state": "stopped", "events": 1000, "bytes": size}
        ]  # fmt: skip
        labels = f'document="reader",run="{run["id"]}",state="stopped",stream="in"'
        assert f"held_bytes{{{labels}}} {size}.0" in (await exposition(node)).decode()

        set_disk_low(node, True)
        await asyncio.sleep(3)
        (alert,) = node.alerts.listing(None, 9)["alerts"]
        assert f"stopped run {run['id']} of reader holds {size:,} bytes of in" in alert["message"]

        await asyncio.sleep(15)
        await node.command(run["id"], "cancel")
        await asyncio.sleep(12)
        assert await node.streams.holds.listing() == []
        assert not file.exists()

    on_node(tmp_path, scenario)


@pytest.mark.parametrize("runs", [HOLDS_PER_STREAM_MAX, HOLDS_PER_STREAM_MAX + 1])
def test_the_runs_that_hold_the_most_are_listed(tmp_path, runs):
    async def scenario(node):
        for number in range(runs):
            run = await node.submit(doc(READER, KEPT_FOR_A_MINUTE, f"reader{number}"))
            await asyncio.sleep(0.1)
            await stop(node, run)
            await publish(node, "in", 1)
        await asyncio.sleep(70)
        holds = await node.streams.holds.listing()
        assert [hold["events"] for hold in holds] == [runs - n for n in range(HOLDS_PER_STREAM_MAX)]

    on_node(tmp_path, scenario)


def test_the_command_line_shows_a_failed_run_that_holds_events(shell):
    server = Server(shell).start()
    failing = doc(f"<fail/>{READER}", '<stream name="in" retain="1s"/>', "broken")
    run = server.submit(failing, "wait=5s")
    server.publish("in", [{"n": 1}])
    wait_until(lambda: server.ok("GET", "/v1/streams")["holds"])
    (line,) = [line for line in shell("streams").stdout.splitlines() if run in line]
    *cells, size = line.split()
    assert cells == ["in", run, "broken", "failed", "1"]
    assert int(size) > 0
