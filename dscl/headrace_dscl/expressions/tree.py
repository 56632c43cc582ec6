"""A parsed expression."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from msgspec import Struct


class Node(Struct, frozen=True):
    """One operation. `value` is what the operation needs beside its operands:

    | op | value |
    | --- | --- |
    | literal | the value |
    | name, variable, field, call | the name |
    | struct | the field names |
    | cast, try_cast | the SQL type |
    | interval | the unit |
    | aggregate | an `Aggregation` |

    A `case` has the operands test, result, test, result, …, otherwise. Two have no spelling: `number`
    reads text as a number and leaves all else as it is, and `time` reads text or a number as a time.
    """

    op: str
    args: "tuple[Node, ...]" = ()
    value: Any = None

    def walk(self) -> "Iterator[Node]":
        yield self
        for arg in self.args:
            yield from arg.walk()

    def rewrite(self, change: "Callable[[Node], Node | None]") -> "Node":
        """A copy with each outermost node that `change` has an answer for replaced."""
        return change(self) or Node(
            self.op, tuple(arg.rewrite(change) for arg in self.args), self.value
        )


class Aggregation(NamedTuple):
    """Operands: `arity` arguments, one for each direction in `order`, then the filter if any."""

    name: str
    arity: int
    distinct: bool = False
    order: tuple[str, ...] = ()
    filtered: bool = False


def literal(value: Any) -> Node:
    return Node("literal", (), value)


def column(name: str) -> Node:
    return Node("name", (), name)
