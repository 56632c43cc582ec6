"""Tells whether a mixed operand of a query or a cube may have decimals.

A view drops the tags of decimals, so that equal numbers are one group. As in a column with only
numbers, one decimal then makes decimals of all: arithmetic takes each number as it is written.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import duckdb
import pyarrow as pa

from headrace_dscl.decimals import TAG
from headrace_dscl.expressions.sql import quote
from headrace_engine.rows import tables
from headrace_engine.rows.json_decimals import holds_json
from headrace_services.warehouse import syntax
from headrace_services.warehouse.mixed.decimal_members import has_tagged_member
from headrace_services.warehouse.relations import Relation
from headrace_services.warehouse.syntax import Tree
from headrace_services.warehouse.twins import unmarked
from headrace_services.warehouse.used_columns import Used

_TAGGED = rf"\d{TAG}([,\]}}]|$)"


class DecimalColumns:
    """Looks for decimals in the stored columns that one query reads, when it is first asked."""

    def __init__(
        self,
        db: duckdb.DuckDBPyConnection,
        relations: Sequence[Relation],
        trees: list[Tree],
        used: Used,
    ) -> None:
        """`trees` are those of the query and of its views."""
        self._db = db
        self._relations = relations
        self._trees = trees
        self._used = used
        self._found: dict[tuple[str, ...], bool] = {}

    def may_have_decimals(self, path: Sequence[str]) -> bool:
        """Return whether a name such as `s.after.amount` may stand for some decimals."""
        parts = tuple(unmarked(part).lower() for part in path)
        stored = {name.lower() for each in self._relations for name in each.columns}
        readings = [parts[start:] for start, name in enumerate(parts[:2]) if name in stored]
        if readings and self._new_names.isdisjoint(reading[0] for reading in readings):
            return any(map(self._has_decimals, readings))
        # Where its values come from is not known, so any mixed column counts.
        mixed = (
            name.lower()
            for each in self._relations
            for name, kinds in each.kinds.items()
            if "json" in kinds and (self._used is None or name.lower() in self._used)
        )
        return any(self._has_decimals((name,)) for name in mixed)

    @cached_property
    def _new_names(self) -> set[str]:
        """The names that the query may give to other values than a stream has under them."""
        names = []
        for node in syntax.nodes(self._trees):
            names += [node.get("alias", ""), *node.get("aliases", ())]
            names += node.get("column_name_alias", ())
            if node.get("type") in ("SET_OPERATION_NODE", "RECURSIVE_CTE_NODE"):
                names += [name for each in self._relations for name in each.columns]
        return {name.lower() for name in names}

    def _has_decimals(self, path: tuple[str, ...]) -> bool:
        if path not in self._found:
            selects = (
                f"FROM {scan.sql} WHERE {test} LIMIT 1"
                for each in self._relations
                for scan in each.scans
                for name, (index, arrow) in scan.columns.items()
                if scan.sql and name.lower() == path[0]
                for test in _tests(f"c{index}", arrow, path[1:])
            )
            self._found[path] = any(self._db.execute(select).fetchall() for select in selects)
        return self._found[path]


def _tests(sql: str, arrow: Any, fields: tuple[str, ...]) -> Iterator[str]:
    """Yield conditions that are true where some fields may lead to a decimal within a value."""
    if fields and pa.types.is_struct(arrow):
        for number, member in enumerate(arrow, 1):
            if member.name.lower() == fields[0]:
                yield from _tests(f"struct_extract_at({sql}, {number})", member.type, fields[1:])
    elif tables.shape_of(arrow).holds("decimal"):
        yield f"{sql} IS NOT NULL"
    elif holds_json(arrow) and fields:
        yield has_tagged_member(sql, fields[-1])
    elif holds_json(arrow):
        yield f"regexp_matches(CAST({sql} AS VARCHAR), {quote(_TAGGED)})"
