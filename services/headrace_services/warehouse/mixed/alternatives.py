"""Gives values that stand side by side, as in `coalesce` or `greatest`, an expression's conversions."""

from collections.abc import Sequence

from headrace_dscl.expressions import comparisons
from headrace_dscl.expressions.alternatives import intended_kind
from headrace_dscl.expressions.operands import TIMES, Sql, let, read_as, unwrapped
from headrace_dscl.shapes import DOUBLE, JSON, TEXT
from headrace_services.warehouse.mixed import times
from headrace_services.warehouse.mixed.editor import Editor, as_json, translated
from headrace_services.warehouse.mixed.numbers import CANONICAL
from headrace_services.warehouse.syntax import Tree

_VALUE = Sql("v['j']", JSON)


def unify(editor: Editor, nodes: Sequence[Tree]) -> None:
    """If some alternative is JSON, make all so. Text beside a constant number is read as one."""
    if not any(map(editor.is_json, nodes)):
        return
    kind = intended_kind([_with_constant(editor, node) for node in nodes])
    holding_text = [node for node in nodes if editor.shape(node) in (JSON, TEXT)]
    editor.unify(nodes)
    if kind in ("double", "decimal", "boolean"):
        for node in holding_text:
            editor.replace(node, _with_text_read(editor.operand(node), kind))


def extreme(name: str, values: Sequence[Sql]) -> str:
    """Return the SQL of `least` or `greatest`. Text is read as a number only beside a number."""
    item = Sql("item", JSON)
    is_number = f"json_type({item.text}) IN {comparisons.JSON_NUMBERS}"
    has_number = f"list_bool_or(list_transform(v['l'], lambda item: {is_number}))"
    as_numbers = f"list_transform(v['l'], lambda item: {_with_text_read(item, 'double')})"
    listed = ", ".join(as_json(value).text for value in values)
    items = let(f"if({has_number}, {as_numbers}, v['l'])", l=f"[{listed}]")

    op = "<=" if name == "least" else ">="
    pair = Sql("best", JSON), Sql("later", JSON)
    as_times = f" {op} ".join(times.instant(unwrapped(each).text) for each in pair)
    keeps = f"later IS NULL OR coalesce({as_times}, {comparisons.compare(op, *pair)})"
    return f"list_reduce({items}, lambda best, later: if({keeps}, best, later))"


def _with_constant(editor: Editor, node: Tree) -> Sql:
    """Return an operand's shape, and whether it is a constant. The literal 1.5 is no decimal."""
    shape = editor.shape(node)
    if node["class"] == "PARAMETER":
        return Sql("", shape, editor.variables.get(node["identifier"]))
    if shape.kind in (*TIMES, "null") or not _is_literal(node):
        return Sql("", shape)
    return Sql("", DOUBLE if shape.kind == "decimal" else shape, True)


def _is_literal(node: Tree) -> bool:
    if node.get("function_name") == "-" and len(node["arguments"]) == 1:
        return _is_literal(node["arguments"][0]["expression"])
    return bool(node["class"] == "CONSTANT")


def _with_text_read(value: Sql, kind: str) -> str:
    """Return SQL for JSON in which a string is converted to a kind, or fails."""
    if kind == "double":
        read = translated("number", [_VALUE])
    else:
        read = f"{CANONICAL}(CAST(CAST({read_as(_VALUE, kind).text} AS VARCHAR) AS JSON))"
    return let(f"if(json_type({_VALUE.text}) = 'VARCHAR', {read}, {_VALUE.text})", j=value.text)
