"""One closed subset of SQL, for control flow and stages alike."""

from functools import cached_property

from headrace_dscl.expressions.evaluate import Evaluator, evaluator
from headrace_dscl.expressions.parser import parse
from headrace_dscl.expressions.tree import Node


class Expression:
    """An expression, and the text that messages show for it."""

    def __init__(self, text: str, tree: Node | None = None) -> None:
        self.source, self.text = text, " ".join(text.split())
        self.tree = tree or parse(text)

    def __repr__(self) -> str:
        return repr(self.tree)

    @cached_property
    def evaluate(self) -> Evaluator:
        return evaluator(self.tree)

    def named(self, op: str) -> list[str]:
        """The bare names (`name`) or the `$` names (`variable`) that it uses."""
        return list(dict.fromkeys(node.value for node in self.tree.walk() if node.op == op))

    @cached_property
    def names(self) -> list[str]:
        """Both kinds, without the `$`."""
        return [*self.named("name"), *self.named("variable")]
