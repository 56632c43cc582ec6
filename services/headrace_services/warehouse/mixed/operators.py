"""Rewrites or refuses the operations on mixed values that are no calls: comparisons, above all."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from headrace_dscl.expressions.comparisons import is_code
from headrace_dscl.expressions.operands import (
    NUMBERS,
    TEXTS,
    TIMES,
    Sql,
    as_time,
    canonical,
    unwrapped,
)
from headrace_dscl.expressions.sql import may_misread
from headrace_dscl.shapes import TEXT
from headrace_services.warehouse import syntax
from headrace_services.warehouse.mixed import alternatives, times
from headrace_services.warehouse.mixed.editor import Editor, as_json, key_text, translated
from headrace_services.warehouse.mixed.operand_types import UNKNOWN
from headrace_services.warehouse.mixed.order import order_key
from headrace_services.warehouse.syntax import Tree

_COMPARISONS = {
    "COMPARE_EQUAL": "=", "COMPARE_NOTEQUAL": "<>", "COMPARE_LESSTHAN": "<",
    "COMPARE_GREATERTHAN": ">", "COMPARE_LESSTHANOREQUALTO": "<=",
    "COMPARE_GREATERTHANOREQUALTO": ">=", "COMPARE_NOT_DISTINCT_FROM": "is", "COMPARE_IN": "in",
}  # fmt: skip
_NEGATED = {"COMPARE_DISTINCT_FROM": "is", "COMPARE_NOT_IN": "in"}
_EQUALITIES = "=", "<>", "is", "in"
_FROM_TEXT = "text", "decimal"
"""A cast from JSON to these would keep a string's quotes, or go by way of a double."""
_KEY_KINDS = {"json", "text", "integer", "double", "decimal", "boolean"}
_NO_SCALARS = {"list", "struct", "other"}
_PASSING_ON = {
    "OPERATOR_IS_NULL", "OPERATOR_IS_NOT_NULL", "OPERATOR_NOT", "OPERATOR_TRY", "OPERATOR_UNPACK",
    "CONJUNCTION_AND", "CONJUNCTION_OR", "GROUPING_FUNCTION", "OPERATOR_CAST", "SUBQUERY",
}  # fmt: skip
"""The types of the nodes that are right on JSON as they are."""


def may_compare_kinds(query: Tree, variables: Mapping[str, Any]) -> bool:
    """Return whether a query tests a field for equality with a field, or with a code such as '007'."""
    for node in syntax.nodes(query):
        if (_COMPARISONS | _NEGATED).get(str(node.get("type"))) in _EQUALITIES:
            operands = syntax.operands_of(node)
            fields = sum(map(_is_field, operands))
            constants = (_constant(operand, variables) for operand in operands)
            codes = [c for c in constants if is_code(Sql("", TEXT, c)) and not times.is_time(c)]
            if fields > 1 or (fields and codes):
                return True
    return False


def rewrite(editor: Editor, node: Tree) -> None:
    """Rewrite an expression whose operands have been rewritten."""
    match node["class"], node["type"]:
        case "COMPARISON", _:
            _compare(editor, node, [node["left"], node["right"]])
        case "OPERATOR", "COMPARE_IN" | "COMPARE_NOT_IN":
            _compare(editor, node, node["children"])
        case "OPERATOR", "OPERATOR_COALESCE" | "ARRAY_CONSTRUCTOR":
            alternatives.unify(editor, node.get("children", []))
        case "OPERATOR", "ARRAY_SLICE" if editor.shape(node["children"][0]).kind == "list":
            pass
        case "BETWEEN", _:
            _between(editor, node)
        case "CASE", _:
            results = [check["then_expr"] for check in node["case_checks"]]
            alternatives.unify(editor, [*results, node["else_expr"]])
        case "CAST", _ if editor.is_json(node["child"]) and editor.shape(node).kind in _FROM_TEXT:
            editor.read_as(node["child"], "text")
        case "CAST", _ if editor.is_json(node["child"]) and editor.shape(node).kind in NUMBERS:
            _cast_to_number(editor, node)
        case "SUBQUERY", _ if node["subquery_type"] == "ANY":
            _compare_with_rows(editor, node)
        case _, kind if kind not in _PASSING_ON:
            editor.refuse(kind.lower().replace("_", " "), syntax.operands_of(node))


def _cast_to_number(editor: Editor, cast: Tree) -> None:
    """Cast a JSON string as text. DuckDB would take "007" for no number, as JSON has none such."""
    is_text = f"json_type({editor.operand(cast['child']).text}) = 'VARCHAR'"
    of_text = deepcopy(cast)
    syntax.overwrite(
        of_text["child"], editor.sql.expression(unwrapped(editor.operand(cast["child"])).text)
    )
    editor.replace(
        cast, f"if({is_text}, {editor.operand(of_text).text}, {editor.operand(cast).text})"
    )


def _compare(editor: Editor, node: Tree, operands: list[Tree]) -> None:
    op = (_COMPARISONS | _NEGATED)[node["type"]]
    if not _needs_rewriting(editor, op, operands):
        return
    kinds = {editor.shape(operand).kind for operand in operands}
    has_constant = any(operand["class"] in ("CONSTANT", "PARAMETER") for operand in operands)
    if kinds & _NO_SCALARS:
        texts = [editor.operand(operand) for operand in operands]
        sql = translated(op, [Sql(canonical(text), TEXT) for text in texts])
    elif op == "=" and not has_constant and kinds <= _KEY_KINDS:
        values = [editor.operand(operand) for operand in operands]
        sql = " = ".join(map(key_text, values))
        if _asks_for_numbers(editor, op, operands):
            may_be_equal = " = ".join(map(_loose_key, values))
            sql = f"({may_be_equal} AND ({sql} OR {_comparison(editor, op, operands)}))"
    else:
        sql = _comparison(editor, op, operands)
    editor.replace(node, f"(NOT {sql})" if node["type"] in _NEGATED else sql)


def _loose_key(value: Sql) -> str:
    """Return SQL for a text that "007", 7 and all else share that may be equal. A join hashes it."""
    text = unwrapped(as_json(value)).text
    number = f"coalesce(TRY_CAST({text} AS DOUBLE), TRY_CAST({text} AS BOOLEAN)::DOUBLE)"
    return f"coalesce(CAST({number} + 0 AS VARCHAR), {key_text(value)})"


def _between(editor: Editor, node: Tree) -> None:
    value, lower, upper = node["input"], node["lower"], node["upper"]
    if _needs_rewriting(editor, "between", [value, lower, upper]):
        is_above = _comparison(editor, ">=", [value, lower])
        is_below = _comparison(editor, "<=", [value, upper])
        editor.replace(node, f"({is_above} AND {is_below})")


def _needs_rewriting(editor: Editor, op: str, operands: list[Tree]) -> bool:
    """Return whether a comparison has JSON, or may take "007" for 7.

    Refuse one that would order JSON within a container.
    """
    shapes = [editor.shape(operand) for operand in operands]
    if UNKNOWN in shapes:
        editor.refuse(op, [node for node in operands if editor.shape(node) == UNKNOWN])
        return False
    if op not in _EQUALITIES and {shape.kind for shape in shapes} & _NO_SCALARS:
        editor.refuse(op, operands)
    if any(shape.holds_json for shape in shapes):
        return True
    kinds = {shape.kind for shape in shapes}
    if not kinds <= {*NUMBERS, "text", "boolean", "null"} or _asks_for_numbers(
        editor, op, operands
    ):
        return False
    return may_misread(_values(editor, operands))


def _is_field(node: Tree) -> bool:
    """Return whether an operand is a column, or a member or an item of one."""
    if node["type"] in ("STRUCT_EXTRACT", "ARRAY_EXTRACT"):
        return _is_field(node["children"][0])
    if node.get("syntax_type") == "SINGLE_ARROW":
        return _is_field(node["lhs"])
    return bool(node["class"] == "COLUMN_REF")


def _constant(node: Tree, variables: Mapping[str, Any]) -> Any:
    """Return the value of a variable or of a text literal. For any other operand it is None."""
    if node["class"] == "PARAMETER":
        return variables.get(node["identifier"])
    literal = node.get("literal", {})
    return literal.get("text") if literal.get("kind") == "STRING" else None


def _values(editor: Editor, operands: list[Tree]) -> list[Sql]:
    return [
        editor.operand(node)._replace(constant=_constant(node, editor.variables))
        for node in operands
    ]


def _asks_for_numbers(editor: Editor, op: str, operands: list[Tree]) -> bool:
    """Like `sql.asks_for_numbers`, for the operands in a query."""
    return op not in _EQUALITIES or not all(
        _is_field(editor.original(node))
        or _constant(node, editor.variables) is not None
        or editor.shape(node).kind == "null"
        for node in operands
    )


def _is_time(editor: Editor, node: Tree) -> bool:
    """Return whether an operand is a time, or a constant that spells one."""
    return times.is_time(_constant(node, editor.variables)) or editor.shape(node).kind in TIMES


def _comparison(editor: Editor, op: str, operands: list[Tree]) -> str:
    """Return the SQL of a comparison of scalars, or of JSON."""
    values = _values(editor, operands)
    if any(_is_time(editor, operand) for operand in operands):
        if op != "in":
            return _time_comparison(op, *values)
        tests = (_comparison(editor, "=", [operands[0], option]) for option in operands[1:])
        return f"({' OR '.join(tests)})"
    sql = translated(op, values, _asks_for_numbers(editor, op, operands))
    if op in _EQUALITIES or not {value.kind for value in values} <= TEXTS:
        return sql
    as_times = f" {op} ".join(times.instant(unwrapped(value).text) for value in values)
    return f"coalesce({as_times}, {sql})"


def _time_comparison(op: str, a: Sql, b: Sql) -> str:
    """What is no time is unequal to a time, and neither before nor after it."""
    left, right = (
        as_time(each, "TIMESTAMPTZ", is_try=True).text if each.kind in TEXTS else each.text
        for each in (a, b)
    )
    if op == "is":
        return f"coalesce({left} = {right}, {a.text} IS NULL AND {b.text} IS NULL)"
    if op in ("=", "<>"):
        are_known = f"{a.text} IS NOT NULL AND {b.text} IS NOT NULL"
        return f"coalesce({left} {op} {right}, if({are_known}, {op == '<>'}, NULL))"
    return f"({left} {op} {right})"


def _compare_with_rows(editor: Editor, node: Tree) -> None:
    """Rewrite `x IN (SELECT …)` or `x > ANY (SELECT …)` to compare keys."""
    rows = node["subquery"]
    value = editor.operand(node["child"])
    found = editor.types.outputs_of(rows["node"]).shapes or [UNKNOWN]
    shapes = [value.shape, *found]
    if not any(shape.holds_json for shape in shapes):
        return
    if len(found) > 1 or any(shape.kind in _NO_SCALARS for shape in shapes):
        hint = "compare one column at a time, with exists or a join"
        editor.refuse("a comparison with a subquery", [node["child"]], hint)
        for shape in found:
            editor.refuse_shapes("a comparison", {"this subquery": shape}, hint)
        return
    is_equality = node["comparison_type"] in ("COMPARE_EQUAL", "COMPARE_NOTEQUAL")
    key_of = key_text if is_equality else _sort_key
    editor.replace(node["child"], key_of(value))
    key = editor.sql.expression(key_of(Sql("#1", found[0])))
    rows["node"] = syntax.select([key], syntax.subquery(rows["node"]))


def _sort_key(value: Sql) -> str:
    return order_key(as_json(value))
