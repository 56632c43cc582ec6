"""Evaluates filters and computed columns (`Fragment`s) on a table, and finds the rows that fail.

DuckDB gets only the columns that the expressions name, and gives back only what they compute.
The other columns stay in Arrow, untouched, so a wide row costs little and keeps its types.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from headrace_broker.faults import failed
from headrace_dscl.errors import suggest
from headrace_dscl.expressions import Expression, paths, time_sql
from headrace_dscl.expressions.evaluate import field_of
from headrace_dscl.expressions.sql import NOTHING, SQL_TYPES, Sql, Translator
from headrace_dscl.expressions.tree import Node
from headrace_dscl.values import show
from headrace_engine.rows import duck, jsonrows, tables
from headrace_engine.rows.duck import SqlError
from headrace_engine.rows.tables import Column, Table
from headrace_engine.rows.times import TimeReader
from headrace_engine.stages import Fragment

_EXPLAINED_MAX = 5
"""DuckDB names the cause for one row a query, so only this many rows of a batch get a cause."""


class Projected(Struct):
    """The result of applying fragments to a table."""

    rows: Table
    removed: list[int]
    """How many rows each fragment has filtered out."""


def apply(fragments: Sequence[Fragment], rows: Table, variables: Mapping[str, Any]) -> Projected:
    """Apply fragments in order, in as few queries as possible. Raises `SqlError` if any row fails."""
    removed: list[int] = []
    while len(removed) < len(fragments):
        query = _Query(rows, variables)
        for fragment in fragments[len(removed) :]:
            if not query.add(fragment):
                break
        rows, counts = query.run()
        removed += counts
    return Projected(rows, removed)


def trace_columns(fragment: Fragment, names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Given a fragment's input columns, return those that it uses and lacks, and its output columns."""
    known = dict.fromkeys(names, True)
    absent = [name for e in fragment.expressions for name in paths.absent_names(e.tree, known)]
    known |= dict.fromkeys(fragment.columns, True)
    absent += [name for name in fragment.keep or () if not field_of(known, name)]
    output = known if fragment.keep is None else fragment.keep
    return list(dict.fromkeys(absent)), list(output)


def failing_rows(
    fragment: Fragment, rows: Table, variables: Mapping[str, Any], *, quickly: bool
) -> dict[int, str]:
    """Return why a fragment fails on some rows, by their indices. `quickly` may miss some rows."""
    parts = []
    if fragment.where:
        parts.append(Fragment(where=fragment.where))
    for name, expression in fragment.columns.items():
        required = (name,) if name in fragment.required else ()
        parts.append(Fragment(columns={name: expression}, required=required))

    reasons: dict[int, str] = {}
    for part in parts:
        try:
            indices = _failing_indices(part, rows, variables, quickly)
            common_cause = ""
        except SqlError as error:  # It cannot be computed for any row of these types.
            indices = list(range(rows.num_rows))
            common_cause = str(error)
        for index, reason in _explain(part, rows, variables, indices, common_cause):
            reasons.setdefault(index, reason)
    return dict(sorted(reasons.items()))


def _failing_indices(
    part: Fragment, rows: Table, variables: Mapping[str, Any], quickly: bool
) -> list[int]:
    """Return the indices of the rows that a fragment with a single expression fails on."""
    (expression,) = part.expressions
    query = _Query(rows, variables)
    tree = expression.tree
    sql = query.translator.condition(tree) if part.where else query.translator.translate(tree).text
    # TRY gives NULL for a failure. A struct tells that from a NULL that is allowed.
    tried = f"TRY({sql})" if part.required else f"TRY({{'v': {sql}}})"
    suspects = tables.indices(rows.num_rows)
    if quickly:
        # TRY goes row by row wherever one fails, and nearly all that fail do so in a cast.
        lenient = re.sub(r"('[^']*')|\bCAST\(", lambda found: found[1] or "TRY_CAST(", sql)
        lenient = time_sql.lenient(lenient)
        suspects = pc.indices_nonzero(query.select(f"TRY({lenient}) IS NULL AS bad")["bad"])
        inputs = query.columns.inputs
        query.columns.inputs = {key: values.take(suspects) for key, values in inputs.items()}
    is_bad = query.select(f"{tried} IS NULL AS bad")["bad"]
    indices: list[int] = suspects.filter(is_bad.combine_chunks()).to_pylist()
    return indices


def _explain(
    part: Fragment,
    rows: Table,
    variables: Mapping[str, Any],
    indices: list[int],
    common_cause: str,
) -> Iterator[tuple[int, str]]:
    """Yield each index with a message that shows the expression, the row's values and the cause."""
    (expression,) = part.expressions
    names = expression.paths
    lowered = {column for name in names for column in paths.columns_for(name.lower())}
    used = [column for column in rows.column_names if column.lower() in lowered]
    failed_rows = rows.take(pa.array(indices, pa.int64())).select([*used, tables.ARRIVED])
    samples = jsonrows.records(failed_rows)
    for count, (index, sample) in enumerate(zip(indices, samples, strict=True)):
        message = f"cannot compute {expression.text}"
        if names:
            message += " where " + ", ".join(_describe(name, sample, rows) for name in names)
        cause = common_cause
        if expression.tree.op == "time" and expression.tree.args[0].op == "name":
            value = paths.value_at(sample, names[0])
            cause = cause if value is None else TimeReader().refusal(value)
        if not cause and count < _EXPLAINED_MAX:
            cause = _cause(part, rows.slice(index, 1), variables)
        if cause:
            message += f": {cause}"
        yield index, message


def _describe(column: str, sample: dict[str, Any], rows: Table) -> str:
    if paths.can_read(column, sample):
        return f"{column} is {show(paths.value_at(sample, column))}"
    hint = suggest(column, tables.visible(rows), "so it is NULL")
    return f"there is no column {column!r} ({hint})"


def _cause(fragment: Fragment, row: Table, variables: Mapping[str, Any]) -> str:
    try:
        apply([fragment], row, variables)
    except SqlError as error:
        return str(error)
    return ""


def evaluate(expression: Expression, values: Mapping[str, Any]) -> Any:
    """Evaluate an expression of control flow to a JSON value. `values` has each name as it is written."""
    translator = Translator(values.get)
    sql = translator.translate(expression.tree).text
    try:
        result = duck.query(f"SELECT {sql} AS v", {"c": pa.nulls(1)}, translator.parameters)
    except SqlError as error:
        given = ", ".join(f"{name} is {show(value)}" for name, value in values.items())
        raise failed("rejected", f"cannot compute {expression.text}: {error}", given) from None
    return jsonrows.records(result)[0]["v"]


class _Columns:
    """The columns at some point of a query that is being built."""

    def __init__(self, rows: Table) -> None:
        self.sources: dict[str, Sql | Column | None] = {
            name: rows[name] for name in tables.visible(rows)
        }
        """By name: the SQL that computes the column, or its Arrow array, or None if it is all NULL."""
        self.inputs = {"n": pa.nulls(rows.num_rows)}
        """The arrays that DuckDB must be given, by their names in the query."""

    def sql(self, name: str) -> Sql:
        """Return the SQL for a column, and add the column to the inputs if it is an array."""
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
        """Evaluate an expression with no help from DuckDB, or raise `LookupError`.

        That works for a bare column, and for one that is read as times with no refusal.
        """
        if tree.op == "name":
            outer = paths.columns_for(tree.value)[1:]
            if any(field_of(self.sources, name) is not None for name in outer):
                raise LookupError  # It may be a field of another column.
            return field_of(self.sources, tree.value)
        if tree.op == "number":
            source = self.without_sql(tree.args[0])
            if isinstance(source, pa.ChunkedArray) and source.type in (pa.int64(), pa.float64()):
                return source
        if tree.op == "time" or (tree.op, tree.value) == ("cast", "TIMESTAMPTZ"):
            source = self.without_sql(tree.args[0])
            if isinstance(source, pa.ChunkedArray):
                times = TimeReader().read(source)
                if times.null_count == source.null_count:
                    return times
        raise LookupError


class _Query:
    """Builds one SELECT from several fragments, and runs it.

    Each expression becomes a column `v1`, `v2` and so on, in nested subqueries. A filter removes no
    rows there. It becomes a mask that guards the later expressions, so that none of them sees a row
    that was filtered out, and each filter's count is known.
    """

    def __init__(self, rows: Table, variables: Mapping[str, Any]) -> None:
        self._rows = rows
        self.columns = _Columns(rows)
        self.translator = Translator(lambda name: variables.get(name[1:]), self.columns.sql)
        self._from = "t"
        self._computed_count = 0
        self._pending: list[str] = []
        """The computed columns that are not yet in a subquery."""
        self._masks: list[str | None] = []
        """For each fragment: the column of its filter, if it has one."""
        self._mask: str | None = None
        """The column of the latest filter, which is true only where all filters so far are."""
        self._required: list[str] = []

    def select(self, selected: str) -> Table:
        return duck.query(
            f"SELECT {selected} FROM {self._from}", self.columns.inputs, self.translator.parameters
        )

    def _compute(self, sql: str) -> str:
        """Add a computed column, and return its name."""
        self._computed_count += 1
        guarded = f"CASE WHEN {self._mask} THEN {sql} END" if self._mask else sql
        self._pending.append(f"{guarded} AS v{self._computed_count}")
        return f"v{self._computed_count}"

    def _nest(self) -> None:
        """Put the pending columns in a subquery, so that later expressions can use them."""
        if self._pending:
            self._from = f"(SELECT *, {', '.join(self._pending)} FROM {self._from})"
            self._pending = []

    def _source(self, tree: Node) -> Sql | Column | None:
        try:
            return self.columns.without_sql(tree)
        except LookupError:
            sql = self.translator.translate(tree)
            if sql.shape.kind == "time":  # To the next stage, a clock time is a time in UTC.
                sql = sql._replace(text=f"CAST({sql.text} AS TIMESTAMPTZ)")
            return None if sql == NOTHING else Sql(self._compute(sql.text), sql.shape)

    def add(self, fragment: Fragment) -> bool:
        """Add a fragment, and say whether another can follow it in this query."""
        if fragment.where:
            self._mask = self._compute(f"{self.translator.condition(fragment.where.tree)} IS TRUE")
            self._nest()
        self._masks.append(self._mask if fragment.where else None)
        computed = {name: self._source(e.tree) for name, e in fragment.columns.items()}
        self._nest()
        sources = self.columns.sources | computed
        if fragment.keep is not None:
            sources = {name: field_of(sources, name) for name in fragment.keep}
        self.columns.sources = sources
        self._required += fragment.required
        # Only DuckDB knows the exact shape of anything but a plain value.
        return all(sql.shape.kind in SQL_TYPES for sql in computed.values() if isinstance(sql, Sql))

    def run(self) -> tuple[Table, list[int]]:
        """Return the resulting rows, and how many rows each fragment has filtered out."""
        rows = self._rows
        # Every computed column is selected, so that it fails the same whether or not it is used.
        selected = ", ".join(f"v{number + 1}" for number in range(self._computed_count))
        result: Table = self.select(selected) if selected else None
        columns = {}
        for name, source in self.columns.sources.items():
            if source is None:
                columns[name] = pa.nulls(rows.num_rows)
            elif isinstance(source, Sql):
                columns[name] = result[source.text]
            else:
                columns[name] = source
        hidden = {name: rows[name] for name in rows.column_names if name.startswith(tables.HIDDEN)}
        table = pa.table(columns | hidden)

        removed = []
        remaining = rows.num_rows
        for mask in self._masks:
            kept = (pc.sum(result[mask]).as_py() or 0) if mask else remaining
            removed.append(remaining - kept)
            remaining = kept
        if remaining < rows.num_rows:
            table = table.filter(result[self._mask])
        if any(table[name].null_count for name in self._required):
            raise SqlError("it is missing or NULL")
        return table, removed
