"""Submitting, controlling and changing runs on a real server."""

import json
import signal
from contextlib import closing

import pytest

from support.shell import EXAMPLES, wait_until
from support.world import document

COUNT = (EXAMPLES / "count.xml").read_text()
APPROVAL = document(
    '<assign variable="a">1</assign><wait signal="go"><result variable="b"/></wait>', "a b"
)
NAP = '<invoke service="s" operation="sleep"><parameter name="seconds" expr="{}"/><result variable="x"/></invoke>'


def is_parked(server):
    return b'headrace_runs{state="waiting"} 0.0' not in server("GET", "/metrics").body


def test_a_run_waits_for_its_service_to_be_registered(server, shell):
    run = server.submit(COUNT, "set=turns=5")
    wait_until(
        lambda: (
            server.run(run)["waiting_for"] == {"kind": "service", "name": "math"}
            or server.run(run)["error"]
            or server.ok("GET", f"/v1/runs/{run}/attempts")["attempts"]
        )
    )
    server.register("math", shell.endpoint())
    server.register("spare-math", shell.endpoint())
    assert server.run("count", "20s")["variables"]["total"] == 10
    attempts = server.ok("GET", f"/v1/runs/{run}/attempts")["attempts"]
    assert [a["turn"] for a in attempts if a["outcome"] == "ok"] == list("12345")


def test_the_life_cycle(server):
    run = server.submit(APPROVAL, "start=false")
    for command, status, state in [
        ("resume", 409, "initialised"),
        ("stop", 409, "initialised"),
        ("start", 200, "waiting"),
        ("start", 409, "waiting"),
        ("stop", 200, "stopped"),
        ("resume", 200, "waiting"),
        ("cancel", 200, "cancelled"),
        ("resume", 409, "cancelled"),
        ("signals/go", 409, "cancelled"),
    ]:
        assert server("POST", f"/v1/runs/{run}/{command}").status == status
        wait_until(lambda state=state: server.run(run)["state"] == state)
    assert server("GET", "/v1/runs/nothing").status == 404


def test_after_a_crash_runs_go_on_and_a_stopped_one_stays_stopped(server):
    parked, stopped = server.submit(APPROVAL), server.submit(APPROVAL)
    server.ok("POST", f"/v1/runs/{stopped}/stop?wait=5s")
    wait_until(lambda: is_parked(server))
    timed = server.submit(document('<wait for="1s"/>'))
    server.restart()
    seen = server.run(parked)
    assert (seen["state"], seen["waiting_for"], seen["variables"]["a"]) == (
        "waiting",
        {"kind": "signal", "name": "go"},
        1,
    )
    for run in parked, stopped:
        server.ok("POST", f"/v1/runs/{run}/signals/go", {"id": 2**63 - 1})
    assert server.run(parked, "10s")["variables"]["b"] == {"id": 2**63 - 1}
    assert [server.run(run, "10s")["state"] for run in (stopped, timed)] == ["stopped", "finished"]
    assert server.ok("POST", "/v1/resume?state=stopped") == {"resumed": [stopped]}
    assert server.run(stopped, "10s")["state"] == "finished"


@pytest.mark.parametrize(("command", "result"), [("stop", "rested"), ("cancel", None)])
def test_stop_lets_a_call_finish_and_cancel_does_not(server, shell, command, result):
    server.register("s", endpoint := shell.endpoint())
    run = server.submit(document(NAP.format(0.5) + "<fail/>", "x"))
    wait_until(lambda: endpoint.count)
    assert server.ok("POST", f"/v1/runs/{run}/{command}?wait=10s")["variables"] == {"x": result}


def test_cancelling_destroys_instances(server, shell):
    server.register("s", endpoint := shell.endpoint())
    run = server.submit(
        document(
            '<createService service="s"><parameter name="start" expr="1"/></createService><wait for="1d"/>'
        )
    )
    wait_until(lambda: server.run(run)["state"] == "waiting")
    server.ok("POST", f"/v1/runs/{run}/cancel")
    wait_until(lambda: [call["method"] for call in endpoint.calls] == ["POST", "DELETE"])


def test_sigterm_drains_and_no_call_is_repeated(server, shell):
    server.register("s", endpoint := shell.endpoint())
    run = server.submit(document(NAP.format(0.5) + NAP.format(0), "x"))
    wait_until(lambda: endpoint.count)
    server.process.send_signal(signal.SIGTERM)
    assert (server.process.wait(20), endpoint.count) == (0, 1)
    assert [json.loads(line)["event"] for line in server.log.read_text().splitlines()][-2:] == [
        "draining",
        "stopped",
    ]
    assert (server.start().run(run, "10s")["state"], endpoint.count) == ("finished", 2)


def test_listing_filters_and_pages(server):
    good = [server.submit(document(""), "name=good&wait=5s") for _ in range(5)]
    bad = server.submit(document("<fail/>"), "name=bad&wait=5s")
    assert server.submit(document(""), "name=good&start=false") > bad
    first = server.ok("GET", "/v1/runs?name=good&state=finished&limit=3")
    second = server.ok("GET", f"/v1/runs?name=good&state=finished&limit=3&before={first['next']}")
    assert ([run["id"] for run in first["runs"] + second["runs"]], second["next"]) == (
        good[::-1],
        None,
    )
    assert [run["id"] for run in server.ok("GET", "/v1/runs?state=failed")["runs"]] == [bad]


def test_a_failed_run_takes_new_values_and_a_running_one_does_not(server):
    run = server.submit(
        document(
            '<condition><when test="n = 0"><fail/></when></condition><wait signal="go"/>', "n:int=0"
        ),
        "wait=5s",
    )
    mended = document('<wait signal="go"/><assign variable="n">n * 2</assign>', "n:int=0")
    server.ok("PUT", f"/v1/runs/{run}/document?set=n=4", mended)
    assert server("GET", f"/v1/runs/{run}/document").body.decode() == mended
    server.ok("POST", f"/v1/runs/{run}/resume")
    assert server("PUT", f"/v1/runs/{run}/document", mended).status == 409
    server.ok("POST", f"/v1/runs/{run}/signals/go")
    assert server.run(run, "5s")["variables"] == {"n": 8}


def watch(limit, size="10s", more=""):
    return document(
        f"""<pipeline activityID="p" from="in" to="out">{more}
          <window activityID="w" time="t" size="{size}" lateness="0s"><aggregate name="n">count(*)</aggregate></window>
          <alert name="busy" when="n > {limit}"/></pipeline>"""
    )


def at(*seconds):
    return [{"t": f"2026-03-01T00:00:{second:02}Z"} for second in seconds]


@pytest.mark.parametrize("by_hand", [True, False])
def test_a_pipeline_is_changed_in_mid_stream_and_keeps_its_windows_and_alerts(server, by_hand):
    run = server.ok("PUT", "/v1/documents/d", watch(1))["run"]
    assert server.ok("PUT", "/v1/documents/d", watch(1) + "<!-- again -->")["run"] == run
    server.publish("in", at(1, 2, 11, 12))
    server.events("alerts", 1)

    changed = watch(2, more='<filter activityID="f" where="t is not null"/>')
    assert server.ok("PUT", "/v1/documents/d?dry_run=true", watch(1, "20s"))["lost"] == ["w"]
    assert server("PUT", "/v1/documents/d", watch(1, "20s")).status == 409
    assert server.ok("PUT", "/v1/documents/d?dry_run=true", changed)["added"] == ["f"]
    if by_hand:
        server.ok("POST", "/v1/runs/d/stop?wait=10s")
        server.publish("in", at(13))
        assert server.ok("PUT", "/v1/documents/d", changed)["run"] == run
        assert server.run(run)["state"] == "stopped"
        server.ok("POST", "/v1/runs/d/resume")
    else:
        assert server.ok("PUT", "/v1/documents/d", changed)["run"] == run
        server.publish("in", at(13))
    server.publish("in", at(21, 22))
    server.ok("POST", "/v1/streams/in/end")
    assert server.run(run, "10s")["state"] == "finished"
    assert [row["n"] for row in server.events("out")] == [2, 3, 2]
    firing, resolved = server.events("alerts")
    assert (firing["id"], resolved["state"], resolved["row"]["window_start"]) == (
        resolved["id"],
        "resolved",
        at(20)[0]["t"],
    )
    assert len(server.ok("GET", "/v1/runs")["runs"]) == 1
    assert server.ok("PUT", "/v1/documents/d", watch(5))["run"] != run


def test_reset_discards_the_state_of_one_stage(server):
    server.ok("PUT", "/v1/documents/d", watch(9))
    server.publish("in", at(1, 11))
    server.events("out", 1)
    server.ok("PUT", "/v1/documents/d?reset=w", watch(9, "20s"))
    server.publish("in", at(12, 45))
    assert [row["n"] for row in server.events("out", 2)] == [1, 1]


def test_finished_runs_are_deleted_after_their_time(server):
    server.restart("--retain-runs", "1s")
    done, failed = (server.submit(document(body), "wait=5s") for body in ("", "<fail/>"))
    wait_until(lambda: server("GET", f"/v1/runs/{done}").status == 404)
    assert server.run(failed)["state"] == "failed"


def test_the_commands(server, shell):
    def ask(*arguments, **options):
        result = shell(*arguments, "--json", **options)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    del shell.env["HEADRACE_TOKEN"]
    server.restart()
    ask("register", "math", shell.endpoint().url)
    assert (
        ask("submit", EXAMPLES / "count.xml", "--set", "turns=3", "--wait", "20s")["variables"][
            "total"
        ]
        == 3
    )
    assert "finished" in shell("runs").stdout
    assert "total" in shell("status", "count").stdout
    assert shell("logs", "count").stdout.count(" ok") == 3
    assert (
        ask("apply", shell.write("copy.xml", document('<pipeline from="in" to="out"/>')))["action"]
        == "started"
    )
    assert ask("stop", "copy")["state"] == "stopped"
    assert len(ask("resume", "--all", "stopped")["resumed"]) == 1
    assert ask("publish", "in", "--end", stdin="a;b\n1;x\n2;y;z\n3;w\n") == {
        "accepted": 2,
        "rejected": 1,
    }
    assert ask("status", "copy", "--wait", "20s")["state"] == "finished"
    assert shell("tail", "out", "--from", "1").stdout == '{"a":3,"b":"w"}\n'
    assert "2;y;z" in shell("dead-letters").stdout
    assert ask("dead-letters", "discard") == {"discarded": 1}

    ask("backup", "copy.db")
    assert shell("restore", "copy.db").returncode == 2
    assert shell("restore", "copy.db", "--data", "restored").returncode == 0
    server.restart("--data", "restored")
    assert ask("status", "count")["variables"]["total"] == 3
    refusal = shell("cancel", "count")
    assert (refusal.returncode, "cannot cancel a run that is finished" in refusal.stderr) == (
        1,
        True,
    )


def test_a_run_that_waits_to_be_changed_can_be_seen_and_cancelled(server, shell):
    server.register("s", endpoint := shell.endpoint())
    first = server.ok("PUT", "/v1/documents/d", document(NAP.format(1000), "x"))["run"]
    wait_until(lambda: endpoint.count)
    with closing(server.connect("PUT", "/v1/documents/d", document(""))) as applying:
        assert server.run(first, "300ms")["state"] == "running"
        assert server.ok("POST", f"/v1/runs/{first}/cancel")["state"] == "cancelled"
        assert json.load(applying.getresponse())["action"] == "started"


def test_apply_undoes_a_change_by_hand_and_a_value_that_it_no_longer_sets(server):
    text = document('<wait signal="go"/>', "n:int=1")
    server.ok("PUT", "/v1/documents/d?set=n=5", text)
    server.ok("POST", "/v1/runs/d/stop?wait=5s")
    server.ok("PUT", "/v1/runs/d/document", text.replace("go", "other"))
    assert (
        server("PUT", "/v1/runs/d/document", text.replace("<dscl>", '<dscl name="e">')).status
        == 400
    )
    assert server.ok("PUT", "/v1/documents/d?set=n=5", text)["action"] == "changed"
    server.ok("PUT", "/v1/documents/d", text)
    assert server.run("d")["variables"] == {"n": 1}


def test_a_value_that_cannot_be_stored_fails_only_its_own_run(server):
    run = server.submit(
        document('<loop while="true"><assign variable="b">[b]</assign></loop>', "b")
    )
    assert "nested more than 100" in server.run(run, "20s")["error"]["message"]
    assert server("POST", f"/v1/runs/{run}/signals/go", "[" * 500 + "]" * 500).status == 400
