"""Finds the records and cells in CSV, given its separator. A record may span lines inside quotes."""

import csv
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from enum import StrEnum
from functools import cached_property

from headrace_services.formats.byte_patterns import occurs
from headrace_services.formats.byte_source import RECORD_BYTES_MAX
from headrace_services.formats.cells import looks_like_data
from headrace_services.formats.text_encoding import NOT_UTF_8

type Buffer = bytes | bytearray

csv.field_size_limit(max(csv.field_size_limit(), RECORD_BYTES_MAX))


class Malformed(StrEnum):
    """Why a record cannot be split into cells. Each value is the reason in its dead letter."""

    OPEN_QUOTE = "a quote is not closed"
    NOT_UTF_8 = NOT_UTF_8
    STRAY_CARRIAGE_RETURN = "a carriage return stands outside quotes"


class Grammar:
    """Finds records and cells under one separator. As in RFC 4180, only a cell's start opens a quote."""

    def __init__(self, separator: str, is_spaced: bool = False) -> None:
        """If `is_spaced`, a space follows each separator, and is no part of the next cell."""
        self.separator = separator
        self.is_spaced = is_spaced
        sep = re.escape(separator).encode()
        after_space = rb"|(?<=%b )" % sep if is_spaced else b""
        after_mark = rb"|(?<=%b)" % BOM_UTF8  # Files may have been joined, each with its mark.
        cell_start = rb"(?:(?<![^%b\n])%b%b)" % (sep, after_space, after_mark)
        quoted = rb'%b"(?:[^"]++|"")*+"' % cell_start
        stray_quote = rb'(?!%b)"' % cell_start
        record = rb'(?:[^"\n]++|%b(?=[%b\r\n]|\Z)|%b)*+(?:\n|\Z)' % (quoted, sep, stray_quote)
        plain = re.escape(separator)
        cell = rf'("([^"]|"")*"|[^"{plain}\n]*)'
        self._plain_records = rf"^({cell}({plain}|\r?\n))*{cell}$"
        """In RE2, the usual kind of valid records: quotes stand only around whole cells."""
        self._quoted_cell = re.compile(quoted)
        self._valid_records = re.compile(rb"(?:%b)*+" % record)
        # A quote that nothing closes properly spoils its own line, and no other.
        self._record_or_line = re.compile(rb"%b|[^\n]*+\n?" % record)
        self._unfinished_record = re.compile(
            rb'(?:[^"\n]++|%b|%b)*+"(?:[^"]++|"")*+\Z' % (quoted, stray_quote)
        )

    def suits_arrow(self, data: Buffer) -> bool:
        """Return whether Arrow, which forgives more and skips no spaces, would find the same cells."""
        if b"\r" in data and occurs(r"\r([^\n]|$)", data):
            return False
        if b'"' not in data:
            return True
        if self.is_spaced:
            return False
        return occurs(self._plain_records, data) or bool(self._valid_records.fullmatch(data))

    def whole_size(self, data: bytearray) -> int:
        """Return how many bytes at the start of the data are whole records, valid or not."""
        stop = data.rfind(b"\n") + 1
        if b'"' not in data or occurs(self._plain_records, memoryview(data)[:stop]):
            return stop
        start = 0
        while True:
            valid = self._valid_records.match(data, start, stop)
            if not valid or valid.end() >= stop:
                return stop
            # Later bytes may yet close the next record's quote. If not, that line is malformed.
            is_unfinished = self._unfinished_record.match(data, valid.end(), stop)
            if is_unfinished and stop - valid.end() < RECORD_BYTES_MAX // 4:
                return valid.end()
            start = data.index(b"\n", valid.end()) + 1

    def record_start(self, data: Buffer, start: int, line_start: int) -> int:
        """Return the first start of a record from a line's start on. One starts at `start`."""
        if data.find(b'"', start, line_start) < 0:
            return line_start
        while start < line_start:
            valid = self._valid_records.match(data, start, line_start)
            start = valid.end() if valid else start
            if start < line_start and (record := self._record_or_line.match(data, start)):
                start = record.end()
        return start

    def records(self, data: Buffer, start: int = 0, stop: int = 2**62) -> Iterator[bytes]:
        """Yield the bytes of each record, valid or not."""
        for match in self._record_or_line.finditer(data, start, stop):
            if match[0]:
                yield bytes(match[0])

    def rows(self, data: Buffer, start: int = 0, stop: int = 2**62) -> Iterator[Row]:
        """Yield each record as a `Row`."""
        for original in self.records(data, start, stop):
            yield Row(self, original, start)
            start += len(original)

    def cells(self, record: Buffer) -> list[str | None] | Malformed:
        """Return a record's cells, with None for one that is empty and bare, or why it has none."""
        try:
            text = record.decode()
        except UnicodeDecodeError:
            return Malformed.NOT_UTF_8
        if b'"' in record and not self._valid_records.fullmatch(record):
            return Malformed.OPEN_QUOTE
        rows = csv.reader(
            [text],
            delimiter=self.separator,
            skipinitialspace=self.is_spaced,
            quoting=csv.QUOTE_NOTNULL,
        )
        try:
            return list(next(rows))
        except csv.Error:
            return Malformed.STRAY_CARRIAGE_RETURN

    def without_quoted_cells(self, record: bytes) -> bytes:
        return self._quoted_cell.sub(b"", record)


class Row:
    """A record that is looked at by itself, as it may be a header, a title or a row of units."""

    def __init__(self, grammar: Grammar, original: bytes, start: int) -> None:
        self._grammar = grammar
        self.original = original
        self.start = start
        self.end = start + len(original)
        cells = grammar.cells(original.removeprefix(BOM_UTF8))
        self.fault = cells if isinstance(cells, Malformed) else None
        self.written = [] if isinstance(cells, Malformed) else [cell or "" for cell in cells]
        """The cells with any space around them. A malformed record has none."""
        self.cells = [cell.strip() for cell in self.written]
        self.filled = [cell for cell in self.cells if cell]
        self.is_blank = not (self.filled or self.fault)

    @cached_property
    def has_data(self) -> bool:
        """Whether some cell is a number or a time."""
        return any(map(looks_like_data, self.filled))

    @property
    def has_byte_order_mark(self) -> bool:
        """Whether it begins with the mark that shows where one file was joined to another."""
        return self.original.startswith(BOM_UTF8)

    @property
    def used_width(self) -> int:
        """The number of cells up to the last that is filled."""
        return max((number for number, cell in enumerate(self.cells, 1) if cell), default=0)

    @property
    def bare_cells(self) -> list[str]:
        """The cells, with a blank for each that is in quotes."""
        text = self._grammar.without_quoted_cells(self.original.removeprefix(BOM_UTF8))
        return [
            cell.strip() for cell in text.decode(errors="replace").split(self._grammar.separator)
        ]
