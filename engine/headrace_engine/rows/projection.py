"""Expressions over rows.

DuckDB gets only the columns that the expressions name, and gives back only what they compute.
The other columns stay in Arrow, untouched, so a wide row costs little and keeps its types.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from headrace_broker.faults import failed
from headrace_dscl.errors import suggest
from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.evaluate import field_of
from headrace_dscl.expressions.sql import NOTHING, SQL_TYPES, Sql, Translator
from headrace_dscl.expressions.tree import Node
from headrace_dscl.values import show
from headrace_engine.rows import duck, jsonrows, tables
from headrace_engine.rows.duck import SqlError
from headrace_engine.rows.tables import Column, Table
from headrace_engine.stages import Fragment

_EXPLAINED_MAX = 5
"""DuckDB names the cause for one row a query, so only this many of a batch get its words."""


class Projected(Struct):
    rows: Table
    removed: list[int]
    """How many rows each fragment has filtered out."""


def apply(fragments: Sequence[Fragment], rows: Table, variables: Mapping[str, Any]) -> Projected:
    """Apply fragments in order, in as few queries as can be. Raises `SqlError` if any row fails."""
    removed: list[int] = []
    while len(removed) < len(fragments):
        query = _Query(rows, variables)
        for fragment in fragments[len(removed) :]:
            if not query.add(fragment):
                break
        rows, counts = query.run()
        removed += counts
    return Projected(rows, removed)


def absent(fragment: Fragment, names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Given the names of the columns that go in: those that it misses, and those that come out."""
    known = dict.fromkeys(names, True)
    used = [name for expression in fragment.expressions for name in expression.named("name")]
    missed = [name for name in used if not field_of(known, name)]
    known |= dict.fromkeys(fragment.columns, True)
    missed += [name for name in fragment.keep or () if not field_of(known, name)]
    return list(dict.fromkeys(missed)), list(known if fragment.keep is None else fragment.keep)


def faults(
    fragment: Fragment, rows: Table, variables: Mapping[str, Any], quickly: bool
) -> dict[int, str]:
    """The rows that a fragment fails on, by place, each with the reason. `quickly` may miss some."""
    found: dict[int, str] = {}
    for name, expression in [
        *([("", fragment.where)] if fragment.where else []),
        *fragment.columns.items(),
    ]:
        query = _Query(rows, variables)
        sql = (
            query.translator.translate(expression.tree).text
            if name
            else query.translator.condition(expression.tree)
        )
        tried = f"TRY({sql})" if name in fragment.required else f"TRY({{'v': {sql}}})"
        try:
            suspects = tables.places(rows.num_rows)
            if quickly:
                # TRY goes row by row wherever one fails, and nearly all that fail do so in a cast.
                lenient = re.sub(r"('[^']*')|\bCAST\(", lambda found: found[1] or "TRY_CAST(", sql)
                suspects = pc.indices_nonzero(query.select(f"TRY({lenient}) IS NULL AS bad")["bad"])
                query.columns.inputs = {
                    key: values.take(suspects) for key, values in query.columns.inputs.items()
                }
            mask = query.select(f"{tried} IS NULL AS bad")["bad"]
            places, whole = suspects.filter(mask.combine_chunks()).to_pylist(), ""
        except SqlError as error:
            places, whole = list(range(rows.num_rows)), str(error)
        named = {column.lower() for column in expression.named("name")}
        used = [column for column in rows.column_names if column.lower() in named]
        samples = jsonrows.records(
            rows.take(pa.array(places, pa.int64())).select([*used, tables.ARRIVED])
        )
        alone = (
            Fragment(columns={name: expression}, required=fragment.required)
            if name
            else Fragment(expression)
        )
        for count, (place, sample) in enumerate(zip(places, samples, strict=True)):
            cause = whole or (
                _cause(alone, rows.slice(place, 1), variables) if count < _EXPLAINED_MAX else ""
            )
            values = ", ".join(
                _describe(column, sample, rows) for column in expression.named("name")
            )
            found.setdefault(
                place,
                f"cannot compute {expression.text}"
                + (f" where {values}" if values else "")
                + (f": {cause}" if cause else ""),
            )
    return dict(sorted(found.items()))


def _describe(column: str, sample: dict[str, Any], rows: Table) -> str:
    if column.lower() in map(str.lower, sample):
        return f"{column} is {show(field_of(sample, column))}"
    return (
        f"there is no column {column!r} ({suggest(column, tables.visible(rows), 'so it is NULL')})"
    )


def _cause(fragment: Fragment, row: Table, variables: Mapping[str, Any]) -> str:
    try:
        apply([fragment], row, variables)
    except SqlError as error:
        return str(error)
    return ""


def evaluate(expression: Expression, values: Mapping[str, Any]) -> Any:
    """An expression of control flow, as a JSON value. `values` has each name as it is written."""
    translator = Translator(values.get)
    sql = translator.translate(expression.tree).text
    try:
        result = duck.query(f"SELECT {sql} AS v", {"c": pa.nulls(1)}, translator.parameters)
    except SqlError as error:
        given = ", ".join(f"{name} is {show(value)}" for name, value in values.items())
        raise failed("rejected", f"cannot compute {expression.text}: {error}", given) from None
    return jsonrows.records(result)[0]["v"]


class _Columns:
    """Where each column comes from: a layer of the query, an array, or nowhere."""

    def __init__(self, rows: Table) -> None:
        self.sources: dict[str, Sql | Column | None] = {
            name: rows[name] for name in tables.visible(rows)
        }
        self.inputs = {"n": pa.nulls(rows.num_rows)}

    def sql(self, name: str) -> Sql:
        source = field_of(self.sources, name)
        if isinstance(source, Sql):
            return source
        if source is None or pa.types.is_null(source.type):
            return NOTHING
        key = next(
            (key for key, values in self.inputs.items() if values is source), f"c{len(self.inputs)}"
        )
        self.inputs[key] = source
        return duck.reference(key, source.type)

    def without_sql(self, tree: Node) -> Sql | Column | None:
        """A bare column; or text read as times, which Arrow does in a third of DuckDB's time.

        Raises `LookupError` for all else.
        """
        if tree.op == "name":
            return field_of(self.sources, tree.value)
        if tree.op == "number":
            source = self.without_sql(tree.args[0])
            if isinstance(source, pa.ChunkedArray) and source.type in (pa.int64(), pa.float64()):
                return source
        if tree.op == "time" or (tree.op, tree.value) == ("cast", "TIMESTAMPTZ"):
            source = self.without_sql(tree.args[0])
            if isinstance(source, pa.ChunkedArray) and source.type in (pa.string(), tables.TIME):
                for step in tables.TIME, pa.timestamp("us"):  # All have a zone, or none has.
                    with suppress(pa.ArrowInvalid):
                        return source.cast(step).cast(tables.TIME)
        raise LookupError


class _Query:
    """Fragments as layers of one SELECT. A filter becomes a mask that guards the layers above it,
    so that no expression sees a row that was filtered out, and each filter's count is known."""

    def __init__(self, rows: Table, variables: Mapping[str, Any]) -> None:
        self._rows, self.columns = rows, _Columns(rows)
        self.translator = Translator(lambda name: variables.get(name[1:]), self.columns.sql)
        self._from = "t"
        self._layers = 0
        self._level: list[str] = []
        self._masks: list[str | None] = []
        self._mask: str | None = None
        self._required: list[str] = []

    def select(self, selected: str) -> Table:
        return duck.query(
            f"SELECT {selected} FROM {self._from}", self.columns.inputs, self.translator.parameters
        )

    def _layer(self, sql: str) -> str:
        self._layers += 1
        guarded = f"CASE WHEN {self._mask} THEN {sql} END" if self._mask else sql
        self._level.append(f"{guarded} AS v{self._layers}")
        return f"v{self._layers}"

    def _rise(self) -> None:
        """Let what follows see the layers so far."""
        if self._level:
            self._from, self._level = f"(SELECT *, {', '.join(self._level)} FROM {self._from})", []

    def _source(self, tree: Node) -> Sql | Column | None:
        try:
            return self.columns.without_sql(tree)
        except LookupError:
            sql = self.translator.translate(tree)
            return None if sql == NOTHING else Sql(self._layer(sql.text), sql.shape)

    def add(self, fragment: Fragment) -> bool:
        """Add a fragment, and say whether another can follow it in this query."""
        if fragment.where:
            self._mask = self._layer(f"{self.translator.condition(fragment.where.tree)} IS TRUE")
            self._rise()
        self._masks.append(self._mask if fragment.where else None)
        computed = {name: self._source(e.tree) for name, e in fragment.columns.items()}
        self._rise()
        sources = self.columns.sources | computed
        self.columns.sources = (
            sources
            if fragment.keep is None
            else {name: field_of(sources, name) for name in fragment.keep}
        )
        self._required += fragment.required
        # Only DuckDB knows the exact shape of anything but a plain value.
        return all(sql.shape.kind in SQL_TYPES for sql in computed.values() if isinstance(sql, Sql))

    def run(self) -> tuple[Table, list[int]]:
        rows = self._rows
        # Every layer is asked for, so that one fails the same whether or not it is used later.
        layers = ", ".join(f"v{layer + 1}" for layer in range(self._layers))
        result: Table = self.select(layers) if layers else None
        columns = {
            name: pa.nulls(rows.num_rows)
            if source is None
            else result[source.text]
            if isinstance(source, Sql)
            else source
            for name, source in self.columns.sources.items()
        }
        table = pa.table(
            columns
            | {name: rows[name] for name in rows.column_names if name.startswith(tables.HIDDEN)}
        )
        removed, left = [], rows.num_rows
        for mask in self._masks:
            kept = (pc.sum(result[mask]).as_py() or 0) if mask else left
            removed.append(left - kept)
            left = kept
        if left < rows.num_rows:
            table = table.filter(result[self._mask])
        if any(table[name].null_count for name in self._required):
            raise SqlError("it is missing or NULL")
        return table, removed
