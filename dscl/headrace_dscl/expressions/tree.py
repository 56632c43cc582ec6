"""The syntax tree of an expression."""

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

    A `case` has the operands test, result, test, result, …, otherwise. Some operations have no syntax,
    and are only built by code:

    - `number` reads text as a number, and refuses a list or an object.
    - `time` reads text or a number as a time. If its value is true, it gives NULL for a refusal.
    - `truth` reads a value as a boolean.
    - `read` converts a result of `case` or `coalesce` to the kind that its value names.
    """

    op: str
    args: tuple[Node, ...] = ()
    value: Any = None

    def walk(self) -> Iterator[Node]:
        """Yield this node and all of its descendants, parents first."""
        yield self
        for arg in self.args:
            yield from arg.walk()

    def is_nested_aggregate(self) -> bool:
        """Whether this is an aggregate with another aggregate among its operands."""
        return self.op == "aggregate" and any(
            inner.op == "aggregate" for arg in self.args for inner in arg.walk()
        )

    def rewrite(self, change: Callable[[Node], Node | None]) -> Node:
        """Return a copy in which each outermost node that `change` returns a node for is replaced."""
        return change(self) or Node(
            self.op, tuple(arg.rewrite(change) for arg in self.args), self.value
        )


class Aggregation(NamedTuple):
    """Describes a call of an aggregate function.

    The node's operands are `arity` arguments, then a sort key for each direction in `order`, and
    then the condition if it is `filtered`.
    """

    name: str
    arity: int
    distinct: bool = False
    order: tuple[str, ...] = ()
    filtered: bool = False


def literal(value: Any) -> Node:
    return Node("literal", (), value)


def column(name: str) -> Node:
    return Node("name", (), name)
