"""Text as a column of lines or of other parts, without a Python object for each."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace_engine.rows.schema import Column

type Text = bytes | bytearray | memoryview
type Octets = NDArray[np.uint8]
type Positions = NDArray[np.int32]
type Mask = NDArray[np.bool_]

_LINE_FEED = ord("\n")
_BLOCK_BYTES = 2**18
"""A block and its mask fit the processor's cache."""


class Spans(NamedTuple):
    """Parts of a text, in order and not overlapping."""

    text: memoryview
    starts: Positions
    stops: Positions

    @classmethod
    def of(cls, values: Column) -> Spans:
        """Return the spans of the values of a binary or text array."""
        found = bounds(values)
        return cls(joined(values), found[:-1], found[1:])

    def first_bytes(self) -> Octets:
        """Return the first byte of each part. For an empty one, it is any."""
        return np.frombuffer(self.text or b"\0", np.uint8).take(self.starts, mode="clip")

    def last_bytes(self) -> Octets:
        """Return the last byte of each part. For an empty one, it is any."""
        return np.frombuffer(self.text or b"\0", np.uint8).take(self.stops - 1, mode="clip")

    def inner(self) -> Spans:
        """Return the parts without their first and last bytes."""
        return Spans(self.text, self.starts + 1, self.stops - 1)

    def copied(self, is_null: Mask | None = None) -> Column:
        """Return the parts as a text column. One that `is_null` may have any bounds."""
        offsets = np.empty(2 * len(self.starts), np.int32)
        offsets[0::2] = self.starts
        offsets[1::2] = self.stops
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(self.text)]
        parts_and_gaps = pa.Array.from_buffers(pa.string(), len(offsets) - 1, buffers)
        evens = np.arange(0, len(offsets), 2, dtype=np.int32)
        has_nulls = is_null is not None and is_null.any()
        return parts_and_gaps.take(pa.array(evens, mask=is_null if has_nulls else None))


def positions(text: Text, test: Callable[[Octets], Mask], overlap: int = 0) -> Positions:
    """Return where a test holds. For each byte, the test may look at `overlap` further bytes."""
    octets = np.frombuffer(text, np.uint8)
    found = [np.zeros(0, np.int32)]
    for start in range(0, len(octets), _BLOCK_BYTES):
        (in_block,) = test(octets[start : start + _BLOCK_BYTES + overlap]).nonzero()
        found.append(np.add(in_block, start, dtype=np.int32, casting="unsafe"))
    return np.concatenate(found)


def split(text: Text) -> Column:
    """Return the lines of some text as a binary column, each with its line break if it has one.

    The column shares the memory of the text.
    """
    stops = positions(text, lambda block: block == _LINE_FEED) + 1
    if len(text) and text[-1] != _LINE_FEED:
        stops = np.append(stops, len(text))
    return _binary(pa.array(np.concatenate([[0], stops], dtype=np.int64)), text)


def as_one_value(text: Text) -> Column:
    """Return a binary column whose only value is the text. This copies nothing."""
    return _binary(pa.array([0, len(text)], pa.int64()), text)


def joined(lines: Column) -> memoryview:
    """Return the values of a binary or text array, one after another. This copies nothing."""
    if not len(lines):
        return memoryview(b"")
    offsets = _offsets(lines)
    return memoryview(lines.buffers()[2])[offsets[0].as_py() : offsets[-1].as_py()].cast("B")


def check_utf_8(lines: Column) -> None:
    """Raise `ArrowInvalid` unless the lines are UTF-8. One look at them all is the quickest."""
    as_one_value(joined(lines)).view(pa.large_string()).validate(full=True)


def bounds(values: Column) -> Positions:
    """Return where each value of an array starts in `joined`, and lastly where they end."""
    offsets: Positions = _offsets(values).to_numpy().astype(np.int32, copy=False)
    return offsets - offsets.item(0)


def _offsets(values: Column) -> Column:
    is_large = values.type in (pa.large_binary(), pa.large_string())
    buffers = [None, values.buffers()[1]]
    kind = pa.int64() if is_large else pa.int32()
    return pa.Array.from_buffers(kind, len(values) + 1, buffers, offset=values.offset)


def _binary(offsets: Column, text: Text) -> Column:
    buffers = [None, offsets.buffers()[1], pa.py_buffer(text)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
