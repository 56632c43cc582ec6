"""The SQL of comparisons. Numbers compare by their exact values, whichever types hold them.

Text beside a number, a boolean or a time is read as one. Text that is no number is unequal to every
number, and has no order among them. But text such as '007' may be an id: see `equals_stored`.
"""

import re
from collections.abc import Sequence

from headrace_dscl import decimals
from headrace_dscl.expressions import ordering
from headrace_dscl.expressions.operands import (
    CONTAINERS,
    NOTHING,
    NUMBERS,
    TEXTS,
    TIMES,
    Sql,
    as_decimal,
    as_double,
    as_text,
    canonical,
    failure,
    let,
    read_as,
    unwrapped,
)
from headrace_dscl.shapes import EXACT_IN_DOUBLE, JSON

_UNKNOWN = "CAST(NULL AS BOOLEAN)"
_is_numeral = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?").fullmatch
NUMERAL_OF_KEY = r"0|-?[1-9]\d*|-?(0|[1-9]\d*)\.\d*[1-9]"
JSON_NUMBERS = "('BIGINT', 'UBIGINT', 'DOUBLE')"


def compare(op: str, a: Sql, b: Sql) -> str:
    """Return the SQL of `=`, `<>`, `<`, `<=`, `>`, `>=` or `is`."""
    kinds = {a.kind, b.kind}
    if "null" in kinds:
        return f"({(b if a.kind == 'null' else a).text} IS NULL)" if op == "is" else _UNKNOWN
    if _are_alike([a, b]) or ("other" in kinds and "json" not in kinds):
        return f"({a.text} {'IS NOT DISTINCT FROM' if op == 'is' else op} {b.text})"
    if op == "is":
        return f"coalesce({compare('=', a, b)}, {a.text} IS NULL AND {b.text} IS NULL)"
    if op == "<>":
        return f"(NOT {compare('=', a, b)})"
    if kinds & CONTAINERS:
        return _containers(op, a, b)
    if kinds <= TEXTS:
        return _json(op, a, b)
    if kinds & NUMBERS and kinds <= {*NUMBERS, *TEXTS, "boolean"}:
        return _numbers(op, _beside_number(a), _beside_number(b))
    a, b = unwrapped(a), unwrapped(b)
    if op == "=" and "boolean" in kinds and kinds & TEXTS:
        tried = f"TRY_CAST({a.text} AS BOOLEAN) = TRY_CAST({b.text} AS BOOLEAN)"
        return _false_if_unknown(tried, a, b)
    target = "time" if kinds & TIMES else min(kinds - TEXTS)
    return f"({read_as(a, target).text} {op} {read_as(b, target).text})"


def is_code(sql: Sql) -> bool:
    """Return whether a constant is text with digits, as '007' or '+47', that no number is written as."""
    text = sql.constant
    return isinstance(text, str) and any(map(str.isdigit, text)) and not _is_numeral(text)


def equals_stored(op: str, a: Sql, b: Sql) -> str:
    """Like `compare`, for a test of equality in which neither side asks for a number.

    A code then equals only text, and two fields are equal only if they are one key.
    """
    if are_unlike_fields(a, b):
        equal = _one_key(a, b)
        if op == "is":
            return f"coalesce({equal}, {a.text} IS NULL AND {b.text} IS NULL)"
        return equal if op == "=" else f"(NOT {equal})"
    if is_code(a) or is_code(b):
        a, b = (as_text(sql) if sql.kind in (*NUMBERS, "json") else sql for sql in (a, b))
    return compare(op, a, b)


def are_unlike_fields(a: Sql, b: Sql) -> bool:
    """Return whether neither is a constant, and `compare` might read one as the other's kind."""
    kinds = {a.kind, b.kind}
    if a.is_constant or b.is_constant or not kinds <= {*NUMBERS, *TEXTS, "boolean"}:
        return False
    return not kinds <= NUMBERS and (len(kinds) > 1 or "json" in kinds)


def _one_key(a: Sql, b: Sql) -> str:
    if "boolean" in (a.kind, b.kind):
        return f"({as_text(a).text} = {as_text(b).text})"
    tests = " AND ".join(_is_number_in_key(sql) for sql in (a, b) if sql.kind in TEXTS)
    if a.kind in TEXTS and b.kind in TEXTS:
        tests = f"{tests} OR {as_text(a).text} = {as_text(b).text}"
    else:
        tests = f"{tests} OR {a.text} IS NULL OR {b.text} IS NULL"
    return f"({compare('=', a, b)} AND ({tests}))"


def _is_number_in_key(sql: Sql) -> str:
    test = f"regexp_full_match({unwrapped(sql).text}, '{NUMERAL_OF_KEY}')"
    return f"(json_type({sql.text}) IN {JSON_NUMBERS} OR {test})" if sql.kind == "json" else test


def among(value: Sql, options: Sequence[Sql]) -> str:
    """Return the SQL of `in`."""
    listed = ", ".join(option.text for option in options)
    are_small = all(option.kind in NUMBERS and option.is_small for option in options)
    if _are_alike([value, *options]) or (are_small and value.kind in ("integer", "double")):
        return f"({value.text} IN ({listed}))"
    if are_small and value.kind == "text":
        return _false_if_unknown(f"TRY_CAST({value.text} AS DOUBLE) IN ({listed})", value)
    return f"({' OR '.join(compare('=', value, option) for option in options)})"


def contains(items: Sql, value: Sql) -> str:
    """Return the SQL that tells whether a list has an item that equals a value."""
    if NOTHING in (items, value):
        return _UNKNOWN
    items = read_as(items, "list")
    item = Sql("item", items.shape.item or value.shape)
    if items.kind != "list" or _are_alike([item, value]):
        return f"list_contains({items.text}, {value.text})"
    is_equal = compare("=", item, value._replace(text="v['x']"))
    found = f"list_bool_or(list_transform(v['l'], lambda item: {is_equal}))"
    known = item._replace(text="v['l']"), item._replace(text="v['x']")
    return let(_false_if_unknown(found, *known), l=items.text, x=value.text)


def extreme(name: str, operands: Sequence[Sql]) -> Sql:
    """Return the `least` or the `greatest` of JSON values."""
    op = "<=" if name == "least" else ">="
    keeps = f"later IS NULL OR {compare(op, Sql('best', JSON), Sql('later', JSON))}"
    listed = ", ".join(operand.text for operand in operands)
    return Sql(f"list_reduce([{listed}], lambda best, later: if({keeps}, best, later))", JSON)


def sort_key(sql: Sql) -> str:
    """Return SQL by which JSON values sort: first numbers by value, then all else by its text."""
    text = unwrapped(sql).text
    members = [f"TRY_CAST({text} AS {type})" for type in ("DOUBLE", decimals.SQL_TYPE)]
    return f"CASE WHEN {sql.text} IS NOT NULL THEN row({', '.join(members)}, {text}) END"


def _are_alike(operands: Sequence[Sql]) -> bool:
    """Whether DuckDB's own comparison of these operands is exact."""
    kinds = {sql.kind for sql in operands} - {"null"}
    if kinds == {"integer", "decimal"}:
        return True
    return len(kinds) < 2 and not kinds & {"json", *CONTAINERS}


def _false_if_unknown(test: str, *operands: Sql) -> str:
    """Return SQL that is false where a test is NULL although no operand is."""
    are_known = " AND ".join(f"{sql.text} IS NOT NULL" for sql in operands)
    return f"coalesce({test}, CASE WHEN {are_known} THEN false END)"


def _containers(op: str, a: Sql, b: Sql) -> str:
    if op != "=":
        is_one_type = a.shape == b.shape and not ordering.needs_key(a.shape)
        if is_one_type or all(sql.shape.item and sql.shape.item.kind in NUMBERS for sql in (a, b)):
            return f"({a.text} {op} {b.text})"
        refusal = failure("a list or an object has no order beside another kind of value")
        are_known = f"{a.text} IS NOT NULL AND {b.text} IS NOT NULL"
        return f"coalesce({_by_keys(op, a, b)}, CASE WHEN {are_known} THEN {refusal} = 0 END)"
    if a.shape == b.shape and a.shape.item and _are_alike([Sql("", a.shape.item)]):
        return f"({a.text} = {b.text})"
    return f"({canonical(a)} = {canonical(b)})"


def _by_keys(op: str, a: Sql, b: Sql) -> str:
    """Order two lists or objects. The result is NULL if either is some other value."""
    return f"({ordering.container_key(a)} {op} {ordering.container_key(b)})"


def _json(op: str, a: Sql, b: Sql) -> str:
    """Compare JSON with JSON or text: as numbers if either is one, or as containers, or as text."""
    left, right = Sql("v['a']", a.shape), Sql("v['b']", b.shape)
    has_number = " OR ".join(
        f"json_type({sql.text}) IN {JSON_NUMBERS}" for sql in (left, right) if sql.kind == "json"
    )
    as_numbers = _numbers(op, _beside_number(left), _beside_number(right))
    as_texts = f"{as_text(left).text} {op} {as_text(right).text}"
    # Text beside a boolean is read as one, as it is in typed columns.
    has_boolean = " OR ".join(
        f"json_type({sql.text}) = 'BOOLEAN'" for sql in (left, right) if sql.kind == "json"
    )
    as_booleans = f" {op} ".join(f"TRY_CAST({unwrapped(s).text} AS BOOLEAN)" for s in (left, right))
    as_texts = f"coalesce(if({has_boolean}, {as_booleans}, NULL), {as_texts})"
    if op != "=" and a.kind == b.kind == "json":
        as_texts = f"coalesce({_by_keys(op, left, right)}, {as_texts})"
    return let(f"if({has_number}, {as_numbers}, {as_texts})", a=a.text, b=b.text)


def _beside_number(sql: Sql) -> Sql:
    """Return an operand as a number or as text. A boolean is 1 or 0."""
    return unwrapped(ordering.booleans_as_numbers(sql))


def _numbers(op: str, a: Sql, b: Sql) -> str:
    """Compare numbers or their texts. Doubles decide, unless they tie where they may have rounded."""
    has_decimal = "decimal" in (a.kind, b.kind)
    if has_decimal:
        a, b = (as_decimal(sql) if _is_short_double(sql) else sql for sql in (a, b))
    if {a.kind, b.kind} <= {"integer", "decimal"}:
        return f"({a.text} {op} {b.text})"
    left, right = (_nearest_double(sql, is_try=op == "=") for sql in (a, b))
    test = f"({left} {op} {right})"
    # A constant needs no measuring, so it is asked first.
    if has_decimal or not (b.is_small or a.is_small):
        is_tie = f"{left} = {right}"
        if not has_decimal:
            is_tie += f" AND abs({left}) >= {EXACT_IN_DOUBLE}"
        exactly = f"coalesce({_exact(a)} {op} {_exact(b)}, {'=' in op})"
        test = f"CASE WHEN {is_tie} THEN {exactly} ELSE {test} END"
    return _false_if_unknown(test, a, b) if op == "=" and "text" in (a.kind, b.kind) else test


def _is_short_double(sql: Sql) -> bool:
    return sql.kind == "double" and sql.is_constant and decimals.of(sql.constant) is not None


def _nearest_double(sql: Sql, *, is_try: bool) -> str:
    if sql.kind != "text":
        return as_double(sql).text
    if is_try:
        return f"TRY_CAST({sql.text} AS DOUBLE)"
    # DuckDB would put NaN above every number.
    return f"nullif({as_double(sql).text}, CAST('nan' AS DOUBLE))"


def _exact(sql: Sql) -> str:
    """Return SQL for a number as a decimal, which is NULL if it is too large for one."""
    text = sql.text
    if sql.kind == "double":
        whole = f"CAST(TRY_CAST({text} AS HUGEINT) AS VARCHAR)"
        text = f"if(abs({text}) < {EXACT_IN_DOUBLE}, CAST({text} AS VARCHAR), {whole})"
    return f"TRY_CAST({text} AS {decimals.SQL_TYPE})"
