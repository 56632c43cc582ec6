"""The services that the examples call: `--service math=examples.services:math`, and so on."""

from typing import Any

import headrace

math = headrace.Service("math")
units = headrace.Service("units")
counter = headrace.Service("counter")


@math.operation
async def add(a: int, b: int) -> int:
    return a + b


@units.operation
def to_celsius(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [row | {"celsius": (row["value"] - 32) / 1.8} for row in rows]


@counter.factory
class Counter:
    def __init__(self, start: int) -> None:
        self.value = start

    def bump(self, by: int) -> int:
        self.value += by
        return self.value


risk = headrace.Service("risk")


@risk.operation
def score(rows: list[dict]) -> list[dict]:
    """Stands in for a model: a refund and an unknown customer each raise the risk."""
    return [
        row | {"risk": round(0.1 + 0.5 * bool(row["refunded"]) + 0.3 * (not row["country"]), 1)}
        for row in rows
    ]
