"""Text as a column of lines, without a Python object for each line."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace_engine.rows.schema import Column

type Text = bytes | bytearray | memoryview

_LINE_FEED = ord("\n")
_BLOCK_BYTES = 2**20


def split(text: Text) -> Column:
    """Return the lines of some text as a binary column, each with its line break if it has one.

    The column shares the memory of the text.
    """
    octets = np.frombuffer(text, np.uint8)
    offsets = [np.zeros(1, np.int64)]
    for start in range(0, len(octets), _BLOCK_BYTES):
        is_line_feed = octets[start : start + _BLOCK_BYTES] == _LINE_FEED
        offsets.append(np.flatnonzero(is_line_feed) + (start + 1))
    if len(octets) and octets[-1] != _LINE_FEED:
        offsets.append(np.array([len(octets)]))
    return _binary(pa.array(np.concatenate(offsets)), text)


def as_one_value(text: Text) -> Column:
    """Return a binary column whose only value is the text. This copies nothing."""
    return _binary(pa.array([0, len(text)], pa.int64()), text)


def joined(lines: Column) -> memoryview:
    """Return the values of a binary or text array, one after another. This copies nothing."""
    if not len(lines):
        return memoryview(b"")
    offsets = _offsets(lines)
    return memoryview(lines.buffers()[2])[offsets[0].as_py() : offsets[-1].as_py()].cast("B")


def end_bytes(values: Column) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return the first and the last byte of each value of an array. For an empty one, they are any."""
    data = np.frombuffer(values.buffers()[2] or b"\0", np.uint8)
    offsets = _offsets(values).to_numpy()
    return data.take(offsets[:-1], mode="clip"), data.take(offsets[1:] - 1, mode="clip")


def _offsets(values: Column) -> Column:
    is_large = values.type in (pa.large_binary(), pa.large_string())
    buffers = [None, values.buffers()[1]]
    kind = pa.int64() if is_large else pa.int32()
    return pa.Array.from_buffers(kind, len(values) + 1, buffers, offset=values.offset)


def _binary(offsets: Column, text: Text) -> Column:
    buffers = [None, offsets.buffers()[1], pa.py_buffer(text)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
