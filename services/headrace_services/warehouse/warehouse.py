"""The server's side of a query: it resolves names, and supplies a worker process with rows.

Only a worker parses SQL. It is sent the question, with the catalog's views and cubes, and replies
with the streams and tables that it needs and the version of each that it has. For each one that is
out of date the warehouse sends a `Source`: the segment files to scan, and the newest batches, which
are still in the store. Those files are kept from deletion until the answer is complete.
"""

import itertools
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import ExitStack, aclosing
from functools import partial
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from headrace_broker.faults import failed
from headrace_dscl.elements.document import Stream
from headrace_dscl.errors import InvalidError, suggest
from headrace_dscl.expressions.sql import named
from headrace_engine.engine import Engine
from headrace_engine.questions import Question
from headrace_engine.rows import tables
from headrace_engine.rows.tables import Table
from headrace_engine.runtime.catalog import Catalog
from headrace_engine.runtime.declarations import CubeDefinition, cubes_of
from headrace_engine.runtime.scheduler import UnknownError
from headrace_engine.stages import BUILT_IN
from headrace_engine.storage import StoreError
from headrace_engine.workflow.lookup_tables import TableError, read_table
from headrace_engine.workflow.ports import Requester
from headrace_services.formats.declared import Declared
from headrace_services.warehouse import built_in
from headrace_services.warehouse.messages import CubePlan, Format, Limits, Request
from headrace_services.warehouse.pool import OverdueError, Pool

ANSWER_BYTES_MAX = 64 * 2**20
"""The size limit of an answer that a run keeps."""
_VIEW_FRESH_S = 1.0
_VIEW_CACHED_S = 60.0
_TAIL_BYTES_MAX = 256 * 2**20


class Definitions(msgspec.Struct):
    """The views and cubes that a query can use, by name."""

    views: dict[str, str]
    cubes: dict[str, CubeDefinition]


class _CachedView(NamedTuple):
    """The rows of a view that a `<lookup>` has read."""

    rows: Table
    fresh_until: float


class _CachedTable(NamedTuple):
    """The rows of a lookup table as last read, and the version by which workers know them."""

    rows: Table
    version: str


class Warehouse:
    """Answers queries over streams, tables, views and cubes. It implements `QueryService`."""

    def __init__(self, engine: Engine, catalog: Catalog, limits: Limits) -> None:
        self._engine = engine
        self._catalog = catalog
        self._pool = Pool(engine.store.segments, limits)
        self._tables: dict[str, _CachedTable] = {}
        self._views: dict[tuple[str, str], _CachedView] = {}
        """By the name of the view and the digest of the requester's document."""
        self._versions = itertools.count()

    def close(self) -> None:
        self._pool.close()

    def defined(self, requester: Requester | None = None) -> Definitions:
        """Return the catalog's views and cubes. Those of a requester's own document overrule them."""
        found = Definitions(self._catalog.views(), self._catalog.cubes())
        if requester:
            found.views |= requester.network.views
            found.cubes |= cubes_of(requester.network)
        return found

    async def view(self, name: str, requester: Requester) -> Table:
        """Return all rows of a view, as it lately was. It is the same table until they change."""
        key = name, requester.network.digest
        cached = self._views.get(key)
        if cached and self._engine.now() < cached.fresh_until:
            return cached.rows
        rows = tables.stamped(await self.rows(Question(f"FROM {named(name)}"), requester), 0)
        if cached and cached.rows.equals(rows):
            rows = cached.rows
        now = self._engine.now()
        self._views = {
            other: one
            for other, one in self._views.items()
            if one.fresh_until + _VIEW_CACHED_S > now
        }
        self._views[key] = _CachedView(rows, now + _VIEW_FRESH_S)
        return rows

    async def rows(self, question: Question, requester: Requester) -> Table:
        """Return the whole answer to a run's question, or raise `FailedError`."""
        data = bytearray()
        text = question.sql + question.where
        used = {name: value for name, value in question.variables.items() if f"${name}" in text}
        question = msgspec.structs.replace(question, variables=used)
        try:
            async with aclosing(self.answer(question, "arrow", requester)) as parts:
                async for part in parts:
                    data += part
                    if len(data) > ANSWER_BYTES_MAX:
                        message = f"the answer is over {ANSWER_BYTES_MAX >> 20} MiB"
                        raise InvalidError(message, "add a LIMIT, or ask for fewer columns")
        except InvalidError as error:
            kind: Any = "timeout" if isinstance(error, OverdueError) else "rejected"
            raise failed(kind, error.message, error.hint) from None
        except (UnknownError, StoreError) as error:
            raise failed("error", str(error)) from None
        return await self._engine.work(lambda: tables.concat_unmarked(_unpacked(bytes(data))))

    async def answer(
        self, question: Question, form: Format, requester: Requester | None = None
    ) -> AsyncGenerator[bytes]:
        """Yield an answer in parts. It covers every event that was acknowledged before it began."""
        engine = self._engine
        defined = self.defined(requester)
        cube = defined.cubes.get(question.cube)
        if question.cube and not cube:
            hint = suggest(question.cube, defined.cubes, "declare it in <streams>")
            raise UnknownError(f"no cube is named {question.cube!r}; {hint}")
        # A stream that a document names is there before its first event is.
        expected = [
            *engine.inputs.bounded,
            *engine.inputs.replayed,
            *self._catalog.declared_streams(),
            *(plan.source for plan in defined.cubes.values()),
        ]
        if requester:
            expected += itertools.chain(*requester.network.output_streams.values())
        names = {*engine.heads.values, *engine.tables, *BUILT_IN, *expected} - defined.views.keys()
        plan = CubePlan(**msgspec.structs.asdict(cube)) if cube else None
        request = Request(question, form, plan, defined.views, sorted(names))
        with ExitStack() as held:
            supply = partial(self._sources, requester, held)
            async with aclosing(self._pool.answer(request, supply)) as parts:
                async for part in parts:
                    yield part

    async def _sources(
        self, requester: Requester | None, held: ExitStack, versions: Mapping[str, str]
    ) -> dict[str, object]:
        """Return a `Source` for each name of which the worker lacks the present version."""
        sources: dict[str, object] = {}
        for name, version in versions.items():
            if requester:
                await self._engine.inputs.wait_until_read(name, requester.scope)
            if name in self._engine.tables:
                found = await self._table(name, version, requester)
            else:
                found = await self._stream(name, version, requester, held)
            if found:
                sources[name] = found
        return sources

    def declaration(self, name: str, requester: Requester | None) -> Stream | None:
        """Return a stream's declaration in the requester's document, or else in the catalog."""
        own = requester.network.streams.get(name) if requester else None
        return own or self._catalog.record_format(name)

    async def _table(self, name: str, version: str, requester: Requester | None) -> object:
        """Return a lookup table's `Source`, or None if `version` is the present one."""
        try:
            rows = await read_table(
                self._engine, name, self.declaration(name, requester), requester
            )
        except TableError as error:
            if requester:
                raise  # A run has handlers for it.
            raise InvalidError(error.fault.message, error.fault.hint) from None
        if name not in self._tables or self._tables[name].rows is not rows:
            self._tables[name] = _CachedTable(rows, f"table {next(self._versions)}")
        present = self._tables[name].version
        if present == version:
            return None
        return present, [], [(0, await self._engine.work(tables.pack, rows))], [], 0, None

    async def _stream(
        self, name: str, version: str, requester: Requester | None, held: ExitStack
    ) -> object:
        """Return a stream's `Source`, or None if `version` is the present one."""
        engine = self._engine
        log = engine.log
        await engine.compactor.compact_if_due(name)
        declared = Declared().updated(self.declaration(name, requester))
        shapes = {**built_in.COLUMNS.get(name, {}), **declared.shapes}
        while True:
            files = log.segments.of(name)
            start = log.segments.end(name)
            first = log[name].head.start_offset
            stop = log[name].head.end_offset
            held.enter_context(log.segments.holding(files))
            await log.check_before_scan(name, files)
            present = f"{first} {start} {stop} {[segment.file for segment in files]} {shapes}"
            if present == version:
                return None
            await engine.journal.durable()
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

    async def _tail(self, name: str, start: int, stop: int) -> list[tuple[int, bytes]] | None:
        """Return the batches that are not yet in segment files, or None if they have just moved."""
        if start == stop:
            return []
        batches = await self._engine.log.batches(name, start, stop, _TAIL_BYTES_MAX)
        if not batches or batches[0].start > start:
            if start == self._engine.log.segments.end(name):
                raise StoreError(f"the store lacks event {start} of {name!r}")
            return None
        if batches[-1].stop < stop:
            raise StoreError(f"too much of {name!r} waits to be compacted; the log says why")
        return [(batch.start, bytes(batch.data)) for batch in batches]


def _unpacked(data: bytes) -> Iterator[Table]:
    """Yield the tables of an answer in the format `arrow`. Each follows 8 bytes with its size."""
    end = 0
    while end < len(data):
        start = end + 8
        end = start + int.from_bytes(data[end:start], "little")
        yield tables.unpack(data[start:end])
