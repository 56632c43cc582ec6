"""Evaluates the expressions of control flow that need DuckDB. Importing this module loads it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from headrace_broker.faults import failed
from headrace_dscl.expressions import Expression
from headrace_dscl.values import json_size
from headrace_engine.engine import Engine
from headrace_engine.rows import projection
from headrace_engine.rows.footprint import SEARCHED_BYTES_MAX
from headrace_engine.sandbox import OverrunError
from headrace_engine.tasks import Scope

_OPERAND_BYTES_MAX = 2**20
"""Even a linear expression may make many copies of its operands."""


def _is_cheap(expression: Expression, values: Mapping[str, Any]) -> bool:
    if expression.cost is None:
        return False
    bytes_max = SEARCHED_BYTES_MAX if expression.cost.searched else _OPERAND_BYTES_MAX
    return all(json_size(value, bytes_max) <= bytes_max for value in values.values())


async def evaluate(
    engine: Engine, scope: Scope, expression: Expression, values: Mapping[str, Any]
) -> Any:
    """Return an expression's value, from a worker thread if it is cheap, or else the sandbox."""
    job = partial(projection.evaluate, expression, values)
    if _is_cheap(expression, values):
        return await engine.work(job)
    if scope.halted:
        scope = Scope()  # A run that has stopped is still asked for its rules and its diagnosis.
    try:
        done = await engine.sandbox.run(job, scope)
    except OverrunError as error:
        raise failed("rejected", f"cannot compute {expression.text}: {error}") from None
    return done.value
