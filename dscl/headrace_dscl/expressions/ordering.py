"""The order of mixed values, lists and objects, which expressions, windows and queries share.

DuckDB orders JSON as text, and a struct by its members in the order of its type. Both depend on the
other rows of a batch. The keys here depend only on the value.

A field may hold numbers in one row and text in the next. Such values have one total order, so that
the least of several minima is the minimum: first the numbers, by value, and then all else, by its
text. Whatever a sum takes for a number is that number: text such as "200" or "007", and a boolean.
A maximum takes the numbers last, so that a stray "n/a" hides neither extreme of some readings.
A list or an object sorts where its opening bracket would, and then by `container_key`.
"""

from collections.abc import Sequence

from headrace_dscl import decimals
from headrace_dscl.expressions.operands import CONTAINERS, Sql, as_json, canonical, let, unwrapped
from headrace_dscl.shapes import BOOLEAN, INTEGER, JSON, OTHER, Shape

_DIGITS = r"\d+(_\d+)*"
NUMBER_TEXT = rf"\s*[+-]?({_DIGITS}(\.({_DIGITS})?)?|\.{_DIGITS})([eE][+-]?{_DIGITS})?\s*"
"""Matches the text that is ordered as a number: the digits that an expression reads as one."""
NOT_FINITE = "('Infinity', '-Infinity', 'NaN')"
"""SQL for what arithmetic may leave in JSON, without quotes. These are numbers too."""
VALUE = "v"
"""The field of `with_order_key` that has the value."""
_MAXIMA = ("max", "arg_max", "argmax")
"""How the names of the aggregates begin that pick the greatest."""
_TOKEN = r'"(?:[^"\\]|\\.)*"|[^"\[\]{},:]+|[\[\]{}]'
_SORTS = ("list_sort", "array_sort")
_REVERSE_SORTS = ("list_reverse_sort", "array_reverse_sort")
_GRADES = ("list_grade_up", "array_grade_up", "grade_up")
_EXTREMES = ("list_min", "list_max")
OF_ITEMS = frozenset({*_SORTS, *_REVERSE_SORTS, *_GRADES, *_EXTREMES})
"""The functions that order the items of a list."""


def order_key(value: Sql, function: str = "") -> str:
    """Return SQL for a key by which text, JSON or a container sorts. NULL gives NULL.

    Equal numbers tie. `function` is the aggregate that picks a value by the key, if any.
    """
    return _keyed(value, function, "")


def with_order_key(value: Sql, function: str = "") -> str:
    """Return SQL for a key that also holds the value, which settles ties."""
    return _keyed(value, function, f", '{VALUE}': {value.text}")


def booleans_as_numbers(value: Sql) -> Sql:
    """Return an aggregate's operand with 1 in the place of true, and 0 in the place of false."""
    if value.shape == BOOLEAN:
        return Sql(f"CAST({value.text} AS BIGINT)", INTEGER)
    if value.shape != JSON:
        return value
    text = f"CAST({value.text} AS VARCHAR)"
    number = f"CASE {text} WHEN 'true' THEN '1' WHEN 'false' THEN '0' ELSE {text} END"
    return Sql(f"CAST({number} AS JSON)", JSON)


def _keyed(value: Sql, function: str, more_fields: str) -> str:
    if value.kind in CONTAINERS:
        value = as_json(value)
    text = unwrapped(booleans_as_numbers(value)).text
    if value.shape == JSON:  # DuckDB would round a decimal as it unwraps it.
        raw = f"CAST({value.text} AS VARCHAR)"
        text = f"if(ends_with({raw}, '{decimals.TAG}'), {raw}, {text})"
    is_numeral = f"regexp_full_match({text}, '{NUMBER_TEXT}')"
    if value.shape == JSON:
        is_numeral = f"({is_numeral} OR CAST({value.text} AS VARCHAR) IN {NOT_FINITE})"
    # Within a struct NULL sorts last. The exact types tell apart what is one double.
    fields = [
        f"'n{index}': if({is_numeral}, TRY_CAST({text} AS {kind}), NULL)"
        for index, kind in enumerate(("DOUBLE", decimals.SQL_TYPE, "HUGEINT"))
    ]
    if function.startswith(_MAXIMA):
        fields.insert(0, f"'is number': {is_numeral}")
    other_text = f"if({is_numeral}, NULL, {text})"
    if value.shape == JSON:
        bracket = f"left({text}, 1)"
        fields.append(f"'text': if({_is_container(value.text)}, {bracket}, {other_text})")
        fields.append(f"'items': {container_key(value)}")
    else:
        fields.append(f"'text': {other_text}")
    return f"if({text} IS NULL, NULL, {{{', '.join(fields)}{more_fields}}})"


def needs_key(shape: Shape) -> bool:
    """Return whether a shape is an object, or a list with JSON or objects at any depth."""
    if shape.item:
        return shape.item == JSON or needs_key(shape.item)
    return shape.kind == "struct"


def _is_container(json: str) -> str:
    """Return SQL that tells whether a JSON value is a list or an object."""
    return f"left({json}::VARCHAR, 1) IN ('[', '{{')"


def container_key(value: Sql) -> str:
    """Return SQL for a key by which a list or an object sorts. It is NULL for any other value.

    Items compare in turn, and members in the order of their names. What ends first is the lesser.
    """
    json = as_json(value)
    numbers = "TRY_CAST(token AS DOUBLE), TRY_CAST(token AS HUGEINT)"
    text = "if(starts_with(token, '\"'), (token ->> '$'), nullif(token, 'null'))"
    key = f"row(token NOT IN (']', '}}'), {numbers}, {text})"
    tokens = f"regexp_extract_all({canonical(json)}, '{_TOKEN}')"
    return f"if({_is_container(json.text)}, list_transform({tokens}, lambda token: {key}), NULL)"


def of_items(name: str, items: Sql, options: Sequence[Sql]) -> Sql:
    """Return the SQL of a function in `OF_ITEMS`, for a list that `needs_key`."""
    assert items.shape.item
    key = order_key(Sql("item", items.shape.item), name.removeprefix("list_"))
    arguments = [f"list_transform(v['l'], lambda item: {key})"]
    if name in (*_REVERSE_SORTS, "list_max"):
        arguments.append("'DESC'")
    arguments += [option.text for option in options]
    places = f"list_grade_up({', '.join(arguments)})"
    if name in _GRADES:
        return Sql(let(places, l=items.text), Shape("list", OTHER))
    in_order = let(f"list_select(v['l'], {places})", l=items.text)
    if name in _EXTREMES:
        return Sql(f"{in_order}[1]", items.shape.item)
    return Sql(in_order, items.shape)
