"""What `headrace serve` does: run a node, and serve its API until SIGINT or SIGTERM.

A server that is alone starts at `serve`. A node of a shared store starts in `headrace.cluster`,
and serves from here once it leads. On a signal, the server stops taking connections, lets calls in
flight finish, and only then closes the connections that are still open. If it is stuck with
no call in flight, a deadline ends it.
"""

import asyncio
import os
import secrets
import socket
import ssl
import sys
from collections.abc import Callable, Coroutine
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import structlog
import uvloop
from aiohttp import web

from headrace import daemon
from headrace.api.app import application
from headrace.api.tokens import Tokens
from headrace.client import token_file
from headrace.language import UsageError
from headrace.node.embedding import embed
from headrace.node.node import Node, Settings
from headrace.schemas.server import Nodes
from headrace_broker.computing import MarkingExecutor
from headrace_engine.storage import Store, StoreError
from headrace_engine.storage.keys import Owner
from headrace_engine.tasks import HaltedError, task_group

Companion = Callable[[Node, str], Coroutine[None, None, None]]
"""A task that runs while the server serves. It is given the node and a link to the console."""

_CLOSE_TIMEOUT_S = 5.0
_LOGGED_KINDS = ("endpoint", "connector", "compaction")
_LOGGED_RUN_STATES = ("failed", "stopped", "cancelled")
_log = structlog.get_logger()


class ListenAddress(NamedTuple):
    """Where a server listens, and its TLS context if it has one."""

    host: str
    port: int
    tls: ssl.SSLContext | None = None


def serve(
    data: Path, address: ListenAddress, settings: Settings, companion: Companion | None = None
) -> int:
    """Serve a SQLite store until a signal, and return the process's exit status."""

    async def main() -> None:
        with daemon.listen(address.host, address.port) as listener:
            await serve_node(
                data, address, listener, settings, daemon.shutdown_event(), companion=companion
            )

    return as_process(main())


def as_process(main: Coroutine[None, None, None]) -> int:
    """Set the process up, run a server's main coroutine, and return the exit status."""
    daemon.set_up()
    pa.array([0])  # The first array may import pandas, which would stall a request.
    try:
        uvloop.run(main)
    except StoreError as error:
        _log.error("store failed", reason=str(error))
        return 1 if error.__cause__ else 2
    _log.info("stopped")
    return 0


def _no_other_nodes() -> Nodes:
    return {"leader": None, "helpers": []}


async def serve_node(
    data: Path,
    address: ListenAddress,
    listener: socket.socket,
    settings: Settings,
    shutdown: asyncio.Event,
    store: Store | None = None,
    list_nodes: Callable[[], Nodes] = _no_other_nodes,
    companion: Companion | None = None,
) -> None:
    """Run the node of a store and serve its API, until `shutdown` is set."""
    daemon.set_exit_deadline_on_signal()
    # So that the crash guard knows whose work each `asyncio.to_thread` is.
    asyncio.get_running_loop().set_default_executor(MarkingExecutor(thread_name_prefix="asyncio"))
    async with embed(data, settings=settings, store=store) as node, task_group() as tasks:
        given_token = os.environ.get("HEADRACE_TOKEN")
        admin = given_token or f"hr_{secrets.token_urlsafe(32)}"
        tokens = Tokens(await node.engine.load_tree(Owner.TOKENS), admin)
        runner = web.AppRunner(
            application(node, tokens, list_nodes),
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=_CLOSE_TIMEOUT_S,
        )
        await runner.setup()
        try:
            site = web.SockSite(runner, listener, ssl_context=address.tls, backlog=1024)
            await site.start()
            port = runner.addresses[0][1]
            if not given_token:
                _leave_token(admin, port)
            url = daemon.url_of(address.host, port, address.tls)
            link = url + tokens.link(["operate"])
            _log.info(
                "serving",
                url=url,
                # The link signs in, so it must not reach a log that is kept.
                console=link if sys.stderr.isatty() else "`headrace console` prints a link",
                data=str(data),
                token="HEADRACE_TOKEN" if given_token else str(token_file(port)),
            )
            log_events = partial(_log_events, node)
            logging = tasks.create_task(node.engine.background.restart("logging", log_events))
            companion_task = tasks.create_task(companion(node, link)) if companion else None
            await shutdown.wait()
            if companion_task:
                companion_task.cancel()
            _log.info("draining")
            await site.stop()
            calls = node.engine.broker.calls_under_way
            postponing = tasks.create_task(daemon.postpone_exit_while(calls))
            await node.drain()
            postponing.cancel()
            logging.cancel()
        finally:
            await runner.cleanup()


def _leave_token(token: str, port: int) -> None:
    """Write the admin token to the file in which this user's commands look for it."""
    path = token_file(port)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(0o600)
        path.write_text(token)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; set HEADRACE_TOKEN") from None


async def _log_events(node: Node) -> None:
    """Log the events that an operator acts on. Runs that merely start and finish would drown them."""
    try:
        async for events in node.events.follow(0, node.closing):
            for _, kind, data, _ in events:
                if kind in _LOGGED_KINDS or (kind == "run" and data["state"] in _LOGGED_RUN_STATES):
                    log = _log.warning if data.get("reason") else _log.info
                    log(kind, **data)
    except HaltedError:
        return
