"""NATS JetStream. A source stores the stream's sequence with its events, and so takes each message once."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import JetStreamContext, api
from nats.js.errors import NoStreamResponseError, NotFoundError

from headrace_services.connectors.link import ConnectorError, Link
from headrace_services.connectors.sink_link import SinkLink
from headrace_services.connectors.source_link import SourceLink

_PULL_MESSAGES, _SEND_ROWS = 10_000, 1000
_PULL_BYTES = 2**23
"""The server hangs up on a client that has 64 MB waiting."""
_WAIT_S, _IDLE_S = 5.0, 5.0
_HEADER_BYTES = 100
_TOO_LARGE = 10054


@asynccontextmanager
async def _connected(link: Link) -> AsyncIterator[tuple[Client, JetStreamContext]]:
    async def quiet(error: Exception) -> None:
        """The next call fails, and says why."""

    client = Client()
    options: dict[str, Any] = {"name": link.name, "ping_interval": 10, **link.options}
    try:
        # Zero attempts would mean no end of them.
        await client.connect(
            link.url, allow_reconnect=False, max_reconnect_attempts=1, error_cb=quiet, **options
        )
        yield client, client.jetstream(timeout=_WAIT_S)
    except (NotFoundError, NoStreamResponseError):
        raise ConnectorError(f"no JetStream stream has the subject {link.target!r}") from None
    finally:
        with suppress(Exception):
            await client.close()


async def _consumer(
    link: Link, client: Client, jet: JetStreamContext
) -> tuple[str, str, str, int, bool]:
    """A new consumer from the stored position: the old one would bring what it had not had acknowledged
    only later, out of order. Gives the stream, the consumer, the stream's birth, that position, and
    whether each message needs an acknowledgement of its own."""
    asked = msgspec.json.encode({"subject": link.target})
    names = msgspec.json.decode((await client.request("$JS.API.STREAM.NAMES", asked, _WAIT_S)).data)
    if not names.get("streams"):
        raise NotFoundError
    stream, *others = names["streams"]
    if others:
        raise ConnectorError(
            f"{link.target!r} spans the streams {', '.join(names['streams'])}; tie one to each"
        )
    about = await jet.stream_info(stream)
    born, (earlier, sequence) = (
        f"{stream} {about.created}",
        link.place.get("position", list) or ("", 0),
    )
    old = [
        known.name for known in await jet.consumers_info(stream) if known.name.startswith(link.name)
    ]
    # An update can change a stream's birth, but only one that is made anew lacks our consumer.
    sequence = sequence if (born == earlier or old) and sequence <= about.state.last_seq else 0
    link.place.set("position", [born, sequence])
    await link.engine.journal.durable()
    is_queue = about.config.retention == api.RetentionPolicy.WORK_QUEUE
    # A stream may have room for only one consumer; but one kept by interest loses what none wants.
    overlaps = about.config.retention == api.RetentionPolicy.INTEREST
    for name in () if overlaps else old:
        await jet.delete_consumer(stream, name)
    name = f"{link.name}-{round(link.engine.now() * 1000)}"
    config = api.ConsumerConfig(
        durable_name=name, filter_subject=link.target, ack_wait=3600, max_ack_pending=-1
    )
    if not is_queue:
        config.ack_policy, config.deliver_policy = (
            api.AckPolicy.ALL,
            api.DeliverPolicy.BY_START_SEQUENCE,
        )
        config.opt_start_seq = sequence + 1
    await jet.add_consumer(stream, config)
    for stale in old if overlaps else ():
        await jet.delete_consumer(stream, stale)
    return stream, name, born, sequence, is_queue


async def source(link: SourceLink) -> None:
    async with _connected(link) as (client, jet):
        stream, name, born, stored, is_queue = await _consumer(link, client, jet)
        arrived, news, taken = list[Msg](), asyncio.Event(), 0

        async def take(message: Msg) -> None:
            arrived.append(message)
            news.set()

        # The library's own `fetch` waits for a full batch, and asks for none while we store one.
        await client.subscribe(inbox := client.new_inbox(), cb=take, pending_bytes_limit=2**31)
        pull, asked = f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{name}", 0
        each = max(_PULL_BYTES // client.max_payload, 1)
        link.report("")
        while True:
            if (room := 2 * each - (asked - taken)) >= each:
                await client.publish(pull, b'{"batch":%d}' % room, inbox)
                asked += room
            try:
                await asyncio.wait_for(news.wait(), _IDLE_S)
            except TimeoutError:
                if not (await jet.consumer_info(stream, name)).num_waiting:
                    raise ConnectorError(
                        "the server has dropped the request for messages"
                    ) from None
                continue
            news.clear()
            batch, arrived[:] = arrived[:], []
            if not all(message.reply for message in batch):
                raise ConnectorError("the server has ended the request for messages")
            size = sum(len(message.data) for message in batch) // len(batch)
            each = max(min(_PULL_BYTES // (size + 1), _PULL_MESSAGES, 8 * each), 1)
            last = batch[-1].metadata.sequence
            if last.consumer != (taken := taken + len(batch)):
                raise ConnectorError(
                    "a message went missing on its way, and is being fetched again"
                )
            new = (
                batch
                if batch[0].metadata.sequence.stream > stored
                else [m for m in batch if m.metadata.sequence.stream > stored]
            )
            topics = [message.subject for message in new] if {"*", ">"} & {*link.target} else ()
            stored = max(stored, last.stream)
            await link.store([message.data for message in new], [born, stored], topics)
            for message in batch if is_queue else batch[-1:]:
                await message.ack()


async def sink(link: SinkLink) -> None:
    async with _connected(link) as (client, jet):
        await jet.find_stream_name_by_subject(link.target)
        link.connected()
        async for offset, table in link.batches(_SEND_ROWS):
            messages = dict(enumerate(await link.messages(table), offset))
            room = client.max_payload - _HEADER_BYTES
            fitting = [number for number, payload in messages.items() if len(payload) <= room]
            sent = (
                jet.publish(link.target, messages[n], headers={"Nats-Msg-Id": link.event_id(n)})
                for n in fitting
            )
            outcomes = dict(
                zip(fitting, await asyncio.gather(*sent, return_exceptions=True), strict=True)
            )
            for outcome in outcomes.values():
                if (
                    isinstance(outcome, BaseException)
                    and getattr(outcome, "err_code", 0) != _TOO_LARGE
                ):
                    raise outcome
            for number, payload in messages.items():
                if not isinstance(outcomes.get(number), api.PubAck):
                    link.refuse(
                        number, payload, "it is larger than the server or the stream allows"
                    )
