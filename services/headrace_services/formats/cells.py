"""The cells of a CSV column, which are text or NULL if empty, as the numbers, times or booleans that they spell."""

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
_NUMBER = r"[+-]?((0|[1-9][0-9]*)([.][0-9]*)?|[.][0-9]+)([eE][+-]?[0-9]+)?"
_ANY_NUMBER = r"[+-]?([0-9]+([.][0-9]*)?|[.][0-9]+)([eE][+-]?[0-9]+)?"
_GROUPED = r"[+-]?[1-9][0-9]{0,2}(%s[0-9]{3})+(%s[0-9]+)?"
_SPACING = "[\u00a0\u202f\u2009'’]"
"""What spreadsheets put between thousands. A plain space may as well be in a telephone number."""
_DATE = r"[0-9]{4}-[0-9]{2}-[0-9]{2}"
_TIME = _DATE + r"([T ][0-9]{2}:[0-9]{2}.*)?"
_WORDY = (
    r"(?i)([0-9]{1,2}[ -][a-z]{3,9}[ -]|[a-z]{3,9} [0-9]{1,2},? )[0-9]{4}\b.*|[0-9-]{10} .*[ap]m"
)
_WORDY_DAYS = ("%d %b %Y", "%d-%b-%Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y")
_CLOCKS = (" %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_ROUTES = {
    "integer": [[pa.int64()]], "double": [[pa.float64()]], "date": [[pa.date32()]],
    "time": [[TIME], [pa.timestamp("us"), TIME]],
}  # fmt: skip
_MISFITS_SHARE = 0.05
"""A column with more cells than this that are not numbers, or not times, is text."""


def looks_like_data(cell: str) -> bool:
    return bool(
        re.fullmatch(f"{_ANY_NUMBER}|{_TIME}|{YEAR_LAST}.*", cell.strip().replace(",", "."))
    )


def _matches(texts: Column, pattern: str) -> Column:
    return pc.match_substring_regex(texts, f"^({pattern})$")


def _count(mask: Column) -> int:
    return int(pc.sum(mask).as_py() or 0)


class Cells:
    def __init__(
        self, name: str, texts: Column, missing: Collection[str], dialect: CsvDialect
    ) -> None:
        self._name, self._texts, self._marks = name, texts, missing
        self._point, self._day_first = dialect

    def _values(self) -> Column:
        """The cells, trimmed, with the marks for "missing" as NULL."""
        trimmed = pc.utf8_trim_whitespace(self._texts)
        marks = pa.array([*_MISSING, *(mark.lower() for mark in self._marks)])
        return pc.if_else(pc.is_in(pc.utf8_lower(trimmed), marks), None, trimmed)

    def _pointed(self, values: Column) -> Column:
        """Numbers with a full stop for a point, and nothing between the thousands."""
        if _count(pc.match_substring_regex(values, _SPACING)):
            spaced = _matches(values, _GROUPED % (_SPACING, "[.,]"))
            values = pc.if_else(spaced, pc.replace_substring_regex(values, _SPACING, ""), values)
        between = {",": ".", ".": ","}.get(self._point)
        if between and _count(pc.match_substring(values, between)):
            grouped = _matches(values, _GROUPED % (re.escape(between), re.escape(self._point)))
            values = pc.if_else(grouped, pc.replace_substring(values, between, ""), values)
        return values if self._point == "." else pc.replace_substring(values, ",", ".")

    def _year_first(self, values: Column) -> Column:
        """Dates as ISO 8601 has them."""
        if pc.all(_matches(values, _TIME)).as_py() and not _count(
            pc.ends_with(values, "m", ignore_case=True)
        ):
            return values
        rules = [(r"^([0-9]{4})[./]([0-9]{1,2})[./]([0-9]{1,2})\b", r"\1-\2-\3")]
        year_last = values.filter(_matches(values, YEAR_LAST + ".*"))
        if self._day_first is not None:
            rules.append(("^" + YEAR_LAST, r"\3-\2-\1" if self._day_first else r"\3-\1-\2"))
        elif len(year_last) * 2 > len(values) - values.null_count:
            raise self._unclear(
                year_last,
                "may have the day or the month first",
                'dates="day-first" or dates="month-first"',
            )
        padding = [
            r"^([0-9]{4}-)([0-9]-)",
            r"^([0-9]{4}-[0-9]{2}-)([0-9]\b)",
            f"^({_DATE} )([0-9]:)",
        ]
        for pattern, replacement in [*rules, *((short, r"\10\2") for short in padding)]:
            values = pc.replace_substring_regex(values, pattern, replacement, max_replacements=1)
        if _count(is_wordy := _matches(values, _WORDY)):
            wordy = pc.if_else(is_wordy, values, None)
            days = by_formats(wordy, [*_WORDY_DAYS]).cast(pa.date32()).cast(pa.string())
            times = by_formats(
                wordy, [day + clock for day in (*_WORDY_DAYS, "%Y-%m-%d") for clock in _CLOCKS]
            )
            values = pc.coalesce(days, times.cast(pa.string()), values)
        return values

    def _unclear(self, cells: Column, doubt: str, choices: str) -> InputError:
        return InputError(
            f"in the column {self._name!r}, {cells[0].as_py()} {doubt}, and no cell shows which; give its <stream> "
            f'{choices}, or keep it as text with <field name="{self._name}" type="string"/>'
        )

    def _validate_marks(self, values: Column) -> None:
        """1,234 is a thousand times 1,234, by where it was written."""
        if not self._point:
            marked = values.filter(pc.match_substring_regex(values, "[.,]"))
            if 0 < len(marked) == _count(_matches(marked, r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")):
                raise self._unclear(
                    marked,
                    "may have a decimal mark or a mark between thousands",
                    'decimal="," or decimal="."',
                )

    def sniff(self) -> Shape:
        values = self._values().drop_null()
        if not (count := len(values)):
            return shapes.NULL

        def mostly(fitting: int) -> bool:
            return count - fitting <= max(1, count * _MISFITS_SHARE) and fitting * 2 > count

        if mostly(_count(_matches(pc.utf8_lower(values), "true|false"))):
            return shapes.BOOLEAN
        dated = values.filter(_matches(values, f"[0-9]+[./-][0-9]+[./-][0-9].*|{_WORDY}"))
        if mostly(len(dated)) and mostly(
            times := _count(_matches(dated := self._year_first(dated), _TIME))
        ):
            return shapes.DATE if _count(_matches(dated, _DATE)) == times else shapes.TIME
        # Ids and codes: leading zeros, telephone numbers, or too many digits.
        codes = _count(
            _matches(values, "0[0-9]+|[+][0-9]{8,}|[0-9]{20,}|9[3-9][0-9]{17}|92[3-9][0-9]{16}")
        )
        numbers = _count(_matches(self._pointed(values), _NUMBER))
        return shapes.INTEGER if mostly(numbers) and not codes else shapes.TEXT

    def _quickly(self, shape: Shape, form: str) -> Column | None:
        """The column, if Arrow reads every cell and is sure to read it as the rules below would."""
        texts = self._texts
        if shape.kind not in ("integer", "double", "time", "date") or form or self._marks:
            return None
        if self._point != "." and shape.kind == "double":
            if self._point != "," or _count(pc.match_substring(texts, ".")):
                return None
            texts = pc.replace_substring(texts, ",", ".")
        for route in _ROUTES[shape.kind]:
            with suppress(pa.ArrowInvalid):
                result = texts.cast(route[0]).cast(route[-1])
                break
        else:
            return None
        if shape.kind in ("time", "date"):
            return result
        # Arrow also takes 007, 0x1F and inf, and rounds.
        noughts = texts.filter(pc.or_(pc.starts_with(texts, "0"), pc.starts_with(texts, "-0")))
        is_odd = (
            shape.kind == "double"
            and not pc.all(pc.less(pc.abs(result), shapes.EXACT_IN_DOUBLE)).as_py()
        )
        return None if is_odd or _count(pc.match_substring_regex(noughts, "^-?0[^.]")) else result

    def read(self, shape: Shape, declared: bool, form: str = "") -> tuple[Column, Column | None]:
        """The column, and a mask of the cells that do not fit. Integers widen unless declared."""
        if shape == shapes.TEXT:
            return self._texts, None
        if (result := self._quickly(shape, form)) is not None:
            return result, None
        values = self._values()
        match shape.kind:
            case "null":
                return pa.nulls(len(values)), None
            case "boolean":
                truths = pa.array(["false", "true", "0", "1"][: 4 if declared else 2])
                result = pc.equal(pc.bit_wise_and(pc.index_in(pc.utf8_lower(values), truths), 1), 1)
            case "time" | "date":
                spelt = (
                    f"{_TIME}|{_ANY_NUMBER}"
                    if declared
                    else _TIME
                    if shape.kind == "time"
                    else _DATE
                )
                result = read_times(
                    values if form else _only(self._year_first(values), spelt), shape.kind, form
                )
            case _:
                self._validate_marks(values)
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
