"""The MQTT sink, at QoS 1.

A server need not announce its limits, and may answer a message that it will never take by hanging
up. So does one that takes no message at all, and then the sink must wait. What tells the two apart
is whether the server takes other messages.
"""

from contextlib import AsyncExitStack

from paho.mqtt.reasoncodes import ReasonCode

from headrace_services.connectors.link import ConnectorError
from headrace_services.connectors.mqtt_client import (
    UNACKNOWLEDGED,
    Connection,
    DisconnectedError,
    connected,
)
from headrace_services.connectors.sink_link import SinkLink
from headrace_services.formats.screening import screen

_HEADER_BYTES = 10
_TRIES_ALONE = 3
_LOOK_AHEAD_EVENTS = 10_000
_ABOUT_THE_MESSAGE = (0x95, 0x99)
"""Packet too large; payload format invalid."""
_ABOUT_THE_SINK = (0x87, 0x90, 0x97)
"""Not authorized; topic name invalid; quota exceeded."""


async def sink(link: SinkLink) -> None:
    async with AsyncExitStack() as stack:
        publisher = _Publisher(link, stack)
        await publisher.connect()
        link.connected()
        async for first, table in link.batches(UNACKNOWLEDGED):
            await publisher.deliver(dict(enumerate(await link.messages(table), first)))


class _Publisher:
    """Delivers events in order, over as many connections as that takes."""

    _connection: Connection

    def __init__(self, link: SinkLink, stack: AsyncExitStack) -> None:
        self._link = link
        self._stack = stack
        self._largest_taken = 0
        self._sent_ahead = -1
        """The offset of an event that the server has taken before its turn."""

    async def connect(self) -> None:
        await self._stack.aclose()
        connecting = connected(self._link, self._link.name, is_lasting=False)
        self._connection = await self._stack.enter_async_context(connecting)

    def _room(self) -> int:
        """The size of the largest payload that the server is known to allow."""
        topic_bytes = len(self._link.target.encode())
        return self._connection.packet_bytes_max - topic_bytes - _HEADER_BYTES

    async def deliver(self, payloads: dict[int, bytes]) -> None:
        """Return once each of these, by offset, is taken or is a dead letter."""
        room = self._room()
        fitting = {
            offset: payload
            for offset, payload in payloads.items()
            if len(payload) <= room and offset != self._sent_ahead
        }
        troubles = await self._send(fitting)
        for offset, payload in payloads.items():
            if len(payload) > room:
                reason = f"it is larger than the {room:,} bytes that the server allows"
            elif offset in troubles:
                reason = await self._send_alone(offset, payload)
            else:
                continue
            if reason:
                self._link.refuse(offset, payload, reason)
            self._link.advance(offset + 1)

    async def _send(self, payloads: dict[int, bytes]) -> dict[int, ReasonCode | DisconnectedError]:
        """Publish messages together. Returns, by offset, what became of those that were not taken."""
        connection = self._connection
        answers = connection.answers
        answers.clear()
        packet_ids: dict[int, int] = {}
        lost = DisconnectedError()
        try:
            for offset, payload in payloads.items():
                if len(packet_ids) - len(answers) >= connection.in_flight_max:
                    await connection.wait_for(lambda: len(answers) >= len(packet_ids))
                packet_ids[offset] = connection.client.publish(self._link.target, payload, 1).mid
            await connection.wait_for(lambda: len(answers) >= len(packet_ids))
        except DisconnectedError as error:
            lost = error
            await self.connect()
        troubles: dict[int, ReasonCode | DisconnectedError] = {}
        for offset, payload in payloads.items():
            code = answers.get(packet_ids.get(offset, 0))
            if code is None:
                troubles[offset] = lost
            elif code.value in _ABOUT_THE_SINK:
                raise ConnectorError(f"cannot publish: {code}")
            elif code.is_failure:
                troubles[offset] = code
            elif len(payload) > self._largest_taken:
                self._largest_taken = len(payload)
        return troubles

    async def _send_alone(self, offset: int, payload: bytes) -> str:
        """Return why the server will never take a message, or nothing once it has."""
        for _ in range(_TRIES_ALONE):
            trouble = (await self._send({offset: payload})).get(offset)
            if trouble is None:
                return ""
            if isinstance(trouble, ReasonCode) and trouble.value in _ABOUT_THE_MESSAGE:
                return f"the server refuses it: {trouble}"
        if not await self._takes_others(offset, len(payload)):
            raise ConnectorError(f"cannot publish: {trouble}")
        return f"the server takes smaller messages, but at this one of {len(payload):,} bytes: {trouble}"

    async def _takes_others(self, offset: int, size: int) -> bool:
        """Whether the server takes messages that are smaller than the one at that offset."""
        if self._sent_ahead > offset or 0 < 2 * self._largest_taken < size:
            return True
        stream = self._link.stream
        ahead = offset + 1
        while (ahead := stream.skip_lost(ahead)) < min(
            stream.head.size, offset + _LOOK_AHEAD_EVENTS
        ):
            table = await stream.read(ahead, UNACKNOWLEDGED)
            await self._link.engine.journal.durable()
            encodable, left_out = screen(table, takes_any_decimal=False)
            offsets = [ahead + row for row in range(table.num_rows) if row not in left_out]
            for later, payload in zip(offsets, await self._link.messages(encodable), strict=True):
                if len(payload) >= size:
                    continue
                if not await self._send({later: payload}):
                    self._sent_ahead = later
                    return True
                size = len(payload)
            ahead += table.num_rows
        return False
