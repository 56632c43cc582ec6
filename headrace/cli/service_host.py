"""What `headrace host` does: serve a Python service, and keep it registered with a server.

The host listens, then registers its URL with a lease and renews that lease three times in each
`--ttl`. If the host dies, the lease expires and the server stops calling it. On SIGINT or SIGTERM
it deregisters first, and then lets its calls in flight finish.

A host that a pool has started does not register. The pool gives it a port, and learns its token
and its operations from a file.
"""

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
from headrace_broker.host_server import Server
from headrace_broker.kit.service import Service
from headrace_broker.kit.wire import POOL_FILE, Kit
from headrace_broker.secrets import Secrets, names_a_secret
from headrace_broker.transports.http import why_not_connected
from headrace_broker.transports.local import LocalEndpoint
from headrace_dscl.durations import format_duration

_RETRY_S = 0.25
_REQUEST_TIMEOUT_S = 3.0
_DRAIN_WAIT_S = 3600
_TRACEBACKS_PER_SECOND = 10
_log = structlog.get_logger()


class HostOptions(Struct, frozen=True):
    """The options of `headrace host`."""

    name: str | None
    id: str | None
    host: str
    port: int
    url: str | None
    labels: dict[str, str]
    capacity: int | None
    ttl_s: float
    plain: bool


def serve(service: Service, options: HostOptions, tls: ssl.SSLContext | None) -> None:
    """Serve the service until SIGINT or SIGTERM."""
    pool_file = os.environ.pop(POOL_FILE, None)
    if pool_file:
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
    if pool_file:  # The pool looks for this file as soon as the port is open.
        Path(pool_file).write_bytes(msgspec.json.encode(kit))

    daemon.set_up()
    with daemon.listen(options.host, options.port) as listener:
        name = socket.gethostname() if options.host in ("0.0.0.0", "::") else options.host
        url = (options.url or daemon.url_of(name, listener.getsockname()[1], tls)).rstrip("/")
        lease = None if pool_file else _Lease(options.name or service.name, url, kit, options)
        credentials = _credentials(token)
        server = Server(service, url, token, credentials, on_error=_ErrorLog(credentials))
        uvloop.run(_serve_until_signalled(server, listener, tls, lease))


def _credentials(token: str) -> Secrets:
    """Return what to hide in logs and errors: the host's token, and its environment's secrets."""
    values = [token]
    for name, value in os.environ.items():
        if names_a_secret(name):
            values.append(value)
        values += re.findall(r"://[^\s/:@]*:([^\s/@]+)@", value)
    return Secrets(values)


async def _serve_until_signalled(
    server: Server, listener: socket.socket, tls: ssl.SSLContext | None, lease: _Lease | None
) -> None:
    shutdown = daemon.shutdown_event()
    runner = web.AppRunner(server.application(), access_log=None, handler_cancellation=True)
    await runner.setup()
    try:
        site = web.SockSite(runner, listener, ssl_context=tls, backlog=1024)
        await site.start()
        tasks: list[asyncio.Task[Any]] = [asyncio.create_task(shutdown.wait())]
        if lease:
            tasks.append(asyncio.create_task(lease.keep_renewed(server.hung_up)))
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        done.pop().result()
        _log.info("draining")
        if lease:
            await lease.release()
        await site.stop()
        await server.drain()
    finally:
        await runner.cleanup()
    _log.info("stopped")


class _ErrorLog:
    """Logs the traceback of each failed call, up to a few a second. The caller gets only the message."""

    def __init__(self, credentials: Secrets) -> None:
        self._credentials = credentials
        self._second = 0
        self._count = 0

    def __call__(self, operation: str, error: FailedError) -> None:
        second = int(time.monotonic())
        if second != self._second:
            self._second = second
            self._count = 0
        self._count += 1
        if self._count <= _TRACEBACKS_PER_SECOND:
            trace = "".join(traceback.format_exception(error.__cause__ or error)).rstrip()
            hidden = self._credentials.hide_text(trace)
            _log.error("call failed", operation=operation, exception=hidden)


class _Lease:
    """The host's registration with the server, which expires unless it is renewed."""

    def __init__(self, service: str, url: str, kit: Kit, options: HostOptions) -> None:
        self._service = service
        self._id = options.id or endpoint_id(url)
        self._url = url
        self._kit = kit
        self._options = options
        self._renewal: asyncio.Task[str] | None = None

    async def _request(self, method: str, body: object = None, wait_s: float = 0) -> None:
        try:
            await self._request_once(method, body, wait_s)
        except ApiError as error:
            if error.status != 401:
                raise
            # A server that is starting takes connections before it has left its new token.
            await self._request_once(method, body, wait_s)

    async def _request_once(self, method: str, body: object, wait_s: float) -> None:
        # A new client each time, as a server that has restarted may have left a new token.
        async with asyncio.timeout(_REQUEST_TIMEOUT_S + wait_s), Client() as client:
            await client.request(
                method,
                *("services", self._service, "endpoints", self._id),
                body=msgspec.json.encode(body) if body else None,
                wait=format_duration(wait_s) if wait_s else None,
            )

    async def _renew(self, is_first: bool) -> str:
        """Register, and return why that failed, or "" if it succeeded.

        If the server refuses the first registration, the options are wrong, so that ends the host.
        """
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
            await self._request("PUT", registration)
        except ApiError as error:
            if is_first and error.status < 500:
                hint = "; set HEADRACE_TOKEN" if error.status == 401 else ""
                raise UsageError(
                    f"{Client().url} refuses the registration: {error}{hint}"
                ) from None
            return str(error)
        except aiohttp.ClientSSLError as error:
            return f"no TLS with {Client().url}: {why_not_connected(error)}"
        except aiohttp.ClientError, TimeoutError:
            return f"no answer from {Client().url}"
        return ""

    async def keep_renewed(self, hung_up: asyncio.Event) -> NoReturn:
        """Renew three times in each lease, and sooner after a failure or if the server hangs up."""
        interval_s = self._options.ttl_s / 3
        pause_s = min(_RETRY_S, interval_s)
        logged_failure: str | None = None
        is_first = True
        while True:
            hung_up.clear()
            self._renewal = asyncio.create_task(self._renew(is_first))
            failure = await asyncio.shield(self._renewal)
            if failure != logged_failure:
                logged_failure = failure
                if failure:
                    _log.warning("not registered; trying on", reason=failure)
                else:
                    _log.info("registered", service=self._service, id=self._id, url=self._url)
            await asyncio.sleep(pause_s)
            if failure:
                continue
            is_first = False
            with suppress(TimeoutError):
                async with asyncio.timeout(interval_s - pause_s):
                    await hung_up.wait()

    async def release(self) -> None:
        """Deregister, if the server can be reached."""
        if self._renewal:  # A renewal must not arrive after the removal.
            await asyncio.gather(self._renewal, return_exceptions=True)
        with suppress(ApiError, aiohttp.ClientError, TimeoutError):
            # A WebSocket tells the host when the server's last call has ended. Over plain HTTP,
            # the host learns that by waiting for this response.
            await self._request("DELETE", wait_s=0 if self._kit.websocket else _DRAIN_WAIT_S)
