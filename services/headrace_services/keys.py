"""The keys of stateful stages."""

from collections.abc import Sequence

from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.tree import Node, column
from headrace_engine.rows import duck
from headrace_engine.rows.tables import Table


def key_inputs(by: Sequence[str]) -> dict[str, Expression]:
    return {f"k{place}": Expression(name, column(name)) for place, name in enumerate(by)}


def time_input(name: str) -> Expression:
    """A column read as a time, in microseconds."""
    return Expression(
        f"a time from {name}",
        Node("call", (Node("cast", (column(name),), "TIMESTAMPTZ"),), "epoch_us"),
    )


def key_text(table: Table, names: Sequence[str]) -> str:
    """SQL for a key as text. It stays the same when a field widens from integers to doubles."""
    parts = []
    for name in names:
        text = f"CAST({name} AS VARCHAR)"
        if duck.reference(name, table[name].type).shape.kind == "double":
            text = f"if({name} = trunc({name}) AND abs({name}) < 9e18, CAST(CAST({name} AS BIGINT) AS VARCHAR), {text})"
        parts.append(text)
    return f"CAST(json_array({', '.join(parts)}) AS VARCHAR)"
