"""What bindings store, and how many gaps they list."""

from contextlib import closing

import pytest

from headrace.language import VOCABULARY
from headrace_broker.broker import Broker
from headrace_engine.engine import Engine
from headrace_engine.runtime.declarations import ConnectorBinding
from headrace_engine.storage.sqlite import SqliteStore
from headrace_services.connectors.kinds import Connector, ConnectorConfig
from headrace_services.connectors.source_context import SourceTaskContext, open_gaps
from support.brokers import Kafka, Mosquitto, Nats
from support.connected import ConnectedServer, as_format_1, numbered


@pytest.mark.parametrize(
    ("fields", "key"),
    [
        (("in", "source", "far", "in"), "33e372ec7ac19ee7"),
        (("minutes", "sink", "reports", 'odd "name'), "7080c5019675e606"),
        (("in", "source", "plant", "it's/+/#"), "2745b7a2e2f736d2"),
        (("é", "sink", "a b", "both ' and \" \\ \t\n"), "723d5e0d40a4a0d1"),
        (("in", "source", "far", "温度/\xa0\u200b\x7f\U0001f600\U000e0001"), "f1ce0bbf3bd3e955"),
    ],
)
def test_a_key_is_that_of_release_0_1_0_whatever_the_class_is_called(fields, key):
    class Renamed(ConnectorBinding, frozen=True):
        added: int = 0

    assert ConnectorBinding(*fields).key == Renamed(*fields).key == key


def test_sources_go_on_from_the_state_of_format_1_with_no_gap(shell):
    with closing(Kafka()) as kafka, closing(Nats()) as nats, closing(Mosquitto()) as mqtt:
        servers = {"kafka": kafka, "nats": nats, "mqtt": mqtt}
        kafka.prepare("kafka")
        nats.prepare("nats")
        server = ConnectedServer(shell, **{name: far.url for name, far in servers.items()})
        server.declare("source", **{name: name for name in servers})
        server.settle()
        for name, far in servers.items():
            far.send(name, numbered(1))
            far.send(name, numbered(1, 2))
            server.events(name, 2)
        server.stop()
        server.edit_state("headrace-data", as_format_1)
        for name, far in servers.items():
            far.send(name, numbered(2, 3))
        server.start()
        for name in servers:
            assert (server.numbers(name, 3), server.gaps(name)) == ([0, 1, 2], [])


async def test_a_flood_of_gaps_ends_in_one_alert_for_the_rest(tmp_path):
    async with Engine.open(SqliteStore(tmp_path), Broker(), VOCABULARY) as engine:
        tree = await engine.load_tree("ties")
        connector = Connector(ConnectorConfig("in.log"), tmp_path)
        context = SourceTaskContext(engine, "in", connector, "in", tree, "", None, False)
        for number in range(100):
            context.report_gap(str(number), f"number {number}")
        gaps = open_gaps(engine, "in")
    assert len(gaps) == 21
    assert "number 20. There are so many gaps" in gaps[-1].message
