"""The partials of sums, means and variances, which add up without rounding.

Adding doubles rounds, so a sum of partial sums would depend on where batches end. Instead each value
is split into *pieces*, most of which are the limbs of `fixed_point.py`. Each piece is a column of a
window's state, and `totals.py` rounds only what they add up to. An integer splits the same whether
its column has integers, doubles or JSON.
"""

import math
from collections.abc import Mapping
from fractions import Fraction
from itertools import product, starmap
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.shapes import EXACT_IN_DOUBLE
from headrace_engine.rows import columns, duck, tables
from headrace_engine.rows.sharing import shared_if_long
from headrace_engine.rows.tables import Column, Table
from headrace_services.stages.windows import fixed_point


class Limb(NamedTuple):
    """A piece that is a limb of the numbers (power 1), or of their squares (power 2)."""

    power: int
    place: int
    scale: int = 0
    """For a variance of decimals: the numbers have been multiplied by 10 to this power."""

    @property
    def name(self) -> str:
        place = f"{'p' if self.place >= 0 else 'm'}{abs(self.place)}"
        scale = f"e{self.scale}" if self.scale else ""
        return f"{_INTEGER}{self.power}{place}{scale}_"


_INTEGER = "sum_"
"""Starts the name of each piece that is an integer."""
_PLACE_MAX = 40
_DIGITS_MAX = 38
_LIMBS = (
    *starmap(Limb, product((1, 2), range(-_PLACE_MAX, _PLACE_MAX))),
    *starmap(Limb, product((1, 2), range(5), range(1, _DIGITS_MAX + 1))),
)
LIMBS: Mapping[str, Limb] = {limb.name: limb for limb in _LIMBS}
WHOLE = Limb(1, 0).name
FRACTION = Limb(1, -1).name
"""Every double has this piece, and no integer has."""
INSTANT = _INTEGER + "instant"
CLOCK_TIME = _INTEGER + "clock"
INTERVAL = _INTEGER + "interval"
"""This and the two before it are microseconds."""
NOT_FINITE = "not_finite"
"""An infinity or a NaN. Those give one sum in any order."""
UNSPLIT = "s"
"""A decimal, which adds up exactly as it is. In state of format 1, it may be any partial sum."""
_PIECES = frozenset({*LIMBS, INSTANT, CLOCK_TIME, INTERVAL, NOT_FINITE, UNSPLIT})
_INTEGER_TYPE = pa.decimal128(_DIGITS_MAX, 0)
_INTEGER_TEXT = r"^-?\d{1,28}$"
"""An integer that is taken exactly. The other digits of `_INTEGER_TYPE` leave room for its sums."""

type Pieces = dict[str, Column]
"""The pieces of each value of a column, by their names."""


@shared_if_long
def for_sum(values: Column) -> Pieces:
    match tables.shape_of(values.type).kind:
        case "null":
            return {}
        case "boolean" | "integer":
            return {WHOLE: values.cast(pa.int64())}
        case "double":
            return _of_doubles(values)
        case "json":
            return _of_texts(_texts(values))
    return {UNSPLIT: values}


def for_mean(values: Column) -> Pieces:
    """Like `for_sum`, but times and intervals have a mean too."""
    kind = tables.shape_of(values.type).kind
    if kind in ("time", "date"):
        piece = INSTANT
    elif kind == "interval":
        piece = INTERVAL
    elif pa.types.is_time(values.type):
        piece = CLOCK_TIME
    else:
        return for_sum(values)
    return {piece: duck.query("SELECT epoch_us(v) AS us FROM t", {"v": values})["us"]}


@shared_if_long
def for_variance(values: Column) -> Pieces:
    """Return the pieces of some numbers and of their squares."""
    match tables.shape_of(values.type).kind:
        case "null":
            return {}
        case "double":
            return _of_doubles(values.cast(pa.float64()), with_squares=True)
        case "boolean" | "integer":
            doubles = values.cast(pa.float64(), safe=False)
            if duck.magnitude(doubles) < EXACT_IN_DOUBLE:
                return _of_doubles(doubles, with_squares=True)
            return _named(fixed_point.split_integers(values))
        case "decimal":
            units = columns.contiguous(values).view(_INTEGER_TYPE)
            return _named(fixed_point.split_integers(units), values.type.scale)
        case "json":
            integers, doubles = _integers_and_doubles(_texts(values))
            of_integers = _named(fixed_point.split_integers(integers))
            return fixed_point.added(of_integers, _of_doubles(doubles, with_squares=True))
    raise duck.SqlError(f"a variance needs numbers, and not values of type {values.type}")


def _texts(values: Column) -> Column:
    return pc.ascii_trim(values.cast(pa.string()), '"')


def _of_doubles(doubles: Column, *, with_squares: bool = False) -> Pieces:
    magnitude = duck.magnitude(doubles)
    if not math.isfinite(magnitude):
        is_finite = pc.is_finite(doubles)
        pieces = _of_doubles(pc.if_else(is_finite, doubles, 0.0), with_squares=with_squares)
        return pieces | {NOT_FINITE: pc.if_else(is_finite, None, doubles)}
    by_power = {1: fixed_point.split(doubles, magnitude)}
    if with_squares:
        by_power[2] = fixed_point.split_squares(doubles, magnitude)
    return _named(by_power)


def _named(by_power: Mapping[int, fixed_point.Limbs], scale: int = 0) -> Pieces:
    return {
        Limb(power, place, scale).name: limb
        for power, limbs in by_power.items()
        for place, limb in limbs.items()
    }


def _of_texts(texts: Column) -> Pieces:
    integers, doubles = _integers_and_doubles(texts)
    pieces = _of_doubles(doubles)
    wholes = pieces[WHOLE].cast(_INTEGER_TYPE)
    return pieces | {WHOLE: pc.if_else(pc.equal(doubles, 0.0), integers, wholes)}


def _integers_and_doubles(texts: Column) -> tuple[Column, Column]:
    """Read numbers into two columns. Each is in one of them, and has 0 in the other."""
    is_integer = pc.match_substring_regex(texts, _INTEGER_TEXT)
    integers = pc.if_else(is_integer, texts, "0").cast(_INTEGER_TYPE)
    return integers, pc.if_else(is_integer, "0", texts).cast(pa.float64())


def of_moments(counts: Column, totals: Column, distances: Column) -> Pieces:
    """Return the pieces of variances of format 1, which kept the sum of squared distances from the mean."""
    rows: list[dict[str, float]] = []
    for count, total, distance in zip(
        counts.to_pylist(), totals.to_pylist(), distances.to_pylist(), strict=True
    ):
        rows.append({} if distance is None else _of_one_moment(int(count), total, distance))
    return {
        name: pa.array(
            [row.get(name) for row in rows], pa.float64() if name == NOT_FINITE else pa.int64()
        )
        for name in dict.fromkeys(name for row in rows for name in row)
    }


def _of_one_moment(count: int, total: float, distance: float) -> dict[str, float]:
    if not (math.isfinite(total) and math.isfinite(distance)):
        return {NOT_FINITE: math.nan}
    mean = Fraction(total / count)
    by_power = {1: count * mean, 2: count * mean * mean + Fraction(distance)}
    return {WHOLE: 0} | {
        Limb(power, place).name: limb
        for power, number in by_power.items()
        for place, limb in fixed_point.limbs_of(number).items()
    }


def with_pieces(table: Table, pieces: Pieces, suffix: str) -> Table:
    """Add pieces to a table, as columns whose names end with the suffix.

    A row that has such a piece already must have NULL in `pieces`.
    """
    for piece, values in pieces.items():
        name = piece + suffix
        if name in table.column_names and not pa.types.is_null(table[name].type):
            values = pc.coalesce(table[name], values.cast(table[name].type))
        table = tables.with_column(table, name, values)
    return table


def added(table: Table, suffix: str, row_filter: str = "") -> dict[str, str]:
    """Return the aggregates that add up the pieces that a table has under a suffix."""
    sums = {}
    for field in table.schema:
        piece = field.name.removesuffix(suffix)
        if piece in _PIECES and piece != field.name and not pa.types.is_null(field.type):
            sql = f"sum({field.name}){row_filter}"
            sums[piece] = f"CAST({sql} AS HUGEINT)" if piece.startswith(_INTEGER) else sql
    return sums


def with_stored_types(state: Table) -> Table:
    """Give the integer pieces one type, as DuckDB's results have the narrowest that fits."""
    for name in state.column_names:
        if name.startswith(_INTEGER) and state[name].type == pa.int64():
            state = tables.with_column(state, name, state[name].cast(_INTEGER_TYPE))
    return state
