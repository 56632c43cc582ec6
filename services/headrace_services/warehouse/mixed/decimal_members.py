"""Reads a decimal such as `after.amount` with all its digits, where the object around it is JSON."""

import re
from collections.abc import Callable, Sequence
from functools import reduce

from headrace_dscl import decimals
from headrace_dscl.expressions import access
from headrace_dscl.expressions.operands import Sql, quote, unwrapped
from headrace_dscl.shapes import DECIMAL, JSON

type IsDecimal = Callable[[str], bool]
"""Tells whether the streams that a query reads have decimals at a path that leads into JSON."""
type MayHaveDecimals = Callable[[Sequence[str]], bool]
"""Tells by the parts of a name whether it may stand for some decimals, beside any other values."""

_UP_TO_NUMBER = r'((?:"(?:[^"\\]|\\.)*"|[^"\d-])*)(-?\d[-+.\deE]*)'


def decimal_at(value: Sql, fields: Sequence[str]) -> Sql:
    """Return the SQL of the decimal that some fields lead to within a value."""
    return Sql(f"CAST({_digits_at(value, fields)} AS {decimals.SQL_TYPE})", DECIMAL)


def is_no_decimal(value: Sql, fields: Sequence[str]) -> str:
    """Return a condition that is true where `decimal_at` would fail or change the value."""
    member = reduce(access.field, fields, value).text
    digits = _digits_at(value, fields)
    decimal = f"TRY_CAST({digits} AS {decimals.SQL_TYPE})"
    is_same = f"{decimal}::VARCHAR::DOUBLE = TRY_CAST({digits} AS DOUBLE)"
    is_text = f"starts_with(to_json({member})::VARCHAR, '\"')"
    return f"{member} IS NOT NULL AND ({is_text} OR ({is_same}) IS NOT TRUE)"


def has_tagged_member(sql: str, name: str) -> str:
    """Return a condition that is true where a stored value has a tagged decimal in a member of a name."""
    pattern = rf'(?i)"{re.escape(name)}\\?":-?[\d.]+{decimals.TAG}'
    return f"regexp_matches(CAST({sql} AS VARCHAR), {quote(pattern)})"


def _digits_at(value: Sql, fields: Sequence[str]) -> str:
    for index, name in enumerate(fields):
        if value.shape == JSON:
            value = reduce(access.field, fields[index:], with_numbers_quoted(value))
            break
        value = access.field(value, name)
    return f"CAST({unwrapped(value).text} AS VARCHAR)"


def with_numbers_quoted(json: Sql) -> Sql:
    """Turn each number within JSON into a string, which DuckDB does not round to a double."""
    # With a number at the end, each match starts where the last ended, and never within a string.
    listed = f"'[' || CAST({json.text} AS VARCHAR) || ',0]'"
    quoted = rf"""regexp_replace({listed}, {quote(_UP_TO_NUMBER)}, '\1"\2"', 'g')"""
    return Sql(f"json_extract({quoted}, '$[0]')", JSON)
