"""The SQL that computes the partials of a window's aggregate calls, and that merges them.

It fills in the templates of `stages/aggregates.py` for the types that a table's columns have. A sum,
a mean or a variance has the pieces of `sums.py` in the place of a partial sum.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from headrace_dscl.expressions.ordering import VALUE, order_key, with_order_key
from headrace_dscl.expressions.sql import NOTHING, read_as
from headrace_dscl.expressions.tree import Node
from headrace_engine.rows import json_decimals
from headrace_engine.rows.tables import Column, Table
from headrace_services.stages import aggregates
from headrace_services.stages.aggregates import Partial
from headrace_services.stages.windows import sums, totals
from headrace_services.stages.windows.operands import column_sql, needs_order_key

_EXTREMES = ("lo", "hi")
_DISTANCES = "m"
"""A partial of a variance in format 1."""


class Summing(NamedTuple):
    """An aggregate function whose value comes from exact sums."""

    split: Callable[[Column], sums.Pieces]
    total: Callable[[totals.SumsSql], totals.Total]


def _variance(*, of_sample: bool, is_root: bool) -> Summing:
    total = functools.partial(totals.variance, of_sample=of_sample, is_root=is_root)
    return Summing(sums.for_variance, total)


SUMMING: Mapping[str, Summing] = {
    "sum": Summing(sums.for_sum, totals.total),
    "avg": Summing(sums.for_mean, totals.mean),
    "mean": Summing(sums.for_mean, totals.mean),
    "variance": _variance(of_sample=True, is_root=False),
    "var_samp": _variance(of_sample=True, is_root=False),
    "var_pop": _variance(of_sample=False, is_root=False),
    "stddev": _variance(of_sample=True, is_root=True),
    "stddev_samp": _variance(of_sample=True, is_root=True),
    "stddev_pop": _variance(of_sample=False, is_root=True),
}
MERGEABLE = dict.fromkeys(SUMMING, aggregates.MERGEABLE["avg"]) | dict(aggregates.MERGEABLE)
"""What a window can merge. Like a mean, a variance keeps a count and the pieces of a sum."""


def with_inputs_split(calls: Iterable[Node], rows: Table) -> Table:
    """Add the pieces of the input of each call that needs sums."""
    for index, call in enumerate(calls):
        if call.value.name in SUMMING and call.args[0].value in rows.column_names:
            for values in json_decimals.apart(rows[call.args[0].value]):
                rows = sums.with_pieces(rows, SUMMING[call.value.name].split(values), str(index))
    return rows


def with_partials_split(calls: Iterable[Node], state: Table) -> Table:
    """Replace each partial sum or variance of format 1 with its pieces."""
    for index, call in enumerate(calls):
        total = f"{sums.UNSPLIT}{index}"
        distances = f"{_DISTANCES}{index}"
        if call.value.name not in SUMMING or total not in state.column_names:
            continue
        if distances in state.column_names:
            counts = state[f"{totals.COUNT}{index}"]
            pieces = sums.of_moments(counts, state[total], state[distances])
        else:
            pieces = {}
            for values in json_decimals.apart(state[total]):
                pieces |= sums.for_sum(values)
        state = sums.with_pieces(state.drop_columns(total), pieces, str(index))
    return state


def start_sql(rows: Table, call: Node, index: int) -> dict[str, str]:
    """Return the SQL that computes each partial of a call from rows, by the partial's name."""
    aggregate = MERGEABLE[call.value.name]
    names = dict(zip(("x", "y"), (arg.value for arg in call.args), strict=False))
    operands = {"x": "*"} | {slot: column_sql(rows, name).text for slot, name in names.items()}
    ordered = {}
    if any(partial.name in _EXTREMES for partial in aggregate.partials):
        slot = "y" if aggregate.picks_row else "x"
        ordered[slot] = names[slot]
    started: dict[str, str] = {}
    for partial in aggregate.partials:
        if partial.name == sums.UNSPLIT:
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


def merge_sql(state: Table, call: Node, index: int, row_filter: str = "") -> dict[str, str]:
    """Return the SQL that merges each partial of a call, by the partial's name."""
    aggregate = MERGEABLE[call.value.name]
    stored = {p.name: _partial_sql(state, p.name, index) for p in aggregate.partials}
    ordered = {name: f"{name}{index}" for name in _EXTREMES if name in stored}
    merged: dict[str, str] = {}
    for partial in aggregate.partials:
        if partial.name == sums.UNSPLIT:
            merged |= sums.added(state, str(index), row_filter)
        else:
            template = f"({partial.merge}{row_filter})"
            merged[partial.name] = _fill(template, partial, state, stored, ordered)
    return merged


def _partial_sql(state: Table, name: str, call_index: int) -> str:
    sql = column_sql(state, f"{name}{call_index}")
    if name == totals.COUNT and sql != NOTHING:
        sql = read_as(sql, "double")
    return sql.text
