"""The NATS JetStream sink. Each event is a message, with its id as `Nats-Msg-Id`."""

import asyncio
from collections.abc import Iterator
from typing import NamedTuple

from nats.js import JetStreamContext
from nats.js.errors import APIError

from headrace_services.connectors.nats_client import connected, find_stream
from headrace_services.connectors.sink_link import SinkLink

_SEND_ROWS = 1000
_SEND_BYTES = 2**21
"""All that is sent together must be acknowledged within one timeout, however slow the network."""
_HEADER_BYTES = len("NATS/1.0\r\nNats-Msg-Id: \r\n\r\n")
_RECORD_BYTES = 34
"""What a stream counts for a message beside its subject, headers and payload."""
_MESSAGE_TOO_LARGE = 10054


class _Limits(NamedTuple):
    message_bytes: int
    stream_bytes: int | None


async def sink(link: SinkLink) -> None:
    async with connected(link) as (client, jet):
        stream = await find_stream(link, client)
        limits = _Limits(client.max_payload, await _capacity(jet, stream))
        link.connected()
        async for first, table in link.batches(_SEND_ROWS):
            payloads = dict(enumerate(await link.messages(table), first))
            reasons: dict[int, str | None] = {}
            for offsets in _groups(payloads):
                sending = (
                    _publish(link, jet, limits, offset, payloads[offset]) for offset in offsets
                )
                outcomes = await asyncio.gather(*sending, return_exceptions=True)
                for offset, outcome in zip(offsets, outcomes, strict=True):
                    if isinstance(outcome, BaseException):
                        raise outcome
                    reasons[offset] = outcome
            for offset, reason in reasons.items():
                if reason:
                    link.refuse(offset, payloads[offset], reason)


def _groups(payloads: dict[int, bytes]) -> Iterator[list[int]]:
    """The offsets, in groups of about `_SEND_BYTES`."""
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


async def _capacity(jet: JetStreamContext, stream: str) -> int | None:
    """A stream's `max_bytes`. It takes a larger message, and drops it along with all that it holds."""
    try:
        bytes_max = (await jet.stream_info(stream)).config.max_bytes
    except TimeoutError:  # So it ends for a user who may publish, but not ask this.
        return None
    return bytes_max if bytes_max and bytes_max > 0 else None


async def _publish(
    link: SinkLink, jet: JetStreamContext, limits: _Limits, offset: int, payload: bytes
) -> str | None:
    """Return None once the stream has the message, or else why it never will."""
    event_id = link.event_id(offset)
    size = _HEADER_BYTES + len(event_id) + len(payload)
    if size > limits.message_bytes:  # The server would hang up.
        return f"it is larger than the server's max_payload of {limits.message_bytes:,} bytes"
    if limits.stream_bytes and size + len(link.target) + _RECORD_BYTES >= limits.stream_bytes:
        return f"it is larger than the stream's max_bytes of {limits.stream_bytes:,}"
    try:
        await jet.publish(link.target, payload, headers={"Nats-Msg-Id": event_id})
    except APIError as error:
        if error.err_code == _MESSAGE_TOO_LARGE:
            return "it is larger than the stream's max_msg_size"
        raise  # A stream that is full, for one, may have room later.
    return None
