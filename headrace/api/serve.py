"""`headrace serve`: the process around a node."""

import asyncio
import os
import secrets
import socket
import ssl
import sys
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import structlog
import uvloop
from aiohttp import web

from headrace import daemon
from headrace.api.answers import Nodes
from headrace.api.app import application
from headrace.api.routes.admin import NODES
from headrace.api.tokens import Tokens
from headrace.client import token_file
from headrace.language import UsageError
from headrace.node.embedding import embed
from headrace.node.node import Node, Settings
from headrace_engine.storage import Store, StoreError
from headrace_engine.storage.keys import Owner
from headrace_engine.tasks import HaltedError, task_group

Beside = Callable[[Node, str], Coroutine[None, None, None]]
"""Runs while it serves, and is given the link to the console."""
_CLOSE_S = 5.0
_log = structlog.get_logger()


class Door(NamedTuple):
    host: str
    port: int
    tls: ssl.SSLContext | None = None


def serve(data: Path, door: Door, settings: Settings, beside: Beside | None = None) -> int:
    async def alone() -> None:
        with daemon.listen(door.host, door.port) as listener:
            await work(data, door, listener, settings, daemon.ending(), beside=beside)

    return as_process(alone())


def as_process(main: Coroutine[None, None, None]) -> int:
    daemon.set_up()
    pa.array([0])  # The first imports pandas, if that is installed, and would stall a request.
    try:
        uvloop.run(main)
    except StoreError as error:
        _log.error("store failed", reason=str(error))
        return 1 if error.__cause__ else 2
    _log.info("stopped")
    return 0


async def work(
    data: Path,
    door: Door,
    listener: socket.socket,
    settings: Settings,
    ending: asyncio.Event,
    store: Store | None = None,
    nodes: Callable[[], Nodes] | None = None,
    beside: Beside | None = None,
) -> None:
    """Be the node of a store until `ending`. `nodes` lists the nodes of a shared store."""
    async with embed(data, settings=settings, store=store) as node, task_group() as tasks:
        NODES.set(nodes)
        given = os.environ.get("HEADRACE_TOKEN")
        admin = given or f"hr_{secrets.token_urlsafe(32)}"
        tokens = Tokens(await node.engine.load_tree(Owner.TOKENS), admin)
        runner = web.AppRunner(
            application(node, tokens),
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=_CLOSE_S,
        )
        await runner.setup()
        try:
            site = web.SockSite(runner, listener, ssl_context=door.tls, backlog=1024)
            await site.start()
            port = runner.addresses[0][1]
            if not given:
                _leave_token(admin, port)
            url = daemon.url_of(door.host, port, door.tls)
            link = url + tokens.link(["operate"])
            _log.info(
                "serving",
                url=url,
                # The link signs in, so it must not reach a log that is kept.
                console=link if sys.stderr.isatty() else "`headrace console` prints a link",
                data=str(data),
                token="HEADRACE_TOKEN" if given else str(token_file(port)),
            )
            tasks.create_task(_log_news(node))
            guests = [tasks.create_task(beside(node, link))] if beside else []
            await ending.wait()
            for guest in guests:
                guest.cancel()
            _log.info("draining")
            await site.stop()
            await node.drain()
        finally:
            await runner.cleanup()


def _leave_token(token: str, port: int) -> None:
    """For the same user's commands."""
    path = token_file(port)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(0o600)
        path.write_text(token)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; set HEADRACE_TOKEN") from None


async def _log_news(node: Node) -> None:
    """What an operator acts on. Runs that merely start and finish would drown it."""
    try:
        async for items in node.news.after(0, node.closing):
            for item in items:
                if item.kind in ("endpoint", "connector", "compaction") or (
                    item.kind == "run" and item.data["state"] in ("failed", "stopped", "cancelled")
                ):
                    (_log.warning if item.data.get("reason") else _log.info)(item.kind, **item.data)
    except HaltedError:
        return
