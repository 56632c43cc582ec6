"""What the MQTT source and sink share: a connection of paho's, driven by the event loop."""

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
from paho.mqtt.reasoncodes import ReasonCode

from headrace_services.connectors.link import BATCH_MESSAGES, ConnectorError, Link

_SESSION_S = 7 * 86_400
_KEEP_ALIVE_S = 20
_PACKET_BYTES_MAX = 2**28 - 1
_READ_PACKETS = 500
UNACKNOWLEDGED = 2000
"""With ten times as many, paho takes over twice as long for each."""
_HELD_MAX = 100_000
"""The server paces only what it sends at QoS 1."""


class DisconnectedError(ConnectorError):
    """A connection that the server had accepted has ended."""


class Connection:
    """One connection. A thread of paho's would wait for the GIL at each packet."""

    def __init__(self, link: Link, client_id: str, is_lasting: bool) -> None:
        self.is_5 = str(link.options.get("protocol", 5)) == "5"
        self.client = client = paho.Client(
            CallbackAPIVersion.VERSION2,
            client_id,
            None if self.is_5 else not is_lasting,
            protocol=paho.MQTTv5 if self.is_5 else paho.MQTTv311,
            reconnect_on_failure=False,
            manual_ack=True,
        )
        self.messages: deque[paho.MQTTMessage] = deque()
        self.answers: dict[int, ReasonCode | None] = {}
        """By packet id: the answers to subscribes, unsubscribes and publishes."""
        self.greeting: ReasonCode | None = None
        self.is_resumed = False
        """The server had a session for this client id."""
        self.packet_bytes_max = int(link.options.get("max_bytes", _PACKET_BYTES_MAX))
        self.in_flight_max = UNACKNOWLEDGED
        self._loop = asyncio.get_running_loop()
        self._news = asyncio.Event()
        self._lost = ""
        self._timer: asyncio.TimerHandle | None = None
        self._socket = -1
        self._is_reading = False
        client.on_message = lambda client, data, message: self.messages.append(message)
        client.on_connect = self._greeted
        client.on_subscribe = lambda client, data, mid, codes, more: self._answer(mid, codes[0])
        client.on_unsubscribe = lambda client, data, mid, codes, more: self._answer(mid, None)
        client.on_publish = lambda client, data, mid, code, more: self._answer(mid, code)
        client.on_disconnect = lambda client, data, flags, code, more: self._lose(code)

    @property
    def is_full(self) -> bool:
        """Nothing more is read, not even an answer, until messages are taken."""
        return len(self.messages) >= _HELD_MAX

    def start(self) -> None:
        client = self.client
        socket = client.socket()
        if socket is None:  # The server has hung up already.
            self._lose("while connecting")
            return
        self._socket = socket.fileno()
        client.on_socket_close = lambda *_: self._let_go()
        client.on_socket_register_write = self._start_writing
        client.on_socket_unregister_write = self._stop_writing
        self._tick()
        self._listen()

    def _start_writing(self, *_: object) -> None:
        if self._socket >= 0:
            self._loop.add_writer(self._socket, self.client.loop_write)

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
            before = len(self.messages) + len(self.answers)
            try:
                if self._socket < 0 or self.client.loop_read():
                    break
            except Exception as error:  # paho raises at a reason code that it does not expect.
                self._lose(f"an answer could not be read: {error!r}")
                self._let_go()
            if len(self.messages) + len(self.answers) == before:
                break
        if self._socket >= 0:
            if self.is_full:
                self._is_reading = not self._loop.remove_reader(self._socket)
            # TLS may hold packets of which the socket shows nothing.
            if getattr(self.client.socket(), "pending", int)():
                self._loop.call_soon(self._read)
        self._news.set()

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
        self, client: paho.Client, data: object, flags: Any, code: ReasonCode, more: object
    ) -> None:
        announced = getattr(more, "MaximumPacketSize", _PACKET_BYTES_MAX)
        self.packet_bytes_max = min(announced, self.packet_bytes_max)
        # paho has 20 in flight, whatever the server says.
        in_flight_max = getattr(more, "ReceiveMaximum", UNACKNOWLEDGED)
        if in_flight_max < client.max_inflight_messages:
            self.in_flight_max = in_flight_max
        self.is_resumed = flags.session_present
        self.greeting = code
        self._news.set()

    def _answer(self, packet_id: int, code: ReasonCode | None) -> None:
        self.answers[packet_id] = code
        self._news.set()

    def _lose(self, cause: object) -> None:
        self._lost = self._lost or f"the connection was lost ({cause})"
        self._news.set()

    async def wait_for(self, ready: Callable[[], object]) -> None:
        while True:
            self._news.clear()
            if ready():
                return
            if self._lost:
                raise DisconnectedError(self._lost)
            await self._news.wait()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self.client.disconnect()
        self.client.loop_write()
        self._let_go()


@asynccontextmanager
async def connected(link: Link, client_id: str, is_lasting: bool) -> AsyncIterator[Connection]:
    """With `is_lasting`, the server keeps the client's session while it is away."""
    url = urlsplit(link.url)
    connection = Connection(link, client_id, is_lasting)
    client = connection.client
    if url.username:
        client.username_pw_set(unquote(url.username), url.password and unquote(url.password))
    is_secure = url.scheme == "mqtts"
    if is_secure:
        client.tls_set_context(link.tls_context())
    more: dict[str, Any] = {}
    if connection.is_5 and is_lasting:
        wishes: Any = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
        wishes.SessionExpiryInterval = _SESSION_S
        wishes.ReceiveMaximum = UNACKNOWLEDGED
        more = {"clean_start": False, "properties": wishes}
    port = url.port or (8883 if is_secure else 1883)
    await asyncio.to_thread(client.connect, url.hostname or "", port, _KEEP_ALIVE_S, **more)
    connection.start()
    try:
        try:
            await connection.wait_for(lambda: connection.greeting is not None)
        except DisconnectedError as error:
            hint = "cert_file and key_file" if is_secure else "mqtts://"
            raise ConnectorError(f"{error} before any answer; the server may want {hint}") from None
        if connection.greeting is not None and connection.greeting.is_failure:
            raise ConnectorError(f"the server refuses: {connection.greeting}")
        yield connection
    finally:
        connection.close()
