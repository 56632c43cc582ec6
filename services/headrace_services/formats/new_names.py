"""Judges a CSV row of words that has the width of the header in force, and at most one of its names.

It may be a header with new names, or a record such as `Tromso,offline,calm`. Taking one for the other
puts values under the wrong names. So only the input's structure and the stream's declarations count,
never what a word means, and a row that they leave open is refused.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

from headrace_dscl.values import show
from headrace_services.formats.declared import Declared
from headrace_services.formats.grammar import Grammar, Row
from headrace_services.formats.header import Header, kinds_of, stem
from headrace_services.formats.header_changes import is_known_title
from headrace_services.formats.records import InputError

SEARCH_BYTES = 2**20
"""How much of an input's start, and of what follows a row, is searched for that row's cells."""
_NEARBY_BYTES = 2**14


class AmbiguousRowError(InputError):
    """A row may be a header or a record, for all that has been read so far."""

    def __init__(self, row: Row, header: Header) -> None:
        columns = ", ".join(header.names[index] for index in header.typed)
        word = row.cells[header.typed[0]]
        advice = (
            f'for a header, declare <field name="{word}" type="…"/> in its <stream>; '
            f'for a record, give its <stream> missing="{word}", '
            'or declare those columns, as type="json" to keep the words; '
            'if all the lines above it are a title, give its <stream> skip="…"'
        )
        super().__init__(
            f"the row {show(','.join(row.cells))} may be a header with new names, "
            f"or a record with words in {columns}; {advice}"
        )


def has_header_sign(row: Row, above: list[Row], header: Header, declared: Declared) -> bool:
    """Return whether a row, or the title `above` it, shows a header without the rows below."""
    if any(line.has_byte_order_mark or is_known_title(line, header) for line in above):
        return True
    return row.has_byte_order_mark or _has_name(row, header, declared)


def kinds_change_places(record: Row, header: Header) -> bool:
    """Return whether a record has data where there was text, and text where there was data."""
    kinds = zip(record.cells, header.kinds, kinds_of([record], len(header.kinds)), strict=False)
    changes = {(old == "text", new == "text") for cell, old, new in kinds if cell}
    return {(True, False), (False, True)} <= changes


def is_declared_record(header: Header, declared: Declared) -> bool:
    """Return whether the stream says what becomes of a word in each column of numbers or times."""
    return all(header.names[index] in declared.types for index in header.typed)


def occurs_in(text: memoryview, row: Row, header: Header, grammar: Grammar) -> bool:
    """Return whether another record in `text` has one of the row's cells in the same column.

    A row without data may be a header itself, so it counts only for a word in place of a number or a
    time that is no header's name.
    """
    names = header.known_names
    words = [index for index in header.typed if stem(row.cells[index]) not in names]
    # A frequent word is found nearby, and by a pattern that `re` has compiled already.
    nearby = _similar_rows(text[:_NEARBY_BYTES], row, header.typed, grammar)
    for other in chain(nearby, _similar_rows(text, row, range(len(row.cells)), grammar)):
        if len(other.cells) != len(row.cells) or other.cells == row.cells:
            continue
        if other.has_data or any(other.cells[index] == row.cells[index] for index in words):
            return True
    return False


def _similar_rows(
    text: memoryview, row: Row, columns: Iterable[int], grammar: Grammar
) -> Iterator[Row]:
    """Yield the lines that match the row in one of some columns. Digits may differ, as in `S004`."""
    sep = re.escape(grammar.separator).encode()
    any_cell = rb'(?> *"[^"\n]*"|)[^%b\n]*+%b' % (sep, sep)
    choices = []
    for index in columns:
        if cell := row.cells[index]:
            form = b"[0-9]++".join(map(re.escape, re.split(b"[0-9]+", cell.encode())))
            choices.append(rb'(?:%b){%d}[ "]*+%b' % (any_cell, index, form))
    pattern = rb'(?m)^(?:%b)[ "]*+(?![^%b\r\n]).*\n?' % (b"|".join(choices), sep)
    for line in re.finditer(pattern, text):
        yield Row(grammar, bytes(line[0]), line.start())


def _has_name(row: Row, header: Header, declared: Declared) -> bool:
    """Return whether a cell is the name of its own column, or a declared field that has no column."""
    for cell, name, kind in zip(row.cells, header.names, header.kinds, strict=False):
        if cell in declared.types and cell not in header.names:
            return True
        if cell.casefold() == name.casefold():
            return True
        # Among text, `Station (north)` may well be a value of the column `station`.
        if kind != "text" and stem(cell) == stem(name) != "":
            return True
    return False
