"""Rewrites or refuses what orders or matches mixed values with no expression that says so.

That is ORDER BY, SUMMARIZE, a join by USING, and a set operation.
"""

from collections.abc import Callable, Mapping, Sequence

from headrace_dscl.expressions.comparisons import are_unlike_fields
from headrace_dscl.expressions.operands import Sql, as_text, quote
from headrace_dscl.expressions.sql import named
from headrace_dscl.shapes import INTEGER, JSON, NULL, Shape
from headrace_services.warehouse import syntax
from headrace_services.warehouse.mixed import using
from headrace_services.warehouse.mixed.editor import Editor
from headrace_services.warehouse.mixed.operand_types import UNKNOWN, Outputs
from headrace_services.warehouse.mixed.order import has_order_key, order_key
from headrace_services.warehouse.syntax import Tree


def order_by(editor: Editor, query: Tree, visit: Callable[[Tree], None]) -> None:
    """Rewrite a query's ORDER BY, whose keys may name or number the query's own columns.

    `visit` rewrites a key that does neither.
    """
    modifiers = query.get("modifiers", [])
    orders = next((each["orders"] for each in modifiers if "orders" in each), None)
    if not orders:
        return
    outputs = editor.types.outputs(query)
    has_json = any(shape.holds_json for shape in outputs.shapes)
    if not outputs.names:
        editor.refuse_shapes("order by", {"this query's columns": UNKNOWN})
    if _is_all(orders[0]["expression"]):
        if not has_json:
            return
        numbers = range(1, len(outputs.shapes) + 1)
        orders[:] = [orders[0] | {"expression": editor.sql.expression(f"{n}")} for n in numbers]
    indices = [outputs.index_of(order["expression"]) for order in orders]
    items = query.get("select_list", [])
    if items and not syntax.has_star(items) and len(items) == len(outputs.names):
        sources = [f"({editor.sql.sql_of_expression(item)})" for item in items]
    elif has_json and None not in indices and not _is_distinct_on(query):
        _move_order_outside(query)
        sources = [f"#{n + 1}" for n in range(len(outputs.shapes))]
    else:
        sources = [named(name) for name in outputs.names]
    for order, index in zip(orders, indices, strict=True):
        key = order["expression"]
        if index is None:
            visit(key)
            value = editor.operand(key)
        else:
            value = Sql(sources[index], outputs.shapes[index])
        if not has_order_key(value.shape):
            editor.refuse_shapes("order by", {editor.written(key): value.shape})
        elif value.shape.holds_json:
            _sort_by_key(editor, query, order, value)


def _sort_by_key(editor: Editor, query: Tree, order: Tree, value: Sql) -> None:
    editor.replace(order["expression"], order_key(value))
    is_group_by_all = query.get("aggregate_handling") == "FORCE_AGGREGATES"
    if is_group_by_all and not editor.types.outputs(query, [order]).names:
        # GROUP BY ALL sorts by a group's value, but not by an expression of it.
        editor.replace(order["expression"], order_key(Sql(f"any_value({value.text})", value.shape)))


def _is_all(key: Tree) -> bool:
    return key["class"] == "STAR" and not key.keys() & {"expr", "exclude_list"}


def _is_distinct_on(query: Tree) -> bool:
    return any("distinct_on_targets" in modifier for modifier in query["modifiers"])


def _move_order_outside(query: Tree) -> None:
    """Turn `query ORDER BY … LIMIT …` into `SELECT * FROM (query) ORDER BY … LIMIT …`."""
    inside = [each for each in query["modifiers"] if each["type"] == "DISTINCT_MODIFIER"]
    outside = [each for each in query["modifiers"] if each not in inside]
    inner = query | {"modifiers": inside, "cte_map": {}}
    outer = syntax.select([syntax.star()], syntax.subquery(inner))
    syntax.overwrite(query, outer | {"modifiers": outside, "cte_map": query["cte_map"]})


def summarize(editor: Editor, show: Tree) -> None:
    """Wrap a SUMMARIZE in a query that replaces the `min` and `max` of each column with JSON."""
    outputs = editor.types.outputs_of(show["query"])
    mixed = {name: shape for name, shape in zip(*outputs, strict=True) if shape.holds_json}
    editor.refuse_shapes("summarize", {n: s for n, s in mixed.items() if not has_order_key(s)})
    if not mixed:
        return
    rows = f"FROM ({editor.sql.sql_of_query(show['query'])})"

    def extremes(function: str) -> str:
        cases = []
        for name, shape in mixed.items():
            key = order_key(Sql(named(name), shape), function)
            text = as_text(Sql(f"arg_{function}({named(name)}, {key})", shape)).text
            cases.append(f"WHEN {quote(name)} THEN (SELECT {text} {rows})")
        return f"CASE column_name {' '.join(cases)} ELSE {function} END AS {function}"

    select = f"SELECT * REPLACE ({extremes('min')}, {extremes('max')}) FROM (SUMMARIZE {rows})"
    syntax.overwrite(show, syntax.subquery(editor.sql.query(select)))


def join_by_names(editor: Editor, select: Tree, join: Tree) -> None:
    """Refuse a join by USING or a natural join on mixed values, and rewrite one on unlike kinds."""
    sides = [
        editor.types.outputs_of(syntax.select([syntax.star()], join[side]))
        for side in ("left", "right")
    ]
    left, right = map(_by_name, sides)
    shared = [name for name in left if name in right]
    names = [name.lower() for name in join.get("using_columns", shared)]
    pairs = {name: (left.get(name, UNKNOWN), right.get(name, UNKNOWN)) for name in names}
    if join.get("ref_type") == "ASOF":
        last = names[-1]
        for shape in pairs[last]:
            editor.refuse_shapes("asof join", {last: shape})
    _check_matching(editor, "using", pairs, "join with on, as in on a.id = b.id")
    unlike = [name for name, shapes in pairs.items() if _are_unlike(*shapes)]
    if unlike and set(names) <= set(shared):
        spellings = {name.lower(): name for name in sides[1].names}
        using.rewrite(editor, select, join, [spellings[name] for name in names], unlike[0])


def _are_unlike(a: Shape, b: Shape) -> bool:
    return are_unlike_fields(Sql("", a), Sql("", b))


def check_set_operation(editor: Editor, query: Tree) -> None:
    """Refuse an operation such as EXCEPT that would match mixed values with typed ones."""
    kind = query.get("setop_type", "")
    if kind.startswith("UNION") and query.get("setop_all"):
        return
    columns: dict[str, list[Shape]] = {}
    for child in query.get("children", ()):
        for number, (name, shape) in enumerate(_by_name(editor.types.outputs_of(child)).items(), 1):
            key = name if kind == "UNION_BY_NAME" else f"column {number}"
            columns.setdefault(key, []).append(shape)
    _check_matching(editor, kind.lower().replace("_", " "), columns, "")


def _by_name(outputs: Outputs) -> dict[str, Shape]:
    return {name.lower(): shape for name, shape in zip(*outputs, strict=True)}


def _check_matching(
    editor: Editor, operation: str, columns: Mapping[str, Sequence[Shape]], hint: str
) -> None:
    """DuckDB matches JSON by its text, which only JSON and integers have in one spelling."""
    for name, shapes in columns.items():
        distinct = {*shapes} - {NULL}
        if len(distinct) > 1 and distinct != {JSON, INTEGER}:
            for shape in shapes:
                editor.refuse_shapes(operation, {name: shape}, hint)
