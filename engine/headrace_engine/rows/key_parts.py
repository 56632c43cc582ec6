"""The text of one part of a key.

Equal values have one *canonical* text, whatever their type:

| Value | Canonical text |
| --- | --- |
| A number | Its digits, with no exponent and no zeros at the end of a fraction |
| A time, typed or as text | `2026-03-01 08:00:00.000000Z`, with more digits only if it has them |
| A date, or its midnight in UTC | `2026-03-01` |
| A duration | As JSON has it, such as `48:00:01.5`, and then any nanoseconds |
| A UUID | In lower case |
| An object or a list | JSON of canonical values, with sorted fields and none that is NULL |
| Other text | Itself. So "7" is 7, but "007" is not, and "1.10" is not 1.1. |

The *spelling* of a value keeps apart the ways to write a time or a decimal. Format 1 stored that.

Both texts are stored, so they must not change. Text counts as a time only if it is `times.evident`.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.times import as_datetime, evident, evident_time, spellings
from headrace_engine.rows import decimals, jsonrows, tables
from headrace_engine.rows.tables import Column
from headrace_engine.rows.times import evident_times

_WHOLE_DOUBLE_MAX = 2.0**63
_MIDNIGHT = " 00:00:00.000000Z"
_UUID = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_TELLTALES = {*evident.MARKS.encode(), *b"ABCDEF"}
"""Text has one of these bytes unless it is canonical as it stands."""
_SHORTEST_TIME = len("1Mar2026")

_is_uuid = re.compile(_UUID).fullmatch
_beyond_microseconds = re.compile(evident.BEYOND_MICROSECONDS).search
_is_number = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d{1,3})?", re.ASCII).fullmatch
_decode_exactly = msgspec.json.Decoder(float_hook=Decimal).decode


def canonical(values: Column) -> Column:
    """Return the canonical text of each value."""
    kind = values.type
    if kind == pa.string():
        return _canonical_texts(values)
    if pa.types.is_timestamp(kind):
        return _canonical_times(values)
    if pa.types.is_duration(kind):
        return _canonical_durations(values)
    if pa.types.is_decimal(kind):
        return decimals.texts_of(values)
    if pa.types.is_floating(kind):
        texts = spelling(values)
        return _rewritten(texts, pc.match_substring(texts, "e"), _each(_canonical_json))
    if _goes_by_json(kind):
        return _canonical_texts(_by_json(values, _canonical_json))
    return spelling(values)


def spelling(values: Column) -> Column:
    """Return the text of each value as it is written, except that 7.0 is written 7."""
    kind = values.type
    if pa.types.is_floating(kind):
        is_whole = pc.and_(pc.equal(values, pc.trunc(values)), pc.less(pc.abs(values), 9e18))
        integers = pc.if_else(is_whole, values, None).cast(pa.int64(), safe=False)
        return pc.coalesce(integers.cast(pa.string()), values.cast(pa.string()))
    if pa.types.is_timestamp(kind) and kind.tz == "UTC":
        # Arrow takes thirty times as long to write a time that has a zone.
        return pc.binary_join_element_wise(_without_zone(values).cast(pa.string()), "Z", "")
    if _goes_by_json(kind):
        return _escaped(_by_json(values, _json_spelling))
    return _escaped(values) if kind == pa.string() else values.cast(pa.string())


def may_have_synonyms(values: Column) -> bool:
    """Return whether a column may have values that differ and yet have one canonical text."""
    if values.type == pa.string():
        texts = _canonical_texts(values)
        return texts is not values and bool(pc.any(pc.not_equal(texts, values)).as_py())
    return _goes_by_json(values.type)


def is_text(values: Column) -> Column:
    """Return for each value whether it is text, and not a number, a time or an object."""
    if values.type == tables.JSON:
        return pc.fill_null(pc.starts_with(values.cast(pa.string()), '"'), False)
    return tables.repeat(values.type == pa.string(), len(values))


def meanings(spelt: str) -> tuple[str, str]:
    """Return the canonical text of a spelling if its value was text, and if it was not."""
    as_text = canonical_text(spelt)
    if _is_number(spelt) or spelt.startswith(("{", "[")):
        with suppress(msgspec.DecodeError):
            return as_text, _canonical_json(spelt) or as_text
    return as_text, as_text


# Text.


def _bytes_of(texts: Column) -> bytes | None:
    """Return the buffer of some texts, or None if they are only a small slice of it.

    Searching the buffer takes a tenth of the time that searching each text does.
    """
    if texts.get_total_buffer_size() >= 4 * texts.nbytes:
        return None
    chunks = texts.chunks if isinstance(texts, pa.ChunkedArray) else [texts]
    return b"".join(chunk.buffers()[2] or b"" for chunk in chunks)


def _escaped(texts: Column) -> Column:
    """In the text of a key, a NUL begins an escape. So write a NUL in a value as two characters."""
    return pc.replace_substring(texts, "\0", "\0\1")


def _canonical_texts(texts: Column) -> Column:
    data = _bytes_of(texts)
    if data is None or b"\0" in data:
        texts = _escaped(texts)
    if data is not None and not any(byte in data for byte in _TELLTALES):
        return texts
    if (pc.max(pc.binary_length(texts)).as_py() or 0) < _SHORTEST_TIME:
        return texts
    may_change = pc.match_substring_regex(texts, f"^(?:{spellings.START}|{_UUID}$)")
    return _rewritten(texts, may_change, _canonical_times_or_uuids)


def _canonical_times_or_uuids(texts: Column) -> Column:
    is_uuid = pc.match_substring_regex(texts, f"^{_UUID}$")
    lowered = pc.if_else(is_uuid, pc.ascii_lower(texts), texts)
    return _rewritten(lowered, pc.invert(is_uuid), _canonical_if_times)


def _canonical_if_times(texts: Column) -> Column:
    times = evident_times(texts)
    if times.null_count == len(times):
        return texts
    is_finer = pc.match_substring_regex(texts, evident.BEYOND_MICROSECONDS)
    texts = pc.if_else(is_finer, texts, pc.coalesce(_canonical_times(times), texts))
    return _rewritten(texts, is_finer, _each(canonical_text))


def canonical_text(text: str) -> str:
    """Return the canonical text of one value that is text."""
    if _is_uuid(text):
        return text.lower()
    time_us = evident_time(text)
    if time_us is None:
        return text
    time = as_datetime(time_us).replace(tzinfo=None)
    finer = _beyond_microseconds(text)
    digits = finer["digits"] if finer else ""
    return f"{time.isoformat(' ', 'microseconds')}{digits}Z".removesuffix(_MIDNIGHT)


# Times.


def _without_zone(times: Column) -> Column:
    return times.cast(pa.timestamp("ns" if times.type.unit == "ns" else "us"))


def _canonical_times(times: Column) -> Column:
    texts = _without_zone(times).cast(pa.string())
    if times.type.unit == "ns":
        texts = pc.replace_substring_regex(texts, r"(\.\d{6}\d*?)0*$", r"\1")
    return pc.replace_substring(pc.binary_join_element_wise(texts, "Z", ""), _MIDNIGHT, "")


def _canonical_durations(durations: Column) -> Column:
    texts = _by_json(durations, _canonical_json)
    if durations.type.unit != "ns":
        return texts
    whole = durations.cast(pa.duration("us"), safe=False)
    rest_ns = pc.subtract(durations, whole).cast(pa.int64())
    finer = pc.binary_join_element_wise(texts, rest_ns.cast(pa.string()), " ")
    return pc.if_else(pc.equal(rest_ns, 0), texts, finer)


# Values of mixed or nested types.


def _goes_by_json(kind: Any) -> bool:
    has_no_cast_to_text = pa.types.is_nested, pa.types.is_binary, pa.types.is_interval
    return isinstance(kind, pa.BaseExtensionType) or any(test(kind) for test in has_no_cast_to_text)


def _by_json(values: Column, convert: Callable[[str], str | None]) -> Column:
    """Convert the JSON of each value. Arrow does that for integers and for text with no escape."""
    texts = jsonrows.json_column(values).cast(pa.string())
    is_simple = pc.match_substring_regex(texts, r'^(-?[1-9]\d*|"[^\\]*")$')
    unquoted = pc.if_else(is_simple, pc.ascii_trim(texts, '"'), texts)
    return _rewritten(unquoted, pc.invert(is_simple), _each(convert))


def _canonical_json(text: str) -> str | None:
    value = _decode_exactly(text)
    if isinstance(value, str | None):
        return value
    return msgspec.json.encode(_normal(value, _canonical_leaf), order="sorted").decode()


def _json_spelling(text: str) -> str | None:
    value = msgspec.json.decode(text)
    if isinstance(value, str | None):
        return value
    return msgspec.json.encode(_normal(value, _spelt_leaf), order="sorted").decode()


def _normal(value: Any, convert_leaf: Callable[[Any], Any]) -> Any:
    """Drop the fields that are NULL, and convert the leaves."""
    if isinstance(value, dict):
        present = ((name, inner) for name, inner in value.items() if inner is not None)
        return {name: _normal(inner, convert_leaf) for name, inner in present}
    if isinstance(value, list):
        return [_normal(inner, convert_leaf) for inner in value]
    return convert_leaf(value)


def _spelt_leaf(value: Any) -> Any:
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 9e18
    return int(value) if is_whole else value


def _canonical_leaf(value: Any) -> Any:
    if isinstance(value, str):
        return canonical_text(value)
    if not isinstance(value, Decimal):
        return value
    double = float(value)
    if double.is_integer() and abs(double) < _WHOLE_DOUBLE_MAX and Decimal(repr(double)) == value:
        return int(double)  # Its shortest digits end in zeros that the double does not have.
    if abs(value.adjusted()) > 400:
        return double
    digits = format(value, "f")
    return msgspec.Raw(digits.rstrip("0").rstrip(".") if "." in digits else digits)


# Rewriting some texts of a column.


def _rewritten(texts: Column, chosen: Column, convert: Callable[[Column], Column]) -> Column:
    """Replace the chosen texts. `convert` is given each distinct one once."""
    if not pc.any(chosen).as_py():
        return texts
    if isinstance(texts, pa.ChunkedArray):
        texts = texts.combine_chunks()
    if isinstance(chosen, pa.ChunkedArray):
        chosen = chosen.combine_chunks()
    coded = texts.filter(chosen).dictionary_encode()
    return pc.replace_with_mask(texts, chosen, convert(coded.dictionary).take(coded.indices))


def _each(convert: Callable[[str], str | None]) -> Callable[[Column], Column]:
    return lambda texts: pa.array(map(convert, texts.to_pylist()), pa.string())
