"""Converts one column of CSV cells to the numbers, times, booleans or text that they spell.

A column arrives as text, with NULL for each empty cell. If its field is declared, a cell that does
not fit the type is a misfit, and its record becomes a dead letter.

Otherwise no record is lost. The stream learns a type for the column, which says what to try first,
and a cell that does not fit stays what it is. Such a mixed column is JSON. Two learned types are
special. TEXT marks identifiers or prose, in which even 12 is text. JSON marks words such as "warm",
among which a number may yet come.
"""

import random
from functools import cached_property

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl import shapes
from headrace_dscl.shapes import Shape
from headrace_engine.rows import json_nesting, jsonrows, tables
from headrace_engine.rows.columns import contiguous
from headrace_engine.rows.tables import Column
from headrace_services.formats.cell_patterns import MISSING, count, matches, null_unless
from headrace_services.formats.declared import Declared
from headrace_services.formats.dialect import MINUS_SIGNS, CsvDialect
from headrace_services.formats.number_cells import NUMBER, NumberCells, looks_like_number
from headrace_services.formats.quoting import Quoting, without_marks
from headrace_services.formats.time_cells import TimeCells, looks_like_time

_CODE = "0[0-9]+|[+][0-9]{8,}"
"""Digits that are a code: they have leading zeros, or are a telephone number."""
_LONG_ID = "[0-9]{20,}|9[3-9][0-9]{17}|92[3-9][0-9]{16}"
"""Too many digits for an int64."""
_LONG_INTEGER = "-?[1-9][0-9]{15,307}"
"""A whole number that a double may round. If no other type holds it, a JSON column does."""
_DOTTED_CODE = r"0[0-9]+([.][0-9]+)?|[0-9]+([.][0-9]+){2,}(-.*)?"
"""A code that resembles a fraction, such as 008.45 or the version 1.2.3."""
_IDENTIFIER = r"[\pL0-9]+([-./_: ][\pL0-9]+)*"
_QUANTITY = r"[0-9.]+ \pL+"
_ODD_SHARE = 0.05
_ODD_CELLS = 3
"""So large a share of odd cells, or so many among more numbers, say nothing about a column."""
_POSTCODE_WIDTH_MIN = 4
_ODD_CODES_MAX = 20
"""More different codes than this, all as wide as the numbers, are no accident at any share."""
_STATUS_WORDS_MAX = 20
"""A column of more different words than this holds prose or names, and not statuses."""
_SAMPLE_CELLS = 1000
_GLANCE_CELLS = 20
_TIME_KINDS = ("date", "time")
_NUMBER_KINDS = ("integer", "double", "decimal")
_LEARNED_KINDS = ("boolean", "integer", "double", "date", "time", "text", "json")


def looks_like_data(cell: str) -> bool:
    """Return whether a cell is a number or a date, and so unlikely to be a column's name."""
    text = cell.strip()
    return looks_like_number(text) or looks_like_time(text)


class ColumnParser:
    """Converts one chunk's cells in one CSV column."""

    def __init__(
        self, name: str, cells: Column, declared: Declared, dialect: CsvDialect, quoting: Quoting
    ) -> None:
        """`cells` may have the marks of `quoting.with_marks`."""
        self.texts, self._is_quoted = without_marks(cells, quoting)
        self._quoting = quoting
        self._missing = declared.missing
        self._is_declared = name in declared.types
        self._numbers = NumberCells(name, dialect, declared)
        self._times = TimeCells(name, dialect, declared)

    def as_declared(self, shape: Shape) -> tuple[Column, Column | None]:
        """Return the cells in a declared type, and a mask of the misfits, or None if all fit."""
        if shape == shapes.TEXT:
            return self.texts, None
        if shape.kind in ("json", "list", "struct"):
            return _as_json(self.texts)
        column = self._cast(shape.kind)
        if column is not None:
            return column, None
        values = self._trimmed
        column = self._read(values, shape.kind)
        is_misfit = pc.and_(pc.is_valid(values), pc.is_null(column))
        return self._without_missing(column, shape.kind), is_misfit

    def as_learned(self, learned: Shape) -> tuple[Column, Shape]:
        """Return the cells as what they are, and the type to try for the column's next cells."""
        if learned.kind not in _LEARNED_KINDS:
            learned = shapes.NULL
        if learned == shapes.NULL:
            learned = self._infer()
        elif learned == shapes.JSON and not self._are_plainly_words:
            inferred = self._infer()
            learned = learned if inferred == shapes.NULL else inferred
        if learned == shapes.TEXT or (learned == shapes.JSON and self._are_plainly_words):
            return self.texts, learned
        if self._is_quoted is None:
            column = self._cast(learned.kind)
            if column is not None:
                return column, learned

        values = self._present
        match learned.kind:
            case "null":
                texts = pc.if_else(pc.is_valid(values), self.texts, None)
                return self._mixed([], self._bare(values), texts), learned
            case "json":
                numbers = self._numbers.unambiguous(self._bare(values))
                return self._mixed([], numbers, self.texts), learned
            case _:
                return self._typed(values, learned.kind)

    def _typed(self, values: Column, kind: str) -> tuple[Column, Shape]:
        """Read the cells as a kind, which may widen. Those that do not fit make a mixed column."""
        bare = self._bare(values)
        column = self._read(bare, kind)
        if kind == "date" and column.null_count > bare.null_count:
            times = self._read(bare, "time")
            if times.null_count < column.null_count:
                column = times
        shape = tables.shape_of(column.type)
        kept = self._without_missing(column, kind)
        if column.null_count == values.null_count:
            return kept, shape
        is_odd = pc.and_(pc.is_valid(values), pc.is_null(column))
        odd_values = pc.if_else(is_odd, bare, None)
        return self._mixed([kept], odd_values, pc.if_else(is_odd, self.texts, None)), shape

    def _mixed(self, parts: list[Column], values: Column, texts: Column) -> Column:
        """Complete a column: with those of `values` that are numbers or booleans, or with `texts`."""
        numbers = self._read(values, "integer")
        is_read = pc.is_valid(numbers)
        long_integers = null_unless(pc.if_else(is_read, None, values), _LONG_INTEGER)
        is_read = pc.or_(is_read, pc.is_valid(long_integers))
        # Among bare words, "true" is one more word.
        if parts or self._quoting is Quoting.TEXT:
            booleans = self._read(values, "boolean")
            is_read = pc.or_(is_read, pc.is_valid(booleans))
            parts = [*parts, booleans]
        parts = [
            *parts,
            self._without_missing(numbers, "integer"),
            tables.as_json(long_integers),
            pc.if_else(is_read, None, texts),
        ]
        filled = [part for part in parts if part.null_count < len(part)]
        if len(filled) < 2:
            return filled[0] if filled else pa.nulls(len(texts))
        encoded = [jsonrows.json_column(part).cast(pa.string()) for part in filled]
        # A whole number is written alike, whether or not a fraction has made doubles of its neighbours.
        return tables.as_json(pc.replace_substring_regex(pc.coalesce(*encoded), r"\.0$", ""))

    def _infer(self) -> Shape:
        """Return the type to learn from the cells."""
        values = self._trimmed.drop_null()
        if not len(values):
            return shapes.NULL
        sample = _sample(values)
        if count(matches(pc.utf8_lower(sample), "true|false")) * 2 > len(sample):
            return shapes.BOOLEAN
        dated = sample.filter(self._times.is_like_time(sample))
        if len(dated) * 2 > len(sample):
            times = self._times.read(dated, "time")
            if (len(times) - times.null_count) * 2 > len(sample):
                has_days = self._times.read(dated, "date").null_count == times.null_count
                return shapes.DATE if has_days else shapes.TIME

        if self._is_quoted is not None:
            values = self._bare(self._trimmed).drop_null()
            sample = _sample(values)
        normalised = self._numbers.normalised(sample)
        is_number = matches(normalised, NUMBER)
        numbers = normalised.filter(is_number)
        if self._are_identifiers(values, numbers, sample.filter(pc.invert(is_number))):
            return shapes.TEXT
        if len(numbers) * 2 < max(len(sample), 1):
            return shapes.JSON
        return shapes.DOUBLE if count(pc.match_substring(numbers, ".")) else shapes.INTEGER

    def _are_identifiers(self, values: Column, numbers: Column, others: Column) -> bool:
        """Return whether even the cells that look like numbers are text, as among zip codes.

        `numbers` and `others` are the two parts of a sample of the `values`.
        """
        has_fractions = bool(count(pc.match_substring(numbers, ".")))
        if not has_fractions and self._are_codes(values):
            return True
        if self._quoting is Quoting.TEXT:
            return False
        size = len(numbers) + len(others)
        if has_fractions:
            is_respelt = self._quoting is Quoting.ALL and _has_two_spellings(values)
            dotted = others.filter(matches(others, _DOTTED_CODE))
            return is_respelt or _are_common(dotted, len(numbers), size)

        with_digits = others.filter(pc.match_substring_regex(others, "[0-9]"))
        is_like_id = pc.and_not(matches(with_digits, _IDENTIFIER), matches(with_digits, _QUANTITY))
        # Error codes such as E5 stand among readings of any width.
        ids = with_digits.filter(is_like_id)
        may_be_ids = _have_one_width(numbers) or len(ids) > len(numbers)
        if may_be_ids and _are_common(ids, len(numbers), size):
            return True
        return len(others) > len(numbers) and pc.count_distinct(others).as_py() > _STATUS_WORDS_MAX

    def _are_codes(self, values: Column) -> bool:
        """Return whether codes such as 02134 are the rule among whole numbers."""
        # Where all text is quoted, a bare number is a number, however long.
        pattern = _CODE if self._quoting is Quoting.TEXT else f"{_CODE}|{_LONG_ID}"
        codes = values.filter(matches(values, pattern))
        if not len(codes):
            return False
        digits = values.filter(matches(values, "[-+]?[0-9]+"))
        if _are_common(codes, len(digits) - len(codes), len(values)):
            return True
        if not _have_one_width(digits):
            return False
        if len(codes[0].as_py()) >= _POSTCODE_WIDTH_MIN and len(codes) > len(values) * _ODD_SHARE:
            return True
        return bool(pc.count_distinct(codes).as_py() > _ODD_CODES_MAX)

    @cached_property
    def _are_plainly_words(self) -> bool:
        """Whether a quick look shows that no cell is a number, nor most a time or a boolean."""
        if self._is_quoted is not None and pc.all(self._is_quoted).as_py():
            return True
        bounds = pc.min_max(self.texts).as_py()
        if bounds["min"] is None:
            return True
        # In UTF-8, digits, signs and spaces come before the colon.
        if bounds["min"] < ":" or bounds["max"] >= min(MINUS_SIGNS):
            may_be_number = matches(self._bare(self.texts), r"[^\pL]*[0-9][^\pL]*([eE].*)?")
            if count(may_be_number):
                return False
        if self._quoting is Quoting.TEXT and count(
            pc.is_in(self.texts, pa.array(["true", "false"]))
        ):
            return False
        first_cells = self.texts.slice(0, _GLANCE_CELLS).drop_null()
        is_boolean = matches(pc.utf8_lower(first_cells), "true|false")
        return not count(pc.or_(is_boolean, self._times.is_like_time(first_cells)))

    def _cast(self, kind: str) -> Column | None:
        """Convert all cells at once with Arrow, or return None if they need a closer look."""
        if self._missing:
            return None
        if kind in _TIME_KINDS:
            return self._times.cast(self.texts, kind)
        if kind in _NUMBER_KINDS:
            return self._numbers.cast(self.texts, kind)
        return None

    def _read(self, values: Column, kind: str) -> Column:
        """Convert trimmed cells, with NULL for each that does not fit."""
        if kind in _TIME_KINDS:
            return self._times.read(values, kind)
        if kind in _NUMBER_KINDS:
            return self._numbers.read(values, kind)
        spellings = ["false", "true", "0", "1"] if self._is_declared else ["false", "true"]
        index = pc.index_in(pc.utf8_lower(values), pa.array(spellings))
        return pc.equal(pc.bit_wise_and(index, 1), 1)  # The true ones have odd indexes.

    @cached_property
    def _trimmed(self) -> Column:
        """The cells without the space around them, and NULL for those that mean "missing"."""
        trimmed = pc.utf8_trim_whitespace(self.texts)
        missing = pa.array([*MISSING, *(text.lower() for text in self._missing)])
        return pc.if_else(pc.is_in(pc.utf8_lower(trimmed), missing), None, trimmed)

    @cached_property
    def _present(self) -> Column:
        """Like `_trimmed`, but a quoted "n/a" or "" is text, unless it is declared to be missing."""
        if self._is_quoted is None:
            return self._trimmed
        trimmed = pc.utf8_trim_whitespace(self.texts)
        declared = pa.array([text.lower() for text in self._missing], pa.string())
        is_text = pc.and_not(self._is_quoted, pc.is_in(pc.utf8_lower(trimmed), declared))
        return pc.if_else(is_text, trimmed, self._trimmed)

    def _bare(self, values: Column) -> Column:
        """Replace with NULL each cell whose quotes make text of it."""
        return values if self._is_quoted is None else pc.if_else(self._is_quoted, None, values)

    def _without_missing(self, column: Column, kind: str) -> Column:
        """Apply a declared mark such as -200 by its value, however many decimals a cell has."""
        is_missing = self._numbers.is_missing(column) if kind in _NUMBER_KINDS else None
        return column if is_missing is None else pc.if_else(is_missing, None, column)


def _sample(values: Column) -> Column:
    """Return some cells. Even spacing could fall in step with values that repeat."""
    if len(values) <= _SAMPLE_CELLS:
        return values
    return values.take(sorted(random.Random(0).sample(range(len(values)), _SAMPLE_CELLS)))


def _are_common(odd: Column, numbers: int, size: int) -> bool:
    """Return whether odd cells are more than a few, among `size` cells with so many `numbers`."""
    if len(odd) <= size * _ODD_SHARE or pc.count_distinct(odd).as_py() < 2:
        return False
    return len(odd) > _ODD_CELLS or len(odd) >= numbers


def _have_one_width(texts: Column) -> bool:
    return bool(pc.count_distinct(pc.binary_length(texts)).as_py() <= 1)


def _has_two_spellings(numbers: Column) -> bool:
    """Return whether some fraction is written in two ways, like 1.1 and 1.10."""
    spellings = pc.unique(numbers.filter(matches(numbers, "[0-9]+[.]0*[1-9][0-9]*")))
    return bool(pc.count_distinct(pc.ascii_rtrim(spellings, "0")).as_py() < len(spellings))


def _as_json(cells: Column) -> tuple[Column, Column | None]:
    """Return cells as JSON values, and a mask of any that are nested too deeply."""
    cells = contiguous(cells)
    too_deep = json_nesting.too_deep(cells, depth=1)
    is_misfit = None
    if too_deep:
        is_misfit = pc.is_in(tables.indices(len(cells)), pa.array(too_deep))
        cells = pc.if_else(is_misfit, None, cells)
    values = [_json_or_text(text) for text in cells.to_pylist()]
    return tables.column_of(values, shapes.JSON), is_misfit


def _json_or_text(text: str | None) -> object:
    try:
        return msgspec.json.decode((text or "").strip() or "null")
    except ValueError:
        return text
