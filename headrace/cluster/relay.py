"""The HTTP server of a standby: a reverse proxy to the leader."""

import socket
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Self

import aiohttp
from aiohttp import web
from yarl import URL

from headrace.api import problems
from headrace.api.protocol_log import protocol_logger
from headrace_engine.storage.lease import Lease

_RELAYED = "Headrace-Relayed"
"""Marks a request that has been relayed once, so that two standbys cannot pass it back and forth."""
_HOP_BY_HOP = {"connection", "expect", "host", "keep-alive", "te", "transfer-encoding", "upgrade"}
_CONNECT_S = 2.0


class Relay:
    """Streams each request to the leader and the response back, and answers 503 if there is no leader."""

    def __init__(self, http: aiohttp.ClientSession) -> None:
        self._http = http
        self._owner = Lease(0, None)
        self._in_flight: dict[int, web.BaseRequest] = {}

    @classmethod
    @asynccontextmanager
    async def serving(
        cls, listener: socket.socket, tls: ssl.SSLContext | None
    ) -> AsyncIterator[Self]:
        """Serve on a listening socket for as long as the context lasts."""
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_S),
            auto_decompress=False,
            skip_auto_headers=("Accept-Encoding", "Content-Type"),
        ) as http:
            # aiohttp would retry a PUT without the part of the body that it has sent already.
            # There is no public way to turn that off.
            http._retry_connection = False
            relay = cls(http)
            app = web.Application()
            app.router.add_route("*", "/{path:(?s:.*)}", relay._forward)
            runner = web.AppRunner(
                app,
                access_log=None,
                logger=protocol_logger(),
                handler_cancellation=True,
                auto_decompress=False,
                shutdown_timeout=0.1,
            )
            await runner.setup()
            try:
                await web.SockSite(runner, listener, ssl_context=tls, backlog=1024).start()
                yield relay
            finally:
                await runner.cleanup()

    def set_leader(self, owner: Lease) -> None:
        """Relay to the holder of this lease from now on.

        A node that has lost its lease may never answer, so a change aborts the requests in flight.
        """
        if owner != self._owner:
            self._owner = owner
            for request in self._in_flight.values():
                _abort(request)

    async def _forward(self, request: web.Request) -> web.StreamResponse:
        if not self._owner.holder or _RELAYED in request.headers:
            return _unavailable("no node holds the store just now")
        response = web.StreamResponse()
        self._in_flight[id(request)] = request
        try:
            async with self._http.request(
                request.method,
                URL(self._owner.holder + request.rel_url.raw_path_qs, encoded=True),
                headers=_end_to_end(request.headers) | {_RELAYED: "1"},
                data=request.content if request.body_exists else None,
                allow_redirects=False,
            ) as answer:
                response.set_status(answer.status)
                response.headers.update(_end_to_end(answer.headers))
                await response.prepare(request)
                async for part in answer.content.iter_any():
                    await response.write(part)
        except aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError:
            return _unavailable("the node that holds the store cannot be reached")
        except aiohttp.ClientError, ConnectionError:
            # The request may have taken effect, so the client must see what a crash would show.
            _abort(request)
        finally:
            del self._in_flight[id(request)]
        return response


def _end_to_end(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() not in _HOP_BY_HOP}


def _abort(request: web.BaseRequest) -> None:
    if request.transport:
        request.transport.abort()


def _unavailable(reason: str) -> web.Response:
    response = problems.response(503, "no_leader", f"{reason}; try again")
    response.headers["Retry-After"] = "1"
    return response
