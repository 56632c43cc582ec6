"""Tells a further header in a CSV input, and the title above it, from a record.

A record may hold words where its neighbours hold numbers, so a word alone proves nothing. A row is a
header if it has no number or time, and repeats names of the header in force, begins a table of another
shape, or has new names throughout. Only the header in force and the next few rows count, so the
verdict is the same wherever the input is cut into chunks.
"""

import re
from enum import Enum, auto

from headrace_services.formats import new_names
from headrace_services.formats.cell_patterns import MISSING
from headrace_services.formats.cells import looks_like_data
from headrace_services.formats.grammar import Row
from headrace_services.formats.header import ANNOTATION, TOA5, Header, is_annotation
from headrace_services.formats.units import may_be_units

_TIME_NAME = re.compile(
    "(event|sample|log|local|utc)?(time|date|ts|timestamp|datetime|zeit|datum)(utc|local)?"
)
_ABBREVIATION_MIN = 3
_PATTERN_NAMES_MAX = 50
_PATTERN_NAME_CHARS_MAX = 200


class Verdict(Enum):
    """What a row's own cells say about it."""

    HEADER = auto()
    HEADER_IF_FOLLOWED = auto()
    """It is a header if `is_followed` by a record that fits it."""
    NEW_NAMES_IF_FOLLOWED = auto()
    """If it `is_followed` so, `new_names.is_header` decides."""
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
    known_start = f"(\ufeff)?{padding}({starts}|{ANNOTATION}){cell_end}"
    if not header.typed:
        known_name = f"({rest}{sep}){{0,2}}{padding}({_any_of([*header.cells, TOA5])}){cell_end}"
        return f"(?m)^({known_start}|{known_name})"

    # The Unicode minus starts with the bytes E2 88.
    word_start = rf'[^0-9 "{sep}\r\n+.\xe2-]|\xe2[^\x88]|[-+.][^0-9{sep}\n]|[0-9]+[A-Za-z_]'
    word = f"{padding}({word_start}){rest}"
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


def judge(row: Row, header: Header, has_title: bool) -> Verdict:
    """Judge a row under a header. If it `has_title`, that header's title is repeated above it."""
    typed = header.typed
    if row.filled == [cell for cell in header.cells if cell]:
        return Verdict.HEADER if len(row.filled) > 1 or typed else Verdict.OTHER
    if row.has_data:
        return Verdict.HEADER if _has_other_numbers_for_names(row, header) else Verdict.OTHER
    if len(set(row.filled)) * 2 <= len(row.filled):
        return Verdict.OTHER

    names = {_stem(cell) for cell in header.cells} - {""}
    known = len({_stem(cell) for cell in row.filled} & names)
    if known > 1 and (typed or known == len(names) or known * 2 > len(row.filled)):
        return Verdict.HEADER
    if not (typed and all(row.cells[1 : row.used_width])):
        return Verdict.OTHER
    if len(row.filled) == 1 < len(header.names):
        is_narrowed = known and len(row.cells) == 1
        return Verdict.HEADER_IF_FOLLOWED if is_narrowed else Verdict.OTHER
    if _is_renamed(row, header, names):
        return Verdict.HEADER
    if not header.has_room_for(row.cells) or (has_title and is_doubtful(row, header)):
        return Verdict.HEADER_IF_FOLLOWED
    return Verdict.NEW_NAMES_IF_FOLLOWED if new_names.may_be_header(row, header) else Verdict.OTHER


def is_followed(row: Row, following: Row) -> bool:
    """Return whether the next row is a record, or the units, of a table with `row` as its header."""
    return len(following.cells) == len(row.cells) and (
        following.has_data or may_be_units(following)
    )


def is_doubtful(row: Row, header: Header) -> bool:
    """Return whether a row has a different word in each of several columns of numbers or times."""
    cells = [cell for cell, kind in zip(row.cells, header.kinds, strict=False) if kind != "text"]
    words = {cell for cell in cells if cell.lower() not in MISSING}
    return len(words) == len(cells) > 1 and not row.has_data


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


def _is_renamed(row: Row, header: Header, names: set[str]) -> bool:
    """Return whether a row of words keeps so much of the header that it can be no record."""
    has_name = False
    has_abbreviation = False
    for cell, name, kind in zip(row.cells, header.names, header.kinds, strict=False):
        stem = _stem(cell)
        has_name |= stem in names
        if kind == "text":
            continue
        if stem in names and stem == _stem(name):
            return True
        if kind == "time" and _TIME_NAME.fullmatch(stem):
            return True
        if stem not in names and " " not in cell:
            has_abbreviation |= _is_abbreviation(stem, _stem(name))
    return has_name and has_abbreviation


def is_known_title(row: Row, header: Header) -> bool:
    """Return whether a row is like a line of the header's title."""
    return (row.cells[0], len(row.filled)) in header.titles


def _has_other_numbers_for_names(row: Row, header: Header) -> bool:
    """Return whether a row is like a header such as `country,2020,2021`, but for its numbers."""
    words = [cell for cell in header.cells if not looks_like_data(cell)]
    has_numbers = len(words) < len(header.cells)
    return has_numbers and all(words) and row.cells[: len(words)] == words != []


def _stem(name: str) -> str:
    """Return a name without letter case, punctuation or a unit in brackets."""
    return re.sub(r"(?<=.)[(\[].*|[\W_]", "", name).casefold()


def _is_abbreviation(one: str, other: str) -> bool:
    short, long = sorted((one, other), key=len)
    return len(short) >= _ABBREVIATION_MIN and long.startswith(short)
