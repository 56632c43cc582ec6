"""The readers of JSON Lines and of JSON.

What a record means is defined by `_RecordDecoder`, which takes one record at a time. It adds new
fields to the schema, widens their types, and rejects a record that does not fit. That is slow, so
`JsonLines.decode` uses it for as few records as it can:

1. The fast path has Arrow parse a whole block of lines by the known fields (and msgspec, the fields
   that hold any JSON). It gives up on a block with a new field, a value of another type, a bad line,
   or a number that may have been rounded.
2. If the only trouble is lines that are torn, blank or not JSON, those go to the record decoder, and
   the rest take the fast path.
3. Otherwise the block is halved, and each half is tried in turn. A small block goes to the record
   decoder whole, and what is learned there lets the following blocks take the fast path again.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from operator import attrgetter
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from headrace_dscl import shapes
from headrace_dscl.durations import COUNTED
from headrace_dscl.errors import InvalidError
from headrace_dscl.shapes import BOOLEAN, DOUBLE, INTEGER, NULL, TEXT, Shape
from headrace_dscl.values import TYPES, conform, show, storable
from headrace_engine.rows import tables
from headrace_engine.rows.tables import Column, Table
from headrace_services.formats.byte_source import CHUNK_BYTES, ByteSource
from headrace_services.formats.declared import Declared
from headrace_services.formats.records import (
    FIELDS_MAX,
    Chunk,
    Decoded,
    Fields,
    InputError,
    Reject,
    Unit,
    line_breaks,
    split_lines,
    stamped,
)
from headrace_services.formats.times import read_times, time_hint

BOM = b"\xef\xbb\xbf"
_BY_RECORD_BYTES = 2**14
"""A block up to this size is not halved again."""
_BLOCK_BYTES = 2**19
"""Arrow parses fastest in blocks that fit the processor's cache."""
_NESTED = ("list", "struct", "json")
_TIMES = ("time", "date")
_decode = msgspec.json.Decoder().decode
_check_syntax = msgspec.json.Decoder(msgspec.Raw).decode
_decode_raw_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class JsonLines:
    """The `Reader` of JSON Lines, in which each line is one object."""

    unit: Unit = "line"
    lines_before = 0
    title = ""
    header = ""
    dialect = None

    def __init__(self, source: ByteSource, declared: Declared) -> None:
        self._source = source
        self._declared = declared
        self._numeric_times: set[str] = set()
        """The time fields that were last seen written as numbers. This hint changes no result."""

    def chunks(self, offset: int) -> Iterator[Chunk]:
        if offset == 0 and self._source.head.startswith(BOM):
            offset = len(BOM)
        return self._source.chunks(offset, lambda data: data.rfind(b"\n") + 1)

    def decode(self, content: bytes, fields: Fields, arrived: int) -> Decoded:
        decoded = Decoded(fields)
        # A stack of blocks, with the first on top. Syntax is checked at most once for any line.
        pending = [(0, len(content), False)]
        while pending:
            start, stop, is_syntax_checked = pending.pop()
            block = memoryview(content)[start:stop]
            lines = line_breaks(block)
            if block[-1] != ord("\n"):
                lines += 1

            table = self._decode_fast(block, lines, decoded.fields, arrived)
            is_whole_chunk = len(block) == len(content)
            if not table and is_whole_chunk and len(block) > _BY_RECORD_BYTES:
                table = self._decode_around_torn_lines(block, decoded, arrived)
            if not table and not is_syntax_checked and len(block) <= _BLOCK_BYTES:
                table = self._decode_around_bad_syntax(bytes(block), decoded, arrived)
                is_syntax_checked = True

            middle = content.find(b"\n", (start + stop) // 2, stop - 1) + 1
            if table:
                decoded.tables.append(table)
            elif middle and len(block) > _BY_RECORD_BYTES:
                pending.append((middle, stop, is_syntax_checked))
                pending.append((start, middle, is_syntax_checked))
                continue
            else:
                self._decode_by_record(enumerate(bytes(block).split(b"\n")), decoded, arrived)
            decoded.lines += lines
        return decoded

    def _decode_by_record(
        self, lines: Iterable[tuple[int, bytes]], decoded: Decoded, arrived: int
    ) -> None:
        _RecordDecoder(decoded, self._declared, arrived, self._numeric_times).decode(lines)

    def _decode_around_torn_lines(
        self, block: memoryview, decoded: Decoded, arrived: int
    ) -> Table | None:
        """Decode a block whose only fault is lines that do not end with "}", and reject those lines.

        Return None, with nothing changed, for any other block. This needs no loop over good lines.
        """
        lines = split_lines(block)
        is_whole = pc.or_(pc.ends_with(lines, "}\n"), pc.ends_with(lines, "}\r\n"))
        whole = lines.filter(is_whole)
        if len(whole) in (0, len(lines)):
            return None
        torn_numbers = pc.indices_nonzero(pc.invert(is_whole))
        torn = [line.removesuffix(b"\n") for line in lines.take(torn_numbers).to_pylist()]
        if any(line.rstrip().endswith(b"}") for line in torn):
            return None  # That line may be a record, which must keep its order among the rest.
        size = pc.sum(pc.binary_length(whole)).as_py()
        data = memoryview(whole.buffers()[2])[:size]
        table = self._decode_fast(data, len(whole), decoded.fields, arrived)
        if table:
            numbered = zip(torn_numbers.to_pylist(), torn, strict=True)
            self._decode_by_record(numbered, decoded, arrived)
        return table

    def _decode_around_bad_syntax(
        self, block: bytes, decoded: Decoded, arrived: int
    ) -> Table | None:
        """Decode a block whose only fault is lines that are blank or not JSON, and reject the latter.

        Return None, with nothing changed, for any other block.
        """
        valid = []
        invalid = []
        for number, line in enumerate(block.removesuffix(b"\n").split(b"\n")):
            try:
                _check_syntax(line)
                valid.append(line)
            except ValueError, RecursionError:
                invalid.append((number, line))
        if not invalid:
            return None
        data = memoryview(b"\n".join(valid))
        table = self._decode_fast(data, len(valid), decoded.fields, arrived)
        if table:
            self._decode_by_record(invalid, decoded, arrived)
        return table

    def _decode_fast(
        self, block: memoryview, lines: int, fields: Fields, arrived: int
    ) -> Table | None:
        """Parse a block at once. Return None unless the record decoder is sure to give the same."""
        declared = self._declared
        json_fields = {
            name: name in declared.types for name, shape in fields.items() if shape.holds_json
        }
        numeric_times = frozenset(self._numeric_times)  # Another thread may change the set.
        schema = pa.schema(
            (name, _parsed_type(shape, name in numeric_times))
            for name, shape in fields.items()
            if name not in json_fields
        )
        try:
            json_columns = _json_columns(block, tuple(fields), json_fields) if json_fields else {}
            table = pa.json.read_json(
                pa.BufferReader(block),
                pa.json.ReadOptions(use_threads=False, block_size=_BLOCK_BYTES),
                pa.json.ParseOptions(
                    explicit_schema=schema,
                    # Where there are JSON fields, msgspec has refused the unknown ones.
                    unexpected_field_behavior="ignore" if json_fields else "error",
                ),
            )
        except pa.ArrowException, ValueError, RecursionError:
            return None

        # Both parsers pass over blank lines, and take two records from one line.
        row_counts = {len(values) for values in json_columns.values()}
        if schema or not json_columns:
            row_counts.add(table.num_rows)
        if row_counts != {lines}:
            return None

        parsed = tables.columns_of(table.combine_chunks()) | json_columns
        if any(_may_be_rounded(parsed[name]) for name in fields if name not in numeric_times):
            return None
        columns = {name: parsed[name] for name in fields}
        for name, shape in fields.items():
            if shape.kind in _TIMES:
                columns[name] = read_times(parsed[name], shape.kind, declared.formats.get(name, ""))
        if any(values.null_count != parsed[name].null_count for name, values in columns.items()):
            return None  # Some value is not a time.
        return stamped(columns, lines, arrived)


class Json(JsonLines):
    """The `Reader` of one array of objects, or one object. Its chunks are JSON Lines."""

    unit = "record"

    def chunks(self, offset: int) -> Iterator[Chunk]:
        records = self._records()
        lines = []
        size = 0
        for index in range(offset, len(records)):
            # In valid JSON a line break is only ever white space.
            line = bytes(records[index]).replace(b"\n", b" ")
            lines.append(line)
            size += len(line)
            if size >= CHUNK_BYTES or index + 1 == len(records):
                yield Chunk(b"\n".join(lines), index + 1)
                lines = []
                size = 0

    def _records(self) -> list[msgspec.Raw]:
        try:
            value = msgspec.json.decode(self._source.whole().removeprefix(BOM), type=msgspec.Raw)
            if memoryview(value)[0] == ord("["):
                return msgspec.json.decode(value, type=list[msgspec.Raw])
            return [value]
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"it is not one JSON value: {error}; "
                "with a record on each line, it is JSON Lines (.jsonl, application/x-ndjson)"
            ) from None


def _parsed_type(shape: Shape, is_numeric_time: bool) -> Any:
    """Return the type that Arrow is to parse a field as. Times are converted afterwards."""
    if shape.kind in _TIMES:
        shape = DOUBLE if is_numeric_time else TEXT
    return tables.arrow_type(shape)


def _json_columns(
    block: memoryview, names: tuple[str, ...], json_fields: dict[str, bool]
) -> dict[str, Column]:
    """Decode the fields that no Arrow type holds. Raises `ValueError` if a record does not fit.

    `json_fields` says whether each is declared. One that is not takes only lists and objects.
    """
    records = _struct_decoder(names, tuple(json_fields.items())).decode_lines(block)
    columns = {}
    for name, is_declared in json_fields.items():
        values = list(map(attrgetter(f"f{names.index(name)}"), records))
        if is_declared:
            values = list(map(storable, values))
        columns[name] = tables.column_of(values, shapes.JSON)
    return columns


@lru_cache(64)
def _struct_decoder(
    names: tuple[str, ...], json_fields: tuple[tuple[str, bool], ...]
) -> msgspec.json.Decoder[Any]:
    """Make a decoder of records with only these fields, as the attributes f0, f1 and so on."""
    types = {name: Any if is_declared else dict | list | None for name, is_declared in json_fields}
    attributes = {f"f{index}": name for index, name in enumerate(names)}
    record = msgspec.defstruct(
        "Record",
        [(attribute, types.get(name, msgspec.Raw), None) for attribute, name in attributes.items()],
        rename=attributes,
        forbid_unknown_fields=True,
        gc=False,
    )
    return msgspec.json.Decoder(record)


def _may_be_rounded(values: Column) -> bool:
    """Return whether a column holds, at any depth, a double that may be a rounded integer."""
    if pa.types.is_list(values.type):
        return _may_be_rounded(pc.list_flatten(values))
    if pa.types.is_struct(values.type):
        return any(map(_may_be_rounded, values.flatten()))
    if not pa.types.is_floating(values.type):
        return False
    return bool((pc.max(pc.abs(values)).as_py() or 0) >= shapes.EXACT_IN_DOUBLE)


class _RecordDecoder:
    """Decodes the lines of a block one at a time, and adds rows, rejects and fields to a `Decoded`."""

    def __init__(
        self, decoded: Decoded, declared: Declared, arrived: int, numeric_times: set[str]
    ) -> None:
        """`numeric_times` is the reader's hint for its fast path, which this keeps up to date."""
        self._decoded = decoded
        self._declared = declared
        self._arrived = arrived
        self._numeric_times = numeric_times
        self._records: list[dict[str, Any]] = []
        """The accepted records that are not yet in a table."""

    def decode(self, lines: Iterable[tuple[int, bytes]]) -> None:
        """Decode lines, each given with its number in the block. Blank lines are passed over."""
        for number, line in lines:
            if not line.strip():
                continue
            try:
                self._accept(line)
            except InvalidError as error:
                reason = f"{error.message}; {error.hint}" if error.hint else error.message
                reject = Reject(self._decoded.lines + number, line.removesuffix(b"\r"), reason)
                self._decoded.rejects.append(reject)
        self._flush()

    def _accept(self, line: bytes) -> None:
        """Keep a record and learn its fields, or raise `InvalidError` and change neither."""
        record = _decode_object(line)
        fields = self._decoded.fields
        changes = {}
        for name, value in record.items():
            shape = shapes.shape_of(value)
            known = fields.get(name)
            if shape == known or (value is None and known):
                continue
            record[name], shape = self._fit(name, value, shape, known or NULL, line)
            if shape != known:
                changes[name] = shape
        if changes:
            if len(fields.keys() | changes.keys()) > FIELDS_MAX:
                raise InvalidError(
                    f"the stream would have over {FIELDS_MAX:,} fields",
                    "nest fields whose names are data",
                )
            # The integers so far may be ones that a double would round.
            if any(fields.get(name) == INTEGER for name in changes):
                self._flush()
            self._decoded.fields = {**fields, **changes}
        self._records.append(record)

    def _fit(
        self, name: str, value: Any, shape: Shape, known: Shape, line: bytes
    ) -> tuple[Any, Shape]:
        """Fit a value of some `shape` into a field whose `known` shape differs.

        Return the value as the field holds it, and the field's shape from now on.
        """
        if name.startswith(tables.HIDDEN):
            raise InvalidError("a field's name starts with a NUL character")
        if known == TEXT and type(value) in (int, float, bool):
            as_written = bytes(_decode_raw_fields(line)[name]).decode()
            return as_written, TEXT
        # Only a declaration or a CSV file makes a field a time.
        if known.kind in _TIMES:
            return self._iso_time(name, value, known.kind), known
        if declared := self._declared.types.get(name):
            try:
                return conform(value, declared), TYPES[declared]
            except InvalidError as error:
                raise InvalidError(f"the field {name!r}: {error.message}") from None

        hint = f'to keep it, declare <field name="{name}" type="json"/>'
        if type(value) in (int, float) and known in (NULL, INTEGER, DOUBLE):
            if shape.kind == "integer" and known != DOUBLE:
                return value, INTEGER
            if abs(value) < 1e308 and float(value) == value:
                return float(value), DOUBLE
            if type(value) is int:
                raise InvalidError(f"the field {name!r} would round {show(value)}", hint)
            return value, DOUBLE
        if known == NULL or (known.kind in _NESTED and type(value) in (list, dict)):
            return value, shapes.widen(known, shape)
        raise InvalidError(
            f"the field {name!r} holds {_kind_name(known)}, and {show(value)} does not fit", hint
        )

    def _iso_time(self, name: str, value: Any, kind: str) -> str:
        """Return the value of a time or date field as ISO 8601, or raise `InvalidError`."""
        time_format = self._declared.formats.get(name, "")
        is_number = type(value) in (int, float)
        is_text = type(value) is str
        if is_number and (not time_format or time_format in COUNTED):
            self._numeric_times.add(name)
        else:
            self._numeric_times.discard(name)

        if is_text and not time_format:
            with suppress(InvalidError):
                return str(conform(value, "dateTime" if kind == "time" else "date"))
        text = str(value) if is_number or is_text else None
        times = read_times(pa.array([text], pa.string()), kind, time_format)
        if times.null_count:
            raise InvalidError(
                f"the field {name!r} holds {kind}s, and {show(value)} does not fit", time_hint(name)
            )
        return str(times.cast(pa.string())[0].as_py())

    def _flush(self) -> None:
        """Make a table of the accepted records, with the fields as they are now."""
        if not self._records:
            return
        columns = {}
        for name, shape in self._decoded.fields.items():
            values = [record.get(name) for record in self._records]
            if shape.kind in _TIMES:
                columns[name] = read_times(pa.array(values, pa.string()), shape.kind)
            else:
                columns[name] = tables.column_of(values, shape)
        self._decoded.tables.append(stamped(columns, len(self._records), self._arrived))
        self._records = []


def _decode_object(line: bytes) -> dict[str, Any]:
    try:
        record = _decode(line)
    except UnicodeError:
        raise InvalidError("not UTF-8 text") from None
    except (ValueError, RecursionError) as error:
        detail = str(error).removeprefix("JSON is malformed: ")
        raise InvalidError(f"not JSON ({detail})") from None
    if type(record) is not dict:
        raise InvalidError(f"{show(record)} is not a JSON object")
    return record


def _kind_name(shape: Shape) -> str:
    if shape == TEXT:
        return "text"
    if shape == BOOLEAN:
        return "booleans"
    if shape.kind in _NESTED:
        return "nested values"
    return "numbers"
