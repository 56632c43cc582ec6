"""The one reader of times, for a single value. It needs neither Arrow nor DuckDB.

`spellings` finds the clock time and the zone in a text, `numbers` reads epoch numbers, and `zones`
turns a zone into an offset. This module joins them. `evident` tells times from ids. Columns are read by
`headrace_engine.rows.times`, which has shortcuts for common spellings and otherwise calls this.

A time is a count of microseconds since 1970. A *clock time* is the same count for what a wall clock
shows, as if that clock were in UTC.
"""

from datetime import UTC, datetime, timedelta
from decimal import Decimal

from headrace_dscl.times import evident, numbers, spellings, zones
from headrace_dscl.times.errors import UnreadableTimeError

FIRST_US = -62_135_596_800_000_000
LAST_US = 253_402_300_799_999_999
"""The start of the year 1 and the end of the year 9999."""


def read_time(value: object, zone: str = "", dates: str = "") -> int:
    """Return the time that a text or a number stands for, or raise `UnreadableTimeError`.

    `zone` and `dates` are the attributes of a `<stream>`.
    """
    found = _parse(value, dates)
    if isinstance(found, int):
        return found
    return _in_range(found.clock_us - zones.offset_us(found.zone, found.clock_us, zone))


def read_clock(value: object, zone: str = "", dates: str = "") -> int:
    """Return the clock time that a text shows, whatever its zone. A number has the clock of `zone`."""
    found = _parse(value, dates)
    if isinstance(found, int):
        return found + zones.offset_at_us(zone or "UTC", found)
    return _in_range(found.clock_us)


def evident_time(text: str) -> int | None:
    """Return the time of a text that can be nothing else, or None. A bare time is in UTC."""
    if not evident.is_evident(text):
        return None
    try:
        return read_time(text)
    except UnreadableTimeError:
        return None


def as_datetime(time_us: int) -> datetime:
    return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=time_us)


def _parse(value: object, dates: str) -> int | spellings.Written:
    if isinstance(value, Decimal):
        return numbers.parse_exact(value)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise UnreadableTimeError("a time is text or a number")
    if not isinstance(value, str):
        return numbers.parse(value)
    text = value.strip()
    if numbers.is_number(text):
        return numbers.parse_text(text)
    return spellings.parse(text, dates)


def _in_range(time_us: int) -> int:
    if not FIRST_US <= time_us <= LAST_US:
        raise UnreadableTimeError("it is outside the years 1 to 9999")
    return time_us
