"""Reads a file from its offset, and decides when a last line without a line break is complete.

A pass yields steps, and the caller commits each step atomically. Before each step with records, the
pass checks that the file has not been truncated meanwhile. A rotation can split a line, or leave a
CSV file without its header, so a file's first read may begin with a prefix that is carried over
from the previous generation.
"""

import os
from collections.abc import Generator
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from headrace_services.connectors.files.following import names
from headrace_services.connectors.files.following.content import LogContent, sample
from headrace_services.connectors.files.following.headers import CsvHeader
from headrace_services.connectors.files.following.offsets import (
    WRITING_S,
    FileOffset,
    Gap,
    TrackedFile,
    quiet_s,
    untouched_s,
    version,
)
from headrace_services.connectors.files.following.text import LogText
from headrace_services.formats.byte_source import OpenedSource
from headrace_services.formats.cells import looks_like_data
from headrace_services.formats.delimited import Csv
from headrace_services.formats.jsonlines import BOM
from headrace_services.formats.reading import is_parquet, reader_for
from headrace_services.formats.records import Chunk, InputError, Reader
from headrace_services.ingest.group_decoder import StreamSchema

SETTLED_S = 10.0
"""How long a file must be unchanged, besides a sign that its writer is done, to count as finished.
"""


class ReadStep(NamedTuple):
    """What commits together: some records, the files' offsets after those records, and a gap."""

    offsets: dict[TrackedFile, FileOffset]
    records: tuple[Reader, Chunk] | None = None
    gap: Gap | None = None


class ReadPass:
    """One pass over one file. It runs on the tracker's thread, and the caller applies the offsets."""

    def __init__(
        self,
        file: TrackedFile,
        generations: list[TrackedFile],
        known: StreamSchema,
        last_line_after_s: float,
    ) -> None:
        """`generations` are the files of the same log, oldest first."""
        assert file.status
        self._file = file
        self._status = file.status
        self._offset = file.offset
        self._known = known
        self._last_line_after_s = last_line_after_s
        index = generations.index(file)
        self._earlier = generations[:index]
        self._later = generations[index + 1 :]
        self._suffix = names.format_suffix(file.name)
        self._joined: dict[TrackedFile, FileOffset] = {}
        """The earlier file whose last line this file completes, and its offset after that line."""

    def steps(self) -> Generator[ReadStep]:
        """Yield the steps that store all of the file's complete, unread records."""
        file = self._file
        content = LogContent(file.open())
        if self._is_truncated(content):
            return
        is_whole = self._is_whole(content)
        is_rotated = self._offset.size and not file.is_current
        is_fresh = quiet_s(self._status) < min(WRITING_S, self._last_line_after_s)
        if (is_whole or content.codec) and is_fresh and not is_rotated and not self._later:
            return
        size = content.size if content.codec else max(self._status.st_size - content.hole, 0)
        if size and not (is_whole or self._offset.position):
            yield from self._continue_earlier(content)
        is_finished = is_whole or self._is_finished(content)
        stop = size
        if not is_whole:
            if not is_finished:
                text = self._text(content, self._offset)
                last_line = text.last_line(size)
                if not _is_object(text.to_utf_8(last_line)):
                    stop -= len(last_line)
            if self._offset.position and stop + len(self._offset.prefix) > self._offset.position:
                yield from self._reread_cut_line(content)
        if stop and (is_whole or stop + len(self._offset.prefix) > self._offset.position):
            yield from self._records(content, stop, is_whole, is_growing=not is_finished)
        if self._is_truncated(content):
            return
        if not self._offset.position:
            self._offset = replace(self._offset, prefix=b"")
        unread = 0 if is_whole else self._unread(content, size, stop)
        offset = replace(self._offset, unread=unread, modified_ns=self._status.st_mtime_ns)
        if offset != self._offset:
            yield ReadStep({file: offset})
        file.read_version = version(self._status)
        if not unread:
            file.finished_version = version(self._status)
        elif (
            stop < size
            and not (offset.has_grown or self._later)
            and quiet_s(self._status) > SETTLED_S
        ):
            file.error = (
                f"the last line of {offset.path} has no line break, so it may be half written; end "
                "it, move finished files into place, or set the connector's options.last_line_after"
            )

    def _text(self, content: LogContent, offset: FileOffset) -> LogText:
        return LogText(content, self._known.declared.encoding, offset.prefix)

    def _is_truncated(self, content: LogContent) -> bool:
        has_shrunk = os.fstat(content.handle).st_size < self._status.st_size
        size, expected = self._file.provisional_sample
        is_refilled = sample(content.handle, size) != expected
        return has_shrunk or is_refilled or not self._offset.matches_sample(content.handle)

    def _is_whole(self, content: LogContent) -> bool:
        """Return whether the file's format cannot be appended to, like Parquet or a JSON array."""
        start = content.read(0, 4096)
        if is_parquet(start):
            return True
        start = self._text(content, self._offset).to_utf_8(start)
        line, line_break, _ = start.removeprefix(BOM).lstrip().partition(b"\n")
        line = line.rstrip()
        if self._suffix in (".jsonl", ".ndjson"):
            return line == b"["
        if self._suffix in (".csv", ".tsv") or not line.startswith((b"[", b"{")):
            return False
        return line.startswith(b"[") or bool(line_break and line.endswith((b"{", b"[", b",")))

    def _reader(
        self, content: LogContent, offset: FileOffset, stop: int, is_growing: bool
    ) -> Reader:
        is_at_path = not (content.codec or offset.is_unlisted)
        byte_source = OpenedSource(
            content.stream(offset.prefix, stop),
            self._suffix,
            len(offset.prefix) + stop,
            offset.path if is_at_path else "-",
            is_growing,
        )
        known = self._known
        return reader_for(byte_source, known.declared, known.dialect, offset.reader_state)

    def _records(
        self, content: LogContent, stop: int, is_whole: bool, is_growing: bool
    ) -> Generator[ReadStep]:
        """Yield a step for each chunk of records between the file's offset and `stop`."""
        before = self._offset
        reader = self._reader(content, before, stop, is_growing)
        is_appended = not (is_whole or content.codec) and reader.unit != "record"
        has_grown = bool(before.position) and self._status.st_size > before.size + before.unread
        if not before.position:
            self._offset = replace(before, header=self._header_text(reader, content))
        for chunk in reader.chunks(before.position):
            offset = self._offset
            offset = offset.covering(
                content, chunk.offset - len(offset.prefix) if is_appended else stop
            )
            offset = replace(
                offset,
                position=chunk.offset,
                reader_state=chunk.state,
                header=self._header_text(reader, content),
                has_grown=offset.has_grown or (is_appended and has_grown),
                modified_ns=self._status.st_mtime_ns,
                unread=self._status.st_size - offset.size if is_appended else max(offset.unread, 1),
                is_whole=not is_appended and (is_whole or self._file.is_current),
                is_idle=False,
            )
            if self._is_truncated(content):
                return
            self._offset = offset
            yield ReadStep({self._file: offset, **self._joined}, (reader, chunk))
            self._joined = {}

    def _header_text(self, reader: Reader, content: LogContent) -> bytes:
        """Return the CSV header that is now in force, in the file's encoding, or b"" for no CSV."""
        if not isinstance(reader, Csv):
            return b""
        return self._text(content, self._offset).as_prefix(reader.header.text.encode())

    def _unread(self, content: LogContent, size: int, stop: int) -> int:
        """Return how many bytes belong to an incomplete record. A lone header does not count."""
        offset = self._offset
        if not offset.position:
            return size - stop
        count = max(len(offset.prefix) + size - offset.position, 0)
        text = self._text(content, offset)
        if 0 < count < 4096 and not text.to_utf_8(content.read(size - count, count)).strip():
            return 0
        return count

    def _is_finished(self, content: LogContent) -> bool:
        """Return whether nothing more will be added to the last line. Time alone does not show
        that.
        """
        status = self._status
        next_line = self._next_line()
        if next_line:
            text = self._text(content, self._offset)
            half = text.to_utf_8(text.last_line(content.size))
            if half and _completes(half, next_line, self._header(content, self._offset)):
                return False
        if quiet_s(status) >= self._last_line_after_s:
            return True
        if next_line:  # Its writer has moved on.
            return bool(content.codec) or quiet_s(status) > SETTLED_S
        if self._later or self._offset.is_unlisted:
            return False
        name = names.parse(self._file.name)
        is_rotation = not self._file.is_current and name.log != name.plain
        if content.codec:
            return not (is_rotation and self._offset.has_grown)
        if is_rotation or untouched_s(status) < SETTLED_S:
            return False
        is_moved_in = status.st_ctime_ns > status.st_mtime_ns and not self._offset.has_grown
        return is_moved_in or not self._file.is_current

    def _next_line(self) -> bytes:
        """Return the first line of the log's later files, or b"" if they have none."""
        for later in self._later:
            with suppress(PermissionError, InputError), later.opened() as content:
                if line := _first_line(self._text(content, later.offset)):
                    return line
        return b""

    def _header(self, content: LogContent, offset: FileOffset) -> CsvHeader | None:
        """Return the CSV header that is in force at the offset, or None for no CSV."""
        text = self._text(content, offset)
        with suppress(InputError):
            reader = self._reader(content, offset, text.head_size(), True)
            if isinstance(reader, Csv) and reader.header.names:
                prefix = text.as_prefix(reader.header.text.encode())
                return CsvHeader(reader.layout.grammar, reader.header, prefix)
        return None

    def _continue_earlier(self, content: LogContent) -> Generator[ReadStep]:
        """Carry a CSV header or a split line over from the previous generation.

        A writer that is unaware of a rotation writes no new header, and may be in the middle of a
        line.
        """
        line = _first_line(self._text(content, self._offset))
        for earlier in reversed(self._earlier):
            with suppress(PermissionError, InputError), earlier.opened() as theirs:
                if not theirs.size:
                    continue
                offset = earlier.offset
                header = self._header(theirs, offset)
                text = self._text(theirs, offset)
                half = text.last_line(theirs.size)
                is_unread = half and offset.unread == len(half)
                if is_unread and _completes(text.to_utf_8(half), line, header):
                    end = len(offset.prefix) + theirs.size
                    offset = replace(offset.covering(theirs, theirs.size), position=end, unread=0)
                    self._joined = {earlier: offset}
                    self._offset = replace(
                        self._offset, prefix=(header.prefix if header else b"") + half
                    )
                elif header:
                    is_rotated = names.parse(earlier.name).is_stamped
                    yield from self._inherit(header, content, is_rotated)
                return
            break
        if self._offset.header:  # The file that it is from cannot be read any more.
            header = self._header(content, replace(self._offset, prefix=self._offset.header))
            if header:
                yield from self._inherit(header, content, is_rotated=False)

    def _inherit(
        self, header: CsvHeader, content: LogContent, is_rotated: bool
    ) -> Generator[ReadStep]:
        """Use an earlier file's header for this file, unless this file has its own."""
        head = (
            self._text(content, replace(self._offset, prefix=header.prefix)).head().lstrip(b"\r\n")
        )
        cells = header.cells(head)
        if header.is_record(cells):
            if is_rotated or any(map(looks_like_data, cells)):
                self._offset = replace(self._offset, prefix=header.prefix)
        elif is_rotated and b"\n" in head and header.may_be_record(cells):
            gap = self._file.gap(
                f"the first line of {self._offset.path} was taken for a header with new names, but "
                "may be a record; if so it is not stored, and the later ones have wrong field names"
            )
            yield ReadStep({}, gap=gap)

    def _reread_cut_line(self, content: LogContent) -> Generator[ReadStep]:
        """If a line that was stored as complete has grown since, rewind to its start and report a
        gap.
        """
        offset = self._offset
        position = offset.position - len(offset.prefix)
        if position <= 0 or content.codec:
            return
        text = self._text(content, offset)
        taken = text.last_line(position)
        if not taken or _is_object(text.to_utf_8(taken)) or text.is_line_end(position):
            return
        self._offset = replace(offset, position=offset.position - len(taken))
        gap = self._file.gap(
            f"the line of {offset.path} that ended at byte {position:,} was taken for complete and "
            "has gone on since, so it is stored twice: cut short, and whole"
        )
        yield ReadStep({self._file: self._offset}, gap=gap)


def _first_line(text: LogText) -> bytes:
    """Return the first line with its line break, or b"" while that line is incomplete."""
    line, is_complete = text.first_line()
    return line if is_complete or _is_object(line) else b""


def _is_object(line: bytes) -> bool:
    """Return whether a line is a JSON object, which is complete even without a line break."""
    try:
        msgspec.json.decode(line.removeprefix(BOM), type=dict)
    except ValueError, RecursionError:
        return False
    return True


def _completes(half: bytes, line: bytes, header: CsvHeader | None) -> bool:
    """Return whether `line`, a file's first, is the rest of `half`, the previous file's last."""
    if not header:
        return _is_object(half + line)
    is_header = header.header.text.encode().startswith(line.removeprefix(BOM)) and line.strip()
    return not is_header and header.is_record(header.cells(half + line))
