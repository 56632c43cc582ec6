"""The limit on the size of an expression's result, and how values and rows are measured."""

from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows.tables import Column, Table

RESULT_BYTES_MAX = 64 * 2**20
"""As much as a whole record may have."""
_ROUGH_BYTES = 2**12
"""Below this, an upper bound that is quick to find will do for a size."""


def too_large(values: Column) -> dict[int, str]:
    """Return the indices of the results that pass the limit, each with the cause to report."""
    cause = f"its result has over {RESULT_BYTES_MAX >> 20} MiB, the limit on size"
    return dict.fromkeys(larger_than(values, RESULT_BYTES_MAX), cause)


def larger_than(values: Column, bytes_max: int) -> list[int]:
    """Return the indices of the values that have more bytes than that."""
    if values.get_total_buffer_size() <= bytes_max:
        return []
    found: list[int] = pc.indices_nonzero(pc.greater(_sizes(values), bytes_max)).to_pylist()
    return found


def table_bytes(rows: Table | Column) -> int:
    """Return the size of a table or a column, which may be a slice of a far larger one."""
    bound: int = rows.get_total_buffer_size()
    return bound if bound < _ROUGH_BYTES else rows.nbytes


def growth(rows: Table, result: Table) -> int:
    """Return by how many bytes a result is larger than the rows that it is made of."""
    return table_bytes(result) - table_bytes(rows)


def largest(values: Column) -> int:
    """Return the bytes of the largest value."""
    return pc.max(_sizes(values)).as_py() or 0


def taken_bytes(rows: Table, indices: Column) -> int:
    """Return about how large `rows.take(indices)` would be."""
    bound: int = rows.get_total_buffer_size() * len(indices)
    if bound < _ROUGH_BYTES:
        return bound
    return pc.sum(row_sizes(rows).take(indices)).as_py() or 0


def row_sizes(rows: Table) -> Column:
    """Return about how many bytes each row has."""
    return reduce(pc.add, map(_sizes, rows.columns), pa.repeat(0, rows.num_rows))


def _sizes(values: Column) -> Column:
    """Return the bytes of each value: those of its text, and 8 for a number or the like."""
    if isinstance(values, pa.ChunkedArray):
        return pa.chunked_array(map(_sizes, values.chunks), pa.int64()).combine_chunks()
    if isinstance(values, pa.ExtensionArray):
        return _sizes(values.storage)
    if pa.types.is_string(values.type) or pa.types.is_binary(values.type):
        return pc.binary_length(values).fill_null(0).cast(pa.int64())
    if pa.types.is_struct(values.type):
        return reduce(pc.add, map(_sizes, values.flatten()), pa.repeat(0, len(values)))
    if pa.types.is_list(values.type):
        lengths = pc.list_value_length(values).fill_null(0).cast(pa.int64())
        if pa.types.is_primitive(values.type.value_type):
            return pc.multiply(lengths, 8)
        before = pa.concat_arrays([pa.array([0]), pc.cumulative_sum(_sizes(values.flatten()))])
        ends = pc.cumulative_sum(lengths)
        return pc.subtract(before.take(ends), before.take(pc.subtract(ends, lengths)))
    return pa.repeat(8, len(values))
