"""Decides whether a CSV log continues, after a rotation, with a record or with a header."""

from typing import NamedTuple

from headrace_services.formats.cells import looks_like_data
from headrace_services.formats.grammar import Grammar
from headrace_services.formats.header import Header


class CsvHeader(NamedTuple):
    """The last header of a CSV file, for judging the first line of the file that follows it."""

    grammar: Grammar
    header: Header
    prefix: bytes
    """The header's text in the file's encoding, to put before the records of another file."""

    def cells(self, data: bytes) -> list[str]:
        """Return the cells of the first line of `data`, or [] unless it has one for each column."""
        row = next(self.grammar.rows(data), None)
        return row.cells if row and len(row.cells) == len(self.header.names) else []

    def is_record(self, cells: list[str]) -> bool:
        """Return whether a line is more likely a record than a header.

        This is a heuristic: a record may hold a column's name as a value, and a new header may
        rename a column.
        """
        if not cells:
            return False
        names = self.header.names
        if any(map(looks_like_data, cells)) and not any(map(looks_like_data, names)):
            return True
        are_mostly_names = 2 * sum(cell in names for cell in cells) > len(cells)
        is_any_in_place = any(cell == name for cell, name in zip(cells, names, strict=True))
        return not (are_mostly_names or is_any_in_place)

    def may_be_record(self, cells: list[str]) -> bool:
        """Return whether a presumed header has new names, and nothing rules out that it is a
        record.
        """
        names = self.header.names
        if all(cell in names or not cell for cell in cells):
            return False
        has_name_for_number = any(
            cell in names and kind != "text"
            for cell, kind in zip(cells, self.header.kinds, strict=False)
        )
        return not has_name_for_number
