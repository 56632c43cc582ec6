"""The keys and times of stateful stages."""

from collections.abc import Sequence

from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.tree import Node, column
from headrace_engine.rows.tables import ARRIVED, TIME, Column, Table
from headrace_engine.stages import Fragment
from headrace_engine.streaming.state_backend.columns import whole


def inputs_of(by: Sequence[str], time: str = "", **more: Expression) -> Fragment:
    """The key's parts as `k0`, `k1` and so on, the time as `t`, and more."""
    columns = {f"k{place}": Expression(name, column(name)) for place, name in enumerate(by)}
    if time:
        columns["t"] = Expression(f"a time from {time}", Node("time", (column(time),)))
    return Fragment(columns=columns | more, keep=(*columns, *more), required=("t",) * bool(time))


def times_us(inputs: Table) -> Column:
    """Each row's time, from the input `t` or else its arrival."""
    return whole(
        inputs["t"].cast(TIME).cast("int64") if "t" in inputs.column_names else inputs[ARRIVED]
    )
