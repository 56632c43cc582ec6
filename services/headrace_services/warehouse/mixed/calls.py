"""Rewrites or refuses the calls that take mixed values, and rewrites arithmetic on decimals."""

from collections.abc import Callable

from headrace_dscl.errors import InvalidError
from headrace_dscl.expressions import arithmetic, functions
from headrace_dscl.expressions.operands import NUMBERS, Sql, as_text, let
from headrace_dscl.expressions.ordering import VALUE, booleans_as_numbers
from headrace_dscl.shapes import DECIMAL, JSON, OTHER, TEXT
from headrace_engine.rows import time_casts
from headrace_services.stages.aggregates import takes_only_numbers
from headrace_services.warehouse import syntax
from headrace_services.warehouse.mixed import alternatives, mixed_decimals, numbers
from headrace_services.warehouse.mixed.editor import Editor, as_json, translated
from headrace_services.warehouse.mixed.numbers import KEEP_INTEGERS, TOTAL
from headrace_services.warehouse.mixed.order import has_order_key, order_key, with_order_key
from headrace_services.warehouse.syntax import Tree


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


MAPPING = _names("list_transform array_transform list_apply array_apply apply")
FILTERING = _names("list_filter array_filter filter")
_ALTERNATIVES = _names("list_value list_pack array_value ifnull")
_PASSING_ON = MAPPING | FILTERING | _ALTERNATIVES | _names("""
    ->> any_value approx_count_distinct arbitrary array_agg array_cat array_concat array_distinct
    array_extract array_length array_pop_back array_pop_front array_reverse array_slice
    cardinality count entropy first first_value flatten generate_subscripts if lag last last_value
    lead list list_any_value list_cat list_concat list_count list_distinct list_element
    list_extract list_first list_last list_mode list_reverse list_select list_slice list_unique
    list_where list_zip map_entries map_keys map_values mode nth_value row struct_concat
    struct_extract struct_extract_at struct_insert struct_keys struct_pack struct_update
    struct_values typeof unnest
""")  # fmt: skip
"""These move values, count them, or test two of one column for equality. So do those of JSON."""
_AS_IN_EXPRESSIONS = _names("""
    add array_contains array_has array_to_string divide format hash len length list_avg list_contains
    list_has list_median list_product list_stddev_pop list_stddev_samp list_string_agg list_var_pop
    list_var_samp mod multiply nullif printf subtract
""") | {*KEEP_INTEGERS}
_OF_TEXT = _names("|| ~~ !~~ ~~* !~~* ~~~ ^@ concat concat_ws string_agg listagg group_concat")
_OF_NUMBERS = _names("""
    approx_quantile geomean geometric_mean mad median percentile_cont quantile_cont
    reservoir_quantile wavg weighted_avg
""")
_BY_SECOND_ARGUMENT = "arg_min", "arg_max", "argmin", "argmax", "min_by", "max_by"
_QUANTILES = "quantile", "quantile_disc", "percentile_disc"
_SORTING = _names("list_sort array_sort list_reverse_sort array_reverse_sort")
_GRADING = _names("list_grade_up array_grade_up grade_up")
_OF_ITEMS = _SORTING | _GRADING | {"list_min", "list_max", "list_sum"}
ROUNDING = frozenset({*arithmetic.ON_INTEGERS, "sum"})
"""On doubles, these may round what they would give exactly for integers."""


def rewrite(
    editor: Editor, call: Tree, has_exact_doubles: bool, has_decimals: Callable[[], bool]
) -> None:
    """Rewrite a call whose operands have been rewritten.

    With `has_exact_doubles`, a whole double from the data counts as an integer even beside no JSON.
    `has_decimals` tells whether the columns in its arguments may have any.
    """
    name = call["function_name"].lower()
    args = syntax.arguments_of(call)
    orders = call.get("order_bys", {}).get("orders", [])
    keys = [
        each["expression"]
        for each in (*orders, *call.get("orders", ()), *call.get("arg_orders", ()))
    ]
    if _is_within_group(name, args) and orders:
        args.insert(0, keys.pop(0))
    for key in keys:
        if _has_range_offset(call):
            editor.read_as(key, "double")
        editor.make_sort_key(key)
    if name in ROUNDING and (has_exact_doubles or any(map(editor.is_json, args))):
        for arg in filter(editor.is_double_from_data, args):
            editor.replace(arg, as_json(editor.operand(arg)).text)
    for index, arg in enumerate(args):
        if takes_only_numbers(name, index) and editor.is_json(arg):
            editor.replace(arg, booleans_as_numbers(editor.operand(arg)).text)
    if mixed_decimals.rewrite(editor, call, name, args, has_decimals):
        return
    if name in _OF_ITEMS and args:
        editor.read_as(args[0], "list")

    if not any(map(editor.holds_json, args)):
        _on_typed_numbers(editor, call, name, args)
    elif name in time_casts.MACROS:
        editor.refuse("a cast to a time", [arg for arg in args if not editor.is_json(arg)])
    elif name in _PASSING_ON or "json" in name:
        if name in ("lag", "lead"):
            editor.unify(args[::2])
        else:
            alternatives.unify(editor, _alternatives(name, args))
    elif not all(has_order_key(editor.shape(arg)) for arg in args):
        editor.refuse(f"{name}()", args)
    elif not _rewrite_on_json(editor, call, name, args):
        for arg, kind in zip(args, _kinds_taken(name, len(args)), strict=True):
            if kind:
                editor.read_as(arg, kind)
        editor.refuse(f"{name}()", args)


def _is_within_group(name: str, args: list[Tree]) -> bool:
    """Return whether a call has its operand in an ORDER BY, if it has one."""
    if name == "mode":
        return not args
    return name.startswith(("percentile_", "quantile")) and len(args) == 1


def _has_range_offset(call: Tree) -> bool:
    """Return whether a window's frame is a distance from its key, as in `RANGE 5 PRECEDING`."""
    bounds = call.get("start", ""), call.get("end", "")
    return any(bound.startswith("EXPR_") and bound.endswith("_RANGE") for bound in bounds)


def _alternatives(name: str, args: list[Tree]) -> list[Tree]:
    """Return the arguments that DuckDB casts to one type."""
    if name == "if":
        return args[1:]
    return args if name in _ALTERNATIVES else []


def _rewrite_on_json(editor: Editor, call: Tree, name: str, args: list[Tree]) -> bool:
    """Rewrite a call that needs more than a cast of its arguments. Return whether it is one."""
    values = [editor.operand(arg) for arg in args]
    first = values[0]
    are_scalars = all(value.shape == JSON or not value.shape.holds_json for value in values)
    if name in arithmetic.OPERATORS and are_scalars:
        sign = "negate" if name == "-" else "number"
        editor.replace(call, translated(name if len(args) == 2 else sign, values))
    elif name in _AS_IN_EXPRESSIONS:
        functions.check_call(name, len(args))
        editor.replace(call, translated("call", values, name))
    elif name == "contains" and len(args) == 2:  # DuckDB writes `x IN items` so.
        editor.replace(call, _contains(*values))
    elif name == "||" and {value.kind for value in values} <= {"list", "other"}:
        pass  # It joins lists.
    elif name in _OF_ITEMS and first.kind == "list":
        if name not in _SORTING | _GRADING and first.shape.item != JSON:
            return False
        editor.replace(call, _of_items(name, first, values[1:]))
    elif name == "sum" and first.shape == JSON:
        parts = numbers.integers(first), numbers.fractions(first)
        sums = (_called(call, "sum", editor.sql.expression(part)) for part in parts)
        editor.replace(
            call,
            translated(
                TOTAL, [Sql(f"({editor.sql.sql_of_expression(each)})", OTHER) for each in sums]
            ),
        )
    elif name in ("min", "max") and first.shape.holds_json:
        key = editor.sql.expression(order_key(first, name))
        call.update(_called(call, f"arg_{name}", args[0], key, *args[1:]))
    elif name in ("least", "greatest") and are_scalars:
        editor.replace(call, alternatives.extreme(name, values))
    elif name.startswith(_BY_SECOND_ARGUMENT) and len(args) > 1:
        editor.make_sort_key(args[1], name)
    elif name in _QUANTILES and first.shape.holds_json:
        editor.replace(args[0], with_order_key(first))
        keyed = editor.operand(call).text
        if len(args) > 1 and values[1].shape == OTHER:  # A list of fractions.
            editor.replace(call, f"list_transform({keyed}, lambda keyed: keyed.{VALUE})")
        else:
            editor.replace(call, f"{keyed}.{VALUE}")
    else:
        return False
    return True


def _contains(whole: Sql, part: Sql) -> str:
    """Return the SQL that finds an item in a list, or a piece in a text."""
    in_text = f"contains({as_text(whole).text}, {as_text(part).text})"
    if whole.shape == TEXT:
        return in_text
    in_list = translated("call", [whole, part], "list_contains")
    if whole.shape != JSON:
        return in_list
    return f"if(json_type({whole.text}) = 'ARRAY', {in_list}, {in_text})"


def _of_items(name: str, items: Sql, options: list[Sql]) -> str:
    """Return the SQL that sorts a list, or finds its sum or an extreme."""
    item = Sql("item", JSON)
    own = items._replace(text="v['l']")

    def each(sql: str) -> str:
        return f"list_transform({own.text}, lambda item: {sql})"

    if name == "list_sum":
        parts = numbers.integers(item), numbers.fractions(item)
        body = translated(TOTAL, [Sql(f"list_sum({each(part)})", OTHER) for part in parts])
    elif name in ("list_min", "list_max"):
        number = Sql(translated("number", [item]), JSON)
        body = f"({name}({each(with_order_key(number))})).{VALUE}"
    else:
        direction = ["'DESC'"] if "reverse" in name else []
        arguments = [order_key(own), *direction, *(option.text for option in options)]
        body = f"list_grade_up({', '.join(arguments)})"
        if name in _SORTING:
            body = f"list_select({own.text}, {body})"
    return let(body, l=items.text)


def divides_to_whole(query: Tree) -> bool:
    """Return whether a query has `//`, which is rewritten on doubles."""
    return any(node.get("function_name") == "//" for node in syntax.nodes(query))


def _on_typed_numbers(editor: Editor, call: Tree, name: str, args: list[Tree]) -> None:
    kinds = {editor.shape(arg).kind for arg in args} if name == "//" else set()
    if "double" in kinds and kinds <= NUMBERS:
        # DuckDB would keep the fraction, also for integers that are doubles for another row's sake.
        editor.replace(call, translated(name, [editor.operand(arg) for arg in args]))
    else:
        _on_decimals(editor, call, name, args)


def _on_decimals(editor: Editor, call: Tree, name: str, args: list[Tree]) -> None:
    # DuckDB takes the literal 1.5 for a decimal too.
    if not any(syntax.names_column(arg) and editor.shape(arg) == DECIMAL for arg in args):
        return
    values = [editor.operand(arg) for arg in args]
    kinds = {value.kind for value in values}
    if name in ("avg", "mean"):
        parts = [editor.operand(_called(call, function, args[0])) for function in ("sum", "count")]
        editor.replace(call, translated("/", parts))
    elif name == "round" and len(args) == 2 and values[0].kind == "decimal":
        if syntax.names_column(args[1]):
            editor.replace(call, translated("call", values, name))
    elif name in arithmetic.OPERATORS and len(args) == 2 and kinds <= NUMBERS:
        is_exact_already = name in ("+", "-") and "double" not in kinds
        if not is_exact_already:
            # A factor may be a quotient from a subquery, so a product may always be rounded.
            editor.replace(call, translated(name, values, True))


def _called(call: Tree, function: str, *args: Tree) -> Tree:
    """Return a call of another aggregate, with the same FILTER, DISTINCT and OVER."""
    names = {"function_name": function, "qualified_name": {"path": [function]}}
    return call | names | {"arguments": [{"expression": arg} for arg in args]}


def _kinds_taken(function: str, arity: int) -> list[str | None]:
    """Return for each argument of a function the kind to read JSON as, or None if there is none."""
    if function in _OF_TEXT:
        return ["text"] * arity
    if function in _OF_NUMBERS:
        return ["double"] * arity
    try:
        functions.check_call(function, arity)
    except InvalidError:
        return [None] * arity
    overloads = [taken for each in functions.signatures(function) if (taken := each.taking(arity))]
    kinds: list[str | None] = []
    for options in zip(*overloads, strict=True):
        if "any" in options:
            kinds.append(None)
        else:
            kinds.append(next((k for k in ("text", "double", "time") if k in options), options[0]))
    return kinds
