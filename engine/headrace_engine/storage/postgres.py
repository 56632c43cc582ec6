"""The store on PostgreSQL, which only the node that holds its lease can commit to."""

import asyncio
from pathlib import Path
from typing import Any

from headrace_engine.storage import (
    AttemptRecord,
    BatchRecord,
    Changes,
    RunFilter,
    RunRecord,
    StoreError,
    attempts_of,
    packed,
)
from headrace_engine.storage.lease import Database, set_format
from headrace_engine.storage.segment_store import SegmentStore

_ENTRY, _CELL, _APART = b"e", b"c", b"\xff"
"""UTF-8 has no byte 255."""
_READERS = 4
_BETWEEN = """SELECT name, value FROM headrace.items
    WHERE headrace.head(name) BETWEEN headrace.head($1) AND headrace.head($2) AND name >= $1 AND name < $2
    ORDER BY headrace.head(name), name LIMIT $3"""
_BATCHES = """WITH RECURSIVE found (start, stop, data, size) AS (
        SELECT -1::bigint, $2::bigint, ''::bytea, 0::bigint
    UNION ALL
        SELECT next.*, size + length(next.data) FROM found, LATERAL (
            SELECT start, stop, data FROM headrace.batches
            WHERE md5(stream) = md5($1) AND stream = $1 AND part = 0 AND stop > found.stop ORDER BY stop LIMIT 1
        ) AS next WHERE size = 0 OR (found.stop < $3 AND size < $4)
    ) SELECT $1, 0, start, stop, data FROM found WHERE start >= 0 ORDER BY stop"""


def _name(kind: bytes, owner: str, key: str = "") -> bytes:
    return b"%b%b\xff%b" % (kind, owner.encode(), key.encode())


def _key(name: bytes) -> str:
    return name.partition(_APART)[2].decode()


def row_of(name: bytes, value: bytes) -> tuple[str, tuple[str, str, bytes]]:
    """An item, as the table and row that it has in schema.sql."""
    return "entries" if name[:1] == _ENTRY else "cells", (
        name[1:].partition(_APART)[0].decode(),
        _key(name),
        value,
    )


def _text(name: str) -> str:
    """Text there cannot hold NUL. No stream's or run's name has one, so such a name finds nothing."""
    return name.replace("\0", "\1")


async def apply(db: Any, epoch: int, changes: Changes) -> None:
    items = [
        (_name(kind, *key), value)
        for kind, values in ((_ENTRY, changes.entries), (_CELL, changes.keyed_state))
        for key, value in values.items()
    ]
    await db.execute(
        "CALL headrace.apply($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)",
        epoch,
        list(changes.documents.items()),
        list(changes.runs.values()),
        # One statement may not change a row twice.
        list(
            {attempt[:2]: (*attempt[:2], packed(attempt)) for attempt in changes.attempts}.values()
        ),
        [_CELL + prefix.encode() for prefix in changes.cleared]
        + [_name(_ENTRY, run) for run in changes.dropped],
        changes.dropped,
        [name for name, value in items if value is None],
        [item for item in items if item[1] is not None],
        changes.batches,
        list(changes.trimmed),
        list(changes.trimmed.values()),
    )


class PostgresStore:
    """After any failure it commits nothing more, so that no outage is ever recorded as a run's own fault."""

    def __init__(self, database: Database, segments: SegmentStore, epoch: int) -> None:
        self._database, self.segments, self.epoch = database, segments, epoch
        self.failure: asyncio.Future[StoreError] = asyncio.get_running_loop().create_future()
        self._readers = asyncio.Semaphore(_READERS)

    def _note(self, error: StoreError) -> StoreError:
        if not self.failure.done():
            self.failure.set_result(error)
        return error

    async def commit(self, changes: Changes) -> None:
        if self.failure.done():
            raise self.failure.result()
        try:
            async with self._database.connection() as db:
                if changes.format:
                    async with db.transaction():
                        await apply(db, self.epoch, changes)
                        await set_format(db, changes.format)
                else:
                    await apply(db, self.epoch, changes)
        except StoreError as error:
            self._note(error)
            raise

    async def _read(self, sql: str, *values: object) -> list[Any]:
        async def read() -> list[Any]:
            async with self._readers, self._database.connection() as db:
                return list(await db.fetch(sql, *values))

        try:
            # A reader that leaves would cost a connection.
            return await asyncio.shield(read())
        except StoreError as error:
            self._note(error)
            raise

    async def format(self) -> int:
        return int((await self._read("SELECT format FROM headrace.owner"))[0][0])

    async def runs(self, wanted: RunFilter, limit: int) -> list[RunRecord]:
        tests = {
            "id = {0}": wanted.id,
            "left(name, 200) = left({0}, 200) AND name = {0}": wanted.name,
            "parent = {0}": wanted.parent,
            "id < {0}": wanted.before,
            "ended < {0}": wanted.ended_before,
            "state = ANY ({0})": [*map(str, wanted.states)] or None,
        }
        given = {
            test: _text(v) if isinstance(v, str) else v
            for test, v in tests.items()
            if v is not None
        }
        where = " AND ".join(["true", *(test.format(f"${n}") for n, test in enumerate(given, 2))])
        sql = f"SELECT * FROM headrace.runs WHERE {where} ORDER BY id DESC LIMIT $1"
        return [
            RunRecord(*row)
            for row in await self._read(sql, None if limit < 0 else limit, *given.values())
        ]

    async def sleepers(self, limit: int) -> list[tuple[str, float]]:
        sql = "SELECT id, wake FROM headrace.runs WHERE state = 'waiting' AND wake IS NOT NULL ORDER BY wake LIMIT $1"
        return [*map(tuple, await self._read(sql, limit))]

    async def census(self) -> dict[str, int]:
        return dict(await self._read("SELECT state, count(*) FROM headrace.runs GROUP BY state"))

    async def document(self, digest: str) -> bytes:
        return bytes(
            (await self._read("SELECT source FROM headrace.documents WHERE digest = $1", digest))[
                0
            ][0]
        )

    async def entries(self, owner: str) -> list[tuple[str, bytes]]:
        rows = await self._read(_BETWEEN, first := _name(_ENTRY, owner), first + _APART, None)
        return [(_key(name), value) for name, value in rows]

    async def attempts(self, run: str) -> list[AttemptRecord]:
        return attempts_of(
            run,
            await self._read(
                "SELECT slot, record FROM headrace.attempts WHERE run = $1", _text(run)
            ),
        )

    async def keyed_state(self, owner: str, keys: list[str]) -> dict[str, bytes]:
        sql = """SELECT name, value FROM unnest($1::bytea[]) AS wanted JOIN headrace.items
            ON headrace.head(name) = headrace.head(wanted) AND headrace.tail(name) = headrace.tail(wanted)"""
        return {
            _key(name): value
            for name, value in await self._read(sql, [_name(_CELL, owner, key) for key in keys])
        }

    async def scan(self, owner: str, start: str, stop: str, limit: int) -> list[tuple[str, bytes]]:
        rows = await self._read(
            _BETWEEN,
            _name(_CELL, owner, start),
            _name(_CELL, owner, stop),
            None if limit < 0 else limit,
        )
        return [(_key(name), value) for name, value in rows]

    async def batches(
        self, stream: str, start: int, stop: int, bytes_max: int
    ) -> list[BatchRecord]:
        return [
            BatchRecord(*row)
            for row in await self._read(_BATCHES, _text(stream), start, stop, bytes_max)
        ]

    async def copy_to(self, file: Path) -> None:
        from headrace_engine.storage.copying import to_sqlite

        await to_sqlite(self._database, self.epoch, file)

    async def aclose(self) -> None:
        """The connections are the database's."""
