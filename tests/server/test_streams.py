"""Live streams on a real server."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pyarrow as pa
import pytest

from support.shell import wait_until
from support.world import document

ROWS = [{"id": 2**53 + 1, "s": "a"}, {"id": 2, "s": "b"}]


def arrow():
    table = pa.Table.from_pylist(ROWS)
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def test_each_format_gives_the_same_events(server):
    bodies = {
        "application/x-ndjson": "\n" + "\n\n".join(map(json.dumps, ROWS)),
        "application/json": json.dumps(ROWS, indent=1),
        "text/csv; charset=utf-8": "id;s\r\n9007199254740993;a\r\n2;b\r\n",
        "application/vnd.apache.arrow.stream": arrow(),
        "application/cloudevents-batch+json": json.dumps(
            [{"specversion": "1.0", "id": "e", "data": row} for row in ROWS]
        ),
    }
    for media_type, body in bodies.items():
        assert server.ok("POST", "/v1/streams/s/events", body, Content_Type=media_type) == {
            "accepted": 2,
            "rejected": 0,
        }
    server.ok(
        "POST",
        "/v1/streams/s/events",
        ROWS[0],
        Content_Type="application/json",
        ce_specversion="1.0",
        ce_id="f",
    )
    events = server.events("s")
    assert [{"id": event["id"], "s": event["s"]} for event in events] == ROWS * 5 + ROWS[:1]
    assert [event["ce_id"] for event in events[-2:]] == ["e", "f"]
    assert server("POST", "/v1/streams/s/events", "x", Content_Type="text/html").status == 415
    assert (
        server("POST", "/v1/streams/s/events", "[{", Content_Type="application/json").status == 400
    )


def test_publishers_at_once_each_get_their_own_counts_and_a_key_stores_once(server):
    def publish(number):
        events = [{"n": number % 40}] * (number % 40 % 3) + ["torn"] * (number % 2)
        return server.publish("s", events, Idempotency_Key=str(number % 40))

    with ThreadPoolExecutor(16) as pool:
        receipts = list(pool.map(publish, range(120)))
    server.restart()
    receipts.append(publish(120))
    assert receipts == [{"accepted": n % 40 % 3, "rejected": n % 2} for n in range(121)]
    assert sorted(event["n"] for event in server.events("s")) == [
        n for n in range(40) for _ in range(n % 3)
    ]


def test_following_ends_with_the_stream_and_nothing_can_be_added(server):
    with closing(server.connect("GET", "/v1/streams/s/events?follow=true&from=1")) as connection:
        response = connection.getresponse()
        server.publish("s", ROWS)
        assert json.loads(response.readline()) == ROWS[1]
        server.ok("POST", "/v1/streams/s/end")
        assert response.read() == b""
    assert (
        server("POST", "/v1/streams/s/events", "{}", Content_Type="application/json").status == 409
    )


def test_start_latest_and_the_built_in_streams_begin_with_the_run(server):
    server.publish("in", [{"n": 1}, "torn"])
    server.submit(
        document(
            '<parallel><pipeline from="in" to="out" start="latest"/><pipeline from="dead_letters" to="seen"/></parallel>'
        )
    )
    server.publish("in", [{"n": 2}, "ripped"])
    assert server.events("out", 1) == [{"n": 2}]
    assert [letter["record"] for letter in server.events("seen", 1)] == ["ripped"]


def test_each_run_catches_up_from_the_last_and_revises_its_windows(server):
    window = '<window time="t" size="1h"><aggregate name="n">count(*)</aggregate></window>'
    text = document(
        f'<pipeline from="in" to="out" start="last-run" until="caught-up">{window}</pipeline>'
    )
    for hours in ([1, 1], [], [1, 2]):
        server.publish("in", [{"t": f"2026-03-01T0{hour}:00:00Z"} for hour in hours])
        assert server.ok("POST", "/v1/runs?wait=10s", text)["state"] == "finished"
    assert [
        (row["window_start"][12], row["n"], row["revision"]) for row in server.events("out")
    ] == [("1", 2, 0), ("1", 3, 1), ("2", 1, 0)]


def test_a_quiet_stream_closes_its_window_also_after_a_restart(server):
    window = '<window time="t" size="1s" lateness="0s" idle="1s"><aggregate name="n">count(*)</aggregate></window>'
    run = server.submit(document(f'<pipeline from="in" to="out">{window}</pipeline>'))
    server.publish("in", [{"t": "2026-03-01T00:00:00Z"}])
    wait_until(lambda: server.run(run)["activities"][0]["read"])
    assert server.restart().events("out") == []
    assert server.events("out", 1)[0]["n"] == 1


def test_dead_letters_go_in_again_where_they_failed(server):
    def text(expression, fields=""):
        stages = (
            f'<emit to="seen"/><derive name="one">1</derive><derive name="n">{expression}</derive>'
        )
        return document(
            f'<pipeline from="in" to="out">{stages}</pipeline>',
            more=f'<streams><stream name="in">{fields}</stream></streams>',
        )

    server.ok("PUT", "/v1/documents/d", text("s * 2", '<field name="k" type="int"/>'))
    server.publish("in", [{"s": "1", "k": 1}, {"s": "x"}, {"s": "3", "k": "odd"}])
    server.events("dead_letters", 2)
    server.ok("PUT", "/v1/documents/d", text("try_cast(s as int)", '<field name="k" type="json"/>'))
    assert server.ok("POST", "/v1/dead-letters/replay?run=d") == {"replayed": 1}
    assert server.events("out", 2)[1] == {"s": "x", "k": None, "one": 1, "n": None}
    assert server.restart().ok("POST", "/v1/dead-letters/replay") == {"replayed": 1}
    assert (
        [row["s"] for row in server.events("out", 3)]
        == [row["s"] for row in server.events("seen")]
        == ["1", "x", "3"]
    )
    assert server("GET", "/v1/dead-letters").lines == []


def test_rows_whose_outcome_is_unknown_are_replayed_only_by_id(server, shell):
    server.register("s", shell.endpoint())
    stage = """<invoke service="s" operation="sleep" each="row" timeout="200ms">
        <exceptionHandler><deadLetter/></exceptionHandler></invoke>"""
    server.submit(document(f'<pipeline from="in">{stage}</pipeline>'))
    server.publish("in", [{"seconds": 30}])
    (letter,) = server.events("dead_letters", 1)
    refusal = server("POST", "/v1/dead-letters/replay")
    assert (refusal.status, b"may have applied" in refusal.body) == (409, True)
    assert server.ok("POST", f"/v1/dead-letters/replay?id={letter['id']}") == {"replayed": 1}


def test_at_the_disk_reserve_publishing_stops_and_commands_go_on(server):
    server.publish("in", ROWS)
    server.restart("--reserve", str(2**40))
    assert (
        server("POST", "/v1/streams/in/events", "{}", Content_Type="application/json").status == 507
    )
    run = server.submit(document('<pipeline from="in" to="out"/>'))
    wait_until(lambda: (server.run(run)["waiting_for"] or {}).get("kind") == "disk")
    assert server.ok("POST", f"/v1/runs/{run}/stop?wait=5s")["state"] == "stopped"


def test_a_lease_outlasts_a_restart_by_one_period_and_events_tell_of_it(server, shell):
    server.register("s", shell.endpoint(), ttl="2s")
    assert len(server.restart().ok("GET", "/v1/services")["endpoints"]) == 1
    server.submit(document('<pipeline from="in"><alert name="a" when="true"/></pipeline>'))
    server.publish("in", ROWS)
    with closing(server.connect("GET", "/v1/events", Last_Event_ID="0")) as connection:
        response, states = connection.getresponse(), []
        while "expired" not in states:
            if (line := response.readline()).startswith(b"data: "):
                states.append(json.loads(line[6:])["state"])
    assert states == ["registered", "running", "firing", "expired"]
    assert server.restart().ok("GET", "/v1/services")["endpoints"] == []


@pytest.mark.parametrize("name", ["alerts", "attempts", "dead_letters"])
def test_nobody_publishes_to_a_built_in_stream(server, name):
    assert (
        server("POST", f"/v1/streams/{name}/events", "{}", Content_Type="application/json").status
        == 400
    )


def test_a_csv_record_is_replayed_under_its_header(server):
    declared = '<streams><stream name="in"><field name="v" type="int"/></stream></streams>'
    server.submit(document("", more=declared))
    for body in ("id;v\n1;1\n", "id;v\n2;oops\n"):
        server.ok("POST", "/v1/streams/in/events", body, Content_Type="text/csv")
    server.submit(
        document(
            "", more='<streams><stream name="in"><field name="v" type="string"/></stream></streams>'
        )
    )
    server.ok("POST", "/v1/dead-letters/replay")
    assert server.events("in") == [{"id": 1, "v": 1}, {"id": 2, "v": "oops"}]


def test_a_key_with_another_body_is_refused(server):
    options = {"Content_Type": "application/json", "Idempotency_Key": "k"}
    assert [
        server("POST", "/v1/streams/s/events", {"a": a}, **options).status for a in (1, 1, 2)
    ] == [200, 200, 409]
    assert server.events("s") == [{"a": 1}]
