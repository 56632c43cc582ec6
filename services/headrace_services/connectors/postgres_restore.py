"""Finds the rows that another copy of this store has written, so that the sink leaves them alone.

With each batch the sink notes, in the table `headrace_sinks`, which connection wrote it and its last
event. If a sink finds a note that it cannot have made, its store is a copy that has fallen behind.
The transactions since the last that the store knows of are then foreign. A row shows by its `xmin`
which transaction wrote it, so the target table needs no column for this.

Format 1 has neither notes nor transaction ids. After a restore of it, every earlier transaction is foreign.
"""

import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import asyncpg
from msgspec import Struct

from headrace_engine.storage.keys import SinkKey
from headrace_services.connectors.postgres_errors import savepoint
from headrace_services.connectors.postgres_table import ID, TargetTable
from headrace_services.connectors.sink_link import SinkLink

PROGRESS_TABLE = "headrace_sinks"

ALWAYS = -1
"""As the time that an event is about: earlier than any write of another copy."""
_XIDS = 2**32
"""`xmin` holds a transaction id modulo this."""
_UNPROVEN_SPANS_MAX = 100
"""With no notes, each reconnection to a busy server adds a span, and each span a test to every query."""
_NEXT_XID = "SELECT txid_snapshot_xmax(txid_current_snapshot())"


class Foreign(Struct, frozen=True):
    """The ids of transactions in which another copy of the store may have written."""

    start: int
    stop: int
    written_us: int
    """When that copy last wrote, or 0 if that is not known."""

    def wrote(self, row: str) -> str:
        """SQL for whether the row with that alias was last written in this span."""
        return (
            f"({row}.xmin::text::bigint - ({self.start})) & {_XIDS - 1} < {self.stop - self.start}"
        )


class RestoreGuard:
    """One connection's part in telling this store's writes from those of its copies."""

    def __init__(
        self, link: SinkLink, db: Any, table: TargetTable, connect: Callable[[], Awaitable[Any]]
    ) -> None:
        self._connect = connect
        self._second_db: Any = None
        self._link = link
        self._db = db
        self._table = table
        self._writer = os.urandom(8).hex()
        self._progress: str | None = None
        """The table of notes, in SQL. None if this role may not have one."""
        self._foreign = link.tree.get(SinkKey.FOREIGN, list[Foreign]) or []

    async def open(self) -> None:
        """Compare the last note with the store. What this stores must be durable before any write."""
        link = self._link
        self._progress = await self._open_progress()
        note = None
        if self._progress:
            query = f"SELECT * FROM {self._progress} WHERE name = $1"
            note = await self._db.fetchrow(query, link.name)
        now = await self._db.fetchval(_NEXT_XID)
        known = link.tree.get(SinkKey.NEXT_XID, int)
        oldest = now - _XIDS // 2
        writers = [self._writer]
        self._foreign = [span for span in self._foreign if oldest < span.stop <= now]
        if not self._progress:
            del self._foreign[:-_UNPROVEN_SPANS_MAX]
        if note is None:
            if known is None:
                link.tree.set(SinkKey.NEXT_XID, now)
                if link.restored_at is not None:
                    self._add(Foreign(max(oldest, 0), now, round(link.restored_at * 1e6)))
            elif not self._progress:
                self._add(Foreign(max(known, oldest), now, 0))  # Nothing shows that they are not.
        elif self._is_ours(note):
            writers.append(note["writer"])
        else:
            self._add(Foreign(max(known or 0, oldest), now, note["written_us"]))
        link.tree.set(SinkKey.WRITERS, writers)
        link.tree.set(SinkKey.FOREIGN, self._foreign)

    async def _open_progress(self) -> str | None:
        name = f"{self._table.schema}.{PROGRESS_TABLE}"
        try:
            async with savepoint(self._db):
                await self._db.execute("SELECT pg_advisory_xact_lock(hashtext($1))", name)
                if not await self._db.fetchval("SELECT to_regclass($1)::oid", name):
                    await self._db.execute(
                        f"""CREATE TABLE IF NOT EXISTS {name} (name text PRIMARY KEY, writer text,
                        last_offset bigint, last_event text, written_us bigint)"""
                    )
                # This needs the same privileges as a note does.
                await self._db.execute(
                    f"INSERT INTO {name} (name) SELECT name FROM {name} WHERE false "
                    "ON CONFLICT (name) DO UPDATE SET writer = excluded.writer"
                )
        except asyncpg.InsufficientPrivilegeError:
            return None
        return name

    def _is_ours(self, note: Any) -> bool:
        writers = self._link.tree.get(SinkKey.WRITERS, list[str]) or []
        last_event = self._link.event_id(note["last_offset"])
        return note["writer"] in writers and note["last_event"] == last_event

    def _add(self, span: Foreign) -> None:
        if span.start < span.stop:
            self._foreign = [*(old for old in self._foreign if old.start != span.start), span]
            self._link.tree.set(SinkKey.FOREIGN, self._foreign)

    def protects(self, row: str, about_us: str) -> str | None:
        """SQL for whether another copy wrote that row after that time. None if no row is protected."""
        if not (self._foreign and self._table.has_row_versions):
            return None
        return " OR ".join(
            f"{span.wrote(row)} AND {about_us} < {span.written_us}" for span in self._foreign
        )

    async def note_batch(self, last_offset: int) -> None:
        """Call this in the batch's transaction."""
        if not self._progress:
            await self._claim_own_xids()
            return
        await self._db.execute(
            f"""INSERT INTO {self._progress} VALUES ($1, $2, $3, $4, $5) ON CONFLICT (name) DO UPDATE
            SET writer = $2, last_offset = $3, last_event = $4, written_us = $5""",
            self._link.name,
            self._writer,
            last_offset,
            self._link.event_id(last_offset),
            round(self._link.engine.now() * 1e6),
        )

    async def _claim_own_xids(self) -> None:
        """With no note, a batch that commits just before a crash must not look like another's.

        Its savepoints have ids of their own, and only another transaction gets one above them all.
        """
        self._second_db = self._second_db or await self._connect()
        above = await self._second_db.fetchval("SELECT txid_current()")
        self._link.tree.set(SinkKey.NEXT_XID, above)
        await self._link.engine.journal.durable()

    async def note_commit(self) -> None:
        self._link.tree.set(SinkKey.NEXT_XID, await self._db.fetchval(_NEXT_XID))

    @asynccontextmanager
    async def across_rewrite(self) -> AsyncIterator[None]:
        """Keep revisable rows protected through a change of type, which gives every row a new `xmin`."""
        table = self._table
        ids = None
        if ID in table.columns and (protected := self.protects("t", str(ALWAYS))):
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
        self._add(Foreign(xid, xid + 1, max(span.written_us for span in self._foreign)))
        await self._link.engine.journal.durable()
