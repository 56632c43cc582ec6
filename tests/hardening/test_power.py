"""Acknowledged data survives a power cut, which loses the page cache as `kill -9` does not."""

import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from support.server import Server
from support.shell import needs, wait_until
from support.world import document

COPYING = document('<pipeline from="in" to="out"><dedupe by="n"/></pipeline>')
ROWS = 12_000


def publish(server, bodies):
    for first in range(0, bodies * ROWS, ROWS):
        server.publish("in", [{"n": n} for n in range(first, first + ROWS)])


@contextmanager
def mounted(image, folder):
    folder.mkdir(exist_ok=True)
    if subprocess.call(
        ["mount", "-o", "loop,commit=600", image, folder], stderr=subprocess.DEVNULL
    ):
        pytest.skip("needs the right to mount a file")
    try:
        yield
    finally:
        subprocess.check_call(["umount", "--lazy", folder])


@pytest.mark.skipif(not shutil.which("mkfs.ext4"), reason="needs mkfs.ext4")
def test_what_was_acknowledged_is_on_the_device(shell):
    """A copy of a loop device's file has only what its file system has written out."""
    image = shell.folder / "image"
    disk = shell.folder / "disk"
    cut = shell.folder / "cut"
    subprocess.check_call(["mkfs.ext4", "-q", image, "64M"], stdout=subprocess.DEVNULL)
    options = "--data", disk / "new/data", "--reserve", 1
    with mounted(image, disk):
        server = Server(shell).start(*options)
        run = server.submit(COPYING)
        publish(server, 3)
        wait_until(lambda: [*disk.glob("new/data/segments/in/*.parquet")])
        server.publish("in", [{"n": 3 * ROWS}])
        (disk / "unsynced").write_text("lost")
        server.process.kill()
        server.process.wait()
        shutil.copy(image, cut)
    with mounted(cut, disk):
        assert not (disk / "unsynced").exists() or not (disk / "unsynced").read_text()
        assert server.start(*options).run(run)["state"] == "running"
        for stream in "in", "out":
            assert [e["n"] for e in server.events(stream, 3 * ROWS + 1)] == [*range(3 * ROWS + 1)]
        server.process.kill()


def calls(trace):
    """Yield the name and text of each successful system call in a trace, in order of return."""
    unfinished = {}
    for line in trace.splitlines():
        thread, text = line.split(None, 1)
        if text.endswith("<unfinished ...>"):
            unfinished[thread] = text
            continue
        if text.startswith("<..."):
            text = unfinished.pop(thread, "") + text
        if " = -1" not in text:
            yield text.partition("(")[0], text


def test_nothing_is_acknowledged_before_its_file_and_its_directory_are_synced(shell):
    """ext4 syncs a new file's directory unasked, so only the calls themselves show that we ask."""
    needs(shutil.which("strace"), "strace")
    server = Server(shell)
    home = str(shell.folder / "new")
    traced = "trace=/^(mkdir|rename|open|pwrite|write|send|f(data)?sync)"
    tracer = shell.spawn(
        *("strace", "-f", "-y", "--seccomp-bpf", "-o", "trace", "-e", traced),
        *(
            sys.executable,
            "-m",
            "headrace",
            "serve",
            "--port",
            server.port,
            "--data",
            f"{home}/data",
        ),
    )
    try:
        assert "serving" in tracer.stderr.readline()
        publish(server, 3)
        wait_until(lambda: [*Path(home).glob("data/segments/in/*.parquet")])
        server.ok("POST", "/v1/query", {"sql": 'select count(*) from "in"'})
        server.submit(document('<wait signal="go"/>'), "start=false")
    finally:
        psutil.Process(tracer.pid).children()[0].send_signal(signal.SIGKILL)
    tracer.wait()

    unsynced = set()
    made = set()
    synchronous = set()
    answers = 0
    for name, text in calls((shell.folder / "trace").read_text()):
        paths = [
            p
            for p in re.findall(r'[<"](/[^>"]*)', text)
            if (p.startswith(home) or text.startswith("fsync"))
            and not p.endswith(("-shm", ".spare"))  # Neither holds any data.
        ]
        if "HTTP/1.1 20" in text:
            answers += 1
            # The third body begins a segment. The commit that lists it comes before the query's answer.
            needed = unsynced & {f"{home}/data/headrace.db-wal"} if answers == 3 else unsynced
            assert needed - {f"{home}/data/headrace.db"} == set()  # Its log has the same pages.
        elif paths and name.endswith("sync"):
            unsynced.discard(paths[0])
        elif paths and "write" in name:
            unsynced |= {paths[0]} - synchronous
        elif paths and (
            not name.startswith("open") or ("O_CREAT" in text and paths[0] not in made)
        ):
            assert not (name.startswith("rename") and paths[0] in unsynced)
            made.add(paths[-1])
            if "O_DSYNC" in text:
                synchronous.add(paths[-1])
            unsynced.add(str(Path(paths[-1]).parent))
    assert answers == 5
    assert any(path.endswith(".parquet") for path in made)
    assert any(path.endswith(".batches") for path in made)
