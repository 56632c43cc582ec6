"""A node's life: it stands by until the lease is free, and works the store for as long as it keeps it."""

import asyncio
import ipaddress
import os
import socket
import sys
from contextlib import AsyncExitStack, aclosing, suppress
from pathlib import Path
from typing import NoReturn

import structlog

from headrace import config, daemon
from headrace.cluster.relay import Relay
from headrace.language import UsageError
from headrace.node.node import Settings
from headrace.web.serve import Door, work
from headrace_engine.store import StoreError
from headrace_engine.store.lease import Database, Owner
from headrace_engine.store.postgres import PostgresStore

_LOOK_S = 0.25
_AGAIN = "HEADRACE_REJOINING"
_log = structlog.get_logger()


async def join(store_url: str, data: Path, door: Door, url: str | None, settings: Settings) -> None:
    if not os.environ.get("HEADRACE_TOKEN"):
        raise UsageError("--store needs HEADRACE_TOKEN, the same on every node")
    config.read(
        settings.config
    )  # A fault in it must not wait for the day that this node takes over.
    ending = daemon.ending()
    with daemon.listen(door.host, door.port) as listener:
        host, port = listener.getsockname()[:2]
        if not url and ipaddress.ip_address(host).is_unspecified:
            raise UsageError(
                f"other nodes cannot reach {host}; give this node's own address as --url"
            )
        url = (url or daemon.url_of(door.host, port, door.tls)).rstrip("/")
        async with aclosing(Database(store_url, data)) as database:
            segments = None if os.environ.pop(_AGAIN, "") else await database.open()
            if store := await _stand_by(database, segments, listener, door, url, ending):
                watch = asyncio.create_task(_watch(database, store, ending))
                try:
                    await work(data, door, listener, settings, ending, store)
                finally:
                    watch.cancel()
                    await asyncio.wait([watch])
                    await database.release(store.epoch)


async def _stand_by(
    database: Database,
    segments: Path | None,
    listener: socket.socket,
    door: Door,
    url: str,
    ending: asyncio.Event,
) -> PostgresStore | None:
    async with AsyncExitStack() as stack:
        said: object = None
        relay: Relay | None = None
        owner = Owner(0, None)
        while not ending.is_set():
            try:
                segments = segments or await database.open()
                owner = await database.owner()
                if not owner.holder and (epoch := await database.claim(url)):
                    return PostgresStore(database, segments, epoch)
                news = {"url": url, "working": owner.holder}
            except StoreError as error:
                news = {"url": url, "reason": str(error)}
            # Until the first look, requests wait on the port: a node that starts alone refuses none.
            relay = relay or await stack.enter_async_context(
                Relay.serving(listener.dup(), door.tls)
            )
            relay.aim(owner)
            if news != said:
                _log.info("standing by", **(said := news))
            with suppress(ChildProcessError):
                os.waitpid(-1, os.WNOHANG)  # The children that it had before it started anew.
            await asyncio.sleep(_LOOK_S)
    return None


async def _watch(database: Database, store: PostgresStore, ending: asyncio.Event) -> None:
    store.failure.add_done_callback(lambda failure: _start_anew(failure.result(), ending))
    try:
        await database.keep(store.epoch)
    except StoreError as error:
        _start_anew(error, ending)


def _start_anew(error: StoreError, ending: asyncio.Event) -> NoReturn:
    """Memory is ahead of the store, so all of it goes, as in a crash. The process keeps its id."""
    _log.error("store lost", reason=str(error))
    if ending.is_set():
        os._exit(1)
    os.execve(sys.executable, sys.orig_argv, os.environ | {_AGAIN: "1"})
