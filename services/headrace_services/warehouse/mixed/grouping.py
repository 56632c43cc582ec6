"""Makes the text "7" and the number 7 one value wherever a query groups, as they are one key.

DuckDB groups JSON by its text. So each mixed value that it groups by goes through the macro `KEY`.
This happens before the operands themselves are rewritten, while equal expressions still look alike.
"""

from collections.abc import Callable, Iterator
from typing import Any

from headrace_dscl.expressions import functions
from headrace_dscl.expressions.sql import named
from headrace_dscl.shapes import JSON
from headrace_services.warehouse import syntax
from headrace_services.warehouse.mixed.editor import Editor
from headrace_services.warehouse.mixed.numbers import KEY
from headrace_services.warehouse.mixed.operand_types import Outputs
from headrace_services.warehouse.syntax import Tree

_OF_DISTINCT_VALUES = "mode", "approx_count_distinct", "entropy"
_OF_DISTINCT_ITEMS = "list_distinct", "array_distinct", "list_unique", "array_unique", "list_mode"
_AFTER_GROUPING = "select_list", "having", "qualify", "modifiers"
_HINT = "name the columns in place of *, or group by a text, as in v::text"


def in_select(editor: Editor, select: Tree) -> None:
    """Rewrite the GROUP BY and DISTINCT of the SELECT whose scope is the present one, or refuse it."""
    modifiers = [
        each for each in select.get("modifiers", ()) if each["type"] == "DISTINCT_MODIFIER"
    ]
    targets = [each for modifier in modifiers for each in modifier.get("distinct_on_targets", ())]
    is_by_all = select.get("aggregate_handling") == "FORCE_AGGREGATES"
    is_distinct = bool(modifiers) and not targets
    if not (is_by_all or modifiers or select.get("group_expressions")):
        return
    before = editor.types.outputs(select)
    items = select.get("select_list", [])
    keys = [_meant(editor, key, select, before) for key in select.get("group_expressions", ())]
    if is_by_all:
        keys = [item for item in items if not syntax.has_star(item) and not has_aggregate(item)]
    keys = [dict(key) for key in keys if _may_be_numeral(editor, key)]
    clauses = [select.get(clause) for clause in ("group_expressions", *_AFTER_GROUPING)]
    found = list(_occurrences(clauses, lambda node: any(_is(editor, node, k) for k in keys)))
    others = [*targets, *(items if is_distinct else ())]
    others = [_meant(editor, key, select, before) if targets else key for key in others]
    found += [key for key in others if not _among(key, found) and _may_be_numeral(editor, key)]
    names = [editor.written(node) for node in found]
    for node in found:
        if _among(node, items):
            node.setdefault("alias", _name_of(editor, node))
        _as_key(editor, node)
    if is_by_all or is_distinct or keys:
        for star in (item for item in items if item["class"] == "STAR"):
            names += _replace_in_star(editor, star)
    if names and len(editor.types.outputs(select).names) < len(before.names):
        editor.refuse_shapes("group by or distinct", {names[0]: JSON}, _HINT)


def is_by_items(select: Tree) -> bool:
    """Return whether the items of a SELECT may be its keys, as with DISTINCT or GROUP BY ALL."""
    is_distinct = any(each["type"] == "DISTINCT_MODIFIER" for each in select.get("modifiers", ()))
    return is_distinct or select.get("aggregate_handling") == "FORCE_AGGREGATES"


def in_call(editor: Editor, call: Tree) -> None:
    """Rewrite the PARTITION BY of a call, and the arguments of which it takes the distinct values."""
    name = call["function_name"].lower()
    args = syntax.arguments_of(call)
    keys = list(call.get("partitions", ()))
    if call.get("distinct") or name in _OF_DISTINCT_VALUES:
        orders = [*call.get("order_bys", {}).get("orders", ()), *call.get("arg_orders", ())]
        sorted_by = [order["expression"] for order in orders]
        keys += args[:1]
        keys += [key for key in sorted_by if not args or _is(editor, key, args[0])]
    for key in keys:
        if _may_be_numeral(editor, key):
            _as_key(editor, key)
    if name in _OF_DISTINCT_ITEMS and args and editor.shape(args[0]).item == JSON:
        items = editor.operand(args[0]).text
        editor.replace(args[0], f"list_transform({items}, lambda item: {KEY}(item))")


def in_set_operation(editor: Editor, query: Tree) -> None:
    """Rewrite the operands of a UNION, an INTERSECT or an EXCEPT that matches rows."""
    is_union = query.get("setop_type", "").startswith("UNION")
    if (is_union and query.get("setop_all")) or query.get("union_all"):
        return
    is_recursive = query["type"] == "RECURSIVE_CTE_NODE"
    for child in (query["left"], query["right"]) if is_recursive else query.get("children", ()):
        outputs = editor.types.outputs_of(child)
        if JSON in outputs.shapes:
            items = (
                f"{KEY if shape == JSON else ''}(#{number}) AS {named(name)}"
                for number, (name, shape) in enumerate(zip(*outputs, strict=True), 1)
            )
            outer = editor.sql.query(f"SELECT {', '.join(items)}")
            syntax.overwrite(child, outer | {"from_table": syntax.subquery(dict(child))})


def _may_be_numeral(editor: Editor, node: Tree) -> bool:
    return not syntax.has_star(node) and editor.is_json(node)


def _as_key(editor: Editor, node: Tree) -> None:
    editor.replace(node, f"{KEY}({editor.operand(node).text})")


def _meant(editor: Editor, key: Tree, select: Tree, outputs: Outputs) -> Tree:
    """Return the item of a SELECT that a key numbers, or names by its alias. Else return the key."""
    items: list[Tree] = select.get("select_list", [])
    index = outputs.index_of(key)
    if index is None or syntax.has_star(items):
        return key
    if "column_names" in key:
        columns = editor.types.expansion(syntax.star()).names
        if key["column_names"][0].lower() in map(str.lower, columns):
            return key  # A column comes before an alias.
    return items[index]


def _replace_in_star(editor: Editor, star: Tree) -> list[str]:
    """Make a star give keys for its mixed columns. Return the names of those."""
    mixed = [
        name for name, shape in zip(*editor.types.expansion(star), strict=True) if shape == JSON
    ]
    own = {entry["key"].lower(): entry["value"] for entry in star.get("replace_list", ())}
    for name in mixed:
        if name.lower() in own:
            _as_key(editor, own[name.lower()])
            continue
        column = ".".join(map(named, filter(None, (star.get("relation_name"), name))))
        new = editor.sql.expression(f"* REPLACE ({KEY}({column}) AS {named(name)})")
        star["replace_list"] = [*star.get("replace_list", ()), *new["replace_list"]]
    return mixed


def _occurrences(tree: Any, is_key: Callable[[Tree], bool]) -> Iterator[Tree]:
    """Yield the outermost expressions that are keys, outside aggregates and subqueries."""
    if isinstance(tree, list):
        for each in tree:
            yield from _occurrences(each, is_key)
    elif isinstance(tree, dict) and not syntax.is_query(tree) and not is_aggregate(tree):
        if "class" in tree and is_key(tree):
            yield tree
        else:
            yield from _occurrences([*tree.values()], is_key)


def _is(editor: Editor, node: Tree, key: Tree) -> bool:
    """Return whether two expressions are the same. Only one of two columns need name its table."""
    if node["type"] != key["type"]:
        return False
    if "column_names" not in key:
        return editor.sql.sql_of_expression(node) == editor.sql.sql_of_expression(key)
    a, b = ([part.lower() for part in each["column_names"]] for each in (node, key))
    return a == b or ((a[1:] == b or a == b[1:]) and editor.is_json(node))


def _among(node: Tree, nodes: list[Tree]) -> bool:
    return any(node is each for each in nodes)


def is_aggregate(node: Tree) -> bool:
    return node.get("class") == "FUNCTION" and functions.is_aggregate(node["function_name"].lower())


def has_aggregate(item: Tree) -> bool:
    return any(is_aggregate(node) or node.get("class") == "WINDOW" for node in syntax.nodes(item))


def _name_of(editor: Editor, item: Tree) -> str:
    """Return the name that DuckDB gives an item without an alias."""
    parts = item.get("column_names")
    return parts[-1] if parts else editor.sql.sql_of_expression(item)
