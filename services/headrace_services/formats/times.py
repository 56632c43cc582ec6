"""Parses columns of text or numbers as times and dates. A value that cannot be parsed becomes NULL."""

from contextlib import suppress
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.durations import COUNTED, EPOCH_S, EPOCH_UNITS
from headrace_dscl.expressions.sql import quote
from headrace_engine.rows import duck, tables
from headrace_engine.rows.columns import EARLIEST_US, LATEST_US
from headrace_engine.rows.tables import Column
from headrace_services.formats.records import InputError

_SPREADSHEET_1970 = 25_569.0
"""The number that a spreadsheet gives to 1 January 1970."""
_DAY_MS = 86_400_000.0
_NUMBER = r"^-?[0-9]{1,19}([.][0-9]+)?$"


def read_times(values: Column, kind: str, time_format: str = "") -> Column:
    """Parse a column as the kind "time" or "date".

    Without a declared format, a value is ISO 8601, or a number since 1970 whose size shows its unit.
    """
    if values.type != pa.string():
        times = _from_numbers(values, time_format)
    elif time_format in COUNTED:
        times = _from_numbers(_numbers(values), time_format)
    elif time_format:
        times = by_formats(values, [time_format])
    else:
        with suppress(pa.ArrowInvalid):
            return _cast_iso(values, kind)
        times = _from_numbers(_numbers(values), "")
        rest = pc.if_else(pc.is_null(times), values, None)
        if rest.null_count < len(rest):
            times = pc.coalesce(times, pa.array(map(_parse_iso, rest.to_pylist()), tables.TIME))
    if kind == "date":
        return times.cast(pa.timestamp("us")).cast(pa.date32())
    return times


def time_hint(name: str) -> str:
    """Return the advice for a value that does not fit a time field."""
    return (
        f'say how it is written: <field name="{name}" type="dateTime" format="%d/%m/%Y"/>, '
        'or format="epoch-ms"'
    )


def by_formats(texts: Column, formats: list[str]) -> Column:
    """Parse each text by the first of some `strptime` formats that it fits."""
    sql = f"CAST(try_strptime(trim(c), [{', '.join(map(quote, formats))}]) AS TIMESTAMPTZ)"
    try:
        return duck.query(f"SELECT {sql} AS v FROM t", {"c": texts})["v"]
    except duck.SqlError as error:
        raise InputError(f"a field's format cannot be used: {error}") from None


def _cast_iso(texts: Column, kind: str) -> Column:
    """Have Arrow parse a whole column. It raises unless all times have a zone, or none has."""
    if kind == "date":
        return texts.cast(pa.date32())
    try:
        return texts.cast(tables.TIME)
    except pa.ArrowInvalid:
        return texts.cast(pa.timestamp("us")).cast(tables.TIME)


def _parse_iso(text: str | None) -> datetime | None:
    """Parse one time, which is in UTC if it has no zone."""
    try:
        iso = (text or "").strip().removesuffix(" UTC").replace(" +", "+").replace(" -", "-")
        moment = datetime.fromisoformat(iso)
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except ValueError, OverflowError:
        return None


def _numbers(texts: Column) -> Column:
    return pc.if_else(pc.match_substring_regex(texts, _NUMBER), texts, None).cast(pa.float64())


def _from_numbers(numbers: Column, time_format: str) -> Column:
    """Convert numbers to times. With no format, each has the unit that puts it within `EPOCH_S`."""
    numbers = numbers.cast(pa.float64(), safe=False)
    if time_format == "spreadsheet":
        numbers = pc.round(pc.multiply(pc.subtract(numbers, _SPREADSHEET_1970), _DAY_MS))
        time_format = "epoch-ms"
    if time_format:
        low_us, high_us = float(EARLIEST_US), float(LATEST_US)
    else:
        low_us, high_us = (seconds * 1e6 for seconds in EPOCH_S)

    times_us = pa.nulls(len(numbers), pa.float64())
    for name, per_second in EPOCH_UNITS.items():
        if time_format in ("", name):
            us = pc.round(pc.multiply(numbers, 1e6 / per_second))
            is_in_range = pc.and_(pc.greater_equal(us, low_us), pc.less_equal(us, high_us))
            times_us = pc.if_else(is_in_range, us, times_us)
    return times_us.cast(pa.int64(), safe=False).cast(tables.TIME)
