"""CSV. Arrow splits a chunk into cells where all its records are regular; else the standard library does."""

from collections.abc import Iterator

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from headrace_dscl import shapes
from headrace_dscl.values import show
from headrace_engine.rows import tables
from headrace_engine.rows.tables import Column, Table
from headrace_services.formats.byte_source import ByteSource
from headrace_services.formats.cells import Cells
from headrace_services.formats.declared import Declared
from headrace_services.formats.dialect import CsvDialect
from headrace_services.formats.jsonlines import BOM
from headrace_services.formats.layout import Layout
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

_EVIDENCE_BYTES = 32 * 2**20
_HOLDS = {
    "integer": "whole numbers",
    "double": "numbers",
    "time": "times",
    "date": "dates",
    "boolean": "booleans",
    "json": "JSON",
}


class Csv:
    unit: Unit = "line"

    def __init__(self, feed: ByteSource, declared: Declared, earlier: CsvDialect) -> None:
        self._feed, self._declared = feed, declared
        while feed.head.count(b"\n") < 2 + (declared.skip or 0) and feed.extend_head():
            pass
        self.layout = layout = Layout(feed.head, len(BOM) * feed.head.startswith(BOM), declared)
        dialect, seen = layout.dialect, 0
        # A file of readings may take long to come to a day above 12.
        while layout.has_dates and not declared.dates and dialect.day_first is None:
            dialect, seen = (
                dialect.with_dates(feed.head[max(feed.head.rfind(b"\n", 0, seen), 0) :]),
                len(feed.head),
            )
            if dialect.day_first is None and not (
                feed.size and seen < _EVIDENCE_BYTES and feed.extend_head(seen)
            ):
                break
        self.dialect = dialect.settled(declared, earlier)
        self.lines_before, self.title = self.layout.lines, self.layout.title
        self.header = feed.head[: self.layout.start].decode(errors="replace")

    def chunks(self, offset: int) -> Iterator[Chunk]:
        return self._feed.chunks(offset or self.layout.start, self.layout.grammar.cut)

    def decode(self, content: bytes, fields: Fields, arrived: int) -> Decoded:
        decoded = Decoded(fields, line_breaks(content))
        if (texts := self._split_quickly(content)) is not None:
            table, misfits = self._typed(texts, decoded, arrived)
            # With a record on each line, the lines of those that do not fit are plain to see.
            lines = bytes(content).split(b"\n") if misfits else []
            origins = list(enumerate(line.rstrip(b"\r") for line in lines))
        if texts is None or (misfits and texts.num_rows != decoded.lines + (content[-1:] != b"\n")):
            decoded.fields = fields
            texts, origins = self._split(bytes(content), decoded)
            table, misfits = self._typed(texts, decoded, arrived)
        decoded.rejects += [Reject(*origins[place], reason) for place, reason in misfits.items()]
        decoded.rejects.sort()
        decoded.tables.append(table)
        return decoded

    def _split_quickly(self, content: bytes) -> Table | None:
        names, grammar = self.layout.names, self.layout.grammar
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
        if grammar.spaced:
            texts = pa.table(
                [_or_null(pc.utf8_ltrim(values, " ")) for values in texts.columns], names
            )
        if len(names) > 1 and pc.any(pc.and_(*(pc.equal(texts[n], n) for n in names[:2]))).as_py():
            return None  # It may be the header again.
        empty = tables.repeat(True, texts.num_rows)
        for values in texts.columns:
            if not pc.any(
                empty := pc.and_(empty, pc.fill_null(pc.utf8_is_space(values), True))
            ).as_py():
                return texts
        return texts.filter(pc.invert(empty))

    def _split(self, content: bytes, decoded: Decoded) -> tuple[Table, list[tuple[int, bytes]]]:
        """The cells, and the line and the bytes of each row."""
        names, rows, origins, line = self.layout.names, [], [], 0
        width = len(names)
        least = width - next(
            place
            for place, name in enumerate([*reversed(names), ""])
            if name not in self.layout.unnamed
        )
        for original, cells in self.layout.grammar.records(content):
            origin = line, original.rstrip(b"\r\n")
            line += original.count(b"\n")
            if isinstance(cells, str):
                decoded.rejects.append(Reject(*origin, cells))
            elif not any(map(str.strip, cells)) or (width > 1 and cells == names):
                continue
            elif len(cells) < least or any(map(str.strip, cells[width:])):
                decoded.rejects.append(
                    Reject(*origin, f"it has {len(cells)} cells, and the header has {least} names")
                )
            else:
                rows.append(cells if len(cells) == width else (cells + [""] * width)[:width])
                origins.append(origin)
        columns = zip(*rows, strict=True) if rows else [()] * width
        return pa.table(
            [_or_null(pa.array(values, pa.string())) for values in columns], names
        ), origins

    def _typed(self, texts: Table, decoded: Decoded, arrived: int) -> tuple[Table, dict[int, str]]:
        """The rows that fit, and by their places the reasons why the others do not."""
        columns, misfits, fields = {}, dict[int, str](), dict(decoded.fields)
        for name in texts.column_names:
            cells = Cells(name, texts[name], self._declared.missing, self.dialect)
            shape = fields.get(name, shapes.NULL)
            shape = cells.sniff() if shape == shapes.NULL else shape
            if shape == shapes.NULL and name in self.layout.unnamed:
                continue
            values, bad = (
                _json(texts[name])
                if shape.kind in ("json", "list", "struct")
                else cells.read(
                    shape, name in self._declared.types, self._declared.formats.get(name, "")
                )
            )
            columns[name], fields[name] = values, tables.shape_of(values.type)
            for place in [] if bad is None else pc.indices_nonzero(bad).to_pylist():
                hint = (
                    f"; {time_hint(name)}" * (shape.kind in ("time", "date"))
                    if name in self._declared.types
                    else f'; to keep it, declare <field name="{name}" type="string"/>'
                )
                misfits.setdefault(
                    place,
                    f"the field {name!r} holds {_HOLDS[fields[name].kind]}, and {show(texts[name][place].as_py())} does not fit{hint}",
                )
        decoded.fields = fields
        table = stamped(columns, texts.num_rows, arrived)
        if misfits:
            table = table.filter(
                pc.invert(pc.is_in(tables.places(table.num_rows), pa.array(list(misfits))))
            )
        return table, misfits


def _or_null(texts: Column) -> Column:
    return pc.if_else(pc.equal(texts, ""), None, texts)


def _json(texts: Column) -> tuple[Column, Column]:
    values, bad = [], []
    for text in texts.to_pylist():
        try:
            values.append(msgspec.json.decode((text or "").strip() or "null"))
            bad.append(False)
        except (ValueError, RecursionError):
            values.append(None)
            bad.append(True)
    return tables.column_of(values, shapes.JSON), pa.array(bad, pa.bool_())
