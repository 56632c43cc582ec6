"""The SQL of the keys by which mixed values sort."""

from headrace_dscl.expressions.operands import Sql, canonical, let, unwrapped
from headrace_dscl.shapes import JSON, TEXT, Shape
from headrace_services.stages import aggregates
from headrace_services.warehouse.mixed.times import instant

_TOKEN = r'"(?:[^"\\]|\\.)*"|[^"\[\]{},:]+|[\[\]{}]'


def has_order_key(shape: Shape) -> bool:
    """Return whether all the JSON in a shape lies within lists and structs, and not in a map."""
    if shape.item:
        return shape.kind == "list" and has_order_key(shape.item)
    return all(has_order_key(member) for _, member in shape.fields)


def order_key(value: Sql, function: str = "") -> str:
    """Like `aggregates.order_key`, but for JSON at any depth.

    In JSON a time sorts as a number, its microseconds, and a list or an object by its `tokens`.
    """
    if value.shape == TEXT:
        return aggregates.order_key(value, function)
    return _key_at_any_depth(value, function)


def with_order_key(value: Sql, function: str = "") -> str:
    """Return SQL for a key that also holds the value, which settles ties."""
    keyed = f"{{'key': {order_key(value, function)}, '{aggregates.VALUE}': {value.text}}}"
    return f"if({unwrapped(value).text} IS NULL, NULL, {keyed})"


def tokens(json: str) -> str:
    """Return SQL for a list that sorts as a JSON list or object does. It is NULL for a scalar.

    Items compare in turn, and members in the order of their names. What ends first is the lesser.
    """
    numbers = "TRY_CAST(token AS DOUBLE), TRY_CAST(token AS HUGEINT)"
    key = f"row(token NOT IN (']', '}}'), {numbers}, trim(token, '\"'))"
    found = f"regexp_extract_all({canonical(Sql(json, JSON))}, '{_TOKEN}')"
    return f"if({_is_container(json)}, list_transform({found}, lambda token: {key}), NULL)"


def _is_container(json: str) -> str:
    return f"left({json}::VARCHAR, 1) IN ('[', '{{')"


def _key_at_any_depth(value: Sql, function: str) -> str:
    shape = value.shape
    if not shape.holds_json:
        return value.text
    if shape == JSON:
        return _json_key(value.text, function)
    if shape.item:
        item = _key_at_any_depth(Sql("item", shape.item), function)
        return f"list_transform({value.text}, lambda item: {item})"
    members = (
        _key_at_any_depth(Sql(f"struct_extract_at(v['o'], {number})", member), function)
        for number, (_, member) in enumerate(shape.fields, 1)
    )
    return let(f"if(v['o'] IS NULL, NULL, row({', '.join(members)}))", o=value.text)


def _json_key(json: str, function: str) -> str:
    own = Sql("v['j']", JSON)
    text = unwrapped(own).text
    scalar = f"coalesce(epoch_us({instant(text)})::VARCHAR, {aggregates.comparable_text(own)})"
    first = f"if({_is_container(own.text)}, left({text}, 1), {scalar})"
    key = aggregates.order_key(Sql("v['s']", TEXT), function)
    keys = f"if(v['s'] IS NULL, NULL, row({key}, v['tokens']))"
    return let(let(keys, s=first, tokens=tokens(own.text)), j=json)
