"""The transport to `headrace host`: one WebSocket carries all calls to a host, with Arrow batches.

`kit/wire.py` defines the protocol. The connection opens at the first call, and again after it
breaks. When it breaks, a call that was still in the send buffer can fail over, and any other is
unanswered.
"""

import asyncio
import itertools
from contextlib import suppress
from typing import Any

import aiohttp
import msgspec
from msgspec.structs import replace

from headrace_broker.calls import Endpoint, Request
from headrace_broker.faults import FailedError, NeverSentError, applied, broken, failed
from headrace_broker.kit import wire
from headrace_broker.kit.encoding import decode_result
from headrace_broker.kit.wire import Call, Kit, Reply, SendBuffer
from headrace_broker.secrets import Secrets
from headrace_broker.signatures import Offer
from headrace_broker.transports.http import (
    CONNECT_TIMEOUT_S,
    HttpClient,
    HttpEndpoint,
    Site,
    why_not_connected,
)
from headrace_broker.transports.local import THREADS_MAX
from headrace_broker.transports.plain import PlainEndpoint
from headrace_dscl import decimals

_CLOSE_S = 1.0
_FRAME_COPIES = 2
"""A frame is in memory as it came, and as an aligned table."""


def hosted(client: HttpClient, url: str, kit: Kit, secrets: Secrets | None = None) -> Endpoint:
    """Return the endpoint for a host. `secrets` are those that a pool has given the host."""
    site = Site(client, url, {"Authorization": f"Bearer {kit.token}"}, secrets, is_direct=True)
    endpoint = WebSocketEndpoint(site) if kit.websocket else PlainEndpoint(site)
    endpoint.offer = kit.offer
    endpoint.may_only_acknowledge = False  # A function that returns no rows is at fault.
    return endpoint


def _redacted_table(data: memoryview, secrets: Secrets) -> Any:
    """Decode a host's rows, and hide the secrets in them. Unchanged columns are not copied."""
    import pyarrow as pa

    from headrace_broker.kit import ipc_size
    from headrace_broker.kit.unpacked_size import REPLY_BYTES_MAX, TooLargeError, measure

    if ipc_size.exceeds(data, REPLY_BYTES_MAX):
        raise TooLargeError(REPLY_BYTES_MAX)
    table = wire.unpack(data)
    table.validate()
    measure(table, REPLY_BYTES_MAX)
    if not (secrets.values and secrets.may_be_in(bytes(data))):
        return table
    for index, field in enumerate(table.schema):
        if pa.types.is_primitive(field.type):
            continue
        values = table.column(index).to_pylist()
        hidden = [secrets.hide_in(value, field.name) for value in values]
        if hidden != values:
            table = table.set_column(index, field, pa.array(hidden, field.type))
    return table


class _Connection:
    """One open WebSocket to a host, and the calls that await replies on it."""

    def __init__(self, socket: aiohttp.ClientWebSocketResponse[bool]) -> None:
        self.socket = socket
        self.buffer = SendBuffer[Call]()
        self.pending: dict[int, asyncio.Future[Reply]] = {}
        self.is_open = True
        self.task = asyncio.create_task(self._receive())

    async def _receive(self) -> None:
        """Deliver replies until the connection ends, and then fail the calls that are pending."""
        writer = asyncio.create_task(self.buffer.send_to(self.socket))
        how = "the host closed it"
        try:
            async for frame in self.socket:
                if frame.type is not aiohttp.WSMsgType.BINARY:
                    break
                for reply in wire.decode_replies(frame.data):
                    if (future := self.pending.pop(reply.id, None)) and not future.done():
                        future.set_result(reply)
                    elif reply.id == wire.GOODBYE:
                        self.is_open = False
                if not (self.is_open or self.pending):
                    break
        except (msgspec.DecodeError, aiohttp.ClientError) as error:
            how = str(error)
        finally:
            self.is_open = False
            writer.cancel()
            for call_id, future in self.pending.items():
                if not future.done():
                    unsent = call_id in self.buffer.unsent
                    future.set_exception(NeverSentError(how) if unsent else broken(how))
            with suppress(TimeoutError):
                async with asyncio.timeout(_CLOSE_S):
                    await self.socket.close()

    def send(self, call: Call) -> asyncio.Future[Reply]:
        """Queue a call to be sent, and return the future of its reply."""
        self.buffer.put(call)
        self.pending[call.id] = future = self.task.get_loop().create_future()
        return future

    def cancel(self, call: Call) -> None:
        """Forget a pending call. If it has been sent, tell the host to cancel it."""
        if self.pending.pop(call.id, None) and not self.buffer.unsent.pop(call.id, None):
            self.buffer.put(Call(call.id, "cancel"))


class WebSocketEndpoint(HttpEndpoint):
    """A host that is called over its WebSocket."""

    capacity = THREADS_MAX
    takes_whole_batches = True
    offer: Offer

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._connection: _Connection | None = None
        self._connecting: asyncio.Task[_Connection | str] | None = None
        self._call_ids = itertools.count(wire.GOODBYE + 1)

    async def send(self, request: Request, handle: str) -> Any:
        arrow = None
        if request.rows:
            known = self.offer.methods if handle else self.offer.operations
            signature = (known or {}).get(request.operation)
            if signature and signature.arrow:
                arrow = await asyncio.to_thread(wire.pack, request.rows.table)
        if request.rows and not arrow:
            parameters = await request.json()
        else:
            parameters = decimals.encode(request.parameters)
        call = Call(
            next(self._call_ids),
            request.verb,
            request.operation,
            handle,
            request.key,
            request.trace,
            request.attempt,
            tuple(request.columns),
            parameters,
            arrow,
        )
        if wire.size_of(call) > wire.BODY_BYTES_MAX:
            message = f"the call is over {wire.BODY_BYTES_MAX >> 20} MiB"
            raise failed("rejected", message, "lower maxRows")
        while not (self._connection and self._connection.is_open):
            await self._connect()
        connection = self._connection
        try:
            reply = await connection.send(call)
        except asyncio.CancelledError:
            connection.cancel(call)
            raise
        secrets = self.site.secrets
        if reply.fault:
            raise FailedError(replace(reply.fault, message=secrets.hide_text(reply.fault.message)))
        if reply.never_sent:
            raise NeverSentError(reply.never_sent)
        replies = self.site.client.replies
        if wire.size_of(reply) > replies.hosted_bytes_max:
            message = f"the reply is over {replies.hosted_bytes_max >> 20} MiB"
            raise applied(failed("error", message, "lower maxRows, or raise --memory"))
        try:
            if reply.arrow is not None:
                async with replies.room(_FRAME_COPIES * len(reply.arrow)):
                    return await asyncio.to_thread(_redacted_table, reply.arrow, secrets)
            result = decode_result(reply.json)
            return secrets.hide_in(result) if secrets.may_be_in(reply.json) else result
        except (ValueError, OSError, RecursionError) as error:
            raise applied(failed("error", f"the reply cannot be read ({error})")) from None

    async def _connect(self) -> None:
        """Connect, or raise `NeverSentError`. Calls that arrive meanwhile share the attempt."""
        if self._connecting is None or self._connecting.done():
            self._connecting = asyncio.create_task(self._open())
        outcome = await asyncio.shield(self._connecting)
        if isinstance(outcome, str):
            raise NeverSentError(outcome)
        if not outcome.is_open:
            raise NeverSentError("it is shutting down")

    async def _open(self) -> _Connection | str:
        """Return a new connection, or the reason why there is none."""
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                socket = await self.site.client.session.ws_connect(
                    self.site.under(wire.PATH),
                    headers=self.site.headers,
                    protocols=[wire.PROTOCOL],
                    max_msg_size=wire.FRAME_BYTES_MAX,
                )
        except (TimeoutError, aiohttp.ClientConnectorError) as error:
            return why_not_connected(error)
        except aiohttp.ClientResponseError as error:
            return f"it answers {error.status} and not as the host that registered"
        except aiohttp.ClientError as error:
            return f"it closed the connection ({type(error).__name__})"
        self._connection = _Connection(socket)
        return self._connection

    async def close(self) -> None:
        for task in self._connecting, self._connection.task if self._connection else None:
            if task:
                task.cancel()
                await asyncio.wait([task])
