"""Rewrites a query so that JSON values and decimals mean in it what they mean in an expression.

A field whose type drifts is a column of JSON, which DuckDB would order and compare as text. Its
VARIANT is no help, as that puts every double above every integer and keeps 7 apart from 7.0. So
each operation on JSON is replaced by what the translator of expressions writes for it, and each sort
key by `mixed_times.order_key`. So is arithmetic on decimals, where DuckDB's own would overflow or
give a double. Operations on other types are left as they are.

The tree is rewritten in place, from the leaves up. DuckDB's binder tells the type of an operand,
when it is given a SELECT of that operand within the same FROM and WITH clauses.
"""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import duckdb

from headrace_dscl.errors import InvalidError
from headrace_dscl.expressions import arithmetic, functions
from headrace_dscl.expressions.operands import NUMBERS, TEXTS, TIMES, as_time, unwrapped
from headrace_dscl.expressions.sql import Sql, Translator, named, read_as
from headrace_dscl.expressions.tree import Node, column
from headrace_dscl.shapes import DECIMAL, JSON, OTHER, TEXT
from headrace_services.stages.aggregates import VALUE
from headrace_services.warehouse import mixed_numbers, mixed_times, syntax
from headrace_services.warehouse.column_types import CANONICAL
from headrace_services.warehouse.mixed_numbers import KEEP_INTEGERS, TOTAL, ExactTranslator
from headrace_services.warehouse.mixed_times import order_key, with_order_key
from headrace_services.warehouse.operand_types import OperandTypes
from headrace_services.warehouse.syntax import Syntax, Tree

_COMPARISONS = {
    "COMPARE_EQUAL": "=", "COMPARE_NOTEQUAL": "<>", "COMPARE_LESSTHAN": "<",
    "COMPARE_GREATERTHAN": ">", "COMPARE_LESSTHANOREQUALTO": "<=",
    "COMPARE_GREATERTHANOREQUALTO": ">=", "COMPARE_NOT_DISTINCT_FROM": "is", "COMPARE_IN": "in",
}  # fmt: skip
_NEGATED = {"COMPARE_DISTINCT_FROM": "is", "COMPARE_NOT_IN": "in"}
_ARITHMETIC = "+", "-", "*", "/", "//", "%", "**"
_OF_TEXT = "||", "~~", "!~~", "~~*", "!~~*", "concat", "concat_ws", "string_agg"
_OF_ITEMS = "list_min", "list_max", "list_sum", "list_avg", "list_sort", "list_reverse_sort"
_FROM_TEXT = "text", "decimal"
"""A cast from JSON to these would keep a string's quotes, or go by way of a double."""
_KEY_KINDS = {"json", "text", "integer", "double", "decimal"}
_BY_SECOND_ARGUMENT = "arg_min", "arg_max", "argmin", "argmax", "min_by", "max_by"


class MixedValues:
    """Rewrites one query, whose streams and views have been defined."""

    def __init__(
        self, db: duckdb.DuckDBPyConnection, variables: Mapping[str, Any], has_long_integers: bool
    ) -> None:
        """Arithmetic on JSON gives doubles, unless `has_long_integers` says that they would round."""
        self._variables = variables
        self._has_long_integers = has_long_integers
        self._sql = Syntax(db)
        self._types = OperandTypes(db, variables)
        self._tables: set[str] = set()

    def rewrite(self, query: Tree) -> None:
        self._tables = {name.lower() for name in syntax.table_names(query)}
        self._query(query)

    # The walk.

    def _query(self, query: Tree) -> None:
        with self._types.scope() as scope:
            for cte in syntax.ctes_of(query):
                self._query(cte["value"]["query_node"])
                scope.ctes.append(cte)
            if query["type"] == "SELECT_NODE":
                self._table(query["from_table"])
                scope.enter(query)
                self._select_list(query.get("select_list", []))
                for clause in "where_clause", "group_expressions", "having", "qualify":
                    self._visit(query.get(clause))
            elif query["type"] == "RECURSIVE_CTE_NODE":
                self._query(query["left"])
                scope.define(query["cte_name"], query["left"], query.get("aliases", []))
                self._query(query["right"])
            else:
                self._visit(query.get("children"))
            for modifier in query.get("modifiers", ()):
                self._visit(modifier.get("distinct_on_targets"))
            self._order_query(query)

    def _table(self, table: Tree) -> None:
        if table["type"] == "JOIN":
            self._table(table["left"])
            with self._types.scope(table["left"]):
                self._table(table["right"])
            with self._types.scope(syntax.cross_join(table["left"], table["right"])):
                self._visit(table.get("condition"))
        elif table["type"] == "PIVOT":
            self._table(table["source"])
            with self._types.scope(table["source"]):
                self._visit(table.get("aggregates"))
        else:
            self._visit([*table.values()])

    def _select_list(self, items: list[Tree]) -> None:
        """Rewrite the items of a SELECT, each of which keeps the name that it would have had."""
        items[:] = [each for item in items for each in self._expanded(item)]
        for item in items:
            before = deepcopy(item)
            self._visit(item)
            if item != before and "alias" not in item and not syntax.has_star(item):
                parts = before.get("column_names")
                item["alias"] = parts[-1] if parts else self._sql.sql_of_expression(before)

    def _expanded(self, item: Tree) -> list[Tree]:
        """Turn an item such as `max(COLUMNS(*))` into one for each column, if any of them is JSON."""
        stars = _stars(item)
        if not syntax.has_star(item) or len(stars) != 1 or stars[0] is item or "alias" in item:
            return [item]
        is_unpacked = any(node.get("type") == "OPERATOR_UNPACK" for node in syntax.nodes(item))
        if is_unpacked or not stars[0]["columns"] or "replace_list" in stars[0]:
            return [item]
        columns = self._types.expansion(stars[0])
        if JSON not in columns.shapes:
            return [item]
        items = []
        for name in columns.names:
            items.append(deepcopy(item) | {"alias": name})
            self._wrap(_stars(items[-1])[0], named(name))
        return items

    def _visit(self, node: Any, is_extracted_from: bool = False) -> None:
        if isinstance(node, list):
            for each in node:
                self._visit(each)
        elif isinstance(node, dict) and syntax.is_query(node):
            self._query(node)
        elif isinstance(node, dict):
            base = self._extracts_from(node)
            for inner in node.values():
                for each in inner if isinstance(inner, list) else [inner]:
                    self._visit(each, each is base)
            if base is None:
                self._operation(node)
            elif not is_extracted_from and self._is_json(node):
                self._wrap(node, f"{CANONICAL}({self._operand(node).text})")

    def _extracts_from(self, node: Tree) -> Tree | None:
        """If a node takes a member or an item, return what it takes that from."""
        if node.get("type") in ("STRUCT_EXTRACT", "ARRAY_EXTRACT"):
            return node["children"][0]  # type: ignore[no-any-return]
        if node.get("syntax_type") == "SINGLE_ARROW":
            return node["lhs"]  # type: ignore[no-any-return]
        if node.get("function_name") == "json_extract":
            return node
        parts = node.get("column_names", ())
        is_qualified = bool(parts) and parts[0].lower() in self._tables
        return node if len(parts) > (2 if is_qualified else 1) else None

    # Operands.

    def _is_json(self, node: Tree) -> bool:
        return self._types.shape(node) == JSON

    def _kind(self, node: Tree) -> str:
        return self._types.shape(node).kind

    def _is_decimal(self, node: Tree) -> bool:
        """Return whether an operand is a decimal from the data. DuckDB takes 1.5 for one too."""
        is_data = any("column_names" in inner for inner in syntax.nodes(node))
        return is_data and self._types.shape(node) == DECIMAL

    def _is_time(self, node: Tree) -> bool:
        """Return whether an operand is a time, or a constant that spells one."""
        constant = node.get("literal", {}).get("text")
        if node["class"] == "PARAMETER":
            constant = self._variables.get(node["identifier"])
        return mixed_times.is_time(constant) or self._kind(node) in TIMES

    def _operand(self, node: Tree) -> Sql:
        return Sql(f"({self._sql.sql_of_expression(node)})", self._types.shape(node))

    def _wrap(self, node: Tree, sql: str) -> None:
        syntax.overwrite(node, self._sql.expression(sql))

    def _translated(self, op: str, operands: Sequence[Tree], value: object = None) -> str:
        """Return the SQL that an expression has for an operation."""
        known = [self._operand(operand) for operand in operands]
        translating = ExactTranslator if self._has_long_integers else Translator
        translator = translating(lambda name: None, lambda name: known[int(name)])
        args = tuple(column(str(index)) for index in range(len(known)))
        return translator.translate(Node(op, args, value)).text

    def _as_sort_key(self, node: Tree, function: str = "") -> None:
        if self._is_json(node):
            self._wrap(node, order_key(self._operand(node), function))

    def _as_kind(self, node: Tree, kind: str) -> None:
        if self._is_json(node):
            self._wrap(node, read_as(self._operand(node), kind).text)

    # Operations.

    def _operation(self, node: Tree) -> None:
        match node.get("class"):
            case "COMPARISON":
                self._compare(node, [node["left"], node["right"]])
            case "OPERATOR" if node["type"] == "OPERATOR_COALESCE":
                self._unify(node["children"])
            case "OPERATOR" if node["type"] in _COMPARISONS | _NEGATED:
                self._compare(node, node["children"])
            case "BETWEEN" if any(self._is_json(node[key]) for key in ("input", "lower", "upper")):
                lower = self._comparison(">=", [node["input"], node["lower"]])
                upper = self._comparison("<=", [node["input"], node["upper"]])
                self._wrap(node, f"({lower} AND {upper})")
            case "CASE":
                results = [check["then_expr"] for check in node["case_checks"]]
                self._unify([*results, node["else_expr"]])
            case "CAST" if self._is_json(node["child"]) and self._kind(node) in _FROM_TEXT:
                self._as_kind(node["child"], "text")
            case "SUBQUERY" if node["subquery_type"] == "ANY":
                self._compare_with_rows(node)
            case "FUNCTION" | "WINDOW":
                self._call(node)

    def _compare(self, node: Tree, operands: list[Tree]) -> None:
        kinds = {self._types.shape(operand).kind for operand in operands}
        op = (_COMPARISONS | _NEGATED)[node["type"]]
        if "json" not in kinds or "other" in kinds:
            return
        has_constant = any(operand["class"] in ("CONSTANT", "PARAMETER") for operand in operands)
        if op == "=" and not has_constant and kinds <= _KEY_KINDS:
            sql = " = ".join(_key_text(self._operand(operand)) for operand in operands)
        else:
            sql = self._comparison(op, operands)
        self._wrap(node, f"(NOT {sql})" if node["type"] in _NEGATED else sql)

    def _comparison(self, op: str, operands: list[Tree]) -> str:
        """Return the SQL of a comparison. What is no time is neither before nor after a time."""
        if not any(map(self._is_time, operands)):
            sql = self._translated(op, operands)
            if op in ("=", "<>", "is", "in") or not {*map(self._kind, operands)} <= TEXTS:
                return sql
            left, right = (mixed_times.instant(unwrapped(self._operand(o)).text) for o in operands)
            return f"coalesce({left} {op} {right}, {sql})"
        if op == "in":
            tests = (self._comparison("=", [operands[0], option]) for option in operands[1:])
            return f"({' OR '.join(tests)})"
        a, b = map(self._operand, operands)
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

    def _compare_with_rows(self, node: Tree) -> None:
        """Rewrite `x IN (SELECT …)` or `x > ANY (SELECT …)` to compare keys."""
        rows = node["subquery"]
        found = self._types.shapes_of_query(rows["node"])
        if len(found) != 1 or JSON not in (found[0], self._types.shape(node["child"])):
            return
        is_equality = node["comparison_type"] in ("COMPARE_EQUAL", "COMPARE_NOTEQUAL")
        key_of = _key_text if is_equality else _sort_key
        self._wrap(node["child"], key_of(self._operand(node["child"])))
        key = self._sql.expression(key_of(Sql("#1", found[0])))
        rows["node"] = syntax.select([key], syntax.subquery(rows["node"]))

    def _unify(self, results: list[Tree]) -> None:
        """Make text JSON if it stands in for JSON, as in `coalesce(reading, 'none')`."""
        if any(map(self._is_json, results)):
            for result in results:
                if self._types.shape(result) == TEXT:
                    self._wrap(result, _as_json(self._operand(result)).text)

    def _call(self, node: Tree) -> None:
        orders = node.get("order_bys", {}).get("orders", ())
        for order in *orders, *node.get("orders", ()), *node.get("arg_orders", ()):
            self._as_sort_key(order["expression"])
        name = node["function_name"].lower()
        args = [argument["expression"] for argument in node.get("arguments", ())]
        if not any(self._types.shape(arg).holds_json for arg in args):
            self._call_on_decimals(node, name, args)
            return
        if name in _OF_ITEMS:
            self._wrap(node, self._translated("call", args, name))
        elif not any(map(self._is_json, args)):
            return
        elif name in _ARITHMETIC:
            self._wrap(node, self._translated(name if len(args) == 2 else _sign(name), args))
        elif self._has_long_integers and name in KEEP_INTEGERS and len(args) == 1:
            self._wrap(node, self._translated("call", args, name))
        elif self._has_long_integers and name == "sum":
            value = self._operand(args[0])
            parts = mixed_numbers.integers(value), mixed_numbers.fractions(value)
            sums = [_called(node, "sum", self._sql.expression(part)) for part in parts]
            self._wrap(node, self._translated(TOTAL, sums))
        elif name in ("min", "max"):
            key = self._sql.expression(order_key(self._operand(args[0]), name))
            node["arguments"].insert(1, {"expression": key})
            node["function_name"] = f"arg_{name}"
            node["qualified_name"] = {"path": [f"arg_{name}"]}
        elif name in ("least", "greatest"):
            keys = (with_order_key(_as_json(self._operand(arg))) for arg in args)
            self._wrap(node, f"({name}({', '.join(keys)})).{VALUE}")
        elif name.startswith(_BY_SECOND_ARGUMENT):
            self._as_sort_key(args[1], name)
        elif name in ("quantile", "quantile_disc"):
            self._pick_by_order(node, args)
        else:
            for arg, kind in zip(args, _kinds_taken(name, len(args)), strict=True):
                if kind:
                    self._as_kind(arg, kind)

    def _call_on_decimals(self, node: Tree, name: str, args: list[Tree]) -> None:
        if not any(map(self._is_decimal, args)):
            return
        kinds = {self._kind(arg) for arg in args}
        if name in ("avg", "mean"):
            parts = [_called(node, function, args[0]) for function in ("sum", "count")]
            self._wrap(node, self._translated("/", parts))
        elif name == "round" and len(args) == 2 and self._kind(args[0]) == "decimal":
            if any("column_names" in inner for inner in syntax.nodes(args[1])):
                self._wrap(node, self._translated("call", args, name))
        elif name in arithmetic.OPERATORS and len(args) == 2 and kinds <= NUMBERS:
            is_exact_already = name in ("+", "-") and "double" not in kinds
            if not is_exact_already:
                # A factor may be a quotient from a subquery, so a product may always be rounded.
                self._wrap(node, self._translated(name, args, True))

    def _pick_by_order(self, call: Tree, args: list[Tree]) -> None:
        self._wrap(args[0], with_order_key(self._operand(args[0])))
        keyed = self._operand(call).text
        if len(args) > 1 and self._types.shape(args[1]) == OTHER:  # A list of fractions.
            self._wrap(call, f"list_transform({keyed}, lambda keyed: keyed.{VALUE})")
        else:
            self._wrap(call, f"{keyed}.{VALUE}")

    # ORDER BY.

    def _order_query(self, query: Tree) -> None:
        """Rewrite a query's ORDER BY, whose keys may name or number the query's own columns."""
        modifiers = query.get("modifiers", [])
        orders = next((each["orders"] for each in modifiers if "orders" in each), None)
        if not orders:
            return
        outputs = self._types.outputs(query)
        if orders[0]["expression"].get("class") == "STAR" and JSON in outputs.shapes:
            numbers = range(1, len(outputs.shapes) + 1)
            orders[:] = [orders[0] | {"expression": self._sql.expression(f"{n}")} for n in numbers]
        keys = [order["expression"] for order in orders]
        indices = [outputs.index_of(key) for key in keys]
        items = query.get("select_list", [])
        if items and not syntax.has_star(items):
            sources = [f"({self._sql.sql_of_expression(item)})" for item in items]
        elif JSON in outputs.shapes and None not in indices and not _is_distinct_on(query):
            _move_order_outside(query)
            sources = [f"#{n + 1}" for n in range(len(outputs.shapes))]
        else:
            sources = [named(name) for name in outputs.names]
        for order, index in zip(orders, indices, strict=True):
            key = order["expression"]
            if index is None:
                self._visit(key)
            elif outputs.shapes[index] == JSON:
                self._wrap(key, sources[index])
            else:
                continue
            if index is not None or self._is_json(key):
                self._sort_by_key(query, order)

    def _sort_by_key(self, query: Tree, order: Tree) -> None:
        """Make an item of a query's ORDER BY, whose value is JSON, sort by that value's key."""
        key = order["expression"]
        value = self._sql.sql_of_expression(key)
        self._wrap(key, order_key(Sql(f"({value})", JSON)))
        is_group_by_all = query.get("aggregate_handling") == "FORCE_AGGREGATES"
        if is_group_by_all and not self._types.outputs(query, [order]).names:
            # GROUP BY ALL sorts by a group's value, but not by an expression of it.
            self._wrap(key, order_key(Sql(f"any_value({value})", JSON)))


def _stars(expression: Tree) -> list[Tree]:
    return [node for node in syntax.nodes(expression) if node.get("class") == "STAR"]


def _called(call: Tree, function: str, argument: Tree) -> Tree:
    """Return a call of another aggregate, with the same FILTER, DISTINCT and OVER."""
    names = {"function_name": function, "qualified_name": {"path": [function]}}
    return call | names | {"arguments": [{"expression": argument}]}


def _sign(operator: str) -> str:
    return "negate" if operator == "-" else "number"


def _as_json(value: Sql) -> Sql:
    return value if value.shape == JSON else Sql(f"{CANONICAL}(to_json({value.text}))", JSON)


def _key_text(value: Sql) -> str:
    """Return SQL for a text that equal values share. Unlike a comparison, a join can hash that."""
    return unwrapped(Sql(mixed_times.in_utc(_as_json(value).text), JSON)).text


def _sort_key(value: Sql) -> str:
    return order_key(_as_json(value))


def _kinds_taken(function: str, arity: int) -> list[str | None]:
    """Return for each argument of a function the kind to read JSON as, or None to leave it."""
    if function in _OF_TEXT:
        return ["text"] * arity
    try:
        functions.check_call(function, arity)
    except InvalidError:
        return [None] * arity
    overloads = [taken for each in functions.signatures(function) if (taken := each.taking(arity))]
    kinds: list[str | None] = []
    for options in zip(*overloads, strict=True):
        if "json" in function or "any" in options:
            kinds.append(None)
        else:
            kinds.append(next((k for k in ("text", "double", "time") if k in options), options[0]))
    return kinds


def _is_distinct_on(query: Tree) -> bool:
    return any("distinct_on_targets" in modifier for modifier in query["modifiers"])


def _move_order_outside(query: Tree) -> None:
    """Turn `query ORDER BY … LIMIT …` into `SELECT * FROM (query) ORDER BY … LIMIT …`."""
    inside = [each for each in query["modifiers"] if each["type"] == "DISTINCT_MODIFIER"]
    outside = [each for each in query["modifiers"] if each not in inside]
    inner = query | {"modifiers": inside, "cte_map": {}}
    outer = syntax.select([syntax.star()], syntax.subquery(inner))
    syntax.overwrite(query, outer | {"modifiers": outside, "cte_map": query["cte_map"]})
