"""Bindings that end and are declared again, under the same connector's name or another."""

import asyncio
from contextlib import closing

import pytest

from headrace_engine.runtime.declarations import ConnectorBinding, Declarations
from headrace_services.connectors.kinds import Connector, ConnectorConfig
from support.brokers import Mosquitto, Nats
from support.connected import ConnectedServer
from support.connected import numbered as messages
from support.shell import wait_until
from support.sinks import Site, numbered
from support.world import document


def binding_document(**streams):
    """Each stream is given its attributes."""
    elements = "".join(f'<stream name="{name}" {more}/>' for name, more in streams.items())
    return document("", more=f"<streams>{elements}</streams>").replace("<dscl>", '<dscl name="d">')


def afresh(server):
    alerts = server.ok("GET", "/v1/alerts?name=headrace.started-afresh")["alerts"]
    return sorted(alert["key"]["stream"] for alert in alerts)


def test_a_renamed_connector_goes_on_and_one_that_cannot_be_matched_says_so(shell):
    def apply(suffix, *options):
        text = binding_document(
            file=f'source="file{suffix}"',
            nats=f'source="nats{suffix}"',
            mqtt=f'source="mqtt{suffix}"',
            out=f'sink="mqtt{suffix}"',
        )
        shell.write("d.xml", text)
        return shell("apply", "d.xml", *options).stdout

    def send(number):
        with (shell.folder / "in.jsonl").open("ab") as file:
            file.write(messages(number, number + 1)[0] + b"\n")
        nats.send("nats", messages(number, number + 1))
        mqtt.send("mqtt", messages(number, number + 1))
        server.publish("out", numbered(number))

    with closing(Nats()) as nats, closing(Mosquitto()) as mqtt:
        nats.prepare("nats")
        mqtt.prepare("out")
        urls = {"file": "in.jsonl", "nats": nats.url, "mqtt": mqtt.url}
        shell.write("in.jsonl", "")
        server = ConnectedServer(shell, **urls)
        apply("")
        server.settle()
        send(0)
        for name in urls:
            server.events(name, 1)
        server.settle()
        server.stop()
        aliases = {f"{name}3": url.replace("127.0.0.1", "localhost") for name, url in urls.items()}
        server.configure(**{f"{name}2": url for name, url in urls.items()}, **aliases)
        server.start()
        send(1)
        assert apply("2", "--dry-run").count("goes on from where") == 4
        apply("2")
        send(2)
        for name in urls:
            assert (server.numbers(name, 3), server.gaps(name)) == ([0, 1, 2], [])
        server.settle()
        assert mqtt.received("out") == [b'{"n":%d}' % n for n in range(3)]

        assert apply("3", "--dry-run").count("has no stored offset") == 3
        apply("3")
        assert server.numbers("nats", 6) == [0, 1, 2, 0, 1, 2]
        wait_until(lambda: len(afresh(server)) >= 3)
        assert afresh(server) == ["mqtt", "nats", "out"]


def test_a_name_that_is_free_after_a_rename_does_not_share_the_old_offset(tmp_path):
    def bind_to(connector, events):
        async def scenario(session):
            await session.node.apply("d", binding_document(out=f'sink="{connector}"'))
            await session.deliver(events)

        site(scenario)

    site = Site(tmp_path, "first.jsonl")
    site.deliver(numbered(0))
    site.make_format_1()
    config = 'connectors.near.url = "first.jsonl"\nconnectors.far.url = "{}.jsonl"'
    (tmp_path / "headrace.toml").write_text(config.format("first"))
    bind_to("near", numbered(1))
    (tmp_path / "headrace.toml").write_text(config.format("second"))
    bind_to("far", numbered(2))
    bind_to("near", numbered(3))
    assert (tmp_path / "first.jsonl").read_text().split() == [f'{{"n":{n}}}' for n in range(4)]
    assert (tmp_path / "second.jsonl").read_text().split() == [f'{{"n":{n}}}' for n in range(3)]


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("postgresql://me:a@h/db?sslpassword=a", "postgres://me:b@h/db?password=b", True),
        ("postgresql://me@h/db", "postgresql://me@h/other", False),
        ("postgresql://me@h/db", "postgresql://you@h/db", False),
        ("postgresql:///db?host=a", "postgresql:///db?host=b", False),
        ("nats://token@a,nats://me:word@b", "nats://a,b", True),
        ("mqtt://token@a", "mqtt://me:word@a", True),
        ("mqtt://a", "nats://a", False),
    ],
)
def test_an_address_depends_on_where_the_data_is_and_on_no_credential(
    tmp_path, one, other, is_same
):
    first, second = (Connector(ConnectorConfig(url), tmp_path).address for url in (one, other))
    assert (first == second) == is_same


def test_applying_a_document_again_binds_a_sink_which_reports_what_has_expired(tmp_path):
    async def scenario(session):
        node = session.node
        head = node.engine.log["out"].head
        await session.deliver(numbered(0, 1))
        node.streams.connectors.untie("out")
        await session.publish(numbered(2, 3, 4))
        while head.start_offset < 5:
            await asyncio.sleep(1)
        assert (await node.apply("d", site.document, dry_run=True))["action"] == "changed"
        assert node.streams.connectors.listing() == []
        assert (await node.apply("d", site.document))["action"] == "changed"
        await session.deliver(numbered(5))
        assert (await node.apply("d", site.document))["action"] == "unchanged"
        (incident,) = node.engine.incidents
        node.engine.incidents.close(incident.id)
        return incident

    async def bind_a_new_sink(session):
        await session.node.apply("d", binding_document(out='sink="new"'))
        await session.deliver()
        return session.incidents

    site = Site(tmp_path, "out.jsonl")
    site.document = binding_document(out='sink="far" retain="1s"')
    incident = site(scenario)
    assert incident.name == "headrace.sink-gap"
    assert "skipped the offsets 2 to 4" in incident.message
    assert (tmp_path / "out.jsonl").read_text().split() == [f'{{"n":{n}}}' for n in (0, 1, 5)]
    (tmp_path / "headrace.toml").write_text(
        'connectors.far.url = "out.jsonl"\nconnectors.new.url = "new.jsonl"'
    )
    assert site(bind_a_new_sink) == []


def test_a_source_that_is_renamed_while_it_stores_a_batch_does_not_store_it_again(
    tmp_path, monkeypatch
):
    async def scenario(session):
        node = session.node
        stream_writer = node.streams.stream_writer("in")
        store = stream_writer._store

        async def rename_and_store(group):
            monkeypatch.undo()
            renamed = ConnectorBinding("in", "source", "near", "in")
            node.catalog.declare("d", Declarations(bindings=[renamed]))
            await asyncio.sleep(0.3)
            return await store(group)

        monkeypatch.setattr(stream_writer, "_store", rename_and_store)
        await node.apply("d", binding_document(**{"in": 'source="far"'}))
        await session.wait_for(lambda: session.sink["connector"] == "near")
        await session.wait_for(lambda: session.sink["state"] == "ok")
        await asyncio.to_thread(nats.send, "in", messages(1, 2))
        stream = node.engine.log["in"]
        await session.wait_for(lambda: stream.head.end_offset >= 2)
        return [n for part in await stream.read_all(0, 2) for n in part["n"].to_pylist()]

    with closing(Nats()) as nats:
        nats.prepare("in")
        nats.send("in", messages(1))
        site = Site(tmp_path, nats.url)
        site.document = binding_document(other="")
        config = f'connectors.far.url = "{nats.url}"\nconnectors.near.url = "{nats.url}"'
        (tmp_path / "headrace.toml").write_text(config)
        assert site(scenario) == [0, 1]
