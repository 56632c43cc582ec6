"""Evaluates filters and computed columns (`Fragment`s) on a table, and finds the rows that fail.

DuckDB gets only the columns that the expressions name, and gives back only what they compute.
The other columns stay in Arrow, untouched, so a wide row costs little and keeps its types.

A row gets the same result whichever rows share its batch. Typed columns nearly always give that in
one query. Where they may not, or where that query fails, `stepwise` takes over.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from headrace_broker.faults import failed
from headrace_dscl.errors import suggest
from headrace_dscl.expressions import Expression, paths
from headrace_dscl.expressions.evaluate import field_of
from headrace_dscl.expressions.sql import NOTHING, SQL_TYPES, NeedsSplitError, Sql, Translator
from headrace_dscl.expressions.tree import Node
from headrace_dscl.values import show
from headrace_engine.rows import (
    duck,
    json_decimals,
    jsonrows,
    null_decimals,
    splitting,
    tables,
    value_sizes,
)
from headrace_engine.rows.duck import SqlError
from headrace_engine.rows.row_sets import Inputs
from headrace_engine.rows.sharing import shared
from headrace_engine.rows.spellings import spellings_of
from headrace_engine.rows.stepwise import Evaluator
from headrace_engine.rows.tables import Column, Table
from headrace_engine.rows.times import FORMAT_1_UNTIL, TimeReader, times_by_arrival
from headrace_engine.stages import Fragment

_MISSING = "it is missing or NULL"

type _Failures = list[tuple[Expression, dict[int, str]]]
"""Each expression that fails, with the cause by the index of each row. A cause may be empty."""
_read_times = shared(TimeReader().read)


class Projected(Struct):
    """The result of applying fragments to a table."""

    rows: Table
    removed: list[int]
    """How many rows each fragment has filtered out."""


def apply(fragments: Sequence[Fragment], rows: Table, variables: Mapping[str, Any]) -> Projected:
    """Apply fragments in order, in as few queries as possible. Raises `SqlError` if any row fails."""
    with suppress(NeedsSplitError, SqlError):
        return _apply_fused(fragments, rows, variables)
    removed = []
    for fragment in fragments:
        result, failures = _apply_stepwise(fragment, rows, variables)
        if failures:
            raise SqlError(max(failures[0][1].values(), key=bool))
        removed.append(rows.num_rows - result.num_rows)
        rows = result
    return Projected(rows, removed)


def _apply_fused(
    fragments: Sequence[Fragment], rows: Table, variables: Mapping[str, Any]
) -> Projected:
    removed: list[int] = []
    while len(removed) < len(fragments):
        query = _Query(rows, variables)
        for fragment in fragments[len(removed) :]:
            if not query.add(fragment):
                break
        rows, counts = query.run()
        removed += counts
    return Projected(rows, removed)


def _apply_stepwise(
    fragment: Fragment, rows: Table, variables: Mapping[str, Any]
) -> tuple[Table, _Failures]:
    """Apply one fragment, and leave out the rows that fail."""
    evaluator = Evaluator(lambda name: variables.get(name[1:]))
    failures: _Failures = []
    kept = tables.indices(rows.num_rows)
    if fragment.where:
        truth, causes = evaluator.holds(fragment.where.tree, _inputs(fragment.where, rows))
        if causes:
            failures.append((fragment.where, causes))
        kept = splitting.true_indices(truth)
        rows = rows.filter(truth)

    count = rows.num_rows
    columns = {name: rows[name] for name in tables.visible(rows)}
    for name, expression in fragment.columns.items():
        variants, causes = evaluator.evaluate(expression.tree, _inputs(expression, rows))
        values = splitting.column_of(variants, count)
        if causes and expression.tree.op == "time":
            until_us = variables.get(FORMAT_1_UNTIL)
            values, causes = _read_by_arrival(expression, rows, evaluator, values, causes, until_us)
        if not paths.parts_of(expression.tree):
            causes = value_sizes.too_large(values) | causes
        is_time = pa.types.is_timestamp(values.type) and not values.type.tz
        columns[name] = values.cast(tables.TIME) if is_time else values
        if name in fragment.required:
            missing = splitting.true_indices(values.is_null()).to_pylist()
            causes = dict.fromkeys(missing, _MISSING) | causes
        if causes:
            failures.append((expression, splitting.renumbered(causes, kept)))
    if fragment.keep is not None:
        known = Inputs(columns, count)
        columns = {
            name: splitting.column_of(evaluator.path((name,), known).variants, count)
            for name in fragment.keep
        }
    hidden = {name: rows[name] for name in rows.column_names if name.startswith(tables.HIDDEN)}
    failing = pa.array([row for _, causes in failures for row in causes], pa.int64())
    return pa.table(columns | hidden).filter(pc.invert(pc.is_in(kept, failing))), failures


def _read_by_arrival(
    time: Expression,
    rows: Table,
    evaluator: Evaluator,
    times: Column,
    causes: dict[int, str],
    format_1_until_us: int | None,
) -> tuple[Column, dict[int, str]]:
    """Fill in the refused times that their events' arrival settles. Return those still refused too."""
    indices = pa.array(sorted(causes), pa.int64())
    refused = rows.take(indices)
    written = evaluator.evaluate(time.tree.args[0], _inputs(time, refused)).variants
    digits = splitting.column_of(written, len(indices))
    found = times_by_arrival(digits, refused[tables.ARRIVED], format_1_until_us)
    settled = set(indices.filter(found.is_valid()).to_pylist())
    if not settled:
        return times, causes
    placed = pc.scatter(found, indices, max_index=len(times) - 1)
    remaining = {row: cause for row, cause in causes.items() if row not in settled}
    return pc.coalesce(times.cast(tables.TIME), placed), remaining


def _inputs(expression: Expression, rows: Table) -> Inputs:
    return Inputs({name: rows[name] for name in _used_columns(expression, rows)}, rows.num_rows)


def _used_columns(expression: Expression, rows: Table) -> list[str]:
    lowered = {column for path in expression.paths for column in paths.columns_for(path.lower())}
    return [name for name in tables.visible(rows) if name.lower() in lowered]


def trace_columns(fragment: Fragment, names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Given a fragment's input columns, return those that it uses and lacks, and its output columns."""
    known = dict.fromkeys(names, True)
    absent = [name for e in fragment.expressions for name in paths.absent_names(e.tree, known)]
    known |= dict.fromkeys(fragment.columns, True)
    absent += [name for name in fragment.keep or () if not field_of(known, name)]
    output = known if fragment.keep is None else fragment.keep
    return list(dict.fromkeys(absent)), list(output)


def apply_where_possible(
    fragment: Fragment, rows: Table, variables: Mapping[str, Any]
) -> tuple[Table, dict[int, str]]:
    """Apply a fragment to the rows that it does not fail on. Also return why each other row fails."""
    with suppress(NeedsSplitError, SqlError):
        return _apply_fused([fragment], rows, variables).rows, {}
    result, failures = _apply_stepwise(fragment, rows, variables)
    reasons: dict[int, str] = {}
    for expression, causes in failures:
        reasons = dict(_explain(expression, rows, causes)) | reasons
    return result, dict(sorted(reasons.items()))


def _explain(
    expression: Expression, rows: Table, causes: dict[int, str]
) -> Iterator[tuple[int, str]]:
    """Yield each index with a message that shows the expression, the row's values and the cause."""
    names = expression.paths
    used = rows.select([*_used_columns(expression, rows), tables.ARRIVED])
    samples = jsonrows.padded_records(used.take(pa.array(list(causes), pa.int64())))
    reads_time = expression.tree.op == "time" and expression.tree.args[0].op == "name"
    for (index, found), sample in zip(causes.items(), samples, strict=True):
        message = f"cannot compute {expression.text}"
        if names:
            message += " where " + ", ".join(_describe(name, sample, rows) for name in names)
        time = paths.value_at(sample, names[0]) if reads_time else None
        cause = found if time is None else TimeReader().refusal(time)
        yield index, f"{message}: {cause}" if cause else message


def _describe(column: str, sample: dict[str, Any], rows: Table) -> str:
    if paths.can_read(column, sample):
        return f"{column} is {show(paths.value_at(sample, column))}"
    hint = suggest(column, tables.visible(rows), "so it is NULL")
    return f"there is no column {column!r} ({hint})"


def evaluate(expression: Expression, values: Mapping[str, Any]) -> Any:
    """Evaluate an expression of control flow to a value. `values` has each name as it is written."""

    def as_variable(node: Node) -> Node | None:
        written = {"name": "", "variable": "$"}.get(node.op)
        return None if written is None else Node("variable", (), written + node.value)

    evaluator = Evaluator(lambda name: values.get(name[1:]))
    variants, causes = evaluator.evaluate(expression.tree.rewrite(as_variable), Inputs({}, 1))
    result = splitting.column_of(variants, 1)
    causes = causes or value_sizes.too_large(result)
    if causes:
        given = ", ".join(f"{name} is {show(value)}" for name, value in values.items())
        raise failed("rejected", f"cannot compute {expression.text}: {causes[0]}", given)
    return jsonrows.padded_records(pa.table({"v": result}))[0]["v"]


class _Columns:
    """The columns at some point of a query that is being built."""

    def __init__(self, rows: Table) -> None:
        self.sources: dict[str, Sql | Column | None] = {
            name: rows[name] for name in tables.visible(rows)
        }
        """By name: the SQL that computes the column, or its Arrow array, or None if it is all NULL."""
        self.inputs = {"n": pa.nulls(rows.num_rows)}
        """The arrays that DuckDB must be given, by their names in the query."""

    def source(self, name: str) -> Sql | Column | None:
        found = spellings_of(name, self.sources)
        if len(found) > 1:
            raise NeedsSplitError
        return self.sources[found[0]] if found else None

    def sql(self, name: str) -> Sql:
        """Return the SQL for a column, and add the column to the inputs if it is an array."""
        source = self.source(name)
        if isinstance(source, Sql):
            return source
        if source is None or pa.types.is_null(source.type):
            return NOTHING
        if json_decimals.has_tags(source):
            raise NeedsSplitError
        key = next(
            (key for key, values in self.inputs.items() if values is source), f"c{len(self.inputs)}"
        )
        self.inputs[key] = source
        return duck.measured(duck.reference(key, source.type), source)

    def without_sql(self, tree: Node) -> Sql | Column | None:
        """Evaluate an expression with no help from DuckDB, or raise `LookupError`.

        That works for a bare column, and for one that is read as times with no refusal.
        """
        if tree.op == "name":
            outer = paths.columns_for(tree.value)[1:]
            if any(field_of(self.sources, name) is not None for name in outer):
                raise LookupError  # It may be a field of another column.
            return self.source(tree.value)
        if tree.op == "number":
            source = self.without_sql(tree.args[0])
            if isinstance(source, pa.ChunkedArray) and source.type in (pa.int64(), pa.float64()):
                return source
        if tree.op == "time" or (tree.op, tree.value) == ("cast", "TIMESTAMPTZ"):
            source = self.without_sql(tree.args[0])
            if isinstance(source, pa.ChunkedArray):
                times = _read_times(source)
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
        self._variable = lambda name: variables.get(name[1:])
        self.translator = Translator(self._variable, self.columns.sql, is_speculative=True)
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
        result = duck.query(
            f"SELECT {selected} FROM {self._from}", self.columns.inputs, self.translator.parameters
        )
        if any(map(value_sizes.too_large, result.columns)):
            raise SqlError("a result is too large")
        return result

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
            if sql == NOTHING:
                return None
            return Sql(self._compute(sql.text), sql.shape, measure=sql.measure)

    def _is_settled(self, path: Node) -> bool:
        """Return whether the nulls at a path are sure to have the type that they should."""
        is_declared = null_decimals.is_declared(path, self._variable)
        shape = self.translator.translate(path).shape
        if is_declared == shape.holds("decimal"):
            return True
        with suppress(LookupError):
            values = self.columns.without_sql(path)
            return isinstance(values, pa.ChunkedArray) and null_decimals.is_settled(
                values, is_declared
            )
        return False

    def add(self, fragment: Fragment) -> bool:
        """Add a fragment, and say whether another can follow it in this query."""
        for expression in fragment.expressions:
            if not all(map(self._is_settled, null_decimals.deciding_paths(expression.tree))):
                raise NeedsSplitError
        if fragment.where:
            self._mask = self._compute(f"{self.translator.condition(fragment.where.tree)} IS TRUE")
            self._nest()
        self._masks.append(self._mask if fragment.where else None)
        computed = {name: self._source(e.tree) for name, e in fragment.columns.items()}
        self._nest()
        self.columns.sources |= computed
        if fragment.keep is not None:
            self.columns.sources = {name: self.columns.source(name) for name in fragment.keep}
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
            raise SqlError(_MISSING)
        return table, removed
