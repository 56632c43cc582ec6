"""Real nodes on a real PostgreSQL."""

import json
import signal
from collections import Counter
from contextlib import closing

import pytest

from support.brokers import free_port
from support.nodes import BATCH, Load, answers, leader, three_nodes
from support.server import Server
from support.shell import EXAMPLES, wait_until
from support.world import document

COPYING = document(
    '<pipeline from="in" to="out"><dedupe by="n" within="1h"/><alert name="odd" when="n % 5000 = 0" by="n"/></pipeline>',
    more='<streams><stream name="in" partitions="4" key="n"/></streams>',
)


@pytest.mark.long
def test_nothing_is_lost_or_doubled_as_nodes_die_freeze_and_are_cut_off(postgres, minio, shell):
    shell.env["HEADRACE_SEGMENTS"] = minio.bucket
    nodes, wires = three_nodes(shell, postgres)
    endpoint = shell.endpoint()
    nodes[1].register("math", endpoint, ttl="1h")
    nodes[2].submit(COPYING)
    load = Load(nodes)
    load.start()
    try:
        load.goes_on(80)
        killed = leader(postgres, nodes)
        killed.process.kill()
        load.goes_on()
        killed.start(*killed.options)
        # Freeze the leader itself, and then the next leader's link to the database.
        for process_of in (lambda node: node.process), wires.get:
            old = leader(postgres, nodes)
            process_of(old).send_signal(signal.SIGSTOP)
            load.goes_on(80)
            assert leader(postgres, nodes) is not old
            process_of(old).send_signal(signal.SIGCONT)
            wait_until(lambda old=old: "store lost" in old.log.read_text() and answers(old))
        postgres.restart()
        load.goes_on()
    finally:
        load.is_over = True
    load.join(60)

    wait_until(lambda: all(map(answers, nodes)))
    count = load.done * BATCH
    for node, stream in zip(nodes, ("in", "out"), strict=False):
        assert [event["n"] for event in node.events(stream, count)] == list(range(count))
    assert [a["key"]["n"] for a in nodes[2].events("alerts") if a["name"] == "odd"] == list(
        range(0, count, 5000)
    )
    assert nodes[2].ok("POST", "/v1/query", {"sql": 'select count(*) from "in"'})["rows"] == [
        [count]
    ]
    wait_until(lambda: nodes[0].ok("GET", "/v1/overview")["runs"].get("finished") == load.done)
    assert nodes[0].ok("GET", "/v1/overview")["runs"] == {"finished": load.done, "running": 1}
    steps = {call["key"]: json.loads(call["body"])["a"] for call in endpoint.calls}
    assert Counter(steps.values()) == dict.fromkeys(range(5), load.done)
    assert minio.segments()
    assert "Traceback" not in "".join(node.log.read_text() for node in nodes)


def test_a_standby_relays_a_followed_stream_and_takes_over_from_one_that_is_stopped(
    postgres, shell
):
    first, second = (Server(shell, name).start("--store", postgres.url) for name in "ab")
    wait_until(lambda: answers(second))
    assert second("GET", "/v1/runs", token="wrong").status == 401
    with closing(second.connect("GET", "/v1/streams/a%2Fb/events?follow=true")) as following:
        second.publish("a%2Fb", [{"n": 1}])
        assert json.loads(following.getresponse().readline()) == {"n": 1}
    first.process.terminate()
    assert first.process.wait() == 0
    wait_until(lambda: '"serving"' in second.log.read_text())
    assert second.events("a%2Fb") == [{"n": 1}]


def test_an_installation_moves_to_postgres_and_back_and_gives_the_same_results(postgres, shell):
    def readings(first, stop):
        return [
            {
                "ts": 1_800_000_000_000 + 10 * n,
                "sensor": f"s{n % 7}",
                "temp": n % 90,
                "status": "ok",
            }
            for n in range(first, stop)
        ]

    def finish(server):
        server.ok("POST", "/v1/streams/readings/end")
        assert server.run("window", "30s")["state"] == "finished"
        assert server.events("readings") == readings(0, 120_000)
        return server.ok(
            "POST", "/v1/query", {"sql": "select sensor, window_start, n from minutes order by all"}
        )

    server = Server(shell).start("--data", "0")
    server.submit((EXAMPLES / "window.xml").read_text())
    for step, store in (1, ("--store", postgres.url)), (2, ()):
        server.publish("readings", readings((step - 1) * 40_000, step * 40_000))
        wait_until(
            lambda step=step: (
                len([*shell.folder.glob(f"{step - 1}/segments*/readings/*.parquet")]) >= step
            )
        )
        assert shell("backup", f"{step}.tar").returncode == 0
        assert shell("restore", f"{step}.tar", "--data", step, *store).returncode == 0
        server.restart("--data", step, *store)
    server.publish("readings", readings(80_000, 120_000))
    moved = finish(server)
    assert "holds a store already" in shell("restore", "1.tar", "--store", postgres.url).stderr

    server.restart("--data", "plain").submit((EXAMPLES / "window.xml").read_text())
    server.publish("readings", readings(0, 120_000))
    assert moved == finish(server)
    assert sum(row[2] for row in moved["rows"]) == 120_000


def test_segments_on_s3_are_read_backed_up_and_waited_for(postgres, minio, shell):
    name = "A%20b*"
    rows = [{"n": n, "N": f"{n}", "odd": [n, "x"] if n else None} for n in range(40_000)]
    remote = "--store", postgres.url, "--segments", minio.bucket
    counting = {"sql": 'select count(*), sum(n) from "A b*"'}
    server = Server(shell).start("--data", "first")
    server.publish(name, rows)
    expected = server.ok("POST", "/v1/query", counting)
    assert shell("backup", "1.tar").returncode == shell("restore", "1.tar", *remote).returncode == 0
    assert server.restart(*remote).ok("POST", "/v1/query", counting) == expected
    assert (len(minio.segments()), [*shell.folder.glob("*/segments-*")]) == (1, [])

    minio.kill()
    run = server.submit(document('<pipeline from="A b*" to="out" until="caught-up"/>'))
    wait_until(lambda: server.run(run)["waiting_for"], 60)
    minio.start()
    assert server.run(run, "60s")["state"] == "finished"
    assert server.events("out") == rows
    assert shell("backup", "2.tar").returncode == 0
    assert shell("restore", "2.tar", "--data", "last").returncode == 0
    assert server.restart("--data", "last").ok("POST", "/v1/query", counting) == expected

    for bucket, said in (
        (minio.bucket.replace("ours", "other"), "lacks segments-"),
        ("s3://me:a-password@b", "AWS_ACCESS_KEY_ID"),
    ):
        result = shell("serve", "--port", 0, "--store", postgres.url, "--segments", bucket)
        assert result.returncode == 2
        assert said in result.stderr
        assert "a-password" not in result.stderr


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("mysql://me:a-password@127.0.0.1/x", "begins with postgresql://"),
        ("postgresql://me:a-password/x@127.0.0.1/x", "percent-encode"),
        ("postgresql://me:a-password@127.0.0.1:{port}/x", "cannot use the PostgreSQL store"),
    ],
)
def test_a_wrong_url_is_explained_without_its_password(shell, url, said):
    shell.env["HEADRACE_TOKEN"] = "t"
    result = shell("serve", "--port", 0, "--store", url.format(port=free_port()))
    assert result.returncode > 0
    assert said in result.stderr
    assert "a-password" not in result.stderr


def test_a_node_that_could_not_take_over_is_refused_at_its_start(postgres, shell):
    def refusal(*options):
        result = shell("serve", "--port", 0, "--store", postgres.url, *options)
        assert result.returncode == 2
        return result.stderr

    Server(shell).start("--store", postgres.url)
    assert "the same shared folder" in refusal("--data", "elsewhere")
    assert "bad.toml" in refusal("--config", shell.write("bad.toml", "["))
    shell.env["HEADRACE_TOKEN"] = "another"
    assert "leads with another HEADRACE_TOKEN" in refusal()
    postgres.query("UPDATE headrace.owner SET format = 99")
    assert "has format 99" in refusal()
    del shell.env["HEADRACE_TOKEN"]
    assert "needs HEADRACE_TOKEN" in refusal()
