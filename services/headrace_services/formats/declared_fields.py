"""Converts the fields of JSON records and Arrow tables to the types that a document has declared for them.

A column that the parser has given the right type is taken as it is. Any other is converted from its
values as they were written, because the parser's doubles have lost digits, as in 1.10.

A name with dots is a path (see `headrace_dscl.expressions.paths`). Each reading of it that the
records have is converted where it is, and no column is added for it.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial, reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from headrace_dscl.errors import InvalidError
from headrace_dscl.expressions.paths import Reading, readings
from headrace_dscl.values import TYPES, conform, show
from headrace_engine.rows import json_parsing, tables
from headrace_engine.rows.decimals import decimals_of
from headrace_engine.rows.jsonrows import json_column
from headrace_engine.rows.tables import Column, Table
from headrace_services.formats import members
from headrace_services.formats.declared import Declared
from headrace_services.formats.times import read_field, refusal

type Reasons = dict[int, str]
"""Why some rows do not fit, by their indices."""
type _Written = Callable[[], members.Texts]
"""Gives the JSON text of one field in each record. This is slow."""
type _Converter = Callable[[str, Reading, Column], tuple[Column, Reasons]]
"""Converts the values that one reading of a declared name has."""


def convert(
    columns: Mapping[str, Column], texts: Column, declared: Declared
) -> tuple[dict[str, Column], Reasons]:
    """Return the columns that are or hold declared fields. `columns` were parsed from `texts`."""
    records = cache(lambda: json_parsing.as_written(texts))

    def written(reading: Reading) -> members.Texts:
        values = (bytes(record.get(reading.column, b"null")) for record in records())
        outer = [None if value == b"null" else value for value in values]
        return reduce(members.member_texts, reading.fields, outer)

    def converter(name: str, reading: Reading, values: Column) -> tuple[Column, Reasons]:
        return _converted(name, values, partial(written, reading), declared)

    return _convert_all(columns, len(texts), declared, converter)


def convert_table(table: Table, declared: Declared) -> tuple[dict[str, Column], Reasons]:
    """Do as `convert` does, for a table that has brought its own types."""

    def converter(name: str, _: Reading, values: Column) -> tuple[Column, Reasons]:
        if _is_surely(values, declared.types[name]):
            return values, {}
        # A declared format says how text or numbers spell a time.
        rules = replace(declared, formats={}) if pa.types.is_temporal(values.type) else declared
        texts = json_column(values)
        return _converted(name, json_parsing.typed(texts), partial(members.texts_of, texts), rules)

    return _convert_all(tables.columns_of(table), table.num_rows, declared, converter)


def _convert_all(
    columns: Mapping[str, Column], count: int, declared: Declared, converter: _Converter
) -> tuple[dict[str, Column], Reasons]:
    converted = {name: columns.get(name, pa.nulls(count)) for name in declared.columns}
    reasons: Reasons = {}
    # An object is converted before its members, which would otherwise lose their digits again.
    for name in sorted(declared.types, key=lambda path: path.count(".")):
        for reading in readings(tuple(name.split("."))):
            values = converted.get(reading.column, columns.get(reading.column))
            found = _within(values, reading.fields, partial(converter, name, reading))
            if found:
                converted[reading.column], misfits = found
                reasons = misfits | reasons
    return converted, reasons


def _within(
    values: Column | None,
    fields: tuple[str, ...],
    conversion: Callable[[Column], tuple[Column, Reasons]],
) -> tuple[Column, Reasons] | None:
    """Convert what some fields lead to within a column, or return None if it has no such thing."""
    if values is None:
        return None
    if not fields:
        return conversion(values)
    values = members.as_structs(values, fields[0])
    found = _within(members.member(values, fields[0]), fields[1:], conversion)
    if found is None:
        return None
    inner, reasons = found
    return members.with_member(values, fields[0], inner), reasons


def _is_surely(values: Column, type_name: str) -> bool:
    """Return whether a column's type shows that all its values are of a declared type."""
    shape = TYPES[type_name]
    has_narrower_range = shape.kind == "integer" and type_name not in ("int", "integer", "long")
    return values.type == tables.arrow_type(shape) and not has_narrower_range


def _converted(
    name: str, values: Column, written: _Written, declared: Declared
) -> tuple[Column, Reasons]:
    type_name = declared.types[name]
    shape = TYPES[type_name]
    if values.null_count == len(values):
        return pa.nulls(len(values), tables.arrow_type(shape)), {}
    if shape.kind in ("time", "date"):
        return _times(name, values, written, declared)
    if shape.kind == "decimal":
        return _decimals(name, pa.array(map(_as_text, written()), pa.string()))
    if _fits(values, type_name):
        return values.cast(tables.arrow_type(shape)), {}

    conformed = []
    reasons = {}
    for index, text in enumerate(written()):
        try:
            conformed.append(text and _conformed(text, type_name))
        except InvalidError as error:
            conformed.append(None)
            reasons[index] = f"the field {name!r}: {error.message}"
    return tables.column_of(conformed, shape), reasons


def _fits(values: Column, type_name: str) -> bool:
    """Return whether a cast to a declared type keeps all the values of a column."""
    wanted = tables.arrow_type(TYPES[type_name])
    if values.type == pa.int64() and wanted in (pa.int64(), pa.float64()):
        with suppress(InvalidError, pa.ArrowInvalid):
            for bound in pc.min_max(values).as_py().values():
                conform(bound, type_name)
            values.cast(wanted)
            return True
        return False
    return bool(values.type == wanted and wanted in (pa.string(), pa.float64(), pa.bool_()))


def _conformed(text: bytes, type_name: str) -> Any:
    value = json_parsing.parse_value(text)
    if TYPES[type_name].kind == "text" and type(value) in (int, float):
        return text.decode()
    return conform(value, type_name)


def _as_text(text: bytes | None) -> str | None:
    """Return a JSON string without its quotes, and any other JSON as it is written."""
    if text is None:
        return None
    return str(json_parsing.parse_value(text)) if text.startswith(b'"') else text.decode()


def _times(
    name: str, values: Column, written: _Written, declared: Declared
) -> tuple[Column, Reasons]:
    kind = TYPES[declared.types[name]].kind
    if values.type not in (pa.int64(), pa.string()):
        values = pa.array(map(_as_text, written()), pa.string())
    times = read_field(name, values, kind, declared)
    reasons = {}
    for index in _lost(values, times):
        value = values[index].as_py()
        why = refusal(name, str(value), declared)
        reasons[index] = f"the field {name!r} holds {kind}s, and {show(value)} does not fit: {why}"
    return times, reasons


def _decimals(name: str, texts: Column) -> tuple[Column, Reasons]:
    numbers = decimals_of(texts)
    return numbers, {
        index: f"the field {name!r}: {show(texts[index].as_py())} is not of type decimal"
        for index in _lost(texts, numbers)
    }


def _lost(before: Column, after: Column) -> list[int]:
    """Return the indices of the values that a conversion has made NULL."""
    if before.null_count == after.null_count:
        return []
    indices: list[int] = pc.indices_nonzero(pc.and_(before.is_valid(), after.is_null())).to_pylist()
    return indices
