"""The limit on the size of an expression's result, and how values and rows are measured."""

from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.values import NESTING_MAX
from headrace_engine.rows import json_nesting
from headrace_engine.rows.tables import JSON, Column, Table, shape_of

RESULT_BYTES_MAX = 64 * 2**20
"""As much as a whole record may have."""
_ROUGH_BYTES = 2**12
"""Below this, an upper bound that is quick to find will do for a size."""


def too_large(values: Column) -> dict[int, str]:
    """Return the indices of the results that are too large or too deep, each with its cause."""
    cause = f"its result has over {RESULT_BYTES_MAX >> 20} MiB, the limit on size"
    too_deep = dict.fromkeys(
        _too_deep(values), f"its result is nested more than {NESTING_MAX} deep"
    )
    return too_deep | dict.fromkeys(larger_than(values, RESULT_BYTES_MAX), cause)


def _too_deep(values: Column) -> list[int]:
    """Return the indices of the values that hold JSON which is too deep, as a text may be parsed to."""
    if not shape_of(values.type).holds_json:
        return []
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if values.type == JSON:
        return json_nesting.too_deep(values.cast(pa.string()).fill_null("0")) if len(values) else []
    if pa.types.is_struct(values.type):
        return [index for member in values.flatten() for index in _too_deep(member)]
    if pa.types.is_list(values.type) and (items := _too_deep(values.flatten())):
        ends = pc.cumulative_sum(pc.list_value_length(values).fill_null(0).cast(pa.int64()))
        found: list[int] = pc.search_sorted(ends, pa.array(items), side="right").to_pylist()
        return found
    return []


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
