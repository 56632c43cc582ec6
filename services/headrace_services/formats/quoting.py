"""What a CSV file's quotes say about its cells.

A CSV parser drops quotes. So before records are split, `with_marks` puts a noncharacter at the start
of each quoted cell that could be taken for a number, a boolean or a missing value, and `without_marks`
finds it again.
"""

import re
from enum import StrEnum
from functools import cache

import pyarrow.compute as pc

from headrace_engine.rows.tables import Column
from headrace_services.formats.byte_patterns import occurs
from headrace_services.formats.cell_patterns import MISSING, count
from headrace_services.formats.dialect import MINUS_SIGNS

_MARK = "\ufdd0"
_SMALL_BYTES = 2**12
_MAY_NEED_MARK = r'"([^"0-9A-Za-z,;|\t\n]*[0-9][^":A-DF-Za-df-z]*|(?i:true|false))"'
"""In RE2, a quick test for a quoted cell that may be a number or a boolean."""
_LIKE_MISSING = f" *'?(?i:{'|'.join(re.escape(text) for text in MISSING if text)}) *| +"
"""A cell that would mean NULL if it were bare."""
ESCAPED_FORMULA = r"'*[=+\-@\t\r]"
"""The start of text to which our own output adds an apostrophe, lest a spreadsheet run it."""


class Quoting(StrEnum):
    """How a file uses quotes."""

    UNKNOWN = "unknown"
    """Nothing shows how it writes numbers, so its quotes mean nothing."""
    ALL = "all"
    """It quotes even numbers, so its quotes mean nothing."""
    SOME = "some"
    """It leaves numbers bare, so a quoted number is text, unless it needs quotes for a comma."""
    TEXT = "text"
    """It quotes all text and leaves numbers bare. Even `""` is text."""


def with_marks(records: bytes | bytearray, separator: str, quoting: Quoting) -> bytes | bytearray:
    """Mark the quoted cells that are text only by their quotes. All quotes must be closed."""
    if quoting in (Quoting.UNKNOWN, Quoting.ALL) or b'"' not in records:
        return records
    quick_test = _MAY_NEED_MARK
    if quoting is Quoting.TEXT:
        quick_test += f'|"({_LIKE_MISSING})"'
    if len(records) > _SMALL_BYTES and not occurs(quick_test, records):
        return records
    return _opening_quote(separator, quoting).sub(f'"{_MARK}'.encode(), records)


@cache
def _opening_quote(separator: str, quoting: Quoting) -> re.Pattern[bytes]:
    """Inside a cell, quotes come in pairs. So this cannot match there."""
    signs = "|".join(MINUS_SIGNS)
    comma = "," if quoting is Quoting.TEXT else ""
    spacing = "\u00a0\u202f\u2009’'" if quoting is Quoting.TEXT else ""
    number = f" *+(?:[-+]|{signs})?[.]?[0-9][-+0-9.eE{comma}{spacing}]*+ *+"
    sep = re.escape(separator)
    at_cell_start = f'(?:(?<![^{sep}\\n]")|(?<={sep} "))'
    # A date is a date even in quotes.
    is_date = "[0-9]++[-.][0-9]++[-.]"
    cell = f"{number}|(?i:true|false)"
    if quoting is Quoting.TEXT:
        cell += f'|(?!NAN")(?:{_LIKE_MISSING})'  # Campbell's loggers write "NAN" for no reading.
    return re.compile(f'"(?=(?:{cell})"){at_cell_start}(?!{is_date})'.encode())


def without_marks(cells: Column, quoting: Quoting) -> tuple[Column, Column | None]:
    """Return the cells as they were meant, and a mask of those that quotes make text, if any."""
    if quoting in (Quoting.UNKNOWN, Quoting.ALL):
        return cells, None
    is_text = pc.starts_with(cells, _MARK)
    if count(is_text):
        cells = pc.utf8_ltrim(cells, _MARK)
    if quoting is Quoting.TEXT:
        is_text = pc.or_(is_text, pc.equal(cells, ""))  # A bare empty cell is NULL by now.
        if count(pc.starts_with(cells, "'")):
            cells = pc.replace_substring_regex(cells, f"^'({ESCAPED_FORMULA})", r"\1")
    return cells, is_text if count(is_text) else None
