"""Writes a stream to a file, for `--output` and for a file sink that rewrites its file.

The file follows from the stream alone, so it is written anew on each start, and a crash leaves nothing
to repair. No row is written before it is durable.

JSON Lines is written as events commit. The other formats take two passes once the stream is complete:
a `_Survey` finds the columns, their types and the revised rows, and then the rows are written. A row
that has been revised, such as a window's result after a late event, appears once, as its last
revision. If revisions come after JSON Lines has been written, the file is therefore written again.
"""

import asyncio
import gzip
import os
import stat
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.engine import Engine
from headrace_engine.rows import event_json, null_padding, tables
from headrace_engine.rows.duck import SqlError
from headrace_engine.rows.tables import AS_OF, IDENTITY, RETRACTED, REVISED, Column, Table
from headrace_engine.storage.directory import sync_directory
from headrace_engine.tasks import HaltedError, Scope
from headrace_services.formats import file_schema
from headrace_services.formats.byte_source import format_suffix
from headrace_services.formats.records import reason_of
from headrace_services.formats.writers import DELIMITED, NOT_APPENDABLE, TABULAR, TableWriter

_GATHER_S = 0.1
"""A file is written at most this often, as each write has a fixed cost."""


class OutputError(Exception):
    """An output cannot be written. Its rows are still in the store."""


class OutputFile:
    """Writes one stream to one file or to standard output, in the format that the suffix names."""

    def __init__(
        self,
        engine: Engine,
        stream: str,
        path: str,
        stdout: int,
        screen: Callable[[int, Table], Table] = lambda offset, events: events,
    ) -> None:
        """`stdout` is the descriptor that the path `-` stands for.

        `screen` is given a batch's offset and its events, and returns those to write. Only
        `write_up_to` applies it to every event.
        """
        self._engine = engine
        self._stdout = stdout
        self._screen = screen
        self._suffix = format_suffix(path)
        self.stream = engine.log[stream]
        self.path = path
        self.rows = 0
        """How many rows have been written."""
        self.columns: list[str] = []
        """The columns that the survey has found, once the file is written."""

    async def write_up_to(self, stop: int) -> None:
        """Write the stream as it stood at that offset. Raises `OutputError`."""
        with self._as_output_error(), ExitStack() as stack:
            file, _ = await asyncio.to_thread(self._open, stack)
            survey = _Survey(self._suffix)
            start = self.stream.head.start_offset
            async for offset, table in self.stream.scan(start, stop):
                events = self._screen(offset, table)
                if events:
                    await self._engine.work_on(events.nbytes, survey.add, events)
            await self._engine.journal.durable()
            await self._write_surveyed(file, survey, start, stop)

    async def write(self, until: Scope) -> None:
        """Follow the stream until it ends or `until` halts, and write it all. Raises `OutputError`."""
        with self._as_output_error(), ExitStack() as stack:
            file, is_rewindable = await asyncio.to_thread(self._open, stack)
            is_json_lines = self._suffix not in (*DELIMITED, *NOT_APPENDABLE)
            survey = _Survey(self._suffix)
            offset = self.stream.skip_lost(0)
            written_to = offset
            while await self._wait_for_event(offset, until):
                table = await self.stream.read(offset)
                survey.add(table)
                next_offset = self.stream.skip_lost(offset + table.num_rows)
                is_streaming = is_json_lines and written_to == offset and not survey.revisions
                # Rows that may be revised can be shown only where they can be taken back.
                if is_streaming and (is_rewindable or IDENTITY not in table.column_names):
                    await self._append_lines(file, table)
                    written_to = next_offset
                offset = next_offset
                if offset == self.stream.head.end_offset:
                    with suppress(HaltedError):
                        await until.sleep(_GATHER_S)

            if is_json_lines and written_to >= offset:
                return
            await self._engine.journal.durable()
            if is_rewindable:
                file.seek(0)
                file.truncate()
                self.rows = 0
                written_to = 0
            start = max(written_to, self.stream.head.start_offset)
            await self._write_surveyed(file, survey, start, offset)

    async def _wait_for_event(self, offset: int, until: Scope) -> bool:
        """Return whether there is an event at the offset. Once `until` has halted, do not wait."""
        try:
            return await self.stream.wait_for_event(offset, until)
        except HaltedError:
            return offset < self.stream.head.end_offset

    async def _append_lines(self, file: BinaryIO, table: Table) -> None:
        text = await self._engine.work(event_json.json_lines, table)
        await self._engine.journal.durable()
        await asyncio.to_thread(_write_and_flush, file, text)
        self.rows += table.num_rows

    def _open(self, stack: ExitStack) -> tuple[BinaryIO, bool]:
        """Open the file, for `stack` to sync and close. Also return whether it can be rewound."""
        if self.path == "-":
            return stack.enter_context(os.fdopen(os.dup(self._stdout), "wb")), False
        file = stack.enter_context(Path(self.path).open("wb"))  # noqa: SIM115
        is_regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        if is_regular:
            stack.callback(sync_directory, Path(self.path).resolve().parent)
            stack.callback(os.fsync, file.fileno())
            stack.callback(file.flush)
        if self.path.lower().endswith(".gz"):
            gzipped = stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0))
            return cast(BinaryIO, gzipped), False
        return file, is_regular

    @contextmanager
    def _as_output_error(self) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException, SqlError) as error:
            name = "standard output" if self.path == "-" else self.path
            raise OutputError(f"cannot write {name}: {reason_of(error)}") from None

    async def _write_surveyed(self, file: BinaryIO, survey: _Survey, start: int, stop: int) -> None:
        """Write a range of offsets that the survey has covered, and end the format."""
        if survey.has_retyped and self._suffix == ".parquet":
            async for offset, events in self.stream.scan(start, stop):
                await self._engine.work(survey.widen, self._screen(offset, events))
        writer = TableWriter(file, self._suffix, survey.schema)
        self.columns = survey.schema.names
        async for table in self._final_rows(survey, start, stop):
            if table.num_rows:
                await asyncio.to_thread(writer.add, table)
                self.rows += table.num_rows
        await asyncio.to_thread(writer.close)

    async def _final_rows(self, survey: _Survey, start: int, stop: int) -> AsyncIterator[Table]:
        """Yield the events, with each revised row replaced by its last revision, in order of time."""
        revised_identities, unwritten = await self._engine.work(survey.last_revisions)
        async for offset, events in self.stream.scan(start, stop, 2**16):
            table = self._screen(offset, events)
            if unwritten is not None and IDENTITY in table.column_names:
                table = table.filter(pc.invert(pc.is_in(table[IDENTITY], revised_identities)))
                newest = pc.max(table[AS_OF]).as_py()
                if newest is not None:
                    is_due = pc.less_equal(unwritten[AS_OF], newest)
                    table = null_padding.concat_events([table, unwritten.filter(is_due)]).sort_by(
                        AS_OF
                    )
                    unwritten = unwritten.filter(pc.invert(is_due))
            yield table
        if unwritten is not None:
            yield unwritten


def _write_and_flush(file: BinaryIO, text: bytes) -> None:
    file.write(text)
    file.flush()


class _Survey:
    """A first pass over a stream, which finds its columns and its revised rows."""

    def __init__(self, suffix: str) -> None:
        self._suffix = suffix
        self.revisions: list[Table] = []
        self.schema = file_schema.EMPTY
        """The columns of a tabular format. Only Parquet needs their types."""
        self.has_retyped = False
        """Whether a column's type has changed, so that earlier values may no longer fit it."""

    def add(self, table: Table) -> None:
        """Take in the next batch."""
        is_revision = tables.flag(table, REVISED)
        if is_revision is not None:
            self.revisions.append(table.filter(is_revision))
        if self._suffix in TABULAR:
            self.widen(table)

    def widen(self, table: Table) -> None:
        before = self.schema
        fields = null_padding.with_own_fields(table, set(before.names))
        if self._suffix in DELIMITED:
            fields = fields.slice(0, 0)
        self.schema = file_schema.extended(before, fields)
        for old, new in zip(before.types, self.schema.types, strict=False):
            if old not in (new, pa.null()):
                self.has_retyped = True

    def last_revisions(self) -> tuple[Column, Table | None]:
        """Return the revised identities, and the last revision of each unless that retracts it.

        Both are None if nothing has been revised.
        """
        if not self.revisions:
            return None, None
        table = null_padding.concat_events(self.revisions)
        last_rows = {identity: row for row, identity in enumerate(table[IDENTITY].to_pylist())}
        table = table.take(list(last_rows.values()))
        is_retracted = tables.flag(table, RETRACTED)
        if is_retracted is not None:
            table = table.filter(pc.invert(is_retracted))
        return pa.array(list(last_rows)), table.sort_by(AS_OF)
