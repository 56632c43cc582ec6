"""Parses an expression into a tree, by precedence climbing.

`_Parser.expression` reads an operand, and then every operator that binds more tightly than its
caller's. Syntax such as BETWEEN, IF and slices is rewritten into a few basic operations here, so
that the evaluator and the SQL translator need not know it.

Hardly any word is reserved, because columns are often called `end`, `date` or `case`. A word is a
keyword only where a name would make no sense.
"""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from headrace_dscl import decimals
from headrace_dscl.errors import InvalidError, suggest
from headrace_dscl.expressions import functions, time_sql
from headrace_dscl.expressions.tree import Aggregation, Node, literal
from headrace_dscl.shapes import INTEGER_MAX

DEPTH_MAX = 100
NODES_MAX = 20_000
_TOKEN = re.compile(
    r"""(?P<space>\s+|--[^\n]*)
    |(?P<number>(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)
    |(?P<word>[^\W\d]\w*)
    |\$(?P<variable>[^\W\d]\w*|`[^`]+`)
    |'(?P<text>(?:[^']|'')*+)'
    |`(?P<quoted>(?:[^`]|``)++)`
    |(?P<sign><>|!=|<=|>=|==|\|\||//|\*\*|::|[-+*/%^<>=()\[\]{},.:])
    |(?P<stray>.)""",
    re.VERBOSE | re.DOTALL,
)
# An operator with a higher precedence binds more tightly.
_NOT = 3
_IS = 4
_COMPARE = 5
_MATCH = 6
_NEGATE = 12
_PRECEDENCE = {
    "or": 1, "and": 2, "is": _IS,
    **dict.fromkeys(["=", "==", "<>", "!=", "<", "<=", ">", ">="], _COMPARE),
    **dict.fromkeys(["not", "between", "in", "like", "ilike"], _MATCH),
    "||": 7, "+": 8, "-": 8, "*": 9, "/": 9, "//": 9, "%": 9, "**": 10, "^": 10, "at": 11,
    "::": 13, ".": 13, "[": 13,
}  # fmt: skip
_SPELLINGS = {"==": "=", "!=": "<>", "^": "**"}
_CONSTANTS = {"null": None, "true": True, "false": False}
_CLOCK_WORDS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
_UNITS = ["year", "quarter", "month", "week", "day", "hour", "minute", "second", "millisecond", "microsecond"]  # fmt: skip
_TYPES = {
    **dict.fromkeys(["int", "integer", "bigint", "long", "smallint"], "BIGINT"),
    **dict.fromkeys(["double", "float", "real"], "DOUBLE"),
    **dict.fromkeys(["decimal", "numeric"], "DECIMAL"),
    **dict.fromkeys(["text", "varchar", "string"], "VARCHAR"),
    **dict.fromkeys(["boolean", "bool"], "BOOLEAN"),
    **dict.fromkeys(["timestamp", "datetime"], "TIMESTAMP"),
    **{name: name.upper() for name in ["timestamptz", "date", "time", "interval", "json"]},
}
_STRAY_HINTS = {
    '"': "text goes in single quotes, and odd names in backticks",
    "'": "close the quote; a quote inside text is written twice",
    "&": "write 'and'",
    "|": "write 'or'",
    "!": "write 'not'",
}


class _Token(NamedTuple):
    """One token. `kind` is the name of the group of `_TOKEN` that matched."""

    kind: str
    text: str

    @property
    def key(self) -> str:
        """The text that the grammar matches: a sign, a word in lower case, or else nothing."""
        return self.text.lower() if self.kind in ("word", "sign") else ""


_END = _Token("end", "")


def parse(text: str) -> Node:
    """Return the tree of an expression, or raise `InvalidError`."""
    parser = _Parser(text)
    tree = parser.expression()
    if parser.next is not _END:
        raise parser.unexpected("an operator")
    pending = [(tree, 1)]
    seen = 0
    while pending:
        node, depth = pending.pop()
        seen += 1
        if depth > DEPTH_MAX or seen > NODES_MAX:
            raise _too_large()
        pending += [(arg, depth + 1) for arg in node.args]
    return time_sql.settle_types(tree)


def _too_large() -> InvalidError:
    message = f"the expression is over {DEPTH_MAX} deep or has over {NODES_MAX:,} parts"
    return InvalidError(message, "compute it in steps")


class _Parser:
    """Holds the remaining tokens of one expression, with a method for each rule of the grammar."""

    def __init__(self, text: str) -> None:
        self.tokens: list[_Token] = []
        for match in _TOKEN.finditer(text):
            kind = match.lastgroup or "stray"
            if kind == "stray":
                hint = _STRAY_HINTS.get(match[0], "odd names go in backticks")
                raise InvalidError(f"unexpected {match[0]!r}", hint)
            if kind != "space":
                self.tokens.append(_Token(kind, match[kind]))
        self.tokens.reverse()  # The next token is the last, so that taking it is cheap.
        self.depth = 0

    @property
    def next(self) -> _Token:
        return self.tokens[-1] if self.tokens else _END

    def take(self) -> _Token:
        return self.tokens.pop() if self.tokens else _END

    def accept(self, *keys: str) -> bool:
        """Consume the next tokens if they are exactly these, and return whether they were."""
        upcoming = reversed(self.tokens[-len(keys) :])
        if tuple(token.key for token in upcoming) != keys:
            return False
        del self.tokens[-len(keys) :]
        return True

    def expect(self, *keys: str) -> None:
        if not self.accept(*keys):
            raise self.unexpected(repr(" ".join(keys)))

    def unexpected(self, wanted: str) -> InvalidError:
        found = "the end" if self.next is _END else repr(self.next.text)
        hint = "expressions are SQL: text in single quotes, odd names in backticks"
        return InvalidError(f"expected {wanted}, found {found}", hint)

    def expression(self, min_precedence: int = 0) -> Node:
        """Parse an expression, and stop at an operator whose precedence is `min_precedence` or less."""
        self.depth += 1
        if self.depth > DEPTH_MAX:
            raise _too_large()
        left = self.operand()
        while _PRECEDENCE.get(self.next.key, 0) > min_precedence:
            left = self.operator(self.take().key, left)
        self.depth -= 1
        return left

    def comma_separated(
        self, close: str, parse_item: Callable[[], Any] | None = None
    ) -> tuple[Any, ...]:
        """Parse items, which are expressions by default, up to and including `close`."""
        items: list[Any] = []
        while not self.accept(close):
            if items and not self.accept(","):
                raise self.unexpected(f"',' or {close!r}")
            items.append((parse_item or self.expression)())
        return tuple(items)

    def operator(self, key: str, left: Node) -> Node:
        """Parse what follows the infix or postfix operator `key`, which has been consumed."""
        match key:
            case "and" | "or":
                operands = [left, self.expression(_PRECEDENCE[key])]
                while self.accept(key):
                    operands.append(self.expression(_PRECEDENCE[key]))
                return Node(key, tuple(operands))
            case "not":
                if self.next.key not in ("between", "in", "like", "ilike"):
                    raise self.unexpected("'in', 'between' or 'like'")
                return Node("not", (self.operator(self.take().key, left),))
            case "is":
                negated = self.accept("not")
                if self.accept("distinct", "from"):
                    negated = not negated
                    right = self.expression(_IS)
                elif self.next.key in _CONSTANTS:
                    right = literal(_CONSTANTS[self.take().key])
                else:
                    raise self.unexpected("null, true, false or 'distinct from'")
                test = Node("is", (left, right))
                return Node("not", (test,)) if negated else test
            case "between":
                low = self.expression(_MATCH)
                self.expect("and")
                high = self.expression(_MATCH)
                return Node("and", (Node(">=", (left, low)), Node("<=", (left, high))))
            case "in" if self.accept("("):
                return Node("in", (left, *(self.comma_separated(")") or [literal(None)])))
            case "in":
                return Node("call", (self.expression(_MATCH), left), "list_contains")
            case "at":
                self.expect("time", "zone")
                return Node("call", (self.expression(_PRECEDENCE[key]), left), "timezone")
            case "::":
                return Node("cast", (left,), self.type())
            case ".":
                return Node("field", (left,), self.name())
            case "[":
                return self.subscript(left)
        return Node(_SPELLINGS.get(key, key), (left, self.expression(_PRECEDENCE[key])))

    def subscript(self, base: Node) -> Node:
        """Parse an index, a slice or a quoted field name, after its `[`."""
        first = literal(1) if self.next.key == ":" else self.expression()
        if self.accept(":"):
            last = literal(-1) if self.next.key == "]" else self.expression()
            node = Node("call", (base, first, last), "array_slice")
        elif first.op == "literal" and isinstance(first.value, str):
            node = Node("field", (base,), first.value)
        else:
            node = Node("index", (base, first))
        self.expect("]")
        return node

    def operand(self) -> Node:
        if self.next is _END or (self.next.kind == "sign" and self.next.key not in "([{-+"):
            raise self.unexpected("a value")
        token = self.take()
        match token.kind, token.key:
            case "number", _:
                return literal(_number(token.text))
            case "text", _:
                return literal(token.text.replace("''", "'"))
            case "quoted", _:
                return Node("name", (), token.text.replace("``", "`"))
            case "variable", _:
                return Node("variable", (), token.text.strip("`"))
            case "word", _:
                return self.word(token)
            case _, "(":
                inner = self.expression()
                self.expect(")")
                return inner
            case _, "[":
                return Node("list", self.comma_separated("]"))
            case _, "{":
                entries = dict(self.comma_separated("}", self.entry))
                return Node("struct", tuple(entries.values()), tuple(entries))
            case _, "-":
                return Node("negate", (self.expression(_NEGATE),))
        return self.expression(_NEGATE)

    def word(self, token: _Token) -> Node:
        """Parse an operand that starts with a word. The tokens after it show if it is a keyword."""
        key = token.key
        after = self.next
        ends_clause = (
            after.key in ("then", "else", "end", "as", "from") and self.key_at(-2) != "when"
        )
        value_follows = after.key == "(" or not (
            after is _END or after.kind == "sign" or after.key in _PRECEDENCE or ends_clause
        )
        if key in _CONSTANTS:
            return literal(_CONSTANTS[key])
        if key == "not":
            return Node("not", (self.expression(_NOT),))
        if key in _CLOCK_WORDS:
            raise functions.not_repeatable(key)
        if key == "select" and (value_follows or after.key == "*") and after.key != "when":
            raise InvalidError("a subquery is not allowed", "an expression sees one row")
        if key == "case" and value_follows:
            return self.case()
        if key in _TYPES and after.kind == "text" and not (key == "interval" and self.unit_at(-2)):
            return Node("cast", (self.operand(),), _TYPES[key])
        if key == "interval" and (
            after.kind in ("number", "text", "variable") or after.key in ("(", "-")
        ):
            amount = self.operand()
            unit = self.unit_at(-1)
            if not unit:
                raise self.unexpected("a unit such as day, hour or second")
            self.take()
            return Node("interval", (amount,), unit)
        if self.accept("("):
            return self.call(key)
        return Node("name", (), token.text)

    def key_at(self, index: int) -> str:
        """Return the key of a token ahead: -1 is the next token, and -2 the one after it."""
        return self.tokens[index].key if len(self.tokens) >= -index else ""

    def unit_at(self, index: int) -> str | None:
        """Return the unit of time that a token ahead names, or None."""
        unit = self.key_at(index).removesuffix("s")
        return unit if unit in _UNITS else None

    def case(self) -> Node:
        subject = None if self.next.key == "when" else self.expression()
        args: list[Node] = []
        while not args or self.next.key == "when":
            self.expect("when")
            test = self.expression()
            self.expect("then")
            args += [Node("=", (subject, test)) if subject else test, self.expression()]
        args.append(self.expression() if self.accept("else") else literal(None))
        self.expect("end")
        return Node("case", tuple(args))

    def call(self, name: str) -> Node:
        """Parse a function call, after its `(`."""
        if name in ("cast", "try_cast"):
            operand = self.expression()
            self.expect("as")
            node = Node(name, (operand,), self.type())
            self.expect(")")
            return node
        if name == "extract":
            part = literal(self.name())
            self.expect("from")
            args = (part, *self.comma_separated(")"))
            functions.check_call("date_part", len(args))
            return Node("call", args, "date_part")
        node = self.aggregate(name) if functions.is_aggregate(name) else self.scalar(name)
        if self.next.key == "over":
            raise InvalidError("OVER is not allowed", "aggregate with a <window> stage")
        return node

    def scalar(self, name: str) -> Node:
        args = self.comma_separated(")")
        functions.check_call(name, len(args))
        if name == "if":
            return Node("case", args)
        return Node("call", args, "coalesce" if name == "ifnull" else name)

    def aggregate(self, name: str) -> Node:
        distinct = self.accept("distinct")
        args = [] if self.accept("*") or self.next.key == ")" else [self.expression()]
        while self.accept(","):
            args.append(self.expression())
        arity = len(args)
        functions.check_call(name, arity)
        order: list[str] = []
        has_sort_key = self.accept("order", "by")
        while has_sort_key:
            args.append(self.expression())
            order.append(self.take().key.upper() if self.next.key in ("asc", "desc") else "ASC")
            has_sort_key = self.accept(",")
        self.expect(")")
        filtered = self.accept("filter", "(", "where")
        if filtered:
            args.append(self.expression())
            self.expect(")")
        return Node(
            "aggregate", tuple(args), Aggregation(name, arity, distinct, tuple(order), filtered)
        )

    def entry(self) -> tuple[str, Node]:
        """Parse one `name: value` of a struct."""
        name = self.name()
        self.expect(":")
        return name, self.expression()

    def name(self) -> str:
        if self.next.kind not in ("word", "quoted", "text"):
            raise self.unexpected("a name")
        kind, text = self.take()
        return text.replace("''", "'") if kind == "text" else text.replace("``", "`")

    def type(self) -> str:
        """Parse the name of a type, and return it as DuckDB spells it."""
        written = self.name().lower()
        if written not in _TYPES:
            hint = suggest(written, _TYPES, "use int, double, text, boolean, timestamp or date")
            raise InvalidError(f"no type is named {written!r}", hint)
        sql = _TYPES[written]
        if sql == "TIMESTAMP" and self.accept("with", "time", "zone"):
            sql = "TIMESTAMPTZ"
        elif sql == "TIMESTAMP":
            self.accept("without", "time", "zone")
        if sql == "DECIMAL" and self.accept("("):
            sizes = self.comma_separated(")")
            if not 0 < len(sizes) <= 2 or any(type(size.value) is not int for size in sizes):
                raise InvalidError("a decimal's size is wrong", "write it like decimal(18, 2)")
            sql += f"({', '.join(str(size.value) for size in sizes)})"
        while self.accept("[", "]"):
            sql += "[]"
        return sql


def _number(text: str) -> int | float:
    if text.isdigit():
        if len(text) > 30 or int(text) > INTEGER_MAX:
            raise InvalidError(f"{text[:30]} does not fit 64 bits", "write it as text, or add .0")
        return int(text)
    if not math.isfinite(float(text)):
        raise InvalidError(f"{text[:30]} is too large for a double", "use a smaller number")
    return decimals.literal(text)
