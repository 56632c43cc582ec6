"""Converts JSON texts that are all numbers, all strings or all booleans to a column."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl import shapes
from headrace_engine.rows import lines
from headrace_engine.rows.lines import Mask, Octets, Spans
from headrace_engine.rows.schema import Column

_QUOTE = ord('"')
_ZERO = ord("0")


def is_literal_null(spans: Spans) -> Mask:
    """Return for each text whether it is `null`."""
    is_null: Mask = spans.first_bytes() == ord("n")
    found = is_null.nonzero()[0]
    if len(found):
        texts = Spans(spans.text, spans.starts[found], spans.stops[found]).copied()
        is_null[found] = pc.equal(texts, "null").to_numpy(zero_copy_only=False)
    return is_null


def column_of(spans: Spans, is_null: Mask) -> Column | None:
    """Return the values of texts in UTF-8, or None if it takes a parser to tell them.

    It does if they are mixed, nested, escaped, very large or not JSON at all.
    """
    if is_null.all():
        return pa.nulls(len(is_null))
    first = spans.text[spans.starts[is_null.argmin()]]
    if first == _QUOTE:
        return _strings(spans, is_null)
    if first in b"tf":
        return _booleans(spans.copied(is_null))
    return _numbers(spans.copied(is_null), is_null)


def _strings(spans: Spans, is_null: Mask) -> Column | None:
    is_quoted = spans.stops - spans.starts >= len('""')
    is_quoted &= spans.first_bytes() == _QUOTE
    is_quoted &= spans.last_bytes() == _QUOTE
    if not (is_quoted | is_null).all():
        return None
    strings = spans.inner().copied(is_null)
    content = np.frombuffer(lines.joined(strings), np.uint8)
    if content.min(initial=_QUOTE) < ord(" "):
        return None
    return None if (content == _QUOTE).any() or (content == ord("\\")).any() else strings


def _booleans(texts: Column) -> Column | None:
    is_true = pc.equal(texts, "true")
    return None if pc.or_(is_true, pc.equal(texts, "false")).false_count else is_true


def _numbers(texts: Column, is_null: Mask) -> Column | None:
    """Arrow converts more than JSON allows, such as `.5`, `1.`, `1.e3`, `007` and `0x1F`."""
    spans = Spans.of(texts)
    unsigned = spans._replace(starts=spans.starts + (spans.first_bytes() == ord("-")))
    firsts = unsigned.first_bytes()
    is_sound = _is_digit(firsts) & _is_digit(spans.last_bytes())
    is_zero = firsts == _ZERO
    if is_zero.any():
        rest = unsigned._replace(starts=unsigned.starts + 1)
        is_sound &= ~is_zero | (rest.starts == rest.stops) | (rest.first_bytes() == ord("."))
    if not (is_sound | is_null).all():
        return None

    content = bytes(spans.text)
    has_exponent = b"e" in content or b"E" in content
    if has_exponent and (b".e" in content or b".E" in content):
        return None
    with suppress(pa.ArrowInvalid):
        numbers = texts.cast(pa.float64() if has_exponent or b"." in content else pa.int64())
        if is_exact(numbers):
            return numbers
    return None


def _is_digit(octets: Octets) -> Mask:
    return (octets >= _ZERO) & (octets <= ord("9"))


def is_exact(values: Column) -> bool:
    """Return False if, at any depth, a double is NaN or may be a rounded integer."""
    if pa.types.is_list(values.type):
        return is_exact(pc.list_flatten(values))
    if pa.types.is_struct(values.type):
        return all(map(is_exact, values.flatten()))
    if not pa.types.is_floating(values.type):
        return True
    is_small = pc.less(pc.abs(values), float(shapes.EXACT_IN_DOUBLE))
    return bool(pc.all(is_small, min_count=0).as_py())
