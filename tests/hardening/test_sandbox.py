"""An expression that runs away harms only the rows, or the activity, that make it do so."""

import asyncio
import os
import signal
from contextlib import suppress
from functools import partial

import psutil
import pyarrow as pa
import pytest

from headrace_broker.memory.budget import MemoryBudget
from headrace_dscl.expressions import Expression
from headrace_engine import sandbox
from headrace_engine.process_pool import ProcessPool
from headrace_engine.rows import projection, value_sizes
from headrace_engine.rows.tables import stamped
from headrace_engine.stages import Fragment
from headrace_engine.tasks import Scope
from support.server import Server
from support.shell import wait_until
from support.world import assert_accounted_for, document

ENDLESS = {"a": "ab" * 300_000, "b": "cd" * 300_000}
"""Their `levenshtein` takes many minutes."""


def pipeline(stages):
    return document(f'<pipeline from="in" to="out">{stages}</pipeline>')


def reasons(world):
    return [letter["reason"] for letter in world.rows("dead_letters")]


@pytest.mark.parametrize(
    ("text", "is_linear"),
    [
        ("a * 2 > b and lower(c) in ('x', 'y')", True),
        ("{a: a, b: [b, c], d: a || '-' || b}", True),
        ("repeat(a, 16)", True),
        ("repeat(a, 17)", False),
        ("repeat(a, n)", False),
        ("repeat(repeat(a, 5), 5)", False),
        ("length(hex(hex(hex(hex(hex(a))))))", False),
        ("range(10)", True),
        ("range(100000)", False),
        ("lpad(a, 8, '0')", True),
        ("lpad(a, n, '0')", False),
        ("replace(a, ',', '. ')", True),
        ("replace(a, ',', b)", False),
        ("regexp_matches(a, '^\\d{4}')", True),
        ("regexp_matches(a, b)", False),
        ("regexp_replace(a, 'x*y|x', '', 'g')", False),
        ("a like '%x%'", True),
        ("a like '%x%_%y'", False),
        ("contains(a, b)", False),
        ("printf('%05.2f of %s', a, b)", True),
        ("printf('%999999999d', a)", False),
        ("printf('%*d', n, a)", False),
        ("format('{:{}}', a, n)", False),
        ("list_contains(a, 'x')", True),
        ("list_contains(a, b)", False),
        ("a at time zone 'Europe/Oslo'", True),
        ("a at time zone b", False),
        ("levenshtein(a, b)", False),
        ("list_resize(a, n)", False),
    ],
)
def test_only_what_is_known_to_be_linear_runs_in_the_server(text, is_linear):
    assert Expression(text).is_linear == is_linear


def test_a_row_that_needs_too_much_memory_is_a_dead_letter_and_the_rest_go_on(world):
    world.feed("in", [{"n": 2}, {"n": 400_000_000}, {"n": "x"}, {"n": 3}])
    run = world.run(pipeline('<derive name="r">range(n)</derive><filter where="len(r) > 0"/>'))
    assert [row["r"] for row in world.rows("out")] == [[0, 1], [0, 1, 2]]
    too_large, no_number = reasons(world)
    assert "range(n): it needs over 1,024 MiB, the limit on memory" in too_large
    assert 'n is "x"' in no_number
    assert_accounted_for(run)


def test_only_the_row_that_takes_too_long_fails_in_a_batch_that_is_slow_as_a_whole(
    world, monkeypatch
):
    monkeypatch.setattr(sandbox, "SHORT_TIME_S", 0.2)
    monkeypatch.setattr(sandbox, "TIME_MAX_S", 0.3)
    world.feed("in", [{"a": "a" * 2500, "b": "b" * 2500}] * 30 + [ENDLESS, {"a": "a", "b": "a"}])
    window = '<window size="1d"><aggregate name="d">sum(levenshtein(a, b))</aggregate></window>'
    world.run(pipeline(window))
    assert [row["d"] for row in world.rows("out")] == [30 * 2500]
    (reason,) = reasons(world)
    assert "it takes over 0.3 s, the limit on time" in reason


def test_control_flow_gets_the_full_time_and_fails_its_activity_at_a_limit(world, monkeypatch):
    monkeypatch.setattr(sandbox, "SHORT_TIME_S", 0.001)
    steps = """
        <assign variable="d">levenshtein(repeat('a', n), repeat('b', n))</assign>
        <assign activityID="greedy" variable="d">len(range(n * 100000))</assign>"""
    run = world.run(document(steps, "n:int=4000 d"))
    assert run["variables"]["d"] == 4000
    assert run["error"]["activity"] == "greedy"
    assert "the limit on memory" in run["error"]["message"]


@pytest.mark.parametrize("text", ["s || ''", "[s]", "{a: [{b: s}]}", "range(len(s) // 8)"])
def test_a_result_may_be_as_large_as_the_limit_and_no_larger(text, monkeypatch):
    monkeypatch.setattr(value_sizes, "RESULT_BYTES_MAX", 800)
    rows = stamped(pa.table({"s": ["x" * 800, "x" * 808, None, "x"]}), 0)
    fragment = Fragment(columns={"v": Expression(text)})
    result, failures = projection.apply_where_possible(fragment, rows, {})
    assert result.num_rows == 3
    assert list(failures) == [1]
    assert "the limit on size" in failures[1]


def test_stopping_a_run_kills_its_worker(world, monkeypatch):
    monkeypatch.setattr(sandbox, "SHORT_TIME_S", 0.001)
    monkeypatch.setattr(sandbox, "TIME_MAX_S", 600)
    long_tries = []
    run_job = sandbox.Sandbox._run

    def noting(self, job, scope, is_long):
        if is_long:
            long_tries.append(job)
        return run_job(self, job, scope, is_long)

    def is_computing():
        with suppress(psutil.NoSuchProcess):
            return any(
                child.status() == psutil.STATUS_RUNNING
                and "headrace_engine.rows.sandbox_worker" in child.cmdline()
                for child in psutil.Process().children()
            )

    async def stop(job):
        await asyncio.to_thread(wait_until, lambda: long_tries and is_computing())
        job.stop()

    monkeypatch.setattr(sandbox.Sandbox, "_run", noting)
    world.feed("in", [ENDLESS])
    run = world.run(pipeline('<derive name="d">levenshtein(a, b)</derive>'), beside=stop)
    assert run["state"] == "stopped"
    wait_until(lambda: is_computing() is False)


def test_sigterm_ends_a_server_in_which_a_thread_is_stuck(shell):
    shell.write(
        "sitecustomize.py",
        """import threading
from headrace import daemon
daemon.SHUTDOWN_MAX_S = 0.3
threading.Thread(target=threading.Event().wait).start()
""",
    )
    shell.env["PYTHONPATH"] += f":{shell.folder}"
    server = Server(shell).start()
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(30) == 1


async def test_a_job_whose_worker_is_killed_from_outside_starts_again(tmp_path):
    tries = tmp_path / "tries"
    box = sandbox.Sandbox(ProcessPool(MemoryBudget().workers))

    def killed(times):
        script = f"echo >> {tries}; [ $(wc -l < {tries}) -gt {times} ] || kill -9 $PPID"
        tries.write_text("")
        return partial(os.system, script)

    assert (await box.run(killed(3), Scope())).value == 0
    with pytest.raises(sandbox.OverrunError, match="its process was killed"):
        await box.run(killed(4), Scope())
