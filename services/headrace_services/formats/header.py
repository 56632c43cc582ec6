"""A CSV header, with all that the lines around it say about the records below it."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from headrace_dscl import shapes
from headrace_dscl.shapes import Shape
from headrace_engine.rows.json_parsing import FIELDS_MAX
from headrace_services.formats.grammar import Row
from headrace_services.formats.number_cells import looks_like_number
from headrace_services.formats.quoting import Quoting
from headrace_services.formats.records import InputError
from headrace_services.formats.time_cells import looks_like_time

CellKind = Literal["time", "number", "text"]
TOA5 = "TOA5"
"""The first cell of a Campbell Scientific logger's file, on the line above the header."""
ANNOTATION = "#(?:group|datatype|default)"
"""The first cell of each line that InfluxDB writes above a header."""
_INFLUX_TYPES = {
    "string": shapes.TEXT, "tag": shapes.TEXT, "measurement": shapes.TEXT,
    "double": shapes.DOUBLE, "long": shapes.INTEGER, "boolean": shapes.BOOLEAN,
}  # fmt: skip


class Header(Struct, frozen=True, omit_defaults=True):
    """The header that is in force at some point of a CSV input. It is stored with a source offset."""

    text: str = ""
    """The lines that must stand above one of its records for that to be read again."""
    cells: tuple[str, ...] = ()
    """The names as they are written."""
    names: tuple[str, ...] = ()
    """The names of the columns, all different."""
    unnamed: frozenset[str] = frozenset()
    """The names that were made up for columns whose header cell is blank."""
    earlier_names: tuple[str, ...] = ()
    """The `stem` of each name that only earlier headers of the input have, latest first."""
    is_quoted: bool = False
    """Whether all the names are in quotes."""
    titles: tuple[tuple[str, int], ...] = ()
    """For each line of its title: the first cell, and how many cells are filled."""
    is_toa5: bool = False
    stated: dict[str, Shape] = {}
    """By column: the type that an annotation gives it."""
    defaults: dict[str, str] = {}
    """By column: what an annotation says that an empty cell stands for."""
    kinds: tuple[CellKind, ...] = ()
    """What the first records hold in each column."""
    quoting: Quoting = Quoting.UNKNOWN
    is_sampled: bool = False
    """Whether `kinds` and `quoting` come from a look ahead. If not, the first record sets them."""
    has_records: bool = False
    """Whether a record has followed. Until then, a row of units may."""

    @classmethod
    def of(cls, row: Row, cells: Sequence[str], above: Sequence[Row], text: str) -> Header:
        """`cells` are the row's, with a blank for any column that it leaves out."""
        names, unnamed = _column_names(cells)
        annotations = {line.cells[0]: line.cells for line in above if is_annotation(line)}
        types = dict(zip(names[1:], annotations.get("#datatype", [])[1:], strict=False))
        defaults = zip(names[1:], annotations.get("#default", [])[1:], strict=False)
        # A line that could be a record must not make titles of the records that begin like it.
        titles = [
            line
            for line in above
            if len(line.cells) != len(cells) or len(line.filled) * 2 <= len(cells)
        ]
        return cls(
            text=text,
            cells=tuple(row.cells),
            names=names,
            unnamed=unnamed,
            is_quoted=not any(row.bare_cells),
            titles=tuple((line.cells[0], len(line.filled)) for line in titles),
            is_toa5=any(line.cells[0] == TOA5 for line in above),
            stated={name: _INFLUX_TYPES.get(kind, shapes.NULL) for name, kind in types.items()},
            defaults={name: value for name, value in defaults if value},
        )

    @property
    def typed(self) -> list[int]:
        """The indices of the columns that hold numbers or times."""
        return [index for index, kind in enumerate(self.kinds) if kind != "text"]

    @property
    def known_names(self) -> list[str]:
        """The `stem` of each of its names, and of earlier headers' names."""
        return [name for name in (*map(stem, self.cells), *self.earlier_names) if name]

    def after(self, before: Header) -> Header:
        """Return this header with what it takes over from the one before it."""
        own = set(self.known_names)
        earlier = [name for name in dict.fromkeys(before.known_names) if name not in own]
        return replace(
            self,
            earlier_names=tuple(earlier[:FIELDS_MAX]),
            titles=self.titles or before.titles,
            kinds=before.kinds,
            quoting=before.quoting,
        )

    @property
    def width_min(self) -> int:
        """How many cells a record must have. It may leave out the unnamed columns at the end."""
        width = len(self.names)
        while width and self.names[width - 1] in self.unnamed:
            width -= 1
        return width

    def has_room_for(self, cells: Sequence[str]) -> bool:
        """Return whether a record has the right number of cells."""
        return len(cells) >= self.width_min and not any(map(str.strip, cells[len(self.names) :]))


def is_annotation(row: Row) -> bool:
    """Return whether a row is one of InfluxDB's, or the first line of a TOA5 file."""
    return row.cells[0] == TOA5 or bool(re.match(rf"{ANNOTATION}($| )", row.cells[0]))


def stem(name: str) -> str:
    """Return a name without letter case, punctuation or a unit in brackets."""
    return re.sub(r"(?<=.)[(\[].*|[\W_]", "", name).casefold()


def kinds_of(records: Sequence[Row], width: int) -> tuple[CellKind, ...]:
    """Return what most of the filled cells of each column are."""
    kinds: list[CellKind] = []
    for index in range(width):
        cells = [row.cells[index] for row in records if index < len(row.cells)]
        counts = Counter(_kind_of(cell) for cell in cells if cell)
        kinds.append(counts.most_common(1)[0][0] if counts else "text")
    return tuple(kinds)


def quoting_of(records: Sequence[Row], is_header_quoted: bool) -> Quoting:
    """Return how some records use quotes."""
    bare = {cell.lower() for row in records for cell in row.bare_cells}
    bare -= {"", "na", "nan", "null", "\\n"}
    values = {cell for cell in bare if looks_like_number(cell) or cell in ("true", "false")}
    if values:
        has_bare_text = any(not looks_like_time(cell) for cell in bare - values)
        return Quoting.TEXT if is_header_quoted and not has_bare_text else Quoting.SOME
    has_numbers = any(looks_like_number(cell) for row in records for cell in row.cells)
    return Quoting.ALL if has_numbers else Quoting.UNKNOWN


def _kind_of(cell: str) -> CellKind:
    if looks_like_time(cell):
        return "time"
    return "number" if looks_like_number(cell) else "text"


def _column_names(cells: Sequence[str]) -> tuple[tuple[str, ...], frozenset[str]]:
    """Name each column, and say which had no name. A blank or repeated name gets its number."""
    if len(cells) > FIELDS_MAX:
        raise InputError(f"it has over {FIELDS_MAX} columns")
    taken = set(cells)
    names: dict[str, None] = {}
    unnamed = set()
    for number, cell in enumerate(cells, 1):
        name = cell
        if not name or name in names:
            name = f"{name or 'column'}_{number}"
            while name in taken:
                name += "_"
        if not cell:
            unnamed.add(name)
        names[name] = None
    return tuple(names), frozenset(unnamed)
