"""Services on the kit: one WebSocket to each host carries all its calls, and batches as Arrow."""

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
from headrace_broker.kit.wire import Call, Kit, Outbox, Reply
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

_CLOSE_S = 1.0


def hosted(client: HttpClient, url: str, kit: Kit, secrets: Secrets | None = None) -> Endpoint:
    """`secrets` are those that a pool has given the host."""
    site = Site(client, url, {"Authorization": f"Bearer {kit.token}"}, secrets, is_direct=True)
    endpoint = Link(site) if kit.websocket else PlainEndpoint(site)
    endpoint.offer = kit.offer
    endpoint.may_only_acknowledge = False  # A function that returns no rows is at fault.
    return endpoint


def _table(data: memoryview, secrets: Secrets) -> Any:
    """A host's rows, without the secrets that they echo. Only a column that changes is made anew."""
    import pyarrow as pa

    table = wire.unpack(data)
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
    def __init__(self, socket: aiohttp.ClientWebSocketResponse[bool]) -> None:
        self.socket, self.outbox = socket, Outbox[Call]()
        self.pending: dict[int, asyncio.Future[Reply]] = {}
        self.is_open = True
        self.task = asyncio.create_task(self._carry())

    async def _carry(self) -> None:
        writer, how = asyncio.create_task(self.outbox.flow(self.socket)), "the host closed it"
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
            for number, future in self.pending.items():
                if not future.done():
                    unsent = number in self.outbox.unsent
                    future.set_exception(NeverSentError(how) if unsent else broken(how))
            with suppress(TimeoutError):
                async with asyncio.timeout(_CLOSE_S):
                    await self.socket.close()

    def ask(self, call: Call) -> asyncio.Future[Reply]:
        self.outbox.put(call)
        self.pending[call.id] = future = self.task.get_loop().create_future()
        return future

    def withdraw(self, call: Call) -> None:
        if self.pending.pop(call.id, None) and not self.outbox.unsent.pop(call.id, None):
            self.outbox.put(Call(call.id, "cancel"))


class Link(HttpEndpoint):
    capacity = THREADS_MAX
    takes_whole_batches = True
    offer: Offer

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._connection: _Connection | None = None
        self._connecting: asyncio.Task[_Connection | str] | None = None
        self._numbers = itertools.count(wire.GOODBYE + 1)

    async def send(self, request: Request, handle: str) -> Any:
        arrow = None
        if request.rows:
            known = self.offer.methods if handle else self.offer.operations
            signature = (known or {}).get(request.operation)
            if signature and signature.arrow:
                arrow = await asyncio.to_thread(wire.pack, request.rows.table)
        call = Call(
            next(self._numbers), request.verb, request.operation, handle, request.key,
            request.trace, request.attempt, tuple(request.columns),
            await request.json() if request.rows and not arrow else msgspec.json.encode(request.parameters),
            arrow,
        )  # fmt: skip
        if wire.size_of(call) > wire.BODY_BYTES_MAX:
            message = f"the call is over {wire.BODY_BYTES_MAX >> 20} MiB"
            raise failed("rejected", message, "lower maxRows")
        while not (self._connection and self._connection.is_open):
            await self._connect()
        try:
            reply = await (connection := self._connection).ask(call)
        except asyncio.CancelledError:
            connection.withdraw(call)
            raise
        secrets = self.site.secrets
        if reply.fault:
            raise FailedError(replace(reply.fault, message=secrets.hide_text(reply.fault.message)))
        if reply.never_sent:
            raise NeverSentError(reply.never_sent)
        try:
            if reply.arrow is not None:
                return await asyncio.to_thread(_table, reply.arrow, secrets)
            result = msgspec.json.decode(reply.json)
            return secrets.hide_in(result) if secrets.may_be_in(reply.json) else result
        except (ValueError, OSError, RecursionError) as error:
            raise applied(failed("error", f"the reply cannot be read ({error})")) from None

    async def _connect(self) -> None:
        """All the calls that come meanwhile share one try."""
        if self._connecting is None or self._connecting.done():
            self._connecting = asyncio.create_task(self._open())
        outcome = await asyncio.shield(self._connecting)
        if isinstance(outcome, str) or not outcome.is_open:
            raise NeverSentError(outcome if isinstance(outcome, str) else "it is shutting down")

    async def _open(self) -> _Connection | str:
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
