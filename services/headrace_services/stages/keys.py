"""How a stateful stage asks the engine for each row's key and event time."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.tree import Node, column
from headrace_engine.rows import predicates, projection
from headrace_engine.rows.columns import KEY, contiguous, key_names, key_spelling
from headrace_engine.rows.sharing import shared, shared_if_long
from headrace_engine.rows.tables import ARRIVED, TIME, Column, Table
from headrace_engine.stages import Fragment


def inputs_of(by: Sequence[str], time: str = "", **more: Expression) -> Fragment:
    """Return the fragment that computes a machine's inputs from each row.

    The key columns `by` become `k0`, `k1` and so on. The column `time`, if given, becomes `t`, and
    a row fails if that is NULL. Each of `more` becomes a column of its own name.
    """
    columns = {f"k{index}": Expression(name, column(name)) for index, name in enumerate(by)}
    if time:
        columns["t"] = Expression(f"a time from {time}", Node("time", (column(time),)))
    required = ("t",) if time else ()
    return Fragment(columns=columns | more, keep=(*columns, *more), required=required)


def values_at(rows: Table, names: Sequence[str]) -> dict[str, Column]:
    """Return the values of some columns or paths, by those names. What is absent is NULL."""
    pickers = {name: predicates.column_for(column(name), rows.schema) for name in names}
    plain = {name: pick(rows) for name, pick in pickers.items() if pick}
    if len(plain) == len(pickers):
        return plain
    named = {name: Expression(name, column(name)) for name in names}
    found = projection.apply([Fragment(columns=named, keep=tuple(named))], rows, {}).rows
    return {name: found[name] for name in names}


def remembered_keys(rows: Table) -> Column:
    """Return the keys of rows that a stage has stored with `KEY` and with the key's parts.

    Format 1 stored only the parts, and its keys were their spelling.
    """
    spelt = key_spelling([rows[name] for name in key_names(rows)], rows.num_rows)
    return pc.coalesce(rows[KEY], spelt) if KEY in rows.column_names else spelt


@shared
def encoded(keys: Column) -> Column:
    """Return the keys as a dictionary of the distinct ones, and a code for each row."""
    return contiguous(keys).dictionary_encode()


def times_us(inputs: Table) -> Column:
    """Return each row's event time (the input `t`), or its arrival time if the stage has none."""
    if "t" in inputs.column_names:
        return _microseconds(inputs["t"])
    return _microseconds(inputs[ARRIVED])


@shared_if_long
def _microseconds(times: Column) -> Column:
    if times.type != pa.int64():
        times = times.cast(TIME).cast(pa.int64())
    # A single chunk keeps its buffers, by which later results are shared.
    return times.chunk(0) if times.num_chunks == 1 else contiguous(times)
