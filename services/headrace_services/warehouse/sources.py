"""Supplies a query's worker with the streams and tables that it lacks.

For each it sends a `Source`: the segment files to scan, and the newest batches, which are still in
the store. The files are kept from deletion until the answer is complete. A large table is
written to a file, so that neither process holds a copy of it in memory.
"""

import asyncio
import itertools
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import NamedTuple

import pyarrow as pa

from headrace_dscl.elements.document import Stream
from headrace_dscl.errors import InvalidError
from headrace_engine.engine import Engine
from headrace_engine.rows import tables
from headrace_engine.rows.tables import Table
from headrace_engine.storage import StoreError
from headrace_engine.workflow.lookup_tables import TableError, read_table
from headrace_engine.workflow.ports import Requester
from headrace_services.formats.declared import Declared
from headrace_services.warehouse import built_in
from headrace_services.warehouse.pool import DiskFullError, OutgrownError

TAIL_BYTES_MAX = 256 * 2**20
TAIL_SHARE = 1 / 4
"""How much of a query's allowance of memory its tails and tables may have, as they are sent."""


class TableVersions:
    """Numbers the contents of lookup tables, so that a worker can say which it has."""

    def __init__(self) -> None:
        self._latest: dict[str, _Version] = {}
        self._numbers = itertools.count()

    def of(self, name: str, rows: Table) -> str:
        if name not in self._latest or self._latest[name].rows() is not rows:
            self._latest[name] = _Version(weakref.ref(rows), f"table {next(self._numbers)}")
        return self._latest[name].text


class _Version(NamedTuple):
    """The rows of a table as last read, which are not kept in memory for this, and their version."""

    rows: Callable[[], Table | None]
    text: str


class Sources:
    """The `Supplier` of one query."""

    def __init__(
        self,
        engine: Engine,
        requester: Requester | None,
        declaration: Callable[[str], Stream | None],
        table_versions: TableVersions,
        held: ExitStack,
    ) -> None:
        self._engine = engine
        self._requester = requester
        self._declaration = declaration
        self._table_versions = table_versions
        self._held = held
        self._preparing: asyncio.Task[None] | None = None
        self._tables: dict[str, Table] = {}
        self._acknowledged: dict[str, int] = {}
        """By stream: the offset up to which the query must see its events."""
        self._room_bytes = 0
        """What the tails and tables that are still to be sent may have."""

    def prepare(self, names: list[str]) -> asyncio.Task[None]:
        if not self._preparing:
            self._preparing = asyncio.create_task(self._prepare(names))
            self._held.callback(self._preparing.cancel)
        return self._preparing

    async def _prepare(self, names: list[str]) -> None:
        """Wait for bounded inputs to end, read the tables, and compact the streams."""
        engine = self._engine
        for name in names:
            if self._requester:
                await engine.inputs.wait_until_read(name, self._requester.scope)
            if name in engine.tables:
                self._tables[name] = await self._read_table(name)
            else:
                self._acknowledged[name] = engine.log[name].head.end_offset
                await engine.compactor.compact_if_due(name)

    async def compact(self) -> None:
        """Compact even short tails, as their stored size does not tell their size in memory."""
        for name, acknowledged in list(self._acknowledged.items()):
            await self._engine.compactor.compact_if_due(name, due_before=acknowledged)

    async def _read_table(self, name: str) -> Table:
        try:
            return await read_table(self._engine, name, self._declaration(name), self._requester)
        except TableError as error:
            if self._requester:
                raise  # A run has handlers for it.
            raise InvalidError(error.fault.message, error.fault.hint) from None

    async def sources(self, versions: Mapping[str, str], allowance_bytes: int) -> dict[str, object]:
        self._room_bytes = int(allowance_bytes * TAIL_SHARE)
        sources: dict[str, object] = {}
        for name, version in versions.items():
            if name in self._engine.tables:
                found = await self._table(name, version)
            else:
                found = await self._stream(name, version)
            if found:
                sources[name] = found
        return sources

    async def _table(self, name: str, version: str) -> object:
        """Return a lookup table's `Source`, or None if `version` is the present one."""
        rows = self._tables[name]
        present = self._table_versions.of(name, rows)
        if present == version:
            return None
        space = self._engine.spill_space
        size_bytes = rows.get_total_buffer_size()
        if size_bytes <= self._room_bytes or space is None:
            self._room_bytes -= size_bytes
            return present, [], [(0, await self._engine.work(tables.pack, rows))], [], 0, None
        try:
            with space.quota() as quota_bytes:
                if size_bytes > quota_bytes:
                    raise DiskFullError
                file = self._held.enter_context(space.lend_folder()) / "table.arrows"
                await self._engine.work(_write, rows, str(file))
        except OSError:
            raise DiskFullError from None
        return present, [], [], [], 0, None, b"", str(file)

    async def _stream(self, name: str, version: str) -> object:
        """Return a stream's `Source`, or None if `version` is the present one."""
        engine = self._engine
        log = engine.log
        acknowledged = self._acknowledged[name]
        declared = Declared().updated(self._declaration(name))
        shapes = {**built_in.COLUMNS.get(name, {}), **declared.shapes}
        while True:
            files = log.segments.of(name)
            start = log.segments.end(name)
            first = log[name].head.start_offset
            # What has come since is left out of the tail, as there is no bound on it.
            stop = max(start, acknowledged) if first <= acknowledged else log[name].head.end_offset
            self._held.enter_context(log.segments.holding(files))
            await log.check_before_scan(name, files)
            present = f"{first} {start} {stop} {[segment.file for segment in files]} {shapes}"
            if present == version:
                return None
            await log[name].durable(stop)
            tail = await self._tail(name, start, stop)
            if tail is not None:
                break
        schemas = log.segments.removed_schemas(name)
        fields = pa.schema({field: tables.arrow_type(s) for field, s in shapes.items()})
        return (
            present,
            files,
            tail,
            [each.serialize().to_pybytes() for each in schemas],
            first,
            stop,
            fields.serialize().to_pybytes(),
        )

    async def _tail(
        self, name: str, start: int, stop: int
    ) -> list[tuple[int, bytes | memoryview]] | None:
        """Return the batches that are not yet in segment files, or None if they have just moved."""
        if start == stop:
            return []
        bytes_max = min(max(self._room_bytes, 1), TAIL_BYTES_MAX)
        batches = await self._engine.log.batches(name, start, stop, bytes_max)
        if not batches or batches[0].start > start:
            if start == self._engine.log.segments.end(name):
                raise StoreError(f"the store lacks event {start} of {name!r}")
            return None
        if batches[-1].stop < stop:
            raise BacklogError(
                f"too much of {name!r} waits to be compacted", "the log says why; or raise --memory"
            )
        self._room_bytes -= sum(len(batch.data) for batch in batches)
        return [(batch.start, batch.data) for batch in batches]


def _write(rows: Table, file: str) -> None:
    with pa.OSFile(file, "wb") as sink, pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_table(rows)


class BacklogError(OutgrownError):
    """A stream's tail is too long for a worker. The query may succeed after compaction."""
