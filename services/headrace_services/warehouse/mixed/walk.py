"""The walk over a query's tree, which rewrites it in place from the leaves up."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import duckdb

from headrace_dscl.expressions.sql import named
from headrace_services.warehouse import syntax
from headrace_services.warehouse.mixed import calls, clauses, grouping, operators, pivots
from headrace_services.warehouse.mixed.decimal_members import IsDecimal, MayHaveDecimals, decimal_at
from headrace_services.warehouse.mixed.editor import Editor
from headrace_services.warehouse.mixed.numbers import CANONICAL, CANONICAL_VALUE
from headrace_services.warehouse.mixed.operand_types import UNKNOWN, makes_json
from headrace_services.warehouse.mixed.range_checks import RangeChecks, is_checked
from headrace_services.warehouse.syntax import Tree


class MixedValues:
    """Rewrites one query, whose streams and views have been defined."""

    def __init__(
        self,
        db: duckdb.DuckDBPyConnection,
        variables: Mapping[str, Any],
        is_decimal: IsDecimal,
        may_have_decimals: MayHaveDecimals,
        has_exact_doubles: bool,
        checks: RangeChecks | None = None,
    ) -> None:
        """With `has_exact_doubles`, arithmetic takes the whole numbers among doubles as integers.

        With `checks`, it fails where that would make a difference.
        """
        self._db = db
        self._checks = checks
        self._has_exact_doubles = has_exact_doubles
        self._is_decimal = is_decimal
        self._may_have_decimals = may_have_decimals
        self._editor = Editor(db, variables)
        self._types = self._editor.types
        self._tables: set[str] = set()
        self._uses_json = False

    def rewrite(self, query: Tree, uses_json: bool) -> None:
        """Rewrite a query, or raise `InvalidError`."""
        self._tables = {name.lower() for name in syntax.table_names(query)}
        self._uses_json = uses_json
        self._query(query)
        # If the query cannot be bound as a whole either, running it gives the better message.
        if uses_json and self._editor.doubts and self._types.outputs_of(query).names:
            raise self._editor.doubts[0]

    def _query(self, query: Tree) -> None:
        with self._types.scope() as scope:
            for cte in syntax.ctes_of(query):
                self._query(cte["value"]["query_node"])
                scope.ctes.append(cte)
            if query["type"] == "SELECT_NODE":
                self._table(query["from_table"], query)
                scope.enter(query)
                items = query.get("select_list", [])
                items[:] = [each for item in items for each in self._expanded(item, query)]
                if self._uses_json:
                    grouping.in_select(self._editor, query)
                self._select_list(items)
                for clause in "where_clause", "group_expressions", "having", "qualify":
                    self._visit(query.get(clause))
            elif query["type"] == "RECURSIVE_CTE_NODE":
                self._query(query["left"])
                scope.define(query["cte_name"], query["left"], query.get("aliases", []))
                self._query(query["right"])
                grouping.in_set_operation(self._editor, query)
            else:
                self._visit(query.get("children"))
                clauses.check_set_operation(self._editor, query)
                grouping.in_set_operation(self._editor, query)
            for modifier in query.get("modifiers", ()):
                self._visit(modifier.get("distinct_on_targets"))
            clauses.order_by(self._editor, query, self._visit)

    def _table(self, table: Tree, select: Tree) -> None:
        if table["type"] == "JOIN":
            self._table(table["left"], select)
            with self._types.scope(table["left"]):
                self._table(table["right"], select)
            if syntax.joins_by_names(table):
                clauses.join_by_names(self._editor, select, table)
            with self._types.scope(syntax.cross_join(table["left"], table["right"])):
                self._visit([table.get("condition"), table.get("ranking_expression")])
                if "ranking_expression" in table:
                    self._editor.refuse("nearest", [table["ranking_expression"]])
        elif table["type"] == "PIVOT":
            self._table(table["source"], select)
            with self._types.scope(table["source"]):
                pivots.keep_names(self._editor.sql, table)
                for item in table.get("aggregates", ()):
                    before = deepcopy(item)
                    self._visit(item)
                    if item != before and pivots.has_one_aggregate(before):
                        pivots.make_one_aggregate(self._db, item)
                for pivot in table.get("pivots", ()):
                    for expression in pivot.get("pivot_expressions", ()):
                        self._visit(expression)
                        self._editor.read_as(expression, "text")
        else:
            self._visit([*table.values()])
            if table.get("show_type") == "SUMMARY":
                clauses.summarize(self._editor, table)

    def _select_list(self, items: list[Tree]) -> None:
        """Rewrite the items of a SELECT, each of which keeps the name that it would have had."""
        for item in items:
            before = deepcopy(item)
            self._visit(item)
            if item != before and "alias" not in item and not syntax.has_star(item):
                parts = before.get("column_names")
                item["alias"] = parts[-1] if parts else self._editor.sql.sql_of_expression(before)

    def _expanded(self, item: Tree, select: Tree) -> list[Tree]:
        """Turn an item such as `max(COLUMNS(*))` into one for each column, if any holds JSON."""
        stars = _stars(item)
        if not syntax.has_star(item) or len(stars) != 1 or "alias" in item:
            return [item]
        if stars[0] is item and not grouping.is_by_items(select):
            return [item]
        is_unpacked = any(node.get("type") == "OPERATOR_UNPACK" for node in syntax.nodes(item))
        if is_unpacked or not stars[0]["columns"] or "replace_list" in stars[0]:
            return [item]
        columns = self._types.expansion(stars[0])
        if not any(shape.holds_json for shape in columns.shapes):
            return [item]
        items = []
        for name in columns.names:
            items.append(deepcopy(item) | {"alias": name})
            self._editor.replace(_stars(items[-1])[0], named(name))
        return items

    def _visit(self, node: Any, is_extracted_from: bool = False) -> None:
        if isinstance(node, list):
            for each in node:
                self._visit(each)
        elif isinstance(node, dict) and syntax.is_query(node):
            self._query(node)
        elif isinstance(node, dict) and "class" in node:
            self._expression(node, is_extracted_from)
        elif isinstance(node, dict):
            self._visit([*node.values()])

    def _expression(self, node: Tree, is_extracted_from: bool) -> None:
        editor = self._editor
        if node["class"] in ("STAR", "TYPE"):
            self._visit(node.get("replace_list"))
            return
        is_call = node["class"] in ("FUNCTION", "WINDOW")
        if is_call:
            self._take_receiver(node)
            if self._call_with_lambda(node):
                return
        # These are taken before the rewriting of operands adds names of its own.
        names = [*_names_in(syntax.arguments_of(node))] if is_call else []
        base = self._extracts_from(node)
        if base is not None and not is_extracted_from and self._read_decimal(node):
            return
        for inner in node.values():
            for each in inner if isinstance(inner, list) else [inner]:
                self._visit(each, each is base)
        if base is not None:
            if not is_extracted_from and editor.is_json(node):
                # A part of a stored value is canonical already, but the query may have made this one.
                macro = CANONICAL_VALUE if makes_json([node]) else CANONICAL
                editor.replace(node, f"{macro}({editor.operand(node).text})")
        elif is_call:
            grouping.in_call(editor, node)
            args = syntax.arguments_of(node)
            checks = self._checks if self._checks and is_checked(node) else None
            may_round = checks and any(map(editor.is_double_from_data, args))
            has_decimals = partial(any, map(self._may_have_decimals, names))
            calls.rewrite(editor, node, self._has_exact_doubles, has_decimals)
            if checks and may_round and not editor.is_json(node):
                checks.add(node, args)
        else:
            operators.rewrite(editor, node)

    def _read_decimal(self, node: Tree) -> bool:
        """If a node is the path of a decimal within JSON, rewrite it and return True."""
        parts = _path_of(node)
        start = 1 if parts and parts[0].lower() in self._tables else 0
        # A table may have the name of a column, so the first part may be either.
        for first in range(start, -1, -1):
            path = parts[first:]
            if len(path) > 1 and self._is_decimal(".".join(path)) and self._editor.is_json(node):
                column = self._editor.sql.expression(".".join(map(named, parts[: first + 1])))
                self._editor.replace(node, decimal_at(self._editor.operand(column), path[1:]).text)
                return True
        return False

    def _take_receiver(self, call: Tree) -> None:
        """Turn `v.f(x)` into `f(v, x)`, if `v` is a column and no schema."""
        *path, name = call.get("qualified_name", {}).get("path", [""])
        if not path:
            return
        receiver = self._editor.sql.expression(".".join(map(named, path)))
        if self._editor.shape(receiver) != UNKNOWN:
            call["arguments"] = [{"expression": receiver}, *call.get("arguments", ())]
            call["qualified_name"] = {"path": [name]}
            call.pop("schema", None)
            call.pop("catalog", None)

    def _call_with_lambda(self, call: Tree) -> bool:
        """If a call applies a lambda to the items of a list, rewrite it and return True."""
        args = syntax.arguments_of(call)
        if len(args) < 2 or args[1].get("syntax_type") != "LAMBDA_KEYWORD":
            return False
        items, function, *others = args
        self._visit([items, *others])
        self._editor.read_as(items, "list")
        name = call["function_name"].lower()
        is_per_item = name in calls.MAPPING | calls.FILTERING
        with self._types.lambda_over(items, function, 1 if is_per_item else 2):
            self._visit(function["expr"])
            if not is_per_item:  # The type of what it accumulates is not known.
                self._editor.refuse(f"{name}()", [items, *others, function["expr"]])
        return True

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


def _path_of(node: Tree) -> list[str]:
    """Return the names in a path such as `s.after.amount` or `after['amount']`, or else none."""
    if node.get("type") not in ("STRUCT_EXTRACT", "ARRAY_EXTRACT"):
        return list(node.get("column_names", ()))
    outer, key = node["children"]
    literal = key.get("literal", {})
    path = _path_of(outer)
    return [*path, literal["text"]] if path and literal.get("kind") == "STRING" else []


def _names_in(expressions: list[Tree]) -> Iterator[list[str]]:
    """Yield the parts of each name of a column or a member. A star or a position has none."""
    for node in syntax.nodes(expressions):
        if "column_names" in node or node.get("class") in ("STAR", "POSITIONAL_REFERENCE"):
            yield node.get("column_names", [])


def _stars(expression: Tree) -> list[Tree]:
    return [node for node in syntax.nodes(expression) if node.get("class") == "STAR"]
