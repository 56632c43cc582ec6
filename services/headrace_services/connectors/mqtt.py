"""MQTT, at QoS 1 on a lasting session. A redelivery has nothing to tell it by, so it is stored again."""

import asyncio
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
from headrace_services.connectors.sink_link import SinkLink
from headrace_services.connectors.source_link import SourceLink

_SESSION_S, _KEEP_ALIVE_S = 7 * 86_400, 20
_SEND_ROWS, _HEADER_BYTES = 2000, 10
_READ_PACKETS = 500
_UNACKNOWLEDGED = 2000
"""With ten times as many, paho takes over twice as long for each."""
_HELD_MAX = 100_000
"""The server paces only what it sends at QoS 1."""


class _Session:
    """One connection, driven by the event loop: a thread of paho's would wait for the GIL at each packet."""

    def __init__(self, link: Link, is_lasting: bool) -> None:
        self.is_5 = str(link.options.get("protocol", 5)) == "5"
        self.client = client = paho.Client(
            CallbackAPIVersion.VERSION2,
            str(link.options.get("client_id", link.name)).replace("{stream}", link.stream.name)
            if is_lasting
            else link.name,
            None if self.is_5 else not is_lasting,
            protocol=paho.MQTTv5 if self.is_5 else paho.MQTTv311,
            reconnect_on_failure=False,
            manual_ack=True,
        )
        self.messages: deque[paho.MQTTMessage] = deque()
        self.packet_bytes_max, self.is_resumed = int(link.options.get("max_bytes", 2**28)), False
        self.in_flight_max = _SEND_ROWS
        self.answers = 0
        """To the connect, a subscribe and each publish."""
        self._loop, self._news = asyncio.get_running_loop(), asyncio.Event()
        self._trouble, self._socket, self._is_reading = "", -1, False
        client.on_message = lambda client, data, message: self.messages.append(message)
        client.on_connect = self._greeted
        client.on_subscribe = lambda client, data, mid, codes, more: self._answer(
            codes[0], "cannot subscribe"
        )
        client.on_publish = lambda client, data, mid, code, more: self._answer(
            code, "cannot publish"
        )
        client.on_disconnect = self._lose

    def start(self) -> None:
        client, loop = self.client, self._loop
        socket = client.socket()
        assert socket
        self._socket = socket.fileno()
        client.on_socket_close = lambda *_: self._let_go()
        client.on_socket_register_write = lambda *_: loop.add_writer(
            self._socket, client.loop_write
        )
        client.on_socket_unregister_write = self._stop_writing
        self._tick()
        self._listen()

    def _stop_writing(self, *_: object) -> None:
        if self._socket >= 0:
            self._loop.remove_writer(self._socket)

    def _tick(self) -> None:
        self._timer = self._loop.call_later(1, self._tick)
        self.client.loop_misc()
        self.client.loop_write()

    def _listen(self) -> None:
        if not self._is_reading and self._socket >= 0:
            self._is_reading = True
            self._loop.add_reader(self._socket, self._read)

    def _read(self) -> None:
        for _ in range(_READ_PACKETS):
            before = len(self.messages) + self.answers
            if (
                self._socket < 0
                or self.client.loop_read()
                or len(self.messages) + self.answers == before
            ):
                break
        else:
            self._loop.call_soon(self._read_buffered)
        if len(self.messages) >= _HELD_MAX and self._socket >= 0:
            self._is_reading = not self._loop.remove_reader(self._socket)
        self._news.set()

    def _read_buffered(self) -> None:
        """TLS may hold packets of which the socket shows nothing."""
        if getattr(self.client.socket(), "pending", int)():
            self._read()

    def _let_go(self) -> None:
        if self._socket >= 0:
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)
        self._socket = -1

    def take(self) -> list[paho.MQTTMessage]:
        batch = [self.messages.popleft() for _ in range(min(len(self.messages), BATCH_MESSAGES))]
        self._listen()
        return batch

    def _greeted(
        self, client: paho.Client, data: object, flags: Any, code: Any, more: object
    ) -> None:
        self.packet_bytes_max = min(
            getattr(more, "MaximumPacketSize", 2**28), self.packet_bytes_max
        )
        # paho has 20 in flight, whatever the server says.
        if (most := getattr(more, "ReceiveMaximum", _SEND_ROWS)) < client.max_inflight_messages:
            self.in_flight_max = most
        self.is_resumed = flags.session_present
        self._answer(code, "the server refuses")

    def _answer(self, code: Any, what: str) -> None:
        if code.is_failure:
            self._trouble = self._trouble or f"{what}: {code}"
        else:
            self.answers += 1
        self._news.set()

    def _lose(
        self, client: paho.Client, data: object, flags: object, code: Any, more: object
    ) -> None:
        self._trouble = self._trouble or f"the connection was lost ({code})"
        self._news.set()

    async def until(self, ready: Callable[[], object]) -> None:
        while True:
            self._news.clear()
            if ready():
                return
            if self._trouble:
                raise ConnectorError(self._trouble)
            await self._news.wait()

    def close(self) -> None:
        self._timer.cancel()
        self.client.disconnect()
        self.client.loop_write()
        self._let_go()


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
        wishes.SessionExpiryInterval, wishes.ReceiveMaximum = _SESSION_S, _UNACKNOWLEDGED
        more = {"clean_start": False, "properties": wishes}
    port = url.port or (8883 if is_secure else 1883)
    await asyncio.to_thread(client.connect, url.hostname or "", port, _KEEP_ALIVE_S, **more)
    session.start()
    try:
        await session.until(lambda: session.answers)
        yield session
    finally:
        session.close()


async def source(link: SourceLink) -> None:
    async with _connected(link, is_lasting=True) as session:
        client, has_topics = session.client, bool({"+", "#"} & {*link.target})
        # A retained message would otherwise come again with each connection.
        once = SubscribeOptions(1, retainHandling=SubscribeOptions.RETAIN_SEND_IF_NEW_SUB)
        client.subscribe(link.target, options=once) if session.is_5 else client.subscribe(
            link.target, 1
        )
        await session.until(lambda: session.answers > 1 or session.messages)
        is_repeating = session.is_resumed and not session.is_5
        link.report("")
        while True:
            await session.until(lambda: session.messages)
            batch = session.take()
            new = [m for m in batch if not m.retain] if is_repeating else batch
            await link.store(
                [bytes(m.payload) for m in new],
                topics=[m.topic for m in new] if has_topics else (),
            )
            for message in batch:
                client.ack(message.mid, message.qos)


async def sink(link: SinkLink) -> None:
    async with _connected(link, is_lasting=False) as session:
        link.connected()
        room = session.packet_bytes_max - len(link.target.encode()) - _HEADER_BYTES
        async for offset, table in link.batches(session.in_flight_max):
            payloads, due = await link.messages(table), session.answers
            for payload in (payload for payload in payloads if len(payload) <= room):
                session.client.publish(link.target, payload, 1)
                due += 1
            await session.until(lambda: session.answers >= due)  # noqa: B023
            for number, payload in enumerate(payloads, offset):
                if len(payload) > room:
                    link.refuse(number, payload, "it is larger than the server allows")
