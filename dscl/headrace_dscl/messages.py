"""Messages with `{name}` and `{name.field}` in them."""

import re
from collections.abc import Mapping
from functools import lru_cache, reduce
from typing import Any

from headrace_dscl.expressions.evaluate import field_of
from headrace_dscl.values import show

VALUE_CHARS_MAX = 1000


@lru_cache(1024)
def _pieces(template: str) -> list[str]:
    """Text and names by turns."""
    return re.split(r"\{([^{}]+)\}", template)


def names_in(template: str) -> set[str]:
    """What it may ask for, in lower case."""
    return {n.lower() for slot in _pieces(template)[1::2] for n in (slot, slot.partition(".")[0])}


def as_text(value: Any) -> str:
    return value[:VALUE_CHARS_MAX] if isinstance(value, str) else show(value, VALUE_CHARS_MAX)


def fill(template: str, values: Mapping[str, Any]) -> str:
    """A name that is not among the values stays as it is."""
    pieces = _pieces(template).copy()
    for place in range(1, len(pieces), 2):
        if (slot := pieces[place]) in values:
            pieces[place] = as_text(values[slot])
        elif (path := slot.split("."))[0].lower() in map(str.lower, values):
            pieces[place] = as_text(reduce(field_of, path, dict(values)))
        else:
            pieces[place] = f"{{{slot}}}"
    return "".join(pieces)
