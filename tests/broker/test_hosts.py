"""Endpoints that come and go, as real processes: `headrace host`, and services that register by HTTP."""

import http.client
import json
import random
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Event

import pytest
from yarl import URL

from support.shell import EXAMPLES, needs, wait_until
from support.world import document

KIT = """
import asyncio, os, pathlib, time
import headrace

service = headrace.Service("kit")

@service.operation
async def nap(seconds=0.0):
    try:
        await asyncio.sleep(seconds)
    except asyncio.CancelledError:
        pathlib.Path("cancelled").touch()
        raise
    return os.getpid()

@service.operation
def second_time():
    call = headrace.current_call()
    if call.attempt == 1:
        raise RuntimeError(call.idempotency_key)
    return [call.idempotency_key, call.attempt]

@service.operation
def twice(rows: "pa.Table"):
    import pyarrow.compute as pc
    return rows.append_column("twice", pc.multiply(rows["v"], 2))

@service.operation
def plus(v):
    if v == 3:
        raise headrace.Rejected("not three")
    return {"plus": v + 1}

@service.factory
class Counter:
    def __init__(self, start):
        self.value = start
    def bump(self, by):
        self.value += by
"""


def nap(seconds=0.0, more="", inside=""):
    return f"""<invoke service="kit" operation="nap" {more}>
        <parameter name="seconds" expr="{seconds}"/><result variable="x"/>{inside}</invoke>"""


def endpoints(server):
    return {found["id"]: found for found in server.ok("GET", "/v1/services")["endpoints"]}


def host(server, name, *options, wait=True):
    if not (server.shell.folder / "kit.py").exists():
        server.shell.write("kit.py", KIT)
    process = server.shell.start(
        "host", "kit:service", "--id", name, *options, stderr=subprocess.DEVNULL
    )
    if wait:
        wait_until(lambda: name in endpoints(server))
    return process


def finish(server, composition, variables="x"):
    return server.ok("POST", "/v1/runs?wait=30s", document(composition, variables))


@pytest.mark.parametrize("options", [[], ["--plain"]])
def test_a_host_serves_calls_rows_batches_and_instances(server, options):
    host(server, "a", *options)
    server.publish("in", [{"id": 2**53 + 1, "v": v} for v in (1, 3, 5)])
    run = finish(
        server,
        """<invoke service="kit" operation="second_time"><result variable="x"/>
          <exceptionHandler><retry>1</retry></exceptionHandler></invoke>
        <createService service="kit" instance-name="c"><parameter name="start" expr="5"/></createService>
        <invoke instance-name="c" operation="bump"><parameter name="by" expr="2"/></invoke>
        <querySDE instance-name="c" sdName="value"><result variable="y"/></querySDE>
        <pipeline from="in" to="out" until="caught-up">
          <invoke service="kit" operation="twice"/><invoke service="kit" operation="plus" each="row"/>
        </pipeline>""",
        "x y",
    )
    key, attempt = run["variables"]["x"]
    first = server.ok("GET", f"/v1/runs/{run['id']}/attempts")["attempts"][0]
    assert (first["message"], attempt, run["variables"]["y"]) == (f"RuntimeError: {key}", 2, 7)
    assert server.events("out") == [
        {"id": 2**53 + 1, "v": v, "twice": 2 * v, "plus": v + 1} for v in (1, 5)
    ]
    assert "not three" in server("GET", "/v1/dead-letters").lines[0]["reason"]


def test_a_host_takes_calls_only_with_its_token_which_no_reply_shows(server):
    server.shell.env["HEADRACE_HOST_TOKEN"] = "a-token-of-my-own"
    process = host(server, "a")
    url = URL(endpoints(server)["a"]["url"])

    def ask(method, path, token):
        with closing(http.client.HTTPConnection(url.host, url.port)) as connection:
            connection.request(method, path, "{}", {"Authorization": f"Bearer {token}"})
            return (reply := connection.getresponse()).status, reply.read()

    assert ask("POST", "/nap", "a-token-of-my-own") == (200, b"%d" % process.pid)
    assert {ask("POST", "/nap", "another")[0], ask("GET", "/.headrace/calls", "")[0]} == {401}
    assert "my-own" not in server("GET", "/v1/services").body.decode() + server.log.read_text()


def test_a_wrong_operation_or_parameter_is_reported_at_submit(server):
    host(server, "a")
    reply = server(
        "POST",
        "/v1/runs",
        document(
            """<invoke service="kit" operation="napp"/>
            <invoke service="kit" operation="nap"><parameter name="second" expr="1"/></invoke>
            <createService service="kit" instance-name="c"/>
            <invoke instance-name="c" operation="bump"/>
            <pipeline from="in"><invoke service="kit" operation="plus"/></pipeline>
            <invoke service="unheard-of" operation="anything"/>"""
        ),
    )
    assert [(problem["line"], problem["hint"]) for problem in reply.json["problems"]] == [
        (1, "did you mean 'nap'?"),
        (2, "did you mean 'seconds'?"),
        (3, "add the parameter 'start'"),
        (4, "add the parameter 'by'"),
        (5, 'name its parameter rows, as in def f(rows: pd.DataFrame); or use each="row"'),
    ]


def test_a_timeout_cancels_the_hosted_function(server):
    host(server, "a")
    assert finish(server, nap(60, 'timeout="500ms"'))["error"]["kind"] == "timeout"
    wait_until((server.shell.folder / "cancelled").exists)


def test_a_host_finds_its_server_again_and_an_instance_outlasts_the_server(server):
    del server.shell.env["HEADRACE_TOKEN"]
    server.process.kill()
    process = host(server, "a", "--ttl", "1s", wait=False)
    shell = server.shell
    shell.write(
        "d.xml",
        document(
            """<createService service="kit" instance-name="c"><parameter name="start" expr="5"/></createService>
            <wait signal="go"/><querySDE instance-name="c" sdName="value"><result variable="x"/></querySDE>""",
            "x",
        ),
    )
    server.restart()
    shell("submit", "d.xml")
    wait_until(lambda: "signal go" in shell("status", "d").stdout)
    server.restart()
    shell("signal", "d", "go")
    assert json.loads(shell("status", "d", "--wait", "30s", "--json").stdout)["variables"] == {
        "x": 5
    }
    server.restart("--data", "another")
    wait_until(lambda: "nap(seconds?)" in shell("services").stdout)
    process.kill()
    wait_until(lambda: "kit" not in shell("services").stdout)


def test_an_instance_dies_with_its_host_as_unavailable(server):
    process = host(server, "a")
    run = server.submit(
        document(
            """<createService service="kit" instance-name="c"><parameter name="start" expr="5"/></createService>
            <wait signal="go"/><querySDE instance-name="c" sdName="value"/>"""
        )
    )
    wait_until(lambda: (server.run(run)["waiting_for"] or {}).get("kind") == "signal")
    process.terminate()
    assert process.wait() == 0
    server.ok("POST", f"/v1/runs/{run}/signals/go")
    assert server.run(run, "30s")["error"]["kind"] == "unavailable"


def test_what_an_operator_drains_stays_so_through_heartbeats_and_restarts(server):
    drained = host(server, "a", "--ttl", "1s")
    slow = server.submit(document(nap(1), "x"))
    wait_until(lambda: endpoints(server)["a"]["in_flight"])
    other = host(server, "b")
    assert "in_flight: 0" in server.shell("drain", "kit", "a").stdout
    assert server.run(slow, "5s")["variables"]["x"] == drained.pid
    drained.terminate()
    drained.wait()
    server.restart()
    drained = host(server, "a")
    assert endpoints(server)["a"]["state"] == "drained"
    assert {finish(server, nap())["variables"]["x"] for _ in range(6)} == {other.pid}
    server.shell("drain", "kit", "a", "--undo")
    assert drained.pid in {finish(server, nap())["variables"]["x"] for _ in range(6)}


def test_probes_take_an_endpoint_down_and_bring_it_back(server):
    sick, dead = server.shell.endpoint(), server.shell.endpoint()
    flag = server.shell.folder / "sick"
    flag.touch()
    server.shell(
        "register", "s", sick.url, "--id", "sick", "--health", "/health", "--label", "zone=a"
    )
    server.shell("register", "t", dead.url, "--id", "dead")
    dead.process.kill()
    wait_until(lambda: {found["state"] for found in endpoints(server).values()} == {"down"})
    shown = server.shell("services").stdout
    assert all(
        text in shown for text in ("zone=a", "health check fails: 503", "connection refused")
    )
    run = server.submit(
        document(
            '<invoke service="s" operation="sleep"><parameter name="seconds" expr="0"/></invoke>'
        )
    )
    wait_until(lambda: server.run(run)["waiting_for"])
    assert {call["path"] for call in sick.calls} == {"/health"}
    flag.unlink()
    assert server.run(run, "10s")["state"] == "finished"


def test_a_physical_document_runs_as_it_is(server):
    shell, counter, spare = server.shell, server.shell.endpoint(), server.shell.endpoint()
    server.register("counter", counter, labels={"version": 7})
    server.register("spare", spare)
    text = document(
        """<!-- mine --><createService Service="counter" labels="version=7" instance-name="c">
          <parameter name="start" expr="4"/></createService>
        <querySDE instance-name="c" sdName="value"><result variable="x"/></querySDE>
        <invoke service="counter" operation="add" replicas="2"><parameter name="a" variable="x"/><parameter name="b" expr="1"/>
          <result variable="x"/><exceptionHandler><alternative>spare</alternative><alternative>absent</alternative></exceptionHandler>
        </invoke>""",
        "x",
    )
    run = server.submit(text, "start=false")
    physical = shell("document", run, "--physical").stdout
    assert physical.encode() == server("GET", f"/v1/runs/{run}/document?physical=true").body
    assert "service=" not in physical.lower()
    for part in "<!-- mine -->", f'factory-gsh="{counter.url}"', f">{spare.url}<", ">absent<":
        assert part in physical
    assert server.ok("POST", "/v1/runs?wait=30s", physical)["variables"] == {"x": 5}
    alone = shell.run(shell.write("physical.xml", physical))
    assert alone["variables"] == {"x": 5}
    assert [a["id"] for a in alone["activities"]] == [
        a["id"] for a in server.run(run)["activities"]
    ]


def test_the_example_in_javascript_registers_serves_and_leaves(server):
    needs(shutil.which("node"), "Node")
    process = server.shell.spawn("node", EXAMPLES / "math-service.mjs")
    wait_until(lambda: endpoints(server))
    run = server.ok("POST", "/v1/runs?wait=30s", (EXAMPLES / "count.xml").read_text())
    process.terminate()
    assert (run["variables"]["total"], process.wait(), endpoints(server)) == (45, 0, {})


def under_load(server, composition, disturb):
    """The runs of eight clients that go on while `disturb` does."""
    over = Event()

    def client():
        runs = []
        while not over.is_set():
            runs.append(server.ok("POST", "/v1/runs?wait=50s", document(composition * 5, "x")))
        return runs

    with ThreadPoolExecutor(8) as clients:
        lanes = [clients.submit(client) for _ in range(8)]
        try:
            disturb()
        finally:
            over.set()
    runs = [run for lane in lanes for run in lane.result()]
    assert [(run["state"], run["error"]) for run in runs if run["state"] != "finished"] == []
    return runs


@pytest.mark.parametrize("options", [[], ["--plain"]])
def test_a_rolling_redeploy_fails_no_call(server, options):
    hosts = [host(server, f"old-{n}", *options) for n in range(3)]

    def redeploy():
        for n in range(6):
            hosts.append(host(server, f"new-{n}", *options))
            hosts[n].terminate()
            assert hosts[n].wait() == 0

    runs = under_load(server, nap(0.02), redeploy)
    assert len({run["variables"]["x"] for run in runs}) >= 7
    assert sorted(endpoints(server)) == ["new-3", "new-4", "new-5"]


@pytest.mark.long
def test_no_run_fails_in_a_minute_of_kills_freezes_restarts_and_redeploys(server):
    rng, hosts = random.Random(4), {name: host(server, name, "--ttl", "2s") for name in "abc"}

    def havoc():
        end = time.monotonic() + 60
        while time.monotonic() < end:
            victim = hosts[name := rng.choice("abc")]
            harm = rng.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
            victim.send_signal(harm)
            time.sleep(rng.uniform(0.1, 3 if harm == signal.SIGSTOP else 0.8))
            if harm == signal.SIGSTOP and rng.random() < 0.7:
                victim.send_signal(signal.SIGCONT)
            else:
                victim.kill()
                hosts[name] = host(server, name, "--ttl", "2s", wait=False)
            time.sleep(rng.uniform(0, 1))

    retry = "<exceptionHandler><retry>3</retry></exceptionHandler>"
    runs = under_load(server, nap(0.02, 'timeout="4s"', retry), havoc)
    assert len(runs) > 500
    assert sum(activity["retries"] for run in runs for activity in run["activities"]) > 10
