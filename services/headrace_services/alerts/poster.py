"""POSTs to one URL, for the status alone. With aiohttp, a storm takes nearly twice as long."""

import asyncio
import ssl
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import cast

import httptools
from yarl import URL

from headrace_broker.faults import FailedError, broken, failed
from headrace_dscl.durations import format_duration

TIMEOUT_S = 15.0
"""The least that Standard Webhooks recommends."""
_IDLE_S = 1.5
"""Servers close idle connections, some after 5 s, and a request that crosses the close would fail."""


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport
    reply: "asyncio.Future[tuple[int, str]] | None" = None
    due = 0.0
    """When it is to be closed."""

    def __init__(self, idle: "list[_Connection]") -> None:
        self._idle = idle
        self._parser, self._retry_after = httptools.HttpResponseParser(self), b""

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.fail(failed("error", "its answer is not HTTP"))

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"retry-after":
            self._retry_after = value

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200 and self.reply:
            with suppress(asyncio.InvalidStateError):
                self.reply.set_result((status, self._retry_after.decode("latin-1")))

    def on_message_complete(self) -> None:
        if self._parser.get_status_code() >= 200:
            if self.reply and self._parser.should_keep_alive():
                self.due = time.monotonic() + _IDLE_S
                self._idle.append(self)
            else:
                self.transport.close()
            self.reply, self._retry_after = None, b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.fail(broken("it was closed"))

    def fail(self, error: FailedError) -> None:
        if self.reply and not self.reply.done():
            self.reply.set_exception(error)
        self.transport.abort()


class Poster:
    def __init__(self, url: URL, headers: Mapping[str, str]) -> None:
        self._url, self._idle, self._all = url, list[_Connection](), set[_Connection]()
        usual = {
            "Host": url.host_port_subcomponent,
            "User-Agent": "Headrace",
            "Content-Type": "application/json",
        }
        named = {
            name.lower(): f"{name}: {value}\r\n"
            for name, value in (*usual.items(), *headers.items())
        }
        self._head = f"POST {url.raw_path_qs} HTTP/1.1\r\n{''.join(named.values())}".encode()

    async def post(self, headers: bytes, body: bytes) -> tuple[int, str]:
        """The status and Retry-After. `headers` are whole lines. Raises `FailedError`."""
        loop = asyncio.get_running_loop()
        while self._idle and self._idle[-1].transport.is_closing():
            self._idle.pop()
        connection = self._idle.pop() if self._idle else await self._connect(loop)
        connection.due, connection.reply = time.monotonic() + TIMEOUT_S, loop.create_future()
        connection.transport.write(
            b"%b%bContent-Length: %d\r\n\r\n%b" % (self._head, headers, len(body), body)
        )
        return await connection.reply

    async def _connect(self, loop: asyncio.AbstractEventLoop) -> _Connection:
        url = self._url
        try:
            async with asyncio.timeout(TIMEOUT_S):
                transport, connection = await loop.create_connection(
                    lambda: _Connection(self._idle),
                    url.raw_host or "",
                    url.port or 0,
                    ssl=_tls() if url.scheme == "https" else None,
                )
        except (OSError, UnicodeError) as error:
            # Their own words name the host.
            why = getattr(error, "reason", None) or type(error).__name__
            raise failed("unavailable", f"cannot connect ({why})") from None
        if transport.is_closing():
            raise broken("it was closed")
        if not self._all:
            loop.call_later(_IDLE_S / 3, self._sweep, loop)
        self._all.add(connection)
        return connection

    def _sweep(self, loop: asyncio.AbstractEventLoop) -> None:
        for connection in [
            c for c in self._all if c.due <= time.monotonic() or c.transport.is_closing()
        ]:
            connection.fail(failed("timeout", f"no answer within {format_duration(TIMEOUT_S)}"))
            self._all.remove(connection)
        if self._all:
            loop.call_later(_IDLE_S / 3, self._sweep, loop)

    def close(self) -> None:
        for connection in self._all:
            connection.transport.abort()


_tls = cache(ssl.create_default_context)
