"""Measures Arrow tables at the size that they will have in a stream, without building that.

A few bytes can stand for any amount of data: as a dictionary, as runs, as views of the same bytes,
or as the mere length of an array of nulls. Here each value counts as if it were written out.

A value takes a *slot*, whose size follows from its type, and a text or a list also has *contents*.
Only the sizes of buffers need have been validated: offsets and indices are clipped.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace_dscl import shapes

REPLY_BYTES_MAX = 512 * 2**20
"""Twice what a host may send, which leaves room to widen numbers of 32 bits."""
_NUMBER_BYTES = 8
_OFFSET_BYTES = 4
_BLOCK_VALUES = 2**16
_TEXTS = (pa.string(), pa.binary(), pa.large_string(), pa.large_binary())
_VIEWS = (pa.string_view(), pa.binary_view())
_LARGE = (pa.types.is_large_string, pa.types.is_large_binary, pa.types.is_large_list)

type _Positions = NDArray[np.int64]
type _Sizes = NDArray[np.float64]
"""Doubles, because nested encodings multiply, and integers would overflow."""
type _Meter = Callable[[_Positions], _Sizes]
"""Gives for each position in an array the size of the contents of the values before it."""


class TooLargeError(ValueError):
    """A table is over a limit once it is unpacked."""

    def __init__(self, bytes_max: int) -> None:
        super().__init__(f"it is over {bytes_max >> 20} MiB when unpacked")


def measure(table: Any, bytes_max: int) -> int:
    """Return the unpacked size of a table, or raise `TooLargeError` if it is over `bytes_max`."""
    size_bytes = float(table.num_rows * _row_slots_bytes(table))
    for column in table.columns:
        for values in column.chunks:
            if size_bytes <= bytes_max and (meter := _Meters(bytes_max).of(values)):
                first, last = meter(np.array([0, len(values)]))
                size_bytes += abs(last - first)
    if size_bytes > bytes_max:
        raise TooLargeError(bytes_max)
    return int(size_bytes)


def row_sizes(batch: Any, bytes_max: int) -> _Sizes:
    """Return the unpacked size of each row of a batch. Measuring may take up to `bytes_max`."""
    sizes = np.full(batch.num_rows, float(_row_slots_bytes(batch)))
    bounds = np.arange(batch.num_rows + 1)
    for values in batch.columns:
        if meter := _Meters(bytes_max).of(values):
            sizes += np.diff(meter(bounds))
    return sizes


def _row_slots_bytes(table: Any) -> int:
    """A row has its arrival time, even if it has no columns."""
    return _NUMBER_BYTES + sum(map(_slot_bytes, table.schema.types))


def _slot_bytes(arrow: Any) -> int:
    """Return what a value of a type takes even if it is NULL."""
    if pa.types.is_boolean(arrow):
        return 1
    if pa.types.is_decimal(arrow) or pa.types.is_fixed_size_binary(arrow):
        return max(int(arrow.byte_width), _NUMBER_BYTES)
    if pa.types.is_null(arrow) or arrow in _TEXTS or arrow in _VIEWS:
        return _OFFSET_BYTES
    if isinstance(arrow, pa.BaseExtensionType):
        return _slot_bytes(arrow.storage_type)
    if pa.types.is_dictionary(arrow) or pa.types.is_run_end_encoded(arrow):
        return _slot_bytes(arrow.value_type)
    if pa.types.is_fixed_size_list(arrow):
        return _OFFSET_BYTES + int(arrow.list_size) * _slot_bytes(arrow.value_type)
    if pa.types.is_struct(arrow):
        # An object that no struct can hold becomes JSON, with its keys in every row.
        keys_bytes = 0 if shapes.can_be_struct(arrow.names) else sum(map(len, arrow.names))
        return 1 + keys_bytes + sum(_slot_bytes(field.type) for field in arrow)
    return _NUMBER_BYTES


class _Meters:
    """Makes the meters of an array and of the arrays within it, in bounded memory."""

    def __init__(self, bytes_max: int) -> None:
        self._bytes_max = bytes_max
        self._used_bytes = 0

    def of(self, values: Any) -> _Meter | None:
        """Return the meter of an array, or None if its values have no contents."""
        arrow = values.type
        if pa.types.is_primitive(arrow) or not len(values):
            return None
        if arrow in _TEXTS:
            offsets = _offsets(values)
            return lambda positions: offsets.take(positions, mode="clip").astype(np.float64)
        if arrow in _VIEWS:
            lengths = _buffer(values, 1, np.int32, per_value=4)[::4]
            return self._summed(values, lambda block: lengths[block].astype(np.float64))
        if isinstance(arrow, pa.BaseExtensionType):
            return self.of(values.storage)
        if pa.types.is_struct(arrow):
            return self._of_structs(values)
        if pa.types.is_dictionary(arrow):
            return self._of_dictionary(values)
        if pa.types.is_run_end_encoded(arrow):
            return self._of_runs(values)
        if pa.types.is_fixed_size_list(arrow):
            items = self.of(values.values)
            return items and (lambda at: items((at + values.offset) * arrow.list_size))
        if pa.types.is_list_view(arrow) or pa.types.is_large_list_view(arrow):
            return self._of_list_views(values)
        if isinstance(arrow, pa.ListType | pa.LargeListType):
            offsets = _offsets(values)
            whole = self._with_slots(values.values)
            return lambda at: whole(offsets.take(at, mode="clip").astype(np.int64))
        return None

    def _with_slots(self, items: Any) -> _Meter:
        """Return a meter that also counts slots, as the items of lists are their contents."""
        slot_bytes = float(_slot_bytes(items.type))
        contents = self.of(items)
        return lambda at: at * slot_bytes + (contents(at) if contents else 0.0)

    def _of_structs(self, values: Any) -> _Meter:
        members = [self.of(values.field(index)) for index in range(values.type.num_fields)]
        return lambda at: sum((meter(at) for meter in members if meter), np.zeros(len(at)))

    def _of_dictionary(self, values: Any) -> _Meter | None:
        entries = self.of(values.dictionary)
        if entries is None:
            return None
        indices = _buffer(values, 1, values.type.index_type.to_pandas_dtype())

        def sizes(block: slice) -> _Sizes:
            chosen = indices[block].astype(np.int64)
            return entries(chosen + 1) - entries(chosen)

        return self._summed(values, sizes)

    def _of_list_views(self, values: Any) -> _Meter:
        integer = np.int32 if pa.types.is_list_view(values.type) else np.int64
        starts = _buffer(values, 1, integer)
        lengths = _buffer(values, 2, integer)
        items = self._with_slots(values.values)

        def sizes(block: slice) -> _Sizes:
            first = starts[block].astype(np.int64)
            return items(first + lengths[block]) - items(first)

        return self._summed(values, sizes)

    def _of_runs(self, values: Any) -> _Meter | None:
        entries = self.of(values.values)
        if entries is None:
            return None
        count = len(values.run_ends)
        self._use(4 * _NUMBER_BYTES * count)
        bounds = np.concatenate([[0.0], values.run_ends.to_numpy()])
        run_sizes = np.diff(entries(np.arange(count + 1))) * np.diff(bounds)
        totals = np.concatenate([[0.0], run_sizes.cumsum()])
        return lambda at: np.interp(at + values.offset, bounds, totals)

    def _summed(self, values: Any, sizes: Callable[[slice], _Sizes]) -> _Meter:
        """Return the meter of an array, given the sizes of any block of its values."""
        self._use(_OFFSET_BYTES * len(values))  # Their slots take at least this.
        totals = np.zeros(len(values) + 1)
        for block in _blocks(len(values)):
            found = np.abs(sizes(block))
            if values.null_count:
                found *= _is_valid(values, block)
            totals[block.start + 1 : block.stop + 1] = totals[block.start] + found.cumsum()
        return lambda positions: totals.take(positions, mode="clip")

    def _use(self, size_bytes: int) -> None:
        self._used_bytes += size_bytes
        if self._used_bytes > self._bytes_max:
            raise TooLargeError(self._bytes_max)


def _blocks(count: int) -> Iterator[slice]:
    for start in range(0, count, _BLOCK_VALUES):
        yield slice(start, min(start + _BLOCK_VALUES, count))


def _offsets(values: Any) -> NDArray[Any]:
    integer = np.int64 if any(test(values.type) for test in _LARGE) else np.int32
    stop = values.offset + len(values) + 1
    return np.frombuffer(values.buffers()[1], integer, stop)[values.offset :]


def _buffer(values: Any, index: int, integer: Any, per_value: int = 1) -> NDArray[Any]:
    """Return the part of one of an array's buffers that belongs to its values."""
    stop = (values.offset + len(values)) * per_value
    return np.frombuffer(values.buffers()[index], integer, stop)[values.offset * per_value :]


def _is_valid(values: Any, block: slice) -> Any:
    """Read a block of the validity bitmap. Arrow's own kernel would follow unchecked indices."""
    buffers = [None, values.buffers()[0]]
    bits = pa.Array.from_buffers(pa.bool_(), len(values), buffers, offset=values.offset)
    return bits[block].to_numpy(zero_copy_only=False)
