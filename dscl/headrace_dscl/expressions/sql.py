"""Tree to DuckDB SQL.

The translation follows shapes, because text stays text in a stream: where an operation needs a
number or a time and is given text, the SQL reads it from the text. Variables become parameters,
and columns go by the names that the caller gives them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import msgspec

from headrace_dscl import shapes
from headrace_dscl.durations import EPOCH_S, EPOCH_UNITS
from headrace_dscl.expressions import functions
from headrace_dscl.expressions.evaluate import BeyondError, evaluator, field_of
from headrace_dscl.expressions.tree import Aggregation, Node
from headrace_dscl.shapes import BOOLEAN, DOUBLE, INTEGER, JSON, NULL, OTHER, TEXT, Kind, Shape

SQL_TYPES: dict[str, str] = {
    "boolean": "BOOLEAN", "integer": "BIGINT", "double": "DOUBLE", "text": "VARCHAR",
    "time": "TIMESTAMPTZ", "date": "DATE", "interval": "INTERVAL", "json": "JSON",
}  # fmt: skip
_CAST_SHAPES = {sql: Shape(cast(Kind, kind)) for kind, sql in SQL_TYPES.items()}
_NUMBERS, _TIMES, _TEXTS = ("integer", "double"), ("time", "date"), ("text", "json")
_SAME_SHAPE = ("coalesce", "nullif", "least", "greatest")
_INTEGER_ARGUMENT = {"round": 1, "trunc": 1, "lpad": 1, "rpad": 1, "chr": 0, "factorial": 0}
"""These take a 32-bit integer at that place, and DuckDB narrows nothing by itself."""


class Sql(NamedTuple):
    text: str
    shape: Shape
    constant: bool = False


NOTHING = Sql("NULL", NULL)


def quote(text: str) -> str:
    parts = ["'" + part.replace("'", "''") + "'" for part in text.split("\0")]
    return parts[0] if len(parts) == 1 else f"({' || chr(0) || '.join(parts)})"


def named(name: str) -> str:
    """An identifier. SQLite and PostgreSQL spell one the same way."""
    return '"' + name.replace('"', '""') + '"'


class Translator:
    """Translates the expressions of one query, and collects its parameters.

    `variable` gives a variable's value. `column` gives a bare name's SQL; without it, bare names
    are variables too.
    """

    def __init__(
        self, variable: Callable[[str], Any], column: Callable[[str], Sql] | None = None
    ) -> None:
        self._variable, self._column = variable, column
        self.parameters: list[Any] = []

    def condition(self, node: Node) -> str:
        return read_as(self.translate(node), "boolean").text

    def translate(self, node: Node, timely: bool = False) -> Sql:
        """`timely`: a time or an interval is wanted, which settles what text minus text means."""
        if self._is_variable_path(node):
            try:
                return self._bind(evaluator(node)(self._variable))
            except BeyondError:
                pass
        match node.op:
            case "literal":
                return _literal(node.value)
            case "name":
                assert self._column
                return self._column(node.value)
            case "and" | "or":
                return Sql(
                    f"({f' {node.op.upper()} '.join(map(self.condition, node.args))})", BOOLEAN
                )
            case "not":
                return Sql(f"(NOT {self.condition(node.args[0])})", BOOLEAN)
            case "=" | "<>" | "<" | "<=" | ">" | ">=" | "is" | "in":
                return self._compare(node)
            case "case":
                tests = [self.condition(test) for test in node.args[:-1:2]]
                *results, last = _alike(
                    [self.translate(arg) for arg in (*node.args[1::2], node.args[-1])]
                )
                arms = " ".join(
                    f"WHEN {t} THEN {r.text}" for t, r in zip(tests, results, strict=True)
                )
                return Sql(f"CASE {arms} ELSE {last.text} END", _common([*results, last]))
            case "call":
                return self._call(node.value, node.args)
            case "aggregate":
                return self._aggregate(node.value, node.args)
        return _operate(node, [self.translate(arg) for arg in node.args], timely)

    def _is_variable_path(self, node: Node) -> bool:
        if node.op == "field" or (node.op == "index" and node.args[1].op == "literal"):
            return self._is_variable_path(node.args[0])
        return node.op == "variable" or (node.op == "name" and self._column is None)

    def _bind(self, value: Any) -> Sql:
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
        timely = any(arg.op == "interval" or arg.value == "INTERVAL" for arg in node.args)
        operands = [self.translate(arg, timely) for arg in node.args]
        if node.op == "is" and operands[1] == NOTHING:
            return Sql(f"({operands[0].text} IS NULL)", BOOLEAN)
        left, *rest = (
            sql.text for sql in _alike([_scalar(sql) for sql in operands], compared=True)
        )
        operator = "IS NOT DISTINCT FROM" if node.op == "is" else node.op.upper()
        return Sql(f"({left} {operator} ({', '.join(rest)}))", BOOLEAN)

    def _call(self, name: str, nodes: Sequence[Node]) -> Sql:
        args = [self.translate(node, name.startswith(("epoch", "date_part"))) for node in nodes]
        if name in _SAME_SHAPE:
            args = _alike(args)
            return Sql(f"{name}({', '.join(arg.text for arg in args)})", _common(args))
        if name in ("len", "length") and args[0].shape == JSON:
            text = args[0].text
            return Sql(
                f"if(json_type({text}) = 'ARRAY', CAST(json_array_length({text}) AS BIGINT), length({text} ->> '$'))",
                INTEGER,
            )
        texts, gives = _resolve(name, args)
        if (place := _INTEGER_ARGUMENT.get(name, len(texts))) < len(texts):
            texts[place] = f"CAST({texts[place]} AS INTEGER)"
        return Sql(f'"{name}"({", ".join(texts)})', gives)

    def _aggregate(self, call: Aggregation, nodes: Sequence[Node]) -> Sql:
        texts, gives = _resolve(call.name, [self.translate(node) for node in nodes[: call.arity]])
        inside = "DISTINCT " * call.distinct + ", ".join(texts)
        if call.order:
            keys = zip(nodes[call.arity :], call.order, strict=False)
            inside += " ORDER BY " + ", ".join(
                f"{self.translate(key).text} {way}" for key, way in keys
            )
        where = f" FILTER (WHERE {self.condition(nodes[-1])})" if call.filtered else ""
        return Sql(f'"{call.name}"({inside}){where}', gives)


def read_as(sql: Sql, kind: str) -> Sql:
    """Text, or a NULL of no type, as a value of that kind. Anything else is left as it is."""
    if sql.shape.kind not in (*_TEXTS, "null") or kind == sql.shape.kind:
        return sql
    if kind == "list" and sql.shape.kind != "text":
        return Sql(f"CAST({sql.text} AS JSON[])", Shape("list", JSON))
    if kind not in SQL_TYPES or kind == "json":
        return sql
    return Sql(f"CAST({_scalar(sql).text} AS {SQL_TYPES[kind]})", _CAST_SHAPES[SQL_TYPES[kind]])


def _scalar(sql: Sql) -> Sql:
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
    if shape.item:
        return [_structure(shape.item)]
    if shape.fields:
        return {name: _structure(inner) for name, inner in shape.fields}
    return SQL_TYPES.get(shape.kind, '"NULL"')


def _alike(operands: list[Sql], compared: bool = False) -> list[Sql]:
    """Operands that must share a type: text gives way to any other kind among them."""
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
    target = (
        "double"
        if other & {*_NUMBERS}
        else "time"
        if other & {*_TIMES}
        else min(other, default="text")
    )
    if compared and other == {"integer"}:
        # A double would round a 64-bit id, and a cast to an integer would round a fraction.
        return [Sql(f"CAST({sql.text} AS DECIMAL(38, 18))", DOUBLE) for sql in operands]
    return [read_as(sql, target) for sql in operands]


def _common(operands: Sequence[Sql]) -> Shape:
    found = {sql.shape for sql in operands} - {NULL}
    if len(found) < 2:
        return next(iter(found), NULL)
    return DOUBLE if {shape.kind for shape in found} <= {*_NUMBERS} else OTHER


def _operate(node: Node, args: list[Sql], timely: bool) -> Sql:
    match node.op:
        case "field":
            return _field(args[0], node.value)
        case "index":
            return _index(args[0], args[1])
        case "list":
            items = _alike(args)
            return Sql(f"[{', '.join(item.text for item in items)}]", Shape("list", _common(items)))
        case "struct" if not args:
            return Sql("CAST('{}' AS JSON)", JSON)
        case "struct":
            fields = list(zip(node.value, args, strict=True))
            shape = Shape("struct", fields=tuple((name, arg.shape) for name, arg in fields))
            return Sql(
                "{" + ", ".join(f"{quote(name)}: {arg.text}" for name, arg in fields) + "}", shape
            )
        case "cast" | "try_cast":
            operand = args[0] if node.value.endswith(("]", "JSON")) else _scalar(args[0])
            shape = _CAST_SHAPES.get(
                node.value, DOUBLE if node.value.endswith(("L", ")")) else OTHER
            )
            return Sql(f"{node.op.upper()}({operand.text} AS {node.value})", shape)
        case "interval":
            return Sql(
                f"(INTERVAL 1 {node.value} * {read_as(args[0], 'double').text})", shapes.INTERVAL
            )
        case "like" | "ilike":
            left, right = (f"CAST({_scalar(arg).text} AS VARCHAR)" for arg in args)
            return Sql(f"({left} {node.op.upper()} {right})", BOOLEAN)
        case "||":
            left, right = (_scalar(arg).text for arg in args)
            return Sql(f"({left} || {right})", args[0].shape if args[0].shape.item else TEXT)
        case "number":
            return read_as(args[0], "double") if args[0] != NOTHING else NOTHING
        case "time":
            return _time(args[0])
        case "negate":
            operand = read_as(args[0], "double")
            return Sql(f"(-{_wide(operand)})", operand.shape)
    return _arithmetic(node.op, args[0], args[1], timely)


def _time(sql: Sql) -> Sql:
    """Text as a time, or a number whose size shows its unit."""
    text = _scalar(sql).text
    if sql.shape.kind not in (*_NUMBERS, *_TEXTS):
        return Sql(f"CAST({text} AS TIMESTAMPTZ)", shapes.TIME)
    number = f"TRY_CAST({text} AS {'BIGINT' if sql.shape.kind == 'integer' else 'DOUBLE'})"
    arms = " ".join(
        f"WHEN {number} BETWEEN {EPOCH_S[0] * unit} AND {EPOCH_S[1] * unit} "
        f"THEN make_timestamptz(CAST({number} * (1e6 / {unit}) AS BIGINT))"
        for unit in EPOCH_UNITS.values()
    )
    otherwise = f"CAST({text} AS TIMESTAMPTZ)"
    return Sql(f"CASE {arms} ELSE {otherwise} END", shapes.TIME)


def _arithmetic(op: str, a: Sql, b: Sql, timely: bool) -> Sql:
    kinds = {a.shape.kind, b.shape.kind}
    if "null" in kinds and kinds <= {"null", *_NUMBERS}:
        return NOTHING
    if op in "+-" and (kinds & {*_TIMES, "interval"} or (timely and kinds <= {*_TEXTS})):
        a, b = read_as(a, "time"), read_as(b, "time")
        kinds = {a.shape.kind, b.shape.kind}
        span = kinds in ({"time"}, {"interval"}, {"time", "date"})
        shape = shapes.INTERVAL if span else shapes.TIME if "interval" in kinds else OTHER
        return Sql(f"({a.text} {op} {b.text})", shape)
    a, b = read_as(a, "double"), read_as(b, "double")
    kinds = {a.shape.kind, b.shape.kind}
    shape = INTEGER if kinds == {"integer"} and op not in ("/", "**") else DOUBLE
    return Sql(f"({_wide(a)} {op} {_wide(b)})", shapes.INTERVAL if "interval" in kinds else shape)


def _wide(sql: Sql) -> str:
    """DuckDB would add two small literals in 32 bits."""
    return f"CAST({sql.text} AS BIGINT)" if sql.shape.kind == "integer" else sql.text


def _field(base: Sql, name: str) -> Sql:
    if base.shape.kind == "json":
        return _json_part(base, quote("/" + name.replace("~", "~0").replace("/", "~1")))
    if base.shape.kind == "other":
        return Sql(f"({base.text})[{quote(name)}]", OTHER)
    places = {key: place for place, (key, _) in enumerate(base.shape.fields)}
    if (place := field_of(places, name)) is None:
        return NOTHING
    return Sql(f"struct_extract_at({base.text}, {place + 1})", base.shape.fields[place][1])


def _index(base: Sql, place: Sql) -> Sql:
    if base.shape.kind == "null":
        return NOTHING
    if place.shape.kind == "text" and base.shape.kind in ("struct", "json"):
        pointer = f"'/' || replace(replace({place.text}, '~', '~0'), '/', '~1')"
        return _json_part(Sql(f"to_json({base.text})", JSON), pointer)
    base = read_as(base, "list")
    shape = base.shape.item or (TEXT if base.shape == TEXT else OTHER)
    return Sql(f"({base.text})[{place.text}]", shape)


def _json_part(base: Sql, pointer: str) -> Sql:
    return Sql(f"nullif(json_extract({base.text}, {pointer}), CAST('null' AS JSON))", JSON)


def _resolve(name: str, args: list[Sql]) -> tuple[list[str], Shape]:
    """The arguments as the overload that needs the least reading from text takes them."""

    def cost(place: int, arg: Sql, wanted: str) -> float:
        kind = arg.shape.kind
        if kind == wanted:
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
        return (
            1
            + place / 100
            + arg.constant * 4
            + (preference.index(wanted) if wanted in preference else 3)
        )

    options = [
        (sum(map(cost, range(len(args)), args, takes)), takes, signature.gives)
        for signature in functions.signatures(name)
        if (takes := signature.taking(len(args))) is not None
    ]
    _, takes, gives = min(options, key=lambda option: option[0])
    read = [
        arg
        if arg.shape == NULL
        else _scalar(arg)
        if wanted == "any" and "json" not in name
        else read_as(arg, wanted)
        for arg, wanted in zip(args, takes, strict=True)
    ]
    if gives == "list":
        return [arg.text for arg in read], Shape("list", TEXT if set(takes) == {"text"} else OTHER)
    return [arg.text for arg in read], OTHER if gives == "any" else Shape(cast(Kind, gives))
