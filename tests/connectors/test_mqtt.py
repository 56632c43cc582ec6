"""MQTT's sessions and refusals, on Mosquitto."""

import json
import signal
from contextlib import closing

import pytest

from support.brokers import Mosquitto
from support.connected import ConnectedServer, numbered
from support.shell import wait_until


@pytest.fixture
def mosquitto():
    with closing(Mosquitto()) as far:
        yield far


def test_a_lost_session_and_qos_0_are_gaps_and_a_restart_is_none(shell, mosquitto):
    server = ConnectedServer(shell, five=mosquitto.url, three=(mosquitto.url, {"protocol": 3}))
    server.declare("source", five=("five", "t"), three=("three", "t"), loose="five")
    server.settle()
    mosquitto.send("t", numbered(1))
    mosquitto.send("loose", numbered(1), qos=0)
    for name in "five", "three", "loose":
        server.events(name, 1)
    server.stop()
    mosquitto.send("t", numbered(1, 2))
    mosquitto.restart()
    server.start().settle()
    for name in "five", "three":
        assert (server.numbers(name, 2), server.gaps(name)) == ([0, 1], [])
    assert ["at QoS 0" in known for known in server.gaps("loose")] == [True]

    mosquitto.kill()
    (mosquitto.folder / "mosquitto.db").unlink()
    mosquitto.start()
    wait_until(lambda: server.gaps("five") and server.gaps("three"))
    server.settle()
    mosquitto.send("t", numbered(2, 3))
    for name in "five", "three":
        assert server.numbers(name, 3) == [0, 1, 2]
        assert ["no longer had the session" in known for known in server.gaps(name)] == [True]


def test_messages_that_are_stored_twice_are_counted_in_a_gap(shell, mosquitto):
    server = ConnectedServer(shell, far=mosquitto.url)
    server.declare("source", t="far")
    server.settle()
    server.process.send_signal(signal.SIGSTOP)
    mosquitto.send("t", numbered(5))
    mosquitto.kill()  # With the messages sent, and before they are acknowledged.
    server.process.send_signal(signal.SIGCONT)
    server.events("t", 5)
    mosquitto.start()

    assert server.numbers("t", 10) == [*range(5), *range(5)]
    assert ["for 5 stored messages" in known for known in server.gaps("t")] == [True]


def test_a_restored_store_reports_what_the_server_will_not_send_again(shell, mosquitto):
    server = ConnectedServer(shell, far=mosquitto.url)
    server.declare("source", t="far")
    server.settle()
    assert shell("backup", "backup.tar").returncode == 0
    mosquitto.send("t", numbered(1))
    server.events("t", 1)
    server.restore().settle()
    server.restart("--data", "restored").settle()
    assert ["restored from a backup" in known for known in server.gaps("t")] == [True]


@pytest.mark.parametrize("protocol", [3, 5])
def test_a_changed_topic_ends_the_old_subscription_of_a_client_id(shell, mosquitto, protocol):
    server = ConnectedServer(shell, far=(mosquitto.url, {"client_id": "me", "protocol": protocol}))
    server.declare("source", t=("far", "old"))
    server.settle()
    server.ok("DELETE", "/v1/streams/t/ties")
    mosquitto.send("old", numbered(1))
    mosquitto.send("new", numbered(1, 2), retain=True)
    server.declare("source", t=("far", "new"))
    server.settle()
    mosquitto.send("old", numbered(2, 3))
    mosquitto.send("new", numbered(3, 4))
    assert (server.numbers("t", 2), server.gaps("t")) == ([1, 3], [])

    # Were the old subscription still there, this would wait in the session.
    server.ok("DELETE", "/v1/streams/t/ties")
    mosquitto.send("old", numbered(4, 5))
    server.declare("source", t=("far", "old"))
    server.settle()
    mosquitto.send("old", numbered(5, 6))
    assert server.numbers("t", 3) == [1, 3, 5]
    assert ["subscribed to another topic" in known for known in server.gaps("t")] == [True]


@pytest.mark.parametrize(
    ("limit", "protocol"),
    [("max_packet_size", 5), ("max_packet_size", 3), ("message_size_limit", 5)],
    ids=["announced", "hangs up", "refuses"],
)
def test_no_event_stalls_the_sink(shell, limit, protocol):
    with closing(Mosquitto(f"{limit} 1000")) as far:
        far.prepare("out")
        server = ConnectedServer(shell, far=(far.url, {"protocol": protocol}))
        # The first ones are too large, and in a batch of their own.
        server.publish("out", [{"n": n, "other": "x" * 2000} for n in range(2)])
        server.publish("out", [{"n": n, "text": "x" * 2000 * (n in (3, 5))} for n in range(2, 6)])
        server.declare("sink", out="far")
        server.settle()
        numbers = [json.loads(payload)["n"] for payload in far.received("out")]
        assert list(dict.fromkeys(numbers)) == [2, 4]
        assert list(server.refused("out")) == [0, 1, 3, 5]


def test_a_server_that_takes_nothing_makes_no_dead_letters(shell):
    with closing(Mosquitto("max_qos 0")) as far:
        server = ConnectedServer(shell, far=(far.url, {"protocol": 3}))
        server.publish("out", [{"n": n, "text": "x" * (50 - n)} for n in range(3)])
        server.declare("sink", out="far")
        assert "cannot publish" in server.reason("out")
        assert (server.binding("out")["behind"], server.refused("out")) == (3, {})
