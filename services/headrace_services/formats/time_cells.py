"""Finds and reads the dates and times among the cells of one CSV column."""

import re
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows.tables import TIME, Column
from headrace_services.formats.cell_patterns import ambiguity_error, count, matches, null_unless
from headrace_services.formats.declared import Declared
from headrace_services.formats.dialect import YEAR_LAST, CsvDialect
from headrace_services.formats.times import by_formats, read_times

_EPOCH_NUMBER = r"[+-]?([0-9]+([.][0-9]*)?|[.][0-9]+)([eE][+-]?[0-9]+)?"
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


def looks_like_time(cell: str) -> bool:
    """Return whether one cell is a date or a time."""
    return bool(re.fullmatch(f"{_TIME}|{YEAR_LAST}.*", cell) or re.fullmatch(_WORDY, cell))


class TimeCells:
    """Reads one column's cells as the kind "date" or "time"."""

    def __init__(self, name: str, dialect: CsvDialect, declared: Declared) -> None:
        self._name = name
        self._day_first = dialect.day_first
        self._is_declared = name in declared.types
        self._format = declared.formats.get(name, "")

    def is_like_time(self, values: Column) -> Column:
        """Return a mask of the cells that are worth reading as dates or times."""
        return matches(values, f"[0-9]+[./-][0-9]+[./-][0-9].*|{_WORDY}")

    def cast(self, texts: Column, kind: str) -> Column | None:
        """Have Arrow convert untrimmed cells. Return None unless `read` is sure to give the same."""
        if self._format:
            return None
        parsed_types = [pa.date32()] if kind == "date" else [TIME, pa.timestamp("us")]
        for parsed_type in parsed_types:
            with suppress(pa.ArrowInvalid):
                return texts.cast(parsed_type).cast(parsed_types[0])
        return None

    def read(self, values: Column, kind: str) -> Column:
        """Convert trimmed cells, with NULL for each that does not fit.

        Unless the field is declared, a number is no time, and a time of day does not fit a date.
        """
        if self._format:
            return read_times(values, kind, self._format)
        if self._is_declared:
            pattern = f"{_TIME}|{_EPOCH_NUMBER}"
        elif kind == "time":
            pattern = _TIME
        else:
            pattern = _DATE
        return read_times(null_unless(self._normalised_dates(values), pattern), kind)

    def _normalised_dates(self, values: Column) -> Column:
        """Rewrite dates and times as ISO 8601. Any other text stays as it is."""
        is_all_iso = pc.all(matches(values, _TIME)).as_py()
        if is_all_iso and not count(pc.ends_with(values, "m", ignore_case=True)):  # AM or PM.
            return values

        rules = [(r"^([0-9]{4})[./]([0-9]{1,2})[./]([0-9]{1,2})\b", r"\1-\2-\3")]
        if self._day_first is None:
            year_last = values.filter(matches(values, YEAR_LAST + ".*"))
            if len(year_last) * 2 > len(values) - values.null_count:
                raise ambiguity_error(
                    self._name,
                    year_last,
                    "may have the day or the month first",
                    'dates="day-first" or dates="month-first"',
                )
        else:
            rules.append(("^" + YEAR_LAST, r"\3-\2-\1" if self._day_first else r"\3-\1-\2"))
        rules += [(pattern, r"\10\2") for pattern in _ONE_DIGIT_PARTS]
        for pattern, replacement in rules:
            values = pc.replace_substring_regex(values, pattern, replacement, max_replacements=1)

        is_wordy = matches(values, _WORDY)
        if count(is_wordy):
            wordy = pc.if_else(is_wordy, values, None)
            days = by_formats(wordy, [*_WORDY_DAYS]).cast(pa.date32()).cast(pa.string())
            formats = [day + time for day in (*_WORDY_DAYS, "%Y-%m-%d") for time in _TIMES_OF_DAY]
            times = by_formats(wordy, formats).cast(pa.string())
            values = pc.coalesce(days, times, values)
        return values
