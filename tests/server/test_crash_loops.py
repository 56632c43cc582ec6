"""Work that kills the process is isolated. Work that only happens to be there is not."""

import asyncio
import pkgutil
import random
from contextlib import suppress

import pytest

from headrace_engine.crashes.suspects import FIRST_ISOLATION_S, MOVES_MAX, Evidence
from headrace_engine.storage.directory import CRASH_FILE
from support.dying import Host
from support.faults import compact_early
from support.server import Server
from support.shell import wait_until
from support.world import document, read_lines

FRAGILE = '''
import os, signal
from pathlib import Path

from headrace.stages import Machine, Outcome, StatefulStage


class Fragile(StatefulStage, kw_only=True, tag="fragile"):
    """Kills the process at a negative number."""

    def machine(self, state):
        return Killing()


class Killing(Machine):
    def step(self, batch, moment):
        if batch.rows.num_rows and min(batch.rows["n"].to_pylist()) < 0 and Path("armed").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        return Outcome(batch.rows, are_same=True)
'''


def named(name, body):
    return document(body).replace("<dscl>", f'<dscl name="{name}">')


def test_a_batch_that_kills_the_server_twice_is_isolated_and_can_be_resumed(shell):
    (shell.folder / "fragile-1.dist-info").mkdir()
    shell.write("fragile-1.dist-info/METADATA", "Name: fragile\nVersion: 1\n")
    shell.write(
        "fragile-1.dist-info/entry_points.txt", "[headrace.stages]\nfragile = fragile:Fragile"
    )
    shell.write("fragile.py", FRAGILE)
    shell.write("armed", "")
    shell.env["PYTHONPATH"] = str(shell.folder)
    server = Server(shell).start()
    server.submit(named("good", '<pipeline from="other" to="copy"/>'))
    body = '<pipeline activityID="p" from="in" to="out"><fragile/></pipeline>'
    bad = server.submit(named("bad", f'<wait signal="go"/>{body}'))
    server.publish("in", [{"n": 1}, {"n": -1}, {"n": 2}])
    with suppress(OSError):  # The server may die before it answers.
        server("POST", f"/v1/runs/{bad}/signals/go")
    assert server.process.wait(20) == -9
    assert shell.start("serve", "--port", server.port).wait(30) == -9

    server.start()
    run = server.run(bad, "30s")
    cause = "died 2 times in the pipeline p, on the batch with offsets 0 to 2 of in"
    assert run["state"] == "stopped"
    assert cause in run["error"]["message"]
    server.publish("other", [{"n": 3}])
    assert server.events("copy", 1) == [{"n": 3}]
    wait_until(
        lambda: any(each["name"] == "headrace.crash-loop" for each in server.events("alerts"))
    )
    (alert,) = (each for each in server.events("alerts") if each["name"] == "headrace.crash-loop")
    assert cause in alert["message"]
    assert alert["key"] == {"document": "bad", "run": bad, "activity": "p"}

    (shell.folder / "armed").unlink()
    server.ok("POST", f"/v1/runs/{bad}/resume")
    assert server.events("out", 3) == [{"n": 1}, {"n": -1}, {"n": 2}]


def calling(name, operation):
    return named(name, f'<invoke activityID="a" service="s" operation="{operation}"/>')


pytestmark = pytest.mark.usefixtures("clock_waits_for_threads")


@pytest.fixture
def clock_waits_for_threads(monkeypatch):
    """Virtual time stands still for the loop's own threads, but would run past those of anyio."""
    monkeypatch.setattr("anyio.to_thread.run_sync", lambda job, **_: asyncio.to_thread(job))


@pytest.mark.parametrize("operation", ["die", "die_on_a_thread", "die_later"])
def test_a_function_that_kills_the_process_twice_stops_its_run_alone(tmp_path, operation):
    host = Host(tmp_path)
    runs, (incident,) = host.live_until_stable(calling("good", "hang"), calling("bad", operation))
    assert host.deaths == 2
    assert runs == {"good": "finished", "bad": "stopped"}
    assert (incident.name, incident.key["document"]) == ("headrace.crash-loop", "bad")


def test_two_runs_that_each_kill_the_process_are_both_stopped(tmp_path):
    runs, incidents = Host(tmp_path).live_until_stable(calling("a", "die"), calling("b", "die"))
    assert runs == {"a": "stopped", "b": "stopped"}
    assert len(incidents) == 2


def test_a_run_that_waits_through_many_deaths_is_not_blamed(tmp_path):
    host = Host(tmp_path)
    host.live(calling("good", "hang"), for_s=5, is_killed=True)
    for _ in range(6):
        host.live(for_s=5, is_killed=True)
    assert host.live() == ({"good": "finished"}, [])


def test_a_death_that_the_process_sees_coming_is_no_evidence(tmp_path):
    host = Host(tmp_path)
    host.is_foreseen = True
    host.live(calling("a", "die"))
    assert [host.live() for _ in range(4)] == [None] * 4
    assert not (tmp_path / CRASH_FILE).exists()


def test_a_garbled_crash_file_does_not_prevent_a_start(tmp_path):
    host = Host(tmp_path)
    host.live()
    (tmp_path / CRASH_FILE).write_bytes(random.Random(0).randbytes(2**15))
    assert host.live(calling("good", "hang")) == ({"good": "finished"}, [])


def test_other_work_that_is_computing_does_not_delay_the_isolation():
    evidence = Evidence()
    evidence.add_death({1, 3})
    evidence.suspects[1].is_on_trial = True
    evidence.add_death({1, 3, 5})
    assert [key for key, suspect in evidence.suspects.items() if suspect.is_guilty] == [1]


def test_deaths_before_its_trial_never_count_against_a_suspect():
    evidence = Evidence()
    for _ in range(100):
        evidence.add_death({1})
    assert not evidence.suspects[1].is_guilty


def test_work_that_moves_between_its_deaths_is_forgiven_only_so_often():
    evidence = Evidence()
    verdicts = []
    for position in range(MOVES_MAX + 2):
        evidence.add_death({1})
        suspect = evidence.suspects[1]
        suspect.note_position(position)
        verdicts.append(suspect.is_guilty)
        suspect.is_on_trial = True
    assert verdicts == [False] * (MOVES_MAX + 1) + [True]


def test_an_innocent_that_is_isolated_goes_on_by_itself(tmp_path):
    host = Host(tmp_path)
    host.live_until_stable(calling("unlucky", "die"))
    host.is_armed = False
    assert host.live(for_s=5)[0] == {"unlucky": "stopped"}  # A clean stop ends no isolation.
    assert host.live() == ({"unlucky": "finished"}, [])


def test_fatal_work_is_tried_ever_more_rarely(tmp_path):
    host = Host(tmp_path)
    host.live_until_stable(calling("bad", "die"))
    for deaths, isolation_s in (3, 30 * FIRST_ISOLATION_S), (4, 900 * FIRST_ISOLATION_S):
        assert host.live() is None
        runs, (incident,) = host.live(for_s=5)
        assert (runs, host.deaths) == ({"bad": "stopped"}, deaths)
        assert incident.row["until"] - host.now == pytest.approx(isolation_s, abs=10)
        host.now += isolation_s


def test_a_run_whose_alert_is_resolved_stays_stopped(tmp_path):
    host = Host(tmp_path)
    host.live_until_stable(calling("bad", "die"))

    async def resolve(node):
        await node.alerts.resolve("headrace.crash-loop")

    assert host.live(for_s=2 * FIRST_ISOLATION_S, first=resolve) == ({"bad": "stopped"}, [])


EVERY_KIND = """<dscl name="d">
  <streams><stream name="in" source="lines"/><stream name="out" sink="copy"/></streams>
  <variables><variable name="v"/></variables>
  <composition>
    <wait for="1s"/><assign variable="v">1</assign>
    <pipeline from="in" to="out"><lookup from="t" on="n" as="found"/></pipeline>
  </composition>
</dscl>"""
CONFIG = """
connectors.lines.url = "lines.jsonl"
connectors.copy.url = "copy.jsonl"
tables.t.url = "t.jsonl"
"""


@pytest.mark.parametrize(
    ("fatal", "key"),
    [
        ("headrace_services.ingest.group_decoder:GroupDecoder.speculate", {"way": "source"}),
        ("headrace_services.connectors.files.single_file:SingleFile._render", {"way": "sink"}),
        ("headrace_engine.log.compaction:_encode", {"stream": "in"}),
        ("headrace_services.connectors.file_table:FileTable.__call__", {"table": "t"}),
        ("headrace_engine.workflow.variables:Variables.evaluate", {"activity": "composition"}),
        ("headrace_engine.runtime.repository:RunRepository.network_of", {"document": "d"}),
        ("headrace.node.retention:Retention.sweep", {"task": "retention"}),
    ],
)
def test_each_kind_of_work_is_isolated_after_two_deaths(tmp_path, monkeypatch, fatal, key):
    compact_early(monkeypatch, rows=1 if "stream" in key else 100)
    monkeypatch.setattr("headrace_services.connectors.files.source.POLL_S", 1.0)
    (tmp_path / "headrace.toml").write_text(CONFIG)
    (tmp_path / "t.jsonl").write_text('{"n": 1}\n')
    host = Host(tmp_path / "data", tmp_path / "headrace.toml")
    host.live(EVERY_KIND, for_s=0)
    (tmp_path / "lines.jsonl").write_text('{"n": 1}\n')
    function = pkgutil.resolve_name(fatal)

    def die_and_call(*args, **kwargs):
        if "stream" not in key or args[0] == key["stream"]:
            host.die()
        return function(*args, **kwargs)

    monkeypatch.setattr(fatal.replace(":", "."), die_and_call)
    _, (incident,) = host.live_until_stable(for_s=8)
    assert host.deaths == 2
    assert key.items() <= incident.key.items()
    assert "died 2 times" in incident.message

    host.is_armed = False
    host.now += FIRST_ISOLATION_S
    assert host.live(for_s=10)[1] == []
    assert [row["n"] for row in read_lines(tmp_path / "copy.jsonl")] == [1]
