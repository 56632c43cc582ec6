"""The SQL that computes the partials of a window's aggregate calls, and that merges them.

It fills in the templates of `stages/aggregates.py` for the types that a table's columns have. A sum
has the pieces of `sums.py` in the place of one partial.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from headrace_dscl.expressions.sql import NOTHING, named, read_as
from headrace_dscl.expressions.tree import Aggregation, Node
from headrace_engine.rows import tables
from headrace_engine.rows.tables import Table
from headrace_services.stages.aggregates import (
    MERGEABLE,
    SQUARES,
    VALUE,
    Partial,
    order_key,
    with_order_key,
)
from headrace_services.stages.windows import sums
from headrace_services.stages.windows.operands import column_sql, needs_order_key

_NUMERIC_PARTIALS = ("n", "s", "m")
_EXTREMES = ("lo", "hi")


class MergeSql(NamedTuple):
    """The parts of a query that merges partials."""

    partials: list[dict[str, str]]
    """For each call: the SQL that merges each of its partials, by the partial's name."""
    source: str
    """What to select them from."""


def with_inputs_split(calls: Iterable[Node], rows: Table) -> Table:
    """Add the pieces of the input of each sum and mean."""
    for index, call in enumerate(calls):
        if adds_up(call) and call.args[0].value in rows.column_names:
            rows = sums.with_pieces(rows, rows[call.args[0].value], str(index))
    return rows


def with_partials_split(calls: Iterable[Node], state: Table) -> Table:
    """Replace each partial sum of format 1 with its pieces."""
    for index, call in enumerate(calls):
        name = f"{sums.UNSPLIT}{index}"
        if adds_up(call) and name in state.column_names:
            state = sums.with_pieces(state.drop_columns(name), state[name], str(index))
    return state


def with_stored_types(state: Table) -> Table:
    """Give the integer pieces of sums one type, as DuckDB's results have the narrowest that fits."""
    for name in state.column_names:
        if name.startswith(sums.INTEGER_PIECES) and state[name].type == pa.int64():
            state = tables.with_column(state, name, state[name].cast(sums.INTEGER_TYPE))
    return state


def adds_up(call: Node) -> bool:
    """Return whether a call is a sum or a mean that `sums.py` computes."""
    about: Aggregation = call.value
    return about.name in MERGEABLE and MERGEABLE[about.name].adds_up and not about.distinct


def start_sql(rows: Table, call: Node, index: int) -> dict[str, str]:
    """Return the SQL that computes each partial of a call from rows, by the partial's name."""
    aggregate = MERGEABLE[call.value.name]
    names = dict(zip(("x", "y"), (arg.value for arg in call.args), strict=False))
    operands = {"x": "*"} | {slot: column_sql(rows, name).text for slot, name in names.items()}
    if SQUARES in aggregate.partials:
        operands["x"] = read_as(column_sql(rows, names["x"]), "double").text
    ordered = {}
    if any(partial.name in _EXTREMES for partial in aggregate.partials):
        slot = "y" if aggregate.picks_row else "x"
        ordered[slot] = names[slot]
    started: dict[str, str] = {}
    for partial in aggregate.partials:
        if aggregate.adds_up and partial.name == sums.UNSPLIT:
            started |= sums.added(rows, str(index))
        else:
            started[partial.name] = _fill(partial.from_rows, partial, rows, operands, ordered)
    return started


def _fill(
    template: str,
    partial: Partial,
    table: Table,
    operands: Mapping[str, str],
    ordered: Mapping[str, str],
) -> str:
    """Fill in a partial's SQL. `ordered` has the column of each operand that is compared."""
    mixed = {
        slot: column_sql(table, name)
        for slot, name in ordered.items()
        if needs_order_key(table, name)
    }
    function = "max" if partial.name.endswith("hi") else "min"
    if mixed and partial.name in _EXTREMES:
        keyed = {slot: with_order_key(sql, function) for slot, sql in mixed.items()}
        return f"({template.format_map({**operands, **keyed})}).{VALUE}"
    keys = {slot: order_key(sql, function) for slot, sql in mixed.items()}
    return template.format_map({**operands, **keys})


def merge_sql(
    calls: Iterable[Node], state: Table, group: Sequence[str], row_filter: str = ""
) -> MergeSql:
    merges = []
    means = []
    for index, call in enumerate(calls):
        aggregate = MERGEABLE[call.value.name]
        stored = {p.name: _partial_sql(state, p.name, index) for p in aggregate.partials}
        mean = f"mean{index}"
        merged: dict[str, str] = {}
        for partial in aggregate.partials:
            if aggregate.adds_up and partial.name == sums.UNSPLIT:
                merged |= sums.added(state, str(index), row_filter)
                continue
            ordered = {name: f"{name}{index}" for name in _EXTREMES if name in stored}
            template = f"({partial.merge}{row_filter})"
            operands = stored | {"mean": mean}
            merged[partial.name] = _fill(template, partial, state, operands, ordered)
        merges.append(merged)
        if SQUARES in aggregate.partials:
            over = f"{row_filter} OVER (PARTITION BY {', '.join(map(named, group))})"
            means.append(f"sum({stored['s']}){over} / sum({stored['n']}){over} AS {mean}")
    if not means:
        return MergeSql(merges, "t")
    # The window functions reorder the rows, whose order settles ties.
    listed = ", ".join(["*", *means, "row_number() OVER () AS ordinal"])
    return MergeSql(merges, f"(SELECT {listed} FROM t ORDER BY ordinal) AS t")


def _partial_sql(state: Table, name: str, call_index: int) -> str:
    sql = column_sql(state, f"{name}{call_index}")
    if name in _NUMERIC_PARTIALS and sql != NOTHING:
        sql = read_as(sql, "double")
    return sql.text
