"""Rows in the formats of output files."""

import io
from functools import lru_cache
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.tables import Column, Table

CELLS, WHOLE = (".csv", ".tsv"), (".parquet", ".json")
"""The formats that need all columns first, and those that cannot be added to either."""
TABULAR = (*CELLS, ".parquet")
"""The formats that have columns."""
_FORMULA = r"^[=+\-@\t\r]"
_NUMBER = r"^[+-]?[0-9.,]*([eE][+-]?[0-9]+)?$"


class Writer:
    def __init__(self, file: BinaryIO, suffix: str, schema: Any, is_started: bool = False) -> None:
        self._file, self._suffix, self._schema, self._started = file, suffix, schema, is_started
        if suffix == ".parquet":
            import pyarrow.parquet

            self._schema = pa.schema(
                field if _parquet_holds(field.type) else field.with_type(tables.JSON)
                for field in schema
            )
            self._parquet = pyarrow.parquet.ParquetWriter(file, self._schema, compression="zstd")

    def add(self, table: Table) -> None:
        match self._suffix:
            case ".parquet":
                self._parquet.write_table(self._conformed(table))
            case ".csv" | ".tsv":
                import pyarrow.csv

                table = self._conformed(table)
                cells = pa.table(
                    [_cells(values) for values in table.columns],
                    _as_text(pa.array(table.column_names, pa.string())).to_pylist(),
                )
                options = pyarrow.csv.WriteOptions(
                    include_header=not self._started,
                    delimiter="," if self._suffix == ".csv" else "\t",
                )
                pyarrow.csv.write_csv(cells, self._file, options)
            case ".json":
                self._file.write(
                    (b",\n" if self._started else b"[\n")
                    + jsonrows.json_lines(table)[:-1].replace(b"\n", b",\n")
                )
            case _:
                self._file.write(jsonrows.json_lines(table))
        self._started = True

    def _conformed(self, table: Table) -> Table:
        columns = []
        for field in self._schema:
            values = (
                table[field.name]
                if field.name in table.column_names
                else pa.nulls(table.num_rows, field.type)
            )
            columns.append(
                jsonrows.json_column(values)
                if field.type == tables.JSON
                else values.cast(field.type)
            )
        return pa.table(columns, schema=self._schema)

    def close(self) -> None:
        if self._suffix == ".parquet":
            self._parquet.close()
        elif self._suffix == ".json":
            self._file.write(b"\n]\n" if self._started else b"[]\n")


def encode(table: Table, suffix: str, is_started: bool = False) -> bytes:
    """A table as a whole file or, with `is_started`, as the bytes to append to one."""
    buffer = io.BytesIO()
    writer = Writer(buffer, suffix, table.select(tables.visible(table)).schema, is_started)
    writer.add(table)
    writer.close()
    return buffer.getvalue()


def split_records(data: bytes, suffix: str) -> list[bytes]:
    """The records of CSV or JSON Lines as we write them, each with its line break."""
    records = []
    lines = []
    is_quoted = False
    for line in io.BytesIO(data):
        lines.append(line)
        if suffix in CELLS and line.count(b'"') % 2:
            is_quoted = not is_quoted
        if not is_quoted:
            records.append(b"".join(lines))
            lines.clear()
    return records


@lru_cache(256)
def _parquet_holds(arrow: Any) -> bool:
    """Parquet has no form for an interval or for a struct without fields."""
    import pyarrow.parquet

    try:
        pyarrow.parquet.ParquetWriter(io.BytesIO(), pa.schema([("column", arrow)])).close()
    except pa.ArrowNotImplementedError:
        return False
    return True


def _cells(values: Column) -> Column:
    """A column as CSV has it: times and nested values as in JSON."""
    arrow = values.type
    if pa.types.is_string(arrow):
        return _as_text(values)
    if (
        pa.types.is_integer(arrow)
        or pa.types.is_floating(arrow)
        or pa.types.is_boolean(arrow)
        or pa.types.is_decimal(arrow)
        or pa.types.is_null(arrow)
    ):
        return values
    texts = jsonrows.json_column(values).cast(pa.string())
    return texts if arrow == tables.JSON or pa.types.is_nested(arrow) else pc.utf8_trim(texts, '"')


def _as_text(texts: Column) -> Column:
    """Text that a spreadsheet would run as a formula gets the apostrophe that keeps it text."""
    risky = pc.and_not(
        pc.match_substring_regex(texts, _FORMULA), pc.match_substring_regex(texts, _NUMBER)
    )
    return pc.if_else(risky, pc.binary_join_element_wise("'", texts, ""), texts)
