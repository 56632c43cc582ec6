"""The canonical text of a document's parts, from which stored digests are made.

A stage's state is found by such a digest, and the idempotency keys of calls in flight are derived
from one. This text is therefore part of the stored format. It is spelled out here so that it does
not change when a class is renamed.
"""

from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.tree import Aggregation, Node


def canonical_text(value: object) -> str:
    """Return the text of an expression, a plain Python value, or a list or tuple of those."""
    match value:
        case Expression():
            return canonical_text(value.tree)
        case Node():
            return f"Node(op={value.op!r}, args={canonical_text(value.args)}, value={canonical_text(value.value)})"
        case Aggregation():
            return (
                f"Aggregation(name={value.name!r}, arity={value.arity}, distinct={value.distinct}, "
                f"order={value.order!r}, filtered={value.filtered})"
            )
        case list():
            return f"[{', '.join(map(canonical_text, value))}]"
        case (only,) if type(value) is tuple:
            return f"({canonical_text(only)},)"
        case tuple() if type(value) is tuple:
            return f"({', '.join(map(canonical_text, value))})"
    return repr(value)
