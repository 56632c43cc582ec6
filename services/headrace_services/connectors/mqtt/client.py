"""What the MQTT source and sink share: a paho client that the event loop drives."""

import asyncio
import ssl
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

from headrace_services.connectors.context import BATCH_MESSAGES, ConnectorError, TaskContext

_SESSION_S = 7 * 86_400
_KEEP_ALIVE_S = 20
_PACKET_BYTES_MAX = 2**28 - 1
_READ_PACKETS = 500
IN_FLIGHT_MAX = 2000
"""The most unacknowledged messages. With ten times as many, paho takes over twice as long for each.
"""
_BUFFERED_MAX = 100_000
"""The most messages to buffer. The server's flow control covers only messages at QoS 1."""
_BUFFERED_BYTES_MAX = 16 * 2**20


class DisconnectedError(ConnectorError):
    """A connection that the server had accepted has ended."""


class Connection:
    """One connection to an MQTT server.

    The event loop watches the socket, because paho's own thread would wait for the GIL at each
    packet.
    """

    def __init__(self, context: TaskContext, client_id: str, is_persistent: bool) -> None:
        self.is_v5 = str(context.options.get("protocol", 5)) == "5"
        self.client = client = paho.Client(
            CallbackAPIVersion.VERSION2,
            client_id,
            None if self.is_v5 else not is_persistent,
            protocol=paho.MQTTv5 if self.is_v5 else paho.MQTTv311,
            reconnect_on_failure=False,
            manual_ack=True,
        )
        self.messages: deque[paho.MQTTMessage] = deque()
        self._buffered_bytes = 0
        self.acks: dict[int, ReasonCode | None] = {}
        """The server's replies to subscribes, unsubscribes and publishes, by packet id."""
        self.connack: ReasonCode | None = None
        self.is_resumed = False
        """Whether the server still had a session for this client id."""
        self.packet_bytes_max = int(context.options.get("max_bytes", _PACKET_BYTES_MAX))
        self.in_flight_max = IN_FLIGHT_MAX
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._lost_reason = ""
        self._timer: asyncio.TimerHandle | None = None
        self._socket = -1
        self._is_reading = False
        client.on_message = self._on_message
        client.on_connect = self._on_connack
        client.on_subscribe = lambda client, data, mid, codes, _: self._on_ack(mid, codes[0])
        client.on_unsubscribe = lambda client, data, mid, codes, _: self._on_ack(mid, None)
        client.on_publish = lambda client, data, mid, code, _: self._on_ack(mid, code)
        client.on_disconnect = lambda client, data, flags, code, _: self._on_lost(code)

    @property
    def is_full(self) -> bool:
        """Whether reading is paused, even of acknowledgements, until `take` makes room."""
        return len(self.messages) >= _BUFFERED_MAX or self._buffered_bytes >= _BUFFERED_BYTES_MAX

    def start(self) -> None:
        """Hand the connected socket over to the event loop."""
        client = self.client
        socket = client.socket()
        if socket is None:  # The server has hung up already.
            self._on_lost("while connecting")
            return
        self._socket = socket.fileno()
        client.on_socket_close = lambda *_: self._unwatch_socket()
        client.on_socket_register_write = self._start_writing
        client.on_socket_unregister_write = self._stop_writing
        self._tick()
        self._start_reading()

    def _start_writing(self, *_: object) -> None:
        if self._socket >= 0:
            self._loop.add_writer(self._socket, self.client.loop_write)

    def _stop_writing(self, *_: object) -> None:
        if self._socket >= 0:
            self._loop.remove_writer(self._socket)

    def _tick(self) -> None:
        """Once a second, let paho send keep-alives and whatever it has queued."""
        self._timer = self._loop.call_later(1, self._tick)
        self.client.loop_misc()
        self.client.loop_write()

    def _start_reading(self) -> None:
        if not self._is_reading and self._socket >= 0:
            self._is_reading = True
            self._loop.add_reader(self._socket, self._read)

    def _read(self) -> None:
        for _ in range(_READ_PACKETS):
            before = len(self.messages) + len(self.acks)
            try:
                if self._socket < 0 or self.client.loop_read():
                    break
            except Exception as error:  # paho raises at a reason code that it does not expect.
                self._on_lost(f"an answer could not be read: {error!r}")
                self._unwatch_socket()
            if len(self.messages) + len(self.acks) == before or self.is_full:
                break
        if self._socket >= 0:
            if self.is_full:
                self._is_reading = not self._loop.remove_reader(self._socket)
            # TLS may hold packets of which the socket shows nothing.
            socket = self.client.socket()
            if isinstance(socket, ssl.SSLSocket) and socket.pending():
                self._loop.call_soon(self._read)
        self._changed.set()

    def _unwatch_socket(self) -> None:
        if self._socket >= 0:
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)
        self._socket = -1

    def take(self) -> list[paho.MQTTMessage]:
        """Remove and return a batch of buffered messages, and resume reading if it was paused."""
        batch = [self.messages.popleft() for _ in range(min(len(self.messages), BATCH_MESSAGES))]
        self._buffered_bytes -= sum(len(message.payload) for message in batch)
        self._start_reading()
        return batch

    def _on_message(self, client: paho.Client, data: object, message: paho.MQTTMessage) -> None:
        self.messages.append(message)
        self._buffered_bytes += len(message.payload)

    def _on_connack(
        self, client: paho.Client, data: object, flags: Any, code: ReasonCode, announced: object
    ) -> None:
        packet_bytes_max = getattr(announced, "MaximumPacketSize", _PACKET_BYTES_MAX)
        self.packet_bytes_max = min(packet_bytes_max, self.packet_bytes_max)
        # paho has 20 in flight, whatever the server says.
        in_flight_max = getattr(announced, "ReceiveMaximum", IN_FLIGHT_MAX)
        if in_flight_max < client.max_inflight_messages:
            self.in_flight_max = in_flight_max
        self.is_resumed = flags.session_present
        self.connack = code
        self._changed.set()

    def _on_ack(self, packet_id: int, code: ReasonCode | None) -> None:
        self.acks[packet_id] = code
        self._changed.set()

    def _on_lost(self, cause: object) -> None:
        self._lost_reason = self._lost_reason or f"the connection was lost ({cause})"
        self._changed.set()

    async def wait_for(self, ready: Callable[[], object]) -> None:
        """Wait until `ready()` is true. Raises `DisconnectedError` if the connection ends first."""
        while True:
            self._changed.clear()
            if ready():
                return
            if self._lost_reason:
                raise DisconnectedError(self._lost_reason)
            await self._changed.wait()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self.client.disconnect()
        self.client.loop_write()
        self._unwatch_socket()


@asynccontextmanager
async def connected(
    context: TaskContext, client_id: str, is_persistent: bool
) -> AsyncIterator[Connection]:
    """Connect for the block. With `is_persistent`, the server keeps the session afterwards."""
    url = urlsplit(context.url)
    connection = Connection(context, client_id, is_persistent)
    client = connection.client
    if url.username:
        client.username_pw_set(unquote(url.username), url.password and unquote(url.password))
    is_secure = url.scheme == "mqtts"
    if is_secure:
        client.tls_set_context(context.tls_context())
    arguments: dict[str, Any] = {}
    if connection.is_v5 and is_persistent:
        properties: Any = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
        properties.SessionExpiryInterval = _SESSION_S
        properties.ReceiveMaximum = IN_FLIGHT_MAX
        arguments = {"clean_start": False, "properties": properties}
    port = url.port or (8883 if is_secure else 1883)
    await asyncio.to_thread(client.connect, url.hostname or "", port, _KEEP_ALIVE_S, **arguments)
    connection.start()
    try:
        try:
            await connection.wait_for(lambda: connection.connack is not None)
        except DisconnectedError as error:
            hint = "cert_file and key_file" if is_secure else "mqtts://"
            raise ConnectorError(f"{error} before any answer; the server may want {hint}") from None
        if connection.connack is not None and connection.connack.is_failure:
            raise ConnectorError(f"the server refuses: {connection.connack}")
        yield connection
    finally:
        connection.close()
