"""A sink that keeps one file equal to its stream, and never destroys bytes that it did not write.

The sink's state holds the size and checksum of what it has written. The file is never truncated.
Bytes beyond that size are compared with the events that are due. Those that match were appended
before a crash, or after the backup that this store was restored from, and count as delivered. New
events go after any other lines. If the file must be rewritten and holds anything but the sink's own
bytes, it is first renamed.
"""

import asyncio
import os
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
from msgspec import Struct
from msgspec.structs import replace

from headrace_engine.rows import event_json, null_padding, tables
from headrace_engine.rows.tables import REVISED, Table
from headrace_engine.storage.directory import sync_directory
from headrace_engine.storage.keys import SinkKey
from headrace_engine.tasks import Scope
from headrace_services.connectors.context import ConnectorError
from headrace_services.connectors.files import matching
from headrace_services.connectors.output_file import OutputFile
from headrace_services.connectors.sink_context import CONFLICT, OFFSET, SinkTaskContext
from headrace_services.formats import writers

_LINGER_FACTOR = 10
"""After a rewrite, the sink waits this many times as long as the rewrite took."""
_READ_BYTES = 2**22


class Content(Struct, frozen=True):
    """The bytes at the start of the file that the sink has accounted for."""

    size: int = 0
    crc32: int = 0
    columns: list[str] = []
    is_shared: bool = False
    """Whether the bytes may include lines that the sink did not write."""
    missing_events: int = 0
    """How many of the stream's events were expired or lost when the file was last rewritten."""

    def plus(self, data: bytes) -> Content:
        return replace(self, size=self.size + len(data), crc32=zlib.crc32(data, self.crc32))


class Replacement(Struct, frozen=True):
    """A rewritten file, with the events before `stop`. It is recorded before it is moved into
    place.
    """

    content: Content
    stop: int


class _Stamp(Struct, frozen=True):
    """File metadata that shows whether a file has changed, without reading the file."""

    inode: int = 0
    size: int = 0
    modified_ns: int = 0

    @classmethod
    def of(cls, file: Path | int) -> _Stamp:
        try:
            status = os.stat(file)  # noqa: PTH116
        except FileNotFoundError:
            return cls()
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


class SingleFile:
    """Appends events to the file where it can, and rewrites the file for a revision or a new
    column.
    """

    def __init__(self, context: SinkTaskContext, path: Path) -> None:
        self._context = context
        self._path = path.resolve()  # A symbolic link stays one.
        self._partial = self._path.with_name(f".partial.{path.name}")
        self._suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        self._is_appendable = path.suffix.lower() not in (*writers.NOT_APPENDABLE, ".gz")
        self._stamp: _Stamp | None = None
        """The file's stamp when it was last inspected or written."""
        self._content: Content | None = None
        """All that the file held at `_stamp`, or None if the sink cannot account for it."""

    async def run(self) -> None:
        """Write the stream's events as they arrive, without end."""
        context = self._context
        context.tree.set(SinkKey.REWRITES, True)
        while await context.stream.wait_for_event(context.delivered, Scope()):
            if _Stamp.of(self._path) != self._stamp:
                await self._inspect()
                context.end_restore_check()
                continue
            encodable, stop = await context.read(context.delivered)
            await context.engine.journal.durable()
            if self._content and self._can_append(self._content, encodable):
                context.maybe_sent = max(context.maybe_sent, stop)
                self._record(await asyncio.to_thread(self._append, self._content, encodable))
                context.advance(stop)
            else:
                began = time.monotonic()
                await self._rewrite()
                await context.linger(_LINGER_FACTOR * (time.monotonic() - began))

    def _record(self, content: Content) -> None:
        self._content = content
        self._context.tree.set(SinkKey.CONTENT, content)
        self._context.tree.drop(SinkKey.REPLACEMENT)
        self._context.tree.drop(SinkKey.FORMAT_1_FILE)

    def _check_unchanged(self, file: Path | int) -> None:
        if _Stamp.of(file) != self._stamp:
            raise ConnectorError(f"something else is changing {self._path}")

    # Appending

    def _can_append(self, content: Content, events: Table) -> bool:
        if not (self._is_appendable and content.size) or tables.flag(events, REVISED) is not None:
            return False
        if self._suffix not in writers.DELIMITED:
            return True
        known = set(content.columns)
        return known.issuperset(null_padding.with_own_fields(events, known).column_names)

    def _encode(self, content: Content, events: Table) -> bytes:
        if self._suffix in writers.DELIMITED:
            nulls = pa.nulls(events.num_rows)
            given = tables.columns_of(event_json.without_nested_padding(events))
            events = pa.table({name: given.get(name, nulls) for name in content.columns})
        return writers.encode(events, self._suffix, is_started=True)

    def _append(self, content: Content, events: Table) -> Content:
        data = self._encode(content, events)
        with self._path.open("ab") as file:
            self._check_unchanged(file.fileno())
            _write_durably(file, data)
            stamp = _Stamp.of(file.fileno())
        content = content.plus(data)
        self._stamp = stamp if stamp.size == content.size else None
        return content

    # Rewriting

    async def _render(self, stop: int) -> Content:
        """Write the stream as it stood at that offset to the partial file."""
        context = self._context
        self._partial.touch()
        with suppress(FileNotFoundError):
            self._partial.chmod(self._path.stat().st_mode & 0o777 | 0o600)
        output = OutputFile(
            context.engine, context.stream.name, str(self._partial), -1, context.screen
        )
        await output.write_up_to(stop)
        size = self._partial.stat().st_size
        crc32 = await asyncio.to_thread(_crc32, self._partial, size)
        lost = sum(stop - start for start, stop in context.stream.lost)
        return Content(
            size, crc32, output.columns, missing_events=context.stream.head.start_offset + lost
        )

    async def _rewrite(self) -> None:
        context = self._context
        stop = context.stream.head.end_offset
        content = await self._render(stop)
        context.tree.set(SinkKey.REPLACEMENT, Replacement(content, stop))
        self._check_unchanged(self._path)
        kept = None
        if self._holds_more_than(content):
            kept = self._report_conflict()
        await context.engine.journal.durable()
        await asyncio.to_thread(self._replace, kept)
        self._record(content)
        context.advance(stop)

    def _holds_more_than(self, new: Content) -> bool:
        """Return whether the file may be the only copy of something that its replacement lacks."""
        old = self._content
        if old is None or old.is_shared:
            return True
        return old.size > 0 and old.missing_events != new.missing_events

    def _report_conflict(self) -> Path:
        """Alert the operator that the old file is being renamed, and return its new path."""
        context = self._context
        stem, dot, endings = self._path.name.partition(".")
        moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(context.engine.now()))
        kept = self._path.with_name(f"{stem}-kept-{moment}-{os.urandom(3).hex()}{dot}{endings}")
        message = (
            f"The sink of {context.stream.name} had to write {self._path} anew, and it may have held "
            f"more than the stream does. The old file is kept beside it as {stem}-kept-*"
        )
        key = {"stream": context.stream.name, "file": str(self._path)}
        context.engine.incidents.report(CONFLICT, key, message, {})
        return kept

    def _replace(self, kept: Path | None) -> None:
        """Move the partial file into place, after renaming the old file to `kept` if that is given."""
        self._check_unchanged(self._path)
        stamp = _Stamp.of(self._partial)
        if kept:
            self._path.rename(kept)
        self._partial.replace(self._path)
        sync_directory(self._path.parent)
        self._stamp = stamp

    # Finding out what the file holds

    async def _inspect(self) -> None:
        """Account for the file's bytes, at a start and whenever something else has changed it."""
        self._stamp = _Stamp.of(self._path)
        self._content = None
        size = self._stamp.size
        content = await self._known_start(size) if size else Content()
        if content is None:
            return
        if content.size < size and self._is_appendable:
            content = await self._adopt_appended(content)
            size = self._stamp.size
        if content.size < size:
            if not (self._is_appendable and content.size and _ends_a_line(self._path)):
                self._content = None
                return
            crc32 = await asyncio.to_thread(_crc32, self._path, size)
            self._context.report_repeats(
                f"{self._path} has {size - content.size:,} bytes that the backup does not know"
            )
            content = replace(content, size=size, crc32=crc32, is_shared=True)
        self._record(content)

    async def _known_start(self, size: int) -> Content | None:
        """Return what the sink has written if the file still begins with it, and otherwise None."""
        context = self._context
        content = context.tree.get(SinkKey.CONTENT, Content) or await self._format_1_content(size)
        is_old = await self._begins_with(content, size)
        if is_old and content.size == size:
            return content
        replacement = context.tree.get(SinkKey.REPLACEMENT, Replacement)
        if replacement and await self._begins_with(replacement.content, size):
            await asyncio.to_thread(sync_directory, self._path.parent)
            self._record(replacement.content)
            context.advance(replacement.stop)
            return replacement.content
        return content if is_old else None

    async def _begins_with(self, content: Content, size: int) -> bool:
        if not 0 < content.size <= size:
            return False
        return await asyncio.to_thread(_crc32, self._path, content.size) == content.crc32

    async def _format_1_content(self, size: int) -> Content:
        """Format 1 has no checksum, so the delivered events are written again to get one."""
        content = await self._render(self._context.delivered)
        self._partial.unlink()
        recorded_size, columns = self._context.tree.get(SinkKey.FORMAT_1_FILE, list) or (0, [])
        if recorded_size != size or await self._begins_with(content, size):
            return content
        # The size is reason enough to append to the file, but not to destroy it.
        crc32 = await asyncio.to_thread(_crc32, self._path, size)
        return Content(size, crc32, columns, is_shared=True)

    async def _adopt_appended(self, content: Content) -> Content:
        """Count as delivered the events that follow `content` in the file already."""
        context = self._context
        while context.delivered < context.maybe_sent:
            offset = context.delivered
            encodable, stop = await context.read(offset, context.maybe_sent - offset)
            if not self._can_append(content, encodable):
                break
            content, count = await asyncio.to_thread(self._match, content, encodable)
            self._record(content)
            if count < encodable.num_rows:
                context.advance(encodable[OFFSET][count].as_py())
                break
            context.advance(stop)
        return content

    def _match(self, content: Content, events: Table) -> tuple[Content, int]:
        """Extend `content` over the events that come next in the file. Return it and their count."""
        count = 0
        with self._path.open("r+b") as file:
            self._check_unchanged(file.fileno())
            file.seek(content.size)
            for record in writers.split_records(self._encode(content, events), self._suffix):
                found = writers.read_record(file, self._suffix)
                if found and found != record and record.startswith(found):
                    _write_durably(file, record[len(found) :])  # A crash cut it short.
                    self._stamp = _Stamp.of(file.fileno())
                    found = record
                if not matching.is_same_line(found, record, self._suffix):
                    break
                content = content.plus(found)
                count += 1
            os.fsync(file.fileno())
        return content, count


def _write_durably(file: BinaryIO, data: bytes) -> None:
    file.write(data)
    file.flush()
    os.fsync(file.fileno())


def _crc32(path: Path, size: int) -> int:
    """Return the checksum of a file's first `size` bytes."""
    crc32 = 0
    with path.open("rb") as file:
        while data := file.read(min(size - file.tell(), _READ_BYTES)):
            crc32 = zlib.crc32(data, crc32)
    return crc32


def _ends_a_line(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() == b"\n"
