"""The server inside `headrace host`: it serves one Python service to one Headrace.

Calls arrive over the WebSocket of `kit/wire.py`, or as plain HTTP. Both paths need the host's bearer
token, and both run the function through the `LocalEndpoint` that would run it inside Headrace.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from aiohttp import WSMsgType, web
from msgspec.structs import replace

from headrace_broker.calls import Request, Verb
from headrace_broker.faults import FailedError, Fault, NeverSentError, applied, failed, too_long
from headrace_broker.kit import frames, wire
from headrace_broker.kit.encoding import encode_result
from headrace_broker.kit.service import Service
from headrace_broker.kit.wire import Call, Reply, SendBuffer
from headrace_broker.secrets import Secrets
from headrace_broker.transports.http import OUTCOME_HEADER
from headrace_broker.transports.local import LocalEndpoint
from headrace_dscl import decimals

_STATUSES = {"rejected": 422, "denied": 403, "unavailable": 503, "timeout": 504, "error": 500}
_QUIET_S = 5.0
"""How long a draining host with nothing to do waits for Headrace to hang up."""
_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
_decode_object = msgspec.json.Decoder(dict[str, Any], float_hook=decimals.as_double).decode


class _Batch:
    """The `Rows` of a call that arrived as Arrow."""

    def __init__(self, table: Any) -> None:
        self.table = table

    async def json(self) -> bytes:
        return encode_result(frames.as_rows(self.table))


class Server:
    """Answers calls to one service, and drains them before the host stops."""

    def __init__(
        self,
        service: Service,
        url: str,
        token: str,
        credentials: Secrets,
        on_error: Callable[[str, FailedError], object] = lambda operation, error: None,
    ) -> None:
        """`credentials` are hidden in the messages of exceptions, which Headrace stores."""
        self.credentials = credentials
        self.endpoint = LocalEndpoint(f"{url}/instances", service, self._report)
        self.on_error = on_error
        """Called with the operation's name and the failure whenever a call ends in `error`."""
        self.hung_up = asyncio.Event()
        """Set when a WebSocket closes, as it does when Headrace goes down."""
        self._bearer = f"Bearer {token}".encode()
        self._buffers: set[SendBuffer[Reply]] = set()
        self._running = 0
        self._is_draining = False

    def application(self) -> web.Application:
        """Build the aiohttp application, with its routes and its check of the token."""

        @web.middleware
        async def authenticate(request: web.Request, handler: _Handler) -> web.StreamResponse:
            given = request.headers.get("Authorization", "").encode(errors="replace")
            if not secrets.compare_digest(given, self._bearer):
                text = "this host takes calls only from the Headrace that it has registered with"
                return web.Response(status=401, text=text, headers={"WWW-Authenticate": "Bearer"})
            return await handler(request)

        app = web.Application(middlewares=[authenticate], client_max_size=wire.BODY_BYTES_MAX)
        app.router.add_get(wire.PATH, self._serve_websocket)
        app.router.add_post("/instances", self._http_handler("create"))
        app.router.add_post("/instances/{instance}/{name}", self._http_handler("invoke"))
        app.router.add_get("/instances/{instance}/sde/{name}", self._http_handler("query"))
        app.router.add_delete("/instances/{instance}", self._http_handler("destroy"))
        app.router.add_post("/{name}", self._http_handler("invoke"))
        return app

    async def drain(self) -> None:
        """Tell Headrace to send no more calls, and wait until it has its replies and disconnects."""
        self._is_draining = True
        for buffer in self._buffers:
            buffer.put(Reply(wire.GOODBYE))
        quiet_s = 0.0
        while self._running or (self._buffers and quiet_s < _QUIET_S):
            await asyncio.sleep(0.01)
            quiet_s = 0.0 if self._running else quiet_s + 0.01

    async def _perform(self, request: Request, handle: str) -> Any:
        self._running += 1
        try:
            return await self.endpoint.send(request, handle)
        except FailedError as error:
            raise FailedError(self._report(request.operation, error)) from None
        finally:
            self._running -= 1

    def _report(self, operation: str, error: FailedError) -> Fault:
        """Log a failure, and return its fault without the credentials. Any thread may call this."""
        if error.fault.kind == "error":
            self.on_error(operation, error)
        return replace(error.fault, message=self.credentials.hide_text(error.fault.message))

    def _http_handler(self, verb: Verb) -> _Handler:
        async def handler(http: web.Request) -> web.Response:
            headers = http.headers
            instance = http.match_info.get("instance")
            try:
                parameters = _decode_object(await http.read() or b"{}")
                request = Request(
                    verb,
                    http.match_info.get("name", ""),
                    parameters,
                    headers.get("Idempotency-Key") or secrets.token_hex(16),
                    headers.get("traceparent", "")[3:35],
                    # Plain HTTP does not say which parameters are only a row's columns.
                    columns=list(parameters),
                    attempt=int(headers.get("Headrace-Attempt", 1)),
                )
            except (ValueError, RecursionError) as error:
                return web.Response(status=400, text=f"send a JSON object of parameters: {error}")
            try:
                result = await self._perform(
                    request, f"{self.endpoint.address}/{instance}" if instance else ""
                )
            except FailedError as error:
                outcome = {OUTCOME_HEADER: "applied"} if error.fault.outcome == "applied" else {}
                status = _STATUSES[error.fault.kind]
                return web.Response(status=status, text=error.fault.message, headers=outcome)
            except NeverSentError as error:
                return web.Response(status=503, text=str(error))
            body = encode_result({"handle": result} if verb == "create" else result)
            return web.Response(body=body, content_type="application/json")

        return handler

    async def _serve_websocket(self, http: web.Request) -> web.WebSocketResponse:
        """Serve one connection, with a task for each call. Closing it cancels those tasks."""
        socket = web.WebSocketResponse(
            protocols=[wire.PROTOCOL], max_msg_size=wire.FRAME_BYTES_MAX, compress=False
        )
        await socket.prepare(http)
        buffer: SendBuffer[Reply] = SendBuffer()
        tasks: dict[int, asyncio.Task[None]] = {}

        async def respond(call: Call) -> None:
            buffer.put(await self._reply(call))
            tasks.pop(call.id, None)

        self._buffers.add(buffer)
        if self._is_draining:
            buffer.put(Reply(wire.GOODBYE))
        writer = asyncio.create_task(buffer.send_to(socket))
        try:
            async for frame in socket:
                if frame.type is not WSMsgType.BINARY:
                    continue
                for call in wire.decode_calls(frame.data):
                    if call.verb != "cancel":
                        tasks[call.id] = asyncio.create_task(respond(call))
                    elif task := tasks.pop(call.id, None):
                        task.cancel()
        finally:
            for task in writer, *tasks.values():
                task.cancel()
            self._buffers.remove(buffer)
            self.hung_up.set()
        return socket

    async def _reply(self, call: Call) -> Reply:
        """Run a call, and return its result or its failure as a reply."""
        assert call.verb != "cancel"
        try:
            rows = _Batch(wire.unpack(call.arrow)) if call.arrow else None
            request = Request(
                call.verb,
                call.operation,
                _decode_object(call.json),
                call.key,
                call.trace,
                rows,
                call.columns,
                attempt=call.attempt,
            )
            result = await self._perform(request, call.handle)
            if rows and hasattr(result, "schema"):
                reply = Reply(call.id, arrow=wire.pack(result))
            else:
                encoded = encode_result(result)
                reply = Reply(call.id, encoded)
            if wire.size_of(reply) > wire.BODY_BYTES_MAX:
                raise applied(too_long(wire.BODY_BYTES_MAX))
        except FailedError as error:
            return Reply(call.id, fault=error.fault)
        except NeverSentError as error:
            return Reply(call.id, never_sent=str(error))
        except Exception as error:  # Such as Arrow missing here. The caller must hear of it.
            return Reply(call.id, fault=failed("error", f"{type(error).__name__}: {error}").fault)
        return reply
