"""Translates an expression's tree into DuckDB SQL.

The translation tracks the `Shape` of every subexpression, because text stays text in a stream.
Where an operation needs a number or a time and is given text, the SQL casts the text. Variables
become query parameters, and the caller supplies the SQL of each column.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple, cast

import msgspec

from headrace_dscl import shapes
from headrace_dscl.expressions import functions, paths, time_sql
from headrace_dscl.expressions.evaluate import NeedsDuckDbError, evaluator, field_of
from headrace_dscl.expressions.tree import Aggregation, Node
from headrace_dscl.shapes import BOOLEAN, DOUBLE, INTEGER, JSON, NULL, OTHER, TEXT, Kind, Shape

SQL_TYPES: dict[str, str] = {
    "boolean": "BOOLEAN", "integer": "BIGINT", "double": "DOUBLE", "text": "VARCHAR",
    "time": "TIMESTAMPTZ", "date": "DATE", "interval": "INTERVAL", "json": "JSON",
}  # fmt: skip
_CAST_SHAPES = {sql: Shape(cast(Kind, kind)) for kind, sql in SQL_TYPES.items()}
_NUMBERS = ("integer", "double", "decimal")
_TIMES = ("time", "date")
_TEXTS = ("text", "json")
_SAME_SHAPE = ("coalesce", "nullif", "least", "greatest")
_INTEGER_ARGUMENT = {"round": 1, "trunc": 1, "lpad": 1, "rpad": 1, "chr": 0, "factorial": 0}
"""The index of the argument that must be a 32-bit integer. DuckDB does not narrow a BIGINT itself."""


class Sql(NamedTuple):
    """A piece of SQL, and the shape of the value that it gives."""

    text: str
    shape: Shape
    constant: bool = False
    """Whether it is a scalar literal or variable, and so the same for every row."""


NOTHING = Sql("NULL", NULL)


def quote(text: str) -> str:
    """Return text as an SQL string. A NUL cannot stand in a literal, so it is concatenated in."""
    parts = ["'" + part.replace("'", "''") + "'" for part in text.split("\0")]
    return parts[0] if len(parts) == 1 else f"({' || chr(0) || '.join(parts)})"


def named(name: str) -> str:
    """Return a quoted identifier, which is valid in DuckDB, SQLite and PostgreSQL."""
    return '"' + name.replace('"', '""') + '"'


def decimal_text(sql: str) -> str:
    """Return SQL for the digits of a decimal, without zeros at the end of its fraction."""
    trimmed = rf"regexp_replace(CAST({sql} AS VARCHAR), '(\.\d*[1-9])0+$|\.0+$', '\1')"
    return rf"regexp_replace({trimmed}, '^(-?)(\.|$)', '\10\2')"


class Translator:
    """Translates the expressions of one query, and collects its parameters.

    `variable` gives a variable's value. `column` gives a bare name's SQL; without it, bare names
    are variables too.
    """

    def __init__(
        self, variable: Callable[[str], Any], column: Callable[[str], Sql] | None = None
    ) -> None:
        self._variable = variable
        self._column = column
        self.parameters: list[Any] = []

    def condition(self, node: Node) -> str:
        """Return the SQL of an expression that is used as a boolean."""
        return read_as(self.translate(node), "boolean").text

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
        if self._column and len(parts := paths.parts_of(node)) > 1:
            return self._path(parts)
        match node.op:
            case "literal":
                return _literal(node.value)
            case "name":
                assert self._column
                return self._column(node.value)
            case "and" | "or":
                joined = f" {node.op.upper()} ".join(map(self.condition, node.args))
                return Sql(f"({joined})", BOOLEAN)
            case "not":
                return Sql(f"(NOT {self.condition(node.args[0])})", BOOLEAN)
            case "=" | "<>" | "<" | "<=" | ">" | ">=" | "is" | "in":
                return self._compare(node)
            case "case":
                tests = [self.condition(test) for test in node.args[:-1:2]]
                *results, last = _unify(
                    [self.translate(arg) for arg in (*node.args[1::2], node.args[-1])]
                )
                arms = " ".join(
                    f"WHEN {t} THEN {r.text}" for t, r in zip(tests, results, strict=True)
                )
                return Sql(f"CASE {arms} ELSE {last.text} END", _common_shape([*results, last]))
            case "call":
                return self._call(node.value, node.args)
            case "aggregate":
                return self._aggregate(node.value, node.args)
        return _operate(node, [self.translate(arg) for arg in node.args], wants_time)

    def _is_variable_path(self, node: Node) -> bool:
        """Whether a node is a variable, or a fixed field or item of a variable."""
        if node.op == "field" or (node.op == "index" and node.args[1].op == "literal"):
            return self._is_variable_path(node.args[0])
        return node.op == "variable" or (node.op == "name" and self._column is None)

    def _path(self, parts: tuple[str, ...]) -> Sql:
        """Return the SQL of a path: for each row, the first of its readings that is not NULL."""
        assert self._column
        readings = (
            reduce(_field, fields, self._column(name) or NOTHING)
            for name, fields in paths.readings(parts)
        )
        found = [sql for sql in readings if sql != NOTHING]
        if len(found) < 2:
            return next(iter(found), NOTHING)
        if len({sql.shape for sql in found}) > 1:
            found = [Sql(f"to_json({sql.text})", JSON) for sql in found]
        return Sql(f"coalesce({', '.join(sql.text for sql in found)})", found[0].shape)

    def _bind(self, value: Any) -> Sql:
        """Add a value to the parameters, and return the SQL that reads it."""
        if value is None:
            return NOTHING
        shape = shapes.shape_of(value)
        scalar = shape.kind not in ("list", "struct", "json")
        self.parameters.append(value if scalar else msgspec.json.encode(value).decode())
        slot = f"${len(self.parameters)}"
        if shape.kind in SQL_TYPES:
            return Sql(f"CAST({slot} AS {SQL_TYPES[shape.kind]})", shape, constant=True)
        structure = msgspec.json.encode(_structure(shape)).decode()
        return Sql(f"from_json(CAST({slot} AS JSON), {quote(structure)})", shape)

    def _compare(self, node: Node) -> Sql:
        wants_time = any(arg.op == "interval" or arg.value == "INTERVAL" for arg in node.args)
        operands = [self.translate(arg, wants_time) for arg in node.args]
        if node.op == "is" and operands[1] == NOTHING:
            return Sql(f"({operands[0].text} IS NULL)", BOOLEAN)
        left, *rest = (
            sql.text for sql in _unify([_unwrap_json(sql) for sql in operands], compared=True)
        )
        operator = "IS NOT DISTINCT FROM" if node.op == "is" else node.op.upper()
        return Sql(f"({left} {operator} ({', '.join(rest)}))", BOOLEAN)

    def _call(self, name: str, nodes: Sequence[Node]) -> Sql:
        args = [self.translate(node, name.startswith(("epoch", "date_part"))) for node in nodes]
        if name in _SAME_SHAPE:
            args = _unify(args)
            return Sql(f"{name}({', '.join(arg.text for arg in args)})", _common_shape(args))
        if name in ("len", "length") and args[0].shape == JSON:
            text = args[0].text
            return Sql(
                f"if(json_type({text}) = 'ARRAY', CAST(json_array_length({text}) AS BIGINT), length({text} ->> '$'))",
                INTEGER,
            )
        texts, gives = _resolve_overload(name, args)
        texts = time_sql.strptime_arguments(name, texts)
        index = _INTEGER_ARGUMENT.get(name)
        if index is not None and index < len(texts):
            texts[index] = f"CAST({texts[index]} AS INTEGER)"
        return Sql(f'"{name}"({", ".join(texts)})', gives)

    def _aggregate(self, call: Aggregation, nodes: Sequence[Node]) -> Sql:
        texts, gives = _resolve_overload(
            call.name, [self.translate(node) for node in nodes[: call.arity]]
        )
        inside = ", ".join(texts)
        if call.distinct:
            inside = f"DISTINCT {inside}"
        if call.order:
            keys = zip(nodes[call.arity :], call.order, strict=False)
            inside += " ORDER BY " + ", ".join(
                f"{self.translate(key).text} {direction}" for key, direction in keys
            )
        where = f" FILTER (WHERE {self.condition(nodes[-1])})" if call.filtered else ""
        return Sql(f'"{call.name}"({inside}){where}', gives)


def read_as(sql: Sql, kind: str) -> Sql:
    """Cast text, JSON or an untyped NULL to a kind. Any other value is returned as it is."""
    if sql.shape.kind not in (*_TEXTS, "null") or kind == sql.shape.kind:
        return sql
    if kind == "list" and sql.shape.kind != "text":
        return Sql(f"CAST({sql.text} AS JSON[])", Shape("list", JSON))
    if kind in _TIMES:
        return _as_time(sql, SQL_TYPES[kind])
    if kind not in SQL_TYPES or kind == "json":
        return sql
    return Sql(
        f"CAST({_unwrap_json(sql).text} AS {SQL_TYPES[kind]})", _CAST_SHAPES[SQL_TYPES[kind]]
    )


def _unwrap_json(sql: Sql) -> Sql:
    """Return a JSON value as text, without the quotes of a string. Other shapes are unchanged."""
    return Sql(f"({sql.text} ->> '$')", TEXT) if sql.shape == JSON else sql


def _literal(value: Any) -> Sql:
    match value:
        case None:
            return NOTHING
        case str():
            return Sql(quote(value), TEXT, constant=True)
        case float():
            return Sql(f"CAST('{value!r}' AS DOUBLE)", DOUBLE, constant=True)
    return Sql(str(value).upper(), BOOLEAN if type(value) is bool else INTEGER, constant=True)


def _structure(shape: Shape) -> Any:
    """Return a shape in the notation of DuckDB's `from_json`."""
    if shape.item:
        return [_structure(shape.item)]
    if shape.fields:
        return {name: _structure(inner) for name, inner in shape.fields}
    return SQL_TYPES.get(shape.kind, '"NULL"')


def _unify(operands: list[Sql], compared: bool = False) -> list[Sql]:
    """Cast operands that must share a type. Text is read as whichever other kind is among them."""
    kinds = {sql.shape.kind for sql in operands} - {"null"}
    if len(kinds) < 2:
        return operands
    if (
        not compared
        and any(sql.constant and sql.shape == TEXT for sql in operands)
        and not kinds & {*_TIMES}
    ):
        # As in coalesce(reading, 'unknown'): each value keeps its own kind.
        return [Sql(f"to_json({sql.text})", JSON) for sql in operands]
    other = kinds - {*_TEXTS}
    if other & {*_NUMBERS}:
        target = "double"
    elif other & {*_TIMES}:
        target = "time"
    else:
        target = min(other, default="text")
    if compared and other == {"integer"}:
        # A double would round a 64-bit id, and a cast to an integer would round a fraction.
        return [Sql(f"CAST({sql.text} AS DECIMAL(38, 18))", DOUBLE) for sql in operands]
    return [read_as(sql, target) for sql in operands]


def _common_shape(operands: Sequence[Sql]) -> Shape:
    """Return the shape of a result that may be any one of the operands."""
    found = {sql.shape for sql in operands} - {NULL}
    if len(found) < 2:
        return next(iter(found), NULL)
    return DOUBLE if {shape.kind for shape in found} <= {*_NUMBERS} else OTHER


def _operate(node: Node, args: list[Sql], wants_time: bool) -> Sql:
    """Return the SQL of an operation whose operands have been translated."""
    match node.op:
        case "field":
            return _field(args[0], node.value)
        case "index":
            return _index(args[0], args[1])
        case "list":
            items = _unify(args)
            return Sql(
                f"[{', '.join(item.text for item in items)}]", Shape("list", _common_shape(items))
            )
        case "struct" if not args:
            return Sql("CAST('{}' AS JSON)", JSON)
        case "struct":
            fields = list(zip(node.value, args, strict=True))
            shape = Shape("struct", fields=tuple((name, arg.shape) for name, arg in fields))
            return Sql(
                "{" + ", ".join(f"{quote(name)}: {arg.text}" for name, arg in fields) + "}", shape
            )
        case "cast" | "try_cast" if node.value in time_sql.TYPES:
            return _as_time(args[0], node.value, is_try=node.op == "try_cast")
        case "cast" | "try_cast":
            operand = args[0] if node.value.endswith(("]", "JSON")) else _unwrap_json(args[0])
            is_decimal = node.value.endswith(("DECIMAL", ")"))
            shape = _CAST_SHAPES.get(node.value, DOUBLE if is_decimal else OTHER)
            return Sql(f"{node.op.upper()}({operand.text} AS {node.value})", shape)
        case "interval":
            return Sql(
                f"(INTERVAL 1 {node.value} * {read_as(args[0], 'double').text})", shapes.INTERVAL
            )
        case "like" | "ilike":
            left, right = (f"CAST({_unwrap_json(arg).text} AS VARCHAR)" for arg in args)
            return Sql(f"({left} {node.op.upper()} {right})", BOOLEAN)
        case "||":
            left, right = (_unwrap_json(arg).text for arg in args)
            return Sql(f"({left} || {right})", args[0].shape if args[0].shape.item else TEXT)
        case "number":
            return read_as(args[0], "double") if args[0] != NOTHING else NOTHING
        case "time":
            return _as_time(args[0], "TIMESTAMPTZ", is_try=bool(node.value))
        case "negate":
            operand = read_as(args[0], "double")
            return Sql(f"(-{_as_bigint(operand)})", operand.shape)
    return _arithmetic(node.op, args[0], args[1], wants_time)


def _as_time(sql: Sql, sql_type: str, *, is_try: bool = False) -> Sql:
    """Read a value as a time or a date, with the reader of times."""
    text = time_sql.cast(sql.text, sql.shape.kind, sql_type, is_try=is_try)
    return Sql(text, shapes.DATE if sql_type == "DATE" else shapes.TIME)


def _arithmetic(op: str, a: Sql, b: Sql, wants_time: bool) -> Sql:
    kinds = {a.shape.kind, b.shape.kind}
    if "null" in kinds and kinds <= {"null", *_NUMBERS}:
        return NOTHING
    if op in "+-" and (kinds & {*_TIMES, "interval"} or (wants_time and kinds <= {*_TEXTS})):
        a, b = read_as(a, "time"), read_as(b, "time")
        kinds = {a.shape.kind, b.shape.kind}
        if kinds in ({"time"}, {"interval"}, {"time", "date"}):
            shape = shapes.INTERVAL
        elif "interval" in kinds:
            shape = shapes.TIME
        else:
            shape = OTHER
        return Sql(f"({a.text} {op} {b.text})", shape)
    a, b = read_as(a, "double"), read_as(b, "double")
    kinds = {a.shape.kind, b.shape.kind}
    shape = INTEGER if kinds == {"integer"} and op not in ("/", "**") else DOUBLE
    return Sql(
        f"({_as_bigint(a)} {op} {_as_bigint(b)})", shapes.INTERVAL if "interval" in kinds else shape
    )


def _as_bigint(sql: Sql) -> str:
    """Cast an integer to 64 bits, as DuckDB would add two small literals in 32."""
    return f"CAST({sql.text} AS BIGINT)" if sql.shape.kind == "integer" else sql.text


def _field(base: Sql, name: str) -> Sql:
    if base.shape.kind == "json":
        return _json_part(base, quote("/" + name.replace("~", "~0").replace("/", "~1")))
    if base.shape.kind == "other":
        return Sql(f"({base.text})[{quote(name)}]", OTHER)
    indexes = {key: index for index, (key, _) in enumerate(base.shape.fields)}
    index = field_of(indexes, name)
    if index is None:
        return NOTHING
    return Sql(f"struct_extract_at({base.text}, {index + 1})", base.shape.fields[index][1])


def _index(base: Sql, index: Sql) -> Sql:
    if base.shape.kind == "null":
        return NOTHING
    if index.shape.kind == "text" and base.shape.kind in ("struct", "json"):
        pointer = f"'/' || replace(replace({index.text}, '~', '~0'), '/', '~1')"
        return _json_part(Sql(f"to_json({base.text})", JSON), pointer)
    base = read_as(base, "list")
    shape = base.shape.item or (TEXT if base.shape == TEXT else OTHER)
    return Sql(f"({base.text})[{index.text}]", shape)


def _json_part(base: Sql, pointer: str) -> Sql:
    return Sql(f"nullif(json_extract({base.text}, {pointer}), CAST('null' AS JSON))", JSON)


def _resolve_overload(name: str, args: list[Sql]) -> tuple[list[str], Shape]:
    """Choose the overload of a function that needs the fewest casts from text.

    Return the SQL of the arguments, cast for that overload, and the shape of the result.
    """

    def cost(index: int, arg: Sql, wanted: str) -> float:
        kind = arg.shape.kind
        if kind == wanted or (kind, wanted) == ("decimal", "double"):
            return 0
        if (
            wanted == "any"
            or kind in ("other", "null")
            or (kind, wanted) in (("integer", "double"), ("date", "time"))
        ):
            return 0.1
        if kind not in _TEXTS:
            return 100
        preference = ["text", "time", "double"]
        if functions.is_aggregate(name):
            preference = ["text", "double", "time"]
        rank = preference.index(wanted) if wanted in preference else 3
        constant_penalty = 4 if arg.constant else 0
        return 1 + index / 100 + constant_penalty + rank

    options = [
        (sum(map(cost, range(len(args)), args, takes, strict=False)), takes, signature.gives)
        for signature in functions.signatures(name)
        if (takes := signature.taking(len(args))) is not None
    ]
    _, takes, gives = min(options, key=lambda option: option[0])
    texts = []
    for arg, wanted in zip(args, takes, strict=True):
        if arg.shape == NULL:
            texts.append(arg.text)
        elif wanted == "any" and "json" not in name:
            texts.append(_unwrap_json(arg).text)
        else:
            texts.append(read_as(arg, wanted).text)
    if gives == "list":
        return texts, Shape("list", TEXT if set(takes) == {"text"} else OTHER)
    return texts, OTHER if gives == "any" else Shape(cast(Kind, gives))
