"""Presents each stream or table to a worker's DuckDB as a view.

A stream's events are in segment files, and in a tail that has not been compacted yet. These parts
may differ in their schemas, so the view is a UNION ALL that gives each part every column. If rows
may be revised, the view shows only the last revision of each, and leaves out retracted rows.
"""

import itertools
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa

from headrace_dscl.expressions.sql import named, quote
from headrace_engine.log import segment_files
from headrace_engine.log.segment_files import OFFSET
from headrace_engine.rows import tables
from headrace_engine.rows.tables import HIDDEN, IDENTITY, RETRACTED, REVISED
from headrace_engine.storage.manifest import Segment
from headrace_engine.storage.segment_store import SegmentStore

_UNUSED_MAX = 16
"""How many relations a worker keeps beyond those that the present query reads."""


class Source(NamedTuple):
    """Where the rows of a stream or table are, as the warehouse sends that to a worker."""

    version: str
    segments: list[Segment]
    tail: list[tuple[int, bytes]]
    """The batches that are in no segment yet, each with its offset."""
    first: int
    """The offset of the first event that is retained."""
    stop: int | None
    """The offset after the last event. A table has none, as it does not only grow."""


class Relation(NamedTuple):
    """A view that has been defined from a `Source`."""

    name: str
    version: str
    registered: list[str]
    """The names under which its Arrow tables are registered with DuckDB."""
    append_only_sql: str | None
    """If its rows never change: a SELECT of them that includes the column `internal(OFFSET)`."""
    first: int
    stop: int


class _Part(NamedTuple):
    """Rows of one schema."""

    schema: Any
    scan: str
    """The SQL that reads them."""

    @property
    def from_item(self) -> str:
        """The scan with its columns named `c0`, `c1` and so on, whatever their own names are."""
        columns = ", ".join(f"c{index}" for index in range(len(self.schema)))
        return f"{self.scan} t({columns})"


class _Union(NamedTuple):
    """A SELECT of all parts of a relation."""

    sql: str
    visible: list[str]
    """The quoted names of the user's columns."""
    hidden: set[str]
    """The names of the engine's columns that any part has."""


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
            for alias in relation.registered:
                self._db.unregister(alias)

    def make_room(self, wanted: list[str]) -> None:
        """Forget the oldest relations that are not wanted, as each holds its tail in memory."""
        others = [found.name for found in self._defined.values() if found.name not in wanted]
        for name in others[:-_UNUSED_MAX]:
            self.forget(name)

    def define(self, name: str, source: Source) -> None:
        """Create or replace the view of a stream or table."""
        self.forget(name)
        registered: list[str] = []
        parts = self._parts(source, registered)
        union = _union(parts, self._clashing(parts))
        rows = union.sql
        if source.first:
            rows = f"FROM ({rows}) WHERE {internal(OFFSET)} >= {source.first}"
        only_current = _only_current(rows, union.hidden)
        shown = ", ".join(union.visible) or "NULL AS empty"
        self._db.execute(
            f"CREATE OR REPLACE VIEW {named(name)} AS SELECT {shown} FROM ({rows}) e {only_current}"
        )
        append_only_sql = None if only_current or source.stop is None else rows
        self._defined[name.lower()] = Relation(
            name, source.version, registered, append_only_sql, source.first, source.stop or 0
        )

    def _parts(self, source: Source, registered: list[str]) -> list[_Part]:
        """Return a source's parts, and add to `registered` the aliases of those held in memory."""
        parts = []

        def register(events: Any) -> None:
            alias = f"\x01rows {next(self._numbers)}"
            registered.append(alias)
            columns = [c.cast(pa.string()) if c.type == tables.JSON else c for c in events.columns]
            self._db.register(alias, pa.table(columns, [f"c{n}" for n in range(len(columns))]))
            parts.append(_Part(events.schema, named(alias)))

        by_schema: dict[bytes, list[Segment]] = {}
        for segment in source.segments:
            by_schema.setdefault(segment.schema, []).append(segment)
        store = self._segment_store
        for segments in by_schema.values():
            if segments[0].is_parquet:
                paths = ", ".join(quote(store.url_of(segment.file)) for segment in segments)
                scan = f"read_parquet([{paths}], hive_partitioning = false)"
                parts.append(_Part(segment_files.schema_of(segments[0]), scan))
            else:
                register(pa.concat_tables(segment_files.load(store, each) for each in segments))
        for events in segment_files.grouped(source.tail):
            register(events)
        return parts

    def _clashing(self, parts: list[_Part]) -> set[str]:
        """Return the columns for which no one type holds the values of all parts exactly."""
        types: dict[str, set[Any]] = {}
        for part in parts:
            for field in part.schema:
                types.setdefault(field.name, set()).add(field.type)
        clashing = {name for name, kinds in types.items() if not _have_common_type(kinds)}
        for part in parts:
            for index, field in enumerate(part.schema):
                becomes_double = field.type == pa.int64() and pa.float64() in types[field.name]
                if becomes_double and self._exceeds_double(part, index):
                    clashing.add(field.name)
        return clashing

    def _exceeds_double(self, part: _Part, index: int) -> bool:
        """Return whether a column has an integer so large that a double might round it."""
        sql = f"SELECT min(c{index}) < -{2**53} OR max(c{index}) > {2**53} FROM {part.from_item}"
        return bool(self._db.execute(sql).fetchall()[0][0])


def _have_common_type(kinds: set[Any]) -> bool:
    if len(kinds) == 1:
        return True
    empty_tables = [pa.Table.from_batches([], pa.schema({"c": kind})) for kind in kinds]
    return tables.widened(empty_tables) is not None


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


def _aliases(parts: list[_Part]) -> dict[str, str]:
    """Give each column of any part a distinct, quoted name."""
    aliases = {}
    taken = set()
    for name in dict.fromkeys(field.name for part in parts for field in part.schema):
        alias = name or "_"
        while alias.lower() in taken:  # DuckDB's names have no letter case.
            alias += "_"
        taken.add(alias.lower())
        aliases[name] = internal(name) if name.startswith(HIDDEN) else named(alias)
    return aliases


def _union(parts: list[_Part], clashing: set[str]) -> _Union:
    """Unite some parts. A column that a part lacks is NULL, and a clashing column becomes JSON."""
    aliases = _aliases(parts)
    selects = []
    for part in parts:
        values = dict.fromkeys(aliases, "NULL")
        for index, field in enumerate(part.schema):
            if field.type == tables.JSON:
                values[field.name] = f"CAST(c{index} AS JSON)"
            elif field.type != pa.null():
                values[field.name] = f"to_json(c{index})" if field.name in clashing else f"c{index}"
        listed = ", ".join(f"{value} AS {aliases[name]}" for name, value in values.items())
        selects.append(f"SELECT {listed} FROM {part.from_item}")
    sql = " UNION ALL ".join(selects) or f"SELECT 0 AS {internal(OFFSET)} WHERE false"
    visible = [alias for name, alias in aliases.items() if not name.startswith(HIDDEN)]
    return _Union(sql, visible, {name for name in aliases if name.startswith(HIDDEN)})
