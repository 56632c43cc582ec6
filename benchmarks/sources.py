"""Each source beside its bare client library, on a backlog. compare.py runs it: `sources.py READINGS`.

It needs the servers of scripts/install_servers.sh on the PATH.
"""

import asyncio
import itertools
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import confluent_kafka
import nats
import pyarrow.json
import uvloop
from paho.mqtt import client as paho
from paho.mqtt.properties import Properties

import headrace
from headrace import daemon
from server import HERE, row

sys.path.append(str(HERE.parent / "tests"))
from support.brokers import Kafka, Mosquitto, Nats

DOCUMENT = '<dscl name="d"><streams><stream name="in" source="far"/></streams><composition/></dscl>'


def ours(url, count, fill=None):
    """Events a second, from when the first is stored until the last is."""

    async def go(folder):
        (folder / "headrace.toml").write_text(f'connectors.far.url = "{url}"')
        async with headrace.embed(
            folder / "data", settings=headrace.Settings(folder / "headrace.toml")
        ) as node:
            if fill:  # MQTT keeps a backlog only for a session that it knows.
                await node.submit(DOCUMENT)
                await asyncio.sleep(1)
                node.streams.connectors.untie("in")
                await asyncio.to_thread(fill)
            await node.submit(DOCUMENT)
            head = (stream := node.engine.log["in"]).head
            while not head.end_offset:
                await asyncio.sleep(0.001)
            first, began = head.end_offset, time.perf_counter()
            while stream.head.end_offset < count:
                await asyncio.sleep(0.005)
            return (count - first) / (time.perf_counter() - began)

    with tempfile.TemporaryDirectory() as folder:
        return uvloop.run(go(Path(folder)))


class Tally:
    def __init__(self, total):
        self.total, self.count, self.first = total, 0, None

    def add(self, count):
        self.count += count
        if count and self.first is None:
            self.first, self.began = self.count, time.perf_counter()
        return self.count < self.total

    @property
    def rate(self):
        return (self.count - self.first) / (time.perf_counter() - self.began)


def bare_mqtt(far, tally):
    client, wishes = (
        paho.Client(paho.CallbackAPIVersion.VERSION2, "reader", protocol=paho.MQTTv5),
        Properties(1),
    )
    client.on_message = lambda *_: tally.add(1) or client.disconnect()
    wishes.ReceiveMaximum = 20_000
    client.connect("127.0.0.1", far.port, clean_start=False, properties=wishes)
    client.loop_forever()


def bare_nats(far, tally):
    async def go():
        async with await nats.connect(far.url) as client:
            config = nats.js.api.ConsumerConfig(ack_policy="all", max_ack_pending=-1)
            reader = await client.jetstream().pull_subscribe("in", "bare", config=config)
            while tally.add(len(batch := await reader.fetch(5000))):
                await batch[-1].ack()

    uvloop.run(go())


def bare_kafka(far, tally):
    reader = confluent_kafka.Consumer(
        {
            "bootstrap.servers": far.servers,
            "group.id": "bare",
            "fetch.queue.backoff.ms": 10,
            "log_level": 0,
        }
    )
    reader.assign([confluent_kafka.TopicPartition("in", number, 0) for number in range(4)])
    while tally.add(len([message.value() for message in reader.consume(20_000, 0.01)])):
        pass
    return reader


def compare(title, ours, bare):
    row(title, f"{round(ours, -3):,.0f} | {round(bare, -3):,.0f} | {ours / bare:.0%}")


if __name__ == "__main__":
    readings = Path(sys.argv[1])
    daemon.set_up()  # As `headrace serve` does.
    print("\n| Source | Headrace, events/s | Bare client | Share |\n| --- | --- | --- | --- |")
    for kind, bare, count in (
        (Mosquitto, bare_mqtt, 60_000),
        (Nats, bare_nats, 300_000),
        (Kafka, bare_kafka, 600_000),
    ):
        with readings.open("rb") as lines, closing(kind()) as far:
            payloads = [line.rstrip() for line in itertools.islice(lines, count)]
            far.prepare("in")
            if kind is not Mosquitto:
                far.send("in", payloads)
            rate = ours(
                far.url, count, partial(far.send, "in", payloads) if kind is Mosquitto else None
            )
            held = bare(far, tally := Tally(count))
            compare(kind.__name__, rate, tally.rate)
    began = time.perf_counter()
    count = sum(batch.num_rows for batch in pyarrow.json.open_json(readings))
    bare = count / (time.perf_counter() - began)
    compare("A followed file, beside pyarrow.json", ours(readings, count), bare)
