"""JSON for the values that services take and return, in which a number keeps all its digits."""

from decimal import Decimal
from typing import Any

import msgspec


def _as_builtin(value: Any) -> Any:
    """Convert a value of NumPy's or of pandas'."""
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"the result holds a {type(value).__name__}, which is not JSON")


def _number(text: str) -> float | Decimal:
    """Parse a number as a double, unless that would round it."""
    exact = Decimal(text)
    return float(text) if Decimal(repr(float(text))) == exact else exact


decode_exactly = msgspec.json.Decoder(float_hook=_number).decode
encode_result = msgspec.json.Encoder(enc_hook=_as_builtin, decimal_format="number").encode
