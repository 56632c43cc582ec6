"""The layout of a CSV file: its separator, its header, and where its records end."""

import csv
import re
from collections import Counter
from collections.abc import Iterator

from headrace_services.formats.byte_source import RECORD_BYTES_MAX
from headrace_services.formats.cells import looks_like_data
from headrace_services.formats.declared import Declared
from headrace_services.formats.dialect import YEAR_LAST, CsvDialect
from headrace_services.formats.records import FIELDS_MAX, InputError

_SEPARATORS = "\t;|,"
_SAMPLE_RECORDS = 200
_COMMENTS = re.compile(
    rb"(?:# [^\n]*\n)+(?=[^\n0-9]*[A-Za-z])(?![^\n]*(?:^|[,;\t|])[-+]?[0-9])(?![-+0-9])"
)
"""Lines like `# this` above a line of names."""
_COUNTER = re.compile(
    r"(.*[ _.-])?(id|i|n|no|nr|num|number|index|idx|row|seq|step|t|#)\.?|.*[a-z]I[dD]",
    re.IGNORECASE,
)
csv.field_size_limit(max(csv.field_size_limit(), RECORD_BYTES_MAX))


class Grammar:
    """Records under one separator. A quote opens a cell only at its start, as in RFC 4180."""

    def __init__(self, separator: str, spaced: bool = False) -> None:
        """`spaced`: a space follows each separator, and is no part of the cell."""
        self.separator, self.spaced = separator, spaced
        sep = re.escape(separator).encode()
        opens = rb"(?:(?<![^%b\n])%b)" % (sep, rb"|(?<=%b )" % sep * spaced)
        quoted, stray = rb'%b"(?:[^"]++|"")*+"' % opens, rb'(?!%b)"' % opens
        record = rb'(?:[^"\n]++|%b(?=[%b\r\n]|\Z)|%b)*+(?:\n|\Z)' % (quoted, sep, stray)
        self._sound = re.compile(rb"(?:%b)*+" % record)
        # A quote that nothing closes properly spoils its own line, and no other.
        self._any = re.compile(rb"(%b)|[^\n]*+\n?" % record)
        self._open = re.compile(rb'(?:[^"\n]++|%b|%b)*+"(?:[^"]++|"")*+\Z' % (quoted, stray))

    def suits_arrow(self, data: bytes) -> bool:
        """Whether Arrow, which forgives more and knows of no spaces, would find the same cells."""
        if b"\r" in data and data.count(b"\r") != data.count(b"\r\n"):
            return False
        return b'"' not in data or (not self.spaced and bool(self._sound.fullmatch(data)))

    def cut(self, data: bytearray) -> int:
        """How much of the data is whole records."""
        stop, start = data.rfind(b"\n") + 1, 0
        while (
            b'"' in data and (sound := self._sound.match(data, start, stop)) and sound.end() < stop
        ):
            if (
                self._open.match(data, sound.end(), stop)
                and stop - sound.end() < RECORD_BYTES_MAX // 4
            ):
                return sound.end()
            start = data.index(b"\n", sound.end()) + 1
        return stop

    def records(self, data: bytes) -> Iterator[tuple[bytes, list[str] | str]]:
        """Each record's bytes, and its cells or else why it has none."""
        for match in self._any.finditer(data):
            if not match[0]:
                continue
            try:
                text = match[0].decode()
                yield (
                    match[0],
                    next(csv.reader([text], delimiter=self.separator, skipinitialspace=self.spaced))
                    if match[1]
                    else "a quote is not closed",
                )
            except UnicodeDecodeError:
                yield match[0], 'not UTF-8 text; save the file as "CSV UTF-8"'
            except csv.Error:
                yield match[0], "a carriage return stands outside quotes"


class Layout:
    def __init__(self, head: bytes, start: int, declared: Declared) -> None:
        """Work out the layout from the first records, which begin at `start`."""
        if told := re.match(
            rb'"?sep=(.)"?\r?\n', head[start : start + 10], re.IGNORECASE
        ):  # For Excel.
            start += told.end() * (declared.skip is None)
        for _ in range(declared.skip or 0):
            start = head.find(b"\n", start) + 1 or len(head)
        if declared.skip is None and (comments := _COMMENTS.match(head, start)):
            start = comments.end()
        separators = declared.separator or (told[1].decode("latin-1") if told else _SEPARATORS)
        samples = {separator: _sample(head[start:], Grammar(separator)) for separator in separators}
        separator = max(separators, key=lambda candidate: _regularity(samples[candidate]))
        if not _regularity(samples[separator]):
            separator = separators[-1]
        spaces = [cell[0] == " " for _, row in samples[separator] for cell in row[1:] if cell]
        self.grammar = Grammar(
            separator, bool(spaces) and spaces[0] and sum(spaces) * 2 > len(spaces)
        )
        rows = _sample(head[start:], self.grammar)
        self.names: list[str] = []
        self.title = ""
        sampled = [cell for _, cells in rows for cell in cells]
        self.dialect = CsvDialect.of(sampled, separator)
        self.has_dates = any(re.match(YEAR_LAST, cell.strip()) for cell in sampled)
        self.unnamed: set[str] = set()
        self.start, self.lines = len(head), 0
        """Where the records begin, and how many lines are before that."""
        if rows:
            stop, header = rows[0] if declared.skip is not None else _header(rows, separator)
            header = _completed(
                header, [cells for end, cells in rows if end > stop], declared.unnamed
            )
            self.start, self.lines = start + stop, head.count(b"\n", 0, start + stop)
            self._name(header)
            self.title = " ".join(
                cell for end, cells in rows if end < stop for cell in cells if cell
            )[:200]

    def _name(self, header: list[str]) -> None:
        if len(header) > FIELDS_MAX:
            raise InputError(f"it has over {FIELDS_MAX} columns")
        taken = {cell.strip() for cell in header}
        for place, cell in enumerate(header, 1):
            name = cell.strip()
            if not name or name in self.names:
                name = f"{name or 'column'}_{place}"
                while name in taken:
                    name += "_"
            if not cell.strip():
                self.unnamed.add(name)
            self.names.append(name)


_Rows = list[tuple[int, list[str]]]
"""Records that are not empty, each with the offset of its end."""


def _sample(head: bytes, grammar: Grammar) -> _Rows:
    rows: _Rows = []
    stop = 0
    for original, cells in grammar.records(head):
        stop += len(original)
        if isinstance(cells, str):
            if not rows and "UTF" in cells:
                raise InputError("its first line is not UTF-8 text; save it as UTF-8")
        elif any(map(str.strip, cells)):
            rows.append((stop, cells))
        if len(rows) == _SAMPLE_RECORDS:
            break
    return rows


def _usual_width(rows: _Rows) -> tuple[int, int]:
    """The most common number of cells, and how many rows have it. A tie goes to the later rows."""
    return Counter(len(cells) for _, cells in reversed(rows)).most_common(1)[0] if rows else (0, 0)


def _regularity(rows: _Rows) -> float:
    width, count = _usual_width(rows)
    return count / len(rows) if width > 1 else 0.0


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _header(rows: _Rows, separator: str) -> tuple[int, list[str]]:
    """The first row that is wide enough to name the columns. What stands above it is a title."""
    usual, _ = _usual_width(rows)
    used = max(_used(cells) for _, cells in rows if len(cells) == usual)
    for place, (stop, cells) in enumerate(rows):
        # A title fills few cells, from the left. A header may leave the first, an index, unnamed.
        is_short = len(cells) == _filled(cells) == used - 1 > 1 and _is_above_data(rows, place)
        if is_short or (len(cells) >= used and (_filled(cells) * 2 > used or _used(cells) == used)):
            data = sum(map(looks_like_data, cells))
            # Over nothing but text, a short line may as well be the header of ragged records.
            above = rows[place - 1][1] if place else []
            typed = any(looks_like_data(cell) for _, later in rows[place + 1 :] for cell in later)
            unsure = (
                above and not typed and _filled(above) == len(above) and " " not in above[0].strip()
            )
            if data == _filled(cells) or (data and place) or unsure:
                break
            return stop, cells
    raise InputError(
        f"it has no header that names all {used} columns (with {separator!r} as the separator); "
        'put a line of names first, and quote cells that hold the separator; or give its <stream> separator="…" or skip="…"'
    )


def _is_above_data(rows: _Rows, place: int) -> bool:
    return place + 1 < len(rows) and any(map(looks_like_data, rows[place + 1][1]))


def _completed(header: list[str], records: list[list[str]], unnamed: str) -> list[str]:
    """A header that is one name short, with a blank for the column that it leaves out."""
    longer = [cells for cells in records if len(cells) == len(header) + 1]
    if len(longer) * 2 <= len(records) or not (
        unnamed or any(cells[-1].strip() for cells in longer)
    ):
        return header
    # R and pandas write the rows' numbers under no name.
    firsts = [cells[0].strip() for cells in longer]
    base = int(firsts[0]) if re.fullmatch("[0-9]{1,9}", firsts[0]) else 0
    is_counted = len(firsts) > 1 and firsts == [str(base + n) for n in range(len(firsts))]
    if not unnamed and not (is_counted and not _COUNTER.fullmatch(header[0].strip())):
        raise InputError(
            f"its header has {len(header)} names, and its records {len(header) + 1} cells; quote cells that hold "
            'the separator, or give its <stream> unnamed="first" or unnamed="last" for the column without a name'
        )
    return [*header, ""] if unnamed == "last" else ["", *header]


def _used(cells: list[str]) -> int:
    return max(place for place, cell in enumerate(cells, 1) if cell.strip())
