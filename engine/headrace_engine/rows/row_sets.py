"""The operands and results of an expression for some of a batch's rows.

`stepwise.py` computes each part of an expression for the rows that need it. This module divides rows
by the kinds of their operands, and gathers the results again.
"""

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl import shapes
from headrace_dscl.expressions.sql import (
    NOTHING,
    NeedsSplitError,
    Sql,
)
from headrace_engine.rows import duck, splitting, tables
from headrace_engine.rows.spellings import spellings_of
from headrace_engine.rows.splitting import Part
from headrace_engine.rows.tables import Column


class Inputs:
    """Some rows, as the columns that an expression names."""

    def __init__(self, columns: Mapping[str, Column], count: int) -> None:
        self.columns = columns
        self.count = count
        self.given = {"n": pa.nulls(count)}
        """The arrays that DuckDB must be given, by their names in a query."""

    def take(self, indices: Column) -> Inputs:
        """Return the rows at some indices, which are in order."""
        if len(indices) == self.count:
            return self
        return Inputs({name: c.take(indices) for name, c in self.columns.items()}, len(indices))

    def sql(self, name: str) -> Sql:
        """Return the SQL for a column. Raise `NeedsSplitError` if rows differ in its spelling."""
        found = spellings_of(name, self.columns)
        if len(found) > 1:
            raise NeedsSplitError
        if not found or pa.types.is_null(self.columns[found[0]].type):
            return NOTHING
        key = f"c{list(self.columns).index(found[0])}"
        self.given[key] = self.columns[found[0]]
        return self._reference(key)

    def _reference(self, key: str) -> Sql:
        return duck.measured(duck.reference(key, self.given[key].type), self.given[key])


class Operands(Inputs):
    """The computed operands of one operation, in columns named `0`, `1` and so on."""

    def take(self, indices: Column) -> Operands:
        return Operands({name: c.take(indices) for name, c in self.columns.items()}, len(indices))

    def _reference(self, key: str) -> Sql:
        values = self.given[key]
        if pa.types.is_timestamp(values.type):
            return Sql(key, shapes.TIME)  # It may be a clock time, on its way to `at time zone`.
        if values.type == pa.int64() and is_wide(values).true_count:
            return Sql(key, shapes.WIDE_INTEGER)
        sql = super()._reference(key)
        if values.type == tables.JSON and _are_objects(values):
            return sql._replace(shape=shapes.JSON_OBJECT)
        return sql


class Result(NamedTuple):
    """The value of an expression for each of some rows."""

    variants: list[Column]
    """See `splitting`. They are all NULL for a row that fails."""
    failures: dict[int, str]
    """The rows that fail by their indices, each with its cause if that has been asked for."""


class Gathered:
    """Collects the results for disjoint sets of rows into the result for all of them."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._parts: list[Part] = []
        self._failures: dict[int, str] = {}

    def add(self, indices: Column, result: Result) -> None:
        for within, values in splitting.parts_of(result.variants):
            self._parts.append((indices.take(within), values))
        self._failures |= splitting.renumbered(result.failures, indices)

    def result(self) -> Result:
        return Result(splitting.variants_of(self._parts, self._count), self._failures)


def by_variants(results: Mapping[str, Result], count: int) -> list[tuple[Column, Operands]]:
    """Group rows by which variant of each operand has their value."""
    groups = [(tables.indices(count), dict[str, Column]())]
    for name, (variants, _) in results.items():
        if len(variants) < 2:
            only = splitting.column_of(variants, count)
            groups = [(rows, chosen | {name: only}) for rows, chosen in groups]
            continue
        options = [(variant.is_valid(), variant) for variant in variants]
        options.append((null_mask(Result(variants, {}), count), pa.nulls(count)))
        groups = [
            (narrowed, chosen | {name: variant})
            for rows, chosen in groups
            for is_own, variant in options
            if len(narrowed := rows.filter(is_own.take(rows)))
        ]
    return [(rows, Operands(chosen, count).take(rows)) for rows, chosen in groups]


def by_kinds(operands: Operands, reads_numbers: bool) -> Iterator[tuple[Column, Operands]]:
    """Group rows by the kinds of all their operands."""
    groups = [(tables.indices(operands.count), dict[str, Column]())]
    for name, values in operands.columns.items():
        groups = [
            (rows.take(within), {key: c.take(within) for key, c in typed.items()} | {name: part})
            for rows, typed in groups
            for within, part in splitting.split(values.take(rows), reads_numbers=reads_numbers)
        ]
    return ((rows, Operands(typed, len(rows))) for rows, typed in groups)


def as_doubles(operands: Operands) -> Operands:
    doubles = {name: c.cast(pa.float64(), safe=False) for name, c in operands.columns.items()}
    return Operands(doubles, operands.count)


def _are_objects(values: Column) -> bool:
    return not pc.starts_with(values.cast(pa.string()), "{").false_count


def is_wide(integers: Column) -> Column:
    limit = shapes.EXACT_IN_DOUBLE
    return pc.or_(pc.greater(integers, limit), pc.less(integers, -limit))


def null_mask(result: Result, count: int) -> Column:
    """Return for each row whether its value is NULL. That of a row that fails is not."""
    are_valid = (variant.is_valid() for variant in result.variants)
    return pc.invert(reduce(pc.or_, are_valid, failure_mask(result.failures, count)))


def failure_mask(failures: Mapping[int, str], count: int) -> Column:
    return pc.is_in(tables.indices(count), pa.array(list(failures), pa.int64()))
