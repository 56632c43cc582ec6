"""Translates an expression's tree into DuckDB SQL.

The translation tracks the `Shape` of every subexpression, because text stays text in a stream.
Where an operation needs a number or a time and is given text, the SQL casts the text. Variables
become query parameters, and the caller supplies the SQL of each column.

This module walks the tree. The SQL of each operation comes from `access`, `alternatives`,
`arithmetic`, `calls` and `comparisons`.
"""

from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import reduce
from typing import Any, cast

import msgspec

from headrace_dscl import decimals, shapes
from headrace_dscl.expressions import (
    access,
    alternatives,
    arithmetic,
    calls,
    comparisons,
    operands,
    ordering,
    paths,
    time_sql,
)
from headrace_dscl.expressions.evaluate import NeedsDuckDbError, evaluator
from headrace_dscl.expressions.tree import Aggregation, Node
from headrace_dscl.shapes import BOOLEAN, DOUBLE, JSON, OTHER, TEXT, Kind, Shape

# This module is the one that other packages import, so it exports these names as its own.
# isort: off
from headrace_dscl.expressions.operands import (
    NOTHING as NOTHING,
    SQL_TYPES as SQL_TYPES,
    Sql as Sql,
    decimal_text as decimal_text,
    quote as quote,
    read_as as read_as,
)
# isort: on

COMPARISONS = ("=", "<>", "<", "<=", ">", ">=", "is", "in")
_CAST_SHAPES = {sql: Shape(cast(Kind, kind)) for kind, sql in SQL_TYPES.items()}
_OPERATOR_FUNCTIONS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "//", "mod": "%"}
_TAKE_ANY_JSON = ("field", "struct", "like", "ilike", "concat_ws", "to_json", "json_object")
"""The operations and functions whose SQL treats a value in JSON exactly as it would a typed one."""

JSON_AS_TEXT = "json_extract_string", "json_extract_path_text", "json_value", "json_pretty"
_WRITES_JSON = (
    "to_json", "array_to_json", "row_to_json", "json", "json_quote", "json_object", "json_array",
    "json_extract", "json_extract_path", "json_insert", "json_replace", "json_set", "json_remove",
    "json_merge_patch", "json_merge_patch_diff", "json_deep_merge", "json_strip_nulls",
    *JSON_AS_TEXT,
)  # fmt: skip


class NeedsSplitError(Exception):
    """No one piece of SQL gives each row what it would get alone. The rows must be split by kind."""


def named(name: str) -> str:
    """Return a quoted identifier, which is valid in DuckDB, SQLite and PostgreSQL."""
    return '"' + name.replace('"', '""') + '"'


def operation_of(node: Node) -> str:
    """Return the operator of a node, or the name of the function that it calls."""
    if node.op != "call":
        return node.op
    name: str = node.value
    return _OPERATOR_FUNCTIONS.get(name, name) if len(node.args) == 2 else name


def writes_json(node: Node) -> bool:
    """Whether a node gives JSON, or its text, with some or all of the values of its operands."""
    if node.op in ("cast", "try_cast"):
        return bool(node.value == "JSON")
    return node.op == "call" and node.value in _WRITES_JSON


def wants_times(node: Node) -> bool:
    """Whether a node expects its operands to be times or intervals."""
    if node.op in COMPARISONS:
        return any(arg.op == "interval" or arg.value == "INTERVAL" for arg in node.args)
    return node.op == "call" and node.value.startswith(("epoch", "date_part"))


def may_round(product: Node) -> bool:
    """Whether a product of decimals may be rounded, as it may if a quotient in it already is."""
    return product.value is True or any(node.op == "/" for node in product.walk())


def asks_for_numbers(comparison: Node) -> bool:
    """Whether a comparison reads any text as a number, as `hour(t) = '07'` does.

    A test of equality does not if it has nothing but fields, variables and text.
    """
    if comparison.value is True or comparison.op not in ("=", "<>", "is", "in"):
        return True
    return not all(map(_is_stored_or_text, comparison.args))


def _is_stored_or_text(node: Node) -> bool:
    if node.op in ("field", "index"):
        return _is_stored_or_text(node.args[0])
    if node.op == "literal":
        return isinstance(node.value, str | None)
    return node.op in ("name", "variable")


class Translator:
    """Translates the expressions of one query, and collects its parameters.

    `variable` gives a variable's value. `column` gives a bare name's SQL; without it, bare names
    are variables too.

    A caller that can split its rows by kind sets `is_speculative`. Then, wherever a row's result
    might depend on the other rows, the translation raises `NeedsSplitError` or the SQL fails.
    """

    def __init__(
        self,
        variable: Callable[[str], Any],
        column: Callable[[str], Sql] | None = None,
        *,
        is_speculative: bool = False,
    ) -> None:
        self._variable = variable
        self._column = column
        self._is_speculative = is_speculative
        self.parameters: list[Any] = []

    def condition(self, node: Node) -> str:
        """Return the SQL of an expression that is used as a boolean."""
        return self.translate(Node("truth", (node,))).text

    def translate(self, node: Node, wants_time: bool = False) -> Sql:
        """Return the SQL of an expression.

        `wants_time` says that a time or an interval is expected. Text minus text then subtracts
        times and not numbers.
        """
        if self._is_variable_path(node):
            try:
                return self._bind(evaluator(node)(self._variable))
            except NeedsDuckDbError:
                pass
        if self._column and (parts := paths.parts_of(node)):
            return self._path(parts)
        match node.op:
            case "literal":
                return _literal(node.value)
            case "and" | "or":
                joined = f" {node.op.upper()} ".join(map(self.condition, node.args))
                return Sql(f"({joined})", BOOLEAN)
            case "not":
                return Sql(f"(NOT {self.condition(node.args[0])})", BOOLEAN)
            case "case":
                return self._case(node.args)
            case "aggregate":
                return self._aggregate(node.value, node.args)
        operands_want_time = wants_times(node)
        args = [self.translate(arg, operands_want_time) for arg in node.args]
        if self._is_speculative and _needs_split(operation_of(node), args):
            raise NeedsSplitError
        is_writing = self._is_speculative and writes_json(node)
        if is_writing and any(arg.shape.holds("decimal") for arg in args):
            raise NeedsSplitError  # Decimals would become plain JSON numbers.
        return self._operate(node, args, wants_time)

    def _is_variable_path(self, node: Node) -> bool:
        """Whether a node is a variable, or a fixed field or item of a variable."""
        if node.op == "field" or (node.op == "index" and node.args[1].op == "literal"):
            return self._is_variable_path(node.args[0])
        return node.op == "variable" or (node.op == "name" and self._column is None)

    def _path(self, parts: tuple[str, ...]) -> Sql:
        """Return the SQL of a path: for each row, the first of its readings that is not NULL."""
        assert self._column
        readings = (
            reduce(access.field, fields, self._column(name) or NOTHING)
            for name, fields in paths.readings(parts)
        )
        found = [sql for sql in readings if sql != NOTHING]
        if len(found) < 2:
            return next(iter(found), NOTHING)
        if len({sql.shape for sql in found}) > 1:
            found = [operands.as_json(sql) for sql in found]
        return Sql(f"coalesce({', '.join(sql.text for sql in found)})", found[0].shape)

    def _bind(self, value: Any) -> Sql:
        """Add a value to the parameters, and return the SQL that reads it."""
        if value is None:
            return NOTHING
        shape = shapes.shape_of(value)
        slot = f"${len(self.parameters) + 1}"
        if shape.kind in ("list", "struct", "json"):
            self.parameters.append(decimals.encode(_with_decimals_as_text(value, shape)).decode())
            text = f"CAST({slot} AS JSON)"
            if shape != JSON:
                structure = msgspec.json.encode(_structure(shape)).decode()
                text = f"from_json({text}, {quote(structure)})"
            return Sql(text, shape)
        self.parameters.append(_with_decimals_as_text(value, shape))
        return Sql(f"CAST({slot} AS {SQL_TYPES[shape.kind]})", shape, value)

    def _unified(self, args: Sequence[Sql]) -> tuple[list[str], Shape]:
        has_json = any(arg.kind == "json" for arg in args)
        if self._is_speculative and has_json and alternatives.intended_kind(args):
            raise NeedsSplitError
        texts, shape = alternatives.unified(args, checks_range=self._is_speculative)
        if (
            self._is_speculative
            and shape.holds_json
            and any(a.shape.holds("decimal") for a in args)
        ):
            raise NeedsSplitError  # Decimals would become plain JSON numbers.
        return texts, shape

    def _case(self, nodes: Sequence[Node]) -> Sql:
        tests = [self.condition(test) for test in nodes[:-1:2]]
        results, shape = self._unified([self.translate(node) for node in (*nodes[1::2], nodes[-1])])
        arms = " ".join(
            f"WHEN {test} THEN {result}" for test, result in zip(tests, results, strict=False)
        )
        return Sql(f"CASE {arms} ELSE {results[-1]} END", shape)

    def _extreme(self, name: str, args: list[Sql]) -> Sql:
        """Return the SQL of `least` or `greatest`. Text beside a number is read as one."""
        if any(arg.kind in operands.NUMBERS for arg in args):
            args = [read_as(arg, "double") if arg.kind == "text" else arg for arg in args]
        if any(arg.kind == "json" or ordering.needs_key(arg.shape) for arg in args):
            return comparisons.extreme(name, [operands.as_json(arg) for arg in args])
        texts, shape = self._unified(args)
        if shape == JSON:
            return comparisons.extreme(name, [Sql(text, JSON) for text in texts])
        return Sql(f"{name}({', '.join(texts)})", shape)

    def _aggregate(self, call: Aggregation, nodes: Sequence[Node]) -> Sql:
        name, texts, gives = calls.aggregate(
            call.name, [self.translate(node) for node in nodes[: call.arity]]
        )
        inside = ", ".join(texts)
        if call.distinct:
            inside = f"DISTINCT {inside}"
        if call.order:
            keys = zip(nodes[call.arity :], call.order, strict=False)
            inside += " ORDER BY " + ", ".join(
                f"{calls.order_key(self.translate(key))} {direction}" for key, direction in keys
            )
        where = f" FILTER (WHERE {self.condition(nodes[-1])})" if call.filtered else ""
        return Sql(f'"{name}"({inside}){where}', gives)

    def _operate(self, node: Node, args: list[Sql], wants_time: bool) -> Sql:
        """Return the SQL of an operation whose operands have been translated."""
        match op := operation_of(node):
            case _ if op in arithmetic.OPERATORS:
                if arithmetic.is_about_times(op, {arg.kind for arg in args}, wants_time):
                    return arithmetic.on_times(op, *args)
                rounds = op == "*" and may_round(node)
                return arithmetic.on_numbers(
                    op, *args, may_round=rounds, checks_range=self._is_speculative
                )
            case "least" | "greatest":
                return self._extreme(op, args)
            case "coalesce":
                texts, shape = self._unified(args)
                return Sql(f"coalesce({', '.join(texts)})", shape)
            case _ if node.op == "call":
                return calls.scalar(op, args)
            case "list":
                texts, shape = self._unified(args)
                return Sql(f"[{', '.join(texts)}]", Shape("list", shape))
            case "read":
                return alternatives.converted(
                    args[0], node.value, checks_range=self._is_speculative
                )
        return _operator(node, args)


def _needs_split(op: str, args: Sequence[Sql]) -> bool:
    """Whether an operation's SQL might give a row another result than if it were typed alone."""
    kinds = {arg.kind for arg in args}
    if op in _TAKE_ANY_JSON or op in ("coalesce", "list") or (op == "is" and NOTHING in args):
        return False
    if op in ("concat", "||") and "text" in kinds:
        return False
    if op in calls.SHOWS_TYPE and any(DOUBLE in (arg.shape, arg.shape.item) for arg in args):
        return True
    if op in ("least", "greatest"):
        # Whether text is read as a number depends on whether the number beside it is NULL.
        varying = {arg.kind for arg in args if not arg.is_constant} - {"null"}
        if len(kinds - {"null"}) > 1 and varying and not kinds <= {*operands.NUMBERS, "null"}:
            return True
    if op in (*COMPARISONS, "least", "greatest", *ordering.OF_ITEMS):
        return any(arg.shape.holds_json for arg in args)
    return any(JSON in (arg.shape, arg.shape.item) for arg in args)


def _operator(node: Node, args: list[Sql]) -> Sql:
    match node.op:
        case "in" if may_misread(args) and not asks_for_numbers(node):
            tests = (comparisons.equals_stored("=", args[0], option) for option in args[1:])
            return Sql(f"({' OR '.join(tests)})", BOOLEAN)
        case "=" | "<>" | "is" if not asks_for_numbers(node):
            return Sql(comparisons.equals_stored(node.op, *args), BOOLEAN)
        case "in":
            return Sql(comparisons.among(args[0], args[1:]), BOOLEAN)
        case op if op in COMPARISONS:
            return Sql(comparisons.compare(op, *args), BOOLEAN)
        case "truth" if args[0].kind == "boolean":
            return args[0]
        case "truth":
            return Sql(f"CAST({operands.unwrapped(args[0]).text} AS BOOLEAN)", BOOLEAN)
        case "field":
            return access.field(args[0], node.value)
        case "index":
            return access.item(*args)
        case "struct":
            return _struct(dict(zip(node.value, args, strict=True)))
        case "cast" | "try_cast":
            return _cast(args[0], node.value, is_try=node.op == "try_cast")
        case "interval":
            amount = args[0] if args[0].kind == "integer" else operands.as_double(args[0])
            return Sql(f"(INTERVAL 1 {node.value} * {amount.text})", shapes.INTERVAL)
        case "||" if calls.are_lists(args):
            return Sql(f"({args[0].text} || {args[1].text})", _joined_shape(args))
        case "like" | "ilike" | "||":
            left, right = (operands.as_text(arg).text for arg in args)
            return Sql(f"({left} {node.op.upper()} {right})", TEXT if node.op == "||" else BOOLEAN)
        case "number" if args[0].kind in operands.CONTAINERS:
            refusal = operands.failure("a list or an object is not a number")
            return Sql(f"CASE WHEN {args[0].text} IS NOT NULL THEN {refusal} END", shapes.INTEGER)
        case "number":
            return read_as(args[0], "double") if args[0] != NOTHING else NOTHING
        case "time":
            return operands.as_time(args[0], "TIMESTAMPTZ", is_try=bool(node.value))
    assert node.op == "negate", node.op
    return arithmetic.negated(args[0])


def may_misread(args: Sequence[Sql]) -> bool:
    """Whether a plain test of the first operand against the others might take "007" for 7."""
    if any(comparisons.are_unlike_fields(args[0], option) for option in args[1:]):
        return True
    return any(map(comparisons.is_code, args)) and any(arg.kind != "text" for arg in args)


def _joined_shape(lists: Sequence[Sql]) -> Shape:
    found = {sql.shape for sql in lists if sql.kind == "list"}
    return found.pop() if len(found) == 1 else Shape("list", OTHER)


def _struct(members: dict[str, Sql]) -> Sql:
    if not members:
        return Sql("CAST('{}' AS JSON)", JSON)
    listed = ", ".join(f"{quote(name)}: {sql.text}" for name, sql in members.items())
    fields = tuple((name, sql.shape) for name, sql in members.items())
    return Sql(f"{{{listed}}}", Shape("struct", fields=fields))


def _cast(operand: Sql, sql_type: str, *, is_try: bool) -> Sql:
    if sql_type in time_sql.TYPES:
        return operands.as_time(operand, sql_type, is_try=is_try)
    if sql_type == "VARCHAR":
        return operands.as_text(operand)
    if operand.kind == "decimal" and sql_type in ("DOUBLE", "JSON"):
        return operands.as_json(operand) if sql_type == "JSON" else operands.as_double(operand)
    if sql_type == "VARCHAR[]" and operand.shape.item == shapes.DECIMAL:
        texts = f"list_transform({operand.text}, lambda item: {decimal_text('item')})"
        return Sql(texts, Shape("list", TEXT))
    if sql_type == "JSON" and operand.kind == "text":  # A user's 1.5E-00 is no tagged decimal.
        operand = Sql(operands.let(operands.untagged("v['t']"), t=operand.text), TEXT)
    function = "TRY_CAST" if is_try else "CAST"
    if not sql_type.endswith(("]", "JSON")):
        operand = operands.unwrapped(operand)
    if not sql_type.startswith("DECIMAL") or sql_type.endswith("]"):
        sql_type = sql_type.replace("DECIMAL[", decimals.SQL_TYPE + "[")
        return Sql(f"{function}({operand.text} AS {sql_type})", _CAST_SHAPES.get(sql_type, OTHER))

    text = operand.text
    if operand.kind == "double":
        exact = decimals.of(operand.constant) if operand.is_constant else None
        text = f"CAST({text} AS VARCHAR)" if exact is None else f"'{exact:f}'"
    if sql_type == "DECIMAL":
        return Sql(f"{function}({text} AS {decimals.SQL_TYPE})", shapes.DECIMAL)
    scale = int(sql_type.rstrip(")").partition(",")[2] or 0)
    shape = Shape("decimal", wide=scale > decimals.PLACES)
    return Sql(f"{function}({text} AS {sql_type})", shape, has_own_scale=True)


def _literal(value: Any) -> Sql:
    match value:
        case None:
            return NOTHING
        case str():
            return Sql(quote(value), TEXT, value)
        case float():
            return Sql(f"CAST('{value!r}' AS DOUBLE)", DOUBLE, value)
    return Sql(str(value).upper(), shapes.shape_of(value), value)


def _structure(shape: Shape) -> Any:
    """Return a shape in the notation of DuckDB's `from_json`."""
    if shape.item:
        return [_structure(shape.item)]
    if shape.fields:
        return {name: _structure(inner) for name, inner in shape.fields}
    return SQL_TYPES.get(shape.kind, '"NULL"')


def _with_decimals_as_text(value: Any, shape: Shape) -> Any:
    """Return a value with text for its decimals, as DuckDB reads a JSON number as a double."""
    if type(value) is Decimal and shape.kind == "decimal":
        return format(value, "f")
    if value and shape.item and shape.item.kind in ("decimal", "list", "struct"):
        return [_with_decimals_as_text(item, shape.item) for item in value]
    if value and shape.fields:
        return {
            name: _with_decimals_as_text(value.get(name), inner) for name, inner in shape.fields
        }
    return value
