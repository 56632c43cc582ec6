"""Judges a CSV row that has words in all its columns of numbers or times, and data below it.

It may be a header whose names have all changed, or a record such as `Tromso,offline,calm`. Taking
one for the other puts values under the wrong names, so a row that shows neither is refused.
"""

import re

from headrace_dscl.values import show
from headrace_services.formats.cell_patterns import MISSING
from headrace_services.formats.declared import Declared
from headrace_services.formats.grammar import Row
from headrace_services.formats.header import Header, kinds_of
from headrace_services.formats.records import InputError

_STATE = re.compile(
    r"(?i)^(no|not|none|too|out of|below|above|bad|invalid|missing|unknown) "
    r"|^(error|err|fault|timeout)\W*\d*$"
    r"|^(off|on)(line)?$|^(ok|bad|fail(ed|ure)?|invalid|unknown|unavailable|missing|pending|tbd"
    r"|broken|idle|stopped|closed|calm|dry|trace|warm|cold|hot|overflow|inf(inity)?|true|false"
    r"|yes|no|(sub)?total|sum)$"
)
"""What a record says in place of a value."""
_COMMON = (
    "(id|key|name|label|code|type|kind|category|sensor|device|station|site|host"
    "|city|country|region|location|customer|user|product|item|value|reading|amount|price|count"
    "|quantity|qty|score|level|speed|temp|temperature|humidity|pressure|time|date|timestamp)"
)
_UNIT = r"[(\[][^\d].*[)\]]"
_NAME = re.compile(rf"(?i)(\w+_|{_COMMON} )?{_COMMON}( ?{_UNIT})?")
"""What columns are commonly called, such as `device`, `Sensor ID` or `Level (m)`."""
_PHRASE = re.compile(rf"(?i)\w+ {_COMMON}|\w[\w ]*{_UNIT}")
"""What may be a name, as `Wind Speed` and `Wind (m/s)` are, or a value: `Mexico City`, `Lund (SE)`."""


def may_be_header(row: Row, header: Header) -> bool:
    """Return whether a row with no data has a different word in each cell, and none for a state."""
    if not header.has_records or len(set(row.filled)) < max(row.used_width - 1, 2):
        return False
    words = _typed_cells(row, header)
    if len(set(words)) < len(header.typed) or any(word.lower() in MISSING for word in words):
        return False
    # A header may well have a column `total` or `error`, but then its other cells are names.
    return _has_names(row) or not any(map(_STATE.search, words))


def is_header(row: Row, following: Row, header: Header, declared: Declared) -> bool:
    """Judge a row that `may_be_header`. Raise `InputError` if it can be read in both ways."""
    words = _typed_cells(row, header)
    names = [header.names[index] for index in header.typed]
    if any(word in declared.types for word in words):
        return True
    has_sure_name = any(map(_NAME.fullmatch, row.filled))
    if (has_sure_name and _has_names(row)) or _kinds_change_places(following, header):
        return True
    if len(words) > 1 and ("time" in header.kinds or len(words) >= len(row.filled)):
        return True  # As a record it would have no time, or nothing at all that fits.
    if all(name in declared.types for name in names):
        return False
    if len(words) == 1 and not any(map(_may_be_name, row.filled)):
        return False  # One word among numbers is common, and nothing else speaks for a header.
    raise InputError(
        f"the row {show(','.join(row.cells))} may be a header with new names, or a record with "
        f'words in {", ".join(names)}; for a header, declare <field name="{words[0]}" type="…"/> '
        f'in its <stream>, and for a record, declare those columns, as type="json" to keep the words'
    )


def _typed_cells(row: Row, header: Header) -> list[str]:
    return [row.cells[index] for index in header.typed if index < len(row.cells)]


def _has_names(row: Row) -> bool:
    """Return whether most of a row's cells may be names of columns."""
    return sum(map(_may_be_name, row.filled)) * 2 > len(row.filled)


def _may_be_name(cell: str) -> bool:
    return bool(_NAME.fullmatch(cell) or (_PHRASE.fullmatch(cell) and not _STATE.search(cell)))


def _kinds_change_places(record: Row, header: Header) -> bool:
    """Return whether a record has data where there was text, and text where there was data."""
    kinds = zip(record.cells, header.kinds, kinds_of([record], len(header.kinds)), strict=False)
    changes = {(old == "text", new == "text") for cell, old, new in kinds if cell}
    return {(True, False), (False, True)} <= changes
