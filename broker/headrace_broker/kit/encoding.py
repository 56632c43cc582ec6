"""Encodes the values that Python services return as JSON."""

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


encode_result = msgspec.json.Encoder(enc_hook=_as_builtin, decimal_format="number").encode
