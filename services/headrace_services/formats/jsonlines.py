"""JSON Lines, and JSON.

Arrow parses a block when told the fields, msgspec those that are JSON, and either refuses one that holds anything else. Such a block is
halved until the rest can be read record by record, which is where the rules for fields are.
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
_BLOCK_BYTES = 2**19
"""Arrow parses fastest in blocks that fit the processor's cache."""
_NESTED, _TIMES = ("list", "struct", "json"), ("time", "date")
_decode = msgspec.json.Decoder().decode
_skim = msgspec.json.Decoder(msgspec.Raw).decode
_decode_raw = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class JsonLines:
    unit: Unit = "line"
    lines_before = 0
    title = ""
    header = ""
    dialect = None

    def __init__(self, feed: ByteSource, declared: Declared) -> None:
        self._feed, self._declared = feed, declared
        self._counted: set[str] = set()
        """The times that were last seen written as numbers. It is a guess, which changes no result."""

    def chunks(self, offset: int) -> Iterator[Chunk]:
        start = offset or len(BOM) * self._feed.head.startswith(BOM)
        return self._feed.chunks(start, lambda data: data.rfind(b"\n") + 1)

    def decode(self, content: bytes, fields: Fields, arrived: int) -> Decoded:
        decoded = Decoded(fields)
        pending = [(0, len(content), False)]
        while pending:
            start, stop, sifted = pending.pop()
            block = memoryview(content)[start:stop]
            lines = line_breaks(block) + (block[-1] != ord("\n"))
            table = self._quickly(block, lines, decoded.fields, arrived)
            if not table and len(block) == len(content) > _BY_RECORD_BYTES:
                table = self._without_torn(block, decoded, arrived)
            if not (table or sifted) and len(block) <= _BLOCK_BYTES:
                table, sifted = self._sifted(bytes(block), decoded, arrived), True
            middle = content.find(b"\n", (start + stop) // 2, stop - 1) + 1
            if table:
                decoded.tables.append(table)
            elif middle and len(block) > _BY_RECORD_BYTES:
                pending += [(middle, stop, sifted), (start, middle, sifted)]
                continue
            else:
                _Records(decoded, self._declared, arrived, self._counted).read(
                    enumerate(bytes(block).split(b"\n"))
                )
            decoded.lines += lines
        return decoded

    def _without_torn(self, block: memoryview, decoded: Decoded, arrived: int) -> Table | None:
        """The block as a table, if all that is wrong with it is lines that do not end as an object does."""
        lines = split_lines(block)
        is_whole = pc.or_(pc.ends_with(lines, "}\n"), pc.ends_with(lines, "}\r\n"))
        if not 0 < len(sound := lines.filter(is_whole)) < len(lines):
            return None
        torn = pc.indices_nonzero(pc.invert(is_whole))
        others = [line.removesuffix(b"\n") for line in lines.take(torn).to_pylist()]
        if any(line.rstrip().endswith(b"}") for line in others):
            return None  # It may be a record, whose place is among the rest.
        data = memoryview(sound.buffers()[2])[: pc.sum(pc.binary_length(sound)).as_py()]
        if table := self._quickly(data, len(sound), decoded.fields, arrived):
            records = _Records(decoded, self._declared, arrived, self._counted)
            records.read(zip(torn.to_pylist(), others, strict=True))
        return table

    def _sifted(self, block: bytes, decoded: Decoded, arrived: int) -> Table | None:
        """The block as a table, if all that is wrong with it is lines that are blank or not JSON."""
        sound, unsound = [], []
        for number, line in enumerate(block.removesuffix(b"\n").split(b"\n")):
            try:
                _skim(line)
                sound.append(line)
            except (ValueError, RecursionError):
                unsound.append((number, line))
        if table := unsound and self._quickly(
            memoryview(b"\n".join(sound)), len(sound), decoded.fields, arrived
        ):
            _Records(decoded, self._declared, arrived, self._counted).read(unsound)
        return table

    def _quickly(self, block: memoryview, lines: int, fields: Fields, arrived: int) -> Table | None:
        """The block as a table, if that is sure to be what reading it by record would give."""
        loose = {name: name in self._declared.types for name, s in fields.items() if s.holds_json}
        counted = frozenset(self._counted)
        schema = pa.schema(
            [
                (
                    name,
                    tables.arrow_type(
                        (DOUBLE if name in counted else TEXT) if s.kind in _TIMES else s
                    ),
                )
                for name, s in fields.items()
                if name not in loose
            ]
        )
        try:
            texts = _json_columns(block, tuple(fields), loose) if loose else {}
            table = pa.json.read_json(
                pa.BufferReader(block),
                pa.json.ReadOptions(use_threads=False, block_size=_BLOCK_BYTES),
                pa.json.ParseOptions(
                    explicit_schema=schema, unexpected_field_behavior="ignore" if loose else "error"
                ),
            )
        except (pa.ArrowException, ValueError, RecursionError):
            return None
        counts = {*map(len, texts.values()), *[table.num_rows] * bool(schema or not texts)}
        table = tables.columns_of(table.combine_chunks()) | texts
        if counts != {lines} or any(
            _may_be_rounded(table[name]) for name in fields if name not in counted
        ):
            return None
        columns = {
            name: read_times(table[name], s.kind, self._declared.formats.get(name, ""))
            if s.kind in _TIMES
            else table[name]
            for name, s in fields.items()
        }
        if any(values.null_count != table[name].null_count for name, values in columns.items()):
            return None
        return stamped(columns, lines, arrived)


class Json(JsonLines):
    """One array of objects, or one object."""

    unit = "record"

    def chunks(self, offset: int) -> Iterator[Chunk]:
        try:
            records = msgspec.json.decode(self._feed.whole().removeprefix(BOM), type=msgspec.Raw)
            items = (
                msgspec.json.decode(records, type=list[msgspec.Raw])
                if memoryview(records)[0] == ord("[")
                else [records]
            )
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"it is not one JSON value: {error}; with a record on each line, it is JSON Lines (.jsonl, application/x-ndjson)"
            ) from None
        lines, size = [], 0
        for number in range(offset, len(items)):
            # In valid JSON a line break is only ever white space.
            lines.append(bytes(items[number]).replace(b"\n", b" "))
            size += len(lines[-1])
            if size >= CHUNK_BYTES or number + 1 == len(items):
                yield Chunk(b"\n".join(lines), number + 1)
                lines, size = [], 0


def _json_columns(
    block: memoryview, names: tuple[str, ...], loose: dict[str, bool]
) -> dict[str, Column]:
    """The fields that no type of Arrow's holds. One that is not declared so takes only nested values."""
    records = _decoder(names, tuple(loose.items())).decode_lines(block)
    columns = {}
    for name in loose:
        values = list(map(attrgetter(f"f{names.index(name)}"), records))
        if loose[name]:
            values = list(map(storable, values))
        columns[name] = tables.column_of(values, shapes.JSON)
    return columns


@lru_cache(64)
def _decoder(
    names: tuple[str, ...], loose: tuple[tuple[str, bool], ...]
) -> msgspec.json.Decoder[Any]:
    kinds = {name: Any if is_declared else dict | list | None for name, is_declared in loose}
    fields = [(f"f{place}", kinds.get(name, msgspec.Raw), None) for place, name in enumerate(names)]
    record = msgspec.defstruct(
        "Record", fields, rename={f"f{place}": name for place, name in enumerate(names)}, forbid_unknown_fields=True, gc=False
    )  # fmt: skip
    return msgspec.json.Decoder(record)


def _may_be_rounded(values: Column) -> bool:
    if pa.types.is_list(values.type):
        return _may_be_rounded(pc.list_flatten(values))
    if pa.types.is_struct(values.type):
        return any(map(_may_be_rounded, values.flatten()))
    return (
        pa.types.is_floating(values.type)
        and (pc.max(pc.abs(values)).as_py() or 0) >= shapes.EXACT_IN_DOUBLE
    )


class _Records:
    """Reads a block record by record, into a `Decoded`."""

    def __init__(
        self, decoded: Decoded, declared: Declared, arrived: int, counted: set[str]
    ) -> None:
        self._decoded, self._declared, self._arrived, self._counted = (
            decoded,
            declared,
            arrived,
            counted,
        )
        self._records: list[dict[str, Any]] = []

    def read(self, lines: Iterable[tuple[int, bytes]]) -> None:
        """Lines of the block, each with its place in it."""
        for place, line in lines:
            if line.strip():
                try:
                    self._take(line)
                except InvalidError as error:
                    reason = f"{error.message}; {error.hint}" if error.hint else error.message
                    self._decoded.rejects.append(
                        Reject(self._decoded.lines + place, line.removesuffix(b"\r"), reason)
                    )
        self._flush()

    def _take(self, line: bytes) -> None:
        try:
            record = _decode(line)
        except (ValueError, RecursionError) as error:
            raise InvalidError(
                "not UTF-8 text"
                if isinstance(error, UnicodeError)
                else f"not JSON ({str(error).removeprefix('JSON is malformed: ')})"
            ) from None
        if type(record) is not dict:
            raise InvalidError(f"{show(record)} is not a JSON object")
        fields, changes = self._decoded.fields, {}
        for name, value in record.items():
            shape, known = shapes.shape_of(value), fields.get(name)
            if shape != known and not (value is None and known):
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
        """A value as its field holds it, and the field's shape from now on."""
        if name.startswith(tables.HIDDEN):
            raise InvalidError("a field's name starts with a NUL character")
        if known == TEXT and type(value) in (int, float, bool):
            return bytes(_decode_raw(line)[name]).decode(), TEXT
        # Only a declaration or a CSV file makes a field a time.
        if known.kind in _TIMES:
            return self._time(name, value, known.kind), known
        if declared := self._declared.types.get(name):
            try:
                return conform(value, declared), TYPES[declared]
            except InvalidError as error:
                raise InvalidError(f"the field {name!r}: {error.message}") from None
        declare = f'to keep it, declare <field name="{name}" type="json"/>'
        if type(value) in (int, float) and known in (NULL, INTEGER, DOUBLE):
            if shape.kind == "integer" and known != DOUBLE:
                return value, INTEGER
            if abs(value) < 1e308 and float(value) == value:
                return float(value), DOUBLE
            if type(value) is int:
                raise InvalidError(f"the field {name!r} would round {show(value)}", declare)
            return value, DOUBLE
        if known == NULL or (known.kind in _NESTED and type(value) in (list, dict)):
            return value, shapes.widen(known, shape)
        holds = (
            "text"
            if known == TEXT
            else "booleans"
            if known == BOOLEAN
            else "nested values"
            if known.kind in _NESTED
            else "numbers"
        )
        raise InvalidError(
            f"the field {name!r} holds {holds}, and {show(value)} does not fit", declare
        )

    def _time(self, name: str, value: Any, kind: str) -> str:
        form, is_number = self._declared.formats.get(name, ""), type(value) in (int, float)
        (
            self._counted.add
            if is_number and (not form or form in COUNTED)
            else self._counted.discard
        )(name)
        if type(value) is str and not form:
            with suppress(InvalidError):
                return str(conform(value, "dateTime" if kind == "time" else "date"))
        text = pa.array([str(value) if is_number or type(value) is str else None], pa.string())
        if (found := read_times(text, kind, form)).null_count:
            raise InvalidError(
                f"the field {name!r} holds {kind}s, and {show(value)} does not fit", time_hint(name)
            )
        return str(found.cast(pa.string())[0].as_py())

    def _flush(self) -> None:
        if records := self._records:
            columns = {}
            for name, shape in self._decoded.fields.items():
                values = [record.get(name) for record in records]
                timely = shape.kind in _TIMES
                columns[name] = (
                    read_times(pa.array(values, pa.string()), shape.kind)
                    if timely
                    else tables.column_of(values, shape)
                )
            self._decoded.tables.append(stamped(columns, len(records), self._arrived))
            self._records = []
