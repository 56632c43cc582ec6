"""On real processes, the first diagnosis is the fault that was injected."""

import json

from support.receiver import Receiver
from support.server import Server
from support.shell import EXAMPLES, wait_until
from support.world import document


def call(operation, inner="", service="s", more=""):
    return f'<invoke activityID="{operation}" service="{service}" operation="{operation}" {more}>{inner}</invoke>'


def named(name, text):
    return text.replace("<dscl>", f'<dscl name="{name}">')


def first(server, name, kind="runs"):
    found = server.ok("GET", f"/v1/{kind}/{name}/diagnosis")["diagnoses"]
    return found[0]["causes"] if found else []


def failed(server, text):
    run = server.submit(text)
    assert server.run(run, "20s")["state"] == "failed"
    return run


def test_a_silence_because_a_writer_waits_for_a_service_whose_lease_ran_out(
    server, shell, receiver
):
    receiver.answer = lambda post: (200, {}, {})
    server.register("s", receiver, ttl="1s")
    server.submit(
        named(
            "feed",
            document(
                f"""<pipeline from="raw" to="clean">{call("tidy", more='each="row"')}</pipeline>"""
            ),
        )
    )
    server.submit(
        named(
            "watch",
            document('<pipeline from="clean"><alert name="silent" absent="2s" by="k"/></pipeline>'),
        )
    )
    server.publish("raw", [{"k": 1}])
    wait_until(lambda: not server.ok("GET", "/v1/services")["endpoints"])
    server.publish("raw", [{"k": 1}])
    server.events("alerts", 1)
    (cause,) = first(server, "silent", "alerts")
    assert (cause["type"], cause["service"], cause["activity"]) == ("service-down", "s", "tidy")
    assert cause["brought_down"] == [
        "feed: tidy",
        "the stream clean",
        "watch: from-clean",
        "the alert silent",
    ]
    server.restart()
    for name in "silent", "clean", "watch", "feed":
        assert "its lease ran out" in shell("why", name).stdout


def test_a_silence_with_nothing_wrong_upstream_is_the_publishers(server):
    server.submit(
        document('<pipeline from="in"><alert name="silent" absent="200ms" by="k"/></pipeline>')
    )
    server.publish("in", [{"k": 1}])
    server.events("alerts", 1)
    assert [cause["type"] for cause in first(server, "silent", "alerts")] == ["silence"]


def test_forty_activities_have_one_cause(server, receiver):
    receiver.answer = lambda post: wait_until(lambda: len(receiver.posts) == 40) or 503
    server.register("s", receiver)
    (cause,) = first(
        server,
        failed(
            server, document(f"<parallel>{''.join(call(f'op{n}') for n in range(40))}</parallel>")
        ),
    )
    assert (cause["type"], cause["service"], len(cause["brought_down"])) == (
        "service-down",
        "s",
        40,
    )


def test_a_step_is_refused_because_an_earlier_one_returned_null(server, shell, receiver):
    receiver.answer = lambda post: (
        422 if post.path == "/ship" else (200, {}, None if post.path == "/find" else 1)
    )
    server.register("s", receiver)
    body = call("find", '<result variable="customer"/>') + call(
        "price", '<result variable="price"/>'
    )
    body += '<assign variable="to">customer</assign>' + call(
        "ship", '<parameter variable="to"/><parameter variable="price"/>'
    )
    (cause,) = first(server, run := failed(server, document(body, "customer price to")))
    assert (cause["type"], cause["activity"]) == ("null-value", "find")
    shown = shell("why", run).stdout
    assert "Or else: The service s refused ship" in shown and "To tell them apart" in shown

    receiver.answer = lambda post: 200
    pasted = cause["suggestion"].partition("then: headrace ")[2].split()
    assert "finished" in shell(*pasted, "--wait=10s").stdout


def test_an_expired_key(server, receiver):
    receiver.answer = lambda post: 200 if len(receiver.posts) < 3 else 401
    server.register("s", receiver)
    (cause,) = first(server, failed(server, document(f'<loop while="true">{call("poll")}</loop>')))
    assert (cause["type"], cause["kind"], cause["service"]) == ("credentials", "denied", "s")
    assert "last_success" in cause["evidence"]


def test_a_field_renamed_upstream(server):
    writer = named(
        "writer",
        document(
            '<pipeline from="raw" to="clean"><derive name="ts">at</derive><select columns="ts k"/></pipeline>'
        ),
    )
    server.ok("PUT", "/v1/documents/writer", writer)
    server.submit(
        named("reader", document('<pipeline from="clean"><window time="ts" size="1m"/></pipeline>'))
    )
    events = [{"at": "2026-03-01T00:00:00Z", "k": 1}] * 150
    server.publish("raw", events)
    server.events("clean", 150)
    assert first(server, "reader") == []
    server.ok("PUT", "/v1/documents/writer", writer.replace('"ts', '"stamp'))
    for count in 1, 150:  # First a dead letter, and then the stage is broken.
        server.publish("raw", events[:count])
        wait_until(lambda: first(server, "reader"))
        (cause,) = first(server, "reader")
        assert (cause["type"], cause["activity"]) == ("field-renamed", "raw-to-clean")
        assert "lack the field ts, and have stamp instead" in cause["explanation"]
    assert server.run("reader", "10s")["state"] == "failed"
    assert [cause["type"] for cause in first(server, "reader")] == ["field-renamed"]


def test_one_bad_endpoint_among_three(server, shell):
    receivers = [Receiver() for _ in range(3)]
    receivers[1].answer = lambda post: 500 if len(receivers[1].posts) > 1 else 200
    for number, each in enumerate(receivers):
        server.ok("PUT", f"/v1/services/s/endpoints/e{number}", {"url": each.url})
    run = failed(server, document(f'<loop while="true">{call("work")}</loop>'))
    (cause,) = first(server, run)
    assert (cause["type"], cause["evidence"]["endpoint"]) == ("bad-endpoint", receivers[1].url)
    for command in cause["suggestion"].partition("then: ")[2].split(" && "):
        assert shell(*command.split()[1:]).returncode == 0
    count = len(receivers[0].posts)
    wait_until(lambda: len(receivers[0].posts) > count + 20)
    assert first(server, run) == []
    for each in receivers:
        each.close()


def test_a_document_changed_just_before(server, shell, receiver):
    receiver.answer = lambda post: 200 if post.json["n"] < 10 else 400
    server.register("s", receiver)
    text = named(
        "d",
        document(
            '<assign variable="n">2 * 3</assign>' + call("send", '<parameter variable="n"/>'), "n"
        ),
    )
    assert server.run(server.submit(text), "10s")["state"] == "finished"
    (cause,) = first(server, failed(server, text.replace("2 * 3", "2 * 30")))
    assert (cause["type"], cause["activity"]) == ("document-changed", "assign-n")
    assert cause["evidence"]["diff"][1] == '+<assign variable="n">2 * 30</assign>'
    assert shell("document", "d", "--previous").stdout == text


def test_two_unrelated_faults_and_one_that_was_handled(server, receiver):
    receiver.answer = lambda post: (
        wait_until(lambda: post.path == "/a" or len(receiver.posts) == 3)
        or {"/b": 403, "/c": 503}.get(post.path, 500)
    )
    for service in "stu":
        server.register(service, receiver)
    skipped = call("a", "<exceptionHandler><skip/></exceptionHandler>")
    run = failed(
        server,
        document(f"{skipped}<parallel>{call('b', service='t')}{call('c', service='u')}</parallel>"),
    )
    assert {(c["type"], c["service"]) for c in first(server, run)} == {
        ("credentials", "t"),
        ("service-down", "u"),
    }
    healthy = server.run(server.submit(document(skipped)), "10s")
    assert server.ok("GET", f"/v1/runs/{healthy['id']}/diagnosis") == {
        "diagnoses": [],
        "more": False,
        "look_at": None,
    }


def test_children_lead_to_the_event_that_started_them(server, receiver):
    receiver.answer = lambda post: (
        400 if post.path == "/open" and post.json["sensor"] is None else 200
    )
    server.register("tickets", receiver)
    server.submit(
        (EXAMPLES / "plant.xml")
        .read_text()
        .replace("key.sensor", "key.censor")
        .replace(' for="5m"', "")
    )
    server.publish(
        "readings", [{"id": n, "ts": "2026-03-01", "sensor": n, "temp": 99} for n in range(3)]
    )
    wait_until(
        lambda: len(children := server.ok("GET", "/v1/runs?state=failed")["runs"]) == 3 and children
    )
    child = server.ok("GET", "/v1/runs?state=failed")["runs"][0]["id"]
    for run in child, "plant":
        assert [(c["type"], c["activity"]) for c in first(server, run)] == [
            ("null-value", "react/start-ticket")
        ]


def test_own_alerts_carry_the_diagnosis(shell):
    shell.write("headrace.toml", "[alerts]\ndead_letters = 1")
    server = Server(shell).start()
    failed(server, document(call("op", more='timeout="100ms"')))
    server.publish("in", ["{"])
    alerts = {alert["name"]: alert for alert in server.events("alerts", 2)}
    assert "Cause: The service s has no live endpoint" in alerts["headrace.run-failed"]["message"]
    assert alerts["headrace.dead-letters"]["row"]["causes"][0]["type"] == "bad-records"


def test_a_failed_run_prints_it_with_the_authors_words(shell, receiver):
    receiver.answer = lambda post: 500 if post.path == "/charge" else 200
    result = shell("run", EXAMPLES / "trip.xml", f"--service=travel={receiver.url}", "--json")
    assert "Cause: The card processor refused the charge." in result.stderr
    assert "try: Check its status page." in result.stderr
    assert json.loads(result.stdout)["diagnoses"][0]["causes"][0]["activity"] == "travel.charge"


def test_an_authors_check_is_a_cause_only_where_it_holds(server):
    text = document('<fail><explain test="n > 5" cause="Too many."/></fail>', "n:int=1")
    assert first(server, failed(server, text))[0]["type"] == "failure"
    assert (
        first(server, failed(server, text.replace(">1<", ">9<")))[0]["explanation"] == "Too many."
    )


def test_a_null_is_followed_into_a_workflow(server, receiver):
    receiver.answer = lambda post: 400 if post.path == "/use" else (200, {}, None)
    server.register("s", receiver)
    inner = f"""<workflow name="w"><variables><variable name="y"/></variables>
        <composition>{call("use", '<parameter variable="y"/>')}</composition></workflow>"""
    body = (
        call("find", '<result variable="x"/>')
        + '<call workflow="w"><parameter name="y" expr="x"/></call>'
    )
    assert first(server, failed(server, document(body, "x", inner)))[0]["activity"] == "find"


def test_a_block_that_times_out_or_keeps_retrying_names_its_service(server, receiver):
    run = failed(server, document(f'<sequence timeout="100ms">{call("op")}</sequence>'))
    assert [(cause["type"], cause["service"]) for cause in first(server, run)] == [
        ("service-down", "s")
    ]
    receiver.answer = lambda post: 401
    server.register("s", receiver)
    run = server.submit(
        document(f'{call("op")}<exceptionHandler><retry backoff="1m">1</retry></exceptionHandler>')
    )
    wait_until(lambda: server.run(run)["waiting_for"])
    assert first(server, run)[0]["type"] == "credentials"


def test_streams_in_a_circle(server):
    for source, target in "ab", "ba":
        server.submit(
            named(
                source,
                document(
                    f'<pipeline from="{source}" to="{target}"><filter where="v > 9"/></pipeline>'
                ),
            )
        )
    server.publish("a", [{"v": 1}] * 20 + [{"w": 1}] * 20)
    assert [cause["type"] for cause in first(server, "b")] == ["field-renamed"]
