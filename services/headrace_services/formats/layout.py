"""The layout of a CSV file: its separator, its header, and where its records end.

`CsvLayout` infers these from the first 200 records, unless a document declares them. The separator is the
candidate under which most records have the same number of cells. The header is the first row that is
wide enough to name the columns, and any text above it is a title. Where the sample leaves real doubt,
an `InputError` names the attribute that settles it.

`Grammar` finds the records in some bytes, given the separator. A record may span lines inside quotes.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

from headrace_services.formats.byte_source import RECORD_BYTES_MAX
from headrace_services.formats.cells import looks_like_data
from headrace_services.formats.declared import Declared
from headrace_services.formats.dialect import YEAR_LAST, CsvDialect
from headrace_services.formats.records import FIELDS_MAX, InputError

_SEPARATORS = "\t;|,"
"""The candidates. A tie goes to the earlier, and a file of one column gets the last."""
_SAMPLE_RECORDS = 200
_TITLE_CHARS_MAX = 200
_SEPARATOR_LINE = re.compile(rb'"?sep=(.)"?\r?\n', re.IGNORECASE)
"""The first line by which a file tells Excel its separator."""
_COMMENTS = re.compile(
    rb"(?:# [^\n]*\n)+(?=[^\n0-9]*[A-Za-z])(?![^\n]*(?:^|[,;\t|])[-+]?[0-9])(?![-+0-9])"
)
"""Lines like `# this` above a line of names."""
_COUNTER_NAME = re.compile(
    r"(.*[ _.-])?(id|i|n|no|nr|num|number|index|idx|row|seq|step|t|#)\.?|.*[a-z]I[dD]",
    re.IGNORECASE,
)
"""The name of a column that may well count the rows."""
csv.field_size_limit(max(csv.field_size_limit(), RECORD_BYTES_MAX))


class Malformed(StrEnum):
    """Why a record cannot be split into cells. Each value is the reason in its dead letter."""

    OPEN_QUOTE = "a quote is not closed"
    NOT_UTF_8 = 'not UTF-8 text; save the file as "CSV UTF-8"'
    STRAY_CARRIAGE_RETURN = "a carriage return stands outside quotes"


class Grammar:
    """Finds records and cells under one separator. As in RFC 4180, only a cell's start opens a quote."""

    def __init__(self, separator: str, is_spaced: bool = False) -> None:
        """If `is_spaced`, a space follows each separator, and is no part of the next cell."""
        self.separator = separator
        self.is_spaced = is_spaced
        sep = re.escape(separator).encode()
        after_space = rb"|(?<=%b )" % sep if is_spaced else b""
        cell_start = rb"(?:(?<![^%b\n])%b)" % (sep, after_space)
        quoted = rb'%b"(?:[^"]++|"")*+"' % cell_start
        stray_quote = rb'(?!%b)"' % cell_start
        record = rb'(?:[^"\n]++|%b(?=[%b\r\n]|\Z)|%b)*+(?:\n|\Z)' % (quoted, sep, stray_quote)
        self._valid_records = re.compile(rb"(?:%b)*+" % record)
        # A quote that nothing closes properly spoils its own line, and no other.
        self._record_or_line = re.compile(rb"(%b)|[^\n]*+\n?" % record)
        self._unfinished_record = re.compile(
            rb'(?:[^"\n]++|%b|%b)*+"(?:[^"]++|"")*+\Z' % (quoted, stray_quote)
        )

    def suits_arrow(self, data: bytes) -> bool:
        """Return whether Arrow, which forgives more and skips no spaces, would find the same cells."""
        if b"\r" in data and data.count(b"\r") != data.count(b"\r\n"):
            return False
        if b'"' not in data:
            return True
        return not self.is_spaced and bool(self._valid_records.fullmatch(data))

    def whole_size(self, data: bytearray) -> int:
        """Return how many bytes at the start of the data are whole records, valid or not."""
        stop = data.rfind(b"\n") + 1
        if b'"' not in data:
            return stop
        start = 0
        while True:
            valid = self._valid_records.match(data, start, stop)
            if not valid or valid.end() >= stop:
                return stop
            # Later bytes may yet close the next record's quote. If not, that line is malformed.
            is_unfinished = self._unfinished_record.match(data, valid.end(), stop)
            if is_unfinished and stop - valid.end() < RECORD_BYTES_MAX // 4:
                return valid.end()
            start = data.index(b"\n", valid.end()) + 1

    def records(self, data: bytes) -> Iterator[tuple[bytes, list[str] | Malformed]]:
        """Yield each record's bytes, with its cells or else the reason why it has none."""
        for match in self._record_or_line.finditer(data):
            if match[0]:
                yield match[0], self._cells(match[0], is_valid=bool(match[1]))

    def _cells(self, record: bytes, is_valid: bool) -> list[str] | Malformed:
        try:
            text = record.decode()
        except UnicodeDecodeError:
            return Malformed.NOT_UTF_8
        if not is_valid:
            return Malformed.OPEN_QUOTE
        rows = csv.reader([text], delimiter=self.separator, skipinitialspace=self.is_spaced)
        try:
            return next(rows)
        except csv.Error:
            return Malformed.STRAY_CARRIAGE_RETURN


class _Row(NamedTuple):
    """A sampled record that is not blank."""

    end: int
    """The offset of the record's end, from the start of the sample."""
    cells: list[str]


class CsvLayout:
    """The structure of one CSV input, inferred from its first records."""

    def __init__(self, head: bytes, start: int, declared: Declared) -> None:
        """`start` is where the text begins in `head`. Raises `InputError` if the layout is in doubt."""
        start, stated_separator = _skip_preamble(head, start, declared.skip)
        candidates = declared.separator or stated_separator or _SEPARATORS
        self.grammar = _infer_grammar(head[start:], candidates)
        separator = self.grammar.separator

        rows = _sample(head[start:], self.grammar)
        cells = [cell for row in rows for cell in row.cells]
        self.dialect = CsvDialect.from_cells(cells, separator)
        self.has_dates = any(re.match(YEAR_LAST, cell.strip()) for cell in cells)
        """Whether the sample has a date with the year last, for which the dialect needs an order."""

        self.names: list[str] = []
        """The names of the columns, all different. It is empty if the input has no record."""
        self.unnamed: set[str] = set()
        """The names that were made up for columns whose header cell is blank."""
        self.title = ""
        """The text above the header."""
        self.start = len(head)
        """The offset in bytes of the first record after the header."""
        self.lines = 0
        """How many lines come before `start`."""
        if not rows:
            return

        header = rows[0] if declared.skip is not None else _find_header(rows, separator)
        records = [row.cells for row in rows if row.end > header.end]
        self._name_columns(_completed_header(header.cells, records, declared.unnamed))
        self.start = start + header.end
        self.lines = head.count(b"\n", 0, self.start)
        above = [cell for row in rows if row.end < header.end for cell in row.cells if cell]
        self.title = " ".join(above)[:_TITLE_CHARS_MAX]

    def _name_columns(self, header: list[str]) -> None:
        """Name each column. A blank or repeated name gets the column's number."""
        if len(header) > FIELDS_MAX:
            raise InputError(f"it has over {FIELDS_MAX} columns")
        taken = {cell.strip() for cell in header}
        for number, cell in enumerate(header, 1):
            name = cell.strip()
            if not name or name in self.names:
                name = f"{name or 'column'}_{number}"
                while name in taken:
                    name += "_"
            if not cell.strip():
                self.unnamed.add(name)
            self.names.append(name)


def _skip_preamble(head: bytes, start: int, skip: int | None) -> tuple[int, str]:
    """Pass over `skip` lines, or if that is None, over a `sep=` line and comments.

    Return the offset that follows, and the separator that a `sep=` line states, or "".
    """
    stated = _SEPARATOR_LINE.match(head[start : start + 10])
    if skip is None:
        if stated:
            start += stated.end()
        if comments := _COMMENTS.match(head, start):
            start = comments.end()
    else:
        for _ in range(skip):
            start = head.find(b"\n", start) + 1 or len(head)
    return start, stated[1].decode("latin-1") if stated else ""


def _infer_grammar(data: bytes, candidates: str) -> Grammar:
    """Choose among the candidate separators, and see whether a space follows the chosen one."""
    samples = {separator: _sample(data, Grammar(separator)) for separator in candidates}
    separator = max(candidates, key=lambda candidate: _regularity(samples[candidate]))
    if not _regularity(samples[separator]):
        separator = candidates[-1]
    has_space = [cell[0] == " " for row in samples[separator] for cell in row.cells[1:] if cell]
    is_spaced = bool(has_space) and has_space[0] and sum(has_space) * 2 > len(has_space)
    return Grammar(separator, is_spaced)


def _sample(data: bytes, grammar: Grammar) -> list[_Row]:
    """Return the first records that are neither blank nor malformed."""
    rows: list[_Row] = []
    end = 0
    for original, cells in grammar.records(data):
        end += len(original)
        if isinstance(cells, Malformed):
            if not rows and cells is Malformed.NOT_UTF_8:
                raise InputError("its first line is not UTF-8 text; save it as UTF-8")
        elif any(map(str.strip, cells)):
            rows.append(_Row(end, cells))
        if len(rows) == _SAMPLE_RECORDS:
            break
    return rows


def _usual_width(rows: list[_Row]) -> tuple[int, int]:
    """Return the most common number of cells, and how many rows have it. Later rows win a tie."""
    if not rows:
        return 0, 0
    return Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0]


def _regularity(rows: list[_Row]) -> float:
    """Return the share of rows that have the usual width, or 0 if that width is a single cell."""
    width, count = _usual_width(rows)
    return count / len(rows) if width > 1 else 0.0


def _filled_count(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _used_width(cells: list[str]) -> int:
    """Return the number of cells up to the last that is not blank."""
    return max(number for number, cell in enumerate(cells, 1) if cell.strip())


def _has_data(row: _Row) -> bool:
    return any(map(looks_like_data, row.cells))


def _find_header(rows: list[_Row], separator: str) -> _Row:
    """Return the first row that is wide enough to name the columns, if it does look like names."""
    usual_width, _ = _usual_width(rows)
    columns = max(_used_width(row.cells) for row in rows if len(row.cells) == usual_width)
    for index, row in enumerate(rows):
        if _is_wide_enough(rows, index, columns):
            if _is_doubtful_header(rows, index):
                break
            return row
    raise InputError(
        f"it has no header that names all {columns} columns (with {separator!r} as the separator); "
        "put a line of names first, and quote cells that hold the separator; "
        'or give its <stream> separator="…" or skip="…"'
    )


def _is_wide_enough(rows: list[_Row], index: int, columns: int) -> bool:
    """Return whether a row could name so many columns. A title fills few cells, from the left."""
    cells = rows[index].cells
    filled = _filled_count(cells)
    if len(cells) >= columns:
        return filled * 2 > columns or _used_width(cells) == columns
    # A header may leave the first column, an index, unnamed.
    is_one_short = len(cells) == filled == columns - 1 and filled > 1
    return is_one_short and index + 1 < len(rows) and _has_data(rows[index + 1])


def _is_doubtful_header(rows: list[_Row], index: int) -> bool:
    """Return whether a row that is wide enough may be a record rather than the header."""
    cells = rows[index].cells
    data_count = sum(map(looks_like_data, cells))
    if index == 0:
        return data_count == _filled_count(cells)
    if data_count:
        return True
    # Over nothing but text, the short line above may as well be the header of ragged records.
    above = rows[index - 1].cells
    could_be_names = _filled_count(above) == len(above) and " " not in above[0].strip()
    return could_be_names and not any(map(_has_data, rows[index + 1 :]))


def _completed_header(header: list[str], records: list[list[str]], unnamed: str) -> list[str]:
    """If most records have one cell more than the header, add a blank for the unnamed column.

    `unnamed` is the declared position of that column: "first", "last", or "".
    """
    longer = [cells for cells in records if len(cells) == len(header) + 1]
    if len(longer) * 2 <= len(records):
        return header
    if unnamed:
        return [*header, ""] if unnamed == "last" else ["", *header]
    if not any(cells[-1].strip() for cells in longer):
        return header  # The records merely end with a separator.

    # R and pandas write the rows' numbers under no name.
    firsts = [cells[0].strip() for cells in longer]
    base = int(firsts[0]) if re.fullmatch("[0-9]{1,9}", firsts[0]) else 0
    is_numbered = len(firsts) > 1 and firsts == [str(base + n) for n in range(len(firsts))]
    if is_numbered and not _COUNTER_NAME.fullmatch(header[0].strip()):
        return ["", *header]
    raise InputError(
        f"its header has {len(header)} names, and its records {len(header) + 1} cells; "
        "quote cells that hold the separator, "
        'or give its <stream> unnamed="first" or unnamed="last" for the column without a name'
    )
