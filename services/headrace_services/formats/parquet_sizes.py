"""Decides how to read a row group of Parquet so that no batch is far larger than expected.

The metadata gives a column's size as it is encoded. Dictionaries, runs of nulls and shared prefixes
can each make the values any number of times larger, so this estimates their size once decoded.
"""

from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.log.streams import BATCH_BYTES_MAX
from headrace_services.formats.byte_source import RECORD_BYTES_MAX
from headrace_services.formats.records import PIECE_RECORDS_MAX, InputError

_VALUE_BYTES = 4
_SAMPLE_ROWS = 8
_DELTA_ENCODINGS = {"DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"}
"""Arrow cannot read these as dictionaries, so their first values must stand for all."""
_DICTIONARY_BYTES_MAX = 2 * BATCH_BYTES_MAX
"""A column stays a dictionary if a batch of its longest value would be larger than this."""


class ReadPlan(NamedTuple):
    """How to read one row group."""

    batch_rows: int
    dictionaries: list[int]
    """The leaf columns to read as dictionaries, which are expanded only after a batch is cut."""


def text_columns(metadata: Any) -> list[int]:
    """Return the leaf columns whose values vary in length."""
    leaves = range(metadata.num_columns)
    return [leaf for leaf in leaves if metadata.schema.column(leaf).physical_type == "BYTE_ARRAY"]


def plan(file: Any, as_dictionaries: Any, index: int) -> ReadPlan:
    """Plan the row group at `index`. `as_dictionaries` is `file`, with its `text_columns` so read."""
    group = file.metadata.row_group(index)
    size_bytes = 0
    with_dictionary = []
    for leaf in range(group.num_columns):
        column = group.column(leaf)
        value_bytes = max(file.schema.column(leaf).length, _VALUE_BYTES)
        is_text = column.physical_type == "BYTE_ARRAY"
        if is_text and _DELTA_ENCODINGS.intersection(column.encodings):
            value_bytes = _longest(_first_values(file, index, leaf)) or value_bytes
        elif is_text and _has_dictionary(column):
            with_dictionary.append(leaf)
        size_bytes += max(column.total_uncompressed_size, column.num_values * value_bytes)
    if size_bytes > group.num_rows * RECORD_BYTES_MAX:
        raise record_too_large()
    batch_rows = group.num_rows * BATCH_BYTES_MAX // max(size_bytes, 1)
    batch_rows = min(max(batch_rows, 1), PIECE_RECORDS_MAX, group.num_rows)

    def may_be_large(leaf: int) -> bool:
        column = group.column(leaf)
        value_bytes_max = _DICTIONARY_BYTES_MAX * group.num_rows / batch_rows
        value_bytes_max /= max(column.num_values, 1)
        if column.total_uncompressed_size <= value_bytes_max:
            return False
        longest = _longest(_first_values(as_dictionaries, index, leaf))
        return longest is None or longest > value_bytes_max

    return ReadPlan(batch_rows, list(filter(may_be_large, with_dictionary)))


def record_too_large() -> InputError:
    return InputError(f"a record is over {RECORD_BYTES_MAX >> 20} MiB when unpacked")


def _has_dictionary(column: Any) -> bool:
    return any(name.endswith("_DICTIONARY") for name in column.encodings)


def _first_values(file: Any, index: int, leaf: int) -> Any:
    """Return a leaf's values in the first rows, or the row group's whole dictionary if it has one."""
    batch = next(file.reader.iter_batches(_SAMPLE_ROWS, [index], [leaf], use_threads=False))
    values = batch.column(0)
    while True:
        if isinstance(values, pa.ExtensionArray):
            values = values.storage
        elif isinstance(values, pa.DictionaryArray):
            values = values.dictionary
        elif isinstance(values, pa.StructArray):
            values = values.field(0)
        elif values.type.num_fields:
            values = values.values
        else:
            return values


def _longest(values: Any) -> int | None:
    if pa.types.is_decimal(values.type):
        return int(values.type.byte_width)
    longest: int | None = pc.max(pc.binary_length(values.cast(pa.large_binary()))).as_py()
    return longest
