"""Evaluates the common expressions of control flow in Python, so that DuckDB need not be loaded.

`evaluator` compiles a tree into nested closures. They return a result only where it is certain to
equal DuckDB's. In every other case, errors included, they raise `NeedsDuckDbError`, and the caller
evaluates the expression with DuckDB.
"""

import math
import operator
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from headrace_dscl import decimals
from headrace_dscl.expressions.tree import Node
from headrace_dscl.shapes import INTEGER_MAX, INTEGER_MIN
from headrace_dscl.values import VALUE_BYTES_MAX

Lookup = Callable[[str], Any]
Evaluator = Callable[[Lookup], Any]
_NUMBERS = (int, float)
_RANGE_MAX = 1_000_000


class NeedsDuckDbError(Exception):
    """The Python evaluator cannot be sure of the result, so DuckDB must compute it."""


class ResultTooLargeError(NeedsDuckDbError):
    """DuckDB would fail too, so it need not be given operands that are so large."""


def evaluator(node: Node) -> Evaluator:
    """Compile a tree into a function that takes a `Lookup`.

    The lookup is called with each name as it is written: `name` or `$name`.
    """
    args = [evaluator(arg) for arg in node.args]
    value = node.value
    match node.op:
        case "literal" if isinstance(value, decimals.LongLiteral):
            return lambda _: value.exact
        case "literal":
            return lambda _: value
        case "name":
            return lambda lookup: lookup(value)
        case "variable":
            return lambda lookup: lookup("$" + value)
        case "field":
            return lambda lookup: member_of(args[0](lookup), value)
        case "list":
            return lambda lookup: [arg(lookup) for arg in args]
        case "struct":
            return lambda lookup: {key: arg(lookup) for key, arg in zip(value, args, strict=True)}
        case "and" | "or":
            return lambda lookup: _and_or(node.op == "or", args, lookup)
        case "case":
            return lambda lookup: _case(args, lookup)
    name = value if node.op == "call" else node.op
    if name in _TAKING_NULL:
        return lambda lookup: _TAKING_NULL[name](*[arg(lookup) for arg in args])
    apply = _STRICT.get((name, len(args)))

    def strict(lookup: Lookup) -> Any:
        if apply is None:
            raise NeedsDuckDbError
        values = [arg(lookup) for arg in args]
        return None if None in values else apply(*values)

    return strict


def member_of(value: Any, name: str) -> Any:
    """Return an object's member by its exact name, or else the first in any letter case, or None.

    A null member counts as absent. In a batch, it may be there only because other objects have it.
    """
    if type(value) is not dict:
        return None
    if value.get(name) is not None:
        return value[name]
    twins = [key for key in value if key.lower() == name.lower() and value[key] is not None]
    return value[min(twins)] if twins else None


def field_of(value: Any, name: str) -> Any:
    """Return an object's field by its exact name, or else in any letter case, or else None."""
    if type(value) is not dict:
        return None
    if name in value:
        return value[name]
    return next((inner for key, inner in value.items() if key.lower() == name.lower()), None)


def _require(is_certain: bool) -> None:
    if not is_certain:
        raise NeedsDuckDbError


def _truth(value: Any) -> bool | None:
    if value is None or type(value) is bool:
        return value
    raise NeedsDuckDbError


def _and_or(decisive: bool, args: list[Evaluator], lookup: Lookup) -> bool | None:
    """Evaluate AND or OR in three-valued logic. An operand equal to `decisive` settles the result."""
    result: bool | None = not decisive
    for arg in args:
        truth = _truth(arg(lookup))
        if truth is decisive:
            return decisive
        if truth is None:
            result = None
    return result


def _case(args: list[Evaluator], lookup: Lookup) -> Any:
    for index in range(0, len(args) - 1, 2):
        if _truth(args[index](lookup)):
            return args[index + 1](lookup)
    return args[-1](lookup)


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    def compared(a: Any, b: Any) -> bool:
        is_alike = type(a) is type(b) and type(a) in (str, bool)
        _require(is_alike or (type(a) in _NUMBERS and type(b) in _NUMBERS))
        return compare(a, b)

    return compared


def _arithmetic(
    on_integers: Callable[[int, int], float], on_doubles: Callable[[float, float], float]
) -> Callable[[Any, Any], float | None]:
    def computed(a: Any, b: Any) -> float | None:
        try:
            if type(a) is int and type(b) is int:
                result = on_integers(a, b)
                _require(INTEGER_MIN < result <= INTEGER_MAX and INTEGER_MIN < a <= INTEGER_MAX)
                return result
            _require(type(a) in _NUMBERS and type(b) in _NUMBERS)
            result = on_doubles(float(a), float(b))
        except ZeroDivisionError:
            return None
        _require(math.isfinite(result))
        return result

    return computed


def _quotient(a: int, b: int) -> int:
    """Divide integers as SQL does, rounding toward zero."""
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _remainder(a: float, b: float) -> float:
    """Return the remainder as SQL does, with the sign of the dividend."""
    return math.copysign(abs(a) % abs(b), a)


def _index(items: Any, index: Any) -> Any:
    """Return an object's field, or a list's item. Lists count from 1, or from -1 at the end."""
    if type(items) is dict and type(index) is str:
        return member_of(items, index)
    _require(type(items) is list and type(index) is int)
    if not 0 < abs(index) <= len(items):
        return None
    return items[index - 1] if index > 0 else items[index]


def _range(*bounds: Any) -> list[int]:
    _require(all(type(bound) is int and abs(bound) <= _RANGE_MAX for bound in bounds))
    return list(range(*bounds))


def _in(value: Any, *options: Any) -> bool | None:
    if value is None:
        return None
    if any(_equal(value, option) for option in options if option is not None):
        return True
    return None if None in options else False


def _for_types(types: tuple[type, ...], apply: Callable[..., Any]) -> Callable[..., Any]:
    """Restrict a function to operands of these types, and leave the rest to DuckDB."""

    def applied(*values: Any) -> Any:
        _require(all(type(value) in types and value != INTEGER_MIN for value in values))
        return apply(*values)

    return applied


def _ascii(apply: Callable[[str], str]) -> Callable[[Any], str]:
    """Restrict a function to ASCII text, on which Python and DuckDB agree."""

    def applied(text: Any) -> str:
        _require(type(text) is str and text.isascii())
        return apply(text)

    return applied


def _concatenated(a: str | int, b: str | int) -> str:
    if type(a) is str and type(b) is str and len(a) + len(b) > VALUE_BYTES_MAX:
        raise ResultTooLargeError(
            f"its result has over {VALUE_BYTES_MAX >> 20} MiB, the limit on size"
        )
    return f"{a}{b}"


def _append(items: Any, item: Any) -> list[Any]:
    _require(items is None or type(items) is list)
    return [*(items or ()), item]


_equal = _comparison(operator.eq)
_TAKING_NULL: dict[str, Callable[..., Any]] = {
    "is": lambda a, b: a is b if a is None or b is None else _equal(a, b),
    "in": _in,
    "coalesce": lambda *values: next((v for v in values if v is not None), None),
    "list_append": _append,
}
"""The operations that handle NULL themselves, by name."""
_STRICT: dict[tuple[str, int], Callable[..., Any]] = {
    ("=", 2): _equal,
    ("<>", 2): _comparison(operator.ne),
    ("<", 2): _comparison(operator.lt),
    ("<=", 2): _comparison(operator.le),
    (">", 2): _comparison(operator.gt),
    (">=", 2): _comparison(operator.ge),
    ("+", 2): _arithmetic(operator.add, operator.add),
    ("-", 2): _arithmetic(operator.sub, operator.sub),
    ("*", 2): _arithmetic(operator.mul, operator.mul),
    ("/", 2): _arithmetic(lambda a, b: float(a) / float(b), operator.truediv),
    ("//", 2): _arithmetic(_quotient, lambda a, b: math.modf(a / b)[1]),
    ("%", 2): _arithmetic(lambda a, b: a - b * _quotient(a, b), _remainder),
    ("||", 2): _for_types((str, int), _concatenated),
    ("index", 2): _index,
    ("not", 1): _for_types((bool,), operator.not_),
    ("negate", 1): _for_types((*_NUMBERS, Decimal), decimals.negated),
    ("abs", 1): _for_types(_NUMBERS, abs),
    ("len", 1): _for_types((str, list), len),
    ("length", 1): _for_types((str, list), len),
    ("lower", 1): _ascii(str.lower),
    ("upper", 1): _ascii(str.upper),
    ("range", 1): _range,
    ("range", 2): _range,
}
"""The operations that give NULL if any operand is NULL, by name and number of operands."""
