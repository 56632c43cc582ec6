"""The text of a document's parts from which stored digests are made.

Stage state is found by such a digest, and calls in flight take their keys from one. So this
spelling is part of the stored format, and does not follow the names of classes.
"""

from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.tree import Aggregation, Node


def spelled(value: object) -> str:
    """Expressions, and lists and tuples of them and of Python's own values."""
    match value:
        case Expression():
            return spelled(value.tree)
        case Node():
            return (
                f"Node(op={value.op!r}, args={spelled(value.args)}, value={spelled(value.value)})"
            )
        case Aggregation():
            return (
                f"Aggregation(name={value.name!r}, arity={value.arity}, distinct={value.distinct}, "
                f"order={value.order!r}, filtered={value.filtered})"
            )
        case list():
            return f"[{', '.join(map(spelled, value))}]"
        case (only,) if type(value) is tuple:
            return f"({spelled(only)},)"
        case tuple() if type(value) is tuple:
            return f"({', '.join(map(spelled, value))})"
    return repr(value)
