"""Writes events as JSON for readers outside, so that none depends on the others of its batch.

A table widens its events in two ways, and both are undone here. Padding (see `null_padding.py`) is left
out. An integer becomes a double beside a fraction, so every whole double is written as an integer.

`_corrected` defines the result for one event. SQL gives the same for nearly all rows of a large table.
"""

from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.expressions.sql import quote
from headrace_dscl.shapes import EXACT_IN_DOUBLE
from headrace_engine.rows import duck, jsonrows, lines, null_marks, tables
from headrace_engine.rows.null_marks import Entry, Kind
from headrace_engine.rows.null_padding import ALL_IMPLIED, MARK, has_null_member
from headrace_engine.rows.tables import Column, Table

_ALWAYS = "true"
_WHOLE_DOUBLE = r"\.0\b"
_NESTED_ENTRY = '",'


def json_lines(events: Table) -> bytes:
    """Return a line for each event, with only the fields that it has."""
    if not events.num_rows:
        return b""
    is_marked = MARK in events.column_names
    marks = events[MARK] if is_marked else pa.nulls(events.num_rows, pa.string())
    if jsonrows.is_quicker_in_python(events):
        text = jsonrows.padded_lines(events)
        if not is_marked and b".0" not in text:
            return text
        return b"".join(map(_corrected, text.splitlines(), marks.to_pylist(), strict=True))
    texts = _by_sql(events, marks, is_marked)
    has_json = any(map(_has_json, events.schema.types))
    if is_marked or has_json:
        texts = _with_corrections(texts, marks, has_json)
    return b"".join(map(lines.joined, texts.chunks))


def records(events: Table) -> list[dict[str, Any]]:
    """Like `jsonrows.padded_records`, but each event has only its own fields."""
    found = jsonrows.padded_records(events)
    if MARK in events.column_names:
        for record, mark in zip(found, events[MARK].to_pylist(), strict=True):
            if mark is not None:
                null_marks.remove_padding(record, mark)
    return found


def json_array(events: Table) -> bytes:
    """Return an array of the events, each with only the fields that it has."""
    text = json_lines(events)
    return b"[" + text[:-1].replace(b"\n", b",") + b"]"


def without_nested_padding(events: Table) -> Table:
    """Make JSON of the columns whose objects may be padded, for a sink that has a cell for each."""
    if MARK not in events.column_names:
        return events
    for name in tables.visible(events):
        if has_null_member(events[name]):
            texts = lines.split(json_lines(events.select([name, MARK])))
            values = pc.binary_slice(texts, len(msgspec.json.encode(name)) + 2, -2)
            values = pc.if_else(events[name].is_valid(), values.cast(pa.string()), None)
            events = tables.with_column(events, name, tables.as_json(values))
    return events


def _has_json(arrow: Any) -> bool:
    inner = (arrow.field(index).type for index in range(arrow.num_fields))
    return arrow == tables.JSON or any(map(_has_json, inner))


def _number(text: str) -> int | msgspec.Raw:
    is_whole = text.endswith(".0") and abs(float(text)) <= EXACT_IN_DOUBLE
    return int(text.removesuffix(".0")) if is_whole else msgspec.Raw(text)


_decode = msgspec.json.Decoder(float_hook=_number).decode


def _corrected(line: bytes | str, mark: str | None) -> bytes:
    record = _decode(line)
    if mark is not None:
        null_marks.remove_padding(record, mark)
    return msgspec.json.encode(record) + b"\n"


def _with_corrections(texts: Column, marks: Column, has_json: bool) -> Column:
    """Correct the lines that SQL cannot get right: by nested entries, and within JSON columns."""
    is_doubtful = marks.is_valid() if has_json else pc.match_substring(marks, _NESTED_ENTRY)
    is_doubtful = pc.and_(is_doubtful.fill_null(False), pc.match_substring(texts, "null"))
    if has_json:
        is_doubtful = pc.or_(is_doubtful, pc.match_substring_regex(texts, _WHOLE_DOUBLE))
    mask = is_doubtful.combine_chunks()
    doubtful = (texts.filter(mask).to_pylist(), marks.filter(mask).to_pylist())
    corrected = pa.array(map(_corrected, *doubtful, strict=True), texts.type)
    return pc.replace_with_mask(texts, mask, corrected)


def _by_sql(events: Table, marks: Column, is_marked: bool) -> Column:
    """Return each event's line. If a field has a nested entry, all its nested nulls are written."""

    def is_listed(*texts: str) -> str:
        if not is_marked:
            return _ALWAYS
        tests = (f"contains(m, {quote(text)})" for text in (ALL_IMPLIED, *texts))
        return f"(m IS NULL OR {' OR '.join(tests)})"

    columns = {"m": marks}
    members = []
    for index, name in enumerate(tables.visible(events)):
        columns[f"c{index}"] = events[name]
        path = null_marks.path_text((name,))
        nested = (path.removesuffix("]\n") + ",", Entry(Kind.IMPLIED_WITHIN, (name,)).text)
        value = _value_sql(f"c{index}", events[name].type, is_listed(*nested))
        members.append(_Member(name, value, is_listed(path)))
    sql = f"SELECT {_object_sql(members, '\n')} AS j FROM t"
    return duck.query(sql, columns)["j"]


def _value_sql(sql: str, arrow: Any, has_nulls: str, depth: int = 0) -> str:
    """Return SQL for a value's text. `has_nulls` is the condition for writing its null members."""
    if pa.types.is_list(arrow):
        item = f"x{depth}"
        text = f"coalesce({_value_sql(item, arrow.value_type, has_nulls, depth + 1)}, 'null')"
        return jsonrows.array_sql(sql, item, text)
    if pa.types.is_struct(arrow):
        members = []
        for number, field in enumerate(arrow, 1):
            value = _value_sql(f"struct_extract_at({sql}, {number})", field.type, has_nulls, depth)
            members.append(_Member(field.name, value, has_nulls))
        return f"CASE WHEN {sql} IS NOT NULL THEN {_object_sql(members)} END"
    text = jsonrows.json_text_sql(sql, arrow, depth)
    if pa.types.is_floating(arrow):
        is_whole = f"{sql} = trunc({sql}) AND abs({sql}) <= {EXACT_IN_DOUBLE}"
        return f"CASE WHEN {is_whole} THEN CAST(CAST({sql} AS BIGINT) AS VARCHAR) ELSE {text} END"
    return text


class _Member(NamedTuple):
    """SQL for one member of an object."""

    name: str
    text: str
    has_null: str
    """The condition for writing it if it is null."""


def _object_sql(members: list[_Member], terminator: str = "") -> str:
    if all(member.has_null == _ALWAYS for member in members):
        return jsonrows.object_sql({name: text for name, text, _ in members}, terminator)
    pairs = (
        f"{quote(msgspec.json.encode(name).decode() + ':')} "
        f"|| coalesce({text}, CASE WHEN {has_null} THEN 'null' END)"
        for name, text, has_null in members
    )
    return f"concat('{{', concat_ws(',', {', '.join(pairs)}), {quote('}' + terminator)})"
