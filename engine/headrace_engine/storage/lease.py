"""Which node leads a PostgreSQL store, and which help it. Only the database's clock decides that."""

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

LEASE_S, _RENEW_S, _ANSWER_S = 5.0, 1.0, 4.0
_IDLE_S = 30.0
"""A firewall may silently drop a connection that idles, and a commit on it would hang."""
_VERSION_MIN = 14
_CREATING = 0x68656164
"""An advisory lock."""
_SETTINGS = {
    "application_name": "headrace",
    "headrace.format": str(FORMAT_VERSION),  # For postgres_fence.sql.
    # Plans are kept from when the tables were empty, and any table's index suits each statement.
    "enable_seqscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "jit": "off",
    "statement_timeout": "0",
}
_RENEW = """WITH lapsed AS (DELETE FROM headrace.helpers WHERE until < now() - interval '1 hour')
    UPDATE headrace.owner SET until = clock_timestamp() + $2 * interval '1s' WHERE epoch = $1 RETURNING ARRAY(
        SELECT url FROM headrace.helpers WHERE helpers.until > clock_timestamp() AND build = $3 AND url <> holder)"""
FAILURES = OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError


class Owner(NamedTuple):
    epoch: int
    holder: str | None
    """Its URL, while its lease lasts."""
    token: str = ""
    """A hash of its token."""


async def set_format(db: Any, version: int) -> None:
    await db.execute("UPDATE headrace.owner SET format = $1", version)
    await db.execute(Path(__file__).with_name("postgres_fence.sql").read_text())


class Database:
    """The connections to a PostgreSQL store, and the leases on it."""

    def __init__(self, url: str, segments: str | Path) -> None:
        """`segments` is a folder or a bucket, the same for every node."""
        if not url.startswith(("postgresql://", "postgres://")):
            raise StoreError("a store's URL begins with postgresql://")
        scheme, is_url, rest = str(segments).partition("://")
        if is_url and (scheme + is_url != S3 or "@" in rest):
            raise StoreError(
                "--segments is a folder, or like s3://bucket/folder with its keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )
        self._url, self.root = url, str(segments if is_url else Path(segments).resolve())
        self._shown = self.root.partition("?")[0]
        self._idle: dict[Any, float] = {}

    @cached_property
    def _hosts(self) -> Hosts:
        return Hosts(self._url)

    async def _connect(self) -> Any:
        try:
            return await self._hosts.connect(_ANSWER_S, server_settings=_SETTINGS)
        except (ValueError, OverflowError):  # Its message may quote a part of the password.
            raise StoreError(
                "the store's URL is not like postgresql://user:password@host:5432/database; "
                "percent-encode any odd character in it"
            ) from None

    @asynccontextmanager
    async def connection(self, limit_s: float | None = None) -> AsyncIterator[Any]:
        """One that fails, or is given up, is dropped. asyncpg's pool would wait on a dead server to reset it."""
        db = None
        try:
            async with asyncio.timeout(limit_s):
                for idle, since in list(self._idle.items()):
                    if idle.is_closed() or time.monotonic() - since > _IDLE_S:
                        del self._idle[idle]
                        idle.terminate()
                yield (db := self._idle.popitem()[0] if self._idle else await self._connect())
            self._idle[db] = time.monotonic()
            db = None
        except FAILURES as error:
            reason = str(error).partition("\n")[0] or "it does not answer"
            raise StoreError(f"cannot use the PostgreSQL store: {reason}") from error
        finally:
            if db:
                db.terminate()

    async def aclose(self) -> None:
        while self._idle:
            self._idle.popitem()[0].terminate()

    async def is_made(self, db: Any) -> bool:
        """Within a transaction, no other node makes it until that ends."""
        await db.execute("SELECT pg_advisory_xact_lock($1)", _CREATING)
        return bool(
            await db.fetchval("SELECT count(*) FROM pg_namespace WHERE nspname = 'headrace'")
        )

    async def make(self, db: Any) -> SegmentStore:
        """Its segments get a shelf of their own, so that no other store sweeps them."""
        if (
            db.get_server_version().major < _VERSION_MIN
            or db.get_settings().server_encoding != "UTF8"
        ):
            raise StoreError(
                f"the store needs PostgreSQL {_VERSION_MIN} or later, and a UTF8 database"
            )
        await db.execute(Path(__file__).with_name("postgres.sql").read_text())
        await db.execute(
            "INSERT INTO headrace.owner VALUES ($1, $2)",
            FORMAT_VERSION,
            store := secrets.token_hex(6),
        )
        await set_format(db, FORMAT_VERSION)
        await self._on_segment_store(
            (segment_store := SegmentStore(self.root, f"{SEGMENTS}-{store}")).make
        )
        return segment_store

    async def _on_segment_store(self, job: Callable[[], object]) -> object:
        try:
            return await asyncio.to_thread(job)
        except OSError as error:
            hint = (
                "; the bucket must exist, and AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY open it"
            )
            reason = str(error.strerror or error).partition(" To create buckets")[0].rstrip(".")
            raise StoreError(
                f"cannot use {self._shown}: {reason}{hint * self.root.startswith(S3)}"
            ) from None

    async def open(self, may_make: bool = True) -> SegmentStore:
        """Make the store if it is not there, and give the shelf of its segments."""
        async with self.connection() as db, db.transaction():
            if not await self.is_made(db):
                if not may_make:
                    raise StoreError("that database holds no store")
                return await self.make(db)
            version, store = await db.fetchrow("SELECT format, store FROM headrace.owner")
        refuse_newer(version, "the store")
        if not await self._on_segment_store(
            (segment_store := SegmentStore(self.root, f"{SEGMENTS}-{store}")).exists
        ):
            raise StoreError(
                f"{self._shown} lacks {segment_store.name}, the store's older events; give every node the same shared folder or bucket"
            )
        return segment_store

    async def owner(self) -> Owner:
        async with self.connection(_ANSWER_S) as db:
            return Owner(
                *await db.fetchrow(
                    "SELECT epoch, CASE WHEN until > clock_timestamp() THEN holder END, token FROM headrace.owner"
                )
            )

    async def claim(self, url: str, token: str = "") -> int | None:
        """A new epoch, if the lease has run out."""
        async with self.connection(_ANSWER_S) as db:
            epoch: int | None = await db.fetchval(
                "UPDATE headrace.owner SET epoch = epoch + 1, holder = $1, token = $3, until = clock_timestamp() + $2 * interval '1s' "
                "WHERE until <= clock_timestamp() RETURNING epoch",
                url,
                LEASE_S,
                token,
            )
        return epoch

    async def offer(self, url: str, build: str) -> None:
        """Take or renew a helper's lease."""
        async with self.connection(_ANSWER_S) as db:
            await db.execute(
                "INSERT INTO headrace.helpers VALUES ($1, $2, clock_timestamp() + $3 * interval '1s') "
                "ON CONFLICT (url) DO UPDATE SET (build, until) = (excluded.build, excluded.until)",
                url,
                build,
                LEASE_S,
            )

    async def keep(self, epoch: int, build: str) -> AsyncIterator[list[str]]:
        """Renew the leader's lease, and give the helpers of that build each time."""
        while True:
            async with self.connection(_ANSWER_S) as db:
                helpers = await db.fetchval(_RENEW, epoch, LEASE_S, build)
            if helpers is None:
                raise StoreError("another node has taken over")
            yield helpers
            await asyncio.sleep(_RENEW_S)

    async def release(self, epoch: int) -> None:
        with suppress(StoreError):  # It runs out by itself.
            async with self.connection(_ANSWER_S) as db:
                await db.execute(_RENEW, epoch, 0.0, "")
