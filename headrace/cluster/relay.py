"""What a helper does with a request: it passes it on to the leader."""

import socket
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Self

import aiohttp
from aiohttp import web
from yarl import URL

from headrace.api.app import problem
from headrace.api.protocol_log import protocol_logger
from headrace_engine.storage.lease import Owner

_RELAYED = "Headrace-Relayed"
_OF_ONE_HOP = {"connection", "expect", "host", "keep-alive", "te", "transfer-encoding", "upgrade"}
_CONNECT_S = 2.0


class Relay:
    def __init__(self, http: aiohttp.ClientSession) -> None:
        self._http, self._owner = http, Owner(0, None)
        self._under_way: dict[int, web.BaseRequest] = {}

    @classmethod
    @asynccontextmanager
    async def serving(
        cls, listener: socket.socket, tls: ssl.SSLContext | None
    ) -> AsyncIterator[Self]:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_S),
            auto_decompress=False,
            skip_auto_headers=("Accept-Encoding", "Content-Type"),
        ) as http:
            # It would send a PUT again, without the part of the body that has gone. There is no public way.
            http._retry_connection = False
            relay, app = cls(http), web.Application()
            app.router.add_route("*", "/{path:(?s:.*)}", relay._pass_on)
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

    def aim(self, owner: Owner) -> None:
        """A node that has lost its lease may never answer, so what waits for it is broken off."""
        if owner != self._owner:
            self._owner = owner
            for request in self._under_way.values():
                _break_off(request)

    async def _pass_on(self, request: web.Request) -> web.StreamResponse:
        if not self._owner.holder or _RELAYED in request.headers:
            return _later("no node holds the store just now")
        response = web.StreamResponse()
        self._under_way[id(request)] = request
        try:
            async with self._http.request(
                request.method,
                URL(self._owner.holder + request.rel_url.raw_path_qs, encoded=True),
                headers=_carried(request.headers) | {_RELAYED: "1"},
                data=request.content if request.body_exists else None,
                allow_redirects=False,
            ) as answer:
                response.set_status(answer.status)
                response.headers.update(_carried(answer.headers))
                await response.prepare(request)
                async for part in answer.content.iter_any():
                    await response.write(part)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            return _later("the node that holds the store cannot be reached")
        except (aiohttp.ClientError, ConnectionError):
            _break_off(request)  # It may have taken effect, as when a server dies under it.
        finally:
            del self._under_way[id(request)]
        return response


def _carried(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() not in _OF_ONE_HOP}


def _break_off(request: web.BaseRequest) -> None:
    if request.transport:
        request.transport.abort()


def _later(reason: str) -> web.Response:
    response = problem(503, f"{reason}; try again")
    response.headers["Retry-After"] = "1"
    return response
