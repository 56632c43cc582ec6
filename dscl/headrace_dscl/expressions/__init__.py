"""Expressions: one closed, deterministic subset of SQL, for control flow and stages alike.

`parser` turns text into a tree of `Node`s, and accepts only the functions in the generated
`catalogue`. DuckDB defines what an expression means, and `sql` translates a tree for it. `evaluate`
is a shortcut for control flow, which computes the common cases in Python without loading DuckDB.
`cost` says which expressions cannot run away.
"""

from functools import cached_property

from headrace_dscl.expressions.cost import Cost, cost_of
from headrace_dscl.expressions.evaluate import Evaluator, evaluator
from headrace_dscl.expressions.parser import parse
from headrace_dscl.expressions.paths import paths_in, text_of
from headrace_dscl.expressions.tree import Node


class Expression:
    """A parsed expression together with its source text."""

    def __init__(self, text: str, tree: Node | None = None) -> None:
        self.source = text
        self.text = " ".join(text.split())
        """The source on one line, for messages."""
        self.tree = tree or parse(text)

    def __repr__(self) -> str:
        return repr(self.tree)

    def __reduce__(self) -> tuple[type[Expression], tuple[str, Node]]:
        return Expression, (self.source, self.tree)  # `evaluate` cannot be pickled.

    @cached_property
    def cost(self) -> Cost | None:
        """What it needs for one row, or None unless that is known to be linear in its input."""
        return cost_of([{"": self.tree}])

    @property
    def is_linear(self) -> bool:
        """Whether its time and memory are known to be linear in its input, however large that is."""
        return self.cost is not None and not self.cost.searched

    @cached_property
    def evaluate(self) -> Evaluator:
        """The function that computes this expression in Python, or raises `NeedsDuckDbError`."""
        return evaluator(self.tree)

    def named(self, op: str) -> list[str]:
        """Return the bare names (for `op` "name") or the `$` names (for "variable") that it uses."""
        return list(dict.fromkeys(node.value for node in self.tree.walk() if node.op == op))

    @cached_property
    def paths(self) -> list[str]:
        """The bare names that it uses, each with the fields that follow it, as in `after.id`."""
        return list(dict.fromkeys(map(text_of, paths_in(self.tree))))

    @cached_property
    def names(self) -> list[str]:
        """All the bare names and `$` names that the expression uses, without the `$`."""
        return [*self.named("name"), *self.named("variable")]
