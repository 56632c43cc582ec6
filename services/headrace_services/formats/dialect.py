"""How a CSV file spells numbers and dates, where it has to show that by example."""

import re
from collections.abc import Collection
from typing import NamedTuple

from headrace_services.formats.declared import Declared

YEAR_LAST = r"([0-9]{1,2})[./-]([0-9]{1,2})[./-]([0-9]{4})\b"
_DATES = re.compile(rb"(?<![0-9./-])" + YEAR_LAST.encode())
_TELLING = re.compile(
    r"[+-]?(?:[0-9]+(?:[.,][0-9]{3})*([.,])(?:[0-9]{1,2}|[0-9]{4,})"
    r"|(?:0|[0-9]{4,}|[0-9]+(?:[.,][0-9]{3})+)([.,])[0-9]{3})"
)
"""A number whose last mark cannot be one between thousands, if it has no other of the kind."""


class CsvDialect(NamedTuple):
    point: str = ""
    """The decimal mark, or nothing. 1,234 shows nothing."""
    day_first: bool | None = None

    @classmethod
    def of(cls, cells: Collection[str], separator: str) -> "CsvDialect":
        # Where commas part cells, one inside a cell more likely parts a list than decimals.
        if separator == ",":
            return cls(".")
        marks = {
            mark
            for cell in cells
            if (match := _TELLING.fullmatch(cell.strip()))
            and cell.count(mark := match[1] or match[2]) == 1
        }
        return cls(marks.pop() if len(marks) == 1 else "")

    def with_dates(self, data: bytes) -> "CsvDialect":
        orders = {
            int(a) > 12
            for a, b, _ in set(_DATES.findall(data))
            if max(int(a), int(b)) > 12 >= min(int(a), int(b))
        }
        return self._replace(day_first=orders.pop() if len(orders) == 1 else None)

    def settled(self, declared: Declared, earlier: "CsvDialect") -> "CsvDialect":
        """A declaration overrules what the file shows, and that what the stream's earlier files have."""
        day_first = earlier.day_first if self.day_first is None else self.day_first
        return CsvDialect(
            declared.decimal or self.point or earlier.point,
            declared.dates == "day-first" if declared.dates else day_first,
        )
