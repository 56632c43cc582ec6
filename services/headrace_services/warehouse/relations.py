"""In a worker: each stream or table as a view of its segments and its tail, with last revisions only."""

import itertools
from collections.abc import Callable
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

_KEPT = 16


class Source(NamedTuple):
    version: str
    segments: list[Segment]
    tail: list[tuple[int, bytes]]
    first: int
    stop: int | None
    """The offset after its last event. A table has none, as it does not only grow."""


class Relation(NamedTuple):
    name: str
    version: str
    registered: list[str]
    growing: str | None
    """If its rows never change: a SELECT of them, with the column `offset` of `ours`."""
    first: int
    stop: int


def ours(name: str) -> str:
    return named("\x01" + name.removeprefix(HIDDEN))


class Relations:
    def __init__(self, db: duckdb.DuckDBPyConnection, segment_store: SegmentStore) -> None:
        self._db, self._segment_store, self._numbers = db, segment_store, itertools.count()
        self._present: dict[str, Relation] = {}

    def get(self, name: str) -> Relation | None:
        found = self._present.get(name.lower())
        return found if found and found.name == name else None

    def forget(self, name: str) -> None:
        for registered in getattr(self._present.pop(name.lower(), None), "registered", ()):
            self._db.unregister(registered)

    def make_room(self, wanted: list[str]) -> None:
        """Each holds its tail in memory."""
        others = [found.name for found in self._present.values() if found.name not in wanted]
        for name in others[:-_KEPT]:
            self.forget(name)

    def _rounds(self, scan: str, width: int, place: int) -> bool:
        """Whether a double cannot hold one of a column's integers."""
        columns = ", ".join(f"c{n}" for n in range(width))
        sql = f"SELECT min(c{place}) < -{2**53} OR max(c{place}) > {2**53} FROM {scan} t({columns})"
        return bool(self._db.execute(sql).fetchall()[0][0])

    def define(self, name: str, source: Source) -> None:
        self.forget(name)
        files: dict[bytes, list[Segment]] = {}
        for segment in source.segments:
            files.setdefault(segment.schema, []).append(segment)
        parts: list[tuple[Any, str]] = []
        registered = []

        def register(events: Any) -> None:
            registered.append(alias := f"\x01rows {next(self._numbers)}")
            columns = [c.cast(pa.string()) if c.type == tables.JSON else c for c in events.columns]
            self._db.register(alias, pa.table(columns, [f"c{n}" for n in range(len(columns))]))
            parts.append((events.schema, named(alias)))

        for alike in files.values():
            if alike[0].is_parquet:
                paths = ", ".join(
                    quote(self._segment_store.url_of(segment.file)) for segment in alike
                )
                scan = f"read_parquet([{paths}], hive_partitioning = false)"
                parts.append((segment_files.schema_of(alike[0]), scan))
            else:
                register(
                    pa.concat_tables(segment_files.load(self._segment_store, s) for s in alike)
                )
        for events in segment_files.by_schema(source.tail):
            register(events)
        rows, visible, hidden = _united(parts, self._rounds)
        if source.first:
            rows = f"FROM ({rows}) WHERE {ours(OFFSET)} >= {source.first}"
        shown = ", ".join(visible) or "NULL AS empty"
        marks = [
            f"coalesce({ours(flag)}, false)" for flag in (REVISED, RETRACTED) if flag in hidden
        ]
        current = ""
        if is_revisable := IDENTITY in hidden and bool(marks):
            identity, offset = ours(IDENTITY), ours(OFFSET)
            current = (
                f"""
                ANTI JOIN (SELECT {identity} AS i, max({offset}) AS o FROM ({rows})
                           WHERE {" OR ".join(marks)} GROUP BY 1) later
                ON later.i = e.{identity} AND later.o > e.{offset}
            """
                + f"WHERE e.{ours(RETRACTED)} IS NOT TRUE" * (RETRACTED in hidden)
            )
        self._db.execute(
            f"CREATE OR REPLACE VIEW {named(name)} AS SELECT {shown} FROM ({rows}) e {current}"
        )
        growing = None if is_revisable or source.stop is None else rows
        self._present[name.lower()] = Relation(
            name, source.version, registered, growing, source.first, source.stop or 0
        )


def _united(
    parts: list[tuple[Any, str]], rounds: Callable[[str, int, int], bool]
) -> tuple[str, list[str], set[str]]:
    """A SELECT of them all, its visible columns and its hidden ones. Clashing types become JSON."""
    types: dict[str, set[Any]] = {}
    for schema, _ in parts:
        for field in schema:
            types.setdefault(field.name, set()).add(field.type)
    aliases: dict[str, str] = {}
    taken: set[str] = set()
    for name in types:
        alias = name or "_"
        while alias.lower() in taken:  # To DuckDB, letter case makes no other name.
            alias += "_"
        taken.add(alias.lower())
        aliases[name] = ours(name) if name.startswith(HIDDEN) else named(alias)
    clashing = {
        name
        for name, kinds in types.items()
        if len(kinds) > 1
        and tables.widened([pa.Table.from_batches([], pa.schema({"c": k})) for k in kinds]) is None
    }
    for schema, scan in parts:
        for place, field in enumerate(schema):
            if (
                field.type == pa.int64()
                and pa.float64() in types[field.name]
                and rounds(scan, len(schema), place)
            ):
                clashing.add(field.name)
    selects = []
    for schema, scan in parts:
        values = dict.fromkeys(types, "NULL")
        for place, field in enumerate(schema):
            if field.type == tables.JSON:
                values[field.name] = f"CAST(c{place} AS JSON)"
            elif field.type != pa.null():
                values[field.name] = f"to_json(c{place})" if field.name in clashing else f"c{place}"
        listed = ", ".join(f"{value} AS {aliases[name]}" for name, value in values.items())
        columns = ", ".join(f"c{place}" for place in range(len(schema)))
        selects.append(f"SELECT {listed} FROM {scan} t({columns})")
    visible = [alias for name, alias in aliases.items() if not name.startswith(HIDDEN)]
    rows = " UNION ALL ".join(selects) or f"SELECT 0 AS {ours(OFFSET)} WHERE false"
    return rows, visible, {name for name in types if name.startswith(HIDDEN)}
