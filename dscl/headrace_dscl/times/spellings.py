"""The grammar of times as text: ISO 8601, RFC 9557, and what logs write.

Each entry of `_SPELLINGS` is a pattern for a whole text. They share the names of their groups, so
that one function makes a clock time of any match. The zone is kept as it is written, for `zones`.
"""

import calendar
import re
from collections.abc import Mapping
from datetime import date
from functools import cache
from typing import NamedTuple

from headrace_dscl.times.errors import UnreadableTimeError

DAY_US = 86_400_000_000
CHARS_MAX = 150
_HOUR_US = 3_600_000_000
_MINUTE_US = 60_000_000
_SECOND_US = 1_000_000
_ORDINAL_1970 = date(1970, 1, 1).toordinal()
_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    spelling: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for spelling in (name, name[:3])
} | {"sept": 9}
_WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_PLAIN = str.maketrans({"\u2212": "-", "\u00a0": " ", "\u202f": " "})

_YEAR = r"(?P<year>\d{4})"
_LONG_YEAR = r"(?:\+0{0,2})?" + _YEAR
_MONTH = rf"(?P<month>{'|'.join(_MONTHS)})\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_WEEKDAY = rf"(?:(?P<weekday>{'|'.join(_WEEKDAYS)})[a-z]{{0,6}}\.?,? +)?"
_FRACTION = r"(?:[.,](?P<fraction>\d+))?"
_HALF = r"(?: ?(?P<half>[ap])\.?m\b\.?)?"
_CLOCK = rf"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d){_FRACTION})?{_HALF}"
_ISO_CLOCK = rf"(?P<hour>\d\d)(?::?(?P<minute>\d\d)(?::?(?P<second>\d\d))?)?{_FRACTION}"
_OFFSET = r"[+-]\d\d?(?::?\d\d){0,2}"
_NAME = r"(?![ap]m\b)(?:[a-z]{1,5}|[a-z]+(?:/[\w+-]+){1,2})"
_ZONE = (
    rf"(?: ?(?P<offset>z|(?:gmt|utc?)?{_OFFSET}))?"
    rf"(?: ?(?P<name>{_NAME})| {_OFFSET})??"
    r"(?: \((?P<comment>[^()]*)\))?"  # JavaScript and mail add the zone's name.
    r"(?P<tags>(?:\[[^\[\]]+\])*)"
    r"(?: m=[+-][\d.]+)?"  # Go adds its monotonic clock.
)
_AND_TIME = rf"(?:(?:,? +(?:at |- )?|[t:_-]){_CLOCK}{_ZONE})?"
_AND_ISO_TIME = rf"(?:[t ]{_ISO_CLOCK}{_ZONE})?"
_SPELLINGS = (
    # 2026-03-01T08:10:00+01:00, 2026/3/1 8:10 PM
    rf"{_LONG_YEAR}(?P<mark>[-/.])(?P<month>\d\d?)(?P=mark)(?P<day>\d\d?){_AND_TIME}",
    # 01/Mar/2026:08:10:00 +0100, Sun, 1 Mar 2026 08:10:00 GMT
    rf"{_WEEKDAY}{_DAY}[ /-]?{_MONTH},?[ /-]?{_YEAR}{_AND_TIME}",
    # Sun Mar 01 2026 08:10:00 GMT+0100, March 1, 2026 8:10 PM
    rf"{_WEEKDAY}{_MONTH}[ /-] ?{_DAY},?[ /-]{_YEAR}{_AND_TIME}",
    # Sun Mar  1 08:10:00 CET 2026
    rf"{_WEEKDAY}{_MONTH} +{_DAY} +{_CLOCK}{_ZONE} +{_YEAR}",
    # Sun Mar 1 08:10:00 2026 +0100, and syslog, which has no year
    rf"{_WEEKDAY}{_MONTH} +{_DAY} +{_CLOCK}(?: +{_YEAR})?{_ZONE}",
    # Sun  1 Mar 08:10:00 GMT 2026
    rf"{_WEEKDAY}{_DAY} {_MONTH} +{_CLOCK}{_ZONE} +{_YEAR}",
    # 20260301T081000Z, 2026-03-01T08,5
    rf"{_LONG_YEAR}(?P<mark>-?)(?P<month>\d\d)(?P=mark)(?P<day>\d\d){_AND_ISO_TIME}",
    # 2026-060T08:10Z
    rf"{_LONG_YEAR}-?(?P<ordinal>\d{{3}}){_AND_ISO_TIME}",
    # 2026-W09-7T08:10Z
    rf"{_LONG_YEAR}-?w(?P<week>\d\d)(?:-?(?P<day>\d){_AND_ISO_TIME})?",
    # 2026-03, 2026
    rf"{_LONG_YEAR}(?:-(?P<month>\d\d))?",
    # 2026-03-01+01:00, which is a date of XML Schema
    rf"{_YEAR}-(?P<month>\d\d)-(?P<day>\d\d)(?P<offset>z|[+-]\d\d:\d\d)",
    # 2026-Mar-01 08:10:00
    rf"{_YEAR}[ /-]{_MONTH}[ /-]{_DAY}{_AND_TIME}",
    # Sunday, 01-Mar-26 08:10:00 GMT
    rf"(?=[a-z]){_WEEKDAY}{_DAY}[ -]{_MONTH}[ -](?P<short_year>\d\d){_AND_TIME}",
    # 01/03/2026 08:10
    rf"(?P<first>\d\d?)(?P<mark>[-/.])(?P<next>\d\d?)(?P=mark){_YEAR}{_AND_TIME}",
)
START = (
    r"(?i:\[?(?:\+?\d{4}|(?:\d\d?\D{0,3})?"
    rf"(?:{'|'.join(name for name in (*_MONTHS, *_WEEKDAYS) if len(name) == 3)})))"
)
"""How each spelling starts, but for 01/03/2026. This is quicker to compile than `outline`."""

type Parts = Mapping[str, str | None]


class Zone(NamedTuple):
    """What a text says about its zone. Each part may be empty."""

    offset: str = ""
    name: str = ""
    """An abbreviation, or a name such as Europe/Oslo."""
    tags: str = ""
    """The suffixes of RFC 9557, in their brackets."""


class Written(NamedTuple):
    """A time as a text shows it."""

    clock_us: int
    zone: Zone


def parse(text: str, dates: str = "") -> Written:
    """Split a text into its clock time and its zone. `dates` says what 01/02/2026 is."""
    parts = match(text)
    if parts is None:
        raise UnreadableTimeError("it is not a known spelling of a time")
    try:
        days = _date(parts, dates).toordinal() - _ORDINAL_1970
    except UnreadableTimeError:
        raise
    except ValueError:
        raise UnreadableTimeError("there is no such date") from None
    zone = Zone(parts.get("offset") or "", parts.get("name") or "", parts.get("tags") or "")
    return Written(days * DAY_US + _time_of_day_us(parts), zone)


@cache
def _patterns() -> list[re.Pattern[str]]:
    return [re.compile(spelling, re.IGNORECASE | re.ASCII) for spelling in _SPELLINGS]


@cache
def outline() -> str:
    """Return a pattern for RE2 that matches every spelling, and little else.

    It is the grammar without what RE2 lacks, so a column can be sifted before the reader is called.
    """
    pattern = "|".join(_SPELLINGS).replace("(?P=mark)", "[-/.]?")
    pattern = re.sub(r"\(\?[=!][^()]*\)", "", pattern)
    pattern = re.sub(r"\(\?P<\w+>", "(?:", pattern)
    return rf"(?i)^\[?(?:{pattern})\]?$|[{''.join(map(chr, _PLAIN))}]"


def match(text: str) -> Parts | None:
    """Return the parts of a text by the names of their groups, or None if it has no known spelling."""
    if len(text) > CHARS_MAX:
        return None
    if not text.isascii():
        text = text.translate(_PLAIN)
    if text.startswith("[") and text.endswith("]"):  # As in an access log.
        text = text[1:-1]
    for pattern in _patterns():
        if found := pattern.fullmatch(text):
            return found.groupdict()
    return None


def _date(parts: Parts, dates: str) -> date:
    month_text = (parts.get("month") or "1").lower()
    month = _MONTHS.get(month_text) or int(month_text)
    day = int(parts.get("day") or 1)
    if short_year := parts.get("short_year"):
        return _by_weekday(int(short_year), month, day, parts["weekday"] or "")
    if not parts["year"]:
        raise UnreadableTimeError("it has no year")
    year = int(parts["year"])
    if week := parts.get("week"):
        return date.fromisocalendar(year, int(week), day)
    if ordinal := parts.get("ordinal"):
        if not 1 <= int(ordinal) <= 365 + calendar.isleap(year):
            raise ValueError(ordinal)
        return date.fromordinal(date(year, 1, 1).toordinal() + int(ordinal) - 1)
    if first := parts.get("first"):
        if not dates:
            raise UnreadableTimeError(
                'it may have the day or the month first; declare <field … type="dateTime"/> '
                'with a format, or in a <stream> with dates="day-first" or dates="month-first"'
            )
        month, day = int(first), int(parts["next"] or 0)
        if dates == "day-first":
            month, day = day, month
    return date(year, month, day)


def _by_weekday(short_year: int, month: int, day: int, weekday: str) -> date:
    """Complete a year of two digits. The day of the week shows the century."""
    for century in 2000, 1900:
        candidate = date(century + short_year, month, day)
        if _WEEKDAYS[candidate.weekday()] == weekday.lower():
            return candidate
    raise UnreadableTimeError("its year has two digits, and its weekday shows no century")


def _time_of_day_us(parts: Parts) -> int:
    hour = int(parts.get("hour") or 0)
    minute = int(parts.get("minute") or 0)
    second = int(parts.get("second") or 0)
    if half := parts.get("half"):
        if hour > 12:
            raise UnreadableTimeError("there is no such time of day")
        hour = hour % 12 + (12 if half in "pP" else 0)
    total_us = hour * _HOUR_US + minute * _MINUTE_US
    if second == 60 and minute % 15 == 14 and hour < 24:
        # A leap second stays in its minute. Offsets are whole quarters of an hour.
        return total_us + _MINUTE_US - 1
    total_us += second * _SECOND_US + _fraction_us(parts)
    if minute > 59 or second > 59 or total_us > DAY_US:
        raise UnreadableTimeError("there is no such time of day")
    return total_us


def _fraction_us(parts: Parts) -> int:
    """Return the fraction of the last unit that is written, without what is below a microsecond."""
    digits = parts.get("fraction")
    if not digits:
        return 0
    if parts["second"]:
        unit_us = _SECOND_US
    elif parts["minute"]:
        unit_us = _MINUTE_US
    else:
        unit_us = _HOUR_US
    return int(int(digits) * unit_us // 10 ** len(digits))
