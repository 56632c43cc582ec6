"""The Kafka sink. Each event is a message, with its id in the header `headrace-id`."""

from functools import partial
from typing import NamedTuple

from confluent_kafka import KafkaError, KafkaException, Producer

from headrace_services.connectors.context import BATCH_MESSAGES
from headrace_services.connectors.kafka.client import WAIT_S, connected, settings
from headrace_services.connectors.sink_context import SinkTaskContext, row_ids

_PERMANENT_ERRORS = (
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.INVALID_RECORD,
    KafkaError._QUEUE_FULL,
)


class _Record(NamedTuple):
    """An event as a Kafka message."""

    offset: int
    id: str
    key: str
    payload: bytes


async def sink(context: SinkTaskContext) -> None:
    """Produce the stream's events to the topic."""
    config = settings(context, {"enable.idempotence": True, "message.timeout.ms": 20_000})
    async with connected(Producer, config) as connection:
        producer = connection.client
        await connection.call(producer.list_topics, context.target, WAIT_S)
        context.connected()
        async for first, table in context.batches(BATCH_MESSAGES):
            rows = zip(row_ids(table), await context.messages(table), strict=True)
            records = []
            for offset, (row_id, payload) in enumerate(rows, first):
                event_id = context.event_id(offset)
                # A row's revisions share a key, and so a partition, where they stay in order.
                # Any other event has a key of its own, as a compacted topic demands.
                records.append(_Record(offset, event_id, row_id or event_id, payload))
            refused = await connection.call(_deliver, producer, context.target, records)
            for offset, error in sorted(refused.items()):
                context.refuse(offset, records[offset - first].payload, error.str())


def _deliver(producer: Producer, topic: str, records: list[_Record]) -> dict[int, KafkaError]:
    """Deliver records, and return the errors, by offset, of any that the broker will never accept.

    Raises `KafkaException` for an error that a retry may cure.
    """
    errors = _send(producer, topic, records)
    for error in errors.values():
        if error.code() not in _PERMANENT_ERRORS:
            raise KafkaException(error)
    if len(records) == 1 or not errors:
        return errors
    # A broker refuses a whole batch for its size, or for one record, and librdkafka does not
    # split it. A row's later revisions go again too, so that its last one stays the last.
    retries = []
    keys = set()
    for record in records:
        if record.offset in errors or record.key in keys:
            retries.append(record)
            keys.add(record.key)
    half = len(retries) // 2
    return _deliver(producer, topic, retries[:half]) | _deliver(producer, topic, retries[half:])


def _send(producer: Producer, topic: str, records: list[_Record]) -> dict[int, KafkaError]:
    """Produce the records once, wait for their acknowledgements, and return the errors by offset."""
    errors: dict[int, KafkaError] = {}

    def on_delivery(offset: int, error: KafkaError | None, message: object) -> None:
        if error:
            errors[offset] = error

    for offset, event_id, key, payload in records:
        while True:
            try:
                producer.produce(
                    topic,
                    payload,
                    key,
                    headers={"headrace-id": event_id},
                    on_delivery=partial(on_delivery, offset),
                )
            except KafkaException as error:
                errors[offset] = error.args[0]
            except BufferError:
                if len(producer):
                    producer.flush()
                    continue
                reason = "it is larger than queue.buffering.max.kbytes"
                errors[offset] = KafkaError(KafkaError._QUEUE_FULL, reason)
            break
    producer.flush()
    return errors
