"""The MQTT source, which subscribes at QoS 1 with a persistent session.

MQTT has no offsets. The source acknowledges a message once it is durable, and the server keeps
unacknowledged messages in the session. Delivery is therefore at least once, and the source can
detect a gap only from what has happened to the session.
"""

import asyncio
from contextlib import suppress
from functools import lru_cache, partial
from zlib import crc32

from msgspec import Struct
from paho.mqtt import client as paho
from paho.mqtt.subscribeoptions import SubscribeOptions

from headrace_dscl.values import format_time
from headrace_engine.storage.keys import ConnectorKey, SourceKey
from headrace_services.connectors.context import ConnectorError
from headrace_services.connectors.mqtt.client import Connection, connected
from headrace_services.connectors.source_context import SourceTaskContext

_SHUTDOWN_GRACE_S = 1.0


class Session(Struct):
    """The stored record of a session on the server. With `client_id`, it outlives the binding."""

    topics: list[str]
    """The topics that the session may be subscribed to."""
    last_stored: tuple[int, int] | None = None
    """The packet id and the payload's checksum of the last message stored at QoS 1."""
    has_qos_0: bool = False
    """Whether messages arrived at QoS 0 over the last connection that delivered any messages."""
    restored_at: float | None = None
    """The context's `restored_at` at the time of the last connection."""


def _fingerprint(message: paho.MQTTMessage) -> tuple[int, int]:
    return message.mid, crc32(message.payload)


async def source(context: SourceTaskContext) -> None:
    """Store the messages of the topic, and acknowledge them."""
    client_id = str(context.options.get("client_id", context.name)).replace(
        "{stream}", context.stream.name
    )
    subscriber = _Subscriber(context, client_id)
    async with connected(context, client_id, is_persistent=True) as connection:
        await subscriber.subscribe(connection)
        context.report("")
        while True:
            await connection.wait_for(lambda: connection.messages)
            await context.wait_for_room()
            storing = asyncio.create_task(subscriber.store(connection))
            try:
                await asyncio.shield(storing)
            except asyncio.CancelledError:
                # What is stored but not acknowledged would come again after the restart.
                with suppress(Exception):
                    await asyncio.wait_for(storing, _SHUTDOWN_GRACE_S)
                raise


class _Subscriber:
    """The subscription of one connection: it stores messages, and detects gaps and repeats."""

    def __init__(self, context: SourceTaskContext, client_id: str) -> None:
        self._context = context
        self._client_id = client_id
        self._sessions = context.shared.child(ConnectorKey.MQTT_SESSIONS)
        session = self._sessions.get(client_id, Session)
        if session is None and SourceKey.IS_NEW not in context.tree.values:
            # Format 1 kept no record. A source that has brought no event may never have connected.
            if not context.stream.head.end_offset:
                context.tree.set(SourceKey.IS_NEW, True)
            session = Session([context.target])
            self._sessions.set(client_id, session)
        self._is_new = SourceKey.IS_NEW in context.tree.values
        self._session = session or Session([])
        self._last_stored_before = self._session.last_stored
        """If the server redelivers this message, its earlier redeliveries were duplicates too."""
        self._redelivered = 0
        self._has_qos_0 = False
        self._skips_retained = False
        topic_filter = context.target
        if topic_filter.startswith("$share/"):
            topic_filter = topic_filter.split("/", 2)[-1]
        topic_filter = topic_filter.removeprefix("$queue/")
        self._matches_topic = lru_cache(2**14)(partial(paho.topic_matches_sub, topic_filter))

    def _save(self) -> None:
        self._sessions.set(self._client_id, self._session)

    def _report_gap(self, description: str, where: str = "") -> None:
        where = where or format_time(self._context.engine.now())
        self._context.report_gap(
            f"{self._client_id}: {where}",
            description,
            client_id=self._client_id,
            topic=self._context.target,
        )

    def _check_session(self, is_resumed: bool) -> None:
        """Report a gap if messages may have been lost since the last connection."""
        topic = self._context.target
        if self._is_new:
            return
        if not is_resumed:
            self._report_gap(
                f"the MQTT server no longer had the session of {self._client_id!r}, so what was "
                f"published to {topic!r} since the last connection is gone"
            )
        elif self._context.restored_at != self._session.restored_at:
            self._report_gap(
                f"this store was restored from a backup, and the MQTT server does not send again "
                f"what was acknowledged on {topic!r} after that was made"
            )
        elif topic not in self._session.topics:
            self._report_gap(
                f"the MQTT session of {self._client_id!r} was subscribed to another topic for a "
                f"time, and what was published to {topic!r} meanwhile is gone"
            )
        elif self._session.has_qos_0:
            self._report_gap(
                f"{topic!r} is published to at QoS 0, and an MQTT server need not hold such "
                "messages while there is no connection",
                "QoS 0",
            )

    async def subscribe(self, connection: Connection) -> None:
        """Subscribe to the target, and unsubscribe the session from any earlier topics."""
        context = self._context
        session = self._session
        client = connection.client
        self._check_session(connection.is_resumed)
        if not connection.is_resumed:
            session.topics = []
            session.last_stored = self._last_stored_before = None
        was_subscribed = context.target in session.topics and not self._is_new
        stale = [topic for topic in session.topics if topic != context.target]
        session.topics = [*stale, context.target]
        session.restored_at = context.restored_at
        self._save()
        await context.engine.journal.durable()
        # A retained message would otherwise come again with each connection.
        if connection.is_v5:
            once = SubscribeOptions(1, retainHandling=SubscribeOptions.RETAIN_SEND_IF_NEW_SUB)
            _, packet_id = client.subscribe(context.target, options=once)
        else:
            _, packet_id = client.subscribe(context.target, 1)
            self._skips_retained = was_subscribed
        if stale:
            client.unsubscribe(stale)
        expected_acks = 2 if stale else 1
        await connection.wait_for(
            lambda: len(connection.acks) >= expected_acks or connection.is_full
        )
        code = connection.acks.get(packet_id or 0)
        if code is not None and code.is_failure:
            raise ConnectorError(f"cannot subscribe: {code}")
        if not connection.is_full:
            session.topics = [context.target]
            self._save()
        context.tree.drop(SourceKey.IS_NEW)

    async def store(self, connection: Connection) -> None:
        """Store the messages that have come, and acknowledge them."""
        context = self._context
        batch = connection.take()
        new = batch
        if self._skips_retained:
            new = [message for message in new if not message.retain]
        if "client_id" in context.options:  # Its session may hold messages of an earlier topic.
            new = [message for message in new if self._matches_topic(message.topic)]
        to_acknowledge = [message for message in batch if message.qos]

        def commit() -> None:
            self._check_repeats(to_acknowledge)
            if len(to_acknowledge) < len(batch):
                self._has_qos_0 |= any(not (message.qos or message.retain) for message in new)
            self._session.has_qos_0 = self._has_qos_0
            if to_acknowledge:
                self._session.last_stored = _fingerprint(to_acknowledge[-1])
            self._save()

        has_wildcard = "+" in context.target or "#" in context.target
        topics = [message.topic for message in new] if has_wildcard else []
        await context.store([bytes(message.payload) for message in new], commit, topics)
        for message in to_acknowledge:
            connection.client.ack(message.mid, message.qos)

    def _check_repeats(self, messages: list[paho.MQTTMessage]) -> None:
        """Report messages that are being stored for the second time.

        After a reconnection, a server first redelivers every unacknowledged message, in order and
        with the DUP flag.
        """
        for message in messages:
            if self._last_stored_before is None or not message.dup:
                self._last_stored_before = None
                return
            self._redelivered += 1
            if _fingerprint(message) == self._last_stored_before:
                self._last_stored_before = None
                self._report_gap(
                    f"the MQTT server had no acknowledgement for {self._redelivered:,} stored "
                    "messages, which came again and are stored twice"
                )
