"""Tells whether records that a file sink finds are the events that are due.

One event may be spelt in several ways: its fields are in the order of its batch, and release 0.1.0
wrote null for a field that it lacks, and 7.0 for 7. So records are compared by value.
"""

import csv
import io
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any

import msgspec
import pyarrow as pa

from headrace_engine.rows import jsonrows, tables
from headrace_services.formats import screening, writers

_decoder = msgspec.json.Decoder(float_hook=Decimal)


def values_in(data: bytes, suffix: str) -> list[Any]:
    """Parse a whole file into records that can be compared. Raises `ValueError` if it is malformed."""
    if suffix in writers.DELIMITED:
        header, *rows = writers.split_records(data, suffix)
        names = _cells(header, suffix)
        records = [dict(zip(names, _cells(row, suffix), strict=True)) for row in rows]
    elif suffix == ".parquet":
        records = _parquet_records(data)
    elif suffix == ".json":
        records = _decoder.decode(data)
    else:
        records = _decoder.decode_lines(data)
    if type(records) is not list:
        raise ValueError("it is not an array")
    return [_without_nulls(record) for record in records]


def is_same_line(found: bytes, due: bytes, suffix: str) -> bool:
    """Return whether two records of CSV or JSON Lines are whole, and hold the same values."""
    if found == due:
        return True
    if not found.endswith(b"\n"):
        return False
    try:
        if suffix in writers.DELIMITED:
            return _cells(found, suffix) == _cells(due, suffix)
        return values_in(found, suffix) == values_in(due, suffix)
    except ValueError:
        return False


def _parquet_records(data: bytes) -> list[Any]:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
    events, reasons = screening.screen(tables.stamped(table, 0))
    if reasons:
        raise ValueError("it has values that a sink does not write")
    return list(_decoder.decode_lines(jsonrows.padded_lines(events)))


def _cells(record: bytes, suffix: str) -> list[Any]:
    text = io.StringIO(record.decode(), newline="")
    try:
        cells = next(csv.reader(text, delimiter=writers.SEPARATORS[suffix]), [])
    except csv.Error as error:
        raise ValueError(str(error)) from None
    return [_cell_value(cell) for cell in cells]


def _cell_value(cell: str) -> Any:
    with suppress(ValueError, InvalidOperation):
        return _without_nulls(_decoder.decode(cell))
    return cell or None


def _without_nulls(value: Any) -> Any:
    if type(value) is dict:
        return {name: _without_nulls(inner) for name, inner in value.items() if inner is not None}
    if type(value) is list:
        return [_without_nulls(inner) for inner in value]
    return value
