"""Text as a column of lines, without a Python object for each line."""

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows.schema import Column

type Text = bytes | bytearray | memoryview


def split(text: Text) -> Column:
    """Return the lines of some text as a binary column, each with its line break if it has one.

    The column shares the memory of the text.
    """
    pieces = pc.split_pattern(as_one_value(text), "\n").values
    count = len(pieces) if pieces[-1].as_py() else len(pieces) - 1
    # The pieces lack their line breaks, so each starts one byte later for each line before it.
    offsets = pc.add(_offsets(pieces).slice(0, count + 1), pa.arange(0, count + 1))
    return _binary(pc.min_element_wise(offsets, len(text)), text)


def as_one_value(text: Text) -> Column:
    """Return a binary column whose only value is the text. This copies nothing."""
    return _binary(pa.array([0, len(text)], pa.int64()), text)


def joined(lines: Column) -> memoryview:
    """Return the values of a binary or text array, one after another. This copies nothing."""
    if not len(lines):
        return memoryview(b"")
    offsets = _offsets(lines)
    return memoryview(lines.buffers()[2])[offsets[0].as_py() : offsets[-1].as_py()].cast("B")


def _offsets(values: Column) -> Column:
    is_large = values.type in (pa.large_binary(), pa.large_string())
    buffers = [None, values.buffers()[1]]
    kind = pa.int64() if is_large else pa.int32()
    return pa.Array.from_buffers(kind, len(values) + 1, buffers, offset=values.offset)


def _binary(offsets: Column, text: Text) -> Column:
    buffers = [None, offsets.buffers()[1], pa.py_buffer(text)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
