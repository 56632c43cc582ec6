"""Reads a column as times or dates, as a stream's declaration says. A misfit becomes NULL.

Without a declared format this is the reader of `headrace_engine.rows.times`. A format is a unit
of epoch numbers, or a pattern for DuckDB's `strptime`.
"""

import re

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.durations import COUNTED, EPOCH_UNITS
from headrace_dscl.expressions.sql import quote
from headrace_engine.rows import duck, tables
from headrace_engine.rows.columns import EARLIEST_US, LATEST_US
from headrace_engine.rows.tables import Column
from headrace_engine.rows.times import TimeReader, as_dates, from_epoch, is_between
from headrace_services.formats.declared import Declared
from headrace_services.formats.records import InputError

_SPREADSHEET_1970 = 25_569.0
"""The number that a spreadsheet gives to 1 January 1970."""
_DAY_MS = 86_400_000.0
_INTEGER = r"^-?([0-9]{1,18}|[0-8][0-9]{18})$"
_NUMBER = r"^-?[0-9]{1,19}([.][0-9]+)?([eE][+-]?[0-9]{1,2})?$"
_DIRECTIVE = re.compile(r"(%-?.)")
_ZONE_PATTERNS = {
    "%z": r"(?P<offset>Z|[+-]\d\d(?::?\d\d){0,2})",
    "%Z": r"(?P<name>[A-Za-z][\w/+:-]*|[+-]\d+)",
}


def read_times(
    values: Column, kind: str, time_format: str = "", zone: str = "", dates: str = ""
) -> Column:
    """Read a column as the kind "time" or "date". `zone` and `dates` are those of its `<stream>`."""
    reader = TimeReader(zone, dates, as_clock=kind == "date")
    if not time_format:
        times = reader.read(values)
    elif time_format in COUNTED:
        times = _counted(values, time_format, reader).cast(tables.TIME)
    else:
        times = _by_pattern(values.cast(pa.string()), time_format, reader)
    return as_dates(times) if kind == "date" else times


def read_field(name: str, values: Column, kind: str, declared: Declared) -> Column:
    """Read the column of a field as the kind "time" or "date"."""
    time_format = declared.formats.get(name, "")
    return read_times(values, kind, time_format, declared.timezone, declared.dates)


def refusal(name: str, text: str, declared: Declared) -> str:
    """Return why a text does not fit a field of times or dates, and what to do about it."""
    reader = TimeReader(declared.timezone, declared.dates)
    time_format = declared.formats.get(name)
    if not time_format:
        cause = reader.refusal(text).replace("<field …", f'<field name="{name}"')
        return cause if ";" in cause else f"{cause or 'it is not a time'}; {time_hint(name)}"
    if _lacks_year(time_format):
        return f"its format {time_format} has no year"
    if "%Z" in time_format:
        found = re.fullmatch(_zone_splitter(time_format), text.strip(), re.ASCII)
        if found and (cause := reader.refusal(f"2000-01-01 00:00 {found['name']}")):
            return cause
    return f"its format is {time_format}"


def time_hint(name: str) -> str:
    """Return the advice for a value that does not fit a time field."""
    return (
        f'say how it is written: <field name="{name}" type="dateTime" format="%d/%m/%Y"/>, '
        'or format="epoch-ms"'
    )


def _strptime(texts: Column, pattern: str) -> Column:
    sql = f"CAST(try_strptime(trim(c), {quote(pattern)}) AS TIMESTAMPTZ)"
    try:
        return duck.query(f"SELECT {sql} AS v FROM t", {"c": texts})["v"]
    except duck.SqlError as error:
        raise InputError(f"a field's format cannot be used: {error}") from None


def _counted(values: Column, unit: str, reader: TimeReader) -> Column:
    """Convert numbers in a declared unit, or their texts, to microseconds."""
    if values.type not in (pa.int64(), pa.float64()):
        texts = pc.utf8_trim_whitespace(values.cast(pa.string()))
        integers = _counted(_matching(texts, _INTEGER).cast(pa.int64()), unit, reader)
        if integers.null_count == texts.null_count:
            return integers
        doubles = _matching(texts, _NUMBER).cast(pa.float64())
        return pc.coalesce(integers, _counted(doubles, unit, reader))
    if unit == "spreadsheet":  # It counts the days of a clock that has no zone.
        days = pc.subtract(values.cast(pa.float64(), safe=False), _SPREADSHEET_1970)
        return reader.of_clocks(_in_range(pc.round(pc.multiply(days, _DAY_MS)), 1000))
    return reader.of_times(_in_range(values, EPOCH_UNITS[unit]))


def _in_range(numbers: Column, per_second: int) -> Column:
    """Convert counts of a unit to microseconds, with NULL for those that are no valid time."""
    low = max(EARLIEST_US * per_second // 10**6, -9 * 10**18)
    high = min(LATEST_US * per_second // 10**6, 9 * 10**18)
    return from_epoch(pc.if_else(is_between(numbers, low, high), numbers, None), per_second)


def _matching(texts: Column, pattern: str) -> Column:
    return pc.if_else(pc.match_substring_regex(texts, pattern), texts, None)


def _by_pattern(texts: Column, pattern: str, reader: TimeReader) -> Column:
    directives = _DIRECTIVE.findall(pattern)
    if _lacks_year(pattern):
        return pa.nulls(len(texts), tables.TIME)
    if "%Z" in directives or ("%z" in directives and reader.as_clock):
        return reader.read(_as_iso(texts, pattern))
    times = _strptime(texts, pattern).cast(pa.int64())
    times = pc.if_else(is_between(times, EARLIEST_US, LATEST_US), times, None)
    says_utc = re.search(r"(Z|UTC|GMT)\b", _DIRECTIVE.sub(" ", pattern))
    return (times if "%z" in directives or says_utc else reader.of_clocks(times)).cast(tables.TIME)


def _lacks_year(pattern: str) -> bool:
    """Return whether a pattern has a month and no year, for which `strptime` would take 1900."""
    letters = {directive[-1] for directive in _DIRECTIVE.findall(pattern)}
    return bool(letters & {*"bBhm"}) and not letters & {*"yYGcx"}


def _as_iso(texts: Column, pattern: str) -> Column:
    """Rewrite texts as ISO 8601 followed by their zone as it is written, which DuckDB would guess at."""
    parts = pc.extract_regex(pc.utf8_trim_whitespace(texts), f"^{_zone_splitter(pattern)}$")
    groups = {field.name: pc.struct_field(parts, field.name) for field in parts.type}
    zone = [groups.pop(name) for name in ("offset", "name") if name in groups]
    clock_pattern = "".join(
        "|" if piece in _ZONE_PATTERNS else piece for piece in _DIRECTIVE.split(pattern)
    )
    clocks = _strptime(pc.binary_join_element_wise(*groups.values(), "|"), clock_pattern)
    return pc.binary_join_element_wise(
        clocks.cast(pa.timestamp("us")).cast(pa.string()), *zone, " "
    )


def _zone_splitter(pattern: str) -> str:
    """Return a regular expression with groups for a pattern's zone, and for the text around that."""
    regex = "(?P<start>"
    for index, piece in enumerate(_DIRECTIVE.split(pattern)):
        if piece in _ZONE_PATTERNS:
            regex += f"){_ZONE_PATTERNS[piece]}(?P<after{index}>"
        elif not piece.startswith("%"):
            regex += r"\s+".join(map(re.escape, re.split(r"\s+", piece)))
        elif piece[-1] in "aAbBhp":
            regex += "[A-Za-z]+"
        elif piece[-1] in "cxXT":
            regex += r"[\d: -]*\d"
        else:
            regex += "%" if piece == "%%" else r"\d+"
    return regex + ")"
