"""Makes a query fail where arithmetic on doubles may round an integer that its answer does not show.

`rounding.py` takes that failure, like a long double in the answer, for a need of exact arithmetic.
"""

from typing import Any

from headrace_dscl.expressions.arithmetic import ON_INTEGERS
from headrace_dscl.expressions.operands import failure
from headrace_services.warehouse import syntax
from headrace_services.warehouse.mixed import pivots
from headrace_services.warehouse.mixed.grouping import has_aggregate
from headrace_services.warehouse.mixed.numbers import MAY_HAVE_ROUNDED, is_long
from headrace_services.warehouse.syntax import Syntax, Tree

_IN_RANGE = '"\x01in range"'
"""A macro that checks a value, which is written only once."""
DEFINE_IN_RANGE = f"""CREATE MACRO {_IN_RANGE}(x) AS list_transform([x], lambda y: CASE
    WHEN (CASE WHEN typeof(y) = 'DOUBLE' AND {is_long("y")} THEN {failure(MAY_HAVE_ROUNDED)} END) = 0
    THEN NULL ELSE y END)[1]"""
_CHECKED = {*ON_INTEGERS, "sum"}
_KEEP_SIZE = "sum", "*", "abs", "round"
"""If one of these has a long operand, so is its result long."""


def are_needed(query: Tree, *, is_shown: bool) -> bool:
    """Return whether a query needs checks. `is_shown` says that its columns are those of the answer."""
    items = query.get("select_list", ()) if is_shown else ()
    filters = [query.get(clause) for clause in ("where_clause", "having", "qualify")]
    names = (node.get("column_names", [""])[0] for node in syntax.nodes([filters, items]))
    used = set(map(str.lower, names))
    calls = [item for item in items if item.get("alias", "\0").lower() not in used]
    shown = set()
    while calls:
        call = calls.pop()
        if call.get("function_name", "").lower() in _KEEP_SIZE:
            shown.add(id(call))
            calls += syntax.arguments_of(call)
    return any(is_checked(node) and id(node) not in shown for node in syntax.nodes(query))


def can_be_added(query: Tree) -> bool:
    """Return False if a query has a TRY, which would hide the failure of a check."""
    return not any(node.get("type") == "OPERATOR_TRY" for node in syntax.nodes(query))


class RangeChecks:
    """Adds the checks to one query, which has not been rewritten yet."""

    def __init__(self, sql: Syntax, query: Tree) -> None:
        self._sql = sql
        keys = [key for select in syntax.nodes(query) for key in _group_keys(select)]
        in_keys = {sql.sql_of_expression(node) for node in syntax.nodes(keys) if is_checked(node)}
        calls = filter(is_checked, syntax.nodes(query) if in_keys else ())
        self._in_keys = [call for call in calls if sql.sql_of_expression(call) in in_keys]
        """These keep their check wherever they are copied, so that they still match a GROUP BY."""
        pivoted = [node["aggregates"] for node in syntax.nodes(query) if "aggregates" in node]
        self._pivoted = [node for node in syntax.nodes(pivoted) if is_checked(node)]
        """A PIVOT takes only one call of an aggregate, so a macro checks these."""

    def add_everywhere(self, tree: Any) -> None:
        """Check each call. This takes no types, and so is much quicker than a walk."""
        if isinstance(tree, list):
            for each in tree:
                self.add_everywhere(each)
        elif isinstance(tree, dict):
            for item in tree.get("select_list", ()):
                is_named = "alias" in item or syntax.has_star(item)
                if not is_named and any(map(is_checked, syntax.nodes(item))):
                    item["alias"] = self._sql.sql_of_expression(item)
            pivots.keep_names(self._sql, tree)
            self.add_everywhere([*tree.values()])
            if is_checked(tree):
                self.add(tree, syntax.arguments_of(tree))

    def add(self, call: Tree, operands: list[Tree]) -> None:
        """Make a call fail if it gives a double, and that or an operand of an operator is long."""
        own = self._sql.sql_of_expression(call)
        if any(call is each for each in self._pivoted) and has_aggregate(call):
            syntax.overwrite(call, self._sql.expression(f"{_IN_RANGE}({own})"))
            return
        operands = list(filter(syntax.names_column, operands)) if len(operands) == 2 else []
        texts = [self._sql.sql_of_expression(_unchecked(node)) for node in (call, *operands)]
        tests = " OR ".join(map(is_long, texts))
        is_in_key = any(call is each for each in self._in_keys)
        refusal = failure(MAY_HAVE_ROUNDED + " in a key" * is_in_key)
        fails = f"CASE WHEN typeof({texts[0]}) = 'DOUBLE' AND ({tests}) THEN {refusal} END"
        syntax.overwrite(
            call, self._sql.expression(f"CASE WHEN ({fails}) = 0 THEN NULL ELSE {own} END")
        )


def _group_keys(select: Tree) -> list[Tree]:
    """Return the keys of a GROUP BY, and the items that those may name or number."""
    keys = select.get("group_expressions", [])
    if not keys and select.get("aggregate_handling") != "FORCE_AGGREGATES":
        return []
    return [*keys, *(item for item in select["select_list"] if not has_aggregate(item))]


def is_checked(node: Tree) -> bool:
    """Return whether a node is arithmetic on columns that it names."""
    is_arithmetic = node.get("function_name", "").lower() in _CHECKED
    return is_arithmetic and syntax.names_column(node) and not syntax.has_star(node)


def _unchecked(tree: Any) -> Any:
    """Return a copy without checks, so that the SQL does not double with each operation."""
    if isinstance(tree, list):
        return list(map(_unchecked, tree))
    if not isinstance(tree, dict):
        return tree
    if tree.get("class") == "CASE":
        inner = tree["case_checks"][0]["when_expr"].get("left", {}).get("case_checks", [{}])
        literal = inner[0].get("then_expr", {}).get("child", {}).get("literal", {})
        if literal.get("text", "").endswith(MAY_HAVE_ROUNDED):
            return _unchecked(tree["else_expr"])
    return {key: _unchecked(value) for key, value in tree.items()}
