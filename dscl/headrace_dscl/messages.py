"""Message templates, with placeholders such as `{name}` and `{name.field}`."""

import re
from collections.abc import Mapping
from functools import lru_cache, reduce
from typing import Any

from headrace_dscl.expressions.evaluate import field_of
from headrace_dscl.values import show

VALUE_CHARS_MAX = 1000


@lru_cache(1024)
def _pieces(template: str) -> list[str]:
    """Split a template into literal text, at even indexes, and placeholders, at odd indexes."""
    return re.split(r"\{([^{}]+)\}", template)


def names_in(template: str) -> set[str]:
    """Return the names that `fill` may look up for a template, in lower case."""
    names = set()
    for placeholder in _pieces(template)[1::2]:
        names.add(placeholder.lower())
        names.add(placeholder.partition(".")[0].lower())
    return names


def as_text(value: Any) -> str:
    """Return a value as it appears in a message: text as it is, and anything else as JSON."""
    return value[:VALUE_CHARS_MAX] if isinstance(value, str) else show(value, VALUE_CHARS_MAX)


def fill(template: str, values: Mapping[str, Any]) -> str:
    """Replace a template's placeholders with values. An unknown name is left as it is written."""
    pieces = _pieces(template).copy()
    for index in range(1, len(pieces), 2):
        placeholder = pieces[index]
        if placeholder in values:
            pieces[index] = as_text(values[placeholder])
            continue
        path = placeholder.split(".")
        if path[0].lower() in map(str.lower, values):
            pieces[index] = as_text(reduce(field_of, path, dict(values)))
        else:
            pieces[index] = f"{{{placeholder}}}"
    return "".join(pieces)
