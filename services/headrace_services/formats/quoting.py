"""What a CSV file's quotes say about its cells.

A CSV parser drops quotes. So before records are split, `with_marks` puts a noncharacter at the start
of each quoted cell that could be taken for a number or a boolean, and `without_marks` finds it again.
"""

import re
from enum import StrEnum
from functools import cache

import pyarrow.compute as pc

from headrace_engine.rows.tables import Column
from headrace_services.formats.byte_patterns import occurs
from headrace_services.formats.cell_patterns import count
from headrace_services.formats.dialect import MINUS_SIGNS

_MARK = "\ufdd0"
_SMALL_BYTES = 2**12
_MAY_NEED_MARK = r'"([^"0-9A-Za-z,;|\t\n]*[0-9][^":A-DF-Za-df-z]*|(?i:true|false))"'
"""In RE2, a quick test for a quoted cell that may be a number or a boolean."""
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
    if len(records) > _SMALL_BYTES and not occurs(_MAY_NEED_MARK, records):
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
    return re.compile(f'"(?=(?:{number}|(?i:true|false))"){at_cell_start}(?!{is_date})'.encode())


def without_marks(cells: Column, quoting: Quoting) -> tuple[Column, Column | None]:
    """Return the cells as they were meant, and a mask of those that had a mark, or None if none had."""
    if quoting in (Quoting.UNKNOWN, Quoting.ALL):
        return cells, None
    if quoting is Quoting.TEXT and count(pc.starts_with(cells, "'")):
        cells = pc.replace_substring_regex(cells, f"^'({ESCAPED_FORMULA})", r"\1")
    is_marked = pc.starts_with(cells, _MARK)
    if not count(is_marked):
        return cells, None
    return pc.utf8_ltrim(cells, _MARK), is_marked
