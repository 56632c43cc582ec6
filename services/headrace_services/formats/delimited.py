"""The reader of CSV, with any separator.

When it is made, the reader infers the input's layout (`layout.py`) and dialect (`dialect.py`) from the
first bytes. A chunk is then decoded in two steps: it is split into a table of texts, and each column
is parsed as its field's type (`cells.py`). A row with a cell that does not fit is rejected whole.

Arrow splits a chunk in which all records are regular. Any other chunk is split record by record with
the standard library, which is slower, but tells each record's line and bytes for its dead letter.
"""

from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from headrace_dscl import shapes
from headrace_dscl.shapes import Shape
from headrace_dscl.values import show
from headrace_engine.rows import tables
from headrace_engine.rows.tables import Column, Table
from headrace_services.formats.byte_source import ByteSource
from headrace_services.formats.cells import ColumnParser
from headrace_services.formats.declared import Declared
from headrace_services.formats.dialect import CsvDialect
from headrace_services.formats.jsonlines import BOM
from headrace_services.formats.layout import CsvLayout, Malformed
from headrace_services.formats.quoting import Quoting
from headrace_services.formats.records import (
    Chunk,
    Decoded,
    Fields,
    Reject,
    Unit,
    line_breaks,
    stamped,
)
from headrace_services.formats.times import time_hint

_DATE_SEARCH_BYTES = 32 * 2**20
"""How far into a file to look for a date that shows the order of day and month."""
_KIND_NAMES = {
    "integer": "whole numbers",
    "double": "numbers",
    "time": "times",
    "date": "dates",
    "boolean": "booleans",
    "json": "JSON",
}


class _RawRecord(NamedTuple):
    """The line in its chunk at which a record begins, and its bytes, in case it is rejected."""

    line: int
    original: bytes


class Csv:
    """The `Reader` of one CSV input."""

    unit: Unit = "line"

    def __init__(self, source: ByteSource, declared: Declared, earlier: CsvDialect) -> None:
        """`source` must be open. `earlier` is the dialect of the stream's earlier CSV."""
        self._source = source
        self._declared = declared
        lines_needed = (declared.skip or 0) + 2  # The header and one record.
        while source.head.count(b"\n") < lines_needed:
            if not source.extend_head():
                break
        start = len(BOM) if source.head.startswith(BOM) else 0
        self.layout = CsvLayout(source.head, start, declared)
        self.dialect = self._infer_dialect().resolved(declared, earlier)
        self.lines_before = self.layout.lines
        self.title = self.layout.title
        self.header = source.head[: self.layout.start].decode(errors="replace")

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
        return self._source.chunks(offset or self.layout.start, self.layout.grammar.whole_size)

    def decode(self, content: bytes, fields: Fields, arrived: int) -> Decoded:
        decoded = self._decode_fast(content, fields, arrived)
        if decoded is not None:
            return decoded
        decoded = Decoded(fields, line_breaks(content))
        texts, records = self._split_by_record(bytes(content), decoded)
        for row, reason in self._parse(texts, decoded, arrived).items():
            decoded.rejects.append(Reject(*records[row], reason))
        decoded.rejects.sort()
        return decoded

    def _decode_fast(self, content: bytes, fields: Fields, arrived: int) -> Decoded | None:
        """Decode a chunk that Arrow can split. Return None if it must be split by record."""
        texts = self._split_with_arrow(content)
        if texts is None:
            return None
        decoded = Decoded(fields, line_breaks(content))
        misfits = self._parse(texts, decoded, arrived)
        if misfits:
            # A row's number gives its line only if there is exactly one record on each line.
            line_count = decoded.lines if content.endswith(b"\n") else decoded.lines + 1
            if texts.num_rows != line_count:
                return None
            lines = bytes(content).split(b"\n")
            for row, reason in sorted(misfits.items()):
                decoded.rejects.append(Reject(row, lines[row].rstrip(b"\r"), reason))
        return decoded

    def _split_with_arrow(self, content: bytes) -> Table | None:
        """Return the cells as a table of texts, or None if any record is irregular."""
        names = self.layout.names
        grammar = self.layout.grammar
        if not grammar.suits_arrow(content):
            return None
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
                ),
            )
        except pa.ArrowInvalid:
            return None
        if grammar.is_spaced:
            columns = [_empty_as_null(pc.utf8_ltrim(values, " ")) for values in texts.columns]
            texts = pa.table(columns, names)
        if len(names) > 1:
            first, second = (pc.equal(texts[name], name) for name in names[:2])
            if pc.any(pc.and_(first, second)).as_py():
                return None  # That row may be the header again.
        return _without_blank_rows(texts)

    def _split_by_record(self, content: bytes, decoded: Decoded) -> tuple[Table, list[_RawRecord]]:
        """Return the cells as a table of texts, and the record behind each row.

        Malformed records are added to the rejects. Blank records and repeated headers are left out.
        """
        names = self.layout.names
        width = len(names)
        # A record may leave out the unnamed columns at the end.
        width_min = width
        while width_min and names[width_min - 1] in self.layout.unnamed:
            width_min -= 1

        rows = []
        records = []
        line = 0
        for original, cells in self.layout.grammar.records(content):
            record = _RawRecord(line, original.rstrip(b"\r\n"))
            line += original.count(b"\n")
            if isinstance(cells, Malformed):
                decoded.rejects.append(Reject(*record, cells.value))
            elif not any(map(str.strip, cells)) or (width > 1 and cells == names):
                continue
            elif len(cells) < width_min or any(map(str.strip, cells[width:])):
                reason = f"it has {len(cells)} cells, and the header has {width_min} names"
                decoded.rejects.append(Reject(*record, reason))
            else:
                rows.append(cells if len(cells) == width else (cells + [""] * width)[:width])
                records.append(record)
        columns = zip(*rows, strict=True) if rows else [()] * width
        arrays = [_empty_as_null(pa.array(values, pa.string())) for values in columns]
        return pa.table(arrays, names), records

    def _parse(self, texts: Table, decoded: Decoded, arrived: int) -> dict[int, str]:
        """Add the rows that fit, and their fields, to `decoded`. Return why each other row does not."""
        declared = self._declared
        fields = dict(decoded.fields)
        columns = {}
        misfits: dict[int, str] = {}
        for name in texts.column_names:
            parser = ColumnParser(name, texts[name], declared, self.dialect, Quoting.UNKNOWN)
            is_misfit = None
            if name in declared.types:
                shape = declared.shapes[name]
                values, is_misfit = parser.as_declared(shape)
            else:
                values, shape = parser.as_learned(fields.get(name, shapes.NULL))
            if shape == shapes.NULL and name in self.layout.unnamed:
                continue
            columns[name] = values
            fields[name] = shape
            if is_misfit is not None:
                for row in pc.indices_nonzero(is_misfit).to_pylist():
                    cell = texts[name][row].as_py()
                    misfits.setdefault(row, self._misfit_reason(name, fields[name], cell))

        table = stamped(columns, texts.num_rows, arrived)
        if misfits:
            is_rejected = pc.is_in(tables.indices(table.num_rows), pa.array(list(misfits)))
            table = table.filter(pc.invert(is_rejected))
        decoded.fields = fields
        decoded.tables.append(table)
        return misfits

    def _misfit_reason(self, name: str, shape: Shape, cell: str) -> str:
        holds = _KIND_NAMES[shape.kind]
        reason = f"the field {name!r} holds {holds}, and {show(cell)} does not fit"
        if name not in self._declared.types:
            return f'{reason}; to keep it, declare <field name="{name}" type="string"/>'
        if shape.kind in ("time", "date"):
            return f"{reason}; {time_hint(name)}"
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
