"""The NATS JetStream source. It stores the stream's sequence with its events, and so takes each once."""

import asyncio
from bisect import bisect_right
from contextlib import suppress

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import JetStreamContext, api
from nats.js.errors import NotFoundError

from headrace_services.connectors.link import ConnectorError, Link
from headrace_services.connectors.nats_client import (
    connected,
    find_stream,
    oldest_time,
    streams_with,
)
from headrace_services.connectors.nats_position import Position, stream_sequence
from headrace_services.connectors.source_link import SourceLink

_PULL_MESSAGES = 10_000
_PULL_BYTES = 2**23
"""The server hangs up on a client that has 64 MB waiting."""
_IDLE_S = 2.0


async def source(link: SourceLink) -> None:
    async with connected(link) as (client, jet):
        stream = await find_stream(link, client)
        old = await _our_consumers(link, jet, stream)
        oldest = await oldest_time(client, stream)
        about = await jet.stream_info(stream)
        position = Position(link, about)
        position.resume(about.state, old, oldest)
        consumer = _Consumer(link, client, jet, about, position)
        await consumer.replace(old)
        await consumer.read()


async def release(link: SourceLink) -> None:
    """Delete an ended source's consumer, which would pin messages or lock a work queue."""
    async with connected(link) as (client, jet):
        for stream in await streams_with(client, link.target):
            await _delete(jet, await _our_consumers(link, jet, stream))


async def _our_consumers(link: Link, jet: JetStreamContext, stream: str) -> list[api.ConsumerInfo]:
    found: list[api.ConsumerInfo] = []
    while page := await jet.consumers_info(stream, offset=len(found)):
        found += page
    return [consumer for consumer in found if consumer.name.startswith(link.name)]


async def _delete(jet: JetStreamContext, consumers: list[api.ConsumerInfo]) -> None:
    for consumer in consumers:
        with suppress(NotFoundError):
            await jet.delete_consumer(consumer.stream_name, consumer.name)


class _Consumer:
    """A durable pull consumer that lasts for one connection.

    An earlier one would bring what it had not had acknowledged only later, and out of order.
    """

    def __init__(
        self,
        link: SourceLink,
        client: Client,
        jet: JetStreamContext,
        about: api.StreamInfo,
        position: Position,
    ) -> None:
        self._link = link
        self._client = client
        self._jet = jet
        self._position = position
        self._stream = about.config.name or ""
        self._retention = about.config.retention
        self._name = f"{link.name}-{round(link.engine.now() * 1000)}"
        self._taken = 0
        self._previous: Msg | None = None
        """The last message taken."""

    async def replace(self, old: list[api.ConsumerInfo]) -> None:
        """Make this consumer on the server, in the place of those."""
        position = self._position
        position.coverage.taken = {self._name: 0} | {
            known.name: known.ack_floor.consumer_seq if known.ack_floor else 0 for known in old
        }
        position.save()
        await self._link.engine.journal.durable()
        config = api.ConsumerConfig(
            durable_name=self._name,
            filter_subject=self._link.target,
            ack_wait=3600,
            max_ack_pending=-1,
        )
        if self._retention != api.RetentionPolicy.WORK_QUEUE:
            config.ack_policy = api.AckPolicy.ALL
            if position.start_time:
                config.deliver_policy = api.DeliverPolicy.BY_START_TIME
                config.opt_start_time = position.start_time
            else:
                # The last message stored comes again, and shows whether the stream is the same.
                config.deliver_policy = api.DeliverPolicy.BY_START_SEQUENCE
                config.opt_start_seq = max(position.sequence, 1)
        # A stream may have room for only one consumer; but one kept by interest loses what none wants.
        if self._retention != api.RetentionPolicy.INTEREST:
            await _delete(self._jet, old)
        await self._jet.add_consumer(self._stream, config)
        if self._retention == api.RetentionPolicy.INTEREST:
            await _delete(self._jet, old)

    async def read(self) -> None:
        client = self._client
        arrived: list[Msg] = []
        news = asyncio.Event()

        async def take(message: Msg) -> None:
            arrived.append(message)
            news.set()

        # The library's own `fetch` waits for a full batch, and asks for none while we store one.
        inbox = client.new_inbox()
        await client.subscribe(inbox, cb=take, pending_bytes_limit=2**31)
        pull = f"$JS.API.CONSUMER.MSG.NEXT.{self._stream}.{self._name}"
        asked = 0
        each = max(_PULL_BYTES // client.max_payload, 1)
        self._link.report("")
        while True:
            room = 2 * each - (asked - self._taken)
            if room >= each:
                await client.publish(pull, b'{"batch":%d}' % room, inbox)
                asked += room
            try:
                async with asyncio.timeout(_IDLE_S):
                    await news.wait()
            except TimeoutError:
                await self._check_idle(arrived)
                continue
            news.clear()
            batch = arrived[:]
            arrived.clear()
            await self._store(batch)
            size = sum(len(message.data) for message in batch) // len(batch)
            each = max(min(_PULL_BYTES // (size + 1), _PULL_MESSAGES, 8 * each), 1)

    async def _check_idle(self, arrived: list[Msg]) -> None:
        """Make sure that nothing comes because there is nothing."""
        position = self._position
        asked_at = self._link.engine.now()
        state = (await self._jet.stream_info(self._stream)).state
        about = await self._jet.consumer_info(self._stream, self._name)
        delivered = about.delivered.consumer_seq if about.delivered else 0
        if not (about.num_waiting or arrived):
            raise ConnectorError("the server has dropped the request for messages")
        if about.num_pending or delivered != self._taken:
            return
        if position.counts_each or (self._previous and self._previous.metadata.num_pending):
            before = position.coverage.through
            position.check_retention(state, position.sequence)
            if position.coverage.through != before:
                position.save()
        self._previous = None
        position.caught_up(state, asked_at)

    async def _store(self, batch: list[Msg]) -> None:
        link = self._link
        position = self._position
        if not all(message.reply for message in batch):
            raise ConnectorError("the server has ended the request for messages")
        taken = self._taken + len(batch)
        if batch[-1].metadata.sequence.consumer != taken:
            raise ConnectorError("a message went missing on its way, and is being fetched again")
        repeats = bisect_right(batch, position.sequence, key=stream_sequence)
        if repeats and position.is_newer(batch[repeats - 1]):
            position.rewind((await self._jet.stream_info(self._stream)).state)
            position.save()
            raise ConnectorError("the stream has lost its end, and is being read from there")
        new = batch[repeats:]
        if new:
            await self._check_holes(new)

        def commit() -> None:
            if new:
                position.advance(new)
            position.coverage.taken[self._name] = taken
            position.save()

        topics = [message.subject for message in new] if {"*", ">"} & {*link.target} else ()
        await link.store([message.data for message in new], commit, topics)
        self._taken = taken
        self._previous = batch[-1]
        is_queue = self._retention == api.RetentionPolicy.WORK_QUEUE
        for message in batch if is_queue else batch[-1:]:
            await message.ack()

    async def _check_holes(self, batch: list[Msg]) -> None:
        """Where sequences cannot be counted, see whether retention has overtaken the consumer.

        It can have done so only between two messages, where the server had more waiting for us.
        """
        position = self._position
        through = position.coverage.through
        if position.counts_each or stream_sequence(batch[-1]) - through <= len(batch):
            return
        had_backlog = bool(self._previous and self._previous.metadata.num_pending)
        if len(batch) == 1 and not (had_backlog or batch[0].metadata.num_pending):
            return
        state = (await self._jet.stream_info(self._stream)).state
        holes = []
        after = through
        for message in batch:
            if after + 1 >= state.first_seq:
                break
            about = message.metadata
            if about.sequence.stream > after + 1 and (had_backlog or about.num_pending):
                holes.append((after, about.sequence.stream))
            after = max(after, about.sequence.stream)
            had_backlog = bool(about.num_pending)
        if holes:
            position.check_retention(state, holes[0][0], holes[-1][1])
