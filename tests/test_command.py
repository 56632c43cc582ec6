"""`headrace run` as a process: usage, data directories, interruptions and full disks."""

import json
import os
import pty
import resource
import shlex
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import pytest

from support.shell import EXAMPLES, needs, wait_until
from support.world import document, read_lines

COPY = document('<pipeline from="in" to="out"/>', "x:int=1")
FILES = ["--input", "in=in.jsonl", "--output", "out=out.jsonl"]
NAPS = document(
    '<loop over="range(4)" as="i"><invoke service="s" operation="sleep"><parameter name="seconds" expr="0.3"/></invoke></loop>'
)


@pytest.fixture(autouse=True)
def files(shell):
    shell.write("copy.xml", COPY)
    shell.write("in.jsonl", '{"a": 1}\n{"a": 2}\n')


def follow_advice(shell, text, after):
    (line,) = (line for line in text.splitlines() if after in line)
    return shell(*shlex.split(line.partition(after)[2])[1:])


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["none.xml"], "cannot read the document none.xml"),
        (["in.jsonl"], "not well-formed"),
        (["copy.xml"], "add --input in=FILE"),
        (["copy.xml", "--input", "in=none.csv"], "none.csv: no such file"),
        (["copy.xml", "--input", "in"], "STREAM=FILE"),
        (["copy.xml", *FILES, "--output", "outt=o"], "did you mean 'out'"),
        (["copy.xml", *FILES, "--output", "out=./in.jsonl"], "it is an input"),
        (["copy.xml", *FILES, "--output", "out=copy.xml"], "the document"),
        (["copy.xml", *FILES, "--output", "out=no/o"], "no such directory"),
        (["copy.xml", *FILES, "--set", "x=many"], "not of type int"),
        (["copy.xml", *FILES, "--data", "copy.xml"], "cannot use the data directory"),
        ([EXAMPLES / "count.xml"], "nothing provides the service 'math'"),
        ([EXAMPLES / "count.xml", "--service", "math=nowhere:f"], "No module named 'nowhere'"),
    ],
)
def test_bad_usage_names_its_cause_and_touches_nothing(shell, arguments, said):
    result = shell("run", *arguments)
    assert (result.returncode, said in result.stderr) == (2, True), result.stderr
    assert not [
        path
        for path in shell.folder.rglob("*")
        if path.is_file() and path.name not in ("copy.xml", "in.jsonl")
    ]


def test_standard_streams(shell):
    result = shell("run", "copy.xml", "--input", "in=-", "--output", "out=-", stdin="a;b\n1;x\n")
    assert (result.returncode, result.stdout) == (0, '{"a":1,"b":"x"}\n')
    assert not list((shell.folder / "state/headrace").iterdir())


def test_a_quiet_pipe_holds_nothing_up_and_must_begin_the_same_on_resuming(shell):
    arguments = ["run", "copy.xml", "--input", "in=-", "--output", "out=-", "--data", "d"]
    process = shell.start(*arguments)
    print('{"a":1}', file=process.stdin, flush=True)
    assert process.stdout.readline() == '{"a":1}\n'
    process.send_signal(signal.SIGINT)
    assert process.wait(20) == 1
    assert "does not begin as it did" in shell(*arguments, stdin='{"a":7}\n{"a":2}\n').stderr
    assert shell(*arguments, stdin='{"a":1}\n{"a":2}\n').stdout == '{"a":1}\n{"a":2}\n'


def test_windows_close_when_a_pipe_falls_quiet_after_a_burst(shell):
    window = (
        '<window time="t" size="1m" lateness="0s"><aggregate name="n">count(*)</aggregate></window>'
    )
    shell.write(
        "w.xml",
        f'<dscl><composition><pipeline from="in" to="out">{window}</pipeline></composition></dscl>',
    )
    process = shell.start(
        "run", "w.xml", "--input", "in=-", "--output", "out=out.jsonl", "--data", "d"
    )
    process.stdin.write('{"t":1772352000}\n' * 300_000 + '{"t":1772352060}\n')
    process.stdin.flush()
    out = shell.folder / "out.jsonl"
    wait_until(lambda: out.exists() and out.read_text().endswith("\n"))
    assert [row["n"] for row in read_lines(out)] == [300_000]


def test_dead_letters_give_status_3_and_the_summary_says_how_to_see_them(shell):
    shell.write("in.jsonl", '{"a": 1}\n\x1b[31mtorn\n')
    result = shell("run", "copy.xml", *FILES)
    assert (result.returncode, "\x1b" in result.stderr) == (3, False)
    assert follow_advice(shell, result.stderr, "to see them: ").returncode == 3
    (letter,) = read_lines(shell.folder / "dead.jsonl")
    assert (letter["stream"], letter["record"]) == ("in", "\x1b[31mtorn")


def test_a_finished_run_does_nothing_and_refuses_changes(shell):
    same = ["copy.xml", *FILES, "--data", "d"]
    first = shell.run(*same)
    written = (shell.folder / "out.jsonl").stat().st_mtime_ns
    shell.write("copy.xml", "<!-- a comment -->\n" + COPY)
    os.utime(shell.folder / "in.jsonl")
    assert shell.run(*same)["id"] == first["id"]
    assert (shell.folder / "out.jsonl").stat().st_mtime_ns == written
    assert (shell.folder / "d").stat().st_mode & 0o077 == 0

    refusals = [shell("run", *same, "--set", "x=2")]
    shell.write("copy.xml", COPY.replace("</composition>", "<fail/></composition>"))
    refusals.append(shell("run", *same))
    shell.write("in.jsonl", '{"a": 1}\n{"a": 3}\n')
    refusals.append(shell("run", *same))
    for result, what in zip(refusals, ["--set", "the document", "in.jsonl"], strict=True):
        assert (result.returncode, f"{what} has changed" in result.stderr) == (2, True)


def test_ctrl_c_stops_cleanly_and_says_how_to_resume(shell):
    endpoint = shell.endpoint()
    process = shell.start(
        "run", shell.write("d.xml", NAPS), "--service", f"s={endpoint.url}", "--json"
    )
    wait_until(lambda: endpoint.count)
    process.send_signal(signal.SIGINT)
    out, err = process.communicate()
    assert (process.returncode, json.loads(out)["state"]) == (1, "stopped")
    assert follow_advice(shell, err, "To resume: ").returncode == 0
    assert endpoint.count == 4


def test_a_second_process_is_turned_away_and_a_terminal_gets_a_bar(shell):
    shell.write("d.xml", document('<pipeline from="in" to="out"/>'))
    screen, terminal = pty.openpty()
    shell.env["TERM"] = "xterm"
    first = shell.start("run", "d.xml", "--input", "in=-", "--data", "d", stderr=terminal)
    os.close(terminal)
    print('{"a":1}', file=first.stdin, flush=True)
    shown = b""
    while b"1 rows" not in shown:
        shown += os.read(screen, 4096)
    second = shell("run", "d.xml", "--input", "in=-", "--data", "d")
    assert (second.returncode, "in use by another" in second.stderr) == (2, True)
    first.stdin.close()
    with suppress(OSError):
        while os.read(screen, 4096):
            pass
    os.close(screen)
    assert first.wait(20) == 0


def test_a_full_disk_is_a_clear_error_and_nothing_is_lost(shell):
    rows = [{"i": i, "s": os.urandom(50).hex()} for i in range(40_000)]
    shell.write("in.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    arguments = ["run", "copy.xml", *FILES, "--data", "d"]
    result = shell(
        *arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, 2**21))
    )
    assert (result.returncode, "disk" in result.stderr) == (1, True), result.stderr
    assert shell(*arguments).returncode == 0
    assert read_lines(shell.folder / "out.jsonl") == rows


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_an_output_that_cannot_be_written_can_be_written_later(shell):
    result = shell(
        "run", "copy.xml", "--input", "in=in.jsonl", "--output", "out=/dev/full", "--data", "d"
    )
    assert (result.returncode, "No space left" in result.stderr) == (1, True)
    shell.run("copy.xml", *FILES, "--data", "d")
    assert read_lines(shell.folder / "out.jsonl") == [{"a": 1}, {"a": 2}]


def test_a_store_of_another_format_is_refused(shell):
    shell.run("copy.xml", *FILES, "--data", "d")
    with closing(sqlite3.connect(shell.folder / "d/headrace.db")) as db:
        db.execute("PRAGMA user_version = 99")
    assert "format 99" in shell("run", "copy.xml", *FILES, "--data", "d").stderr


def test_each_step_is_synced_before_the_next_call_goes_out(shell):
    needs(shutil.which("strace"), "strace")
    tracing = [
        "strace",
        "-f",
        "-o",
        "trace",
        "-e",
        "trace=fsync,fdatasync,sendto,sendmsg,write,writev",
    ]
    command = [
        sys.executable,
        "-m",
        "headrace",
        "run",
        EXAMPLES / "count.xml",
        "--service",
        f"math={shell.endpoint().url}",
    ]
    assert shell.spawn(*tracing, *command, stderr=subprocess.DEVNULL).wait(60) == 0
    before_calls = (shell.folder / "trace").read_text().split("POST /add")[:-1]
    assert len(before_calls) == 10
    assert all("sync" in between for between in before_calls)


def test_a_three_day_wait_is_tested_with_mocks_in_virtual_time(shell):
    call = '<invoke service="{0}" operation="sleep"><parameter name="seconds" expr="0.2"/><result variable="{0}"/></invoke>'
    shell.write(
        "d.xml",
        document(f'{call.format("m")}<wait for="3d"/>{call.format("s")}<wait signal="go"/>', "m s"),
    )
    arguments = [
        "d.xml",
        "--virtual-time",
        "--mock",
        'm.sleep={"a": 1}',
        "--service",
        f"s={shell.endpoint().url}",
    ]
    assert shell.run(*arguments, "--signal", "go=1")["variables"] == {"m": {"a": 1}, "s": "rested"}
    assert shell.run(*arguments, status=1)["state"] == "stopped"


@pytest.mark.parametrize(
    ("content", "first"),
    [
        (
            "when;site;CO(GT)\n" + "2026-03-01 08:10;a;1,5\n" * 4,
            {"site": "a", "n": 4, "mean_CO(GT)": 1.5},
        ),
        ("a <b>,c\n1,x\n", {"a <b>": 1, "c": "x"}),
    ],
)
def test_init_writes_a_document_that_runs(shell, content, first):
    advice = shell("init", shell.write("my data.csv", content)).stdout
    assert follow_advice(shell, advice.replace("\n ", ""), "with: ").returncode == 0
    assert first.items() <= read_lines(shell.folder / "results.jsonl")[0].items()
    assert shell("init", "my data.csv").returncode == 2
