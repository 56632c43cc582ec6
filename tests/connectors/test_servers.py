"""Sources and sinks on real servers, with both sides killed and started again."""

import json
import time
from contextlib import closing

import pytest

from support.brokers import Kafka, Mosquitto, Nats, Postgres
from support.server import Server
from support.shell import wait_until
from support.world import document, read_lines

ROUNDS, EACH = 5, 1500


def bound_server(shell, url, streams, composition="", options="", more="", query=""):
    shell.write(
        "headrace.toml", f'[connectors.far]\nurl = "{url}"\noptions = {{ {options} }}\n{more}'
    )
    server = Server(shell).start()
    server.submit(document(composition, more=f"<streams>{streams}</streams>"), query)
    return server


def binding(server):
    return server.ok("GET", "/v1/streams")["ties"][0]


def disrupt(round_number, far, server):
    """Kill Headrace, the other side or both, a moment after they have been given work."""
    time.sleep(0.01 * round_number)
    if round_number % 3:
        far.kill()
    if round_number % 2 == 0:
        server.restart()
    if round_number % 3:
        time.sleep(0.3)
        far.start()


@pytest.mark.parametrize("kind", [Mosquitto, Nats, Kafka])
def test_a_source_loses_nothing_and_repeats_only_over_mqtt(shell, kind):
    with closing(kind()) as far:
        far.prepare("in")
        server = bound_server(shell, far.url, '<stream name="in" source="far"/>')
        wait_until(lambda: binding(server)["state"] == "ok")
        for round_number in range(ROUNDS):
            far.send(
                "in",
                [b'{"n": %d}' % n for n in range(round_number * EACH, (round_number + 1) * EACH)],
            )
            disrupt(round_number, far, server)
        wait_until(lambda: len({event["n"] for event in server.events("in")}) == ROUNDS * EACH, 60)
        numbers = [event["n"] for event in server.events("in")]
        assert kind is Mosquitto or len(numbers) == ROUNDS * EACH
        assert kind is not Nats or numbers == sorted(numbers)


@pytest.mark.parametrize("kind", [Mosquitto, Nats, Kafka, Postgres])
def test_a_sink_loses_nothing(shell, kind):
    with closing(kind()) as far:
        kind is Postgres or far.prepare("out")
        server = bound_server(shell, far.url, '<stream name="out" sink="far"/>')
        for round_number in range(ROUNDS):
            server.publish(
                "out", [{"n": n} for n in range(round_number * EACH, (round_number + 1) * EACH)]
            )
            if kind is Mosquitto:  # What it takes between its saving and its death is its own loss.
                far.kill = lambda: (far.process.terminate(), far.process.wait())
            disrupt(round_number, far, server)
        wait_until(lambda: binding(server)["behind"] == 0, 90)
        numbers = (
            [n for (n,) in far.query("SELECT n FROM out")]
            if kind is Postgres
            else [json.loads(payload)["n"] for payload in far.received("out")]
        )
        assert set(numbers) == set(range(ROUNDS * EACH))
        assert kind in (Mosquitto, Kafka) or len(numbers) == ROUNDS * EACH
        assert "a-password" not in server.log.read_text()


@pytest.mark.parametrize(
    ("kind", "pattern", "topic"), [(Mosquitto, "t/+", "t/a"), (Nats, "t.*", "t.a")]
)
def test_a_message_is_an_object_an_array_or_a_bare_value(shell, kind, pattern, topic):
    with closing(kind()) as far:
        far.prepare(pattern, **({"retention": "workqueue"} if kind is Nats else {}))
        server = bound_server(shell, far.url, f'<stream name="in" source="far" topic="{pattern}"/>')
        wait_until(lambda: binding(server)["state"] == "ok")
        far.send(topic, [b'{\n "value": 1\n}', b"21.5", b"ON?", b"", b'[{"value": 3}, {}]'])
        assert server.events("in", 4) == [
            *({"_topic": topic, "value": value} for value in (1, 21.5, 3)),
            {"_topic": topic},
        ]
        assert [letter["record"] for letter in server("GET", "/v1/dead-letters").lines] == ["ON?"]


def test_in_postgresql_a_revision_is_an_upsert_and_a_retraction_a_delete(shell):
    with closing(Postgres()) as far:
        far.query(
            "CREATE TABLE mine (k text CHECK (k <> 'bad'), window_start timestamptz, n int, PRIMARY KEY (k, window_start))"
        )
        stages = """<window time="t" size="1m" by="k" lateness="0s"><aggregate name="n">sum(v)</aggregate></window>
            <filter where="n &lt; 10"/><emit to="copy"/>"""
        streams = '<stream name="out" sink="far" table="odd &quot;name"/><stream name="copy" sink="far" table="public.mine"/>'
        server = bound_server(
            shell, far.url, streams, f'<pipeline from="in" to="out">{stages}</pipeline>'
        )

        def publish(minute, **values):
            server.publish(
                "in",
                [{"t": f"2026-03-01T00:0{minute}:00Z", "k": k, "v": v} for k, v in values.items()],
            )

        publish(0, a=1, b=1, bad=1)
        publish(2, a=1)
        wait_until(lambda: far.query("SELECT k, n FROM mine ORDER BY k") == [("a", 1), ("b", 1)])
        publish(0, a=0.5, b=20)
        wait_until(
            lambda: (
                far.query('SELECT k, n::float, revision FROM "odd ""name" ORDER BY k')
                == [("a", 1.5, 1), ("bad", 1, 0)]
            )
        )
        wait_until(lambda: len(server("GET", "/v1/dead-letters").lines) == 2)
        assert far.query("SELECT k, n FROM mine") == [("a", 1)]
        assert [letter["record"]["k"] for letter in server("GET", "/v1/dead-letters").lines] == [
            "bad",
            "a",
        ]


def test_a_run_follows_a_source_until_it_is_stopped_and_goes_on_from_there(shell):
    with closing(Nats()) as far:
        far.prepare("in")
        shell.write("headrace.toml", f'[connectors.far]\nurl = "{far.url}"')
        shell.write(
            "d.xml",
            document(
                '<pipeline from="in" to="out"/>',
                more='<streams><stream name="in" source="far"/></streams>',
            ),
        )
        out = shell.folder / "out.jsonl"
        for count in 1, 2:
            far.send("in", [b'{"n": %d}' % count])
            process = shell.start("run", "d.xml", "--output", f"out={out}", "--data", "state")
            wait_until(lambda: out.exists() and out.read_text().count("\n") == count)  # noqa: B023
            process.terminate()
            assert process.wait() == 1
        assert read_lines(out) == [{"n": 1}, {"n": 2}]


def test_a_connector_that_fails_says_why_until_it_is_untied(shell):
    with closing(Nats()) as far:
        server = bound_server(shell, far.url, '<stream name="in" source="far"/>')
        wait_until(lambda: "no JetStream stream has the subject 'in'" in shell("streams").stdout)
        shell("untie", "in")
        assert server.restart().ok("GET", "/v1/streams")["ties"] == []
        refusal = server(
            "POST",
            "/v1/runs",
            document("", more='<streams><stream name="in" source="fra"/></streams>'),
        )
        assert refusal.json["problems"][0]["hint"] == "did you mean 'far'?"


def test_a_missing_extra_gives_the_command_that_installs_it(shell):
    shell.write("sitecustomize.py", "import sys\nsys.modules['confluent_kafka'] = None")
    shell.env["PYTHONPATH"] = str(shell.folder)
    shell.write("headrace.toml", '[connectors.far]\nurl = "kafka://127.0.0.1:1"')
    outcome = shell("serve", "--port", "0")
    assert (outcome.returncode, "pip install 'headrace[kafka]'" in outcome.stderr) == (2, True)


def test_a_table_in_postgresql_is_joined_with_a_stream(shell):
    with closing(Postgres()) as far:
        far.query("CREATE TABLE price AS SELECT 'a' AS item, 2.5 AS cost, '10.0.0.1'::inet AS host")
        shell.write(
            "headrace.toml", f'[tables.price]\nurl = "{far.url}"\n[tables.gone]\nurl = "{far.url}"'
        )
        Server(shell).start().publish("sold", [{"item": "a"}])
        answer = shell("query", "from sold join price using (item)", "--format", "jsonl")
        assert json.loads(answer.stdout) == {"item": "a", "cost": 2.5, "host": "10.0.0.1"}
        assert 'relation "gone" does not exist' in shell("query", "from gone").stderr


def test_a_declared_value_takes_plain_text_and_a_retained_message_comes_once(shell):
    with closing(Mosquitto()) as far:
        far.send("t/a", [b"ON"], retain=True)
        stream = '<stream name="in" source="far" topic="t/+"><field name="value" type="string"/></stream>'
        server = bound_server(shell, far.url, stream, options='protocol = 3, client_id = "me"')
        server.events("in", 1)
        server.process.terminate()
        server.process.wait()
        server.start()
        wait_until(lambda: binding(server)["state"] == "ok")
        far.send("t/a", [b"OFF"])
        assert [event["value"] for event in server.events("in", 2)] == ["ON", "OFF"]
        second = document("", more='<streams><stream name="b" source="far"/></streams>')
        assert "share the client_id" in server("POST", "/v1/runs?name=b", second).json["detail"]


def test_nats_with_large_messages_one_consumer_and_a_stream_that_is_updated(shell):
    with closing(Nats()) as far:
        far.prepare("s.a", max_consumers=1)
        for _ in range(4):
            far.send("s.a", [b'{"t": "%b"}' % (b"x" * 500_000)] * 50)
        stream = '<stream name="in" source="far" topic="s.a"/>'
        server = bound_server(shell, far.url, stream, query="name=d")
        wait_until(lambda: server.ok("GET", "/v1/streams/in")["events"] == 200)
        assert "failing" not in server.log.read_text()
        far.restart()
        far.with_jetstream(
            lambda jet: jet.update_stream(name="s", subjects=["s.a", "s.c"], max_consumers=1)
        )
        far.restart()
        far.send("s.a", [b'{"last": true}'])
        wait_until(lambda: server("GET", "/v1/streams/in/events?from=200&limit=1").lines)
        assert server("GET", "/v1/streams/in/events?from=200&limit=1").lines[0]["last"]

        far.with_jetstream(lambda jet: jet.add_stream(name="other", subjects=["s.b"]))
        wider = stream.replace("s.a", "s.*")
        server.submit(document("", more=f"<streams>{wider}</streams>"), "name=d")
        wait_until(lambda: "spans the streams" in (binding(server)["reason"] or ""))


def test_no_table_of_a_user_s_holds_the_sink_up(shell):
    with closing(Postgres()) as far:
        for sql in (
            "CREATE TABLE known AS SELECT 1 AS k", "ALTER TABLE known ADD PRIMARY KEY (k)",
            """CREATE TABLE out (id int GENERATED ALWAYS AS IDENTITY, v int,
                k int REFERENCES known DEFERRABLE INITIALLY DEFERRED, PRIMARY KEY (id) INCLUDE (v))""",
            "CREATE FUNCTION no() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'not 13'; END $$",
            "CREATE TRIGGER no BEFORE INSERT ON out FOR EACH ROW WHEN (new.v = 13) EXECUTE FUNCTION no()",
        ):  # fmt: skip
            far.query(sql)
        server = bound_server(shell, far.url, '<stream name="out" sink="far"/>')
        server.publish(
            "out",
            [
                {"id": n, "v": v, "k": k}
                for n, v, k in ((1, 1, 1), (2, 1, 9), (3, 13, 1), (1, 2, 1))
            ],
        )
        wait_until(lambda: binding(server)["behind"] == 0)
        assert far.query("SELECT id, v FROM out") == [(1, 2)]
        assert [letter["record"]["id"] for letter in server("GET", "/v1/dead-letters").lines] == [
            2,
            3,
        ]


def test_a_source_that_fails_is_an_alert(shell):
    with closing(Mosquitto()) as far:
        server = bound_server(
            shell, far.url, '<stream name="in" source="far"/>', more='[alerts]\nafter = "1s"'
        )
    wait_until(lambda: server.ok("GET", "/v1/alerts?name=headrace.connector-failing")["alerts"])
