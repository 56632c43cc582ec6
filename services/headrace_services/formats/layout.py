"""The layout of a CSV file: its separator, and its first header.

`CsvLayout` infers these from the first 200 records, unless a document declares them. The separator is the
candidate under which most records have the same number of cells. The header is the first row that is
wide enough to name the columns, and any text above it is a title. Where the sample leaves real doubt,
an `InputError` names the attribute that settles it. Further headers are left to `sections.py`.
"""

import re
from collections import Counter
from itertools import dropwhile, takewhile

from msgspec.structs import replace

from headrace_services.formats.cell_patterns import MISSING, TOTAL
from headrace_services.formats.cells import looks_like_data
from headrace_services.formats.declared import Declared
from headrace_services.formats.dialect import YEAR_LAST, CsvDialect
from headrace_services.formats.grammar import Grammar, Malformed, Row
from headrace_services.formats.header import Header, is_annotation, kinds_of, quoting_of
from headrace_services.formats.records import InputError
from headrace_services.formats.text_encoding import NOT_UTF_8

_SEPARATORS = "\t;|,"
"""The candidates. A tie goes to the earlier, and a file of one column gets the last."""
_SAMPLE_RECORDS = 200
_TYPED_RECORDS = 20
"""So many records show what each column holds."""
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


class CsvLayout:
    """The structure of one CSV input, inferred from its first records."""

    def __init__(self, head: bytes, start: int, declared: Declared) -> None:
        """`start` is where the text begins in `head`. Raises `InputError` if the layout is in doubt."""
        text_start = start
        start, stated_separator = _skip_preamble(head, start, declared.skip)
        candidates = declared.separator or stated_separator or _SEPARATORS
        self.grammar = _infer_grammar(head[start:], candidates)
        separator = self.grammar.separator

        rows = _sample(head, start, self.grammar)
        cells = [cell for row in rows for cell in row.cells]
        self.dialect = CsvDialect.from_cells(cells, separator)
        self.has_dates = any(re.match(YEAR_LAST, cell) for cell in cells)
        """Whether the sample has a date with the year last, for which the dialect needs an order."""

        self.header = Header()
        """The first header. It has no names if the input has no record."""
        self.title = ""
        """The text above the header."""
        self.start = len(head)
        """The offset in bytes of the first record after the header."""
        self.lines = 0
        """How many lines come before `start`."""
        annotations = list(takewhile(is_annotation, rows))
        if len(annotations) == len(rows):
            return

        rows = _first_table(rows, len(annotations))
        is_placed = annotations or declared.skip is not None
        index = len(annotations) if is_placed else _find_header(rows, separator)
        row = rows[index]
        if declared.skip is None:
            _refuse_other_separator(rows[:index], row)
        self.start = row.end
        self.lines = head.count(b"\n", 0, self.start)
        self.title = " ".join(cell for line in rows[:index] for cell in line.filled)[
            :_TITLE_CHARS_MAX
        ]

        records = list(takewhile(lambda record: not _repeats(record, row), rows[index + 1 :]))
        header = Header.of(
            row,
            _completed_header(row.cells, [record.cells for record in records], declared.unnamed),
            [line for line in self.grammar.rows(head, text_start, row.start) if line.filled],
            head[text_start : self.start].decode(errors="replace"),
        )
        records = [record for record in records if header.has_room_for(record.cells)]
        records = [record for record in records if not re.fullmatch(TOTAL, record.cells[0])]
        with_data = [record for record in records if record.has_data]
        self.header = replace(
            header,
            kinds=kinds_of(_typical(records, with_data), len(header.names)),
            quoting=quoting_of(records, header.is_quoted),
            is_sampled=bool(with_data),
        )


def _refuse_other_separator(title: list[Row], header: Row) -> None:
    """Raise if the lines above a header are not a title, but the same table with another separator."""
    for line in title[:-1]:
        parts = {part.strip('" ') for part in re.split(f"[{_SEPARATORS}]", line.cells[0])}
        if len(parts & set(header.filled)) > 1 and not line.cells[0].startswith("#"):
            raise InputError("its tables have different separators; give each a file of its own")


def _typical(records: list[Row], with_data: list[Row]) -> list[Row]:
    """Return the records that show what the columns hold. Rows of units and titles do not.

    Nor do the records below a row of different words, which may be another header.
    """
    if len(with_data) * 5 <= len(records):
        return records[:_TYPED_RECORDS]
    from_first = dropwhile(lambda row: not row.has_data, records)
    table = takewhile(lambda row: row.has_data or not _has_different_words(row), from_first)
    return [row for row in table if row.has_data][:_TYPED_RECORDS]


def _has_different_words(row: Row) -> bool:
    return len({cell for cell in row.cells if cell.lower() not in MISSING}) == len(row.cells) > 1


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
    samples = {separator: _sample(data, 0, Grammar(separator)) for separator in candidates}
    separator = max(candidates, key=lambda candidate: _regularity(samples[candidate]))
    if not _regularity(samples[separator]):
        separator = candidates[-1]
    has_space = [cell[0] == " " for row in samples[separator] for cell in row.written[1:] if cell]
    is_spaced = bool(has_space) and has_space[0] and sum(has_space) * 2 > len(has_space)
    return Grammar(separator, is_spaced)


def _sample(data: bytes, start: int, grammar: Grammar) -> list[Row]:
    """Return the first records that are neither blank nor malformed."""
    rows: list[Row] = []
    malformed = 0
    for row in grammar.rows(data, start):
        if not rows and row.fault is Malformed.NOT_UTF_8:
            raise InputError(f"its first line is {NOT_UTF_8}")
        malformed += row.fault is not None
        if row.filled:
            rows.append(row)
        if _SAMPLE_RECORDS in (len(rows), malformed):
            break
    return rows


def _first_table(rows: list[Row], start: int) -> list[Row]:
    """Return the rows before any table of another width, whose header must not pass for the first."""
    header = None
    for index, row in enumerate(rows[start:], start):
        if row.has_data or len(row.filled) < 2:
            continue
        if header is not None and len(row.cells) == len(rows[header].cells):
            continue
        following = rows[index + 1 : index + 2]
        if following and len(following[0].cells) != len(row.cells):
            continue
        if header is not None:
            width = len(rows[header].cells)
            stop = max(n for n in range(header, index) if len(rows[n].cells) == width) + 1
            if _is_table(rows[header], rows[header + 1 : stop], row):
                return rows[:stop]
        header = index
    return rows


def _is_table(header: Row, records: list[Row], next_header: Row) -> bool:
    """Return whether some rows are a table, and not a title made of labels and their values."""
    if set(header.filled) & set(next_header.filled):
        return True
    with_data = [record for record in records if record.has_data]
    if any(looks_like_data(record.cells[0]) for record in with_data):
        return True
    return len(with_data) > 1 and header.used_width > 2


def _repeats(row: Row, header: Row) -> bool:
    return len(set(row.filled) & set(header.filled)) > 1


def _usual_width(rows: list[Row]) -> tuple[int, int]:
    """Return the most common number of cells, and how many rows have it. Later rows win a tie."""
    if not rows:
        return 0, 0
    return Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0]


def _regularity(rows: list[Row]) -> float:
    """Return the share of rows that have the usual width, or 0 if that width is a single cell."""
    width, count = _usual_width(rows)
    return count / len(rows) if width > 1 else 0.0


def _find_header(rows: list[Row], separator: str) -> int:
    """Return the index of the first row that is wide enough to name the columns, if it does look like names."""
    usual_width, _ = _usual_width(rows)
    columns = max(row.used_width for row in rows if len(row.cells) == usual_width)
    for index in range(_wide_title_rows(rows, usual_width), len(rows)):
        if _is_wide_enough(rows, index, columns):
            if _is_doubtful_header(rows, index):
                break
            return index
    raise InputError(
        f"it has no header that names all {columns} columns (with {separator!r} as the separator); "
        "put a line of names first, and quote cells that hold the separator; "
        'or give its <stream> separator="…" or skip="…"'
    )


def _wide_title_rows(rows: list[Row], usual_width: int) -> int:
    """Return how many rows of other widths stand above a plain header, and so are its title."""
    index = next(n for n, row in enumerate(rows) if len(row.cells) == usual_width)
    row = rows[index]
    is_over_data = any(record.has_data for record in rows[index + 1 : index + 2])
    is_header = usual_width > 1 and all(row.cells) and not row.has_data and is_over_data
    # Under a header that is one name short or long, that row may be a record of words.
    has_rival = index > 0 and not rows[index - 1].has_data and len(rows[index - 1].filled) > 1
    return index if is_header and not has_rival else 0


def _is_wide_enough(rows: list[Row], index: int, columns: int) -> bool:
    """Return whether a row could name so many columns. A title fills few cells, from the left."""
    cells = rows[index].cells
    filled = len(rows[index].filled)
    if len(cells) >= columns:
        return filled * 2 > columns or rows[index].used_width == columns
    # A header may leave the first column, an index, unnamed.
    is_one_short = len(cells) == filled == columns - 1 and filled > 1
    return is_one_short and index + 1 < len(rows) and rows[index + 1].has_data


def _is_doubtful_header(rows: list[Row], index: int) -> bool:
    """Return whether a row that is wide enough may be a record rather than the header."""
    cells = rows[index].cells
    data_count = sum(map(looks_like_data, cells))
    if index == 0:
        return data_count == len(rows[index].filled)
    if data_count:
        return not _has_years_for_names(cells)
    # Over nothing but text, the short line above may as well be the header of ragged records.
    above = rows[index - 1].cells
    could_be_names = all(above) and " " not in above[0]
    return could_be_names and not any(row.has_data for row in rows[index + 1 :])


def _has_years_for_names(cells: list[str]) -> bool:
    """Return whether a row's only data are years in order, as in `country,2024,2025`."""
    data = list(filter(looks_like_data, cells))
    are_years = all(re.fullmatch("(19|20)[0-9]{2}", cell) for cell in data)
    return are_years and 1 < len(data) < len(cells) and data == sorted(set(data))


def _completed_header(header: list[str], records: list[list[str]], unnamed: str) -> list[str]:
    """If most records have one cell more than the header, add a blank for the unnamed column.

    `unnamed` is the declared position of that column: "first", "last", or "".
    """
    longer = [cells for cells in records if len(cells) == len(header) + 1]
    if len(longer) * 2 <= len(records):
        return header
    if unnamed:
        return [*header, ""] if unnamed == "last" else ["", *header]
    if not any(cells[-1] for cells in longer):
        return header  # The records merely end with a separator.

    # R and pandas write the rows' numbers under no name.
    firsts = [cells[0] for cells in longer]
    base = int(firsts[0]) if re.fullmatch("[0-9]{1,9}", firsts[0]) else 0
    is_numbered = len(firsts) > 1 and firsts == [str(base + n) for n in range(len(firsts))]
    if is_numbered and not _COUNTER_NAME.fullmatch(header[0]):
        return ["", *header]
    raise InputError(
        f"its header has {len(header)} names, and its records {len(header) + 1} cells; "
        "quote cells that hold the separator, "
        'or give its <stream> unnamed="first" or unnamed="last" for the column without a name'
    )
