"""The connections to a PostgreSQL store, and the lease that makes one node its leader.

The lease is the one row of `headrace.owner`: a holder, an expiry time and an epoch. A node may claim
the lease once it has expired, and a claim raises the epoch. The leader then renews the lease every
second. Only the database's clock is ever consulted, so the nodes' clocks need not agree.

The lease only decides when a takeover may happen. Safety comes from fencing: each commit carries its
node's epoch, and the database refuses any but the current one. So a leader that freezes and wakes
up after a takeover can write nothing.

The other nodes are standbys. Each keeps a registration in `headrace.helpers`, which expires like a
lease, so that the leader can list them. `headrace/cluster/election.py` drives all of this.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import asyncpg

from headrace_engine.storage import FORMAT_VERSION, StoreError
from headrace_engine.storage.directory import SEGMENTS
from headrace_engine.storage.hosts import Hosts
from headrace_engine.storage.migrations import refuse_newer
from headrace_engine.storage.segment_store import S3, SegmentStore

LEASE_S = 5.0
_RENEW_EVERY_S = 1.0
_TIMEOUT_S = 4.0
"""For connecting, and for each statement about the lease. It is shorter than the lease."""
_IDLE_S = 30.0
"""A connection idle for longer is not reused: a firewall may have dropped it, and a commit would hang."""
_VERSION_MIN = 14
_CREATION_LOCK = 0x68656164
"""The key of the advisory lock that lets only one node at a time create the store."""
_SETTINGS = {
    "application_name": "headrace",
    "headrace.format": str(FORMAT_VERSION),  # For postgres_fence.sql.
    # Cached plans date from when the tables were empty, and would scan them. Every statement has
    # an index that suits it, so the planner is told to use indexes.
    "enable_seqscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "jit": "off",
    "statement_timeout": "0",
}
_CLAIM = """UPDATE headrace.owner
    SET epoch = epoch + 1, holder = $1, token = $3, until = clock_timestamp() + $2 * interval '1s'
    WHERE until <= clock_timestamp() RETURNING epoch"""
_RENEW = """WITH lapsed AS (DELETE FROM headrace.helpers WHERE until < now() - interval '1 hour')
    UPDATE headrace.owner SET until = clock_timestamp() + $2 * interval '1s' WHERE epoch = $1
    RETURNING ARRAY(
        SELECT url FROM headrace.helpers
        WHERE helpers.until > clock_timestamp() AND build = '' AND url <> holder)"""
"""Makes the lease of the epoch $1 expire in $2 seconds, and returns the URLs of the standbys."""
_REGISTER = """INSERT INTO headrace.helpers VALUES ($1, '', clock_timestamp() + $2 * interval '1s')
    ON CONFLICT (url) DO UPDATE SET (build, until) = (excluded.build, excluded.until)"""
FAILURES = OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError


class Lease(NamedTuple):
    """The state of the lease, as a node has read it."""

    epoch: int
    holder: str | None
    """The leader's URL, or None if the lease has expired."""
    token: str = ""
    """A hash of the leader's access token, by which a standby checks that it has the same."""


async def set_format(db: Any, version: int) -> None:
    """Record the store's format, and install the trigger that keeps older nodes from leading."""
    await db.execute("UPDATE headrace.owner SET format = $1", version)
    await db.execute(Path(__file__).with_name("postgres_fence.sql").read_text())


def _segments_root(segments: str) -> str:
    """Return a folder's absolute path, or an S3 URL as it is. Refuse any other URL."""
    if "://" not in segments:
        return str(Path(segments).resolve())
    if not segments.startswith(S3) or "@" in segments:
        raise StoreError(
            "--segments is a folder, or like s3://bucket/folder "
            "with its keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    return segments


class Database:
    """A node's handle on PostgreSQL: it pools connections, creates the store and takes the lease."""

    def __init__(self, url: str, segments: str | Path) -> None:
        """`segments` is the folder or the S3 URL for segment files, the same on every node."""
        if not url.startswith(("postgresql://", "postgres://")):
            raise StoreError("a store's URL begins with postgresql://")
        self._url = url
        self.root = _segments_root(str(segments))
        """The absolute path or the URL under which the store's segment store lies."""
        self._root_for_messages = self.root.partition("?")[0]
        self._idle_since: dict[Any, float] = {}
        """The pool: each idle connection, with the monotonic time at which it was last used."""

    @cached_property
    def _hosts(self) -> Hosts:
        return Hosts(self._url)

    async def _connect(self) -> Any:
        try:
            return await self._hosts.connect(_TIMEOUT_S, server_settings=_SETTINGS)
        except ValueError, OverflowError:  # The message may quote a part of the password.
            raise StoreError(
                "the store's URL is not like postgresql://user:password@host:5432/database; "
                "percent-encode any odd character in it"
            ) from None

    @asynccontextmanager
    async def connection(self, limit_s: float | None = None) -> AsyncIterator[Any]:
        """Lend a connection for at most `limit_s`, and turn its failures into `StoreError`.

        A connection whose user fails or is cancelled is terminated. asyncpg's own pool would try to
        reset it, and so wait on a dead server.
        """
        db = None
        try:
            async with asyncio.timeout(limit_s):
                db = await self._acquire()
                yield db
            self._idle_since[db] = time.monotonic()
            db = None
        except FAILURES as error:
            reason = str(error).partition("\n")[0] or "it does not answer"
            raise StoreError(f"cannot use the PostgreSQL store: {reason}") from error
        finally:
            if db is not None:
                db.terminate()

    async def _acquire(self) -> Any:
        """Discard stale connections, and return the most recently used of the rest, or a new one."""
        for db, since in list(self._idle_since.items()):
            if db.is_closed() or time.monotonic() - since > _IDLE_S:
                del self._idle_since[db]
                db.terminate()
        if not self._idle_since:
            return await self._connect()
        db, _ = self._idle_since.popitem()
        return db

    async def aclose(self) -> None:
        """Close the idle connections."""
        for db in self._idle_since:
            db.terminate()
        self._idle_since.clear()

    async def has_store(self, db: Any) -> bool:
        """Return whether the store exists. No other node can create it until the transaction ends."""
        await db.execute("SELECT pg_advisory_xact_lock($1)", _CREATION_LOCK)
        sql = "SELECT count(*) FROM pg_namespace WHERE nspname = 'headrace'"
        return bool(await db.fetchval(sql))

    async def create_store(self, db: Any) -> SegmentStore:
        """Create the schema and an empty segment store, and return the segment store.

        Its name has a random id, so that stores can share a root and never delete each other's files.
        """
        is_too_old = db.get_server_version().major < _VERSION_MIN
        if is_too_old or db.get_settings().server_encoding != "UTF8":
            raise StoreError(
                f"the store needs PostgreSQL {_VERSION_MIN} or later, and a UTF8 database"
            )
        await db.execute(Path(__file__).with_name("postgres.sql").read_text())
        store_id = secrets.token_hex(6)
        await db.execute("INSERT INTO headrace.owner VALUES ($1, $2)", FORMAT_VERSION, store_id)
        await set_format(db, FORMAT_VERSION)
        segment_store = self._segment_store(store_id)
        await self._on_segment_store(segment_store.make)
        return segment_store

    def _segment_store(self, store_id: str) -> SegmentStore:
        return SegmentStore(self.root, f"{SEGMENTS}-{store_id}")

    async def _on_segment_store(self, operation: Callable[[], object]) -> object:
        """Run a blocking operation of the segment store, and turn its failure into `StoreError`."""
        try:
            return await asyncio.to_thread(operation)
        except OSError as error:
            # Arrow's advice on creating buckets names an option that Headrace's users do not have.
            reason = str(error.strerror or error).partition(" To create buckets")[0].rstrip(".")
            message = f"cannot use {self._root_for_messages}: {reason}"
            if self.root.startswith(S3):
                message += (
                    "; the bucket must exist, "
                    "and AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY open it"
                )
            raise StoreError(message) from None

    async def open(self, may_make: bool = True) -> SegmentStore:
        """Check the store, or create it if there is none and `may_make`. Return its segment store."""
        async with self.connection() as db, db.transaction():
            if not await self.has_store(db):
                if not may_make:
                    raise StoreError("that database holds no store")
                return await self.create_store(db)
            version, store_id = await db.fetchrow("SELECT format, store FROM headrace.owner")
        refuse_newer(version, "the store")
        segment_store = self._segment_store(store_id)
        if not await self._on_segment_store(segment_store.exists):
            raise StoreError(
                f"{self._root_for_messages} lacks {segment_store.name}, the store's older events; "
                "give every node the same shared folder or bucket"
            )
        return segment_store

    async def read_lease(self) -> Lease:
        """Return the present state of the lease."""
        sql = """SELECT epoch, CASE WHEN until > clock_timestamp() THEN holder END, token
            FROM headrace.owner"""
        async with self.connection(_TIMEOUT_S) as db:
            return Lease(*await db.fetchrow(sql))

    async def claim(self, url: str, token: str = "") -> int | None:
        """Take the lease and return the new epoch, or return None if the lease has not expired."""
        async with self.connection(_TIMEOUT_S) as db:
            epoch: int | None = await db.fetchval(_CLAIM, url, LEASE_S, token)
        return epoch

    async def register_standby(self, url: str) -> None:
        """List a node as a standby, for as long as a lease lasts."""
        async with self.connection(_TIMEOUT_S) as db:
            await db.execute(_REGISTER, url, LEASE_S)

    async def renew_lease(self, epoch: int) -> AsyncIterator[list[str]]:
        """Renew the leader's lease every second, and yield the standbys' URLs each time.

        Raise `StoreError` if a renewal fails, or if another node has taken over.
        """
        while True:
            async with self.connection(_TIMEOUT_S) as db:
                standbys = await db.fetchval(_RENEW, epoch, LEASE_S)
            if standbys is None:
                raise StoreError("another node has taken over")
            yield standbys
            await asyncio.sleep(_RENEW_EVERY_S)

    async def release(self, epoch: int) -> None:
        """End this epoch's lease now, so that a standby need not wait for it to expire."""
        with suppress(StoreError):  # The lease then expires by itself.
            async with self.connection(_TIMEOUT_S) as db:
                await db.execute(_RENEW, epoch, 0.0)
