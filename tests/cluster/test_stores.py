"""What every store must do, against a model of it."""

import asyncio
import math
import random
import shutil
import socket
from collections import Counter
from contextlib import aclosing, asynccontextmanager

import pytest

from headrace_engine.storage import (
    AttemptRecord,
    BatchRecord,
    Changes,
    RunFilter,
    RunRecord,
    StoreError,
)
from headrace_engine.storage.directory import DATABASE
from headrace_engine.storage.lease import Database
from headrace_engine.storage.postgres import PostgresStore
from headrace_engine.storage.purging import DELETED, UnusedDocuments
from headrace_engine.storage.sqlite import SqliteStore
from support.brokers import free_port

LONG = random.Random(0).randbytes(3000).hex()
WORDS = [
    "",
    "a",
    "A",
    "a/b",
    "a b",
    "a%",
    "é",
    "\U0001f600",
    "\uffff",
    LONG,
    LONG + "a",
    LONG + "b",
]
RUNS = [f"r{n}" for n in range(6)]
STATES = "running", "waiting", "finished"


@pytest.fixture(params=["sqlite", "postgres"])
def opened(request, tmp_path):
    url = request.param == "postgres" and request.getfixturevalue("postgres").url

    @asynccontextmanager
    async def open_store():
        if not url:
            async with aclosing(SqliteStore(tmp_path)) as store:
                yield store
            return
        async with aclosing(Database(url, tmp_path)) as database:
            segments, epoch = await database.open(), await database.claim("me")
            yield PostgresStore(database, segments, epoch)
            await database.release(epoch)

    return open_store


class Model:
    """What a store should hold after some random commits, as plain dicts and lists."""

    def __init__(self):
        self.rng = random.Random(1)
        self.runs, self.attempts, self.entries, self.keyed_state = {}, {}, {}, {}
        self.batches = []
        self.sizes = Counter()

    def change(self):
        """Return a random transaction, after applying it to the model."""
        rng = self.rng
        changes = Changes(documents={"d": b"<dscl/>"})
        for run in rng.sample(RUNS, 3):
            changes.runs[run] = RunRecord(
                run, rng.choice(WORDS), "d", rng.choice(STATES), rng.random(), rng.choice([None, rng.random()]),
                rng.choice([None, b"\0"]), rng.choice([None, rng.random()]), rng.choice([None, "r0"]),
            )  # fmt: skip
        for _ in range(6):
            slot = rng.choice(RUNS), rng.randint(-2, 2)
            changes.attempts.append(
                AttemptRecord(
                    *slot, "a", "", 1, None, rng.random(), 0.5, None, "s", b"{}", None, b"1"
                )
            )
        for values in changes.entries, changes.keyed_state:
            for _ in range(30):
                key = rng.choice(WORDS + RUNS), rng.choice([*WORDS, "a\0b"])
                values[key] = rng.choice([None, b"", rng.randbytes(9), rng.randbytes(9000)])
        changes.cleared = rng.sample(WORDS[1:], rng.random() < 0.3)
        changes.dropped = [(rng.choice(WORDS + RUNS), rng.choice(WORDS[1:])) for _ in range(3)]
        for stream in rng.choices(["s", LONG], k=3):
            start = self.sizes[stream]
            self.sizes[stream] += rng.randint(1, 5)
            changes.batches.append(
                BatchRecord(stream, 0, start, self.sizes[stream], rng.randbytes(100))
            )
        changes.trimmed = {"s": self.sizes["s"] // 2}

        self.runs |= changes.runs
        self.attempts |= {attempt[:2]: attempt for attempt in changes.attempts}
        self.entries = {
            (owner, key): value
            for (owner, key), value in self.entries.items()
            if not any(owner == one and key.startswith(prefix) for one, prefix in changes.dropped)
        } | changes.entries
        self.keyed_state = {
            k: v for k, v in self.keyed_state.items() if not k[0].startswith((*changes.cleared,))
        } | changes.keyed_state
        self.batches = [
            b for b in self.batches + changes.batches if b.stop > changes.trimmed.get(b.stream, 0)
        ]
        return changes

    async def delete_some_runs(self, store):
        runs = self.rng.sample(RUNS, self.rng.randint(0, 2))
        await store.hide_runs(runs)
        self.runs = {k: v for k, v in self.runs.items() if k not in runs}
        assert await store.runs(RunFilter(), -1) == sorted(self.runs.values(), reverse=True)
        assert await store.count_runs_by_state() == Counter(r.state for r in self.runs.values())
        await store.purge_runs(runs)
        await store.purge_documents()
        await store.shrink(is_urgent=True)
        assert await store.runs(RunFilter(states=(DELETED,)), -1) == []
        self.attempts = {k: v for k, v in self.attempts.items() if k[0] not in runs}
        self.entries = {k: v for k, v in self.entries.items() if k[0] not in runs}
        self.keyed_state = {k: v for k, v in self.keyed_state.items() if k[0] not in runs}

    async def compare(self, store):
        def owned(values, owner):
            return sorted(
                (key[1], value)
                for key, value in values.items()
                if key[0] == owner and value is not None
            )

        for owner in WORDS + RUNS:
            state = owned(self.keyed_state, owner)
            assert sorted(await store.entries(owner)) == owned(self.entries, owner)
            assert await store.keyed_state(owner, WORDS) == {k: v for k, v in state if k in WORDS}
            start, stop = sorted(self.rng.sample(WORDS, 2))
            assert (
                await store.scan(owner, start, stop, 3)
                == [c for c in state if start <= c[0] < stop][:3]
            )
            attempts = [a for a in self.attempts.values() if a.run == owner]
            assert await store.attempts(owner) == sorted(attempts, key=lambda a: a.started)
        runs = sorted(self.runs.values(), reverse=True)
        name = self.rng.choice(WORDS)
        for wanted, fits in (
            (RunFilter(), lambda r: True),
            (RunFilter(id="r1"), lambda r: r.id == "r1"),
            (RunFilter(id="\0"), lambda r: False),
            (RunFilter(name=name), lambda r: r.name == name),
            (
                RunFilter(states=STATES[:2], before="r4"),
                lambda r: r.state in STATES[:2] and r.id < "r4",
            ),
            (
                RunFilter(parent="r0", ended_before=0.5),
                lambda r: r.parent and (r.ended or math.inf) < 0.5,
            ),
        ):
            assert await store.runs(wanted, -1) == [*filter(fits, runs)]
        assert await store.runs(RunFilter(), 2) == runs[:2]
        assert await store.count_runs_by_state() == Counter(r.state for r in runs)
        due = sorted((r.wake, r.id) for r in runs if r.state == "waiting" and r.wake)
        assert await store.next_due_runs(2) == [(run, wake) for wake, run in due[:2]]
        assert await store.document("d") == b"<dscl/>"
        for stream, size in self.sizes.items():
            start = self.rng.randrange(size // 2, size)
            batches = [b for b in self.batches if b.stream == stream and b.stop > start]
            assert await store.batches(stream, start, size, 250) == batches[:3]
            assert await store.batches(stream, start, start + 1, 250) == batches[:1]
            assert await store.batch_bytes(stream, start, size - 1) == 100 * (len(batches) - 1)


async def test_a_store_and_its_copy_keep_what_was_committed(opened, tmp_path, monkeypatch):
    monkeypatch.setattr("headrace_engine.storage.purging.STEP_ROWS", 3)
    model, epochs = Model(), []
    for _ in range(3):
        async with opened() as store:
            epochs.append(store.epoch)
            for _ in range(15):
                await store.commit(model.change())
                await model.delete_some_runs(store)
                await model.compare(store)
    async with opened() as store:
        await store.copy_to(tmp_path / "file")
    copy = tmp_path / "copy"
    copy.mkdir()
    shutil.move(tmp_path / "file", copy / DATABASE)
    async with aclosing(SqliteStore(copy)) as store:
        await model.compare(store)
        assert [*epochs, store.epoch] == [1, 2, 3, 5]


async def test_a_large_batch_may_be_a_view_of_other_memory(opened, tmp_path):
    batch = BatchRecord("s", 0, 0, 1, memoryview(random.Random(1).randbytes(2**21))[7:])
    copy = tmp_path / "copy"
    copy.mkdir()
    async with opened() as store:
        await store.commit(Changes(batches=[batch]))
        assert await store.batches("s", 0, 1, 1) == [batch]
        await store.copy_to(copy / DATABASE)
    async with aclosing(SqliteStore(copy)) as store:
        assert await store.batches("s", 0, 1, 1) == [batch]


async def test_a_document_is_deleted_unless_a_run_has_it_or_gets_it_during_the_search(
    opened, monkeypatch
):
    def run_of(digest):
        record = RunRecord(digest, "n", digest, "running", 0, None, None)
        return Changes(documents={digest: b"text"}, runs={digest: record})

    search = UnusedDocuments.search

    async def search_and_commit(*arguments, **options):
        await search(*arguments, **options)
        await store.commit(run_of("late"))

    monkeypatch.setattr(UnusedDocuments, "search", search_and_commit)
    async with opened() as store:
        await store.commit(run_of("used"))
        await store.commit(Changes(documents={"late": b"text", "unused": b"text"}))
        await store.purge_documents()
        assert await store.document("used") == await store.document("late") == b"text"
        with pytest.raises(IndexError):
            await store.document("unused")


async def test_a_commit_that_fails_leaves_nothing(opened):
    twice = [BatchRecord("s", 0, 0, 1, b"x")] * 2
    async with opened() as store:
        with pytest.raises(StoreError):
            await store.commit(Changes(entries={("o", "k"): b"1"}, batches=twice))
    async with opened() as store:
        assert await store.entries("o") == []


async def test_only_the_latest_epoch_commits(postgres, tmp_path):
    async with aclosing(Database(postgres.url, tmp_path)) as database:
        segments = await database.open()
        (epoch,) = filter(None, await asyncio.gather(*(database.claim(f"{n}") for n in range(8))))
        await database.release(epoch)
        new = PostgresStore(database, segments, await database.claim("new"))
        with pytest.raises(StoreError, match="taken over"):
            await PostgresStore(database, segments, epoch).commit(
                Changes(entries={("o", "k"): b"1"})
            )
        assert await new.entries("o") == []


async def test_a_host_that_hangs_or_refuses_gives_way_to_the_next(postgres, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        others = f"127.0.0.1:{silent.getsockname()[1]},127.0.0.1:{free_port()}"
        url = postgres.url.replace("@", f"@{others},")
        async with aclosing(Database(url, tmp_path)) as database:
            assert (await database.open()).exists()
        async with aclosing(Database(url, tmp_path)) as database:
            assert await database.claim("me") == 1
