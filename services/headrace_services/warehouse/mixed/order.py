"""The SQL of the keys by which mixed values sort."""

from headrace_dscl.expressions import ordering
from headrace_dscl.expressions.operands import Sql, let, unwrapped
from headrace_dscl.shapes import JSON, TEXT, Shape
from headrace_services.warehouse.mixed.times import instant


def has_order_key(shape: Shape) -> bool:
    """Return whether all the JSON in a shape lies within lists and structs, and not in a map."""
    if shape.item:
        return shape.kind == "list" and has_order_key(shape.item)
    return all(has_order_key(member) for _, member in shape.fields)


def order_key(value: Sql, function: str = "") -> str:
    """Like `ordering.order_key`, but for JSON at any depth.

    In JSON a time sorts as a number, its microseconds.
    """
    if value.shape == TEXT:
        return ordering.order_key(value, function)
    return _key_at_any_depth(value, function)


def with_order_key(value: Sql, function: str = "") -> str:
    """Return SQL for a key that also holds the value, which settles ties."""
    keyed = f"{{'key': {order_key(value, function)}, '{ordering.VALUE}': {value.text}}}"
    return f"if({unwrapped(value).text} IS NULL, NULL, {keyed})"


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
    time = instant(unwrapped(Sql("v['j']", JSON)).text)
    with_time_as_number = let(f"coalesce(to_json(epoch_us({time})), v['j'])", j=json)
    return let(ordering.order_key(Sql("v['j']", JSON), function), j=with_time_as_number)
