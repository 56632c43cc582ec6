"""Which events may share a segment file, and how they get their own schemas back.

Small batches of JSON seldom agree in schema. So a file has a widened schema, which is the union of
theirs. Only widenings that can be undone are allowed:

- A column or a struct's member that is absent, or has no type, takes the type that others have.
- Integers become doubles beside doubles, unless one is so large that a double might round it.

Such a file has two more hidden columns. `SCHEMA_NUMBER` numbers each event's own schema, and `SCHEMA`
has that schema, serialized, in the first row with each number.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl import shapes
from headrace_engine.rows import tables
from headrace_engine.rows.tables import HIDDEN, Column, Table
from headrace_engine.rows.uniting import unite

OFFSET = HIDDEN + "offset"
SCHEMA = HIDDEN + "schema"
SCHEMA_NUMBER = HIDDEN + "schema number"

_PADDING_CELLS = 2**16
"""Widening may add this many NULLs, or as many as there were values before, whichever is more."""
_OPEN_GROUPS = 16
"""How many of the groups that were last added to are tried for each newcomer."""
_LIST = "list"
_STRUCT = "struct"

type Path = tuple[str, ...]
"""The names that lead from a column to a member. The items of a list have the empty name."""


class Layout(NamedTuple):
    """What decides whether some events can share a file with others."""

    types: Mapping[Path, Any]
    """The Arrow type of each leaf, and a marker for each list and struct. None if it has no type."""
    wide: frozenset[Path]
    """The leaves that have an integer which a double might round."""
    rows: int
    cells: int
    """Rows times paths, before any widening."""

    @classmethod
    def of(cls, schema: bytes, wide: Iterable[Path] | None, rows: int) -> Layout:
        """Describe events by their serialized schema. If `wide` is None, any integer may be wide."""
        types = _types_by_path(schema)
        if wide is None:
            wide = (path for path, arrow in types.items() if arrow == pa.int64())
        return cls(types, frozenset(wide), rows, rows * len(types))

    def joined(self, other: Layout) -> Layout | None:
        """Return the layout of both together, or None if they clash or would be mostly NULL."""
        rows = self.rows + other.rows
        cells = self.cells + other.cells
        added = other.types.keys() - self.types.keys()
        if rows * (len(self.types) + len(added)) - cells > max(cells, _PADDING_CELLS):
            return None
        wide = self.wide | other.wide
        types = dict(self.types)
        for path, arrow in other.types.items():
            known = types.get(path)
            if known is None:
                types[path] = arrow
            elif arrow is not None and arrow != known:
                if {arrow, known} != {pa.int64(), pa.float64()} or path in wide:
                    return None
                types[path] = pa.float64()
        for parent in {path[:-1] for path in added}:
            if self.types.get(parent) == _STRUCT:
                members = [path[-1] for path in types if path[:-1] == parent]
                if not shapes.can_be_struct(members):
                    return None
        return Layout(types, wide, rows, cells)


def read_schema(serialized: bytes) -> Any:
    return pa.ipc.read_schema(pa.py_buffer(serialized))


@lru_cache(512)
def _types_by_path(schema: bytes) -> dict[Path, Any]:
    types: dict[Path, Any] = {}

    def visit(path: Path, arrow: Any) -> None:
        if pa.types.is_list(arrow):
            types[path] = _LIST
            visit((*path, ""), arrow.value_type)
        elif pa.types.is_struct(arrow) and shapes.can_be_struct(arrow.names):
            types[path] = _STRUCT
            for member in arrow:
                visit((*path, member.name), member.type)
        else:
            types[path] = None if pa.types.is_null(arrow) else arrow

    for field in read_schema(schema):
        visit((field.name,), field.type)
    return types


def wide_paths(events: Table) -> Iterator[Path]:
    """Yield the leaves of visible columns that have an integer which a double might round."""

    def visit(path: Path, values: Column) -> Iterator[Path]:
        if pa.types.is_list(values.type):
            yield from visit((*path, ""), pc.list_flatten(values))
        elif pa.types.is_struct(values.type):
            for name, member in zip(values.type.names, values.flatten(), strict=True):
                yield from visit((*path, name), member)
        elif pa.types.is_int64(values.type):
            extremes = pc.min_max(values).as_py().values()
            if any(abs(extreme or 0) > shapes.EXACT_IN_DOUBLE for extreme in extremes):
                yield path

    for name, values in tables.columns_of(events).items():
        if not name.startswith(HIDDEN):
            yield from visit((name,), values)


class _Group[T](NamedTuple):
    """Items that can share a file, and their layout together."""

    items: list[T]
    layout: Layout


def compatible_groups[T](items: Iterable[T], layout_of: Callable[[T], Layout]) -> list[list[T]]:
    """Sort items into groups, each of which can share a file. A group keeps its items' order."""
    groups: list[_Group[T]] = []
    for item in items:
        layout = layout_of(item)
        for index in reversed(range(len(groups))[-_OPEN_GROUPS:]):
            joined = groups[index].layout.joined(layout)
            if joined:
                members = groups.pop(index).items
                members.append(item)
                groups.append(_Group(members, joined))
                break
        else:
            groups.append(_Group([item], layout))
    return [group.items for group in groups]


def by_schema[T](items: Iterable[T], table_of: Callable[[T], Table]) -> dict[bytes, list[T]]:
    """Sort items by their tables' serialized schemas, which are much quicker to hash than schemas."""
    found: dict[bytes, list[T]] = {}
    for item in items:
        found.setdefault(table_of(item).schema.serialize().to_pybytes(), []).append(item)
    return found


def widened(parts: Sequence[Table]) -> Table:
    """Make one table, in order of `OFFSET`, of compatible tables whose last column that is."""
    alike = by_schema(parts, lambda part: part)
    groups = {schema: pa.concat_tables(own) for schema, own in alike.items()}
    if len(groups) == 1:
        (events,) = groups.values()
        return _in_order(events)

    pieces: dict[str, list[Column]] = {}
    positions: dict[str, list[Column]] = {}
    count = 0
    for number, events in enumerate(groups.values()):
        own_positions = pa.arange(count, count + len(events))
        count += len(events)
        numbers = {SCHEMA_NUMBER: tables.repeat(number, len(events))}
        for name, values in (tables.columns_of(events) | numbers).items():
            pieces.setdefault(name, []).append(values)
            positions.setdefault(name, []).append(own_positions)
    pieces[SCHEMA] = [pa.array(groups, pa.binary())]
    positions[SCHEMA] = [own.slice(0, 1) for own in positions[OFFSET]]

    # Each column is spread over the rows once, so that no part pays for the columns that it lacks.
    columns = {}
    for name in sorted(pieces, key=lambda name: (name.startswith(HIDDEN), name == OFFSET)):
        indices = pc.inverse_permutation(pa.concat_arrays(positions[name]), max_index=count - 1)
        columns[name] = unite(pieces[name]).take(indices)
    return _in_order(pa.table(columns))


def _in_order(events: Table) -> Table:
    offsets = events[OFFSET]
    if pc.any(pc.less(offsets[1:], offsets[:-1])).as_py():
        return events.take(pc.sort_indices(offsets))
    return events


def own_schemas(events: Table) -> dict[int, bytes]:
    """Return the serialized schemas of a whole widened table, by their numbers."""
    marked = events.select([SCHEMA_NUMBER, SCHEMA]).drop_null()
    return dict(zip(marked[SCHEMA_NUMBER].to_pylist(), marked[SCHEMA].to_pylist(), strict=True))


def restored(events: Table, schemas: Mapping[int, bytes]) -> list[Table]:
    """Undo `widened` for any of its rows: return a table for each schema, in order of `OFFSET`."""
    events = events.drop_columns(SCHEMA)
    events = events.take(pc.sort_indices(events[SCHEMA_NUMBER]))
    columns = {name: values.combine_chunks() for name, values in tables.columns_of(events).items()}
    parts = []
    start = 0
    for counted in pc.value_counts(columns[SCHEMA_NUMBER]).to_pylist():
        schema = read_schema(schemas[counted["values"]])
        count = counted["counts"]
        own = [_narrowed(columns[field.name].slice(start, count), field.type) for field in schema]
        parts.append(pa.Table.from_arrays(own, schema=schema))
        start += count
    return parts


def _narrowed(values: Column, arrow: Any) -> Column:
    """Give an array the type that it had before it was widened."""
    if pa.types.is_null(arrow):
        return pa.nulls(len(values))
    if values.type == arrow:
        return values
    if pa.types.is_struct(arrow):
        members = [_narrowed(values.field(field.name), field.type) for field in arrow]
        return pa.StructArray.from_arrays(members, fields=list(arrow), mask=values.is_null())
    if pa.types.is_list(arrow):
        items = _narrowed(values.flatten(), arrow.value_type)
        return tables.list_column(pc.list_value_length(values), items).cast(arrow)
    return values.cast(arrow)
