"""File sinks after a crash, after a restore, beside an operator, and with values that are hard to write."""

import csv
import gzip
import json
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace_engine.storage.directory import sync_directory
from support.server import Server
from support.shell import wait_until
from support.sinks import WINDOWS, Site, numbered, reading
from support.world import document

CONFLICT = ["headrace.sink-conflict"]
PARTS = ["*.jsonl", "*.csv", "*.json", "*.parquet"]


def rows(path):
    if path.suffix == ".parquet":
        return pq.ParquetFile(path).read(use_threads=False).to_pylist()
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    if path.suffix == ".csv":
        return list(csv.DictReader(data.decode().splitlines(keepends=True)))
    if path.suffix == ".json":
        return json.loads(data)
    return [json.loads(line) for line in data.splitlines()]


def numbers(*paths):
    return [int(row["n"]) for path in paths for row in rows(path)]


def files(site):
    return sorted((site.folder / "sink").iterdir())


def append(path, text):
    with path.open("a") as file:
        file.write(text)


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", *PARTS])
def test_restored_stores_add_to_what_was_delivered_after_the_backup(tmp_path, name):
    site = Site(tmp_path, f"sink/{name}")
    site.deliver(numbered(0))
    site.hold_back(numbered(1), f"sink/{name}")
    site.copy("first")
    site.copy("second")
    site.deliver(numbered(2, 3))
    site.deliver(numbered(2, 4), data="first")
    site.deliver(numbered(5), numbered(6), data="second")
    assert sorted(numbers(*files(site))) == [0, 1, 2, 2, 3, 4, 5, 6]
    assert site.incidents == []


@pytest.mark.parametrize("name", ["out.parquet", "out.json", "out.jsonl.gz"])
def test_a_restored_store_keeps_a_file_that_it_must_write_anew(tmp_path, name):
    site = Site(tmp_path, f"sink/{name}")
    site.deliver(numbered(0))
    site.copy("restored")
    site.deliver(numbered(1))
    site.deliver(numbered(2), numbered(3), data="restored")
    assert [numbers(file) for file in files(site)] == [[0, 1], [0, 2, 3]]
    assert site.incidents == CONFLICT


def test_a_restored_store_keeps_a_revision_that_left_the_size_alone(tmp_path):
    site = Site(tmp_path, "sink/out.csv", WINDOWS)
    site.deliver([reading(0, 1), reading(1, 1)], stream="in", emits=1)
    site.copy("restored")
    site.deliver([reading(0, 7)], stream="in", emits=1)
    site.deliver([reading(0, 1)], stream="in", emits=1, data="restored")
    assert [numbers(file) for file in files(site)] == [[8], [2]]


@pytest.mark.parametrize("format_1", [False, True])
@pytest.mark.parametrize("lost_bytes", [0, 3, 9])
@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_an_append_that_a_crash_left_is_completed_and_not_repeated(
    tmp_path, name, lost_bytes, format_1
):
    site, path = Site(tmp_path, f"sink/{name}"), tmp_path / "sink" / name
    site.deliver([{"n": 0, "s": ""}])
    site.hold_back([{"n": n, "s": 'two\n"lines"'} for n in (1, 2)], f"sink/{name}")
    if format_1:
        site.make_format_1(file=[path.stat().st_size, ["n", "s"]])
    site.copy("crashed")
    site.deliver()
    path.write_bytes(path.read_bytes()[: path.stat().st_size - lost_bytes])
    site.deliver([], numbered(3), [{"n": 4, "new": 1}], data="crashed")
    assert (numbers(path), files(site), site.incidents) == ([0, 1, 2, 3, 4], [path], [])


def test_events_are_recognised_however_their_batch_spelt_them(tmp_path):
    site, path = Site(tmp_path, "sink/out.jsonl"), tmp_path / "sink/out.jsonl"
    odd = {"x": 1e21, "s": "\x1f"}
    site.deliver([{"n": 0} | odd])
    site.hold_back([{"n": 1} | odd], "sink/out.jsonl")
    append(path, json.dumps({"n": 1} | odd) + "\n")
    site.deliver()
    assert numbers(path) == [0, 1]


@pytest.mark.parametrize(
    ("name", "module"), [("out.parquet", "single_file"), ("*.parquet", "part_files")]
)
def test_a_file_that_was_put_in_place_but_not_recorded_is_recognised(
    tmp_path, monkeypatch, name, module
):
    failures = []

    def fail_once(folder):
        if failures:
            raise failures.pop()
        sync_directory(folder)

    monkeypatch.setattr(f"headrace_services.connectors.files.{module}.sync_directory", fail_once)
    site = Site(tmp_path, f"sink/{name}")
    site.deliver(numbered(0))
    failures.append(OSError("the disk has gone"))
    site.deliver(numbered(1), numbered(2))
    assert (numbers(*files(site)), site.incidents, failures) == ([0, 1, 2], [], [])


@pytest.mark.parametrize("name", ["out.parquet", "out.csv", "out.jsonl"])
def test_a_file_of_format_1_goes_on(tmp_path, name):
    site, path = Site(tmp_path, f"sink/{name}"), tmp_path / "sink" / name
    site.deliver(numbered(0), numbered(1))
    site.make_format_1(file=[path.stat().st_size, ["n"]])
    site.deliver(numbered(2), [{"n": 3, "new": 1}])
    assert (numbers(path), files(site), site.incidents) == ([0, 1, 2, 3], [path], [])


@pytest.mark.parametrize(
    "change",
    [
        lambda path: append(path, "no line break"),
        lambda path: path.write_text("short\n"),
        lambda path: path.write_text("longer than what the sink wrote\n"),
        lambda path: path.write_text(path.read_text().replace("0", "9")),
    ],
)
@pytest.mark.parametrize("while_down", [False, True])
def test_a_file_that_the_operator_has_changed_is_kept(tmp_path, change, while_down):
    site, path = Site(tmp_path, "sink/out.jsonl"), tmp_path / "sink/out.jsonl"

    async def scenario(session):
        await session.deliver(numbered(0))
        await session.node.engine.journal.durable()
        change(path)
        changed = path.read_bytes()
        if not while_down:
            await session.deliver(numbered(1))
        return changed

    changed = site(scenario)
    site.deliver(numbered(1) if while_down else [])
    kept, _ = files(site)
    assert (kept.read_bytes(), numbers(path), site.incidents) == (changed, [0, 1], CONFLICT)


def test_the_operator_s_lines_stay_in_place_until_the_file_is_written_anew(tmp_path):
    site, path = Site(tmp_path, "sink/out.csv"), tmp_path / "sink/out.csv"
    site.deliver(numbered(0))
    append(path, "77\n")
    site.deliver(numbered(1))
    assert numbers(path) == [0, 77, 1]
    site.deliver([{"n": 2, "new": 1}])
    assert [numbers(file) for file in files(site)] == [[0, 77, 1], [0, 1, 2]]


def test_a_file_is_kept_if_the_stream_has_forgotten_events_that_it_holds(tmp_path):
    async def forget(session):
        session.node.engine.log["out"].expire_before(1)

    site = Site(tmp_path, "sink/out.json")
    site.deliver(numbered(0, 1))
    site(forget)
    site.deliver(numbered(2), numbered(3))
    assert [numbers(file) for file in files(site)] == [[0, 1], [1, 2, 3]]


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_a_server_that_is_killed_writes_each_event_once(shell, name):
    shell.write("headrace.toml", f'connectors.far.url = "sink/{name}"')
    server = Server(shell).start()
    server.submit(document("", more='<streams><stream name="out" sink="far"/></streams>'))
    for turn in range(3):
        for first in range(turn * 9000, (turn + 1) * 9000, 3000):
            server.publish("out", numbered(*range(first, first + 3000)))
        server.restart()
    wait_until(lambda: server.ok("GET", "/v1/streams")["ties"][0]["behind"] == 0)
    assert numbers(*sorted((shell.folder / "sink").iterdir())) == list(range(27_000))


def test_a_symlink_and_a_mode_outlast_a_rewrite_and_a_removed_file_comes_back(tmp_path):
    site, real = Site(tmp_path, "link.json"), tmp_path / "real"
    (tmp_path / "link.json").symlink_to(real)
    site.deliver(numbered(0))
    real.unlink()
    site.deliver(numbered(1))
    real.chmod(0o600)
    site.deliver(numbered(2))
    assert (json.loads(real.read_text()), real.stat().st_mode & 0o777) == (numbered(0, 1, 2), 0o600)
    assert site.incidents == []


@pytest.mark.parametrize("name", PARTS)
@pytest.mark.parametrize("content", [b"", b"\xff mine"])
def test_a_part_does_not_replace_the_operator_s_file(tmp_path, name, content):
    site = Site(tmp_path, f"sink/{name}")
    site.deliver(numbered(0))
    (mine := tmp_path / "sink" / name.replace("*", "000000000001")).write_bytes(content)
    site.hold_back(numbered(1), f"sink/{name}")
    site.deliver()
    assert mine.read_bytes() == content
    assert numbers(*(file for file in files(site) if file != mine)) == [0, 1]


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet", *PARTS])
def test_every_event_is_written_or_is_a_dead_letter(tmp_path, name):
    odd = [
        pa.array([pa.MonthDayNano([1, 2, 3000])]),
        pa.array([{}], pa.struct([])),
        pa.array([None, Decimal("1.5")], pa.decimal256(70, 30)),
        pa.array([[Decimal("1.5")], None], pa.list_(pa.decimal256(70, 30))),
        pa.array([b"good", b"\xff", b"good"]).view(pa.string()),
        pa.array([[1], [2**62 + 1]]),
        pa.array([[1.5]]),
        pa.array([0, 2**58], pa.timestamp("us", "UTC")),
        pa.array([1], pa.timestamp("ns", "UTC")),
    ]
    fields = "a", "b", "c", "d", "e", "list", "list", "time", "time"
    batches, count = [], 0
    for field, values in zip(fields, odd, strict=True):
        batches.append(pa.table({"n": range(count, count + len(values)), field: values}))
        count += len(values)

    site = Site(tmp_path, f"sink/{name}")
    refused = [letter["record"]["n"] for letter in site.deliver(*batches)]
    assert refused == [7]
    if name.endswith(".parquet"):
        written = [
            n for f in files(site) for n in pq.ParquetFile(f).read(["n"], False)["n"].to_pylist()
        ]
    else:
        written = numbers(*files(site))
    assert sorted(written + refused) == list(range(count))


def test_an_event_without_fields_is_not_lost_in_a_part_without_columns(tmp_path):
    letters = Site(tmp_path, "sink/*.parquet").deliver([{}], numbered(1))
    assert [letter["record"] for letter in letters] == [{}]
