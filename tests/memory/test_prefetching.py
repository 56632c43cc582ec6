"""While a source waits for memory, its client takes in a bounded amount, and nothing is lost."""

import asyncio
from contextlib import closing

import pytest

import headrace
from headrace_services.connectors.mqtt import client as mqtt_client
from headrace_services.connectors.nats import source as nats_source
from headrace_services.connectors.source_context import SourceTaskContext
from support.alerting import events_of
from support.brokers import Mosquitto, Nats
from support.memory import MIB, Gauge
from support.world import document

MESSAGES = [b'{"n":%d,"t":"%b"}' % (number, b"x" * 1000) for number in range(6)]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.mark.parametrize(("kind", "module"), [(Mosquitto, mqtt_client), (Nats, nats_source)])
async def test_a_source_buffers_a_bounded_number_of_bytes(tmp_path, monkeypatch, kind, module):
    gauge = Gauge(monkeypatch)
    monkeypatch.setattr(module, "_BUFFERED_BYTES_MAX", 3000)
    counts = []
    store = SourceTaskContext.store

    def counting(context, payloads, *more):
        counts.append(len(payloads))
        return store(context, payloads, *more)

    monkeypatch.setattr(SourceTaskContext, "store", counting)
    with closing(kind()) as far:
        await asyncio.to_thread(far.prepare, "t")
        (tmp_path / "headrace.toml").write_text(f'connectors.far.url = "{far.url}"')
        settings = headrace.Settings(tmp_path / "headrace.toml", memory_bytes=1024 * MIB)
        async with headrace.embed(tmp_path / "data", settings=settings) as node:
            declared = '<streams><stream name="t" source="far"/></streams>'
            await node.apply("reader", document("", more=declared))
            await until(lambda: node.streams.connectors.listing()[0]["state"] == "ok")
            await gauge.set(900)
            await asyncio.to_thread(far.send, "t", MESSAGES)
            stream = node.engine.log["t"]
            assert stream.head.end_offset == 0
            await gauge.set(100)
            await until(lambda: stream.head.end_offset == len(MESSAGES))
            assert [event["n"] for event in await events_of(node, "t")] == list(range(6))
    assert max(counts) <= 3
