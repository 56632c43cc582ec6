"""JSON for the values that services take and return, in which a number keeps all its digits."""

from decimal import Decimal
from typing import Any

import msgspec

from headrace_dscl import decimals


def _as_builtin(value: Any) -> Any:
    """Convert a value of NumPy's or of pandas', or a double that knows the digits that it was read from."""
    if isinstance(value, decimals.LongLiteral):
        return value.exact
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"the result holds a {type(value).__name__}, which is not JSON")


def _number(text: str) -> float | Decimal:
    """Parse a number as a double, unless it is a tagged decimal or that would round it."""
    exact = Decimal(text)
    is_double = Decimal(repr(float(text))) == exact and not text.endswith(decimals.TAG)
    return float(text) if is_double else exact


def _number_of_reply(text: str) -> float | Decimal:
    """Parse a number as a double, unless it has digits that no way of printing a double explains."""
    number = decimals.from_json(text)
    if type(number) is Decimal and Decimal(f"{float(text):.17g}") == number:
        return float(text)  # Some libraries write 0.1 as 0.10000000000000001.
    return number


decode_exactly = msgspec.json.Decoder(float_hook=_number).decode
decode_arguments = msgspec.json.Decoder(float_hook=decimals.as_double).decode
"""For a Python function. Each fraction is a `float`, and regains its digits if it is returned."""
decode_result = msgspec.json.Decoder(float_hook=decimals.from_json).decode
"""For what a Python function has returned. A number that a double would round is a decimal."""
decode_reply = msgspec.json.Decoder(float_hook=_number_of_reply).decode
"""Likewise, for a service in any language."""
encode_result = msgspec.json.Encoder(enc_hook=_as_builtin, decimal_format="number").encode
