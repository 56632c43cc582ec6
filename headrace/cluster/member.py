"""A node's life: it helps until the store's lease is free, and leads for as long as it keeps that."""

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
from headrace.api.answers import Nodes
from headrace.api.serve import Door, work
from headrace.client import check_server_url
from headrace.cluster.relay import Relay
from headrace.language import UsageError
from headrace.node.node import Settings
from headrace_dscl.network import digest
from headrace_engine.storage import StoreError
from headrace_engine.storage.directory import make_private
from headrace_engine.storage.inventory import refuse_mismatch
from headrace_engine.storage.lease import LEASE_S, Database, Owner
from headrace_engine.storage.postgres import PostgresStore
from headrace_engine.storage.segment_store import SegmentStore

_LOOK_S, _LOOKS_A_RENEWAL = 0.25, 4
_AGAIN = "HEADRACE_REJOINING"
"""In the environment of a node that has started anew: the name of its shelf."""
_BUILD = ""
"""The build that a standby registers under. Any node can take over, so all register alike."""
_log = structlog.get_logger()


async def join(
    database: Database, data: Path, door: Door, url: str | None, settings: Settings
) -> None:
    if not os.environ.get("HEADRACE_TOKEN"):
        raise UsageError("--store needs HEADRACE_TOKEN, the same on every node")
    if url:
        check_server_url(url, "--url")
    # A fault in it must not wait for the day that this node takes over.
    config.read(settings.config)
    ending = daemon.ending()
    with daemon.listen(door.host, door.port) as listener:
        host, port = listener.getsockname()[:2]
        if not url and ipaddress.ip_address(host).is_unspecified:
            raise UsageError(
                f"other nodes cannot reach {host}; give this node's own address as --url"
            )
        url = (url or daemon.url_of(door.host, port, door.tls)).rstrip("/")
        try:
            make_private(data)
        except OSError as error:
            raise UsageError(f"cannot use the data directory {data}: {error.strerror}") from None
        async with aclosing(database):
            known = os.environ.pop(_AGAIN, "")
            segment_store = SegmentStore(database.root, known) if known else await database.open()
            if not known:
                await refuse_mismatch(PostgresStore(database, segment_store, -1))
            if epoch := await _help(database, segment_store, listener, door, url, ending):
                store = PostgresStore(database, segment_store, epoch)
                standbys: list[str] = []
                watch = asyncio.create_task(_watch(database, store, standbys, ending))
                try:
                    await work(
                        data,
                        door,
                        listener,
                        settings,
                        ending,
                        store,
                        lambda: Nodes(leader=url, helpers=[*standbys]),
                    )
                finally:
                    watch.cancel()
                    await asyncio.wait([watch])
                    await database.release(epoch)


async def _help(
    database: Database,
    segment_store: SegmentStore,
    listener: socket.socket,
    door: Door,
    url: str,
    ending: asyncio.Event,
) -> int | None:
    """Until it has the lease, whose epoch it gives, or is to end."""
    async with AsyncExitStack() as stack:
        said: object = None
        relay: Relay | None = None
        owner, looks, estranged = Owner(0, None), 0, 0
        token = digest(f"{segment_store.name} {os.environ['HEADRACE_TOKEN']}".encode())
        while not ending.is_set():
            try:
                owner = await database.owner()
                if not owner.holder and (epoch := await database.claim(url, token)):
                    return epoch
                # The lease may be that of a node from before the token was changed.
                estranged = (estranged + 1) * bool(owner.holder and owner.token != token)
                if estranged > (LEASE_S + 1) / _LOOK_S:
                    raise UsageError(
                        f"{owner.holder} leads with another HEADRACE_TOKEN; to change it, stop all nodes first"
                    )
                if relay and not estranged and not (looks := (looks + 1) % _LOOKS_A_RENEWAL):
                    await database.offer(url, _BUILD)
                news = {"url": url, "leader": owner.holder}
            except StoreError as error:
                news = {"url": url, "reason": str(error)}
            # Until the first look, requests wait on the port: a node that starts alone refuses none.
            relay = relay or await stack.enter_async_context(
                Relay.serving(listener.dup(), door.tls)
            )
            relay.aim(owner)
            if news != said:
                _log.info("helping", **(said := news))
            with suppress(ChildProcessError):
                os.waitpid(-1, os.WNOHANG)  # The children that it had before it started anew.
            await asyncio.sleep(_LOOK_S)
    return None


async def _watch(
    database: Database, store: PostgresStore, standbys: list[str], ending: asyncio.Event
) -> None:
    store.failure.add_done_callback(lambda failure: _start_anew(failure.result(), store, ending))
    try:
        async for leased in database.keep(store.epoch, _BUILD):
            if sorted(leased) != standbys:
                standbys[:] = sorted(leased)
                _log.info("helpers", urls=standbys)
    except StoreError as error:
        _start_anew(error, store, ending)


def _start_anew(error: StoreError, store: PostgresStore, ending: asyncio.Event) -> NoReturn:
    """Memory is ahead of the store, so all of it goes, as in a crash. The process keeps its id."""
    _log.error("store lost", reason=str(error))
    if ending.is_set():
        os._exit(1)
    os.execve(sys.executable, sys.orig_argv, os.environ | {_AGAIN: store.segments.name})
