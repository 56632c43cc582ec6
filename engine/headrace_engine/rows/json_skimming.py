"""Parses only some fields of JSON objects, and gives for those what `json_parsing.parse` would.

DuckDB checks a whole line and passes over the other fields in a tenth of the time that Arrow takes to
parse them. Two of its habits need guards:

- It converts a value to whatever type it is asked for. So it is asked for JSON, or else for text, which
  must then not look like any other JSON.
- It notices a repeated field only in its strict mode, which also refuses an absent one. So msgspec
  takes its place for wide records with optional fields.
"""

import re
from collections.abc import Collection, Iterable, Sequence

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.errors import InvalidError
from headrace_dscl.expressions.sql import quote
from headrace_engine.rows import duck
from headrace_engine.rows.json_parsing import fields_of, parse_object, typed
from headrace_engine.rows.lines import Spans
from headrace_engine.rows.tables import Column

_SKIMMED_LINE_BYTES = 2**14
"""A line of this size cannot have too many fields, nor be nested too deeply to parse."""
_WIDE_BYTES_PER_FIELD = 128
"""In lines with so many bytes for each wanted field, even a Python object for each is cheap."""
_SAMPLE_LINES = 8
_OTHER_JSON = r"(?i)^(-?[0-9][-+.0-9e]*|[\[{].*|true|false|-?nan|-?inf(inity)?)$"
# By byte: whether such a text can start with it, and end with it. Few others need the pattern.
_MAY_START = np.isin(np.arange(256), list(b"-0123456789[{tfnNiI"))
_MAY_END = np.isin(np.arange(256), list(b"0123456789]}enNfFyY"))


def can_skim(text: bytes | bytearray, texts: Column) -> bool:
    """Return whether `parse_fields` would notice any line of a text that is no record."""
    may_have_nul = b"\\" in text and b"\\u0000" in text  # One byte is far quicker to find.
    return not may_have_nul and pc.max(pc.binary_length(texts)).as_py() <= _SKIMMED_LINE_BYTES


def parse_fields(texts: Column, names: Collection[str]) -> dict[str, Column] | None:
    """Parse some fields of braced lines, or return None if it takes `parse` to do so.

    A field that is null in all the lines is left out.
    """
    ordered = tuple(sorted(names))
    columns = _skim_by_duckdb(texts, ordered)
    if columns is None and texts.nbytes >= _WIDE_BYTES_PER_FIELD * len(names) * len(texts):
        columns = _skim_by_msgspec(texts, ordered)
    if columns is None:
        return None
    return {name: values for name, values in columns.items() if values.null_count < len(values)}


def _skim_by_duckdb(texts: Column, names: tuple[str, ...]) -> dict[str, Column] | None:
    """Return None unless each line is sound and has each of the fields exactly once."""
    try:
        as_text = _text_fields(texts.slice(0, _SAMPLE_LINES), names)
        columns = _extract(texts, names, as_text)
        if not all(_is_surely_text(columns[name]) for name in as_text):
            as_text = set()
            columns = _extract(texts, names, as_text)
    except duck.SqlError, InvalidError:
        return None
    return {name: values if name in as_text else typed(values) for name, values in columns.items()}


def _text_fields(sample: Column, names: Iterable[str]) -> set[str]:
    """Return the fields that have only text in some lines, and none that looks like other JSON."""
    records = list(map(parse_object, sample.to_pylist()))

    def is_plain_text(value: object) -> bool:
        return isinstance(value, str) and not re.match(_OTHER_JSON, value)

    return {name for name in names if all(is_plain_text(record.get(name)) for record in records)}


def _extract(texts: Column, names: Sequence[str], as_text: Collection[str]) -> dict[str, Column]:
    """Return the JSON of each field, or for some its value as text, which is quicker."""
    types = {name: "VARCHAR" if name in as_text else "JSON" for name in names}
    structure = quote(msgspec.json.encode(types).decode())
    selected = ", ".join(
        f"CAST(struct_extract_at(s, {number}) AS VARCHAR) AS v{number}"
        for number in range(1, len(names) + 1)
    )
    sql = f"SELECT {selected} FROM (SELECT from_json_strict(c, {structure}) AS s FROM t)"
    found = duck.query(sql, {"c": texts.view(pa.large_string())})
    return dict(zip(names, found.columns, strict=True))


def _is_surely_text(values: Column) -> bool:
    """Return False if any value may be the text that DuckDB has made of a number or the like."""
    for chunk in values.chunks:
        spans = Spans.of(chunk)
        is_doubtful = _MAY_START[spans.first_bytes()] & _MAY_END[spans.last_bytes()]
        doubtful = chunk.filter(pa.array(is_doubtful))
        if pc.any(pc.match_substring_regex(doubtful, _OTHER_JSON)).as_py():
            return False
    return True


def _skim_by_msgspec(texts: Column, names: tuple[str, ...]) -> dict[str, Column] | None:
    """Return None unless each line is one object of JSON proper."""
    try:
        texts.view(pa.large_string()).validate(full=True)  # msgspec skips text without a look.
        return fields_of(texts, names)
    except ValueError, RecursionError:
        return None
