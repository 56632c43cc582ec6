"""The SQL of arithmetic on JSON numbers that keeps integers exact beside fractions.

A result is JSON too: an integer if its operands are, and otherwise a double.
"""

from collections.abc import Sequence
from typing import Any

from headrace_dscl.expressions.arithmetic import ON_INTEGERS
from headrace_dscl.expressions.comparisons import NUMERAL_OF_KEY
from headrace_dscl.expressions.operands import (
    Sql,
    as_double,
    canonical,
    failure,
    let,
    quote,
    unwrapped,
)
from headrace_dscl.expressions.ordering import NOT_FINITE
from headrace_dscl.expressions.sql import Translator, operation_of
from headrace_dscl.expressions.tree import Node
from headrace_dscl.shapes import DOUBLE, EXACT_IN_DOUBLE, JSON, TEXT

CANONICAL = '"\x01canonical"'
"""A macro that writes a JSON number in one way, and turns JSON's null into NULL."""
CANONICAL_VALUE = '"\x01canonical value"'
"""Like `CANONICAL`, but it also gives a list or an object the text that expressions compare."""
KEY = '"\x01json key"'
"""A macro that turns text such as "7" into the number or boolean with which it is one key."""
_TOKEN = r'"(?:[^"\\]|\\.)*"|[-+.\deE]+|[^-"\d]+'
# DuckDB would round a long decimal to a double, so that passes through it as a marked string.
_WITH_DECIMALS_MARKED = rf"""array_to_string(list_transform(
    regexp_extract_all(j::VARCHAR, '{_TOKEN}'),
    lambda token: if(regexp_full_match(token, '-?\d+\.(\d\d+|[1-9])'), '"\u0001' || rtrim(rtrim(token, '0'), '.') || '"', token)
), '')"""
DEFINE_CANONICAL = rf"""
    CREATE MACRO {CANONICAL}(j) AS CAST(CASE
        WHEN ascii(j::VARCHAR) NOT BETWEEN 45 AND 57 THEN nullif(j::VARCHAR, 'null')
        ELSE regexp_replace(
            if(contains(lower(j::VARCHAR), 'e'), to_json(j::DOUBLE)::VARCHAR, j::VARCHAR),
            '^-(0)(?:\.0+)?$|(\.\d*[1-9])0+$|\.0+$', '\1\2')
    END AS JSON);
    CREATE MACRO {CANONICAL_VALUE}(j) AS CASE
        WHEN ascii(j::VARCHAR) NOT IN (ascii('['), ascii('{{')) THEN {CANONICAL}(j)
        WHEN regexp_matches(j::VARCHAR, '[\d.]{{17}}') AND '\u0001' NOT IN j::VARCHAR THEN regexp_replace(
            {canonical(Sql(_WITH_DECIMALS_MARKED, JSON))}, '"\\u0001(-?[\d.]+)"', '\1', 'g')::JSON
        ELSE {canonical(Sql("j::JSON", JSON))}::JSON
    END;
    CREATE MACRO {KEY}(j) AS CAST(if(
        regexp_full_match(j::VARCHAR, '"(?:{NUMERAL_OF_KEY}|true|false)"'), trim(j::VARCHAR, '"'), j::VARCHAR
    ) AS JSON)"""
TOTAL = "total"
"""The operation that adds the sum of some `integers` to the sum of the `fractions` beside them."""
MAY_HAVE_ROUNDED = "a double may have rounded an integer"
"""Is in the message of a check that has failed."""
CHECKED = "checked"
"""The operation that gives its first operand. If that is a double, it fails where another `is_long`."""
MIXED = "mixed"
"""The operation that makes JSON of a double, in which a whole number is an integer."""
KEEP_INTEGERS = "abs", "round", "trunc", "floor", "ceil", "ceiling"
"""These functions give an integer for an integer."""
EXACT_OPERATORS = frozenset({*ON_INTEGERS, "/", "add", "subtract", "multiply", "divide", "mod"})
EXACT_FUNCTIONS = frozenset({*KEEP_INTEGERS, "sum", "avg", "mean", "median", "quantile_cont"})
"""The operators give a decimal if any operand is one, and the functions if their first is."""


def finite(sql: str, sql_type: Any) -> str:
    """Return SQL for a value without the `Infinity` and `NaN` that arithmetic leaves in its JSON."""
    if str(sql_type) == "JSON":
        return f"if({sql}::VARCHAR IN {NOT_FINITE}, NULL, {sql})"
    if "JSON" not in str(sql_type) or sql_type.id not in ("list", "struct"):
        return sql
    if sql_type.id == "list":
        return f"list_transform({sql}, lambda item: {finite('item', sql_type.child)})"
    members = (
        f"{quote(name)}: {finite(f'struct_extract_at({sql}, {number})', member)}"
        for number, (name, member) in enumerate(sql_type.children, 1)
    )
    return f"if({sql} IS NULL, NULL, {{{', '.join(members)}}})"


def is_long(sql: str) -> str:
    """Return SQL for whether a value has the size of a 64-bit integer that a double would round."""
    return f"abs(TRY_CAST({sql} AS DOUBLE)) BETWEEN {EXACT_IN_DOUBLE} AND {2.0**64}"


def integers(value: Sql) -> str:
    """Return SQL for a value if it is an integer, and else NULL."""
    text = f"CAST({unwrapped(value).text} AS VARCHAR)"
    return rf"if(regexp_full_match({text}, '-?\d{{1,20}}'), TRY_CAST({text} AS HUGEINT), NULL)"


def fractions(value: Sql) -> str:
    """Return SQL for a value as a double, unless it is one of the `integers`."""
    return f"if({integers(value)} IS NULL, {as_double(value).text}, NULL)"


class ExactTranslator(Translator):
    """Translates expressions over rows that cannot be split by kind, as a stage's can."""

    def translate(self, node: Node, wants_time: bool = False) -> Sql:
        if node.op not in (CHECKED, MIXED):
            return super().translate(node, wants_time)
        value = self.translate(node.args[0], wants_time)
        if value.shape != DOUBLE:
            return value
        if node.op == MIXED:
            return Sql(f"{CANONICAL}(to_json({value.text}))", JSON)
        tests = " OR ".join(is_long(self.translate(arg).text) for arg in node.args[1:])
        refusal = failure(MAY_HAVE_ROUNDED)
        return Sql(f"CASE WHEN {tests} THEN {refusal} ELSE {value.text} END", DOUBLE)

    def _operate(self, node: Node, args: list[Sql], wants_time: bool) -> Sql:
        op = operation_of(node)
        if op == TOTAL:
            whole = "if(v['rest'] IS NULL, v['whole'], NULL)"
            either = _either(whole, "v['rest'] + coalesce(v['whole'], 0)")
            return Sql(let(either, whole=args[0].text, rest=args[1].text), JSON)
        if wants_time or not _may_give_integer(op, args):
            return super()._operate(node, args, wants_time)
        names = "ab"[: len(args)]
        texts = [Sql(f"v['{name}']", TEXT) for name in names]
        doubles = [Sql(as_double(text).text, DOUBLE) for text in texts]
        inexact = super()._operate(node, doubles, wants_time).text
        either = _either(_on_integers(op, [*map(integers, texts)]), inexact)
        values = (f"CAST({unwrapped(arg).text} AS VARCHAR)" for arg in args)
        return Sql(let(either, **dict(zip(names, values, strict=True))), JSON)


def _may_give_integer(op: str, args: Sequence[Sql]) -> bool:
    kinds = {arg.kind for arg in args}
    operations = (*KEEP_INTEGERS, *(ON_INTEGERS if len(args) == 2 else ("negate", "number")))
    return op in operations and "json" in kinds and kinds <= {"json", "integer"}


def _on_integers(op: str, operands: Sequence[str]) -> str:
    if op in ON_INTEGERS:
        return f"TRY({f' {op} '.join(operands)})"
    if len(operands) == 2:
        return f"TRY({op}({operands[0]}, CAST({operands[1]} AS INTEGER)))"
    return {"negate": "-{}", "abs": "abs({})"}.get(op, "{}").format(*operands)


def _either(integer: str, double: str) -> str:
    return f"coalesce(CAST({integer} AS VARCHAR)::JSON, {CANONICAL}(to_json({double})))"
