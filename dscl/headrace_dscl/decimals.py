"""The type `decimal`: its limits, and single values of it, which are Python's `Decimal`.

Every decimal has the same precision and scale, so that whether a result fits never depends on the
other rows of its batch.
"""

from decimal import Context, Decimal

PLACES = 18
"""The most digits after the point."""
WHOLE_DIGITS = 20
"""The most digits before the point. Every 64-bit integer fits."""
SQL_TYPE = f"DECIMAL({WHOLE_DIGITS + PLACES}, {PLACES})"

_CONTEXT = Context(prec=WHOLE_DIGITS + PLACES)


def fitted(number: Decimal) -> Decimal | None:
    """Return a number without zeros at the end of its fraction, or None if it does not fit."""
    if not number.is_finite() or (number and number.adjusted() >= WHOLE_DIGITS):
        return None
    shortest = number.normalize(_CONTEXT)
    if shortest != number or int(shortest.as_tuple().exponent) < -PLACES:
        return None
    return Decimal(format(shortest, "f")) if shortest else Decimal(0)
