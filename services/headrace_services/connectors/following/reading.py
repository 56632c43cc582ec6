"""Reads a file beyond its mark, and decides when a last line with no line break is complete."""

import os
from collections.abc import Generator
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from headrace_services.connectors.following import names
from headrace_services.connectors.following.content import LogContent, sample
from headrace_services.connectors.following.headers import Header
from headrace_services.connectors.following.marks import (
    File,
    Gap,
    Mark,
    quiet_s,
    untouched_s,
    version,
)
from headrace_services.connectors.following.plan import WRITING_S
from headrace_services.formats.byte_source import Opened
from headrace_services.formats.cells import looks_like_data
from headrace_services.formats.jsonlines import BOM
from headrace_services.formats.reading import reader_for
from headrace_services.formats.records import Chunk, InputError, Reader
from headrace_services.ingest.stream_writer import Known

SETTLED_S = 10.0
"""How long a file is left alone, on top of a sign that its writer is done, before its last line is taken."""
_HEAD_BYTES = 2**16


class Step(NamedTuple):
    """What commits together: some records, the marks after them, and a gap."""

    marks: dict[File, Mark]
    records: tuple[Reader, Chunk] | None = None
    gap: Gap | None = None


class Reading:
    """One pass over one file. It runs on the tracker's thread, and the caller moves the marks."""

    def __init__(
        self, file: File, generations: list[File], known: Known, last_line_after_s: float
    ) -> None:
        """`generations` are the files of its log, oldest first."""
        assert file.status
        self._file = file
        self._status = file.status
        self._mark = file.mark
        self._known = known
        self._last_line_after_s = last_line_after_s
        place = generations.index(file)
        self._earlier = generations[:place]
        self._later = generations[place + 1 :]
        self._suffix = names.format_suffix(file.name)
        self._joined: dict[File, Mark] = {}
        """The file whose last line this one completes, and its mark once that line is stored."""

    def steps(self) -> Generator[Step, None, None]:
        file = self._file
        content = LogContent(file.open())
        if self._is_truncated(content):
            return
        is_whole = self._is_whole(content)
        is_rotated = self._mark.size and not file.is_current
        is_fresh = quiet_s(self._status) < min(WRITING_S, self._last_line_after_s)
        if (is_whole or content.codec) and is_fresh and not is_rotated and not self._later:
            return
        size = content.size if content.codec else max(self._status.st_size - content.hole, 0)
        if size and not (is_whole or self._mark.offset):
            yield from self._continue_earlier(content)
        is_finished = is_whole or self._is_finished(content)
        stop = size
        if not is_whole:
            if not is_finished and not _is_object(last := content.last_line(size)):
                stop -= len(last)
            if self._mark.offset and stop + len(self._mark.prefix) > self._mark.offset:
                yield from self._mend_cut_line(content)
        if stop and (is_whole or stop + len(self._mark.prefix) > self._mark.offset):
            yield from self._records(content, stop, is_whole, is_growing=not is_finished)
        if self._is_truncated(content):
            return
        if not self._mark.offset:
            self._mark = replace(self._mark, prefix=b"")
        unread = 0 if is_whole else self._unread(content, size, stop)
        mark = replace(self._mark, unread=unread, modified_ns=self._status.st_mtime_ns)
        if mark != self._mark:
            yield Step({file: mark})
        file.read_at = version(self._status)
        if not unread:
            file.done_with = version(self._status)
        elif not (mark.has_grown or self._later) and quiet_s(self._status) > SETTLED_S:
            file.trouble = (
                f"the last line of {mark.path} has no line break, so it may be half written; end "
                "it, move finished files into place, or set the connector's options.last_line_after"
            )

    def _is_truncated(self, content: LogContent) -> bool:
        has_shrunk = os.fstat(content.handle).st_size < self._status.st_size
        size, expected = self._file.provisional_sample
        is_refilled = sample(content.handle, size) != expected
        return has_shrunk or is_refilled or not self._mark.fits(content.handle)

    def _is_whole(self, content: LogContent) -> bool:
        """Whether it is in a format that cannot be appended to."""
        start = content.read(0, 4096)
        if start.startswith(b"PAR1"):
            return True
        line, line_break, _ = start.removeprefix(BOM).lstrip().partition(b"\n")
        line = line.rstrip()
        if self._suffix in (".jsonl", ".ndjson"):
            return line == b"["
        if self._suffix in (".csv", ".tsv") or not line.startswith((b"[", b"{")):
            return False
        return line.startswith(b"[") or bool(line_break and line.endswith((b"{", b"[", b",")))

    def _reader(self, content: LogContent, mark: Mark, stop: int, is_growing: bool) -> Reader:
        is_at_path = not (content.codec or mark.is_unlisted)
        feed = Opened(
            content.stream(mark.prefix, stop),
            self._suffix,
            len(mark.prefix) + stop,
            mark.path if is_at_path else "-",
            is_growing,
        )
        return reader_for(feed, self._known.declared, self._known.dialect)

    def _records(
        self, content: LogContent, stop: int, is_whole: bool, is_growing: bool
    ) -> Generator[Step, None, None]:
        before = self._mark
        reader = self._reader(content, before, stop, is_growing)
        is_appended = not (is_whole or content.codec) and reader.unit != "record"
        has_grown = bool(before.offset) and self._status.st_size > before.size + before.unread
        if not (before.offset and before.header):
            layout = getattr(reader, "layout", None)
            header = content.stream(before.prefix, stop).read(layout.start) if layout else b""
            self._mark = replace(before, header=header)
        for chunk in reader.chunks(before.offset):
            mark = self._mark
            mark = mark.covering(content, chunk.offset - len(mark.prefix) if is_appended else stop)
            mark = replace(
                mark,
                offset=chunk.offset,
                has_grown=mark.has_grown or (is_appended and has_grown),
                modified_ns=self._status.st_mtime_ns,
                unread=self._status.st_size - mark.size if is_appended else max(mark.unread, 1),
                is_whole=not is_appended and (is_whole or self._file.is_current),
                is_idle=False,
            )
            if self._is_truncated(content):
                return
            self._mark = mark
            yield Step({self._file: mark, **self._joined}, (reader, chunk))
            self._joined = {}

    def _unread(self, content: LogContent, size: int, stop: int) -> int:
        """How many bytes wait for the rest of their record. A header alone waits for nothing."""
        mark = self._mark
        if not mark.offset:
            return size - stop
        count = max(len(mark.prefix) + size - mark.offset, 0)
        if 0 < count < 4096 and not content.read(size - count, count).strip():
            return 0
        return count

    def _is_finished(self, content: LogContent) -> bool:
        """Whether nothing more will be added to its last line. Time alone does not show that."""
        status = self._status
        next_line = self._next_line()
        if next_line:
            half = content.last_line(content.size)
            if half and _completes(half, next_line, self._header(content, self._mark)):
                return False
        if quiet_s(status) >= self._last_line_after_s:
            return True
        if next_line:  # Its writer has moved on.
            return bool(content.codec) or quiet_s(status) > SETTLED_S
        if self._later or self._mark.is_unlisted:
            return False
        name = names.parse(self._file.name)
        is_rotation = not self._file.is_current and name.log != name.plain
        if content.codec:
            return not (is_rotation and self._mark.has_grown)
        if is_rotation or untouched_s(status) < SETTLED_S:
            return False
        is_moved_in = status.st_ctime_ns > status.st_mtime_ns and not self._mark.has_grown
        return is_moved_in or not self._file.is_current

    def _next_line(self) -> bytes:
        """The first line of the log's later files."""
        for later in self._later:
            with suppress(PermissionError, InputError), later.opened() as content:
                if line := _first_line(content):
                    return line
        return b""

    def _header(self, content: LogContent, mark: Mark) -> Header | None:
        """None, unless it is a CSV file."""
        head = content.read(0, _HEAD_BYTES)
        stop = head.rfind(b"\n") + 1
        with suppress(InputError):
            layout = getattr(self._reader(content, mark, stop, True), "layout", None)
            if layout and layout.names:
                text = mark.prefix + head
                return Header(
                    layout, text[: layout.start], text[layout.start :].partition(b"\n")[0]
                )
        return None

    def _continue_earlier(self, content: LogContent) -> Generator[Step, None, None]:
        """A writer that does not know of a rotation writes no new header, and may be in mid-line."""
        line = _first_line(content)
        for earlier in reversed(self._earlier):
            with suppress(PermissionError, InputError), earlier.opened() as theirs:
                if not theirs.size:
                    continue
                mark = earlier.mark
                header = self._header(theirs, mark)
                half = theirs.last_line(theirs.size)
                if half and mark.unread == len(half) and _completes(half, line, header):
                    end = len(mark.prefix) + theirs.size
                    mark = replace(mark.covering(theirs, theirs.size), offset=end, unread=0)
                    self._joined = {earlier: mark}
                    self._mark = replace(self._mark, prefix=(header.text if header else b"") + half)
                elif header:
                    is_rotated = names.parse(earlier.name).is_stamped
                    yield from self._inherit(header, content, is_rotated)
                return
            break
        if self._mark.header:  # The file that it is from cannot be read any more.
            header = self._header(content, replace(self._mark, prefix=self._mark.header))
            if header:
                yield from self._inherit(header, content, is_rotated=False)

    def _inherit(
        self, header: Header, content: LogContent, is_rotated: bool
    ) -> Generator[Step, None, None]:
        """Read the file under an earlier one's header, unless it has its own."""
        head = content.read(0, _HEAD_BYTES).lstrip(b"\r\n")
        cells = header.cells(head)
        if header.is_record(cells):
            if is_rotated or any(map(looks_like_data, cells)):
                self._mark = replace(self._mark, prefix=header.text)
        elif is_rotated and b"\n" in head and header.may_be_record(cells):
            gap = self._file.gap(
                f"the first line of {self._mark.path} was taken for a header with new names, but "
                "may be a record; if so it is not stored, and the later ones have wrong field names"
            )
            yield Step({}, gap=gap)

    def _mend_cut_line(self, content: LogContent) -> Generator[Step, None, None]:
        """A line that was taken for complete has gone on. Read it again, whole."""
        mark = self._mark
        position = mark.offset - len(mark.prefix)
        if position <= 0 or content.codec:
            return
        taken = content.last_line(position)
        if not taken or _is_object(taken) or content.read(position, 1) in b"\r\n":
            return
        self._mark = replace(mark, offset=mark.offset - len(taken))
        gap = self._file.gap(
            f"the line of {mark.path} that ended at byte {position:,} was taken for complete and "
            "has gone on since, so it is stored twice: cut short, and whole"
        )
        yield Step({self._file: self._mark}, gap=gap)


def _first_line(content: LogContent) -> bytes:
    """With its line break. Nothing, until it is complete."""
    line, line_break, _ = content.read(0, _HEAD_BYTES).partition(b"\n")
    if line_break or len(line) == _HEAD_BYTES or _is_object(line):
        return line + line_break
    return b""


def _is_object(line: bytes) -> bool:
    """A JSON object is complete without a line break."""
    try:
        msgspec.json.decode(line, type=dict)
    except (ValueError, RecursionError):
        return False
    return True


def _completes(half: bytes, line: bytes, header: Header | None) -> bool:
    """Whether the first line of a file is the rest of the last line of the one before it."""
    if not header:
        return _is_object(half + line)
    is_header = header.text.removeprefix(BOM).startswith(line.removeprefix(BOM)) and line.strip()
    return not is_header and header.is_record(header.cells(half + line))
