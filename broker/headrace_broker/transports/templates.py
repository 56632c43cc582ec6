"""Templates with `{name}` placeholders for parameters, as in REST paths and commands."""

import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from headrace_broker.calls import Request
from headrace_broker.faults import failed, rejected
from headrace_broker.signatures import Offer, no_such
from headrace_dscl import decimals

_SLOT = re.compile(r"\{(\{[\w-]+\})\}|(?<!\$)\{([\w-]+)\}")
"""`{{name}}` is the text `{name}`, and `${name}` is left for a shell."""


def names(template: str) -> list[str]:
    """Return the names of a template's placeholders, in order."""
    return [name for _, name in _SLOT.findall(template) if name]


def as_text(value: Any) -> str:
    """Return text as it is, and any other value as JSON."""
    if isinstance(value, Decimal):
        return format(value, "f")
    return value if isinstance(value, str) else decimals.encode(value).decode()


def fill(template: str, values: Mapping[str, Any], escape: Callable[[str], str] = str) -> str:
    """Replace each placeholder with its escaped value. A null or missing value is `rejected`."""

    def value(slot: re.Match[str]) -> str:
        if slot[2] and values.get(slot[2]) is None:
            raise failed("rejected", f"the parameter {slot[2]!r} is null", "give it a value")
        return slot[1] or escape(as_text(values[slot[2]]))

    return _SLOT.sub(value, template)


def validate(request: Request, handle: str, offer: Offer) -> None:
    """Raise `rejected` unless the request invokes an offered operation with fitting parameters."""
    if handle or request.verb != "invoke":
        raise failed("rejected", "this service has no instances", "use <invoke service=…>")
    signature = offer.operations.get(request.operation)
    if signature is None:
        raise rejected(no_such("operation", request.operation, offer.operations))
    given = [n for n in request.parameters if signature.takes(n) or n not in request.columns]
    given += [name for name in signature.required if name in request.columns and name not in given]
    if request.rows:
        given.append("rows")
    if error := signature.mismatch(request.operation, given):
        raise rejected(error)
