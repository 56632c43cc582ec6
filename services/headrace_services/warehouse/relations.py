"""Presents each stream or table to a worker's DuckDB as a view.

A stream's events are in segment files, and in a tail that has not been compacted yet. These parts
may differ in their schemas, so the view is a UNION ALL that converts each column to one type (see
`column_types.py`). If rows may be revised, the view shows only the last revision of each, and leaves
out retracted rows. The view of a stream that has very many columns, or has Arrow files, has only the
columns that the present query uses.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa

from headrace_dscl.expressions.paths import readings
from headrace_dscl.expressions.sql import Sql, named, quote
from headrace_dscl.shapes import JSON
from headrace_engine.log import segment_files
from headrace_engine.log.segment_files import OFFSET, tagged_copy_of
from headrace_engine.log.segment_layout import read_schema
from headrace_engine.rows import json_decimals, tables
from headrace_engine.rows.tables import HIDDEN, IDENTITY, RETRACTED, REVISED, Column, Table
from headrace_engine.storage.manifest import Segment
from headrace_engine.storage.segment_store import SegmentStore
from headrace_services.warehouse import column_types
from headrace_services.warehouse.column_types import Values
from headrace_services.warehouse.mixed.decimal_members import has_tagged_member, is_no_decimal
from headrace_services.warehouse.twins import Twins
from headrace_services.warehouse.used_columns import Used

_UNUSED_MAX = 16
"""How many relations a worker keeps beyond those that the present query reads."""
_NARROW_COLUMNS = 256
"""A view has all of a stream's columns if there are no more than these."""
_HIDDEN_USED = OFFSET, IDENTITY, REVISED, RETRACTED


class Source(NamedTuple):
    """Where the rows of a stream or table are, as the warehouse sends that to a worker."""

    version: str
    segments: list[Segment]
    tail: list[tuple[int, memoryview]]
    """The batches that are in no segment yet, each with its offset."""
    schemas: list[bytes]
    """Serialized schemas with the columns that only expired events had."""
    first: int
    """The offset of the first event that is retained."""
    stop: int | None
    """The offset after the last event. A table has none, as it does not only grow."""
    declared: bytes = b""
    """A serialized schema with the declared fields, whose names may be paths."""
    file: str = ""
    """For a large table: a file with an Arrow stream of its rows, which the worker maps."""


class _Part(NamedTuple):
    """Rows of one schema: some Parquet files, a table in memory, or an Arrow file."""

    columns: dict[str, tuple[int, Any]]
    """The index and the type of each column, by name."""
    files: list[str]
    table: Table | None = None
    arrow_file: Segment | None = None
    """DuckDB cannot scan this, so the columns that a view has are read into memory."""

    @property
    def is_renamed(self) -> bool:
        """Whether DuckDB makes up names for some of its columns, which are twins or have none."""
        return len({name.lower() for name in self.columns if name}) < len(self.columns)


class _Scan(NamedTuple):
    """Reads parts that agree in the types of the columns that a view has."""

    columns: dict[str, tuple[int, Any]]
    """Those columns. One with the index 5 is `c5` in the scan."""
    sql: str | None
    """The item for a FROM clause, or None if there are no rows."""


class Relation:
    """A stream or table that a worker has been sent, and the view that it has of that."""

    def __init__(self, name: str, source: Source, parts: list[_Part]) -> None:
        self.name = name
        self.version = source.version
        self.first = source.first
        self.stop = source.stop or 0
        self.only_grows = source.stop is not None
        self.parts = parts
        self.size_bytes = sum(part.table.get_total_buffer_size() for part in parts if part.table)
        self.view_bytes = 0
        """The size of the columns that have been read from Arrow files for its view."""
        self.has_arrow_files = any(part.arrow_file for part in parts)
        self.is_mapped = bool(source.file)
        """If so its rows count as no memory, as the kernel can drop their pages."""
        names = dict.fromkeys(name for part in parts for name in part.columns)
        self.columns = [name for name in names if not name.startswith(HIDDEN)]
        self.shown: dict[str, str] | None = None
        """Once there is a view: the name in DuckDB of each of its columns."""
        self.kinds: dict[str, set[str]] = {}
        """The kinds of the scalars in each of the view's columns."""
        self.has_only_decimals: dict[str, bool] = {}
        """By the path in lower case, for each path that has been checked."""
        self.has_tags: dict[str, bool] = {}
        """Likewise: whether the path may lead to a tagged decimal within JSON."""
        self.scans: list[_Scan] = []
        """What its view reads."""
        self.registered: list[str] = []
        """The names under which its Arrow tables are registered with DuckDB."""
        self.append_only_sql: str | None = None
        """If its rows never change: a SELECT of them that includes the column `internal(OFFSET)`."""

    @cached_property
    def decimal_paths(self) -> set[str]:
        """The paths, in lower case, that are declared as decimals or are decimals in some events."""
        columns = {(name, arrow) for p in self.parts for name, (_, arrow) in p.columns.items()}
        return {path.lower() for column in columns for path in _decimal_paths(*column)}

    def columns_with(self, kind: str, used: Used) -> list[str]:
        """Return the identifiers of the columns in use that have scalars of a kind."""
        return [
            identifier
            for name, identifier in (self.shown or {}).items()
            if kind in self.kinds[name] and (used is None or name.lower() in used)
        ]


def internal(name: str) -> str:
    """Return the quoted identifier for a table or column of ours, set apart from the user's."""
    return named("\x01" + name.removeprefix(HIDDEN))


class Relations:
    """The views of streams and tables that one worker has defined."""

    def __init__(self, db: duckdb.DuckDBPyConnection, segment_store: SegmentStore) -> None:
        self._db = db
        self._segment_store = segment_store
        self._numbers = itertools.count()
        self._defined: dict[str, Relation] = {}
        """By name in lower case, since DuckDB's names have no letter case."""

    def get(self, name: str) -> Relation | None:
        found = self._defined.get(name.lower())
        return found if found and found.name == name else None

    def forget(self, name: str) -> None:
        relation = self._defined.pop(name.lower(), None)
        if relation:
            self._unregister(relation)

    def _unregister(self, relation: Relation) -> None:
        relation.view_bytes = 0
        while relation.registered:
            self._db.unregister(relation.registered.pop())

    def make_room(self, wanted: list[str], unused_bytes_max: int) -> None:
        """Forget the oldest relations that are not wanted, as each holds its tail in memory."""
        others = [found for found in self._defined.values() if found.name not in wanted]
        while len(others) > _UNUSED_MAX or _size_bytes(others) > unused_bytes_max:
            self.forget(others.pop(0).name)

    def size_bytes(self) -> int:
        """Return the size of the rows that are in memory."""
        return _size_bytes(each for each in self._defined.values() if not each.is_mapped)

    def load(self, name: str, source: Source) -> None:
        """Take a new version of a stream or table. It has no view until `define` is called."""
        self.forget(name)
        store = self._segment_store
        parts = []
        for segment in source.segments:
            columns = _columns_of(segment.schema)
            if segment.is_parquet:
                parts.append(_Part(columns, [store.url_of(segment.file)]))
            else:
                parts.append(_Part(columns, [], arrow_file=segment))
        if source.file:
            parts.append(_in_memory(pa.ipc.open_stream(pa.memory_map(source.file)).read_all()))
        parts += map(_in_memory, segment_files.grouped(source.tail))
        parts += (_Part(_columns_of(schema), []) for schema in source.schemas)
        parts += _declared_parts(source.declared, {name for part in parts for name in part.columns})
        self._defined[name.lower()] = Relation(name, source, parts)

    def define(self, relation: Relation, used: Used, twins: Twins) -> None:
        """Create or replace the view of a stream or table, unless it is as a query needs it."""
        names = relation.columns
        if used is not None and (len(names) > _NARROW_COLUMNS or relation.has_arrow_files):
            names = [name for name in names if name.lower() in used]
        shown = {name: named(twins.inner_name(name)) for name in names}
        if shown == relation.shown:
            return
        relation.shown = None
        self._unregister(relation)
        scans = list(self._scans(relation, {*shown, *_HIDDEN_USED}))
        types = self._common_types(scans)
        hidden = {OFFSET} | (types.keys() - shown.keys())
        rows = _union(scans, types, shown | {name: internal(name) for name in sorted(hidden)})
        if relation.first:
            rows = f"FROM ({rows}) WHERE {internal(OFFSET)} >= {relation.first}"
        only_current = _only_current(rows, hidden)
        listed = ", ".join(shown.values()) or "NULL AS empty"
        view = f"SELECT {listed} FROM ({rows}) e {only_current}"
        self._db.execute(f"CREATE OR REPLACE VIEW {named(relation.name)} AS {view}")
        relation.append_only_sql = rows if relation.only_grows and not only_current else None
        relation.kinds = {name: column_types.leaf_kinds(types[name]) for name in shown}
        relation.scans = scans
        relation.shown = shown

    def is_decimal(self, relations: Sequence[Relation], path: str) -> bool:
        """Return whether some of these views have decimals at a path, and none has what is no decimal."""
        path = path.lower()
        has_any = any(
            path in each.decimal_paths or self._has_tags(each, path) for each in relations
        )
        return has_any and all(self._has_only_decimals(each, path) for each in relations)

    def _has_tags(self, relation: Relation, path: str) -> bool:
        first, *fields = path.split(".")
        selects = [
            f"FROM {scan.sql} WHERE {has_tagged_member(f'c{index}', fields[-1])}"
            for scan in relation.scans
            for name, (index, arrow) in scan.columns.items()
            if fields and scan.sql and name.lower() == first and json_decimals.holds_json(arrow)
        ]
        if selects and path not in relation.has_tags:
            relation.has_tags[path] = any(map(self._has_rows, selects))
        return relation.has_tags.get(path, False)

    def _has_only_decimals(self, relation: Relation, path: str) -> bool:
        first, *fields = path.split(".")
        misfits = [
            is_no_decimal(Sql(f"{identifier}::JSON", JSON), fields)
            for name, identifier in (relation.shown or {}).items()
            if name.lower() == first and "json" in relation.kinds[name]
        ]
        if misfits and path not in relation.has_only_decimals:
            select = f"SELECT 1 FROM {named(relation.name)} WHERE {' OR '.join(misfits)}"
            relation.has_only_decimals[path] = not self._has_rows(select)
        return relation.has_only_decimals.get(path, True)

    def _scans(self, relation: Relation, names: set[str]) -> Iterator[_Scan]:
        """Yield the scans that read some columns of a relation, each of as many files as it can."""
        alike: dict[object, list[_Part]] = {}
        for part in relation.parts:
            columns = _among(part, names)
            if part.files:
                # DuckDB matches the columns of several files by the names that it has for them.
                compared = part.columns if part.is_renamed else sorted(columns)
                key = tuple((name, str(part.columns[name][1])) for name in compared)
                copied = tuple(name for name in compared if tagged_copy_of(name) in part.columns)
                alike.setdefault((key, copied), []).append(part)
            elif part.table:
                yield _Scan(columns, self._register(relation, part.table, columns))
            elif part.arrow_file:
                indices = [index for index, _ in columns.values()]
                read = segment_files.load_columns(self._segment_store, part.arrow_file, indices)
                relation.view_bytes += sum(each.get_total_buffer_size() for each in read.values())
                yield _Scan(columns, self._register(relation, read, columns))
            else:
                yield _Scan(columns, None)
        for parts in alike.values():
            files = ", ".join(quote(file) for part in parts for file in part.files)
            aliases = ", ".join(f"c{index}" for index in range(len(parts[0].columns)))
            sql = f"read_parquet([{files}], hive_partitioning = false) t({aliases})"
            yield _Scan(_among(parts[0], names), sql)

    def _register(
        self,
        relation: Relation,
        events: Table | dict[int, Column],
        columns: dict[str, tuple[int, Any]],
    ) -> str:
        """Make some columns of a table known to DuckDB, and return the name for them."""
        alias = f"\x01rows {next(self._numbers)}"
        plain = {
            f"c{index}": events[index].cast(tables.storage_type(arrow))
            for index, arrow in columns.values()
        }
        self._db.register(alias, pa.table(plain))
        relation.registered.append(alias)
        return named(alias)

    def _common_types(self, scans: list[_Scan]) -> dict[str, Any]:
        values: dict[str, list[Values]] = {}
        for scan in scans:
            for name, (index, arrow) in scan.columns.items():
                select = scan.sql and f"SELECT c{index} AS v FROM {scan.sql}"
                values.setdefault(name, []).append(Values(arrow, select))
        return {name: column_types.common_type(own, self._has_rows) for name, own in values.items()}

    def _has_rows(self, select: str) -> bool:
        return bool(self._db.execute(f"{select} LIMIT 1").fetchall())


def _size_bytes(relations: Iterable[Relation]) -> int:
    return sum(relation.size_bytes + relation.view_bytes for relation in relations)


@lru_cache(1024)
def _columns_of(schema: bytes) -> dict[str, tuple[int, Any]]:
    columns = {field.name: (index, field.type) for index, field in enumerate(read_schema(schema))}
    return {name: columns.get(tagged_copy_of(name), own) for name, own in columns.items()}


def _decimal_paths(path: str, arrow: Any) -> Iterator[str]:
    if pa.types.is_decimal(arrow):
        yield path
    elif pa.types.is_struct(arrow):
        for member in arrow:
            yield from _decimal_paths(f"{path}.{member.name}", member.type)


def _declared_parts(schema: bytes, present: set[str]) -> list[_Part]:
    """Return parts without rows that have the declared fields.

    A path is read in the ways that the `present` columns allow, or in every way if they allow none.
    """
    parts = []
    for field in read_schema(schema) if schema else ():
        ways = readings(tuple(field.name.split(".")))
        for column, names in [way for way in ways if way.column in present] or ways:
            arrow = field.type
            for name in reversed(names):
                arrow = pa.struct({name: arrow})
            parts.append(_Part({column: (0, arrow)}, []))
    return parts


def _in_memory(events: Table) -> _Part:
    return _Part(_columns_of(events.schema.serialize().to_pybytes()), [], events)


def _among(part: _Part, names: set[str]) -> dict[str, tuple[int, Any]]:
    return {name: column for name, column in part.columns.items() if name in names}


def _only_current(rows: str, hidden: set[str]) -> str:
    """Return the clauses that drop revised and retracted rows from `rows`, whose alias is `e`.

    They are empty if no row can have been revised.
    """
    flags = [
        f"coalesce({internal(flag)}, false)" for flag in (REVISED, RETRACTED) if flag in hidden
    ]
    if IDENTITY not in hidden or not flags:
        return ""
    identity = internal(IDENTITY)
    offset = internal(OFFSET)
    clauses = f"""
        ANTI JOIN (SELECT {identity} AS i, max({offset}) AS o FROM ({rows})
                   WHERE {" OR ".join(flags)} GROUP BY 1) later
        ON later.i = e.{identity} AND later.o > e.{offset}
    """
    if RETRACTED in hidden:
        clauses += f"WHERE e.{internal(RETRACTED)} IS NOT TRUE"
    return clauses


def _union(scans: list[_Scan], types: dict[str, Any], aliases: dict[str, str]) -> str:
    """Unite some scans. A column that a scan lacks is NULL."""
    # The first SELECT has no rows, and gives the columns their order and their types.
    blanks = (
        f"{column_types.null_of(types.get(name, pa.int64()))} AS {alias}"
        for name, alias in aliases.items()
    )
    selects = [f"SELECT {', '.join(blanks)} WHERE false"]
    for scan in scans:
        if scan.sql:
            values = (
                f"{column_types.converted(f'c{index}', arrow, types[name])} AS {aliases[name]}"
                for name, (index, arrow) in scan.columns.items()
            )
            selects.append(f"SELECT {', '.join(values)} FROM {scan.sql}")
    return " UNION ALL BY NAME ".join(selects)
