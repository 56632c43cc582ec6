"""MQTT, at QoS 1 on a lasting session. A redelivery has nothing to tell it by, so it is stored again."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import unquote, urlsplit

from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.subscribeoptions import SubscribeOptions

from headrace_services.connectors.link import BATCH_MESSAGES, ConnectorError, Link

_SESSION_S, _KEEP_ALIVE_S = 7 * 86_400, 20
_SEND_ROWS = 2000
_HELD_MAX = 100_000
"""The server paces only what it sends at QoS 1."""


class _Session:
    """One connection. paho's thread calls back into it, and the event loop waits on it."""

    def __init__(self, link: Link, is_lasting: bool) -> None:
        self.is_5 = str(link.options.get("protocol", 5)) == "5"
        self.client = client = paho.Client(
            CallbackAPIVersion.VERSION2,
            str(link.options.get("client_id", link.name)) if is_lasting else link.name,
            None if self.is_5 else not is_lasting,
            protocol=paho.MQTTv5 if self.is_5 else paho.MQTTv311,
            reconnect_on_failure=False,
            manual_ack=True,
        )
        self.messages: deque[paho.MQTTMessage] = deque()
        self.answers = 0
        """To the connect, a subscribe and each publish."""
        self.room = threading.Event()
        self._loop, self._news, self._is_told = asyncio.get_running_loop(), asyncio.Event(), False
        self._trouble = ""
        client.on_message = self._take
        client.on_connect = lambda client, data, flags, code, more: self._answer(
            code, "the server refuses"
        )
        client.on_subscribe = lambda client, data, mid, codes, more: self._answer(
            codes[0], "cannot subscribe"
        )
        client.on_publish = lambda client, data, mid, code, more: self._answer(
            code, "cannot publish"
        )
        client.on_disconnect = self._lose

    def _tell(self) -> None:
        if not self._is_told:
            self._is_told = True
            self._loop.call_soon_threadsafe(self._news.set)

    def _take(self, client: paho.Client, data: object, message: paho.MQTTMessage) -> None:
        self.messages.append(message)
        self._tell()
        while len(self.messages) >= _HELD_MAX and not self._trouble:
            self.room.wait(0.1)
            self.room.clear()

    def _answer(self, code: Any, what: str) -> None:
        if code.is_failure:
            self._trouble = self._trouble or f"{what}: {code}"
        else:
            self.answers += 1
        self._tell()

    def _lose(
        self, client: paho.Client, data: object, flags: object, code: Any, more: object
    ) -> None:
        self._trouble = self._trouble or f"the connection was lost ({code})"
        self._tell()

    async def until(self, ready: Callable[[], object]) -> None:
        while True:
            self._news.clear()
            self._is_told = False
            if ready():
                return
            if self._trouble:
                raise ConnectorError(self._trouble)
            await self._news.wait()

    def close(self) -> None:
        self._trouble = "closed"
        self.client.disconnect()
        self.client.loop_stop()


@asynccontextmanager
async def _connected(link: Link, is_lasting: bool) -> AsyncIterator[_Session]:
    url, session = urlsplit(link.url), _Session(link, is_lasting)
    client, more = session.client, dict[str, Any]()
    if url.username:
        client.username_pw_set(unquote(url.username), url.password and unquote(url.password))
    if is_secure := url.scheme == "mqtts":
        files = (link.options.get(name) for name in ("ca_file", "cert_file", "key_file"))
        client.tls_set(*(str(path) if path else None for path in files))  # type: ignore[arg-type]
    if session.is_5 and is_lasting:
        wishes: Any = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
        wishes.SessionExpiryInterval, wishes.ReceiveMaximum = _SESSION_S, BATCH_MESSAGES
        more = {"clean_start": False, "properties": wishes}
    port = url.port or (8883 if is_secure else 1883)
    await asyncio.to_thread(client.connect, url.hostname or "", port, _KEEP_ALIVE_S, **more)
    client.loop_start()
    try:
        await session.until(lambda: session.answers)
        yield session
    finally:
        await asyncio.to_thread(session.close)


async def source(link: Link) -> None:
    async with _connected(link, is_lasting=True) as session:
        client, has_topics = session.client, bool({"+", "#"} & {*link.target})
        # A retained message would otherwise come again with each connection.
        once = SubscribeOptions(1, retainHandling=SubscribeOptions.RETAIN_SEND_IF_NEW_SUB)
        client.subscribe(link.target, options=once) if session.is_5 else client.subscribe(
            link.target, 1
        )
        await session.until(lambda: session.answers > 1 or session.messages)
        link.report("")
        while True:
            await session.until(lambda: session.messages)
            batch = [
                session.messages.popleft()
                for _ in range(min(len(session.messages), BATCH_MESSAGES))
            ]
            session.room.set()
            await link.store(
                [bytes(m.payload) for m in batch],
                topics=[m.topic for m in batch] if has_topics else (),
            )
            for message in batch:
                client.ack(message.mid, message.qos)


async def sink(link: Link) -> None:
    async with _connected(link, is_lasting=False) as session:
        link.report("")
        async for _, table in link.batches(_SEND_ROWS):
            due = session.answers + table.num_rows
            for payload in await link.messages(table):
                session.client.publish(link.target, payload, 1)
            await session.until(lambda: session.answers >= due)  # noqa: B023
