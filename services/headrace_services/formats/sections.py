"""Divides a CSV input into sections: runs of records that have one header.

This is the one step of reading CSV that must go in order. It happens while chunks are cut, so each
chunk carries its headers and can be decoded by itself. Lines that cannot be judged until more arrives
are held back for the next chunk.
"""

from bisect import bisect_left
from collections.abc import Iterator
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from headrace_dscl.values import show
from headrace_services.formats import header_changes, new_names, units
from headrace_services.formats.byte_patterns import line_starts
from headrace_services.formats.declared import Declared
from headrace_services.formats.grammar import Buffer, Grammar, Row
from headrace_services.formats.header import Header, is_annotation, kinds_of, quoting_of
from headrace_services.formats.header_changes import Verdict
from headrace_services.formats.new_names import SEARCH_BYTES, AmbiguousRowError
from headrace_services.formats.quoting import Quoting
from headrace_services.formats.records import line_breaks

_TITLE_LINES_MAX = 50
_UNIT_ROWS_MAX = 3
_REMARKS_MAX = 5
_FIRST_WINDOW_BYTES = 2**16


class Section(NamedTuple):
    """Records under one header. A line among them that is left out has been made blank."""

    header: Header
    first_line: int
    """The number of its first line, counted from 0 within its chunk."""
    records: Buffer


class CsvRecords(Struct, frozen=True):
    """The content of a chunk of CSV."""

    sections: list[Section]
    lines: int
    """How many line breaks the chunk has."""
    nbytes: int

    def __bool__(self) -> bool:
        return self.nbytes > 0


class Span(NamedTuple):
    """Where some records lie in a chunk."""

    header: Header
    start: int
    stop: int


class Division(Struct):
    """What `Divider.divide` has found in some bytes."""

    size: int
    """How many of the bytes have been judged."""
    spans: list[Span] = []
    remarks: list[str] = []
    """What the run's summary should say about lines that are neither records nor headers."""

    def records(self, content: Buffer) -> CsvRecords:
        """Cut the sections out of the bytes that were judged. Neighbours with one header are joined."""
        groups: list[tuple[Header, int, list[Buffer]]] = []
        line = 0
        reached = 0
        for header, start, stop in self.spans:
            left_out = content.count(b"\n", reached, start)
            records = content if stop - start == len(content) else content[start:stop]
            if groups and groups[-1][0] == header:
                groups[-1][2].extend([b"\n" * left_out, records])
            else:
                groups.append((header, line + left_out, [records]))
            line += left_out + line_breaks(memoryview(records))
            reached = stop
        sections = [
            Section(header, first_line, parts[0] if len(parts) == 1 else b"".join(parts))
            for header, first_line, parts in groups
        ]
        return CsvRecords(sections, line + content.count(b"\n", reached), len(content))

    def add_span(self, header: Header, start: int, stop: int) -> None:
        if start < stop:
            self.spans.append(Span(header, start, stop))

    def remark(self, text: str) -> None:
        if len(self.remarks) < _REMARKS_MAX and text not in self.remarks:
            self.remarks.append(text)


class Ahead(Enum):
    """What may follow the bytes at hand."""

    MORE = auto()
    NOTHING = auto()
    APPENDS = auto()
    """A file may grow, at any later time. So only what may be part of a header is held back."""


class _NeedsMoreError(Exception):
    """A row cannot be judged without the rows that follow it."""


class _Suspects:
    """Finds the next record in some bytes that may start a title or a header."""

    def __init__(self, data: Buffer, stop: int, grammar: Grammar) -> None:
        self._data = data
        self._stop = stop
        self._grammar = grammar
        self._pattern = ""
        self._header: Header | None = None
        self._starts: list[int] = []
        """Where the lines that match the pattern start, and last where the search has stopped."""
        self._window = _FIRST_WINDOW_BYTES

    def next_from(self, position: int, header: Header) -> int:
        """Return the start of the next suspect from `position` on, or of the blank lines above it."""
        if header is not self._header:
            self._header = header
            pattern = header_changes.suspects(header, self._grammar.separator)
            if pattern != self._pattern:
                self._pattern = pattern
                self._starts = []
                self._window = _FIRST_WINDOW_BYTES
        if not self._starts or self._starts[-1] <= position:
            self._search(position, header_changes.lacks_value(header, self._grammar.separator))
        found = self._starts[bisect_left(self._starts, position)]
        while found > position:
            line_start = max(self._data.rfind(b"\n", position, found - 1) + 1, position)
            if self._data[line_start:found].strip():
                break
            found = line_start
        if found == self._stop:
            return found
        return min(self._grammar.record_start(self._data, position, found), self._stop)

    def _search(self, start: int, unless: str) -> None:
        """Search a window. It is small at first, as the header may soon change again."""
        self._starts = []
        while not self._starts and start < self._stop:
            stop = self._data.find(b"\n", start + self._window, self._stop) + 1 or self._stop
            found = line_starts(self._pattern, unless, memoryview(self._data)[start:stop])
            self._starts = [start + offset for offset in found]
            self._window *= 8
            start = stop
        self._starts.append(start)


class Divider:
    """Follows the headers of one input, from chunk to chunk."""

    def __init__(self, grammar: Grammar, header: Header, declared: Declared) -> None:
        self._grammar = grammar
        self._declared = declared
        self.header = header
        """The header that is in force after the bytes that have been judged."""
        self.opening = b""
        """The start of the input, up to `SEARCH_BYTES` of it, as far as it has been judged."""
        self.doubt = ""
        """Why the last division stopped early, if only further records can settle a row."""

    def divide(self, data: Buffer, stop: int, ahead: Ahead) -> Division:
        """Judge the whole records before `stop`, or as many of them as can be judged yet."""
        division = Division(stop)
        span_start = 0
        position = 0
        suspects = _Suspects(data, stop, self._grammar)
        self.doubt = ""
        try:
            while position < stop:
                if not self.header.has_records:
                    after_units = self._pass_units(data, position, stop, ahead, division)
                    if after_units > position:
                        division.add_span(self.header, span_start, position)
                        position = span_start = after_units
                found = self._header_at(data, position, stop, ahead)
                if found:
                    *above, row = found
                    division.add_span(self.header, span_start, position)
                    self._change_header(row, above, division)
                    position = span_start = row.end
                    continue

                record = next(self._rows(data, position, stop), None)
                if record is None:
                    break
                self._note_record(record, division)
                if not self.header.has_records:
                    position = record.end
                    continue
                position = suspects.next_from(record.end, self.header)
        except _NeedsMoreError:
            division.size = position
        except AmbiguousRowError as error:
            # The records above the row are passed on first.
            if ahead is Ahead.NOTHING or (position == 0 and stop > 2 * SEARCH_BYTES):
                raise
            self.doubt = str(error)
            division.size = position
        self.opening += data[: min(division.size, SEARCH_BYTES - len(self.opening))]
        division.add_span(self.header, span_start, division.size)
        return division

    def _rows(self, data: Buffer, start: int, stop: int) -> Iterator[Row]:
        return (row for row in self._grammar.rows(data, start, stop) if not row.is_blank)

    def _pass_units(
        self, data: Buffer, start: int, stop: int, ahead: Ahead, division: Division
    ) -> int:
        """Return the offset after any rows of units at `start`, right under a header."""
        found: list[Row] = []
        record = None
        for row in self._rows(data, start, stop):
            is_toa5_units = self.header.is_toa5 and bool(row.cells) and not row.has_data
            if len(found) == _UNIT_ROWS_MAX or not (is_toa5_units or units.may_be_units(row)):
                record = row
                break
            found.append(row)
        if found and not self.header.is_toa5:
            if record is None and ahead is not Ahead.NOTHING:
                raise _NeedsMoreError
            if record is None or not units.is_units(found[0], record):
                return start
        for row in found:
            division.remark(f"under its header, and left out: {show(' '.join(row.filled))}")
        return found[-1].end if found else start

    def _header_at(self, data: Buffer, start: int, stop: int, ahead: Ahead) -> list[Row]:
        """Return the title's rows and then the header that begin at `start`, or [] if none does."""
        above: list[Row] = []
        rows = self._rows(data, start, stop)
        for row in rows:
            if not row.cells or len(above) > _TITLE_LINES_MAX:
                return []
            if not is_annotation(row):
                verdict = self._judge(row)
                if verdict is Verdict.HEADER or (above and is_annotation(above[-1])):
                    return [*above, row]
                if verdict is Verdict.HEADER_IF_FOLLOWED:
                    following = next(self._rows_below(row, data, stop, ahead), None)
                    if following and header_changes.is_followed(row, following):
                        return [*above, row]
                if verdict is Verdict.NEW_NAMES and self._is_header(row, above, data, stop, ahead):
                    return [*above, row]
                if not header_changes.may_be_title(row, self.header):
                    return []
            above.append(row)
        if ahead is Ahead.MORE and start < stop:
            raise _NeedsMoreError
        if ahead is Ahead.APPENDS and any(map(is_annotation, above)):
            raise _NeedsMoreError
        return []

    def _judge(self, row: Row) -> Verdict:
        return header_changes.judge(row, self.header, self._declared.missing)

    def _rows_below(self, row: Row, data: Buffer, stop: int, ahead: Ahead) -> Iterator[Row]:
        yield from self._rows(data, row.end, stop)
        if ahead is not Ahead.NOTHING:
            raise _NeedsMoreError

    def _is_header(self, row: Row, above: list[Row], data: Buffer, stop: int, ahead: Ahead) -> bool:
        """Judge a row that may have new names. Raise if it can be read in both ways."""
        header = self.header

        def occurs_above() -> bool:
            opening = self.opening + data[: min(row.start, SEARCH_BYTES - len(self.opening))]
            return new_names.occurs_in(memoryview(opening), row, header, self._grammar)

        if new_names.has_header_sign(row, above, header, self._declared):
            return not occurs_above()
        try:
            following = self._first_record(row, data, stop, ahead)
        except _NeedsMoreError:
            if occurs_above():
                return False
            raise
        if following is None:
            return False  # No value can come under a wrong name.
        if new_names.kinds_change_places(following, header):
            return not occurs_above()
        if new_names.is_declared_record(header, self._declared):
            return False
        below = memoryview(data)[row.end : min(row.end + SEARCH_BYTES, stop)]
        if new_names.occurs_in(below, row, header, self._grammar) or occurs_above():
            return False
        raise AmbiguousRowError(row, header)

    def _first_record(self, row: Row, data: Buffer, stop: int, ahead: Ahead) -> Row | None:
        """Return the first record that a row would have as a header."""
        for below in islice(self._rows_below(row, data, stop, ahead), _TITLE_LINES_MAX):
            if below.cells and self._judge(below) is Verdict.HEADER:
                return None
            if len(below.cells) == len(row.cells):
                return below
        return None

    def _change_header(self, row: Row, above: list[Row], division: Division) -> None:
        before = self.header
        cells = row.cells
        # A header may leave out the name of the rows' numbers.
        if len(before.names) > len(before.cells):
            cells = [*cells, ""] if self._declared.unnamed == "last" else ["", *cells]
        lines = [line.original for line in above if is_annotation(line)]
        if self._declared.skip is not None:
            lines = [b"\n"] * self._declared.skip
        text = b"".join([*lines, row.original]).decode().replace("\ufeff", "")
        header = Header.of(row, cells, above, text)
        if (header.names, header.stated, header.defaults) == (
            before.names,
            before.stated,
            before.defaults,
        ):
            header = replace(header, text=before.text)
        if set(header.names) != set(before.names):
            division.remark(f"a further header, with other names: {show(','.join(row.cells))}")
        self.header = header.after(before)
        if above:
            title = " ".join(cell for line in above for cell in line.filled)
            division.remark(f"above a further header, and left out: {show(title)}")

    def _note_record(self, record: Row, division: Division) -> None:
        """Learn from a header's first record, and remark on any record that looks like a header."""
        header = self.header
        if header.has_records:
            if record.cells and self._judge(record) is Verdict.NEW_NAMES:
                words = show(" ".join(record.filled))
                division.remark(f"taken for a record, and not for a header with new names: {words}")
            return
        if not header.has_room_for(record.cells):
            return
        if not header.is_sampled:
            quoting = quoting_of([record], header.is_quoted)
            # An empty cell may be a number that would have been bare.
            if quoting in (Quoting.UNKNOWN, Quoting.ALL) and not all(record.cells):
                quoting = header.quoting
            header = replace(header, quoting=quoting)
            if record.has_data or len(header.kinds) != len(header.names):
                header = replace(header, kinds=kinds_of([record], len(header.names)))
        self.header = replace(header, has_records=True, is_sampled=False)
