"""NATS's gaps, consumers and refusals, on a real server."""

import asyncio
import json
import shutil
import signal
from contextlib import closing

import pytest

from support.brokers import Nats, free_port
from support.connected import ConnectedServer, as_format_1, numbered
from support.shell import wait_until


@pytest.fixture
def nats():
    with closing(Nats()) as far:
        yield far


def consumers(nats, stream):
    return nats.with_jetstream(lambda jet: jet.stream_info(stream)).state.consumer_count


def test_what_a_stream_dropped_while_the_source_was_away_is_a_gap(shell, nats):
    nats.prepare("own", max_msgs=15)
    nats.prepare("shared.*", max_msgs=15)
    nats.prepare("queue.*", max_msgs=15, retention="workqueue")
    nats.prepare("anew")
    topics = {"own": "own", "shared": "shared.a", "queue": "queue.a", "anew": "anew"}
    server = ConnectedServer(shell, far=nats.url)
    server.declare("source", **{name: ("far", topic) for name, topic in topics.items()})
    for name, topic in topics.items():
        nats.send(topic, numbered(3))
        server.events(name, 3)
    server.stop()
    nats.with_jetstream(lambda jet: jet.delete_stream("anew"))
    nats.prepare("anew")
    for name, topic in topics.items():
        nats.send(topic, numbered(88 if name == "anew" else 3, 103))
    server.start()

    for name in topics:
        assert server.numbers(name, 18) == [0, 1, 2, *range(88, 103)]
    server.restart().settle()
    dropped = "dropped the messages 4 to 88 before they were read"
    assert server.gaps("own") == [f"the NATS stream 'own' {dropped}"]
    for name in "shared", "queue":
        (known,) = server.gaps(name)
        assert f"dropped the messages 4 to 88, and any of '{name}.a' among them" in known
    assert ["was made anew" in known for known in server.gaps("anew")] == [True]


def test_retention_that_overtakes_a_running_source_is_a_gap(shell, nats):
    nats.prepare("own", max_msgs=100)
    nats.prepare("shared.*", max_msgs=100)
    server = ConnectedServer(shell, far=nats.url)
    server.declare("source", own="far", shared=("far", "shared.a"))
    server.settle()
    nats.send("own", numbered(1))
    nats.send("shared.a", numbered(1))
    server.events("own", 1)
    server.events("shared", 1)
    server.process.send_signal(signal.SIGSTOP)
    nats.send("own", numbered(1, 1000))
    nats.send("shared.a", numbered(1, 1000))
    server.process.send_signal(signal.SIGCONT)

    for name in "own", "shared":
        wait_until(lambda: 999 in server.numbers(name, 0))  # noqa: B023
        assert server.gaps(name)
    missing = 1000 - len(server.events("own"))
    assert sum(int(known.split()[5]) for known in server.gaps("own")) == missing > 0


def test_other_subjects_newer_values_and_earlier_losses_are_no_gap(shell, nats):
    nats.prepare("shared.*", max_msgs=5)
    nats.prepare("interest.*", retention="interest", max_age=3600, max_msgs=1000)
    nats.prepare("latest.*", max_msgs_per_subject=1)
    nats.prepare("holes", max_msgs=5)
    nats.send("holes", numbered(10))
    nats.with_jetstream(lambda jet: jet.delete_msg("holes", 8))
    topics = {"shared": "shared.a", "interest": "interest.a", "latest": "latest.*"}
    server = ConnectedServer(shell, far=nats.url)
    server.declare("source", holes="far", **{name: ("far", t) for name, t in topics.items()})
    server.settle()
    for name in topics:
        nats.send(f"{name}.a", numbered(1))
        server.events(name, 1)
    nats.send("shared.b", numbered(50))
    # The idle source has looked twice, so it has taken in what the first look showed.
    nats.await_requests("$JS.API.CONSUMER.INFO.shared.*", 2)
    server.stop()
    nats.send("interest.b", numbered(50))
    nats.send("latest.a", numbered(-5, 0))
    for name in topics:
        nats.send(f"{name}.a", numbered(1, 2))
    server.start()

    assert server.numbers("holes", 4) == [5, 6, 8, 9]
    assert server.gaps("holes") == []
    for name in topics:
        assert server.numbers(name, 2) == [0, 1]
        assert server.gaps(name) == []


def test_a_restored_store_reads_again_what_is_kept_and_reports_what_is_not(shell, nats):
    nats.prepare("kept")
    nats.prepare("queue", retention="workqueue")
    nats.prepare("interest.*", retention="interest")
    topics = {"kept": "kept", "queue": "queue", "interest": "interest.a"}
    server = ConnectedServer(shell, far=nats.url)
    server.declare("source", **{name: ("far", topic) for name, topic in topics.items()})
    server.settle()
    for count in 1, 2:
        for name, topic in topics.items():
            nats.send(topic, numbered(count - 1, count))
            server.events(name, count)
        if count == 1:
            assert shell("backup", "backup.tar").returncode == 0
    server.restore().settle()

    assert (server.numbers("kept", 2), server.gaps("kept")) == ([0, 1], [])
    assert "dropped the messages 2 to 2" in server.gaps("queue")[0]
    assert "acknowledged but are not in this store" in server.gaps("interest")[0]


@pytest.mark.parametrize("is_format_1", [False, True])
def test_a_restored_store_sees_a_stream_made_anew_though_the_original_has_a_consumer_there(
    shell, nats, is_format_1
):
    nats.prepare("anew")
    nats.prepare("interest.*", retention="interest")
    nats.prepare("unread", max_msgs=1)
    server = ConnectedServer(shell, far=nats.url)
    server.declare("source", anew="far", unread="far", interest=("far", "interest.a"))
    nats.send("anew", numbered(3))
    server.events("anew", 3)
    server.settle()
    assert shell("backup", "backup.tar").returncode == 0
    nats.with_jetstream(lambda jet: jet.delete_stream("anew"))
    nats.prepare("anew")
    nats.send("anew", numbered(10, 15))
    nats.send("interest.a", numbered(1))
    server.events("anew", 8)
    server.events("interest", 1)
    server.stop()
    nats.send("unread", numbered(3))
    assert shell("restore", "backup.tar", "--data", "restored").returncode == 0
    if is_format_1:
        server.edit_state("restored", as_format_1)
    server.start("--data", "restored").settle()

    assert server.numbers("anew", 8) == [0, 1, 2, *range(10, 15)]
    assert ["was made anew" in known for known in server.gaps("anew")] == [True]
    assert "dropped the messages 1 to 2" in server.gaps("unread")[0]
    assert "acknowledged but are not in this store" in server.gaps("interest")[0]


def test_a_server_that_has_lost_its_last_messages_is_read_from_there(shell, nats):
    """It gives their sequences to new ones, which may be fewer or more."""
    counts = {"fewer": 1, "more": 5}
    for name in counts:
        nats.prepare(name)
        nats.send(name, numbered(2))
    nats.kill()
    shutil.copytree(nats.folder / "jetstream", shell.folder / "earlier")
    nats.start()
    server = ConnectedServer(shell, far=nats.url)
    server.declare("source", fewer="far", more="far")
    for name in counts:
        nats.send(name, numbered(2, 5))
        server.events(name, 5)
    server.stop()
    nats.kill()
    for file in nats.folder.glob("jetstream/*/streams/*/msgs/*"):
        earlier = shell.folder / "earlier" / file.relative_to(nats.folder / "jetstream")
        file.write_bytes(earlier.read_bytes()) if earlier.exists() else file.unlink()
    nats.start()
    for name, count in counts.items():
        nats.send(name, numbered(10, 10 + count))
    server.start()

    for name, count in counts.items():
        assert server.numbers(name, 5 + count) == [*range(5), *range(10, 10 + count)]
        assert ["has lost its end" in known for known in server.gaps(name)] == [True]


def test_untie_deletes_the_consumer_among_many_even_if_the_server_is_away(shell, nats):
    nats.prepare("many")
    nats.prepare("queue", retention="workqueue")
    nats.prepare("interest.*", retention="interest")
    nats.with_jetstream(
        lambda jet: asyncio.gather(
            *(jet.add_consumer("many", durable_name=f"a{n}", mem_storage=True) for n in range(260))
        )
    )
    # The first server of the list is not there.
    server = ConnectedServer(shell, far=f"nats://127.0.0.1:{free_port()},{nats.url}")
    streams = {"many": "far", "queue": "far", "interest": ("far", "interest.a")}
    server.declare("source", **streams)
    server.settle()
    server.restart().settle()
    assert consumers(nats, "many") == 261
    nats.send("many", numbered(1))
    server.events("many", 1)
    server.ok("DELETE", "/v1/streams/many/ties")
    wait_until(lambda: consumers(nats, "many") == 260)

    nats.send("queue", numbered(1))
    server.events("queue", 1)
    nats.kill()
    server.ok("DELETE", "/v1/streams/queue/ties")
    server.ok("DELETE", "/v1/streams/interest/ties")
    server.stop()
    nats.start()
    # An update between two restarts changes when the server says that the stream was made.
    nats.with_jetstream(lambda jet: jet.update_stream(name="many", subjects=["many"], max_msgs=9))
    nats.restart()
    server.start()
    wait_until(lambda: consumers(nats, "queue") == consumers(nats, "interest") == 0)

    nats.send("queue", numbered(1, 2))
    nats.send("interest.a", numbered(1))
    server.declare("source", **streams)
    server.settle()
    assert (server.numbers("queue", 2), server.gaps("queue")) == ([0, 1], [])
    assert (server.numbers("many", 1), server.gaps("many")) == ([0], [])
    assert "keeps messages only for its consumers" in server.gaps("interest")[0]


def test_no_event_stalls_the_sink_but_a_full_stream_is_waited_for(shell, nats):
    limits = {
        "payload": ({}, 2**20, "max_payload"),
        "message": ({"max_msg_size": 1000}, 1000, "max_msg_size"),
        "stream": ({"max_bytes": 1000, "discard": "new"}, 1000, "max_bytes"),
        "rolling": ({"max_bytes": 1000}, 1000, "max_bytes"),
    }
    for name, (config, _, _) in limits.items():
        nats.prepare(name, **config)
    nats.prepare("full", max_msgs=1, discard="new")
    server = ConnectedServer(shell, far=nats.url)
    server.declare("sink", full="far", **dict.fromkeys(limits, "far"))
    for name, (_, size, _) in limits.items():
        server.publish(name, [{"n": n, "text": "x" * size if n == 1 else ""} for n in range(3)])
    server.settle()
    for name, (_, _, limit) in limits.items():
        assert [json.loads(payload)["n"] for payload in nats.received(name)] == [0, 2]
        assert limit in server.refused(name)[1]

    server.publish("full", [{"n": 0}, {"n": 1}])
    assert "maximum messages exceeded" in server.reason("full")
    nats.with_jetstream(lambda jet: jet.update_stream(name="full", subjects=["full"]))
    server.settle()
    assert (len(nats.received("full")), server.refused("full")) == (2, {})
