"""The type `decimal`: its limits, and single values of it, which are Python's `Decimal`.

Every decimal has the same precision and scale, so that whether a result fits never depends on the
other rows of its batch.
"""

import sys
from decimal import Context, Decimal

import msgspec

PLACES = 18
"""The most digits after the point."""
WHOLE_DIGITS = 20
"""The most digits before the point. Every 64-bit integer fits."""
SQL_TYPE = f"DECIMAL({WHOLE_DIGITS + PLACES}, {PLACES})"
TAG = "E-00"
"""Ends the digits of a decimal in JSON that stays within Headrace. No double is written so."""
STRING_OR_TAG = rf'("(?:[^"\\]|\\.)*")|{TAG}\b'
"""To remove the tags from JSON, replace each match with its group."""

_CONTEXT = Context(prec=WHOLE_DIGITS + PLACES)


def fitted(number: Decimal) -> Decimal | None:
    """Return a number without zeros at the end of its fraction, or None if it does not fit."""
    if not number.is_finite() or (number and number.adjusted() >= WHOLE_DIGITS):
        return None
    shortest = number.normalize(_CONTEXT)
    if shortest != number or int(shortest.as_tuple().exponent) < -PLACES:
        return None
    return Decimal(format(shortest, "f")) if shortest else Decimal(0)


def _as_number(number: Decimal) -> msgspec.Raw:
    """Python would write 0.00000001 as 1E-8, and a zero from Arrow as 0E-18."""
    shortest = fitted(number)
    return msgspec.Raw(str(number) if shortest is None else f"{shortest:f}")


encode = msgspec.json.Encoder(decimal_format=_as_number).encode
"""Encodes a value as JSON, in which a decimal is a number with all its digits."""


def of(number: Decimal | float) -> Decimal | None:
    """Return a number as a decimal, or None if it does not fit. The double 0.1 gives 0.1."""
    if isinstance(number, LongLiteral):
        return number.exact
    return fitted(Decimal(repr(number) if isinstance(number, float) else number))


class LongLiteral(float):
    """A literal with more digits than a double holds. Beside a decimal, it keeps them all."""

    exact: Decimal


def literal(text: str) -> float:
    """Return the value of a literal that has a point or an exponent."""
    # Python's decimals take no exponent that is longer.
    exact = fitted(Decimal(text)) if len(text.lower().partition("e")[2]) < 10 else None
    if exact is None or exact == of(float(text)):
        return float(text)
    long = LongLiteral(text)
    long.exact = exact
    return long


def as_double(text: str) -> float:
    """Read a JSON number as a double, which is a `LongLiteral` if that has rounded it."""
    double = float(text)
    return double if len(text) <= sys.float_info.dig or repr(double) == text else literal(text)


def from_json(text: str) -> Decimal | float:
    """Read a JSON number with a point or an exponent: as a decimal if a double rounds it."""
    number = as_double(text)
    return number.exact if isinstance(number, LongLiteral) else number


def from_tagged(text: str) -> Decimal | float:
    """Like `from_json`, for JSON of our own. There a tagged number is a decimal too."""
    return Decimal(text) if text.endswith(TAG) else from_json(text)


decode_exactly = msgspec.json.Decoder(float_hook=from_tagged).decode


def negated(number: Decimal | float) -> Decimal | float:
    """Return the negative of a number, with all of its digits."""
    if isinstance(number, LongLiteral):
        return literal(str(number.exact.copy_negate()))
    return number.copy_negate() if isinstance(number, Decimal) else -number


def as_stored(number: Decimal) -> msgspec.Raw:
    """Return the JSON of a decimal in stored state. It is a number, spelled as no double is."""
    return msgspec.Raw(f"{number:f}{TAG}")


def from_stored(text: str) -> Decimal | float:
    """Read a number of stored state that has a point or an exponent."""
    return Decimal(text) if text.endswith(TAG) else float(text)


encode_tagged = msgspec.json.Encoder(decimal_format=as_stored).encode
decode_tagged = msgspec.json.Decoder(float_hook=from_stored).decode


def as_canonical(number: Decimal) -> float | msgspec.Raw:
    """Return the JSON of a decimal in a digest: that of the equal double, if there is one."""
    return float(number) if of(float(number)) == number else msgspec.Raw(f"{number:f}")
