"""The value of a sum, a mean or a variance, from the sums of its pieces (see `sums.py`).

SQL gives everyday sums and means. A value that 128 bits cannot hold or round rightly, such as a
variance, is computed with Python's integers, once for each window.
"""

import math
import sys
from collections.abc import Callable, Mapping
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl import decimals
from headrace_dscl.expressions import arithmetic
from headrace_dscl.expressions.operands import let
from headrace_dscl.shapes import EXACT_IN_DOUBLE, INTEGER_MAX, INTEGER_MIN
from headrace_engine.rows import jsonrows, splitting, tables
from headrace_engine.rows.columns import contiguous
from headrace_engine.rows.tables import Column
from headrace_engine.rows.uniting import unite
from headrace_services.stages.windows import fixed_point, sums
from headrace_services.stages.windows.sums import FRACTION, LIMBS, NOT_FINITE, UNSPLIT, WHOLE

COUNT = "n"
_SCALE = f"CAST({fixed_point.BASE} AS DOUBLE)"
_WHOLE_MAX = 2**42
"""Up to this whole part, two doubles hold a sum with its fraction exactly."""
_NOISE_ULPS = 2
"""How far a sum of doubles of one sign may be from the sum of what was written, in its last bit."""
_DAY_US = 86_400_000_000
_NEAREST = "CAST({us} // {n} + if({us} % {n} > {n} // 2, 1, 0) AS BIGINT)"
_DAYS = f"CAST({{us}} // {{n}} // {_DAY_US} AS INTEGER)"
_REST = f"CAST({{us}} // {{n}} % {_DAY_US} AS BIGINT)"
_MEANS_OF_TIMES = {
    sums.INSTANT: (f"make_timestamptz({_NEAREST})", tables.TIME),
    sums.CLOCK_TIME: (f"CAST(make_timestamp({_NEAREST}) AS TIME)", pa.time64("us")),
    sums.INTERVAL: (f"to_days({_DAYS}) + to_microseconds({_REST})", pa.month_day_nano_interval()),
}
"""By piece: the SQL of a mean from the sum `us` and the count `n`, and the mean's type."""
_DECIMALS = Context(prec=400, rounding=ROUND_HALF_UP)

type SumsSql = Mapping[str, str]
"""The SQL of the sum of each piece that some values have, and of their `COUNT`, by name."""
type Sums = Mapping[str, Any]
"""Those sums for one window, without the NULLs."""


class Total(NamedTuple):
    """How to get a value for each window."""

    sql: str
    sums_sql: str | None = None
    """A struct of the sums for each window in which `sql` does not hold, and NULL for the others."""
    compute: Callable[[Sums], Any] | None = None
    """Gives the value from such a struct."""
    is_whole: bool = False
    """Whether `sql` is a sum of integers, which comes as decimals if any window exceeds 64 bits."""

    def completed(self, values: Column, structs: Column) -> Column:
        """Return the results of `sql`, with a computed value for each result of `sums_sql`."""
        assert self.compute
        if structs.null_count == len(structs):
            return values
        is_computed = structs.combine_chunks().is_valid()
        chosen = structs.filter(is_computed)
        names = chosen.type.names
        rows = zip(*map(_numbers, names, chosen.flatten(), strict=True), strict=True)
        computed = [
            self.compute({n: each for n, each in zip(names, row, strict=True) if each is not None})
            for row in rows
        ]
        others = values.filter(pc.invert(is_computed))
        if others.null_count == len(others):
            others = pa.nulls(len(others))
        # The sort is stable, so it lists the rows in the order in which they are joined here.
        places = pc.sort_indices(pc.sort_indices(is_computed))
        return unite([others, tables.column_of(computed)]).take(places)


def with_integers(wholes: Column) -> Column:
    """Return sums of integers, of which only those beyond 64 bits are decimals."""
    if not pa.types.is_decimal(wholes.type):
        return wholes
    wholes = contiguous(wholes)
    lowest, highest = (pa.scalar(bound, wholes.type) for bound in (INTEGER_MIN, INTEGER_MAX))
    fits = pc.and_(pc.greater_equal(wholes, lowest), pc.less_equal(wholes, highest))
    variants = pc.if_else(fits, wholes, None).cast(pa.int64()), pc.if_else(fits, None, wholes)
    return splitting.column_of(
        [each for each in variants if each.null_count < len(each)], len(wholes)
    )


def _numbers(piece: str, values: Column) -> list[Any]:
    if piece in (UNSPLIT, NOT_FINITE):
        return list(values.to_pylist())
    return [text and int(text) for text in values.cast(pa.string()).to_pylist()]


def total(given: SumsSql) -> Total:
    """Return the sum: a decimal if any number is, or else a double if any is, or else an integer."""
    if UNSPLIT in given:
        return _unless(_beside_decimals(given), given[UNSPLIT], given, _total)
    if given.keys() <= {WHOLE, COUNT}:
        return Total(given.get(WHOLE, "NULL"), is_whole=True)
    return _unless(_is_unusual(given), _as_double(given), given, _total)


def mean(given: SumsSql) -> Total:
    """Return the sum divided by the count. For decimals that is a decimal, rounded half away from 0."""
    numbers = {piece: sql for piece, sql in given.items() if piece not in _MEANS_OF_TIMES}
    of_numbers = _mean_of_numbers(numbers)
    count = f"CAST({given[COUNT]} AS HUGEINT)"
    of_times = {
        f"({template.format(us=given[piece], n=count)})": arrow
        for piece, (template, arrow) in _MEANS_OF_TIMES.items()
        if piece in given
    }
    if not of_times:
        return of_numbers
    if len(of_times) == len(numbers) == 1:
        return Total(next(iter(of_times)))
    # Each window has a kind of its own. One that has both times and numbers has no mean.
    texts = [jsonrows.json_text_sql(sql, arrow) for sql, arrow in of_times.items()]
    texts.append(f"CAST({of_numbers.sql} AS VARCHAR)")
    known = f"list_filter([{', '.join(texts)}], lambda text: text IS NOT NULL)"
    sql = let("if(len(v['known']) = 1, CAST(v['known'][1] AS JSON), NULL)", known=known)
    return of_numbers._replace(sql=sql)


def _mean_of_numbers(given: SumsSql) -> Total:
    if UNSPLIT in given:
        operands = (f"CAST({given[name]} AS {decimals.SQL_TYPE})" for name in (UNSPLIT, COUNT))
        return _unless(_beside_decimals(given), arithmetic.quotient(*operands), given, _mean)
    if len(given) == 1:
        return Total("NULL")
    return _unless(_is_unusual(given), f"{_as_double(given)} / {given[COUNT]}", given, _mean)


def variance(given: SumsSql, *, of_sample: bool, is_root: bool) -> Total:
    """Return the variance, or the standard deviation if `is_root` is set."""
    compute = partial(_variance, of_sample=of_sample, is_root=is_root)
    return _unless([f"{given[COUNT]} > {int(of_sample)}"], "NULL", given, compute)


def _unless(
    conditions: list[str], sql: str, given: SumsSql, compute: Callable[[Sums], Any]
) -> Total:
    """Return a total that is `sql`, but is computed where any of the conditions is true."""
    if not conditions:
        return Total(sql)
    members = ", ".join(
        f"'{piece}': {f'CAST({own} AS BIGINT)' if piece == COUNT else own}"
        for piece, own in given.items()
    )
    condition = " OR ".join(conditions)
    return Total(f"if({condition}, NULL, {sql})", f"if({condition}, {{{members}}}, NULL)", compute)


def _beside_decimals(given: SumsSql) -> list[str]:
    return [f"{given[WHOLE]} IS NOT NULL"] if WHOLE in given else []


def _is_unusual(given: SumsSql) -> list[str]:
    """Return the conditions under which `_as_double` is not the nearest double, or loses an integer."""
    whole = f"abs({given[WHOLE]})"
    conditions = [f"{whole} > {EXACT_IN_DOUBLE}"]
    if FRACTION in given:
        conditions.append(f"({whole} > {_WHOLE_MAX} AND {given[FRACTION]} <> 0)")
    others = (sql for piece, sql in given.items() if piece not in (WHOLE, FRACTION, COUNT))
    return [*conditions, *(f"{sql} <> 0" for sql in others)]


def _as_double(given: SumsSql) -> str:
    if FRACTION not in given:
        return f"CAST({given[WHOLE]} AS DOUBLE)"
    units = f"({given[WHOLE]} * {fixed_point.BASE} + coalesce({given[FRACTION]}, 0))"
    # DuckDB's cast may be one digit off, so what it has lost is added again.
    high = f"CAST({units} AS DOUBLE)"
    low = f"CAST({units} - CAST({high} AS HUGEINT) AS DOUBLE)"
    return f"(({high} + {low}) / {_SCALE})"


def _limbs(given: Sums, power: int, scale: int = 0) -> dict[int, int]:
    found = ((LIMBS.get(piece), value) for piece, value in given.items())
    return {
        limb.place: value
        for limb, value in found
        if limb and (limb.power, limb.scale) == (power, scale)
    }


def _total(given: Sums) -> Decimal | float:
    if NOT_FINITE in given:
        return float(given[NOT_FINITE])
    limbs = _limbs(given, 1)
    units, one = fixed_point.joined(limbs)
    number = fixed_point.quotient(units, one)
    # Only a double has a limb above the whole part. Its digits past the 17th mean nothing.
    has_huge_double = any(limb for place, limb in limbs.items() if place > 0)
    if units % one == 0 and not has_huge_double:
        number = units // one
    if UNSPLIT in given:
        return _as_decimal(_DECIMALS.add(given[UNSPLIT], _as_written(number)))
    return number


def _as_written(number: float) -> Decimal:
    """Return a sum of doubles as a decimal, without the noise of their binary fractions.

    So the doubles 0.1 and 0.2 add 0.3 to a sum of decimals, as they do in a query.
    """
    if math.isfinite(number) and not number.is_integer():
        short = f"{number:.{sys.float_info.dig}g}"
        if abs(float(short) - number) <= _NOISE_ULPS * math.ulp(number):
            return Decimal(short)
    return Decimal(repr(number))


def _mean(given: Sums) -> Decimal | float:
    number = _total(given)
    if isinstance(number, Decimal):
        return _as_decimal(_DECIMALS.divide(number, given[COUNT]))
    if math.isinf(number) and NOT_FINITE not in given:
        units, one = fixed_point.joined(_limbs(given, 1))
        return fixed_point.quotient(units, one * given[COUNT])
    return float(number) / int(given[COUNT])


def _as_decimal(number: Decimal) -> Decimal | float:
    """Round a number to a decimal's places, or to a double if it is too large for a decimal."""
    if number.adjusted() >= decimals.WHOLE_DIGITS or not number.is_finite():
        return float(number)
    return _DECIMALS.quantize(number, Decimal(1).scaleb(-decimals.PLACES))


def _sum_of_powers(given: Sums, power: int) -> tuple[int, int]:
    """Return the sum of the numbers or of their squares, as a numerator and a denominator."""
    numerator, denominator = 0, 1
    for scale in {LIMBS[piece].scale for piece in given if piece in LIMBS}:
        units, one = fixed_point.joined(_limbs(given, power, scale))
        one *= 10 ** (scale * power)
        numerator = numerator * one + units * denominator
        denominator *= one
    return numerator, denominator


def _variance(given: Sums, *, of_sample: bool, is_root: bool) -> float:
    if NOT_FINITE in given:
        return math.nan
    count = given[COUNT]
    units, one = _sum_of_powers(given, 1)
    square_units, square_one = _sum_of_powers(given, 2)
    numerator = count * square_units * one * one - units * units * square_one
    denominator = count * (count - 1 if of_sample else count) * one * one * square_one
    return (fixed_point.root if is_root else fixed_point.quotient)(numerator, denominator)
