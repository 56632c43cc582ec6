"""The SQL that reads a field of an object or an item of a list, whether typed or held as JSON."""

from headrace_dscl.expressions.evaluate import field_of
from headrace_dscl.expressions.operands import (
    NOTHING,
    Sql,
    as_integer,
    as_json,
    let,
    quote,
    read_as,
)
from headrace_dscl.shapes import JSON, JSON_OBJECT, OTHER, TEXT


def field(base: Sql, name: str) -> Sql:
    """Return the SQL of a field. It is NULL if the value is no object, or has no such field."""
    if base.shape in (JSON, JSON_OBJECT):
        return _json_field(base, Sql(quote(name), TEXT, name))
    if base.kind == "other":
        return Sql(f"({base.text})[{quote(name)}]", OTHER)
    indexes = {key: index for index, (key, _) in enumerate(base.shape.fields)}
    index = field_of(indexes, name)
    if index is None:
        return NOTHING
    return Sql(f"struct_extract_at({base.text}, {index + 1})", base.shape.fields[index][1])


def item(base: Sql, index: Sql) -> Sql:
    """Return the SQL of `base[index]`: an item, a character, or a field whose name is computed."""
    if "null" in (base.kind, index.kind):
        return NOTHING
    if index.kind == "text" and base.kind in ("struct", "json"):
        return _json_field(as_json(base), index)
    if base.kind != "other" and index.kind != "text":
        index = as_integer(index)
    base = read_as(base, "list")
    shape = base.shape.item or (TEXT if base.shape == TEXT else OTHER)
    return Sql(f"({base.text})[{index.text}]", shape)


def _json_field(base: Sql, name: Sql) -> Sql:
    """Find a field as `member_of` does: the first that is not null, by name or in any case."""

    def member(key: str) -> str:
        found = f"json_extract(v['j'], '/' || replace(replace({key}, '~', '~0'), '/', '~1'))"
        return f"nullif({found}, CAST('null' AS JSON))"

    key = name.text if name.is_constant else "v['k']"
    twins = f"list_sort(list_filter(json_keys(v['j']), lambda k: lower(k) = lower({key})))"
    values = f"list_transform({twins}, lambda k: {member('k')})"
    twin = f"list_filter({values}, lambda m: m IS NOT NULL)[1]"
    # A pointer would also find an item of a list by its index.
    is_object = "starts_with(ltrim(v['j']), '{')"
    body = f"CASE WHEN {is_object} THEN coalesce({member(key)}, {twin}) END"
    return Sql(let(body, j=base.text, k=name.text), JSON)
