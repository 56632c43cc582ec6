"""The MQTT sink, which publishes at QoS 1.

A server need not announce its limits, and may disconnect when it receives a message that it will
never accept. That message must become a dead letter. But a server that accepts no message at all
disconnects too, and then the sink must wait. The sink tells the two cases apart by finding out
whether the server accepts smaller messages.
"""

from contextlib import AsyncExitStack

from paho.mqtt.reasoncodes import ReasonCode

from headrace_services.connectors.context import ConnectorError
from headrace_services.connectors.mqtt.client import (
    IN_FLIGHT_MAX,
    Connection,
    DisconnectedError,
    connected,
)
from headrace_services.connectors.sink_context import SinkTaskContext
from headrace_services.formats.screening import screen

_HEADER_BYTES = 10
_TRIES_ALONE = 3
_LOOK_AHEAD_EVENTS = 10_000
_MESSAGE_ERRORS = (0x95, 0x99)
"""Packet too large; payload format invalid."""
_SINK_ERRORS = (0x87, 0x90, 0x97)
"""Not authorized; topic name invalid; quota exceeded."""


async def sink(context: SinkTaskContext) -> None:
    """Publish the stream's events to the topic."""
    async with AsyncExitStack() as stack:
        publisher = _Publisher(context, stack)
        await publisher.connect()
        context.connected()
        async for first, table in context.batches(IN_FLIGHT_MAX):
            await publisher.deliver(dict(enumerate(await context.messages(table), first)))


class _Publisher:
    """Delivers events in order, over as many connections as that takes."""

    _connection: Connection

    def __init__(self, context: SinkTaskContext, stack: AsyncExitStack) -> None:
        self._context = context
        self._stack = stack
        self._largest_accepted = 0
        self._sent_ahead = -1
        """The offset of an event that was published out of order, as a probe, and was accepted."""

    async def connect(self) -> None:
        await self._stack.aclose()
        connecting = connected(self._context, self._context.name, is_persistent=False)
        self._connection = await self._stack.enter_async_context(connecting)

    def _payload_bytes_max(self) -> int:
        """Return the size of the largest payload that the server is known to allow."""
        topic_bytes = len(self._context.target.encode())
        return self._connection.packet_bytes_max - topic_bytes - _HEADER_BYTES

    async def deliver(self, payloads: dict[int, bytes]) -> None:
        """Publish payloads, keyed by offset, until each is accepted or is a dead letter."""
        bytes_max = self._payload_bytes_max()
        fitting = {
            offset: payload
            for offset, payload in payloads.items()
            if len(payload) <= bytes_max and offset != self._sent_ahead
        }
        failures = await self._send(fitting)
        for offset, payload in payloads.items():
            if len(payload) > bytes_max:
                reason = f"it is larger than the {bytes_max:,} bytes that the server allows"
            elif offset in failures:
                reason = await self._send_alone(offset, payload)
            else:
                continue
            if reason:
                self._context.refuse(offset, payload, reason)
            self._context.advance(offset + 1)

    async def _send(self, payloads: dict[int, bytes]) -> dict[int, ReasonCode | DisconnectedError]:
        """Publish messages without waiting for each. Return the failures, by offset."""
        connection = self._connection
        acks = connection.acks
        acks.clear()
        packet_ids: dict[int, int] = {}
        lost = DisconnectedError()
        try:
            for offset, payload in payloads.items():
                if len(packet_ids) - len(acks) >= connection.in_flight_max:
                    await connection.wait_for(lambda: len(acks) >= len(packet_ids))
                packet_ids[offset] = connection.client.publish(self._context.target, payload, 1).mid
            await connection.wait_for(lambda: len(acks) >= len(packet_ids))
        except DisconnectedError as error:
            lost = error
            await self.connect()
        failures: dict[int, ReasonCode | DisconnectedError] = {}
        for offset, payload in payloads.items():
            code = acks.get(packet_ids.get(offset, 0))
            if code is None:
                failures[offset] = lost
            elif code.value in _SINK_ERRORS:
                raise ConnectorError(f"cannot publish: {code}")
            elif code.is_failure:
                failures[offset] = code
            elif len(payload) > self._largest_accepted:
                self._largest_accepted = len(payload)
        return failures

    async def _send_alone(self, offset: int, payload: bytes) -> str:
        """Retry one message. Return "" once it is accepted, or the reason why it never will be."""
        for _ in range(_TRIES_ALONE):
            failure = (await self._send({offset: payload})).get(offset)
            if failure is None:
                return ""
            if isinstance(failure, ReasonCode) and failure.value in _MESSAGE_ERRORS:
                return f"the server refuses it: {failure}"
        if not await self._accepts_smaller(offset, len(payload)):
            raise ConnectorError(f"cannot publish: {failure}")
        return f"the server takes smaller messages, but at this one of {len(payload):,} bytes: {failure}"

    async def _accepts_smaller(self, offset: int, size: int) -> bool:
        """Return whether the server accepts messages that are smaller than `size`.

        If that is not known yet, this probes with smaller events from after `offset`.
        """
        if self._sent_ahead > offset or 0 < 2 * self._largest_accepted < size:
            return True
        stream = self._context.stream
        ahead = offset + 1
        while True:
            ahead = stream.skip_lost(ahead)
            if ahead >= min(stream.head.end_offset, offset + _LOOK_AHEAD_EVENTS):
                return False
            table = await stream.read(ahead, IN_FLIGHT_MAX)
            await self._context.engine.journal.durable()
            encodable, left_out = screen(table)
            offsets = [ahead + row for row in range(table.num_rows) if row not in left_out]
            for later, payload in zip(
                offsets, await self._context.messages(encodable), strict=True
            ):
                if len(payload) >= size:
                    continue
                if not await self._send({later: payload}):
                    self._sent_ahead = later
                    return True
                size = len(payload)
            ahead += table.num_rows
