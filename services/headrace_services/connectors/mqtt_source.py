"""The MQTT source, at QoS 1 on a lasting session.

MQTT has no offsets. A message is acknowledged once it is stored, and what the server holds for us
meanwhile is in its session. So a gap shows only in what has become of that session.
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
from headrace_services.connectors.link import ConnectorError
from headrace_services.connectors.mqtt_client import Connection, connected
from headrace_services.connectors.source_link import SourceLink

_FAREWELL_S = 1.0


class Session(Struct):
    """What is known of a client id's session on the server. With `client_id`, it outlasts a tie."""

    topics: list[str]
    """Those that it may be subscribed to."""
    last_stored: tuple[int, int] | None = None
    """The packet id and the payload's checksum of the last message stored at QoS 1."""
    has_qos_0: bool = False
    """Messages came at QoS 0 over the last connection that brought any."""
    restored_at: float | None = None
    """The link's, at the last connection."""


def _fingerprint(message: paho.MQTTMessage) -> tuple[int, int]:
    return message.mid, crc32(message.payload)


async def source(link: SourceLink) -> None:
    client_id = str(link.options.get("client_id", link.name)).replace("{stream}", link.stream.name)
    subscriber = _Subscriber(link, client_id)
    async with connected(link, client_id, is_lasting=True) as connection:
        await subscriber.subscribe(connection)
        link.report("")
        while True:
            await connection.wait_for(lambda: connection.messages)
            await link.room()
            storing = asyncio.create_task(subscriber.store(connection))
            try:
                await asyncio.shield(storing)
            except asyncio.CancelledError:
                # What is stored but not acknowledged would come again after the restart.
                with suppress(Exception):
                    await asyncio.wait_for(storing, _FAREWELL_S)
                raise


class _Subscriber:
    """A source's work over one connection."""

    def __init__(self, link: SourceLink, client_id: str) -> None:
        self._link = link
        self._client_id = client_id
        self._sessions = link.shared.child(ConnectorKey.MQTT_SESSIONS)
        session = self._sessions.get(client_id, Session)
        if session is None and SourceKey.IS_NEW not in link.tree.values:
            # Format 1 kept no record. A source that has brought no event may never have connected.
            if not link.stream.head.size:
                link.tree.set(SourceKey.IS_NEW, True)
            session = Session([link.target])
            self._sessions.set(client_id, session)
        self._is_new = SourceKey.IS_NEW in link.tree.values
        self._session = session or Session([])
        self._awaited = self._session.last_stored
        """If the server sends this again, then all that it sent before has been stored twice."""
        self._redelivered = 0
        self._has_qos_0 = False
        self._skips_retained = False
        topic_filter = link.target
        if topic_filter.startswith("$share/"):
            topic_filter = topic_filter.split("/", 2)[-1]
        topic_filter = topic_filter.removeprefix("$queue/")
        self._is_ours = lru_cache(2**14)(partial(paho.topic_matches_sub, topic_filter))

    def _save(self) -> None:
        self._sessions.set(self._client_id, self._session)

    def _report(self, known: str, where: str = "") -> None:
        where = where or format_time(self._link.engine.now())
        self._link.report_gap(
            f"{self._client_id}: {where}", known, client_id=self._client_id, topic=self._link.target
        )

    def _check_session(self, is_resumed: bool) -> None:
        """Report what the time without a connection has cost."""
        topic = self._link.target
        if self._is_new:
            return
        if not is_resumed:
            self._report(
                f"the MQTT server no longer had the session of {self._client_id!r}, so what was "
                f"published to {topic!r} since the last connection is gone"
            )
        elif self._link.restored_at != self._session.restored_at:
            self._report(
                f"this store was restored from a backup, and the MQTT server does not send again "
                f"what was acknowledged on {topic!r} after that was made"
            )
        elif topic not in self._session.topics:
            self._report(
                f"the MQTT session of {self._client_id!r} was subscribed to another topic for a "
                f"time, and what was published to {topic!r} meanwhile is gone"
            )
        elif self._session.has_qos_0:
            self._report(
                f"{topic!r} is published to at QoS 0, and an MQTT server need not hold such "
                "messages while there is no connection",
                "QoS 0",
            )

    async def subscribe(self, connection: Connection) -> None:
        link = self._link
        session = self._session
        client = connection.client
        self._check_session(connection.is_resumed)
        if not connection.is_resumed:
            session.topics = []
            session.last_stored = self._awaited = None
        was_subscribed = link.target in session.topics and not self._is_new
        stale = [topic for topic in session.topics if topic != link.target]
        session.topics = [*stale, link.target]
        session.restored_at = link.restored_at
        self._save()
        await link.engine.journal.durable()
        # A retained message would otherwise come again with each connection.
        if connection.is_5:
            once = SubscribeOptions(1, retainHandling=SubscribeOptions.RETAIN_SEND_IF_NEW_SUB)
            _, packet_id = client.subscribe(link.target, options=once)
        else:
            _, packet_id = client.subscribe(link.target, 1)
            self._skips_retained = was_subscribed
        if stale:
            client.unsubscribe(stale)
        await connection.wait_for(
            lambda: len(connection.answers) > bool(stale) or connection.is_full
        )
        code = connection.answers.get(packet_id or 0)
        if code is not None and code.is_failure:
            raise ConnectorError(f"cannot subscribe: {code}")
        if not connection.is_full:
            session.topics = [link.target]
            self._save()
        link.tree.drop(SourceKey.IS_NEW)

    async def store(self, connection: Connection) -> None:
        """Store the messages that have come, and acknowledge them."""
        link = self._link
        batch = connection.take()
        new = batch
        if self._skips_retained:
            new = [message for message in new if not message.retain]
        if "client_id" in link.options:  # Its session may hold messages of an earlier topic.
            new = [message for message in new if self._is_ours(message.topic)]
        to_acknowledge = [message for message in batch if message.qos]

        def commit() -> None:
            self._check_repeats(to_acknowledge)
            if len(to_acknowledge) < len(batch):
                self._has_qos_0 |= any(not (message.qos or message.retain) for message in new)
            self._session.has_qos_0 = self._has_qos_0
            if to_acknowledge:
                self._session.last_stored = _fingerprint(to_acknowledge[-1])
            self._save()

        topics = [message.topic for message in new] if {"+", "#"} & {*link.target} else ()
        await link.store([bytes(message.payload) for message in new], commit, topics)
        for message in to_acknowledge:
            connection.client.ack(message.mid, message.qos)

    def _check_repeats(self, messages: list[paho.MQTTMessage]) -> None:
        """A server first sends again, in order and marked, all that it has not had acknowledged."""
        for message in messages:
            if self._awaited is None or not message.dup:
                self._awaited = None
                return
            self._redelivered += 1
            if _fingerprint(message) == self._awaited:
                self._awaited = None
                self._report(
                    f"the MQTT server had no acknowledgement for {self._redelivered:,} stored "
                    "messages, which came again and are stored twice"
                )
