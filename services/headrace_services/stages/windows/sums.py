"""Sums that do not depend on the order of adding, nor on the types of the numbers.

Adding doubles rounds, so a sum of partial sums would depend on where batches end. Instead each
number is split into *pieces* that add up without rounding, as in fixed-point arithmetic, and only
the total is rounded. An integer splits the same whether its column has integers, doubles or JSON.

What is left of a double after its whole part and its fraction is added as a double. That is exact
too, unless the numbers are beyond 1e18 or nearer to zero than about 1e-12.
"""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl import decimals
from headrace_dscl.expressions import arithmetic
from headrace_dscl.shapes import EXACT_IN_DOUBLE
from headrace_engine.rows import tables
from headrace_engine.rows.tables import Column, Table

WHOLE = "sw"
"""The whole part, as an integer."""
FRACTION = "sf"
"""The fraction, as an integer count of 2**-62."""
REST = "sr"
"""What those two leave of a double."""
UNSPLIT = "s"
"""A decimal, which adds up exactly as it is. In state of format 1, it may be any partial sum."""
INTEGER_PIECES = (WHOLE, FRACTION)
INTEGER_TYPE = pa.decimal128(38, 0)
"""The type in which those are stored, whatever their size."""

Pieces = Mapping[str, str]
"""The SQL of the sum of each piece that some numbers have, by the piece's name."""

_ONE = 2**62
_SCALE = f"CAST({_ONE} AS DOUBLE)"


def can_split(numbers: Column) -> bool:
    """Return whether a column has numbers or booleans, and not times or intervals."""
    kind = tables.shape_of(numbers.type).kind
    return kind in ("null", "boolean", "integer", "double", "decimal", "json")


def split(numbers: Column) -> dict[str, Column]:
    """Return the pieces of each value of a column, by their names."""
    match tables.shape_of(numbers.type).kind:
        case "null":
            return {}
        case "boolean" | "integer":
            return {WHOLE: numbers.cast(pa.int64())}
        case "double":
            return _split_doubles(numbers)
        case "json":
            return _split_texts(pc.ascii_trim(numbers.cast(pa.string()), '"'))
    return {UNSPLIT: numbers}


def _split_doubles(doubles: Column) -> dict[str, Column]:
    is_small = pc.less(pc.abs(doubles), float(_ONE))
    if not pc.all(is_small, min_count=0).as_py():
        pieces = _split_doubles(pc.if_else(is_small, doubles, None))
        return pieces | {REST: pc.if_else(is_small, pieces[REST], doubles)}
    whole = doubles.cast(pa.int64(), safe=False)
    scaled = pc.multiply(pc.subtract(doubles, whole.cast(pa.float64(), safe=False)), float(_ONE))
    fraction = scaled.cast(pa.int64(), safe=False)
    rest = pc.subtract(scaled, fraction.cast(pa.float64(), safe=False))
    return {WHOLE: whole, FRACTION: fraction, REST: pc.multiply(rest, 1 / _ONE)}


def _split_texts(texts: Column) -> dict[str, Column]:
    is_integer = pc.match_substring_regex(texts, r"^-?\d{1,20}$")
    pieces = _split_doubles(pc.if_else(is_integer, "0", texts).cast(pa.float64()))
    integers = pc.if_else(is_integer, texts, None).cast(INTEGER_TYPE)
    return pieces | {WHOLE: pc.coalesce(integers, pieces[WHOLE].cast(INTEGER_TYPE))}


def with_pieces(table: Table, numbers: Column, suffix: str) -> Table:
    """Add the pieces of some numbers to a table, as columns whose names end with the suffix.

    A row that has such a piece already must have no number.
    """
    for piece, values in split(numbers).items():
        name = piece + suffix
        if name in table.column_names and not pa.types.is_null(table[name].type):
            values = pc.coalesce(table[name], values.cast(table[name].type))
        table = tables.with_column(table, name, values)
    return table


def added(table: Table, suffix: str, row_filter: str = "") -> dict[str, str]:
    """Return the aggregates that add up the pieces that a table has under a suffix."""
    typed = {field.name for field in table.schema if not pa.types.is_null(field.type)}
    sums = {}
    for piece in WHOLE, FRACTION, REST, UNSPLIT:
        if piece + suffix in typed:
            sql = f"sum({piece}{suffix}){row_filter}"
            sums[piece] = f"CAST({sql} AS HUGEINT)" if piece in INTEGER_PIECES else sql
    return sums


def total(sums: Pieces) -> str:
    """Return the sum: a decimal if any number is, or else a double if any is, or else an integer."""
    if not sums:
        return "NULL"
    if UNSPLIT in sums:
        return _as_decimal(sums)
    return _as_double(sums) if REST in sums else sums[WHOLE]


def mean(sums: Pieces, count: str) -> str:
    """Return the sum divided by a count. For decimals that is a decimal, rounded half away from 0."""
    if not sums:
        return "NULL"
    if UNSPLIT not in sums:
        return f"{_as_double(sums)} / {count}"
    operands = (f"CAST({sql} AS {decimals.SQL_TYPE})" for sql in (_as_decimal(sums), count))
    return arithmetic.quotient(*operands)


def rounded_integer(sums: Pieces) -> str | None:
    """Return the sum where it is an integer that `total` may round, or None if `total` never does."""
    if REST not in sums or UNSPLIT in sums:
        return None
    whole, fraction, rest = _or_zero(sums)
    is_wide = f"abs({whole}) > {EXACT_IN_DOUBLE} AND {fraction} = 0 AND {rest} = 0"
    return f"if({is_wide}, {whole}, NULL)"


def with_integers(doubles: Column, integers: Column) -> Column:
    """Return some doubles, with the integer in place of each for which there is one."""
    if not pc.any(pc.is_valid(integers)).as_py():
        return doubles
    pairs = zip(doubles.to_pylist(), integers.to_pylist(), strict=True)
    return tables.column_of([double if exact is None else int(exact) for double, exact in pairs])


def _or_zero(sums: Pieces) -> list[str]:
    return [f"coalesce({sums.get(piece, 0)}, 0)" for piece in (WHOLE, FRACTION, REST)]


def _if_any(sums: Pieces, value: str) -> str:
    has_value = " OR ".join(f"{sql} IS NOT NULL" for sql in sums.values())
    return f"(CASE WHEN {has_value} THEN {value} END)"


def _as_double(sums: Pieces) -> str:
    if REST not in sums:
        return f"CAST({sums[WHOLE]} AS DOUBLE)"
    whole, fraction, rest = _or_zero(sums)
    units = f"({whole} * {_ONE} + {fraction})"
    # DuckDB's cast may be one digit off, so what it has lost is added again.
    high = f"CAST({units} AS DOUBLE)"
    low = f"CAST({units} - CAST({high} AS HUGEINT) AS DOUBLE)"
    exact = f"{high} / {_SCALE} + ({low} / {_SCALE} + {rest})"
    huge = f"CAST({whole} AS DOUBLE) + ({fraction} / {_SCALE} + {rest})"
    return _if_any(sums, f"if(abs({whole}) < {4 * _ONE}, {exact}, {huge})")


def _as_decimal(sums: Pieces) -> str:
    if len(sums) == 1:
        return sums[UNSPLIT]
    whole, fraction, rest = _or_zero(sums)
    terms = (f"coalesce({sums[UNSPLIT]}, 0)", whole, f"{fraction} / {_SCALE} + {rest}")
    return _if_any(sums, " + ".join(f"CAST({term} AS {decimals.SQL_TYPE})" for term in terms))
