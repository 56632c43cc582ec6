"""Endpoints that the broker starts and retires."""

import json
import os
import signal
import sys
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from headrace_broker.pools import is_in_slot
from support.server import Server
from support.shell import is_gone, wait_until
from support.world import document

KIT = """
import asyncio, os, headrace
service = headrace.Service("s")
service.factory(type("Thing", (), {"size": 3}))

@service.operation
async def pid(seconds=0):
    await asyncio.sleep(seconds)
    return os.getpid()
"""
PLAIN = """
import http.server, os, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200), self.end_headers(), self.wfile.write(b"%d" % os.getpid())
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""
HOST = [sys.executable, "-m", "headrace", "host", "kit:service"]
CALL = '<invoke service="s" operation="pid" {}><result variable="x"/></invoke>'


def declare(shell, command, policy=""):
    shell.write("kit.py", KIT), shell.write("plain.py", PLAIN)
    shell.write(
        "headrace.toml",
        f"[services.s]\ncapacity = 1\n[services.s.pool]\ncommand = {json.dumps(command)}\n{policy}",
    )


def serving(shell, *declaration):
    declare(shell, *declaration)
    return Server(shell).start()


def size(server):
    return len(server.ok("GET", "/v1/services")["endpoints"])


def call(server, attributes=""):
    return server.ok("POST", "/v1/runs?wait=30s", document(CALL.format(attributes), "x"))


@pytest.mark.parametrize("command", [HOST, [sys.executable, "plain.py", "{port}"]])
def test_a_run_starts_its_pool_and_takes_it_down_again(shell, command):
    declare(shell, command)
    run = shell.run(shell.write("d.xml", document(CALL.format('timeout="200ms"'), "x")))
    assert is_gone(run["variables"]["x"])


def test_a_fixed_pool_replaces_what_dies_and_does_not_outlive_a_crash(shell):
    server = serving(shell, HOST, "size = 2")
    wait_until(lambda: size(server) == 2)
    pids = {call(server)["variables"]["x"] for _ in range(4)}
    os.kill(victim := min(pids), signal.SIGKILL)
    wait_until(lambda: is_gone(victim))
    wait_until(lambda: pids.add(call(server)["variables"]["x"]) or len(pids) == 3)
    assert size(server) == 2
    server.process.kill()
    wait_until(lambda: all(map(is_gone, pids)))


def test_a_pool_grows_with_the_load_up_to_its_size_and_shrinks_again(shell):
    server = serving(shell, HOST, 'policy = "load"\nmin = 1\nsize = 3\nidle = "1s"')
    wait_until(lambda: size(server) == 1)
    busy = """<loop over="range(30)" as="n" concurrency="10" collect="x" into="xs"><invoke service="s" operation="pid">
        <parameter name="seconds" expr="0.3"/><result variable="x"/></invoke></loop>"""
    pids = set(server.ok("POST", "/v1/runs?wait=30s", document(busy, "xs"))["variables"]["xs"])
    assert len(pids) == 3
    wait_until(lambda: sum(map(is_gone, pids)) == 2)
    assert size(server) == 1


def test_an_idle_pool_starts_on_demand_and_stays_while_it_holds_an_instance(shell):
    server = serving(shell, HOST, 'policy = "idle"\nidle = "300ms"')
    assert size(server) == 0
    text = document(
        """<createService service="s" instance-name="t">
          <exceptionHandler><alternative>other</alternative></exceptionHandler></createService>
        <wait for="1500ms"/><querySDE instance-name="t" sdName="size"><result variable="x"/></querySDE>""",
        "x",
    )
    assert server.ok("POST", "/v1/runs?wait=30s", text)["variables"] == {"x": 3}
    wait_until(lambda: size(server) == 0)
    assert call(server)["state"] == "finished"


def test_a_pool_runs_only_in_its_time_slot(shell):
    hour = datetime.now(UTC).hour
    server = serving(shell, HOST, f'policy = "slot"\nduring = "* {hour},{(hour + 1) % 24} * * *"')
    assert call(server)["state"] == "finished"
    declare(shell, HOST, f'policy = "slot"\nduring = "* {(hour + 12) % 24} * * *"')
    assert (
        "outside its pool's time slot"
        in call(server.restart(), 'timeout="300ms"')["error"]["message"]
    )


def test_a_pool_that_cannot_start_says_why(shell):
    server = serving(shell, ["sh", "-c", "exit 7"])
    assert "ended with exit status 7" in call(server, 'timeout="500ms"')["error"]["message"]
    assert "exit status 7" in shell("services").stdout


def test_calls_that_do_not_wait_still_wake_a_pool_whose_start_has_failed(shell):
    second_try = f"[ -e tried ] && exec {sys.executable} plain.py $PORT; touch tried"
    server = serving(shell, ["sh", "-c", second_try], 'policy = "idle"\nidle = "1ms"')
    handler = "<exceptionHandler><alternative>nothing</alternative></exceptionHandler>"
    text = document(
        CALL.format("").replace("</", f"{handler}</"),
        "x",
        '<workflow name="nothing"><composition/></workflow>',
    )
    wait_until(lambda: server.ok("POST", "/v1/runs?wait=30s", text)["variables"]["x"])


@pytest.mark.parametrize("night", ["2026-03-29", "2026-10-25"])
@pytest.mark.parametrize(
    ("during", "hours"), [("* * * * *", range(24)), ("0-59 1-3 * * *", (1, 2, 3))]
)
def test_a_slot_follows_the_wall_clock_through_a_change_of_the_clocks(night, during, hours):
    start = datetime.fromisoformat(night).replace(tzinfo=UTC).timestamp()
    for now in range(int(start) - 7200, int(start) + 14_400, 60):
        hour = datetime.fromtimestamp(now, ZoneInfo("Europe/Berlin")).hour
        assert is_in_slot(during, "Europe/Berlin", now + 30) == (hour in hours)
