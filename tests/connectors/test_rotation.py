"""Followed files give each line once, or say that they may not have.

`SEEDS=100-999 pytest tests/connectors/test_rotation.py -k any_order` tries other orders.
"""

import asyncio
import gzip
import os
import random
import shutil
import subprocess
import threading

import msgspec
import pytest
import xxhash

from support.following import Clock, Source, Writer, logrotate, tick
from support.server import Server
from support.shell import needs, wait_until
from support.world import document

DAY_S = 86_400
FIRST, LAST = map(int, os.environ.get("SEEDS", "1-25").split("-"))


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "logs").mkdir(0o755)
    return tmp_path / "logs"


@pytest.fixture
async def follow(tmp_path, logs, monkeypatch):
    clock, sources = Clock(), []
    monkeypatch.setattr("headrace_services.connectors.files.following.offsets.time", clock)
    monkeypatch.setattr("headrace_services.connectors.files.following.vanished.time", clock)

    def make(url="logs", **options):
        sources.append(Source(tmp_path, url, clock, **options))
        return sources[-1]

    yield make
    for source in sources:
        await source.stop()


def lines(*numbers):
    return "".join(f'{{"n": {n}}}\n' for n in numbers)


def add(path, text):
    with path.open("a") as file:
        file.write(text)


URLS = ["logs/{name}", "logs", "logs/*{suffix}"]


def compressor(program, suffix):
    path = shutil.which(program)
    return ["compress", f"compresscmd {path}", f"compressext {suffix}", "compressoptions -1"]


MODES = {
    "create": ["create"],
    "nocreate": ["nocreate"],
    "copytruncate": ["copytruncate"],
    "copy": ["copy"],
    "renamecopy": ["renamecopy"],
    "compress": ["create", "compress"],
    "delaycompress": ["create", "compress", "delaycompress"],
    "copytruncate compress": ["copytruncate", "compress"],
    "copy compress": ["copy", "compress"],
    "renamecopy compress": ["renamecopy", "compress"],
    "bzip2": ["create", *compressor("bzip2", ".bz2")],
    "xz": ["copytruncate", *compressor("xz", ".xz")],
    "zstd": ["nocreate", *compressor("zstd", ".zst")],
    "lz4": ["create", *compressor("lz4", ".lz4")],
    "dateext": ["create", "compress", "dateext", "dateformat -%Y%m%d{rotation}"],
    "dateext extension": ["copytruncate", "dateext", "dateformat -%Y-%m-%d-{rotation}", "extension {suffix}"],
    "extension": ["create", "compress", "delaycompress", "extension {suffix}"],
    "addextension": ["create", "addextension .txt"],
    "olddir": ["create", "compress", "olddir old", "createolddir"],
    "olddir copytruncate": ["copytruncate", "olddir old", "createolddir"],
    "start 0": ["create", "compress", "start 0"],
}  # fmt: skip


@pytest.mark.parametrize("url", URLS)
@pytest.mark.parametrize("mode", MODES)
async def test_each_line_comes_once_and_in_order_through_logrotate(follow, logs, mode, url):
    needs("compresscmd None" not in MODES[mode], mode)
    name = ["app.log", "app.csv"][(list(MODES).index(mode) + URLS.index(url)) % 2]
    log = logs / name
    source, writer = follow(url.format(name=name, suffix=log.suffix)), Writer(log)

    def rotate(rotation):
        writer.write(2)
        tick()
        logrotate(log, *(line.format(rotation=rotation, suffix=log.suffix) for line in MODES[mode]))
        writer.reopen()

    writer.write()
    await source.settle()
    for rotation in 1, 2:
        rotate(rotation)
        await source.settle()
    for rotations in [3], [4, 5, 6]:
        await source.stop()
        for rotation in rotations:
            rotate(rotation)
        writer.write()
        await source.settle()
    writer.close()
    assert await source.numbers() == writer.numbers
    assert (source.gaps, source.error) == ([], "")


class Rotator:
    """Logrotate's system calls, with a stop wherever a scan could come between two."""

    def __init__(self, writer, mode, compression):
        self._writer, self._mode, self._compression = writer, mode, compression
        self._log = writer.path

    def _named(self, suffix):
        return self._log.with_name(self._log.name + suffix)

    def steps(self):
        first = self._named(".1")
        if self._compression == "delayed" and first.exists():
            yield from self._compress(first)
        for number in range(40, 0, -1):
            for suffix in "", ".gz":
                if (older := self._named(f".{number}{suffix}")).exists():
                    older.rename(self._named(f".{number + 1}{suffix}"))
                    yield "may write"
        if self._mode in ("copy", "copytruncate"):
            yield from self._fill(first, self._log.read_bytes())
            if self._mode == "copytruncate":
                os.truncate(self._log, 0)
        else:
            moved = self._named(".tmp") if self._mode == "renamecopy" else first
            self._log.rename(moved)
            yield "may write"
            if self._mode == "create":
                self._log.touch()
                yield "may write"
            self._writer.write(0)
            self._writer.reopen()
            if self._mode == "renamecopy":
                yield from self._fill(first, moved.read_bytes())
                moved.unlink()
        yield "may write"
        if self._compression == "at once":
            yield from self._compress(first)

    def _fill(self, path, data):
        with path.open("wb", buffering=0) as file:
            yield ""
            file.write(data[: len(data) // 2])
            yield ""
            file.write(data[len(data) // 2 :])
        yield ""

    def _compress(self, path):
        archive, status = path.with_name(path.name + ".gz"), path.stat()
        yield from self._fill(archive, gzip.compress(path.read_bytes()))
        os.utime(archive, ns=(status.st_atime_ns, status.st_mtime_ns))
        yield ""
        path.unlink()


@pytest.mark.parametrize("seed", range(FIRST, LAST + 1))
async def test_any_order_of_writes_rotations_scans_and_crashes(follow, logs, seed):
    chance = random.Random(seed)
    log = logs / chance.choice(["app.log", "app.csv"])
    source = follow(chance.choice([f"logs/{log.name}", "logs", f"logs/*{log.suffix}", "logs/app*"]))
    mode = chance.choice(["create", "nocreate", "copytruncate", "copy", "renamecopy"])
    writer = Writer(log, appends=chance.random() < 0.7, banner=chance.random() < 0.3)
    rotator = Rotator(writer, mode, chance.choice(["none", "at once", "delayed"]))
    await source.poll()
    is_down = False

    async def something(may_write):
        nonlocal is_down
        if may_write and chance.random() < 0.5:
            writer.write(chance.randint(2, 3), held_back=chance.choice([0, 0, 1, 2, 3, 5]))
        if chance.random() < 0.1:
            is_down = not is_down
            await source.stop()
        if not is_down and chance.random() < 0.5:
            await source.poll(chance.choice([0, 0, 2, 20, 100]))

    for _ in range(6):
        writer.write(2)
        await something(True)
        tick()
        for may_write in rotator.steps():
            await something(may_write)
        tick()
    writer.write()
    writer.close()
    await source.settle()
    numbers = await source.numbers()
    # A file may be read before one that is still being copied, or one that begins as it does.
    if mode == "renamecopy" or writer.banners:
        numbers.sort()
    assert [number for number in numbers if number != -1] == writer.numbers
    assert numbers.count(-1) == writer.banners
    assert (source.gaps, source.error) == ([], "")


def test_a_busy_log_through_logrotate_and_kills(shell):
    (shell.folder / "logs").mkdir(0o755)
    shell.write("headrace.toml", '[connectors.far]\nurl = "logs"')
    server, writer = Server(shell).start(), Writer(shell.folder / "logs/app.log")
    server.submit(document("", more='<streams><stream name="s" source="far"/></streams>'))
    writer.write()
    server.events("s", 1)
    finished = threading.Event()

    def keep_logging():
        while not finished.is_set():
            for _ in range(20):
                writer.write(20, held_back=3)
                tick()
            logrotate(writer.path, "create", "compress", "delaycompress", "rotate 999")
            writer.write()
            writer.reopen()
        writer.write()
        writer.close()

    thread = threading.Thread(target=keep_logging)
    thread.start()
    try:
        for _ in range(2):
            count = len(server.events("s"))
            server.events("s", count + 2000)
            server.restart()
    finally:
        finished.set()
        thread.join()
    wait_until(lambda: writer.numbers[-1] in [event["n"] for event in server.events("s")])
    assert sorted(event["n"] for event in server.events("s")) == writer.numbers
    assert "source-gap" not in shell("alerts").stdout


@pytest.mark.parametrize("is_down", [False, True])
@pytest.mark.parametrize("program", [["gzip"], ["gzip", "-k"], ["xz"]])
async def test_a_file_that_is_compressed_in_place_is_read_on(follow, logs, program, is_down):
    source = follow()
    add(logs / "day.jsonl", lines(0))
    await source.settle()
    if is_down:
        await source.stop()
    add(logs / "day.jsonl", lines(1))
    subprocess.run([*program, logs / "day.jsonl"], check=True)
    await source.settle()
    await source.stop()
    await source.settle()
    assert (await source.numbers(), source.gaps) == ([0, 1], [])


async def test_an_archive_that_is_unpacked_is_not_read_again(follow, logs):
    source = follow()
    (logs / "day.jsonl.gz").write_bytes(gzip.compress(lines(0).encode()))
    await source.settle()
    subprocess.run(["gzip", "-d", logs / "day.jsonl.gz"], check=True)
    add(logs / "day.jsonl", lines(1))
    await source.stop()
    await source.settle()
    assert (await source.numbers(), source.gaps) == ([0, 1], [])


@pytest.mark.parametrize("is_down", [False, True])
@pytest.mark.parametrize("second", ["batch2.jsonl", "batch-2.jsonl", "other.jsonl"])
@pytest.mark.parametrize("first_stays", [False, True])
async def test_files_that_begin_alike_are_each_read(follow, logs, second, first_stays, is_down):
    source, alike = follow(), list(range(300))
    add(logs / "batch.jsonl", lines(*alike))
    await source.settle()
    if is_down:
        await source.stop()
    if not first_stays:
        (logs / "batch.jsonl").unlink()
    tick()
    add(logs / second, lines(*alike, 300))
    await source.settle()
    assert (await source.numbers(), source.gaps) == ([*alike, *alike, 300], [])


async def test_a_file_that_differs_only_in_its_middle_is_new(follow, logs):
    source, ends = follow(), list(range(200))
    for middle in 1000, 2000:
        (logs / "state.jsonl").write_text(lines(*ends, middle, *ends))
        await source.settle()
        tick()
    assert await source.numbers() == [*ends, 1000, *ends, *ends, 2000, *ends]


async def test_a_log_beside_it_is_not_taken_for_its_rotation(follow, logs):
    source = follow("logs/app.log")
    add(logs / "app.log", lines(0))
    add(logs / "app.log.1", lines(-1))
    await source.settle()
    (logs / "other").mkdir()
    for name in "app.2.log", "app.log.tmp", "other/app.log", "other/app.log.1":
        add(logs / name, lines(-2))
    await source.settle()
    logrotate(logs / "app.log", "create", "compress")
    add(logs / "app.log", lines(1))
    await source.stop()
    await source.settle()
    assert (await source.numbers(), source.gaps) == ([0, 1], [])


async def test_a_writer_may_pause_in_mid_line_for_any_time(follow, logs):
    source = follow()
    add(logs / "a.csv", "n\n1\n12")
    await source.settle(after_s=86_400)
    assert await source.numbers() == [1]
    assert "a.csv has no line break" in source.error
    add(logs / "a.csv", "34\n5")
    await source.settle(after_s=86_400)
    assert (await source.numbers(), source.error) == ([1, 1234], "")
    (logs / "a.csv").rename(logs / "a.csv.1")
    await source.settle(after_s=86_400)
    add(logs / "a.csv.1", "6\n7")
    add(logs / "a.csv", "n\n8\n")
    await source.settle(after_s=20)
    assert (await source.numbers(), source.gaps) == ([1, 1234, 56, 7, 8], [])


async def test_a_file_that_is_moved_into_place_needs_no_last_line_break(follow, logs):
    source = follow("logs/*.csv")
    add(logs / "a.part", "n\n1\n2")
    tick()
    (logs / "a.part").rename(logs / "a.csv")
    await source.settle(after_s=20)
    assert (await source.numbers(), source.error) == ([1, 2], "")


async def test_a_line_that_goes_on_after_it_was_taken_is_a_gap(follow, logs):
    source = follow(last_line_after="5s")
    add(logs / "a.csv", "n\n1\n12")
    await source.settle(after_s=6)
    assert await source.numbers() == [1, 12]
    add(logs / "a.csv", "34\n5\n")
    await source.settle()
    assert await source.numbers() == [1, 12, 1234, 5]
    assert ["stored twice: cut short, and whole" in gap for gap in source.gaps] == [True]


@pytest.mark.parametrize("url", ["logs/app.log", "logs"])
@pytest.mark.parametrize("mode", ["create", "copytruncate"])
async def test_more_rotations_than_are_kept_are_a_gap(follow, logs, mode, url):
    source, log = follow(url), logs / "app.log"
    add(log, lines(0))
    await source.settle()
    await source.stop()
    for number in 1, 2:
        add(log, lines(number))
        tick()
        logrotate(log, mode, "compress", "rotate 1")
    add(log, lines(3))
    await source.settle()
    assert await source.numbers() == [0, 2, 3]
    (gap,) = source.gaps
    assert f"{log} has been truncated or replaced" in gap
    assert "read up to byte 9" in gap


@pytest.mark.parametrize(
    ("options", "numbers", "gaps"), [({}, [0, 2], 1), ({"olddir": "../old"}, [0, 1, 2], 0)]
)
async def test_an_olddir_elsewhere_must_be_named(follow, logs, options, numbers, gaps):
    source, log = follow("logs/app.log", **options), logs / "app.log"
    add(log, lines(0))
    await source.settle()
    await source.stop()
    add(log, lines(1))
    logrotate(log, "create", "compress", "olddir ../old", "createolddir")
    add(log, lines(2))
    await source.settle()
    assert await source.numbers() == numbers
    assert ["options.olddir" in gap for gap in source.gaps] == [True] * gaps


async def test_a_file_that_is_deleted_before_it_is_all_read_is_a_gap(follow, logs):
    source = follow()
    add(logs / "a.csv", "n\n1\n12")
    await source.settle()
    (logs / "a.csv").unlink()
    await source.settle()
    assert await source.numbers() == [1]
    assert ["had at least 2 more" in gap for gap in source.gaps] == [True]


@pytest.mark.parametrize("is_down", [False, True])
@pytest.mark.parametrize("after_s", [2, 100])
async def test_clearing_a_drop_folder_raises_no_alarm(follow, logs, is_down, after_s):
    source = follow()
    (logs / "done").mkdir()
    for day in 1, 2:
        add(logs / f"sales-2026030{day}.csv", "n\n1\n")
        add(logs / "upload.tmp", lines(2))
        await source.settle()
        (logs / "upload.tmp").rename(logs / f"{day}.jsonl")
        (logs / "all.json").write_text('[{"n": 3}]')
        await source.settle(after_s)
        if is_down:
            await source.stop()
        (logs / f"sales-2026030{day}.csv").rename(logs / f"done/sales-2026030{day}.csv")
        (logs / f"{day}.jsonl").unlink()
        (logs / "all.json").unlink()
        await source.settle(after_s=100)
    assert (sorted(await source.numbers()), source.gaps) == ([1, 1, 2, 2, 3, 3], [])
    await source.poll(after_s=8 * DAY_S)
    assert source.tree.child("files").values == {}


async def test_rotations_that_expire_raise_no_alarm(follow, logs):
    source, log = follow(), logs / "app.log"
    for number in range(6):
        add(log, lines(number))
        await source.settle()
        if number % 2:
            await source.stop()
        tick()
        logrotate(log, "create", "compress", "rotate 2")
    await source.settle(after_s=100)
    assert (await source.numbers(), source.gaps) == (list(range(6)), [])
    await source.poll(after_s=8 * DAY_S)
    assert len(source.tree.child("files").values) == 3


@pytest.mark.parametrize("url", ["logs/app.log", "logs"])
@pytest.mark.parametrize("rotations", [0, 1, 2])
async def test_offsets_of_format_1_go_on(follow, logs, url, rotations):
    """That format has no offsets for archives, and knows a file by a sample."""
    source, log = follow(url), logs / "app.log"
    add(log, lines(-1))
    logrotate(log, "create", "compress")
    tick()
    read = lines(*range(300)).encode()
    log.write_bytes(read)
    sample = xxhash.xxh32_intdigest(read[:1024] + read[-1024:])
    offset = {"path": str(log), "inode": log.stat().st_ino, "size": len(read), "sample": sample}
    offset |= {"offset": len(read), "has_grown": False}
    await source.start()
    source.tree.child("files").set("0123456789abcdef", msgspec.Raw(msgspec.json.encode(offset)))
    await source.stop()
    for number in range(300, 300 + rotations):
        add(log, lines(number))
        tick()
        logrotate(log, "create", "compress")
    add(log, lines(300 + rotations))
    await source.settle()
    assert (await source.numbers(), source.gaps) == (list(range(300, 301 + rotations)), [])


@pytest.mark.parametrize("name", ["all.jsonl", "all"])
async def test_a_json_array_is_read_whole_under_any_name(follow, logs, name):
    source = follow()
    add(logs / name, '[\n{"n": 0},\n{"n": 1}\n]')
    await source.settle(after_s=20)
    assert (await source.numbers(), source.error) == ([0, 1], "")


async def test_a_rotation_that_is_compressed_before_it_is_read_keeps_its_order(follow, logs):
    source, log = follow(), logs / "app.log"
    add(log, lines(0))
    await source.settle()
    await source.stop()
    for number in 1, 2, 3:
        logrotate(log, "create")
        tick()
        add(log, lines(number))
    await source.start()
    source.engine.disk_is_low = lambda: True
    polling = asyncio.create_task(source.poll())
    while not source.error:
        await asyncio.sleep(0.01)
    polling.cancel()
    await asyncio.wait([polling])
    await source.stop()
    subprocess.run(["gzip", logs / "app.log.2"], check=True)
    await source.settle()
    assert (await source.numbers(), source.gaps) == ([0, 1, 2, 3], [])


@pytest.mark.parametrize(
    ("mode", "text", "rows", "gaps"),
    [
        ("copytruncate", "5,bob,user", [{"n": 5, "user": "bob", "role": "user"}], 0),
        ("create", "5,user,role", [{"n": 5, "user": "user", "role": "role"}], 0),
        ("copytruncate", "NA,bob,user", [{"n": None, "user": "bob", "role": "user"}], 0),
        ("create", "role,n,user\nx,5,bob", [{"n": 5, "user": "bob", "role": "x"}], 0),
        ("create", "n,user,team\n5,bob,x", [{"n": 5, "user": "bob", "team": "x"}], 0),
        ("create", "id,user,role\n5,bob,x", [{"id": 5, "user": "bob", "role": "x"}], 1),
        ("no copy", "5,bob,user", [{"n": 5, "user": "bob", "role": "user"}], 1),
    ],
)
async def test_a_csv_log_goes_on_with_a_record_or_a_header(follow, logs, mode, text, rows, gaps):
    source, log = follow("logs/app.csv"), logs / "app.csv"
    add(log, "n,user,role\n1,ann,admin\n")
    await source.settle()
    await source.stop()
    if mode == "no copy":
        os.truncate(log, 0)
    else:
        logrotate(log, mode)
    await source.settle()
    add(log, text + "\n")
    await source.settle()
    later = (await source.rows())[1:]
    assert [{name: row.get(name) for name in rows[0]} for row in later] == rows
    assert len(source.gaps) == gaps


@pytest.mark.parametrize("url", ["logs/app-*.log", "logs/*.log", "logs/**/*.log"])
@pytest.mark.parametrize("name", ["app-2026-03-0{}.log", "app-day{}.log"])
async def test_a_file_that_comes_and_is_compressed_during_downtime_is_read(follow, logs, url, name):
    source = follow(url)
    days = [logs / name.format(day) for day in range(4)]
    add(days[0], lines(-1))
    subprocess.run(["gzip", days[0]], check=True)
    add(days[1], lines(0))
    await source.settle()
    await source.stop()
    for day in 1, 2, 3:
        tick()
        add(days[day], lines(day))
    subprocess.run(["gzip", days[1], days[2]], check=True)
    for _ in range(2):
        await source.settle(after_s=100)
        assert (await source.numbers(), source.gaps) == ([0, 1, 2, 3], [])
        await source.stop()


async def test_a_log_that_comes_and_is_rotated_away_during_downtime_is_read(follow, logs):
    source = follow("logs/*.log")
    add(logs / "old.log.1", lines(-1))
    await source.settle()
    await source.stop()
    tick()
    add(logs / "new.log", lines(0))
    logrotate(logs / "new.log", "nocreate", "compress")
    await source.settle()
    assert (await source.numbers(), source.gaps) == ([0], [])


@pytest.mark.parametrize(
    ("targets", "numbers", "gaps"),
    [
        (["a9.txt", "a10.txt", "a11.txt"], [0, 1, 2, 3], 0),
        (["app.log.20260301", "app.log.20260302", "app.log.20260303"], [0, 1, 2, 3], 0),
        (["mon.txt", "tue.txt", "wed.txt"], [0, 1, 3], 1),
    ],
)
async def test_a_symlink_that_moves_on_twice_during_downtime(follow, logs, targets, numbers, gaps):
    source, link = follow("logs/app.log"), logs / "app.log"
    add(logs / targets[0], lines(0))
    link.symlink_to(targets[0])
    await source.settle()
    await source.stop()
    for number, target in enumerate(targets, 1):
        tick()
        link.unlink()
        link.symlink_to(target)
        add(link, lines(number))
        for unrelated in "b10.txt", "a12.txt":
            add(logs / unrelated, lines(-1))
    for _ in range(2):
        await source.settle(after_s=100)
        assert await source.numbers() == numbers
        assert ["pointed to in between" in gap for gap in source.gaps] == [True] * gaps
        await source.stop()


@pytest.mark.parametrize("url", URLS)
@pytest.mark.parametrize("meanwhile", ["nothing", "a restart", "a line", "a rotation"])
async def test_a_share_that_is_mounted_late_is_not_read_again(follow, logs, url, meanwhile):
    source, log = follow(url.format(name="app.log", suffix=".log")), logs / "app.log"
    share = logs.with_name("share")
    add(log, lines(-1))
    logrotate(log, "create", "compress")
    add(log, lines(0))
    await source.settle()
    if meanwhile != "nothing":
        await source.stop()
    logs.rename(share)
    logs.mkdir()
    await source.settle(after_s=100)
    expected = [0]
    if meanwhile == "a restart":
        await source.stop()
    if meanwhile in ("a line", "a rotation"):
        add(share / "app.log", lines(1))
        expected.append(1)
    if meanwhile == "a rotation":
        logrotate(share / "app.log", "create", "compress")
    share.rename(logs)
    await source.settle()
    add(log, lines(2))
    await source.stop()
    await source.settle()
    assert await source.numbers() == [*expected, 2]


@pytest.mark.parametrize("how", ["written", "longer", "moved back", "in a new folder"])
async def test_a_file_that_is_dropped_again_is_new(follow, logs, how):
    source, path = follow(), logs / "batch.jsonl"
    aside = logs.with_name("aside")
    add(path, lines(0))
    await source.settle()
    await source.stop()
    path.rename(aside)  # Its inode is used again below.
    await source.settle()
    tick()
    if how == "in a new folder":
        logs.rename(logs.with_name("old"))
        logs.mkdir()
    expected = [0, 1] if how == "longer" else [0]
    if how != "moved back":
        aside.write_text(lines(*expected))
    aside.rename(path)
    await source.settle()
    assert (await source.numbers(), source.gaps) == ([0, *expected], [])


async def test_the_offsets_of_vanished_files_are_bounded(follow, logs, monkeypatch):
    monkeypatch.setattr("headrace_services.connectors.files.following.vanished.KEPT_MAX", 2)
    source = follow()
    for number in range(5):
        add(logs / f"{number}.jsonl", lines(number))
    await source.settle()
    await source.stop()
    for path in logs.iterdir():
        path.unlink()
    for after_s, count in (100, 5), (DAY_S, 2), (8 * DAY_S, 0):
        await source.settle(after_s)
        assert len(source.tree.child("files").values) == count
        await source.stop()


@pytest.mark.parametrize(
    ("url", "removed", "numbers", "said"),
    [
        ("logs", "b.jsonl", [0, 1], "cannot be read again"),
        ("logs/*.jsonl", "a.jsonl", [0, 2], "a.jsonl is gone, with any lines after byte 9"),
        ("logs/b.jsonl", "b.jsonl", [], "cannot be read again"),
        ("logs/a.jsonl", "b.jsonl", [0, 1], None),
        ("logs", None, [0, 1], None),
    ],
)
async def test_a_restore_is_a_gap_if_files_may_have_gone(follow, logs, url, removed, numbers, said):
    source = follow(url)
    add(logs / "a.jsonl", lines(0))
    await source.settle(after_s=100)
    await source.back_up()
    tick()
    add(logs / "a.jsonl", lines(1))
    if removed:
        add(logs / "b.jsonl", lines(2))
        await source.settle()
        (logs / removed).unlink()
    await source.restore()
    await source.settle()
    assert await source.numbers() == numbers
    assert [said in gap for gap in source.gaps] == ([True] if said else [])
    reported = source.gaps
    await source.stop()
    await source.start()
    source.engine.incidents.report = lambda *gap: reported.append(gap)
    await source.settle()
    assert reported == source.gaps
