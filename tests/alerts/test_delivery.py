"""Alerts reach their channels: in order, signed, as text, and whatever fails meanwhile."""

import email
import email.policy
import json
import random
import time

import pytest
from aiosmtpd.controller import Controller
from standardwebhooks import Webhook

from support.alerting import NASTY, channel, free_port, rule, serving
from support.shell import EXAMPLES, wait_until
from support.world import document

SECRET = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw"


def test_each_firing_comes_before_its_resolve_whatever_fails(shell, receiver):
    chance = random.Random(7)

    def answer(post):
        time.sleep(chance.choice([0, 0, 0, 0, 0.3]))
        return chance.choice([200] * 17 + [500, 500, (429, {"Retry-After": "0"})])

    receiver.answer = answer
    server = serving(shell, f'[channels.ops]\nurl = "{receiver.url}"\nsecret = "{SECRET}"')
    for number in range(6):
        server.publish("in", [{"k": key, "v": (number + 1) % 2} for key in range(10)])
        time.sleep(chance.random() / 5)
        if number % 2:
            server.restart()
    alerts = server.events("alerts", 60)
    wait_until(lambda: len({(a["id"], a["state"]) for a in receiver.taken()}) == 60, 60)

    names = {}
    for post in receiver.posts:
        alert = Webhook(SECRET).verify(post.body, post.headers)
        assert alert in alerts
        assert (
            names.setdefault((alert["id"], alert["state"]), post.headers["webhook-id"])
            == post.headers["webhook-id"]
        )
    assert (len(alerts), len(set(names.values()))) == (60, 60)
    for key in range(10):
        own = [alert for alert in alerts if alert["key"] == {"k": key}]
        positions = [own.index(post.json) for post in receiver.posts if post.json in own]
        assert positions == sorted(positions)


def test_retry_after_is_honoured(shell, receiver):
    receiver.answer = lambda post: (429, {"Retry-After": "2"}) if len(receiver.posts) == 1 else 200
    serving(shell, f'[channels.ops]\nurl = "{receiver.url}"').publish("in", [{"k": 1, "v": 1}])
    receiver.taken(1)
    assert receiver.posts[1].at - receiver.posts[0].at >= 2


def test_a_dead_channel_holds_up_nothing_and_shows_no_url(shell, receiver):
    receiver.answer = lambda post: 200 if "live" in post.path else 404
    config = "".join(
        f'[channels.{name}]\nurl = "{receiver.url}/{name}/hush-hush"\n' for name in ("live", "ops")
    )
    server = serving(shell, config, rule("ops live"))
    server.publish("in", [{"k": 1, "v": 1}, {"k": 2, "v": 1}])
    assert len(receiver.taken(2)) == 2
    wait_until(lambda: channel(server)["reason"])
    shown = shell("alerts", "channels").stdout + shell("alerts", "undelivered", "ops").stdout
    assert "404" in shown and "2 is at 1" in shown
    assert b'headrace_notices_undelivered{channel="ops"} 2' in server("GET", "/metrics").body
    stored = b"".join(path.read_bytes() for path in (shell.folder / "headrace-data").glob("*.db*"))
    assert b"hush" not in stored + (shown + server.log.read_text()).encode()

    assert "discarded: 2" in shell("alerts", "discard", "ops").stdout
    server.publish("in", [{"k": 1, "v": 0}])
    assert receiver.taken(3)[2]["state"] == "resolved"
    assert channel(server)["undelivered"] == 0


def test_a_notice_that_is_refused_holds_up_no_other_key(shell, receiver):
    receiver.answer = lambda post: 400 if post.json["key"]["k"] < 0 else 200
    server = serving(shell, f'[channels.ops]\nurl = "{receiver.url}"\nconcurrency = 1')
    server.publish("in", [{"k": key, "v": v} for v in (1, 0) for key in range(-30, 2)])
    assert len(receiver.taken(4)) == 4
    assert {post.json["state"] for post in receiver.posts if post.status == 400} == {"firing"}


def test_a_documents_own_channel_must_be_allowed_and_known(server, receiver):
    own = f'<channels><channel name="ops" url="{receiver.url}"/></channels>'
    assert "not allowed" in server("POST", "/v1/runs", rule(more=own)).json["detail"]
    assert "no channel is named 'ops'" in server("POST", "/v1/runs", rule()).json["detail"]


def test_run_returns_once_all_is_delivered(shell, receiver):
    receiver.answer = lambda post: 503 if len(receiver.posts) < 3 else 200
    shell.write(
        "d.xml", rule(more=f'<channels><channel name="ops" url="{receiver.url}"/></channels>')
    )
    shell.write(
        "in.jsonl", json.dumps({"k": NASTY, "v": 1}) + "\n" + json.dumps({"k": NASTY, "v": 0})
    )
    shell.run("d.xml", "--input=in=in.jsonl")
    assert [(a["state"], a["message"]) for a in receiver.taken()] == [
        ("firing", f"{NASTY} is at 1"),
        ("resolved", f"{NASTY} is at 0"),
    ]


@pytest.mark.parametrize(
    ("body", "inputs"),
    [
        ('<fail message="no">{}</fail>', ()),
        (
            '<pipeline from="in"><derive name="x">v + 1{}</derive></pipeline>',
            ["--input=in=in.jsonl"],
        ),
    ],
)
def test_a_handler_can_notify(shell, receiver, body, inputs):
    handler = '<exceptionHandler><notify to="ops" message="{who}: {error.kind}"/><skip/></exceptionHandler>'
    own = f'<channels><channel name="ops" url="{receiver.url}"/></channels>'
    shell.write("in.jsonl", '{"v": "a"}\n{"v": "b"}\n')
    shell.run(shell.write("d.xml", document(body.format(handler), "who:string=me", own)), *inputs)
    assert [a["message"] for a in receiver.taken()] == ["me: rejected" if inputs else "me: error"]


def test_a_mail_server_gets_event_text_as_text(shell):
    mails = []

    class Handler:
        async def handle_DATA(self, server, session, envelope):
            mails.append(envelope)
            return "250 OK"

    (smtp := Controller(Handler(), "127.0.0.1", port := free_port())).start()
    try:
        url = (
            f"mailto://127.0.0.1:{port}?from=headrace@example.org&to=ops@example.org&mode=insecure"
        )
        serving(shell, f'[channels.ops]\nurl = "{url}"').publish("in", [{"k": NASTY, "v": 1}])
        wait_until(lambda: mails)
    finally:
        smtp.stop()
    mail = email.message_from_bytes(mails[0].content, policy=email.policy.default)
    assert (mails[0].rcpt_tos, mail["Bcc"]) == (["ops@example.org"], None)
    assert mail["Subject"].replace("\u200b", "") == "[firing] hot k=" + NASTY.replace("\r\n", " ")
    assert mail.get_content_type() == "text/plain"


def chat(receiver):
    return f'[channels.ops]\nurl = "mmost://{receiver.url.partition("//")[2]}/hush-hush-token"\n'


def test_a_429_from_chat_delays_and_merges_and_drops_nothing(shell, receiver):
    receiver.answer = lambda post: 429 if len(receiver.posts) == 1 else 200
    server = serving(shell, chat(receiver))
    server.publish("in", [{"k": NASTY, "v": 1}])
    wait_until(lambda: channel(server)["reason"])
    assert "hush" not in channel(server)["reason"] + server.log.read_text()
    for key in range(20):
        server.publish("in", [{"k": f"s{key}", "v": 1}])
    (message,) = receiver.taken(1)
    assert len([line for line in message["text"].splitlines() if line.startswith("FIRING")]) == 21
    assert not any(markup in message["text"] for markup in ("@everyone", "<!channel>", "]("))


def test_a_value_that_hovers_sends_few_messages(shell, receiver):
    server = serving(shell, chat(receiver) + 'wait = "0s"\nevery = "0s"')
    for number in range(4):
        server.publish("in", [{"k": "a", "v": 1 - number % 2}])
        receiver.taken(number + 1)
    for number in range(56):
        server.publish("in", [{"k": "a", "v": 1 - number % 2}])
    server.publish("in", [{"k": "b", "v": 1}])
    assert "b is at 1" in receiver.taken(5)[4]["text"]
    assert "k=a" not in receiver.taken()[4]["text"]
    server.restart()
    assert "RESOLVED hot k=a" in (text := receiver.taken(6)[-1]["text"]) or "b is at" in text
    wait_until(lambda: any("it fired 28 times" in message["text"] for message in receiver.taken()))


def test_chat_is_grouped(shell, receiver):
    server = serving(shell, chat(receiver) + 'group_by = ["site"]\nevery = "0s"')
    server.publish("in", [{"k": key, "v": 1, "site": key % 2} for key in range(6)])
    assert [message["text"].count("FIRING") for message in receiver.taken(2)] == [3, 3]


def test_the_plant_example_starts_one_ticket_for_each_alert_however_often_it_is_killed(
    server, receiver
):
    server.register("tickets", receiver)
    text = (EXAMPLES / "plant.xml").read_text().replace('absent="10m"', 'absent="2s"')
    run = server.ok("PUT", "/v1/documents/plant", text)["run"]

    def send(minute, temp):
        events = [
            {
                "id": f"{n} {minute}",
                "ts": f"2026-03-01T00:{minute:02}:00Z",
                "sensor": n,
                "temp": temp,
            }
            for n in range(20)
        ]
        server.publish("readings", events)

    for minute, temp in (0, 95), (5, 96), (6, 70):
        send(minute, temp)
        server.restart()
    wait_until(lambda: sum(a["name"] == "silent" for a in server.events("alerts")) >= 20)
    server.restart()
    send(7, 70)
    wait_until(lambda: server.events("alerts")[-1]["state"] == "resolved")
    server.ok("POST", "/v1/runs/plant/stop?wait=10s")
    server.ok("POST", "/v1/runs/plant/resume")

    def tickets():
        return [
            server.run(r["id"])
            for r in server.ok("GET", "/v1/runs?parent=plant&limit=1000")["runs"]
        ]

    wait_until(
        lambda: len(tickets()) == sum(a["state"] == "firing" for a in server.events("alerts")) == 60
    )
    alerts = server.events("alerts")
    assert {(a["name"], a["state"]) for a in alerts} == {
        (n, s) for n in ("hot", "silent") for s in ("firing", "resolved")
    }
    assert sorted(t["parent"]["event"]["id"] for t in tickets()) == sorted(
        {a["id"] for a in alerts}
    )
    assert {(t["name"], t["parent"]["run"]) for t in tickets()} == {("plant.ticket", run)}
    wait_until(lambda: len({call["run"] for call in receiver.taken()}) == 60)
    server.ok("POST", f"/v1/runs/{(ticket := tickets()[-1]['id'])}/signals/decision", '"ok"')
    assert server.run(ticket, "10s")["state"] == "finished"
