"""SQL for sums that do not depend on the order of adding, nor on the types of the numbers.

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
from headrace_dscl.expressions.sql import Sql
from headrace_dscl.shapes import EXACT_IN_DOUBLE
from headrace_engine.rows import tables
from headrace_engine.rows.tables import Column

WHOLE = "sw"
"""The whole part, as an integer."""
FRACTION = "sf"
"""The fraction, as an integer count of 2**-62."""
REST = "sr"
"""What those two leave of a double."""
UNSPLIT = "s"
"""A decimal, which adds up exactly as it is. In state of format 1, it may be any partial sum."""
SPLIT_PIECES = (WHOLE, FRACTION, REST)
INTEGER_PIECES = (WHOLE, FRACTION)
INTEGER_TYPE = pa.decimal128(38, 0)
"""The type in which those are stored, whatever their size."""
KINDS = ("boolean", "integer", "double", "decimal", "json")
"""The kinds of column that are split."""

Pieces = Mapping[str, str]
"""The SQL of each piece that a number may have, by the piece's name."""

_ONE = 2**62
_SCALE = f"CAST({_ONE} AS DOUBLE)"


def split(number: Sql) -> Pieces:
    """Return the pieces of each value of a column."""
    match number.shape.kind:
        case "null":
            return {}
        case "boolean" | "integer":
            return {WHOLE: number.text}
        case "double":
            return _split_double(number.text)
        case "json":
            text = f"({number.text} ->> '$')"
            pieces = _split_double(f"CAST({text} AS DOUBLE)")
            digits = rf"TRY_CAST(regexp_extract({text}, '^-?\d{{1,19}}$') AS HUGEINT)"
            return {
                WHOLE: f"coalesce({digits}, {pieces[WHOLE]})",
                FRACTION: pieces[FRACTION],
                REST: f"if({digits} IS NULL, {pieces[REST]}, 0)",
            }
    return {UNSPLIT: number.text}


def _split_double(x: str) -> dict[str, str]:
    whole = f"TRY_CAST(trunc({x}) AS BIGINT)"
    scaled = f"(({x} - trunc({x})) * {_SCALE})"
    return {
        WHOLE: whole,
        FRACTION: f"TRY_CAST(trunc({scaled}) AS BIGINT)",
        REST: f"if({whole} IS NULL, {x}, ({scaled} - trunc({scaled})) / {_SCALE})",
    }


def added(first: Pieces, second: Pieces, row_filter: str) -> dict[str, str]:
    """Return the aggregates that add up, over a group of rows, the pieces of two columns."""
    sums = {}
    for name in dict.fromkeys([*first, *second]):
        terms = [f"sum({each[name]}){row_filter}" for each in (first, second) if name in each]
        sums[name] = f"coalesce({', '.join(dict.fromkeys([' + '.join(terms), *terms]))})"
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
    digits = f"CAST(CAST({_as_decimal(sums)} AS {decimals.SQL_TYPE}) AS VARCHAR)"
    units = f"CAST(replace({digits}, '.', '') AS HUGEINT)"
    divisor = f"CAST({count} AS HUGEINT)"
    quotient = f"({units} + sign({units}) * ({divisor} // 2)) // {divisor}"
    return f"CAST({quotient} AS DECIMAL(38, 0)) * .{1:0{decimals.PLACES}}"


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


def _or_zero(sums: Pieces) -> tuple[str, str, str]:
    whole, fraction = (f"CAST(coalesce({sums.get(n, 0)}, 0) AS HUGEINT)" for n in INTEGER_PIECES)
    return whole, fraction, f"coalesce({sums.get(REST, 0)}, 0)"


def _if_any(sums: Pieces, value: str) -> str:
    has_value = " OR ".join(f"{sql} IS NOT NULL" for sql in sums.values())
    return f"(CASE WHEN {has_value} THEN {value} END)"


def _as_double(sums: Pieces) -> str:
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
