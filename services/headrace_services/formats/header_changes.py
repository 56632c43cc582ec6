"""Tells a further header in a CSV input, and the title above it, from a record.

A record may hold words where its neighbours hold numbers, so a word alone proves nothing. A row is a
header if it has no number or time, and repeats names of a header or begins a table of another width.
If only its words tell it from a record, `new_names.py` weighs the rows around it.
"""

import re
from enum import Enum, auto

from headrace_services.formats.cell_patterns import MISSING
from headrace_services.formats.cells import looks_like_data
from headrace_services.formats.grammar import Row
from headrace_services.formats.header import ANNOTATION, TOA5, Header, is_annotation, stem
from headrace_services.formats.units import may_be_units

_WORD_START = r'[^0-9 "{sep}\r\n+.\xe2-]|\xe2[^\x88]|[-+.][^0-9{sep}\n]|[0-9]+[A-Za-z_]'
"""The bytes that a name may begin with. The Unicode minus starts with E2 88."""
_NAME_START = re.compile(_WORD_START.format(sep="").encode())
_FAILED_NUMBER = re.compile(r"\W*\d[\W\d]*|[-+]?(?i:inf|infinity)|#[A-Z/0]+[!?]")
"""Digits with signs and no letter, as in `<0.5`, a float's infinity, or a spreadsheet's error."""
_PATTERN_NAMES_MAX = 50
_PATTERN_NAME_CHARS_MAX = 200


class Verdict(Enum):
    """What a row's own cells say about it."""

    HEADER = auto()
    HEADER_IF_FOLLOWED = auto()
    """It is a header if `is_followed` by a record that fits it."""
    NEW_NAMES = auto()
    """It is a header with new names, or a record with words in place of its numbers and times."""
    OTHER = auto()


def suspects(header: Header, separator: str) -> str:
    """Return an RE2 pattern for the lines that could be a header or a title.

    It passes over nearly all records, so that only a few lines need a closer look.
    """
    sep = re.escape(separator)
    rest = rf"[^{sep}\n]*"
    padding = f'[{" " if separator != " " else ""}"]*'
    cell_end = rf"{padding}({sep}|\r|$)"
    starts = _any_of([*header.cells[:1], *(first for first, _ in header.titles), TOA5])
    known_start = f"\ufeff|{padding}({starts}|{ANNOTATION}){cell_end}"
    if not header.typed:
        known_name = f"({rest}{sep}){{0,2}}{padding}({_any_of([*header.cells, TOA5])}){cell_end}"
        return f"(?m)^({known_start}|{known_name})"

    word = f"{padding}({_WORD_START.format(sep=sep)}){rest}"
    word_or_blank = f"({word}|{padding}-?)"
    first_typed = header.typed[0]
    if (
        0 < first_typed < _PATTERN_NAMES_MAX
    ):  # A record often has a blank there, and a header never.
        short = f"{word}({sep}{word_or_blank}){{0,{first_typed - 1}}}"
        words = f"({word_or_blank}{sep}){{{first_typed}}}{word}({sep}{word_or_blank})*|{short}"
    else:
        words = f"({padding}{sep})*{word}({sep}{word_or_blank})*"
    return rf"(?m)^({known_start}|({words})\r?$)"


def lacks_value(header: Header, separator: str) -> str:
    """Return an RE2 pattern for the records that are suspects only as a value is marked as missing."""
    sep = re.escape(separator)
    before = min([*header.typed, _PATTERN_NAMES_MAX])
    return rf"^([^{sep}]*{sep}){{{before}}}(NA|N/A|NaN|nan|NULL|null|None)({sep}|\r|\n)"


def _any_of(names: list[str]) -> str:
    """Return a pattern of bounded size for any of the first names."""
    short = [name for name in names if 0 < len(name) <= _PATTERN_NAME_CHARS_MAX]
    return "|".join(map(re.escape, short[:_PATTERN_NAMES_MAX]))


def judge(row: Row, header: Header, missing: tuple[str, ...]) -> Verdict:
    """Judge a row under a header. `missing` has the stream's own marks for a missing value."""
    typed = header.typed
    if row.filled == [cell for cell in header.cells if cell]:
        return Verdict.HEADER if len(row.filled) > 1 or typed else Verdict.OTHER
    if row.has_data:
        return Verdict.HEADER if _has_other_numbers_for_names(row, header) else Verdict.OTHER
    if len(set(row.filled)) * 2 <= len(row.filled):
        return Verdict.OTHER

    stems = set(map(stem, row.filled))
    names = set(map(stem, header.cells)) - {""}
    known = len(stems.intersection(header.known_names))
    if known > 1 and (typed or names <= stems or known * 2 > len(row.filled)):
        return Verdict.HEADER
    if not all(row.cells[1 : row.used_width]):
        return Verdict.OTHER
    if not typed:
        is_joined = row.has_byte_order_mark and len(row.filled) >= header.width_min
        return Verdict.HEADER if is_joined else Verdict.OTHER
    if len(row.filled) == 1 < len(header.names):
        is_narrowed = known and len(row.cells) == 1
        return Verdict.HEADER_IF_FOLLOWED if is_narrowed else Verdict.OTHER
    if not header.has_room_for(row.cells):
        has_own_name = any(stem(cell) == stem(name) for cell, name in _typed_cells(row, header))
        return Verdict.HEADER if has_own_name else Verdict.HEADER_IF_FOLLOWED
    return Verdict.NEW_NAMES if _may_be_names(row, header, missing) else Verdict.OTHER


def is_followed(row: Row, following: Row) -> bool:
    """Return whether the next row is a record, or the units, of a table with `row` as its header."""
    return len(following.cells) == len(row.cells) and (
        following.has_data or may_be_units(following)
    )


def may_be_title(row: Row, header: Header) -> bool:
    """Return whether a row is left out if a header follows. A record, even a torn one, is not."""
    first = row.cells[0]
    if is_annotation(row) or is_known_title(row, header):
        return True
    fits = header.has_room_for(row.cells)
    if first.startswith(("#", "sep=")) and not fits:
        return True
    if row.has_data or not first:
        return False
    if header.kinds[:1] == ("text",):
        return not fits and " " in first
    return not fits or len(row.filled) * 2 <= len(row.cells)


def _may_be_names(row: Row, header: Header, missing: tuple[str, ...]) -> bool:
    """Return whether a row's cells are different words, with one for each number or time."""
    words = [cell for cell, _ in _typed_cells(row, header)]
    if len(words) < len(header.typed) or len(set(row.filled)) < max(len(row.filled), 2):
        return False
    if any(word.lower() in MISSING or word in missing for word in words):
        return False
    if any(map(_FAILED_NUMBER.fullmatch, words)):
        return False
    return all(_NAME_START.match(cell.encode()) for cell in row.filled)


def _typed_cells(row: Row, header: Header) -> list[tuple[str, str]]:
    """Return each cell in a column of numbers or times, with the name of that column."""
    columns = zip(row.cells, header.names, header.kinds, strict=False)
    return [(cell, name) for cell, name, kind in columns if kind != "text"]


def is_known_title(row: Row, header: Header) -> bool:
    """Return whether a row is like a line of the header's title."""
    return (row.cells[0], len(row.filled)) in header.titles


def _has_other_numbers_for_names(row: Row, header: Header) -> bool:
    """Return whether a row is like a header such as `country,2020,2021`, but for its numbers."""
    words = [cell for cell in header.cells if not looks_like_data(cell)]
    has_numbers = len(words) < len(header.cells)
    return has_numbers and all(words) and row.cells[: len(words)] == words != []
