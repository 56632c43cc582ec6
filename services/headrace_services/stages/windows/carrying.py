"""Finds the inputs of a window whose objects may be tagged (see `rows/object_tags.py`).

A call that compares objects would see their tags. So an input is tagged only if no call does.
"""

from collections.abc import Iterable

from headrace_dscl.expressions.tree import Aggregation, Node

_COLLECTING = ("first", "last", "any_value", "arbitrary", "list", "array_agg")
_PICKING = ("arg", "min_by", "max_by")
"""How the names begin of the aggregates that pick a row by their second argument."""


def carried_inputs(calls: Iterable[Node]) -> tuple[str, ...]:
    """Return the inputs whose values some call gives back, and no call compares."""
    carried: set[str] = set()
    compared: set[str] = set()
    for call in calls:
        about: Aggregation = call.value
        gives_back = about.name in _COLLECTING or about.name.startswith(_PICKING)
        for index, arg in enumerate(call.args):
            if arg.op != "name":
                continue
            if index == 0 and gives_back and not about.distinct:
                carried.add(arg.value)
            elif about.name != "count" or about.distinct:
                compared.add(arg.value)
    return tuple(sorted(carried - compared))
