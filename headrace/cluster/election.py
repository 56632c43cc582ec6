"""Leader election: the life of one node of a cluster.

A node starts as a standby. It polls the store's lease, relays requests to the node that holds it,
and claims it once it is free. A claim gives the node a new epoch, and the store refuses the commits
of any earlier epoch, which fences off a former leader.

The leader runs the server and renews the lease. If a renewal or a commit fails, what the leader has
in memory may be ahead of the store. So it replaces its own process with `exec`, and starts again as
a standby. A takeover is therefore the same as recovery from a crash.
"""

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
from headrace.api.serve import ListenAddress, serve_node
from headrace.client import check_server_url
from headrace.cluster.relay import Relay
from headrace.language import UsageError
from headrace.node.node import Settings
from headrace.schemas.server import Nodes
from headrace_dscl.network import digest
from headrace_engine.storage import StoreError, crash_file
from headrace_engine.storage.directory import make_private
from headrace_engine.storage.inventory import refuse_mismatch
from headrace_engine.storage.lease import LEASE_S, Database, Lease
from headrace_engine.storage.postgres import PostgresStore
from headrace_engine.storage.segment_store import SegmentStore

_POLL_S = 0.25
_POLLS_PER_REGISTRATION = 4
_REJOINING = "HEADRACE_REJOINING"
"""The environment variable in which a node that restarts itself passes on its segment store's name."""
_log = structlog.get_logger()


async def join(
    database: Database, data: Path, address: ListenAddress, url: str | None, settings: Settings
) -> None:
    """Run this node, as a standby and then as the leader, until it is told to stop."""
    if not os.environ.get("HEADRACE_TOKEN"):
        raise UsageError("--store needs HEADRACE_TOKEN, the same on every node")
    if url:
        check_server_url(url, "--url")
    # A mistake in the configuration must show now, not on the day that this node takes over.
    config.read(settings.config)
    shutdown = daemon.shutdown_event()
    with daemon.listen(address.host, address.port) as listener:
        host, port = listener.getsockname()[:2]
        if not url and ipaddress.ip_address(host).is_unspecified:
            raise UsageError(
                f"other nodes cannot reach {host}; give this node's own address as --url"
            )
        url = (url or daemon.url_of(address.host, port, address.tls)).rstrip("/")
        try:
            make_private(data)
        except OSError as error:
            raise UsageError(f"cannot use the data directory {data}: {error.strerror}") from None
        async with aclosing(database):
            segment_store = await _open_segment_store(database)
            epoch = await _stand_by(database, segment_store, listener, address, url, shutdown)
            if epoch:
                store = PostgresStore(database, segment_store, epoch)
                standbys: list[str] = []
                renewing = asyncio.create_task(
                    _keep_lease(database, store, data, standbys, shutdown)
                )
                try:
                    await serve_node(
                        data,
                        address,
                        listener,
                        settings,
                        shutdown,
                        store,
                        lambda: Nodes(leader=url, helpers=[*standbys]),
                    )
                finally:
                    renewing.cancel()
                    await asyncio.wait([renewing])
                    await database.release(epoch)


async def _open_segment_store(database: Database) -> SegmentStore:
    """Open and check the store, unless this node is rejoining, when the database may well be down."""
    name = os.environ.pop(_REJOINING, "")
    if name:
        return SegmentStore(database.root, name)
    segment_store = await database.open()
    await refuse_mismatch(PostgresStore(database, segment_store, -1))
    return segment_store


async def _stand_by(
    database: Database,
    segment_store: SegmentStore,
    listener: socket.socket,
    address: ListenAddress,
    url: str,
    shutdown: asyncio.Event,
) -> int | None:
    """Relay requests until this node wins the lease. Return its epoch, or None if told to stop first."""
    async with AsyncExitStack() as stack:
        logged: object = None
        relay: Relay | None = None
        owner = Lease(0, None)
        polls = 0
        polls_with_other_token = 0
        token = digest(f"{segment_store.name} {os.environ['HEADRACE_TOKEN']}".encode())
        while not shutdown.is_set():
            try:
                owner = await database.read_lease()
                if not owner.holder and (epoch := await database.claim(url, token)):
                    return epoch
                if owner.holder and owner.token != token:
                    polls_with_other_token += 1
                else:
                    polls_with_other_token = 0
                # Wait out one lease, which may be that of a node from before the token was changed.
                if polls_with_other_token > (LEASE_S + 1) / _POLL_S:
                    raise UsageError(
                        f"{owner.holder} leads with another HEADRACE_TOKEN; to change it, stop all nodes first"
                    )
                if relay and not polls_with_other_token:
                    polls += 1
                    if polls % _POLLS_PER_REGISTRATION == 0:
                        await database.register_standby(url)
                status = {"url": url, "leader": owner.holder}
            except StoreError as error:
                status = {"url": url, "reason": str(error)}
            # Until the first poll, requests wait on the port, so a node that starts alone refuses none.
            if relay is None:
                relay = await stack.enter_async_context(Relay.serving(listener.dup(), address.tls))
            relay.set_leader(owner)
            if status != logged:
                _log.info("helping", **status)
                logged = status
            with suppress(ChildProcessError):
                os.waitpid(-1, os.WNOHANG)  # Reap the children from before a restart.
            await asyncio.sleep(_POLL_S)
    return None


async def _keep_lease(
    database: Database,
    store: PostgresStore,
    data: Path,
    standbys: list[str],
    shutdown: asyncio.Event,
) -> None:
    """Renew the leader's lease, and keep `standbys` up to date. Restart if the store is lost."""
    store.failure.add_done_callback(
        lambda failure: _restart(failure.result(), store, data, shutdown)
    )
    try:
        async for registered in database.renew_lease(store.epoch):
            if sorted(registered) != standbys:
                standbys[:] = sorted(registered)
                _log.info("helpers", urls=standbys)
    except StoreError as error:
        _restart(error, store, data, shutdown)


def _restart(
    error: StoreError, store: PostgresStore, data: Path, shutdown: asyncio.Event
) -> NoReturn:
    """Discard all memory, which may be ahead of the store, as a crash would. The process id stays."""
    _log.error("store lost", reason=str(error))
    crash_file.discard(data)
    if shutdown.is_set():
        os._exit(1)
    os.execve(sys.executable, sys.orig_argv, os.environ | {_REJOINING: store.segments.name})
