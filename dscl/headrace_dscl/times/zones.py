"""Turns the zone that a text names, or else its stream's zone, into an offset from UTC."""

import re
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo

from headrace_dscl.times.errors import UnreadableTimeError
from headrace_dscl.times.spellings import Zone

_HOURS = {
    "Z": 0, "UT": 0, "UTC": 0, "GMT": 0,
    "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "MET": 1, "MEST": 2, "MEZ": 1, "MESZ": 2,
    "EET": 2, "EEST": 3, "WAT": 1, "CAT": 2, "SAST": 2, "EAT": 3, "IDT": 3,
    "PKT": 5, "NPT": 5.75, "ICT": 7, "WIB": 7, "WITA": 8, "WIT": 9,
    "HKT": 8, "SGT": 8, "MYT": 8, "PHT": 8, "JST": 9, "KST": 9, "CHST": 10,
    "AWST": 8, "ACST": 9.5, "ACDT": 10.5, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13,
    "BRT": -3, "BRST": -2, "ART": -3, "NST": -3.5, "NDT": -2.5, "ADT": -3,
    "EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7,
    "AKST": -9, "AKDT": -8, "HST": -10, "HDT": -9,
}  # fmt: skip
"""The abbreviations that have one meaning in practice."""
_PLACES = {"MSK": "Europe/Moscow"}
"""The abbreviations of one place, whose offset has changed."""
AMBIGUOUS = {
    "BST": "Britain or Bangladesh",
    "IST": "India, Ireland or Israel",
    "CST": "North America, China or Cuba",
    "AST": "Atlantic Canada or Arabia",
    "GST": "the Gulf or South Georgia",
    "SST": "Samoa or Singapore",
    "AMT": "the Amazon or Armenia",
    "ACT": "Acre or Australia",
    "ECT": "Ecuador or Central Europe",
}
_OFFSET = re.compile(r"([+-])(\d\d?)(?::?(\d\d)(?::?(\d\d))?)?")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_MINUTE_US = 60_000_000
_SAFE_MINUTES = -1_035_000_000, 4_223_000_000
"""The years 2 to 9999, with a margin for `datetime` to add an offset or half a year."""


def offset_us(written: Zone, clock_us: int, stream_zone: str = "") -> int:
    """Return the offset of a clock time. A written offset comes first, and the stream's zone last."""
    tagged, is_critical = _tagged_zone(written.tags)
    if written.offset:
        offset = _numeric_us(written.offset)
        # RFC 9557: Z says nothing of the local offset, so no zone contradicts it.
        is_checked = is_critical and written.offset.upper() != "Z"
        if is_checked and offset != offset_at_us(tagged, clock_us - offset):
            raise UnreadableTimeError(f"its offset is not that of {tagged} at that time")
        return offset
    if written.name and "/" not in written.name:
        return _abbreviated_us(written.name.upper(), clock_us, tagged or stream_zone)
    zone = written.name or tagged or stream_zone
    return clock_offset_us(zone, clock_us) if zone else 0


def offset_at_us(zone: str, time_us: int) -> int:
    """Return a zone's offset at a time."""
    if zone.startswith(("+", "-")):
        return _numeric_us(zone)
    return _offset_of(_minute(time_us).astimezone(_zone_named(zone)))


def clock_offset_us(zone: str, clock_us: int) -> int:
    """Return a zone's offset when its clocks show a time.

    Where they skip or repeat that time, the lesser offset counts, as in DuckDB and PostgreSQL.
    """
    if zone.startswith(("+", "-")):
        return _numeric_us(zone)
    clock = _minute(clock_us).replace(tzinfo=_zone_named(zone))
    return min(_offset_of(clock), _offset_of(clock.replace(fold=1)))


def is_abbreviation(name: str) -> bool:
    return any(name.upper() in known for known in (_HOURS, _PLACES, AMBIGUOUS))


def with_offsets(text: str) -> str:
    """Replace each known abbreviation in a text, as in GMT-0800 for PST. Raise if it is ambiguous."""

    def replace(word: re.Match[str]) -> str:
        name = word[0].upper()
        if name not in AMBIGUOUS and not _HOURS.get(name):
            return word[0]
        minutes = _abbreviated_us(name, 0, "") // _MINUTE_US
        return f"GMT{'-' if minutes < 0 else '+'}{abs(minutes) // 60:02}{abs(minutes) % 60:02}"

    return re.sub(r"(?<![\w/])[A-Za-z]{3,4}(?![\w/])", replace, text)


def _abbreviated_us(name: str, clock_us: int, zone: str) -> int:
    """Return an abbreviation's offset: as `zone` uses it in that year, or else its one meaning."""
    if zone and not zone.startswith(("+", "-")):
        clock = _minute(clock_us).replace(tzinfo=_zone_named(zone))
        seasons = (clock.replace(month=month, day=15) for month in (1, 7))
        for candidate in clock, clock.replace(fold=1), *seasons:
            if (candidate.tzname() or "").upper() == name:
                return _offset_of(candidate)
    if name in _HOURS:
        return round(_HOURS[name] * 60) * _MINUTE_US
    if name in _PLACES:
        return clock_offset_us(_PLACES[name], clock_us)
    advice = 'write an offset, or give its <stream> a timezone="…" that uses this abbreviation'
    if name in AMBIGUOUS:
        raise UnreadableTimeError(f"{name} may be the time of {AMBIGUOUS[name]}; {advice}")
    raise UnreadableTimeError(f"{name} is not a known zone; {advice}")


def _tagged_zone(tags: str) -> tuple[str, bool]:
    """Return the zone among the suffixes of RFC 9557, and whether it is marked as critical."""
    found = "", False
    for tag in tags[1:-1].split("][") if tags else ():
        content = tag.removeprefix("!")
        if "=" not in content:
            found = content, tag != content
        elif tag != content and content not in ("u-ca=iso8601", "u-ca=gregory"):
            raise UnreadableTimeError(f"its suffix [{tag}] is critical, and not understood")
    return found


@lru_cache(256)
def _numeric_us(offset: str) -> int:
    signed = offset.upper().lstrip("GMTUCZ") or "+00"
    found = _OFFSET.fullmatch(signed)
    if found:
        hours, minutes, seconds = (int(part or 0) for part in found.groups()[1:])
        if hours < 24 and minutes < 60 and seconds < 60:
            size_us = ((hours * 60 + minutes) * 60 + seconds) * 1_000_000
            return -size_us if found[1] == "-" else size_us
    raise UnreadableTimeError(f"{offset} is no offset from UTC")


def _zone_named(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except KeyError, ValueError, OSError:
        raise UnreadableTimeError(f"no time zone is named {name!r}") from None


def _minute(time_us: int) -> datetime:
    """Return the minute of a time. Offsets are looked up by the minute, so that columns can be too."""
    minutes = min(max(time_us // _MINUTE_US, _SAFE_MINUTES[0]), _SAFE_MINUTES[1])
    return _EPOCH + timedelta(minutes=minutes)


def _offset_of(moment: datetime) -> int:
    return (moment.utcoffset() or timedelta()) // _MICROSECOND
