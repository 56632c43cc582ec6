"""The server's side of a query: it resolves names, and supplies a worker process with rows.

Only a worker parses SQL. It is sent the question, with the catalog's views and cubes, and replies
with the streams and tables that it needs and the version of each that it has. `sources.py` supplies
those that are out of date.
"""

import itertools
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from functools import partial
from typing import Any, NamedTuple

import msgspec

from headrace_broker.faults import failed
from headrace_dscl.elements.document import Stream
from headrace_dscl.errors import InvalidError, suggest
from headrace_dscl.expressions.sql import named
from headrace_engine.engine import Engine
from headrace_engine.process_pool import unless_halted
from headrace_engine.questions import Question
from headrace_engine.rows import tables
from headrace_engine.rows.tables import Table
from headrace_engine.runtime.catalog import Catalog
from headrace_engine.runtime.declarations import CubeDefinition, cubes_of
from headrace_engine.runtime.scheduler import UnknownError
from headrace_engine.stages import BUILT_IN
from headrace_engine.storage import StoreError
from headrace_engine.workflow.ports import Requester
from headrace_services.warehouse.messages import CubePlan, Format, Limits, Request
from headrace_services.warehouse.pool import DiskFullError, OverdueError, QueryRunner
from headrace_services.warehouse.sources import BacklogError, Sources, TableVersions
from headrace_services.warehouse.spool import spooled

ANSWER_BYTES_MAX = 64 * 2**20
"""The size limit of an answer that a run keeps, as it is stored."""
ANSWER_UNPACKED_SHARE = 1 / 8
"""Its limit in memory, as a share of the budget."""
_VIEW_FRESH_S = 1.0
_VIEW_CACHED_S = 60.0


class Definitions(msgspec.Struct):
    """The views and cubes that a query can use, by name."""

    views: dict[str, str]
    cubes: dict[str, CubeDefinition]


class _CachedView(NamedTuple):
    """The rows of a view that a `<lookup>` has read."""

    rows: Table
    fresh_until: float


class Warehouse:
    """Answers queries over streams, tables, views and cubes. It implements `QueryService`."""

    def __init__(self, engine: Engine, catalog: Catalog, limits: Limits) -> None:
        self._engine = engine
        self._catalog = catalog
        self._pool = QueryRunner(
            engine.processes, engine.store.segments, limits, engine.spill_space
        )
        self._table_versions = TableVersions()
        self._views: dict[tuple[str, str], _CachedView] = {}
        """By the name of the view and the digest of the requester's document."""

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
        text = question.sql + question.where
        used = {name: value for name, value in question.variables.items() if f"${name}" in text}
        question = msgspec.structs.replace(question, variables=used)
        try:
            pieces = await unless_halted(requester.scope, self._pieces(question, requester))
        except (DiskFullError, BacklogError) as error:
            raise failed("error", error.message, error.hint) from None
        except InvalidError as error:
            kind: Any = "timeout" if isinstance(error, OverdueError) else "rejected"
            raise failed(kind, error.message, error.hint) from None
        except (UnknownError, StoreError) as error:
            raise failed("error", str(error)) from None
        return await self._engine.work(tables.concat_unmarked, pieces)

    async def _pieces(self, question: Question, requester: Requester) -> list[Table]:
        """Return the answer to a run's question. Its size is checked as each part is unpacked."""
        unpacked_bytes_max = int(self._engine.memory.limit_bytes * ANSWER_UNPACKED_SHARE)
        hint = "add a LIMIT, or ask for fewer columns"
        pieces = []
        packed_bytes = 0
        unpacked_bytes = 0
        async with aclosing(self._parts(question, "arrow", requester, None)) as parts:
            async for part in parts:
                packed_bytes += len(part)
                if packed_bytes > ANSWER_BYTES_MAX:
                    raise InvalidError(f"the answer is over {ANSWER_BYTES_MAX >> 20} MiB", hint)
                more = await self._engine.work(_unpacked, part)
                unpacked_bytes += sum(piece.nbytes for piece in more)
                if unpacked_bytes > unpacked_bytes_max:
                    message = f"the answer is over {unpacked_bytes_max >> 20:,} MiB unpacked"
                    raise InvalidError(message, f"{hint}, or raise --memory")
                pieces += more
        return pieces

    def answer(self, question: Question, form: Format, client: str = "") -> AsyncGenerator[bytes]:
        """Yield the answer to a client's question in parts. Clients take fair turns."""
        parts = self._parts(question, form, None, client)
        if self._pool.space is None:
            return parts
        return spooled(parts, self._pool.space, self._pool.limits.timeout_s)

    async def _parts(
        self, question: Question, form: Format, requester: Requester | None, client: str | None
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
            declaration = partial(self.declaration, requester=requester)
            sources = Sources(engine, requester, declaration, self._table_versions, held)
            async with aclosing(self._pool.answer(request, sources, client)) as parts:
                async for part in parts:
                    yield part

    def declaration(self, name: str, requester: Requester | None) -> Stream | None:
        """Return a stream's declaration in the requester's document, or else in the catalog."""
        own = requester.network.streams.get(name) if requester else None
        return own or self._catalog.record_format(name)


def _unpacked(chunk: bytes) -> list[Table]:
    """Return the tables in a part of an answer in the format `arrow`. Each follows its size."""
    data = memoryview(chunk)
    found = []
    end = 0
    while end < len(data):
        start = end + 8
        end = start + int.from_bytes(data[end:start], "little")
        found.append(tables.unpack(data[start:end]))
    return found
