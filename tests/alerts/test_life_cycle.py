"""Acknowledging, silencing and inhibiting; rules that change; Headrace's own alerts; trials."""

import asyncio
import json
import time

import msgspec
import pytest

import headrace
from headrace.cli.job.summary import summary
from headrace.node.trial import try_out
from headrace_services.alerting.muting import Silence
from support.server import Server
from support.shell import EXAMPLES, wait_until
from support.world import document, live, open_node

HOT = '<alert name="hot" when="v > 0" by="k" to="ops"/>'


def rules(stages):
    return document(f'<pipeline activityID="p" from="in">{stages}</pipeline>').replace(
        "<dscl>", '<dscl name="d">'
    )


@pytest.fixture
def ops(shell, receiver):
    """A server with channels at the receiver."""
    config = "".join(
        f'[channels.{name}]\nurl = "{receiver.url}/{name}"\n' for name in ("ops", "other")
    )
    config += f'[channels.nag]\nurl = "{receiver.url}/nag"\nremind = "500ms"\n'
    shell.write(
        "headrace.toml", config + '[alerts]\nto = "other"\nafter = "1s"\ndead_letters = 3\n'
    )
    return Server(shell).start()


def received(receiver, count, path="/ops"):
    return [(a["name"], *a["key"].values(), a["state"]) for a in receiver.taken(count, path)]


def test_a_silence_holds_alerts_back_until_it_ends(ops, shell, receiver):
    ops.submit(rules(HOT))
    made = json.loads(shell("alerts", "silence", "hot", "k=pump*", "--for=1h", "--json").stdout)
    ops.restart()
    ops.publish(
        "in", [{"k": k, "v": v} for k, v in [("pump1", 1), ("pump2", 1), ("pump2", 0), ("fan", 1)]]
    )
    assert received(receiver, 1) == [("hot", "fan", "firing")]
    assert f"muted by silence {made['id']}" in shell("alerts").stdout
    shell("alerts", "unsilence", made["id"])
    assert received(receiver, 2)[1:] == [("hot", "pump1", "firing")]

    shell("alerts", "silence", "severity=warning", "--for=1h")
    ops.publish("in", [{"k": "fan", "v": 0}])
    assert received(receiver, 3)[2:] == [("hot", "fan", "resolved")]
    assert shell("alerts", "history", "nope", "--json").stdout == "[]\n"
    lines = json.loads(shell("alerts", "history", "hot", "--json").stdout)
    assert [line["what"] for line in lines if line["key"] == {"k": "pump1"}] == [
        "fired",
        "held",
        "sent",
    ]


@pytest.mark.virtual_time
async def test_a_recurring_silence_keeps_to_its_time_zone(tmp_path):
    async with open_node(tmp_path, "2026-03-28T20:58:30Z") as node:
        await node.submit(rules(HOT.replace(' to="ops"', "")))
        await node.streams.publish("in", b'{"k": 1, "v": 1}\n')
        night = {
            "match": {"k": 1},
            "for": "2m",
            "schedule": "0 22 * * *",
            "timezone": "Europe/Oslo",
        }
        node.alerts.silence(msgspec.convert(night, Silence))
        muted = []
        for _ in range(4):
            await asyncio.sleep(60)
            muted.append(bool(node.alerts.listing(None, 1)["alerts"][0]["muted_by"]))
        assert muted == [False, True, True, False]
        assert node.alerts.silences()[0]["from"] == "2026-03-29T20:00:00Z"


def test_a_silence_can_name_null_and_a_star(server, shell):
    server.submit(rules(HOT.replace(' to="ops"', "")))
    server.publish("in", [{"k": key, "v": 1} for key in ("", "null", "*", "a", None)])
    wait_until(lambda: server.ok("GET", "/v1/alerts")["count"] == 5)
    shell("alerts", "silence", "hot", "--null=key.k", "--for=1h")
    shell("alerts", "silence", "hot", "k=**", "--for=1h")
    alerts = server.ok("GET", "/v1/alerts")["alerts"]
    assert {alert["key"]["k"] for alert in alerts if alert["muted_by"]} == {None, "*"}


def test_the_summary_of_run_shows_open_incidents(world):
    async def report(job):
        job.engine.incidents.report("headrace.source-gap", {"stream": "in"}, "14 are gone", {})

    world.run(document('<wait for="1s"/>'), beside=report)
    assert "headrace.source-gap: 14 are gone" in summary(world.job, 1, "again").splitlines()


def test_a_bad_silence_is_refused(server):
    wrong = {"for": "soon", "match": {}, "schedule": "x", "timezone": "x", "starts": "2001-01-01"}
    for name, value in wrong.items():
        assert (
            server("POST", "/v1/silences", {"match": {"k": 1}, "for": "1h", name: value}).status
            == 400
        )
    assert server.ok("GET", "/v1/silences") == {"silences": []}


def test_one_alert_inhibits_those_that_agree_with_its_key(ops, receiver):
    ops.submit(rules(HOT + '<alert name="dark" when="dark" by="site" inhibits="hot" to="ops"/>'))
    ops.publish("in", [{"k": 1, "v": 1, "site": "a", "dark": True}, {"k": 2, "v": 1, "site": "b"}])
    assert (first := set(received(receiver, 2))) == {("dark", "a", "firing"), ("hot", 2, "firing")}
    wait_until(lambda: not ops.ok("GET", "/v1/channels")["channels"][1]["undelivered"])
    ops.restart().publish("in", [{"site": "a", "dark": False}])
    wait_until(lambda: len({*received(receiver, 4)}) == 4)  # A crash may repeat the last delivery.
    assert {*received(receiver, 4)} - first == {("dark", "a", "resolved"), ("hot", 1, "firing")}


def test_reminders_go_on_until_it_is_acknowledged(ops, shell, receiver):
    ops.submit(rules(HOT.replace("ops", "nag")))
    ops.publish("in", [{"k": 1, "v": 1}, {"k": 2, "v": 1}])
    first = receiver.taken(4)[0]
    assert [alert.get("reminder") for alert in receiver.taken()[:4]] == [None, None, True, True]
    shell("alerts", "ack", first["id"][:8], "--by=kim")
    time.sleep(0.1)
    ops.restart()
    count = len(receiver.posts)
    assert first["id"] not in {alert["id"] for alert in receiver.taken(count + 3)[count:]}
    assert "acknowledged kim" in shell("alerts").stdout


def test_an_edited_rule_keeps_its_state_and_resolves_where_it_fired(ops, receiver):
    ops.ok("PUT", "/v1/documents/d", rules(HOT))
    ops.publish("in", [{"k": 1, "v": 9}])
    receiver.taken(1)
    ops.ok("PUT", "/v1/documents/d", rules(HOT.replace("> 0", "> 5").replace("ops", "other")))
    ops.publish("in", [{"k": 1, "v": 8}, {"k": 1, "v": 3}])
    assert (
        received(receiver, 2, "/")
        == received(receiver, 2)
        == [("hot", 1, "firing"), ("hot", 1, "resolved")]
    )


@pytest.mark.parametrize(
    "command",
    [
        ("PUT", "/v1/documents/d", rules("")),
        ("PUT", "/v1/documents/d?reset=p/alert-hot", rules(HOT.replace('"k"', '"v"'))),
        ("POST", "/v1/runs/d/cancel"),
    ],
)
def test_a_rule_that_goes_resolves_its_alerts(ops, receiver, command):
    ops.ok("PUT", "/v1/documents/d", rules(HOT))
    ops.publish("in", [{"k": 1, "v": 9}])
    receiver.taken(1)
    assert ops("POST", "/v1/alerts/hot/resolve").status == 409
    ops.ok(*command)
    assert received(receiver, 2) == [("hot", 1, "firing"), ("hot", 1, "resolved")]
    assert ops.restart().ok("GET", "/v1/alerts")["count"] == 0
    assert len(ops.events("alerts")) == 2


def test_the_end_of_a_stream_is_no_recovery(ops, shell, receiver):
    ops.submit(rules(HOT))
    ops.publish("in", [{"k": 1, "v": 9}])
    ops.ok("POST", "/v1/streams/in/end")
    assert (ops.run("d", "10s")["state"], ops.ok("GET", "/v1/alerts")["count"]) == ("finished", 1)
    shell("alerts", "resolve", "hot")
    assert received(receiver, 2)[1] == ("hot", 1, "resolved")


def test_headrace_tells_of_its_own_troubles_and_of_their_end(ops, receiver):
    failing = ops.submit(document('<fail message="no"/>'))
    ops.submit(rules('<invoke service="s" operation="op" each="row" timeout="100ms"/>'))
    ops.publish("in", [{"v": 1}, "{", "{", "{"])
    names = {"headrace.run-failed", "headrace.no-endpoint", "headrace.dead-letters"}
    assert {a["name"] for a in receiver.taken(3, "/other")} == names
    wait_until(lambda: ops.ok("GET", "/v1/alerts?name=headrace.stage-waiting")["count"])
    ops.ok("POST", f"/v1/runs/{failing}/cancel")
    ops.ok("POST", "/v1/runs/d/cancel")
    ops.ok("DELETE", "/v1/dead-letters")
    wait_until(lambda: not ops.ok("GET", "/v1/alerts")["count"])
    assert {a["name"] for a in receiver.taken(6, "/other") if a["state"] == "resolved"} >= names
    assert {a["run"] for a in ops.events("alerts")} == {None}


def test_a_low_disk_is_an_alert(shell):
    (alert,) = Server(shell).start("--reserve", 2**40).events("alerts", 1)
    assert alert["name"] == "headrace.disk-low"


def test_a_trial_sees_the_past_unfold_and_changes_nothing(tmp_path):
    async def scenario(node):
        for minute in range(20):
            order = {"ts": "2026-03-01T00:00:00Z", "country": "NO", "city": "Oslo", "amount": 1}
            body = json.dumps(order | {"refunded": minute < 3}) + "\n"
            await node.streams.publish("orders", body.encode() * 10)
            await asyncio.sleep(60)

    live(tmp_path, "2026-03-01T00:00Z", scenario)

    async def main():
        async with headrace.embed(tmp_path / "data") as node:
            network = node.engine.compile((EXAMPLES / "sales.xml").read_bytes(), "sales")
            return await try_out(node, network, {}, None, [], 10), node.streams.listing()

    answer, streams = asyncio.run(main())
    assert [(a["state"], a["time"][11:16]) for a in answer["alerts"]] == [
        ("firing", "00:09"),
        ("resolved", "00:14"),
    ]
    assert [stream["name"] for stream in streams] == ["orders"]


def test_try_sends_and_starts_nothing(server, shell):
    rows = [
        {"id": n, "ts": f"2026-03-01T00:{n:02}:00Z", "sensor": "a", "temp": 95} for n in range(9)
    ]
    assert "no past" in shell("try", EXAMPLES / "plant.xml").stderr
    server.publish("readings", rows)
    shown = shell("try", EXAMPLES / "plant.xml", "--since=1h").stdout
    assert "a is at 95" in shown and "plant.ticket" in shown
    assert (server.ok("GET", "/v1/runs")["runs"], server.events("alerts")) == ([], [])
    assert not list((shell.folder / "headrace-data").glob("trial-*"))
    shell.write(
        "d.xml",
        document(
            '<pipeline from="readings"><invoke service="s" operation="o" each="row"/><alert name="a" when="bad"/></pipeline>'
        ),
    )
    assert "calls 's'" in shell("try", "d.xml").stderr
    assert "a: bad" in shell("try", "d.xml", '--mock=s.o={"bad": true}').stdout
