"""The cells of a CSV column, which are text, as the numbers, times or booleans that they spell."""

import re
from collections.abc import Collection
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl import shapes
from headrace_dscl.shapes import Shape
from headrace_engine.rows.tables import Column
from headrace_services.capture.times import read_times

_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "nil", "-", "--", "?", "\\n")
_NUMBER = r"[+-]?((0|[1-9][0-9]*)([.][0-9]*)?|[.][0-9]+)([eE][+-]?[0-9]+)?"
_ANY_NUMBER = r"[+-]?([0-9]+([.][0-9]*)?|[.][0-9]+)([eE][+-]?[0-9]+)?"
_GROUPED = r"[+-]?[1-9][0-9]{0,2}(%s[0-9]{3})+(%s[0-9]+)?"
_YEAR_LAST = r"([0-9]{1,2})[./-]([0-9]{1,2})[./-]([0-9]{4})\b"
_DATE = r"[0-9]{4}-[0-9]{2}-[0-9]{2}"
_TIME = _DATE + r"([T ][0-9]{2}:[0-9]{2}.*)?"
_MISFITS_SHARE = 0.05
"""A column with more cells than this that are not numbers, or not times, is text."""


def looks_like_data(cell: str) -> bool:
    return bool(
        re.fullmatch(f"{_ANY_NUMBER}|{_TIME}|{_YEAR_LAST}.*", cell.strip().replace(",", "."))
    )


class Habits(NamedTuple):
    """How a file spells numbers and dates, as far as its start shows it."""

    point: str
    """The decimal mark, or nothing. 1,234 shows nothing."""
    day_first: bool | None

    @classmethod
    def of(cls, cells: Collection[str], head: bytes, separator: str) -> "Habits":
        marks = {
            match[1]
            for cell in cells
            if (
                match := re.fullmatch(
                    r"[+-]?[0-9]+(?:[.,][0-9]{3})*([.,])(?:[0-9]{1,2}|[0-9]{4,})", cell.strip()
                )
            )
            and cell.count(match[1]) == 1
        }
        # Where commas part cells, one inside a cell more likely parts a list than decimals.
        point = "." if separator == "," else marks.pop() if len(marks) == 1 else ""
        dates = (
            set(re.findall(rb"(?<![0-9./-])" + _YEAR_LAST.encode(), head))
            if any(re.match(_YEAR_LAST, cell.strip()) for cell in cells)
            else set()
        )
        orders = {int(a) > 12 for a, b, _ in dates if max(int(a), int(b)) > 12}
        return cls(point, orders.pop() if len(orders) == 1 else None)


def _matches(texts: Column, pattern: str) -> Column:
    return pc.match_substring_regex(texts, f"^({pattern})$")


def _count(mask: Column) -> int:
    return int(pc.sum(mask).as_py() or 0)


class Cells:
    def __init__(self, texts: Column, missing: Collection[str], habits: Habits) -> None:
        self._texts, self._marks = texts, missing
        self._point, self._day_first = habits

    def _values(self) -> Column:
        """The cells, trimmed, with the marks for "missing" as NULL."""
        trimmed = pc.utf8_trim_whitespace(self._texts)
        marks = pa.array([*_MISSING, *(mark.lower() for mark in self._marks)])
        return pc.if_else(pc.is_in(pc.utf8_lower(trimmed), marks), None, trimmed)

    def _pointed(self, values: Column) -> Column:
        """Numbers with a full stop for a point, and nothing between the thousands."""
        between = {",": ".", ".": ","}.get(self._point)
        if between and _count(pc.match_substring(values, between)):
            grouped = _matches(values, _GROUPED % (re.escape(between), re.escape(self._point)))
            values = pc.if_else(grouped, pc.replace_substring(values, between, ""), values)
        return values if self._point == "." else pc.replace_substring(values, ",", ".")

    def _year_first(self, values: Column) -> Column:
        """Dates in digits, as ISO 8601 has them. 01/02/2026 stays as it is unless the file shows which it is."""
        if pc.all(_matches(values, _TIME)).as_py():
            return values
        rules = [(r"^([0-9]{4})[./]([0-9]{1,2})[./]([0-9]{1,2})\b", r"\1-\2-\3")]
        if self._day_first is not None:
            rules.append(("^" + _YEAR_LAST, r"\3-\2-\1" if self._day_first else r"\3-\1-\2"))
        padding = [
            r"^([0-9]{4}-)([0-9]-)",
            r"^([0-9]{4}-[0-9]{2}-)([0-9]\b)",
            f"^({_DATE} )([0-9]:)",
        ]
        for pattern, replacement in [*rules, *((short, r"\10\2") for short in padding)]:
            values = pc.replace_substring_regex(values, pattern, replacement, max_replacements=1)
        return values

    def sniff(self) -> Shape:
        values = self._values().drop_null()
        if not (count := len(values)):
            return shapes.NULL

        def mostly(fitting: int) -> bool:
            return count - fitting <= max(1, count * _MISFITS_SHARE) and fitting * 2 > count

        if mostly(_count(_matches(pc.utf8_lower(values), "true|false"))):
            return shapes.BOOLEAN
        dated = self._year_first(values.filter(_matches(values, "[0-9]+[./-][0-9]+[./-][0-9].*")))
        if mostly(times := _count(_matches(dated, _TIME))):
            return shapes.DATE if _count(_matches(dated, _DATE)) == times else shapes.TIME
        commas = values.filter(pc.match_substring(values, ","))
        # Ids and codes: leading zeros, or too many digits. And 1,234, which may be a thousand.
        codes = _count(_matches(values, "0[0-9]+|[0-9]{20,}|9[3-9][0-9]{17}|92[3-9][0-9]{16}"))
        unclear = not self._point and 0 < len(commas) == _count(
            _matches(commas, _GROUPED % (",", "[.]"))
        )
        numbers = _count(_matches(self._pointed(values), _NUMBER))
        return shapes.INTEGER if mostly(numbers) and not (codes or unclear) else shapes.TEXT

    def read(self, shape: Shape, declared: bool) -> tuple[Column, Column | None]:
        """The column, and a mask of the cells that do not fit. Integers widen unless declared."""
        if shape == shapes.TEXT:
            return pc.if_else(pc.equal(self._texts, ""), None, self._texts), None
        values = self._values()
        match shape.kind:
            case "null":
                return pa.nulls(len(values)), None
            case "boolean":
                truths = pa.array(["false", "true", "0", "1"][: 4 if declared else 2])
                result = pc.equal(pc.bit_wise_and(pc.index_in(pc.utf8_lower(values), truths), 1), 1)
            case "time" | "date":
                result = read_times(
                    _only(
                        self._year_first(values),
                        _TIME if shape.kind == "time" or declared else _DATE,
                    ),
                    shape.kind,
                )
            case _:
                result = _numbers(
                    _only(self._pointed(values), _ANY_NUMBER if declared else _NUMBER),
                    shape,
                    declared,
                )
        misfits = (
            pc.and_(pc.is_valid(values), pc.is_null(result))
            if result.null_count > values.null_count
            else None
        )
        if shape.kind in ("integer", "double"):
            # A mark such as -200 is a number, however many decimals it is written with.
            for mark in filter(re.compile(_ANY_NUMBER).fullmatch, self._marks):
                result = pc.if_else(
                    pc.equal(result.cast(pa.float64(), safe=False), float(mark)), None, result
                )
        return result, misfits


def _only(values: Column, pattern: str) -> Column:
    fits = _matches(values, pattern)
    return values if pc.all(fits).as_py() else pc.if_else(fits, values, None)


def _numbers(values: Column, shape: Shape, declared: bool) -> Column:
    values = pc.utf8_ltrim(values, "+")
    if shape == shapes.INTEGER:
        whole = pc.replace_substring_regex(values, r"\.0*$", "") if declared else values
        if declared or not _count(pc.match_substring_regex(whole, "[.eE]")):
            whole = _only(whole, "-?[0-9]{1,19}") if declared else whole
            try:
                return whole.cast(pa.int64())
            except pa.ArrowInvalid:
                numbers = [
                    int(text) if text and len(text) < 21 else None for text in whole.to_pylist()
                ]
                return pa.array(
                    [
                        n
                        if n is not None and shapes.INTEGER_MIN <= n <= shapes.INTEGER_MAX
                        else None
                        for n in numbers
                    ],
                    pa.int64(),
                )
    doubles = values.cast(pa.float64())
    if (pc.max(pc.abs(doubles)).as_py() or 0) < shapes.EXACT_IN_DOUBLE:
        return doubles
    exact = [
        number is not None
        and abs(number) != float("inf")
        and (not text.lstrip("-").isdigit() or int(text) == number)
        for text, number in zip(values.to_pylist(), doubles.to_pylist(), strict=True)
    ]
    return pc.if_else(pa.array(exact), doubles, None)
