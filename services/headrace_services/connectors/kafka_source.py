"""The Kafka source. It stores each partition's offset with its events, and so takes each message once.

Every partition is ours: the consumer group serves only to show others how far we are. librdkafka
is never allowed to reset an offset. When the broker refuses one, or the topic changes, the consumer
is closed, and the next one begins by comparing the stored offsets with what the broker holds.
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
from headrace_services.connectors.kafka_client import WAIT_S, Connection, connected, settings
from headrace_services.connectors.link import ConnectorError
from headrace_services.connectors.source_link import SourceLink

_POLL_S = 0.25
_LOOK_IDLE_S = 10.0
_LOOK_BUSY_S = 1.0
"""Messages are stored only if the topic was seen to be the same one this recently."""
_FETCH_MESSAGES = 30_000
_RESET = "auto.offset.reset"
_EARLIEST = ("earliest", "smallest", "beginning")
_LATEST = ("latest", "largest", "end")


class Identity(Struct, frozen=True):
    """Tells a topic from an earlier one of its name. An old broker may give neither id."""

    cluster_id: str | None
    topic_id: str | None

    def differs_from(self, other: "Identity") -> bool:
        pairs = (self.cluster_id, other.cluster_id), (self.topic_id, other.topic_id)
        return any(ours and theirs and ours != theirs for ours, theirs in pairs)


class _Topic(NamedTuple):
    identity: Identity
    partitions: frozenset[int]


class _Fetched(NamedTuple):
    payloads: list[bytes]
    offsets: dict[int, int]
    """By partition: the offset after these."""
    errors: list[Message]


class _Reader:
    """One consumer's calls. They block, and belong on its thread."""

    def __init__(self, consumer: Consumer, config: dict[str, Any], topic: str) -> None:
        self._consumer = consumer
        self._config = config
        self._name = topic
        self._admin: AdminClient | None = None
        self._looked = 0.0

    def look(self) -> _Topic:
        self._looked = time.monotonic()
        cluster = self._consumer.list_topics(self._name, WAIT_S)
        topic = cluster.topics[self._name]
        if topic.error:
            raise KafkaException(topic.error)
        # librdkafka asks only a controller for a topic's id.
        topic_id = self._topic_id() if cluster.controller_id in cluster.brokers else None
        return _Topic(Identity(cluster.cluster_id, topic_id), frozenset(topic.partitions))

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
        """By partition: the offset at `OFFSET_BEGINNING` or at `OFFSET_END`."""
        asked = [TopicPartition(self._name, number, side) for number in topic.partitions]
        found = {}
        for answer in self._consumer.offsets_for_times(asked, WAIT_S):
            if answer.error:
                raise KafkaException(answer.error)
            found[answer.partition] = answer.offset
        return found

    def fetch(self, topic: _Topic) -> _Fetched | None:
        """The messages that have come, or None if the topic is no longer as it was."""
        # `consume` waits for a full batch, so it is asked only for what has come.
        first = self._consumer.poll(_POLL_S)
        messages = [] if first is None else [first, *self._consumer.consume(_FETCH_MESSAGES, 0)]
        is_due = time.monotonic() - self._looked >= (_LOOK_BUSY_S if messages else _LOOK_IDLE_S)
        if is_due and self.look() != topic:
            return None
        errors = list(filter(Message.error, messages))
        if errors:
            messages = [message for message in messages if not message.error()]
        # The consumer's position also passes transaction markers, which are not messages.
        reached = self._consumer.position(self._consumer.assignment())
        offsets = {at.partition: at.offset for at in reached if at.offset >= 0}
        return _Fetched(list(filter(None, map(Message.value, messages))), offsets, errors)


async def source(link: SourceLink) -> None:
    policy = str(link.options.get(_RESET, "earliest")).lower()
    if policy not in (*_EARLIEST, *_LATEST, "error"):
        raise ConnectorError(f"{_RESET} must be earliest, latest or error, and is {policy!r}")
    defaults = {
        "group.id": link.name,
        "enable.auto.commit": False,
        # The default of a second would leave it idle whenever its queue has once been full.
        "fetch.queue.backoff.ms": 10,
    }
    config = settings(link, defaults) | {_RESET: "error", "enable.partition.eof": False}
    refused: set[int] = set()
    while True:
        async with connected(Consumer, config) as connection:
            reader = _Reader(connection.client, config, link.target)
            try:
                topic = await connection.call(reader.look)
                oldest = await connection.call(reader.bounds, topic, OFFSET_BEGINNING)
                ends = await connection.call(reader.bounds, topic, OFFSET_END)
                _reconcile(link, policy, topic.identity, oldest, ends, refused)
                await link.engine.journal.durable()
                refused = await _consume(link, connection, reader, topic)
            finally:
                connection.call_later(reader.close)


def _stored_offsets(link: SourceLink) -> dict[int, int]:
    return dict(link.tree.get(SourceKey.POSITION, list) or ())


def _reconcile(
    link: SourceLink,
    policy: str,
    identity: Identity,
    oldest: dict[int, int],
    ends: dict[int, int],
    refused: set[int],
) -> None:
    """Store an offset for each partition that the broker can serve, and report what that costs.

    `refused` are the partitions whose stored offsets the broker has just refused.
    """
    offsets = _stored_offsets(link)
    earlier = link.tree.get(SourceKey.TOPIC_IDENTITY, Identity)
    if earlier is None and SourceKey.IS_NEW in link.tree.values:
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
        for number in sorted(oldest):
            starts[number], finding = _resume_at(
                offsets.get(number, 0), oldest[number], ends[number], number in refused, is_same
            )
            if finding and earlier is None and number not in offsets:
                # Format 1 has no offset for a partition from which it has read nothing.
                finding = (
                    f"no longer has the offsets 0 to {oldest[number] - 1}, none of which was read. "
                    "They may have gone before this source first started"
                )
            if finding:
                findings.append(f"partition {number} {finding}")
    if findings:
        known = f"in the Kafka topic {link.target!r}, {'; '.join(findings)}"
        if policy == "error":
            raise ConnectorError(f"{_RESET} is error, and otherwise: {known}")
        moves = [
            {"partition": number, "stored": offsets.get(number), "resumed": start}
            for number, start in starts.items()
            if start != offsets.get(number)
        ]
        where = f"{link.target} at {format_time(link.engine.now())}"
        link.report_gap(where, known, topic=link.target, partitions=moves)
    link.tree.set(SourceKey.TOPIC_IDENTITY, identity)
    link.tree.set(SourceKey.POSITION, list(starts.items()))


def _resume_at(
    offset: int, oldest: int, end: int, is_refused: bool, is_same_topic: bool
) -> tuple[int, str | None]:
    """Where to read a partition from, and what is known if that may miss or repeat messages."""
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
    link: SourceLink, connection: Connection[Consumer], reader: _Reader, topic: _Topic
) -> set[int]:
    """Store messages until the topic changes, or offsets are refused. Returns the partitions of those."""
    consumer = connection.client
    stored = _stored_offsets(link)

    def as_partitions() -> list[TopicPartition]:
        return [TopicPartition(link.target, number, offset) for number, offset in stored.items()]

    await connection.call(consumer.assign, as_partitions())
    link.report("")
    fetched = await connection.call(reader.fetch, topic)
    while fetched:
        # The next are fetched meanwhile. If that fails, these are stored all the same.
        coming = asyncio.ensure_future(connection.call(reader.fetch, topic))
        coming.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
        reached = stored | fetched.offsets
        if reached != stored:
            stored = reached
            note_offsets = partial(link.tree.set, SourceKey.POSITION, list(stored.items()))
            await link.store(fetched.payloads, note_offsets)
            consumer.commit(offsets=as_partitions(), asynchronous=True)
        if fetched.errors:
            return set(map(_refused_partition, fetched.errors))
        fetched = await coming
    return set()


def _refused_partition(message: Message) -> int:
    """The partition whose offset a message of error refuses. Raises any other error."""
    error = message.error()
    partition = message.partition()
    if error and error.code() == KafkaError._AUTO_OFFSET_RESET and partition is not None:
        return partition
    raise KafkaException(error)
