"""Writes a stream to a file. The file follows from the log alone, so it is written anew on each
start, and a crash leaves nothing to mend."""

import asyncio
import gzip
import os
import stat
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.engine import Engine
from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.duck import SqlError
from headrace_engine.rows.tables import AS_OF, IDENTITY, RETRACTED, REVISED, Column, Table
from headrace_engine.storage.directory import sync_directory
from headrace_engine.tasks import HaltedError, Scope
from headrace_services.formats.writers import CELLS, WHOLE, Writer

_GATHER_S = 0.1
"""A file is written at most this often, as each write has a fixed cost."""


class OutputError(Exception):
    """An output cannot be written. Its rows are still in the store."""


class Output:
    def __init__(
        self,
        engine: Engine,
        stream: str,
        path: str,
        stdout: int,
        screen: Callable[[int, Table], Table] = lambda offset, events: events,
    ) -> None:
        """`stdout` is the descriptor that the path `-` stands for.

        `screen` gives those of the events from an offset that `write_up_to` is to write.
        """
        self._screen = screen
        self._engine, self.stream, self.path, self._stdout = (
            engine,
            engine.log[stream],
            path,
            stdout,
        )
        self._suffix = Path(path.lower().removesuffix(".gz")).suffix
        self.rows = 0
        self.columns: list[str] = []

    async def write_up_to(self, stop: int) -> None:
        """Write the stream as it stood at that offset."""
        with self._explained(), ExitStack() as stack:
            file, _ = await asyncio.to_thread(self._open, stack)
            survey = _Survey()
            start = self.stream.head.first
            async for offset, table in self.stream.scan(start, stop):
                if wanted := self._screen(offset, table):
                    survey.note(wanted, True)
            await self._engine.journal.durable()
            await self._write_rest(file, survey, start, stop)

    async def write(self, until: Scope) -> None:
        """Write JSON Lines as events commit. All else waits until `until` halts: it needs every
        column, or every revision, before its first row."""
        with self._explained(), ExitStack() as stack:
            file, rewindable = await asyncio.to_thread(self._open, stack)
            lines = self._suffix not in (*CELLS, *WHOLE)
            survey = _Survey()
            offset = written_to = self.stream.skip_lost(0)
            while await self._has(offset, until):
                table = await self.stream.read(offset)
                survey.note(table, not lines)
                following = self.stream.skip_lost(offset + table.num_rows)
                # Rows that may be revised can be shown only where they can be taken back.
                if (
                    lines
                    and written_to == offset
                    and not survey.revisions
                    and (rewindable or IDENTITY not in table.column_names)
                ):
                    text = await self._engine.work(jsonrows.json_lines, table)
                    await self._engine.journal.durable()
                    await asyncio.to_thread(_put, file, text)
                    self.rows += table.num_rows
                    written_to = following
                offset = following
                if offset == self.stream.head.size:
                    with suppress(HaltedError):
                        await until.sleep(_GATHER_S)
            if not lines or written_to < offset:
                await self._engine.journal.durable()
                if rewindable:
                    file.seek(0)
                    file.truncate()
                    self.rows = written_to = 0
                await self._write_rest(
                    file, survey, max(written_to, self.stream.head.first), offset
                )

    async def _has(self, offset: int, until: Scope) -> bool:
        try:
            return await self.stream.has(offset, until)
        except HaltedError:
            return offset < self.stream.head.size

    def _open(self, stack: ExitStack) -> tuple[BinaryIO, bool]:
        if self.path == "-":
            return stack.enter_context(os.fdopen(os.dup(self._stdout), "wb")), False
        file = stack.enter_context(Path(self.path).open("wb"))  # noqa: SIM115
        if regular := stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            stack.callback(sync_directory, Path(self.path).resolve().parent)
            stack.callback(os.fsync, file.fileno())
            stack.callback(file.flush)
        if self.path.lower().endswith(".gz"):
            return cast(
                BinaryIO, stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0))
            ), False
        return file, regular

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException, SqlError) as error:
            where = "standard output" if self.path == "-" else self.path
            raise OutputError(
                f"cannot write {where}: {getattr(error, 'strerror', None) or error}"
            ) from None

    async def _write_rest(self, file: BinaryIO, survey: "_Survey", start: int, stop: int) -> None:
        schema = await self._engine.work(survey.schema)
        writer, self.columns = Writer(file, self._suffix, schema), schema.names
        async for table in self._last_revisions(survey, start, stop):
            if table.num_rows:
                await asyncio.to_thread(writer.add, table)
                self.rows += table.num_rows
        await asyncio.to_thread(writer.close)

    async def _last_revisions(
        self, survey: "_Survey", start: int, stop: int
    ) -> AsyncIterator[Table]:
        """The stream with each revised row replaced by its last revision, in its place in time."""
        revised, last = await self._engine.work(survey.last_revisions)
        async for offset, events in self.stream.scan(start, stop, 2**16):
            table = self._screen(offset, events)
            if last is not None and IDENTITY in table.column_names:
                table = table.filter(pc.invert(pc.is_in(table[IDENTITY], revised)))
                if (newest := pc.max(table[AS_OF]).as_py()) is not None:
                    due = pc.less_equal(last[AS_OF], newest)
                    table, last = (
                        tables.concat([table, last.filter(due)]).sort_by(AS_OF),
                        last.filter(pc.invert(due)),
                    )
            yield table
        if last is not None:
            yield last


def _put(file: BinaryIO, text: bytes) -> None:
    file.write(text)
    file.flush()


def _extreme_rows(values: Column) -> set[int]:
    """The rows that hold a column's least and greatest integers and times, at any depth."""
    arrow = values.type
    if pa.types.is_struct(arrow):
        return {row for field in values.flatten() for row in _extreme_rows(field)}
    if pa.types.is_list(arrow):
        parents = pc.list_parent_indices(values)
        return {parents[item].as_py() for item in _extreme_rows(pc.list_flatten(values))}
    if not (pa.types.is_integer(arrow) or pa.types.is_timestamp(arrow)):
        return set()
    if values.null_count == len(values):
        return set()
    return {pc.index(values, extreme).as_py() for extreme in pc.min_max(values).values()}


class _Survey:
    """What must be known of a whole stream to write it."""

    def __init__(self) -> None:
        self.revisions: list[Table] = []
        self._samples: dict[Any, list[Table]] = {}

    def note(self, table: Table, columns_too: bool) -> None:
        if (revised := tables.flag(table, REVISED)) is not None:
            self.revisions.append(table.filter(revised))
        if columns_too:
            # A row of each schema and its extreme values show which type can hold each column.
            places = {0}
            for name in tables.visible(table):
                places |= _extreme_rows(table[name])
            self._samples.setdefault(table.schema, []).append(table.take(sorted(places)))

    def schema(self) -> Any:
        table = tables.concat(
            [part for parts in self._samples.values() for part in parts] or [pa.table({})]
        )
        return table.select(tables.visible(table)).schema

    def last_revisions(self) -> tuple[Column, Table | None]:
        """The identities that have revisions, and the last of each that was not retracted."""
        if not self.revisions:
            return None, None
        table = tables.concat(self.revisions)
        places = {identity: place for place, identity in enumerate(table[IDENTITY].to_pylist())}
        table = table.take(list(places.values()))
        if (retracted := tables.flag(table, RETRACTED)) is not None:
            table = table.filter(pc.invert(retracted))
        return pa.array(list(places)), table.sort_by(AS_OF)
