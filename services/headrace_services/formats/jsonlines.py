"""The readers of JSON Lines and of JSON.

What a line means is defined in `headrace_engine.rows.json_parsing`, and depends on no earlier line.
A reader adds what is particular to input: blank and torn lines, declared fields, and line numbers.
"""

import io
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.errors import InvalidError
from headrace_engine.log.batches import Skimmed
from headrace_engine.rows import (
    json_nesting,
    json_parsing,
    json_skimming,
    lines,
    null_padding,
    tables,
)
from headrace_engine.rows.tables import Column
from headrace_services.formats import declared_fields, json_array_lines
from headrace_services.formats.bare_times import with_zone
from headrace_services.formats.byte_source import CHUNK_BYTES, ByteSource
from headrace_services.formats.declared import Declared
from headrace_services.formats.records import (
    PIECE_BYTES,
    PIECE_RECORDS_MAX,
    Chunk,
    Decoded,
    Fields,
    InputError,
    Reject,
    Unit,
    blocks_of_lines,
    event_table,
    line_breaks,
)
from headrace_services.formats.spool import spooled

BOM = b"\xef\xbb\xbf"
_SHORT_BYTES = 2**11
"""Up to this size, looking at each line takes less time than starting Arrow's kernels."""
_SAMPLE_BYTES = 2**12


class SplitText(NamedTuple):
    """A piece of JSON Lines whose line breaks have been found."""

    text: bytes
    texts: Column | None
    """Its lines, or None if they have not been looked for."""

    def lines(self) -> Column:
        return lines.split(self.text) if self.texts is None else self.texts


def _as_piece(content: bytes | SplitText) -> SplitText:
    return content if isinstance(content, SplitText) else SplitText(content, None)


class JsonLines:
    """The `Reader` of JSON Lines, in which each line is one object."""

    unit: Unit = "line"
    lines_before = 0
    title = ""
    dialect = None

    def __init__(self, source: ByteSource, declared: Declared) -> None:
        self._source = source
        self._declared = declared

    def chunks(self, offset: int) -> Iterator[Chunk]:
        if offset == 0 and self._source.head.startswith(BOM):
            offset = len(BOM)
        return self._source.chunks(offset, lambda data: data.rfind(b"\n") + 1)

    def pieces(self, content: bytes) -> Iterator[SplitText]:
        if len(content) <= _SHORT_BYTES:
            yield SplitText(content, None)
            return
        for block in blocks_of_lines(content, PIECE_BYTES):
            texts = lines.split(block)
            if len(texts) <= PIECE_RECORDS_MAX:
                yield SplitText(block, texts)
                continue
            for start in range(0, len(texts), PIECE_RECORDS_MAX):
                part = texts.slice(start, PIECE_RECORDS_MAX)
                yield SplitText(bytes(lines.joined(part)), part)

    def decode(self, content: bytes | SplitText, fields: Fields, arrived: int) -> Decoded:
        decoded = Decoded(fields)
        candidates = _candidates(_as_piece(content), decoded)
        parsed = json_parsing.parse(candidates.texts)
        records = candidates.without(parsed.reasons, decoded)
        start = 0
        for table in parsed.tables:
            own = records.slice(start, table.num_rows)
            start += table.num_rows
            columns = tables.columns_of(null_padding.implied(table, self._declared.columns))
            declared, reasons = declared_fields.convert(columns, own.texts, self._declared)
            own.without(reasons, decoded)
            leading = {name: declared[name] for name in self._declared.columns}
            events = event_table(leading | columns | declared, table.num_rows, arrived)
            if len(reasons) < table.num_rows:
                decoded.tables.append(with_zone(tables.without(events, reasons), self._declared))
        decoded.rejects.sort()
        return decoded

    def skim(
        self,
        content: bytes | SplitText,
        fields: Fields,
        arrived: int,
        wanted: frozenset[str],
        share_max: float,
    ) -> tuple[Decoded, Skimmed] | None:
        """Parse only the wanted and the declared fields of a chunk. The `Decoded` has no tables.

        Return None if those are over `share_max` of the fields, or if it takes `decode` to tell
        which lines are records, to apply a zone or to convert a nested field.
        """
        piece = _as_piece(content)
        names = wanted | self._declared.types.keys()
        has_paths = len(self._declared.columns) < len(self._declared.types)
        if (
            has_paths
            or self._declared.timezone
            or len(names) > share_max * _field_count(piece.text)
        ):
            return None
        decoded = Decoded(fields)
        texts = _candidates(piece, decoded).texts
        if not len(texts) or not json_skimming.can_skim(piece.text, texts):
            return None
        columns = json_skimming.parse_fields(texts, names)
        if columns is None:
            return None
        declared, reasons = declared_fields.convert(columns, texts, self._declared)
        if reasons:
            return None
        decoded.rejects.sort()
        fixed = event_table(declared, len(texts), arrived)
        return decoded, Skimmed(lines.joined(texts), names, columns, fixed)


class Json(JsonLines):
    """The `Reader` of one array of objects, or one object. Its chunks are JSON Lines."""

    unit = "record"

    def chunks(self, offset: int) -> Iterator[Chunk]:
        """Check the whole array before the first chunk, so that a torn file gives no records."""
        parts = self._source.parts()
        first = bytes(next(parts)).removeprefix(BOM)
        with spooled(json_as_lines(chain([first], parts))) as file:
            reached = 0
            while content := file.read(CHUNK_BYTES) + file.readline():
                already_read = offset - reached
                reached += line_breaks(content)
                if reached > offset:
                    yield Chunk(content.split(b"\n", max(already_read, 0))[-1], reached)


def json_as_lines(parts: Iterable[bytes | bytearray]) -> Iterator[bytes]:
    """Yield one array of records, or one record, as JSON Lines. Raises `InputError`."""
    try:
        yield from json_array_lines.as_lines(parts)
    except ValueError as error:
        raise InputError(
            f"it is not one JSON value: {error}; "
            "with a record on each line, it is JSON Lines (.jsonl, application/x-ndjson)"
        ) from None


class _Lines(NamedTuple):
    """Some lines of a chunk."""

    texts: Column
    numbers: Column
    """The number of each, counted from 0 within the chunk."""

    def slice(self, start: int, count: int) -> _Lines:
        return _Lines(self.texts.slice(start, count), self.numbers.slice(start, count))

    def without(self, reasons: dict[int, str], decoded: Decoded) -> _Lines:
        """Reject the lines at some indices, and return the others."""
        if not reasons:
            return self
        for index, reason in reasons.items():
            original = _without_line_break(self.texts[index].as_py())
            decoded.rejects.append(Reject(self.numbers[index].as_py(), original, reason))
        kept = tables.without(pa.table(self._asdict()), reasons).combine_chunks()
        return _Lines(*(values.combine_chunks() for values in kept.columns))


def _candidates(piece: SplitText, decoded: Decoded) -> _Lines:
    """Return the lines that a parser may be given, and count and reject the others."""
    braced = _braced(piece, decoded)
    if json_nesting.are_surely_shallow(piece.text, braced.texts):
        return braced
    too_deep = json_nesting.too_deep(braced.texts)
    return braced.without(dict.fromkeys(too_deep, json_nesting.REASON), decoded)


def _braced(piece: SplitText, decoded: Decoded) -> _Lines:
    """Return the lines that may be records, all braced, and count and reject the others.

    In all but a short text, only the lines that are not braced are looked at one by one.
    """
    if len(piece.text) <= _SHORT_BYTES:
        given = io.BytesIO(piece.text).readlines()
        decoded.lines = len(given)
        found = [_trimmed(number, line, decoded) for number, line in enumerate(given)]
        numbers = [number for number, line in enumerate(found) if line]
        kept = pa.array(list(filter(None, found)), pa.large_binary())
        return _Lines(kept, pa.array(numbers, pa.int64()))

    texts = piece.lines()
    decoded.lines = len(texts)
    is_braced = json_parsing.is_braced(texts)
    if not is_braced.false_count:
        return _Lines(texts, tables.indices(len(texts)))

    is_odd = pc.invert(is_braced)
    numbers = pc.indices_nonzero(is_odd).to_pylist()
    odd_lines = zip(numbers, texts.filter(is_odd).to_pylist(), strict=True)
    trimmed = [_trimmed(number, line, decoded) for number, line in odd_lines]
    texts = pc.replace_with_mask(texts, is_odd, pa.array(trimmed, texts.type))
    return _Lines(texts.drop_null(), pc.indices_nonzero(texts.is_valid()))


def _trimmed(number: int, line: bytes, decoded: Decoded) -> bytes | None:
    """Return a line in its braced form. If it has none, reject it, unless it is blank."""
    record = line.strip(b" \t\r\n")
    if record.startswith(b"{") and record.endswith(b"}"):
        return record + b"\n"
    if record.strip():
        original = _without_line_break(line)
        decoded.rejects.append(Reject(number, original, _why_no_record(original)))
    return None


def _why_no_record(line: bytes) -> str:
    if json_nesting.is_too_deep(line):
        return json_nesting.REASON
    try:
        json_parsing.parse_object(line)
    except InvalidError as error:
        return json_parsing.reason_of(error)
    raise AssertionError("a record starts and ends with a brace")


def _without_line_break(line: bytes) -> bytes:
    return line.removesuffix(b"\n").removesuffix(b"\r")


def _field_count(content: bytes) -> int:
    """Estimate how many fields, at any depth, the records of a chunk have: by its first lines."""
    sample = content[: content.find(b"\n", _SAMPLE_BYTES) + 1]
    return sample.count(b'":') // max(sample.count(b"\n"), 1)
