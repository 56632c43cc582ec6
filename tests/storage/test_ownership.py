"""Headrace deletes only what it has made, and starts only on a database and segments that match."""

import os
import pty
import shutil
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest

from support.server import TOKEN, Server
from support.shell import wait_until
from support.stores import (
    PAYMENTS,
    SEGMENT_ROWS,
    contents,
    expected_totals,
    fill,
    flip_bit,
    segment_files,
    totals,
)
from support.world import document


def refusal(shell):
    """Return the error with which a server refuses `data`, and check that no event was touched."""
    folders = shell.folder / "data/segments", shell.folder / "data/tail"
    before = [contents(folder) for folder in folders]
    result = shell("serve", "--port", 0, "--data", "data")
    assert result.returncode in (1, 2)
    assert [contents(folder) for folder in folders] == before
    return result.stderr


@pytest.mark.parametrize("remains", [None, b""])
def test_segments_without_their_database_are_refused(shell, data, remains):
    (data / "headrace.db").rename(shell.folder / "away")
    if remains is not None:
        (data / "headrace.db").write_bytes(remains)
    assert "no headrace.db" in refusal(shell)
    shell.write("d.xml", document(""))
    assert "no headrace.db" in shell("run", "d.xml", "--data", "data").stderr

    (shell.folder / "away").rename(data / "headrace.db")
    assert totals(Server(shell).start("--data", "data")) == expected_totals(PAYMENTS)


def test_a_write_ahead_log_without_its_database_is_kept(shell):
    server = Server(shell).start("--data", "data")
    server.publish("pay", PAYMENTS[:1])
    server.process.kill()
    server.process.wait()
    (shell.folder / "data/headrace.db").rename(shell.folder / "away")
    assert "headrace.db-wal" in refusal(shell)
    assert "(headrace.db-wal)" in shell("restore", "backup.tar", "--data", "data").stderr

    (shell.folder / "away").rename(shell.folder / "data/headrace.db")
    assert totals(server.start("--data", "data")) == expected_totals(PAYMENTS[:1])


@pytest.mark.parametrize("harm", [flip_bit, Path.unlink])
def test_commits_that_a_damaged_write_ahead_log_has_lost_are_noticed(shell, harm):
    server = Server(shell).start("--data", "data")
    server.stop()
    server.start("--data", "data")
    for event in PAYMENTS[:30]:
        server.publish("pay", [event])
    server.process.kill()
    server.process.wait()
    log = shell.folder / "data/headrace.db-wal"
    sound = log.read_bytes()
    harm(log)
    assert "lacks its last" in shell("verify", "data").stderr
    assert "lacks its last" in refusal(shell)

    log.write_bytes(sound)
    assert totals(server.start("--data", "data")) == expected_totals(PAYMENTS[:30])


def test_an_older_copy_of_the_database_is_refused(shell, data):
    shutil.copy(data / "headrace.db", shell.folder / "older")
    shutil.copytree(data / "tail", shell.folder / "older-tail")
    older_files = set(data.glob("tail/*"))
    server = Server(shell).start("--data", "data")
    fill(server, data, PAYMENTS[:SEGMENT_ROWS])
    server.stop()
    shutil.copy(shell.folder / "older", data / "headrace.db")
    assert "an older copy" in refusal(shell)
    (data / "headrace.db-commits").unlink()
    for _ in range(2):
        assert "has events that the database does not know" in refusal(shell)

    newest = [segment_files(data)[-1], *set(data.glob("tail/*")) - older_files]
    report = shell("verify", data).stdout
    for file in newest:
        assert f"{file.name} has events that the database does not know" in report
        file.rename(shell.folder / file.name)
    shutil.copytree(shell.folder / "older-tail", data / "tail", dirs_exist_ok=True)
    assert totals(server.start("--data", "data")) == expected_totals(PAYMENTS)


def test_another_store_s_database_is_refused(shell, data):
    Server(shell).start("--data", "other").stop()
    shutil.copy(shell.folder / "other/headrace.db", data / "headrace.db")
    assert "another store's" in refusal(shell)


def test_a_database_without_its_segments_is_refused(shell, data):
    shutil.rmtree(data / "segments")
    assert "and 2 more, which the database lists" in refusal(shell)


def test_another_program_s_database_is_left_alone(shell):
    (shell.folder / "data").mkdir()
    with closing(sqlite3.connect(shell.folder / "data/headrace.db")) as db:
        db.execute("CREATE TABLE theirs (x)")
    assert "is not Headrace's" in refusal(shell)


def test_the_operator_s_files_outlast_starts_merges_and_downloads(shell, data):
    first = segment_files(data)[0]
    theirs = [
        data / "backup-nightly/monday.tar",
        data / "backup-2027-01-04.tar",
        data / "trial-notes/plan.txt",
        first.with_name(first.name.rpartition("-")[0] + "-1.parquet"),
        shell.folder / "copy.tar.partial",
        shell.folder / "sum.csv.partial",
    ]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("theirs")
    server = Server(shell).start("--data", "data")
    for _ in range(5):
        server.publish("pay", PAYMENTS[:SEGMENT_ROWS])
        totals(server)
    wait_until(lambda: not first.exists())
    assert shell("backup", "copy.tar").returncode == 0
    assert shell("query", "select 1", "--output", "sum.csv").returncode == 0
    assert "a store's own file" in shell("backup", "data/headrace.db").stderr
    server.restart("--data", "data")
    assert [path.read_text() for path in theirs] == ["theirs"] * len(theirs)


def open_to_others(folder):
    return [path for path in (folder, *folder.rglob("*")) if path.stat().st_mode & 0o077]


def test_a_directory_from_mkdir_becomes_its_owner_s_alone(shell):
    (shell.folder / "data").mkdir(0o755)
    server = Server(shell).start("--data", "data")
    fill(server, shell.folder / "data", PAYMENTS[:SEGMENT_ROWS])
    shell("backup", "copy.tar")
    assert open_to_others(shell.folder / "data") == []
    assert open_to_others(shell.folder / "copy.tar") == []

    (shell.folder / "restored").mkdir(0o755)
    assert shell("restore", "copy.tar", "--data", "restored").returncode == 0
    assert not (shell.folder / "restored").stat().st_mode & 0o077


def test_a_directory_with_other_uses_keeps_its_mode_and_ours_in_it_is_closed(shell, data):
    (data / "notes.txt").touch()
    for path in data, data / "segments", data / "headrace.db":
        path.chmod(0o755)
    Server(shell).start("--data", "data")
    assert stat.S_IMODE(data.stat().st_mode) == 0o755
    assert {path.name for path in open_to_others(data)} <= {"data", "notes.txt"}


def test_the_sign_in_link_goes_to_a_terminal_and_to_no_log(server, shell):
    assert "sign-in" not in server.log.read_text()
    assert TOKEN not in server.log.read_text()

    ours, theirs = pty.openpty()
    shell.start("serve", "--port", 0, "--data", "other", stderr=theirs)
    os.close(theirs)
    with open(ours) as terminal:  # noqa: PTH123  # A descriptor.
        assert "/#sign-in=" in terminal.readline()


def test_the_command_to_resume_holds_no_credential(shell):
    shell.write("d.xml", document('<fail/><invoke service="s" operation="o"/>'))
    url = "http://me:hunter22@127.0.0.1:9/api?region=eu&api_key=swordfish"
    output = shell("run", "d.xml", "--service", f"s={url}").stderr
    assert "http://[secret]@127.0.0.1:9/api?region=eu&api_key=[secret]" in output
    assert "hunter22" not in output
    assert "swordfish" not in output
