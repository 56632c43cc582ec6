"""Finds the JSON texts that are nested too deeply, by their brackets alone.

Input is checked here before any parser sees it. So the limit is the same for every parser, does not
depend on how much of the stack is left, and does not apply to events that are already stored.
"""

import numpy as np

from headrace_dscl.values import NESTING_MAX
from headrace_engine.rows import lines
from headrace_engine.rows.lines import Mask, Octets
from headrace_engine.rows.schema import Column

REASON = f"it is nested more than {NESTING_MAX} deep; flatten it, or send that part as text"
_SHORT_BYTES = 2**12
_BLOCK_BYTES = 2**18
_CASE_BIT = 0x20
"""The one bit in which a square bracket differs from a brace."""

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def may_be_too_deep(text: bytes, depth: int = 0) -> bool:
    """Return whether a text has enough brackets to be too deep within `depth` objects."""
    return depth + text.count(b"[") + text.count(b"{") > NESTING_MAX


def is_too_deep(text: bytes, depth: int = 0) -> bool:
    """Return whether one text is too deep, if it stands within `depth` objects."""
    return may_be_too_deep(text, depth) and bool(_are_too_deep([text], depth)[0])


def are_surely_shallow(text: bytes, records: Column) -> bool:
    """Return True if a glance shows that no record is too deep. They are the braced lines of `text`.

    This is all that short records, and flat ones, have to pay.
    """
    if len(text) <= _SHORT_BYTES:
        return not may_be_too_deep(text)
    if not len(records) or np.diff(lines.bounds(records)).max() <= 2 * NESTING_MAX:
        return True
    if b"[" in text:
        return False
    octets = np.frombuffer(text, np.uint8)
    inner_objects = -len(records)
    for start in range(0, len(octets), _BLOCK_BYTES):
        inner_objects += int(np.count_nonzero(octets[start : start + _BLOCK_BYTES] == ord("{")))
        if inner_objects >= NESTING_MAX:
            return False
    return True


def too_deep(texts: Column, depth: int = 0) -> list[int]:
    """Return the indices of the texts that are too deep, if they stand within `depth` objects."""
    allowed = NESTING_MAX - depth
    text = lines.joined(texts)
    if len(text) <= _SHORT_BYTES and not may_be_too_deep(bytes(text), depth):
        return []
    bounds = lines.bounds(texts)
    counts = np.diff(lines.positions(text, _opens).searchsorted(bounds))
    suspects = np.flatnonzero(counts > allowed)
    if not len(suspects):
        return []
    found = [bytes(text[bounds[index] : bounds[index + 1]]) for index in suspects]
    indices: list[int] = suspects[_are_too_deep(found, depth)].tolist()
    return indices


def _opens(octets: Octets) -> Mask:
    is_opener: Mask = (octets | _CASE_BIT) == ord("{")
    return is_opener


def _structure(text: bytes) -> bytes:
    """Return the brackets of a text, and the quotes that begin and end its strings."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    return text.translate(None, _NOT_STRUCTURE)


def _are_too_deep(texts: list[bytes], depth: int) -> Mask:
    structures = list(map(_structure, texts))
    lengths = np.array(list(map(len, structures)))
    starts = lengths.cumsum() - lengths
    marks = np.frombuffer(b"".join(structures), np.uint8)

    # A torn text leaves a string or a bracket open, so each text discounts what came before it.
    is_quote = marks == ord('"')
    in_string = np.logical_xor.accumulate(is_quote)
    in_string ^= (in_string[starts] ^ is_quote[starts]).repeat(lengths)
    steps = _opens(marks).astype(np.int8)
    steps -= (marks | _CASE_BIT) == ord("}")
    steps[in_string] = 0
    # These sums may wrap around, but only after they have passed the limit.
    depths = steps.cumsum(dtype=np.int16)
    depths -= (depths[starts] - steps[starts]).repeat(lengths)
    are_too_deep: Mask = np.maximum.reduceat(depths, starts) > NESTING_MAX - depth
    return are_too_deep
