"""The NATS JetStream source. It commits the stream sequence with its events, so it is exactly-once.

Each connection creates a new durable pull consumer at the stored position, and deletes the
consumers of earlier connections. Messages are acknowledged once they are durable. `position.py`
decides where to resume, and whether any messages were missed.
"""

import asyncio
from bisect import bisect_right
from contextlib import suppress

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import JetStreamContext, api
from nats.js.errors import NotFoundError

from headrace_services.connectors.context import ConnectorError, TaskContext
from headrace_services.connectors.nats.client import (
    connected,
    find_stream,
    oldest_time,
    streams_with,
)
from headrace_services.connectors.nats.position import Position, stream_sequence
from headrace_services.connectors.source_context import SourceTaskContext

_PULL_MESSAGES = 10_000
_PULL_BYTES = 2**23
"""The server hangs up on a client that has 64 MB waiting."""
_BUFFERED_BYTES_MAX = 64 * 2**20
"""A pull asks for a count of messages, which may be far larger than those before them."""
_IDLE_S = 2.0


async def source(context: SourceTaskContext) -> None:
    """Resume from the stored position, and store the messages of the subject."""
    async with connected(context) as (client, jetstream):
        stream = await find_stream(context, client)
        old = await _our_consumers(context, jetstream, stream)
        oldest = await oldest_time(client, stream)
        info = await jetstream.stream_info(stream)
        position = Position(context, info)
        position.resume(info.state, old, oldest)
        consumer = _Consumer(context, client, jetstream, info, position)
        await consumer.replace(old)
        await consumer.read()


async def release(context: SourceTaskContext) -> None:
    """Delete an ended source's consumer, which would pin messages or lock a work queue."""
    async with connected(context) as (client, jetstream):
        for stream in await streams_with(client, context.target):
            await _delete(jetstream, await _our_consumers(context, jetstream, stream))


async def _our_consumers(
    context: TaskContext, jetstream: JetStreamContext, stream: str
) -> list[api.ConsumerInfo]:
    found: list[api.ConsumerInfo] = []
    while page := await jetstream.consumers_info(stream, offset=len(found)):
        found += page
    return [consumer for consumer in found if consumer.name.startswith(context.name)]


async def _delete(jetstream: JetStreamContext, consumers: list[api.ConsumerInfo]) -> None:
    for consumer in consumers:
        with suppress(NotFoundError):
            await jetstream.delete_consumer(consumer.stream_name, consumer.name)


class _Consumer:
    """A durable pull consumer that is used for one connection only.

    A consumer from an earlier connection would redeliver its unacknowledged messages late, and out
    of order.
    """

    def __init__(
        self,
        context: SourceTaskContext,
        client: Client,
        jetstream: JetStreamContext,
        info: api.StreamInfo,
        position: Position,
    ) -> None:
        self._context = context
        self._client = client
        self._jetstream = jetstream
        self._position = position
        self._stream = info.config.name or ""
        self._retention = info.config.retention
        self._name = f"{context.name}-{round(context.engine.now() * 1000)}"
        self._received = 0
        self._previous: Msg | None = None
        """The last message that was received."""

    async def replace(self, old: list[api.ConsumerInfo]) -> None:
        """Create this consumer on the server, and delete the `old` consumers."""
        position = self._position
        position.coverage.received = {self._name: 0} | {
            known.name: known.ack_floor.consumer_seq if known.ack_floor else 0 for known in old
        }
        position.save()
        await self._context.engine.journal.durable()
        config = api.ConsumerConfig(
            durable_name=self._name,
            filter_subject=self._context.target,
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
        # A stream may allow only one consumer, so the old ones go first. But a stream with interest
        # retention drops its messages while it has no consumer, so there they go last.
        if self._retention != api.RetentionPolicy.INTEREST:
            await _delete(self._jetstream, old)
        await self._jetstream.add_consumer(self._stream, config)
        if self._retention == api.RetentionPolicy.INTEREST:
            await _delete(self._jetstream, old)

    async def read(self) -> None:
        """Pull and store messages without end, with up to two pulls outstanding."""
        client = self._client
        arrived: list[Msg] = []
        arrived_bytes = 0
        has_dropped = False
        has_arrived = asyncio.Event()

        async def take(message: Msg) -> None:
            nonlocal arrived_bytes, has_dropped
            if has_dropped or arrived_bytes >= _BUFFERED_BYTES_MAX:
                has_dropped = True
                return
            arrived_bytes += len(message.data)
            arrived.append(message)
            has_arrived.set()

        # The library's own `fetch` waits for a full batch, and asks for none while we store one.
        inbox = client.new_inbox()
        await client.subscribe(inbox, cb=take, pending_bytes_limit=2**31)
        pull = f"$JS.API.CONSUMER.MSG.NEXT.{self._stream}.{self._name}"
        requested = 0
        pull_size = max(_PULL_BYTES // client.max_payload, 1)
        self._context.report("")
        while True:
            room = 2 * pull_size - (requested - self._received)
            if room >= pull_size:
                await client.publish(pull, b'{"batch":%d}' % room, inbox)
                requested += room
            try:
                async with asyncio.timeout(_IDLE_S):
                    await has_arrived.wait()
            except TimeoutError:
                await self._check_idle(arrived)
                continue
            has_arrived.clear()
            batch = arrived[:]
            size = arrived_bytes // len(batch)
            arrived.clear()
            arrived_bytes = 0
            await self._store(batch)
            if has_dropped:
                raise ConnectorError(
                    "more has come than fits in memory, and is being fetched again"
                )
            pull_size = max(min(_PULL_BYTES // (size + 1), _PULL_MESSAGES, 8 * pull_size), 1)

    async def _check_idle(self, arrived: list[Msg]) -> None:
        """Check that no messages arrive because there are none, and look for a gap meanwhile."""
        position = self._position
        asked_at = self._context.engine.now()
        state = (await self._jetstream.stream_info(self._stream)).state
        info = await self._jetstream.consumer_info(self._stream, self._name)
        delivered = info.delivered.consumer_seq if info.delivered else 0
        if not (info.num_waiting or arrived):
            raise ConnectorError("the server has dropped the request for messages")
        if info.num_pending or delivered != self._received:
            return
        if position.is_contiguous or (self._previous and self._previous.metadata.num_pending):
            before = position.coverage.through
            position.check_retention(state, position.sequence)
            if position.coverage.through != before:
                position.save()
        self._previous = None
        position.caught_up(state, asked_at)

    async def _store(self, batch: list[Msg]) -> None:
        """Store the messages that are past the position, and then acknowledge the batch."""
        context = self._context
        position = self._position
        if not all(message.reply for message in batch):
            raise ConnectorError("the server has ended the request for messages")
        received = self._received + len(batch)
        if batch[-1].metadata.sequence.consumer != received:
            raise ConnectorError("a message went missing on its way, and is being fetched again")
        repeats = bisect_right(batch, position.sequence, key=stream_sequence)
        if repeats and position.is_newer(batch[repeats - 1]):
            position.rewind((await self._jetstream.stream_info(self._stream)).state)
            position.save()
            raise ConnectorError("the stream has lost its end, and is being read from there")
        new = batch[repeats:]
        if new:
            await self._check_holes(new)

        def commit() -> None:
            if new:
                position.advance(new)
            position.coverage.received[self._name] = received
            position.save()

        has_wildcard = "*" in context.target or ">" in context.target
        topics = [message.subject for message in new] if has_wildcard else []
        await context.store([message.data for message in new], commit, topics)
        self._received = received
        self._previous = batch[-1]
        is_queue = self._retention == api.RetentionPolicy.WORK_QUEUE
        # Except in a work queue, an acknowledgement covers all earlier messages.
        to_acknowledge = batch if is_queue else batch[-1:]
        for message in to_acknowledge:
            await message.ack()

    async def _check_holes(self, batch: list[Msg]) -> None:
        """Check whether retention has overtaken the consumer, if skipped sequences do not show it.

        Retention can have done so only between two messages at which the consumer had a backlog.
        """
        position = self._position
        through = position.coverage.through
        if position.is_contiguous or stream_sequence(batch[-1]) - through <= len(batch):
            return
        had_backlog = bool(self._previous and self._previous.metadata.num_pending)
        if len(batch) == 1 and not (had_backlog or batch[0].metadata.num_pending):
            return
        state = (await self._jetstream.stream_info(self._stream)).state
        holes = []
        after = through
        for message in batch:
            if after + 1 >= state.first_seq:
                break
            info = message.metadata
            if info.sequence.stream > after + 1 and (had_backlog or info.num_pending):
                holes.append((after, info.sequence.stream))
            after = max(after, info.sequence.stream)
            had_backlog = bool(info.num_pending)
        if holes:
            position.check_retention(state, holes[0][0], holes[-1][1])
