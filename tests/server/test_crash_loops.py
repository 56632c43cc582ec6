"""Work that kills the process is isolated. Work that only happens to be there is not."""

import asyncio
import mmap
import random
import threading
from contextlib import suppress

import pytest

import headrace
from headrace_broker.computing import MARKS_BYTES, Marks, Snapshot
from headrace_engine.storage import StoreError
from headrace_engine.storage.directory import CRASH_FILE
from headrace_engine.virtual_time import VirtualTimeLoop
from headrace_engine.workflow.suspects import Evidence
from support.faults import FailingStore
from support.server import Server
from support.shell import wait_until
from support.world import CrashError, document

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


class Host:
    """Runs one life of a node after another in virtual time, with a service that can end them.

    A death is a commit that fails, after which the crash file is put back as it was at the death.
    """

    def __init__(self, folder):
        self.folder = folder
        self.deaths = 0
        self.is_foreseen = False
        self.service = service = headrace.Service("s")

        @service.operation
        async def die():
            self.die()

        @service.operation
        def die_on_a_thread():
            self.die()

        @service.operation
        async def hang():
            await asyncio.sleep(20)

        @service.operation
        async def die_later():
            await asyncio.sleep(15)
            self.die()

    def die(self):
        with self._lock:
            if self._remains is None:
                self._remains = (self.folder / CRASH_FILE).read_bytes()
                self._store.die()

    def live(self, *documents, for_s=300):
        """Return the runs by name, and the incidents. Return None if the process has died."""
        self._remains = None
        self._lock = threading.Lock()
        with suppress(StoreError, CrashError):
            return asyncio.run(self._live(documents, for_s), loop_factory=VirtualTimeLoop)
        self.deaths += 1
        if not self.is_foreseen:
            (self.folder / CRASH_FILE).write_bytes(self._remains)
        return None

    def live_until_stable(self, *documents):
        outcome = self.live(*documents)
        while outcome is None:
            assert self.deaths < 10, "a crash loop"
            outcome = self.live()
        return outcome

    async def _live(self, documents, for_s):
        self._store = DyingStore(self.folder, random.Random(0))
        async with headrace.embed(self.folder, {"s": self.service}, store=self._store) as node:
            await asyncio.gather(*map(node.submit, documents))
            await asyncio.sleep(for_s)
            if for_s < 300:
                self.die()
                raise CrashError
            runs = (await node.queries.listing(None, None, None, 100))["runs"]
            return {run["name"]: run["state"] for run in runs}, list(node.engine.incidents)


class DyingStore(FailingStore):
    def die(self):
        self._stores_last_commit = False
        self.fail_after(0)


def calling(name, operation):
    return named(name, f'<invoke activityID="a" service="s" operation="{operation}"/>')


@pytest.fixture(autouse=True)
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
    host.live(calling("good", "hang"), for_s=5)
    for _ in range(6):
        host.live(for_s=5)
    assert host.live() == ({"good": "finished"}, [])


def test_a_death_that_the_process_sees_coming_is_no_evidence(tmp_path):
    host = Host(tmp_path)
    host.is_foreseen = True
    host.live(calling("a", "die"))
    assert [host.live() for _ in range(4)] == [None] * 4


def test_a_garbled_crash_file_does_not_prevent_a_start(tmp_path):
    host = Host(tmp_path)
    host.live()
    (tmp_path / CRASH_FILE).write_bytes(random.Random(0).randbytes(2**15))
    assert host.live(calling("good", "hang")) == ({"good": "finished"}, [])


def deaths_until_guilty(computing, evidence):
    for count in range(1, 10):
        evidence.add_death(computing)
        if evidence.suspects[1].is_guilty:
            return count
        evidence.suspects[1].is_on_trial = True
    return None


@pytest.mark.parametrize(
    ("keys", "is_idle", "has_died_before", "deaths"),
    [
        ({1}, False, False, 2),
        ({1}, False, True, 3),
        ({1, 3}, False, False, 5),
        ({1}, True, False, 5),
    ],
)
def test_weaker_evidence_takes_more_deaths(keys, is_idle, has_died_before, deaths):
    evidence = Evidence(has_unexplained_death=has_died_before)
    assert deaths_until_guilty(Snapshot(frozenset(keys), is_idle), evidence) == deaths


def test_deaths_before_its_trial_never_count_against_a_suspect():
    evidence = Evidence()
    for _ in range(100):
        evidence.add_death(Snapshot(frozenset({1}), False))
    assert not evidence.suspects[1].is_guilty
    evidence.add_death(Snapshot(frozenset(), False))
    assert not evidence.suspects


def test_after_an_inconclusive_trial_other_runs_wait_for_the_next(tmp_path):
    host = Host(tmp_path)
    ticks = []

    @host.service.operation
    async def tick():
        ticks.append(asyncio.get_running_loop().time())
        await asyncio.sleep(3)

    @host.service.operation
    async def die_in_company():
        await asyncio.sleep(5)
        if host.deaths == 1:
            with (tmp_path / CRASH_FILE).open("r+b") as file:  # Another thread is busy.
                Marks(memoryview(mmap.mmap(file.fileno(), MARKS_BYTES))).on_thread(3, host.die)()
        host.die()

    call = '<invoke service="s" operation="tick"/>'
    host.live(calling("bad", "die_in_company"), named("good", call * 9))
    host.live()
    ticks.clear()
    host.live()
    assert not [at for at in ticks if 2 < round(at) < 7]  # The trial lasts from 2 s to 7 s.
    assert host.live()[0] == {"good": "finished", "bad": "stopped"}
