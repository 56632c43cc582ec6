"""Pieces of SQL that know the shape of their value, and the conversions between shapes.

Whether 7 is held as an integer, a double or JSON depends on the other rows of its batch. So does
whether an object has a member that is null. No conversion here shows either.
"""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from headrace_dscl import decimals, shapes
from headrace_dscl.expressions import time_sql
from headrace_dscl.shapes import DECIMAL, DOUBLE, EXACT_IN_DOUBLE, JSON, NULL, TEXT, Kind, Shape

SQL_TYPES: dict[str, str] = {
    "boolean": "BOOLEAN", "integer": "BIGINT", "double": "DOUBLE", "decimal": decimals.SQL_TYPE,
    "text": "VARCHAR", "time": "TIMESTAMPTZ", "date": "DATE", "interval": "INTERVAL", "json": "JSON",
}  # fmt: skip
NUMBERS = frozenset({"integer", "double", "decimal"})
TIMES = frozenset({"time", "date"})
TEXTS = frozenset({"text", "json"})
CONTAINERS = frozenset({"list", "struct"})
FAILURE = "refused: "
"""Starts the text that `failure` casts, by which its message is found in DuckDB's error."""
_STRING = r'"(?:[^"\\]|\\.)*"'
"""Matches a string of JSON."""
_LONG_NUMBER = r"[\d.]{16,}[1-9]"
_TINY_NUMBER = r"0\.0{6}\d*[1-9]"
"""DuckDB would round the first of these as it reads JSON, and give the second an exponent."""
_MARK = "\ufdd0decimal "
"""Starts a string that stands for a number. Unicode reserves its first character for such use."""


class Sql(NamedTuple):
    """A piece of SQL, and the shape of the value that it gives."""

    text: str
    shape: Shape
    constant: Any = None
    """Its value, if it is a scalar literal or variable, and so the same for every row."""
    has_own_scale: bool = False
    """Whether it is a cast such as `decimal(10, 2)`, whose text keeps its zeros."""
    unchecked: tuple[str, str] | None = None
    """For arithmetic within `exact_or_failure`: its own SQL, and that of its magnitude."""
    measure: Callable[[], float] | None = None
    """For a number: finds a magnitude that no row exceeds. A check that this settles is left out."""

    @property
    def kind(self) -> Kind:
        return self.shape.kind

    @property
    def is_constant(self) -> bool:
        return self.constant is not None

    @property
    def bound(self) -> float:
        """A magnitude that no row exceeds. It is infinite if none is known."""
        if isinstance(self.constant, int | float):
            return abs(self.constant)
        return self.measure() if self.measure else math.inf

    @property
    def is_small(self) -> bool:
        """Whether it is sure to be a number below those at which doubles round integers."""
        return self.bound < EXACT_IN_DOUBLE


NOTHING = Sql("NULL", NULL)


def quote(text: str) -> str:
    """Return text as an SQL string. A NUL cannot stand in a literal, so it is concatenated in."""
    parts = ["'" + part.replace("'", "''") + "'" for part in text.split("\0")]
    return parts[0] if len(parts) == 1 else f"({' || chr(0) || '.join(parts)})"


def failure(message: str) -> str:
    """Return SQL that fails for the rows that reach it. Unlike `error`, it may stand within TRY."""
    return f"CAST({quote(FAILURE + message)} AS INTEGER)"


def exact_or_failure(sql: str, magnitude: str) -> str:
    """Return SQL that fails where a magnitude is such that doubles round integers."""
    message = "a double would round this integer"
    return f"CASE WHEN {magnitude} >= {EXACT_IN_DOUBLE} THEN {failure(message)} ELSE {sql} END"


def let(body: str, **values: str) -> str:
    """Return SQL that computes each value once. The body reads the value `a` as `v['a']`."""
    members = ", ".join(f"'{name}': {sql}" for name, sql in values.items())
    return f"list_transform([{{{members}}}], lambda v: {body})[1]"


def read_as(sql: Sql, kind: str) -> Sql:
    """Cast text, JSON or an untyped NULL to a kind. Any other value is returned as it is."""
    if sql.kind not in (*TEXTS, "null") or kind == sql.kind:
        return sql
    if kind == "list" and sql.kind != "text":
        return Sql(f"CAST({sql.text} AS JSON[])", Shape("list", JSON))
    if kind in TIMES:
        return as_time(sql, SQL_TYPES[kind])
    if kind not in SQL_TYPES or kind == "json":
        return sql
    text = _as_written(sql.text) if kind == "text" and sql.shape == JSON else unwrapped(sql).text
    return Sql(f"CAST({text} AS {SQL_TYPES[kind]})", Shape(cast(Kind, kind)))


def unwrapped(sql: Sql) -> Sql:
    """Return a JSON value as text, without the quotes of a string. Other shapes are unchanged."""
    return Sql(_as_written(sql.text, _LONG_NUMBER), TEXT) if sql.shape == JSON else sql


def _as_written(json: str, number: str = f"{_LONG_NUMBER}|{_TINY_NUMBER}") -> str:
    """Return SQL for a JSON value as text. A number that matches a pattern keeps its spelling."""
    quoted = rf"""regexp_replace(CAST({json} AS VARCHAR), '^-?(?:{number})$', '"\0"')"""
    return f"({quoted} ->> '$')"


def untagged(text: str) -> str:
    """Return SQL for the text of some JSON without the tags of decimals."""
    replaced = rf"regexp_replace({text}, {quote(decimals.STRING_OR_TAG)}, '\1', 'g')"
    return f"if(contains({text}, '{decimals.TAG}'), {replaced}, {text})"


def as_time(sql: Sql, sql_type: str, *, is_try: bool = False) -> Sql:
    """Read a value as a time or a date, with the reader of times."""
    text = time_sql.cast(sql.text, sql.kind, sql_type, is_try=is_try)
    return Sql(text, shapes.DATE if sql_type == "DATE" else shapes.TIME)


def as_double(sql: Sql) -> Sql:
    """Convert a number, or text, to the nearest double."""
    if sql.kind == "double":
        return sql
    # DuckDB's direct cast of a decimal may miss the nearest double.
    inner = f"CAST({sql.text} AS VARCHAR)" if sql.kind == "decimal" else unwrapped(sql).text
    return Sql(f"CAST({inner} AS DOUBLE)", DOUBLE)


def as_decimal(sql: Sql) -> Sql:
    """Convert a number, or text, to a decimal. A double is taken as it is written: 0.1 is 0.1."""
    if sql.is_constant and sql.kind in NUMBERS and (exact := decimals.of(sql.constant)) is not None:
        return Sql(f"CAST('{exact:f}' AS {decimals.SQL_TYPE})", DECIMAL, exact)
    inner = unwrapped(sql).text
    if sql.kind in ("double", "other"):
        inner = f"CAST({inner} AS VARCHAR)"
    text = f"CAST({inner} AS {decimals.SQL_TYPE})"
    if sql.kind == "decimal" and sql.shape.wide:
        too_long = failure(f"a decimal has over {decimals.PLACES} digits after the point")
        is_rounded = f"{inner} <> round({inner}, {decimals.PLACES})"
        text = f"CASE WHEN {is_rounded} THEN {too_long} ELSE {text} END"
    return Sql(text, DECIMAL)


def as_integer(sql: Sql) -> Sql:
    """Convert a whole number to an integer. A number with a fraction fails."""
    if sql.kind not in ("double", "decimal"):
        return read_as(sql, "integer")
    has_fraction = f"{sql.text} <> trunc({sql.text})"
    refusal = failure("a whole number is needed")
    return Sql(
        f"CASE WHEN {has_fraction} THEN {refusal} ELSE CAST({sql.text} AS BIGINT) END",
        shapes.INTEGER,
    )


def decimal_text(sql: str) -> str:
    """Return SQL for the digits of a decimal, without zeros at the end of its fraction."""
    trimmed = rf"regexp_replace(CAST({sql} AS VARCHAR), '(\.\d*[1-9])0+$|\.0+$', '\1')"
    return rf"regexp_replace({trimmed}, '^(-?)(\.|$)', '\10\2')"


def as_text(sql: Sql) -> Sql:
    """Convert any value to text. A whole number has no fraction, and a container is JSON."""
    text = f"CAST({sql.text} AS VARCHAR)"
    of_double = rf"regexp_replace({text}, '^-(0)\.0$|\.0$', '\1')"
    match sql.kind:
        case "text":
            return sql
        case "double":
            text = of_double
        case "decimal" if not sql.has_own_scale:
            text = decimal_text(sql.text)
        case "list" | "struct":
            text = canonical(sql, is_for_reading=True)
        case "json":
            own = Sql("v['j']", JSON)
            number = f"-?({_LONG_NUMBER}|{_TINY_NUMBER})"
            is_written = f"""regexp_full_match(CAST({own.text} AS VARCHAR), '{number}')"""
            is_written = f"json_type({own.text}) = 'VARCHAR' OR {is_written}"
            body = f"if({is_written}, {_as_written(own.text)}, {canonical(own)})"
            text = let(body, j=sql.text)
        case "other":
            # DuckDB settles these tests once for the query.
            is_double = f"typeof({sql.text}) = 'DOUBLE'"
            is_nested = f"regexp_matches(typeof({sql.text}), '^(JSON|STRUCT|TUPLE|MAP)|\\]$')"
            text = f"if({is_double}, {of_double}, if({is_nested}, {canonical(sql)}, {text}))"
    return Sql(text, TEXT)


def as_json(sql: Sql) -> Sql:
    """Convert any value to JSON."""
    if sql.kind == "json":
        return sql
    if sql.kind == "decimal":
        return Sql(f"CAST({decimal_text(sql.text)} AS JSON)", JSON)
    return Sql(f"to_json({sql.text})", JSON)


def canonical(sql: Sql, *, is_for_reading: bool = False) -> str:
    """Return SQL for the one JSON text of a value: keys sorted, no null members, and 7.0 as 7.

    A tiny decimal has an exponent, as the equal double has, unless the text `is_for_reading`.
    """
    if sql.shape.holds("decimal"):
        return _with_all_digits(_json_text(sql), f"(?:{decimals.TAG})?", is_for_reading)
    if sql.kind in CONTAINERS and sql.shape.holds_json:
        own = Sql("v['j']", sql.shape)
        has_tags = f"contains(CAST({own.text} AS VARCHAR), '{decimals.TAG}')"
        exact = _with_all_digits(_json_text(own), decimals.TAG, is_for_reading)
        return let(f"if({has_tags}, {exact}, {_normalized(as_json(own).text)})", j=sql.text)
    return _normalized(as_json(sql).text)


def _json_text(sql: Sql) -> str:
    """Return SQL for the text of a value's JSON. `to_json` would round the numbers of JSON within it."""
    shape = sql.shape
    if shape.kind not in CONTAINERS or not shape.holds_json:
        return f"CAST({as_json(sql).text} AS VARCHAR)"
    if shape.item:
        item = f"coalesce({_json_text(Sql('item', shape.item))}, 'null')"
        items = f"list_transform({sql.text}, lambda item: {item})"
        return f"('[' || array_to_string({items}, ',') || ']')"
    members = []
    for number, (name, inner) in enumerate(shape.fields, 1):
        value = _json_text(Sql(f"struct_extract_at({sql.text}, {number})", inner))
        key = quote(decimals.encode(name).decode() + ":")
        members.append(f"{key} || coalesce({value}, 'null')")
    return f"if({sql.text} IS NULL, NULL, '{{' || {" || ',' || ".join(members)} || '}}')"


def _normalized(json: str) -> str:
    text = f"json_normalize(json_strip_nulls({json}))"
    return rf"""regexp_replace({text}, '({_STRING})|-(0)\.0\b|\.0\b', '\1\2', 'g')"""


def _with_all_digits(json: str, ending: str, keeps_tiny: bool) -> str:
    """Like `_normalized`, for JSON in which the numbers that match this ending are decimals.

    DuckDB would round a long one to a double, so that passes through it as a marked string.
    """
    digits = decimal_text(f"replace(token, '{decimals.TAG}', '')")
    is_decimal = rf"regexp_full_match(token, '-?\d+(\.\d+)?{ending}')"
    is_long = f"length(ltrim(replace({digits}, '.', ''), '-0')) > {sys.float_info.dig}"
    if keeps_tiny:
        is_long = f"({is_long} OR regexp_full_match({digits}, '-?{_TINY_NUMBER}'))"
    marked = f"if({is_decimal} AND {is_long}, '\"{_MARK}' || {digits} || '\"', token)"
    tokens = rf"""regexp_extract_all({json}, '{_STRING}|[-+.\deE]+|[^-"\d]+')"""
    text = _normalized(f"array_to_string(list_transform({tokens}, lambda token: {marked}), '')")
    return rf"""regexp_replace({text}, '"{_MARK}(-?[\d.]+)"', '\1', 'g')"""
