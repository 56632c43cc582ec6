"""Numbers in fixed point of any width, in which they add up without rounding.

A number is held as *limbs*: integers, of which the one at place `p` counts units of 2**(62 * p).
Place 0 has the whole part and place -1 the fraction, and everyday numbers need no others. Limbs of
one place add up as integers, with no carry, so SQL's `sum` adds them in any order.
"""

import math
from collections.abc import Mapping
from fractions import Fraction
from itertools import count

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import duck
from headrace_engine.rows.tables import Column

LIMB_BITS = 62
BASE = 2**LIMB_BITS

type Limbs = dict[int, Column]
"""The limbs of a column of numbers, by place. A NULL has NULL limbs."""

_SQUARE_BOUND = 2.0**400
"""From the inverse of this up to it, no part of a double's square overflows or underflows."""
_SQUARE_SHIFT = 10
"""By how many places any other double is moved into those bounds."""


def split(doubles: Column, magnitude: float) -> Limbs:
    """Return the limbs of finite doubles, of which none is further from zero than `magnitude`."""
    limbs = {}
    rest = doubles
    highest = (math.frexp(magnitude)[1] - 1) // LIMB_BITS
    for place in range(highest, 0, -1):
        unit = float(BASE**place)
        units = pc.trunc(pc.divide(rest, unit))
        limbs[place] = units.cast(pa.int64(), safe=False)
        rest = pc.subtract(rest, pc.multiply(units, unit))
    for place in count(0, -1):
        limbs[place] = rest.cast(pa.int64(), safe=False)
        units = limbs[place].cast(pa.float64(), safe=False)
        if place < 0 and not pc.any(pc.not_equal(rest, units)).as_py():
            break
        rest = pc.multiply(pc.subtract(rest, units), float(BASE))
    return limbs


def split_squares(doubles: Column, magnitude: float) -> Limbs:
    """Return the limbs of the exact squares of finite doubles."""
    sizes = pc.abs(doubles)
    is_tiny = pc.and_(pc.less(sizes, 1 / _SQUARE_BOUND), pc.greater(sizes, 0.0))
    if magnitude <= _SQUARE_BOUND and not pc.any(is_tiny).as_py():
        return _squares(sizes, magnitude)
    is_huge = pc.greater(sizes, _SQUARE_BOUND)
    by_shift = {0: pc.invert(pc.or_(is_tiny, is_huge)), _SQUARE_SHIFT: is_huge}
    by_shift[-_SQUARE_SHIFT] = is_tiny
    limbs: Limbs = {}
    for shift, is_chosen in by_shift.items():
        shifted = pc.multiply(pc.if_else(is_chosen, sizes, 0.0), 2.0 ** (-LIMB_BITS * shift))
        squares = _squares(shifted, pc.max(shifted).as_py())
        limbs = added(limbs, {place + 2 * shift: limb for place, limb in squares.items()})
    return limbs


def _squares(sizes: Column, magnitude: float) -> Limbs:
    """Square by Dekker's product, which gives the rounded square and what the rounding has lost."""
    spread = pc.multiply(sizes, 2.0**27 + 1)
    high = pc.subtract(spread, pc.subtract(spread, sizes))
    low = pc.subtract(sizes, high)
    rounded = pc.multiply(sizes, sizes)
    lost = pc.subtract(pc.multiply(high, high), rounded)
    lost = pc.add(lost, pc.multiply(pc.add(high, high), low))
    lost = pc.add(lost, pc.multiply(low, low))
    greatest = magnitude * magnitude
    return added(split(rounded, greatest), split(lost, math.ulp(greatest)))


def split_integers(integers: Column) -> dict[int, Limbs]:
    """Return the limbs of integers of up to 38 digits (power 1), and of their squares (power 2)."""
    places = range(3)
    steps = ["CAST(v AS HUGEINT) AS number", "CAST(0 AS HUGEINT) AS c0"]
    steps += [f"(abs(number) >> {LIMB_BITS * p}) & {BASE - 1} AS a{p}" for p in places]
    limbs = {(1, p): f"a{p} * sign(number)" for p in places}
    for place in range(2 * len(places) - 1):
        products = " + ".join(f"a{p} * a{place - p}" for p in places if place - p in places)
        steps += [f"c{place} + {products} AS s{place}", f"s{place} >> {LIMB_BITS} AS c{place + 1}"]
        limbs[2, place] = f"s{place} & {BASE - 1}"
    source = "t"
    for step in steps:
        source = f"(SELECT *, {step} FROM {source})"
    selected = ", ".join(f"CAST({sql} AS BIGINT) AS l{p}_{q}" for (p, q), sql in limbs.items())
    results = duck.query(f"SELECT {selected} FROM {source}", {"v": integers})
    by_power: dict[int, Limbs] = {1: {}, 2: {}}
    for (power, place), limb in zip(limbs, results.columns, strict=True):
        if not place or pc.any(pc.not_equal(limb, 0)).as_py():
            by_power[power][place] = limb
    return by_power


def added[Key](a: dict[Key, Column], b: dict[Key, Column]) -> dict[Key, Column]:
    """Add up the limbs that two columns of numbers have at the same place."""
    return a | b | {place: pc.add(a[place], b[place]) for place in a.keys() & b.keys()}


def limbs_of(number: Fraction) -> dict[int, int]:
    """Return the limbs of one number, whose denominator is a power of two."""
    lowest = -math.ceil(number.denominator.bit_length() / LIMB_BITS)
    units = int(abs(number) * BASE**-lowest)
    limbs: dict[int, int] = {}
    while units:
        units, limb = divmod(units, BASE)
        limbs[lowest + len(limbs)] = limb if number > 0 else -limb
    return limbs


def joined(limbs: Mapping[int, int]) -> tuple[int, int]:
    """Return the value of one number's limbs, as a numerator and a denominator."""
    lowest = min(0, min(limbs, default=0))
    units = sum(limb << LIMB_BITS * (place - lowest) for place, limb in limbs.items())
    return units, 1 << LIMB_BITS * -lowest


def quotient(numerator: int, denominator: int) -> float:
    """Return the double that is nearest to a ratio, whose denominator is positive."""
    try:
        return numerator / denominator
    except OverflowError:
        return math.inf if numerator > 0 else -math.inf


def root(numerator: int, denominator: int) -> float:
    """Return the double that is nearest to the square root of a ratio."""
    shift = max(0, denominator.bit_length() - numerator.bit_length()) // 2 + LIMB_BITS
    scaled = numerator << 2 * shift
    units = math.isqrt(scaled // denominator)
    # An odd last bit keeps a root that was cut short from being taken for a tie.
    is_inexact = units * units * denominator != scaled
    return quotient(units | is_inexact, 1 << shift)
