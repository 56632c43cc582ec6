"""Decides which texts are times even where nothing asks for a time, as in a key.

The reader takes `20260301`, `2026.3.1` and `2026-060 12` when it is asked for a time, but these may
as well be ids or versions. It also passes over a remark, as in `2026-03-01T08:00Z web`. A text is
*evidently* a time only if the reader takes it, it has a mark that such ids lack, and it says nothing
but the time.

Keys are stored. So a change to the texts that are evident needs a migration of keys.
"""

import re
from collections.abc import Iterator

from headrace_dscl.times import spellings, zones
from headrace_dscl.times.errors import UnreadableTimeError

MARKS = ":/TWJFMASOND"
"""An evident time has one of these, unless it is a plain `2026-03-01`. Most are a month's initial."""
BEYOND_MICROSECONDS = r"(?::\d\d|[Tt ]\d{6})[.,]\d{6}(?P<digits>\d*[1-9])"
"""Finds the digits of a time that the reader drops."""
_YEARS = range(1900, 2100)
"""Without a time of day, `1234/5/6` is more likely a path."""
_is_plain_date = re.compile(r"\d{4}-\d\d-\d\d").fullmatch
_is_clear_offset = re.compile(r"[a-z].*|.\d\d.*|.*:.*", re.IGNORECASE).fullmatch


def is_evident(text: str) -> bool:
    """Return whether a text is evidently a time or a date, provided that the reader takes it."""
    if _is_plain_date(text):
        return True
    if not any(mark in text for mark in MARKS):
        return False
    parts = spellings.match(text)
    if parts is None:
        return False
    if not parts.get("hour"):
        return _is_whole_date(text, parts)
    offset = parts.get("offset") or "Z"
    # The end of 2026-03-01T08:10-1 may be a counter, and that of 2026-03-01T08-10 the minute.
    if not _is_clear_offset(offset) or (offset[0] == "-" and not parts["minute"]):
        return False
    return all(_remarks_are_zones(parts))


def _is_whole_date(text: str, parts: spellings.Parts) -> bool:
    if not parts.get("day") or parts.get("offset"):
        return False
    if parts.get("week") and text.count("-") < 2:
        return False
    return not parts.get("year") or int(parts["year"] or 0) in _YEARS


def _remarks_are_zones(parts: spellings.Parts) -> Iterator[bool]:
    """Yield for each thing that the reader may pass over whether it only names a zone."""
    if name := parts.get("name"):
        yield _is_zone(name)
    if comment := parts.get("comment"):
        yield comment.endswith(" Time") or _is_zone(comment)
    for tag in re.findall(r"\[!?(.*?)\]", parts.get("tags") or ""):
        yield tag.startswith("u-ca=") or _is_zone(tag)


def _is_zone(name: str) -> bool:
    if zones.is_abbreviation(name):
        return True
    try:
        zones.offset_at_us(name, 0)
    except UnreadableTimeError:
        return False
    return True
