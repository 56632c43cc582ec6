"""The reader of CSV, with any separator.

When it is made, the reader infers the input's layout (`layout.py`) and dialect (`dialect.py`) from the
first bytes. While it cuts chunks, it divides them into sections that each have one header
(`sections.py`). A section is then decoded in two steps: it is split into a table of texts, and each
column is converted (`cells.py`). A row with a cell that does not fit a declared type is rejected whole.

Arrow splits a section in which all records are regular. Any other is split record by record with the
standard library, which is slower, but tells each record's line and bytes for its dead letter.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from msgspec.structs import replace

from headrace_dscl import shapes
from headrace_dscl.shapes import Shape
from headrace_dscl.values import show
from headrace_engine.rows import json_nesting, tables
from headrace_engine.rows.json_parsing import FIELDS_MAX
from headrace_engine.rows.tables import Column, Table
from headrace_services.formats.bare_times import with_zone
from headrace_services.formats.byte_source import ByteSource
from headrace_services.formats.cell_patterns import TOTAL, matches
from headrace_services.formats.cells import ColumnParser
from headrace_services.formats.declared import Declared
from headrace_services.formats.dialect import CsvDialect
from headrace_services.formats.grammar import Buffer, Malformed
from headrace_services.formats.header import ANNOTATION, TOA5, Header
from headrace_services.formats.layout import CsvLayout
from headrace_services.formats.new_names import SEARCH_BYTES
from headrace_services.formats.quoting import Quoting, with_marks
from headrace_services.formats.records import (
    PIECE_BYTES,
    PIECE_RECORDS_MAX,
    Chunk,
    Decoded,
    Fields,
    InputError,
    Reject,
    Unit,
    event_table,
    line_breaks,
)
from headrace_services.formats.sections import Ahead, CsvRecords, Divider, Division, Section
from headrace_services.formats.times import refusal

_ANNOTATIONS = re.compile(f'(?:"?(?:{ANNOTATION}|{TOA5}).*\n)*+'.encode())
_DATE_SEARCH_BYTES = 32 * 2**20
"""How far into a file to look for a date that shows the order of day and month."""
_PIECE_LINES_MAX = 2 * PIECE_RECORDS_MAX
"""Lines of CSV are short, and a column's type is inferred better from more of them."""
_KIND_NAMES = {
    "integer": "whole numbers",
    "double": "numbers",
    "decimal": "decimals",
    "time": "times",
    "date": "dates",
    "boolean": "booleans",
}


class _RawRecord(NamedTuple):
    """The line in its chunk at which a record begins, and its bytes, in case it is rejected."""

    line: int
    original: bytes


class Csv:
    """The `Reader` of one CSV input."""

    unit: Unit = "line"

    def __init__(
        self, source: ByteSource, declared: Declared, earlier: CsvDialect, state: bytes = b""
    ) -> None:
        """`source` must be open. For `earlier` and `state`, see `reader_for`."""
        self._source = source
        self._declared = declared
        while _lacks_a_record(source.head, declared.skip or 0):
            if not source.extend_head():
                break
        start = len(BOM_UTF8) if source.head.startswith(BOM_UTF8) else 0
        self.layout = CsvLayout(source.head, start, declared)
        self.dialect = self._infer_dialect().resolved(declared, earlier)
        self.lines_before = self.layout.lines
        self.title = self.layout.title
        header = msgspec.json.decode(state, type=Header) if state else self.layout.header
        self._divider = Divider(self.layout.grammar, header, declared)

    @property
    def header(self) -> Header:
        """The header that is in force after the chunks that have been cut."""
        return self._divider.header

    def _infer_dialect(self) -> CsvDialect:
        """Add the order of day and month to the layout's dialect.

        A file of readings may take long to come to a day above 12, so this doubles the head until
        a date shows the order. It does not wait for more from a pipe.
        """
        source = self._source
        dialect = self.layout.dialect
        if self._declared.dates or not self.layout.has_dates:
            return dialect
        searched = 0
        while True:
            line_start = max(source.head.rfind(b"\n", 0, searched), 0)
            dialect = dialect.with_date_order(source.head[line_start:])
            searched = len(source.head)
            if dialect.day_first is not None or not source.size or searched >= _DATE_SEARCH_BYTES:
                return dialect
            if not source.extend_head(searched):
                return dialect

    def chunks(self, offset: int) -> Iterator[Chunk]:
        ahead = Ahead.APPENDS if self._source.is_growing else Ahead.MORE
        divisions: list[Division] = []
        self._divider.opening = self._opening(offset or self.layout.start)

        def judged_size(data: bytearray) -> int:
            division = self._divider.divide(data, self.layout.grammar.whole_size(data), ahead)
            if division.size:
                divisions.append(division)
            return division.size

        for content, end, *_ in self._source.chunks(offset, judged_size, self.layout.start):
            if not divisions:  # These are the input's last bytes, which were held back.
                divisions.append(self._divider.divide(content, len(content), Ahead.NOTHING))
            division = divisions.pop()
            state = msgspec.json.encode(self.header)
            yield Chunk(division.records(content), end, state, tuple(division.remarks))
            del content
        if self._divider.doubt:  # A growing file is read no further until that is settled.
            raise InputError(self._divider.doubt)

    def _opening(self, offset: int) -> bytes:
        """Return the start of the input, as far as it lies before `offset` and is searched."""
        size = min(offset, SEARCH_BYTES)
        while len(self._source.head) < size and self._source.extend_head():
            pass
        return self._source.head[:size]

    def whole(self) -> CsvRecords:
        """Return all the records as one chunk's content."""
        content = bytearray()
        for part in self._source.parts():
            content += part
        del content[: self.layout.start]
        self._divider.opening = self._opening(self.layout.start)
        return self._divider.divide(content, len(content), Ahead.NOTHING).records(content)

    def pieces(self, content: CsvRecords) -> Iterator[CsvRecords]:
        if content.lines <= _PIECE_LINES_MAX:
            yield content
            return
        reached = 0
        for header, line, records in content.sections:
            for part in self._parts(records):
                stop = line + line_breaks(memoryview(part))
                yield CsvRecords([Section(header, line - reached, part)], stop - reached, len(part))
                line = reached = stop
        if reached < content.lines:
            yield CsvRecords([], content.lines - reached, 0)

    def _parts(self, records: Buffer) -> Iterator[Buffer]:
        """Cut some records into runs of whole records, each of about as many lines as a piece."""
        start = 0
        while start < len(records):
            size = PIECE_BYTES
            while line_breaks(memoryview(records)[start : start + size]) > _PIECE_LINES_MAX:
                size //= 2
            line_start = records.find(b"\n", start + size) + 1 or len(records)
            stop = self.layout.grammar.record_start(records, start, line_start)
            yield records[start:stop]
            start = stop

    def decode(self, content: CsvRecords, fields: Fields, arrived: int) -> Decoded:
        decoded = Decoded(fields, content.lines)
        for section in map(_without_idle_quoting, content.sections):
            part = self._decode_fast(section, decoded.fields, arrived)
            part = part or self._decode_by_record(section, decoded.fields, arrived)
            decoded.fields = part.fields
            decoded.tables += [table for table in part.tables if table.num_rows]
            # One at a time, as many at once would double their memory, and hold the GIL when freed.
            part.rejects.sort(key=attrgetter("line"), reverse=True)
            while part.rejects:
                line, original, reason, _ = part.rejects.pop()
                line += section.first_line
                decoded.rejects.append(Reject(line, original, reason, section.header.text))
        return decoded

    def _decode_fast(self, section: Section, fields: Fields, arrived: int) -> Decoded | None:
        """Decode a section that Arrow can split. Return None if it must be split by record."""
        header, _, content = section
        texts = self._split_with_arrow(content, header)
        if texts is None:
            return None
        decoded = Decoded(fields)
        misfits = self._parse(texts, header, decoded, arrived)
        if misfits:
            # A row's number gives its line only if there is exactly one record on each line.
            if texts.num_rows != line_breaks(memoryview(content)) + (not content.endswith(b"\n")):
                return None
            lines = bytes(content).split(b"\n")
            for row, reason in misfits.items():
                decoded.rejects.append(Reject(row, lines[row].rstrip(b"\r"), reason))
        return decoded

    def _decode_by_record(self, section: Section, fields: Fields, arrived: int) -> Decoded:
        decoded = Decoded(fields)
        texts, records = self._split_by_record(section.records, section.header, decoded)
        for row, reason in self._parse(texts, section.header, decoded, arrived).items():
            decoded.rejects.append(Reject(*records[row], reason))
        return decoded

    def _split_with_arrow(self, content: Buffer, header: Header) -> Table | None:
        """Return the cells as a table of texts, or None if any record is irregular."""
        names = list(header.names)
        grammar = self.layout.grammar
        if not grammar.suits_arrow(content):
            return None
        content = with_marks(content, grammar.separator, header.quoting)
        try:
            texts = pa.csv.read_csv(
                pa.BufferReader(content),
                pa.csv.ReadOptions(
                    use_threads=False, block_size=len(content) + 1, column_names=names
                ),
                pa.csv.ParseOptions(
                    delimiter=grammar.separator, newlines_in_values=b'"' in content
                ),
                pa.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                    quoted_strings_can_be_null=header.quoting is not Quoting.TEXT,
                ),
            )
        except pa.ArrowInvalid:
            return None
        if grammar.is_spaced:
            columns = [_empty_as_null(pc.utf8_ltrim(values, " ")) for values in texts.columns]
            texts = pa.table(columns, names)
        return _without_blank_rows(texts)

    def _split_by_record(
        self, content: Buffer, header: Header, decoded: Decoded
    ) -> tuple[Table, list[_RawRecord]]:
        """Return the cells as a table of texts, and the record behind each row.

        Malformed records are added to the rejects. Blank records are left out.
        """
        grammar = self.layout.grammar
        width = len(header.names)
        rows = []
        records = []
        line = 0
        for original in grammar.records(content):
            record = _RawRecord(line, original.rstrip(b"\r\n"))
            line += original.count(b"\n")
            cells = grammar.cells(with_marks(original, grammar.separator, header.quoting))
            if isinstance(cells, Malformed):
                decoded.rejects.append(Reject(*record, cells.value))
            elif not any(cell and cell.strip() for cell in cells):
                continue
            elif len(cells) == width or header.has_room_for([cell or "" for cell in cells]):
                rows.append(cells if len(cells) == width else (cells + [None] * width)[:width])
                records.append(record)
            else:
                reason = f"it has {len(cells)} cells, and the header has {header.width_min} names"
                decoded.rejects.append(Reject(*record, reason))
        # Unlike `zip`, a comprehension lets other threads have the GIL.
        arrays = [pa.array([row[index] for row in rows], pa.string()) for index in range(width)]
        if header.quoting is not Quoting.TEXT:
            arrays = list(map(_empty_as_null, arrays))
        return pa.table(arrays, list(header.names)), records

    def _parse(
        self, texts: Table, header: Header, decoded: Decoded, arrived: int
    ) -> dict[int, str]:
        """Add the rows that fit, and their fields, to `decoded`. Return why each other row does not."""
        declared_shapes = self._declared.shapes
        learned = {}
        columns = {}
        misfits: dict[int, str] = {}
        for name, cells in tables.columns_of(texts).items():
            filled = (
                pc.fill_null(cells, header.defaults[name]) if name in header.defaults else cells
            )
            parser = ColumnParser(name, filled, self._declared, self.dialect, header.quoting)
            if shape := declared_shapes.get(name):
                columns[name], is_misfit = parser.as_declared(shape)
                for row in [] if is_misfit is None else pc.indices_nonzero(is_misfit).to_pylist():
                    misfits.setdefault(
                        row, _misfit_reason(name, shape, parser.texts[row].as_py(), self._declared)
                    )
            elif name in header.stated:
                columns[name], _ = parser.as_learned(header.stated[name])
            else:
                values, shape = parser.as_learned(decoded.fields.get(name, shapes.NULL))
                if values.null_count < len(values) or name not in header.unnamed:
                    columns[name] = values
                    learned[name] = shape

        first_name = header.names[0]
        is_guessed = first_name in learned
        for row in _totals(texts, header, columns[first_name]) if is_guessed else []:
            misfits.setdefault(row, "it is a row of totals")

        table = event_table(columns, texts.num_rows, arrived)
        decoded.tables.append(with_zone(tables.without(table, misfits), self._declared))
        decoded.fields = _with_learned(decoded.fields, learned)
        return misfits


def _without_idle_quoting(section: Section) -> Section:
    """Spare a section that has no quotes the search for quoted cells."""
    if section.header.quoting is Quoting.SOME and b'"' not in section.records:
        return section._replace(header=replace(section.header, quoting=Quoting.UNKNOWN))
    return section


def _totals(texts: Table, header: Header, first_column: Column) -> list[int]:
    """Return the rows that begin with a word such as "Total" where records have a number or a time."""
    has_words = first_column.type in (tables.JSON, pa.string())
    if not (has_words or first_column.null_count) or 0 not in header.typed:
        return []
    labels = pc.coalesce(*map(_empty_as_null, texts.columns[:2]))
    rows: list[int] = pc.indices_nonzero(matches(labels, TOTAL)).to_pylist()
    return rows


def _lacks_a_record(head: bytes, skip: int) -> bool:
    """Return whether the head is too short for a header and one record."""
    annotations = _ANNOTATIONS.match(head.removeprefix(BOM_UTF8))
    lines_above = max(skip, annotations[0].count(b"\n") if annotations else 0)
    return head.count(b"\n") < lines_above + 2


def _with_learned(fields: Fields, learned: Fields) -> Fields:
    """Add what has been learned. If that makes too many fields, forget the oldest others."""
    excess = len(fields.keys() | learned.keys()) - FIELDS_MAX
    others = (name for name in fields if name not in learned)
    forgotten = set(islice(others, max(excess, 0)))
    return {name: shape for name, shape in fields.items() if name not in forgotten} | dict(learned)


def _misfit_reason(name: str, shape: Shape, cell: str, declared: Declared) -> str:
    if shape.kind not in _KIND_NAMES:  # Any other cell fits JSON, if only as text.
        return f"the field {name!r}: {json_nesting.REASON}"
    reason = f"the field {name!r} holds {_KIND_NAMES[shape.kind]}, and {show(cell)} does not fit"
    if shape.kind in ("time", "date"):
        return f"{reason}: {refusal(name, cell.strip(), declared)}"
    return reason


def _empty_as_null(texts: Column) -> Column:
    return pc.if_else(pc.equal(texts, ""), None, texts)


def _without_blank_rows(texts: Table) -> Table:
    is_blank = tables.repeat(True, texts.num_rows)
    for values in texts.columns:
        is_blank = pc.and_(is_blank, pc.fill_null(pc.utf8_is_space(values), True))
        if not pc.any(is_blank).as_py():
            return texts
    return texts.filter(pc.invert(is_blank))
