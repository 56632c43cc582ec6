"""Protects the rows that another copy of this store has written, as after a restore from a backup.

With each batch, the sink updates its progress row in the table `headrace_sinks` with the id of the
connection and the last event. If a sink finds a progress row that it cannot have written, its store
is a copy that has fallen behind. All transactions since the last one that the store knows of are
then "foreign", and the sink does not overwrite their rows with older data. A row's `xmin` shows
which transaction wrote it, so the target table needs no extra column.

Format 1 has neither progress rows nor transaction ids. After a restore of format 1, every earlier
transaction is foreign.
"""

import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import asyncpg
from msgspec import Struct

from headrace_engine.storage.keys import SinkKey
from headrace_services.connectors.postgres.errors import savepoint
from headrace_services.connectors.postgres.table import ID, TargetTable
from headrace_services.connectors.sink_context import SinkTaskContext

PROGRESS_TABLE = "headrace_sinks"

ALWAYS = -1
"""A row time that is earlier than any write of another copy, so every foreign row is protected."""
_XIDS = 2**32
"""`xmin` holds a transaction id modulo this."""
_UNPROVEN_SPANS_MAX = 100
"""Without a progress table, each reconnection to a busy server adds a span, which slows queries."""
_NEXT_XID = "SELECT txid_snapshot_xmax(txid_current_snapshot())"


class ForeignSpan(Struct, frozen=True):
    """A range of transaction ids in which another copy of the store may have written."""

    start: int
    stop: int
    written_us: int
    """When that copy last wrote, or 0 if that is not known."""

    def wrote(self, row: str) -> str:
        """Return SQL that tests whether the row with this alias was last written in the span."""
        return (
            f"({row}.xmin::text::bigint - ({self.start})) & {_XIDS - 1} < {self.stop - self.start}"
        )


class RestoreGuard:
    """Distinguishes this store's writes from those of its copies, for one connection."""

    def __init__(
        self,
        context: SinkTaskContext,
        db: Any,
        table: TargetTable,
        connect: Callable[[], Awaitable[Any]],
    ) -> None:
        self._connect = connect
        self._second_db: Any = None
        self._context = context
        self._db = db
        self._table = table
        self._writer = os.urandom(8).hex()
        self._progress_table: str | None = None
        """The progress table's name in SQL, or None if the role lacks the privileges for it."""
        self._foreign = context.tree.get(SinkKey.FOREIGN, list[ForeignSpan]) or []

    async def open(self) -> None:
        """Compare the progress row with the stored state, and record any foreign span.

        The state that this sets must be durable before the sink writes.
        """
        context = self._context
        self._progress_table = await self._open_progress()
        progress = None
        if self._progress_table:
            query = f"SELECT * FROM {self._progress_table} WHERE name = $1"
            progress = await self._db.fetchrow(query, context.name)
        now = await self._db.fetchval(_NEXT_XID)
        known = context.tree.get(SinkKey.NEXT_XID, int)
        oldest = now - _XIDS // 2
        writers = [self._writer]
        self._foreign = [span for span in self._foreign if oldest < span.stop <= now]
        if not self._progress_table:
            del self._foreign[:-_UNPROVEN_SPANS_MAX]
        if progress is None:
            if known is None:
                context.tree.set(SinkKey.NEXT_XID, now)
                if context.restored_at is not None:
                    self._add(ForeignSpan(max(oldest, 0), now, round(context.restored_at * 1e6)))
            elif not self._progress_table:
                # Without a progress table, any transaction since then may be foreign.
                self._add(ForeignSpan(max(known, oldest), now, 0))
            else:
                context.end_restore_check()  # No copy of the store has written anything.
        elif self._is_ours(progress):
            writers.append(progress["writer"])
            context.end_restore_check()
        else:
            self._add(ForeignSpan(max(known or 0, oldest), now, progress["written_us"]))
        context.tree.set(SinkKey.WRITERS, writers)
        context.tree.set(SinkKey.FOREIGN, self._foreign)

    async def _open_progress(self) -> str | None:
        """Create the progress table if needed. Return its name, or None if the role cannot use it."""
        name = f"{self._table.schema}.{PROGRESS_TABLE}"
        try:
            async with savepoint(self._db):
                await self._db.execute("SELECT pg_advisory_xact_lock(hashtext($1))", name)
                if not await self._db.fetchval("SELECT to_regclass($1)::oid", name):
                    await self._db.execute(
                        f"""CREATE TABLE IF NOT EXISTS {name} (name text PRIMARY KEY, writer text,
                        last_offset bigint, last_event text, written_us bigint)"""
                    )
                # This needs the same privileges as `record_batch` does.
                await self._db.execute(
                    f"INSERT INTO {name} (name) SELECT name FROM {name} WHERE false "
                    "ON CONFLICT (name) DO UPDATE SET writer = excluded.writer"
                )
        except asyncpg.InsufficientPrivilegeError:
            return None
        return name

    def _is_ours(self, progress: Any) -> bool:
        writers = self._context.tree.get(SinkKey.WRITERS, list[str]) or []
        last_event = self._context.event_id(progress["last_offset"])
        return progress["writer"] in writers and progress["last_event"] == last_event

    def _add(self, span: ForeignSpan) -> None:
        if span.start < span.stop:
            self._foreign = [*(old for old in self._foreign if old.start != span.start), span]
            self._context.tree.set(SinkKey.FOREIGN, self._foreign)

    def protects(self, row: str, row_time_us: str) -> str | None:
        """Return SQL that tests whether another copy wrote `row` after the time `row_time_us`.

        Returns None if no row is protected.
        """
        if not (self._foreign and self._table.has_row_versions):
            return None
        return " OR ".join(
            f"{span.wrote(row)} AND {row_time_us} < {span.written_us}" for span in self._foreign
        )

    async def record_batch(self, last_offset: int) -> None:
        """Record a batch as this store's own. Call this in the batch's transaction."""
        if not self._progress_table:
            await self._claim_own_xids()
            return
        await self._db.execute(
            f"""INSERT INTO {self._progress_table} VALUES ($1, $2, $3, $4, $5) ON CONFLICT (name) DO UPDATE
            SET writer = $2, last_offset = $3, last_event = $4, written_us = $5""",
            self._context.name,
            self._writer,
            last_offset,
            self._context.event_id(last_offset),
            round(self._context.engine.now() * 1e6),
        )

    async def _claim_own_xids(self) -> None:
        """Store a transaction id that is above all of the batch's, before the batch commits.

        Without a progress row, a batch that commits just before a crash would otherwise look
        foreign. The batch's savepoints have ids of their own, and only another transaction gets an
        id above them all.
        """
        self._second_db = self._second_db or await self._connect()
        above = await self._second_db.fetchval("SELECT txid_current()")
        self._context.tree.set(SinkKey.NEXT_XID, above)
        await self._context.engine.journal.durable()

    async def record_commit(self) -> None:
        """Store that all transactions so far are accounted for. Call this after each commit."""
        self._context.tree.set(SinkKey.NEXT_XID, await self._db.fetchval(_NEXT_XID))

    @asynccontextmanager
    async def across_rewrite(self) -> AsyncIterator[None]:
        """Keep revisable rows protected through a change of type, which gives every row a new `xmin`."""
        table = self._table
        ids = None
        protected = self.protects("t", str(ALWAYS))
        if ID in table.columns and protected:
            ids = await self._db.fetchval(
                f"SELECT array_agg({ID}) FROM {table.name} t "
                f"WHERE ({protected}) AND {ID} NOT LIKE 'headrace-%'"
            )
        yield
        if not ids:
            return
        async with savepoint(self._db):  # A savepoint has a transaction id of its own.
            xmin, parent = await self._db.fetchrow(
                f"""WITH marked AS (
                    UPDATE {table.name} SET {ID} = {ID} WHERE {ID} = ANY($1) RETURNING xmin
                ) SELECT min(xmin::text::bigint), txid_current() FROM marked""",
                ids,
            )
        xid = parent + (xmin - parent) % _XIDS
        self._add(ForeignSpan(xid, xid + 1, max(span.written_us for span in self._foreign)))
        await self._context.engine.journal.durable()
