"""The SQL of arithmetic on integers, doubles, decimals and times.

DuckDB's decimal product adds the scales of its factors, which leaves no room before the point, and
its quotient is a double. So both are spelled out here, with results of the one decimal type.
"""

import math
from functools import cache, partial

from headrace_dscl import decimals, shapes
from headrace_dscl.decimals import PLACES, SQL_TYPE, WHOLE_DIGITS
from headrace_dscl.expressions.operands import (
    CONTAINERS,
    NOTHING,
    TEXTS,
    TIMES,
    Sql,
    as_decimal,
    as_double,
    as_integer,
    exact_or_failure,
    failure,
    let,
    read_as,
)
from headrace_dscl.shapes import DECIMAL, DOUBLE, EXACT_IN_DOUBLE, INTEGER, OTHER

OPERATORS = ("+", "-", "*", "/", "//", "%", "**")
ON_INTEGERS = ("+", "-", "*", "//", "%")
"""The operators that give an integer for two integers."""
_FRACTION_TYPE = f"DECIMAL({PLACES + 1}, {PLACES})"


def is_about_times(op: str, kinds: set[str], wants_time: bool) -> bool:
    """Whether an operator reads its operands of these kinds as times, and not as numbers."""
    has_time = bool(kinds & {*TIMES, "interval"})
    return op in ("+", "-") and (has_time or (wants_time and kinds <= TEXTS))


def on_times(op: str, a: Sql, b: Sql) -> Sql:
    """Return the SQL of a sum or a difference of times and intervals."""
    a, b = (as_integer(sql) if sql.kind == "double" else read_as(sql, "time") for sql in (a, b))
    kinds = {a.kind, b.kind}
    if kinds in ({"time"}, {"interval"}, {"time", "date"}):
        shape = shapes.INTERVAL
    elif "interval" in kinds:
        shape = shapes.TIME
    else:
        shape = OTHER
    return Sql(f"({a.text} {op} {b.text})", shape)


def on_numbers(op: str, a: Sql, b: Sql, *, may_round: bool, checks_range: bool) -> Sql:
    """Return the SQL of arithmetic on numbers, or on a number and an interval.

    `may_round` lets a decimal product be rounded. `checks_range` makes the SQL fail where doubles
    might stand for integers, and give another result than those would.
    """
    kinds = {a.kind, b.kind}
    if kinds == {"null", "decimal"} and op != "**":
        # Beside a null of a number's type, it would be a decimal too.
        return Sql(f"CAST(NULL AS {SQL_TYPE})", DECIMAL)
    if "null" in kinds and "interval" not in kinds:
        return NOTHING
    if kinds & {"boolean", *CONTAINERS}:
        refusal = failure("a boolean, a list or an object is not a number")
        are_known = f"{a.text} IS NOT NULL AND {b.text} IS NOT NULL"
        return Sql(f"CASE WHEN {are_known} THEN {refusal} END", INTEGER)
    if "decimal" in kinds and op != "**" and _can_be_decimal(a) and _can_be_decimal(b):
        return _on_decimals(op, a, b, may_round)
    measure = cache(partial(_bound, op, a, b))
    if kinds == {"integer"} and op in ON_INTEGERS:
        return Sql(f"({_as_bigint(a)} {op} {_as_bigint(b)})", INTEGER, measure=measure)

    a, b = (as_double(sql) if sql.kind in ("decimal", "null", *TEXTS) else sql for sql in (a, b))
    if "interval" in kinds:
        return Sql(f"({_as_bigint(a)} {op} {_as_bigint(b)})", shapes.INTERVAL)
    has_double_constant = any(sql.kind == "double" and sql.is_constant for sql in (a, b))
    may_be_integer = op in ON_INTEGERS and not has_double_constant and not kinds & TIMES
    if not (checks_range and may_be_integer) or measure() < EXACT_IN_DOUBLE:
        return Sql(_on_doubles(op, _as_bigint(a), _as_bigint(b)), DOUBLE, measure=measure)
    (left, left_size), (right, right_size) = _unchecked(a), _unchecked(b)
    text = _on_doubles(op, left, right)
    magnitude = f"({left_size} {'*' if op == '*' else '+'} {right_size})"
    return Sql(exact_or_failure(text, magnitude), DOUBLE, unchecked=(text, magnitude))


def negated(operand: Sql) -> Sql:
    """Return the SQL of a unary minus. A negative literal is still a constant."""
    if operand == NOTHING:
        return NOTHING
    operand = read_as(operand, "double")
    constant = None
    if operand.is_constant and operand.kind != "boolean":
        constant = decimals.negated(operand.constant)
    return Sql(f"(-{_as_bigint(operand)})", operand.shape, constant, measure=operand.measure)


def rounded(name: str, number: Sql, places: Sql | None) -> Sql:
    """Return the SQL of `round`, `trunc` or `round_even` for a decimal."""
    value = as_decimal(number).text

    def at(sql: str, count: int) -> str:
        return f"CAST({name}({sql}, {max(min(count, PLACES), -WHOLE_DIGITS - 1)}) AS {SQL_TYPE})"

    if places is None:
        return Sql(at(value, 0), DECIMAL)
    if type(places.constant) is int:
        return Sql(at(value, places.constant), DECIMAL)
    # DuckDB takes only a constant here, because it decides the result's type.
    counts = range(-WHOLE_DIGITS - 1, PLACES + 1)
    arms = " ".join(f"WHEN v['n'] <= {count} THEN {at("v['x']", count)}" for count in counts)
    body = f"CASE {arms} WHEN v['n'] > 0 THEN v['x'] END"
    return Sql(let(body, x=value, n=as_integer(places).text), DECIMAL)


def quotient(a: str, b: str) -> str:
    """Return SQL for the quotient of two decimals, rounded to the last place. It is NULL for 0."""
    # Long division on 128-bit integers, by as many digits at a step as cannot overflow.
    steps = f"if(abs(v['b']) < {10**29}, [[{10**9}], [{10**9}]], repeat([[10]], {PLACES}))"
    first = "[abs(v['a']) // abs(v['b']), abs(v['a']) % abs(v['b'])]"
    following = "[s[1] * base[1] + s[2] * base[1] // abs(v['b']), s[2] * base[1] % abs(v['b'])]"
    last = f"list_reduce(CAST({steps} AS HUGEINT[][]), lambda s, base: {following}, {first})"
    digits = f"list_transform([{last}], lambda s: s[1] + if(s[2] >= abs(v['b']) - s[2], 1, 0))[1]"
    signed = let(f"{digits} * sign(v['a']) * sign(v['b'])", a=_unscaled(a), b=_unscaled(b))
    return f"(CAST({signed} AS DECIMAL(38, 0)) * CAST('1e-{PLACES}' AS {_FRACTION_TYPE}))"


def _as_bigint(sql: Sql) -> str:
    """Cast an integer to 64 bits, as DuckDB would add two small literals in 32."""
    return f"CAST({sql.text} AS BIGINT)" if sql.kind == "integer" else sql.text


def _on_doubles(op: str, a: str, b: str) -> str:
    # DuckDB's `//` truncates only integers.
    return f"trunc({a} // {b})" if op == "//" else f"({a} {op} {b})"


def _bound(op: str, a: Sql, b: Sql) -> float:
    """Return a magnitude that neither an operation's result nor its operands exceed."""
    if op in ("+", "-", "%"):
        return a.bound + b.bound
    if op == "*":
        return max(a.bound, 1) * max(b.bound, 1)
    if op in ("/", "//") and b.is_constant and 0 < b.bound < math.inf:
        return max(a.bound, b.bound, a.bound / b.bound)
    return math.inf


def _unchecked(sql: Sql) -> tuple[str, str]:
    """Return the SQL of an operand without a check of its own, and that of its magnitude."""
    if sql.unchecked:
        return sql.unchecked
    return _as_bigint(sql), f"abs(TRY_CAST({sql.text} AS DOUBLE))"


def _can_be_decimal(sql: Sql) -> bool:
    if sql.kind == "double" and sql.is_constant:
        return decimals.of(sql.constant) is not None
    return sql.kind not in (*TIMES, "interval")


def _on_decimals(op: str, a: Sql, b: Sql, may_round: bool) -> Sql:
    if op == "*" and "integer" in (a.kind, b.kind):
        decimal, integer = (a, b) if b.kind == "integer" else (b, a)
        return Sql(f"({as_decimal(decimal).text} * {_as_bigint(integer)})", DECIMAL)
    left, right = as_decimal(a).text, as_decimal(b).text
    match op:
        case "*":
            has_double = any(sql.kind == "double" and not sql.is_constant for sql in (a, b))
            text = _product(as_decimal(a), as_decimal(b), may_round or has_double)
        case "/":
            text = quotient(left, right)
        case "//":
            text = f"CAST({_unscaled(left)} // {_unscaled(right)} AS {SQL_TYPE})"
        case _:
            text = f"({left} {op} {right})"
    return Sql(text, DECIMAL)


def _product(a: Sql, b: Sql, may_round: bool) -> str:
    """Multiply decimals part by part. Only the product of the two fractions can be too long."""
    x = a.text if a.is_constant else "v['a']"
    y = b.text if b.is_constant else "v['b']"
    x_fraction, y_fraction = (f"CAST({n} - trunc({n}) AS {_FRACTION_TYPE})" for n in (x, y))
    fractions = f"({x_fraction} * {y_fraction})"
    product = f"{x} * trunc({y}) + trunc({x}) * {y_fraction} + CAST({fractions} AS {SQL_TYPE})"
    if not may_round:
        refusal = failure(f"the product has over {PLACES} digits after the point; round a factor")
        is_too_long = f"{fractions} <> round({fractions}, {PLACES})"
        product = f"CASE WHEN {is_too_long} THEN {refusal} ELSE {product} END"
    # Factors of half as many places, which nearly all are, take a fraction of that time.
    x_short, y_short = (f"CAST({n} AS DECIMAL(38, {PLACES // 2}))" for n in (x, y))
    are_short = f"CAST({x_short} AS {SQL_TYPE}) = {x} AND CAST({y_short} AS {SQL_TYPE}) = {y}"
    return let(f"if({are_short}, {x_short} * {y_short}, {product})", a=a.text, b=b.text)


def _unscaled(decimal: str) -> str:
    """Return SQL for all the digits of a decimal as one integer."""
    return f"CAST(replace(CAST({decimal} AS VARCHAR), '.', '') AS HUGEINT)"
