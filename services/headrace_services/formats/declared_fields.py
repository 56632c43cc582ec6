"""Converts the fields of JSON records to the types that a document has declared for them.

A column that the parser has given the right type is taken as it is. Any other is converted from its
values as they were written, because the parser's doubles have lost digits, as in 1.10.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.errors import InvalidError
from headrace_dscl.values import TYPES, conform, show
from headrace_engine.rows import json_parsing, tables
from headrace_engine.rows.decimals import decimals_of
from headrace_engine.rows.tables import Column
from headrace_services.formats.declared import Declared
from headrace_services.formats.times import read_field, refusal

type Reasons = dict[int, str]
"""Why some rows do not fit, by their indices."""
type _Written = Callable[[], list[bytes | None]]
"""Gives the JSON text of one field in each record, or None for null. This is slow."""


def convert(
    columns: Mapping[str, Column], texts: Column, declared: Declared
) -> tuple[dict[str, Column], Reasons]:
    """Return a column for each declared field. `columns` have been parsed from the lines `texts`."""
    records = cache(lambda: json_parsing.as_written(texts))

    def written(name: str) -> list[bytes | None]:
        values = (bytes(record.get(name, b"null")) for record in records())
        return [None if value == b"null" else value for value in values]

    converted = {}
    reasons: Reasons = {}
    for name in declared.types:
        values = columns.get(name, pa.nulls(len(texts)))
        converted[name], misfits = _converted(name, values, partial(written, name), declared)
        reasons = misfits | reasons
    return converted, reasons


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
