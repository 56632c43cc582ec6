"""Durations as people write them: `250ms`, `1h30m`, or ISO 8601."""

import re

from headrace_dscl.errors import InvalidError

_SECONDS = {"w": 604_800, "d": 86_400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_AMOUNT = r"\d{1,30}(?:\.\d{1,30})?"
_PART = re.compile(rf"({_AMOUNT})\s*(ms|[wdhms])\s*")
_ISO = re.compile(rf"p(?=.)((?:{_AMOUNT}[wd])*)(?:t((?:{_AMOUNT}[hms])+))?")
EPOCH_UNITS = {"epoch-s": 1, "epoch-ms": 10**3, "epoch-us": 10**6, "epoch-ns": 10**9}
COUNTED = (*EPOCH_UNITS, "spreadsheet")
"""The formats of times that are numbers. The last counts days from the end of 1899."""
EPOCH_S = 10**8, 7_300_000_000
"""From 1973 to 2201. A number is taken for a time in the one unit, if any, that puts it there."""
_CHARS_MAX = 100
_LONGEST_S = 100 * 366 * 86_400


def parse_duration(text: str) -> float:
    """Seconds. Months and years have no fixed length, so neither form has them."""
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
    for unit in ("d", "h", "m", "s"):
        if seconds and seconds % _SECONDS[unit] == 0:
            return f"{seconds / _SECONDS[unit]:.0f}{unit}"
    return f"{seconds * 1000:.10g}ms"
