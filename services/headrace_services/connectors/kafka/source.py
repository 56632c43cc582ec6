"""The Kafka source. It commits each partition's offset with its events, so it is exactly-once.

The consumer is assigned every partition. The consumer group serves only to show the lag to other
tools. librdkafka is never allowed to reset an offset. When the broker refuses an offset, or the
topic changes, the consumer is closed, and the next consumer begins by comparing the stored offsets
with what the broker holds (see `_reconcile`).
"""

import asyncio
import time
from functools import partial
from typing import Any, NamedTuple

from confluent_kafka import (
    OFFSET_BEGINNING,
    OFFSET_END,
    Consumer,
    KafkaError,
    KafkaException,
    Message,
    TopicCollection,
    TopicPartition,
    Uuid,
)
from confluent_kafka.admin import AdminClient
from msgspec import Struct

from headrace_dscl.values import format_time
from headrace_engine.storage.keys import SourceKey
from headrace_services.connectors.context import ConnectorError
from headrace_services.connectors.kafka.client import WAIT_S, Connection, connected, settings
from headrace_services.connectors.source_context import SourceTaskContext

_POLL_S = 0.25
_CHECK_IDLE_S = 10.0
_CHECK_BUSY_S = 1.0
"""Messages are stored only if the topic's identity was checked at most this long ago."""
_FETCH_MESSAGES = 30_000
_PREFETCH_BYTES_MAX = 16 * 2**20
_RESET = "auto.offset.reset"
_EARLIEST = ("earliest", "smallest", "beginning")
_LATEST = ("latest", "largest", "end")


class TopicIdentity(Struct, frozen=True):
    """Distinguishes a topic from an earlier topic of the same name. Old brokers may give no ids."""

    cluster_id: str | None
    topic_id: str | None

    def differs_from(self, other: TopicIdentity) -> bool:
        """Return whether an id that both identities have differs."""
        pairs = (self.cluster_id, other.cluster_id), (self.topic_id, other.topic_id)
        return any(ours and theirs and ours != theirs for ours, theirs in pairs)


class _Topic(NamedTuple):
    """A topic's metadata. The consumer is restarted when this changes."""

    identity: TopicIdentity
    partitions: frozenset[int]


class _Fetched(NamedTuple):
    """The result of one fetch."""

    payloads: list[bytes]
    offsets: dict[int, int]
    """The next offset to read in each partition, after these payloads."""
    errors: list[Message]


class _Reader:
    """The blocking calls of one consumer, which must run on the connection's thread."""

    def __init__(self, consumer: Consumer, config: dict[str, Any], topic: str) -> None:
        self._consumer = consumer
        self._config = config
        self._name = topic
        self._admin: AdminClient | None = None
        self._described_at = 0.0

    def describe_topic(self) -> _Topic:
        self._described_at = time.monotonic()
        cluster = self._consumer.list_topics(self._name, WAIT_S)
        topic = cluster.topics[self._name]
        if topic.error:
            raise KafkaException(topic.error)
        # librdkafka asks only a controller for a topic's id.
        topic_id = self._topic_id() if cluster.controller_id in cluster.brokers else None
        return _Topic(TopicIdentity(cluster.cluster_id, topic_id), frozenset(topic.partitions))

    def _topic_id(self) -> str | None:
        if self._admin is None:
            self._admin = AdminClient(self._config)
        asked = self._admin.describe_topics(TopicCollection([self._name]), request_timeout=WAIT_S)
        topic_id = str(asked[self._name].result().topic_id)
        self._admin.poll(0)
        return None if topic_id == str(Uuid(0, 0)) else topic_id

    def close(self) -> None:
        self._admin = None  # It has no `close`, and dropping it waits for its threads.

    def bounds(self, topic: _Topic, side: int) -> dict[int, int]:
        """Return each partition's offset at `side`, which is `OFFSET_BEGINNING` or `OFFSET_END`."""
        asked = [TopicPartition(self._name, partition, side) for partition in topic.partitions]
        found = {}
        for answer in self._consumer.offsets_for_times(asked, WAIT_S):
            if answer.error:
                raise KafkaException(answer.error)
            found[answer.partition] = answer.offset
        return found

    def fetch(self, topic: _Topic) -> _Fetched | None:
        """Return the messages that have arrived, or None if the topic's metadata has changed."""
        # `consume` waits for a full batch, so it is asked only for what has come.
        first = self._consumer.poll(_POLL_S)
        messages = [] if first is None else [first, *self._consumer.consume(_FETCH_MESSAGES, 0)]
        interval_s = _CHECK_BUSY_S if messages else _CHECK_IDLE_S
        is_due = time.monotonic() - self._described_at >= interval_s
        if is_due and self.describe_topic() != topic:
            return None
        errors = list(filter(Message.error, messages))
        if errors:
            messages = [message for message in messages if not message.error()]
        # The consumer's position also passes transaction markers, which are not messages.
        reached = self._consumer.position(self._consumer.assignment())
        offsets = {at.partition: at.offset for at in reached if at.offset >= 0}
        payloads = list(filter(None, map(Message.value, messages)))
        return _Fetched(payloads, offsets, errors)


async def source(context: SourceTaskContext) -> None:
    """Consume the topic, with a new consumer each time that the offsets need reconciling."""
    policy = str(context.options.get(_RESET, "earliest")).lower()
    if policy not in (*_EARLIEST, *_LATEST, "error"):
        raise ConnectorError(f"{_RESET} must be earliest, latest or error, and is {policy!r}")
    defaults = {
        "group.id": context.name,
        "enable.auto.commit": False,
        # The default of a second would leave it idle whenever its queue has once been full.
        "fetch.queue.backoff.ms": 10,
        # This also bounds a fetch, and each of the two batches that the source holds.
        "queued.max.messages.kbytes": _PREFETCH_BYTES_MAX >> 10,
    }
    config = settings(context, defaults) | {_RESET: "error", "enable.partition.eof": False}
    refused: set[int] = set()
    while True:
        async with connected(Consumer, config) as connection:
            reader = _Reader(connection.client, config, context.target)
            try:
                topic = await connection.call(reader.describe_topic)
                oldest = await connection.call(reader.bounds, topic, OFFSET_BEGINNING)
                ends = await connection.call(reader.bounds, topic, OFFSET_END)
                _reconcile(context, policy, topic.identity, oldest, ends, refused)
                await context.engine.journal.durable()
                refused = await _consume(context, connection, reader, topic)
            finally:
                connection.call_later(reader.close)


def _stored_offsets(context: SourceTaskContext) -> dict[int, int]:
    return dict(context.tree.get(SourceKey.POSITION, list) or ())


def _reconcile(
    context: SourceTaskContext,
    policy: str,
    identity: TopicIdentity,
    oldest: dict[int, int],
    ends: dict[int, int],
    refused: set[int],
) -> None:
    """Store for each partition an offset that the broker can serve, and report any gap.

    `policy` is the value of `auto.offset.reset`. `refused` holds the partitions whose stored
    offsets the broker has just refused.
    """
    offsets = _stored_offsets(context)
    earlier = context.tree.get(SourceKey.TOPIC_IDENTITY, TopicIdentity)
    if earlier is None and SourceKey.IS_NEW in context.tree.values:
        offsets = ends if policy in _LATEST else oldest
    findings = []
    if (earlier and earlier.differs_from(identity)) or offsets.keys() - oldest.keys():
        findings.append(
            "it was made anew, or is on another cluster. What was unread in the old one is gone, "
            "and the new one is read from its start"
        )
        starts = oldest
    else:
        is_same = bool(earlier and earlier.topic_id and identity.topic_id)
        starts = {}
        for partition in sorted(oldest):
            starts[partition], finding = _resume_at(
                offsets.get(partition, 0),
                oldest[partition],
                ends[partition],
                partition in refused,
                is_same,
            )
            if finding and earlier is None and partition not in offsets:
                # Format 1 has no offset for a partition from which it has read nothing.
                finding = (
                    f"no longer has the offsets 0 to {oldest[partition] - 1}, none of which was read. "
                    "They may have gone before this source first started"
                )
            if finding:
                findings.append(f"partition {partition} {finding}")
    if findings:
        description = f"in the Kafka topic {context.target!r}, {'; '.join(findings)}"
        if policy == "error":
            raise ConnectorError(f"{_RESET} is error, and otherwise: {description}")
        moves = [
            {"partition": partition, "stored": offsets.get(partition), "resumed": start}
            for partition, start in starts.items()
            if start != offsets.get(partition)
        ]
        where = f"{context.target} at {format_time(context.engine.now())}"
        context.report_gap(where, description, topic=context.target, partitions=moves)
    context.tree.set(SourceKey.TOPIC_IDENTITY, identity)
    context.tree.set(SourceKey.POSITION, list(starts.items()))


def _resume_at(
    offset: int, oldest: int, end: int, is_refused: bool, is_same_topic: bool
) -> tuple[int, str | None]:
    """Return the offset to read a partition from, and a description of the gap if there is one."""
    if offset < oldest:
        return oldest, f"lost the offsets {offset} to {oldest - 1} before they were read"
    if not is_refused:
        return offset, None
    if not is_same_topic:
        return oldest, (
            f"no longer has the offset {offset}, so it was truncated or made anew, "
            "and is read again from its start"
        )
    resumed = min(offset, end)
    return resumed, (
        f"was truncated below the offset {offset}, and is read from {resumed}: "
        "what was written below that since then is missed"
    )


async def _consume(
    context: SourceTaskContext, connection: Connection[Consumer], reader: _Reader, topic: _Topic
) -> set[int]:
    """Store messages until the topic changes or the broker refuses an offset.

    Returns the partitions whose offsets were refused.
    """
    consumer = connection.client
    stored = _stored_offsets(context)

    def as_partitions() -> list[TopicPartition]:
        return [
            TopicPartition(context.target, partition, offset)
            for partition, offset in stored.items()
        ]

    await connection.call(consumer.assign, as_partitions())
    context.report("")
    fetched = await connection.call(reader.fetch, topic)
    while fetched:
        # Fetch the next batch while this one is stored. A failed fetch does not stop the store.
        prefetch = asyncio.ensure_future(connection.call(reader.fetch, topic))
        prefetch.add_done_callback(_retrieve_exception)
        reached = stored | fetched.offsets
        if reached != stored:
            stored = reached
            store_offsets = partial(context.tree.set, SourceKey.POSITION, list(stored.items()))
            await context.store(fetched.payloads, store_offsets)
            consumer.commit(offsets=as_partitions(), asynchronous=True)
        if fetched.errors:
            return set(map(_refused_partition, fetched.errors))
        fetched = await prefetch
    return set()


def _retrieve_exception(future: asyncio.Future[Any]) -> None:
    """Keep asyncio from logging the exception of a future that may never be awaited."""
    if not future.cancelled():
        future.exception()


def _refused_partition(message: Message) -> int:
    """Return the partition whose offset an error message refuses. Raise any other error."""
    error = message.error()
    partition = message.partition()
    if error and error.code() == KafkaError._AUTO_OFFSET_RESET and partition is not None:
        return partition
    raise KafkaException(error)
