"""Turns a JSON array of any size into JSON Lines, a block at a time.

It finds the commas between records with NumPy. So it makes no Python object for each record, holds
the GIL only briefly, and needs memory only for one block and one record. Like `json_arrays`, which
is quicker for a short text, it checks only that quotes and brackets pair.
"""

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import json_nesting, lines
from headrace_services.formats import json_arrays
from headrace_services.formats.byte_source import RECORD_BYTES_MAX

BLOCK_BYTES = 2**20
SHORT_BYTES = 2**16
_SPACE = b" \t\r\n"
_IS_MARK = bytes(byte in b'"[]{},\n' for byte in range(256))
_DEPTH_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)

type _Positions = npt.NDArray[np.intp]


def as_lines(parts: Iterable[bytes | bytearray]) -> Iterator[bytes]:
    """Yield the items of an array, or else the one value, as whole lines. Raises `ValueError`."""
    blocks = (block for part in parts for block in _blocks_of(part))
    start = b""
    for block in blocks:
        start = (start + block).lstrip(_SPACE)
        if len(start) > SHORT_BYTES:
            break
    if len(start) > SHORT_BYTES and start.startswith(b"["):
        yield from _array_lines(chain([start[1:]], blocks))
        return
    text = bytearray(start)
    for block in blocks:
        text += block
        _check_record_size(len(text))
    # A line break is never within a string.
    records = json_arrays.records_in(text)
    yield b"".join([bytes(record).replace(b"\n", b" ") + b"\n" for record in records])


def _blocks_of(text: bytes | bytearray) -> Iterator[bytes]:
    for start in range(0, len(text), BLOCK_BYTES):
        yield bytes(text[start : start + BLOCK_BYTES])


def _check_record_size(size_bytes: int) -> None:
    if size_bytes > RECORD_BYTES_MAX:
        raise ValueError(f"a record is over {RECORD_BYTES_MAX >> 20} MiB")


class _Scanner:
    """Finds where the records of an array end, in the blocks that follow its opening bracket."""

    def __init__(self) -> None:
        self.depth = 1
        """It is 0 once the array has been closed."""
        self._is_in_string = False
        self._open_escape = b""

    def record_ends(self, block: bytes) -> _Positions:
        """Return the positions of the commas between records, and of the array's last bracket."""
        text = self._without_escapes(block)
        positions = np.flatnonzero(np.frombuffer(text.translate(_IS_MARK), np.bool_))
        if not len(positions):
            return positions
        marks = np.frombuffer(text, np.uint8)[positions]
        is_in_string = np.logical_xor.accumulate(marks == ord('"')) ^ self._is_in_string
        if (is_in_string & (marks == ord("\n"))).any():
            raise ValueError("a string has a line break")
        depths = np.cumsum(_DEPTH_STEPS[marks] * ~is_in_string, dtype=np.int32) + self.depth
        is_end = (marks == ord(",")) & (depths == 1) & ~is_in_string
        self._is_in_string = bool(is_in_string[-1])
        self.depth = int(depths[-1])
        if depths.min() <= 0:
            last = int(np.argmax(depths == 0))
            is_end[last] = True
            is_end[last + 1 :] = False
            self.depth = 0
        return positions[is_end]

    def _without_escapes(self, block: bytes) -> bytes:
        """Blank out each escaped quote or backslash, which may begin in the block before."""
        if not (self._open_escape or b"\\" in block):
            return block
        text = (self._open_escape + block).replace(b"\\\\", b"..").replace(b'\\"', b"..")
        text = text[len(self._open_escape) :]
        self._open_escape = b"\\" if text.endswith(b"\\") else b""
        return text


def _array_lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
    scanner = _Scanner()
    pending = bytearray()
    for block in blocks:
        ends = scanner.record_ends(block) + len(pending)
        pending += block
        _check_record_size(ends[0] if len(ends) else len(pending))
        if not len(ends):
            continue
        size = ends[-1] + 1
        if not scanner.depth:
            rest = chain([bytes(pending[size:])], blocks)
            if pending[ends[-1]] != ord("]") or any(part.strip(_SPACE) for part in rest):
                raise ValueError("the array's brackets do not pair, or something follows it")
        yield _records_as_lines(pending[:size], ends, is_last=not scanner.depth)
        if not scanner.depth:
            return
        del pending[:size]
    if not json_nesting.is_too_deep(bytes(pending)):
        raise ValueError("the array is not closed")
    yield bytes(pending).replace(b"\n", b" ") + b"\n"  # It becomes a dead letter.


def _records_as_lines(text: bytearray, ends: _Positions, is_last: bool) -> bytes:
    """Put each record on a line of its own, without the white space around it."""
    text = text.replace(b"\n", b" ")
    np.frombuffer(text, np.uint8)[ends] = ord(" ")
    offsets = np.concatenate([[0], ends + 1]).astype(np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(text)]
    padded = pa.Array.from_buffers(pa.large_string(), len(ends), buffers)
    records = pc.ascii_trim(padded, _SPACE.decode()).view(pa.large_binary())
    if is_last and not records[-1].as_py():  # It follows a trailing comma.
        records = records[:-1]
    if not len(records):
        return b""
    if not pc.min(pc.binary_length(records)).as_py():
        raise ValueError("a comma follows no value")
    nothing, line_feed = (pa.scalar(each, records.type) for each in (b"", b"\n"))
    return bytes(lines.joined(pc.binary_join_element_wise(records, nothing, line_feed)))
