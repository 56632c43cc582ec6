"""Parses one column of CSV cells as the numbers, times or booleans that they spell.

A column arrives as text, with NULL for each empty cell. If its field has no type yet, `infer_shape`
finds the type that nearly all cells fit. `parse` then converts the column to the field's type, and
marks the misfits, whose rows become dead letters.

Arrow's own cast is tried first, and is kept only where it is sure to agree with the rules here.
Otherwise the text is normalised by the CSV dialect (decimal marks, marks between thousands, the order
of day and month) and then cast. If the dialect leaves a value ambiguous, nothing is guessed: an
`InputError` names the attribute that settles it.
"""

import re
from collections.abc import Collection
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl import shapes
from headrace_dscl.shapes import Shape
from headrace_engine.rows.tables import TIME, Column
from headrace_services.formats.dialect import YEAR_LAST, CsvDialect
from headrace_services.formats.records import InputError
from headrace_services.formats.times import by_formats, read_times

_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "nil", "-", "--", "?", "\\n")
"""The texts that mean NULL in any column that is not text, in lower case."""
_NUMBER = r"[+-]?((0|[1-9][0-9]*)([.][0-9]*)?|[.][0-9]+)([eE][+-]?[0-9]+)?"
"""A number without leading zeros."""
_ANY_NUMBER = r"[+-]?([0-9]+([.][0-9]*)?|[.][0-9]+)([eE][+-]?[0-9]+)?"
_GROUPED = r"[+-]?[1-9][0-9]{0,2}(%s[0-9]{3})+(%s[0-9]+)?"
"""A number in groups of three digits. Fill in the mark between thousands and the decimal mark."""
_AMBIGUOUS_NUMBER = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}"
_CODE = "0[0-9]+|[+][0-9]{8,}|[0-9]{20,}|9[3-9][0-9]{17}|92[3-9][0-9]{16}"
"""An id or a code, which is text: it has leading zeros or too many digits, or is a telephone number."""
_SPACING = "[\u00a0\u202f\u2009'’]"
"""What spreadsheets put between thousands. A plain space may as well be in a telephone number."""
_DATE = r"[0-9]{4}-[0-9]{2}-[0-9]{2}"
_TIME = _DATE + r"([T ][0-9]{2}:[0-9]{2}.*)?"
_WORDY = (
    r"(?i)([0-9]{1,2}[ -][a-z]{3,9}[ -]|[a-z]{3,9} [0-9]{1,2},? )[0-9]{4}\b.*|[0-9-]{10} .*[ap]m"
)
"""A date or a time with the name of a month, or with AM or PM."""
_WORDY_DAYS = ("%d %b %Y", "%d-%b-%Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y")
_TIMES_OF_DAY = (" %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_ONE_DIGIT_PARTS = (
    r"^([0-9]{4}-)([0-9]-)",
    r"^([0-9]{4}-[0-9]{2}-)([0-9]\b)",
    f"^({_DATE} )([0-9]:)",
)
"""A month, a day and an hour that need a leading zero, between the two groups."""
_FAST_CASTS = {
    "integer": [(pa.int64(), pa.int64())],
    "double": [(pa.float64(), pa.float64())],
    "date": [(pa.date32(), pa.date32())],
    "time": [(TIME, TIME), (pa.timestamp("us"), TIME)],
}
"""By kind, the casts to try: the type to parse the text as, and the type of the result."""
_MISFITS_SHARE = 0.05
"""A column with more cells than this that are not numbers, or not times, is text."""


def looks_like_data(cell: str) -> bool:
    """Return whether a cell is a number or a date, and so unlikely to be a column's name."""
    text = cell.strip().replace(",", ".")
    return bool(re.fullmatch(f"{_ANY_NUMBER}|{_TIME}|{YEAR_LAST}.*", text))


class ColumnParser:
    """Infers the type of one chunk's cells in one CSV column, and converts them to a type."""

    def __init__(
        self, name: str, texts: Column, missing: Collection[str], dialect: CsvDialect
    ) -> None:
        """`missing` has the declared texts that mean NULL, beside the usual ones."""
        self._name = name
        self._texts = texts
        self._missing = missing
        self._point = dialect.point
        self._day_first = dialect.day_first

    def infer_shape(self) -> Shape:
        """Return the type that nearly all cells fit. Numbers give INTEGER, which `parse` widens."""
        values = self._trimmed().drop_null()
        count = len(values)
        if not count:
            return shapes.NULL

        def is_nearly_all(fitting: int) -> bool:
            return count - fitting <= max(1, count * _MISFITS_SHARE) and fitting * 2 > count

        if is_nearly_all(_count(_matches(pc.utf8_lower(values), "true|false"))):
            return shapes.BOOLEAN
        dated = values.filter(_matches(values, f"[0-9]+[./-][0-9]+[./-][0-9].*|{_WORDY}"))
        if is_nearly_all(len(dated)):
            dated = self._normalised_dates(dated)
            times = _count(_matches(dated, _TIME))
            if is_nearly_all(times):
                return shapes.DATE if _count(_matches(dated, _DATE)) == times else shapes.TIME
        codes = _count(_matches(values, _CODE))
        numbers = _count(_matches(self._normalised_numbers(values), _NUMBER))
        return shapes.INTEGER if is_nearly_all(numbers) and not codes else shapes.TEXT

    def parse(
        self, shape: Shape, is_declared: bool, time_format: str = ""
    ) -> tuple[Column, Column | None]:
        """Return the converted column, and a mask of the cells that do not fit, or None if all do.

        A column of integers becomes one of doubles if a cell needs that, unless it `is_declared`.
        """
        if shape == shapes.TEXT:
            return self._texts, None
        result = self._parse_fast(shape, time_format)
        if result is not None:
            return result, None

        values = self._trimmed()
        match shape.kind:
            case "null":
                return pa.nulls(len(values)), None
            case "boolean":
                result = _booleans(values, is_declared)
            case "time" | "date":
                result = self._times(values, shape.kind, is_declared, time_format)
            case _:
                self._refuse_ambiguous_numbers(values)
                pattern = _ANY_NUMBER if is_declared else _NUMBER
                numbers = _null_unless(self._normalised_numbers(values), pattern)
                result = _numbers(numbers, shape, is_declared)

        misfits = None
        if result.null_count > values.null_count:
            misfits = pc.and_(pc.is_valid(values), pc.is_null(result))
        if shape.kind in ("integer", "double"):
            result = self._without_missing_numbers(result)
        return result, misfits

    def _parse_fast(self, shape: Shape, time_format: str) -> Column | None:
        """Cast the column with Arrow. Return None unless `parse` is sure to give the same."""
        if shape.kind not in _FAST_CASTS or time_format or self._missing:
            return None
        texts = self._texts
        if self._point != "." and shape.kind == "double":
            if self._point != "," or _count(pc.match_substring(texts, ".")):
                return None
            texts = pc.replace_substring(texts, ",", ".")
        for parsed_type, result_type in _FAST_CASTS[shape.kind]:
            with suppress(pa.ArrowInvalid):
                result = texts.cast(parsed_type).cast(result_type)
                break
        else:
            return None
        if shape.kind in ("time", "date"):
            return result

        # Arrow also takes inf, rounds long integers, and takes 007 and 0x1F.
        if shape.kind == "double":
            is_exact = pc.less(pc.abs(result), shapes.EXACT_IN_DOUBLE)
            if not pc.all(is_exact).as_py():
                return None
        from_zero = texts.filter(pc.or_(pc.starts_with(texts, "0"), pc.starts_with(texts, "-0")))
        if _count(pc.match_substring_regex(from_zero, "^-?0[^.]")):
            return None
        return result

    def _trimmed(self) -> Column:
        """Return the cells without the space around them, and NULL for those that mean "missing"."""
        trimmed = pc.utf8_trim_whitespace(self._texts)
        missing = pa.array([*_MISSING, *(text.lower() for text in self._missing)])
        return pc.if_else(pc.is_in(pc.utf8_lower(trimmed), missing), None, trimmed)

    def _normalised_numbers(self, values: Column) -> Column:
        """Rewrite numbers with a full stop as the decimal mark, and nothing between thousands."""
        if _count(pc.match_substring_regex(values, _SPACING)):
            spaced = _matches(values, _GROUPED % (_SPACING, "[.,]"))
            values = pc.if_else(spaced, pc.replace_substring_regex(values, _SPACING, ""), values)
        between = {",": ".", ".": ","}.get(self._point)
        if between and _count(pc.match_substring(values, between)):
            grouped = _matches(values, _GROUPED % (re.escape(between), re.escape(self._point)))
            values = pc.if_else(grouped, pc.replace_substring(values, between, ""), values)
        return values if self._point == "." else pc.replace_substring(values, ",", ".")

    def _refuse_ambiguous_numbers(self, values: Column) -> None:
        """Raise if the decimal mark is unknown, and every number with a mark is like 1,234."""
        if self._point:
            return
        marked = values.filter(pc.match_substring_regex(values, "[.,]"))
        if len(marked) and len(marked) == _count(_matches(marked, _AMBIGUOUS_NUMBER)):
            raise self._ambiguity_error(
                marked,
                "may have a decimal mark or a mark between thousands",
                'decimal="," or decimal="."',
            )

    def _without_missing_numbers(self, numbers: Column) -> Column:
        """Apply a declared mark such as -200 by its value, however many decimals a cell has."""
        for text in self._missing:
            if re.fullmatch(_ANY_NUMBER, text):
                is_missing = pc.equal(numbers.cast(pa.float64(), safe=False), float(text))
                numbers = pc.if_else(is_missing, None, numbers)
        return numbers

    def _times(self, values: Column, kind: str, is_declared: bool, time_format: str) -> Column:
        if time_format:
            return read_times(values, kind, time_format)
        if is_declared:
            pattern = f"{_TIME}|{_ANY_NUMBER}"
        elif kind == "time":
            pattern = _TIME
        else:
            pattern = _DATE
        return read_times(_null_unless(self._normalised_dates(values), pattern), kind)

    def _normalised_dates(self, values: Column) -> Column:
        """Rewrite dates and times as ISO 8601. Any other text stays as it is."""
        is_all_iso = pc.all(_matches(values, _TIME)).as_py()
        if is_all_iso and not _count(pc.ends_with(values, "m", ignore_case=True)):  # AM or PM.
            return values

        rules = [(r"^([0-9]{4})[./]([0-9]{1,2})[./]([0-9]{1,2})\b", r"\1-\2-\3")]
        if self._day_first is None:
            year_last = values.filter(_matches(values, YEAR_LAST + ".*"))
            if len(year_last) * 2 > len(values) - values.null_count:
                raise self._ambiguity_error(
                    year_last,
                    "may have the day or the month first",
                    'dates="day-first" or dates="month-first"',
                )
        else:
            rules.append(("^" + YEAR_LAST, r"\3-\2-\1" if self._day_first else r"\3-\1-\2"))
        rules += [(pattern, r"\10\2") for pattern in _ONE_DIGIT_PARTS]
        for pattern, replacement in rules:
            values = pc.replace_substring_regex(values, pattern, replacement, max_replacements=1)

        is_wordy = _matches(values, _WORDY)
        if _count(is_wordy):
            wordy = pc.if_else(is_wordy, values, None)
            days = by_formats(wordy, [*_WORDY_DAYS]).cast(pa.date32()).cast(pa.string())
            formats = [day + time for day in (*_WORDY_DAYS, "%Y-%m-%d") for time in _TIMES_OF_DAY]
            times = by_formats(wordy, formats).cast(pa.string())
            values = pc.coalesce(days, times, values)
        return values

    def _ambiguity_error(self, cells: Column, doubt: str, choices: str) -> InputError:
        return InputError(
            f"in the column {self._name!r}, {cells[0].as_py()} {doubt}, and no cell shows which; "
            f"give its <stream> {choices}, "
            f'or keep it as text with <field name="{self._name}" type="string"/>'
        )


def _matches(texts: Column, pattern: str) -> Column:
    return pc.match_substring_regex(texts, f"^({pattern})$")


def _count(mask: Column) -> int:
    return int(pc.sum(mask).as_py() or 0)


def _null_unless(values: Column, pattern: str) -> Column:
    """Replace each text that does not match the pattern with NULL."""
    fits = _matches(values, pattern)
    return values if pc.all(fits).as_py() else pc.if_else(fits, values, None)


def _booleans(values: Column, is_declared: bool) -> Column:
    spellings = ["false", "true", "0", "1"] if is_declared else ["false", "true"]
    index = pc.index_in(pc.utf8_lower(values), pa.array(spellings))
    return pc.equal(pc.bit_wise_and(index, 1), 1)  # The true ones have odd indexes.


def _numbers(values: Column, shape: Shape, is_declared: bool) -> Column:
    """Convert normalised numbers. A number that the type cannot hold exactly becomes NULL."""
    values = pc.utf8_ltrim(values, "+")
    if shape == shapes.INTEGER:
        if is_declared:
            without_point = pc.replace_substring_regex(values, r"\.0*$", "")
            return _integers(_null_unless(without_point, "-?[0-9]{1,19}"))
        if not _count(pc.match_substring_regex(values, "[.eE]")):
            return _integers(values)
    return _doubles(values)


def _integers(values: Column) -> Column:
    try:
        return values.cast(pa.int64())
    except pa.ArrowInvalid:
        return pa.array([_integer(text) for text in values.to_pylist()], pa.int64())


def _integer(text: str | None) -> int | None:
    if not text or len(text) > 20:
        return None
    number = int(text)
    return number if shapes.INTEGER_MIN <= number <= shapes.INTEGER_MAX else None


def _doubles(values: Column) -> Column:
    doubles = values.cast(pa.float64())
    if (pc.max(pc.abs(doubles)).as_py() or 0) < shapes.EXACT_IN_DOUBLE:
        return doubles
    pairs = zip(values.to_pylist(), doubles.to_pylist(), strict=True)
    is_faithful = [_is_faithful(text, number) for text, number in pairs]
    return pc.if_else(pa.array(is_faithful), doubles, None)


def _is_faithful(text: str, number: float | None) -> bool:
    """Return whether a double is finite and, if its text is an integer, equal to that integer."""
    if number is None or abs(number) == float("inf"):
        return False
    return not text.lstrip("-").isdigit() or int(text) == number
