"""Reads a number as a time: a count since 1970 whose size shows its unit, or a date such as 20260301."""

import math
import re
import time
from contextlib import suppress
from datetime import datetime
from decimal import Decimal

from headrace_dscl.durations import EPOCH_S, EPOCH_UNITS
from headrace_dscl.times import spellings
from headrace_dscl.times.errors import UnreadableTimeError

COMPACT = {
    "%Y%m%d%H": range(1970 * 10**6, 2050 * 10**6),
    "%Y%m%d%H%M": range(1900 * 10**8, 2100 * 10**8),
    "%Y%m%d%H%M%S": range(1900 * 10**10, 2100 * 10**10),
    "%Y%m%d%H%M%S%g": range(1900 * 10**13, 2100 * 10**13),
}
"""By format, the numbers that are refused if they spell a date and a time of day.

The first range is also epoch seconds from June 2032 to December 2034, and is refused only while that
reading lies ahead: see `_have_come`. The second is also epoch milliseconds in 1976. The others could
be read, but without a declaration nothing tells them from ids when a stream gives bare times their zone.
"""
_YEARS = range(1900, 2100)
_NUMBER = re.compile(r"[+-]?[0-9]{1,30}(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?")
_DECLARE = 'declare <field … type="dateTime" format="{}"/>'


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def parse_text(text: str) -> int | spellings.Written:
    """Like `parse`. As text, the dates 2026 and 2026060 of ISO 8601 are read too."""
    if not text.isdigit():
        return parse_exact(Decimal(text))
    if len(text) == len("20260301") or (len(text) in (4, 7) and int(text[:4]) in _YEARS):
        with suppress(UnreadableTimeError):
            return spellings.parse(text)
    return parse(int(text))


def parse_exact(number: Decimal) -> int | spellings.Written:
    """Like `parse`. A whole number keeps all its digits, as nanoseconds need."""
    is_whole = number.is_finite() and number == int(number)
    return parse(int(number) if is_whole else float(number))


def parse(number: float) -> int | spellings.Written:
    """Return the time of an epoch number, or the date that a number spells."""
    if isinstance(number, float) and number.is_integer():
        number = int(number)
    unit = _unit(number)
    if isinstance(number, int):
        if not _have_come(number, time.time()):
            _refuse_compact(number, unit)
        if unit:
            return number * 10**6 // EPOCH_UNITS[unit]
        if number // 10**4 in _YEARS:
            with suppress(UnreadableTimeError):
                return spellings.parse(str(number))
    elif unit:
        scale = 10**6 // EPOCH_UNITS[unit]
        whole = math.floor(number)
        return whole * scale + round((number - whole) * scale)
    advice = _DECLARE.format("epoch-s")
    raise UnreadableTimeError(f"this number does not show its unit; {advice}, or epoch-ms")


def by_arrival(value: object, arrived_us: int, format_1_until_us: int | None) -> int | None:
    """Read refused digits as a count since 1970 if their event's arrival says so, or return None.

    It does if those seconds had come by then, or if format 1 stored the event, which read them so.
    """
    if isinstance(value, str) and is_number(value.strip()):
        value = float(value)
    if not isinstance(value, int | float) or not (unit := _unit(value)):
        return None
    is_of_format_1 = format_1_until_us is not None and arrived_us <= format_1_until_us
    if is_of_format_1 or _have_come(int(value), arrived_us / 10**6):
        return int(value) * 10**6 // EPOCH_UNITS[unit]
    return None


def _have_come(number: int, now_s: float) -> bool:
    """Return whether ten digits are epoch seconds that are at most a day ahead.

    Every stream of epoch seconds brings such digits when their time comes. Before that they are more
    likely a date and an hour. The clock thus only ever ends a refusal, and never changes a reading.
    """
    return number in COMPACT["%Y%m%d%H"] and number <= now_s + spellings.DAY_US / 10**6


def _unit(number: float) -> str | None:
    for unit, per_second in EPOCH_UNITS.items():
        if EPOCH_S[0] * per_second <= number <= EPOCH_S[1] * per_second:
            return unit
    return None


def _refuse_compact(number: int, unit: str | None) -> None:
    for time_format, numbers in COMPACT.items():
        if number in numbers and _spells_time(str(number)):
            advice = _DECLARE.format(time_format)
            if unit:
                raise UnreadableTimeError(
                    f"these digits may be a date and a time, or count from 1970; {advice}, or {unit}"
                )
            raise UnreadableTimeError(f"these digits look like a date and a time; {advice}")


def _spells_time(digits: str) -> bool:
    try:
        datetime.fromisoformat(f"{digits[:8]}T{digits[8:14]}")
    except ValueError:
        return False
    return True
