"""Kafka's gaps and refusals, on librdkafka's mock cluster."""

import json
from contextlib import closing

import pytest
from confluent_kafka import KafkaError

from headrace_services.connectors.bindings import ConnectorBinding
from support.brokers import Kafka
from support.connected import ConnectedServer, as_format_1, numbered
from support.shell import wait_until

PRODUCE = 0


@pytest.fixture
def kafka():
    with closing(Kafka()) as far:
        yield far


def test_what_retention_took_is_an_alert_and_is_listed_until_it_is_resolved(shell, kafka):
    """One partition had been read from, and the other had never had a message."""
    kafka.prepare("in", 2)
    kafka.send("in", numbered(3), 0)
    server = ConnectedServer(shell, far=kafka.url)
    server.declare("source", **{"in": "far"})
    server.events("in", 3)
    server.stop()
    kafka.send("in", numbered(3, 20), 0)
    kafka.send("in", numbered(20, 23), 1)
    kafka.mock("partition_delete_records", "in", 0, 17)
    kafka.mock("partition_delete_records", "in", 1, 2)
    server.start()

    assert sorted(server.numbers("in", 7)) == [0, 1, 2, 17, 18, 19, 22]
    known = (
        "in the Kafka topic 'in', partition 0 lost the offsets 3 to 16 before they were read; "
        "partition 1 lost the offsets 0 to 1 before they were read"
    )
    assert server.gaps("in") == [known]
    assert known in shell("streams").stdout
    wait_until(lambda: server.ok("GET", "/v1/alerts?name=headrace.source-gap")["alerts"])
    server.restart().settle()
    binding = server.binding("in")
    assert (binding["state"], binding["reason"], len(binding["gaps"])) == ("gap", None, 1)
    assert shell("alerts", "resolve", binding["gaps"][0]["alert"]).returncode == 0
    assert (server.binding("in")["state"], server.gaps("in")) == ("ok", [])


def test_a_partition_that_format_1_never_read_is_read_from_0_or_is_a_gap(shell, kafka):
    """Format 1 has no offset for it, and began at the oldest message whatever the options said."""

    def forget_offsets(bindings):
        as_format_1(bindings)
        bindings.child(ConnectorBinding("in", "source", "far", "in").key).drop("position")

    kafka.prepare("in", 2)
    server = ConnectedServer(shell, far=(kafka.url, {"auto.offset.reset": "latest"}))
    server.declare("source", **{"in": "far"})
    server.settle()
    server.stop()
    server.edit_state("headrace-data", forget_offsets)
    kafka.send("in", numbered(1), 0)
    kafka.send("in", numbered(10, 16), 1)
    kafka.mock("partition_delete_records", "in", 1, 5)
    server.start()

    assert sorted(server.numbers("in", 2)) == [0, 15]
    (known,) = server.gaps("in")
    assert known.startswith("in the Kafka topic 'in', partition 1 no longer has the offsets 0 to 4")


def test_a_topic_that_is_made_anew_is_read_from_its_start(shell, kafka):
    """Whether it is shorter than the old one, or the stored offset would fit it."""
    for topic in "longer", "shorter":
        kafka.prepare(topic, 1)
        kafka.send(topic, numbered(3), 0)
    server = ConnectedServer(shell, far=kafka.url)
    server.declare("source", longer="far", shorter="far")
    server.events("longer", 3)
    server.events("shorter", 3)
    server.stop()
    for topic, count in ("longer", 5), ("shorter", 1):
        kafka.mock("topic_delete", topic)
        kafka.prepare(topic, 1)
        kafka.send(topic, numbered(10, 10 + count), 0)
    server.start()
    assert server.numbers("longer", 8) == [0, 1, 2, 10, 11, 12, 13, 14]
    assert server.numbers("shorter", 4) == [0, 1, 2, 10]

    kafka.mock("topic_delete", "shorter")
    kafka.prepare("shorter", 1)
    kafka.send("shorter", numbered(20, 23), 0)
    wait_until(lambda: 20 in server.numbers("shorter", 0))
    assert ["made anew" in known for known in server.gaps("longer")] == [True]
    assert "made anew" in server.gaps("shorter")[-1]


def test_an_offset_that_the_broker_refuses_does_not_replay_the_partition(shell, kafka):
    fetch = 1
    kafka.prepare("in", 1)
    kafka.send("in", numbered(3), 0)
    server = ConnectedServer(shell, far=kafka.url)
    server.declare("source", **{"in": "far"})
    server.events("in", 3)
    kafka.mock("push_request_errors_array", fetch, 1, [KafkaError.OFFSET_OUT_OF_RANGE])
    wait_until(lambda: server.gaps("in"))
    kafka.send("in", numbered(3, 4), 0)
    assert server.numbers("in", 4) == [0, 1, 2, 3]
    assert "partition 0 was truncated below the offset 3" in server.gaps("in")[0]


def test_with_no_topic_id_an_offset_beyond_the_end_may_be_of_an_earlier_topic(shell, kafka):
    kafka.mock("set_controller_id", -1)
    kafka.prepare("in", 1)
    kafka.send("in", numbered(3), 0)
    server = ConnectedServer(shell, far=kafka.url)
    server.declare("source", **{"in": "far"})
    server.events("in", 3)
    server.ok("DELETE", "/v1/streams/in/ties")
    kafka.mock("topic_delete", "in")
    kafka.prepare("in", 1)
    kafka.send("in", numbered(10, 11), 0)
    server.declare("source", **{"in": "far"})
    assert server.numbers("in", 4) == [0, 1, 2, 10]
    assert "truncated or made anew" in server.gaps("in")[0]


def test_no_gap_comes_of_markers_tombstones_old_retention_or_a_restore(shell, kafka):
    kafka.prepare("in", 1)
    kafka.send("in", numbered(2), 0)
    kafka.mock("partition_delete_records", "in", 0, 1)
    kafka.send("in", [*numbered(2, 3), None], 0, in_transaction=True)
    server = ConnectedServer(shell, far=(kafka.url, {"group.id": "reader"}))
    server.declare("source", **{"in": "far"})
    wait_until(lambda: kafka.committed("in") == 5)  # After the transaction's marker.
    assert shell("backup", "backup.tar").returncode == 0
    kafka.mock("partition_delete_records", "in", 0, 5)
    kafka.send("in", numbered(3, 5), 0)
    wait_until(lambda: kafka.committed("in") == 7)

    assert server.restore().numbers("in", 4) == [1, 2, 3, 4]
    assert server.gaps("in") == []


def test_auto_offset_reset_says_where_to_begin_or_to_stop_at_a_gap(shell, kafka):
    kafka.prepare("in", 1)
    kafka.send("in", numbered(3), 0)
    policies = {name: (kafka.url, {"auto.offset.reset": name}) for name in ("latest", "error", "x")}
    server = ConnectedServer(shell, **policies)
    server.declare("source", **{name: (name, "in") for name in policies})
    assert "must be earliest, latest or error" in server.reason("x")
    wait_until(lambda: server.binding("latest")["state"] == "ok")
    server.events("error", 3)
    server.stop()
    kafka.send("in", numbered(3, 6), 0)
    kafka.mock("partition_delete_records", "in", 0, 4)
    server.start()

    assert server.numbers("latest", 2) == [4, 5]
    assert "lost the offsets 3 to 3" in server.gaps("latest")[0]
    assert "lost the offsets 3 to 3" in server.reason("error")
    assert server.numbers("error", 3) == [0, 1, 2]


def test_no_event_stalls_the_sink_and_each_has_a_key(shell, kafka):
    for topic in "large", "queued", "refused":
        kafka.prepare(topic, 1)
    small_queue = {"queue.buffering.max.messages": 2, "queue.buffering.max.kbytes": 1}
    server = ConnectedServer(shell, far=kafka.url, tight=(kafka.url, small_queue))
    server.declare("sink", large="far", queued="tight", refused="far")
    events = [{"n": n, "text": ""} for n in range(6)]
    for topic, size in ("large", 1_100_000), ("queued", 2000):
        events[1]["text"] = "x" * size
        server.publish(topic, events)
    server.settle()
    for topic in "large", "queued":
        assert [json.loads(payload)["n"] for payload in kafka.received(topic)] == [0, 2, 3, 4, 5]
        assert list(server.refused(topic)) == [1]
    messages = kafka.messages("large")
    assert [message.key() for message in messages] == [m.headers()[0][1] for m in messages]
    assert len({message.key() for message in messages}) == 5

    kafka.mock("push_request_errors_array", PRODUCE, 1, [KafkaError.RECORD_LIST_TOO_LARGE])
    server.publish("refused", [{"n": 0}])
    server.settle()
    # The broker refuses a batch for its size, and takes its halves.
    kafka.mock("push_request_errors_array", PRODUCE, 1, [KafkaError.MSG_SIZE_TOO_LARGE])
    server.publish("refused", [{"n": n} for n in range(1, 5)])
    server.settle()
    assert [json.loads(payload)["n"] for payload in kafka.received("refused")] == [1, 2, 3, 4]
    assert list(server.refused("refused")) == [0]
