"""Decides whether a CSV log continues, after a rotation, with a record or with a header."""

from typing import NamedTuple

from headrace_services.formats.cells import looks_like_data
from headrace_services.formats.jsonlines import BOM
from headrace_services.formats.layout import CsvLayout


class CsvHeader(NamedTuple):
    """The header of a CSV file, for judging the first line of the file that follows it."""

    layout: CsvLayout
    text: bytes
    """All the bytes before the first record."""
    first_record: bytes

    def cells(self, data: bytes) -> list[str]:
        """Return the cells of the first line of `data`, or [] unless it has one for each column."""
        for _, cells in self.layout.grammar.records(data.removeprefix(BOM)):
            if isinstance(cells, str) or len(cells) != len(self.layout.names):
                return []
            return [cell.strip() for cell in cells]
        return []

    def is_record(self, cells: list[str]) -> bool:
        """Return whether a line is more likely a record than a header.

        This is a heuristic: a record may hold a column's name as a value, and a new header may
        rename a column.
        """
        if not cells:
            return False
        names = self.layout.names
        if any(map(looks_like_data, cells)) and not any(map(looks_like_data, names)):
            return True
        are_mostly_names = 2 * sum(cell in names for cell in cells) > len(cells)
        is_any_in_place = any(cell == name for cell, name in zip(cells, names, strict=True))
        return not (are_mostly_names or is_any_in_place)

    def may_be_record(self, cells: list[str]) -> bool:
        """Return whether a presumed header has new names, and nothing rules out that it is a
        record.
        """
        names = self.layout.names
        if all(cell in names or not cell for cell in cells):
            return False
        values = self.cells(self.first_record)
        has_name_for_number = any(
            cell in names and looks_like_data(value)
            for cell, value in zip(cells, values, strict=False)
        )
        return not has_name_for_number
