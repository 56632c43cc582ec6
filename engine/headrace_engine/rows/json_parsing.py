"""Parses JSON objects into tables. The result depends on nothing but the text.

`parse_object` defines which lines are records, and `tables.column_of` which type a column of values
has. Together they are the *reference*, which makes a Python object of every value and is slow. Faster
parsers stand in for it wherever they are sure to give the same.

`parse` gives all fields. Where most lines have the same keys, `json_layout.py` finds their values and
`json_scalars.py` converts them. Other lines go to Arrow. That is strict about types but must be told
them, so the reference parses the first lines, and any block of lines that does not fit what came
before it. `json_skimming.py` gives only some fields.

Stored events are parsed here whenever they are read. So what a text means must never change.
"""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from headrace_dscl import shapes
from headrace_dscl.errors import InvalidError
from headrace_dscl.shapes import Shape
from headrace_dscl.values import show
from headrace_engine.rows import json_scalars, lines, null_padding, tables
from headrace_engine.rows.json_layout import Layout, Values
from headrace_engine.rows.lines import Mask, Spans
from headrace_engine.rows.tables import SHARED_FIELDS, Column, Table

FIELDS_MAX = 4096
_BYTES_PER_COLUMN = 8
"""Beyond `SHARED_FIELDS`, a table may have one column for so many bytes of its shortest line."""
_FIRST_BLOCK_BYTES = 2**12
_BLOCK_BYTES = 2**19
"""Arrow parses fastest in blocks that fit the processor's cache."""
_LAYOUT_FROM_LINES = 1024
"""Fewer lines do not repay the fixed cost of cutting each field."""
_SAMPLE_LINES = 64
_LAYOUT_SHARE_MIN = 0.4
_NOT_STANDARD = re.compile(
    rb"""
    (?P<string> "(?:[^"\\]++|\\.)*+"? )
    | (?P<nan> -?nan )
    | (?<=[-:,\[\s]) (?P<infinite> inf(?:inity)? | [0-9]{4000,}+(?![.e]) )
    | (?<![\[{,\s]) \s*+ , (?=\s*+[]}])
    """,
    re.IGNORECASE | re.VERBOSE,
)
"""A string, or what DuckDB reads and msgspec does not."""

type Record = dict[str, Any]

_decode = msgspec.json.Decoder().decode
_decode_any_number = msgspec.json.Decoder(float_hook=float).decode
_decode_raw_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Parsed(NamedTuple):
    """The records of some lines in order, and why each other line is none, by its index."""

    tables: list[Table]
    """Each has at least one row, even if it has no columns."""
    reasons: dict[int, str]


def parse_object(line: bytes) -> Record:
    """Return the record on a line, or raise `InvalidError`.

    Beyond JSON, it may have trailing commas, `Infinity`, and `NaN`, which is null.
    """
    try:
        record = _decode_leniently(line)
    except UnicodeError:
        raise InvalidError(
            "not UTF-8 text", 'give its <stream> encoding="…", such as "cp1252"'
        ) from None
    except (ValueError, RecursionError) as error:
        detail = str(error).removeprefix("JSON is malformed: ")
        raise InvalidError(f"not JSON ({detail})") from None
    if type(record) is not dict:
        raise InvalidError(f"{show(record)} is not a JSON object")
    if len(record) > FIELDS_MAX:
        raise InvalidError(f"it has over {FIELDS_MAX:,} fields", "nest fields whose names are data")
    if b"\\u0000" in line and any(name.startswith(tables.HIDDEN) for name in record):
        raise InvalidError("a field's name starts with a NUL character")
    return record


def _decode_leniently(line: bytes) -> Any:
    try:
        return _decode(line)
    except msgspec.DecodeError as error:
        line.decode()  # If it is not even UTF-8, that is the cause to give.
        try:
            return _decode_any_number(_standardised(line))
        except msgspec.DecodeError:
            raise error from None


def _standardised(line: bytes) -> bytes:
    """Return a line as JSON proper, in which infinity is a number too large for a double."""

    def replacement(found: re.Match[bytes]) -> bytes:
        if found["nan"]:
            return b"null"
        return b"1e999" if found["infinite"] else found["string"] or b""

    return _NOT_STANDARD.sub(replacement, line)


def is_braced(texts: Column) -> Column:
    """Return for each line whether it starts with `{` and ends with `}` and a line break.

    A record cannot span two such lines, because no JSON value has `}` and then `{`.
    """
    ends = pc.ends_with(texts, "}\n")
    if ends.false_count:
        ends = pc.or_(ends, pc.ends_with(texts, "}\r\n"))
    return pc.and_(pc.starts_with(texts, "{"), ends)


# All fields.


class _Run:
    """Consecutive records that are to share a table.

    Every row of a table pays for all its columns. So that a record costs what it holds, a run ends
    where that would be far more.
    """

    def __init__(self) -> None:
        self.parts: list[Table] = []
        self._names: set[str] = set()
        self._shortest_bytes = math.inf

    def take(self, names: Iterable[str], shortest_bytes: int) -> bool:
        """Extend the run by records with these fields, unless that would make it too sparse."""
        new = set(names) - self._names
        shortest = min(self._shortest_bytes, shortest_bytes)
        is_first = self._shortest_bytes == math.inf
        width = len(self._names) + len(new)
        has_grown = new or shortest < self._shortest_bytes
        if has_grown and not is_first and width > max(SHARED_FIELDS, shortest / _BYTES_PER_COLUMN):
            return False
        self._names |= new
        self._shortest_bytes = shortest
        return True


class _Parser:
    """Parses the lines of one text, block by block."""

    def __init__(self) -> None:
        self.runs = [_Run()]
        self.reasons: dict[int, str] = {}
        self._expected: dict[str, Shape] = {}
        """By field of the last run: a shape that holds all its values so far."""

    def add(self, block: Column, first: int) -> None:
        """Parse braced lines, of which the first has the index `first`."""
        table = _parse_as(block, self._expected) if self._expected else None
        if table is not None and self.runs[-1].take((), pc.min(pc.binary_length(block)).as_py()):
            self.runs[-1].parts.append(table)
            return
        records: list[Record] = []
        for index, line in enumerate(block.to_pylist(), first):
            try:
                record = parse_object(line)
            except InvalidError as error:
                self.reasons[index] = reason_of(error)
                continue
            if not self.runs[-1].take(record, len(line)):
                self._add_records(records)
                records = []
                self._expected = {}
                self.runs.append(_Run())
                self.runs[-1].take(record, len(line))
            records.append(record)
        self._add_records(records)

    def _add_records(self, records: list[Record]) -> None:
        if not records:
            return
        names = dict.fromkeys(name for record in records for name in record)
        columns = {
            name: tables.column_of([record.get(name) for record in records]) for name in names
        }
        self.runs[-1].parts.append(_counted(columns, len(records)))
        for name, values in columns.items():
            known = self._expected.get(name, shapes.NULL)
            self._expected[name] = shapes.widen(known, tables.shape_of(values.type))


def parse(texts: Column) -> Parsed:
    """Parse all the fields of lines that are braced (see `is_braced`). See also `null_padding.py`."""
    return _parse_by_layout(texts) or _with_marks(_parse_in_blocks(texts), texts)


def _with_marks(parsed: Parsed, texts: Column) -> Parsed:
    if parsed.reasons:
        texts = texts.take(np.delete(np.arange(len(texts)), list(parsed.reasons)))
    marked = []
    for table in parsed.tables:
        marked.append(_marked(table, texts[: table.num_rows]))
        texts = texts[table.num_rows :]
    return Parsed(marked, parsed.reasons)


def _marked(table: Table, texts: Column) -> Table:
    return null_padding.of_lines(
        table, texts, lambda chosen: map(parse_object, texts.filter(chosen).to_pylist())
    )


def _common_layout(texts: Column) -> Layout | None:
    """Return the layout of the first line, if there are many lines and most seem to have it."""
    if len(texts) < _LAYOUT_FROM_LINES:
        return None
    line = texts[0].as_py()
    try:
        first = parse_object(line)
    except InvalidError:
        return None
    if not first or any(shapes.shape_of(value).holds_json for value in first.values()):
        return None
    layout = Layout(first, line)
    fits, _ = layout.find_values(texts.slice(0, _SAMPLE_LINES))
    return layout if fits[0] and fits.mean() >= _LAYOUT_SHARE_MIN else None


def _parse_by_layout(texts: Column) -> Parsed | None:
    """Parse the lines that are like the first by their layout, and then the others."""
    layout = _common_layout(texts)
    if layout is None:
        return None
    fits, values = layout.find_values(texts)
    if fits.mean() < _LAYOUT_SHARE_MIN:
        return None
    try:
        lines.check_utf_8(texts)
        alike = pa.table({name: _column_at(found) for name, found in values.items()})
    except pa.ArrowInvalid, InvalidError:
        return None
    # Each leaf was typed as if it stood at the top, and so may have passed the limit.
    if max(map(_depth, alike.schema.types)) > shapes.NESTING_MAX:
        return None
    if any(_is_padded_within(found, alike[name]) for name, found in values.items()):
        alike = _marked(alike, texts.filter(fits))
    if fits.all():
        return Parsed([alike], {})
    return _with_others(alike, texts, fits)


def _with_others(alike: Table, texts: Column, fits: Mask) -> Parsed | None:
    """Add the lines that do not fit a layout, unless the table would become too sparse."""
    numbers = np.flatnonzero(~fits)
    others = parse(texts.take(numbers))
    whole = null_padding.concat_events([alike, *others.tables])
    has_empty_table = any(not table.num_columns for table in others.tables)
    if whole.num_columns > SHARED_FIELDS or has_empty_table:
        return None
    taken = np.concatenate([np.flatnonzero(fits), np.delete(numbers, list(others.reasons))])
    reasons = {numbers.item(index): reason for index, reason in others.reasons.items()}
    return Parsed([whole.take(taken.argsort(kind="stable")).combine_chunks()], reasons)


def _column_at(values: Spans | Values) -> Column:
    """Return the column of a field. Raise `InvalidError` if any of its texts is not a value."""
    if not isinstance(values, Spans):
        return pa.StructArray.from_arrays(list(map(_column_at, values.values())), list(values))
    return _parse_values(values, json_scalars.is_literal_null(values))


def _is_padded_within(values: Spans | Values, column: Column) -> bool:
    """Return whether objects that a layout does not look into may differ in their members."""
    if isinstance(values, Spans):
        return null_padding.has_null_member(column)
    return any(map(_is_padded_within, values.values(), column.flatten(), strict=True))


def _depth(arrow: Any) -> int:
    return max((1 + _depth(arrow.field(i).type) for i in range(arrow.num_fields)), default=0)


def _parse_in_blocks(texts: Column) -> Parsed:
    parser = _Parser()
    line_bytes = len(lines.joined(texts)) // max(len(texts), 1) + 1
    start = 0
    block_bytes = _FIRST_BLOCK_BYTES
    while start < len(texts):
        block = texts.slice(start, block_bytes // line_bytes + 1)
        parser.add(block, start)
        start += len(block)
        block_bytes = min(block_bytes * 8, _BLOCK_BYTES)
    whole = [tables.concat_unmarked(run.parts).combine_chunks() for run in parser.runs if run.parts]
    return Parsed([table.drop_columns(_COUNTER) for table in whole], parser.reasons)


_COUNTER = tables.HIDDEN + "row"


def _counted(columns: Mapping[str, Column], count: int) -> Table:
    """Make a table that keeps its number of rows even if it has no fields."""
    return pa.table({_COUNTER: pa.nulls(count), **columns})


def reason_of(error: InvalidError) -> str:
    """Return an error as the reason of a dead letter."""
    return f"{error.message}; {error.hint}" if error.hint else error.message


def _parse_as(block: Column, expected: Mapping[str, Shape]) -> Table | None:
    """Parse lines whose fields all have these shapes, or return None.

    Arrow has no type for a field that holds JSON, so those are left to msgspec.
    """
    text = lines.joined(block)
    types = {name: tables.arrow_type(s) for name, s in expected.items() if not s.holds_json}
    mixed = [name for name in expected if name not in types]
    try:
        table = pa.json.read_json(
            pa.BufferReader(text),
            pa.json.ReadOptions(use_threads=False, block_size=len(text)),
            pa.json.ParseOptions(
                pa.schema(types), unexpected_field_behavior="ignore" if mixed else "error"
            ),
        )
        table.validate(full=True)  # The parser does not check that text is UTF-8.
        fields = fields_of(block, mixed, allowed=types) if mixed else {}
        others = {name: field.column for name, field in fields.items()}
    except pa.ArrowException, ValueError, RecursionError:
        return None
    if table.num_rows != len(block) or not all(map(json_scalars.is_exact, table.columns)):
        return None
    columns = tables.columns_of(table) | others
    return _counted({name: columns[name] for name in expected}, len(block))


class Field(NamedTuple):
    """One field of some lines."""

    values: list[Any]
    """Its value in each line, or `msgspec.UNSET` where a line lacks it."""
    column: Column
    is_in_every_line: bool

    @classmethod
    def of(cls, values: list[Any]) -> Field:
        if msgspec.UnsetType not in set(map(type, values)):
            return cls(values, tables.column_of(values), True)
        padded = [None if value is msgspec.UNSET else value for value in values]
        return cls(values, tables.column_of(padded), False)


def fields_of(
    texts: Column, names: Collection[str], allowed: Collection[str] | None = None
) -> dict[str, Field]:
    """Parse some fields of braced lines by msgspec, which makes no object of any other value.

    Raises `ValueError` unless each line is one object of JSON proper, whose other fields are `allowed`.
    """
    decoder = _decoder(tuple(names), None if allowed is None else tuple(allowed))
    records = decoder.decode_lines(lines.joined(texts))
    if len(records) != len(texts):
        raise ValueError("a line has several objects")
    return {
        name: Field.of(list(map(attrgetter(f"f{index}"), records)))
        for index, name in enumerate(names)
    }


@lru_cache(64)
def _decoder(names: tuple[str, ...], allowed: tuple[str, ...] | None) -> msgspec.json.Decoder[Any]:
    """Make a decoder that gives some fields of a record as the attributes f0, f1 and so on."""
    attributes = {f"f{index}": name for index, name in enumerate(names + (allowed or ()))}
    fields = [
        (f, Any if name in names else msgspec.Raw, msgspec.UNSET) for f, name in attributes.items()
    ]
    record = msgspec.defstruct(
        "Record", fields, rename=attributes, forbid_unknown_fields=allowed is not None, gc=False
    )
    return msgspec.json.Decoder(record)


# Single values.


def as_written(texts: Column) -> list[dict[str, msgspec.Raw]]:
    """Return the text of each field of some records, in which a number has all its digits."""
    records = []
    for line in texts.to_pylist():
        try:
            records.append(_decode_raw_fields(line))
        except msgspec.DecodeError:
            records.append(_decode_raw_fields(_standardised(line)))
    return records


def parse_value(text: bytes) -> Any:
    """Return the value of a field that `as_written` has given."""
    return _decode_leniently(text)


def typed(texts: Column) -> Column:
    """Return a column of JSON texts as the narrowest column that holds all their values."""
    texts = texts.cast(pa.string())
    if isinstance(texts, pa.ChunkedArray):
        texts = texts.combine_chunks()
    try:
        return _parse_values(Spans.of(texts), texts.is_null().to_numpy(zero_copy_only=False))
    except InvalidError:
        return tables.as_json(texts)


def _parse_values(spans: Spans, is_null: Mask) -> Column:
    """Like `typed`, but raise `InvalidError` if any text is not a value."""
    scalars = json_scalars.column_of(spans, is_null)
    if scalars is not None:
        return scalars
    texts = pc.fill_null(spans.copied(is_null), "null")
    # Without a member after it, a text such as `1,` would pass for having a trailing comma.
    wrapped = pc.binary_join_element_wise('{"v":', texts, ',"end":0}\n', "")
    parsed = _parse_in_blocks(wrapped.view(pa.binary()))
    if parsed.reasons:
        raise InvalidError("a value is not JSON")
    return parsed.tables[0]["v"].combine_chunks()
