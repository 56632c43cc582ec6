"""The NATS JetStream sink. Each event is a message, with its id as `Nats-Msg-Id`."""

import asyncio
from collections.abc import Iterator
from typing import NamedTuple

from nats.js import JetStreamContext
from nats.js.errors import APIError

from headrace_services.connectors.nats.client import connected, find_stream
from headrace_services.connectors.sink_context import SinkTaskContext

_SEND_ROWS = 1000
_SEND_BYTES = 2**21
"""The size of a group. A whole group must be acknowledged within one timeout, on any network."""
_HEADER_BYTES = len("NATS/1.0\r\nNats-Msg-Id: \r\n\r\n")
_RECORD_BYTES = 34
"""The overhead that a stream counts for each message, besides its subject, headers and payload."""
_MESSAGE_TOO_LARGE = 10054


class _Limits(NamedTuple):
    """The server's `max_payload`, and the stream's `max_bytes` if it is known to have one."""

    message_bytes: int
    stream_bytes: int | None


async def sink(context: SinkTaskContext) -> None:
    """Publish the stream's events to the subject."""
    async with connected(context) as (client, jetstream):
        stream = await find_stream(context, client)
        limits = _Limits(client.max_payload, await _capacity(jetstream, stream))
        context.connected()
        async for first, table in context.batches(_SEND_ROWS):
            payloads = dict(enumerate(await context.messages(table), first))
            reasons: dict[int, str | None] = {}
            for offsets in _groups(payloads):
                sending = (
                    _publish(context, jetstream, limits, offset, payloads[offset])
                    for offset in offsets
                )
                outcomes = await asyncio.gather(*sending, return_exceptions=True)
                for offset, outcome in zip(offsets, outcomes, strict=True):
                    if isinstance(outcome, BaseException):
                        raise outcome
                    reasons[offset] = outcome
            for offset, reason in reasons.items():
                if reason:
                    context.refuse(offset, payloads[offset], reason)


def _groups(payloads: dict[int, bytes]) -> Iterator[list[int]]:
    """Yield the offsets in groups whose payloads add up to about `_SEND_BYTES`."""
    group = []
    size = 0
    for offset, payload in payloads.items():
        group.append(offset)
        size += len(payload)
        if size >= _SEND_BYTES:
            yield group
            group = []
            size = 0
    yield group


async def _capacity(jetstream: JetStreamContext, stream: str) -> int | None:
    """Return a stream's `max_bytes`, or None if it has none or it cannot be read.

    The sink must check this limit itself, because a stream accepts a larger message and then drops
    it along with all its other messages.
    """
    try:
        bytes_max = (await jetstream.stream_info(stream)).config.max_bytes
    except TimeoutError:  # This happens to a user who may publish, but not read stream info.
        return None
    return bytes_max if bytes_max and bytes_max > 0 else None


async def _publish(
    context: SinkTaskContext,
    jetstream: JetStreamContext,
    limits: _Limits,
    offset: int,
    payload: bytes,
) -> str | None:
    """Publish an event. Return None once it is stored, or the reason why it never will be."""
    event_id = context.event_id(offset)
    size = _HEADER_BYTES + len(event_id) + len(payload)
    if size > limits.message_bytes:  # The server would hang up.
        return f"it is larger than the server's max_payload of {limits.message_bytes:,} bytes"
    if limits.stream_bytes and size + len(context.target) + _RECORD_BYTES >= limits.stream_bytes:
        return f"it is larger than the stream's max_bytes of {limits.stream_bytes:,}"
    try:
        await jetstream.publish(context.target, payload, headers={"Nats-Msg-Id": event_id})
    except APIError as error:
        if error.err_code == _MESSAGE_TOO_LARGE:
            return "it is larger than the stream's max_msg_size"
        raise  # A stream that is full, for one, may have room later.
    return None
