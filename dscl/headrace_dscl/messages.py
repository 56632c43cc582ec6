"""Message templates, with placeholders such as `{name}` and `{name.field}`."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from headrace_dscl.expressions import paths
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
        names.update(paths.columns_for(placeholder.lower()))
    return names


def as_text(value: Any) -> str:
    """Return a value as it appears in a message: text as it is, and anything else as JSON."""
    return value[:VALUE_CHARS_MAX] if isinstance(value, str) else show(value, VALUE_CHARS_MAX)


def fill(template: str, values: Mapping[str, Any]) -> str:
    """Replace a template's placeholders with values. An unknown name is left as it is written."""
    pieces = _pieces(template).copy()
    for index in range(1, len(pieces), 2):
        placeholder = pieces[index]
        if values.get(placeholder) is not None:
            pieces[index] = as_text(values[placeholder])
        elif paths.can_read(placeholder, values):
            pieces[index] = as_text(paths.value_at(dict(values), placeholder))
        else:
            pieces[index] = f"{{{placeholder}}}"
    return "".join(pieces)
