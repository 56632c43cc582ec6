"""Finds the dates and times among the cells of one CSV column, and gives them to the reader of times."""

import re
from contextlib import suppress

import pyarrow as pa

from headrace_engine.rows.tables import Column
from headrace_engine.rows.times import TimeReader
from headrace_services.formats.cell_patterns import ambiguity_error, matches, null_unless
from headrace_services.formats.declared import Declared
from headrace_services.formats.dialect import YEAR_LAST, CsvDialect
from headrace_services.formats.times import read_times

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY = r"[0-9]{1,2}(st|nd|rd|th|\.)?"
_NUMERIC_DATE = rf"[0-9]{{4}}[./-][0-9]{{1,2}}[./-][0-9]{{1,2}}|{YEAR_LAST}"
_WORDY_DATE = (
    rf"([a-z]{{3,9}}\.?,? +)?({_DAY}[ /-]?{_MONTH}|{_MONTH}[ /-] ?{_DAY}),?[ /-]?[0-9]{{1,4}}"
    rf"|[0-9]{{4}}[ /-]{_MONTH}[ /-]{_DAY}"
)
_OTHER_ISO = r"[0-9]{4}-?(w[0-9]{2}-?[0-9]|[0-9]{3,4})t[0-9]{2}"
_DATE = f"(?i:{_NUMERIC_DATE}|{_WORDY_DATE})"
_TIME = rf"(?i:\[?({_NUMERIC_DATE}|{_WORDY_DATE}|{_OTHER_ISO}).*)"
"""How a date or a time starts. Without a declaration, 20260301 and 2026-060 may as well be ids."""
_DATE_ORDERS = {None: "", True: "day-first", False: "month-first"}


def looks_like_time(cell: str) -> bool:
    """Return whether one cell is a date or a time."""
    if not re.fullmatch(_TIME, cell):
        return False
    return cell[:4].isdigit() or not all(
        TimeReader(dates=order).refusal(cell) for order in ("day-first", "month-first")
    )


class TimeCells:
    """Reads one column's cells as the kind "date" or "time"."""

    def __init__(self, name: str, dialect: CsvDialect, declared: Declared) -> None:
        self._name = name
        self._dates = _DATE_ORDERS[dialect.day_first]
        self._zone = declared.timezone
        self._is_declared = name in declared.types
        self._format = declared.formats.get(name, "")

    def is_like_time(self, values: Column) -> Column:
        """Return a mask of the cells that are worth reading as dates or times."""
        return matches(values, _TIME)

    def cast(self, texts: Column, kind: str) -> Column | None:
        """Have Arrow convert untrimmed cells. Return None unless `read` is sure to give the same."""
        if self._format:
            return None
        if kind == "time":
            return TimeReader(self._zone).cast_iso(texts)
        with suppress(pa.ArrowInvalid):
            return texts.cast(pa.date32())
        return None

    def read(self, values: Column, kind: str) -> Column:
        """Convert trimmed cells, with NULL for each that does not fit.

        Unless the field is declared, a number is no time, and a time of day does not fit a date.
        """
        if not (self._format or self._dates):
            self._refuse_unknown_order(values)
        if not self._is_declared:
            values = null_unless(values, _TIME if kind == "time" else _DATE)
        return read_times(values, kind, self._format, self._zone, self._dates)

    def _refuse_unknown_order(self, values: Column) -> None:
        year_last = values.filter(matches(values, YEAR_LAST + ".*"))
        if len(year_last) * 2 > len(values) - values.null_count:
            raise ambiguity_error(
                self._name,
                year_last,
                "may have the day or the month first",
                'dates="day-first" or dates="month-first"',
            )
