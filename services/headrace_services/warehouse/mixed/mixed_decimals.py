"""Rewrites or refuses the calls that would round the decimals among mixed values."""

from collections.abc import Callable

from headrace_dscl.expressions.operands import NUMBERS, TEXTS, let, read_as
from headrace_services.warehouse.mixed.decimal_members import with_numbers_quoted
from headrace_services.warehouse.mixed.editor import Editor
from headrace_services.warehouse.mixed.numbers import EXACT_FUNCTIONS, EXACT_OPERATORS
from headrace_services.warehouse.syntax import Tree

_OF_ITEMS = "list_sum", "list_avg", "list_median"
_EXTRACTS_TEXT = "->>", "json_extract_string", "json_extract_path_text"
_WRITES_JSON = (
    "to_json", "json", "json_quote", "json_object", "json_array", "array_to_json", "row_to_json",
    "json_group_array", "json_group_object",
)  # fmt: skip
"""DuckDB writes each number anew for these, by way of a double."""


def rewrite(
    editor: Editor, call: Tree, name: str, args: list[Tree], has_decimals: Callable[[], bool]
) -> bool:
    """Keep a call exact, if its arguments may have decimals. Return whether it has been replaced."""
    if not any(map(editor.holds_json, args)):
        return False
    if name in EXACT_OPERATORS | EXACT_FUNCTIONS:
        operands = args if name in EXACT_OPERATORS else args[:1]
        kinds = {editor.shape(operand).kind for operand in operands}
        if "json" in kinds and kinds <= {*NUMBERS, *TEXTS, "null"} and has_decimals():
            for operand in operands:
                if editor.shape(operand).kind in TEXTS:
                    editor.replace(operand, read_as(editor.operand(operand), "decimal").text)
    elif name in _OF_ITEMS and has_decimals():
        editor.refuse(f"{name}()", args, "cast its items, as in v::decimal(38, 9)")
    elif name in _WRITES_JSON and has_decimals():
        editor.refuse(f"{name}()", args, "it would round decimals; use v itself, or v::text")
    elif name in _EXTRACTS_TEXT and _is_one_path(editor, args) and has_decimals():
        whole, path = map(editor.operand, args)
        exact = f"json_extract_string({with_numbers_quoted(whole).text}, {path.text})"
        either = r"if(regexp_full_match(v['exact'], '-?\d+\.\d+'), v['exact'], v['plain'])"
        editor.replace(call, let(either, exact=exact, plain=editor.operand(call).text))
        return True
    return False


def _is_one_path(editor: Editor, args: list[Tree]) -> bool:
    """Return whether arguments are JSON and a path that gives one value, and no list of them."""
    if len(args) != 2 or not editor.is_json(args[0]) or args[1]["class"] != "CONSTANT":
        return False
    return "*" not in editor.operand(args[1]).text
