"""The keys and times of stateful stages."""

from collections.abc import Sequence

from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.tree import Node, column
from headrace_engine.rows import duck
from headrace_engine.rows.tables import ARRIVED, TIME, Column, Table


def key_inputs(by: Sequence[str]) -> dict[str, Expression]:
    return {f"k{place}": Expression(name, column(name)) for place, name in enumerate(by)}


def time_input(name: str) -> Expression:
    return Expression(f"a time from {name}", Node("cast", (column(name),), "TIMESTAMPTZ"))


def times_us(inputs: Table) -> Column:
    """Each row's time, from the input `t` or else its arrival."""
    return inputs["t"].cast(TIME).cast("int64") if "t" in inputs.column_names else inputs[ARRIVED]


def key_text(table: Table, names: Sequence[str]) -> str:
    """SQL for a key as text. It stays the same when a field widens from integers to doubles."""
    parts = []
    for name in names:
        text = f"CAST({name} AS VARCHAR)"
        if duck.reference(name, table[name].type).shape.kind == "double":
            text = f"if({name} = trunc({name}) AND abs({name}) < 9e18, CAST(CAST({name} AS BIGINT) AS VARCHAR), {text})"
        parts.append(text)
    return f"CAST(json_array({', '.join(parts)}) AS VARCHAR)"
