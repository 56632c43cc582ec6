"""The store of a cluster, on PostgreSQL.

Any node may read it, but only the leader may commit. The leader got its epoch with the lease
(`lease.py`). A commit is one call of a stored procedure (`postgres.sql`), which first checks that
this epoch is still the current one. So a leader that has been replaced is fenced off, even if it
does not know that yet.

After any failure, of a read as well as of a commit, the store commits nothing more. Otherwise an
outage of the database could be recorded as the fault of the run that happened to meet it. The
leader watches `PostgresStore.failure`, and restarts.
"""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any

from headrace_broker.pacing import in_slices
from headrace_engine.storage import (
    AttemptRecord,
    BatchRecord,
    Changes,
    DueRun,
    FileMismatch,
    RunFilter,
    RunRecord,
    StoreError,
    ValueSize,
    copying,
    postgres_purge,
    purging,
    unpack_attempts,
)
from headrace_engine.storage.lease import Database, set_format
from headrace_engine.storage.postgres_rows import (
    ENTRY,
    KEYED_STATE,
    SEPARATOR,
    ItemName,
    apply,
    item_key,
    item_name,
)
from headrace_engine.storage.purging import DELETED, UnusedDocuments
from headrace_engine.storage.segment_store import SegmentStore

_CONCURRENT_READS_MAX = 4
_ITEMS_BETWEEN = """SELECT name, value FROM headrace.items
    WHERE headrace.head(name) BETWEEN headrace.head($1) AND headrace.head($2) AND name >= $1 AND name < $2
    ORDER BY headrace.head(name), name LIMIT $3"""
"""The first $3 items with names from $1 up to $2. Only a name's head is indexed."""
_ITEMS_NAMED = """SELECT name, value FROM unnest($1::bytea[]) AS wanted JOIN headrace.items
    ON headrace.head(name) = headrace.head(wanted) AND headrace.tail(name) = headrace.tail(wanted)"""
_SIZES = r"""SELECT found.* FROM unnest($1::bytea[]) AS prefix, LATERAL (
        SELECT name, length(value) FROM headrace.items
        WHERE headrace.head(name) BETWEEN headrace.head(prefix) AND headrace.head(prefix || '\xffff'::bytea)
            AND substr(name, 1, length(prefix)) = prefix
        ORDER BY headrace.head(name) LIMIT $2
    ) AS found LIMIT $2"""
"""The name and the size of up to $2 items whose names have the prefixes $1."""
_BATCHES = """WITH RECURSIVE found (start, stop, data, size) AS (
        SELECT -1::bigint, $2::bigint, ''::bytea, 0::bigint
    UNION ALL
        SELECT next.*, size + length(next.data) FROM found, LATERAL (
            SELECT start, stop, data FROM headrace.batches
            WHERE md5(stream) = md5($1) AND stream = $1 AND part = 0 AND stop > found.stop ORDER BY stop LIMIT 1
        ) AS next WHERE size = 0 OR (found.stop < $3 AND size < $4)
    ) SELECT $1, 0, start, stop, data FROM found WHERE start >= 0 ORDER BY stop"""
"""The batches of the stream $1 from the offset $2, one by one until the offset $3 or $4 bytes."""


def _without_nul(name: str) -> str:
    """Make a name safe to look up, as PostgreSQL's text cannot hold NUL.

    No stream or run has a NUL in its name, so it is right that the changed name finds nothing.
    """
    return name.replace("\0", "\1")


def _sql_limit(limit: int) -> int | None:
    """PostgreSQL takes NULL for no limit, where `Store` takes a negative number."""
    return None if limit < 0 else limit


class PostgresStore:
    """The `Store` on PostgreSQL. The methods are described in that protocol."""

    def __init__(self, database: Database, segments: SegmentStore, epoch: int) -> None:
        """`epoch` is the result of `Database.claim`, or -1 for a store that is only read."""
        self._database = database
        self.segments = segments
        self.epoch = epoch
        self.failure: asyncio.Future[StoreError] = asyncio.get_running_loop().create_future()
        """Resolves to the first error of a read or a commit."""
        self._read_slots = asyncio.Semaphore(_CONCURRENT_READS_MAX)
        self._unused_documents = UnusedDocuments()
        self._documents_lock = asyncio.Lock()
        """Keeps a commit and the deletion of documents apart."""

    def _record_failure(self, error: StoreError) -> None:
        if not self.failure.done():
            self.failure.set_result(error)

    async def commit(self, changes: Changes) -> None:
        if self.failure.done():
            raise self.failure.result()
        try:
            async with self._documents_lock, self._database.connection() as db:
                if changes.format:
                    async with db.transaction():
                        await apply(db, self.epoch, changes)
                        await set_format(db, changes.format)
                else:
                    await apply(db, self.epoch, changes)
                self._unused_documents.spare(changes.documents)
        except StoreError as error:
            self._record_failure(error)
            raise

    async def hide_runs(self, run_ids: list[str]) -> None:
        await self._write(postgres_purge.HIDE_RUNS, run_ids)

    async def purge_runs(self, run_ids: list[str]) -> None:
        prefixes = [item_name(ENTRY, run) for run in run_ids]
        prefixes += [KEYED_STATE + run.encode() for run in run_ids]
        bounds = purging.STEP_ROWS, purging.STEP_BYTES
        while await self._write(postgres_purge.DELETE_ATTEMPTS, run_ids, *bounds):
            pass
        while await self._write(postgres_purge.DELETE_ITEMS, prefixes, *bounds):
            pass
        await self._write(postgres_purge.DELETE_RUNS, run_ids)

    async def purge_documents(self) -> None:
        await self._unused_documents.search(self._read, schema="headrace.")
        while self._unused_documents:
            async with self._documents_lock:
                digests = self._unused_documents.take_step()
                await self._write(postgres_purge.DELETE_DOCUMENTS, digests)

    async def shrink(self, is_urgent: bool) -> None:
        """Do nothing: PostgreSQL's autovacuum makes the space reusable."""

    async def _write(self, sql: str, *values: object) -> int:
        """Execute a statement of `postgres_purge.py`, and return how many rows it has changed."""
        if self.failure.done():
            raise self.failure.result()
        try:
            async with self._database.connection() as db:
                status = await db.execute(sql, self.epoch, *values)
        except StoreError as error:
            self._record_failure(error)
            raise
        return int(status.split()[-1])

    async def _read(self, sql: str, *values: object) -> list[Any]:
        async def read() -> list[Any]:
            async with self._read_slots, self._database.connection() as db:
                return list(await db.fetch(sql, *values))

        try:
            # Cancelling a query would cost its connection, so let it finish if the caller leaves.
            return await asyncio.shield(read())
        except StoreError as error:
            self._record_failure(error)
            raise

    async def format(self) -> int:
        rows = await self._read("SELECT format FROM headrace.owner")
        return int(rows[0][0])

    async def runs(self, wanted: RunFilter, limit: int) -> list[RunRecord]:
        candidates = {
            "id = {0}": wanted.id,
            "left(name, 200) = left({0}, 200) AND name = {0}": wanted.name,
            "parent = {0}": wanted.parent,
            "id < {0}": wanted.before,
            "ended < {0}": wanted.ended_before,
            "state = ANY ({0})": [str(state) for state in wanted.states] or None,
            "state != {0}": None if wanted.states else DELETED,
        }
        conditions = []
        values: list[object] = [_sql_limit(limit)]
        for condition, value in candidates.items():
            if value is not None:
                values.append(_without_nul(value) if isinstance(value, str) else value)
                conditions.append(condition.format(f"${len(values)}"))
        where = " AND ".join(conditions)
        sql = f"SELECT * FROM headrace.runs WHERE {where} ORDER BY id DESC LIMIT $1"
        return [RunRecord(*row) async for row in in_slices(await self._read(sql, *values))]

    async def next_due_runs(self, limit: int) -> list[DueRun]:
        sql = """SELECT id, wake FROM headrace.runs
            WHERE state = 'waiting' AND wake IS NOT NULL ORDER BY wake LIMIT $1"""
        return [DueRun(*row) for row in await self._read(sql, limit)]

    async def count_runs_by_state(self) -> dict[str, int]:
        sql = "SELECT state, count(*) FROM headrace.runs WHERE state != $1 GROUP BY state"
        return dict(await self._read(sql, DELETED))

    async def document(self, digest: str) -> bytes:
        rows = await self._read("SELECT source FROM headrace.documents WHERE digest = $1", digest)
        return bytes(rows[0][0])

    async def entries(self, owner: str) -> list[tuple[str, bytes]]:
        prefix = item_name(ENTRY, owner)
        rows = await self._read(_ITEMS_BETWEEN, prefix, prefix + SEPARATOR, None)
        return [(item_key(name), value) async for name, value in in_slices(rows)]

    async def attempts(self, run: str) -> list[AttemptRecord]:
        sql = "SELECT slot, record FROM headrace.attempts WHERE run = $1"
        return unpack_attempts(run, await self._read(sql, _without_nul(run)))

    async def keyed_state(self, owner: str, keys: list[str]) -> dict[str, bytes]:
        names = [item_name(KEYED_STATE, owner, key) for key in keys]
        return {item_key(name): value for name, value in await self._read(_ITEMS_NAMED, names)}

    async def scan(self, owner: str, start: str, stop: str, limit: int) -> list[tuple[str, bytes]]:
        start_name = item_name(KEYED_STATE, owner, start)
        stop_name = item_name(KEYED_STATE, owner, stop)
        rows = await self._read(_ITEMS_BETWEEN, start_name, stop_name, _sql_limit(limit))
        return [(item_key(name), value) for name, value in rows]

    async def value_sizes(self, prefixes: list[str], limit: int) -> list[ValueSize]:
        rows = await self._read(_SIZES, [KEYED_STATE + each.encode() for each in prefixes], limit)
        items = ((ItemName.parse(name), size) for name, size in rows)
        return [ValueSize(name.owner, name.key, size) for name, size in items]

    async def batches(
        self, stream: str, start: int, stop: int, bytes_max: int
    ) -> list[BatchRecord]:
        rows = await self._read(_BATCHES, _without_nul(stream), start, stop, bytes_max)
        return [BatchRecord(*row) for row in rows]

    async def batch_bytes(self, stream: str, start: int, stop: int) -> int:
        sql = """SELECT coalesce(sum(length(data)), 0) FROM headrace.batches
            WHERE md5(stream) = md5($1) AND stream = $1 AND part = 0 AND stop > $2 AND stop <= $3"""
        rows = await self._read(sql, _without_nul(stream), start, stop)
        return int(rows[0][0])

    async def reclaim_space(self, on_damage: Callable[[str, str], None]) -> None:
        """Do nothing: PostgreSQL's autovacuum frees the space."""

    async def compare_log_files(self) -> FileMismatch:
        return FileMismatch(missing=[], unknown=[], ahead=[])

    async def copy_to(self, file: Path) -> None:
        await copying.to_sqlite(self._database, self.epoch, file)

    async def aclose(self) -> None:
        """Do nothing: the connections belong to the `Database`, which its creator closes."""
