"""The CSV dialect: how a file writes numbers and dates, inferred from those of its cells that show it."""

import re
from collections.abc import Collection
from typing import NamedTuple

from headrace_services.formats.declared import Declared

YEAR_LAST = r"([0-9]{1,2})[./-]([0-9]{1,2})[./-]([0-9]{4})\b"
"""A date such as 01/02/2026, which may have the day or the month first."""
_DATES = re.compile(rb"(?<![0-9./-])" + YEAR_LAST.encode())
MINUS_SIGNS = "\u2212\u2013\ufe63\uff0d"
"""What stands for a minus besides the hyphen: the Unicode minus, the en dash, and their like."""
_SHOWS_DECIMAL_MARK = re.compile(
    f"[+{MINUS_SIGNS}-]?"
    r"(?:[0-9]+(?:[.,][0-9]{3})*([.,])(?:[0-9]{1,2}|[0-9]{4,})"
    r"|(?:0|[0-9]{4,}|[0-9]+(?:[.,][0-9]{3})+)([.,])[0-9]{3})"
)
"""A number whose last mark must be the decimal mark, unless the same character also comes earlier."""


class CsvDialect(NamedTuple):
    """The decimal mark and the order of day and month. It is stored, as part of a stream's schema."""

    point: str = ""
    """The decimal mark, or "" if it is unknown. A number such as 1,234 does not show it."""
    day_first: bool | None = None
    """Whether 01/02/2026 is in February, or None if that is unknown."""

    @classmethod
    def from_cells(cls, cells: Collection[str], separator: str) -> CsvDialect:
        """Infer the decimal mark from a sample. It stays unknown if the cells disagree."""
        # Where commas separate cells, a comma inside a cell is more likely in a list than a number.
        if separator == ",":
            return cls(".")
        marks = set()
        for cell in cells:
            if match := _SHOWS_DECIMAL_MARK.fullmatch(cell.strip()):
                mark = match[1] or match[2]
                if cell.count(mark) == 1:
                    marks.add(mark)
        return cls(marks.pop() if len(marks) == 1 else "")

    def with_date_order(self, data: bytes) -> CsvDialect:
        """Infer the order from dates with a day above 12. It is unknown if those disagree."""
        orders = set()
        for first, second, _ in set(_DATES.findall(data)):
            if (int(first) > 12) != (int(second) > 12):
                orders.add(int(first) > 12)
        return self._replace(day_first=orders.pop() if len(orders) == 1 else None)

    def resolved(self, declared: Declared, earlier: CsvDialect) -> CsvDialect:
        """Return the dialect to use: what is declared, or else this, or else the stream's `earlier`."""
        day_first = earlier.day_first if self.day_first is None else self.day_first
        if declared.dates:
            day_first = declared.dates == "day-first"
        return CsvDialect(declared.decimal or self.point or earlier.point, day_first)
