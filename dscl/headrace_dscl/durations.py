"""Durations as people write them: `250ms`, `1h30m`, or ISO 8601."""

import re

from headrace_dscl.errors import InvalidError

_SECONDS = {"w": 604_800, "d": 86_400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_AMOUNT = r"\d{1,30}(?:\.\d{1,30})?"
_PART = re.compile(rf"({_AMOUNT})\s*(ms|[wdhms])\s*")
_ISO = re.compile(rf"p(?=.)((?:{_AMOUNT}[wd])*)(?:t((?:{_AMOUNT}[hms])+))?")
EPOCH_UNITS = {"epoch-s": 1, "epoch-ms": 10**3, "epoch-us": 10**6, "epoch-ns": 10**9}
COUNTED = (*EPOCH_UNITS, "spreadsheet")
"""The formats in which a time is a number. `spreadsheet` counts days from the end of 1899."""
EPOCH_S = 10**8, 7_300_000_000
"""The years 1973 to 2201, in epoch seconds. A number of unknown unit is read as a time in the one
unit, if any, that puts it in this range."""
_CHARS_MAX = 100
_LONGEST_S = 100 * 366 * 86_400


def parse_duration(text: str) -> float:
    """Return a duration in seconds. Months and years are refused, as they have no fixed length."""
    parts = text.strip()
    if iso := _ISO.fullmatch(parts.lower()):
        parts = iso[1] + (iso[2] or "")
    if not 0 < len(parts) <= _CHARS_MAX or _PART.sub("", parts):
        hint = "write it like 250ms, 5s, 1m, 2h, 7d or PT1H30M"
        raise InvalidError(f"{text!r} is not a duration", hint)
    seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in _PART.findall(parts))
    if seconds > _LONGEST_S:
        raise InvalidError(f"{text!r} is longer than a hundred years", "use a shorter duration")
    return seconds


def format_duration(seconds: float) -> str:
    """Write a duration in the largest unit that divides it, or else in milliseconds."""
    for unit in ("d", "h", "m", "s"):
        if seconds and seconds % _SECONDS[unit] == 0:
            return f"{seconds / _SECONDS[unit]:.0f}{unit}"
    return f"{seconds * 1000:.10g}ms"
