"""Finds and reads the numbers among the cells of one CSV column.

Arrow's own cast is tried first, and is kept only where it is sure to agree with the rules here.
Otherwise the text is normalised by the CSV dialect, and then cast. If the dialect leaves a value
ambiguous, nothing is guessed: an `InputError` names the attribute that settles it.
"""

import re

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl import shapes
from headrace_engine.rows.decimals import decimals_of
from headrace_engine.rows.tables import Column
from headrace_services.formats.cell_patterns import ambiguity_error, count, matches, null_unless
from headrace_services.formats.declared import Declared
from headrace_services.formats.dialect import MINUS_SIGNS, CsvDialect

NUMBER = r"[+-]?((0|[1-9][0-9]*)([.][0-9]*)?|[.][0-9]+)([eE][+-]?[0-9]+)?"
"""A number without leading zeros."""
_ANY_NUMBER = r"[+-]?([0-9]+([.][0-9]*)?|[.][0-9]+)([eE][+-]?[0-9]+)?"
_GROUPED = r"[+-]?[1-9][0-9]{0,2}(%s[0-9]{3})+(%s[0-9]+)?"
"""A number in groups of three digits. Fill in the mark between thousands and the decimal mark."""
_AMBIGUOUS_NUMBER = f"[+{MINUS_SIGNS}-]?[1-9][0-9]{{0,2}}[.,][0-9]{{3}}"
_SPACING = "[\u00a0\u202f\u2009'’]"
"""What spreadsheets put between thousands. A plain space may as well be in a telephone number."""
_TO_HYPHEN = str.maketrans(dict.fromkeys(MINUS_SIGNS, "-"))
_LOOSE_NUMBER = re.compile(
    r"[+-]?([0-9]+([.,\u00a0\u202f\u2009'’][0-9]*)*|[.,][0-9]+)([eE][+-]?[0-9]+)?"
)


def looks_like_number(cell: str) -> bool:
    """Return whether one cell is a number in some dialect."""
    return bool(_LOOSE_NUMBER.fullmatch(cell.translate(_TO_HYPHEN)))


class NumberCells:
    """Reads one column's cells as the kind "integer", "double" or "decimal"."""

    def __init__(self, name: str, dialect: CsvDialect, declared: Declared) -> None:
        self._name = name
        self._point = dialect.point
        self._is_declared = name in declared.types
        self._missing = declared.missing

    def cast(self, texts: Column, kind: str) -> Column | None:
        """Have Arrow convert untrimmed cells. Return None unless `read` is sure to give the same."""
        if kind == "decimal":
            return None
        if self._point != "." and kind == "double":
            if self._point != "," or count(pc.match_substring(texts, ".")):
                return None
            texts = pc.replace_substring(texts, ",", ".")
        try:
            numbers = texts.cast(pa.float64() if kind == "double" else pa.int64())
        except pa.ArrowInvalid:
            return None

        # Arrow also takes inf, rounds long integers, and takes 007 and 0x1F.
        if kind == "double":
            is_exact = pc.less(pc.abs(numbers), shapes.EXACT_IN_DOUBLE)
            if not pc.all(is_exact).as_py():
                return None
        from_zero = texts.filter(pc.or_(pc.starts_with(texts, "0"), pc.starts_with(texts, "-0")))
        if count(pc.match_substring_regex(from_zero, "^-?0[^.]")):
            return None
        return numbers

    def normalised(self, values: Column) -> Column:
        """Rewrite numbers with a hyphen for minus, a decimal point, and nothing between thousands."""
        if not pc.all(pc.string_is_ascii(values)).as_py():
            values = pc.replace_substring_regex(values, f"[{MINUS_SIGNS}]", "-")
        if count(pc.match_substring_regex(values, _SPACING)):
            spaced = matches(values, _GROUPED % (_SPACING, "[.,]"))
            values = pc.if_else(spaced, pc.replace_substring_regex(values, _SPACING, ""), values)
        between = {",": ".", ".": ","}.get(self._point)
        if between and count(pc.match_substring(values, between)):
            grouped = matches(values, _GROUPED % (re.escape(between), re.escape(self._point)))
            values = pc.if_else(grouped, pc.replace_substring(values, between, ""), values)
        return values if self._point == "." else pc.replace_substring(values, ",", ".")

    def read(self, values: Column, kind: str) -> Column:
        """Convert trimmed cells, with NULL for each that is no number, or that would be rounded.

        Unless the field is declared, 007 is no number, and integers widen to doubles if need be.
        """
        self._refuse_ambiguous(values)
        pattern = _ANY_NUMBER if self._is_declared else NUMBER
        texts = pc.utf8_ltrim(null_unless(self.normalised(values), pattern), "+")
        if kind == "decimal":
            return decimals_of(texts)
        if kind == "integer" and self._is_declared:
            without_point = pc.replace_substring_regex(texts, r"\.0*$", "")
            return _integers(null_unless(without_point, "-?[0-9]{1,19}"))
        if kind == "integer" and not count(pc.match_substring_regex(texts, "[.eE]")):
            return _integers(texts)
        return _doubles(texts)

    def unambiguous(self, values: Column) -> Column:
        """Replace with NULL each cell such as 1,234, if the decimal mark is unknown."""
        if self._point:
            return values
        return pc.if_else(matches(values, _AMBIGUOUS_NUMBER), None, values)

    def is_missing(self, numbers: Column) -> Column | None:
        """Return a mask of the numbers that equal a declared mark such as -200, or None if none is."""
        marks = [text.translate(_TO_HYPHEN) for text in self._missing]
        wanted = [float(mark) for mark in marks if re.fullmatch(_ANY_NUMBER, mark)]
        if not wanted:
            return None
        return pc.is_in(numbers.cast(pa.float64(), safe=False), pa.array(wanted))

    def _refuse_ambiguous(self, values: Column) -> None:
        """Raise if the decimal mark is unknown, and every number with a mark is like 1,234."""
        if self._point:
            return
        marked = values.filter(matches(values, "[^0-9]?[0-9]*[.,][0-9.,]+([eE].*)?"))
        if len(marked) and len(marked) == count(matches(marked, _AMBIGUOUS_NUMBER)):
            raise ambiguity_error(
                self._name,
                marked,
                "may have a decimal mark or a mark between thousands",
                'decimal="," or decimal="."',
            )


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
