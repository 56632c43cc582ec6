"""`headrace host`: the process around a service, which keeps it registered."""

import asyncio
import os
import re
import secrets
import socket
import ssl
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlsplit

import aiohttp
import msgspec
import structlog
import uvloop
from aiohttp import web
from msgspec import Struct
from msgspec.structs import replace

from headrace import daemon
from headrace.client import ApiError, Client, endpoint_id, is_loopback
from headrace.language import UsageError
from headrace_broker.faults import FailedError
from headrace_broker.kit.server import Server
from headrace_broker.kit.service import Service
from headrace_broker.kit.wire import POOL_FILE, Kit
from headrace_broker.secrets import Secrets, names_a_secret
from headrace_broker.transports.http import why_not_connected
from headrace_broker.transports.local import LocalEndpoint
from headrace_dscl.durations import format_duration

_AGAIN_S, _ASK_S = 0.25, 3.0
_TRACES_A_SECOND = 10
_log = structlog.get_logger()


class Options(Struct, frozen=True):
    name: str | None
    id: str | None
    host: str
    port: int
    url: str | None
    labels: dict[str, str]
    capacity: int | None
    ttl_s: float
    plain: bool


def host(service: Service, options: Options, tls: ssl.SSLContext | None) -> None:
    if pool_file := os.environ.pop(POOL_FILE, None):
        if tls:
            raise UsageError(
                "a pool calls its hosts without TLS; leave out --tls-cert and --tls-key"
            )
        options = replace(options, host=os.environ["HOST"], port=int(os.environ["PORT"]), url=None)
    elif not options.url and is_loopback(f"//{options.host}") and not is_loopback(Client().url):
        raise UsageError(
            f"{Client().url} cannot call a host that listens on loopback; give --host, or --url"
        )
    if options.url and "@" in urlsplit(options.url).netloc:
        raise UsageError("--url may hold no user or password, as it is stored and logged")
    token = os.environ.get("HEADRACE_HOST_TOKEN") or secrets.token_urlsafe(32)
    kit = Kit(token, LocalEndpoint("", service).offer, not options.plain)
    if pool_file:  # The pool looks for it as soon as the port is open.
        Path(pool_file).write_bytes(msgspec.json.encode(kit))
    daemon.set_up()
    with daemon.listen(options.host, options.port) as listener:
        name = socket.gethostname() if options.host in ("0.0.0.0", "::") else options.host
        url = (options.url or daemon.url_of(name, listener.getsockname()[1], tls)).rstrip("/")
        lease = None if pool_file else _Lease(options.name or service.name, url, kit, options)
        uvloop.run(_serve(Server(service, url, token, _credentials(token)), listener, tls, lease))


def _credentials(token: str) -> Secrets:
    """The host's own token, and what its environment holds under names like a secret's."""
    values = [token]
    for name, value in os.environ.items():
        if names_a_secret(name):
            values.append(value)
        values += re.findall(r"://[^\s/:@]*:([^\s/@]+)@", value)
    return Secrets(values)


async def _serve(
    server: Server, listener: socket.socket, tls: ssl.SSLContext | None, lease: "_Lease | None"
) -> None:
    ending, server.on_error = daemon.ending(), _ErrorLog(server.credentials)
    runner = web.AppRunner(server.application(), access_log=None, handler_cancellation=True)
    await runner.setup()
    try:
        await (site := web.SockSite(runner, listener, ssl_context=tls, backlog=1024)).start()
        tasks: list[asyncio.Task[Any]] = [asyncio.create_task(ending.wait())]
        if lease:
            tasks.append(asyncio.create_task(lease.keep(server.hung_up)))
        done, going = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in going:
            task.cancel()
        done.pop().result()
        _log.info("draining")
        if lease:
            await lease.give_up()
        await site.stop()
        await server.drain()
    finally:
        await runner.cleanup()
    _log.info("stopped")


class _ErrorLog:
    """The caller gets an exception's message, and the log its traceback, unless they come in a flood."""

    def __init__(self, credentials: Secrets) -> None:
        self._credentials = credentials
        self._second = self._count = 0

    def __call__(self, operation: str, error: FailedError) -> None:
        if (second := int(time.monotonic())) != self._second:
            self._second, self._count = second, 0
        self._count += 1
        if self._count <= _TRACES_A_SECOND:
            trace = "".join(traceback.format_exception(error.__cause__ or error)).rstrip()
            hidden = self._credentials.hide_text(trace)
            _log.error("call failed", operation=operation, exception=hidden)


class _Lease:
    def __init__(self, service: str, url: str, kit: Kit, options: Options) -> None:
        self._service, self._id = service, options.id or endpoint_id(url)
        self._url, self._kit, self._options = url, kit, options
        self._renewal: asyncio.Task[str] | None = None

    async def _ask(self, method: str, body: object = None, wait_s: float = 0) -> None:
        try:
            await self._ask_once(method, body, wait_s)
        except ApiError as error:
            if error.status != 401:
                raise
            # A server that is starting takes connections before it has left its new token.
            await self._ask_once(method, body, wait_s)

    async def _ask_once(self, method: str, body: object, wait_s: float) -> None:
        # A new client each time, as a server that has restarted may have left a new token.
        async with asyncio.timeout(_ASK_S + wait_s), Client() as client:
            await client.request(
                method, "services", self._service, "endpoints", self._id,
                body=msgspec.json.encode(body) if body else None,
                wait=format_duration(wait_s) if wait_s else None,
            )  # fmt: skip

    async def _renew(self, is_first: bool) -> str:
        """What went wrong, if anything."""
        options = self._options
        registration = {
            "url": self._url,
            "ttl": format_duration(options.ttl_s),
            "labels": options.labels,
            "capacity": options.capacity,
            "load": round(min(os.getloadavg()[0] / (os.cpu_count() or 1), 1), 2),
            "kit": self._kit,
        }
        try:
            await self._ask("PUT", registration)
        except ApiError as error:
            if is_first and error.status < 500:
                hint = "; set HEADRACE_TOKEN" * (error.status == 401)
                raise UsageError(
                    f"{Client().url} refuses the registration: {error}{hint}"
                ) from None
            return str(error)
        except aiohttp.ClientSSLError as error:
            return f"no TLS with {Client().url}: {why_not_connected(error)}"
        except (aiohttp.ClientError, TimeoutError):
            return f"no answer from {Client().url}"
        return ""

    async def keep(self, hung_up: asyncio.Event) -> NoReturn:
        last: str | None = None
        is_first = True
        while True:
            hung_up.clear()
            self._renewal = asyncio.create_task(self._renew(is_first))
            if (trouble := await asyncio.shield(self._renewal)) != last:
                if last := trouble:
                    _log.warning("not registered; trying on", reason=trouble)
                else:
                    _log.info("registered", service=self._service, id=self._id, url=self._url)
            is_first = is_first and bool(trouble)
            await asyncio.sleep(pause_s := min(_AGAIN_S, self._options.ttl_s / 3))
            with suppress(TimeoutError):
                async with asyncio.timeout(0 if trouble else self._options.ttl_s / 3 - pause_s):
                    await hung_up.wait()

    async def give_up(self) -> None:
        if self._renewal:  # It must not arrive after the removal.
            await asyncio.gather(self._renewal, return_exceptions=True)
        with suppress(ApiError, aiohttp.ClientError, TimeoutError):
            # Plain HTTP has no goodbye, so there the server says when its last call has ended.
            await self._ask("DELETE", wait_s=0 if self._kit.websocket else 3600)
