"""Kafka. A source stores each partition's offset with its events, and so takes each message once."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    KafkaError,
    KafkaException,
    Message,
    Producer,
    TopicPartition,
)

from headrace_services.connectors.link import BATCH_MESSAGES, ConnectorError, Link
from headrace_services.connectors.sink_link import SinkLink, row_ids
from headrace_services.connectors.source_link import SourceLink

_WAIT_S, _POLL_S, _LOOK_S = 5.0, 0.25, 10.0
_FETCH_MESSAGES = 30_000
_NEVER_TAKEN = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.INVALID_RECORD)


def _settings(link: Link, own: dict[str, Any]) -> dict[str, Any]:
    servers = link.url.partition("://")[2].strip("/")
    return {
        "bootstrap.servers": servers,
        "client.id": link.name,
        "log_level": 0,
        **own,
        **link.options,
    }


@asynccontextmanager
async def _thread(close: Callable[[], object]) -> AsyncIterator[Callable[..., Awaitable[Any]]]:
    """Makes calls on a thread of its own, so that a client is closed only after its last."""
    thread = ThreadPoolExecutor(1, "kafka")
    try:
        yield partial(asyncio.get_running_loop().run_in_executor, thread)
    except KafkaException as error:
        raise ConnectorError(error.args[0].str()) from None
    finally:
        thread.submit(close)
        thread.shutdown(wait=False)


async def source(link: SourceLink) -> None:
    own = {
        "group.id": link.name,
        "enable.auto.commit": False,
        "auto.offset.reset": "earliest",
        # The default of a second would leave it idle whenever its queue has once been full.
        "fetch.queue.backoff.ms": 10,
    }
    consumer, topic = Consumer(_settings(link, own)), link.target
    offsets: dict[int, int] = dict(link.place.get("position", list) or ())
    assigned: set[int] = set()

    def assign() -> None:
        """Every partition is ours: the group serves only to show others how far we are."""
        about = consumer.list_topics(topic, _WAIT_S).topics[topic]
        if about.error:
            raise KafkaException(about.error)
        if new := about.partitions.keys() - assigned:
            consumer.incremental_assign(
                [TopicPartition(topic, n, offsets.get(n, OFFSET_BEGINNING)) for n in new]
            )
            assigned.update(new)

    def fetch() -> tuple[list[bytes], dict[int, int]]:
        """Some messages, and the offsets after them."""
        # `consume` waits for a full batch, so it is asked only for what has come.
        if (first := consumer.poll(_POLL_S)) is None:
            return [], offsets
        messages = [first, *consumer.consume(_FETCH_MESSAGES, 0)]
        for error in filter(None, map(Message.error, messages)):
            raise KafkaException(error)
        places = consumer.position([TopicPartition(topic, number) for number in assigned])
        offsets.update({at.partition: at.offset for at in places if at.offset >= 0})
        return list(filter(None, map(Message.value, messages))), dict(offsets)

    async with _thread(consumer.close) as call:
        await call(assign)
        link.report("")
        looked, (payloads, reached) = time.monotonic(), await call(fetch)
        while True:
            if time.monotonic() - looked >= _LOOK_S:
                await call(assign)
                looked = time.monotonic()
            # The next are fetched meanwhile. If that fails, these are stored all the same.
            coming = asyncio.ensure_future(call(fetch))
            coming.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
            if payloads:
                await link.store(payloads, list(reached.items()))
                stored = [TopicPartition(topic, *at) for at in reached.items()]
                consumer.commit(offsets=stored, asynchronous=True)
            payloads, reached = await coming


async def sink(link: SinkLink) -> None:
    own = {"enable.idempotence": True, "message.timeout.ms": 20_000}
    producer = Producer(_settings(link, own))

    def send(offset: int, payloads: list[bytes], keys: list[str | None]) -> dict[int, KafkaError]:
        errors: dict[int, KafkaError] = {}

        def note(place: int, error: KafkaError | None, message: object = None) -> None:
            if error:
                errors[place] = error

        for place, (payload, key) in enumerate(zip(payloads, keys, strict=True)):
            headers = {"headrace-id": link.event_id(offset + place)}
            try:
                producer.produce(
                    link.target, payload, key, headers={**headers}, on_delivery=partial(note, place)
                )
            except KafkaException as error:
                note(place, error.args[0])
        producer.flush()
        for passing in (found for found in errors.values() if found.code() not in _NEVER_TAKEN):
            raise KafkaException(passing)
        # A broker refuses a whole batch for its size, or for one record, and librdkafka does not split it.
        for place in sorted(errors) if len(payloads) > 1 else ():
            del errors[place]
            note(place, send(offset + place, [payloads[place]], [keys[place]]).get(0))
        return errors

    async with _thread(producer.purge) as call:
        await call(producer.list_topics, link.target, _WAIT_S)
        link.connected()
        async for offset, table in link.batches(BATCH_MESSAGES):
            # A row's revisions share a key, and so a partition, where they stay in order.
            keys = row_ids(table)
            payloads = await link.messages(table)
            for place, error in (await call(send, offset, payloads, keys)).items():
                link.refuse(offset + place, payloads[place], error.str())
