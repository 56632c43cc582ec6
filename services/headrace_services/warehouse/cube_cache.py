"""Caches a cube's finest cells in a worker's DuckDB, and rolls its measures up from them.

The finest cells are the events grouped by every level, with time cut into hours. They hold the
partials of the measures that are made of sums, counts and extremes (see `stages/aggregates.py`).
"""

from typing import NamedTuple

import duckdb
from msgspec import Struct

from headrace_dscl import shapes
from headrace_dscl.expressions.sql import (
    NOTHING,
    Sql,
    Translator,
)
from headrace_dscl.expressions.tree import Node, column
from headrace_engine.log.segment_files import OFFSET
from headrace_services.stages.aggregates import MERGEABLE, Partial
from headrace_services.warehouse.cube_levels import grain_column
from headrace_services.warehouse.mixed.numbers import ExactTranslator
from headrace_services.warehouse.relations import Relation, internal

_UNMERGED_SLACK = 1000
"""A cache is merged once the rows added to it outnumber its merged cells by this many."""


class _PartialColumn(NamedTuple):
    """A partial that the finest cells hold, and the SQL that computes it from events."""

    partial: Partial
    from_events: str

    def merge_sql(self, column_name: str) -> str:
        sql = self.partial.merge.format_map({self.partial.name: column_name})
        if self.partial.if_empty is None:
            return sql
        # A question with no levels has one row even if there is no cell.
        return f"coalesce({sql}, {self.partial.if_empty})"


class RollUp(NamedTuple):
    """A cube's measures in terms of partials, which are the columns `p0`, `p1` and so on."""

    partials: list[_PartialColumn]
    measures: dict[str, str]
    """The SQL that computes each measure from those columns."""


class FinestCells(NamedTuple):
    """Writes the SQL that computes a cube's finest cells, and merges them."""

    relation: Relation
    grain: list[str]
    """The SELECT items that the cells are grouped by."""
    partials: list[_PartialColumn]

    def since(self, offset: int) -> str:
        partials = (f"{each.from_events} AS p{n}" for n, each in enumerate(self.partials))
        groups = _ordinals(len(self.grain)) or "()"
        return f"""SELECT {", ".join([*self.grain, *partials])} FROM ({self.relation.append_only_sql})
            WHERE {internal(OFFSET)} >= {offset} GROUP BY {groups}"""

    def merged(self, table: str) -> str:
        keys = [grain_column(n) for n in range(len(self.grain))]
        partials = [
            f"CAST_TO_TYPE({each.merge_sql(f'p{n}')}, any_value(p{n})) AS p{n}"
            for n, each in enumerate(self.partials)
        ]
        groups = ", ".join(keys) or "()"
        return f"SELECT {', '.join([*keys, *partials])} FROM {table} GROUP BY {groups}"


class _Cache(Struct):
    """What is known of the table that caches a cube's finest cells."""

    definition: str
    """Identifies the source and the SQL. If it changes, the table is built anew."""
    types: str
    """The types of the table's columns. If they change, the table is built anew too."""
    stop: int = 0
    """The offset after the last event that is in the table."""
    merged_rows: int = 0
    """How many rows the table had when it was last merged."""
    added_rows: int = 0
    is_usable: bool = True
    """False once the table has run out of memory, or an event has made a measure fail."""


class CellCaches:
    """The tables of finest cells on one worker's connection."""

    def __init__(self, db: duckdb.DuckDBPyConnection) -> None:
        self._db = db
        self._caches: dict[str, _Cache] = {}

    def refresh(self, table: str, cells: FinestCells) -> bool:
        """Bring a table of finest cells up to date. Return False if the events must be scanned."""
        db = self._db
        relation = cells.relation
        cache = self._caches.get(table)
        definition = repr((relation.name, relation.first, cells.grain, cells.partials))
        if cache and cache.stop == relation.stop and cache.definition == definition:
            return cache.is_usable
        types = str(db.sql(cells.since(0)).types)
        if (
            not cache
            or cache.definition != definition
            or cache.types != types
            or cache.stop > relation.stop
        ):
            cache = _Cache(definition, types)
            db.execute(f"CREATE OR REPLACE TABLE {table} AS {cells.since(0)} LIMIT 0")
        self._caches.pop(table, None)  # After a failure below, the table is built anew.
        try:
            if cache.is_usable:
                self._add_new_events(table, cells, cache)
        except duckdb.OutOfMemoryException, duckdb.DataError, duckdb.InvalidInputException:
            # A scan fails only if `where` lets the event at fault through.
            db.execute(f"DROP TABLE {table}")
            cache.is_usable = False
        cache.stop = relation.stop
        self._caches[table] = cache
        return cache.is_usable

    def _add_new_events(self, table: str, cells: FinestCells, cache: _Cache) -> None:
        inserted = self._db.execute(f"INSERT INTO {table} {cells.since(cache.stop)}")
        cache.added_rows += inserted.fetchall()[0][0]
        if cache.added_rows <= cache.merged_rows + _UNMERGED_SLACK:
            return
        if cache.stop:
            merged = self._db.execute(f"CREATE OR REPLACE TABLE {table} AS {cells.merged(table)}")
            cache.merged_rows = merged.fetchall()[0][0]
        else:  # The first insert has each cell once.
            cache.merged_rows = cache.added_rows
        cache.added_rows = 0


def cache_table(cube: str) -> str:
    return internal(f"cube {cube.encode().hex()}")  # DuckDB's names have no letter case.


def roll_up_of(measures: dict[str, Node], over_events: Translator) -> RollUp | None:
    """Express the measures in terms of partials, or return None if any of them cannot be."""
    calls = [node for tree in measures.values() for node in tree.walk() if node.op == "aggregate"]
    if not all(_can_roll_up(call, over_events) for call in calls):
        return None
    partials: list[_PartialColumn] = []
    values: dict[str, Sql] = {}

    def merged(call: Node, partial: Partial) -> str:
        partial_call = Node("aggregate", call.args, call.value._replace(name=partial.function))
        wanted = _PartialColumn(partial, over_events.translate(partial_call).text)
        if wanted not in partials:
            partials.append(wanted)
        return wanted.merge_sql(f"p{partials.index(wanted)}")

    def replace_call(node: Node) -> Node | None:
        if node.op != "aggregate":
            return None
        aggregate = MERGEABLE[node.value.name]
        merges = {partial.name: merged(node, partial) for partial in aggregate.partials}
        name = str(len(values))
        values[name] = Sql(
            f"({aggregate.value.format(**merges)})", over_events.translate(node).shape
        )
        return column(name)

    over_partials = ExactTranslator(_no_variable, lambda name: values.get(name, NOTHING))
    rolled_up = {
        name: over_partials.translate(tree.rewrite(replace_call)).text
        for name, tree in measures.items()
    }
    return RollUp(partials, rolled_up)


def _can_roll_up(call: Node, over_events: Translator) -> bool:
    """Return whether an aggregate call merges from partials that are each a plain function call."""
    about = call.value
    if about.name not in MERGEABLE or about.distinct or about.order or about.arity > 1:
        return False
    partials = MERGEABLE[about.name].partials
    if not all(partial.function for partial in partials):
        return False
    # An average is a sum divided by a count only if it is one of numbers.
    return len(partials) == 1 or over_events.translate(call).shape == shapes.DOUBLE


def _no_variable(name: str) -> None:
    return None


def _ordinals(count: int) -> str:
    return ", ".join(str(index + 1) for index in range(count))
