"""The embedded store's log files: what they cost, when they go, and what crashes and damage do."""

import asyncio
import errno
import fcntl
import os
import random
import shutil
import sqlite3
import sys
import threading
from contextlib import aclosing, asynccontextmanager, closing, contextmanager
from pathlib import Path

import pytest

from headrace.cli import maintenance
from headrace_engine.log.verification import verify
from headrace_engine.storage import BatchRecord, Changes, StoreError, checksums, log_files
from headrace_engine.storage.inventory import refuse_mismatch
from headrace_engine.storage.log_cleaner import LINGER_S
from headrace_engine.storage.migrations import migrate
from headrace_engine.storage.sqlite import SqliteStore
from support.faults import read_events
from support.world import document, open_node

pytestmark = pytest.mark.virtual_time

STORED = Path(__file__).parents[1] / "stored"
START = "2026-03-01T00:00Z"
MIB = 2**20


def batch(stream, offset, size=100):
    content = random.Random(f"{stream}{offset}").randbytes(size)
    return BatchRecord(stream, 0, offset, offset + 1, checksums.with_trailer(content))


async def tail_of(store, stream):
    return await store.batches(stream, 0, 2**40, 2**40)


def files(data):
    return sorted(data.glob("tail/*.batches"))


def is_on_disk(data, content):
    return any(content in path.read_bytes() for path in data.rglob("*") if path.is_file())


@asynccontextmanager
async def running(data):
    """Open a store as an engine does, with its cleaner at work."""
    async with aclosing(SqliteStore(data)) as store, asyncio.TaskGroup() as tasks:
        await refuse_mismatch(store)
        await migrate(store)
        cleaner = tasks.create_task(store.reclaim_space(lambda *damage: pytest.fail(str(damage))))
        yield store
        cleaner.cancel()


@contextmanager
def watching(names, notice):
    """Call `notice` before and after each call, on any thread, of the built-ins with these names."""

    def profile(frame, event, function):
        if event in ("c_call", "c_return") and function.__name__ in names:
            notice(function.__name__)

    threading.setprofile_all_threads(profile)
    try:
        yield
    finally:
        threading.setprofile_all_threads(None)
        sys.setprofile(None)


@contextmanager
def crashes_of(data):
    """Collect copies of a data directory as `kill -9` would leave it, around each of its writes."""
    copies = []

    def copy(_):
        target = data.with_name(f"crash-{len(copies)}")
        copies.append(shutil.copytree(data, target, ignore=shutil.ignore_patterns("*-shm")))

    with watching({"pwritev", "commit", "unlink"}, copy):
        yield copies


@pytest.mark.parametrize("has_direct_io", [True, False])
async def test_batches_of_any_size_and_alignment_read_back(tmp_path, monkeypatch, has_direct_io):
    if not has_direct_io:
        refuse_direct_io(monkeypatch)
    rng = random.Random(1)
    memory = memoryview(rng.randbytes(3 * MIB))
    sizes = [1, 4064, 4096, 2**17 - 1, 2**17, 2**17 + 4095, MIB, MIB + 1, 2 * MIB] + [99_000] * 12
    written = []
    async with running(tmp_path) as store:
        for group in [sizes, *([size] for size in sizes[:9])]:
            new = [
                BatchRecord("s", 0, n, n + 1, memory[rng.randrange(5000) :][:size])
                for n, size in enumerate(group, len(written))
            ]
            await store.commit(Changes(batches=new))
            written += new
            assert await store.batches("s", new[0].start, new[-1].stop, 2**40) == new
    async with running(tmp_path) as store:
        assert await tail_of(store, "s") == written
    assert (tmp_path / "headrace.db").stat().st_size < MIB // 4


def refuse_direct_io(monkeypatch):
    """Act as a file system that takes the flag, and then refuses the I/O."""

    def refusing(real):
        def call(handle, *arguments):
            if fcntl.fcntl(handle, fcntl.F_GETFL) & getattr(os, "O_DIRECT", 0):
                raise OSError(errno.EINVAL, "Invalid argument")
            return real(handle, *arguments)

        return call

    monkeypatch.setattr(os, "pwritev", refusing(os.pwritev))
    monkeypatch.setattr(os, "preadv", refusing(os.preadv))


async def test_a_hundred_streams_cost_one_write_and_no_events_cost_none(tmp_path):
    calls = []
    async with running(tmp_path) as store:
        await store.commit(Changes(batches=[batch("first", 0)]))
        with watching({"pwritev", "fsync", "commit"}, calls.append):
            await store.commit(Changes(batches=[batch(f"s{n}", 0) for n in range(100)]))
            await store.commit(Changes(entries={("o", "k"): b"1"}))
    assert calls[::2] == ["pwritev", "commit", "commit"]


async def test_a_quiet_stream_does_not_keep_a_busy_one_s_files(tmp_path, monkeypatch):
    monkeypatch.setattr(log_files, "FILE_BYTES", 2 * MIB)
    quiet = [batch("quiet", n) for n in range(6)]
    async with running(tmp_path) as store:
        for n in range(6):
            await store.commit(Changes(batches=[batch("busy", n, MIB), quiet[n]]))
        await store.commit(Changes(trimmed={"busy": 6}))
        await asyncio.sleep(5)
        assert sum(file.stat().st_size for file in files(tmp_path)) < 2**15
        assert await tail_of(store, "quiet") == quiet

        await store.commit(Changes(trimmed={"quiet": 6}))
        await asyncio.sleep(5)
        assert files(tmp_path) == []


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_trimmed_batch_leaves_the_disk_however_small(tmp_path, restarts):
    gone = batch("gone", 0)
    kept = batch("kept", 0, 50_000)
    async with running(tmp_path) as store:
        await store.commit(Changes(batches=[kept, gone]))
        await store.commit(Changes(trimmed={"gone": 1}))
        assert is_on_disk(tmp_path, gone.data)
        if not restarts:
            await asyncio.sleep(LINGER_S + 5)
            assert not is_on_disk(tmp_path, gone.data)
    async with running(tmp_path) as store:
        await asyncio.sleep(1)
        assert not is_on_disk(tmp_path, gone.data)
        assert await tail_of(store, "kept") == [kept]


async def test_expired_events_leave_a_server_s_disk(tmp_path):
    async with open_node(tmp_path, START) as node:
        await node.submit(
            document(
                '<wait signal="go"/>', more='<streams><stream name="s" retain="1m"/></streams>'
            )
        )
        await node.streams.publish("s", b'{"secret": "swordfish"}\n')
        await node.streams.publish("other", b'{"n": 1}\n')
        assert is_on_disk(tmp_path, b"swordfish")
        await asyncio.sleep(LINGER_S + 180)
        assert not is_on_disk(tmp_path, b"swordfish")
        assert await read_events(node, "other") == [{"n": 1}]


async def test_a_reader_follows_a_batch_that_is_moved_under_it(tmp_path, monkeypatch):
    async with running(tmp_path) as store:
        await store.commit(Changes(batches=[batch("busy", 0, 2 * MIB), batch("quiet", 0)]))
        (old,) = files(tmp_path)
        async with aclosing(SqliteStore(tmp_path, is_owner=False)) as reader:
            on_files = reader._threads.on_files

            async def after_cleaning(*job):
                await store.commit(Changes(trimmed={"busy": 1}))
                await asyncio.sleep(5)
                return await on_files(*job)

            monkeypatch.setattr(reader._threads, "on_files", after_cleaning)
            assert await tail_of(reader, "quiet") == [batch("quiet", 0)]
            assert not old.exists()


async def test_a_crash_at_any_point_of_appending_or_cleaning_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(log_files, "FILE_BYTES", 8192)
    data = tmp_path / "data"
    acknowledged = []
    async with running(data) as store:
        with crashes_of(data) as crashes:
            for n in range(3):
                await store.commit(Changes(batches=[batch("a", n), batch("b", n)]))
                acknowledged.append(len(crashes))
            await store.commit(Changes(trimmed={"a": 3}))
            await asyncio.sleep(LINGER_S + 5)
    assert len(crashes) > 30
    for number, crashed in enumerate(crashes):
        async with running(crashed) as store:
            await asyncio.sleep(1)
            found = await tail_of(store, "b")
            assert found == [batch("b", n) for n in range(len(found))]
            assert len(found) >= sum(number >= count for count in acknowledged)
            await store.commit(Changes(trimmed={"a": 3, "b": 3}))
            await asyncio.sleep(5)
            assert files(crashed) == []


@pytest.mark.parametrize("release", ["0.1.0", "0.1.0-in-flight/sqlite/data"])
async def test_a_crash_at_any_point_of_a_migration_loses_nothing(tmp_path, monkeypatch, release):
    data = shutil.copytree(STORED / release, tmp_path / "data")
    with closing(sqlite3.connect(data / "headrace.db")) as db:
        rows = db.execute("SELECT * FROM batches ORDER BY stream, stop").fetchall()
    expected = [BatchRecord(*row[:4], checksums.with_trailer(row[4])) for row in rows]
    monkeypatch.setattr(log_files, "FILE_BYTES", sum(len(row[4]) for row in rows) // 3)
    with crashes_of(data) as crashes:
        async with running(data):
            assert len(files(data)) > 1
    for crashed in [*crashes, data]:
        async with aclosing(SqliteStore(crashed, is_owner=False)) as store:
            findings = await verify(store)
            assert (findings.batches, findings.losses, findings.unknown) == (len(rows), [], [])
        async with running(crashed) as store:
            assert len(files(crashed)) == len(files(data))
            streams = dict.fromkeys(one.stream for one in expected)
            assert [one for stream in streams for one in await tail_of(store, stream)] == expected
        with closing(sqlite3.connect(crashed / "headrace.db")) as db:
            assert db.execute("SELECT count(*) FROM batches").fetchone() == (0,)
            assert db.execute("PRAGMA freelist_count").fetchone() == (0,)


def fill_disk(monkeypatch):
    """Let each write through in part, and then fail it."""
    real = os.pwritev

    def torn(handle, buffers, position):
        real(handle, [buffers[0][:4096]], position)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwritev", torn)


async def test_a_torn_write_on_a_full_disk_harms_nothing(tmp_path, monkeypatch):
    async with running(tmp_path) as store:
        await store.commit(Changes(batches=[batch("s", 0)]))
        with monkeypatch.context() as patch:
            fill_disk(patch)
            with pytest.raises(StoreError, match="the disk is full"):
                await store.commit(Changes(batches=[batch("s", 1, 9000)]))
    async with running(tmp_path) as store:
        await store.commit(Changes(batches=[batch("s", 1)]))
        assert await tail_of(store, "s") == [batch("s", 0), batch("s", 1)]


async def test_the_cleaner_waits_out_a_full_disk(tmp_path, monkeypatch):
    async with running(tmp_path) as store:
        await store.commit(Changes(batches=[batch("busy", 0, 2 * MIB), batch("quiet", 0)]))
        before = files(tmp_path)
        with monkeypatch.context() as patch:
            fill_disk(patch)
            await store.commit(Changes(trimmed={"busy": 1}))
            await asyncio.sleep(100)
            assert files(tmp_path) == before
        await asyncio.sleep(100)
        assert not before[0].exists()
        assert await tail_of(store, "quiet") == [batch("quiet", 0)]


async def publish(folder, numbers):
    async with open_node(folder, START) as node:
        for n in numbers:
            await node.streams.publish("s", b'{"n": %d}\n' % n)


async def numbers_in(folder):
    async with open_node(folder, START) as node:
        return [event["n"] for event in await read_events(node, "s")]


async def refusal(folder):
    with pytest.raises(StoreError) as refused:
        await numbers_in(folder)
    return str(refused.value)


async def test_a_missing_file_is_refused_until_it_is_back_or_given_up(tmp_path):
    data = tmp_path / "data"
    await publish(tmp_path, [0, 1])
    await publish(tmp_path, [2])
    first = files(data)[0]
    first.rename(tmp_path / "away")
    assert f"lacks tail/{first.name}" in await refusal(tmp_path)
    (tmp_path / "away").rename(first)
    assert await numbers_in(tmp_path) == [0, 1, 2]

    first.unlink()
    (loss,) = (await maintenance.verify_directory(data, set_aside=True)).losses
    assert loss.offsets == [(0, 2)]
    assert await numbers_in(tmp_path) == [2]


async def test_a_short_file_stops_readers_and_backups_until_it_is_set_aside(tmp_path):
    data = tmp_path / "data"
    await publish(tmp_path, [0, 1, 2])
    os.truncate(files(data)[0], 2 * 4096 + 100)
    async with open_node(tmp_path, START) as node:
        with pytest.raises(StoreError, match="missing or cut short"):
            await read_events(node, "s")
        with pytest.raises(StoreError, match="missing or cut short"):
            await node.engine.store.copy_to(tmp_path / "copy")
    (loss,) = (await maintenance.verify_directory(data, set_aside=True)).losses
    assert loss.offsets == [(2, 3)]
    assert await numbers_in(tmp_path) == [0, 1]


async def test_a_file_that_is_ahead_of_its_database_is_refused_and_kept(tmp_path):
    data = tmp_path / "data"
    older = tmp_path / "older"
    async with open_node(tmp_path, START) as node:
        for n in range(4):
            await node.streams.publish("s", b'{"n": %d}\n' % n)
            if n == 0:
                shutil.copytree(data, older, ignore=shutil.ignore_patterns("tail", "*-shm"))
    shutil.copytree(older, data, dirs_exist_ok=True)
    (file,) = files(data)
    content = file.read_bytes()
    for _ in range(3):
        assert "verify --set-aside" in await refusal(tmp_path)

    findings = await maintenance.verify_directory(data, set_aside=True)
    assert findings.ahead == [f"tail/{file.name}"]
    assert await numbers_in(tmp_path) == [0]
    assert file.with_suffix(".damaged").read_bytes() == content


async def test_log_files_without_their_database_are_refused(tmp_path):
    await publish(tmp_path, [0])
    for file in tmp_path.glob("data/headrace.db*"):
        file.unlink()
    assert "has tail/ of a store, but no headrace.db" in await refusal(tmp_path)
