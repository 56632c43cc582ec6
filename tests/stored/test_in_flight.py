"""A server of each release was killed with work in flight. This one carries all of that on."""

import asyncio
import gzip
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import asyncpg
import pytest

from headrace_engine.storage import FORMAT_VERSION
from stored.make_in_flight import DAILY, HANDLERS, MANY, calls, configure
from support.brokers import Kafka, Postgres
from support.server import Server
from support.shell import needs, wait_until
from support.stores import flip_bit
from support.world import read_lines

RELEASES = sorted(Path(__file__).parent.glob("*-in-flight"))
FIRST = RELEASES[0]


@pytest.fixture
def postgres():
    with closing(Postgres()) as daemon:
        yield daemon


def load_dump(postgres, shell):
    dump = gzip.decompress((shell.folder / "dump.sql.gz").read_bytes()).decode()
    statements = "".join(line for line in dump.splitlines(True) if not line.startswith("\\"))

    async def load():
        connection = await asyncpg.connect(postgres.url)
        await connection.execute(statements)
        await connection.close()

    asyncio.run(load())


def lay_out(shell, request, release, kind):
    """Gives the options that serve it."""
    stored = release / ("postgres" if kind == "postgres" else "sqlite")
    shutil.copytree(stored, shell.folder, dirs_exist_ok=True)
    if kind == "postgres":
        load_dump(postgres := request.getfixturevalue("postgres"), shell)
        return "--data", "data", "--store", postgres.url
    if kind == "backup":
        (shell.folder / "b.tar").write_bytes(
            gzip.decompress((stored / "backup.tar.gz").read_bytes())
        )
        assert shell("verify", "b.tar").returncode == 0
        assert shell("restore", "b.tar", "--data", "restored").returncode == 0
        return "--data", "restored"
    return "--data", "data"


@pytest.mark.parametrize("kind", ["sqlite", "postgres", "backup"])
@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_work_in_flight_goes_on(shell, receiver, request, release, kind):
    needs(Path("/proc/self/cwd").exists(), "/proc")
    options = lay_out(shell, request, release, kind)
    before = json.loads((shell.folder / "facts.json").read_text())["keys"]
    receiver.answer = lambda post: (200, {}, post.json.get("rows", True))
    with closing(Kafka()) as kafka:
        configure(shell, receiver, kafka)
        server = Server(shell).start(*options)
        receiver.taken(1, "/hook")
        assert server.events("scored", 2) == [{"n": 1}, {"n": 2}]
        for name in "diverting", "performing":
            server.ok("POST", f"/v1/runs/{name}/signals/go")
        assert {server.run(name, "90s")["state"] for name in HANDLERS} == {"finished"}
        del before["/s/diverting"]  # Its alternative has done the work.
        assert calls(receiver) == before

        with (shell.folder / "files/in/app.log").open("a") as log:
            log.write('{"n": 3}\n')
        kafka.send("messages", [b'{"m": 6}'])
        lines = [{"n": n} for n in (1, 2, 3)]
        assert server.events("lines", 3) == lines
        assert sorted(event["m"] for event in server.events("messages", 7)) == [*range(7)]
        assert [row["known"]["name"] for row in server.events("named", 3)][-1] == "name 3"

        def written(folder):
            return [row for file in sorted(folder.glob("[!.]*")) for row in read_lines(file)]

        wait_until(lambda: written(shell.folder / "files/out") == lines)
        wait_until(lambda: len(written(shell.folder / "files/parts")) == 7)
        assert {event["name"] for event in server.events("alerts")} == {"high"}

    server.publish("many", [{"t": "2026-03-01T09:00Z", "v": 5}])
    assert server.run(server.submit(DAILY), "30s")["state"] == "finished"
    totals = server.ok("POST", "/v1/query", {"sql": "select total, kinds from totals"})
    assert totals["rows"] == [[MANY + 5, 2]]

    assert f'"format":{FORMAT_VERSION}' in shell("verify", *options, "--json").stdout
    (segment,) = (shell.folder / options[1]).glob("segments*/many/*.parquet")
    flip_bit(segment)
    assert "does not match its checksum" in shell("verify", *options).stdout


def dumped(database):
    with closing(sqlite3.connect(database)) as db:
        rows = [line for line in db.iterdump() if '"owner"' not in line]
        return db.execute("PRAGMA user_version").fetchone(), rows


def test_a_migration_that_fails_leaves_the_store_as_it_was(shell):
    data = shutil.copytree(FIRST / "sqlite/data", shell.folder / "data")
    before = dumped(data / "headrace.db")
    (segment,) = data.glob("segments/many/*.parquet")
    segment.rename(shell.folder / "away")
    segment.mkdir()
    assert "cannot migrate" in shell("serve", "--port", 0, "--data", "data").stderr
    assert dumped(data / "headrace.db") == before

    segment.rmdir()
    (shell.folder / "away").rename(segment)
    assert "Format 1 has no checksums" in shell("verify", "data").stdout
    assert dumped(data / "headrace.db") == before
    Server(shell).start("--data", "data").stop()
    assert dumped(data / "headrace.db")[0] == (FORMAT_VERSION,)


def test_what_a_crash_left_under_format_1_is_deleted(shell):
    data = shutil.copytree(FIRST / "sqlite/data", shell.folder / "data")
    (leftover := data / f"segments/many/{0:015}-{9:015}-1.partial").touch()
    Server(shell).start("--data", "data")
    wait_until(lambda: not leftover.exists())


def test_a_node_of_format_1_cannot_take_over_a_migrated_store(shell, request, postgres):
    claim = "UPDATE headrace.owner SET epoch = epoch + 1"
    options = lay_out(shell, request, FIRST, "postgres")
    postgres.query(claim)
    server = Server(shell).start(*options)
    wait_until(lambda: '"serving"' in server.log.read_text())
    server.stop()
    with pytest.raises(asyncpg.RaiseError, match="use a newer Headrace"):
        postgres.query(claim)


def test_an_unlisted_segment_that_may_hold_what_is_missing_is_never_given_up(shell):
    """As when the database is a copy from before a merge."""
    data = shutil.copytree(FIRST / "sqlite/data", shell.folder / "data")
    (listed,) = data.glob("segments/many/*.parquet")
    merged = listed.rename(listed.with_name(listed.name.replace("-1.", "-0.")))
    assert "an older copy" in shell("serve", "--port", 0, "--data", "data").stderr
    assert merged.name in shell("verify", "data").stdout
    assert "nothing was set aside" in shell("verify", "data", "--set-aside").stderr

    shutil.copy(merged, listed)
    server = Server(shell).start("--data", "data")
    assert server.ok("POST", "/v1/query", {"sql": "select count(*) from many"})["rows"] == [[MANY]]
    assert merged.exists()
