"""Decides whether linear expressions are cheap enough on some rows to be computed in the server.

`expressions/cost.py` counts the copies that they may make of each column and variable. Here those
are weighed. A variable or a constant is copied for every row, so a small batch may need much memory.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from headrace_dscl.expressions import cost
from headrace_dscl.expressions.evaluate import member_of
from headrace_engine.growth_quota import SizeLimits
from headrace_engine.rows import value_sizes
from headrace_engine.rows.tables import Column, Table
from headrace_engine.stages import Fragment

SEARCHED_BYTES_MAX = 2**16
"""The size of each operand of a search in a list, whose cost is about the product of the two."""
_TRANSIENT_COPIES = 2
"""An estimate is an upper bound, so it may be this many times what an operator may add."""


class Scales:
    """Weighs estimates. It measures each variable once, so their values must not change."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        """`variables` are by name, without the `$`."""
        self._variables = variables
        self._measured: dict[str, int] = {cost.CONSTANT: cost.UNIT_BYTES}

    def peak_bytes(self, estimate: cost.Cost | None, rows: Table) -> int | None:
        """Return about how much memory the rows need, or None if they may need much time."""
        if estimate is None:
            return None
        for size in estimate.searched:
            if self._row_bytes_max(size, rows) > SEARCHED_BYTES_MAX:
                return None
        total = 0.0
        for key, copies in estimate.peak.items():
            if cost.is_column(key):
                total += copies * sum(map(value_sizes.table_bytes, _columns(key, rows)))
            else:
                total += copies * self._shared_bytes(key) * rows.num_rows
        return int(total)

    def is_cheap(self, estimate: cost.Cost | None, rows: Table, limits: SizeLimits) -> bool:
        """Whether the rows may be computed in the server's own process."""
        peak_bytes = self.peak_bytes(estimate, rows)
        return peak_bytes is not None and peak_bytes <= _TRANSIENT_COPIES * limits.growth_bytes

    def _row_bytes_max(self, size: cost.Size, rows: Table) -> float:
        total = 0.0
        for key, copies in size.items():
            if cost.is_column(key):
                total += copies * sum(map(value_sizes.largest, _columns(key, rows)))
            else:
                total += copies * self._shared_bytes(key)
        return total

    def _shared_bytes(self, key: str) -> int:
        """Return the size of what is the same for all rows: a variable, or its largest such member."""
        if key not in self._measured:
            name, *steps = key.removeprefix("$").split(cost.STEP)
            values = [self._variables.get(name)]
            for step in steps:
                values = [member for value in values for member in _members(value, step)]
            self._measured[key] = max(map(json_bytes, values), default=0)
        return self._measured[key]


def cost_of(fragments: Iterable[Fragment]) -> cost.Cost | None:
    """Return the cost of fragments of which each takes the output of the one before."""
    steps = []
    for fragment in fragments:
        if fragment.where:
            steps.append({"": fragment.where.tree})
        steps.append({name: each.tree for name, each in fragment.columns.items()})
    return cost.cost_of(steps)


def cost_of_one(fragment: Fragment) -> cost.Cost | None:
    """Return the cost of one fragment, from what each of its expressions remembers."""
    total = cost.Cost()
    for expression in fragment.expressions:
        if expression.cost is None:
            return None
        total.add(expression.cost)
    return total


def json_bytes(value: Any) -> int:
    return len(value) if type(value) is str else len(msgspec.json.encode(value))


def _members(value: Any, step: str) -> Sequence[Any]:
    if type(value) is dict:
        return list(value.values()) if step == cost.ANY_MEMBER else [member_of(value, step)]
    return value if type(value) is list else [value]


def _columns(key: str, rows: Table) -> list[Column]:
    """Return the columns that a name may read, alone or as the start of a path."""
    return [
        rows.column(index)
        for index, name in enumerate(rows.schema.names)
        if key.partition(".")[0] == name.partition(".")[0].lower()
    ]
